//! Each response on a WebSocket is a request.

use flate2::{Compress, Compression, FlushCompress};

use crate::support::*;
use crate::tokenizer::with_tokenizer;

const RESPONSES: &str = "/v1/responses";
const REALTIME: &str = "/v1/realtime?intent=x&model=a%2Fb";
const UPGRADE: &str = "Connection: Upgrade\r\nUpgrade: websocket\r\n\
    Sec-WebSocket-Extensions: permessage-deflate; client_max_window_bits=12\r\n";

/// Both ends of a WebSocket through the tap. Whatever one sends must reach the other unchanged.
struct Socket {
    client: Peer,
    server: Peer,
}

impl Socket {
    async fn open(tap: &Tap, upstream: &Upstream, target: &str) -> Self {
        let offer = format!("GET {target} HTTP/1.1\r\nHost: tap\r\nX-Team: red\r\n{UPGRADE}\r\n");
        let mut client = tap.send(offer).await;
        let (mut server, _) = upstream.request().await;
        server.send(format!("HTTP/1.1 101 OK\r\nX-Request-Id: up\r\n{UPGRADE}\r\n")).await;
        assert_eq!(client.head().await.status(), 101);
        Self { client, server }
    }

    async fn up(&mut self, event: Value) {
        pass(&mut self.client, &mut self.server, &text(event)).await;
    }

    async fn down(&mut self, event: Value) {
        pass(&mut self.server, &mut self.client, &text(event)).await;
    }
}

async fn pass(from: &mut Peer, to: &mut Peer, bytes: &[u8]) {
    let ((), arrived) = tokio::join!(from.send(bytes), to.take(bytes.len()));
    assert!(arrived == bytes);
}

fn frame(first: u8, payload: &[u8]) -> Vec<u8> {
    [&[first, 127][..], &(payload.len() as u64).to_be_bytes(), payload].concat()
}

fn text(event: Value) -> Vec<u8> {
    frame(0x81, event.to_string().as_bytes())
}

fn create(model: &str) -> Value {
    json!({"type": "response.create", "model": model})
}

fn created(id: &str) -> Value {
    json!({"type": "response.created", "response": {"id": id}})
}

fn word() -> Value {
    json!({"type": "response.output_text.delta", "delta": "a"})
}

fn ended(kind: &str, id: &str, status: &str) -> Value {
    let usage = json!({"input_tokens": 5, "output_tokens": 9});
    json!({"type": kind, "response": {"id": id, "status": status, "usage": usage}})
}

fn completed(id: &str) -> Value {
    ended("response.completed", id, "completed")
}

fn with(key: &str, value: &str, mut event: Value) -> Value {
    event[key] = value.into();
    event
}

async fn has_ended(tap: &Tap, requests: u32) -> Scrape {
    let scrape = tap.shows("requests_total", requests).await;
    assert_eq!(scrape.sum("requests_started_total"), f64::from(requests));
    assert_eq!(scrape.sum("requests_in_flight"), 0.0);
    scrape
}

#[tokio::test]
async fn lanes_run_at_once_and_each_is_served_in_order() {
    let (tap, upstream) = Tap::with_upstream("");
    let mut socket = Socket::open(&tap, &upstream, RESPONSES).await;
    let lane = |name, event| with("stream_id", name, event);
    for (name, model) in [("x", "first"), ("x", "second"), ("y", "third")] {
        socket.up(lane(name, create(model))).await;
    }
    let steering = json!({"type": "response.steer.failed", "error": {"code": "late"}});
    for event in [lane("x", created("1")), lane("y", created("3")), lane("y", word())] {
        socket.down(event).await;
    }
    socket.down(lane("y", steering)).await;
    socket.down(lane("y", completed("3"))).await;
    tap.logs(json!({
        "model": "third", "outcome": "completed", "status": 101, "api": "openai_responses",
        "request_id": "3", "upstream_request_id": "up", "streamed": true, "output_tokens": 9,
    }))
    .await;

    // The second end of one response must not end the next.
    socket.down(lane("x", json!({"type": "error", "error": {"code": "server_error"}}))).await;
    socket.down(lane("x", ended("response.failed", "1", "failed"))).await;
    tap.logs(json!({"model": "first", "outcome": "upstream_error", "ttft_seconds": null})).await;
    socket.down(lane("x", json!({"type": "error", "status": 404, "error": {"code": "no"}}))).await;
    tap.logs(json!({"model": "second", "outcome": "client_error", "status": 404})).await;
    assert_eq!(has_ended(&tap, 3).await.sum("meter_faults_total"), 0.0);
}

