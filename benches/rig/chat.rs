//! The bodies of OpenAI's chat API, shaped as vLLM and the official clients write them.

use std::io::Write;

use bytes::Bytes;
use fastrand::Rng;

/// The form in which a request asks for its answer.
#[derive(Clone, Copy, PartialEq)]
pub enum Delivery {
    Whole,
    StreamWithUsage,
    StreamWithoutUsage,
}

/// A request's body, made ahead of time so that sending it costs only the write.
#[derive(Clone)]
pub struct Prompt {
    pub body: Bytes,
    pub tokens: u64,
    pub delivery: Delivery,
}

impl Prompt {
    /// `model` comes last, so that a meter has to pass over the whole text to find it.
    pub fn new(bytes: usize, model: &str, delivery: Delivery, rng: &mut Rng) -> Self {
        let mut text = String::new();
        let mut tokens = 0;
        while text.len() < bytes {
            text.push_str(token(rng));
            tokens += 1;
        }
        let options = match delivery {
            Delivery::Whole => "",
            Delivery::StreamWithUsage => {
                r#""stream":true,"stream_options":{"include_usage":true},"#
            }
            Delivery::StreamWithoutUsage => r#""stream":true,"#,
        };
        let body = format!(
            r#"{{"messages":[{{"role":"system","content":"Be brief."}},{{"role":"user","content":"{text}"}}],"temperature":0.7,{options}"model":"{model}"}}"#
        );
        Self { body: body.into(), tokens, delivery }
    }
}

/// Writes the parts of one answer.
pub struct Answer {
    /// The fields that open every chunk, up to the comma after `model`.
    opening: String,
    prompt_tokens: u64,
    rng: Rng,
}

impl Answer {
    pub fn new(id: u64, prompt: &Prompt) -> Self {
        let object = match prompt.delivery {
            Delivery::Whole => "chat.completion",
            _ => "chat.completion.chunk",
        };
        Self {
            opening: format!(
                r#"{{"id":"chatcmpl-{id:032x}","object":"{object}","created":1767225600,"model":"{MODEL}","#
            ),
            prompt_tokens: prompt.tokens,
            rng: Rng::with_seed(id),
        }
    }

    pub fn whole(&mut self, tokens: u64) -> String {
        let text: String = (0..tokens).map(|_| token(&mut self.rng)).collect();
        format!(
            r#"{}"choices":[{{"index":0,"message":{{"role":"assistant","content":"{text}"}},"logprobs":null,"finish_reason":"stop"}}],{}}}"#,
            self.opening,
            self.usage_field(tokens)
        )
    }

    pub fn role(&self) -> Vec<u8> {
        self.chunk([r#""role":"assistant","#, ""], "null")
    }

    pub fn token(&mut self) -> Vec<u8> {
        let text = token(&mut self.rng);
        self.chunk(["", text], "null")
    }

    pub fn finish(&self) -> Vec<u8> {
        self.chunk(["", ""], r#""stop""#)
    }

    pub fn usage(&self, tokens: u64) -> Vec<u8> {
        let usage = self.usage_field(tokens);
        format!("data: {}\"choices\":[],{usage}}}\n\n", self.opening).into_bytes()
    }

    /// Bytes that are neither JSON nor UTF-8, on one line.
    pub fn garbage(&mut self) -> Vec<u8> {
        // A random first byte could begin a document or a comment, which then is rightly truncated.
        let length = self.rng.usize(0..4096);
        [0xff].into_iter().chain((0..length).map(|_| self.rng.u8(b' '..))).collect()
    }

    fn chunk(&self, [role, text]: [&str; 2], finish_reason: &str) -> Vec<u8> {
        let mut event = Vec::with_capacity(256);
        // Writing to a vector cannot fail.
        let _ = write!(
            event,
            r#"data: {}"choices":[{{"index":0,"delta":{{{role}"content":"{text}"}},"logprobs":null,"finish_reason":{finish_reason}}}]}}"#,
            self.opening
        );
        event.extend(b"\n\n");
        event
    }

    fn usage_field(&self, tokens: u64) -> String {
        let prompt = self.prompt_tokens;
        let total = self.prompt_tokens + tokens;
        format!(
            r#""usage":{{"prompt_tokens":{prompt},"total_tokens":{total},"completion_tokens":{tokens}}}"#
        )
    }
}

/// One token, already escaped for JSON.
///
/// Endings join the word before them into rare words, so that a tokenizer cannot answer everything
/// from its cache. About one token in twenty needs an escape, as in prose with some code in it.
fn token(rng: &mut Rng) -> &'static str {
    let table: &[&str] = match rng.u8(..100) {
        0..68 => &WORDS,
        68..86 => &ENDINGS,
        86..95 => &MARKS,
        _ => &ESCAPES,
    };
    table[rng.usize(..table.len())]
}

pub const MODEL: &str = "llama-3.1-8b";
pub const DONE: &[u8] = b"data: [DONE]\n\n";

const WORDS: [&str; 72] = [
    " the", " of", " and", " to", " a", " in", " is", " that", " it", " for", " on", " with",
    " as", " was", " be", " by", " at", " this", " from", " or", " an", " not", " are", " but",
    " we", " you", " can", " if", " will", " one", " all", " so", " when", " time", " work",
    " line", " read", " call", " open", " port", " load", " test", " form", " part", " case",
    " point", " state", " order", " place", " light", " water", " plan", " count", " build",
    " start", " turn", " move", " play", " help", " show", " new", " long", " high", " last",
    " The", " It", " We", " In", " If", " This", " set", " use",
];
const ENDINGS: [&str; 20] = [
    "s", "ed", "ing", "er", "ly", "ion", "al", "ment", "ness", "able", "ity", "ous", "ive", "ize",
    "ant", "ure", "ist", "ful", "less", "ward",
];
const MARKS: [&str; 12] = [",", ",", ",", ".", ".", ".", ":", " (", ")", " 42", " —", "é"];
const ESCAPES: [&str; 4] = [r"\n", r"\n\n", r#" \""#, r#"\""#];
