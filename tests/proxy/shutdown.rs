//! The three stages of `[shutdown]`.

use std::time::Instant;

use crate::support::*;

#[tokio::test]
async fn during_the_delay_it_is_not_ready_and_still_accepts() {
    let (mut tap, upstream) =
        Tap::with_upstream("[shutdown]\ndelay = '1h'\ndrain = '1h'\nlinger = '1h'");
    tap.signal(Signal::TERM);
    eventually("/readyz to fail", async || {
        (tap.admin("/readyz").await.status() == 503).then_some(())
    })
    .await;
    let _open = tap.streaming(&upstream).await;

    // A second signal skips all three.
    tap.signal(Signal::INT);
    tap.exits().await;
    tap.logs(json!({"outcome": "shutdown"})).await;
}

#[tokio::test]
async fn the_drain_closes_what_is_idle_and_lasts_as_long_as_a_request_is_open() {
    let (mut tap, upstream) = Tap::with_upstream("[shutdown]\ndrain = '1h'");
    let mut silent = tap.connect().await;
    let (mut idle, mut server) = tap.streaming(&upstream).await;
    server.finish_stream(&mut idle).await;
    let (mut client, mut server) = tap.streaming(&upstream).await;
    let (mut waiting, mut slow_server) = tap.waiting(&upstream).await;
    tap.signal(Signal::INT);
    tap.stops_listening().await;
    assert_eq!((idle.rest().await, silent.rest().await), Default::default());

    server.finish_stream(&mut client).await;
    assert_eq!(client.rest().await, "");
    slow_server.send(answer()).await;
    assert_eq!(waiting.message().await.header("connection"), Some("close"));
    tap.exits().await;
    for _ in 0..3 {
        tap.logs(json!({"outcome": "completed"})).await;
    }
}

#[tokio::test]
async fn the_deadline_cuts_every_kind_of_request_and_the_linger_shows_it() {
    let upstream = Upstream::new();
    let mut tap =
        Tap::start(format!("threads = 2\n{upstream}[shutdown]\ndrain = '300ms'\nlinger = '1h'"));
    let (mut streaming, _server) = tap.streaming(&upstream).await;
    let _waiting = tap.waiting(&upstream).await;
    let _uploading = (tap.send(endless_upload()).await, upstream.accept().await);
    let (_not_reading, mut flooding) = tap.streaming(&upstream).await;
    flooding.fill(&chunk(&format!(": {}\n\n", "x".repeat(60_000)))).await;

    let began = Instant::now();
    tap.signal(Signal::TERM);
    assert_eq!(streaming.rest().await, "");
    assert!(began.elapsed().as_millis() >= 300);
    for _ in 0..4 {
        tap.logs(json!({"outcome": "shutdown", "verdict": "failed"})).await;
    }
    let scrape = tap.shows("requests_total outcome=shutdown", 4).await;
    assert_eq!(scrape.sum("requests_in_flight"), 0.0);
    tap.shows("event_loop_lag_seconds", 0).await;
    tap.stop().await;
}

#[tokio::test]
async fn a_request_that_is_cut_before_its_head_gets_a_503() {
    let (mut tap, upstream) = Tap::with_upstream("[shutdown]\ndrain = '0s'");
    let (mut client, _server) = tap.waiting(&upstream).await;
    tap.stop().await;
    assert_eq!(client.message().await.failure(), (503, "drain_deadline".into()));
}

#[tokio::test]
async fn left_alone_it_takes_the_delay_and_the_linger_and_exits() {
    let (mut tap, _upstream) =
        Tap::with_upstream("[shutdown]\ndelay = '200ms'\ndrain = '1h'\nlinger = '200ms'");
    let began = Instant::now();
    tap.stop().await;
    assert!(began.elapsed().as_millis() >= 400);
}
