//! What the forecast needs to know of a request.

use jiff::Timestamp;

use crate::analysis::capacity::Row;

/// This is a request that was answered. Times are in seconds, and lengths in tokens.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Request {
    /// Counted from 1970.
    pub arrival: f64,
    pub ttft: Option<f32>,
    pub duration: f32,
    pub input: u32,
    pub cached_input: u32,
    pub output: u32,
    pub streamed: bool,
    /// The index of its class's [`Goal`](super::goal::Goal).
    pub class: u16,
}

impl Request {
    /// Returns `None` unless the request is for text, and has a duration, an input and an output.
    pub fn from_row(row: &Row) -> Option<Self> {
        let request = Self {
            arrival: row.arrival.seconds_since(Timestamp::UNIX_EPOCH.into()),
            ttft: row.ttft.get(),
            duration: row.duration.get()?,
            input: row.input.get()? as u32,
            cached_input: row.cached_input.or_zero() as u32,
            output: row.output.get()? as u32,
            streamed: row.streamed,
            class: row.ids.class,
        };
        (!row.is_media() && request.input > 0 && request.output > 0).then_some(request)
    }

    pub(super) fn uncached_input(&self) -> u32 {
        self.input.saturating_sub(self.cached_input)
    }

    pub fn work(&self) -> Work {
        Work {
            prompt: self.uncached_input().max(1).into(),
            steps: self.output.saturating_sub(1),
            size: f64::from(self.input) + f64::from(self.output) / 2.0,
        }
    }
}

/// Whether a request is small enough to be a health check, which comes at its own pace.
pub fn is_probe(row: &Row) -> bool {
    let is_within = |count: Option<f32>, most| count.is_some_and(|count| count <= most);
    !row.streamed && is_within(row.input.get(), 100.0) && is_within(row.output.get(), 16.0)
}

/// This is what a request asks of a batching server.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    /// The tokens to prefill.
    pub prompt: f64,
    /// The steps after the one that gives its first token.
    pub steps: u32,
    /// The tokens that it holds in the KV cache, on average over its life.
    pub size: f64,
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::analysis::capacity::tests::row;

    #[test]
    fn tokens_of_audio_and_images_are_no_work_of_a_text_model() {
        for (operation, api, is_taken) in [
            (None, None, true),
            (Some("chat"), Some("openai_responses"), true),
            (Some("chat"), Some("openai_realtime"), false),
            (Some("speech"), None, false),
            (Some("image"), None, false),
        ] {
            let fields = json!({
                "duration_seconds": 1, "input_tokens": 5, "output_tokens": 9,
                "operation": operation, "api": api,
            });
            let request = Request::from_row(&row(0.0, fields));
            assert_eq!(request.is_some(), is_taken, "{operation:?} {api:?}");
        }
    }

    #[test]
    fn a_request_needs_an_input_and_an_output() {
        for (input, output, is_taken) in [(1, 1, true), (0, 1, false), (1, 0, false)] {
            let fields =
                json!({"duration_seconds": 1, "input_tokens": input, "output_tokens": output});
            assert_eq!(Request::from_row(&row(0.0, fields)).is_some(), is_taken);
        }
    }
}
