//! What coding agents, split servers and Amazon ask of the meter.

use super::*;

const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";
const CHATTY: Objectives = Objectives {
    ttft: Some(Duration::from_millis(500)),
    ttft_per_1k_input_tokens: None,
    tpot: Some(Duration::from_millis(50)),
    max_gap: Some(Duration::from_secs(10)),
    e2e: None,
};

fn asked(path: &str, request: Value) -> Exchange {
    Exchange::post(path, &request.to_string()).judged_by(CHATTY)
}

fn item(event: &str, item: Value) -> String {
    sse(json!({ "type": format!("response.output_item.{event}"), "output_index": 0, "item": item }))
}

fn completed(output: u64) -> String {
    let usage = json!({ "input_tokens": 700, "output_tokens": output });
    sse(
        json!({ "type": "response.completed", "response": { "status": "completed", "usage": usage } }),
    )
}

#[test]
fn a_compaction_has_no_deadline_for_its_first_output() {
    let begun = item("added", json!({ "type": "compaction" }));
    for (kind, opening, purpose, verdict) in [
        ("compaction_trigger", "", json!("compaction"), "good"),
        ("message", &begun, json!("compaction"), "good"),
        ("compaction", "", Value::Null, "slow_start"),
    ] {
        let request = json!({ "stream": true, "input": [{ "type": kind }] });
        let mut exchange = asked(RESPONSES, request).head(0, 200, SSE).send(10, opening);
        exchange.progress(1000);
        let record = exchange.send(2000, begun.clone() + &completed(900)).end(2000, Ending::Clean);
        assert_logged!(record, { "purpose": purpose, "verdict": verdict, "output_tokens": 900 }, kind);
    }
}

#[test]
fn a_compaction_that_its_client_gives_up_on_after_a_long_wait_is_a_miss() {
    for (left, verdict) in [(10_500, Verdict::Excluded), (10_501, Verdict::SlowTotal)] {
        let request = json!({ "stream": true, "input": [{ "type": "compaction_trigger" }] });
        let record = asked(RESPONSES, request).head(0, 200, SSE).end(left, Ending::ClientLeft);
        assert_eq!(record.verdict, verdict);
    }
}

#[test]
fn anthropics_summary_is_output_and_its_pass_counts() {
    let passes = json!([
        { "input_tokens": 90_000, "cache_read_input_tokens": 500, "output_tokens": 2000, "type": "compaction" },
        { "type": "advisor_message", "input_tokens": 7, "output_tokens": 7 },
        { "type": "message", "input_tokens": 3000, "output_tokens": 1 },
    ]);
    let counted =
        json!({ "input_tokens": 93_500, "cached_input_tokens": 500, "output_tokens": 2001 });
    let start =
        sse(json!({ "type": "message_start", "message": { "usage": { "input_tokens": 3000 } } }))
            + &sse(
                json!({ "type": "content_block_start", "content_block": { "type": "compaction" } }),
            );
    let summary = json!({ "type": "content_block_delta", "delta": { "content": "We chose." } });
    let end = json!({ "type": "message_delta", "delta": { "stop_reason": "end_turn" },
        "usage": { "output_tokens": 1, "iterations": passes } });
    let exchange = asked(MESSAGES, json!({ "stream": true })).head(0, 200, SSE).send(10, start);
    let record = exchange.send(9000, sse(summary)).send(9100, sse(end)).end(9100, Ending::Clean);
    assert_logged!(record, { "ttft_seconds": 9.0, "verdict": "good" });
    assert_logged!(record, (counted.clone()));

    let whole = json!({ "type": "message", "content": [{ "text": "Hi" }], "stop_reason": "end_turn",
        "usage": { "input_tokens": 3000, "output_tokens": 1, "iterations": passes } });
    for path in [MESSAGES, "/model/m/invoke"] {
        assert_logged!(read(path, "{}", JSON, whole.to_string()), (counted.clone()), path);
    }
}

#[test]
fn a_warm_up_is_not_judged_unless_the_server_answers_it() {
    let said = sse(json!({ "type": "response.output_text.delta", "delta": "a" }));
    for (output, verdict) in [("", "excluded"), (&said, "slow_start")] {
        let exchange =
            asked(RESPONSES, json!({ "stream": true, "generate": false })).head(0, 200, SSE);
        let record = exchange.send(900, output).send(900, completed(0)).end(900, Ending::Clean);
        assert_logged!(record, { "outcome": "completed", "verdict": verdict });
    }
}

