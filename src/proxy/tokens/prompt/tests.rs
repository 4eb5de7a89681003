use super::*;

#[test]
fn every_api_gives_the_same_conversation() {
    let expected = r#"system["s"] user["a"] assistant["b"] user["c"] {} NewTurn"#;
    let messages = r#"{"role":"user","content":"a"},{"role":"assistant","content":"b"},{"role":"user","content":"c"}"#;
    let with_system =
        format!(r#"{{"messages":[{{"role":"system","content":"s"}},{messages}],"tools":[]}}"#);
    let gemini = r#"{"systemInstruction":{"parts":[{"text":"s"}]},"contents":[{"parts":[{"text":"a"}]},
        {"role":"model","parts":[{"text":"b"}]},{"role":"user","parts":[{"text":"c"}]}]}"#;
    for (api, body) in [
        ("openai_chat", format!("\u{feff}{with_system}")),
        ("ollama_chat", with_system),
        ("anthropic_messages", format!(r#"{{"system":"s","messages":[{messages}]}}"#)),
        ("openai_responses", format!(r#"{{"instructions":"s","input":[{messages}]}}"#)),
        ("gemini", gemini.into()),
    ] {
        assert_eq!(read(api, &body).unwrap(), expected, "{api}");
    }
}

#[test]
fn every_api_gives_the_same_tools_and_calls() {
    let expected = concat!(
        r#"user["q"] assistant["t"]"#,
        r#" tool_calls=[{'id': '1', 'type': 'function', 'function': {'name': 'f', 'arguments': {'z': 1, 'a': 2}}}]"#,
        r#" reasoning=r reasoning_content=r thinking=r tool["ok"] tool_call_id=1"#,
        r#" {"tools": [{'type': 'function', 'function': {'name': 'f', 'description': 'd', 'parameters': {'type': 'object'}}}]}"#,
        " NewTurn",
    );
    let openai = r#"{"tools":[{"function":{"parameters":{"type":"object"},"description":"d","name":"f"},"type":"function"}],
        "messages":[{"role":"user","content":"q"},
        {"role":"assistant","content":"t","reasoning":"r","tool_calls":[{"id":"1","function":{"name":"f","arguments":"{\"z\":1,\"a\":2}"}}]},
        {"role":"tool","tool_call_id":"1","content":"ok","tool_calls":[]}]}"#;
    let ollama = openai
        .replace(r#""{\"z\":1,\"a\":2}""#, r#"{"z":1,"a":2}"#)
        .replace("reasoning", "thinking");
    let anthropic = r#"{"tools":[{"name":"f","description":"d","input_schema":{"type":"object"}}],
        "messages":[{"role":"user","content":[{"type":"text","text":"q"}]},
        {"role":"assistant","content":[{"type":"thinking","thinking":"r"},{"type":"text","text":"t"},
            {"type":"tool_use","id":"1","name":"f","input":{"z":1,"a":2}}]},
        {"role":"user","content":[{"type":"tool_result","tool_use_id":"1","content":"ok"}]}]}"#;
    let responses = r#"{"tools":[{"type":"function","name":"f","description":"d","parameters":{"type":"object"}}],
        "input":[{"role":"user","content":[{"type":"input_text","text":"q"}]},
        {"type":"reasoning","content":[{"type":"reasoning_text","text":"r"}]},
        {"type":"message","role":"assistant","content":[{"type":"output_text","text":"t"}]},
        {"type":"function_call","call_id":"1","name":"f","arguments":"{\"z\":1,\"a\":2}"},
        {"type":"function_call_output","call_id":"1","output":"ok"}]}"#;
    for (api, body) in [
        ("openai_chat", openai),
        ("ollama_chat", &ollama),
        ("anthropic_messages", anthropic),
        ("openai_responses", responses),
    ] {
        assert_eq!(read(api, body).unwrap(), expected, "{api}");
    }
}

#[test]
fn each_api_follows_its_own_rules() {
    let prefill = r#"{"messages":[{"role":"assistant","content":"a"}]}"#;
    for (api, body, expected) in [
        ("openai_chat", prefill, r#"assistant["a"] {} NewTurn"#),
        ("anthropic_messages", prefill, r#"assistant["a"] {} Continued"#),
        ("ollama_chat", prefill, r#"assistant["a"] {} Continued"#),
        (
            "ollama_chat",
            r#"{"think":false,"messages":[{"role":"user","content":"a"},{"role":"user","content":"b"}]}"#,
            r#"user["a\n\nb"] {"enable_thinking": False} NewTurn"#,
        ),
        (
            "ollama_generate",
            r#"{"system":"s","prompt":"a","suffix":""}"#,
            r#"system["s"] user["a"] {} NewTurn"#,
        ),
        ("ollama_generate", r#"{"system":"s","prompt":"a","raw":true}"#, r#""a" +specials"#),
        (
            "openai_responses",
            r#"{"input":"a","reasoning":{"effort":"low"}}"#,
            r#"user["a"] {"reasoning_effort": 'low'} NewTurn"#,
        ),
    ] {
        assert_eq!(read(api, body).unwrap(), expected, "{api} {body}");
    }
}

#[test]
fn plain_prompts_are_texts_or_ids_alone_or_in_batches() {
    for (api, body, expected) in [
        ("openai_completions", r#"{"prompt":"a"}"#, r#""a" +specials"#),
        ("openai_completions", r#"{"prompt":["a","b"],"add_special_tokens":false}"#, r#""a" "b""#),
        ("openai_completions", r#"{"prompt":[7,8,9]}"#, "3 +specials"),
        ("sglang", r#"{"text":null,"input_ids":[[7,8],[9]]}"#, "2 1 +specials"),
        ("tgi", r#"{"inputs":"a","parameters":{"truncate":null}}"#, r#""a" +specials"#),
        ("triton", r#"{"text_input":"a"}"#, r#""a" +specials"#),
        ("embeddings", r#"{"input":["a",[1,2]]}"#, r#""a" 2 +specials"#),
    ] {
        assert_eq!(read(api, body).unwrap(), expected, "{api} {body}");
    }
}

#[test]
fn what_only_the_server_knows_is_not_guessed() {
    let user = |content: &str| format!(r#"{{"messages":[{{"role":"user","content":{content}}}]}}"#);
    let with = |entry: &str| {
        format!(
            r#"{{"messages":[{{"role":"user","content":"a"}}],"input":"a","prompt":null,{entry}}}"#
        )
    };
    for api in ["openai_chat", "anthropic_messages", "openai_responses"] {
        assert!(read(api, &with(r#""model":"m""#)).is_some());
    }
    for (api, body) in [
        ("openai_chat", &*user(r#"[{"type":"image_url","image_url":{"url":"u"}}]"#)),
        ("openai_chat", &user("7")),
        ("openai_chat", &user(r#""a","tool_calls":[{"function":{"name":"f","arguments":"{"}}]"#)),
        ("openai_chat", &with(r#""chat_template":"other""#)),
        ("openai_chat", &with(r#""truncate_prompt_tokens":5"#)),
        ("openai_chat", &with(r#""tools":[{"type":"custom","custom":{"name":"f"}}]"#)),
        ("openai_chat", r#"{"messages":[]}"#),
        ("openai_chat", r#"{"messages":["#),
        ("openai_chat", "[]"),
        ("ollama_chat", &user(r#""a","images":["AAAA"]"#)),
        ("ollama_generate", r#"{"prompt":"a","context":[1,2]}"#),
        ("ollama_generate", r#"{"prompt":""}"#),
        ("anthropic_messages", &user(r#"[{"type":"document","source":{}}]"#)),
        ("anthropic_messages", &user(r#"[{"type":"tool_result","content":[{"type":"image"}]}]"#)),
        ("anthropic_messages", &with(r#""tools":[{"type":"bash_1","name":"bash"}]"#)),
        ("openai_responses", &with(r#""previous_response_id":"r""#)),
        ("openai_responses", &with(r#""tools":[{"type":"web_search"}]"#)),
        ("openai_responses", r#"{"input":"a","prompt":{"id":"p"}}"#),
        ("openai_responses", r#"{"input":[{"type":"item_reference","id":"i"}]}"#),
        ("openai_responses", r#"{"input":[{"type":"reasoning","encrypted_content":"x"}]}"#),
        ("gemini", r#"{"contents":[{"parts":[{"inlineData":{}}]}]}"#),
        ("gemini", r#"{"contents":[{"parts":[{"text":"a"}]}],"cachedContent":"c"}"#),
        ("llama_cpp", r#"{"prompt":[1,"a",2]}"#),
        ("llama_cpp", r#"{"prompt":"a","input_prefix":"b"}"#),
        ("sglang", r#"{"text":"a","image_data":"u"}"#),
        ("tgi", r#"{"inputs":"![](u) a"}"#),
        ("tgi", r#"{"inputs":"a","parameters":{"truncate":5}}"#),
        ("rerank", r#"{"query":"q","text":"a"}"#),
    ] {
        assert_eq!(read(api, body), None, "{api} {body}");
    }
}

/// The prompt in a short notation.
fn read(api: &str, body: &str) -> Option<String> {
    let prompt = Prompt::read(api.parse().unwrap(), body.as_bytes())?;
    let mut words = Vec::new();
    for input in prompt.inputs {
        match input {
            Input::Text(text) => words.push(format!("{text:?}")),
            Input::Ids(ids) => words.push(ids.to_string()),
            Input::Chat(chat) => {
                for Message { role, texts, fields } in chat.messages {
                    words.push(format!("{role}{texts:?}"));
                    words.extend(fields.iter().map(|(name, value)| format!("{name}={value}")));
                }
                words.push(format!("{:?} {:?}", chat.variables, chat.suffix));
            }
        }
    }
    words.extend(prompt.add_special_tokens.then(|| "+specials".into()));
    Some(words.join(" "))
}
