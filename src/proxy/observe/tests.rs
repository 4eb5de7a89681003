//! A panic in the meter, caused by a mark in the bytes that it is shown.

use std::fs;

use memchr::memmem;
use serde_json::Value;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::*;
use crate::cli::run::App;
use crate::config::{Flags, LogTarget};

impl Default for OpenRequest {
    fn default() -> Self {
        Self {
            request_id: None,
            upstream_request_id: None,
            trace_id: None,
            upstream: Arc::default(),
            model: String::new(),
            slo: Arc::default(),
            labels: BTreeMap::new(),
            phase: Phase::Waiting,
            age_seconds: Seconds(Duration::ZERO),
            silence_seconds: Seconds(Duration::ZERO),
            request_bytes: 0,
            output_tokens: 0,
            in_flight_at_start: 0,
            waiting_at_start: 0,
            verdict: None,
            measured_seconds: None,
            limit_seconds: None,
            operation: Operation::Chat,
            expects_stream: true,
            ttft: None,
            max_gap: Duration::ZERO,
            max_output: None,
            is_excused: false,
        }
    }
}

pub fn panic_at_mark(bytes: &[u8]) {
    assert!(memmem::find(bytes, MARK.as_bytes()).is_none(), "the mark was seen");
}

#[tokio::test]
async fn a_panic_at_the_request_costs_only_its_measures() {
    exchange(MARK, "a").await;
}

#[tokio::test]
async fn a_panic_at_the_response_costs_only_its_measures() {
    exchange("hi", MARK).await;
}

#[tokio::test]
async fn a_panic_on_a_websocket_costs_only_its_measures() {
    let (app, upstream, folder) = start().await;
    let frame = |text: &str| [&[0x81, text.len() as u8], text.as_bytes()].concat();
    let upgrade = "Connection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
    let mut client = TcpStream::connect(app.addresses[0]).await.unwrap();
    client
        .write_all(format!("GET /responses HTTP/1.1\r\nHost: tap\r\n{upgrade}").as_bytes())
        .await
        .unwrap();
    let (mut server, _) = upstream.accept().await.unwrap();
    server.peek(&mut [0]).await.unwrap();
    server.write_all(format!("HTTP/1.1 101 OK\r\n{upgrade}").as_bytes()).await.unwrap();
    client.peek(&mut [0]).await.unwrap();
    pass(&mut client, &mut server, &[frame(r#"{"type":"response.create"}"#)]).await;
    pass(&mut server, &mut client, &[frame(MARK), frame("more")]).await;
    drop((client, server));
    assert_one_panic(app, &folder).await;
}

async fn start() -> (App, TcpListener, TempDir) {
    let (upstream, folder) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), TempDir::new().unwrap());
    let (any_port, log) = ("127.0.0.1:0".parse().ok(), folder.path().join("requests.jsonl"));
    let app = App::start(Flags {
        upstream: Some(format!("http://{}", upstream.local_addr().unwrap())),
        listen: any_port,
        admin_listen: any_port,
        discover: Some(false),
        request_log: Some(LogTarget::File(log)),
        config: Some(folder.path().join("tokentap.toml"))
            .inspect(|file| fs::write(file, OFFLINE).unwrap()),
        ..Flags::default()
    })
    .unwrap();
    (app, upstream, folder)
}

async fn exchange(prompt: &str, token: &str) {
    let (app, upstream, folder) = start().await;
    let request = [r#"{"model":"m","stream":true,"#, &format!(r#""prompt":"{prompt}""#), "}"];
    let mut client = TcpStream::connect(app.addresses[0]).await.unwrap();
    let length = request.concat().len();
    let head =
        format!("POST /v1/completions HTTP/1.1\r\nHost: tap\r\nContent-Length: {length}\r\n\r\n");
    client.write_all(head.as_bytes()).await.unwrap();
    let (mut server, _) = upstream.accept().await.unwrap();
    pass(&mut client, &mut server, &request).await;

    let event = |text| format!("data: {{\"choices\":[{{\"text\":\"{text}\"}}]}}\n\n");
    let response = [&event("a"), &event(token), &event(token), "data: [DONE]\n\n"];
    let length = response.concat().len();
    let head = format!(
        "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nContent-Length: {length}\r\n\r\n"
    );
    server.write_all(head.as_bytes()).await.unwrap();
    pass(&mut server, &mut client, &response).await;
    assert_one_panic(app, &folder).await;
}

async fn assert_one_panic(app: App, folder: &TempDir) {
    let log = folder.path().join("requests.jsonl");
    let mut scraper = TcpStream::connect(app.admin_address).await.unwrap();
    app.shut_down(async {}).await;
    let record: Value = fs::read_to_string(log).unwrap().parse().unwrap();
    assert_eq!(
        ["outcome", "verdict", "error"].map(|name| &record[name]),
        ["unreadable", "excluded", "panic"]
    );

    let mut scrape = String::new();
    scraper.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await.unwrap();
    scraper.read_to_string(&mut scrape).await.unwrap();
    for (name, label) in [
        ("tokentap_requests_total", "\"unreadable\""),
        ("tokentap_slo_verdicts_total", "\"excluded\""),
        ("tokentap_meter_faults_total", "\"panic\""),
    ] {
        let counted: Vec<_> =
            scrape.lines().filter(|line| line.starts_with(name) && !line.ends_with(" 0")).collect();
        assert!(
            matches!(counted[..], [line] if line.contains(label) && line.ends_with(" 1")),
            "{counted:?}"
        );
    }
}

/// Sends each piece once the one before has come out whole, behind the head.
async fn pass(from: &mut TcpStream, to: &mut TcpStream, pieces: &[impl AsRef<[u8]>]) {
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        head.push(to.read_u8().await.unwrap());
    }
    for piece in pieces.iter().map(AsRef::as_ref) {
        from.write_all(piece).await.unwrap();
        let mut received = vec![0; piece.len()];
        to.read_exact(&mut received).await.unwrap();
        assert_eq!(received, piece);
    }
}

const MARK: &str = "panic here";
const OFFLINE: &str = "[[slo]]\nname = 'default'\npreset = 'offline'";
