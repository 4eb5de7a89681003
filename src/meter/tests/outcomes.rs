//! Every way in which a request can end.

use super::*;
use crate::meter::record::Outcome::*;

#[test]
fn the_answer_and_the_ending_decide_the_outcome() {
    let finished = token() + &finish(0);
    let unknown = sse(json!({ "news": 1 }));
    for (body, ending, outcome, cause) in [
        (token() + DONE, Ending::Clean, Completed, None),
        (finished.clone(), Ending::Clean, Completed, None),
        (finished.clone(), Ending::ClientLeft, Completed, None),
        (finished.clone(), Ending::Failed(Cause::BodyBroken), Completed, None),
        (finished.clone() + &unknown, Ending::Failed(Cause::ShuttingDown), Completed, None),
        (token() + DONE + ERROR, Ending::Clean, Completed, None),
        (token() + ERROR + DONE, Ending::Clean, UpstreamError, Some("error_in_body")),
        (finished + ERROR + DONE, Ending::Clean, UpstreamError, Some("error_in_body")),
        (ERROR.to_owned() + &finish(0), Ending::ClientLeft, UpstreamError, Some("error_in_body")),
        (String::new(), Ending::Clean, Truncated, Some("ended_early")),
        (token(), Ending::Clean, Truncated, Some("ended_early")),
        (token() + "data: {\"choi", Ending::Clean, Truncated, Some("ended_early")),
        (token() + "data: [DON", Ending::Clean, Truncated, Some("ended_early")),
        (unknown.clone() + &token(), Ending::Clean, Truncated, Some("ended_early")),
        (token(), Ending::Failed(Cause::BodyBroken), Truncated, Some("body_broken")),
        (unknown.clone(), Ending::Failed(Cause::BodyBroken), Truncated, Some("body_broken")),
        (token(), Ending::Failed(Cause::SilenceTimeout), Timeout, Some("silence_timeout")),
        (role(), Ending::ClientLeft, Abandoned, None),
        (token(), Ending::ClientLeft, Cancelled, None),
        (token(), Ending::Failed(Cause::ClientTimeout), Cancelled, Some("client_timeout")),
        (token(), Ending::Failed(Cause::ShuttingDown), Shutdown, Some("drain_deadline")),
        (unknown.clone() + DONE, Ending::Clean, Unreadable, Some("unknown_shape")),
        (token() + &unknown, Ending::Clean, Truncated, Some("ended_early")),
        (token() + "Internal Server Error", Ending::Clean, Truncated, Some("ended_early")),
        (token() + "data: {]\n\n", Ending::Clean, Truncated, Some("ended_early")),
    ] {
        let record = Exchange::stream().send(100, &body).end(200, ending);
        let verdict = match outcome {
            Completed => "good",
            Abandoned | Cancelled | Unreadable => "excluded",
            _ => "failed",
        };
        let case = format!("{body:?}, {ending:?}");
        assert_logged!(record, { "outcome": outcome, "error": cause, "verdict": verdict }, case);
    }
}

#[test]
fn an_error_status_decides_whatever_follows_and_has_no_tokens() {
    for (status, outcome, verdict) in [
        (307, ClientError, "excluded"),
        (400, ClientError, "excluded"),
        (429, Rejected, "failed"),
        (500, UpstreamError, "failed"),
    ] {
        for ending in [Ending::Clean, Ending::Failed(Cause::BodyBroken), Ending::ClientLeft] {
            let exchange = Exchange::post(CHAT, STREAM).head(10, status, JSON);
            assert!(!exchange.meter.is_accepted());
            assert_logged!(exchange.send(20, whole_answer(9)).end(30, ending), {
                "status": status, "outcome": outcome, "error": "http_status", "verdict": verdict,
                "input_tokens": null, "output_tokens": null, "duration_seconds": 0.03,
            });
        }
    }
}

#[test]
fn without_a_head_the_ending_decides() {
    for (ending, outcome, status, output) in [
        (Ending::Failed(Cause::ConnectFailed), Unreachable, Some(502), None),
        (Ending::Failed(Cause::Overloaded), Rejected, Some(503), None),
        (Ending::Failed(Cause::HeadTimeout), Timeout, Some(504), Some(0)),
        (Ending::Failed(Cause::ShuttingDown), Shutdown, Some(503), Some(0)),
        (Ending::ClientLeft, Abandoned, None, Some(0)),
    ] {
        assert_logged!(Exchange::post(CHAT, STREAM).end(50, ending), {
            "outcome": outcome, "status": status, "output_tokens": output,
            "streamed": true, "model": "unknown", "response_head_seconds": null,
        });
    }
}

#[test]
fn only_the_first_ending_counts() {
    let mut exchange = Exchange::stream();
    exchange.meter.response_end(
        exchange.waits.moment(ms(40)),
        Ending::Failed(Cause::BodyBroken),
        &mut exchange.seen,
    );
    assert_eq!(exchange.progress(900).silence, ms(40));
    assert_logged!(exchange.end(900, Ending::ClientLeft), {
        "outcome": "truncated", "elapsed_seconds": 0.04,
    });
}

