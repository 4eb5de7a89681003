//! Exchanges with real servers, from `tests/recordings`, and what holds for every exchange.
//! Random cases come from a fixed seed.

use std::fs;

use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use serde::Deserialize;

use super::*;
use crate::meter::record::TokenSource;

#[derive(Debug, Deserialize)]
pub(super) struct Recording {
    truth: Truth,
    path: String,
    request: String,
    status: u16,
    content_type: String,
    head_ms: f64,
    pub(super) chunks: Vec<(f64, String)>,
}

#[derive(Debug, Deserialize)]
struct Truth {
    input_tokens: Option<u64>,
    output_tokens: Option<u64>,
    /// If this is false, the counts come from a second run that asked for them.
    in_response: bool,
    /// Given only where the status does not tell it.
    outcome: Option<Outcome>,
}

impl Recording {
    #[expect(clippy::disallowed_methods, reason = "the recordings are files")]
    pub(super) fn all() -> Vec<(String, Self)> {
        let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/recordings"));
        let mut paths: Vec<_> = folder.unwrap().map(|entry| entry.unwrap().path()).collect();
        paths.retain(|path| path.extension().is_some_and(|end| end == "json"));
        paths.sort();
        assert!(!paths.is_empty());
        let load = |path| serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
        paths.iter().map(|path| (path.display().to_string(), load(path))).collect()
    }

    /// Plays the exchange with its timings, each body in pieces of the sizes given.
    pub(super) fn replay(&self, mut sizes: impl Iterator<Item = usize>) -> (Record, Seen) {
        let mut pieces = |text| cut(str::as_bytes(text), &mut sizes);
        let mut exchange = Exchange::open(&self.path, &[], None);
        for piece in pieces(&self.request) {
            exchange.meter.request_bytes(piece, &mut exchange.seen);
        }
        let mut at = self.head_ms as u64;
        let headers = [("content-type", &*self.content_type)];
        exchange = exchange.upload("", Keep::Nothing).head(at, self.status, &headers);
        for (arrival, text) in &self.chunks {
            at = *arrival as u64;
            exchange = pieces(text).into_iter().fold(exchange, |to, piece| to.send(at, piece));
        }
        exchange.end_counted(at, Ending::Clean, |_| Recount::default())
    }
}

#[test]
fn the_counts_are_the_servers_own() {
    for (name, recording) in Recording::all() {
        let ((record, seen), truth) = (recording.replay(std::iter::empty()), &recording.truth);
        let outcome = truth.outcome.or(Outcome::of_status(recording.status));
        assert_eq!(record.outcome, outcome.unwrap_or(Outcome::Completed), "{name}");
        if outcome.is_some() && truth.input_tokens.is_none() && record.ttft_seconds.is_some() {
            // The server died in mid-answer, and counted nothing.
            assert_eq!(record.output_tokens_source, Some(TokenSource::Estimate), "{name}");
            continue;
        }
        if outcome.is_some() && truth.input_tokens.is_none() {
            assert_eq!((record.input_tokens, record.output_tokens), (None, None), "{name}");
            continue;
        }

        let generates = record.operation.unwrap().generates();
        let source = if truth.in_response { TokenSource::Usage } else { TokenSource::Estimate };
        assert_eq!(seen.faults, [], "{name}");
        assert_eq!(record.input_tokens_source, Some(source), "{name}");
        assert_eq!(record.output_tokens_source, generates.then_some(source), "{name}");
        assert_eq!(record.finish_reason.is_some(), generates, "{name}");
        assert_eq!(record.ttft_seconds.is_some(), name.contains("-stream"), "{name}");
        if truth.in_response {
            assert_eq!(record.input_tokens, truth.input_tokens, "{name}");
            assert_eq!(record.output_tokens, truth.output_tokens.filter(|_| generates), "{name}");
        } else {
            // These servers put at least one token in each event.
            assert_eq!(record.output_tokens, Some(seen.gaps.len() as u64 + 1), "{name}");
            assert!(record.output_tokens <= truth.output_tokens, "{name}");
        }
    }
}

/// Pieces of these sizes, and then the rest.
pub(super) fn cut<'a>(
    mut bytes: &'a [u8],
    sizes: &mut impl Iterator<Item = usize>,
) -> Vec<&'a [u8]> {
    let mut pieces = Vec::new();
    while !bytes.is_empty() {
        let size = sizes.next().map_or(bytes.len(), |size| size.min(bytes.len()));
        pieces.extend(bytes.split_off(..size));
    }
    pieces
}

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

