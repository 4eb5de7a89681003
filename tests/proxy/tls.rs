//! TLS on both sides, with client certificates on both.

use crate::support::*;

const TLS: &str = "[tls]\ncert = 'cert.pem'\nkey = 'key.pem'\n";

/// With the authority's certificate, and one that it issued.
fn setup(authority: &Authority, config: String) -> Setup {
    let own = authority.issue("localhost");
    Setup::new(config)
        .file("ca.pem", authority.pem())
        .file("cert.pem", own.cert)
        .file("key.pem", own.key)
}

async fn secure(tap: &Tap, authority: &Authority) -> Peer {
    authority.secure(tap.connect().await, "http/1.1", None).await.unwrap()
}

#[tokio::test]
async fn a_stream_passes_piece_by_piece_with_tls_on_both_sides() {
    let authority = Authority::new("ca");
    let upstream = Upstream::with_tls(authority.issue("localhost").acceptor(&[], None));
    let tap = setup(&authority, format!("{upstream}ca_file = 'ca.pem'\n{TLS}")).start();
    for outcome in ["completed", "truncated", "cancelled"] {
        let mut client = secure(&tap, &authority).await;
        client.send(chat()).await;
        let (mut server, _) = upstream.request().await;
        server.begin_stream(&mut client).await;
        match outcome {
            "completed" => server.finish_stream(&mut client).await,
            "truncated" => assert_eq!((drop(server), client.rest().await.as_str()), ((), "")),
            _ => assert_eq!((drop(client), server.rest().await.as_str()), ((), "")),
        }
        tap.logs(json!({"outcome": outcome})).await;
    }
}

#[tokio::test]
async fn http2_is_offered_and_plain_text_goes_nowhere() {
    let (authority, upstream) = (Authority::new("ca"), Upstream::healthy());
    let tap = setup(&authority, format!("{upstream}{TLS}")).start();
    tap.send(chat()).await.rest().await;
    assert_eq!(upstream.connections(), 0);
    let client =
        Http2Client::over(authority.secure(tap.connect().await, "h2", None).await.unwrap()).await;
    assert_eq!(soon("a head", client.chat().await).await.unwrap().status(), 200);
}

#[tokio::test]
async fn a_handshake_that_stalls_is_ended_by_client_timeout() {
    let config = format!("{}{TLS}[limits]\nclient_timeout = '200ms'", Upstream::new());
    let tap = setup(&Authority::new("ca"), config).start();
    assert_eq!(tap.send([0x16, 3, 1]).await.rest().await, "");
}

#[tokio::test]
async fn client_ca_admits_only_its_own_clients() {
    let (authority, upstream) = (Authority::new("ca"), Upstream::healthy());
    let tap = setup(&authority, format!("{upstream}{TLS}client_ca = 'ca.pem'")).start();
    let (stranger, member) = (Authority::new("ca").issue("client"), authority.issue("client"));
    for (identity, is_admitted) in [(None, false), (Some(&stranger), false), (Some(&member), true)]
    {
        // In TLS 1.3 a client learns of its refusal after the handshake.
        let mut client = authority.secure(tap.connect().await, "http/1.1", identity).await.unwrap();
        _ = client.try_send(chat()).await;
        assert_eq!(client.has_more().await, is_admitted);
        assert_eq!(upstream.connections(), usize::from(is_admitted));
    }
}

#[tokio::test]
async fn an_upstream_is_verified_and_can_verify_the_proxy() {
    let (ours, other) = (Authority::new("ours"), Authority::new("other"));
    let identity = "client_cert = 'cert.pem'\nclient_key = 'key.pem'";
    for (server, clients, keys, status, warning) in [
        (ours.issue("localhost"), Some(&ours), identity, 200, None),
        (ours.issue("localhost"), Some(&ours), "", 502, Some("gave no answer")),
        (ours.issue("localhost"), None, "http2 = true", 502, Some("http2 = false")),
        (ours.issue("elsewhere.test"), None, "", 502, Some("tls_failed")),
        (other.issue("localhost"), None, "", 502, Some("name that in ca_file")),
        (ours.itself(), None, "", 502, Some("CA:FALSE")),
    ] {
        let upstream = Upstream::with_tls(server.acceptor(&[], clients)).serving(|_| answer());
        let tap = setup(&ours, format!("{upstream}ca_file = 'ca.pem'\n{keys}")).start();
        assert_eq!(tap.ask(chat()).await.status(), status, "{keys}");
        if let Some(warning) = warning {
            tap.says(warning).await;
        }
    }
}

