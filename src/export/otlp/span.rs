//! Turns a record into a span, by OpenTelemetry's conventions for generative AI.

use std::collections::BTreeMap;
use std::num::NonZeroU64;

use super::messages::{KeyValue, Resource, Span, SpanStatus, Value};
use crate::meter::record::{Api, ErrorCode, Operation, Record, Seconds, TokenSource};

/// Where a request's span stands in its trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SpanOrigin {
    /// The tap has started the trace.
    Root,
    /// The id of the client's span.
    ChildOf(NonZeroU64),
}

/// What the environment sets wins over the defaults.
pub(super) fn resource(instance: &str, from_environment: &BTreeMap<String, String>) -> Resource {
    let mut all = BTreeMap::from([
        ("service.name", "tokentap"),
        ("service.version", env!("CARGO_PKG_VERSION")),
        ("service.instance.id", instance),
    ]);
    all.extend(from_environment.iter().map(|(key, value)| (key.as_str(), value.as_str())));
    let attributes = all.into_iter().map(|(key, value)| KeyValue::new(key, text(value)));
    Resource { attributes: attributes.collect() }
}

/// A record that was sampled always has a trace's id.
pub(super) fn span(record: &Record, origin: SpanOrigin) -> Span {
    let trace_id = record.trace_id.as_ref().and_then(|id| u128::from_str_radix(id, 16).ok());
    let (parent_span_id, remote_flag) = match origin {
        SpanOrigin::Root => (Vec::new(), 0),
        SpanOrigin::ChildOf(id) => (id.get().to_be_bytes().into(), Span::FLAG_IS_REMOTE),
    };
    let start = u64::try_from(record.time.as_nanosecond()).unwrap_or(0);
    Span {
        trace_id: trace_id.unwrap_or_default().to_be_bytes().into(),
        span_id: fastrand::u64(1..).to_be_bytes().into(),
        parent_span_id,
        name: match model(record) {
            Some(model) => format!("{} {model}", operation(record)),
            None => operation(record).into(),
        },
        kind: Span::KIND_CLIENT,
        start_time_unix_nano: start,
        end_time_unix_nano: start.saturating_add(record.elapsed_seconds.0.as_nanos() as u64),
        attributes: attributes(record),
        status: record.outcome.is_failure().then_some(SpanStatus::ERROR),
        flags: Span::FLAG_SAMPLED | Span::FLAG_HAS_IS_REMOTE | remote_flag,
    }
}

/// What the conventions have no name for keeps its name in the request log, after `tokentap.`.
fn attributes(record: &Record) -> Vec<KeyValue> {
    // Tools bill by `gen_ai.usage`, so a guess stays out of it.
    let input = |tokens| unless_estimated(tokens, record.input_tokens_source);
    let output = |tokens| unless_estimated(tokens, record.output_tokens_source);
    let all = [
        ("gen_ai.operation.name", Some(text(operation(record)))),
        ("gen_ai.provider.name", Some(text(provider(record)))),
        ("gen_ai.request.model", model(record).map(text)),
        ("gen_ai.request.stream", record.stream_expected.map(Value::Bool)),
        ("gen_ai.request.max_tokens", record.max_output_tokens.map(count)),
        ("gen_ai.request.choice.count", record.choices.filter(|&n| n > 1).map(count)),
        ("gen_ai.response.finish_reasons", record.finish_reason.map(word).map(Value::array_of)),
        ("gen_ai.response.time_to_first_chunk", record.ttft_seconds.map(seconds)),
        ("gen_ai.usage.input_tokens", input(record.input_tokens)),
        ("gen_ai.usage.cache_read.input_tokens", input(record.cached_input_tokens)),
        ("gen_ai.usage.output_tokens", output(record.output_tokens)),
        ("gen_ai.usage.reasoning.output_tokens", output(record.reasoning_tokens)),
        ("http.response.status_code", record.status.map(u64::from).map(count)),
        ("error.type", record.outcome.is_failure().then(|| error_type(record))),
        ("tokentap.verdict", Some(word(record.verdict))),
        ("tokentap.outcome", Some(word(record.outcome))),
        ("tokentap.error", record.error.as_deref().map(text)),
        ("tokentap.upstream", Some(text(&record.upstream))),
        ("tokentap.api", record.api.as_deref().map(text)),
        ("tokentap.slo", record.slo.as_deref().map(text)),
        ("tokentap.request_id", record.request_id.as_deref().map(text)),
        ("tokentap.upstream_request_id", record.upstream_request_id.as_deref().map(text)),
        ("tokentap.input_tokens", record.input_tokens.map(count)),
        ("tokentap.output_tokens", record.output_tokens.map(count)),
        ("tokentap.input_tokens_source", record.input_tokens_source.map(word)),
        ("tokentap.output_tokens_source", record.output_tokens_source.map(word)),
        ("tokentap.in_flight_at_start", record.in_flight_at_start.map(count)),
        ("tokentap.waiting_at_start", record.waiting_at_start.map(count)),
        ("tokentap.response_head_seconds", record.response_head_seconds.map(seconds)),
        ("tokentap.time_to_first_answer_seconds", record.time_to_first_answer_seconds.map(seconds)),
        ("tokentap.tpot_seconds", record.tpot_seconds.map(seconds)),
        ("tokentap.max_gap_seconds", record.max_gap_seconds.map(seconds)),
        ("tokentap.duration_seconds", record.duration_seconds.map(seconds)),
        ("tokentap.client_wait_seconds", record.client_wait_seconds.map(seconds)),
        ("tokentap.paused_seconds", record.paused_seconds.map(seconds)),
        ("tokentap.queue_seconds", record.queue_seconds.map(seconds)),
        ("tokentap.prefill_seconds", record.prefill_seconds.map(seconds)),
        ("tokentap.decode_seconds", record.decode_seconds.map(seconds)),
    ];
    let mut attributes = Vec::with_capacity(all.len());
    for (key, value) in all {
        attributes.extend(value.map(|value| KeyValue::new(key, value)));
    }
    for (name, value) in record.labels.iter().flatten() {
        if let Some(value) = value {
            attributes.push(KeyValue::new(format!("tokentap.labels.{name}"), text(value)));
        }
    }
    attributes
}

