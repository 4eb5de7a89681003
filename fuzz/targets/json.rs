//! The JSON pass reads the same however a document is cut, and takes whatever serde_json takes.
//! A precedent reads what the pass reads.

#![no_main]

use tokentap::internals::meter::wire::json::Shape::{
    self, Array, Either, Group, List, Object, Raw, Text,
};
use tokentap::internals::meter::wire::json::{Parser, Precedent, Value, Visitor};
use tokentap_fuzz::however_cut;

static SHAPE: Shape<char> = Either(&[
    Text('s'),
    Array(&Raw('a')),
    Object(&[
        ("v", Shape::Value('v')),
        ("t", Text('t')),
        ("g", Group('g', &[("l", List('l', &Either(&[Raw('r'), Shape::Value('w')])))])),
    ]),
]);

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [cut, document @ ..] = input else { return };
    // Only the byte after it ends a bare number.
    let (visits, is_done) = however_cut(&[document, b" "].concat(), *cut, |mut pieces| {
        let mut parser = Parser::new(&SHAPE);
        let mut visits = Visits::default();
        let result = pieces.try_for_each(|mut piece| parser.feed(&mut piece, &mut visits));
        (visits, result.map(|()| parser.is_done()))
    });
    if let Ok(value) = serde_json::from_slice::<serde_json::Value>(document) {
        assert_eq!(is_done, Ok(true));
        if let Some(text) = value.as_str() {
            assert_eq!(visits.0, format!("{text}<s>").as_bytes());
        }
    }
    check_precedent(document);
});

/// The input's first document is the precedent for what follows it.
fn check_precedent(input: &[u8]) {
    let Some((length, _)) = pass(input) else { return };
    let (earlier, later) = input.split_at(length);
    let Some(precedent) = Precedent::new(&SHAPE, earlier) else { return };
    let mut visits = Visits::default();
    match precedent.read(later, &mut visits) {
        Some(length) => assert_eq!(Some((length, visits)), pass(later)),
        None => assert_eq!(visits, Visits::default()),
    }
}

fn pass(input: &[u8]) -> Option<(usize, Visits)> {
    let (mut parser, mut rest, mut visits) = (Parser::new(&SHAPE), input, Visits::default());
    parser.feed(&mut rest, &mut visits).ok()?;
    parser.is_done().then(|| (input.len() - rest.len(), visits))
}

#[derive(Debug, Default, PartialEq)]
struct Visits(Vec<u8>);

impl Visitor<char> for Visits {
    fn value(&mut self, field: char, value: Value<'_>) {
        self.0.extend_from_slice(format!("<{field}={value:?}>").as_bytes());
    }

    fn text(&mut self, _: char, piece: &[u8]) {
        self.0.extend_from_slice(piece);
    }

    fn end(&mut self, field: char) {
        self.0.extend_from_slice(format!("<{field}>").as_bytes());
    }
}
