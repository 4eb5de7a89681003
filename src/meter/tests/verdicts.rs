//! The rules of the verdict, at and just beyond each bound.

use super::*;
use crate::meter::record::Verdict::*;

const CHATTY: Objectives = Objectives {
    ttft: Some(Duration::from_millis(500)),
    tpot: Some(Duration::from_millis(50)),
    max_gap: Some(Duration::from_millis(1000)),
    ttft_per_1k_input_tokens: None,
    e2e: None,
};
const WITH_E2E: Objectives = Objectives { e2e: Some(Duration::from_millis(700)), ..CHATTY };
const WITH_PREFILL: Objectives =
    Objectives { ttft_per_1k_input_tokens: Some(Duration::from_millis(100)), ..CHATTY };

fn stream(objectives: Objectives) -> Exchange {
    Exchange::stream().judged_by(objectives)
}

fn asking(request: &str, objectives: Objectives) -> Exchange {
    Exchange::post(CHAT, request).judged_by(objectives)
}

impl Exchange {
    fn answer_whole(self, at: u64, output: u64) -> Record {
        self.head(at, 200, JSON).send(at, whole_answer(output)).end(at, Ending::Clean)
    }

    /// Asserts that there is no verdict up to `deadline`, and `verdict` just after it.
    #[track_caller]
    fn misses_after(mut self, deadline: u64, verdict: Verdict) -> Self {
        assert_eq!(self.progress(deadline).verdict, None);
        assert_eq!(self.progress(deadline + 1).verdict, Some(verdict));
        self
    }
}

