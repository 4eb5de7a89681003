use std::fs;
use std::path::Path;

use super::*;
use crate::meter::record::Api;
use crate::proxy::tokens::files::File;
use crate::proxy::tokens::prompt::{Input, Prompt};

#[test]
fn prompts_equal_those_of_transformers() {
    let (compared, differences) = compare(&Path::new(ROOT).join("tests/templates"));
    assert_eq!(differences, Vec::<String>::new());
    assert_eq!(compared, 50);
}

#[test]
fn content_comes_in_the_form_that_the_template_takes() {
    let one = r#"{"messages":[{"role":"user","content":[{"type":"text","text":"a"}]}]}"#;
    let two = r#"{"messages":[{"role":"user","content":[{"type":"text","text":"a"},"b"]}]}"#;
    let string = r#"{"messages":[{"role":"user","content":"a"}]}"#;
    for (source, expected) in [
        ("{{ messages[0].content }}", ["a", "a\nb", "a"]),
        ("{{ messages[0].content | tojson }}", [r#""a""#, r#""a\nb""#, r#""a""#]),
        ("{{ '>' + messages[0].content }}", [">a", ">a\nb", ">a"]),
        (
            "{% if messages[0].content is string %}{{ messages[0].content }}{% endif %}",
            ["a", "a\nb", "a"],
        ),
        ("{% for part in messages[0].content %}{{ part.text }};{% endfor %}", ["a;", "a;b;", "a;"]),
    ] {
        assert_eq!(
            [one, two, string].map(|body| render(source, body).unwrap()),
            expected,
            "{source}"
        );
    }
}

#[test]
fn the_developer_role_becomes_system_unless_the_template_knows_it() {
    let body = r#"{"messages":[{"role":"developer","content":"a"}]}"#;
    assert_eq!(render("{{ messages[0].role }}", body).unwrap(), "system");
    assert_eq!(render("{{ messages[0].role == 'developer' }}", body).unwrap(), "True");
}

#[test]
fn a_request_cannot_replace_its_messages_by_a_variable() {
    let body =
        r#"{"messages":[{"role":"user","content":"a"}],"chat_template_kwargs":{"messages":[]}}"#;
    assert_eq!(render("{{ messages | length }}", body).unwrap(), "1");
}

#[test]
fn line_ends_are_read_as_jinja_reads_them() {
    assert_eq!(render("a\r\n{% if true %}\r\nb\rc{% endif %}\r\n", HELLO).unwrap(), "a\nb\nc");
}

#[test]
fn runaway_templates_are_stopped() {
    for source in [
        "{% for a in range(9999) %}{% for b in range(9999) %}{% endfor %}{% endfor %}",
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}",
        "{% for a in range(5) %}{{ 'x' * 1000000 }}{% endfor %}",
        "{{ (['x' * 1000000] * 9) | tojson | length }}",
        "{% set x %}{% for a in range(99) %}{{ 'x' * 1000000 }}{% endfor %}{% endset %}",
        "{% set n = namespace(s='x') %}{% for a in range(25) %}{%-set n.s=n.s~n.s%}{% endfor %}",
        "{% set n = namespace(s=[1]) %}{% for a in range(25) %}{% set n.s = n.s + n.s %}{% endfor %}",
        "{{ messages | tojson(indent=1000000000000) }}",
    ] {
        assert!(render(source, HELLO).is_err(), "{source}");
    }
}

#[test]
fn a_long_conversation_has_enough_fuel() {
    let turns = r#"{"role":"user","content":"a"},{"role":"assistant","content":"b"},"#.repeat(5000);
    let body = format!(r#"{{"messages":[{turns}{{"role":"user","content":"a"}}]}}"#);
    let source = fs::read_to_string(Path::new(ROOT).join("tests/templates/turns.jinja")).unwrap();
    assert_eq!(render(&source, &body).unwrap().matches("<turn>").count(), 10_002);
}

/// How many renderings in the folder's `expected.json` were compared, and those that differ.
fn compare(folder: &Path) -> (usize, Vec<String>) {
    let read = |path: &Path| fs::read_to_string(path).unwrap();
    let cases: BTreeMap<String, Value> =
        serde_json::from_str(&read(&Path::new(ROOT).join("tests/templates/cases.json"))).unwrap();
    let expected: BTreeMap<String, BTreeMap<String, Option<String>>> =
        serde_json::from_str(&read(&folder.join("expected.json"))).unwrap();
    let mut differences = Vec::new();
    for (file, renderings) in &expected {
        for (case, body) in &cases {
            let ours = render(&read(&folder.join(file)), &serde_json::to_string(body).unwrap());
            if ours.as_ref().ok() != renderings[case].as_ref() {
                differences.push(format!("{file}, {case}: {ours:?}, not {:?}", renderings[case]));
            }
        }
    }
    (expected.len() * cases.len(), differences)
}

fn render(source: &str, body: &str) -> Result<String, Error> {
    let default = Some(File { path: "test.jinja".into(), text: source.into() });
    let tokens = [("bos_token", "<s>"), ("eos_token", "</s>")].map(|(k, v)| (k.into(), v.into()));
    let template = Template::new(Templates { default, tool_use: None }, tokens.into()).unwrap();
    let prompt = Prompt::read(Api::OpenaiChat, body.as_bytes()).unwrap();
    let [Input::Chat(chat)] = &prompt.inputs[..] else { panic!("{body} is no chat") };
    template.render(chat, body.len(), "2026-03-07T09:05:01Z".parse().unwrap())
}

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const HELLO: &str = r#"{"messages":[{"role":"user","content":"Hello"}]}"#;