#[test]
fn every_prompt_needs_a_choice_and_every_begun_choice_must_finish() {
    let started = delta(1, json!({ "content": "a" }));
    for (request, body, outcome) in [
        (r#"{"n":2}"#, finish(0), Completed),
        (r#"{"n":2}"#, started.clone() + &finish(0) + &finish(0), Truncated),
        (r#"{"n":2,"prompt":["a","b"]}"#, finish(0) + &finish(1), Completed),
        (r#"{"n":3,"prompt":["a","b"]}"#, finish(0) + &finish(1) + &finish(2), Truncated),
        (r#"{"n":2}"#, finish(1) + &finish(0), Completed),
        (r#"{"prompt":["a","b"]}"#, finish(0), Truncated),
        (r#"{"prompt":[[1],[2]]}"#, finish(0) + &finish(1), Completed),
        (r#"{"prompt":[1,2]}"#, finish(0), Completed),
        ("{}", finish(0) + &started, Truncated),
    ] {
        assert_eq!(read("/v1/completions", request, SSE, &body).outcome, outcome, "{request}");
    }
}

#[test]
fn what_cannot_be_read_has_no_numbers() {
    for (path, content_type, body) in [
        (CHAT, "text/html", "<html>Sign in</html>"),
        (CHAT, "text/plain", "done"),
        (CHAT, "application/json", r#"{"answer":"Hi"}"#),
        ("/v1/responses", "application/json", r#"{"status":"queued","output":[]}"#),
    ] {
        let (record, faults) =
            read_with_faults(path, "{}", &[("content-type", content_type)], body);
        assert_eq!(faults, [Fault::UnknownShape], "{body}");
        assert_logged!(record, {
            "outcome": "unreadable", "verdict": "excluded", "input_tokens": null, "output_tokens": null,
        }, body);
    }
}

#[test]
fn a_run_of_bad_events_is_one_fault_and_the_rest_is_read() {
    let body = ["data: {]\n\n".repeat(3), token(), "data: 7\n\n".into(), usage(5, 1), DONE.into()];
    let (record, faults) = read_with_faults(CHAT, STREAM, SSE, body.concat());
    assert_eq!(faults, [Fault::MalformedEvent; 2]);
    assert_logged!(record, { "outcome": "completed", "output_tokens": 1 });
}

#[test]
fn choices_beyond_the_limit_need_a_count_for_the_whole_request() {
    let beyond = delta(1023, json!({ "content": "a" })) + &delta(1024, json!({ "content": "a" }));
    let (record, faults) = read_with_faults(CHAT, STREAM, SSE, beyond.repeat(2) + DONE);
    assert_eq!((record.outcome, faults), (Unreadable, vec![Fault::TooManyChoices]));

    let many = json!({ "choices": vec![json!({ "text": "a" }); 1025], "usage": counts(5, 1025) });
    let (record, faults) = read_with_faults(CHAT, "{}", JSON, many.to_string());
    assert_eq!(faults, [Fault::TooManyChoices]);
    assert_logged!(record, { "outcome": "completed", "output_tokens": 1025 });
}

#[test]
fn a_meter_that_gives_up_keeps_an_outcome_that_was_certain() {
    for (body, outcome) in
        [(token(), Unreadable), (token() + DONE, Completed), (ERROR.into(), UpstreamError)]
    {
        let mut exchange = Exchange::stream().send(10, body);
        exchange.meter.stop_reading(
            exchange.waits.moment(ms(20)),
            Fault::Panic,
            &mut exchange.seen,
        );
        assert_eq!(exchange.send(30, DONE).end(30, Ending::Clean).outcome, outcome);
    }
}

#[test]
fn done_does_not_stand_in_for_another_terminal_event() {
    let responses = sse(json!({ "type": "response.output_text.delta", "delta": "a" }));
    let anthropic = sse(json!({ "type": "content_block_delta", "delta": { "text": "a" } }));
    let stop = sse(json!({ "type": "message_delta", "delta": { "stop_reason": "end_turn" } }));
    for (path, body, outcome) in [
        ("/v1/responses", responses, Truncated),
        ("/v1/messages", anthropic.clone(), Truncated),
        ("/v1/messages", anthropic + &stop, Completed),
        ("/generate", sse(json!({ "text": "a", "meta_info": {} })), Completed),
    ] {
        assert_eq!(read(path, STREAM, SSE, body + DONE).outcome, outcome, "{path}");
    }
}

#[test]
fn a_request_that_never_arrived_whole_has_no_tokens() {
    for ending in [
        Ending::ClientLeft,
        Ending::Failed(Cause::ClientTimeout),
        Ending::Failed(Cause::HeadTimeout),
    ] {
        assert_logged!(Exchange::post(CHAT, r#"{"prompt":"12345678"#).end(50, ending), {
            "input_tokens": null, "output_tokens": null,
        });
    }
}
