//! The demo's clients: who they are, and when they come. Like real users, they come whether or not
//! the earlier ones were served.

use std::error::Error;
use std::net::SocketAddr;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::Request;
use hyper::client::conn::http1;
use hyper::header::{CONTENT_TYPE, HOST};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::time::{Instant, sleep_until};

use super::server::{MODEL, PATH};

/// Sends the schedule's requests to the tap.
pub async fn offer(tap: SocketAddr, schedule: Schedule, start: Instant) {
    let mut random = fastrand::Rng::with_seed(1);
    let permits = Arc::new(Semaphore::new(MAX_OPEN));
    for stage in schedule.stages() {
        for arrival in stage.arrivals(&mut random) {
            sleep_until(start + arrival).await;
            // Skip the requests that fell due during Ctrl-Z or a laptop's sleep, or they would all
            // come at once.
            if (start + arrival).elapsed().as_secs() > 0 {
                continue;
            }
            let Ok(permit) = permits.clone().try_acquire_owned() else { continue };
            let order = Order::random(&mut random);
            let id = format!("req-{:06x}", fastrand::u32(..1 << 24));
            tokio::spawn(async move {
                // The result is ignored, since the tap reports it.
                _ = send_request(tap, id, order).await;
                drop(permit);
            });
        }
    }
}

async fn send_request(
    tap: SocketAddr,
    id: String,
    order: Order,
) -> Result<(), Box<dyn Error + Send + Sync>> {
    let body = json!({
        "model": MODEL,
        "messages": [{"role": "user", "content": "why ".repeat(order.input_tokens as usize)}],
        "max_tokens": order.output_tokens,
        "stream": true,
        "stream_options": {"include_usage": true},
    });
    let socket = TcpStream::connect(tap).await?;
    socket.set_nodelay(true)?;
    let (mut sender, connection) = http1::handshake(TokioIo::new(socket)).await?;
    tokio::spawn(connection);
    let request = Request::post(PATH)
        .header(HOST, tap.to_string())
        .header(CONTENT_TYPE, "application/json")
        .header(HEADER, order.tenant)
        .header("x-request-id", id);
    let mut answer = sender.send_request(request.body(body.to_string())?).await?.into_body();
    while answer.frame().await.transpose()?.is_some() {}
    Ok(())
}

/// Rounds of rising stages, with a rest after each. Times count from the start of the demo.
#[derive(Clone, Copy)]
pub struct Schedule {
    steps: u32,
    /// The rate of a round's last stage, in requests a second.
    peak: f64,
    /// How long a round lasts, without its rest.
    ramp: Duration,
    end: Duration,
}

/// A span of time with a constant load.
pub struct Stage {
    pub span: Range<Duration>,
    /// Requests a second.
    pub rate: f64,
    pub is_rest: bool,
}

impl Schedule {
    /// Fits a whole round into even a short run. The stages shrink to one second each, and then
    /// there are fewer of them.
    pub fn new(seconds: Option<u32>) -> Self {
        let end = seconds.map_or(Duration::MAX, |seconds| Duration::from_secs(seconds.into()));
        let ramp = RAMP.min(end);
        // A short run needs a higher peak, since its queue has less time to grow.
        let peak = (PEAK + 20.0 * (RAMP.div_duration_f64(ramp) - 1.0)).min(MAX_PEAK);
        Self { peak, steps: seconds.unwrap_or(STEPS).clamp(1, STEPS), ramp, end }
    }

    pub fn stages(self) -> impl Iterator<Item = Stage> {
        let Self { steps, ramp, end, .. } = self;
        let rounds = (0..u32::MAX).map(move |round| (ramp + REST) * round);
        let stages = rounds.flat_map(move |start| {
            let at = move |step| start + ramp * step / steps;
            let rising = (1..=steps).map(move |step| Stage {
                span: at(step - 1)..at(step),
                rate: self.rate(step),
                is_rest: false,
            });
            let span = at(steps)..at(steps) + REST;
            rising.chain([Stage { span, rate: REST_RATE, is_rest: true }])
        });
        stages
            .take_while(move |stage| stage.span.start < end)
            .map(move |stage| Stage { span: stage.span.start..stage.span.end.min(end), ..stage })
    }

    /// The rate of a round's stage, counted from 1. A run with fewer stages is too short for a
    /// forecast, so it rises evenly.
    fn rate(self, step: u32) -> f64 {
        let share = if self.steps == STEPS {
            (RATES[step as usize - 1] - BASE) / (PEAK - BASE)
        } else {
            f64::from(step) / f64::from(self.steps)
        };
        (BASE + share * (self.peak - BASE)).round()
    }
}

