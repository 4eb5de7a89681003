//! Posts one batch over OTLP/HTTP, reads what the answer means, and decides when to try again.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper::header::{CONTENT_TYPE, HOST, HeaderMap, HeaderValue, RETRY_AFTER, USER_AGENT};
use hyper::{Method, Request, Response};
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use jiff::fmt::rfc2822::DateTimeParser;
use memchr::memmem;
use prost::Message;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::messages::{ExportResponse, PartialSuccess, RpcStatus};
use crate::base::text;
use crate::config::{self, Otlp};
use crate::net::tls;
use crate::net::upstream::{self, Endpoint};

/// A receiver of spans, with its certificates loaded and at most one connection.
pub struct Collector {
    config: Otlp,
    endpoint: Endpoint,
    idle: Option<Connection>,
}

/// Dropping a connection closes it.
struct Connection {
    sender: SendRequest<Full<Bytes>>,
    _task: JoinSet<hyper::Result<()>>,
}

impl Collector {
    pub fn new(config: &Otlp) -> Result<Self, config::Error> {
        Ok(Self { endpoint: Endpoint::new(&config.collector)?, config: config.clone(), idle: None })
    }

    pub(super) fn config(&self) -> &Otlp {
        &self.config
    }

    /// Returns what the collector rejected or warned of, if it took the batch.
    pub(super) async fn post(&mut self, body: Bytes) -> Result<Option<PartialSuccess>, Setback> {
        let problem = match timeout(TIMEOUT, self.exchange(body)).await {
            Ok(Ok(response)) => return meaning(&response),
            Ok(Err(upstream::HeadError { reason, detail })) => {
                format!("gave no answer ({}): {}", reason.log_word(), text::printable(&detail))
            }
            Err(_) => format!("gave no answer within {TIMEOUT:?}"),
        };
        Err(Setback { problem, retry_after: Some(Duration::ZERO) })
    }

    async fn exchange(&mut self, body: Bytes) -> Result<Response<Bytes>, upstream::HeadError> {
        // The collector may have closed an idle connection, which is no reason to wait or to warn.
        if let Some(connection) = self.idle.take()
            && let Ok(response) = self.send(connection, body.clone()).await
        {
            return Ok(response);
        }
        let stream = TokioIo::new(self.endpoint.connect(tls::HTTP1).await?);
        let (sender, driver) = Builder::new().max_buf_size(MAX_ANSWER).handshake(stream).await?;
        let connection = Connection { sender, _task: JoinSet::from_iter([driver]) };
        Ok(self.send(connection, body).await?)
    }

    async fn send(
        &mut self,
        mut connection: Connection,
        body: Bytes,
    ) -> hyper::Result<Response<Bytes>> {
        connection.sender.ready().await?;
        let (head, body) = connection.sender.send_request(self.request(body)).await?.into_parts();
        // If the body is too long or broken, the status alone says what became of the batch.
        let Ok(body) = Limited::new(body, MAX_ANSWER).collect().await else {
            return Ok(Response::from_parts(head, Bytes::new()));
        };
        self.idle = Some(connection);
        Ok(Response::from_parts(head, redacted(body.to_bytes(), &self.config.headers)))
    }

    fn request(&self, body: Bytes) -> Request<Full<Bytes>> {
        let mut request = Request::new(Full::new(body));
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.config.path.clone().into();
        let headers = request.headers_mut();
        headers.insert(HOST, self.endpoint.host.clone());
        headers.insert(USER_AGENT, HeaderValue::from_static(AGENT));
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/x-protobuf"));
        headers.extend(self.config.headers.clone());
        request
    }
}

/// A failed attempt to send a batch.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Setback {
    /// What the collector did, such as "gave no answer".
    pub(super) problem: String,
    /// The least wait before another attempt, or `None` if the protocol forbids one.
    retry_after: Option<Duration>,
}

