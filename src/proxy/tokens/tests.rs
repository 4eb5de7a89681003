//! The tokenizer here has a token for each byte, and for `ab`, `<s>` and `</s>`.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, Value, json};
use tempfile::TempDir;
use tokenizers::utils::byte_level::BYTES_CHAR_LOOKUP;

use super::*;
use crate::base::budget::Budget;
use crate::meter::slo::Objectives;
use crate::meter::wire::Route;
use crate::meter::{Ending, Keep, Meter, Moment, Observer};

#[test]
fn a_chat_is_counted_through_the_template_and_its_answer_joined() {
    let tokenizer = Model::with_template(TEMPLATE).load().unwrap();
    assert!(tokenizer.has_chat_template());
    // The prompt is `<s> ab </s> >`, with no second start token. In the answer, a and b join.
    let answer = [json!({"content": "a"}), json!({"content": "b"}), json!({"content": "é"})];
    assert_eq!(count(&tokenizer, CHAT, AB, &stream(&answer)), counted(Some(4), Some((0, 3))));
}

#[test]
fn without_a_template_the_markers_of_reasoning_and_calls_are_estimated() {
    let tokenizer = Model::new().load().unwrap();
    let call = json!({"tool_calls": [{"function": {"name": "b", "arguments": "{}"}}]});
    let mut answer = stream(&[json!({"reasoning": "aba"}), json!({"content": "ba"}), call]);
    answer += "data: {\"choices\":[{\"index\":1,\"delta\":{\"content\":\"b\"}}]}\n\n";
    assert_eq!(
        count(&tokenizer, CHAT, AB, &answer).0.output,
        Some(OutputRecount { reasoning: 2, answer: 2 + 3 + 1 + 4 + 12, is_estimate: true })
    );
}

