//! TTFT, gaps, TPOT and the server's own times.

use super::recordings::Recording;
use super::*;
use crate::meter::record::Verdict::*;

/// A chunk with the running count of its choice, as vLLM's `continuous_usage_stats` sends it.
fn counted(index: u32, text: &str, so_far: u64) -> String {
    let choice = json!({ "index": index, "delta": { "content": text } });
    sse(json!({ "choices": [choice], "usage": counts(5, so_far) }))
}

fn with_reasoning(output: u64, reasoning: u64) -> String {
    let mut usage = counts(5, output);
    usage["completion_tokens_details"] = json!({ "reasoning_tokens": reasoning });
    finish(0) + &sse(json!({ "choices": [], "usage": usage })) + DONE
}

#[test]
fn a_record_of_81_tokens_from_800_to_2800_ms() {
    let request = r#"{"model":"m","stream":true,"max_tokens":100}"#;
    let opening = sse(json!({ "id": "r1", "model": "m-2026", "choices": [] })) + &role();
    let exchange = Exchange::post(CHAT, request).head(20, 200, SSE).send(20, opening);
    let record = exchange.send(100, ": ping\n\n").tokens(81, 800, 25).complete(3000, 81);
    let expected = json!({
        "v": 1, "time": "1970-01-01T00:00:00.000000Z", "instance": "host", "upstream": "up",
        "model": "m", "operation": "chat", "api": "openai_chat", "slo": "c", "labels": {},
        "streamed": true, "status": 200, "outcome": "completed", "error": null, "verdict": "good",
        "finish_reason": "stop", "in_flight_at_start": 3, "response_head_seconds": 0.02,
        "ttft_seconds": 0.8, "time_to_first_answer_seconds": 0.8, "tpot_seconds": 0.025,
        "max_gap_seconds": 0.025, "duration_seconds": 2.8, "elapsed_seconds": 3.0,
        "client_wait_seconds": 0.0, "generation_tokens_per_second": 40.0,
        "end_to_end_tokens_per_second": 28.929, "input_tokens": 5, "cached_input_tokens": null,
        "output_tokens": 81, "reasoning_tokens": null, "input_tokens_source": "usage",
        "output_tokens_source": "usage", "request_id": "r1", "trace_id": null, "slo_target": 0.9,
    });
    let more = json!({
        "max_output_tokens": 100, "upload_wait_seconds": 0.0, "stream_expected": true,
        "choices": 1, "answer_end_seconds": 3.0, "server_silence_seconds": 0.2,
        "waiting_at_start": 2, "request_bytes": request.len(), "queue_seconds": null,
    });
    assert_logged!(record, expected);
    assert_logged!(record, more);
}

#[test]
fn both_speeds_of_41_tokens_from_400_to_2400_ms() {
    assert_logged!(Exchange::stream().tokens(41, 400, 50).complete(2400, 41), {
        "generation_tokens_per_second": 20.0, "end_to_end_tokens_per_second": 17.083,
    });
}

#[test]
fn tpot_divides_by_tokens_and_gaps_do_not() {
    let mut exchange = Exchange::stream().tokens(2, 100, 300).tokens(1, 500, 0);
    assert_eq!(std::mem::take(&mut exchange.seen.gaps), [ms(300), ms(100)]);
    assert_logged!(exchange.complete(900, 9), { "tpot_seconds": 0.05, "max_gap_seconds": 0.3 });
}

#[test]
fn there_is_no_tpot_without_a_second_event_and_a_second_token() {
    assert_logged!(Exchange::stream().tokens(1, 100, 0).complete(200, 30), {
        "tpot_seconds": null, "max_gap_seconds": null, "generation_tokens_per_second": null,
    });
    assert_logged!(Exchange::stream().tokens(2, 100, 50).complete(200, 1), { "tpot_seconds": null });
}

