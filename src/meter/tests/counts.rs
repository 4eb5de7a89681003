//! What is output, how it is counted, and which text is kept for a tokenizer.

use super::*;
use crate::meter::wire::MAX_TEXT;

#[test]
fn a_whole_input_of_zero_says_nothing() {
    let start = json!({ "type": "message_start", "message": { "usage": { "input_tokens": 40 } } });
    for (later, input) in [
        (json!({ "input_tokens": 0, "cache_read_input_tokens": 0, "output_tokens": 1 }), 40),
        (json!({ "input_tokens": 0, "cache_read_input_tokens": 50, "output_tokens": 1 }), 50),
    ] {
        let body = sse(start.clone()) + &sse(json!({ "type": "message_delta", "usage": later }));
        assert_eq!(read("/v1/messages", STREAM, SSE, body).input_tokens, Some(input));
    }
    assert_logged!(read(CHAT, STREAM, SSE, token() + &usage(0, 1) + DONE), {
        "input_tokens_source": "estimate", "output_tokens_source": "usage",
    });
}

#[test]
fn chat_and_responses_may_use_each_others_names() {
    for usage in [
        json!({ "input_tokens": 30, "output_tokens": 9, "input_tokens_details": { "cached_tokens": 20 } }),
        json!({ "prompt_tokens": 30, "completion_tokens": 9, "cached_tokens": 20 }),
        json!({
            "prompt_tokens": 30, "completion_tokens": 9, "cached_tokens": 20,
            "input_tokens": 0, "output_tokens": 0, "prompt_tokens_details": { "cached_tokens": 0 },
        }),
    ] {
        for path in [CHAT, "/v1/responses"] {
            assert_logged!(read(path, "{}", JSON, json!({ "usage": usage }).to_string()), {
                "input_tokens": 30, "cached_input_tokens": 20, "output_tokens": 9,
            }, usage);
        }
    }
}

#[test]
fn reports_for_each_prompt_or_choice_are_summed() {
    let last = |index: u32| choice(json!({ "index": index, "text": "a", "finish_reason": "stop" }));
    let counted = |index: u32, output| json!({ "index": index, "text": "a", "finish_reason": "stop", "usage": counts(7, output) });
    let two_prompts = r#"{"prompt":["a","b"]}"#;
    let two_choices = r#"{"n":2}"#;
    let two_of_each = r#"{"prompt":["a","b"],"n":2}"#;
    for (request, events, input) in [
        (two_prompts, vec![last(0), usage(7, 4), last(1), usage(11, 5)], 18),
        (two_prompts, vec![last(1), usage(7, 4), last(0), usage(11, 5), usage(18, 9)], 18),
        (two_prompts, vec![last(0), last(1), usage(18, 9)], 18),
        (two_choices, vec![last(0), usage(7, 4), last(1), usage(7, 5)], 7),
        (two_choices, vec![last(0), usage(7, 9)], 7),
        (two_choices, vec![choice(counted(0, 4)), choice(counted(1, 5))], 7),
        (two_choices, vec![sse(json!({ "choices": [counted(0, 4), counted(1, 5)] }))], 7),
        (two_of_each, vec![last(0), last(1), usage(7, 4), last(2), last(3), usage(11, 5)], 18),
        (two_of_each, vec![choice(counted(0, 4)), choice(counted(1, 5))], 14),
        ("{}", vec![choice(counted(0, 9)), usage(7, 9)], 7),
    ] {
        let body = events.concat() + DONE;
        assert_logged!(read("/v1/completions", request, SSE, &body), {
            "input_tokens": input, "output_tokens": 9, "output_tokens_source": "usage",
        }, body);
    }
}

fn keeping(keep: Keep, budget: &Budget) -> Exchange {
    Exchange::open(CHAT, &[], Some(budget)).upload(STREAM, keep).head(0, 200, SSE)
}

type Held = Option<Result<String, Fault>>;

/// The prompt, and the parts of the output with a bar between them.
fn held(exchange: Exchange) -> (Held, Held) {
    let text = |bytes: &[u8]| String::from_utf8(bytes.into()).unwrap();
    let joined = |output: &Transcript| {
        let mut parts = Vec::new();
        for choice in output.choices() {
            parts.push(text(&choice.reasoning));
            parts.push(text(&choice.answer));
            parts.push(text(&choice.tool_names) + &text(&choice.tool_arguments));
        }
        parts.join("|")
    };
    let mut held = (None, None);
    exchange.end_counted(100, Ending::Clean, |ended| {
        held.0 = ended.prompt_to_count().map(|prompt| prompt.map(text));
        held.1 = ended.output_to_count().map(|output| output.map(joined));
        Recount::default()
    });
    held
}