#[tokio::test]
async fn without_ca_file_the_systems_roots_decide() {
    let (ours, other) = (Authority::new("ours"), Authority::new("other"));
    let upstream =
        Upstream::with_tls(ours.issue("localhost").acceptor(&[], None)).serving(|_| answer());
    for (roots, status) in [(&ours, 200), (&other, 502)] {
        let mut setup = Setup::new(&upstream).file("roots.pem", roots.pem());
        setup.command.env("SSL_CERT_FILE", "roots.pem").env_remove("SSL_CERT_DIR");
        assert_eq!(setup.start().ask(chat()).await.status(), status);
    }
}

#[tokio::test]
async fn a_start_without_the_systems_roots_names_the_cause() {
    let config = Upstream::new().to_string().replace("http:", "https:");
    for (file, words) in [
        ("empty.pem", ["has no root certificates", "ca-certificates"]),
        ("missing.pem", ["No such file", "missing.pem"]),
    ] {
        let mut setup = Setup::new(&config).file("empty.pem", "");
        setup.command.env("SSL_CERT_FILE", file).env_remove("SSL_CERT_DIR");
        let line = setup.refusal().await;
        assert!(words.iter().all(|word| line.contains(word)) && line.contains("ca_file"), "{line}");
    }
}

#[tokio::test]
async fn a_renewed_certificate_is_served_once_its_key_has_come_and_open_streams_go_on() {
    let (old, new, upstream) = (Authority::new("old"), Authority::new("new"), Upstream::new());
    let tap = setup(&old, format!("{upstream}{TLS}")).start();
    let mut client = secure(&tap, &old).await;
    client.send(chat()).await;
    let (mut server, _) = upstream.request().await;
    server.begin_stream(&mut client).await;

    let renewed = new.issue("localhost");
    tap.write("cert.pem", renewed.cert);
    tap.reload("failure").await;
    secure(&tap, &old).await;
    tap.write("key.pem", renewed.key);
    tap.shows("config_last_reload_successful", 1).await;
    secure(&tap, &new).await;
    server.finish_stream(&mut client).await;
}

#[tokio::test]
async fn a_reload_drops_the_connections_that_an_old_authority_vouched_for() {
    let authority = Authority::new("old");
    let upstream =
        Upstream::with_tls(authority.issue("localhost").acceptor(&[], None)).serving(|_| answer());
    let tap = setup(&authority, format!("{upstream}ca_file = 'ca.pem'")).start();
    assert_eq!(tap.ask(chat()).await.status(), 200);
    tap.write("ca.pem", Authority::new("new").pem());
    tap.reload("success").await;
    assert_eq!(tap.ask(chat()).await.failure(), (502, "tls_failed".into()));
}

#[tokio::test]
async fn a_bad_certificate_or_key_fails_the_start_by_its_file() {
    let (authority, upstream) = (Authority::new("ca"), Upstream::new());
    for (file, text, problem) in [
        ("cert.pem", String::new(), "no certificate"),
        ("key.pem", authority.pem(), "no private key"),
        ("key.pem", authority.issue("localhost").key, "not the key of cert.pem"),
    ] {
        let line = setup(&authority, format!("{upstream}{TLS}")).file(file, text).refusal().await;
        assert!(
            line.contains("tokentap.toml:") && line.contains(file) && line.contains(problem),
            "{line}"
        );
    }
}