#[tokio::test]
async fn a_handshake_that_the_server_fails_is_one_failed_request() {
    let (tap, upstream) = Tap::with_upstream("");
    let offer = format!("GET {REALTIME} HTTP/1.1\r\nHost: tap\r\n{UPGRADE}\r\n");
    for status in [404, 501, 503] {
        let mut client = tap.send(&offer).await;
        upstream.request().await.0.send(response(status, "Connection: close\r\n", "")).await;
        assert_eq!(client.head().await.status(), status);
    }
    tap.logs(json!({"model": "a/b", "status": 503, "outcome": "rejected", "verdict": "failed"}))
        .await;
    has_ended(&tap, 1).await;

    let tap = Tap::start(Down::new());
    assert_eq!(tap.ask(offer).await.status(), 502);
    tap.logs(json!({"api": "openai_realtime", "outcome": "unreachable", "verdict": "failed"}))
        .await;
}

#[tokio::test]
async fn audio_that_is_cut_before_its_count_has_no_tpot() {
    let (tap, upstream) = Tap::with_upstream("[[slo]]\nname = 'fast'\ntpot = '1ms'");
    let mut socket = Socket::open(&tap, &upstream, REALTIME).await;
    socket.up(create("m")).await;
    socket.down(created("1")).await;
    for _ in 0..4 {
        socket.down(json!({"type": "response.output_audio.delta", "delta": "AAAA"})).await;
        tokio::time::sleep(std::time::Duration::from_millis(20)).await;
    }
    drop(socket.client);
    tap.logs(json!({"outcome": "cancelled", "verdict": "excluded", "tpot_seconds": null})).await;
}

#[tokio::test]
async fn a_realtime_error_ends_only_the_request_that_it_refuses() {
    let (tap, upstream) = Tap::with_upstream("");
    let mut socket = Socket::open(&tap, &upstream, REALTIME).await;
    let error =
        |code| json!({"type": "error", "error": {"type": "invalid_request_error", "code": code}});
    socket.up(json!({"type": "response.cancel"})).await;
    socket.up(json!({"type": "response.create", "response": {"max_output_tokens": 70}})).await;
    socket.down(json!({"type": "conversation.item.added"})).await;
    socket.down(error("response_cancel_not_active")).await;
    socket.down(created("1")).await;
    socket.up(json!({"type": "conversation.item.create"})).await;
    socket.up(create("refused")).await;
    socket.down(error("conversation_already_has_active_response")).await;
    tap.logs(json!({"model": "refused", "outcome": "client_error"})).await;

    socket.down(error("other")).await;
    socket.down(with("response_id", "1", word())).await;
    let mut done = ended("response.done", "1", "cancelled");
    done["response"]["status_details"] = json!({"reason": "client_cancelled"});
    socket.down(done).await;
    tap.logs(json!({
        "model": "a/b", "api": "openai_realtime", "outcome": "cancelled", "verdict": "excluded",
        "max_output_tokens": 70, "output_tokens": 9, "finish_reason": null,
    }))
    .await;
    has_ended(&tap, 2).await;
}

#[tokio::test]
async fn a_realtime_request_with_an_error_and_no_response_does_not_take_the_next_one() {
    let (tap, upstream) = Tap::with_upstream("");
    let mut socket = Socket::open(&tap, &upstream, REALTIME).await;
    let error = json!({"type": "error", "error": {"type": "server_error", "event_id": null}});
    for (id, is_spoken, model) in [("1", false, "next"), ("2", true, "a/b")] {
        socket.up(with("event_id", "e", create("refused"))).await;
        socket.down(error.clone()).await;
        if is_spoken {
            socket.down(json!({"type": "input_audio_buffer.speech_stopped"})).await;
        } else {
            socket.up(create("next")).await;
        }
        tap.logs(json!({"model": "refused", "outcome": "upstream_error"})).await;
        socket.down(created(id)).await;
        socket.down(ended("response.done", id, "completed")).await;
        tap.logs(json!({"model": model, "outcome": "completed", "request_id": id})).await;
    }
    has_ended(&tap, 4).await;
}

#[tokio::test]
async fn a_realtime_event_without_an_id_begins_no_response() {
    let (tap, upstream) = Tap::with_upstream("");
    let mut socket = Socket::open(&tap, &upstream, REALTIME).await;
    socket.up(create("m")).await;
    socket.down(json!({"type": "response.mcp_call.completed", "item_id": "i"})).await;
    socket.down(created("1")).await;
    socket.down(ended("response.done", "1", "completed")).await;
    tap.logs(json!({"model": "m", "outcome": "completed", "request_id": "1"})).await;
    has_ended(&tap, 1).await;
}

