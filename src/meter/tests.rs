//! Whole exchanges through the meter. Times are milliseconds since the request's head.

/// Asserts some fields of a record, as the request log spells them.
macro_rules! assert_logged {
    ($record:expr, $fields:tt $(, $case:expr)?) => {{
        let logged = serde_json::json!($record);
        let expected = serde_json::json!($fields);
        let keys = expected.as_object().unwrap().keys();
        let found: serde_json::Value = keys.map(|key| (key, logged.get(key).unwrap().clone())).collect();
        assert_eq!(found, expected $(, "{}", $case)?);
    }};
}

mod agents;
mod counts;
mod dialects;
mod framing;
mod hosted;
mod media;
mod outcomes;
mod recordings;
mod timing;
mod verdicts;

use std::time::Duration;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::record::{ErrorCode, Fault, Outcome, Phase, Progress, Record, Verdict};
use super::slo::{Class, Match, Objectives};
use super::wire::{DecoderBudgets, Route};
use super::*;
use crate::base::budget::Budget;

/// Calls a meter in the order in which the proxy does.
struct Exchange {
    meter: Box<Meter>,
    objectives: Objectives,
    waits: ClientWait,
    paused: Duration,
    seen: Seen,
}

#[derive(Debug, Default, PartialEq)]
struct Seen {
    gaps: Vec<Duration>,
    faults: Vec<Fault>,
}

impl Observer for Seen {
    fn gap(&mut self, gap: Duration) {
        self.gaps.push(gap);
    }

    fn fault(&mut self, fault: Fault) {
        self.faults.push(fault);
    }
}

impl Exchange {
    /// A request whose body is yet to come.
    fn open(path: &str, headers: HeaderList<'_>, text: Option<&Budget>) -> Self {
        let route = Route::find(path).unwrap();
        let decoders = DecoderBudgets::default();
        Self {
            meter: Meter::new(route, &|name| header(headers, name), &decoders, text),
            objectives: Objectives::default(),
            waits: ClientWait::default(),
            paused: Duration::ZERO,
            seen: Seen::default(),
        }
    }

    fn post(path: &str, body: &str) -> Self {
        Self::open(path, &[], None).upload(body, Keep::Nothing)
    }

    /// A chat request for a stream, whose head comes at once.
    fn stream() -> Self {
        Self::post(CHAT, STREAM).head(0, 200, SSE)
    }

    fn upload(mut self, body: impl AsRef<[u8]>, keep: Keep) -> Self {
        self.meter.request_bytes(body.as_ref(), &mut self.seen);
        self.meter.request_end(keep);
        self
    }

    fn judged_by(mut self, objectives: Objectives) -> Self {
        self.objectives = objectives;
        self.meter.classify(objectives);
        self
    }

    fn head(mut self, at: u64, status: u16, headers: HeaderList<'_>) -> Self {
        let at = self.moment(at);
        self.meter.response_head(at, status, &|name| header(headers, name), &mut self.seen);
        self.meter.response_times(headers.iter().map(|&(name, value)| (name, value.as_bytes())));
        self
    }

    fn send(mut self, at: u64, bytes: impl AsRef<[u8]>) -> Self {
        self.meter.response_bytes(self.moment(at), bytes.as_ref(), &mut self.seen);
        while self.meter.metered() == Metered::Partly {
            self.meter.response_bytes(self.moment(at), &[], &mut self.seen);
        }
        self
    }

    /// Events of one token each.
    fn tokens(self, count: u64, first: u64, gap: u64) -> Self {
        (0..count).fold(self, |exchange, i| exchange.send(first + i * gap, token()))
    }

    fn wait(mut self, wait: Wait, from: u64, to: u64) -> Self {
        self.waits.begin(wait, ms(from) - self.paused);
        self.waits.end(wait, ms(to) - self.paused);
        self
    }

    /// The tap itself stands still for this long, between the last step and the next.
    fn pause(mut self, length: u64) -> Self {
        self.paused += ms(length);
        self
    }

    fn moment(&self, at: u64) -> Moment {
        self.waits.moment(ms(at) - self.paused).with_pauses_until(ms(at))
    }

    fn progress(&mut self, at: u64) -> Progress {
        self.meter.progress(self.moment(at))
    }

    /// Ends a chat stream as OpenAI does, with 5 input tokens.
    fn complete(self, at: u64, output: u64) -> Record {
        self.send(at, finish(0) + &usage(5, output) + DONE).end(at, Ending::Clean)
    }

    fn end(self, at: u64, ending: Ending) -> Record {
        self.end_counted(at, ending, |_| Recount::default()).0
    }

