//! Answers that the server broke off, or whose end is not what it seems.

use super::*;
use crate::meter::record::Outcome::*;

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
    for (reasons, outcome, cause) in [
        (gave_up, UpstreamError, Some("broken_off")),
        ("repetition pause_turn sensitive SAFETY", Completed, None),
    ] {
        for (path, answer) in reasons.split(' ').flat_map(answers_ending_with) {
            for (headers, body) in [(JSON, answer.to_string()), (SSE, sse(answer))] {
                let record = read(path, "{}", headers, &body);
                assert_logged!(record, { "outcome": outcome, "error": cause }, body);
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
        [(Ending::Clean, Completed), (Ending::Failed(Cause::BodyBroken), Truncated)]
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
