//! The soak test: many slow streams in every protocol, through faults and [`Event`]s, for long.
//!
//! No check depends on how fast anything runs. Each request's expected outcome follows from what
//! the upstream really wrote, and every wait is for a condition.

mod clients;
mod expected;
mod plan;
mod taps;
mod timing;

use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::Signal;
use tokio::time::{Instant, sleep};

use self::clients::{Crowd, SoakClients};
use self::expected::{History, Observed};
use self::plan::{Event, Plan};
use self::taps::Taps;
use self::timing::{Limits, PAUSE, Pauses};
use crate::control::{Control, Goaway};
use crate::load::{Load, Workload};
use crate::process::stream_limit;
use crate::proxy::{Proxy, Settings};
use crate::testbed::Testbed;
use crate::transport::Protocol;
use crate::{Result, chosen, seconds, wait_until};

#[derive(clap::Args)]
pub struct Options {
    /// How long the load runs; the tap's pauses come on top
    #[arg(long, default_value = "1800", value_parser = seconds)]
    seconds: Duration,
    /// How many clients [default: 20 for each second of the run, up to 10,000]
    #[arg(long, value_parser = clap::value_parser!(u32).range(20..=10_000))]
    streams: Option<u32>,
    /// What happens during the run; name a few to narrow a failure down [default: all]
    #[arg(long, value_delimiter = ',')]
    events: Vec<Event>,
}

pub async fn run(options: &Options, tap: &Proxy) -> Result<()> {
    let length = options.seconds;
    let wanted = options.streams.unwrap_or((length.as_secs() * 20).clamp(20, 10_000) as u32);
    let streams = wanted.min(stream_limit());
    if streams < wanted {
        println!("The descriptor limit allows {streams} of {wanted} streams: raise `ulimit -Hn`.");
    }
    println!("Soaking {} for {length:?} with {streams} clients.", tap.name);

    // A tap serves either with TLS or without it, so two share the clients.
    let plan = Plan {
        length,
        clients: streams / 2,
        tls: false,
        limits: Limits::for_clients(streams),
        events: chosen(&options.events).collect(),
    };
    let mut plain = Soak::start(tap, plan.clone()).await?;
    let mut tls = Soak::start(tap, Plan { tls: true, ..plan }).await?;
    tokio::try_join!(plain.run(), tls.run())?;
    Ok(())
}

/// The soak of one tap, and of those that replace it.
struct Soak {
    plan: Plan,
    taps: Taps,
    control: Arc<Control>,
    pauses: Arc<Pauses>,
    outages: Vec<Range<Instant>>,
    /// The memory in use at every fourth step, in KiB.
    memory: Vec<f64>,
    most_open: f64,
    reloads: u32,
    /// The TTFT objective in force.
    ttft: Duration,
}

impl Soak {
    async fn start(tap: &Proxy, plan: Plan) -> Result<Self> {
        let testbed = Testbed::start(tap, &plan.patient_settings(), None).await?;
        let control = testbed.upstream.control();
        control.skip_turns();
        Ok(Self {
            control,
            taps: Taps::new(testbed),
            pauses: Arc::default(),
            outages: Vec::new(),
            memory: Vec::new(),
            most_open: 0.0,
            reloads: 0,
            ttft: plan.limits.silence(),
            plan,
        })
    }

    async fn run(&mut self) -> Result<()> {
        let result = self.run_and_check().await.map_err(|error| {
            let said = self.taps.testbed.instance.output_tail();
            format!("{error}\nIts last diagnostics:\n{said}").into()
        });
        // A crash explains whatever else went wrong.
        let result = self.taps.ensure_running().and(result);
        result.map_err(|error| format!("the {} tap: {error}", self.name()).into())
    }

    async fn run_and_check(&mut self) -> Result<()> {
        let descriptors = self.descriptors_at_rest().await?;
        if self.plan.has(Event::StreamLimit) {
            self.exceed_stream_limit().await?;
        }
        self.control.http2().refuses = self.plan.has(Event::Refusal);
        self.load_settings(&self.plan.settings(self.ttft), true).await?;

        let observed = self.apply_load().await?;
        self.check_totals(&observed).await?;
        self.check_memory()?;
        self.check_descriptors(descriptors).await?;
        self.taps.stop().await?;
        self.control.check_for_repeats()
    }

    /// The count once the tap has served a request and a scrape, and its pool has been emptied.
    async fn descriptors_at_rest(&mut self) -> Result<usize> {
        self.taps.scrape().await?;
        self.restart_upstream(Duration::from_millis(100)).await?;
        self.taps.most_descriptors()
    }

