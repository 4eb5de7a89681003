//! Why a request did not complete, and whose fault that is.

use super::{Fault, Outcome};

/// The reason why a request did not complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(test, derive(strum::EnumIter))]
pub enum ErrorCode {
    /// The request's head cannot be passed on, as with CONNECT.
    BadRequest,
    /// The framing of the request's body is invalid.
    UploadBroken,
    /// The client neither sent nor read for `client_timeout`.
    ClientTimeout,

    DnsFailed,
    ConnectFailed,
    TlsFailed,
    ConnectTimeout,
    /// The upstream's answer is not HTTP, or switches protocols unasked.
    InvalidResponse,
    ClosedBeforeHead,
    HeadTimeout,
    SilenceTimeout,
    /// The connection or the stream broke in the response's body.
    BodyBroken,
    /// The body ended cleanly, but the answer in it had not.
    EndedEarly,
    /// The upstream answered with a status other than 2xx.
    #[cfg_attr(test, strum(disabled))]
    HttpStatus(u16),
    /// The upstream reported an error inside a 2xx response.
    ErrorInBody,
    /// Before any output, an error inside a 2xx response said that the upstream is overloaded.
    OverloadInBody,
    /// Before any output, an error inside a 2xx response said that the request is invalid.
    InvalidRequestInBody,
    /// The answer's finish reason or status says that the upstream gave up on it.
    BrokenOff,

    /// No upstream is configured for the request's host and path.
    NoUpstream,
    /// The HTTP library would not send the request.
    RequestNotSent,
    /// The tap is at its limit of connections or open requests.
    Overloaded,
    ShuttingDown,
    /// The meter could not read the response, which the client got unchanged.
    #[cfg_attr(test, strum(disabled))]
    Unreadable(Fault),
}

/// One of the three sides of an exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Party {
    Client,
    Upstream,
    Proxy,
}

impl ErrorCode {
    /// The party at fault.
    pub fn party(self) -> Party {
        use ErrorCode::*;
        match self {
            BadRequest | UploadBroken | ClientTimeout | InvalidRequestInBody => Party::Client,
            HttpStatus(_) if self.outcome() == Some(Outcome::ClientError) => Party::Client,
            DnsFailed | ConnectFailed | TlsFailed | ConnectTimeout | InvalidResponse
            | ClosedBeforeHead | HeadTimeout | SilenceTimeout | BodyBroken | EndedEarly
            | HttpStatus(_) | ErrorInBody | OverloadInBody | BrokenOff => Party::Upstream,
            NoUpstream | RequestNotSent | Overloaded | ShuttingDown | Unreadable(_) => Party::Proxy,
        }
    }

    /// The outcome of an unfinished request. `None` means that it counts as the client leaving.
    pub fn outcome(self) -> Option<Outcome> {
        use ErrorCode::*;
        match self {
            ClientTimeout => None,
            BadRequest | UploadBroken | InvalidRequestInBody => Some(Outcome::ClientError),
            DnsFailed | ConnectFailed | TlsFailed | InvalidResponse | ClosedBeforeHead
            | NoUpstream | RequestNotSent => Some(Outcome::Unreachable),
            ConnectTimeout | HeadTimeout | SilenceTimeout => Some(Outcome::Timeout),
            BodyBroken | EndedEarly => Some(Outcome::Truncated),
            HttpStatus(status) => Outcome::of_status(status),
            ErrorInBody | BrokenOff => Some(Outcome::UpstreamError),
            Overloaded | OverloadInBody => Some(Outcome::Rejected),
            ShuttingDown => Some(Outcome::Shutdown),
            Unreadable(_) => Some(Outcome::Unreadable),
        }
    }

    /// The status of the tap's own answer.
    pub fn status(self) -> u16 {
        self.answer().0
    }

    /// The message in the tap's own answer. It names no address.
    pub fn message(self) -> &'static str {
        self.answer().1
    }

    /// The request log's `error`, and the code in the tap's own answer.
    pub fn log_word(self) -> &'static str {
        match self {
            Self::BadRequest => "bad_request",
            Self::UploadBroken => "upload_broken",
            Self::ClientTimeout => "client_timeout",
            Self::DnsFailed => "dns_failed",
            Self::ConnectFailed => "connect_failed",
            Self::TlsFailed => "tls_failed",
            Self::ConnectTimeout => "connect_timeout",
            Self::InvalidResponse => "invalid_response",
            Self::ClosedBeforeHead => "closed_before_head",
            Self::HeadTimeout => "head_timeout",
            Self::SilenceTimeout => "silence_timeout",
            Self::BodyBroken => "body_broken",
            Self::EndedEarly => "ended_early",
            Self::HttpStatus(_) => "http_status",
            Self::ErrorInBody => "error_in_body",
            Self::OverloadInBody => "overload_in_body",
            Self::InvalidRequestInBody => "invalid_request_in_body",
            Self::BrokenOff => "broken_off",
            Self::NoUpstream => "no_upstream",
            Self::RequestNotSent => "request_not_sent",
            Self::Overloaded => "too_many_requests_open",
            Self::ShuttingDown => "drain_deadline",
            Self::Unreadable(fault) => fault.into(),
        }
    }

    fn answer(self) -> (u16, &'static str) {
        match self {
            Self::NoUpstream => (502, "No upstream is configured for this host and path."),
            Self::Overloaded => (503, "The proxy is at its limit of connections. Try again."),
            Self::ShuttingDown => (503, "The proxy is shutting down. Try again."),
            _ if self.party() == Party::Client => (400, "The request is incomplete or malformed."),
            _ if self.outcome() == Some(Outcome::Timeout) => {
                (504, "The inference server did not answer in time.")
            }
            _ => (502, "The inference server could not be reached."),
        }
    }
}

#[cfg(test)]
mod tests {
    use strum::IntoEnumIterator;

    use super::*;

    #[test]
    fn the_reference_lists_every_cause_with_its_party() {
        let page = include_str!("../../../docs/request-log.md");
        let mut documented = Vec::new();
        for row in page.split("## Causes").nth(1).unwrap().lines() {
            if let ["", party @ ("Client" | "Upstream" | "Proxy"), word, ..] =
                row.split('|').map(str::trim).collect::<Vec<_>>()[..]
            {
                documented.push(format!("{party} {word}"));
            }
        }
        // A request with no upstream is never logged.
        let logged = ErrorCode::iter().filter(|&reason| reason != ErrorCode::NoUpstream);
        let mut reasons: Vec<_> = logged
            .chain([ErrorCode::HttpStatus(404), ErrorCode::HttpStatus(500)])
            .map(|reason| format!("{:?} `{}`", reason.party(), reason.log_word()))
            .collect();
        documented.sort();
        reasons.sort();
        assert_eq!(documented, reasons);
    }
}
