//! Timeouts on the upstream, and `[limits]` on clients.

use std::time::Instant;

use crate::support::*;

#[tokio::test]
async fn connect_timeout_covers_the_tls_handshake() {
    let (tap, _upstream) = Tap::stuck_connecting("200ms", "");
    assert_eq!(tap.ask(chat()).await.failure(), (504, "connect_timeout".into()));
    let record = tap.logs(json!({"model": "m", "outcome": "timeout", "verdict": "failed"})).await;
    assert!(record["elapsed_seconds"].as_f64() >= Some(0.2));
}

#[tokio::test]
async fn head_timeout_ends_a_request_whether_or_not_its_upload_was_taken() {
    let (tap, _upstream) = Tap::with_upstream("head_timeout = '400ms'");
    for (request, is_endless) in [(chat(), false), (endless_upload(), true)] {
        let mut client = tap.send(request).await;
        if is_endless {
            client.send("x".repeat(12 << 20)).await;
        }
        assert_eq!(client.message().await.failure(), (504, "head_timeout".into()));
        drop(client);
        let record = tap.logs(json!({"outcome": "timeout", "status": 504})).await;
        assert!(record["elapsed_seconds"].as_f64() >= Some(0.4));
    }
}

#[tokio::test]
async fn silence_timeout_runs_from_the_last_byte_and_breaks_the_body() {
    let (tap, upstream) = Tap::with_upstream("silence_timeout = '300ms'");
    let (mut client, mut server) = tap.waiting(&upstream).await;
    pause(600).await;
    let began = Instant::now();
    server.begin_stream(&mut client).await;
    assert_eq!((client.rest().await, server.rest().await), Default::default());
    assert!(began.elapsed().as_millis() >= 300);
    tap.logs(json!({"outcome": "timeout", "error": "silence_timeout", "status": 200})).await;
}

#[tokio::test]
async fn head_size_is_the_limit_below_and_above_the_default() {
    let upstream = Upstream::healthy();
    for kib in [8, 128] {
        let tap = Tap::start(format!("{upstream}[limits]\nhead_size = '{kib}KiB'"));
        let padding = |bytes: usize| format!("X-Pad: {}\r\n", "x".repeat(bytes));
        assert_eq!(tap.ask(chat_with("m", &padding((kib << 10) - 200))).await.status(), 200);
        for bytes in [kib << 10, 4 << 20] {
            assert_eq!(tap.ask(chat_with("m", &padding(bytes))).await.status(), 431);
        }
        let client = Http2Client::over(tap.connect().await).await;
        for bytes in [kib << 10, 250 << 10] {
            let (response, _upload) = client.open(&[("x-pad", &"x".repeat(bytes))]).await;
            assert_eq!(soon("a head", response).await.unwrap().status(), 431);
        }
        assert_eq!(soon("a head", client.chat().await).await.unwrap().status(), 200);
    }
}

#[tokio::test]
async fn beyond_max_connections_a_request_is_rejected_and_counted_and_the_others_go_on() {
    let (tap, upstream) = Tap::with_upstream("[limits]\nmax_connections = 1");
    let (mut client, mut server) = tap.streaming(&upstream).await;
    let mut refused = tap.connect().await;
    assert_eq!(refused.ask(chat()).await.failure(), (503, "too_many_requests_open".into()));
    assert_eq!(refused.rest().await, "");
    tap.logs(json!({"outcome": "rejected", "verdict": "failed", "status": 503, "model": "m"}))
        .await;
    assert_eq!(tap.connect().await.rest().await, "");
    assert_eq!(tap.scrape().await.sum("connections_refused_total"), 2.0);

    server.finish_stream(&mut client).await;
    drop(client);
    tap.shows("connections_open", 0).await;
    tap.streaming(&upstream).await;
}

#[tokio::test]
async fn client_timeout_ends_each_kind_of_stuck_client_and_none_that_waits_for_the_server() {
    let (tap, upstream) = Tap::with_upstream("[limits]\nclient_timeout = '1s'");
    let (mut patient, mut slow_server) = tap.streaming(&upstream).await;
    let (mut idle, mut server) = tap.streaming(&upstream).await;
    server.finish_stream(&mut idle).await;
    tap.logs(json!({"outcome": "completed"})).await;
    let (uploading, starved) = (tap.send(endless_upload()).await, upstream.accept().await);
    let (_not_reading, mut flooding) = tap.streaming(&upstream).await;
    flooding.fill(&chunk(&format!(": {}\n\n", "x".repeat(60_000)))).await;

    let (began, mut dribbling) = (Instant::now(), tap.send("GET /").await);
    eventually("the end of a slow head", async || dribbling.try_send("x").await.err()).await;
    assert!(began.elapsed().as_secs() >= 1);
    for mut ended in [idle, uploading, starved, flooding] {
        ended.rest().await;
    }
    for _ in 0..2 {
        tap.logs(json!({"error": "client_timeout", "verdict": "excluded"})).await;
    }
    slow_server.finish_stream(&mut patient).await;
}

#[tokio::test]
async fn idle_connections_cannot_lock_a_probe_out_of_the_admin_port() {
    let (tap, _upstream) = Tap::with_upstream("");
    let mut idle = Vec::new();
    for _ in 0..100 {
        idle.push(Peer::connect(tap.admin).await);
    }
    assert_eq!(idle[0].rest().await, "");
    assert_eq!(tap.admin("/readyz").await.status(), 200);
    assert_eq!(Peer::connect(tap.admin).await.ask(chat()).await.status(), 405);
}