fn some(text: &str) -> Held {
    Some(Ok(text.into()))
}

#[test]
fn text_is_held_only_for_what_a_tokenizer_will_count() {
    let both = (some(STREAM), some("| to to|"));
    let neither = (None, None);
    for (keep, end, expected) in [
        (Keep::Nothing, String::new(), &neither),
        (Keep::UnlessReported, String::new(), &both),
        (Keep::UnlessReported, usage(5, 2), &neither),
        (Keep::Everything, usage(5, 2), &both),
    ] {
        let budget = Budget::new(1000);
        assert_eq!(&held(keeping(keep, &budget).tokens(2, 0, 1).send(9, end + DONE)), expected);
        assert!(budget.share().grow_to(1000));
    }
    let refused = Exchange::open(CHAT, &[], Some(&Budget::new(1000)));
    assert_eq!(held(refused.upload(STREAM, Keep::Everything).head(0, 400, JSON)), neither);
}

#[test]
fn a_prompt_is_let_go_as_soon_as_the_server_has_counted_it() {
    let budget = Budget::new(1000);
    let exchange = keeping(Keep::UnlessReported, &budget);
    assert!(!budget.share().grow_to(1000));
    let _open = exchange.send(0, usage(5, 0));
    assert!(budget.share().grow_to(1000));
}

#[test]
fn each_choice_and_kind_of_output_is_joined_apart() {
    let call = |function| delta(0, json!({ "tool_calls": [{ "function": function }] }));
    let body = [
        delta(1, json!({ "role": "assistant" })),
        delta(0, json!({ "reasoning": "Hm", "reasoning_details": [{ "text": "Hm" }] })),
        delta(1, json!({ "content": "好\n" })),
        r#"data: {"choices":[{"delta":{"content":"\ud83d\ude42"}}]}"#.to_owned() + "\n\n",
        call(json!({ "name": "f" })),
        call(json!({ "arguments": "{\"" })),
    ];
    let exchange = keeping(Keep::Everything, &Budget::new(9000)).send(0, body.concat());
    assert_eq!(held(exchange).1, some("Hm|🙂|f\n{\"||好\n|"));
}

#[test]
fn text_that_an_api_repeats_is_joined_once() {
    let sglang = |texts: &[&str]| -> String {
        texts.iter().map(|text| sse(json!({ "text": text, "meta_info": {} }))).collect()
    };
    let long = "a".repeat(30);
    let longer = "a".repeat(30) + "b";
    let parts = json!([{ "text": "Hm", "thought": true }, { "text": "Hi" }]);
    let tgi = sse(json!({ "token": { "text": "Hi" } }))
        + &sse(json!({ "token": { "text": "</s>", "special": true }, "generated_text": "Hi" }));
    for (path, body, expected) in [
        ("/generate", sglang(&["a", "ab", "", "abc"]), "|abc|"),
        ("/generate", sglang(&[&long, &long, &longer]), &format!("|{longer}|")),
        ("/generate", sglang(&["a", "a", "bc"]), "|aabc|"),
        ("/generate_stream", tgi, "|Hi|"),
        (
            "/models/m:streamGenerateContent",
            sse(json!({ "candidates": [{ "content": { "parts": parts } }] })),
            "Hm|Hi|",
        ),
    ] {
        let exchange = Exchange::open(path, &[], Some(&Budget::new(9000)));
        let exchange = exchange.upload(STREAM, Keep::Everything).head(0, 200, SSE);
        assert_eq!(held(exchange.send(0, body)).1, some(expected));
    }
}

#[test]
fn text_beyond_the_limit_or_the_budget_is_a_fault() {
    let half = "a".repeat(MAX_TEXT / 2);
    for (budget, extra, fault) in [
        (16 << 20, "", None),
        (16 << 20, "a", Some(Fault::TextLimit)),
        (1000, "", Some(Fault::TextBudget)),
    ] {
        let request = format!("\"{half}{}{extra}\"", &half[2..]);
        let answer =
            [&half, &half, extra].map(|text| delta(0, json!({ "content": text }))).concat();
        let length = request.len().to_string();
        for headers in [&[][..], &[("content-length", &*length)]] {
            let exchange = Exchange::open(CHAT, headers, Some(&Budget::new(budget)));
            let exchange = exchange.upload(&request, Keep::Everything).head(0, 200, SSE);
            let (prompt, output) = held(exchange.send(0, &answer));
            assert_eq!([prompt, output].map(|text| text.unwrap().err()), [fault; 2]);
        }
    }
}

