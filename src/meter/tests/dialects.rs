//! The answers of each API that a self-hosted server offers.

use super::*;

#[test]
fn only_generated_content_is_output() {
    let function = |function| json!({ "tool_calls": [{ "index": 0, "function": function }] });
    for (fields, is_output, is_answer) in [
        (json!({ "content": " " }), true, true),
        (json!({ "refusal": "No" }), true, true),
        (function(json!({ "name": "f", "arguments": "" })), true, true),
        (function(json!({ "arguments": "{" })), true, true),
        (function(json!({ "arguments": { "city": "Oslo" } })), true, true),
        (json!({ "function_call": { "name": "f" } }), true, true),
        (json!({ "tool_calls": [{ "custom": { "input": "ls" } }] }), true, true),
        (json!({ "audio": { "data": "AAAA" } }), true, true),
        (json!({ "audio": { "transcript": "Hi" } }), true, true),
        (json!({ "content": [{ "type": "text", "text": "Hi" }] }), true, true),
        (json!({ "content": [{ "thinking": [{ "text": "Hm" }] }] }), true, false),
        (json!({ "content": "", "reasoning": "Hm" }), true, false),
        (json!({ "reasoning": "", "reasoning_content": "Hm" }), true, false),
        (json!({ "reasoning_details": [{ "summary": "Hm" }] }), true, false),
        (json!({ "reasoning_details": [{ "data": "encrypted" }] }), false, false),
        (json!({ "role": "assistant", "content": null, "refusal": null }), false, false),
        (
            json!({ "tool_calls": [{ "id": "call", "function": { "arguments": "" } }] }),
            false,
            false,
        ),
        (json!({ "tool_calls": [], "obfuscation": "x8" }), false, false),
    ] {
        let record = read(CHAT, STREAM, SSE, delta(0, fields.clone()) + DONE);
        let found = (record.ttft_seconds.is_some(), record.time_to_first_answer_seconds.is_some());
        assert_eq!(found, (is_output, is_answer), "{fields}");
    }
}