#[tokio::test]
async fn a_realtime_response_outlives_the_refusal_of_a_request_that_raced_with_it() {
    let (tap, upstream) = Tap::with_upstream("");
    let mut socket = Socket::open(&tap, &upstream, REALTIME).await;
    socket.up(with("event_id", "e", create("m"))).await;
    socket.down(created("1")).await;
    let code = "conversation_already_has_active_response";
    socket.down(json!({"type": "error", "error": {"code": code, "event_id": "e"}})).await;
    socket.down(ended("response.done", "1", "completed")).await;
    tap.logs(json!({"outcome": "completed", "output_tokens": 9})).await;
    has_ended(&tap, 1).await;
}

#[tokio::test]
async fn a_server_that_echoes_no_lanes_refuses_the_oldest_request() {
    let (tap, upstream) = Tap::with_upstream("");
    let mut socket = Socket::open(&tap, &upstream, RESPONSES).await;
    socket.up(with("stream_id", "x", create("m"))).await;
    socket.down(json!({"type": "error", "status": 429, "error": {"code": "no"}})).await;
    tap.logs(json!({"outcome": "rejected", "status": 429})).await;
}

#[tokio::test]
async fn an_error_and_the_failure_that_follows_it_end_one_request() {
    let (tap, upstream) = Tap::with_upstream("");
    let mut socket = Socket::open(&tap, &upstream, RESPONSES).await;
    socket.up(create("first")).await;
    socket.up(create("second")).await;
    socket.down(json!({"type": "error", "error": {"code": "server_error"}})).await;
    tap.logs(json!({"model": "first", "outcome": "upstream_error"})).await;
    for event in [ended("response.failed", "1", "failed"), created("2"), completed("2")] {
        socket.down(event).await;
    }
    tap.logs(json!({"model": "second", "outcome": "completed", "request_id": "2"})).await;
    has_ended(&tap, 2).await;
}

#[tokio::test]
async fn unreadable_messages_outside_any_request_are_one_fault() {
    let (tap, upstream) = Tap::with_upstream("");
    let mut socket = Socket::open(&tap, &upstream, RESPONSES).await;
    pass(&mut socket.server, &mut socket.client, &frame(0x81, b"hello").repeat(3)).await;
    socket.up(create("m")).await;
    socket.down(completed("1")).await;
    assert_eq!(has_ended(&tap, 1).await.sum("meter_faults_total"), 1.0);
}

#[tokio::test]
async fn a_response_that_the_server_starts_is_timed_from_the_end_of_the_turn() {
    let (tap, upstream) = Tap::with_upstream("");
    let mut socket = Socket::open(&tap, &upstream, "/v1/realtime").await;
    socket.down(json!({"type": "session.created", "session": {"model": "voice"}})).await;
    socket.down(json!({"type": "input_audio_buffer.speech_stopped"})).await;
    pause(200).await;
    assert_eq!(tap.scrape().await.sum("requests_started_total"), 0.0);
    socket.down(created("1")).await;
    socket.down(json!({"type": "response.output_audio.delta", "delta": "AAAA"})).await;
    socket.down(ended("response.done", "1", "completed")).await;
    let record = tap.logs(json!({"model": "voice", "outcome": "completed"})).await;
    assert!(record["ttft_seconds"].as_f64().unwrap() >= 0.2, "{record}");
}

#[tokio::test]
async fn a_transcription_lasts_from_the_final_commit() {
    let (tap, upstream) = Tap::with_upstream("");
    let mut socket = Socket::open(&tap, &upstream, "/v1/realtime").await;
    socket.up(json!({"type": "session.update", "model": "ears"})).await;
    socket.up(json!({"type": "input_audio_buffer.commit"})).await;
    let done = json!({"type": "transcription.done", "usage": {"completion_tokens": 9}});
    let error = json!({"type": "error", "error": "no", "code": "processing_error"});
    for (last, outcome, tokens) in [(done, "completed", Some(9)), (error, "upstream_error", None)] {
        socket.up(json!({"type": "input_audio_buffer.commit", "final": true})).await;
        socket.down(json!({"type": "transcription.delta", "delta": "a"})).await;
        socket.down(last).await;
        tap.logs(json!({
            "model": "ears", "operation": "transcription", "streamed": false, "outcome": outcome,
            "output_tokens": tokens,
        }))
        .await;
    }
    has_ended(&tap, 2).await;
}