#[test]
fn a_recount_adds_the_end_token_of_each_natural_stop() {
    for (reason, output) in [("stop", 8), ("tool_calls", 8), ("length", 7)] {
        let end = sse(json!({ "choices": [{ "finish_reason": reason }] })) + &usage(5, 99);
        let count = |_: &Ended| Recount {
            input: Some(12),
            output: Some(OutputRecount { reasoning: 3, answer: 4, is_estimate: false }),
        };
        let exchange = Exchange::stream().tokens(2, 0, 420).send(420, end);
        assert_logged!(exchange.end_counted(420, Ending::Clean, count).0, {
            "input_tokens": 12, "output_tokens": output, "reasoning_tokens": 3,
            "input_tokens_source": "tokenizer", "output_tokens_source": "tokenizer",
            "tpot_seconds": f64::from(420 / (output - 1)) / 1e3,
        });
    }
}

#[test]
fn a_recount_with_guessed_markers_is_an_estimate_and_yields_to_usage() {
    let count = |_: &Ended| Recount {
        input: None,
        output: Some(OutputRecount { reasoning: 0, answer: 4, is_estimate: true }),
    };
    for (end, tokens, source) in [(String::new(), 4, "estimate"), (usage(5, 9), 9, "usage")] {
        let exchange = Exchange::stream().tokens(1, 0, 0).send(0, end);
        assert_logged!(exchange.end_counted(0, Ending::Clean, count).0, {
            "output_tokens": tokens, "output_tokens_source": source,
        });
    }
}

#[test]
fn a_recount_without_reasoning_reports_none() {
    let count = |_: &Ended| Recount {
        input: None,
        output: Some(OutputRecount { reasoning: 0, answer: 4, is_estimate: false }),
    };
    assert_logged!(Exchange::stream().tokens(1, 0, 0).end_counted(0, Ending::Clean, count).0, {
        "output_tokens": 4, "reasoning_tokens": null,
    });
}

#[test]
fn an_answer_that_began_before_the_request_ended_lets_its_text_go_too() {
    let budget = Budget::new(1000);
    let exchange = Exchange::open(CHAT, &[], Some(&budget)).head(0, 200, SSE).tokens(1, 0, 0);
    let _open = exchange.upload(STREAM, Keep::Nothing).tokens(1, 0, 0);
    assert!(budget.share().grow_to(1000));
}

#[test]
fn token_ids_are_output_until_there_is_text() {
    let step = |text, ids| choice(json!({ "text": text, "token_ids": ids }));
    let stream =
        [step("", json!([])), step("", json!([7])), step("a", json!([8])), step("", json!([9]))];
    for path in ["/v1/completions", "/inference/v1/generate"] {
        assert_eq!(outputs_among(path, SSE, &stream), [1, 2]);
    }
}

#[test]
fn images_and_thinking_are_output() {
    let stream = [
        delta(0, json!({ "images": [], "thinking": { "signature": "x" } })),
        delta(0, json!({ "thinking": { "content": "Hm" } })),
        delta(0, json!({ "thinking": "Hm" })),
        delta(0, json!({ "images": [{ "image_url": { "url": "data:," } }] })),
    ];
    assert_eq!(outputs_among(CHAT, SSE, &stream), [1, 2, 3]);
    assert_eq!(read(CHAT, STREAM, SSE, stream[..3].concat()).time_to_first_answer_seconds, None);
}

#[test]
fn geminis_partial_arguments_are_output() {
    let stream = [
        json!({ "name": "f" }),
        json!({ "partialArgs": [{ "jsonPath": "$.a", "stringValue": "x" }] }),
        json!({ "partialArgs": [{ "jsonPath": "$.b", "numberValue": 0 }] }),
        json!({ "partialArgs": [{ "jsonPath": "$.c", "boolValue": false }] }),
        json!({ "willContinue": false }),
    ]
    .map(|call| {
        sse(json!({ "candidates": [{ "content": { "parts": [{ "functionCall": call }] } }] }))
    });
    assert_eq!(outputs_among("/models/m:streamGenerateContent", SSE, &stream), [0, 1, 2, 3]);
}

