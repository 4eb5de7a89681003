//! A body that breaks upstream reaches the client with every byte, and then breaks there too.

use crate::support::*;

#[tokio::test]
async fn a_stream_gets_no_last_chunk() {
    let (tap, upstream) = Tap::with_upstream("");
    for (body, end) in [("", ""), (TOKEN, ""), (TOKEN, "no size\r\n")] {
        let (mut client, mut server) = tap.waiting(&upstream).await;
        let chunks = if body.is_empty() { String::new() } else { chunk(body) };
        server.send([STREAM_HEAD, &chunks, end].concat()).await;
        drop(server);
        assert_eq!(client.head().await.status(), 200);
        client.expect_chunks(body).await;
        assert_eq!(client.rest().await, "");
        tap.logs(json!({"outcome": "truncated", "verdict": "failed", "error": "body_broken"}))
            .await;
    }
}

#[tokio::test]
async fn a_slow_client_gets_all_that_was_on_its_way() {
    let (tap, upstream) = Tap::with_upstream("");
    let mut client = tap.send(GET).await;
    let (mut server, _) = upstream.request().await;
    server.send("HTTP/1.1 200 OK\r\nContent-Length: 1000000000\r\n\r\n").await;
    let mut left = server.fill("x").await;
    drop(server);
    client.head().await;
    while left > 0 {
        left -= client.take(left.min(64 << 10)).await.len();
        pause(1).await;
    }
    assert_eq!(client.rest().await, "");
}

#[tokio::test]
async fn an_http2_client_gets_what_waited_for_its_window_and_then_a_reset() {
    let (tap, upstream) = Tap::with_upstream("");
    let client = Http2Client::over(tap.connect().await).await;
    // Nothing, within the window, and so little beyond it that the proxy sees the break first.
    for body in [String::new(), TOKEN.into(), TOKEN.repeat(66_000 / TOKEN.len())] {
        let response = client.chat().await;
        let chunks = if body.is_empty() { String::new() } else { chunk(&body) };
        upstream.request().await.0.send(STREAM_HEAD.to_owned() + &chunks).await;
        let mut response = soon("a head", response).await.unwrap();
        pause(100).await;
        let (received, end) = read_all(response.body_mut()).await;
        assert!(received == body, "{} of {} bytes", received.len(), body.len());
        assert!(end.unwrap_err().is_reset());
        tap.logs(json!({"outcome": "truncated"})).await;
    }
}

#[tokio::test]
async fn a_client_that_is_still_uploading_gets_them_too() {
    let (tap, upstream) = Tap::with_upstream("");
    let mut client = tap.send(endless_upload()).await;
    let mut server = upstream.accept().await;
    server.head().await;
    client.fill("x").await;
    server.send([STREAM_HEAD, &chunk(TOKEN), "no size\r\n"].concat()).await;
    client.send("x".repeat(8 << 20)).await;
    client.head().await;
    client.expect_chunks(TOKEN).await;
    assert_eq!(client.rest().await, "");
}
