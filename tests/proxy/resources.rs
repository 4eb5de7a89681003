//! Descriptors and memory, as Linux shows them.

use std::fs;
use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use rustix::process::{Resource, Rlimit, getrlimit, prlimit};

use crate::support::*;

#[tokio::test]
async fn a_low_limit_on_descriptors_lowers_max_connections_and_every_stream_fits() {
    let upstream = Upstream::new();
    let tap = Setup::after("ulimit -n 80", &upstream).start();
    tap.says("allows 20 connections").await;
    let mut streams = Vec::new();
    for _ in 0..20 {
        streams.push(tap.streaming(&upstream).await);
    }
    assert_eq!(tap.ask(chat()).await.status(), 503);
    let mut crowd = Vec::new();
    for _ in 0..100 {
        crowd.push(tap.connect().await);
    }
    assert_eq!(tap.scrape().await.sum("requests_in_flight"), 20.0);
    for (client, server) in &mut streams {
        server.finish_stream(client).await;
    }
    assert!(!tap.said().contains("cannot accept"));
}

#[tokio::test]
async fn idle_upstream_connections_give_their_descriptors_to_another_upstream_and_thread() {
    let (first, other) = (Upstream::new(), Upstream::new());
    let config = format!("threads = 2\n{}path_prefix = '/other'\n{first}", other.named("other"));
    let tap = Setup::after("ulimit -n 120", config).start();
    tap.says("allows 40 connections").await;
    let mut exchanges = Vec::new();
    for _ in 0..40 {
        exchanges.push(tap.waiting(&first).await);
    }
    for (client, server) in &mut exchanges {
        server.send(answer()).await;
        client.message().await;
    }
    let mut servers = Vec::new();
    for (client, _) in &mut exchanges {
        client.send(post("/other", "", "")).await;
        servers.push(other.request().await.0);
    }
    assert_eq!(tap.admin("/readyz").await.status(), 200);
    assert!(!tap.said().contains("WARN"), "{}", tap.said());
}

#[tokio::test]
async fn a_low_soft_limit_is_raised() {
    let tap = Setup::after("ulimit -S -n 64; ulimit -H -n 200", Upstream::new()).start();
    assert_eq!(tap.scrape().await.sum("process_max_fds"), 200.0);
}

#[tokio::test]
async fn without_descriptors_it_neither_spins_nor_drops_anything_and_it_recovers() {
    let (tap, upstream) = Tap::with_upstream("");
    drop(tap.waiting(&upstream).await);
    tap.logs(json!({})).await;
    let (mut client, mut server) = tap.streaming(&upstream).await;
    let open = fs::read_dir(format!("/proc/{}/fd", tap.pid().as_raw_nonzero())).unwrap().count();
    let low = Rlimit { current: Some(open as u64 + 2), ..getrlimit(Resource::Nofile) };
    prlimit(Some(tap.pid()), Resource::Nofile, low).unwrap();
    let mut crowd = Vec::new();
    for _ in 0..20 {
        crowd.push(tap.connect().await);
    }
    tap.says("cannot accept connections").await;

    let before = cpu_ticks(&tap);
    pause(1500).await;
    assert!(cpu_ticks(&tap) - before < 25);
    server.finish_stream(&mut client).await;
    tap.logs(json!({"outcome": "completed"})).await;

    drop((client, crowd));
    prlimit(Some(tap.pid()), Resource::Nofile, Rlimit { current: low.maximum, ..low }).unwrap();
    tap.streaming(&upstream).await;
}