#[test]
fn a_running_count_tells_what_the_first_chunk_held() {
    let exchange = Exchange::stream().send(50, counted(0, "", 0)).send(100, counted(0, "a b", 7));
    let exchange = exchange.send(200, counted(0, "c", 9)).send(300, counted(0, "d", 11));
    assert_logged!(exchange.complete(300, 11), { "output_tokens": 11, "tpot_seconds": 0.05 });
}

#[test]
fn hidden_reasoning_was_spent_before_the_first_output() {
    let record = |first: String| {
        let exchange = Exchange::stream().send(100, first).tokens(4, 200, 100);
        exchange.send(500, with_reasoning(41, 36)).end(500, Ending::Clean)
    };
    assert_logged!(record(token()), { "tpot_seconds": 0.1, "reasoning_tokens": 36 });
    // A running count has it already.
    assert_logged!(record(counted(0, "a", 37)), { "tpot_seconds": 0.1 });
    assert_logged!(record(delta(0, json!({ "reasoning": "Hm".repeat(18) }))), {
        "tpot_seconds": null, "ttft_seconds": 0.1, "time_to_first_answer_seconds": 0.2,
    });
}

#[test]
fn an_answer_that_is_all_hidden_reasoning_has_a_duration_and_no_ttft() {
    let exchange = Exchange::stream().send(10, role()).send(2000, with_reasoning(100, 101));
    assert_logged!(exchange.end(2001, Ending::Clean), {
        "outcome": "completed", "ttft_seconds": null, "duration_seconds": 2.0,
        "output_tokens": 100, "reasoning_tokens": 100, "end_to_end_tokens_per_second": 50.0,
    });
}

