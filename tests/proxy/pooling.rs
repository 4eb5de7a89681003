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

#[tokio::test]
async fn a_connection_is_not_used_beyond_the_upstreams_keep_alive_timeout() {
    let (tap, upstream) = Tap::with_upstream("");
    let (mut client, mut server) = tap.waiting(&upstream).await;
    server.send(response(200, "Keep-Alive: timeout=1\r\n", "")).await;
    client.message().await;
    pause(600).await;
    client.send(chat()).await;
    assert!(!server.has_more().await);
    upstream.request().await;
}

#[tokio::test]
async fn a_connection_whose_response_ended_in_a_pause_of_the_tap_has_aged_by_that_pause() {
    let (tap, upstream) = Tap::with_upstream("");
    let (mut client, mut server) = tap.waiting(&upstream).await;
    tap.signal(Signal::STOP);
    pause(100).await;
    server.send(response(200, "Keep-Alive: timeout=1\r\n", "")).await;
    pause(1000).await;
    tap.signal(Signal::CONT);
    client.message().await;
    client.send(chat()).await;
    assert!(!server.has_more().await);
    upstream.request().await;
}

#[tokio::test]
async fn a_reload_keeps_a_connection_until_the_upstreams_certificates_change() {
    let authority = Authority::new("ca");
    let port = Upstream::with_tls(authority.issue("localhost").acceptor(&["h2"], None));
    let mut upstream = Http2Upstream::on(port);
    let setup = Setup::new(format!("{upstream}ca_file = 'ca.pem'"));
    let tap = setup.file("ca.pem", authority.pem()).start();
    // An open stream keeps its connection from growing old, however slow the machine is.
    let _open = (tap.send(chat()).await, upstream.call().await);
    tap.reload("success").await;
    let _client = tap.send(chat()).await;
    assert_eq!(upstream.call().await.connection, 0);

    tap.write("ca.pem", authority.pem() + &Authority::new("another").pem());
    tap.reload("success").await;
    let _client = tap.send(chat()).await;
    assert_eq!(upstream.call().await.connection, 1);
}

#[tokio::test]
async fn a_response_head_may_be_large_and_have_many_headers() {
    let (tap, upstream) = Tap::with_upstream("");
    let one = format!("X-Large: {}\r\n", "a".repeat(130 << 10));
    let many = (0..1000).map(|index| format!("X-{index}: a\r\n")).collect();
    for headers in [one, many] {
        let (mut client, mut server) = tap.waiting(&upstream).await;
        server.send(response(200, &format!("{headers}Connection: close\r\n"), "ok")).await;
        let answer = client.message().await;
        assert!(answer.text() == "ok" && answer.head.len() > headers.len());
    }
}

/// The two ends of an exchange that has ended, and left both connections open.
async fn pooled(tap: &Tap, upstream: &Upstream) -> (Peer, Peer) {
    let (mut client, mut server) = tap.waiting(upstream).await;
    server.send(answer()).await;
    assert_eq!(client.message().await.status(), 200);
    (client, server)
}

#[tokio::test]
async fn the_socket_of_a_relayed_stream_is_used_again_unless_its_upstream_closes_or_speaks() {
    let (tap, upstream) = Tap::with_upstream("");
    let stream = STREAM_HEAD.replace("Connection: close\r\n", "") + &chunk(FINISH) + LAST_CHUNK;
    for last_words in [String::new(), response(408, "", "")] {
        let (mut client, mut server) = tap.waiting(&upstream).await;
        server.send(&stream).await;
        client.message().await;
        client.send(chat()).await;
        // On a slow machine the socket may have grown too old.
        if !server.has_more().await {
            server = upstream.accept().await;
        }
        server.message().await;
        server.send(&stream).await;
        assert_eq!(client.message().await.text(), FINISH);
        match last_words.is_empty() {
            true => server.stop_sending().await,
            false => server.send(last_words).await,
        }
        assert_eq!(server.rest().await, "");
    }
}

#[tokio::test]
async fn a_client_is_served_again_after_a_rest_wherever_that_finds_its_next_request() {
    let tap = Tap::start(Upstream::new().serving(|request| response(200, "", request.text())));
    let mut client = tap.connect().await;
    let next = post("/echo", "", "next");
    for (body, sent) in [("a".into(), 0), ("a".into(), 9), ("a".repeat(200_000), 9)] {
        assert!(client.ask(post("/echo", "", &body) + &next[..sent]).await.text() == body);
        pause(700).await;
        assert_eq!(client.ask(&next[sent..]).await.text(), "next");
    }
}
