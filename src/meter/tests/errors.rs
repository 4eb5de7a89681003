//! Errors inside a 200.

use super::*;
use crate::meter::record::Outcome::*;

const PATHS: &str = "/v1/chat/completions /v1/responses /v1/messages /models/m:generateContent \
    /api/chat /generate /generate_stream /completion /v2/models/m/generate /v1/embeddings";

#[test]
fn before_any_output_an_errors_code_gives_its_outcome_in_every_api() {
    for (error, outcome, cause) in [
        (json!({ "code": 429 }), Rejected, "overload_in_body"),
        (json!({ "code": "503" }), Rejected, "overload_in_body"),
        (json!({ "type": "overloaded_error" }), Rejected, "overload_in_body"),
        (json!({ "type": "ThrottlingException" }), Rejected, "overload_in_body"),
        (
            json!({ "code": "rate_limit_exceeded", "type": "invalid_request_error" }),
            Rejected,
            "overload_in_body",
        ),
        (json!({ "status_code": 413 }), ClientError, "invalid_request_in_body"),
        (json!({ "type": "invalid_request_error" }), ClientError, "invalid_request_in_body"),
        (json!({ "code": 408 }), UpstreamError, "error_in_body"),
        (json!({ "code": 424 }), UpstreamError, "error_in_body"),
        (json!({ "code": 65936 }), UpstreamError, "error_in_body"),
        (json!({ "http_status_code": 422 }), UpstreamError, "error_in_body"),
        (json!({ "message": "validation: 429" }), UpstreamError, "error_in_body"),
        (json!({ "detail": { "text": "no" } }), UpstreamError, "error_in_body"),
        (json!("overloaded"), UpstreamError, "error_in_body"),
    ] {
        let error = json!({ "error": error });
        for path in PATHS.split(' ') {
            for (headers, body) in [(JSON, error.to_string()), (SSE, sse(error.clone()) + DONE)] {
                assert_logged!(read(path, "{}", headers, &body), {
                    "outcome": outcome, "error": cause, "input_tokens": null, "output_tokens": null,
                }, format!("{path} {body}"));
            }
        }
    }
}

#[test]
fn a_code_may_stand_beside_the_error() {
    let failed = json!({ "status": "failed", "error": { "code": "rate_limit_exceeded" } });
    let abort = json!({ "finish_reason": { "type": "abort", "status_code": 400 } });
    for (path, body, outcome) in [
        (CHAT, sse(json!({ "object": "error", "type": "BadRequestError" })), ClientError),
        ("/generate", sse(json!({ "error": "no", "error_type": "validation" })), ClientError),
        ("/generate_stream", sse(json!({ "error": "no", "error_type": "overloaded" })), Rejected),
        ("/generate", sse(json!({ "meta_info": abort })), ClientError),
        ("/v1/responses", sse(json!({ "type": "error", "code": "rate_limit_exceeded" })), Rejected),
        ("/v1/responses", sse(json!({ "type": "response.failed", "response": failed })), Rejected),
        ("/v1/messages", "event: error\ndata: {\"code\":400}\n\n".into(), ClientError),
        ("/completion", "error: {\"code\":503}\n\n".into(), Rejected),
    ] {
        assert_eq!(read(path, STREAM, SSE, &body).outcome, outcome, "{body}");
    }
}

#[test]
fn after_output_any_error_is_the_servers() {
    for code in [400, 429] {
        let body = token() + &sse(json!({ "error": { "code": code } }));
        assert_logged!(read(CHAT, STREAM, SSE, body), { "outcome": "upstream_error", "output_tokens": 1 });
    }
}

#[test]
fn a_refused_request_keeps_the_counts_that_the_server_gave() {
    let body = usage(5, 0) + &sse(json!({ "error": { "code": 503 } }));
    assert_logged!(read(CHAT, STREAM, SSE, body), { "outcome": "rejected", "input_tokens": 5 });
}

#[test]
fn a_blank_error_is_none() {
    let fields = json!({ "message": " ", "type": "", "param": null, "code": 0, "metadata": {} });
    for error in [json!({}), json!([]), fields] {
        let body = json!({ "error": error, "code": 400, "choices": [{ "finish_reason": "stop" }] });
        assert_eq!(read(CHAT, "{}", JSON, body.to_string()).outcome, Completed, "{error}");
    }
}