/// The user and system time, in hundredths of a second.
fn cpu_ticks(tap: &Tap) -> u64 {
    let stat = fs::read_to_string(format!("/proc/{}/stat", tap.pid().as_raw_nonzero())).unwrap();
    stat.split(' ').skip(13).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

#[tokio::test]
async fn a_waiting_request_gives_back_the_buffer_of_its_upload_and_can_use_it_again() {
    let (tap, upstream) = Tap::with_upstream("");
    let long = post(CHAT, "", &json!({"model": "m", "user": "a".repeat(200_000)}).to_string());
    let before = kib(&tap, "RssAnon:");
    let mut exchanges = Vec::new();
    for _ in 0..200 {
        let mut client = tap.connect().await;
        let ((), (server, _)) = tokio::join!(client.send(&long), upstream.request());
        exchanges.push((client, server));
    }
    // With the buffer, each takes over 70 KiB.
    let is_small = async || (kib(&tap, "RssAnon:") < before + 200 * 56).then_some(());
    eventually("the memory to fall", is_small).await;

    let (client, server) = &mut exchanges[0];
    server.send(answer()).await;
    client.message().await;
    let ((), request) = tokio::join!(client.send(&long), server.message());
    assert!(long.as_bytes().ends_with(&request.body) && request.body.len() > 200_000);
}

#[tokio::test]
async fn a_30_mb_prompt_is_read_to_its_end_in_little_memory() {
    let tap = Tap::start(Upstream::healthy());
    let before = warm_peak(&tap).await;
    let body =
        format!(r#"{{"prompt":"{}","stream":true,"model":"last"}}"#, "word ".repeat(6_000_000));
    assert_eq!(tap.ask(post("/v1/completions", "", &body)).await.status(), 200);
    tap.logs(json!({"model": "last", "outcome": "completed"})).await;
    assert_grew_little(&tap, before);
}

#[tokio::test]
async fn forty_mb_of_embeddings_are_read_to_their_usage_in_little_memory() {
    let item = format!(r#"{{"embedding":[{}0]}}"#, "-0.0123456789012345,".repeat(2000));
    let body =
        format!(r#"{{"data":[{}],"usage":{{"prompt_tokens":1234}}}}"#, vec![item; 1000].join(","));
    let length = body.len();
    let reply = move |request: Message| match request.first_line().contains(CHAT) {
        true => answer(),
        false => response(200, "Content-Type: application/json\r\n", &body),
    };
    let tap = Tap::start(Upstream::new().serving(reply));
    let before = warm_peak(&tap).await;
    assert_eq!(tap.ask(post("/v1/embeddings", "", r#"{"input":"a"}"#)).await.body.len(), length);
    tap.logs(json!({"outcome": "completed", "input_tokens": 1234})).await;
    assert_grew_little(&tap, before);
}

#[tokio::test]
async fn a_compression_bomb_passes_both_ways_and_is_not_inflated_to_its_end() {
    let (tap, upstream) = Tap::with_upstream("");
    let (mut client, mut server) = tap.streaming(&upstream).await;
    server.finish_stream(&mut client).await;
    tap.logs(json!({})).await;
    let (before, bomb) = (peak_mib(&tap), bomb());
    let headers = "Content-Type: application/json\r\nContent-Encoding: gzip\r\n";
    client.send(post_head(CHAT, headers, bomb.len())).await;
    let ((), (mut server, request)) = tokio::join!(client.send(&bomb), upstream.request());
    server
        .send(format!("HTTP/1.1 200 OK\r\n{headers}Content-Length: {}\r\n\r\n", bomb.len()))
        .await;
    let ((), response) = tokio::join!(server.send(&bomb), client.message());
    assert!(request.body == bomb && response.body == bomb);
    tap.logs(json!({"outcome": "unreadable", "error": "inflation_limit"})).await;
    tap.shows("meter_faults_total reason=inflation_limit", 2).await;
    assert_grew_little(&tap, before);
}

/// The start of a JSON string of a gigabyte. A block that refers only to its like can be repeated.
fn bomb() -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::default());
    let mut deflate = |bytes: &[u8]| {
        encoder.write_all(bytes).unwrap();
        encoder.flush().unwrap();
        std::mem::take(encoder.get_mut())
    };
    let block = vec![b'x'; 1 << 20];
    [deflate(br#"{"text":""#), deflate(&block), deflate(&block).repeat(1000)].concat()
}

async fn warm_peak(tap: &Tap) -> u64 {
    tap.ask(chat()).await;
    tap.logs(json!({})).await;
    peak_mib(tap)
}

fn assert_grew_little(tap: &Tap, before: u64) {
    let after = peak_mib(tap);
    assert!(after < before + 8, "from {before} to {after} MiB");
}

fn peak_mib(tap: &Tap) -> u64 {
    kib(tap, "VmHWM:") >> 10
}

fn kib(tap: &Tap, field: &str) -> u64 {
    let status =
        fs::read_to_string(format!("/proc/{}/status", tap.pid().as_raw_nonzero())).unwrap();
    status.split(field).nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
}