#[tokio::test]
async fn a_silent_socket_misses_and_is_listed_while_it_hangs() {
    let (tap, upstream) = Tap::with_upstream("[[slo]]\nname = 'quick'\nttft = '1ms'");
    let mut socket = Socket::open(&tap, &upstream, RESPONSES).await;
    socket.up(create("m")).await;
    tap.shows("slo_verdicts_total verdict=slow_start model=m slo=quick", 1).await;
    let list: Value = serde_json::from_slice(&tap.admin("/api/requests").await.body).unwrap();
    let row = &list["requests"][0];
    assert_eq!(list["total"], 1);
    assert_eq!([&row["model"], &row["phase"], &row["verdict"]], ["m", "waiting", "slow_start"]);
    drop(socket.client);
    tap.logs(json!({"outcome": "abandoned", "verdict": "slow_start"})).await;
    assert_eq!(has_ended(&tap, 1).await.sum("slo_verdicts_total"), 1.0);
}

#[tokio::test]
async fn the_side_that_closes_first_is_to_blame() {
    let (tap, upstream) = Tap::with_upstream("");
    for (is_client, is_frame, outcome, error) in [
        (true, true, "cancelled", None),
        (true, false, "cancelled", None),
        (false, true, "truncated", Some("ended_early")),
        (false, false, "truncated", Some("body_broken")),
    ] {
        let mut socket = Socket::open(&tap, &upstream, RESPONSES).await;
        socket.up(create("m")).await;
        socket.down(word()).await;
        let Socket { client, server } = socket;
        let (mut first, mut second) = if is_client { (client, server) } else { (server, client) };
        if is_frame {
            pass(&mut first, &mut second, b"\x88\x00").await;
        } else {
            first.stop_sending().await;
            assert_eq!(second.rest().await, "");
        }
        drop(second);
        tap.logs(json!({"outcome": outcome, "error": error})).await;
    }
    has_ended(&tap, 4).await;
}

#[tokio::test]
async fn each_request_gets_the_classes_and_labels_of_its_own_start() {
    let class = |name| format!("[[slo]]\nname = '{name}'\npreset = 'offline'\n");
    let (tap, upstream) = Tap::with_upstream(&class("old"));
    let mut socket = Socket::open(&tap, &upstream, RESPONSES).await;
    socket.up(create("m")).await;
    tap.shows("requests_in_flight", 1).await;
    let team = "match.header = { x-team = 'red' }";
    tap.write("tokentap.toml", format!("{upstream}{}{team}", class("new")));
    tap.reload("success").await;
    socket.up(create("m")).await;
    for (id, class) in [("1", "old"), ("2", "new")] {
        socket.down(completed(id)).await;
        tap.logs(json!({"slo": class, "verdict": "good"})).await;
    }
    has_ended(&tap, 2).await;
}

#[tokio::test]
async fn a_request_that_outlasts_the_drain_is_recorded() {
    let (mut tap, upstream) = Tap::with_upstream("[shutdown]\ndrain = '100ms'");
    let mut socket = Socket::open(&tap, &upstream, RESPONSES).await;
    socket.up(create("m")).await;
    tap.stop().await;
    tap.logs(json!({"outcome": "shutdown", "verdict": "failed"})).await;
}

#[tokio::test]
async fn a_huge_compressed_request_is_read_before_its_answer() {
    let (tap, upstream) = Tap::with_upstream("");
    let mut socket = Socket::open(&tap, &upstream, RESPONSES).await;
    let request = with("input", &"a".repeat(4 << 20), create("m")).to_string();
    let mut packed = Vec::with_capacity(request.len());
    let mut stream = Compress::new(Compression::best(), false);
    stream.compress_vec(request.as_bytes(), &mut packed, FlushCompress::Sync).unwrap();
    pass(&mut socket.client, &mut socket.server, &frame(0xc1, &packed[..packed.len() - 4])).await;
    socket.down(created("1")).await;
    socket.down(with("delta", &"a".repeat(4 << 20), word())).await;
    socket.down(completed("1")).await;
    drop(socket);
    tap.logs(json!({"model": "m", "outcome": "completed", "request_bytes": request.len()})).await;
    has_ended(&tap, 1).await;
}