#[test]
fn responses_content_counts_where_it_first_appears() {
    let part = json!({ "type": "output_text", "text": "a" });
    let units = [
        json!({ "type": "response.output_text.delta", "delta": "a" }),
        json!({ "type": "response.output_text.done", "text": "a" }),
        json!({ "type": "response.content_part.done", "part": part }),
        json!({ "type": "response.output_item.done", "item": { "content": [part] } }),
    ]
    .map(sse);
    for first in 0..units.len() {
        assert_eq!(outputs_among("/v1/responses", SSE, &units[first..]), [0], "{first}");
    }

    let call = |index: u32| {
        let item = json!({ "name": "f", "arguments": "{}" });
        json!({ "type": "response.output_item.done", "output_index": index, "item": item })
    };
    let thought = json!({ "content": [{ "type": "reasoning_text", "text": "Hm" }] });
    let stream = [
        json!({ "type": "response.reasoning_text.delta", "output_index": 0, "delta": "Hm" }),
        json!({ "type": "response.output_item.done", "output_index": 0, "item": thought }),
        json!({ "type": "response.output_item.added", "output_index": 1, "item": { "name": "f" } }),
        json!({ "type": "response.function_call_arguments.delta", "output_index": 1, "delta": "{}" }),
        call(1),
        call(2),
    ];
    assert_eq!(outputs_among("/v1/responses", SSE, &stream.map(sse)), [0, 2, 3, 5]);
}

#[test]
fn a_patch_is_a_tools_arguments() {
    let item = |diff| json!({ "type": "apply_patch_call", "operation": { "diff": diff } });
    let piece = json!({ "type": "response.apply_patch_call_operation_diff.delta", "delta": "+a" });
    let stream = [
        json!({ "type": "response.output_item.added", "item": item("") }),
        piece.clone(),
        piece,
        json!({ "type": "response.apply_patch_call_operation_diff.done", "diff": "+a+a" }),
        json!({ "type": "response.output_item.done", "item": item("+a+a") }),
    ]
    .map(sse);
    assert_eq!(outputs_among("/v1/responses", SSE, &stream), [1, 2]);
    assert_eq!(outputs_among("/v1/responses", SSE, &stream[3..]), [1]);
}

#[test]
fn a_message_beside_or_after_deltas_is_no_output() {
    let long = json!({ "content": "x".repeat(400) });
    let message_first =
        format!(r#"data: {{"choices":[{{"message":{long},"delta":{{"content":"a"}}}}]}}"#);
    let stream = [
        message_first + "\n\n",
        choice(json!({ "delta": { "content": "a" }, "message": long })),
        choice(json!({ "message": long, "finish_reason": "stop" })),
    ];
    assert_eq!(outputs_among(CHAT, SSE, &stream), [0, 1]);
    assert_eq!(read(CHAT, STREAM, SSE, stream.concat()).output_tokens, Some(2));

    let whole = json!({ "delta": { "content": "" }, "message": long, "finish_reason": "stop" });
    let body = json!({ "choices": [whole, whole] }).to_string();
    assert_eq!(read(CHAT, r#"{"n":2}"#, JSON, body).output_tokens, Some(200));
}

#[test]
fn an_event_ends_with_the_line_on_which_its_json_is_whole() {
    let stream = [
        "data: {\"choices\":\n",
        "data: [{\"text\":\"a\"}]}\n",
        &token().replace("\n\n", "\n"),
        "\n",
    ];
    assert_eq!(outputs_among(CHAT, SSE, &stream.map(String::from)), [1, 2]);
}

#[test]
fn an_index_that_rises_with_every_event_is_one_choice() {
    let mut stream: Vec<_> = (1..=2000).map(|i| delta(i, json!({ "content": "a" }))).collect();
    stream.push(finish(2000));
    assert_eq!(outputs_among(CHAT, SSE, &stream), Vec::from_iter(0..2000));
    assert_logged!(read(CHAT, STREAM, SSE, stream.concat()), { "outcome": "completed", "output_tokens": 2000 });

    let asked_for_two = stream[..2].concat() + &finish(2);
    assert_eq!(read(CHAT, r#"{"n":2}"#, SSE, asked_for_two).outcome, Outcome::Truncated);
}

#[test]
fn the_prompt_that_triton_echoes_is_no_output() {
    let prompt = "a \"line\"\n".repeat(20);
    let echoed = prompt.clone() + "12345678";
    for (excludes, text, tokens) in [
        (false, json!(echoed), 2),
        (false, json!([echoed, echoed]), 4),
        (false, json!("x".repeat(400)), 100),
        (false, json!(prompt[..80]), 20),
        (true, json!(echoed), 47),
    ] {
        let request = json!({ "text_input": prompt, "exclude_input_in_output": excludes });
        let body = json!({ "text_output": text }).to_string();
        let record = read("/v2/models/m/generate", &request.to_string(), JSON, body);
        assert_eq!(record.output_tokens, Some(tokens), "{text}");
    }
}