    /// Holds more endless streams than a connection takes. One that is queued never gets a token.
    async fn exceed_stream_limit(&mut self) -> Result<()> {
        self.control.http2().stream_limit = Some(STREAM_LIMIT);
        let testbed = &mut self.taps.testbed;
        let workload = Workload { ramp: Duration::ZERO, ..Workload::streams(2 * STREAM_LIMIT + 1) };
        for upstream in [Protocol::HTTP2, Protocol::HTTP2_TLS] {
            let clients = testbed.clients(Protocol { tls: self.plan.tls, http2: false })?;
            let clients = clients.map(|mut client| {
                client.route_to(upstream);
                client
            });
            let load = Load::start(&workload, clients).await;
            let load = load.map_err(|error| format!("beyond a limit of streams: {error}"))?;
            testbed.stop_load(load).await?;
        }
        Ok(())
    }

    async fn apply_load(&mut self) -> Result<Vec<Observed>> {
        let Plan { length, clients, tls, limits, .. } = self.plan;
        let crowd = Crowd { clients, tls, ramp: length / 10, limits };
        let mut clients = SoakClients::start(&self.taps.testbed, crowd, &self.pauses)?;
        let start = Instant::now();
        let mut scraped = start;
        let steps = self.plan.steps();
        for step in 1..=steps {
            let elapsed = self.pauses.running_time(start..Instant::now());
            sleep((length * step / steps).saturating_sub(elapsed)).await;
            clients.check_for_failure()?;
            if scraped.elapsed() >= SHORTEST_SCRAPE_INTERVAL {
                self.scrape().await?;
                scraped = Instant::now();
            }
            if step.is_multiple_of(4) {
                self.memory.push(self.taps.testbed.instance.processes.memory()?);
            }
            for event in self.plan.events_at(step) {
                self.cause(event, &mut clients).await?;
            }
            if step % (steps / 6) == 0 {
                self.report_progress(start).await?;
            }
        }
        wait_until("every mix of protocols is served, and a stream refused", async || {
            clients.check_for_failure()?;
            let faults = self.control.http2();
            Ok(clients.have_tried_every_mix() && (!faults.refuses || faults.refusals > 0))
        })
        .await?;

        self.control.set_stopping(true);
        let observed = clients.join().await?;
        let faults = self.control.http2();
        self.say(format_args!(
            "Every body arrived as it was written. At most {} requests were open. There were {} \
             reloads, {} replacements, {} GOAWAYs, {} refused streams and {:.0?} of pauses.",
            self.most_open,
            self.reloads,
            self.taps.replacements(),
            faults.goaways.len(),
            faults.refusals,
            self.pauses.within(&(start..Instant::now())),
        ));
        Ok(observed)
    }

    async fn cause(&mut self, event: Event, clients: &mut SoakClients) -> Result<()> {
        match event {
            Event::Reload => self.reload().await,
            Event::Restart => {
                self.restart_upstream((self.plan.length / 50).min(Duration::from_secs(2))).await
            }
            Event::Pause => self.pause().await,
            Event::Replacement => self.taps.replace(&self.plan.settings(self.ttft)).await,
            Event::Goaway => self.go_away(clients).await,
            Event::Refusal | Event::StreamLimit | Event::Ping => Ok(()),
        }
    }

    /// Sets a new objective, or every third time offers a bad file, which must change nothing.
    async fn reload(&mut self) -> Result<()> {
        self.reloads += 1;
        if self.reloads.is_multiple_of(3) {
            let settings = Settings { tables: "[[slo".into(), ..self.plan.settings(self.ttft) };
            return self.load_settings(&settings, false).await;
        }
        self.ttft = self.plan.limits.silence() + Duration::from_millis(100) * (self.reloads % 3);
        self.load_settings(&self.plan.settings(self.ttft), true).await
    }

    async fn load_settings(&mut self, settings: &Settings, are_valid: bool) -> Result<()> {
        self.taps.testbed.instance.reload(settings)?;
        wait_until("the reload shows in the metrics", async || {
            self.scrape().await?;
            let metrics = &self.taps.metrics;
            let ttft = metrics.sum("slo_objective_seconds", &[("objective", "ttft")]);
            Ok(metrics.sum("config_last_reload_successful", &[]) == f64::from(are_valid)
                && (ttft - self.ttft.as_secs_f64()).abs() < 1e-6)
        })
        .await
    }

