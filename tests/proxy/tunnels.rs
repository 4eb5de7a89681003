//! Upgrades become tunnels.

use crate::support::*;

const OFFER: &str = "GET /v1/realtime HTTP/1.1\r\nHost: tap\r\nConnection: keep-alive, Upgrade\r\n\
    Upgrade: websocket\r\nSec-WebSocket-Key: a2V5\r\n\r\n";
const SWITCH: &str =
    "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n";

/// Each side has sent bytes right behind its head.
async fn tunnel(tap: &Tap, upstream: &Upstream) -> (Peer, Peer) {
    let mut client = tap.send(format!("{OFFER}early up")).await;
    let (mut server, offer) = upstream.request().await;
    let fields =
        ["connection", "upgrade", "sec-websocket-key"].map(|name| offer.header(name).unwrap());
    assert_eq!(fields, ["Upgrade", "websocket", "a2V5"]);
    server.send(format!("{SWITCH}early down")).await;
    let switch = client.head().await;
    assert_eq!(
        (switch.status(), switch.fields()),
        (101, vec!["Connection: Upgrade", "Upgrade: websocket"])
    );
    client.expect("early down").await;
    server.expect("early up").await;
    (client, server)
}

#[tokio::test]
async fn either_side_can_stop_sending_and_still_receive() {
    let (tap, upstream) = Tap::with_upstream("");
    let (to_upstream, to_client) = (tunnel(&tap, &upstream).await, tunnel(&tap, &upstream).await);
    for (mut first, mut second) in [to_upstream, (to_client.1, to_client.0)] {
        first.stop_sending().await;
        assert_eq!(second.rest().await, "");
        pause(300).await;
        second.send("last words").await;
        drop(second);
        assert_eq!(first.rest().await, "last words");
    }
    let scrape = tap.shows("connections_open", 0).await;
    assert_eq!(scrape.sum("http_responses_total code=101"), 2.0);
    assert_eq!(scrape.sum("requests_started_total"), 0.0);
}

#[tokio::test]
async fn the_last_words_of_a_side_that_has_reset_reach_one_that_is_still_sending() {
    let (tap, upstream) = Tap::with_upstream("");
    let (from_client, from_server) = (tunnel(&tap, &upstream).await, tunnel(&tap, &upstream).await);
    let words = "last words ".repeat(3000);
    for (mut leaving, mut staying) in [from_client, (from_server.1, from_server.0)] {
        // To close with bytes unread is to reset.
        staying.send("x".repeat(100 << 10)).await;
        assert!(leaving.has_more().await);
        tap.signal(Signal::STOP);
        pause(100).await;
        staying.send("more").await;
        leaving.send(&words).await;
        drop(leaving);
        tap.signal(Signal::CONT);
        assert!(staying.rest().await == words);
    }
    tap.shows("connections_open", 0).await;
}

#[tokio::test]
async fn a_quiet_tunnel_outlives_the_limits_on_requests() {
    let (tap, upstream) =
        Tap::with_upstream("silence_timeout = '100ms'\n[limits]\nclient_timeout = '1s'");
    let (mut client, mut server) = tunnel(&tap, &upstream).await;
    tap.connect().await.rest().await;
    pause(800).await;
    client.send("still here").await;
    server.expect("still here").await;
}

#[tokio::test]
async fn a_declined_upgrade_leaves_the_connection_metered() {
    let tap = Tap::start(Upstream::healthy());
    let mut client = tap.connect().await;
    assert_eq!(client.ask(OFFER).await.status(), 200);
    client.ask(chat()).await;
    tap.logs(json!({"outcome": "completed"})).await;
}

#[tokio::test]
async fn an_offer_of_h2c_is_not_passed_on() {
    let (tap, upstream) = Tap::with_upstream("");
    let offer =
        "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n";
    let mut client = tap.send(chat_with("m", offer)).await;
    let (mut server, request) = upstream.request().await;
    assert_eq!(request.fields().len(), 2, "{}", request.head);
    server.begin_stream(&mut client).await;
}

#[tokio::test]
async fn a_tunnel_works_through_the_drain() {
    let (mut tap, upstream) = Tap::with_upstream("[shutdown]\ndrain = '1h'");
    let (mut client, mut server) = tunnel(&tap, &upstream).await;
    tap.signal(Signal::TERM);
    tap.stops_listening().await;
    pause(300).await;
    server.send("still here").await;
    client.expect("still here").await;
    drop((client, server));
    tap.exits().await;
}

#[tokio::test]
async fn a_tunnel_is_cut_at_the_drains_deadline() {
    let (mut tap, upstream) = Tap::with_upstream("[shutdown]\ndrain = '100ms'");
    let (mut client, _server) = tunnel(&tap, &upstream).await;
    tap.stop().await;
    assert_eq!(client.rest().await, "");
}

#[tokio::test]
async fn a_tunnel_gives_up_its_place_when_its_client_has_closed_though_the_upstream_stays() {
    let (tap, upstream) = Tap::with_upstream("");
    let (mut client, mut server) = tunnel(&tap, &upstream).await;
    client.send("goodbye").await;
    drop(client);
    assert_eq!(server.rest().await, "goodbye");
    tap.shows("connections_open", 0).await;
}

#[tokio::test]
async fn a_tunnel_whose_upstream_has_closed_is_an_idle_connection() {
    let (tap, upstream) = Tap::with_upstream("[limits]\nclient_timeout = '1s'");
    let (mut client, server) = tunnel(&tap, &upstream).await;
    drop(server);
    assert_eq!(client.rest().await, "");
    tap.shows("connections_open", 0).await;
}
