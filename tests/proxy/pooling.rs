//! Upstream connections are used again while that is safe, and a request never is.

use crate::support::*;

#[tokio::test]
async fn clients_share_the_upstreams_connections() {
    let upstream = Upstream::healthy();
    let tap = Tap::start(&upstream);
    for _ in 0..30 {
        assert_eq!(tap.ask(chat()).await.status(), 200);
    }
    assert!(upstream.connections() < 10, "{} connections", upstream.connections());
}

#[tokio::test]
async fn an_idle_connection_is_closed_by_the_proxy() {
    let (tap, upstream) = Tap::with_upstream("");
    let (_client, mut server) = pooled(&tap, &upstream).await;
    assert_eq!(server.rest().await, "");
}

#[tokio::test]
async fn a_connection_that_the_upstream_closed_or_spoke_on_while_idle_is_not_used() {
    let (tap, upstream) = Tap::with_upstream("");
    for last_words in [String::new(), response(408, "", "")] {
        let (mut client, mut server) = pooled(&tap, &upstream).await;
        match last_words.is_empty() {
            true => server.stop_sending().await,
            false => server.send(last_words).await,
        }
        assert_eq!(server.rest().await, "");
        client.send(chat()).await;
        upstream.request().await.0.begin_stream(&mut client).await;
    }
}

#[tokio::test]
async fn a_connection_is_not_used_after_a_stream_from_llama_cpp_which_is_about_to_close_it() {
    let (tap, upstream) = Tap::with_upstream("");
    let (mut client, mut server) = tap.waiting(&upstream).await;
    let head = "HTTP/1.1 200 OK\r\nServer: llama.cpp\r\nKeep-Alive: timeout=5, max=100\r\n\
                Transfer-Encoding: chunked\r\n\r\n";
    server.send(format!("{head}{}{}", chunk("data: [DONE]\n\n"), chunk(""))).await;
    assert_eq!(client.message().await.status(), 200);
    client.send(chat()).await;
    assert!(!server.has_more().await);
    upstream.request().await.0.begin_stream(&mut client).await;
}

#[tokio::test]
async fn bytes_beyond_a_response_never_answer_the_next_request() {
    let upstream =
        Upstream::new().serving(|_| response(200, "", "yours") + &response(200, "", "another's"));
    let tap = Tap::start(upstream);
    for _ in 0..5 {
        assert_eq!(tap.ask(GET).await.text(), "yours");
    }
}

#[tokio::test]
async fn a_request_lost_on_a_pooled_connection_is_not_sent_again_even_if_it_is_a_get() {
    let (tap, upstream) = Tap::with_upstream("");
    for request in [chat(), GET.into()] {
        let (mut client, mut server) = pooled(&tap, &upstream).await;
        client.send(&request).await;
        if !server.has_more().await {
            server = upstream.accept().await;
        }
        server.message().await;
        drop(server);
        assert_eq!(client.message().await.failure(), (502, "closed_before_head".into()));
    }
    let _client = tap.send(post("/next", "", "")).await;
    assert_eq!(upstream.request().await.1.first_line(), "POST /next HTTP/1.1");
}

/// The two ends of an exchange that has ended, and left both connections open.
async fn pooled(tap: &Tap, upstream: &Upstream) -> (Peer, Peer) {
    let (mut client, mut server) = tap.waiting(upstream).await;
    server.send(answer()).await;
    assert_eq!(client.message().await.status(), 200);
    (client, server)
}
