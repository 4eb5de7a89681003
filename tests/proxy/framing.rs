//! Where one HTTP/1 message ends and the next begins.

use crate::support::*;

const CHUNKED_POST: &str =
    "POST /v1/chat/completions HTTP/1.1\r\nHost: tap\r\nTransfer-Encoding: chunked\r\n";

#[tokio::test]
async fn trailers_pass_both_ways() {
    let (tap, upstream) = Tap::with_upstream("");
    let with_trailer =
        |body: &str| format!("Trailer: x-sum\r\n\r\n{}0\r\nx-sum: 1\r\n\r\n", chunk(body));
    let mut client =
        tap.send(format!("{CHUNKED_POST}TE: trailers\r\n{}", with_trailer(PROMPT))).await;
    let (mut server, request) = upstream.request().await;
    assert_eq!((request.text(), request.trailers.as_str()), (PROMPT, "x-sum: 1\r\n"));
    assert_eq!(request.header("te"), Some("trailers"));
    assert_eq!(request.header("connection"), Some("TE"));
    let head = STREAM_HEAD.strip_suffix("\r\n").unwrap();
    server.send(format!("{head}{}", with_trailer(FINISH))).await;
    let response = client.message().await;
    assert_eq!((response.text(), response.trailers.as_str()), (FINISH, "x-sum: 1\r\n"));
    tap.logs(json!({"model": "m", "outcome": "completed"})).await;
}

#[tokio::test]
async fn a_client_that_expects_100_continue_gets_exactly_one() {
    let (tap, upstream) = Tap::with_upstream("");
    for from_upstream in ["HTTP/1.1 100 Continue\r\n\r\n", ""] {
        let mut client = tap.send(post_head(CHAT, "Expect: 100-continue\r\n", PROMPT.len())).await;
        let mut server = upstream.accept().await;
        server.head().await;
        server.send(from_upstream).await;
        assert_eq!(client.head().await.status(), 100);
        client.send(PROMPT).await;
        server.expect(PROMPT).await;
        server.begin_stream(&mut client).await;
    }
}

#[tokio::test]
async fn an_interim_response_is_not_taken_for_the_answer() {
    let upstream =
        Upstream::new().serving(|_| format!("HTTP/1.1 102 Processing\r\n\r\n{}", answer()));
    let tap = Tap::start(upstream);
    assert_eq!(tap.ask(chat()).await.status(), 200);
    tap.logs(json!({"status": 200, "outcome": "completed"})).await;
}

#[tokio::test]
async fn head_204_and_304_have_no_body_whatever_length_they_name() {
    let reply = |request: Message| match request.first_line().split(' ').nth(1).unwrap() {
        "/sized" => "HTTP/1.1 200 OK\r\nContent-Length: 1234\r\n\r\n".into(),
        "/chunked" => "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n".into(),
        "/204" => "HTTP/1.1 204 No Content\r\n\r\n".into(),
        "/304" => "HTTP/1.1 304 Not Modified\r\nETag: \"x\"\r\n\r\n".into(),
        "/304-sized" => "HTTP/1.1 304 Not Modified\r\nContent-Length: 1234\r\n\r\n".into(),
        _ => response(200, "", "next"),
    };
    let tap = Tap::start(Upstream::new().serving(reply));
    let mut client = tap.connect().await;
    for (target, status, fields) in [
        ("HEAD /sized", 200, Some(&["Content-Length: 1234"][..])),
        ("HEAD /chunked", 200, Some(&[])),
        ("DELETE /204", 204, Some(&[])),
        ("GET /304", 304, Some(&["ETag: \"x\""])),
        ("GET /304-sized", 304, None),
    ] {
        client.send(format!("{target} HTTP/1.1\r\nHost: tap\r\n\r\n")).await;
        let head = client.head().await;
        assert_eq!(head.status(), status);
        fields.inspect(|&fields| assert_eq!(head.fields(), fields, "{target}"));
        assert_eq!(client.ask(GET).await.text(), "next");
    }
}

#[tokio::test]
async fn a_get_keeps_its_chunked_body() {
    let (tap, upstream) = Tap::with_upstream("");
    let _client = tap
        .send(format!("{}\r\n{}{LAST_CHUNK}", CHUNKED_POST.replace("POST", "GET"), chunk("body")))
        .await;
    assert_eq!(upstream.request().await.1.text(), "body");
}

#[tokio::test]
async fn an_http_1_0_client_needs_no_host_and_its_stream_ends_with_the_connection() {
    let (tap, upstream) = Tap::with_upstream("");
    let mut client =
        tap.send(chat().replace("1.1\r\nHost: tap", "1.0\r\nConnection: keep-alive")).await;
    let (mut server, request) = upstream.request().await;
    assert_eq!(request.header("host"), Some(upstream.address.to_string().as_str()));
    server.send(STREAM_HEAD.to_owned() + &chunk(TOKEN)).await;
    assert_eq!(client.head().await.header("transfer-encoding"), None);
    client.expect(TOKEN).await;
    server.send(chunk(FINISH) + LAST_CHUNK).await;
    assert_eq!(client.rest().await, FINISH);
    tap.logs(json!({"outcome": "completed"})).await;
}

