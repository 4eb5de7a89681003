//! TTFT, TPOT, gaps and speeds.

use super::*;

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
    assert_logged!(exchange.end(400, Ending::Failed(Cause::BodyBroken)), {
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
    assert_logged!(exchange.end(300, Ending::Failed(Cause::BodyBroken)), {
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
    assert_logged!(exchange.complete(200, 3), { "output_tokens": 3, "tpot_seconds": 0.05 });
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
    assert_logged!(exchange.end(300, Ending::Failed(Cause::BodyBroken)), {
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