#[tokio::test]
async fn a_client_that_does_not_read_is_waited_for() {
    let (tap, upstream) = Tap::with_upstream("");
    let mut socket = Socket::open(&tap, &upstream, RESPONSES).await;
    socket.up(create("m")).await;
    let binary = frame(0x82, &vec![0; 16 << 20]);
    let reading = async {
        // The request's silence stands still only while the tap waits for the client.
        let probe = async || {
            let list: Value =
                serde_json::from_slice(&tap.admin("/api/requests").await.body).ok()?;
            let seconds = |name| list["requests"][0][name].as_f64();
            (seconds("age_seconds")? > seconds("silence_seconds")? + 0.3).then_some(())
        };
        eventually("a wait for the client", probe).await;
        socket.client.take(binary.len()).await;
    };
    tokio::join!(socket.server.send(&binary), reading);
    socket.down(completed("1")).await;
    let record = tap.logs(json!({"outcome": "completed"})).await;
    let seconds = |name| record[name].as_f64().unwrap();
    assert!(seconds("client_wait_seconds") + seconds("paused_seconds") > 0.25, "{record}");
}

#[tokio::test]
async fn a_tokenizer_counts_what_the_server_does_not() {
    let upstream = Upstream::new();
    let tap = with_tokenizer(Setup::new(&upstream)).args(["--tokenizer", "."]).start();
    let mut socket = Socket::open(&tap, &upstream, RESPONSES).await;
    socket.up(with("input", "hi", create("m"))).await;
    for delta in ["a", "b", "한"] {
        socket.down(with("delta", delta, word())).await;
    }
    drop(socket.server);
    tap.logs(json!({"input_tokens": 4, "output_tokens": 4, "output_tokens_source": "tokenizer"}))
        .await;
}

#[tokio::test]
async fn traffic_goes_on_where_the_meter_gives_up() {
    let (tap, upstream) = Tap::with_upstream("");
    let mut socket = Socket::open(&tap, &upstream, RESPONSES).await;
    socket.up(create("m")).await;
    pass(&mut socket.server, &mut socket.client, &b"\xff".repeat(1 << 20)).await;
    tap.logs(json!({"outcome": "unreadable", "error": "corrupt_framing"})).await;
    socket.up(create("m")).await;

    let mut socket = Socket::open(&tap, &upstream, RESPONSES).await;
    pass(&mut socket.client, &mut socket.server, &text(create("m")).repeat(500)).await;
    tap.logs(json!({"outcome": "unreadable", "error": "too_many_responses"})).await;
    socket.down(completed("1")).await;
    has_ended(&tap, 1 + 128).await;
}

#[tokio::test]
async fn a_socket_on_another_path_is_not_metered() {
    let (tap, upstream) = Tap::with_upstream("");
    let mut socket = Socket::open(&tap, &upstream, "/v1/responses/events").await;
    socket.up(create("m")).await;
    drop(socket);
    assert_eq!(tap.shows("connections_open", 0).await.sum("requests_started_total"), 0.0);
}

#[tokio::test]
async fn a_route_that_is_off_leaves_its_websockets_unmetered() {
    let (tap, upstream) = Tap::with_upstream("[[route]]\npath = '/off/*'\napi = 'off'");
    for (target, model) in [("/off/v1/responses", "hidden"), (RESPONSES, "seen")] {
        let mut socket = Socket::open(&tap, &upstream, target).await;
        socket.up(create(model)).await;
        socket.down(completed("1")).await;
    }
    tap.logs(json!({"model": "seen"})).await;
    has_ended(&tap, 1).await;
}

#[tokio::test]
async fn the_wait_behind_events_that_the_client_has_not_read_is_no_slow_start() {
    let (tap, upstream) =
        Tap::with_upstream("[[slo]]\nname = 'own'\npreset = 'offline'\nttft = '2s'");
    let mut socket = Socket::open(&tap, &upstream, RESPONSES).await;
    let binary = frame(0x82, &vec![0; 16 << 20]);
    socket.up(create("m")).await;
    let answer = [binary, text(word()), text(completed("1"))].concat();
    let reading = async {
        pause(3000).await;
        socket.client.take(answer.len()).await
    };
    tokio::join!(socket.server.send(&answer), reading);
    tap.logs(json!({"outcome": "completed", "verdict": "excluded"})).await;
}

#[tokio::test]
async fn a_shutdown_logs_more_open_requests_than_the_logs_queue_usually_holds() {
    let (mut tap, upstream) = Tap::with_upstream("[shutdown]\ndrain = '100ms'");
    let mut sockets = Vec::new();
    for _ in 0..100 {
        let mut socket = Socket::open(&tap, &upstream, RESPONSES).await;
        pass(&mut socket.client, &mut socket.server, &text(create("m")).repeat(128)).await;
        sockets.push(socket);
    }
    tap.shows("requests_started_total", 12_800).await;
    tap.stop().await;
    assert_eq!(tap.lines("requests.jsonl").len(), 12_800);
}