    /// Ends the exchange with a tokenizer's counts. It also asserts that the record reads back from
    /// the log unchanged, and is judged the same there.
    fn end_counted(
        mut self,
        at: u64,
        ending: Ending,
        count: impl FnOnce(&Ended) -> Recount,
    ) -> (Record, Seen) {
        self.meter.response_end(self.moment(at), ending, &mut self.seen);
        let objectives = self.objectives;
        let class = Class { name: "c".into(), matches: Match::default(), objectives, target: 0.9 };
        let context = Context {
            time: Timestamp::UNIX_EPOCH,
            instance: "host".into(),
            upstream: "up".into(),
            labels: Default::default(),
            in_flight_at_start: 3,
            waiting_at_start: 2,
            upstream_request_id: None,
            request_id: None,
            trace_id: None,
        };
        let ended = self.meter.end(objectives);
        let recount = count(&ended);
        let record = ended.finish(recount, &class, context);

        let logged: Record = serde_json::from_str(&json!(record).to_string()).unwrap();
        assert_eq!(logged, record);
        assert_eq!(objectives.judge_again(&logged), record.verdict, "{}", json!(record));
        (record, self.seen)
    }
}

/// The record and the faults of a 200, which must be the same whole and byte by byte.
fn read_with_faults(
    path: &str,
    request: &str,
    headers: HeaderList<'_>,
    body: impl AsRef<[u8]>,
) -> (Record, Vec<Fault>) {
    let [whole, by_byte] = [usize::MAX, 1].map(|size| {
        let exchange = Exchange::post(path, request).head(0, 200, headers);
        let exchange = body.as_ref().chunks(size).fold(exchange, |to, piece| to.send(100, piece));
        exchange.end_counted(100, Ending::Clean, |_| Recount::default())
    });
    assert_eq!(whole, by_byte);
    (whole.0, whole.1.faults)
}

#[track_caller]
fn read(path: &str, request: &str, headers: HeaderList<'_>, body: impl AsRef<[u8]>) -> Record {
    let (record, faults) = read_with_faults(path, request, headers, body);
    assert_eq!(faults, []);
    record
}

/// Returns the indexes of the events that count as output.
fn outputs_among(path: &str, headers: HeaderList<'_>, events: &[String]) -> Vec<u128> {
    let exchange = Exchange::post(path, STREAM).head(0, 200, headers);
    let mut exchange = (0..).zip(events).fold(exchange, |to, (at, event)| to.send(at, event));
    assert_eq!(exchange.seen.faults, []);
    let mut gaps = std::mem::take(&mut exchange.seen.gaps).into_iter();
    let first = exchange.progress(events.len() as u64).ttft;
    std::iter::successors(first, |&at| Some(at + gaps.next()?)).map(|at| at.as_millis()).collect()
}

fn sse(data: Value) -> String {
    format!("data: {data}\n\n")
}

/// An event with one choice.
fn choice(fields: Value) -> String {
    sse(json!({ "choices": [fields] }))
}

fn delta(index: u32, delta: Value) -> String {
    sse(json!({ "choices": [{ "index": index, "delta": delta, "finish_reason": null }] }))
}

fn role() -> String {
    delta(0, json!({ "role": "assistant", "content": "" }))
}

fn token() -> String {
    delta(0, json!({ "content": " to" }))
}

fn finish(index: u32) -> String {
    sse(json!({ "choices": [{ "index": index, "delta": {}, "finish_reason": "stop" }] }))
}

fn counts(input: u64, output: u64) -> Value {
    json!({ "prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output })
}

fn usage(input: u64, output: u64) -> String {
    sse(json!({ "choices": [], "usage": counts(input, output) }))
}

fn whole_answer(output: u64) -> String {
    let choice = json!({ "message": { "content": "Hi" }, "finish_reason": "stop" });
    json!({ "choices": [choice], "usage": counts(5, output) }).to_string()
}

fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

type HeaderList<'a> = &'a [(&'a str, &'a str)];

fn header<'a>(headers: HeaderList<'a>, name: &str) -> Option<&'a [u8]> {
    headers.iter().find(|header| header.0 == name).map(|header| header.1.as_bytes())
}

const SSE: HeaderList<'_> = &[("content-type", "text/event-stream; charset=utf-8")];
const NDJSON: HeaderList<'_> = &[("content-type", "application/x-ndjson")];
const JSON: HeaderList<'_> = &[("content-type", "application/json")];
const CHAT: &str = "/v1/chat/completions";
const STREAM: &str = r#"{"stream":true}"#;
const DONE: &str = "data: [DONE]\n\n";
const ERROR: &str = "data: {\"error\":{\"message\":\"out of memory\"}}\n\n";
