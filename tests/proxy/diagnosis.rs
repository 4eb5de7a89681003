//! The live diagnosis, and the probe for a hung upstream.

use crate::support::*;

async fn incident(tap: &Tap, cause: &str) -> Value {
    let probe = async || {
        let mut all: Value = tap.admin("/api/diagnosis").await.text().parse().unwrap();
        Some(all["upstreams"][0]["incident"].take()).filter(|it| it["cause"] == cause)
    };
    eventually(cause, probe).await
}

async fn probes(tap: &Tap, path: &str, status: u16) {
    eventually(path, async || (tap.admin(path).await.status() == status).then_some(())).await;
}

#[tokio::test]
async fn a_hang_fails_its_own_probe_until_the_output_returns() {
    let (tap, upstream) = Tap::with_upstream("[[slo]]\nname = 'steady'\nmax_gap = '5s'");
    let (mut client, mut server) = tap.streaming(&upstream).await;
    server.finish_stream(&mut client).await;
    drop(server);
    tap.logs(json!({"outcome": "completed"})).await;
    let mut streams = Vec::new();
    for _ in 0..3 {
        streams.push(tap.streaming(&upstream).await);
    }

    assert_eq!(incident(&tap, "hang").await["misses"], 3);
    tap.shows("incident_info cause=hang", 1).await;
    assert!(tap.admin("/").await.text().contains("while 3 requests were open"));
    for (path, status) in [
        ("/healthz/upstream", 503),
        ("/healthz/upstream?name=missing", 404),
        ("/healthz", 200),
        ("/readyz", 200),
    ] {
        assert_eq!(tap.admin(path).await.status(), status, "{path}");
    }
    let (client, server) = &mut streams[0];
    server.finish_stream(client).await;
    probes(&tap, "/healthz/upstream", 200).await;
}

#[tokio::test]
async fn a_silence_that_the_objectives_allow_is_no_hang() {
    let (patient, strict) = (Upstream::new(), Upstream::new());
    let tap = Tap::start(format!(
        "{}path_prefix = '/patient'\n{}\n\
         [[slo]]\nname = 'thinks'\nmatch.upstream = 'patient'\nmax_gap = '10m'\n\
         [[slo]]\nname = 'steady'\nmax_gap = '5s'",
        patient.named("patient"),
        strict.named("strict"),
    ));
    let mut streams = Vec::new();
    // The patient ones fall silent first, so they have been so for longer.
    for (prefix, upstream) in [("/patient", &patient), ("", &strict)] {
        for is_healthy in [true, false, false, false] {
            let mut client = tap.send(chat().replacen(CHAT, &format!("{prefix}{CHAT}"), 1)).await;
            let (mut server, _) = upstream.request().await;
            server.begin_stream(&mut client).await;
            match is_healthy {
                true => server.finish_stream(&mut client).await,
                false => streams.push((client, server)),
            }
        }
    }
    probes(&tap, "/healthz/upstream?name=strict", 503).await;
    assert_eq!(tap.admin("/healthz/upstream?name=patient").await.status(), 200);
}

#[tokio::test]
async fn an_upstream_that_is_down_is_an_incident_and_no_hang() {
    let tap = Tap::start("[[upstream]]\nname = 'a'\nurl = 'unix:/nonexistent/socket'");
    let all = tap.admin("/api/diagnosis").await.text().parse::<Value>().unwrap();
    assert_eq!(all, json!({"upstreams": [{"name": "a", "incident": null}]}));
    for _ in 0..3 {
        assert_eq!(tap.ask(chat()).await.status(), 502);
    }
    let incident = incident(&tap, "down").await;
    assert_eq!([&incident["classes"], &incident["culprit"]], [&json!(["default"]), &Value::Null]);
    assert_eq!(tap.admin("/healthz/upstream?name=a").await.status(), 200);
}
