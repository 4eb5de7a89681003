//! Many slow streams and every kind of trouble, for a long time.
//!
//! No check depends on how fast anything runs. What each request must come to is worked out from
//! what the upstream really wrote, and every wait is for a condition.

mod books;
mod crowd;

use std::time::Duration;

use tokio::time::{Instant, sleep};

use self::books::Books;
use self::crowd::Crowd;
use crate::process::stream_limit;
use crate::readout::{self, Metrics};
use crate::subject::{Settings, Subject};
use crate::trial::Trial;
use crate::{Result, eventually, seconds};

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, default_value = "1800", value_parser = seconds)]
    seconds: Duration,
    /// How many clients [default: 20 for each second of the run, up to 10,000]
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=10_000))]
    streams: Option<u32>,
}

pub async fn run(options: &Options, tap: &Subject) -> Result<()> {
    let length = options.seconds;
    let wanted = options.streams.unwrap_or((length.as_secs() * 20).clamp(20, 10_000) as u32);
    let streams = wanted.min(stream_limit());
    if streams < wanted {
        println!("The descriptor limit allows {streams} of {wanted} streams: raise `ulimit -Hn`.");
    }
    println!("Soaking {} for {length:?} with {streams} clients.", tap.name);

    let mut soak = Soak {
        trial: Trial::start(tap, &settings(1), None).await?,
        metrics: Metrics::default(),
        books: Books::default(),
        memory: Vec::new(),
        most_open: 0.0,
        reloads: 0,
        objective: 1,
    };
    let result = soak.run(streams, length).await;
    // A crash explains whatever else went wrong.
    soak.trial.ensure_running()?;
    result
}

struct Soak {
    trial: Trial,
    metrics: Metrics,
    books: Books,
    /// KiB, at each step.
    memory: Vec<f64>,
    most_open: f64,
    reloads: u64,
    /// The TTFT objective in force, in seconds.
    objective: u64,
}

impl Soak {
    async fn run(&mut self, streams: u32, length: Duration) -> Result<()> {
        let descriptors = self.descriptors_at_rest().await?;
        let cpu = self.trial.family.cpu()?;
        let start = Instant::now();
        let mut crowd = Crowd::start(&self.trial, streams, length / 10);

        // The run is counted in steps, so that a slow machine skips no kind of trouble. Each third
        // has the same troubles, so that the memory of one compares with that of the next.
        let steps = 3 * STEPS_PER_RESTART * (length.as_secs() / 900).max(1) as u32;
        for step in 1..=steps {
            sleep((length * step / steps).saturating_sub(start.elapsed())).await;
            crowd.ensure_well()?;
            self.scrape().await?;
            self.memory.push(self.trial.family.memory()?);
            if step % STEPS_PER_RELOAD == 0 {
                self.reload().await?;
            }
            if step % STEPS_PER_RESTART == STEPS_PER_RESTART / 2 {
                let began = Instant::now();
                self.trial.upstream.restart((length / 50).min(Duration::from_secs(2))).await?;
                self.books.note_outage(began..Instant::now());
            }
            if step % (steps / 6) == 0 {
                self.report_progress(start)?;
            }
        }

        self.trial.upstream.script().set_winding_up(true);
        for call in self.trial.calls.drain(..) {
            self.books.enter(&call, None)?;
        }
        for (call, reply) in crowd.join().await? {
            self.books.enter(&call, Some(reply))?;
        }
        let share = self.trial.family.cpu()?.since(&cpu)?.div_duration_f64(start.elapsed());
        println!(
            "Every body arrived as it was written. At most {} requests were open, there were {} \
             reloads, and the tap used {:.0}% of a core.",
            self.most_open,
            self.reloads,
            share * 100.0
        );
        self.check_totals().await?;
        self.check_memory()?;
        self.check_descriptors(descriptors).await
    }

    async fn scrape(&mut self) -> Result<()> {
        readout::get(self.trial.site.admin, "/readyz").await?;
        self.metrics.advance(Metrics::scrape(self.trial.site.admin).await?)?;
        self.most_open = self.most_open.max(self.metrics.sum("requests_in_flight", &[]));
        Ok(())
    }

