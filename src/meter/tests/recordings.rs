//! Exchanges with real servers, from `tests/recordings`, against those servers' own counts.

use std::fs;

use serde::Deserialize;

use super::*;
use crate::meter::record::TokenSource;

#[derive(Debug, Deserialize)]
pub(super) struct Recording {
    truth: Truth,
    path: String,
    request: String,
    status: u16,
    content_type: String,
    head_ms: f64,
    pub(super) chunks: Vec<(f64, String)>,
}

#[derive(Debug, Deserialize)]
struct Truth {
    input_tokens: Option<u64>,
    output_tokens: Option<u64>,
    /// If this is false, the counts come from a second run that asked for them.
    in_response: bool,
    /// This is given only where the status does not tell it.
    outcome: Option<Outcome>,
}

impl Recording {
    pub(super) fn all() -> Vec<(String, Self)> {
        let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/recordings"));
        let mut paths: Vec<_> = folder.unwrap().map(|entry| entry.unwrap().path()).collect();
        paths.retain(|path| path.extension().is_some_and(|end| end == "json"));
        paths.sort();
        assert!(!paths.is_empty());
        let load = |path| serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
        paths.iter().map(|path| (path.display().to_string(), load(path))).collect()
    }

    /// Plays the exchange with its timings, each body in pieces of the sizes given.
    pub(super) fn replay(&self, mut sizes: impl Iterator<Item = usize>) -> (Record, Seen) {
        let mut cut = |text| properties::cut(str::as_bytes(text), &mut sizes);
        let mut exchange = Exchange::open(&self.path, &[], None);
        for piece in cut(&self.request) {
            exchange.meter.request_bytes(piece, &mut exchange.seen);
        }
        let mut at = self.head_ms as u64;
        let headers = [("content-type", &*self.content_type)];
        exchange = exchange.upload("", Keep::Nothing).head(at, self.status, &headers);
        for (arrival, text) in &self.chunks {
            at = *arrival as u64;
            exchange = cut(text).into_iter().fold(exchange, |to, piece| to.send(at, piece));
        }
        exchange.end_counted(at, Ending::Clean, |_| Recount::default())
    }
}

#[test]
fn the_counts_are_the_servers_own() {
    for (name, recording) in Recording::all() {
        let ((record, seen), truth) = (recording.replay(std::iter::empty()), &recording.truth);
        let outcome = truth.outcome.or(Outcome::of_status(recording.status));
        assert_eq!(record.outcome, outcome.unwrap_or(Outcome::Completed), "{name}");
        if outcome.is_some() && truth.input_tokens.is_none() && record.ttft_seconds.is_some() {
            // The server died in mid-answer, and counted nothing.
            assert_eq!(record.output_tokens_source, Some(TokenSource::Estimate), "{name}");
            continue;
        }
        if outcome.is_some() && truth.input_tokens.is_none() {
            assert_eq!((record.input_tokens, record.output_tokens), (None, None), "{name}");
            continue;
        }

        let generates = record.operation.unwrap().generates();
        let source = if truth.in_response { TokenSource::Usage } else { TokenSource::Estimate };
        assert_eq!(seen.faults, [], "{name}");
        assert_eq!(record.input_tokens_source, Some(source), "{name}");
        assert_eq!(record.output_tokens_source, generates.then_some(source), "{name}");
        assert_eq!(record.finish_reason.is_some(), generates, "{name}");
        assert_eq!(record.ttft_seconds.is_some(), name.contains("-stream"), "{name}");
        if truth.in_response {
            assert_eq!(record.input_tokens, truth.input_tokens, "{name}");
            assert_eq!(record.output_tokens, truth.output_tokens.filter(|_| generates), "{name}");
        } else {
            // These servers put at least one token in each event.
            assert_eq!(record.output_tokens, Some(seen.gaps.len() as u64 + 1), "{name}");
            assert!(record.output_tokens <= truth.output_tokens, "{name}");
        }
    }
}
