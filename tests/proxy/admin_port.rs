//! What scrapers get.

use crate::support::*;

#[tokio::test]
async fn a_scraper_that_does_not_read_gives_way_to_one_that_does() {
    let tap = Tap::start(format!("{}[labels]\nmax_models = 500", Upstream::healthy()));
    for index in 0..500 {
        tap.ask(chat_with(&format!("{index}{}", "m".repeat(250)), "")).await;
    }
    let mut stalled = Peer::connect(tap.admin).await;
    stalled.send("GET /metrics HTTP/1.1\r\nHost: tap\r\n\r\n").await;
    let length: usize = stalled.head().await.header("content-length").unwrap().parse().unwrap();
    assert!(length > 32 << 20, "{length}");

    assert_eq!(tap.admin("/healthz").await.status(), 200);
    assert_eq!(tap.scrape().await.sum("requests_started_total"), 500.0);
    assert!(stalled.rest().await.len() < length);
}

#[tokio::test]
async fn only_prometheus_sees_a_new_series_at_zero_first() {
    let tap = Tap::start(Upstream::healthy());
    let shown = async |header: &str| {
        let mut scraper = Peer::connect(tap.admin).await;
        let head = format!("GET /metrics HTTP/1.1\r\nHost: tap\r\nConnection: close\r\n{header}");
        scraper.send(format!("{head}\r\n\r\n")).await;
        let page = scraper.rest().await;
        let line = page.lines().find(|line| line.starts_with("tokentap_http_responses_total"));
        line.map(|line| line.rsplit(' ').next().unwrap().parse::<u8>().unwrap())
    };
    let [prometheus, agent, curl] = [
        "User-Agent: Prometheus/3.8",
        "X-Prometheus-Scrape-Timeout-Seconds: 10",
        "User-Agent: curl",
    ];
    for scraper in [prometheus, agent, curl] {
        assert_eq!(shown(scraper).await, None);
    }
    tap.ask(chat()).await;
    for (scraper, count) in [(curl, 1), (prometheus, 0), (prometheus, 1), (agent, 0), (agent, 1)] {
        assert_eq!(shown(scraper).await, Some(count), "{scraper}");
    }
}

#[tokio::test]
async fn no_page_shows_the_id_of_a_stored_answer() {
    const ID: &str = "resp_0123456789abcdef";
    let (tap, upstream) = Tap::with_upstream("[[slo]]\nname = 'fast'\nttft = '1ms'");
    let client = tap.send(chat_with("m", &format!("X-Request-Id: {ID}\r\n"))).await;
    let _server = upstream.request().await;
    let shows_only_a_prefix = async |path: &str| {
        let probe = async || {
            let page = String::from_utf8(tap.admin(path).await.body.to_vec()).unwrap();
            Some(page).filter(|page| page.contains("resp_01234567") && page.contains("slow_start"))
        };
        assert!(!eventually(path, probe).await.contains(ID), "{path}");
    };
    shows_only_a_prefix("/api/requests").await;
    drop(client);
    tap.logs(json!({"request_id": ID})).await;
    shows_only_a_prefix("/api/misses").await;
    assert!(!String::from_utf8_lossy(&tap.admin("/").await.body).contains(ID));
}
