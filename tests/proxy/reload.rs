//! A new configuration takes over without losing a count or a request.

use std::fs;
use std::os::unix::fs::symlink;

use crate::support::*;

#[tokio::test]
async fn an_open_request_keeps_its_upstream_and_class_and_the_next_gets_the_new_ones() {
    let class = |name| format!("[[slo]]\nname = '{name}'\npreset = 'offline'\n");
    let (tap, old) = Tap::with_upstream(&class("old"));
    let (mut client, mut server) = tap.streaming(&old).await;
    tap.write("tokentap.toml", Upstream::healthy().named("new") + &class("new"));
    tap.reload("success").await;
    server.finish_stream(&mut client).await;
    tap.logs(json!({"upstream": "default", "slo": "old", "verdict": "good"})).await;
    client.ask(chat()).await;
    tap.logs(json!({"upstream": "new", "slo": "new", "verdict": "good"})).await;
    assert_eq!(tap.scrape().await.sum("requests_total outcome=completed"), 2.0);
}

#[tokio::test]
async fn a_changed_file_needs_no_signal() {
    let (tap, _old) = Tap::with_upstream("");
    fs::write(tap.path("tokentap.toml"), Upstream::healthy().to_string()).unwrap();
    tap.says("was reloaded").await;
    assert_eq!(tap.ask(chat()).await.status(), 200);
}

#[tokio::test]
async fn the_swap_of_a_config_maps_symlink_is_a_change() {
    let setup = Setup::of(binary()).args(["--config", "tokentap.toml"]);
    let folder = setup.folder.path().to_owned();
    let publish = |name: &str| {
        fs::create_dir(folder.join(name)).unwrap();
        fs::write(folder.join(name).join("tokentap.toml"), Upstream::healthy().named(name))
            .unwrap();
        symlink(name, folder.join("..data_tmp")).unwrap();
        fs::rename(folder.join("..data_tmp"), folder.join("..data")).unwrap();
    };
    publish("one");
    symlink("..data/tokentap.toml", folder.join("tokentap.toml")).unwrap();
    let tap = setup.start();
    publish("two");
    tap.says("was reloaded").await;
    tap.ask(chat()).await;
    tap.logs(json!({"upstream": "two"})).await;
}

#[tokio::test]
async fn a_file_that_is_wrong_empty_or_gone_changes_nothing_until_it_is_right() {
    let upstream = Upstream::healthy();
    let tap = Tap::start(&upstream);
    let elsewhere = Down::new();
    for wrong in [
        Some(format!("{elsewhere}htp2 = true")),
        Some(format!("{elsewhere}[[tokenizer]]\nsource = './missing'")),
        Some(String::new()),
        None,
    ] {
        match wrong {
            Some(text) => tap.write("tokentap.toml", text),
            None => fs::remove_file(tap.path("tokentap.toml")).unwrap(),
        }
        tap.reload("failure").await;
        assert_eq!(tap.scrape().await.sum("config_last_reload_successful"), 0.0);
        assert_eq!(tap.ask(chat()).await.status(), 200);
    }
    assert!(tap.says("tokentap.toml:5").await.contains("http2"));
    tap.write("tokentap.toml", &upstream);
    tap.shows("config_last_reload_successful", 1).await;
}

#[tokio::test]
async fn what_needs_a_restart_is_named_and_kept_and_a_new_threshold_judges_at_once() {
    let (tap, upstream) = Tap::with_upstream("");
    let rest = "listen = '127.0.0.1:0'\n[labels]\nheaders = { tenant = 'x-tenant' }\n\
                [[slo]]\nname = 'strict'\nttft = '7ms'";
    tap.write("tokentap.toml", format!("threads = 2\nwindows = ['7s']\n{upstream}{rest}"));
    tap.says("stay as they were: upstream.listen, threads, windows, labels.headers").await;
    tap.says("bucket edge needs a restart").await;
    let _open = tap.waiting(&upstream).await;
    let scrape = tap.shows("slo_verdicts_total slo=strict verdict=slow_start", 1).await.0;
    assert!(
        scrape.contains("\"10s\"") && !scrape.contains("\"7s\"") && !scrape.contains("tenant=")
    );
}

#[tokio::test]
async fn reloads_under_traffic_fail_no_request() {
    let tap = Tap::start(Upstream::healthy());
    let mut client = tap.connect().await;
    for _ in 0..100 {
        tap.signal(Signal::HUP);
        assert_eq!(client.ask(chat()).await.status(), 200);
    }
    tap.shows_above("config_reloads_total result=success", 0.0).await;
    tap.shows("requests_total outcome=completed", 100).await;
    tap.shows("slo_class_verdicts_total verdict=good", 100).await;
}

#[tokio::test]
async fn a_configuration_from_a_pipe_is_kept_and_its_files_are_opened_again() {
    let upstream = Upstream::healthy();
    let other = Upstream::new().named("other").replace("http:", "https:");
    let config = format!("{upstream}{other}ca_file = 'ca.pem'\n[[slo]]\nname = 'piped'");
    let script = "mv tokentap.toml text; mkfifo tokentap.toml; (cat text >tokentap.toml &)";
    let tap = Setup::after(script, config).file("ca.pem", Authority::new("ca").pem()).start();

    fs::remove_file(tap.path("requests.jsonl")).unwrap();
    tap.reload("success").await;
    tap.ask(chat()).await;
    tap.logs(json!({"slo": "piped"})).await;
    tap.write("ca.pem", "nothing");
    tap.says("it holds no certificate").await;
}