#[test]
fn a_request_in_the_background_is_not_judged_unless_the_server_answers_it_at_once() {
    let request = r#"{"input":"Hi","background":true}"#;
    for path in [RESPONSES, "/v1beta/interactions"] {
        assert_logged!(read(path, request, JSON, r#"{"status":"in_progress","usage":null}"#), {
            "outcome": "completed", "verdict": "excluded", "purpose": "background", "input_tokens": null,
        }, path);
        assert_logged!(read(path, request, JSON, r#"{"status":"completed"}"#), {
            "verdict": "good", "purpose": null,
        }, path);
    }
    let failed = Exchange::post(RESPONSES, request).head(0, 500, JSON).end(0, Ending::Clean);
    assert_eq!(failed.verdict, Verdict::Failed);
}

#[test]
fn a_picture_is_no_text() {
    let (picture, text) = ("iVBORw0K".repeat(1000), "row ".repeat(10));
    let parts = json!([{ "text": text }, { "image_url": picture }]);
    for (request, tokens) in [
        (json!({ "input": [{ "output": parts }] }), 10),
        (json!({ "input": [{ "output": text }] }), 10),
        (
            json!({ "input": [{ "output": { "type": "computer_screenshot", "image_url": picture } }] }),
            1,
        ),
        (json!({ "input": [{ "result": picture }, { "output": [{ "stdout": text }] }] }), 10),
        (json!({ "messages": [{ "content": [{ "content": parts }] }] }), 10),
        (json!({ "messages": [{ "content": [{ "toolResult": { "content": parts } }] }] }), 10),
        (json!({ "contents": [{ "parts": [{ "inlineData": { "data": picture } }] }] }), 1),
    ] {
        let record = asked(RESPONSES, request).head(0, 200, SSE).end(1, Ending::ClientLeft);
        assert_eq!(record.input_tokens, Some(tokens));
    }
}

#[test]
fn a_call_that_has_only_an_action_is_output() {
    let done = |kind| item("done", json!({ "action": { "type": "click" }, "type": kind }));
    assert_eq!(outputs_among(RESPONSES, SSE, &["web_search_call", "computer_call"].map(done)), [1]);
}

#[test]
fn the_prefill_leg_is_an_operation_of_its_own() {
    for (request, operation, output) in [
        (
            json!({ "kv_transfer_params": { "do_remote_decode": true }, "messages": [{}] }),
            "prefill",
            None,
        ),
        (json!({ "disaggregated_params": { "request_type": "context_only" } }), "prefill", None),
        (json!({ "kv_transfer_params": { "do_remote_decode": false } }), "chat", Some(1)),
    ] {
        assert_logged!(read(CHAT, &request.to_string(), JSON, whole_answer(1)), {
            "operation": operation, "outcome": "completed", "input_tokens": 5, "output_tokens": output,
        });
    }
}

#[test]
fn a_batch_of_chats_has_a_choice_for_each() {
    let choices = [0, 1].map(
        |index| json!({ "index": index, "message": { "content": "a" }, "finish_reason": "stop" }),
    );
    let answer = json!({ "choices": choices, "usage": counts(10, 2) }).to_string();
    assert_logged!(read("/v1/chat/completions/batch", r#"{"messages":[[{},{}],[{}]]}"#, JSON, answer), {
        "operation": "chat", "outcome": "completed", "choices": 2, "input_tokens": 10, "output_tokens": 2,
    });
}

#[test]
fn geminis_interactions_are_metered() {
    let path = "/v1beta/interactions";
    let usage = json!({ "total_input_tokens": 9, "total_cached_tokens": 4,
        "total_output_tokens": 5, "total_thought_tokens": 30 });
    let events = [
        json!({ "event_type": "interaction.created", "interaction": { "id": "i", "status": "in_progress" } }),
        json!({ "event_type": "step.start", "index": 0, "step": { "type": "thought" } }),
        json!({ "event_type": "step.delta", "index": 0, "delta": { "content": { "text": "Hm" } } }),
        json!({ "event_type": "step.delta", "index": 0, "delta": { "signature": "c2ln" } }),
        json!({ "event_type": "step.start", "index": 1, "step": { "content": [{ "text": "a" }] } }),
        json!({ "event_type": "step.delta", "index": 1, "delta": { "text": "b" } }),
        json!({ "event_type": "step.start", "index": 2, "step": { "name": "f", "arguments": {} } }),
        json!({ "event_type": "step.delta", "index": 2, "delta": { "arguments": "{}" } }),
        json!({ "event_type": "step.stop", "index": 2 }),
        json!({ "event_type": "interaction.completed", "interaction": { "status": "requires_action", "usage": usage } }),
    ]
    .map(sse);
    assert_eq!(outputs_among(path, SSE, &events), [2, 4, 5, 6, 7]);
    let whole = json!({ "id": "i", "status": "requires_action", "steps": [{ "name": "f" }], "usage": usage });
    for (headers, body) in [(SSE, events.concat() + DONE), (JSON, whole.to_string())] {
        assert_logged!(read(path, r#"{"agent":"a","input":"Hi"}"#, headers, body), {
            "api": "gemini_interactions", "model": "a", "outcome": "completed", "request_id": "i",
            "finish_reason": "tool_calls", "input_tokens": 9, "cached_input_tokens": 4,
            "output_tokens": 35, "reasoning_tokens": 30,
        });
    }
    assert_eq!(read(path, STREAM, SSE, events[..9].concat() + DONE).outcome, Outcome::Truncated);
}

