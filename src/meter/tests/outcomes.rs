//! How an exchange ends: statuses, end markers, finish reasons and errors.

use super::*;
use crate::meter::record::Outcome::*;

#[test]
fn the_answer_and_the_ending_decide_the_outcome() {
    let finished = token() + &finish(0);
    let unknown = sse(json!({ "news": 1 }));
    for (body, ending, outcome, reason) in [
        (token() + DONE, Ending::Clean, Completed, None),
        (finished.clone(), Ending::Clean, Completed, None),
        (finished.clone(), Ending::ClientLeft, Completed, None),
        (finished.clone(), Ending::Failed(ErrorCode::BodyBroken), Completed, None),
        (finished.clone() + &unknown, Ending::Failed(ErrorCode::ShuttingDown), Completed, None),
        (token() + DONE + ERROR, Ending::Clean, Completed, None),
        (token() + ERROR + DONE, Ending::Clean, UpstreamError, Some("error_in_body")),
        (finished + ERROR + DONE, Ending::Clean, UpstreamError, Some("error_in_body")),
        (ERROR.to_owned() + &finish(0), Ending::ClientLeft, UpstreamError, Some("error_in_body")),
        (String::new(), Ending::Clean, Truncated, Some("ended_early")),
        (token(), Ending::Clean, Truncated, Some("ended_early")),
        (token() + "data: {\"choi", Ending::Clean, Truncated, Some("ended_early")),
        (token() + "data: [DON", Ending::Clean, Truncated, Some("ended_early")),
        (unknown.clone() + &token(), Ending::Clean, Truncated, Some("ended_early")),
        (token(), Ending::Failed(ErrorCode::BodyBroken), Truncated, Some("body_broken")),
        (unknown.clone(), Ending::Failed(ErrorCode::BodyBroken), Truncated, Some("body_broken")),
        (token(), Ending::Failed(ErrorCode::SilenceTimeout), Timeout, Some("silence_timeout")),
        (role(), Ending::ClientLeft, Abandoned, None),
        (token(), Ending::ClientLeft, Cancelled, None),
        (token(), Ending::Failed(ErrorCode::ClientTimeout), Cancelled, Some("client_timeout")),
        (token(), Ending::Failed(ErrorCode::ShuttingDown), Shutdown, Some("drain_deadline")),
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
        assert_logged!(record, { "outcome": outcome, "error": reason, "verdict": verdict }, case);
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
        for ending in [Ending::Clean, Ending::Failed(ErrorCode::BodyBroken), Ending::ClientLeft] {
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
        (Ending::Failed(ErrorCode::ConnectFailed), Unreachable, Some(502), None),
        (Ending::Failed(ErrorCode::Overloaded), Rejected, Some(503), None),
        (Ending::Failed(ErrorCode::HeadTimeout), Timeout, Some(504), Some(0)),
        (Ending::Failed(ErrorCode::ShuttingDown), Shutdown, Some(503), Some(0)),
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
        Ending::Failed(ErrorCode::BodyBroken),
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
        Ending::Failed(ErrorCode::ClientTimeout),
        Ending::Failed(ErrorCode::HeadTimeout),
    ] {
        assert_logged!(Exchange::post(CHAT, r#"{"prompt":"12345678"#).end(50, ending), {
            "input_tokens": null, "output_tokens": null,
        });
    }
}

/// An answer that ends for `reason`, in each API that has finish reasons.
fn answers_ending_with(reason: &str) -> Vec<(&'static str, Value)> {
    let choices = json!({ "choices": [{ "text": "a", "finish_reason": reason }] });
    let details = json!({ "finish_reason": reason });
    vec![
        (CHAT, choices.clone()),
        ("/v1/completions", choices),
        (
            "/v1/responses",
            json!({ "type": "response.completed", "response": { "status": reason } }),
        ),
        (
            "/v1/responses",
            json!({ "status": "incomplete", "incomplete_details": { "reason": reason } }),
        ),
        ("/v1/messages", json!({ "type": "message_delta", "delta": { "stop_reason": reason } })),
        ("/models/m:generateContent", json!({ "candidates": [{ "finishReason": reason }] })),
        ("/api/generate", json!({ "done": true, "done_reason": reason })),
        ("/generate", json!({ "generated_text": "a", "details": details })),
        ("/generate", json!({ "meta_info": { "finish_reason": { "type": reason } } })),
        ("/completion", json!({ "stop": true, "stop_type": reason })),
        ("/v2/models/m/generate", json!({ "text_output": "a", "finish_reason": reason })),
    ]
}

#[test]
fn a_finish_reason_can_say_that_the_server_gave_up() {
    let gave_up = "abort Cancelled engine_error FAILURE server_interrupted timeout \
        MALFORMED_FUNCTION_CALL insufficient_system_resource";
    for (reasons, outcome, reason) in [
        (gave_up, UpstreamError, Some("broken_off")),
        ("repetition pause_turn sensitive SAFETY", Completed, None),
    ] {
        for (path, answer) in reasons.split(' ').flat_map(answers_ending_with) {
            for (headers, body) in [(JSON, answer.to_string()), (SSE, sse(answer))] {
                let record = read(path, "{}", headers, &body);
                assert_logged!(record, { "outcome": outcome, "error": reason }, body);
            }
        }
    }
}

#[test]
fn an_end_marker_without_any_output_is_a_cut() {
    let start = sse(json!({ "type": "message_start" }));
    for (path, headers, body) in [
        (CHAT, SSE, DONE.to_owned()),
        (CHAT, SSE, role() + DONE),
        (CHAT, JSON, json!({ "choices": [] }).to_string()),
        ("/generate", SSE, sse(json!({ "text": "", "meta_info": {} })) + DONE),
        ("/v1/messages", SSE, start + &sse(json!({ "type": "message_stop" }))),
        ("/v1/messages", JSON, json!({ "type": "message", "content": [] }).to_string()),
        ("/models/m:streamGenerateContent", JSON, "[]".into()),
    ] {
        let record = read(path, "{}", headers, &body);
        assert_logged!(record, { "outcome": "truncated", "error": "ended_early" }, body);
    }
    assert_eq!(read(CHAT, STREAM, SSE, role() + &finish(0) + DONE).outcome, Completed);
}

#[test]
fn a_server_that_gives_finish_reasons_must_give_one() {
    let text = sse(json!({ "type": "content_block_delta", "delta": { "text": "a" } }));
    let two_begun = token() + &delta(1, json!({ "content": "a" }));
    for (path, request, body, outcome) in [
        (CHAT, STREAM, token() + DONE, Truncated),
        (CHAT, STREAM, token() + &finish(0) + DONE, Completed),
        (CHAT, r#"{"n":2}"#, two_begun + &finish(0) + DONE, Truncated),
        ("/v1/messages", STREAM, text + &sse(json!({ "type": "message_stop" })), Truncated),
        // TGI and Triton give a finish reason only to a client that asks for it.
        ("/generate_stream", STREAM, sse(json!({ "generated_text": "a" })), Completed),
        ("/v2/models/m/generate_stream", STREAM, sse(json!({ "text_output": "a" })), Completed),
    ] {
        assert_eq!(read(path, request, SSE, &body).outcome, Completed, "{body}");
        let mut exchange = Exchange::post(path, request).head(0, 200, SSE).send(10, &body);
        exchange.meter.expect_finish_reason();
        assert_eq!(exchange.end(10, Ending::Clean).outcome, outcome, "{body}");
    }
}

#[test]
fn a_whole_answer_that_says_it_is_not_done_is_a_cut() {
    for (path, body) in [
        ("/api/generate", r#"{"response":"a","done":false}"#),
        ("/api/chat", r#"{"message":{"content":"a"},"done":false}"#),
        ("/completion", r#"{"content":"a","stop":false}"#),
    ] {
        assert_eq!(read(path, r#"{"stream":false}"#, JSON, body).outcome, Truncated, "{path}");
    }
}

#[test]
fn only_a_clean_end_shows_that_n_was_ignored() {
    for (ending, outcome) in
        [(Ending::Clean, Completed), (Ending::Failed(ErrorCode::BodyBroken), Truncated)]
    {
        let exchange = Exchange::post(CHAT, r#"{"n":2}"#).head(0, 200, SSE);
        assert_eq!(exchange.send(10, token() + &finish(0)).end(20, ending).outcome, outcome);
    }
}

#[test]
fn output_after_a_finish_reason_reopens_its_choice() {
    let reopened = token() + &finish(0) + &token();
    for (rest, outcome) in
        [(String::new(), Truncated), (finish(0), Completed), (DONE.into(), Completed)]
    {
        assert_eq!(read(CHAT, STREAM, SSE, reopened.clone() + &rest).outcome, outcome, "{rest}");
    }
}

#[test]
fn an_unreadable_answer_has_one_record_whether_or_not_its_end_comes_apart() {
    let (garbage, done) = ("data: {]\n\n", "data: [DONE]\n\n");
    let apart = Exchange::stream().send(100, garbage).send(100, done);
    let together = Exchange::stream().send(100, [garbage, done].concat());
    let record = together.end(100, Ending::Clean);
    assert_eq!(record.outcome, Unreadable);
    assert_eq!(record, apart.end(100, Ending::Clean));
}

const PATHS: &str = "/v1/chat/completions /v1/responses /v1/messages /models/m:generateContent \
    /api/chat /generate /generate_stream /completion /v2/models/m/generate /v1/embeddings";

#[test]
fn before_any_output_an_errors_code_gives_its_outcome_in_every_api() {
    for (error, outcome, reason) in [
        (json!({ "code": 429 }), Rejected, "overload_in_body"),
        (json!({ "code": "503" }), Rejected, "overload_in_body"),
        (json!({ "type": "overloaded_error" }), Rejected, "overload_in_body"),
        (json!({ "type": "ThrottlingException" }), Rejected, "overload_in_body"),
        (
            json!({ "code": "rate_limit_exceeded", "type": "invalid_request_error" }),
            Rejected,
            "overload_in_body",
        ),
        (json!({ "status_code": 413 }), ClientError, "invalid_request_in_body"),
        (json!({ "type": "invalid_request_error" }), ClientError, "invalid_request_in_body"),
        (json!({ "code": 408 }), UpstreamError, "error_in_body"),
        (json!({ "code": 424 }), UpstreamError, "error_in_body"),
        (json!({ "code": 65936 }), UpstreamError, "error_in_body"),
        (json!({ "http_status_code": 422 }), UpstreamError, "error_in_body"),
        (json!({ "message": "validation: 429" }), UpstreamError, "error_in_body"),
        (json!({ "detail": { "text": "no" } }), UpstreamError, "error_in_body"),
        (json!("overloaded"), UpstreamError, "error_in_body"),
    ] {
        let error = json!({ "error": error });
        for path in PATHS.split(' ') {
            for (headers, body) in [(JSON, error.to_string()), (SSE, sse(error.clone()) + DONE)] {
                assert_logged!(read(path, "{}", headers, &body), {
                    "outcome": outcome, "error": reason, "input_tokens": null, "output_tokens": null,
                }, format!("{path} {body}"));
            }
        }
    }
}

#[test]
fn a_code_may_stand_beside_the_error() {
    let failed = json!({ "status": "failed", "error": { "code": "rate_limit_exceeded" } });
    let abort = json!({ "finish_reason": { "type": "abort", "status_code": 400 } });
    for (path, body, outcome) in [
        (CHAT, sse(json!({ "object": "error", "type": "BadRequestError" })), ClientError),
        ("/generate", sse(json!({ "error": "no", "error_type": "validation" })), ClientError),
        ("/generate_stream", sse(json!({ "error": "no", "error_type": "overloaded" })), Rejected),
        ("/generate", sse(json!({ "meta_info": abort })), ClientError),
        ("/v1/responses", sse(json!({ "type": "error", "code": "rate_limit_exceeded" })), Rejected),
        ("/v1/responses", sse(json!({ "type": "response.failed", "response": failed })), Rejected),
        ("/v1/messages", "event: error\ndata: {\"code\":400}\n\n".into(), ClientError),
        ("/completion", "error: {\"code\":503}\n\n".into(), Rejected),
    ] {
        assert_eq!(read(path, STREAM, SSE, &body).outcome, outcome, "{body}");
    }
}

#[test]
fn after_output_any_error_is_the_servers() {
    for code in [400, 429] {
        let body = token() + &sse(json!({ "error": { "code": code } }));
        assert_logged!(read(CHAT, STREAM, SSE, body), { "outcome": "upstream_error", "output_tokens": 1 });
    }
}

#[test]
fn a_refused_request_keeps_the_counts_that_the_server_gave() {
    let body = usage(5, 0) + &sse(json!({ "error": { "code": 503 } }));
    assert_logged!(read(CHAT, STREAM, SSE, body), { "outcome": "rejected", "input_tokens": 5 });
}

#[test]
fn a_blank_error_is_none() {
    let fields = json!({ "message": " ", "type": "", "param": null, "code": 0, "metadata": {} });
    for error in [json!({}), json!([]), fields] {
        let body = json!({ "error": error, "code": 400, "choices": [{ "finish_reason": "stop" }] });
        assert_eq!(read(CHAT, "{}", JSON, body.to_string()).outcome, Completed, "{error}");
    }
}