    async fn restart_upstream(&mut self, outage: Duration) -> Result<()> {
        let began = Instant::now();
        self.taps.testbed.upstream.restart(outage).await?;
        self.outages.push(began..Instant::now());
        Ok(())
    }

    async fn pause(&mut self) -> Result<()> {
        self.taps.signal(Signal::STOP)?;
        self.pauses.begin();
        sleep(PAUSE).await;
        self.pauses.end();
        self.taps.signal(Signal::CONT)
    }

    /// Sends the two kinds of GOAWAY in turn.
    async fn go_away(&mut self, clients: &mut SoakClients) -> Result<()> {
        let sent = self.control.http2().goaways.len();
        let goaway = if sent.is_multiple_of(2) { Goaway::Sudden } else { Goaway::Graceful };
        self.control.http2().next_goaway = Some(goaway);
        wait_until("an upstream has sent GOAWAY", async || {
            clients.check_for_failure()?;
            Ok(self.control.http2().goaways.len() > sent)
        })
        .await
    }

    async fn scrape(&mut self) -> Result<()> {
        self.taps.scrape().await?;
        self.most_open = self.most_open.max(self.taps.metrics.sum("requests_in_flight", &[]));
        Ok(())
    }

    async fn report_progress(&mut self, start: Instant) -> Result<()> {
        let metrics = self.taps.scrape_all().await?;
        let processes = &self.taps.testbed.instance.processes;
        self.say(format_args!(
            "{:6.0} s {:8} started {:6} open {:8.1} MiB {:6} descriptors {:7.1} s of CPU",
            start.elapsed().as_secs_f64(),
            metrics.sum("requests_started_total", &[]),
            metrics.sum("requests_in_flight", &[]),
            processes.memory()? / 1024.0,
            processes.descriptors()?,
            processes.cpu()?.total().as_secs_f64(),
        ));
        Ok(())
    }

    async fn check_totals(&mut self, observed: &[Observed]) -> Result<()> {
        // The log goes first, since it can name the request that is wrong.
        let ordinary = &self.taps.testbed.calls;
        let records = self.taps.records(ordinary.len() + observed.len()).await?;
        let goaways = self.control.http2().goaways.clone();
        let history = History {
            limits: self.plan.limits,
            pauses: &self.pauses,
            outages: &self.outages,
            goaways: &goaways,
        };
        let totals = history.check_log(ordinary, observed, &records)?;

        let mut agreement = Ok(());
        let waited = wait_until("the metrics agree with the generator", async || {
            agreement = totals.check_metrics(&self.taps.scrape_all().await?);
            Ok(agreement.is_ok())
        })
        .await;
        agreement.and(waited)?;
        self.say(format_args!("The logs and the metrics equal the generator's counts: {totals}."));
        Ok(())
    }

    /// Compares the last third with the middle one. The first third is the warm-up.
    fn check_memory(&self) -> Result<()> {
        let third = self.memory.len() / 3;
        let peak = |samples: &[f64]| samples.iter().copied().fold(0.0, f64::max) / 1024.0;
        let (middle, last) =
            (peak(&self.memory[third..2 * third]), peak(&self.memory[2 * third..]));
        let figures = format!("{middle:.1} MiB at most in the middle third, {last:.1} in the last");
        if last > middle * MEMORY_GROWTH + MEMORY_SLACK_MIB {
            return Err(format!("memory grows: {figures}").into());
        }
        self.say(format_args!("Memory is flat: {figures}."));
        Ok(())
    }

    async fn check_descriptors(&mut self, before: usize) -> Result<()> {
        let mut after = 0;
        let closed = wait_until("the descriptors are closed", async || {
            after = self.taps.most_descriptors()?;
            Ok(after <= before)
        })
        .await;
        let figures = format!("{before} before the load, {after} after it");
        closed.map_err(|error| format!("{error} ({figures})"))?;
        self.say(format_args!("Descriptors are flat: {figures}."));
        Ok(())
    }

    fn name(&self) -> &'static str {
        if self.plan.tls { "TLS" } else { "plain" }
    }

    fn say(&self, line: fmt::Arguments<'_>) {
        println!("{:5} | {line}", self.name());
    }
}

const STREAM_LIMIT: u32 = 8;

/// A short run has steps of a few milliseconds, and would do little else than scrape at each.
const SHORTEST_SCRAPE_INTERVAL: Duration = Duration::from_secs(2);

/// A later peak may exceed an earlier one by this factor, plus the slack, through chance alone.
const MEMORY_GROWTH: f64 = 1.05;
const MEMORY_SLACK_MIB: f64 = 8.0;