#[test]
fn amazons_errors_go_by_what_they_hold() {
    for (status, name, body, outcome, verdict) in [
        (400, "ThrottlingException:http://internal.amazon.com/", "{}", "rejected", "failed"),
        (400, "ServiceQuotaExceededException", "{}", "rejected", "failed"),
        (400, "ValidationException", "{}", "client_error", "excluded"),
        (424, "ModelError", r#"{"OriginalStatusCode":400}"#, "client_error", "excluded"),
        (424, "ModelError", r#"{"OriginalStatusCode":429}"#, "rejected", "failed"),
        (424, "ModelError", r#"{"OriginalStatusCode":0}"#, "upstream_error", "failed"),
        (424, "", "", "upstream_error", "failed"),
    ] {
        let mut exchange =
            asked("/invocations", json!({})).head(0, status, &[("x-amzn-errortype", name)]);
        exchange.progress(5);
        assert_logged!(exchange.send(10, body).end(10, Ending::Clean), {
            "status": status, "outcome": outcome, "verdict": verdict,
        }, body);
    }
    let mut bodiless = asked("/invocations", json!({})).head(0, 424, JSON);
    assert_eq!(bodiless.progress(1001).verdict, Some(Verdict::Failed));
}

#[test]
fn bedrocks_images_and_rerank_are_no_completions() {
    let headers = &[JSON[0], ("x-amzn-bedrock-output-token-count", "0")];
    for (model, request, operation, verdict) in [
        ("amazon.nova-canvas-v1%3A0", json!({}), "image", "good"),
        ("stability.sd3-5-large-v1:0", json!({ "prompt": "a" }), "image", "good"),
        ("profile", json!({ "taskType": "TEXT_IMAGE" }), "image", "good"),
        ("cohere.rerank-v3-5:0", json!({}), "rerank", "slow_total"),
        ("profile", json!({ "documents": ["a"], "query": "b" }), "rerank", "slow_total"),
        ("profile", json!({ "documents": [{}], "message": "b" }), "completion", "slow_total"),
    ] {
        let exchange = asked(&format!("/model/{model}/invoke"), request).head(2500, 200, headers);
        assert_logged!(exchange.send(2500, r#"{"images":["QUJD"]}"#).end(2500, Ending::Clean), {
            "operation": operation, "outcome": "completed", "verdict": verdict,
        }, model);
    }
}

#[test]
fn binary_embeddings_complete() {
    let headers = &[
        ("content-type", "application/octet-stream"),
        ("metadata", r#"{"usage":{"prompt_tokens":7}}"#),
    ];
    assert_logged!(read("/v1/embeddings", "{}", headers, "{\"\u{1}\u{2}"), {
        "outcome": "completed", "verdict": "good", "input_tokens": 7,
    });
    assert_eq!(read("/v1/embeddings", "{}", headers, "").outcome, Outcome::Truncated);
}

#[test]
fn only_the_answer_tells_tei_from_tgi() {
    for (answer, operation) in [
        ("[[0.1,0.2],[0.3,0.4]]", "embedding"),
        (r#"[{"score":0.9,"label":"joy"}]"#, "classify"),
        (r#"[{"generated_text":"a"}]"#, "completion"),
    ] {
        assert_logged!(read("/endpoints/e/invocations", r#"{"inputs":"Hi"}"#, JSON, answer), {
            "operation": operation, "outcome": "completed",
        });
    }
}

#[test]
fn a_finish_reason_says_nothing_of_another_kind_of_answer() {
    let senders = FinishReasonSenders::default();
    let outcome = |upstream, path, headers, body: String| {
        let mut exchange = Exchange::post(path, "{}").head(0, 200, headers).send(1, body);
        senders.consult(upstream, &mut exchange.meter);
        exchange.end(1, Ending::Clean).outcome
    };
    let bare = |upstream| outcome(upstream, CHAT, SSE, token() + DONE);
    outcome("a", CHAT, JSON, whole_answer(1));
    outcome("a", RESPONSES, SSE, completed(1));
    assert_eq!(bare("a"), Outcome::Completed);
    outcome("a", CHAT, SSE, token() + &finish(0) + DONE);
    assert_eq!([bare("a"), bare("b")], [Outcome::Truncated, Outcome::Completed]);
}

#[test]
fn an_announced_length_takes_nothing_from_the_budget() {
    let budget = Budget::new(1000);
    let _exchange = Exchange::open(CHAT, &[("content-length", "1000")], Some(&budget));
    assert!(budget.share().grow_to(1000));
}