/// Calls `attempt` until it succeeds, fails for good, or has been called `MAX_ATTEMPTS` times.
pub(super) fn with_backoff<T>(
    mut attempt: impl FnMut() -> Result<T, Setback>,
    mut sleep: impl FnMut(Duration),
) -> Result<T, Setback> {
    let mut backoff = FIRST_BACKOFF;
    let mut attempts = 0;
    loop {
        let result = attempt();
        let Err(Setback { retry_after: Some(asked), .. }) = result else { return result };
        // The jitter keeps a fleet of taps from coming back at once. The wait also follows the
        // last attempt, since the next batch goes to the same collector.
        sleep(asked.min(MAX_RETRY_AFTER) + backoff.mul_f64(0.5 + fastrand::f64() / 2.0));
        backoff = MAX_BACKOFF.min(backoff * 2);
        attempts += 1;
        if attempts == MAX_ATTEMPTS {
            return result;
        }
    }
}

/// Overwrites the credentials that an answer repeats, since its words may go into a warning. Their
/// length stays the same, so that a protocol buffer stays valid.
fn redacted(body: Bytes, headers: &HeaderMap) -> Bytes {
    let mut hidden = body.to_vec();
    let words = headers.values().flat_map(|value| value.as_bytes().split(|&byte| byte == b' '));
    for word in words.filter(|word| word.len() >= SHORTEST_CREDENTIAL) {
        for start in memmem::find_iter(&body, word) {
            hidden[start..start + word.len()].fill(b'*');
        }
    }
    hidden.into()
}

fn meaning(response: &Response<Bytes>) -> Result<Option<PartialSuccess>, Setback> {
    let (status, body) = (response.status(), response.body());
    let detail = match status.as_u16() {
        200..300 => match ExportResponse::decode(&body[..]) {
            // The web interface of a tracing system answers every path with its page.
            Err(_) if body.trim_ascii_start().starts_with(b"<") => {
                " and a web page; name its port for OTLP over HTTP".into()
            }
            decoded => {
                let partial = decoded.unwrap_or_default().partial_success;
                return Ok(partial.filter(|partial| *partial != PartialSuccess::default()));
            }
        },
        // The body may repeat the credential in another form, such as decoded.
        401 | 403 => "; check OTEL_EXPORTER_OTLP_HEADERS".into(),
        _ => match RpcStatus::decode(&body[..]) {
            Ok(status) => quoted(&status.message),
            Err(_) => quoted(&String::from_utf8_lossy(body)),
        },
    };
    let is_retryable = matches!(status.as_u16(), 429 | 502 | 503 | 504);
    let wait = || retry_after(response.headers(), Timestamp::now()).unwrap_or_default();
    Err(Setback {
        problem: format!("answered with status {}{detail}", status.as_u16()),
        retry_after: is_retryable.then(wait),
    })
}

/// The header holds seconds or a date.
fn retry_after(headers: &HeaderMap, now: Timestamp) -> Option<Duration> {
    let text = headers.get(RETRY_AFTER)?.to_str().ok()?;
    if let Ok(seconds) = text.parse() {
        return Some(Duration::from_secs(seconds));
    }
    DateTimeParser::new().parse_timestamp(text).ok()?.duration_since(now).try_into().ok()
}

/// The end of a warning that repeats the collector's words, as one short line of plain text.
pub(super) fn quoted(message: &str) -> String {
    match message.trim() {
        "" => String::new(),
        message => format!(": \"{}\"", text::printable(&text::clipped(message, 200))),
    }
}

