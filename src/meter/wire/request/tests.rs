use super::*;
use crate::base::budget::Budget;
use crate::meter::record::Fault;

fn read(path: &str, body: &str) -> Request {
    let mut reader = RequestReader::new(Route::find(path).unwrap(), None, &Budget::new(0));
    for byte in body.as_bytes().chunks(1) {
        reader.feed(byte, |_| ()).unwrap();
    }
    reader.request
}

#[test]
fn only_the_top_level_names_the_model() {
    let body = r#"{"messages":[{"model":"no","content":"\"model\":\"no\""}],"mod\u0065l":"a\/b"}"#;
    assert_eq!(read("/v1/chat/completions", body).model(), Some("a/b"));
    assert_eq!(read("/v1/chat/completions", "\u{feff}{\"model\":\"m\"}").model(), Some("m"));
    assert_eq!(read("/v1/chat/completions", r#"{"model":""}"#).model(), None);
    assert_eq!(read("/models/e:embedContent", r#"{"model":"models/e"}"#).model(), Some("e"));
    assert_eq!(read("/deployments/d/completions", r#"{"model":"m"}"#).model(), Some("m"));
}

#[test]
fn a_path_with_other_uses_is_metered_only_with_the_right_body() {
    for (path, body, expected) in [
        ("/", r#"{"inputs":"a","parameters":{}}"#, true),
        ("/", r#"{"stream":false,"inputs":"a"}"#, true),
        ("/", r#"{"inputs":"a"}"#, false),
        ("/", r#"{"method":"ping","parameters":{},"stream":true}"#, false),
        ("/score", r#"{"text_1":"a"}"#, true),
        ("/v1/score", r#"{"query":[1,2]}"#, true),
        ("/score", r#"{"data":{"query":"a"}}"#, false),
        ("/api/generate", r#"{"prompt":"a"}"#, true),
        ("/api/generate", r#"{"prompt":"","system":"a"}"#, false),
        ("/api/chat", r#"{"messages":[{"role":"user"}]}"#, true),
        ("/api/chat", r#"{"messages":[]}"#, false),
        ("/v1/chat/completions", "", true),
        ("/invocations", "", true),
    ] {
        assert_eq!(read(path, body).is_inference(), expected, "{path} {body}");
    }
}

#[test]
fn the_flag_the_path_or_the_default_expects_a_stream() {
    for (path, body, expected) in [
        ("/v1/chat/completions", "{}", false),
        ("/v1/chat/completions", r#"{"stream":true}"#, true),
        ("/v1/chat/completions", r#"{"stream":"true"}"#, true),
        ("/v1/chat/completions", r#"{"stream":"false"}"#, false),
        ("/api/chat", r#"{"stream":null}"#, true),
        ("/api/chat", r#"{"stream":false}"#, false),
        ("/generate_stream", r#"{"stream":false}"#, true),
        ("/v2/models/m/generate", r#"{"stream":true}"#, false),
        ("/v1/embeddings", r#"{"stream":true}"#, false),
    ] {
        assert_eq!(read(path, body).expects_stream(), expected, "{path} {body}");
    }
}

#[test]
fn limits_and_choices_are_found_in_every_spelling() {
    for (body, max_tokens, choices) in [
        (r#"{"max_tokens":5,"max_completion_tokens":7,"n":2}"#, Some(7), 2),
        (r#"{"prompt":["a","b","c"],"n":2,"n_predict":-1}"#, None, 6),
        (r#"{"generationConfig":{"maxOutputTokens":9,"candidateCount":3}}"#, Some(9), 3),
        (r#"{"options":{"num_predict":4.0},"n":0,"prompt":[1,2]}"#, Some(4), 1),
        (r#"{"prompt":[[1,2],[3],"c"],"max_tokens":3}"#, Some(3), 3),
        (r#"{"text":["a","b"],"sampling_params":[{"n":2},{"max_new_tokens":3}]}"#, Some(3), 4),
        (r#"{"prompt":["a",7,"b"]}"#, None, 1),
        (r#"{"max_tokens":0,"text":{"format":{}}}"#, None, 1),
    ] {
        let request = read("/v1/completions", body);
        assert_eq!((request.max_tokens(), request.choices()), (max_tokens, choices), "{body}");
    }
}

#[test]
fn the_estimate_counts_text_and_ids_but_no_images() {
    let image = r#"{"type":"image_url","image_url":{"url":"data:image/png;base64,AAAAAAAAAAAA"}}"#;
    let chat = format!(
        r#"{{"messages":[{{"content":"1234"}},{{"content":[{image},{{"text":"56789"}}]}}]}}"#
    );
    assert_eq!(read("/v1/chat/completions", &chat).estimated_tokens(), 3);
    assert_eq!(read("/v1/completions", r#"{"prompt":[[1,2,3],[40000]]}"#).estimated_tokens(), 4);
    assert_eq!(read("/v1/completions", r#"{"unknown":"12"}"#).estimated_tokens(), 4);
}

#[test]
fn the_body_tells_what_an_invocation_is() {
    for (body, api) in [
        (r#"{"messages":[{}]}"#, "openai_chat"),
        (r#"{"messages":[{}],"documents":["a"]}"#, "openai_chat"),
        (r#"{"input":["a"]}"#, "embeddings"),
        (r#"{"query":"q","documents":["a"]}"#, "rerank"),
        (r#"{"text_1":"q","text_2":"a"}"#, "rerank"),
        (r#"{"texts":["a"],"query":"q"}"#, "rerank"),
        (r#"{"texts":["a"]}"#, "tgi"),
        (r#"{"inputs":"a","query":"q"}"#, "tgi"),
        (r#"{"inputs":"a"}"#, "tgi"),
    ] {
        assert_eq!(read("/invocations", body).api().log_word(), api);
    }
}

#[test]
fn a_body_that_is_no_json_is_one_fault() {
    let mut reader = RequestReader::new(Route::find("/").unwrap(), None, &Budget::new(0));
    assert_eq!(reader.feed(b"model=m", |_| ()), Err(Fault::MalformedRequest));
    assert_eq!(reader.feed(b"&more", |_| ()), Ok(()));
    assert_eq!(reader.request().body_bytes(), 12);
}

#[test]
fn gemini_takes_each_key_in_two_spellings() {
    for body in [
        r#"{"systemInstruction":{"parts":[{"text":"12345678"}]},"generationConfig":{"candidateCount":3}}"#,
        r#"{"system_instruction":{"parts":[{"text":"12345678"}]},"generation_config":{"candidate_count":3}}"#,
    ] {
        let request = read("/models/g:generateContent", body);
        assert_eq!((request.choices(), request.estimated_tokens()), (3, 2), "{body}");
    }
}
