//! Counts by the model's tokenizer. The one here has a token for each byte, and one for `ab`.

use serde_json::Map;
use tokenizers::utils::byte_level::BYTES_CHAR_LOOKUP;

use crate::support::*;

const STOP: &str =
    "data: {\"choices\":[{\"index\":0,\"delta\":{},\"finish_reason\":\"stop\"}]}\n\n";

/// The tokenizer is in the proxy's folder. Its template puts a message in brackets.
pub fn with_tokenizer(setup: Setup) -> Setup {
    let tokens = BYTES_CHAR_LOOKUP.iter().map(char::to_string).chain(["ab".into()]);
    let vocabulary: Map<_, _> = tokens.zip((0..).map(Value::from)).collect();
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false, "use_regex": true},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": ["a b"]},
    });
    let template = "{% for message in messages %}[{{ message.content }}]{% endfor %}";
    setup.file("tokenizer.json", tokenizer).file("chat_template.jinja", template)
}

/// The pieces `a`, `b` and `한` are four tokens once they are joined.
fn pieces() -> String {
    ["\"a\"", "\"b\"", "\"한\""].map(|text| TOKEN.replace("\"a\"", text)).concat()
}

fn counts(input: u32, output: u32, source: &str) -> Value {
    json!({"input_tokens": input, "input_tokens_source": source, "output_tokens": output, "output_tokens_source": source})
}

#[tokio::test]
async fn it_counts_what_the_server_does_not_also_of_a_stream_that_is_cut() {
    let upstream = Upstream::new();
    let tap = with_tokenizer(Setup::new(&upstream)).args(["--tokenizer", "."]).start();
    for (end, expected) in [
        (STOP, counts(4, 5, "tokenizer")),
        ("", counts(4, 4, "tokenizer")),
        (FINISH, counts(7, 3, "usage")),
    ] {
        let (_client, mut server) = tap.waiting(&upstream).await;
        server.send(STREAM_HEAD.to_owned() + &chunk(&(pieces() + end))).await;
        drop(server);
        tap.logs(expected).await;
    }
    let scrape = tap.scrape().await;
    let totals = ["input_tokens_total", "output_tokens_total", "slo_verdicts_total"];
    assert_eq!(totals.map(|name| scrape.sum(name)), [15.0, 12.0, 3.0]);
}

#[tokio::test]
async fn prefer_recounts_the_models_that_it_names() {
    let upstream = Upstream::new().serving(|_| events(&(pieces() + FINISH)));
    let entry = "[[tokenizer]]\nmodel = 'llama-*'\nsource = 'tokenizer.json'\nprefer = 'tokenizer'";
    let tap = with_tokenizer(Setup::new(format!("{upstream}{entry}"))).start();
    for (model, expected) in [("llama-3", counts(4, 5, "tokenizer")), ("m", counts(7, 3, "usage"))]
    {
        tap.ask(chat_with(model, "")).await;
        tap.logs(expected).await;
    }
}

#[tokio::test]
async fn a_prompt_past_the_limit_is_estimated_and_its_answer_still_counted() {
    let upstream = Upstream::new().serving(|_| events(&(pieces() + STOP)));
    let tap = with_tokenizer(Setup::new(upstream)).args(["--tokenizer", "."]).start();
    tap.ask(post(CHAT, "", &PROMPT.replace("hi", &"x".repeat(2 << 20)))).await;
    tap.logs(json!({"input_tokens_source": "estimate", "output_tokens": 5})).await;
    tap.shows("meter_faults_total reason=text_limit", 1).await;
}

#[tokio::test]
async fn the_exit_waits_for_the_counts() {
    let upstream = Upstream::new().serving(|_| events(&(pieces() + STOP)));
    let mut tap = with_tokenizer(Setup::new(upstream)).args(["--tokenizer", "."]).start();
    tap.ask(post(CHAT, "", &PROMPT.replace("hi", &"ab ".repeat(100_000)))).await;
    tap.stop().await;
    tap.logs(counts(200_002, 5, "tokenizer")).await;
}

#[tokio::test]
async fn without_one_the_first_estimate_for_an_upstream_names_the_cures() {
    let mut tap = Tap::start(Upstream::new().serving(|_| events(&(pieces() + STOP))));
    for _ in 0..2 {
        tap.ask(chat()).await;
        tap.logs(json!({"output_tokens": 3, "output_tokens_source": "estimate"})).await;
        tap.says("are estimates").await;
    }
    tap.stop().await;
    assert_eq!(
        ["include_usage", "--tokenizer"].map(|cure| tap.said().matches(cure).count()),
        [1, 1]
    );
}

#[tokio::test]
async fn a_file_that_is_missing_or_no_tokenizer_fails_the_start_and_the_check() {
    for command in [&[][..], &["check"]] {
        for file in ["missing.json", "other.json"] {
            let mut setup = Setup::of(binary()).file("other.json", "{}");
            setup.command.args(command).args([
                "--upstream",
                &Upstream::new().url(),
                "--tokenizer",
                file,
            ]);
            let line = setup.refusal().await;
            assert!(line.contains(file), "{line}");
        }
    }
}
