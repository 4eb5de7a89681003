//! A client that leaves frees the upstream, however silent that is.

use crate::support::*;

#[tokio::test]
async fn at_each_point_of_the_answer_also_after_a_stray_crlf_or_a_pipelined_request() {
    let (tap, upstream) = Tap::with_upstream("");
    for extra in ["", "\r\n", GET] {
        for (sent, outcome, verdict) in [
            (None, "abandoned", "excluded"),
            (Some(": ping\n\n"), "abandoned", "excluded"),
            (Some(TOKEN), "cancelled", "excluded"),
            (Some(FINISH), "completed", "good"),
        ] {
            let mut client = tap.send(chat() + extra).await;
            let (mut server, _) = upstream.request().await;
            if let Some(sent) = sent {
                server.send(STREAM_HEAD.to_owned() + &chunk(sent)).await;
                client.head().await;
                client.expect_chunks(sent).await;
            }
            drop(client);
            assert_eq!(server.rest().await, "");
            tap.logs(json!({"outcome": outcome, "verdict": verdict, "error": null})).await;
        }
    }
    tap.shows("connections_open", 0).await;
    assert_eq!(upstream.connections(), 12);
}

#[tokio::test]
async fn within_its_head() {
    let (tap, _upstream) = Tap::with_upstream("");
    let clients = [tap.send("").await, tap.send("P").await, tap.send(&chat()[..40]).await];
    tap.shows("connections_open", 3).await;
    drop(clients);
    assert_eq!(tap.shows("connections_open", 0).await.sum("requests_started_total"), 0.0);
}

#[tokio::test]
async fn within_its_upload() {
    let (tap, upstream) = Tap::with_upstream("");
    let client = tap.send(post_head(CHAT, "", 1000) + PROMPT).await;
    let mut server = upstream.accept().await;
    server.head().await;
    server.expect(PROMPT).await;
    drop(client);
    assert_eq!(server.rest().await, "");
    tap.logs(json!({"model": "m", "outcome": "abandoned", "verdict": "excluded"})).await;
    assert!(!tap.scrape().await.0.contains("tokentap_http_responses_total{"));
}

#[tokio::test]
async fn while_the_proxy_is_still_connecting() {
    let (tap, upstream) = Tap::stuck_connecting("off", "");
    let client = tap.send(chat()).await;
    let mut server = upstream.accept().await;
    drop(client);
    server.rest().await;
    tap.logs(json!({"model": "m", "outcome": "abandoned", "verdict": "excluded"})).await;
}

#[tokio::test]
async fn with_a_backlog_that_it_never_read() {
    let (tap, upstream) = Tap::with_upstream("");
    let (client, mut server) = tap.streaming(&upstream).await;
    server.fill(&chunk(&format!(": {}\n\n", "x".repeat(60_000)))).await;
    drop(client);
    assert_eq!(server.rest().await, "");
    tap.logs(json!({"outcome": "cancelled", "verdict": "excluded"})).await;
}
