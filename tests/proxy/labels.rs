//! Labels from clients: credentials stay hidden, and control characters stay out of a scrape.

use std::collections::HashSet;

use crate::support::*;

const SECRET: &str = "sk-made-up";
const HASH: &str = "dc2ba6188880";

fn with_labels(upstream: &Upstream, labels: &str) -> String {
    format!("{upstream}[labels.headers]\n{labels}")
}

async fn assert_tells_no_secret(tap: &Tap) {
    let page = tap.admin("/").await.text().to_owned();
    let told = [tap.scrape().await.0, page, tap.said(), tap.lines("requests.jsonl").concat()];
    assert!(!told.concat().contains(SECRET));
}

#[tokio::test]
async fn a_credential_shows_as_its_hash_or_the_name_of_that() {
    let labels = format!(
        "key = {{ header = 'authorization', hash = true }}\n\
         team = {{ header = 'x-api-key', hash = true, names = {{ {HASH} = 'search' }} }}\n\
         pool = {{ header = 'x-pool-token', plain = true }}\n\
         unasked = 'X-LiteLLM-API-Key'\n\
         [[slo]]\nname = 'gold'\nmatch.header.authorization = 'Bearer {SECRET}'"
    );
    let tap = Tap::start(with_labels(&Upstream::healthy(), &labels));
    let headers = format!(
        "Authorization: Bearer {SECRET}\r\nX-Api-Key: {SECRET}\r\nX-Pool-Token: ci\r\n\
         X-LiteLLM-API-Key: {SECRET}\r\n"
    );
    tap.ask(chat_with("m", &headers)).await;
    let labels = json!({"key": HASH, "team": "search", "pool": "ci", "unasked": HASH});
    tap.logs(json!({"slo": "gold", "labels": labels})).await;
    tap.shows(&format!("requests_total key={HASH} team=search"), 1).await;
    tap.says("x-litellm-api-key looks like a credential").await;
    assert_eq!(tap.said().matches("looks like").count(), 1);
    assert_tells_no_secret(&tap).await;
}

#[tokio::test]
async fn a_field_after_a_long_prompt_and_a_claim_reach_the_class_the_counters_and_the_log() {
    let labels = format!(
        "org = {{ header = 'authorization', claim = 'org' }}\n\
         [labels.fields]\nteam = 'metadata.team'\nkey = 'api_key'\nnone = 'metadata.none'\n\
         user = {{ field = 'user', hash = true, names = {{ {HASH} = 'ann' }} }}\n\
         [[slo]]\nname = 'gold'\npreset = 'offline'\nmatch.label = {{ user = 'ann', org = 'a*' }}"
    );
    let tap = Tap::start(with_labels(&Upstream::healthy(), &labels));
    let prompt = r#"\"user\": \"wrong\" "#.repeat(500_000);
    let body = format!(
        r#"{{"stream":true,"prompt":"{prompt}","metadata":{{"user":"wrong","team":"red"}},
            "user":"{SECRET}","api_key":"{SECRET}"}}"#
    );
    // The token's middle part is {"org":"acme"}.
    let token = format!("Authorization: Bearer e30.eyJvcmciOiJhY21lIn0.{SECRET}\r\n");
    tap.ask(post(CHAT, &token, &body)).await;
    let labels = json!({"org": "acme", "team": "red", "user": "ann", "key": HASH, "none": null});
    tap.logs(json!({"slo": "gold", "labels": labels})).await;
    let selector = "slo=gold org=acme team=red user=ann none=unknown";
    let scrape = tap.shows(&format!("requests_total {selector}"), 1).await;
    for line in scrape.0.lines().filter(|line| line.contains("team=")) {
        assert!(line.contains("team=\"red\""), "{line}");
    }
    tap.says("api_key looks like a credential").await;
    assert_tells_no_secret(&tap).await;
}

