//! tokentap, metering, beside nginx and HAProxy, which only forward.

use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use tokio::time::sleep;

use crate::load::Workload;
use crate::process::Core;
use crate::results::{Measure, Samples};
use crate::subject::{Kind, Settings, Subject};
use crate::trial::Trial;
use crate::{Result, in_turn, seconds};

#[derive(clap::Args)]
pub struct Options {
    /// What to measure [default: all]
    #[arg(long, value_delimiter = ',')]
    rows: Vec<Row>,
    /// Whom to measure [default: all]
    #[arg(long, value_delimiter = ',')]
    subjects: Vec<Kind>,
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    /// The length of each measurement
    #[arg(long, default_value = "3", value_parser = seconds)]
    seconds: Duration,
    /// Have tokentap write its request log too; the peers still log nothing
    #[arg(long)]
    request_log: bool,
    /// Plot the ratios
    #[arg(long, value_name = "FILE")]
    pub svg: Option<PathBuf>,
}

pub async fn run(options: &Options, taps: &[Subject]) -> Result<Samples> {
    let core = Core::set_aside()?;
    let mut subjects = Vec::new();
    for kind in chosen(&options.subjects) {
        match kind {
            Kind::Tokentap => subjects.extend_from_slice(taps),
            peer => subjects.push(Subject::peer(peer)?),
        }
    }
    let settings = Settings { request_log: options.request_log, ..Settings::default() };

    let mut samples = Samples::default();
    for round in 0..options.rounds {
        eprintln!("round {} of {}", round + 1, options.rounds);
        for row in chosen(&options.rows) {
            for subject in in_turn(&subjects, round) {
                // Without a proxy there is no cost, only the floor under the delays.
                if subject.kind == Kind::Direct && row != Row::Events {
                    continue;
                }
                let figures = async {
                    let trial = Trial::start(subject, &settings, Some(core)).await?;
                    row.measure(trial, subject.kind, options.seconds).await
                };
                let figures =
                    figures.await.map_err(|error| format!("{}: {error}", subject.name))?;
                for (measure, value) in figures {
                    let against = match subject.kind {
                        Kind::Tokentap if measure.must.is_some() => row.peers(),
                        _ => &[],
                    };
                    samples.add(measure, &subject.name, against, value);
                }
            }
        }
    }
    Ok(samples)
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Row {
    /// CPU for each event, and the delay of a chunk
    Events,
    /// CPU for each small unstreamed request
    Small,
    /// CPU for each request with a 500 KB prompt
    Large,
    /// Memory for each of 4,000 streams with 2 KB prompts
    Memory,
    /// Memory for each of 500 streams with 200 KB prompts
    MemoryLarge,
    /// Memory without traffic
    Idle,
}

impl Row {
    async fn measure(
        self,
        mut trial: Trial,
        kind: Kind,
        length: Duration,
    ) -> Result<Vec<(Measure, f64)>> {
        Ok(match self {
            Self::Events => {
                let window = trial.measure(&Workload::streams(500), length).await?;
                let mut figures = vec![
                    (EVENT_RATE, window.events_per_second()),
                    (DELAY_P50, window.delay(0.5)),
                    (DELAY_P99, window.delay(0.99)),
                ];
                if kind != Kind::Direct {
                    figures.push((EVENT_CPU, window.cpu_per_event()));
                }
                figures
            }
            Self::Small => {
                let window = trial.measure(&Workload::requests(64, 200), length).await?;
                vec![(SMALL_CPU, window.cpu_per_request())]
            }
            Self::Large => {
                let window = trial.measure(&Workload::requests(4, 500_000), length).await?;
                vec![(LARGE_CPU, window.cpu_per_request())]
            }
            Self::Memory => {
                let workload = Workload::held_streams(4_000, 2_000);
                vec![(MEMORY, trial.memory_per_stream(&workload).await?)]
            }
            Self::MemoryLarge => {
                let workload = Workload::held_streams(500, 200_000);
                vec![(MEMORY_LARGE, trial.memory_per_stream(&workload).await?)]
            }
            Self::Idle => {
                // This scrapes tokentap once, as Prometheus would have.
                trial.check_counts().await?;
                sleep(Duration::from_millis(300)).await;
                vec![(IDLE, trial.family.memory()? / 1024.0)]
            }
        })
    }

    fn peers(self) -> &'static [&'static str] {
        match self {
            Self::Events | Self::Small | Self::Large => &["nginx", "haproxy"],
            Self::Memory | Self::MemoryLarge | Self::Idle => &["nginx"],
        }
    }
}

/// The values that were asked for, each once; all of them if none was.
fn chosen<T: ValueEnum + PartialEq>(asked: &[T]) -> impl Iterator<Item = T> {
    let all = T::value_variants().iter();
    all.filter(|value| asked.is_empty() || asked.contains(value)).cloned()
}

const EVENT_RATE: Measure = Measure::new("Events delivered, of 25,000 offered", "1/s");
const EVENT_CPU: Measure =
    Measure::new("CPU for each event, 500 streams at 50 events/s", "µs").must(1.15).aim(1.0);
const DELAY_P50: Measure = Measure::new("Delay of a chunk, p50", "µs").must(1.25).aim(1.0);
const DELAY_P99: Measure = Measure::new("Delay of a chunk, p99", "µs").must(1.25).aim(1.0);
const SMALL_CPU: Measure =
    Measure::new("CPU for each small unstreamed request", "µs").must(1.4).aim(1.0);
const LARGE_CPU: Measure =
    Measure::new("CPU for a request with a 500 KB prompt", "µs").must(1.0).aim(0.7);
const MEMORY: Measure =
    Measure::new("Memory for each of 4,000 streams, 2 KB prompts", "KiB").must(2.0).aim(1.0);
const MEMORY_LARGE: Measure =
    Measure::new("Memory for each of 500 streams, 200 KB prompts", "KiB").must(3.0).aim(1.0);
const IDLE: Measure = Measure::new("Idle memory", "MiB").must(1.0).aim(0.5);
