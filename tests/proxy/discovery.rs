//! The tap asks a server about itself. `survey`'s own tests have each real server's answers.

use std::fs;
use std::path::Path;
use std::sync::{Arc, Mutex};

use crate::support::*;
use crate::tokenizer::with_tokenizer;

type Asked = Arc<Mutex<Vec<Message>>>;

/// Plays a vLLM whose model is in `folder`, and whose streams have no usage.
fn vllm(upstream: Upstream, version: &'static str, folder: &Path) -> (Upstream, Asked) {
    let models = json!({"data": [{"id": "m", "owned_by": "vllm", "root": folder}]}).to_string();
    let asked = Asked::default();
    let seen = asked.clone();
    let upstream = upstream.serving(move |request| {
        let page = match request.first_line().split(' ').nth(1).unwrap() {
            CHAT => return events(&format!("{TOKEN}data: [DONE]\n\n")),
            "/v1/models" => models.clone(),
            "/version" => json!({"version": version, "api_key": "SECRET"}).to_string(),
            _ => "vllm:cache_config_info{engine=\"0\",kv_cache_size_tokens=\"900\"} 1\n".into(),
        };
        seen.lock().unwrap().push(request);
        response(200, "", &page)
    });
    (upstream, asked)
}

fn discovering(config: impl std::fmt::Display) -> Setup {
    let mut setup = Setup::new(config);
    setup.command.env_remove("TOKENTAP_DISCOVER");
    setup
}

/// The exit code and the output of `check --probe`.
async fn probe(url: &str) -> (Option<i32>, String) {
    let mut command = binary();
    command.args(["check", "--probe", "--upstream", url]).env("TOKENTAP_DISCOVER", "false");
    let output = tokio::task::spawn_blocking(move || command.output()).await.unwrap().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[tokio::test]
async fn a_server_that_comes_late_gives_its_facts_and_its_tokenizer() {
    let down = Down::new();
    let tap = with_tokenizer(discovering(format!("{down}slots = 8"))).start();
    assert_eq!(tap.ask(chat_with("m", "Authorization: Bearer SECRET\r\n")).await.status(), 502);
    tap.logs(json!({"engine": null, "slots": 8, "kv_tokens": null})).await;

    let (_upstream, asked) = vllm(down.come_up(), "1.2", &tap.path(""));
    tap.says("with its chat template").await;
    tap.ask(chat()).await;
    tap.logs(json!({
        "engine": "vllm", "engine_version": "1.2", "slots": 8, "kv_tokens": 900,
        "input_tokens": 4, "input_tokens_source": "tokenizer",
    }))
    .await;
    let scrape = tap.shows("http_responses_total", 2).await;
    let shown = ["upstream_info engine=vllm version=1.2", "upstream_slots", "upstream_kv_tokens"];
    assert_eq!(shown.map(|selector| scrape.sum(selector)), [1.0, 8.0, 900.0]);
    assert!(!(tap.said() + &scrape.0).contains("SECRET"));
    assert!(asked.lock().unwrap().iter().all(|request| request.header("authorization").is_none()));
}

#[tokio::test]
async fn a_reload_keeps_what_is_known_unless_the_url_changes() {
    let upstream = Upstream::new();
    let tap = discovering(&upstream).start();
    let version = r#"{"version": "7"}"#;
    for page in [response(404, "", ""), response(200, "", version)] {
        upstream.request().await.0.send(page).await;
    }
    tap.shows("upstream_info engine=ollama", 1).await;

    // From here on, neither server answers the tap's questions.
    tap.write("tokentap.toml", format!("{upstream}slots = 3"));
    tap.shows("upstream_slots", 3).await;
    tap.shows("upstream_info engine=ollama version=7", 1).await;
    tap.write("tokentap.toml", format!("{}slots = 4", Down::new()));
    assert_eq!(tap.shows("upstream_slots", 4).await.sum("upstream_info engine=ollama"), 0.0);
}

#[tokio::test]
async fn a_502_or_a_broken_stream_makes_the_tap_ask_again() {
    let upstream = Upstream::new();
    let tap = discovering(&upstream).start();
    let answer = async |version: &str| {
        let page = json!({"version": version}).to_string();
        for page in [response(404, "", ""), response(200, "", &page)] {
            upstream.request().await.0.send(page).await;
        }
        tap.shows(&format!("upstream_info version={version}"), 1).await;
    };
    answer("1").await;
    for (outage, version) in [(response(502, "", ""), "2"), (STREAM_HEAD.into(), "3")] {
        let _client = tap.send(chat()).await;
        upstream.request().await.0.send(outage).await;
        answer(version).await;
    }
}

#[tokio::test]
async fn an_upstream_with_discovery_off_is_not_asked() {
    let (asked, _) = vllm(Upstream::new(), "1.2", Path::new("/none"));
    let quiet = Upstream::healthy();
    let first = quiet.named("quiet") + "path_prefix = '/quiet'\ndiscover = false\n";
    let tap = discovering(format!("{first}{asked}")).start();
    tap.says("not found on this host").await;
    assert_eq!(quiet.connections(), 0);
}

#[tokio::test]
async fn an_endless_page_is_dropped() {
    let upstream = Upstream::new();
    let _tap = discovering(&upstream).start();
    let (mut server, _) = upstream.request().await;
    server.send(STREAM_HEAD).await;
    let megabyte = chunk(&" ".repeat(1 << 20));
    let mut sent = 0;
    while server.try_send(&megabyte).await.is_ok() {
        sent += 1;
        assert!(sent < 64);
    }
    assert_eq!(upstream.request().await.1.first_line(), "GET /api/version HTTP/1.1");
}

#[tokio::test]
async fn the_probe_names_a_flag_only_for_what_is_missing() {
    let model = with_tokenizer(Setup::of(binary())).folder;
    let (upstream, _) = vllm(Upstream::new(), "1.2", model.path());
    let (code, found) = probe(&upstream.url()).await;
    let flags = |text: &str| ["--slots", "--kv-tokens", "--tokenizer"].map(|it| text.contains(it));
    assert_eq!((code, flags(&found)), (Some(0), [true, false, false]), "{found}");

    // A server can name any file, so none is quoted.
    fs::write(model.path().join("tokenizer.json"), r#"{"version": "SECRET"}"#).unwrap();
    let (_, found) = probe(&upstream.url()).await;
    assert!(flags(&found) == [true, false, true] && !found.contains("SECRET"), "{found}");

    assert_eq!(probe(&format!("unix:{}/none", model.path().display())).await.0, Some(1));
}