#[tokio::test]
async fn a_request_that_no_upstream_took_still_has_its_fields_and_its_class() {
    let tap = Tap::start(format!(
        "{}[labels.fields]\nuser = 'user'\n\
         [[slo]]\nname = 'batch'\npreset = 'offline'\n\
         match = {{ label.user = ['a', 'b'], stream = false, min_body_size = '20B' }}",
        Down::new()
    ));
    for (body, class) in [
        (r#"{"user":"b","n":100}"#, "batch"),
        (r#"{"user":"b","n":10}"#, "default"),
        (r#"{"user":"b","stream":true}"#, "default"),
        (r#"{"user":"b", and no JSON"#, "batch"),
    ] {
        assert_eq!(tap.ask(post(CHAT, "", body)).await.status(), 502);
        tap.logs(json!({"slo": class, "labels": {"user": "b"}})).await;
    }
}

#[tokio::test]
async fn a_body_that_is_cut_short_has_its_announced_size() {
    let (tap, upstream) = Tap::with_upstream(
        "[[slo]]\nname = 'long'\npreset = 'offline'\nmatch.min_body_size = '1GiB'",
    );
    let client = tap.send(endless_upload()).await;
    let _server = upstream.accept().await;
    drop(client);
    tap.logs(json!({"slo": "long"})).await;
}

#[tokio::test]
async fn a_reload_never_goes_back_from_a_hash_unasked() {
    let upstream = Upstream::healthy();
    let tap = Tap::start(with_labels(&upstream, "tenant = 'x-who'"));
    // The label's name cannot change, so it outlives both its renaming and its removal.
    for labels in ["renamed = { header = 'x-who', hash = true }", ""] {
        tap.write("tokentap.toml", with_labels(&upstream, labels));
        tap.reload("success").await;
        tap.ask(chat_with("m", &format!("X-Who: {SECRET}\r\n"))).await;
        tap.logs(json!({"labels": {"tenant": HASH}})).await;
    }
    assert_tells_no_secret(&tap).await;
}

#[tokio::test]
async fn a_wrong_label_is_refused_without_quoting_a_credential() {
    for (label, problem) in [
        ("a = { header = 'cookie', plain = true }", "cookie holds a credential"),
        ("a = { header = 'x-a', plain = true, hash = true }", "contradict"),
        ("a = { header = 'x-a', hsah = true }", "did you mean `hash`?"),
        ("a = { hash = true }", "labels.headers.a: give it a `header`"),
        ("a = { header = 'x-a', hash = true, names = { 98765 = 'b' } }", "is no hash"),
        ("a = 'Authorization: Bearer 98765'", "no header name"),
        ("[[slo]]\nname = 'a'\nmatch.header.apikey = 98765", "in quotes"),
        ("[[slo]]\nname = 'a'\nmatch.header.apikey = ['a', 98765]", "in quotes"),
    ] {
        let said = Setup::new(with_labels(&Upstream::new(), label)).refusal().await;
        assert!(said.contains(problem) && !said.contains("98765"), "{said}");
    }
}

#[tokio::test]
async fn control_characters_are_spelt_out_and_keep_their_series_apart() {
    let tap = Tap::start(with_labels(&Upstream::healthy(), "tenant = 'x-tenant'"));
    for model in ["a\u{1b}", "a\0", r"a\u{1b}", r"a\u{5c}u{1b}", "a\r\n\u{7f}\u{9b}", r"C:\a"] {
        tap.ask(chat_with(model, "X-Tenant: b\t\u{85}c\r\n")).await;
        tap.logs(json!({"model": model, "labels": {"tenant": "b\t\u{85}c"}})).await;
    }
    let scrape = tap.shows(r"requests_total tenant=b\\u{9}\\u{85}c", 6).await;
    assert_eq!(scrape.sum(r"requests_total model=a\\u{1b}"), 1.0);
    assert_eq!(scrape.sum(r"requests_total model=C:\\a"), 1.0);
    let mut series = HashSet::new();
    for line in scrape.0.split('\n').filter(|line| line.starts_with("tokentap_")) {
        assert!(!line.contains(char::is_control), "{line:?}");
        assert!(series.insert(line.rsplit_once(' ').unwrap().0), "{line}");
    }
}