#[tokio::test]
async fn a_body_that_ends_with_the_upstreams_connection_leaves_the_clients_open() {
    let (tap, upstream) = Tap::with_upstream("");
    let mut client = tap.connect().await;
    for (version, body, outcome) in
        [("1.0", FINISH, "completed"), ("1.1", TOKEN, "truncated"), ("1.1", FINISH, "completed")]
    {
        client.send(chat()).await;
        let head = format!("HTTP/{version} 200 OK\r\nContent-Type: text/event-stream\r\n\r\n");
        upstream.request().await.0.send(head + body).await;
        assert_eq!(client.message().await.text(), body);
        tap.logs(json!({"outcome": outcome})).await;
    }
}

#[tokio::test]
async fn pipelined_requests_are_answered_in_order_and_each_is_metered() {
    let echo = |request: Message| events(&format!(": {}\n\n{FINISH}", request.text()));
    let tap = Tap::start(Upstream::new().serving(echo));
    let models = ["first", "second", "third"];
    let mut client = tap.send(models.map(|model| chat_with(model, "")).join("\r\n")).await;
    for model in models {
        assert!(client.message().await.text().contains(model));
        tap.logs(json!({"model": model, "outcome": "completed"})).await;
    }
}

#[tokio::test]
async fn a_request_whose_length_could_be_read_two_ways_is_refused() {
    let upstream = Upstream::healthy();
    let tap = Tap::start(&upstream);
    for fields in [
        "Content-Length: 5\r\nContent-Length: 50",
        "Content-Length: 5, 50",
        "Content-Length: +5",
        "Content-Length: 0x5",
        "Content-Length: 99999999999999999999999",
        "Content-Length : 5",
        "Transfer-Encoding: chunked, identity",
        "Transfer-Encoding: xchunked",
        "Transfer-Encoding:\r\n chunked",
        "Transfer-Encoding: identity, chunked",
        "Transfer-Encoding: gzip\r\nTransfer-Encoding: chunked",
        "X-Fold: a\rTransfer-Encoding: chunked",
    ] {
        let status = tap
            .ask(format!("POST / HTTP/1.1\r\nHost: tap\r\n{fields}\r\n\r\n{LAST_CHUNK}"))
            .await
            .status();
        assert!(matches!(status, 400 | 431), "{status} for {fields:?}");
    }
    assert_eq!(upstream.connections(), 0);
}

#[tokio::test]
async fn a_request_reaches_the_upstream_with_one_length() {
    let (tap, upstream) = Tap::with_upstream("");
    let chunked = chunk(GET) + LAST_CHUNK;
    for (fields, body) in [
        ("Content-Length: 4\r\nTransfer-Encoding: chunked".into(), chunked.as_str()),
        ("Transfer-Encoding: chunked\r\nContent-Length: 4".into(), &chunked),
        ("Transfer-Encoding: ChUnKeD\r\nConnection: transfer-encoding".into(), &chunked),
        (format!("Content-Length: {}\r\nConnection: content-length", GET.len()), GET),
        (format!("Content-Length: {0}\r\nContent-Length: {0}", GET.len()), GET),
    ] {
        let _client =
            tap.send(format!("POST / HTTP/1.1\r\nHost: tap\r\n{fields}\r\n\r\n{body}")).await;
        let (_, request) = upstream.request().await;
        assert_eq!((request.fields().len(), request.text()), (2, GET), "{}", request.head);
    }
}

#[tokio::test]
async fn a_response_reaches_the_client_with_one_length() {
    let (tap, upstream) = Tap::with_upstream("");
    let (mut client, mut server) = tap.waiting(&upstream).await;
    let head = "HTTP/1.1 200 OK\r\nContent-Length: 2\r\nTransfer-Encoding: chunked\r\n\r\n";
    server.send([head, &chunk("whole"), LAST_CHUNK].concat()).await;
    let response = client.message().await;
    assert_eq!((response.header("content-length"), response.text()), (None, "whole"));
}

#[tokio::test]
async fn a_malformed_chunk_never_ends_the_upstreams_request() {
    let (tap, upstream) = Tap::with_upstream("");
    let mut client = tap.send(format!("{CHUNKED_POST}\r\n{}", chunk(PROMPT))).await;
    let mut server = upstream.accept().await;
    server.head().await;
    server.expect_chunks(PROMPT).await;
    client.send(format!("zz\r\n{LAST_CHUNK}{GET}")).await;
    assert_eq!(server.rest().await, "");
    assert_eq!(client.message().await.status(), 400);
    assert_eq!(client.rest().await, "");
    tap.logs(json!({"outcome": "client_error", "verdict": "excluded", "error": "upload_broken"}))
        .await;
}
