//! Compares the cost of tokentap, which meters, with that of nginx and HAProxy, which only forward.

use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use tokio::time::{Instant, sleep};

use crate::exchange::Reply;
use crate::load::Workload;
use crate::process::Cores;
use crate::proxy::{Proxy, ProxyKind, Settings};
use crate::results::{Measure, Samples};
use crate::testbed::Testbed;
use crate::transport::Protocol;
use crate::{Result, chosen, export, rotated, seconds};

#[derive(clap::Args)]
pub struct Options {
    /// What to measure [default: all]
    #[arg(long, value_delimiter = ',')]
    rows: Vec<Row>,
    /// Whom to measure [default: all]
    #[arg(long, value_delimiter = ',')]
    subjects: Vec<ProxyKind>,
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    /// The length of each measurement
    #[arg(long, default_value = "3", value_parser = seconds)]
    seconds: Duration,
    /// Divide the number of clients by this, to try a row out; the figures then fit no title
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..))]
    shrink: u32,
    /// Plot the ratios
    #[arg(long, value_name = "FILE")]
    pub svg: Option<PathBuf>,
}

impl Options {
    fn clients(&self, count: u32) -> u32 {
        count.div_ceil(self.shrink)
    }

    /// These streams end, since only then is a request logged or its span sent.
    fn answers(&self) -> Workload {
        Workload { tokens: 50..=150, ..Workload::streams(self.clients(500)) }
    }

    fn small(&self) -> Workload {
        Workload::requests(self.clients(64), 200)
    }
}