#[test]
fn each_servers_usage_means_the_same() {
    let stop = r#""choices":[{"index":0,"delta":{},"finish_reason":"stop"}]"#;
    let none = r#""choices":[]"#;
    let totals = r#""prompt_tokens":30,"completion_tokens":12"#;
    let cached = r#""prompt_tokens_details":{"cached_tokens":20}"#;
    let reasoning = r#""completion_tokens_details":{"reasoning_tokens":7}"#;
    let usage = format!(r#""usage":{{{totals},{cached},{reasoning},"total_tokens":42}}"#);
    for (server, last) in [
        ("OpenAI, vLLM", format!("{none},{usage}")),
        ("OpenRouter, Mistral", format!("{stop},{usage}")),
        ("SGLang", format!(r#"{none},"usage":{{{totals},{cached},"reasoning_tokens":7}}"#)),
        ("Groq", format!(r#"{stop},"x_groq":{{{usage}}}"#)),
        ("Groq, twice", format!(r#"{stop},"x_groq":{{{usage}}},{usage}"#)),
        (
            "DeepSeek",
            format!(r#"{stop},"usage":{{{totals},{reasoning},"prompt_cache_hit_tokens":20}}"#),
        ),
        ("reasoning left out", usage.replace(":12", ":5")),
    ] {
        let body = format!("{}data: {{{last}}}\n\n{DONE}", token());
        assert_logged!(read(CHAT, STREAM, SSE, body), {
            "input_tokens": 30, "cached_input_tokens": 20, "output_tokens": 12, "reasoning_tokens": 7,
            "output_tokens_source": "usage", "outcome": "completed",
        }, server);
    }
}

#[test]
fn each_servers_error_is_one() {
    for error in [
        r#"data: {"object":"error","message":"bad","code":400}"#,
        r#"data: {"error":"overloaded","error_type":"overloaded"}"#,
        r#"data: {"choices":[{"delta":{},"finish_reason":"error"}]}"#,
        r#"data: {"choices":[{"error":{"code":502}}]}"#,
        r#"data: {"choices":[],"x_groq":{"error":"over capacity"}}"#,
        "event: error\ndata: {\"code\":500}",
        "event: error\ndata: no JSON",
        r#"error: {"code":500}"#,
    ] {
        let record = read(CHAT, STREAM, SSE, format!("{}{error}\n\n{DONE}", token()));
        assert_eq!(record.outcome, Outcome::UpstreamError, "{error}");
    }
    for error in [json!(null), json!(false), json!("")] {
        let body = sse(json!({ "choices": [], "error": error })) + &token() + DONE;
        assert_eq!(read(CHAT, STREAM, SSE, body).outcome, Outcome::Completed, "{error}");
    }
}

#[test]
fn finish_reasons_fall_into_five() {
    for (sent, reason) in [
        ("eos_token", Some("stop")),
        ("model_length", Some("length")),
        ("function_call", Some("tool_calls")),
        ("content_filter", Some("content_filter")),
        ("repetition", Some("other")),
        ("", None),
    ] {
        let body = sse(json!({ "choices": [{ "text": "a", "finish_reason": sent }] }));
        let outcome = if reason.is_some() { "completed" } else { "truncated" };
        assert_logged!(read("/v1/completions", STREAM, SSE, body), {
            "finish_reason": reason, "outcome": outcome, "operation": "completion",
        });
    }
}

#[test]
fn azure_opens_with_empty_names_and_filters_after_the_finish() {
    let body = [
        sse(json!({ "id": "", "model": "", "choices": [], "prompt_filter_results": [] })),
        sse(json!({ "id": "c1", "model": "gpt", "choices": [{ "delta": { "content": "a" } }] })),
        finish(0),
        sse(
            json!({ "id": "c2", "model": "", "choices": [{ "index": 0, "content_filter_results": {} }] }),
        ),
    ];
    assert_logged!(read("/openai/v1/chat/completions", STREAM, SSE, body.concat()), {
        "outcome": "completed", "model": "gpt", "request_id": "c1",
    });
}

#[test]
fn a_count_on_the_last_of_several_choices_is_their_sum() {
    let last =
        json!({ "choices": [{ "index": 1, "finish_reason": "stop" }], "usage": counts(5, 9) });
    let body = token() + &delta(1, json!({ "content": "a" })) + &finish(0) + &sse(last);
    assert_logged!(read(CHAT, r#"{"n":2}"#, SSE, body), {
        "input_tokens": 5, "output_tokens": 9, "output_tokens_source": "usage",
    });
}

#[test]
fn tgi_counts_each_prompt_of_a_batch_apart() {
    let last = |index: u32, input, output| {
        let choice = json!({ "index": index, "text": "a", "finish_reason": "length" });
        sse(json!({ "choices": [choice], "usage": counts(input, output) }))
    };
    let body = last(1, 4, 10) + &last(0, 3, 20);
    assert_logged!(read("/v1/completions", r#"{"prompt":["a","b"]}"#, SSE, &body), {
        "input_tokens": 7, "output_tokens": 30, "choices": 2,
    });
    assert_logged!(read("/v1/completions", r#"{"prompt":"a","n":2}"#, SSE, &body), {
        "input_tokens": 3, "output_tokens": 30, "choices": 2,
    });
}

#[test]
fn llama_cpps_count_of_the_first_choice_is_not_taken_for_all() {
    let choice = json!({ "message": { "content": "12345678" }, "finish_reason": "stop" });
    let timings = json!({ "prompt_n": 5, "predicted_n": 3 });
    let body = json!({ "choices": [choice, choice], "usage": counts(5, 3), "timings": timings });
    assert_logged!(read(CHAT, r#"{"n":2}"#, JSON, body.to_string()), {
        "input_tokens": 5, "output_tokens": 4, "output_tokens_source": "estimate",
    });
}

#[test]
fn usage_that_is_all_zeros_is_no_report() {
    let event = sse(json!({ "choices": [{ "text": "a" }], "usage": counts(0, 0) }));
    assert_logged!(read("/v1/completions", STREAM, SSE, event.repeat(3) + DONE), {
        "output_tokens": 3, "output_tokens_source": "estimate", "input_tokens_source": "estimate",
    });
}

/// One event for each line.
fn events(lines: &str) -> Vec<String> {
    lines.lines().map(|line| format!("data: {}\n\n", line.trim())).collect()
}

#[test]
fn openai_responses() {
    let usage = r#""usage":{"input_tokens":30,"input_tokens_details":{"cached_tokens":20},"output_tokens":12,"output_tokens_details":{"reasoning_tokens":7}}"#;
    let stream = events(&format!(
        r#"{{"type":"response.created","response":{{"id":"r","model":"m","status":"in_progress","error":null}}}}
        {{"type":"response.reasoning_summary_text.delta","delta":"Hm"}}
        {{"type":"keepalive"}}
        {{"delta":"Hi","type":"response.output_text.delta"}}
        {{"type":"response.output_text.done","text":"Hi"}}
        {{"type":"response.output_item.added","item":{{"name":"f","arguments":""}}}}
        {{"type":"response.function_call_arguments.delta","delta":"1"}}
        {{"type":"response.output_item.done","item":{{"name":"f","status":"completed"}}}}
        {{"type":"response.shell_call_output_content.delta","delta":"a tool's result"}}
        {{"type":"response.audio.delta","delta":"AAAA"}}
        {{"type":"response.image_generation_call.partial_image","partial_image_b64":"AAAA"}}
        {{"type":"response.completed","response":{{"status":"completed",{usage}}}}}"#
    ));
    let whole = format!(
        r#"{{"id":"r","model":"m","status":"completed","output":[{{"name":"f"}}],{usage}}}"#
    );
    assert_eq!(outputs_among("/v1/responses", SSE, &stream), [1, 3, 5, 6, 9, 10]);
    for (headers, body) in [(SSE, stream.concat()), (JSON, whole)] {
        assert_logged!(read("/v1/responses", "{}", headers, body), {
            "api": "openai_responses", "outcome": "completed", "finish_reason": "tool_calls",
            "input_tokens": 30, "cached_input_tokens": 20, "output_tokens": 12, "reasoning_tokens": 7,
            "model": "m", "request_id": "r",
        });
    }

    for (last, outcome, reason) in [
        (r#"{"type":"response.completed","response":{}}"#, "completed", Some("stop")),
        (r#"{"type":"response.incomplete","response":{}}"#, "completed", Some("other")),
        (
            r#"{"type":"response.incomplete","response":{"incomplete_details":{"reason":"max_output_tokens"},"status":"incomplete"}}"#,
            "completed",
            Some("length"),
        ),
        (r#"{"type":"response.failed","response":{}}"#, "upstream_error", None),
        (r#"{"type":"error","code":"server_error"}"#, "upstream_error", None),
        (r#"{"type":"response.in_progress","response":{"status":"completed"}}"#, "truncated", None),
    ] {
        let record = read("/v1/responses", STREAM, SSE, stream[..5].concat() + &events(last)[0]);
        assert_logged!(record, { "outcome": outcome, "finish_reason": reason }, last);
    }
}

#[test]
fn anthropic_messages() {
    let stream = events(
        r#"{"type":"message_start","message":{"id":"r","model":"m","usage":{"input_tokens":99,"cache_read_input_tokens":20,"cache_creation_input_tokens":6,"output_tokens":88}}}
        {"type":"content_block_start","index":0,"content_block":{"type":"thinking","thinking":""}}
        {"type":"ping"}
        {"type":"content_block_delta","index":0,"delta":{"type":"thinking_delta","thinking":"Hm"}}
        {"type":"content_block_delta","index":0,"delta":{"type":"signature_delta","signature":"AA"}}
        {"type":"content_block_delta","index":1,"delta":{"type":"text_delta","text":"Hi"}}
        {"type":"content_block_start","index":2,"content_block":{"type":"tool_use","name":"f","input":{}}}
        {"type":"content_block_delta","index":2,"delta":{"type":"input_json_delta","partial_json":""}}
        {"type":"content_block_delta","index":2,"delta":{"type":"input_json_delta","partial_json":"{}"}}
        {"type":"message_delta","delta":{"stop_reason":"tool_use"},"usage":{"input_tokens":4,"cache_read_input_tokens":null,"output_tokens":12}}
        {"type":"message_stop"}"#,
    );
    let whole = r#"{"id":"r","type":"message","model":"m","content":[{"type":"tool_use","name":"f","input":{}}],"stop_reason":"tool_use",
        "usage":{"input_tokens":4,"cache_read_input_tokens":20,"cache_creation_input_tokens":6,"output_tokens":12}}"#;
    assert_eq!(outputs_among("/v1/messages", SSE, &stream), [3, 5, 6, 8]);
    for (headers, body) in [(SSE, stream.concat()), (JSON, whole.into())] {
        assert_logged!(read("/v1/messages", "{}", headers, body), {
            "api": "anthropic_messages", "outcome": "completed", "finish_reason": "tool_calls",
            "input_tokens": 30, "cached_input_tokens": 20, "output_tokens": 12,
            "model": "m", "request_id": "r",
        });
    }

    for (last, outcome) in [
        (r#"{"type":"content_block_stop"}"#, "truncated"),
        (r#"{"type":"error","message":"overloaded"}"#, "upstream_error"),
        (r#"{"type":"message_stop"}"#, "completed"),
    ] {
        // The opening count of the output is not a running one.
        let record = read("/v1/messages", STREAM, SSE, stream[..6].concat() + &events(last)[0]);
        assert_logged!(record, { "outcome": outcome, "input_tokens": 125, "output_tokens": 2 });
    }
}

#[test]
fn gemini() {
    let (path, whole_path) =
        ("/v1beta/models/g:streamGenerateContent", "/v1/models/g:generateContent");
    let chunks = r#"{"candidates":[{"content":{"parts":[{"text":"Hm","thought":true}]}}],"usageMetadata":{"promptTokenCount":99}}
        {"candidates":[{"content":{"parts":[{"text":"","thoughtSignature":"AA"}]}}]}
        {"candidates":[{"content":{"parts":[{"text":"] },"}]}}],"usageMetadata":{"candidatesTokenCount":2,"thoughtsTokenCount":7}}
        {"candidates":[{"content":{"parts":[{"inlineData":{"data":"AAAA"}}]}}]}
        {"candidates":[{"content":{"parts":[{"functionCall":{"name":"f","args":{}}}]},"finishReason":"STOP"}],"usageMetadata":{"promptTokenCount":26,"toolUsePromptTokenCount":4,"cachedContentTokenCount":20,"candidatesTokenCount":5,"thoughtsTokenCount":7}}"#;
    let stream = events(chunks);
    assert_eq!(outputs_among(path, SSE, &stream), [0, 2, 3, 4]);
    for (path, headers, body, streamed) in [
        (path, SSE, stream.concat().replace('\n', "\r\n"), true),
        (path, JSON, format!("[{}\n]", chunks.replace('\n', "\n,\r\n")), true),
        (whole_path, JSON, chunks.lines().last().unwrap().into(), false),
    ] {
        assert_logged!(read(path, "{}", headers, body), {
            "api": "gemini", "model": "g", "outcome": "completed", "finish_reason": "tool_calls",
            "input_tokens": 30, "cached_input_tokens": 20, "output_tokens": 12, "reasoning_tokens": 7,
            "streamed": streamed,
        });
    }

    let uncounted = r#"{"candidates":[{"content":{"parts":[{"text":"."}]},"finishReason":"MAX_TOKENS"}],"usageMetadata":{"promptTokenCount":8}}"#;
    assert_logged!(read(path, "{}", SSE, stream[2].clone() + &events(uncounted)[0]), {
        "input_tokens": 8, "output_tokens": 9, "output_tokens_source": "usage", "finish_reason": "length",
    });
    assert_logged!(read(path, "{}", JSON, r#"[{"promptFeedback":{"blockReason":"OTHER"}}]"#), {
        "outcome": "completed", "finish_reason": "content_filter",
    });
    let bare_error = stream[0].clone() + "{\n  \"error\": {\n    \"code\": 503\n  }\n}\n";
    assert_eq!(read(path, "{}", SSE, bare_error).outcome, Outcome::UpstreamError);
    let unclosed = format!("[{},", chunks.lines().next().unwrap());
    assert_eq!(read(path, "{}", JSON, unclosed).outcome, Outcome::Truncated);
}

#[test]
fn geminis_first_chunk_holds_many_tokens_for_all_its_candidates() {
    let chunk = |count: u32| {
        let candidate =
            |index| json!({ "index": index, "content": { "parts": [{ "text": "a" }] } });
        let usage = json!({ "candidatesTokenCount": count, "thoughtsTokenCount": 50 });
        sse(json!({ "candidates": [candidate(0), candidate(1)], "usageMetadata": usage }))
    };
    let exchange = Exchange::post("/models/g:streamGenerateContent", "{}").head(0, 200, SSE);
    assert_logged!(exchange.send(100, chunk(30)).send(200, chunk(50)).end(200, Ending::Failed(ErrorCode::BodyBroken)), {
        "output_tokens": 100, "tpot_seconds": 0.01,
    });
}

#[test]
fn ollama() {
    let lines = [
        r#"{"model":"m","message":{"content":"","thinking":"Hm"},"done":false}"#,
        r#"{"message":{"content":""},"done":false}"#,
        r#"{"message":{"tool_calls":[{"function":{"name":"f","arguments":{"a":1}}}]},"done":false}"#,
        r#"{"done":true,"done_reason":"stop","prompt_eval_count":30,"prompt_eval_cached_count":20,"eval_count":12}"#,
    ]
    .map(|line| format!("{line}\n"));
    assert_eq!(outputs_among("/api/chat", NDJSON, &lines), [0, 2]);
    assert_logged!(read("/api/chat", "{}", NDJSON, lines.concat()), {
        "api": "ollama_chat", "model": "m", "outcome": "completed", "finish_reason": "tool_calls",
        "input_tokens": 30, "cached_input_tokens": 20, "output_tokens": 12,
    });
    let failed = lines[0].clone() + "{\"error\":\"the runner has stopped\"}\n";
    assert_eq!(read("/api/chat", "{}", NDJSON, failed).outcome, Outcome::UpstreamError);
    assert_eq!(read("/api/chat", "{}", NDJSON, &lines[0]).outcome, Outcome::Truncated);
}

#[test]
fn tgi() {
    let stream = events(
        r#"{"index":1,"token":{"text":"<s>","special":true},"generated_text":null,"details":null}
        {"index":2,"token":{"text":"Hi","special":false},"generated_text":null,"details":null}
        {"index":3,"token":{"text":"!","special":false},"generated_text":null,"details":null}
        {"index":4,"token":{"text":"</s>","special":true},"generated_text":"Hi!","details":null}"#,
    );
    assert_eq!(outputs_among("/generate_stream", SSE, &stream), [1, 2]);
    assert_logged!(read("/generate_stream", "{}", SSE, stream.concat()), {
        "api": "tgi", "outcome": "completed", "output_tokens": 4, "output_tokens_source": "usage",
    });
    let details = r#"{"finish_reason":"eos_token","generated_tokens":4,"input_length":9}"#;
    let detailed = stream[..3].concat() + &stream[3].replace("null", details);
    assert_logged!(read("/", STREAM, SSE, detailed), { "input_tokens": 9, "finish_reason": "stop" });

    let headers = [JSON[0], ("x-prompt-tokens", "9"), ("x-generated-tokens", "4")];
    for (path, body) in
        [("/generate", r#"{"generated_text":"Hi!"}"#), ("/", r#"[{"generated_text":"Hi!"}]"#)]
    {
        assert_logged!(read(path, "{}", &headers, body), {
            "api": "tgi", "outcome": "completed", "streamed": false,
            "input_tokens": 9, "output_tokens": 4, "output_tokens_source": "usage",
        });
    }
}

#[test]
fn sglang() {
    let answer = |text: &str, tokens: u32, finish: Value| {
        json!({ "text": text, "meta_info": {
            "prompt_tokens": 30, "cached_tokens": 20, "completion_tokens": tokens, "finish_reason": finish,
        } })
    };
    let stop = || json!({ "type": "stop", "matched": 2 });
    for texts in [["Hi", "Hi you", "Hi you"], ["Hi", " you", ""]] {
        let steps = [(texts[0], 1, Value::Null), (texts[1], 2, Value::Null), (texts[2], 3, stop())];
        let stream = steps.map(|(text, tokens, finish)| sse(answer(text, tokens, finish)));
        assert_eq!(outputs_among("/generate", SSE, &stream), [0, 1]);
        assert_logged!(read("/generate", STREAM, SSE, stream.concat()), {
            "api": "sglang", "outcome": "completed", "finish_reason": "stop",
            "input_tokens": 30, "cached_input_tokens": 20, "output_tokens": 3,
        });
    }

    let as_long_as_the_last = [answer(" you", 1, Value::Null), answer(" all", 2, stop())].map(sse);
    assert_eq!(outputs_among("/generate", SSE, &as_long_as_the_last), [0, 1]);

    let batch = json!([answer("a", 4, stop()), answer("a", 5, stop())]).to_string();
    assert_logged!(read("/generate", r#"{"text":["x","y"]}"#, JSON, batch), {
        "streamed": false, "input_tokens": 60, "cached_input_tokens": 40, "output_tokens": 9,
    });
    let aborted = sse(answer("", 0, json!({ "type": "abort", "status_code": 503 }))) + DONE;
    assert_eq!(read("/generate", STREAM, SSE, aborted).outcome, Outcome::Rejected);
}

#[test]
fn llama_cpp() {
    let stream = events(
        r#"{"index":0,"content":"","stop":false,"tokens_predicted":0,"tokens_evaluated":30,"prompt_progress":{}}
        {"index":0,"content":"Hi","stop":false,"tokens_predicted":1,"tokens_evaluated":30}
        {"index":0,"content":"","stop":true,"stop_type":"limit","tokens_predicted":2,"tokens_cached":32,"timings":{"cache_n":20,"prompt_n":10}}"#,
    );
    for path in ["/completion", "/completions", "/infill"] {
        assert_eq!(outputs_among(path, SSE, &stream), [1]);
        assert_logged!(read(path, STREAM, SSE, stream.concat()), {
            "api": "llama_cpp", "outcome": "completed", "finish_reason": "length",
            "input_tokens": 30, "cached_input_tokens": 20, "output_tokens": 2,
        });
    }
    assert_eq!(
        read("/completion", r#"{"n_cmpl":2}"#, SSE, stream[..2].concat()).outcome,
        Outcome::Truncated
    );
}

#[test]
fn triton() {
    let path = "/v2/models/t/generate_stream";
    let bare = sse(json!({ "model_name": "t", "text_output": "Hi" })).repeat(2);
    assert_logged!(read(path, "{}", SSE, &bare), {
        "api": "triton", "model": "t", "outcome": "completed",
        "output_tokens": 2, "output_tokens_source": "estimate",
    });
    let broken = Exchange::post(path, "{}")
        .head(0, 200, SSE)
        .send(0, &bare)
        .end(0, Ending::Failed(ErrorCode::BodyBroken));
    assert_eq!(broken.outcome, Outcome::Truncated);

    let counted = events(
        r#"{"text_output":"Hi","num_input_tokens":9,"num_output_tokens":2,"finish_reason":"None"}
        {"text_output":"!","num_input_tokens":9,"num_output_tokens":3,"finish_reason":"length"}"#,
    );
    let whole = r#"{"text_output":["a","b"],"num_input_tokens":9,"num_output_tokens":[2,3],"finish_reason":["length","length"]}"#;
    for (path, headers, body) in
        [(path, SSE, counted.concat()), ("/v2/models/t/generate", JSON, whole.into())]
    {
        assert_logged!(read(path, "{}", headers, body), {
            "input_tokens": 9, "output_tokens": 5, "finish_reason": "length",
        });
    }
}

#[test]
fn embeddings_and_rerank_have_only_input() {
    let tei = &[JSON[0], ("x-compute-tokens", "9")][..];
    for (path, headers, body, source) in [
        (
            "/v1/embeddings",
            JSON,
            r#"{"data":[{"embedding":"AAAA"}],"usage":{"prompt_tokens":9}}"#,
            "usage",
        ),
        ("/v1/embeddings", JSON, r#"{"data":[],"usage":null}"#, "estimate"),
        ("/api/embeddings", JSON, r#"{"embedding":[0.5]}"#, "estimate"),
        ("/embedding", JSON, r#"[{"index":0,"embedding":[[0.5]]}]"#, "estimate"),
        (
            "/models/e:embedContent",
            JSON,
            r#"{"embedding":{},"usageMetadata":{"promptTokenCount":9}}"#,
            "usage",
        ),
        (
            "/v2/embed",
            JSON,
            r#"{"embeddings":{},"meta":{"billed_units":{"input_tokens":9.0}}}"#,
            "usage",
        ),
        ("/embed", tei, "[[0.5,-1e-3],[0.25]]", "usage"),
        ("/rerank", tei, r#"[{"index":0,"score":0.5}]"#, "usage"),
        ("/v1/rerank", JSON, r#"{"results":[],"usage":{"total_tokens":9}}"#, "usage"),
        (
            "/v1/rerank",
            JSON,
            r#"[{"meta_info":{"prompt_tokens":4}},{"meta_info":{"prompt_tokens":5}}]"#,
            "usage",
        ),
        (
            "/v2/rerank",
            JSON,
            r#"{"results":[],"meta":{"billed_units":{"search_units":1}}}"#,
            "estimate",
        ),
    ] {
        let request = json!({ "input": "a".repeat(36) }).to_string();
        assert_logged!(read(path, &request, headers, body), {
            "operation": if path.contains("rerank") { "rerank" } else { "embedding" },
            "outcome": "completed", "streamed": false, "finish_reason": null,
            "input_tokens": 9, "input_tokens_source": source, "output_tokens": null,
        }, body);
    }
}

#[test]
fn on_a_path_that_servers_share_the_response_names_the_api() {
    let completion = sse(json!({ "choices": [{ "text": "a" }] })) + DONE;
    for (path, body, api) in [
        ("/api/chat", token() + DONE, "openai_chat"),
        ("/completions", completion.clone(), "openai_completions"),
        ("/invocations", completion, "openai_completions"),
        ("/invocations", sse(json!({ "text": "a", "meta_info": {} })) + DONE, "sglang"),
    ] {
        assert_logged!(read(path, STREAM, SSE, body), { "api": api, "output_tokens": 1 });
    }
}

#[test]
fn each_prompt_of_a_batch_on_llama_cpp_has_its_own_input() {
    let answer =
        json!({ "content": "a", "stop": true, "tokens_evaluated": 4, "tokens_predicted": 3 });
    let batch = json!([answer, answer]).to_string();
    assert_logged!(read("/completion", r#"{"prompt":["x","y"]}"#, JSON, batch), {
        "input_tokens": 8, "output_tokens": 6,
    });
}

#[test]
fn a_document_with_only_counts_or_only_a_status_is_an_answer() {
    for (path, body, output) in [
        ("/models/g:generateContent", r#"{"usageMetadata":{"thoughtsTokenCount":7}}"#, 7),
        ("/v1/responses", r#"{"usage":{"output_tokens":7}}"#, 7),
        ("/v1/responses", r#"{"status":"incomplete"}"#, 0),
        ("/v1/messages", r#"{"stop_reason":"refusal"}"#, 0),
    ] {
        assert_logged!(read(path, "{}", JSON, body), { "outcome": "completed", "output_tokens": output });
    }
}
