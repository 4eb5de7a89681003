//! Measures the parsers, the metric updates and the forecast alone, with warm caches. Run it with
//! `cargo bench --features internals --bench micro`.

use std::sync::Arc;
use std::time::{Duration, Instant};

use divan::counter::BytesCount;
use divan::{AllocProfiler, Bencher, black_box};

use tokentap::internals::analysis::forecast::{self, simulation::Scenario};
use tokentap::internals::config::{Config, Flags};
use tokentap::internals::export::metrics::{self, ConnectionCounts, Metrics, RequestLabels};
use tokentap::internals::meter::record::{Fault, Operation, Progress, Record};
use tokentap::internals::meter::wire::Route;
use tokentap::internals::meter::{Meter, Moment, Observer};

#[global_allocator]
static ALLOCATOR: AllocProfiler = AllocProfiler::system();

fn main() {
    divan::main();
}

#[divan::bench(args = ["openai", "anthropic", "ollama"])]
fn event(bencher: Bencher<'_, '_>, dialect: &str) {
    let (path, content_type, event) = match dialect {
        "openai" => ("/v1/chat/completions", "text/event-stream", OPENAI),
        "anthropic" => ("/v1/messages", "text/event-stream", ANTHROPIC),
        _ => ("/api/chat", "application/x-ndjson", OLLAMA),
    };
    let mut meter = answered(path, content_type);
    bencher.bench_local(|| {
        meter.response_bytes(Moment::default(), black_box(event.as_bytes()), &mut Faultless)
    });
    assert!(meter.progress(Moment::default()).output_tokens > 0);
}

#[divan::bench(args = ["prose", "code", "escaped Korean"])]
fn prompt_of_500_kb(bencher: Bencher<'_, '_>, kind: &str) {
    let line = match kind {
        "prose" => r"It was a bright cold day, and the queue was growing.\n",
        "code" => r#"    let name = \"value\"; // and \"more\"\n"#,
        _ => r"\uc548\ub155\ud558\uc138\uc694 ",
    };
    let body = format!(
        r#"{{"messages":[{{"content":"{}"}}],"model":"m"}}"#,
        line.repeat(500_000 / line.len())
    );
    bencher.counter(BytesCount::of_str(&body)).bench_local(|| {
        let mut meter = opened("/v1/chat/completions");
        for piece in body.as_bytes().chunks(32 << 10) {
            meter.request_bytes(piece, &mut Faultless);
        }
        assert_eq!(meter.model(), Some("m"));
    });
}

#[divan::bench(sample_count = 10)]
fn forecast_from_20_000_requests(bencher: Bencher<'_, '_>) {
    let scenario = Scenario::CHAT;
    let log = scenario.log(12.0, 20_000, 1);
    bencher.with_inputs(|| log.clone()).bench_local_values(|log| {
        let forecast = forecast::for_replica(log, &[scenario.goal()], scenario.limits());
        assert_eq!(forecast.unknown, None);
    });
}