pub async fn run(options: &Options, taps: &[Proxy]) -> Result<Samples> {
    let core = Cores::reserve()?;
    let mut proxies = Vec::new();
    for kind in chosen(&options.subjects) {
        match kind {
            ProxyKind::Tokentap => proxies.extend_from_slice(taps),
            peer => proxies.push(Proxy::peer(peer)?),
        }
    }

    let mut samples = Samples::default();
    for round in 0..options.rounds {
        eprintln!("round {} of {}", round + 1, options.rounds);
        for row in chosen(&options.rows) {
            let settings = row.settings();
            for proxy in rotated(&proxies, round).filter(|proxy| proxy.supports(&settings)) {
                // A direct connection has no cost to measure. It is only the baseline for the
                // delays.
                if proxy.kind == ProxyKind::Direct && row != Row::Events {
                    continue;
                }
                // Its ratio is to the same tap without those settings, and not to another proxy.
                if row == Row::Export {
                    if proxy.kind == ProxyKind::Tokentap {
                        export::Round { number: round, tap: proxy, core, length: options.seconds }
                            .run(&options.answers(), &options.small(), &mut samples)
                            .await?;
                    }
                    continue;
                }
                let figures = async {
                    let testbed = Testbed::start(proxy, &settings, Some(core)).await?;
                    row.measure(testbed, proxy.kind, options).await
                };
                let figures = figures.await.map_err(|error| format!("{}: {error}", proxy.name))?;
                for (measure, value) in figures {
                    let against = match proxy.kind {
                        ProxyKind::Tokentap if measure != EVENT_RATE => row.peers(),
                        _ => &[],
                    };
                    samples.add(measure, &proxy.name, against, value);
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
    /// CPU and the first byte, for 4,000 streams that open within 1 s
    Burst,
    /// CPU for each event, with TLS on both sides
    Tls,
    /// CPU for each event, with clients that speak HTTP/2
    Http2,
    /// CPU for each event, with HTTP/2 on both sides, which nginx cannot do
    Http2Both,
    /// CPU for each event and each small request, while every proxy logs each request
    Log,
    /// CPU for each event and each small request, with spans and native histograms and without
    Export,
    /// CPU for each event, with two threads or workers
    Threads,
    /// CPU for each small unstreamed request
    Small,
    /// CPU for each request with a 500 KB prompt
    Large,
    /// Peak memory for each of 4,000 streams with 2 KB prompts
    Memory,
    /// Peak memory for each of 500 streams with 200 KB prompts
    MemoryLarge,
    /// Peak memory for each of 4,000 requests with 2 KB prompts that wait for a head
    Waiting,
    /// The same with 200 KB prompts
    WaitingLarge,
    /// Peak memory for each of 4,000 clients that are idle after a 200 KB prompt
    IdleClients,
    /// Memory without traffic
    Idle,
}

impl Row {
    fn settings(self) -> Settings {
        let plain = Settings::default();
        let both = |clients| Settings { clients, upstreams: vec![clients], ..Settings::default() };
        match self {
            Self::Tls => both(Protocol::HTTP1_TLS),
            Self::Http2 => Settings { clients: Protocol::HTTP2, ..plain },
            Self::Http2Both => both(Protocol::HTTP2),
            Self::Log => Settings { request_log: true, ..plain },
            Self::Threads => Settings { threads: 2, ..plain },
            _ => plain,
        }
    }

    async fn measure(
        self,
        mut testbed: Testbed,
        kind: ProxyKind,
        options: &Options,
    ) -> Result<Vec<(Measure, f64)>> {
        let length = options.seconds;
        let clients = |count| options.clients(count);
        let streams = Workload::streams(clients(500));
        let small = options.small();
        let mut event_cpu = async |measure| -> Result<_> {
            Ok(vec![(measure, testbed.measure(&streams, length).await?.cpu_per_event())])
        };
        Ok(match self {
            Self::Events => {
                let measurement = testbed.measure(&streams, length).await?;
                let mut figures = vec![
                    (EVENT_RATE, measurement.events_per_second()),
                    (DELAY_P50, measurement.delay(0.5)),
                    (DELAY_P99, measurement.delay(0.99)),
                ];
                if kind != ProxyKind::Direct {
                    figures.push((EVENT_CPU, measurement.cpu_per_event()));
                }
                figures
            }
            Self::Burst => {
                let opening = testbed.measure_opening(&Workload::burst(clients(4_000))).await?;
                vec![
                    (BURST_CPU, opening.cpu_micros_per_stream),
                    (BURST_FIRST_BYTE, opening.median_first_byte_millis),
                ]
            }
            Self::Tls => event_cpu(TLS_CPU).await?,
            Self::Http2 => event_cpu(HTTP2_CPU).await?,
            Self::Http2Both => event_cpu(HTTP2_BOTH_CPU).await?,
            Self::Threads => event_cpu(THREADS_CPU).await?,
            Self::Log => {
                let answers = options.answers();
                vec![
                    (LOG_EVENT_CPU, testbed.measure(&answers, length).await?.cpu_per_event()),
                    (LOG_SMALL_CPU, testbed.measure(&small, length).await?.cpu_per_request()),
                ]
            }
            Self::Export => unreachable!("this row starts testbeds of its own"),
            Self::Small => {
                vec![(SMALL_CPU, testbed.measure(&small, length).await?.cpu_per_request())]
            }
            Self::Large => {
                let workload = Workload::requests(clients(4), 500_000);
                vec![(LARGE_CPU, testbed.measure(&workload, length).await?.cpu_per_request())]
            }
            Self::Memory => {
                let workload = Workload::held_streams(clients(4_000), 2_000);
                vec![(MEMORY, testbed.memory_per_stream(&workload).await?)]
            }
            Self::MemoryLarge => {
                let workload = Workload::held_streams(clients(500), 200_000);
                vec![(MEMORY_LARGE, testbed.memory_per_stream(&workload).await?)]
            }
            Self::Waiting | Self::WaitingLarge => {
                let (measure, bytes) =
                    if self == Self::Waiting { (WAITING, 2_000) } else { (WAITING_LARGE, 200_000) };
                let workload = Workload::crowd(clients(4_000), bytes);
                let reply = Reply::Late(Instant::now() + workload.ramp + Duration::from_secs(1));
                vec![(measure, testbed.memory_per_client(&workload, reply).await?)]
            }
            Self::IdleClients => {
                let workload = Workload::crowd(clients(4_000), 200_000);
                let reply = Reply::Whole { tokens: 1 };
                vec![(IDLE_CLIENTS, testbed.memory_per_client(&workload, reply).await?)]
            }
            Self::Idle => {
                // This scrapes tokentap once, as Prometheus would have.
                testbed.check_counts().await?;
                sleep(Duration::from_millis(300)).await;
                vec![(IDLE, testbed.instance.processes.memory()? / 1024.0)]
            }
        })
    }

    /// The ratio is to the best of these.
    fn peers(self) -> &'static [&'static str] {
        match self {
            Self::Memory
            | Self::MemoryLarge
            | Self::Waiting
            | Self::WaitingLarge
            | Self::IdleClients => &["haproxy"],
            Self::Idle => &["nginx"],
            _ => &["nginx", "haproxy"],
        }
    }
}

const EVENT_RATE: Measure = Measure::new("Events delivered, of 25,000 offered", "1/s");
const EVENT_CPU: Measure =
    Measure::new("CPU for each event, 500 streams at 50 events/s", "µs").must(1.03).aim(0.95);
const DELAY_P50: Measure = Measure::new("Delay of a chunk, p50", "µs").must(1.2).aim(1.0);
const DELAY_P99: Measure = Measure::new("Delay of a chunk, p99", "µs").must(1.5).aim(1.0);
const BURST_CPU: Measure =
    Measure::new("4,000 streams open within 1 s: CPU for each", "µs").must(1.25).aim(1.0);
const BURST_FIRST_BYTE: Measure =
    Measure::new("4,000 streams open within 1 s: first byte, p50", "ms").must(2.0).aim(1.0);
const TLS_CPU: Measure = Measure::new("CPU for each event, TLS on both sides", "µs");
const HTTP2_CPU: Measure = Measure::new("CPU for each event, HTTP/2 from the clients", "µs");
const HTTP2_BOTH_CPU: Measure = Measure::new("CPU for each event, HTTP/2 on both sides", "µs");
const LOG_EVENT_CPU: Measure = Measure::new("CPU for each event, with a request log", "µs");
const LOG_SMALL_CPU: Measure = Measure::new("CPU for each small request, with a request log", "µs");
const THREADS_CPU: Measure = Measure::new("CPU for each event, with two threads", "µs");
const SMALL_CPU: Measure =
    Measure::new("CPU for each small unstreamed request", "µs").must(1.5).aim(1.1);
const LARGE_CPU: Measure =
    Measure::new("CPU for a request with a 500 KB prompt", "µs").must(1.0).aim(0.6);
const MEMORY: Measure =
    Measure::new("Peak memory for each of 4,000 streams, 2 KB prompts", "KiB").must(1.75).aim(1.2);
const MEMORY_LARGE: Measure =
    Measure::new("Peak memory for each of 500 streams, 200 KB prompts", "KiB").must(2.0).aim(1.2);
const WAITING: Measure = Measure::new("Peak memory for each waiting request, 2 KB prompts", "KiB");
const WAITING_LARGE: Measure =
    Measure::new("Peak memory for each waiting request, 200 KB prompts", "KiB");
const IDLE_CLIENTS: Measure = Measure::new("Peak memory for each idle client", "KiB");
const IDLE: Measure = Measure::new("Idle memory", "MiB").must(0.6).aim(0.4);