    /// Sets a new objective, or every third time offers a bad file, which must change nothing.
    async fn reload(&mut self) -> Result<()> {
        self.reloads += 1;
        let valid = !self.reloads.is_multiple_of(3);
        if valid {
            self.objective = self.objective % 2 + 1;
            self.trial.reload(&settings(self.objective))?;
        } else {
            self.trial.reload(&Settings { tables: "[[slo".into(), ..settings(self.objective) })?;
        }
        eventually("the reload shows in the metrics", async || {
            self.scrape().await?;
            let objective = [("slo", "default"), ("objective", "ttft")];
            Ok(self.metrics.sum("config_last_reload_successful", &[]) == f64::from(valid)
                && self.metrics.sum("slo_objective_seconds", &objective) == self.objective as f64)
        })
        .await
    }

    fn report_progress(&self, start: Instant) -> Result<()> {
        println!(
            "{:6.0} s {:8} started {:6} open {:8.1} MiB {:6} descriptors",
            start.elapsed().as_secs_f64(),
            self.metrics.sum("requests_started_total", &[]),
            self.metrics.sum("requests_in_flight", &[]),
            self.trial.family.memory()? / 1024.0,
            self.trial.family.descriptors()?,
        );
        Ok(())
    }

    async fn check_totals(&mut self) -> Result<()> {
        // The log goes first, since it can name the request that is wrong.
        self.books.check_log(&self.trial.records(self.books.requests()).await?)?;
        let mut agreement = Ok(());
        let waited = eventually("the metrics agree with the generator", async || {
            self.scrape().await?;
            agreement = self.books.check_metrics(&self.metrics);
            Ok(agreement.is_ok())
        })
        .await;
        agreement.and(waited)?;
        println!("The log and the metrics equal the generator's own counts: {}.", self.books);
        Ok(())
    }

    /// The first third is left to warm up in.
    fn check_memory(&self) -> Result<()> {
        let third = self.memory.len() / 3;
        let peak = |samples: &[f64]| samples.iter().copied().fold(0.0, f64::max) / 1024.0;
        let (middle, last) =
            (peak(&self.memory[third..2 * third]), peak(&self.memory[2 * third..]));
        let figures = format!("{middle:.1} MiB at most in the middle third, {last:.1} in the last");
        if last > middle * MEMORY_GROWTH + MEMORY_SLACK_MIB {
            return Err(format!("memory grows: {figures}").into());
        }
        println!("Memory is flat: {figures}.");
        Ok(())
    }

    async fn check_descriptors(&mut self, before: usize) -> Result<()> {
        let mut after = 0;
        let closed = eventually("the descriptors are closed", async || {
            after = self.trial.family.descriptors()?;
            Ok(after <= before)
        })
        .await;
        closed.map_err(|error| format!("{error} ({before} before the load, {after} after it)"))?;
        println!("Descriptors are flat: {before} before the load, {after} after it.");
        Ok(())
    }

    /// The count once the tap has served a request and a scrape, and its pool has been emptied.
    async fn descriptors_at_rest(&mut self) -> Result<usize> {
        self.scrape().await?;
        let began = Instant::now();
        self.trial.upstream.restart(Duration::from_millis(100)).await?;
        self.books.note_outage(began..Instant::now());
        self.trial.family.descriptors()
    }
}

fn settings(ttft_seconds: u64) -> Settings {
    Settings {
        request_log: true,
        tables: format!(
            "[[slo]]\nname = \"default\"\nttft = \"{ttft_seconds}s\"\ntpot = \"100ms\"\n"
        ),
    }
}

/// In a long run a step is five seconds, and so the upstream restarts every five minutes.
const STEPS_PER_RESTART: u32 = 60;
const STEPS_PER_RELOAD: u32 = 12;

/// How far a later peak may lie above an earlier one by the luck of the load and the allocator.
const MEMORY_GROWTH: f64 = 1.05;
const MEMORY_SLACK_MIB: f64 = 8.0;
