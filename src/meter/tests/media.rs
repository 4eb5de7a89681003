//! Audio, images, classifiers and opaque answers, whose tokens only the server can count.

use std::sync::Arc;

use super::*;
use crate::meter::record::Api;
use crate::meter::slo::Preset;
use crate::meter::wire::{FieldValue, WantedField};

const TRANSCRIBE: &str = "/v1/audio/transcriptions";
const SPEAK: &str = "/v1/audio/speech";
const DRAW: &str = "/v1/images/generations";
const FORM: HeaderList<'_> = &[("content-type", "multipart/form-data; boundary=b")];
const WAV: HeaderList<'_> = &[("content-type", "audio/wav")];
const PLAIN: HeaderList<'_> = &[("content-type", "text/plain")];

fn form(fields: &[(&str, &str)]) -> String {
    let part = |&(name, value): &(&str, &str)| {
        format!("--b\r\nContent-Disposition: form-data; name={name}\r\n\r\n{value}\r\n")
    };
    fields.iter().map(part).collect::<String>() + "--b--\r\n"
}

fn event(kind: &str, mut fields: Value) -> String {
    fields["type"] = kind.into();
    sse(fields)
}

fn tokens() -> Value {
    json!({ "input_tokens": 5, "output_tokens": 9, "total_tokens": 14 })
}

fn opaque(body: &str) -> Exchange {
    let route = Route::of_api(Api::Opaque, "/mine");
    let meter = Meter::new(route, &|_| None, &DecoderBudgets::default(), None);
    Exchange { meter, ..Exchange::post(CHAT, "") }.upload(body, Keep::Nothing)
}

#[test]
fn a_form_names_the_model_the_stream_and_the_choices() {
    let file = "model; filename=a.wav";
    let body = form(&[(file, "no"), ("model", "m"), (file, "no"), ("stream", "True"), ("n", "2")]);
    let exchange = Exchange::open("/v1/images/edits", FORM, None).upload(&body, Keep::Nothing);
    let (record, seen) = exchange.end_counted(1, Ending::ClientLeft, |_| Recount::default());
    assert_logged!(record, {
        "model": "m", "stream_expected": true, "choices": 2, "request_bytes": body.len(),
        "input_tokens": null,
    });
    assert_eq!(seen.faults, []);
}

#[test]
fn a_label_can_come_from_a_form() {
    let mut exchange = Exchange::open(TRANSCRIBE, FORM, None);
    let wanted = |path: &str| WantedField {
        path: path.split('.').map(String::from).collect(),
        is_hashed: false,
    };
    exchange.meter.look_for(Arc::new([wanted("meta.team"), wanted("user")]));
    let body = form(&[("meta", "no"), ("team", "no"), ("user", "u"), ("model", "m")]);
    exchange.meter.request_bytes(body.as_bytes(), &mut exchange.seen);
    let found = Vec::from_iter(exchange.meter.take_fields());
    assert!(matches!(&found[..], [(1, FieldValue::Text(user))] if user == "u"));
}