#[test]
fn the_markers_of_reasoning_and_calls_are_those_of_the_template() {
    let template = "{% for m in messages %}{{ m.role }}:\
        {% if m.role == 'assistant' %}({{ m.reasoning_content }}){% endif %}{{ m.content }}\
        {% for c in m.tool_calls %}[{{ c.function.name }}{{ c.function.arguments | tojson }}]\
        {% endfor %}</s> {% endfor %}\
        {% if add_generation_prompt %}assistant:{{ '()' if not enable_thinking }}{% endif %}";
    let opens_reasoning = template.replace("enable_thinking }}", "enable_thinking else '(' }}");
    let call = |arguments| json!({"function": {"name": "f", "arguments": arguments}});
    let thought = json!({"reasoning": "f?"});
    let text = json!({"content": "Hi"});
    let one = json!({"tool_calls": [call(r#"{"x": 1}"#)]});
    let compact = json!({"tool_calls": [call(r#"{"x":1}"#)]});
    let two = json!({"tool_calls": [call("{}"), call("{}")]});
    let cut = json!({"tool_calls": [call(r#"{"x"#)]});
    // Each expected text has a token for each byte. `None` stands for an estimate.
    for (template, deltas, expected) in [
        (template, vec![&text], Some("Hi")),
        (template, vec![&thought], Some("(f?")),
        (template, vec![&thought, &text], Some("(f?)Hi")),
        (template, vec![&one], Some(r#"[f{"x": 1}]"#)),
        (template, vec![&two], Some("[f{}][f{}]")),
        (template, vec![&thought, &text, &one, &one], Some(r#"(f?)Hi[f{"x": 1}][f{"x": 1}]"#)),
        (&opens_reasoning, vec![&thought, &text], Some("f?)Hi")),
        (template, vec![&cut], None),
        (template, vec![&one, &compact], None),
        (&template.replace("m.tool_calls", "[]"), vec![&thought, &one], None),
        (&template.replace("m.reasoning_content", "''"), vec![&thought, &text], None),
    ] {
        let tokenizer = Model::with_template(template).load().unwrap();
        let answer = stream(&deltas.into_iter().cloned().collect::<Vec<_>>());
        let output = count(&tokenizer, CHAT, AB, &answer).0.output.unwrap();
        let tokens = (!output.is_estimate).then_some(output.reasoning + output.answer);
        assert_eq!(tokens, expected.map(|text| text.len() as u64), "{answer}");
    }
}

#[test]
fn a_call_that_the_template_spaces_otherwise_is_estimated_as_it_came() {
    let template = "{% for m in messages %}{{ m.content }}\
        {% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}\
        {% endfor %}</s>{% endfor %}";
    let tokenizer = Model::with_template(template).load().unwrap();
    let arguments = r#"{"x":[1,2,3]}"#;
    let call = json!({"tool_calls": [{"function": {"name": "f", "arguments": arguments}}]});
    assert_eq!(
        count(&tokenizer, CHAT, AB, &stream(&[call])).0.output,
        Some(OutputRecount { reasoning: 0, answer: 1 + arguments.len() as u64, is_estimate: true })
    );
}

#[test]
fn what_the_server_reported_is_left_alone() {
    let tokenizer = Model::with_template(TEMPLATE).load().unwrap();
    let usage =
        "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":5,\"completion_tokens\":9}}\n\n";
    let answer = stream(&[json!({"content": "a"})]) + usage;
    assert_eq!(count(&tokenizer, CHAT, AB, &answer), counted(None, None));
}

#[test]
fn plain_prompts_get_special_tokens_but_no_padding_or_truncation() {
    let tokenizer = Model::new().load().unwrap();
    for (path, body, tokens) in [
        (COMPLETIONS, json!({"prompt": "ab"}), 2),
        (COMPLETIONS, json!({"prompt": ""}), 1),
        (COMPLETIONS, json!({"prompt": "ab".repeat(300_000)}), 300_001),
        (COMPLETIONS, json!({"prompt": "ab</s>", "add_special_tokens": false}), 2),
        (COMPLETIONS, json!({"prompt": [[1, 2, 3], [4]]}), 4),
        // A byte that the vocabulary lacks.
        (COMPLETIONS, json!({"prompt": "\u{4}"}), 2),
        ("/v1/embeddings", json!({"input": ["ab", "ba"]}), 5),
    ] {
        assert_eq!(count(&tokenizer, path, &body.to_string(), "").0.input, Some(tokens));
    }
}

#[test]
fn an_embedding_that_the_server_must_have_cut_has_no_count() {
    let model = Model::new();
    model.write("tokenizer_config.json", json!({"model_max_length": 3}));
    let input = |path, body| count(&model.load().unwrap(), path, body, "").0.input;
    assert_eq!(input("/api/embed", r#"{"input":["xx","xx"]}"#), Some(6));
    assert_eq!(input("/api/embed", r#"{"input":["x","xxx"]}"#), None);
    assert_eq!(input(COMPLETIONS, r#"{"prompt":"xxx"}"#), Some(4));
}

#[test]
fn without_a_template_only_the_answer_is_counted() {
    let tokenizer = Model::new().load().unwrap();
    assert!(!tokenizer.has_chat_template());
    let answer = stream(&[json!({"content": "ab"})]);
    assert_eq!(count(&tokenizer, CHAT, AB, &answer), counted(None, Some((0, 1))));
}

#[test]
fn a_template_that_fails_costs_one_request_its_input_count() {
    let answer = stream(&[json!({"content": "ab"})]);
    let failed = (
        Recount {
            input: None,
            output: Some(OutputRecount { reasoning: 0, answer: 1, is_estimate: false }),
        },
        vec![Fault::TemplateFailed],
    );
    for failure in [
        "{{ raise_exception('no') }}",
        "{{ no.such.thing }}",
        "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
    ] {
        let template = format!("{{% if messages[0].content == 'ab' %}}{failure}{{% endif %}}x");
        let tokenizer = Model::with_template(&template).load().unwrap();
        assert_eq!(count(&tokenizer, CHAT, AB, &answer), failed, "{failure}");
        let next = AB.replace("ab", "other");
        assert_eq!(count(&tokenizer, CHAT, &next, &answer), counted(Some(1), Some((0, 1))));
    }
    let does_not_compile = Model::with_template("{% for").load().unwrap();
    assert_eq!(count(&does_not_compile, CHAT, AB, &answer), failed);
}

#[test]
fn the_template_is_found_wherever_models_keep_it() {
    let model = Model::new();
    let with_tools = AB.replacen('{', r#"{"tools":[{"function":{"name":"f"}}],"#, 1);
    let lengths = || {
        let tokenizer = model.load().unwrap();
        [AB, &with_tools].map(|body| count(&tokenizer, CHAT, body, "").0.input.unwrap())
    };
    let named = json!([
        {"name": "rag", "template": "xxxxxxx"},
        {"name": "tool_use", "template": "xx"},
        {"name": "default", "template": "x"},
    ]);
    model.write("tokenizer_config.json", json!({"chat_template": named}));
    assert_eq!(lengths(), [1, 2]);
    model.write("chat_template.json", json!({"chat_template": "xxx"}));
    assert_eq!(lengths(), [3, 3]);
    model.write("chat_template.jinja", "xxxx\n");
    assert_eq!(lengths(), [4, 4]);
    fs::create_dir(model.0.path().join("additional_chat_templates")).unwrap();
    model.write("additional_chat_templates/tool_use.jinja", "xxxxx");
    assert_eq!(lengths(), [4, 5]);
}

#[test]
fn special_tokens_are_variables_in_each_of_their_spellings() {
    let model = Model::new();
    model.write(
        "chat_template.jinja",
        "{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ own_token }}",
    );
    model.write("special_tokens_map.json", json!({"bos_token": "outdated", "pad_token": "xx"}));
    let config = json!({
        "bos_token": {"__type": "AddedToken", "content": "<s>"},
        "eos_token": "</s>",
        "pad_token": null,
        "extra_special_tokens": {"own_token": "xxxx"},
    });
    model.write("tokenizer_config.json", config);
    assert_eq!(count(&model.load().unwrap(), CHAT, AB, "").0.input, Some(8));
}

#[test]
fn files_with_a_bom_and_crlf_read_like_clean_ones() {
    let model = Model::new();
    let saved = |text: &str| format!("\u{feff}{}\r\n", text.replace('\n', "\r\n"));
    model.write("tokenizer.json", saved(&format!("{:#}", tiny())));
    model.write("tokenizer_config.json", saved("{\n\"eos_token\": \"</s>\"\n}"));
    model.write("chat_template.jinja", saved("x\n{{ eos_token }}"));
    assert_eq!(count(&model.load().unwrap(), CHAT, AB, "").0.input, Some(3));
}

#[test]
fn a_bad_source_is_one_line_with_the_file_and_the_fix() {
    let model = Model::new();
    let root = model.0.path();
    fs::create_dir(root.join("empty")).unwrap();
    fs::write(root.join("tokenizer.model"), b"\n\xff\xfe").unwrap();
    fs::File::create(root.join("weights")).unwrap().set_len(1 << 30).unwrap();
    model.write("config.json", json!({"model_type": "llama"}));
    model.write("odd.json", json!({"model": {"type": "a\nb"}}));
    model.write("page.json", "<html>\n</html>");
    model.write("pointer.json", "version https://git-lfs.github.com/spec/v1\n");
    let check = |source: &str, file: &str, fix: &str| {
        let error = TokenizerCache::default().load(source, root).err().unwrap();
        assert!(error.contains(root.join(file).to_str().unwrap()), "{error}");
        assert!(error.contains(fix) && !error.contains('\n'), "{error}");
    };
    check("missing.json", "missing.json", "give a tokenizer.json, its folder");
    check("empty", "empty/tokenizer.json", "download it");
    check("tokenizer.model", "tokenizer.model", "tokenizer.json in UTF-8");
    check("weights", "weights", "larger than 128 MiB");
    check("pointer.json", "pointer.json", "git lfs pull");
    for file in ["config.json", "odd.json", "page.json"] {
        check(file, file, "give the tokenizer.json");
    }
    model.write("tokenizer_config.json", "{\n,");
    check(".", "tokenizer_config.json:2", "correct it");
    assert!(TokenizerCache::default().load("", root).is_err());
}

#[test]
fn the_cache_shares_what_is_unchanged_and_keeps_nothing_alive() {
    let model = Model::with_template("x");
    let mut cache = TokenizerCache::default();
    let mut load = |source| cache.load(source, model.0.path()).unwrap();
    let first = load("tokenizer.json");
    assert!(Arc::ptr_eq(&first, &load(".")));

    model.write("chat_template.jinja", "xx");
    let second = load(".");
    assert_eq!(count(&second, CHAT, AB, "").0.input, Some(2));
    assert_eq!((Arc::strong_count(&first), Arc::strong_count(&second)), (1, 1));
}

#[test]
fn companions_are_found_beside_a_link_as_in_the_hugging_face_cache() {
    let blobs = Model::new();
    let snapshot = Model::with_template("x");
    let link = snapshot.0.path().join("tokenizer.json");
    fs::remove_file(&link).unwrap();
    std::os::unix::fs::symlink(blobs.0.path().join("tokenizer.json"), link).unwrap();
    assert!(snapshot.load().unwrap().has_chat_template());
}

/// A folder with the tiny tokenizer.
struct Model(TempDir);

impl Model {
    fn new() -> Self {
        let model = Self(tempfile::tempdir().unwrap());
        model.write("tokenizer.json", tiny());
        model
    }

    fn with_template(template: &str) -> Self {
        let model = Self::new();
        let config = json!({"bos_token": "<s>", "eos_token": "</s>", "chat_template": template});
        model.write("tokenizer_config.json", config);
        model
    }

    fn write(&self, name: &str, text: impl ToString) {
        fs::write(self.0.path().join(name), text.to_string()).unwrap();
    }

    fn load(&self) -> Result<Arc<Tokenizer>, String> {
        TokenizerCache::default().load(".", self.0.path())
    }
}

/// A tokenizer that lacks one byte, puts `<s>` before a text, and pads or truncates to 8 tokens.
fn tiny() -> Value {
    let bytes = BYTES_CHAR_LOOKUP.iter().enumerate().filter(|&(byte, _)| byte != 4);
    let tokens = bytes.map(|(_, token)| token.to_string()).chain(["ab".into()]);
    let vocabulary: Map<_, _> = tokens.zip((0..).map(Value::from)).collect();
    let special = |id: u32, content: &str| {
        json!({"id": id, "content": content, "special": true, "normalized": false,
            "single_word": false, "lstrip": false, "rstrip": false})
    };
    let text = |id: &str| json!({"Sequence": {"id": id, "type_id": 0}});
    let start = json!({"SpecialToken": {"id": "<s>", "type_id": 0}});
    json!({
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0},
        "padding": {"strategy": {"Fixed": 8}, "direction": "Right", "pad_to_multiple_of": null,
            "pad_id": 257, "pad_type_id": 0, "pad_token": "</s>"},
        "added_tokens": [special(256, "<s>"), special(257, "</s>")],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "use_regex": true},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, text("A")],
            "pair": [start, text("A"), text("B")],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [256], "tokens": ["<s>"]}},
        },
        "model": {"type": "BPE", "vocab": vocabulary, "merges": ["a b"]},
    })
}

/// Meters an exchange whose client leaves after `answer`, and counts it.
fn count(tokenizer: &Tokenizer, path: &str, body: &str, answer: &str) -> (Recount, Vec<Fault>) {
    let budget = Budget::new(usize::MAX);
    let at = Moment::default();
    let mut meter =
        Meter::new(Route::find(path).unwrap(), &|_| None, &Default::default(), Some(&budget));
    meter.request_bytes(body.as_bytes(), &mut Faultless);
    meter.request_end(Keep::UnlessReported);
    let headers = |name: &str| (name == "content-type").then_some(&b"text/event-stream"[..]);
    meter.response_head(at, 200, &headers, &mut Faultless);
    meter.response_bytes(at, answer.as_bytes(), &mut Faultless);
    meter.response_end(at, Ending::ClientLeft, &mut Faultless);
    let ended = meter.end(Objectives::default());
    let mut faults = Vec::new();
    (tokenizer.count(&ended, Timestamp::UNIX_EPOCH, &mut |fault| faults.push(fault)), faults)
}

fn counted(input: Option<u64>, output: Option<(u64, u64)>) -> (Recount, Vec<Fault>) {
    let output =
        output.map(|(reasoning, answer)| OutputRecount { reasoning, answer, is_estimate: false });
    (Recount { input, output }, Vec::new())
}

fn stream(deltas: &[Value]) -> String {
    let event = |delta| format!("data: {}\n\n", json!({"choices": [{"index": 0, "delta": delta}]}));
    deltas.iter().map(event).collect()
}

struct Faultless;

impl Observer for Faultless {
    fn gap(&mut self, _: Duration) {}

    fn fault(&mut self, fault: Fault) {
        panic!("the meter reported {fault:?}");
    }
}

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const AB: &str = r#"{"messages":[{"role":"user","content":"ab"}]}"#;
const TEMPLATE: &str = "{{ bos_token }}{% for m in messages %}{{ m.content + eos_token }}{% endfor %}\
    {{ '>' if add_generation_prompt }}";
