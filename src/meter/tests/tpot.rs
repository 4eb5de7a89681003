//! TPOT is true or absent, and a verdict goes by the best guess.

use super::*;
use crate::meter::record::Verdict::*;

fn paced(tpot: u64) -> Objectives {
    Objectives { tpot: Some(ms(tpot)), ..Objectives::default() }
}

fn call(function: Value) -> String {
    delta(0, json!({ "tool_calls": [{ "index": 0, "function": function }] }))
}

/// A call's name at 100 ms, and ten pieces of its arguments, 10 ms apart.
fn opening_with_a_call(exchange: Exchange) -> Exchange {
    let exchange = exchange.send(100, call(json!({ "name": "f" })));
    (1..=10).fold(exchange, |it, i| it.send(100 + i * 10, call(json!({ "arguments": "ab" }))))
}

#[test]
fn an_opening_call_has_a_tpot_only_if_its_events_account_for_its_tokens() {
    for (tokens, tpot) in [(11, json!(0.01)), (12, json!(0.009090909)), (13, Value::Null)] {
        let record = opening_with_a_call(Exchange::stream()).complete(200, tokens);
        assert_logged!(record, { "tpot_seconds": tpot }, tokens);
        assert_eq!(record.generation_tokens_per_second.is_some(), !tpot.is_null());
    }
}

#[test]
fn a_held_call_is_slow_only_if_it_is_so_with_one_token_at_its_start() {
    for (bound, verdict) in [(5, "good"), (4, "slow_tokens")] {
        let exchange = opening_with_a_call(Exchange::stream().judged_by(paced(bound)));
        assert_logged!(exchange.complete(200, 21), {
            "verdict": verdict, "tpot_seconds": null, "judged_tpot_seconds": 0.005,
        });
    }
}

#[test]
fn a_running_count_tells_the_size_of_a_held_call() {
    let choice =
        json!({ "index": 0, "delta": { "tool_calls": [{ "function": { "name": "f" } }] } });
    let opening = sse(json!({ "choices": [choice], "usage": counts(5, 15) }));
    let exchange = Exchange::stream().send(100, opening).tokens(5, 120, 20);
    assert_logged!(exchange.complete(200, 20), { "tpot_seconds": 0.02 });
}

#[test]
fn a_call_after_text_was_generated_after_the_first_output() {
    let exchange = Exchange::stream().tokens(1, 0, 0).send(400, call(json!({ "name": "f" })));
    assert_logged!(exchange.complete(400, 41), { "tpot_seconds": 0.01 });
}

#[test]
fn outputs_within_a_millisecond_of_the_first_are_one_output() {
    let buffered = Exchange::stream().tokens(9, 100, 0).tokens(9, 101, 0);
    assert_logged!(buffered.complete(101, 30), { "tpot_seconds": null });
    let burst = Exchange::stream().tokens(6, 100, 0).tokens(5, 120, 20);
    assert_logged!(burst.complete(200, 11), { "tpot_seconds": 0.02 });
}

#[test]
fn a_summary_of_reasoning_leaves_the_start_unknown() {
    for (reasoning, tpot) in [(4, json!(0.01)), (5, Value::Null)] {
        let details = json!({ "reasoning_tokens": reasoning });
        let usage = json!({ "completion_tokens": 11, "completion_tokens_details": details });
        let end = finish(0) + &sse(json!({ "choices": [], "usage": usage }));
        let exchange = Exchange::stream().send(0, delta(0, json!({ "reasoning": "Hmm." })));
        let record = exchange.tokens(2, 50, 50).send(100, end).end(100, Ending::Clean);
        assert_logged!(record, { "tpot_seconds": tpot }, reasoning);
    }
}

fn text(text: &str) -> String {
    delta(0, json!({ "content": text }))
}

#[test]
fn an_estimate_is_judged_as_the_best_guess() {
    for (piece, tokens) in [("a", 1), (" a b c", 3), ("你好", 2), ("abcdefgh", 2)] {
        for (gap, verdict) in [(50 * tokens, Good), (50 * tokens + 1, SlowTokens)] {
            let exchange = Exchange::stream().judged_by(paced(50));
            let exchange = (0..10).fold(exchange, |it, i| it.send(i * gap, text(piece)));
            let record = exchange.send(9 * gap, finish(0)).end(9 * gap, Ending::Clean);
            assert_eq!(record.verdict, verdict, "{piece}");
        }
    }
}

