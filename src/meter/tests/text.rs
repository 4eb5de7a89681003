//! The text that is held for a tokenizer, and what its counts change.

use super::*;
use crate::meter::wire::MAX_TEXT;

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