#[test]
fn no_upload_is_held_for_a_tokenizer() {
    let budget = Budget::new(1000);
    let exchange = Exchange::open(TRANSCRIBE, FORM, Some(&budget));
    let exchange = exchange.upload(form(&[("model", "m")]), Keep::Everything);
    let exchange = exchange.head(1, 200, JSON).send(1, r#"{"text":"a"}"#);
    assert!(budget.share().grow_to(1000));
    exchange.end_counted(1, Ending::Clean, |ended| {
        assert!(ended.prompt_to_count().is_none() && ended.output_to_count().is_none());
        Recount::default()
    });
}

#[test]
fn a_whole_transcript_completes_in_any_format_even_if_a_stream_was_asked_for() {
    for (headers, body) in [
        (JSON, r#"{"text":"a","usage":{"type":"duration","seconds":7}}"#),
        (JSON, r#"{"text":""}"#),
        (JSON, r#""a""#),
        (PLAIN, "data: is what it said"),
        (PLAIN, "[Music]"),
        (PLAIN, ""),
        (&[], "1\n00:00:00,000 --> 00:00:01,000\na\n"),
    ] {
        for request in ["{}", STREAM] {
            assert_logged!(read(TRANSCRIBE, request, headers, body), {
                "outcome": "completed", "streamed": false, "duration_seconds": 0.1,
                "input_tokens": null, "output_tokens": null,
            }, body);
        }
    }
}

#[test]
fn only_its_terminal_event_completes_a_stream() {
    let heard = event("transcript.text.delta", json!({ "delta": "a" }));
    let heard_all = event("transcript.text.done", json!({ "text": "a" }));
    let piece = |reason| choice(json!({ "delta": { "content": "a" }, "finish_reason": reason }));
    let sound = event("speech.audio.delta", json!({ "audio": "AA" }));
    let partial = event("image_generation.partial_image", json!({ "b64_json": "AA" }));
    let image = event("image_edit.completed", json!({ "b64_json": "AA" }));
    for (path, body, outcome) in [
        (TRANSCRIBE, heard.clone() + &heard_all, "completed"),
        (TRANSCRIBE, heard.clone() + DONE, "truncated"),
        (TRANSCRIBE, heard + ERROR + DONE, "upstream_error"),
        (TRANSCRIBE, piece("stop") + &piece("stop") + DONE, "completed"),
        (TRANSCRIBE, piece("stop"), "truncated"),
        (TRANSCRIBE, piece("abort") + DONE, "upstream_error"),
        (TRANSCRIBE, DONE.into(), "truncated"),
        (SPEAK, sound.clone() + &event("speech.audio.done", json!({})) + DONE, "completed"),
        (SPEAK, sound + DONE, "truncated"),
        (DRAW, partial.clone() + &image, "completed"),
        (DRAW, partial.clone() + DONE, "truncated"),
        (DRAW, image + &partial, "truncated"),
    ] {
        assert_logged!(read(path, STREAM, SSE, &body), {
            "outcome": outcome, "streamed": true, "output_tokens": null, "tpot_seconds": null,
        }, body);
    }
}

#[test]
fn json_can_still_fail_or_be_cut_where_any_body_would_do() {
    for (path, body, outcome) in [
        (TRANSCRIBE, r#"{"error":{"message":"no"}}"#, "upstream_error"),
        (TRANSCRIBE, r#"{"text":"a"#, "truncated"),
        (SPEAK, r#"{"error":"no"}"#, "upstream_error"),
        (SPEAK, r#"{"audio":"AA"}"#, "completed"),
    ] {
        assert_logged!(read(path, "{}", JSON, body), { "outcome": outcome }, body);
    }
}

#[test]
fn the_servers_counts_are_taken() {
    let counted = json!({ "text": "a", "data": [{ "b64_json": "AA" }], "usage": tokens() });
    let sound = event("speech.audio.delta", json!({ "audio": "AA" }));
    let said = sound + &event("speech.audio.done", json!({ "usage": tokens() }));
    let drawn = event("image_generation.completed", json!({ "b64_json": "AA", "usage": tokens() }));
    let piece = choice(json!({ "delta": { "content": "a" } }));
    for (path, headers, body) in [
        (TRANSCRIBE, JSON, counted.to_string()),
        (TRANSCRIBE, SSE, piece + &usage(5, 9) + DONE),
        (DRAW, JSON, counted.to_string()),
        (DRAW, SSE, drawn),
        (SPEAK, SSE, said),
    ] {
        assert_logged!(read(path, "{}", headers, &body), {
            "outcome": "completed", "input_tokens": 5, "output_tokens": 9,
            "output_tokens_source": "usage",
        }, body);
    }
    let classified = json!({ "data": [], "usage": counts(5, 0) }).to_string();
    assert_logged!(read("/classify", "{}", JSON, classified), {
        "operation": "classify", "input_tokens": 5, "output_tokens": null,
    });
    assert_logged!(read("/v1/moderations", r#"{"input":"a"}"#, JSON, r#"{"results":[]}"#), {
        "outcome": "completed", "input_tokens": null,
    });
}

#[test]
fn a_transcripts_last_event_is_output_only_if_it_is_the_first() {
    let all = event("transcript.text.done", json!({ "text": "a" }));
    let segment = event("transcript.text.segment", json!({ "text": "a" }));
    assert_eq!(outputs_among(TRANSCRIBE, SSE, &[segment, all.clone()]), [0]);
    assert_eq!(outputs_among(TRANSCRIBE, SSE, &[":\n\n".into(), all]), [1]);
}

#[test]
fn every_byte_of_speech_is_output_and_none_is_a_token() {
    // The first byte could begin a byte order mark.
    let speaking =
        || Exchange::post(SPEAK, "{}").head(10, 200, WAV).send(200, [0xef]).send(350, "{");
    assert_eq!(speaking().progress(400).output_tokens, 0);
    assert_logged!(speaking().end(400, Ending::Clean), {
        "outcome": "completed", "ttft_seconds": 0.2, "duration_seconds": 0.35,
        "max_gap_seconds": 0.15, "input_tokens": null, "output_tokens": null,
    });
    assert_logged!(speaking().end(400, Ending::ClientLeft), { "outcome": "cancelled" });
}

#[test]
fn an_opaque_answer_is_a_stream_by_its_content_type_and_is_never_read() {
    let packed: HeaderList<'_> = &[("content-encoding", "unheard-of")];
    let amazon: HeaderList<'_> = &[("content-type", "application/vnd.amazon.eventstream")];
    for (headers, ttft) in
        [(SSE, Some(0.1)), (NDJSON, Some(0.1)), (amazon, Some(0.1)), (JSON, None), (packed, None)]
    {
        let exchange = opaque("no JSON").head(10, 200, headers).send(100, ERROR);
        let exchange = exchange.send(200, usage(5, 9));
        let (record, seen) = exchange.end_counted(300, Ending::Clean, |_| Recount::default());
        assert_logged!(record, {
            "operation": "other", "outcome": "completed", "ttft_seconds": ttft,
            "duration_seconds": 0.2, "input_tokens": null, "output_tokens": null,
        });
        assert_eq!(seen.faults, []);
    }
    assert_logged!(opaque("").head(10, 204, &[]).end(10, Ending::Clean), {
        "outcome": "completed", "duration_seconds": 0.01,
    });
}

#[test]
fn without_tokens_only_ttft_and_e2e_judge() {
    let preset = Preset::MlperfServer.objectives();
    let with_e2e = Objectives { e2e: Some(ms(30_000)), ..preset };
    let by_input = Objectives { ttft_per_1k_input_tokens: Some(ms(1_000_000)), ..preset };
    let request = r#"{"max_new_tokens":2,"max_tokens":2}"#;
    let speak = |objectives| Exchange::post(SPEAK, request).judged_by(objectives).head(0, 200, WAV);

    assert_eq!(speak(preset).progress(2001).verdict, Some(Verdict::SlowStart));
    assert_eq!(speak(with_e2e).send(1, "a").progress(31_000).verdict, Some(Verdict::SlowTotal));
    let mut halting = speak(preset).send(1, "a").send(60_000, "b");
    assert_eq!(halting.progress(120_000).verdict, None);
    assert_eq!(halting.end(120_000, Ending::Clean).verdict, Verdict::Good);
    assert_eq!(
        speak(by_input).send(2001, "a").end(2001, Ending::Clean).verdict,
        Verdict::SlowStart
    );

    let classify = || Exchange::post("/classify", "{}").judged_by(preset);
    let answer = |body: Value| classify().head(5000, 200, JSON).send(5000, body.to_string());
    assert_eq!(classify().end(60_000, Ending::ClientLeft).verdict, Verdict::Excluded);
    assert_eq!(answer(json!({ "data": [] })).end(5000, Ending::Clean).verdict, Verdict::Good);
    let counted = answer(json!({ "usage": counts(5, 0) }));
    assert_eq!(counted.end(5000, Ending::Clean).verdict, Verdict::SlowTotal);
}
