//! The simulated server. It serves OpenAI's chat API from the batching model, in real time.

use std::convert::Infallible;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll};
use std::time::Duration;

use http_body_util::{BodyExt, Either, Limited};
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tokio::sync::Notify;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::{Instant, sleep, sleep_until};

use super::batching::{BatchEngine, Job, MAX_BATCH};
use crate::config::ReplicaFlags;

pub async fn serve(listener: TcpListener) {
    let server = Arc::new(Server {
        engine: Mutex::new(BatchEngine::new()),
        has_work: Notify::new(),
        start: Instant::now(),
    });
    tokio::spawn(server.clone().generate());
    loop {
        let Ok((socket, _)) = listener.accept().await else {
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        _ = socket.set_nodelay(true);
        let server = server.clone();
        let service = service_fn(move |request| server.clone().answer(request));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
    }
}

struct Server {
    engine: Mutex<BatchEngine<Client>>,
    has_work: Notify,
    start: Instant,
}

struct Client {
    /// This channel never holds more than `MAX_OUTPUT_TOKENS` pieces.
    pieces: UnboundedSender<Bytes>,
    is_streamed: bool,
}

#[derive(Deserialize)]
struct ChatRequest {
    messages: Vec<Value>,
    #[serde(alias = "max_completion_tokens")]
    max_tokens: Option<u32>,
    stream: Option<bool>,
}

type Answer = Response<Either<ChannelBody, String>>;

impl Server {
    /// Runs the engine's steps for ever.
    async fn generate(self: Arc<Self>) {
        // Steps are timed from when the last was due, so that a busy host does not slow the model.
        let mut due = Instant::now();
        loop {
            let step = self.engine().begin_step(due - self.start);
            if let Some(length) = step {
                due += length;
                sleep_until(due).await;
                // The times that the server tells are real, and include any delay of the host's.
                self.engine().end_step(self.start.elapsed(), deliver);
            } else {
                self.has_work.notified().await;
                due = Instant::now();
            }
        }
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Answer, Infallible> {
        if request.method() != Method::POST || request.uri().path() != PATH {
            return Ok(refusal(StatusCode::NOT_FOUND, &format!("The demo has only POST {PATH}.")));
        }
        let body = Limited::new(request.into_body(), MAX_BODY).collect().await.ok();
        let chat =
            body.and_then(|body| serde_json::from_slice::<ChatRequest>(&body.to_bytes()).ok());
        let Some(ChatRequest { messages, max_tokens, stream }) = chat else {
            return Ok(refusal(StatusCode::BAD_REQUEST, "Send JSON with messages, under 256 KiB."));
        };
        let contents = messages.iter().filter_map(|message| message["content"].as_str());
        let input_tokens = contents.map(str::len).sum::<usize>().div_ceil(4) as u32;
        let output_tokens = max_tokens.unwrap_or(24).clamp(1, MAX_OUTPUT_TOKENS);

        let (pieces, body) = unbounded_channel();
        let is_streamed = stream == Some(true);
        let client = Client { pieces, is_streamed };
        if !self.engine().submit(client, input_tokens, output_tokens, self.start.elapsed()) {
            return Ok(refusal(StatusCode::TOO_MANY_REQUESTS, "The queue is full."));
        }
        self.has_work.notify_one();
        let content_type = if is_streamed { "text/event-stream" } else { "application/json" };
        Ok(respond(StatusCode::OK, content_type, Either::Left(ChannelBody(body))))
    }

    fn engine(&self) -> MutexGuard<'_, BatchEngine<Client>> {
        self.engine.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Sends the job's newest token, and returns whether the client is still connected.
fn deliver(job: &Job<Client>) -> bool {
    let Job { client, generated, .. } = job;
    let choices = |field: &str, content: &str| json!([{"index": 0, field: {"content": content}, "finish_reason": "length"}]);
    let piece = match (client.is_streamed, job.is_finished()) {
        (true, false) => Bytes::from_static(TOKEN_EVENT.as_bytes()),
        (true, true) => {
            let object = "chat.completion.chunk";
            let last = json!({"object": object, "choices": choices("delta", "tap")});
            let usage = with_usage(job, object, json!([]));
            format!("data: {last}\n\ndata: {usage}\n\ndata: [DONE]\n\n").into()
        }
        (false, false) => return !client.pieces.is_closed(),
        (false, true) => {
            let text = "tap ".repeat(*generated as usize);
            with_usage(job, "chat.completion", choices("message", text.trim_end()))
                .to_string()
                .into()
        }
    };
    client.pieces.send(piece).is_ok()
}

/// A document with the job's counts, and with its times as vLLM's `--enable-per-request-metrics`
/// gives them.
fn with_usage(job: &Job<Client>, object: &str, choices: Value) -> Value {
    let milliseconds = |time: Duration| time.as_micros() as f64 / 1e3;
    json!({
        "object": object,
        "model": MODEL,
        "choices": choices,
        "usage": {"prompt_tokens": job.input_tokens, "completion_tokens": job.generated},
        "metrics": {
            "queue_time_ms": milliseconds(job.queue),
            "time_to_first_token_ms": milliseconds(job.prefill),
            "generation_time_ms": milliseconds(job.decode),
        },
    })
}

fn refusal(status: StatusCode, message: &str) -> Answer {
    let body = json!({"error": {"message": message}}).to_string();
    respond(status, "application/json", Either::Right(body))
}

fn respond(
    status: StatusCode,
    content_type: &'static str,
    body: Either<ChannelBody, String>,
) -> Answer {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// Yields the pieces that the engine sends.
struct ChannelBody(UnboundedReceiver<Bytes>);

impl Body for ChannelBody {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        self.0.poll_recv(context).map(|piece| piece.map(|piece| Ok(Frame::data(piece))))
    }
}

/// The server has no limit on its KV cache, so it declares what the largest batch would hold.
pub const LIMITS: ReplicaFlags = ReplicaFlags {
    slots: Some(MAX_BATCH as u32),
    kv_tokens: Some(MAX_BATCH as u32 * (MAX_BODY as u32 / 4 + MAX_OUTPUT_TOKENS)),
};
pub const MODEL: &str = "simulated-8b";
pub const PATH: &str = "/v1/chat/completions";
const TOKEN_EVENT: &str = concat!(
    r#"data: {"object":"chat.completion.chunk","choices":[{"index":0,"delta":{"content":"tap "}}]}"#,
    "\n\n"
);
const MAX_BODY: usize = 256 << 10;
const MAX_OUTPUT_TOKENS: u32 = 1024;
