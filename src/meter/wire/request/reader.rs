//! Reads a request's body as it passes, whether it is JSON or a form, and compressed or not.

use std::sync::Arc;

use super::fields::{FieldReader, FieldValue, WantedField};
use super::{DOCUMENT, FORM, Field, Request};
use crate::base::budget::Budget;
use crate::meter::record::{Fault, MAX_RAW_NAME, Operation};
use crate::meter::wire::decode::{Bom, Decoder, InflationLimit};
use crate::meter::wire::json::{Parser, Value, Visitor};
use crate::meter::wire::multipart::{FieldPiece, Multipart};
use crate::meter::wire::route::Route;

/// Reads a request's body in pieces of any size, and fills in a [`Request`].
pub struct RequestReader {
    request: Request,
    /// `None` once the body has ended or turned out to be unreadable.
    syntax: Option<Syntax>,
    decoder: Result<Option<Box<Decoder>>, Fault>,
    fields: Option<Box<FieldReader>>,
    bom: Bom,
    is_cut_short: bool,
}

/// How a request's body is written.
enum Syntax {
    Json(Parser<Field>),
    Form(Box<FormReader<Field>>),
}

impl Syntax {
    fn feed(
        &mut self,
        mut piece: &[u8],
        request: &mut Request,
        mut fields: Option<&mut FieldReader>,
    ) -> Result<(), Fault> {
        match self {
            Self::Json(parser) => {
                if let Some(fields) = fields {
                    fields.feed(piece);
                }
                parser.feed(&mut piece, request).map_err(|_| Fault::MalformedRequest)
            }
            Self::Form(form) => {
                let copy = |piece: FieldPiece<'_>| {
                    if let Some(fields) = &mut fields {
                        fields.feed_form(piece);
                    }
                };
                form.feed(piece, |field, value| request.value(field, value), copy);
                Ok(())
            }
        }
    }

    fn is_done(&self) -> bool {
        match self {
            Self::Json(parser) => parser.is_done(),
            Self::Form(form) => form.is_done(),
        }
    }
}

impl RequestReader {
    pub fn new(route: Route, content_encoding: Option<&[u8]>, decoder_budget: &Budget) -> Self {
        Self {
            request: Request::new(route),
            syntax: Some(Syntax::Json(Parser::new(&DOCUMENT))),
            decoder: Decoder::new(content_encoding, InflationLimit::REQUEST, decoder_budget),
            fields: None,
            bom: Bom::new(),
            is_cut_short: true,
        }
    }

    pub fn request(&self) -> &Request {
        &self.request
    }

    /// Reads the body as a form, if its content type is that of one. It must be called before the
    /// body's first piece.
    pub fn allow_form(&mut self, content_type: &[u8]) {
        if let Some(multipart) = Multipart::new(content_type) {
            self.syntax = Some(Syntax::Form(Box::new(FormReader::new(multipart, FORM))));
        }
    }

    /// Names the model, unless the path has. One in the body still comes first.
    pub fn suggest_model(&mut self, model: &str) {
        self.request.route.model.get_or_insert_with(|| model.into());
    }

    /// Takes the operation that the answer shows, where the request could not tell it.
    pub fn answered_as(&mut self, operation: Operation) {
        if self.request.may_be_for_tei() {
            self.request.operation = operation;
        }
    }

    /// Also looks for these fields. It must be called before the body's first piece.
    pub fn look_for(&mut self, fields: Arc<[WantedField]>) {
        self.fields = Some(Box::new(FieldReader::new(fields)));
    }

    /// Takes the fields that were found since the last call, each with its index.
    pub fn take_fields(&mut self) -> impl Iterator<Item = (usize, FieldValue)> {
        self.fields.iter_mut().flat_map(|fields| fields.take())
    }

    /// Reads the next piece of the body, and passes the decoded bytes to `copy`. After a fault, it
    /// only counts bytes, so each request has at most one fault.
    pub fn feed(&mut self, bytes: &[u8], mut copy: impl FnMut(&[u8])) -> Result<(), Fault> {
        let Some(syntax) = &mut self.syntax else {
            self.request.body_bytes += bytes.len() as u64;
            return Ok(());
        };
        let mut result = Ok(());
        let mut read = |piece: &[u8]| {
            copy(piece);
            self.request.body_bytes += piece.len() as u64;
            if result.is_ok() {
                let fields = self.fields.as_deref_mut();
                result = syntax.feed(self.bom.strip(piece), &mut self.request, fields);
            }
        };
        let decoded = match &mut self.decoder {
            Ok(None) => {
                read(bytes);
                Ok(())
            }
            Ok(Some(decoder)) => decoder.feed(bytes, &mut read),
            Err(fault) => Err(*fault),
        };
        let result = decoded.and(result);
        self.is_cut_short = result.is_ok() && !syntax.is_done();
        if result.is_err() {
            self.stop_parsing();
        }
        // The body of an unknown API may be anything.
        if self.request.operation == Operation::Other { Ok(()) } else { result }
    }