#[test]
fn spans_and_first_tokens_are_summed_over_the_choices() {
    let second = delta(1, json!({ "content": "b" }));
    let exchange = Exchange::post(CHAT, r#"{"stream":true,"n":2}"#).head(0, 200, SSE);
    let exchange = exchange.send(100, token()).send(150, &second).send(200, token());
    let mut exchange = exchange.send(300, token()).send(550, second + &finish(1));
    assert_eq!(std::mem::take(&mut exchange.seen.gaps), [ms(100), ms(100), ms(400)]);
    assert_logged!(exchange.complete(550, 5), { "tpot_seconds": 0.2, "duration_seconds": 0.55 });
}

#[test]
fn each_choice_has_a_running_count_of_its_own() {
    let exchange = Exchange::post(CHAT, r#"{"stream":true,"n":2}"#).head(0, 200, SSE);
    let exchange = exchange.send(100, counted(0, "a", 2)).send(100, counted(1, "a", 3));
    let exchange = exchange.send(300, counted(0, "b", 4)).send(400, counted(1, "b", 6));
    assert_logged!(exchange.end(400, Ending::Failed(ErrorCode::BodyBroken)), {
        "input_tokens": 5, "output_tokens": 10, "output_tokens_source": "usage", "tpot_seconds": 0.1,
    });
}

#[test]
fn an_estimate_counts_events_unless_they_plainly_hold_several_tokens() {
    for (bytes, tokens) in [(1, 4), (12, 4), (13, 13), (100, 100)] {
        let event = delta(0, json!({ "content": "a".repeat(bytes) }));
        let record = read(CHAT, STREAM, SSE, event.repeat(4) + DONE);
        assert_logged!(record, { "output_tokens": tokens, "output_tokens_source": "estimate" });
    }
    let whole = r#"{"choices":[{"message":{"content":"123456789"}}]}"#;
    assert_logged!(read(CHAT, r#"{"messages":[{"content":"12345"}]}"#, JSON, whole), {
        "output_tokens": 3, "input_tokens": 2, "input_tokens_source": "estimate",
    });
}

#[test]
fn output_after_the_last_running_count_is_estimated_on_top_of_it() {
    let exchange = Exchange::stream().send(100, counted(0, "a", 7)).tokens(2, 200, 100);
    assert_logged!(exchange.end(300, Ending::Failed(ErrorCode::BodyBroken)), {
        "output_tokens": 9, "output_tokens_source": "estimate", "input_tokens_source": "usage",
    });
}

#[test]
fn an_answer_that_is_not_streamed_has_only_a_duration() {
    let mut exchange = Exchange::post(CHAT, "{}").head(400, 200, JSON).send(500, whole_answer(20));
    assert_eq!(exchange.progress(500), Progress { output_tokens: 20, ..Progress::default() });
    assert_logged!(exchange.end(600, Ending::Clean), {
        "streamed": false, "ttft_seconds": null, "time_to_first_answer_seconds": null,
        "tpot_seconds": null, "max_gap_seconds": null, "duration_seconds": 0.5,
        "end_to_end_tokens_per_second": 40.0,
    });
}

#[test]
fn progress_follows_the_stream() {
    let mut exchange = Exchange::post(CHAT, STREAM).judged_by(Objectives::default());
    assert_eq!(exchange.progress(70), Progress { silence: ms(70), ..Progress::default() });
    assert_eq!(exchange.meter.phase(), Phase::Waiting);

    exchange = exchange.head(80, 200, SSE).send(100, delta(0, json!({ "reasoning": "Hm" })));
    exchange = exchange.tokens(2, 200, 50).wait(Wait::Read, 260, 290);
    let streaming = Progress {
        silence: ms(20),
        ttft: Some(ms(100)),
        time_to_first_answer: Some(ms(200)),
        output_tokens: 3,
        verdict: None,
    };
    assert_eq!((exchange.progress(300), exchange.meter.phase()), (streaming, Phase::Streaming));

    exchange = exchange.send(300, finish(0) + &usage(5, 8));
    assert_eq!(exchange.progress(400), Progress { silence: ms(0), output_tokens: 8, ..streaming });
    assert!(!exchange.meter.is_over() && exchange.send(400, DONE).meter.is_over());
}

#[test]
fn the_response_decides_whether_there_is_a_stream() {
    let phase = |request, headers| {
        let exchange = Exchange::post(CHAT, request).judged_by(Objectives::default());
        (exchange.meter.phase(), exchange.head(0, 200, headers).meter.phase())
    };
    assert_eq!(phase("{}", SSE), (Phase::Unstreamed, Phase::Waiting));
    assert_eq!(phase(STREAM, JSON), (Phase::Waiting, Phase::Waiting));
    let whole = Exchange::post(CHAT, STREAM).head(0, 200, JSON).send(0, whole_answer(1));
    assert_eq!(whole.meter.phase(), Phase::Unstreamed);
}

#[test]
fn the_longest_gap_includes_the_last_silence_of_an_unfinished_answer() {
    assert_logged!(Exchange::stream().tokens(2, 100, 50).end(950, Ending::ClientLeft), {
        "max_gap_seconds": 0.8, "duration_seconds": 0.15, "elapsed_seconds": 0.95,
    });
}

#[test]
fn the_final_count_outranks_the_running_ones() {
    let exchange = Exchange::stream().send(100, counted(0, "a", 1)).send(200, counted(0, "b", 2));
    assert_logged!(exchange.complete(200, 3), { "output_tokens": 3, "tpot_seconds": 0.1 });
}

#[test]
fn unknown_events_before_the_answer_do_not_end_it() {
    let news = sse(json!({ "news": 1 }));
    let exchange = || Exchange::stream().send(10, &news).send(20, &news);
    assert_logged!(exchange().send(600, finish(0)).end(700, Ending::Clean), {
        "outcome": "completed", "duration_seconds": 0.6,
    });
    assert_logged!(exchange().end(700, Ending::Clean), { "answer_end_seconds": 0.01 });
}

#[test]
fn one_choices_running_count_does_not_cover_another_choice() {
    let exchange = Exchange::stream().send(100, counted(1, "a", 7)).tokens(2, 200, 100);
    assert_logged!(exchange.end(300, Ending::Failed(ErrorCode::BodyBroken)), {
        "output_tokens": 9, "output_tokens_source": "estimate",
    });
}

#[test]
fn token_ids_are_output_where_there_is_no_text() {
    let sglang = |ids: &[u32]| sse(json!({ "output_ids": ids, "meta_info": {} }));
    assert_eq!(outputs_among("/generate", SSE, &[&[][..], &[7], &[7, 8]].map(sglang)), [1, 2]);
    let llama =
        |(text, count)| sse(json!({ "content": text, "tokens": [7], "tokens_predicted": count }));
    let events = [("", 0), ("", 1), ("a", 2), ("", 3)].map(llama);
    assert_eq!(outputs_among("/completion", SSE, &events), [1, 2]);
}

#[test]
fn a_tokenizers_count_is_not_reduced_by_thoughts_that_it_never_saw() {
    for thoughts in [0, 8, 500] {
        let exchange = Exchange::post("/models/m:streamGenerateContent", "{}").head(0, 200, SSE);
        let exchange = (2..=11).fold(exchange, |exchange, count| {
            let parts = json!([{ "text": if count == 2 { " a a" } else { " a" } }]);
            let usage = json!({ "candidatesTokenCount": count, "thoughtsTokenCount": thoughts });
            let event = json!({ "candidates": [{ "content": { "parts": parts } }], "usageMetadata": usage });
            exchange.send(count * 10, sse(event))
        });
        let recount = Recount {
            input: None,
            output: Some(OutputRecount { reasoning: 0, answer: 11, is_estimate: false }),
        };
        let (record, _) = exchange.end_counted(110, Ending::ClientLeft, |_| recount);
        assert_logged!(record, { "tpot_seconds": 0.01 }, thoughts);
    }
}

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

#[test]
fn thinking_beyond_what_was_shown_or_counted_on_the_way_leaves_no_tpot() {
    let end = |reasoning: u64, shown: u64| {
        let details = json!({ "reasoning_tokens": reasoning });
        let usage =
            json!({ "completion_tokens": reasoning + shown, "completion_tokens_details": details });
        finish(0) + &sse(json!({ "choices": [], "usage": usage }))
    };
    for (reasoning, tpot) in [(12, json!(0.15)), (64, Value::Null)] {
        let thought = delta(0, json!({ "reasoning": " think" }));
        let exchange = (0..12).fold(Exchange::stream(), |it, i| it.send(i * 150, &thought));
        let record =
            exchange.tokens(6, 1800, 150).send(2550, end(reasoning, 6)).end(2550, Ending::Clean);
        assert_logged!(record, { "tpot_seconds": tpot }, reasoning);
    }
    let choices = json!([{ "index": 0, "delta": { "content": "a" } }]);
    let first = sse(json!({ "choices": choices, "usage": { "completion_tokens": 1 } }));
    let exchange = Exchange::stream().send(0, first).tokens(5, 200, 200);
    assert_logged!(exchange.send(1000, end(500, 6)).end(1000, Ending::Clean), { "tpot_seconds": null });
}

#[test]
fn a_word_in_another_alphabet_is_not_estimated_by_its_letters() {
    let exchange = (0..10).fold(Exchange::stream(), |it, i| it.send(i * 50, said(" слово")));
    assert_logged!(exchange.send(450, finish(0)).end(450, Ending::Clean), { "output_tokens": 13 });
    for (text, tokens) in [(" слово", 275), (" λέξη", 225), ("你好", 200)] {
        let message = json!({ "content": text.repeat(100) });
        let body = json!({ "choices": [{ "message": message, "finish_reason": "stop" }] });
        assert_eq!(read(CHAT, "{}", JSON, body.to_string()).output_tokens, Some(tokens), "{text}");
    }
}

fn said(text: &str) -> String {
    delta(0, json!({ "content": text }))
}

#[test]
fn an_estimate_is_judged_as_the_best_guess() {
    for (piece, tokens) in [("a", 1), (" a b c", 3), ("你好", 2), ("abcdefgh", 2), ("дело", 2)]
    {
        for (gap, verdict) in [(50 * tokens, Good), (50 * tokens + 1, SlowTokens)] {
            let exchange = Exchange::stream().judged_by(paced(50));
            let exchange = (0..10).fold(exchange, |it, i| it.send(i * gap, said(piece)));
            let record = exchange.send(9 * gap, finish(0)).end(9 * gap, Ending::Clean);
            assert_eq!(record.verdict, verdict, "{piece}");
        }
    }
}

#[test]
fn a_block_at_the_start_is_left_out_or_leaves_no_tpot() {
    // The second word has two tokens, which its text does not show.
    for (word, tokens, tpot) in [(" leaf", 1, json!(0.01)), (" leaflet", 2, Value::Null)] {
        let exchange = Exchange::stream().send(100, said(&word.repeat(256 / tokens)));
        let exchange = exchange.send(540, said(&word.repeat(44 / tokens)));
        assert_logged!(exchange.complete(540, 300), { "tpot_seconds": tpot }, word);
    }
    let slow = Exchange::stream().judged_by(paced(5)).send(100, said(&" leaf".repeat(256)));
    assert_eq!(slow.send(540, said(&" leaf".repeat(44))).complete(540, 300).verdict, SlowTokens);
}

#[test]
fn a_long_first_token_is_no_block() {
    let exchange = Exchange::stream().send(0, said("Unfortunately")).send(10, said(","));
    assert_logged!(exchange.send(20, said(" no")).complete(20, 3), { "tpot_seconds": 0.01 });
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
fn a_stream_that_is_left_before_its_count_has_no_tpot_if_it_hid_its_thinking() {
    let event = |kind: &str| sse(json!({ "type": format!("response.{kind}"), "delta": " a" }));
    let thinks =
        sse(json!({ "type": "response.output_item.added", "item": { "type": "reasoning" } }));
    let summary = event("reasoning_summary_part.added") + &event("reasoning_summary_text.delta");
    let (thought, text) = (event("reasoning_text.delta"), event("output_text.delta"));
    for (first, second, tpot, verdict) in [
        (thinks.clone() + &summary, summary, Value::Null, "excluded"),
        (text.clone() + &thinks, text.clone(), Value::Null, "excluded"),
        (thinks.clone() + &thought, thought, json!(5.0), "slow_tokens"),
        (thinks + &text, text, json!(5.0), "slow_tokens"),
    ] {
        let exchange = Exchange::post("/v1/responses", STREAM).judged_by(paced(50));
        let exchange = exchange.head(0, 200, SSE).send(0, &first).send(5000, second);
        assert_logged!(exchange.end(5000, Ending::ClientLeft), {
            "tpot_seconds": tpot, "verdict": verdict,
        }, first);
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
    let broken =
        limited(request).tokens(2, 100, 451).end(600, Ending::Failed(ErrorCode::BodyBroken));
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

type Times = [Option<f64>; 3];

fn times(record: &Record) -> Times {
    [record.queue_seconds, record.prefill_seconds, record.decode_seconds]
        .map(|seconds| seconds.map(f64::from))
}

/// The times of a whole chat answer that has these further keys.
fn in_body(more: Value) -> Times {
    let mut answer: Value = serde_json::from_str(&whole_answer(2)).unwrap();
    answer.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    times(&read(CHAT, "{}", JSON, answer.to_string()))
}

fn in_stream(ending: &[String]) -> Times {
    times(&read(CHAT, STREAM, SSE, token() + &finish(0) + &ending.concat()))
}

fn in_headers(headers: HeaderList<'_>) -> Times {
    times(&read(CHAT, "{}", &[JSON, headers].concat(), whole_answer(2)))
}

fn vllm(queue: Value) -> Value {
    json!({ "queue_time_ms": queue, "time_to_first_token_ms": 120.5, "generation_time_ms": 700 })
}

fn vllm_chunk(queue: Value) -> String {
    sse(json!({ "choices": [], "metrics": vllm(queue) }))
}

const ALL: Times = [Some(2.0), Some(0.1205), Some(0.7)];
const NONE: Times = [None; 3];

#[test]
fn each_server_that_imitates_openai_has_its_own_place_and_unit() {
    let seconds = json!({ "queue_time": 2, "prompt_time": 0.1205, "completion_time": 0.7 });
    let sglang = json!({
        "queue_time": 2, "prefill_latency": 0.1205, "first_token_latency": 2.2, "e2e_latency": 2.9,
    });
    let fireworks = json!({
        "prefill-queue-duration": "2", "prefill-duration": 0.1205, "generation-duration": "0.7",
    });
    for more in [
        json!({ "metrics": vllm(json!(2000)) }),
        json!({ "choices": [{ "finish_reason": "stop", "meta_info": sglang }] }),
        json!({ "usage": seconds }),
        json!({ "x_groq": { "usage": seconds } }),
        json!({ "time_info": seconds }),
        json!({ "perf_metrics": fireworks }),
    ] {
        assert_eq!(in_body(more.clone()), ALL, "{more}");
    }
    let dynamo = json!({ "prefill_time_ms": 2100, "ttft_ms": 2200, "total_time_ms": 2900 });
    assert_eq!(in_body(json!({ "nvext": { "timing": dynamo } })), [None, None, Some(0.7)]);
    assert_eq!(in_body(json!({})), NONE);
}

#[test]
fn vllm_tells_its_times_in_the_responses_api_too() {
    let response = json!({ "status": "completed", "metrics": vllm(json!(2000)) });
    let event = sse(json!({ "type": "response.completed", "response": response }));
    assert_eq!(times(&read("/v1/responses", STREAM, SSE, event)), ALL);
    assert_eq!(times(&read("/v1/responses", "{}", JSON, response.to_string())), ALL);
}

#[test]
fn sglangs_prefill_is_not_guessed_from_its_first_token() {
    let meta_info = json!({ "queue_time": 2, "first_token_latency": 2.2 });
    let more = json!({ "choices": [{ "finish_reason": "stop", "meta_info": meta_info }] });
    assert_eq!(in_body(more), [Some(2.0), None, None]);
}

#[test]
fn the_latest_figure_before_the_end_counts() {
    let [early, late] = [1000, 2000].map(|queue| vllm_chunk(json!(queue)));
    assert_eq!(in_stream(&[early.clone(), late.clone(), usage(5, 1), DONE.into()]), ALL);
    assert_eq!(in_stream(&[late.clone(), DONE.into(), early.clone()]), ALL);
    let cut_short = &early[..early.len() - 4];
    assert_eq!(in_stream(&[late, cut_short.into()]), ALL);
}

#[test]
fn a_figure_that_is_no_time_is_absent() {
    let others = [None, ALL[1], ALL[2]];
    for queue in [json!(-1), json!(null), json!("5"), json!(true), json!([5]), json!(1.8e12)] {
        assert_eq!(in_stream(&[vllm_chunk(queue.clone())]), others, "{queue}");
    }
    for word in ["NaN", "Infinity", "-Infinity"] {
        assert_eq!(in_stream(&[vllm_chunk(json!(999)).replace("999", word)]), others);
        assert_eq!(in_headers(&[("x-queue-time", word)]), NONE);
    }
    assert_eq!(in_stream(&[vllm_chunk(json!(0))])[0], Some(0.0));
}

#[test]
fn headers_tell_times_too() {
    let fireworks = [
        ("fireworks-prefill-queue-duration", "2.000"),
        ("fireworks-prefill-duration", "0.1205"),
        ("fireworks-generation-duration", "0.7"),
    ];
    assert_eq!(in_headers(&fireworks), ALL);

    let tgi = [("x-queue-time", "2000"), ("x-inference-time", "30")];
    assert_eq!(in_headers(&tgi), [Some(2.0), None, None]);
    let tei = read("/embed", "{}", &[JSON, &tgi].concat(), "[[0.5]]");
    assert_eq!(times(&tei), [Some(2.0), Some(0.03), None]);
}

#[test]
fn tensorrt_llms_entries_are_found_among_those_of_a_gateway() {
    let own =
        "server_queue;dur=2000, server_ttft; desc=\"a;dur=1\"; dur=2120.5,server_e2e;dur=2820.5";
    let quoted = r#"edge;desc="\", server_queue;dur=1, ";dur=9, ctx_server_queue;dur=4"#;
    assert_eq!(in_headers(&[("server-timing", quoted), ("server-timing", own)]), ALL);
    assert_eq!(in_headers(&[("server-timing", &format!("{quoted}, {own}, {quoted}"))]), ALL);
    assert_eq!(in_headers(&[("server-timing", quoted)]), NONE);
    let spaced = r#"server_queue;dur="2000", server_ttft ; DUR = 2120.5, server_e2e;dur=2820.5"#;
    assert_eq!(in_headers(&[("server-timing", spaced)]), ALL);
    let backwards = "server_queue;dur=2000, server_ttft;dur=30, server_e2e;dur=20";
    assert_eq!(in_headers(&[("server-timing", backwards)]), [Some(2.0), None, None]);
}

#[test]
fn recordings_of_real_servers_have_those_servers_times() {
    let recordings = Recording::all();
    for (name, expected) in [
        ("llama-chat", [None, Some(0.38143), Some(0.198256)]),
        ("llama-completion", [None, Some(0.044601), Some(0.37912)]),
        ("ollama-api-generate-stream", [None, Some(0.062453948), Some(0.403718036)]),
        ("llama-chat-stream", [None, Some(0.304152), Some(1.524169)]),
        ("ollama-api-chat", [None, Some(0.085512924), Some(0.07896555)]),
        ("ollama-chat-stream", NONE),
        ("sglang-chat-meta-info", [Some(0.000706927), Some(0.023366213), Some(0.188175267)]),
        ("sglang-generate-stream", [Some(0.002183886), Some(0.023129225), Some(0.186255055)]),
        ("dynamo-chat-stream-timing", [None, None, Some(0.160385166)]),
    ] {
        let file = format!("/{name}.json");
        let (_, recording) = recordings.iter().find(|(path, _)| path.ends_with(&file)).unwrap();
        assert_eq!(times(&recording.replay(std::iter::empty()).0), expected, "{name}");
    }
}

#[test]
fn a_last_line_without_an_ending_does_not_undo_a_miss_in_the_log() {
    let objectives = Objectives { ttft: Some(Duration::from_millis(500)), ..Objectives::default() };
    for line in ["garbage", said("a").trim_end()] {
        let mut exchange = Exchange::stream().judged_by(objectives).send(400, line);
        assert_eq!(exchange.progress(600).verdict, Some(Verdict::SlowStart));
        let record = exchange.end(700, Ending::Clean);
        assert_eq!(objectives.judge_again(&record), Verdict::SlowStart, "{line}");
    }
}

#[test]
fn tokens_that_a_running_count_puts_after_the_last_output_are_left_out_of_tpot() {
    let event = |content: &str, finish: Option<&str>, count: u64| {
        let choice = json!({ "delta": { "content": content }, "finish_reason": finish });
        sse(json!({ "choices": [choice], "usage": { "completion_tokens": count } }))
    };
    // The second server's counts stand still, so only its last one tells anything.
    for (counts, total, tpot) in [([8, 16, 24], 27, 0.019), ([1, 1, 1], 21, 0.0152)] {
        let exchange = (0..3)
            .fold(Exchange::stream(), |it, i| it.send(i as u64 * 152, event("a", None, counts[i])));
        let record = exchange.send(360, event("", Some("stop"), total)).end(360, Ending::Clean);
        assert_logged!(record, { "tpot_seconds": tpot, "output_tokens": total }, tpot);
    }
}
