//! Upstreams that answer, fail or hang before the upload has ended.

use crate::support::*;

const CLASS: &str = "[[slo]]\nname = 'large'\nmatch = { model = 'm' }\npreset = 'offline'\n";

#[tokio::test]
async fn a_refusal_reaches_a_client_that_reads_only_after_its_whole_upload() {
    let (tap, upstream) = Tap::with_upstream("");
    let upload = " ".repeat(12 << 20);
    for (headers, closes) in [("", true), ("Connection: close\r\n", true), ("", false)] {
        let mut client = tap.send(post_head("/v1/files", headers, upload.len())).await;
        let refusing = async {
            let mut server = upstream.accept().await;
            server.head().await;
            server.take(1).await;
            server.send(response(413, "", "too large")).await;
            (!closes).then_some(server)
        };
        let _server = tokio::join!(client.send(&upload), refusing);
        let refusal = client.message().await;
        assert_eq!((refusal.status(), refusal.text()), (413, "too large"));
    }
}

#[tokio::test]
async fn a_refusal_in_place_of_100_continue_needs_no_upload() {
    let (tap, upstream) = Tap::with_upstream("");
    let mut client = tap.send(post_head("/v1/files", "Expect: 100-continue\r\n", 1000)).await;
    let mut server = upstream.accept().await;
    server.head().await;
    server.send(response(401, "", "who?")).await;
    let mut answer = client.message().await;
    if answer.status() == 100 {
        answer = client.message().await;
    }
    assert_eq!((answer.status(), answer.text()), (401, "who?"));
}

#[tokio::test]
async fn an_upload_goes_on_beside_its_answer() {
    let (tap, upstream) = Tap::with_upstream("");
    let rest = " ".repeat(4 << 20);
    let mut client = tap.send(post_head(CHAT, "", PROMPT.len() + rest.len()) + PROMPT).await;
    let mut server = upstream.accept().await;
    server.head().await;
    server.expect(PROMPT).await;
    server.begin_stream(&mut client).await;
    tokio::join!(client.send(&rest), server.expect(&rest));
    server.finish_stream(&mut client).await;
    tap.logs(json!({"model": "m", "outcome": "completed"})).await;
}

#[tokio::test]
async fn an_upload_goes_on_while_its_client_reads_none_of_the_answer() {
    let (tap, upstream) = Tap::with_upstream("");
    let bulk = " ".repeat(24 << 20);
    let mut client = tap.send(post_head("/v1/files", "", bulk.len())).await;
    let mut server = upstream.accept().await;
    server.head().await;
    // The answer fills every buffer on its way before the upload begins.
    let answer = server.send(response(200, "", &bulk));
    assert!(tokio::time::timeout(std::time::Duration::from_millis(500), answer).await.is_err());
    tokio::join!(client.send(&bulk), server.expect(&bulk));
}

#[tokio::test]
async fn the_rest_of_an_answered_upload_is_never_read_as_a_request() {
    let (tap, upstream) = Tap::with_upstream("");
    let mut client = tap.send(post_head(CHAT, "", GET.len())).await;
    let mut server = upstream.accept().await;
    server.head().await;
    server.send(response(401, "", "")).await;
    assert_eq!(client.message().await.status(), 401);
    assert_eq!(server.rest().await, "");
    tap.logs(json!({"outcome": "client_error", "model": "unknown"})).await;
    client.send(GET).await;
    let _next = tap.send(post("/next", "", "")).await;
    assert_eq!(upstream.request().await.1.first_line(), "POST /next HTTP/1.1");
}

#[tokio::test]
async fn an_outage_burns_the_budget_of_the_class_that_it_hurts() {
    let down = Down::new();
    let tap = Tap::start(format!("{down}{CLASS}"));
    let body = format!(r#"{{"prompt":"{}","stream":true,"model":"m"}}"#, "x".repeat(50_000));
    assert_eq!(tap.ask(post(CHAT, "", &body)).await.status(), 502);
    tap.logs(json!({"model": "m", "slo": "large", "streamed": true, "outcome": "unreachable"}))
        .await;
    tap.shows("slo_class_verdicts_total slo=large verdict=failed", 1).await;
}

#[tokio::test]
async fn the_502_does_not_wait_for_an_upload_that_never_ends() {
    let down = Down::new();
    let tap = Tap::start(format!("{down}{CLASS}"));
    let mut client = tap.send(endless_upload()).await;
    assert_eq!(client.message().await.status(), 502);
    tap.logs(json!({"slo": "large", "outcome": "unreachable"})).await;
}

#[tokio::test]
async fn an_upload_that_is_never_taken_is_the_servers_miss_in_the_class_without_a_model() {
    let (tap, upstream) =
        Tap::with_upstream(&format!("{CLASS}[[slo]]\nname = 'any'\nttft = '300ms'"));
    let mut client = tap.send(post_head(CHAT, "", 1 << 40) + r#"{"prompt":""#).await;
    let _server = upstream.accept().await;
    let missed = async || {
        client.fill("x").await;
        let scrape = tap.scrape().await;
        (scrape.sum("slo_class_verdicts_total slo=any verdict=slow_start") == 1.0).then_some(scrape)
    };
    assert_eq!(eventually("the miss", missed).await.sum("requests_in_flight"), 1.0);
}