impl Stage {
    /// The arrival times: one at a random moment in each of equal slots. With Poisson arrivals,
    /// chance would hide the trend in stages this short.
    pub fn arrivals(&self, random: &mut fastrand::Rng) -> Vec<Duration> {
        let count = ((self.span.end - self.span.start).as_secs_f64() * self.rate).round() as u32;
        let offset = |slot| Duration::from_secs_f64((f64::from(slot) + random.f64()) / self.rate);
        (0..count).map(offset).map(|offset| self.span.start + offset).collect()
    }
}

/// One request of a tenant. The mix is the same at every load, so what a light load shows of the
/// server also holds for a heavy one.
pub struct Order {
    pub tenant: &'static str,
    pub input_tokens: u32,
    pub output_tokens: u32,
}

impl Order {
    pub fn random(random: &mut fastrand::Rng) -> Self {
        let (tenant, prompt): (_, RangeInclusive<u32>) = match random.u32(..100) {
            0..48 => ("chat", 100..=400),
            48..76 => ("search", 50..=250),
            76..90 => ("support", 200..=600),
            _ => (HEAVY, 5_000..=7_000),
        };
        Self { tenant, input_tokens: random.u32(prompt), output_tokens: random.u32(12..=20) }
    }
}

/// This tenant sends the fewest requests. Without its prompts, the server would never fall behind.
pub const HEAVY: &str = "contracts";
const HEADER: &str = "x-tenant-id";
pub const CONFIG: &str = "labels.headers.tenant = 'x-tenant-id'";

/// More than the server holds, so that this limit is met only if something hangs.
const MAX_OPEN: usize = 600;
/// The rates of a round's stages. The server can complete about 120 requests a second.
///
/// They rise gently at first, so that the diagnosis has healthy traffic to compare with.
/// Later they step well over the server's limit, because a queue that grows
/// slowly causes no miss within a stage.
const RATES: [f64; 11] = [74.0, 77.0, 80.0, 83.0, 86.0, 90.0, 100.0, 115.0, 130.0, 140.0, 150.0];
const STEPS: u32 = RATES.len() as u32;
const RAMP: Duration = Duration::from_secs(5 * STEPS as u64);
/// A round rises from here, which is about half of what the server can complete.
const BASE: f64 = 60.0;
const PEAK: f64 = RATES[RATES.len() - 1];
const MAX_PEAK: f64 = 240.0;
const REST_RATE: f64 = 30.0;
/// Long enough for the server to work off a round's queue.
const REST: Duration = Duration::from_secs(8);

#[cfg(test)]
mod tests {
    use super::*;

    /// Each stage's end and rate.
    fn plan(seconds: Option<u32>) -> Vec<(f64, f64)> {
        let stages = Schedule::new(seconds).stages().take(20);
        stages.map(|stage| (stage.span.end.as_secs_f64(), stage.rate)).collect()
    }

    #[test]
    fn the_load_rises_rests_and_rises_again() {
        let plan = plan(None);
        assert_eq!(plan[..2], [(5.0, 74.0), (10.0, 77.0)]);
        assert_eq!(plan[10..14], [(55.0, 150.0), (63.0, 30.0), (68.0, 74.0), (73.0, 77.0)]);
    }

    #[test]
    fn a_run_of_any_length_reaches_the_peak_and_ends_on_time() {
        assert_eq!(plan(Some(1)), [(1.0, 240.0)]);
        assert_eq!(plan(Some(3)), [(1.0, 120.0), (2.0, 180.0), (3.0, 240.0)]);
        assert_eq!(plan(Some(11))[9..], [(10.0, 211.0), (11.0, 230.0)]);
        assert_eq!(plan(Some(22))[10..], [(22.0, 180.0)]);
        assert_eq!(plan(Some(64))[10..], [(55.0, 150.0), (63.0, 30.0), (64.0, 74.0)]);
    }

    #[test]
    fn each_slot_has_one_arrival() {
        let span = Duration::from_secs(3)..Duration::from_secs(5);
        let stage = Stage { span, rate: 2.0, is_rest: false };
        let arrivals = stage.arrivals(&mut fastrand::Rng::with_seed(1));
        let slots: Vec<_> = arrivals.iter().map(|at| at.as_millis() / 500).collect();
        assert_eq!(slots, [6, 7, 8, 9]);
    }
}
