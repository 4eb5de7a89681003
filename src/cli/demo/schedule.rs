//! How the demo's load changes over time. Times count from the start of the demo.

use std::ops::Range;
use std::time::Duration;

/// A schedule repeats rounds of rising stages, with a rest after each round.
#[derive(Clone, Copy)]
pub struct Schedule {
    steps: u32,
    /// The rate of a round's last stage, in requests a second.
    peak: f64,
    /// How long a round lasts, without its rest.
    ramp: Duration,
    end: Duration,
}

/// A stage is a span of time with a constant load.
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

/// The rates of a round's stages. The server can complete about 120 requests a second.
///
/// They rise gently until the tap has the 2,000 requests for a forecast, since it would take a
/// steep rise for a burst. Later they step well over the server's limit, because a queue that grows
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