#[derive(Clone, Debug)]
enum Step {
    Tick,
    Head(u16, HeaderList<'static>),
    Send(String),
    /// The client reads slowly, and then comes this output.
    SendAfterWait(String),
}

fn objectives() -> impl Strategy<Value = Objectives> {
    let bound = |most: u64| option::weighted(0.6, (1..most).prop_map(ms));
    (bound(900), bound(9000), bound(200), bound(900), bound(3000)).prop_map(
        |(ttft, ttft_per_1k_input_tokens, tpot, max_gap, e2e)| Objectives {
            ttft,
            ttft_per_1k_input_tokens,
            tpot,
            max_gap,
            e2e,
        },
    )
}

/// What a server does, each step with the pause before it. It may stop anywhere.
fn steps() -> impl Strategy<Value = Vec<(u64, Step)>> {
    let odd = vec![role(), finish(1), ERROR.into(), "data: {]\n\n".into(), ":\n\n".into()];
    let event = prop_oneof![
        1 => Just(Step::Send("data: keep-alive\n\n".into())),
        6 => Just(Step::Send(token())),
        1 => Just(Step::SendAfterWait(token())),
        1 => Just(Step::Send(delta(1, json!({ "reasoning": "Hm" })))),
        1 => Just(Step::Send(delta(0, json!({ "tool_calls": [{ "function": { "name": "f" } }] })))),
        1 => select(odd).prop_map(Step::Send),
    ];
    let stream = (vec(event, 0..8), 0..40u64).prop_map(|(events, output)| {
        let end = [finish(0), usage(5, output), DONE.into()].map(Step::Send);
        [&[Step::Head(200, SSE)], &events[..], &end].concat()
    });
    let whole =
        (select(&[200, 200, 200, 400, 429, 500][..]), 0..40u64).prop_map(|(status, output)| {
            vec![Step::Head(status, JSON), Step::Send(whole_answer(output))]
        });
    let opaque = (0..4usize).prop_map(|count| {
        let head = Step::Head(200, &[("content-encoding", "compress")]);
        [vec![head], vec![Step::Send("?".into()); count]].concat()
    });
    let pauses = vec(prop_oneof![3 => 0..60u64, 1 => 0..700u64], 24);
    (prop_oneof![3 => stream, 2 => whole, 1 => opaque], pauses, 0..40usize).prop_map(
        |(steps, pauses, length)| {
            let with_ticks = steps.into_iter().flat_map(|step| [Step::Tick, step]);
            pauses.into_iter().zip(with_ticks).take(length).collect()
        },
    )
}

const REQUESTS: &[&str] = &[
    STREAM,
    r#"{"stream":true,"n":2}"#,
    r#"{"stream":true,"max_tokens":4}"#,
    "{}     ",
    r#"{"max_tokens":9}"#,
];
const ENDINGS: &[Ending] = &[
    Ending::Clean,
    Ending::Failed(ErrorCode::BodyBroken),
    Ending::ClientLeft,
    Ending::Failed(ErrorCode::ClientTimeout),
    Ending::Failed(ErrorCode::SilenceTimeout),
    Ending::Failed(ErrorCode::ShuttingDown),
];

proptest! {
    #![proptest_config(seeded(2000))]

    /// `Exchange::end` also asserts that the log's line gets the same verdict.
    #[test]
    fn however_a_request_ends_its_first_verdict_is_its_only_one(
        request in select(REQUESTS),
        objectives in objectives(),
        upload in prop_oneof![Just(0), 0..500u64],
        steps in steps(),
        (last_pause, ending) in (0..2000u64, select(ENDINGS)),
    ) {
        let mut exchange = Exchange::post(CHAT, request).wait(Wait::Upload, 0, upload);
        exchange = exchange.judged_by(objectives);
        let mut at = upload;
        let mut first = None;
        for (pause, step) in steps {
            at += pause;
            exchange = match step {
                Step::Tick => exchange,
                Step::Head(status, headers) => exchange.head(at, status, headers),
                Step::Send(bytes) => exchange.send(at, bytes),
                Step::SendAfterWait(bytes) => exchange.wait(Wait::Read, at - pause, at).send(at, bytes),
            };
            let verdict = exchange.progress(at).verdict;
            first = first.or(verdict);
            prop_assert_eq!(verdict, first);
        }

        let record = exchange.end(at + last_pause, ending);
        prop_assert_eq!(record.verdict, first.unwrap_or(record.verdict));
        prop_assert!(record.verdict != Verdict::Good || record.outcome == Outcome::Completed);
        prop_assert!(record.verdict != Verdict::Failed || record.outcome.is_failure());
        prop_assert!(record.verdict.is_miss() || !record.outcome.is_failure());
    }
}

#[test]
fn however_a_recording_is_cut_its_record_is_the_same() {
    let mut recordings = Recording::all();
    for (seed, (name, recording)) in (0..).zip(&mut recordings) {
        let mut random = fastrand::Rng::with_seed(seed);
        // Every second round damages one more byte.
        for (round, most) in [1, 3, 7, 20, 60, 200, 2, 500].into_iter().enumerate() {
            let whole = recording.replay(std::iter::empty());
            let sizes = std::iter::repeat_with(|| random.usize(1..=most));
            assert_eq!(recording.replay(sizes), whole, "{name}, round {round}");
            if round % 2 == 1 {
                let (_, text) = random.choice(&mut recording.chunks).unwrap();
                let at = text.floor_char_boundary(random.usize(..text.len()));
                text.insert(at, random.choice(['"', '\\', '{', ']', '\n', '\r', ':']).unwrap());
            }
        }
    }
}
