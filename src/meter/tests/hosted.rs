//! Bedrock, SageMaker, Vertex's partner models, Cohere and compaction.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::*;
use crate::meter::wire::framing::event_stream::tests::encode;

const AWS: HeaderList<'_> = &[("content-type", "application/vnd.amazon.eventstream")];
const CONVERSE_STREAM: &str = "/model/m/converse-stream";
const INVOKE_STREAM: &str = "/model/m/invoke-with-response-stream";
const SAGEMAKER: &str = "/endpoints/e/invocations-response-stream";
const MESSAGES: &str = r#"{"messages":[{}]}"#;

fn message(name: &str, payload: impl AsRef<[u8]>) -> Vec<u8> {
    encode(&[(":event-type", name), (":message-type", "event")], payload.as_ref())
}

fn event(name: &str, payload: Value) -> Vec<u8> {
    message(name, payload.to_string())
}

fn block(delta: Value) -> Vec<u8> {
    event("contentBlockDelta", json!({ "contentBlockIndex": 3, "delta": delta, "p": "abc" }))
}

/// Its slashes are escaped, as some writers of JSON do.
fn chunk(document: &Value) -> Vec<u8> {
    let bytes = BASE64_STANDARD.encode(document.to_string()).replace('/', "\\/");
    message("chunk", format!(r#"{{"bytes":"{bytes}","p":"abc"}}"#))
}

fn exception(name: &str) -> Vec<u8> {
    encode(&[(":exception-type", name), (":message-type", "exception")], br#"{"message":"no"}"#)
}

fn converse_usage() -> Value {
    json!({ "inputTokens": 2, "cacheReadInputTokens": 30, "cacheReadInputTokenCount": 30,
        "cacheWriteInputTokens": 8, "outputTokens": 9, "totalTokens": 49 })
}

/// Sends a message every 100 ms, from 100 ms on.
fn paced(path: &str, headers: HeaderList<'_>, messages: &[Vec<u8>]) -> Record {
    let exchange = Exchange::post(path, MESSAGES).head(0, 200, headers);
    let exchange = (1..).zip(messages).fold(exchange, |to, (i, bytes)| to.send(i * 100, bytes));
    assert_eq!(exchange.seen.faults, []);
    exchange.end(2000, Ending::Clean)
}

#[test]
fn the_path_and_the_body_tell_the_operation() {
    for (path, body, expected) in [
        ("/model/a.b-v1%3A0/converse", "{}", ("a.b-v1:0", "chat", "bedrock_converse")),
        ("/model/arn%3Ax%2Fy/invoke", MESSAGES, ("arn:x/y", "chat", "bedrock_invoke")),
        ("/model/llama/invoke", "{}", ("llama", "completion", "bedrock_invoke")),
        ("/model/x-embed-v2/invoke", "{}", ("x-embed-v2", "embedding", "bedrock_invoke")),
        ("/models/c@1:rawPredict", MESSAGES, ("c@1", "chat", "anthropic_messages")),
        ("/models/c:streamRawPredict", "{}", ("c", "completion", "openai_completions")),
        (SAGEMAKER, MESSAGES, ("unknown", "chat", "openai_chat")),
    ] {
        let record = Exchange::post(path, body).end(0, Ending::ClientLeft);
        let (model, operation, api) = expected;
        assert_logged!(record, { "model": model, "operation": operation, "api": api });
    }
    for path in ["/model/m/count-tokens", "/models/count-tokens:rawPredict", "/chain/invoke"] {
        assert!(Route::find(path).is_none(), "{path}");
    }
}

#[test]
fn each_family_has_a_token_limit() {
    for body in [
        r#"{"inferenceConfig":{"maxTokens":7}}"#,
        r#"{"inferenceConfig":{"max_new_tokens":7}}"#,
        r#"{"textGenerationConfig":{"maxTokenCount":7}}"#,
        r#"{"max_gen_len":7}"#,
        r#"{"max_tokens_to_sample":7}"#,
    ] {
        assert_eq!(Exchange::post("/model/m/invoke", body).meter.request().max_tokens(), Some(7));
    }
}

#[test]
fn a_converse_stream_is_counted_after_its_end() {
    let messages = [
        event("messageStart", json!({ "role": "assistant" })),
        block(json!({ "text": "" })),
        block(json!({ "reasoningContent": { "text": "hm" } })),
        block(json!({ "reasoningContent": { "signature": "x" } })),
        event("contentBlockStart", json!({ "start": { "toolUse": { "name": "f" } } })),
        block(json!({ "toolUse": { "input": "{}" } })),
        block(json!({ "toolResult": [{ "text": "a" }] })),
        event("contentBlockStop", json!({})),
        event("messageStop", json!({ "stopReason": "tool_use" })),
        event("metadata", json!({ "usage": converse_usage() })),
    ];
    assert_logged!(paced(CONVERSE_STREAM, AWS, &messages), {
        "outcome": "completed", "finish_reason": "tool_calls", "ttft_seconds": 0.3,
        "time_to_first_answer_seconds": 0.5, "duration_seconds": 0.6,
        "input_tokens": 40, "cached_input_tokens": 30, "output_tokens": 9,
    });
    let stream = messages[..9].concat();
    for length in 0..stream.len() {
        let record = paced(CONVERSE_STREAM, AWS, &[stream[..length].to_vec()]);
        assert_eq!(record.outcome, Outcome::Truncated, "{length}");
    }
}

#[test]
fn a_whole_converse_answer_is_read() {
    let body = json!({ "output": { "message": { "content": [{ "text": "No." }] } },
        "stopReason": "guardrail_intervened", "usage": converse_usage() });
    assert_logged!(read("/model/m/converse", MESSAGES, JSON, body.to_string()), {
        "outcome": "completed", "finish_reason": "content_filter", "streamed": false,
        "input_tokens": 40, "output_tokens": 9,
    });
}

#[test]
fn an_exception_is_an_error_inside_a_200() {
    let error = encode(&[(":message-type", "error"), (":error-code", "InternalError")], b"");
    for (failure, before_output) in [
        (exception("throttlingException"), Outcome::Rejected),
        (exception("serviceUnavailableException"), Outcome::Rejected),
        (exception("validationException"), Outcome::ClientError),
        (exception("modelTimeoutException"), Outcome::UpstreamError),
        (error, Outcome::UpstreamError),
    ] {
        for (path, output) in [
            (CONVERSE_STREAM, block(json!({ "text": "a" }))),
            (INVOKE_STREAM, chunk(&json!({ "generation": "a" }))),
            (SAGEMAKER, message("PayloadPart", token() + "data: {\"cho")),
        ] {
            assert_eq!(read(path, MESSAGES, AWS, &failure).outcome, before_output, "{path}");
            let record = read(path, MESSAGES, AWS, [&output[..], &failure, &output].concat());
            assert_logged!(record, { "outcome": "upstream_error", "output_tokens": 1 }, path);
        }
    }
}

#[test]
fn a_stream_that_cannot_be_read_is_excluded() {
    let good = block(json!({ "text": "a" }));
    let mut bad = event("messageStop", json!({ "stopReason": "end_turn" }));
    *bad.last_mut().unwrap() ^= 1;
    let html = &[("content-type", "text/html")];
    for (path, headers, body, fault) in [
        (CONVERSE_STREAM, AWS, [good, bad].concat(), Fault::CorruptFraming),
        (SAGEMAKER, AWS, token().into(), Fault::CorruptFraming),
        (CONVERSE_STREAM, html, "<html>".into(), Fault::UnknownShape),
        (CONVERSE_STREAM, AWS, event("other", json!({ "stopReason": "x" })), Fault::UnknownShape),
        (INVOKE_STREAM, AWS, event("chunk", json!({ "bytes": "e30*" })), Fault::MalformedEvent),
        (INVOKE_STREAM, AWS, message("chunk", r#"{"bytes":"e30=""#), Fault::MalformedEvent),
    ] {
        let (record, faults) = read_with_faults(path, MESSAGES, headers, body);
        assert_eq!((record.outcome, faults), (Outcome::Unreadable, vec![fault]));
    }
}

#[test]
fn each_family_streams_in_chunks() {
    let text = "a?>好".repeat(100);
    for (opening, output, mut last, finish_reason) in [
        (
            json!({ "type": "message_start", "message": { "usage": { "output_tokens": 4 } } }),
            json!({ "type": "content_block_delta", "index": 1, "delta": { "text": text } }),
            json!({ "type": "message_delta", "delta": { "stop_reason": "max_tokens" } }),
            Some("length"),
        ),
        (
            json!({ "messageStart": { "role": "assistant" } }),
            json!({ "contentBlockDelta": { "delta": { "text": text } } }),
            json!({ "messageStop": { "stopReason": "end_turn" } }),
            Some("stop"),
        ),
        (
            json!({ "choices": [{ "index": 0, "delta": { "role": "assistant" } }] }),
            json!({ "choices": [{ "index": 0, "delta": { "content": text } }] }),
            json!({ "choices": [{ "index": 0, "delta": {}, "finish_reason": "stop" }] }),
            Some("stop"),
        ),
        (
            json!({ "generation": "", "prompt_token_count": 2, "stop_reason": null }),
            json!({ "generation": text, "prompt_token_count": null }),
            json!({ "generation": "", "stop_reason": "length" }),
            Some("length"),
        ),
        (
            json!({ "outputs": [{ "text": "", "stop_reason": null }] }),
            json!({ "outputs": [{ "text": text }] }),
            json!({ "outputs": [{ "text": "", "stop_reason": "stop" }] }),
            Some("stop"),
        ),
        (
            json!({ "outputText": "", "amazon-bedrock-guardrailAction": "NONE" }),
            json!({ "outputText": text, "completionReason": null }),
            json!({ "outputText": "", "completionReason": "CONTENT_FILTERED" }),
            Some("content_filter"),
        ),
        (
            json!({ "is_finished": false, "event_type": "stream-start" }),
            json!({ "is_finished": false, "text": text }),
            json!({ "is_finished": true, "finish_reason": "COMPLETE" }),
            Some("stop"),
        ),
        (json!({ "type": "ping" }), json!({ "unknown": text }), json!({}), None),
    ] {
        last["amazon-bedrock-invocationMetrics"] = json!({ "inputTokenCount": 2,
            "cacheReadInputTokenCount": 30, "cacheWriteInputTokenCount": 8, "outputTokenCount": 9 });
        let chunks = [&opening, &output, &output, &last].map(chunk);
        assert_logged!(paced(INVOKE_STREAM, AWS, &chunks), {
            "outcome": "completed", "finish_reason": finish_reason, "ttft_seconds": 0.2,
            "duration_seconds": 0.3, "input_tokens": 40,
            "cached_input_tokens": 30, "output_tokens": 9, "output_tokens_source": "usage",
        }, opening);
        let mut stream = chunks.concat();
        assert_eq!(read(INVOKE_STREAM, "{}", AWS, &stream).outcome, Outcome::Completed);
        stream.pop();
        assert_eq!(read(INVOKE_STREAM, "{}", AWS, &stream).outcome, Outcome::Truncated);
    }
}

#[test]
fn a_whole_invocation_is_counted_by_its_headers_whatever_its_body() {
    for (content_type, body) in [
        ("application/json", r#"{"outputs":[{"text":"a","stop_reason":"stop"}]}"#),
        ("application/json", r#"{"type":"message","content":[{"text":"a"}]}"#),
        ("application/json", r#"{"images":["AAAA"]}"#),
        ("image/png", "PNG"),
    ] {
        let headers = [
            ("content-type", content_type),
            ("x-amzn-bedrock-input-token-count", "2"),
            ("x-amzn-bedrock-cache-read-input-token-count", "30"),
            ("x-amzn-bedrock-cache-write-input-token-count", "8"),
            ("x-amzn-bedrock-output-token-count", "9"),
        ];
        assert_logged!(read("/model/m/invoke", "{}", &headers, body), {
            "outcome": "completed", "input_tokens": 40, "cached_input_tokens": 30,
            "output_tokens": 9, "output_tokens_source": "usage",
        }, body);
    }
}

#[test]
fn sagemaker_cuts_another_framing_anywhere() {
    let events = role() + &token() + &finish(0) + &usage(5, 9);
    for (request, inner_type, body) in [
        (MESSAGES, "text/event-stream", events.clone() + DONE),
        (MESSAGES, "", events.clone() + DONE.trim_end()),
        (MESSAGES, "application/jsonlines", events.replace("data: ", "")),
        (MESSAGES, "application/json", whole_answer(9)),
        (r#"{"input":"a"}"#, "", json!({ "data": [], "usage": counts(5, 0) }).to_string()),
    ] {
        let headers = [AWS[0], ("x-amzn-sagemaker-content-type", inner_type)];
        for size in [1, 7, 1000] {
            let parts = body.as_bytes().chunks(size).map(|part| message("PayloadPart", part));
            let stream = parts.collect::<Vec<_>>().join(&event("other", json!({}))[..]);
            assert_logged!(read(SAGEMAKER, request, &headers, stream), {
                "outcome": "completed", "streamed": true, "input_tokens": 5,
            }, body);
        }
    }
}

#[test]
fn the_answer_shows_which_partner_vertex_serves() {
    let claude = json!({ "type": "message", "content": [{ "text": "a" }],
        "stop_reason": "end_turn", "usage": { "input_tokens": 5, "output_tokens": 9 } });
    for (body, api) in
        [(claude.to_string(), "anthropic_messages"), (whole_answer(9), "openai_chat")]
    {
        assert_logged!(read("/models/m:rawPredict", MESSAGES, JSON, body), {
            "outcome": "completed", "api": api, "input_tokens": 5, "output_tokens": 9,
        });
    }
}

#[test]
fn a_compaction_needs_no_finish_reason() {
    let body = json!({ "object": "response.compaction", "output": [{ "type": "compaction" }],
        "usage": { "input_tokens": 5, "output_tokens": 9 } });
    let mut exchange = Exchange::post("/v1/responses/compact", "{}").head(0, 200, JSON);
    exchange.meter.expect_finish_reason();
    assert_logged!(exchange.send(100, body.to_string()).end(100, Ending::Clean), {
        "outcome": "completed", "operation": "chat", "input_tokens": 5, "output_tokens": 9,
    });
}

#[test]
fn cohere_is_counted_by_its_tokens_and_not_by_its_bill() {
    let part =
        |kind, message| sse(json!({ "type": kind, "index": 2, "delta": { "message": message } }));
    let events = [
        part("message-start", json!({ "content": [], "tool_plan": "", "tool_calls": [] })),
        part("content-delta", json!({ "content": { "thinking": "a" } })),
        part("content-delta", json!({ "content": { "text": "a" } })),
        part("citation-start", json!({ "citations": { "text": "a" } })),
        part("tool-plan-delta", json!({ "tool_plan": "a" })),
        part("tool-call-start", json!({ "tool_calls": { "function": { "name": "f" } } })),
        part("tool-call-delta", json!({ "tool_calls": { "function": { "arguments": "{}" } } })),
        sse(json!({ "type": "tool-call-end" })),
    ];
    assert_eq!(outputs_among("/v2/chat", SSE, &events), [1, 2, 4, 5, 6]);

    let usage = json!({ "billed_units": { "input_tokens": 1, "output_tokens": 7 },
        "tokens": { "input_tokens": 40.0, "output_tokens": 9.0 }, "cached_tokens": 30 });
    for (word, outcome, finish_reason, error) in [
        ("TOOL_CALL", "completed", Some("tool_calls"), None),
        ("ERROR", "upstream_error", None, Some("error_in_body")),
    ] {
        let mut fields = json!({ "finish_reason": word, "usage": usage });
        let end = sse(json!({ "type": "message-end", "delta": fields }));
        let streamed = read("/v2/chat", STREAM, SSE, events.concat() + &end + DONE);
        fields["message"] = json!({ "content": [{ "text": "a" }] });
        for record in [streamed, read("/v2/chat", "{}", JSON, fields.to_string())] {
            assert_logged!(record, { "outcome": outcome, "finish_reason": finish_reason,
                "error": error, "input_tokens": 40, "cached_input_tokens": 30, "output_tokens": 9 });
        }
    }
    assert_eq!(read("/v2/chat", STREAM, SSE, events.concat() + DONE).outcome, Outcome::Truncated);
}