fn unless_estimated(tokens: Option<u64>, source: Option<TokenSource>) -> Option<Value> {
    tokens.filter(|_| source != Some(TokenSource::Estimate)).map(count)
}

fn operation(record: &Record) -> &'static str {
    match record.operation.unwrap_or(Operation::Other) {
        Operation::Chat if api(record) == Some(Api::Gemini) => "generate_content",
        Operation::Completion => "text_completion",
        Operation::Embedding => "embeddings",
        operation => operation.into(),
    }
}

/// The conventions let a client that cannot know the provider name the one whose API it speaks.
fn provider(record: &Record) -> &str {
    match api(record) {
        Some(Api::AnthropicMessages) => "anthropic",
        Some(Api::Gemini | Api::GeminiInteractions) => "gcp.gen_ai",
        Some(Api::BedrockConverse | Api::BedrockInvoke) => "aws.bedrock",
        Some(Api::CohereChat) => "cohere",
        Some(api) if api.log_word().starts_with("openai_") => "openai",
        _ => &record.upstream,
    }
}

fn api(record: &Record) -> Option<Api> {
    record.api.as_ref()?.parse().ok()
}

fn model(record: &Record) -> Option<&str> {
    record.model.as_deref().filter(|&model| model != "unknown")
}

fn error_type(record: &Record) -> Value {
    match (record.error.as_deref(), record.status) {
        (Some(error), Some(status)) if error == ErrorCode::HttpStatus(status).log_word() => {
            Value::String(status.to_string())
        }
        (Some(error), _) => text(error),
        (None, _) => word(record.outcome),
    }
}

fn text(text: &str) -> Value {
    Value::String(text.into())
}

fn word(word: impl Into<&'static str>) -> Value {
    text(word.into())
}

fn count(count: u64) -> Value {
    Value::Int(count.try_into().unwrap_or(i64::MAX))
}

fn seconds(seconds: Seconds) -> Value {
    Value::Double(seconds.into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn span_of(fields: serde_json::Value) -> Span {
        let mut line = json!({
            "v": 1, "time": "2026-01-05T09:00:00Z", "upstream": "gpu", "model": "m",
            "outcome": "completed", "verdict": "good", "elapsed_seconds": 1.5,
        });
        line.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
        span(&serde_json::from_str(&line.to_string()).unwrap(), SpanOrigin::Root)
    }

    fn has(span: &Span, key: &str, value: &str) -> bool {
        span.attributes.contains(&KeyValue::new(key, text(value)))
    }

    #[test]
    fn operations_and_providers_have_the_names_of_the_conventions() {
        for (operation, api, name, provider) in [
            ("chat", "openai_responses", "chat m", "openai"),
            ("chat", "gemini", "generate_content m", "gcp.gen_ai"),
            ("chat", "bedrock_converse", "chat m", "aws.bedrock"),
            ("completion", "openai_completions", "text_completion m", "openai"),
            ("embedding", "embeddings", "embeddings m", "gpu"),
            ("rerank", "rerank", "rerank m", "gpu"),
        ] {
            let span = span_of(json!({"operation": operation, "api": api}));
            assert_eq!(span.name, name);
            assert!(has(&span, "gen_ai.provider.name", provider), "{api}");
        }
        assert_eq!(span_of(json!({"operation": "chat", "model": "unknown"})).name, "chat");
    }

    #[test]
    fn a_span_is_an_error_by_its_outcome_whatever_it_missed_first() {
        for (outcome, verdict, error, expected) in [
            ("upstream_error", "failed", "http_status", Some("502")),
            ("upstream_error", "slow_start", "http_status", Some("502")),
            ("timeout", "slow_start", "head_timeout", Some("head_timeout")),
            ("abandoned", "slow_start", "client_left", None),
            ("client_error", "excluded", "http_status", None),
        ] {
            let span = span_of(
                json!({"outcome": outcome, "verdict": verdict, "error": error, "status": 502}),
            );
            let found = span.attributes.iter().find(|pair| pair.key == "error.type");
            assert_eq!(found, expected.map(|it| KeyValue::new("error.type", text(it))).as_ref());
            assert_eq!(span.status.is_some(), expected.is_some());
            assert!(has(&span, "tokentap.error", error));
        }
    }

    #[test]
    fn an_estimate_is_not_given_as_usage() {
        let span = span_of(json!({
            "input_tokens": 5, "input_tokens_source": "usage",
            "output_tokens": 7, "reasoning_tokens": 2, "output_tokens_source": "estimate",
        }));
        let keys = span.attributes.iter().map(|pair| pair.key.as_ref());
        assert_eq!(
            keys.filter(|key: &&str| key.ends_with("_tokens")).collect::<Vec<_>>(),
            ["gen_ai.usage.input_tokens", "tokentap.input_tokens", "tokentap.output_tokens"]
        );
    }
}
