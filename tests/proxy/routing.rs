//! The configuration chooses the upstream, and no request can choose another.

use crate::support::*;

/// One that answers with its name, the request's target and its `Host`.
fn echo(name: &'static str) -> Upstream {
    Upstream::new().serving(move |request| {
        let (target, host) = (request.first_line().split(' ').nth(1), request.header("host"));
        response(200, "", &format!("{name} {} {}", target.unwrap(), host.unwrap()))
    })
}

fn table(name: &'static str, keys: &str) -> String {
    format!("{}preserve_host = true\n{keys}\n", echo(name).named(name))
}

fn get(target: &str, host: &str) -> String {
    format!("GET {target} HTTP/1.1\r\nHost: {host}\r\n\r\n")
}

#[tokio::test]
async fn the_first_match_of_host_and_prefix_wins() {
    let tap = Tap::start(
        table("both", "host = 'a.test'\npath_prefix = '/x/'")
            + &table("host", "host = '*.Test'")
            + &table("prefix", "path_prefix = '/x/'"),
    );
    let mut client = tap.connect().await;
    for (target, host, name) in [
        ("/x/1", "a.test", "both"),
        ("/x/1", "A.TEST:8400", "both"),
        ("/x", "a.test", "host"),
        ("/x/1", "b.test", "host"),
        ("/x/1?a", "[::1]:8400", "prefix"),
    ] {
        assert_eq!(client.ask(get(target, host)).await.text(), format!("{name} {target} {host}"));
    }
    assert_eq!(client.ask(get("/y?/x/", "other")).await.failure(), (502, "no_upstream".into()));
    assert_eq!(tap.scrape().await.sum("http_responses_total upstream=host"), 2.0);
    tap.shows("requests_unrouted_total", 1).await;
    tap.says("matched no upstream").await;
}

#[tokio::test]
async fn an_upstream_with_its_own_port_gets_that_ports_requests_and_no_others() {
    let facts =
        "listen = '127.0.0.1:0'\naccelerators = 8\ncost_per_hour = 2.5\ninfo = { engine = 'e' }";
    let tap = Tap::start(table("own", facts) + &table("main", ""));
    assert_eq!(tap.ask(get("/", "h")).await.text(), "main / h");
    assert_eq!(Peer::connect(tap.addresses[1]).await.ask(get("/", "h")).await.text(), "own / h");
    let scrape = tap.scrape().await;
    let facts = ["upstream_accelerators", "upstream_cost_per_hour", "upstream_info engine=e"];
    assert_eq!(facts.map(|fact| scrape.sum(&format!("{fact} upstream=own"))), [8.0, 2.5, 1.0]);
}

#[tokio::test]
async fn an_upstream_is_found_by_name() {
    let upstream = echo("named");
    let tap = Tap::start(upstream.to_string().replace("127.0.0.1", "localhost"));
    assert_eq!(
        tap.ask(get("/", "h")).await.text(),
        format!("named / localhost:{}", upstream.address.port())
    );
}

#[tokio::test]
async fn no_target_or_host_leads_anywhere_else() {
    let (upstream, bystander) = (echo("ours"), echo("theirs"));
    let (tap, ours, theirs) = (Tap::start(&upstream), upstream.address, bystander.address);
    for (target, forwarded) in [
        (format!("http://{theirs}/a?b"), "/a?b".into()),
        (format!("http://user@{theirs}"), "/".into()),
        (format!("http://{theirs}?b"), "/?b".into()),
        (format!("//{theirs}/a"), format!("//{theirs}/a")),
    ] {
        assert_eq!(
            tap.ask(get(&target, &theirs.to_string())).await.text(),
            format!("ours {forwarded} {ours}")
        );
    }
    for line in [format!("CONNECT {theirs}"), "CONNECT /".into(), format!("GET {theirs}")] {
        assert_eq!(
            tap.ask(format!("{line} HTTP/1.1\r\nHost: {theirs}\r\n\r\n")).await.status(),
            400,
            "{line}"
        );
    }
    assert_eq!(bystander.connections(), 0);
}

#[tokio::test]
async fn the_upstream_is_told_only_the_host_that_chose_it() {
    let tap = Tap::start(table("a", "host = 'a.test'") + &table("b", ""));
    assert_eq!(tap.ask(get("http://a.test/", "b.test")).await.text(), "a / a.test");
}

#[tokio::test]
async fn a_request_without_exactly_one_host_gets_a_400_and_reaches_no_upstream() {
    let upstream = Upstream::healthy();
    let tap = Tap::start(&upstream);
    for (target, hosts) in [
        ("/ HTTP/1.1", ""),
        ("http://a/ HTTP/1.1", ""),
        ("/ HTTP/1.1", "Host: a\r\nHost: a\r\n"),
        ("/ HTTP/1.0", "Host: a\r\nhost: b\r\n"),
    ] {
        let answer = tap.ask(format!("GET {target}\r\n{hosts}\r\n")).await;
        assert_eq!(answer.failure(), (400, "bad_request".into()), "{target} {hosts}");
    }
    let client = Http2Client::over(tap.connect().await).await;
    let (response, _upload) = client.open(&[("host", "a"), ("host", "b")]).await;
    assert_eq!(soon("a head", response).await.unwrap().status(), 400);
    assert_eq!(upstream.connections(), 0);
    assert_eq!(tap.ask("GET / HTTP/1.0\r\n\r\n").await.status(), 200);
}