const MAX_ATTEMPTS: usize = 8;
const FIRST_BACKOFF: Duration = Duration::from_millis(500);
const MAX_BACKOFF: Duration = Duration::from_secs(16);
const MAX_RETRY_AFTER: Duration = Duration::from_mins(5);
const AGENT: &str = concat!("tokentap/", env!("CARGO_PKG_VERSION"));
/// A shorter word, such as `Bearer` or the number of a tenant, is no secret.
const SHORTEST_CREDENTIAL: usize = 7;
const TIMEOUT: Duration = Duration::from_secs(10);
/// The limit on an answer's head, and that on its body.
const MAX_ANSWER: usize = 64 << 10;

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(status: u16, body: &'static [u8]) -> Result<Option<PartialSuccess>, Setback> {
        meaning(&Response::builder().status(status).body(Bytes::from(body)).unwrap())
    }

    #[test]
    fn only_four_statuses_are_retried() {
        let is_retried = |&status: &u16| answer(status, b"").unwrap_err().retry_after.is_some();
        assert_eq!((300..600).filter(is_retried).collect::<Vec<_>>(), [429, 502, 503, 504]);
    }

    #[test]
    fn a_success_needs_no_particular_body_but_a_page_is_none() {
        for body in [&b""[..], b"\n\0", b"{}", b"OK"] {
            assert_eq!(answer(200, body), Ok(None));
        }
        assert_eq!(answer(200, b"\n<!doctype html>").unwrap_err().retry_after, None);
    }

    #[test]
    fn a_partial_success_of_any_length_is_no_page() {
        for length in 0..200 {
            let partial =
                || PartialSuccess { rejected_spans: 1, error_message: "x".repeat(length) };
            let body = ExportResponse { partial_success: Some(partial()) }.encode_to_vec();
            assert_eq!(meaning(&Response::new(body.into())), Ok(Some(partial())));
        }
    }

    #[test]
    fn a_refusal_is_quoted_as_text_unless_it_is_about_the_credential() {
        for (status, body, end) in [
            (400, &b"\x08\x03\x12\x06no\x1b[2J"[..], r#"400: "no\u{1b}[2J""#),
            (404, b"not\nfound\n", r#"404: "not\nfound""#),
            (500, b"", "500"),
            (401, b"bad key secret", "401; check OTEL_EXPORTER_OTLP_HEADERS"),
        ] {
            let problem = answer(status, body).unwrap_err().problem;
            assert_eq!(problem, format!("answered with status {end}"));
        }
        assert!(quoted(&"a".repeat(1000)).len() < 210);
    }

    #[test]
    fn a_credential_that_an_answer_repeats_is_overwritten() {
        let value = HeaderValue::from_static("Bearer sk-12345");
        let headers = HeaderMap::from_iter([(hyper::header::AUTHORIZATION, value)]);
        assert_eq!(redacted("Bearer sk-12345?".into(), &headers), "Bearer ********?");
    }

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = "2026-01-05T09:00:00Z".parse().unwrap();
        for (text, seconds) in [
            ("7", Some(7)),
            ("Mon, 05 Jan 2026 09:01:30 GMT", Some(90)),
            ("Mon, 05 Jan 2026 08:00:00 GMT", None),
            ("-1", None),
        ] {
            let headers = HeaderMap::from_iter([(RETRY_AFTER, HeaderValue::from_static(text))]);
            assert_eq!(retry_after(&headers, now), seconds.map(Duration::from_secs), "{text}");
        }
    }

    /// The waits, in seconds, when every attempt fails in the same way.
    fn waits(retry_after: Option<Duration>) -> Vec<f64> {
        let mut waits = Vec::new();
        let attempt = || Err::<(), _>(Setback { problem: String::new(), retry_after });
        with_backoff(attempt, |wait| waits.push(wait.as_secs_f64())).unwrap_err();
        waits
    }

    #[test]
    fn the_waits_double_with_jitter_and_then_end() {
        let seen = waits(Some(Duration::ZERO));
        let longest = [0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 16.0, 16.0];
        assert_eq!(seen.len(), longest.len());
        for (wait, longest) in seen.iter().zip(longest) {
            assert!((longest / 2.0..=longest).contains(wait), "{seen:?}");
        }
        assert_ne!(seen, waits(Some(Duration::ZERO)));
    }

    #[test]
    fn the_collectors_wish_is_followed_up_to_a_limit() {
        assert!(waits(Some(Duration::from_secs(30))).iter().all(|&wait| wait > 30.0));
        assert!((300.0..301.0).contains(&waits(Some(Duration::MAX))[0]));
        assert_eq!(waits(None), [0.0; 0]);
    }
}