#[divan::bench]
fn embeddings_of_1_mb(bencher: Bencher<'_, '_>) {
    let vector = format!(r#"{{"embedding":[{}0.5]}},"#, "-0.012345678,".repeat(1023));
    let body = format!(r#"{{"data":[{}{{}}],"usage":{{"prompt_tokens":7}}}}"#, vector.repeat(75));
    bencher.counter(BytesCount::of_str(&body)).bench_local(|| {
        let mut meter = answered("/v1/embeddings", "application/json");
        for piece in body.as_bytes().chunks(32 << 10) {
            meter.response_bytes(Moment::default(), piece, &mut Faultless);
        }
        assert!(meter.is_over());
    });
}

#[divan::bench]
fn metrics_for_a_chunk(bencher: Bencher<'_, '_>) {
    let store = Store::new();
    let mut request = store.metrics.start(&store.name, store.now);
    bencher.bench_local(|| request.gap(black_box(Duration::from_millis(20))));
}

#[divan::bench]
fn metrics_for_a_stream_on_the_tick(bencher: Bencher<'_, '_>) {
    let store = Store::new();
    let mut request = store.metrics.start(&store.name, store.now);
    let mut progress = Progress::default();
    let mut open = metrics::OpenRequests::default();
    bencher.bench_local(|| {
        progress.output_tokens += 1;
        request.gap(Duration::from_millis(20));
        let labels = store.labels("m");
        let mut batch = store.metrics.batch(store.now);
        batch.update(&mut request, Some(&labels), Some("m"), &progress, &mut open);
    });
}

#[divan::bench]
fn metrics_for_a_request(bencher: Bencher<'_, '_>) {
    let store = Store::new();
    bencher.bench_local(|| store.count("m"));
}

/// The part of a scrape that holds the lock, and the part that does not.
#[divan::bench(args = ["snapshot", "exposition"])]
fn scrape_of_20_models(bencher: Bencher<'_, '_>, part: &str) {
    let store = Store::new();
    for model in 0..20 {
        store.count(&format!("m{model}"));
    }
    let snapshot = store.metrics.snapshot(store.now);
    match part {
        "snapshot" => bencher.bench_local(|| store.metrics.snapshot(store.now)),
        _ => bencher.bench_local(|| {
            let mut out = Vec::new();
            let (format, connections) = (metrics::Format::Text, ConnectionCounts::default());
            metrics::expose(&mut out, format, &snapshot, &store.config, connections).unwrap();
            out
        }),
    }
}

fn opened(path: &str) -> Box<Meter> {
    Meter::new(Route::find(path).unwrap(), &|_| None, &Default::default(), None)
}

fn answered(path: &str, content_type: &'static str) -> Box<Meter> {
    let mut meter = opened(path);
    let headers = |name: &str| (name == "content-type").then_some(content_type.as_bytes());
    meter.response_head(Moment::default(), 200, &headers, &mut Faultless);
    meter
}

struct Faultless;

impl Observer for Faultless {
    fn gap(&mut self, _: Duration) {}

    fn fault(&mut self, fault: Fault) {
        panic!("{fault:?}");
    }
}

struct Store {
    config: Config,
    metrics: Arc<Metrics>,
    name: Arc<str>,
    record: Record,
    now: Instant,
}

impl Store {
    fn new() -> Self {
        let flags = Flags { upstream: Some("http://127.0.0.1:1".into()), ..Flags::default() };
        let config = Config::load(&flags).unwrap();
        let now = Instant::now();
        let record = include_str!("../tests/data/requests-v1.jsonl").lines().next().unwrap();
        let record = serde_json::from_str(record).unwrap();
        Self { metrics: Metrics::new(&config, now), config, name: "default".into(), record, now }
    }

    fn labels<'a>(&'a self, model: &'a str) -> RequestLabels<'a> {
        RequestLabels {
            model: Some(model),
            operation: Operation::Chat,
            slo: &self.name,
            custom: &[],
            is_accepted: true,
        }
    }

    fn count(&self, model: &str) {
        let mut request = self.metrics.start(&self.name, self.now);
        self.metrics.count_response(&self.name, 200);
        request.end(&self.labels(model), self.record.outcome, self.now);
        request.count_record(&self.record, self.now);
    }
}

const OPENAI: &str = concat!(
    r#"data: {"id":"chatcmpl-0123456789abcdef0123456789abcdef","object":"chat.completion.chunk","#,
    r#""created":1760000000,"model":"llama-3.1-8b","choices":[{"index":0,"#,
    r#""delta":{"content":" token"},"logprobs":null,"finish_reason":null}]}"#,
    "\n\n"
);
const ANTHROPIC: &str = concat!(
    "event: content_block_delta\n",
    r#"data: {"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":" token"}}"#,
    "\n\n"
);
const OLLAMA: &str = concat!(
    r#"{"model":"llama","created_at":"2026-01-01T00:00:00.000000Z","#,
    r#""message":{"role":"assistant","content":" token"},"done":false}"#,
    "\n"
);