    /// Whether the document has not reached its end. It is `false` for an unreadable body.
    pub fn is_cut_short(&self) -> bool {
        self.is_cut_short
    }

    /// Frees all but the [`Request`], including any field that was not taken.
    pub fn close(&mut self) {
        self.stop_parsing();
        self.fields = None;
    }

    fn stop_parsing(&mut self) {
        self.syntax = None;
        self.decoder = Ok(None);
    }
}

/// Reads the few short fields of a form that matter, as the values that JSON would have.
struct FormReader<F: 'static> {
    multipart: Multipart,
    wanted: &'static [(&'static str, F)],
    /// The meaning of the field that is being read, if it is wanted.
    field: Option<F>,
    /// The start of that field's value.
    value: Vec<u8>,
}

impl<F: Copy> FormReader<F> {
    fn new(multipart: Multipart, wanted: &'static [(&'static str, F)]) -> Self {
        Self { multipart, wanted, field: None, value: Vec::new() }
    }

    fn is_done(&self) -> bool {
        self.multipart.is_done()
    }

    /// Passes each wanted field to `found`, and the pieces of all text fields to `copy`.
    fn feed(
        &mut self,
        input: &[u8],
        mut found: impl FnMut(F, Value<'_>),
        mut copy: impl FnMut(FieldPiece<'_>),
    ) {
        self.multipart.feed(input, &mut |piece| {
            copy(piece);
            match (piece, self.field) {
                (FieldPiece::Name(name), _) => {
                    let wanted = self.wanted.iter().find(|(key, _)| key.as_bytes() == name);
                    self.field = wanted.map(|&(_, field)| field);
                    self.value.clear();
                }
                (FieldPiece::Text(text), Some(_)) => {
                    self.value.extend(text.iter().take(MAX_RAW_NAME - self.value.len()));
                }
                (FieldPiece::End, Some(field)) => found(field, Value::String(&self.value)),
                (_, None) => {}
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::budget::Budget;
    use crate::meter::record::Fault;

    fn read(path: &str, body: &str) -> Request {
        let mut reader = RequestReader::new(Route::find(path).unwrap(), None, &Budget::new(0));
        for byte in body.as_bytes().chunks(1) {
            reader.feed(byte, |_| ()).unwrap();
        }
        reader.request
    }

    #[test]
    fn only_the_top_level_names_the_model() {
        let body =
            r#"{"messages":[{"model":"no","content":"\"model\":\"no\""}],"mod\u0065l":"a\/b"}"#;
        assert_eq!(read("/v1/chat/completions", body).model(), Some("a/b"));
        assert_eq!(read("/v1/chat/completions", "\u{feff}{\"model\":\"m\"}").model(), Some("m"));
        assert_eq!(read("/v1/chat/completions", r#"{"model":""}"#).model(), None);
        assert_eq!(read("/models/e:embedContent", r#"{"model":"models/e"}"#).model(), Some("e"));
        assert_eq!(read("/deployments/d/completions", r#"{"model":"m"}"#).model(), Some("m"));
    }

    #[test]
    fn a_path_with_other_uses_is_metered_only_with_the_right_body() {
        for (path, body, expected) in [
            ("/", r#"{"inputs":"a","parameters":{}}"#, true),
            ("/", r#"{"stream":false,"inputs":"a"}"#, true),
            ("/", r#"{"inputs":"a"}"#, false),
            ("/", r#"{"method":"ping","parameters":{},"stream":true}"#, false),
            ("/score", r#"{"text_1":"a"}"#, true),
            ("/v1/score", r#"{"query":[1,2]}"#, true),
            ("/score", r#"{"data":{"query":"a"}}"#, false),
            ("/api/generate", r#"{"prompt":"a"}"#, true),
            ("/api/generate", r#"{"prompt":"","system":"a"}"#, false),
            ("/api/chat", r#"{"messages":[{"role":"user"}]}"#, true),
            ("/api/chat", r#"{"messages":[]}"#, false),
            ("/v1/chat/completions", "", true),
            ("/invocations", "", true),
        ] {
            assert_eq!(read(path, body).is_inference(), expected, "{path} {body}");
        }
    }

    #[test]
    fn the_flag_the_path_or_the_default_expects_a_stream() {
        for (path, body, expected) in [
            ("/v1/chat/completions", "{}", false),
            ("/v1/chat/completions", r#"{"stream":true}"#, true),
            ("/v1/chat/completions", r#"{"stream":"true"}"#, true),
            ("/v1/chat/completions", r#"{"stream":"false"}"#, false),
            ("/api/chat", r#"{"stream":null}"#, true),
            ("/api/chat", r#"{"stream":false}"#, false),
            ("/generate_stream", r#"{"stream":false}"#, true),
            ("/v2/models/m/generate", r#"{"stream":true}"#, false),
            ("/v1/embeddings", r#"{"stream":true}"#, false),
        ] {
            assert_eq!(read(path, body).expects_stream(), expected, "{path} {body}");
        }
    }

    #[test]
    fn limits_and_choices_are_found_in_every_spelling() {
        for (body, max_tokens, choices) in [
            (r#"{"max_tokens":5,"max_completion_tokens":7,"n":2}"#, Some(7), 2),
            (r#"{"prompt":["a","b","c"],"n":2,"n_predict":-1}"#, None, 6),
            (r#"{"generationConfig":{"maxOutputTokens":9,"candidateCount":3}}"#, Some(9), 3),
            (r#"{"options":{"num_predict":4.0},"n":0,"prompt":[1,2]}"#, Some(4), 1),
            (r#"{"prompt":[[1,2],[3],"c"],"max_tokens":3}"#, Some(3), 3),
            (r#"{"text":["a","b"],"sampling_params":[{"n":2},{"max_new_tokens":3}]}"#, Some(3), 4),
            (r#"{"prompt":["a",7,"b"]}"#, None, 1),
            (r#"{"max_tokens":0,"text":{"format":{}}}"#, None, 1),
        ] {
            let request = read("/v1/completions", body);
            assert_eq!((request.max_tokens(), request.choices()), (max_tokens, choices), "{body}");
        }
    }

    #[test]
    fn the_estimate_counts_text_and_ids_but_no_images() {
        let image =
            r#"{"type":"image_url","image_url":{"url":"data:image/png;base64,AAAAAAAAAAAA"}}"#;
        let chat = format!(
            r#"{{"messages":[{{"content":"1234"}},{{"content":[{image},{{"text":"56789"}}]}}]}}"#
        );
        assert_eq!(read("/v1/chat/completions", &chat).estimated_tokens(), 3);
        assert_eq!(
            read("/v1/completions", r#"{"prompt":[[1,2,3],[40000]]}"#).estimated_tokens(),
            4
        );
        assert_eq!(read("/v1/completions", r#"{"unknown":"12"}"#).estimated_tokens(), 4);
    }

    #[test]
    fn a_document_counts_only_if_it_is_text() {
        let sources = [
            r#"{"type":"text","media_type":"text/plain","data":"12345678"}"#,
            r#"{"data":"AAAAAAAAAAAAAAAA","type":"base64"}"#,
            r#"{"type":"content","content":[{"type":"text","text":"1234"}]}"#,
        ];
        let blocks = sources.map(|source| format!(r#"{{"source":{source}}}"#)).join(",");
        let body = format!(r#"{{"messages":[{{"content":[{blocks}]}}]}}"#);
        assert_eq!(read("/v1/messages", &body).estimated_tokens(), 3);
    }

    #[test]
    fn the_estimate_is_the_same_if_the_client_escapes_its_letters() {
        for word in ["слово ", r"\u0441\u043b\u043e\u0432\u043e "] {
            let body = format!(r#"{{"messages":[{{"content":"{}"}}]}}"#, word.repeat(100));
            for size in [1, 7, body.len()] {
                let route = Route::find("/v1/chat/completions").unwrap();
                let mut reader = RequestReader::new(route, None, &Budget::new(0));
                body.as_bytes().chunks(size).for_each(|piece| reader.feed(piece, |_| ()).unwrap());
                assert_eq!(reader.request().estimated_tokens(), 275, "{word} {size}");
            }
        }
    }

    #[test]
    fn the_body_tells_what_an_invocation_is() {
        for (body, api) in [
            (r#"{"messages":[{}]}"#, "openai_chat"),
            (r#"{"messages":[{}],"documents":["a"]}"#, "openai_chat"),
            (r#"{"input":["a"]}"#, "embeddings"),
            (r#"{"query":"q","documents":["a"]}"#, "rerank"),
            (r#"{"text_1":"q","text_2":"a"}"#, "rerank"),
            (r#"{"texts":["a"],"query":"q"}"#, "rerank"),
            (r#"{"texts":["a"]}"#, "tgi"),
            (r#"{"inputs":"a","query":"q"}"#, "tgi"),
            (r#"{"inputs":"a"}"#, "tgi"),
        ] {
            assert_eq!(read("/invocations", body).api().log_word(), api);
        }
    }

    #[test]
    fn a_body_that_is_no_json_is_one_fault() {
        let mut reader = RequestReader::new(Route::find("/").unwrap(), None, &Budget::new(0));
        assert_eq!(reader.feed(b"model=m", |_| ()), Err(Fault::MalformedRequest));
        assert_eq!(reader.feed(b"&more", |_| ()), Ok(()));
        assert_eq!(reader.request().body_bytes(), 12);
    }

    #[test]
    fn gemini_takes_each_key_in_two_spellings() {
        for body in [
            r#"{"systemInstruction":{"parts":[{"text":"12345678"}]},"generationConfig":{"candidateCount":3}}"#,
            r#"{"system_instruction":{"parts":[{"text":"12345678"}]},"generation_config":{"candidate_count":3}}"#,
        ] {
            let request = read("/models/g:generateContent", body);
            assert_eq!((request.choices(), request.estimated_tokens()), (3, 2), "{body}");
        }
    }
}
