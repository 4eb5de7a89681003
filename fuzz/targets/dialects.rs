//! A whole exchange gives one record however it is cut, whose verdict the log reproduces.
//!
//! The input is three bytes of choices, then the request and the parts of the response with a zero
//! byte between them. The parts arrive 100 ms apart.

#![no_main]

use std::time::Duration;

use tokentap::internals::base::budget::Budget;
use tokentap::internals::meter::record::{Fault, Outcome, Record, Verdict};
use tokentap::internals::meter::slo::{Class, Preset};
use tokentap::internals::meter::wire::{FieldValue, Route, WantedField};
use tokentap::internals::meter::{Context, Ending, Keep, Meter, Moment, Observer, Recount};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [path, options, cut, exchange @ ..] = input else { return };
    let path = PATHS[usize::from(*path) % PATHS.len()];
    let whole = play(path, *options, exchange, usize::MAX);
    assert_eq!(play(path, *options, exchange, usize::from(cut % 16) + 1), whole);
});

fn play(path: &str, options: u8, exchange: &[u8], size: usize) -> (Record, Seen) {
    let content_type = CONTENT_TYPES[usize::from(options & 3)].as_bytes();
    let ending = if options & 4 == 0 { Ending::Clean } else { Ending::ClientLeft };
    let keep = if options & 8 == 0 { Keep::Nothing } else { Keep::Everything };
    let status = if options & 16 == 0 { 200 } else { 424 };
    let has_ticks = options & 32 != 0;
    let objectives = Preset::MlperfInteractive.objectives();
    let budget = Budget::new(BUDGET);
    let mut seen = Seen::default();

    let mut meter =
        Meter::new(Route::find(path).unwrap(), &|_| None, &Default::default(), Some(&budget));
    let path = ["metadata", "user"].map(String::from).into();
    meter.look_for([WantedField { path, is_hashed: false }].into());
    let mut parts = exchange.split(|&byte| byte == 0);
    for piece in parts.next().unwrap_or_default().chunks(size) {
        meter.request_bytes(piece, &mut seen);
    }
    seen.label = meter.take_fields().find_map(|(_, value)| match value {
        FieldValue::Text(text) => Some(text),
        FieldValue::Hash(_) => None,
    });
    meter.request_end(keep);
    meter.classify(objectives);
    let mut at = Moment::default();
    meter.response_head(
        at,
        status,
        &|name| (name == "content-type").then_some(content_type),
        &mut seen,
    );
    for part in parts {
        at.elapsed += Duration::from_millis(100);
        if has_ticks {
            meter.progress(at);
        }
        for piece in part.chunks(size) {
            meter.response_bytes(at, piece, &mut seen);
        }
    }
    meter.response_end(at, ending, &mut seen);

    let class = Class { name: "c".into(), matches: Default::default(), objectives, target: 0.99 };
    let context = Context {
        time: jiff::Timestamp::UNIX_EPOCH,
        instance: "host".into(),
        upstream: "up".into(),
        labels: Default::default(),
        in_flight_at_start: 0,
        waiting_at_start: 0,
        upstream_request_id: None,
        request_id: None,
        trace_id: None,
    };
    let record = meter.end(objectives).finish(Recount::default(), &class, context);
    let logged: Record = serde_json::from_slice(&serde_json::to_vec(&record).unwrap()).unwrap();
    assert_eq!(objectives.judge_again(&logged), record.verdict, "{record:?}");
    assert!(record.verdict != Verdict::Good || record.outcome == Outcome::Completed);
    assert!(record.cached_input_tokens <= record.input_tokens);
    assert!(record.reasoning_tokens <= record.output_tokens);
    assert!(budget.share().grow_to(BUDGET));
    (record, seen)
}

#[derive(Debug, Default, PartialEq)]
struct Seen {
    gaps_and_faults: Vec<Result<Duration, Fault>>,
    label: Option<String>,
}

impl Observer for Seen {
    fn gap(&mut self, gap: Duration) {
        self.gaps_and_faults.push(Ok(gap));
    }

    fn fault(&mut self, fault: Fault) {
        self.gaps_and_faults.push(Err(fault));
    }
}

const BUDGET: usize = 16 << 20;
const CONTENT_TYPES: [&str; 4] =
    ["text/event-stream", "application/json", "application/x-ndjson", "text/plain"];
const PATHS: &[&str] = &[
    "/v1/chat/completions",
    "/v1/completions",
    "/completions",
    "/v1/responses",
    "/v1/messages",
    "/models/m:streamGenerateContent",
    "/models/m:generateContent",
    "/api/chat",
    "/api/generate",
    "/generate_stream",
    "/generate",
    "/inference/v1/generate",
    "/completion",
    "/v2/models/m/generate_stream",
    "/v1/embeddings",
    "/invocations",
    "/model/m/converse",
    "/model/m/invoke",
    "/models/m:streamRawPredict",
    "/v2/chat",
    "/classify",
    "/v1/images/generations",
    "/v1beta/interactions",
    "/v1/chat/completions/batch",
];
