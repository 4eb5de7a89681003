//! Counts stay exact, and series stay few, under load.

use tokio::task::JoinSet;

use crate::support::*;

#[tokio::test]
async fn with_several_threads_every_scrape_adds_up_and_the_totals_are_exact() {
    let reply = |request: Message| match request.header("x-kind").unwrap() {
        "0" => response(429, "", ""),
        "1" => events(TOKEN),
        _ => answer(),
    };
    let mut tap = Tap::start(format!("threads = 3\n{}", Upstream::new().serving(reply)));
    let mut clients = JoinSet::new();
    for index in 0..12 {
        let mut client = tap.connect().await;
        clients.spawn(async move {
            for turn in 0..100 {
                let kind = format!("X-Kind: {}\r\n", turn % 4);
                client.ask(chat_with(&format!("m{}", index % 2), &kind)).await;
            }
        });
    }
    let mut last = [0.0; 4];
    while !clients.is_empty() {
        let scrape = tap.scrape().await;
        let now = [
            "requests_started_total",
            "requests_total",
            "slo_verdicts_total",
            "output_tokens_total",
        ];
        let now = now.map(|name| scrape.sum(name));
        assert_eq!(now[0], now[1] + scrape.sum("requests_in_flight"));
        assert!(now.iter().zip(last).all(|(&now, last)| now >= last), "{last:?} fell to {now:?}");
        last = now;
        clients.try_join_next().transpose().unwrap();
        pause(2).await;
    }
    let scrape = tap.shows("slo_verdicts_total", 1200).await;
    for (selector, total) in [
        ("requests_total outcome=completed", 600),
        ("requests_total outcome=completed model=m0", 300),
        ("requests_total outcome=rejected", 300),
        ("requests_total outcome=truncated", 300),
        ("slo_class_verdicts_total verdict=failed", 600),
        ("output_tokens_total", 600 * 3 + 300),
        ("good_output_tokens_total", 600 * 3),
        ("time_to_first_token_seconds_count", 900),
        ("request_duration_seconds_count", 600),
        ("http_responses_total", 1200),
    ] {
        assert_eq!(scrape.sum(selector), f64::from(total), "{selector}");
    }
    tap.stop().await;
    assert_eq!(tap.lines("requests.jsonl").len(), 1200);
}

#[tokio::test]
async fn a_flood_of_made_up_models_and_tenants_leaves_the_scrape_flat() {
    let reply = |request: Message| match request.text().contains("missing") {
        true => response(404, "", ""),
        false => answer(),
    };
    let labels = "[labels]\nmax_models = 2\nmax_header_sets = 3\nheaders = { tenant = 'x-tenant' }";
    let tap = Tap::start(format!("{}{labels}", Upstream::new().serving(reply)));
    let (mut client, mut sent) = (tap.connect().await, 0);
    let mut flood = async |name: &str, count: u32| {
        for index in sent..sent + count {
            client
                .ask(chat_with(&format!("{name}{index}"), &format!("X-Tenant: {name}{index}\r\n")))
                .await;
        }
        sent += count;
        tap.shows("slo_verdicts_total", sent).await
    };
    assert!(!flood("missing", 100).await.0.contains("missing"));
    let (early, late) = (flood("any", 10).await, flood("any", 300).await);
    let series =
        |scrape: &Scrape| scrape.0.lines().filter(|line| !line.contains("window=")).count();
    assert_eq!(series(&early), series(&late));
    assert_eq!(late.sum("requests_total model=any100 tenant=any100"), 1.0);
    assert_eq!(late.sum("label_overflows_total label=model"), 308.0);
    tap.logs(json!({"model": "missing0", "labels": {"tenant": "missing0"}})).await;
}

#[tokio::test]
async fn windows_fall_to_zero_without_traffic() {
    let tap = Tap::start(format!("windows = ['1s', '1h']\n{}", Upstream::healthy()));
    tap.ask(chat()).await;
    tap.logs(json!({"verdict": "good"})).await;
    let scrape = tap.shows("goodput_requests_per_second window=1s", 0).await;
    assert!(scrape.sum("goodput_requests_per_second window=1h") > 0.0);
    assert_eq!(scrape.sum("slo_attainment_ratio"), 1.0);
}