#[test]
fn a_block_at_the_start_is_left_out_or_leaves_no_tpot() {
    // The second word has two tokens, which its text does not show.
    for (word, tokens, tpot) in [(" leaf", 1, json!(0.01)), (" leaflet", 2, Value::Null)] {
        let exchange = Exchange::stream().send(100, text(&word.repeat(256 / tokens)));
        let exchange = exchange.send(540, text(&word.repeat(44 / tokens)));
        assert_logged!(exchange.complete(540, 300), { "tpot_seconds": tpot }, word);
    }
    let slow = Exchange::stream().judged_by(paced(5)).send(100, text(&" leaf".repeat(256)));
    assert_eq!(slow.send(540, text(&" leaf".repeat(44))).complete(540, 300).verdict, SlowTokens);
}

#[test]
fn a_long_first_token_is_no_block() {
    let exchange = Exchange::stream().send(0, text("Unfortunately")).send(10, text(","));
    assert_logged!(exchange.send(20, text(" no")).complete(20, 3), { "tpot_seconds": 0.01 });
}

#[test]
fn thinking_without_a_count_leaves_no_tpot_and_excuses_no_slow_text() {
    let block =
        |kind| sse(json!({ "type": "content_block_start", "content_block": { "type": kind } }));
    let said = sse(json!({ "type": "content_block_delta", "delta": { "text": " a" } }));
    let end = sse(json!({ "type": "message_delta", "delta": { "stop_reason": "end_turn" },
        "usage": { "output_tokens": 20 } }));
    for kind in ["thinking", "redacted_thinking"] {
        let exchange =
            Exchange::post("/v1/messages", STREAM).judged_by(paced(50)).head(0, 200, SSE);
        let exchange = (0..5).fold(exchange.send(0, block(kind)), |it, i| it.send(i * 100, &said));
        assert_logged!(exchange.send(400, &end).end(400, Ending::Clean), {
            "tpot_seconds": null, "judged_tpot_seconds": 0.1, "verdict": "slow_tokens",
        }, kind);
    }
}

#[test]
fn a_count_that_the_text_cannot_explain_leaves_no_tpot() {
    let record = Exchange::stream().judged_by(paced(50)).tokens(5, 0, 100).complete(400, 401);
    assert_logged!(record, { "tpot_seconds": null, "judged_tpot_seconds": 0.001 });
}

fn limited(request: &str) -> Exchange {
    Exchange::post(CHAT, request).judged_by(paced(50)).head(0, 200, SSE)
}

#[test]
fn an_output_too_late_for_the_requests_own_limit_is_a_miss_at_once() {
    let request = r#"{"stream":true,"max_tokens":10}"#;
    let mut on_time = limited(request).tokens(2, 100, 450);
    assert_eq!(on_time.progress(9000).verdict, None);
    let mut late = limited(request).tokens(2, 100, 451);
    assert_eq!(late.progress(551).verdict, Some(SlowTokens));
    // Without a tick in between, it still comes before the failure.
    let broken = limited(request).tokens(2, 100, 451).end(600, Ending::Failed(Cause::BodyBroken));
    assert_eq!(broken.verdict, SlowTokens);
}

#[test]
fn the_limit_of_several_choices_is_pooled_as_their_tpot_is() {
    let other = || delta(1, json!({ "content": "a" }));
    for (last, verdict) in [(100, None), (101, Some(SlowTokens))] {
        let exchange = limited(r#"{"stream":true,"max_tokens":3,"n":2}"#).tokens(2, 0, 100);
        let mut exchange = exchange.send(500, other()).send(500 + last, other());
        assert_eq!(exchange.progress(700).verdict, verdict);
    }
}

#[test]
fn a_limit_that_the_server_ignores_makes_no_miss_and_undoes_none() {
    let request = r#"{"stream":true,"max_tokens":3}"#;
    let mut fast = limited(request).tokens(30, 0, 20);
    assert_eq!(fast.progress(600).verdict, None);
    assert_eq!(fast.complete(600, 30).verdict, Good);

    let mut slow_at_first = limited(request).tokens(2, 0, 200);
    assert_eq!(slow_at_first.progress(200).verdict, Some(SlowTokens));
    assert_eq!(slow_at_first.tokens(28, 201, 1).complete(300, 30).verdict, SlowTokens);
}