/// A name, the bound, the verdicts at and beyond it, and the exchange that takes that long.
type Case = (&'static str, u64, [Verdict; 2], fn(u64) -> Record);

fn assert_bounds(cases: &[Case]) {
    for &(name, bound, verdicts, exchange) in cases {
        assert_eq!([bound, bound + 1].map(|time| exchange(time).verdict), verdicts, "{name}");
    }
}

#[test]
fn the_bounds_of_a_stream_are_inclusive() {
    assert_bounds(&[
        ("ttft", 500, [Good, SlowStart], |t| stream(CHATTY).tokens(1, t, 0).complete(t, 1)),
        ("no output", 500, [Good, SlowStart], |t| stream(CHATTY).complete(t, 0)),
        ("tpot", 50, [Good, SlowTokens], |t| stream(CHATTY).tokens(9, 0, t).complete(500, 9)),
        ("gap", 1000, [Good, Stalled], |t| stream(CHATTY).tokens(2, 0, t).complete(t, 99)),
        ("last gap", 1000, [Good, Stalled], |t| stream(CHATTY).tokens(1, 0, 0).complete(t, 1)),
        ("e2e", 700, [Good, SlowTotal], |t| stream(WITH_E2E).tokens(2, 0, t).complete(t, 99)),
        ("e2e, late end", 1200, [Good, SlowTotal], |t| {
            stream(WITH_E2E).tokens(1, 300, 0).complete(t, 1)
        }),
        ("uncached input", 700, [Good, SlowStart], |t| {
            let usage = json!({ "prompt_tokens": 9000, "prompt_cache_hit_tokens": 7000 });
            let end = sse(json!({ "choices": [], "usage": usage })) + DONE;
            stream(WITH_PREFILL).tokens(1, t, 0).send(t, end).end(t, Ending::Clean)
        }),
    ]);
}

#[test]
fn an_answer_that_is_not_streamed_has_a_rule_of_its_own() {
    assert_bounds(&[
        ("11 tokens", 1000, [Good, SlowTotal], |t| asking("{}", CHATTY).answer_whole(t, 11)),
        ("no token", 500, [Good, SlowTotal], |t| asking("{}", CHATTY).answer_whole(t, 0)),
        ("e2e in its place", 700, [Good, SlowTotal], |t| asking("{}", WITH_E2E).answer_whole(t, 1)),
        ("below its limit", 550, [Good, SlowTotal], |t| {
            asking(r#"{"max_tokens":99}"#, CHATTY).answer_whole(t, 2)
        }),
        ("above its limit", 550, [Good, SlowTotal], |t| {
            asking(r#"{"max_tokens":2}"#, CHATTY).answer_whole(t, 99)
        }),
        ("asked for as a stream", 500, [Good, SlowStart], |t| {
            asking(STREAM, CHATTY).answer_whole(t, 99)
        }),
        ("no tpot", 90_000, [Good, Good], |t| {
            asking("{}", Objectives { tpot: None, ..CHATTY }).answer_whole(t, 2)
        }),
        ("embedding", 500, [Good, SlowTotal], |t| {
            let exchange = Exchange::post("/v1/embeddings", "{}").judged_by(CHATTY);
            exchange.head(t, 200, JSON).send(t, r#"{"data":[]}"#).end(t, Ending::Clean)
        }),
    ]);
}

#[test]
fn a_client_that_leaves_is_excluded_while_it_is_within_its_objectives() {
    use Ending::ClientLeft;
    assert_bounds(&[
        ("waiting", 500, [Excluded, SlowStart], |t| asking(STREAM, CHATTY).end(t, ClientLeft)),
        ("silent", 1000, [Excluded, Stalled], |t| {
            stream(CHATTY).tokens(1, 0, 0).end(t, ClientLeft)
        }),
        ("slow", 50, [Excluded, SlowTokens], |t| stream(CHATTY).tokens(2, 0, t).end(t, ClientLeft)),
        ("e2e", 700, [Excluded, SlowTotal], |t| {
            stream(WITH_E2E).tokens(1, 0, 0).end(t, ClientLeft)
        }),
        ("not streamed", 1500, [Excluded, SlowTotal], |t| asking("{}", CHATTY).end(t, ClientLeft)),
    ]);
}

#[test]
fn the_miss_that_became_certain_first_is_the_verdict() {
    assert_bounds(&[
        ("outage", 500, [Failed, SlowStart], |t| {
            asking(STREAM, CHATTY).end(t, Ending::Failed(ErrorCode::ClosedBeforeHead))
        }),
        ("400", 500, [Excluded, SlowStart], |t| {
            asking(STREAM, CHATTY).head(t, 400, JSON).end(9000, Ending::Clean)
        }),
        ("break", 1050, [Failed, Stalled], |t| {
            stream(CHATTY).tokens(1, 50, 0).end(t, Ending::Failed(ErrorCode::BodyBroken))
        }),
        ("stall or e2e", 200, [Stalled, SlowTotal], |t| {
            let objectives = Objectives { max_gap: Some(ms(500)), ..WITH_E2E };
            stream(objectives).tokens(1, t, 0).end(5000, Ending::Failed(ErrorCode::BodyBroken))
        }),
        ("slow and late", 500, [SlowTokens, SlowStart], |t| {
            stream(CHATTY).tokens(2, t, 90).complete(600, 2)
        }),
    ]);
}

#[test]
fn a_miss_that_is_the_clients_wait_is_excluded() {
    use Wait::{Read, Upload};
    assert_bounds(&[
        ("harmless upload", 500, [Good, Excluded], |t| {
            stream(CHATTY).wait(Upload, 0, 300).tokens(1, t, 0).complete(t, 1)
        }),
        ("upload", 800, [Excluded, SlowStart], |t| {
            stream(CHATTY).wait(Upload, 0, 300).tokens(1, t, 0).complete(t, 1)
        }),
        ("upload, not streamed", 800, [Excluded, SlowTotal], |t| {
            asking("{}", CHATTY).wait(Upload, 0, 300).answer_whole(t, 1)
        }),
        ("gap", 4000, [Excluded, Stalled], |t| {
            stream(CHATTY).tokens(1, 0, 0).wait(Read, 0, 3000).tokens(1, t, 0).complete(t, 999)
        }),
        ("tpot", 400, [Excluded, SlowTokens], |t| {
            stream(CHATTY).tokens(1, 0, 0).wait(Read, 0, 300).tokens(1, t, 0).complete(t, 3)
        }),
        ("e2e", 900, [Excluded, SlowTotal], |t| {
            let exchange = stream(WITH_E2E).wait(Upload, 0, 50).tokens(1, 60, 0);
            exchange.wait(Read, 100, 250).tokens(1, t, 0).complete(t, 99)
        }),
    ]);
}

#[test]
fn a_miss_is_known_while_the_server_hangs_and_stands_when_it_recovers() {
    let exchange = asking(STREAM, CHATTY).misses_after(500, SlowStart).head(600, 200, SSE);
    assert_logged!(exchange.tokens(2, 600, 5000).complete(5600, 2), {
        "outcome": "completed", "verdict": "slow_start",
    });
    let exchange = stream(CHATTY).tokens(1, 100, 0).misses_after(1100, Stalled);
    assert_logged!(exchange.complete(1300, 1), { "verdict": "stalled", "max_gap_seconds": 1.2 });

    stream(CHATTY).send(10, role()).send(400, ": ping\n\n").misses_after(500, SlowStart);
    stream(WITH_E2E).tokens(1, 400, 0).misses_after(1200, SlowTotal);
    asking("{}", WITH_E2E).misses_after(700, SlowTotal);
    asking(r#"{"max_tokens":11}"#, CHATTY).misses_after(1000, SlowTotal);
    asking(r#"{"max_tokens":3,"n":2}"#, CHATTY).misses_after(750, SlowTotal);
    asking(r#"{"max_tokens":3,"prompt":[[1],[2]]}"#, CHATTY).misses_after(750, SlowTotal);
    assert_eq!(asking("{}", CHATTY).progress(3_600_000).verdict, None);
}

#[test]
fn an_error_is_judged_before_its_body_ends() {
    assert_eq!(stream(CHATTY).send(10, ERROR).progress(10).verdict, Some(Failed));
    assert_eq!(asking("{}", CHATTY).head(10, 404, JSON).progress(10).verdict, Some(Excluded));
}

#[test]
fn no_deadline_runs_once_the_answer_is_finished() {
    assert_eq!(stream(WITH_E2E).send(100, token() + &finish(0)).progress(60_000).verdict, None);
}

#[test]
fn a_known_event_after_an_unknown_one_brings_the_deadline_back() {
    stream(CHATTY).send(10, sse(json!({ "news": 1 })) + &role()).misses_after(500, SlowStart);
}

#[test]
fn deadlines_stand_still_while_the_client_is_awaited() {
    let mut exchange = stream(CHATTY).tokens(1, 100, 0);
    exchange.waits.begin(Wait::Read, ms(200));
    assert_eq!(exchange.progress(9000).verdict, None);
    exchange.waits.end(Wait::Read, ms(9200));
    exchange.misses_after(10_100, Stalled);
}

#[test]
fn until_the_input_is_counted_each_byte_of_the_body_is_a_token() {
    let request = format!("{STREAM:3000}");
    asking(&request, WITH_PREFILL).misses_after(800, SlowStart);
    let exchange = asking(&request, WITH_PREFILL).head(0, 200, SSE);
    exchange.send(10, usage(1000, 0)).misses_after(600, SlowStart);
    // A refused request is never counted.
    let exchange = asking(&request, WITH_PREFILL).head(800, 400, JSON);
    assert_eq!(exchange.end(800, Ending::Clean).verdict, Excluded);
}

#[test]
fn a_verdict_that_needs_a_count_waits_for_the_tokenizer() {
    for (input, text, verdict) in [(1000, 2, Good), (1000, 1, SlowTokens), (999, 2, SlowStart)] {
        let exchange = asking(&format!("{STREAM:3000}"), WITH_PREFILL).head(0, 200, SSE);
        let mut exchange = exchange.tokens(2, 600, 100).send(700, finish(0) + DONE);
        assert_eq!(exchange.progress(700).verdict, None);
        let count = |_: &Ended| Recount {
            input: Some(input),
            output: Some(OutputRecount { reasoning: 0, answer: text, is_estimate: false }),
        };
        assert_eq!(exchange.end_counted(700, Ending::Clean, count).0.verdict, verdict);
    }
}

#[test]
fn a_request_whose_body_is_not_taken_is_judged_as_a_stream() {
    let mut exchange = Exchange::open(CHAT, &[], None).wait(Wait::Upload, 0, 100);
    let [on_time, late] = [600, 601].map(|at| exchange.waits.moment(ms(at)));
    assert!(!exchange.meter.classify_if_overdue(CHATTY, on_time));
    assert_eq!(exchange.progress(601).verdict, None);
    assert!(exchange.meter.classify_if_overdue(CHATTY, late));
    assert_eq!(exchange.progress(601).verdict, Some(SlowStart));
}

#[test]
fn a_logged_request_can_be_judged_by_other_objectives() {
    let record = stream(CHATTY).tokens(3, 600, 60).complete(720, 3);
    let patient = Objectives { ttft: Some(ms(600)), ..CHATTY };
    let verdicts = [CHATTY, patient, Objectives::default()].map(|by| by.judge_again(&record));
    assert_eq!(verdicts, [SlowStart, SlowTokens, Good]);
}

#[test]
fn a_log_line_with_few_fields_is_judged_by_those() {
    for (fields, verdict) in [
        (r#""ttft_seconds":0.5,"duration_seconds":0.7"#, Good),
        (r#""ttft_seconds":0.6"#, SlowStart),
        (r#""ttft_seconds":0.1,"duration_seconds":0.7,"max_gap_seconds":1.1"#, Stalled),
        (r#""duration_seconds":0.7"#, Good),
        (r#""model":"m""#, SlowTotal),
    ] {
        let line = format!(
            r#"{{"v":1,"time":"2026-01-01T00:00:00Z","upstream":"up","outcome":"completed",
                "verdict":"good","elapsed_seconds":9,{fields}}}"#
        );
        let objectives = Objectives { e2e: WITH_E2E.e2e, ..WITH_PREFILL };
        assert_eq!(
            objectives.judge_again(&serde_json::from_str(&line).unwrap()),
            verdict,
            "{fields}"
        );
    }
}

#[test]
fn a_stream_of_unknown_shapes_misses_only_by_falling_silent() {
    const UNKNOWN: &str = "data: keep-alive\n\n";
    let unrecognised = || stream(CHATTY).send(100, UNKNOWN);
    unrecognised().misses_after(600, SlowStart);
    assert_eq!(
        unrecognised().end(900, Ending::Failed(ErrorCode::SilenceTimeout)).verdict,
        SlowStart
    );
    assert_eq!(unrecognised().send(700, UNKNOWN).end(700, Ending::Clean).verdict, SlowStart);
    assert_eq!(unrecognised().send(200, DONE).end(9000, Ending::Clean).verdict, Excluded);
    assert_eq!(unrecognised().wait(Wait::Read, 100, 800).end(900, Ending::Clean).verdict, Excluded);
    let flowing = (1..9).fold(unrecognised(), |exchange, i| exchange.send(i * 500, UNKNOWN));
    assert_logged!(flowing.end(4000, Ending::Clean), {
        "verdict": "excluded", "unreadable_silence_seconds": 0.5,
    });
}

#[test]
fn a_stream_stays_expected_under_a_json_head_until_the_body_shows_otherwise() {
    let headed = || asking(STREAM, CHATTY).head(10, 200, JSON).send(20, "\n");
    assert_eq!(headed().meter.phase(), Phase::Waiting);
    assert_logged!(headed().misses_after(500, SlowStart).end(900, Ending::ClientLeft), {
        "verdict": "slow_start", "streamed": true,
    });
    for (at, verdict) in [(500, "good"), (501, "slow_start")] {
        let record = headed().send(at, whole_answer(9)).end(at, Ending::Clean);
        assert_logged!(record, { "verdict": verdict, "streamed": false });
    }
}

const UNKNOWN_ENCODING: HeaderList<'_> = &[("content-encoding", "compress")];

#[test]
fn an_answer_that_cannot_be_decoded_misses_by_silence_or_at_e2e() {
    let opaque = |request, objectives| asking(request, objectives).head(10, 200, UNKNOWN_ENCODING);
    let hung = opaque(STREAM, CHATTY).misses_after(500, SlowStart);
    assert_eq!(hung.end(900, Ending::ClientLeft).verdict, SlowStart);
    opaque(STREAM, CHATTY).send(400, "?").misses_after(900, SlowStart);

    let flowing =
        |objectives| (1..9).fold(opaque(STREAM, objectives), |it, i| it.send(i * 400, "?"));
    assert_eq!(flowing(CHATTY).end(3200, Ending::Clean).verdict, Excluded);
    assert_eq!(flowing(WITH_E2E).end(3200, Ending::Clean).verdict, SlowTotal);
    let whole = opaque("{}", WITH_E2E).misses_after(700, SlowTotal);
    assert_eq!(whole.end(800, Ending::Clean).verdict, SlowTotal);
}

#[test]
fn a_stream_that_becomes_unreadable_after_its_first_output_can_stall() {
    let mut exchange = stream(CHATTY).tokens(1, 100, 0);
    exchange.meter.stop_reading(exchange.waits.moment(ms(100)), Fault::Panic, &mut exchange.seen);
    let exchange = exchange.send(900, "?").misses_after(1900, Stalled);
    assert_eq!(exchange.end(2000, Ending::Clean).verdict, Stalled);
}

#[test]
fn a_miss_that_is_the_taps_own_pause_is_excluded() {
    assert_bounds(&[
        ("harmless", 500, [Good, Excluded], |t| {
            stream(CHATTY).pause(300).tokens(1, t, 0).complete(t, 1)
        }),
        ("ttft", 800, [Excluded, SlowStart], |t| {
            stream(CHATTY).pause(300).tokens(1, t, 0).complete(t, 1)
        }),
        ("ttft, then a pause", 500, [Excluded, SlowStart], |t| {
            stream(CHATTY).tokens(1, t, 0).pause(3000).tokens(1, 3501, 0).complete(3501, 2)
        }),
        ("gap", 4000, [Excluded, Stalled], |t| {
            stream(CHATTY).tokens(1, 0, 0).pause(3000).tokens(1, t, 0).complete(t, 999)
        }),
        ("tpot", 400, [Excluded, SlowTokens], |t| {
            stream(CHATTY).tokens(1, 0, 0).pause(300).tokens(1, t, 0).complete(t, 3)
        }),
        ("a pause, then tpot", 400, [Good, SlowTokens], |t| {
            stream(CHATTY).pause(300).tokens(1, 300, 0).tokens(1, t, 0).complete(t, 3)
        }),
        ("not streamed", 800, [Excluded, SlowTotal], |t| {
            asking("{}", CHATTY).pause(300).answer_whole(t, 1)
        }),
        ("e2e", 1000, [Excluded, SlowTotal], |t| {
            asking("{}", WITH_E2E).pause(300).answer_whole(t, 1)
        }),
    ]);
    stream(CHATTY).pause(3000).misses_after(3500, SlowStart);
}
