//! The request log and the diagnostics: what they hold, and that no trouble of theirs is traffic's.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::process::Command;

use crate::support::*;

#[tokio::test]
async fn a_line_names_the_request_and_its_trace() {
    let (tap, upstream) = Tap::with_upstream("[labels]\nheaders = { tenant = 'x-tenant' }");
    let _other = tap.waiting(&upstream).await;
    let trace = "0af7651916cd43dd8448eb211c80319c";
    let headers = format!(
        "X-Request-Id: r1\r\nX-Tenant: \"a\\\r\nTraceparent: 00-{trace}-b7ad6b7169203331-01\r\n"
    );
    let _client = tap.send(chat_with("two\nlines", &headers)).await;
    upstream.request().await.0.send(answer()).await;
    tap.logs(json!({
        "v": 1, "upstream": "default", "model": "two\nlines", "labels": {"tenant": "\"a\\"},
        "request_id": "r1", "trace_id": trace, "in_flight_at_start": 1, "finish_reason": "stop",
        "input_tokens": 7, "output_tokens": 3, "output_tokens_source": "usage",
    }))
    .await;
    assert!(tap.scrape().await.0.contains(r#"model="two\\u{a}lines""#));
}

#[tokio::test]
async fn a_line_has_the_objectives_what_was_ahead_and_the_servers_own_id() {
    let (tap, upstream) = Tap::with_upstream("[[slo]]\nname = 'chat'\nttft = '90s'\ne2e = '2m'");
    let _other = tap.waiting(&upstream).await;
    let _client = tap.send(post(CHAT, "", PROMPT)).await;
    let ids = "\r\nApim-Request-Id: gateway\r\nRequest-Id: engine\r\n";
    upstream.request().await.0.send(answer().replacen("\r\n", ids, 1)).await;
    tap.logs(json!({
        "objectives_seconds": {"ttft": 90.0, "e2e": 120.0}, "waiting_at_start": 1,
        "upstream_request_id": "engine", "request_bytes": PROMPT.len(),
    }))
    .await;
}

#[tokio::test]
async fn no_prompt_answer_or_credential_is_ever_shown() {
    let upstream = Upstream::new();
    let mut tap = Setup::new(&upstream).args(["--log-level", "debug"]).start();
    let headers = "Authorization: Bearer SECRET\r\nX-Api-Key: SECRET\r\nCookie: SECRET\r\n";
    let request = post(&format!("{CHAT}?key=SECRET"), headers, &PROMPT.replace("hi", "SECRET"));
    for reply in [
        events(&(TOKEN.replace("\"a\"", "\"SECRET\"") + "data: [DONE]\n\n")),
        events("data: {\"error\":{\"message\":\"SECRET\"}}\n\n"),
        events("data: SECRET\n\n"),
        response(401, "Set-Cookie: SECRET\r\n", "SECRET"),
        "SECRET\r\n\r\n".into(),
    ] {
        let mut client = tap.send(&request).await;
        upstream
            .request()
            .await
            .0
            .send(reply.replacen("\r\n", "\r\nConnection: close\r\n", 1))
            .await;
        client.message().await;
        tap.logs(json!({})).await;
    }
    assert_eq!(tap.ask("SECRET /SECRET SECRET\r\n\r\n").await.status(), 400);
    let (scrape, page) = (tap.scrape().await.0, tap.admin("/").await);
    tap.stop().await;
    for text in [&scrape, page.text(), &tap.said(), &tap.lines("requests.jsonl").concat()] {
        assert!(!text.contains("SECRET"), "{text}");
    }
}

#[tokio::test]
async fn sighup_reopens_a_rotated_log_even_while_the_configuration_is_wrong() {
    let tap = Tap::start(Upstream::healthy());
    for (rotated, result) in
        [("1.jsonl", "success"), ("2.jsonl", "failure"), ("3.jsonl", "failure")]
    {
        tap.ask(chat()).await;
        eventually("a line", async || tap.lines("requests.jsonl").pop()).await;
        fs::rename(tap.path("requests.jsonl"), tap.path(rotated)).unwrap();
        if result == "failure" {
            tap.write("tokentap.toml", "wrong");
        }
        tap.reload(result).await;
        assert_eq!(tap.lines(rotated).len(), 1);
    }
}

#[tokio::test]
async fn a_log_is_appended_to_and_a_torn_line_spoils_no_other() {
    let mut tap = Setup::new(Upstream::healthy()).file("requests.jsonl", "{\"torn").start();
    tap.ask(chat()).await;
    tap.stop().await;
    let lines = tap.lines("requests.jsonl");
    assert_eq!((lines.len(), lines[0].as_str()), (2, "{\"torn\n"));
    assert_eq!(lines[1].parse::<Value>().unwrap()["outcome"], "completed");
}

#[tokio::test]
async fn standard_output_has_the_log_and_nothing_else() {
    let mut setup = Setup::new(Upstream::healthy()).args(["--request-log", "-"]);
    setup.command.stdout(File::create(setup.folder.path().join("out")).unwrap());
    let mut tap = setup.start();
    tap.ask(chat()).await;
    tap.stop().await;
    assert_eq!(tap.lines("out").concat().parse::<Value>().unwrap()["outcome"], "completed");
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn lines_that_cannot_be_written_are_counted_and_warned_of_once() {
    let upstream = Upstream::healthy();
    let mut unread = Setup::new(&upstream).args(["--request-log", "-"]);
    unread.command.stdout(std::io::pipe().unwrap().1);
    let full = Setup::new(&upstream).args(["--request-log", "/dev/full"]);
    for setup in [full, Setup::after("ulimit -f 0", &upstream), unread] {
        let mut tap = setup.start();
        for lost in 1..=3 {
            assert_eq!(tap.ask(chat()).await.status(), 200);
            tap.shows("meter_faults_total reason=log_write_failed", lost).await;
        }
        tap.stop().await;
        assert_eq!(tap.said().matches("cannot write the request log").count(), 1);
    }
}

#[tokio::test]
async fn a_blocked_pipe_holds_up_neither_the_start_nor_traffic_nor_the_exit() {
    let upstream = Upstream::new().serving(|_| response(502, "", ""));
    let setup = Setup::new(&upstream).args(["--request-log", "pipe"]);
    assert!(
        Command::new("mkfifo").arg(setup.folder.path().join("pipe")).status().unwrap().success()
    );
    let mut tap = setup.start();
    let mut client = tap.connect().await;
    // The queue has room for 8,192, and for one more if a tick has seen an open request.
    for _ in 0..83 {
        client.send(post(CHAT, "", "").repeat(100)).await;
        for _ in 0..100 {
            assert_eq!(client.message().await.status(), 502);
        }
    }
    tap.shows_above("meter_faults_total reason=log_queue_full", 106.0).await;
    tap.stop().await;
    tap.says("lines are lost").await;
}

#[tokio::test]
async fn a_shutdown_waits_for_a_pipe_whose_reader_needs_longer_for_a_batch_than_its_patience() {
    let (reader, writer) = std::io::pipe().unwrap();
    let mut setup = Setup::new(Upstream::healthy()).args(["--request-log", "-"]);
    setup.command.stdout(writer);
    let mut tap = setup.start();
    let mut client = tap.connect().await;
    for _ in 0..300 {
        client.ask(chat()).await;
    }
    drop(client);
    tap.signal(Signal::TERM);
    let mut count = 0;
    for _line in BufReader::with_capacity(1024, reader).lines() {
        count += 1;
        pause(if count < 110 { 100 } else { 0 }).await;
    }
    assert_eq!(count, 300);
    tap.exits().await;
}

#[tokio::test]
async fn a_standard_error_that_is_closed_or_never_read_stops_nothing() {
    let upstream = Upstream::healthy();
    for is_closed in [true, false] {
        let (mut tap, stderr) = Setup::new(&upstream).start_unheard();
        let stderr = (!is_closed).then_some(stderr);
        // The error quotes the URL, and so fills the pipe.
        tap.write("tokentap.toml", upstream.to_string().replace("http://", &"x".repeat(100_000)));
        tap.reload("failure").await;
        tap.reload("failure").await;
        assert_eq!(tap.ask(chat()).await.status(), 200);
        tap.stop().await;
        let said = stderr.map(|stderr| std::io::read_to_string(stderr).unwrap());
        assert!(!said.unwrap_or_default().contains("shutting down"), "the pipe was never full");
    }
}

#[tokio::test]
async fn an_upload_that_cannot_become_a_stream_is_not_waiting() {
    let (tap, upstream) = Tap::with_upstream("");
    let _uploading = tap.send(post_head("/v1/embeddings", "", 100)).await;
    let _server = upstream.accept().await;
    let (_client, mut server) = tap.waiting(&upstream).await;
    server.send(answer()).await;
    tap.logs(json!({"in_flight_at_start": 1, "waiting_at_start": 0})).await;
}
