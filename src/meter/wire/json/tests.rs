use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use serde_json::Value as Json;

use super::Shape::*;
use super::{MAX_SCALAR, Malformed, Parser, Precedent, Shape, Skip, Value, Visitor};

static SHAPE: Shape<char> = Object(&[
    ("v", Value('v')),
    ("t", Text('t')),
    ("r", Raw('r')),
    ("g", Group('g', &[("v", Value('w')), ("t", Array(&Text('u')))])),
    ("l", List('l', &Either(&[Text('e'), Object(&[("v", Value('x'))]), Value('y')]))),
]);

/// What was visited, with the pieces of each text joined.
#[derive(Debug, Default, PartialEq)]
struct Visits {
    all: Vec<(char, Vec<u8>)>,
    text: Vec<u8>,
    begun: Vec<(char, usize)>,
}

impl Visitor<char> for Visits {
    fn value(&mut self, field: char, value: Value<'_>) {
        let spelling = match value {
            Value::Bool(value) => value.to_string().into(),
            Value::Number(bytes) | Value::String(bytes) => bytes.into(),
            Value::Container => "container".into(),
        };
        self.all.push((field, spelling));
    }

    fn text(&mut self, _: char, piece: &[u8]) {
        self.text.extend_from_slice(piece);
    }

    fn begin(&mut self, field: char) {
        self.begun.push((field, self.all.len()));
    }

    fn end(&mut self, field: char) {
        self.all.push((field, std::mem::take(&mut self.text)));
    }
}

/// Reads one whole document in pieces of these sizes, over and over.
fn visits(mut document: &[u8], sizes: &[usize]) -> Result<Vec<(char, Vec<u8>)>, Malformed> {
    let mut parser = Parser::new(&SHAPE);
    let mut visits = Visits::default();
    for &size in sizes.iter().cycle() {
        let mut piece = document.split_off(..size.min(document.len())).unwrap();
        parser.feed(&mut piece, &mut visits)?;
        assert!(piece.is_empty() && parser.open.len() <= 3 && parser.scalar.len() <= MAX_SCALAR);
        if document.is_empty() {
            break;
        }
    }
    assert!(parser.is_done());
    Ok(visits.all)
}

fn read(document: &str) -> Result<String, Malformed> {
    let whole = visits(document.as_bytes(), &[usize::MAX]);
    assert_eq!(visits(document.as_bytes(), &[1]), whole);
    Ok(whole?.iter().map(|(field, text)| format!("{field}={};", text.escape_ascii())).collect())
}

/// The same visits, from a document that serde_json holds.
fn expect(shape: &Shape<char>, json: &Json, spell: Spell, to: &mut Vec<(char, Vec<u8>)>) -> bool {
    let (field, text) = match (shape, json) {
        (Either(shapes), _) => return shapes.iter().any(|shape| expect(shape, json, spell, to)),
        (Value(_), Json::Null) => return true,
        (Value(field), Json::Object(_) | Json::Array(_)) => (field, "container".into()),
        (Value(field) | Text(field), Json::String(text)) => (field, text.clone()),
        (Value(field), _) | (Raw(field), Json::Object(_) | Json::Array(_)) => (field, spell(json)),
        (Raw(field), Json::String(_)) => (field, spell(json)[1..spell(json).len() - 1].into()),
        (Object(keys) | Group(_, keys), Json::Object(members)) => {
            for (key, value) in members {
                let shape = keys.iter().find(|(name, _)| name == key);
                shape.map(|(_, shape)| expect(shape, value, spell, to));
            }
            let Group(field, _) = shape else { return true };
            (field, String::new())
        }
        (Array(item) | List(_, item), Json::Array(items)) => {
            for value in items {
                expect(item, value, spell, to);
            }
            let List(field, _) = shape else { return true };
            (field, String::new())
        }
        _ => return false,
    };
    to.push((*field, text.into()));
    true
}

type Spell = fn(&Json) -> String;

/// As Python writes it: spaces, and every character beyond ASCII escaped.
fn spaced(json: &Json) -> String {
    let join = |parts: Vec<String>| parts.join(" ,\r\n\t");
    let member = |(key, value): (&String, _)| {
        format!("{} : {}", spaced(&key.as_str().into()), spaced(value))
    };
    let escape = |unit: u16| match unit {
        0..0x80 => char::from(unit as u8).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    match json {
        Json::Array(items) => format!("[ {} ]", join(items.iter().map(spaced).collect())),
        Json::Object(members) => format!("{{ {} }}", join(members.iter().map(member).collect())),
        _ => json.to_string().encode_utf16().map(escape).collect(),
    }
}

fn document() -> impl Strategy<Value = Json> {
    let tricky: Vec<_> = "\"\\\\/{}[],:au \n\r\t\u{8}\u{c}\0é好🙂\u{2028}".chars().collect();
    let leaf = prop_oneof![
        1 => any::<Option<bool>>().prop_map(Json::from),
        1 => any::<i64>().prop_map(Json::from),
        1 => any::<f64>().prop_map(Json::from),
        4 => vec(select(tricky), 0..12).prop_map(|text| String::from_iter(text).into()),
    ];
    let object = |value: BoxedStrategy<Json>, most| {
        let key = select(&["v", "t", "r", "g", "l", "", "vv", "\"v", "é"][..]);
        btree_map(key, value, 0..most).prop_map(Json::from_iter)
    };
    let value = leaf.prop_recursive(4, 40, 5, move |inner| {
        prop_oneof![vec(inner.clone(), 0..5).prop_map(Json::from), object(inner, 5)]
    });
    object(value.boxed(), 8)
}

/// Says whether the precedent fits, and asserts that it then reads what the pass reads.
fn fits(earlier: &[u8], later: &[u8]) -> bool {
    let Some(precedent) = Precedent::new(&SHAPE, earlier) else { return false };
    let (mut by_precedent, mut by_pass) = (Visits::default(), Visits::default());
    let length = precedent.read(later, &mut by_precedent);
    if let Some(length) = length {
        let (mut parser, mut rest) = (Parser::new(&SHAPE), later);
        assert_eq!(parser.feed(&mut rest, &mut by_pass), Ok(()));
        assert!(parser.is_done());
        assert_eq!(length, later.len() - rest.len());
    }
    assert_eq!(by_precedent, by_pass, "{}", later.escape_ascii());
    length.is_some()
}

#[test]
fn a_precedent_fits_other_values_and_nothing_else() {
    let earlier = br#"{"id":"a","v":9,"x":null,"g":{"t":["b"],"v":null},"r":[1]  }"#;
    for (later, expected) in [
        (r#"{"id":"abc","v":90,"x":{"a":[]},"g":{"t":["\n\u597d"],"v":"stop"},"r":[1,2]  }"#, true),
        (r#"{"id":"a","v":9,"x":null,"g":{"t":[""],"v":null},"r":[1]     }"#, true),
        (r#"{"id":"a","v":9,"x":null,"g":{"t":["b"],"v":null},"r":[1]}{"#, true),
        (r#"{"id":"a","t":9,"x":null,"g":{"t":["b"],"v":null},"r":[1]  }"#, false),
        (r#"{"id":"a","v":9,"x":null,"g":{"t":["b","c"],"v":null},"r":[1]  }"#, false),
        (r#"{"id":"a","v":9,"x":nul,"g":{"t":["b"],"v":null},"r":[1]  }"#, false),
        (r#"{"id":"a","v":9,"x":null,"g":{"t":["b"],"v":null},"r":[1]  "#, false),
    ] {
        assert_eq!(fits(earlier, later.as_bytes()), expected, "{later}");
    }
}

/// Gives some of the values that hold no others the values of `news`.
fn vary(json: &mut Json, news: &mut impl Iterator<Item = Option<Json>>) {
    match json {
        Json::Array(items) => items.iter_mut().for_each(|item| vary(item, news)),
        Json::Object(members) => members.values_mut().for_each(|value| vary(value, news)),
        _ => *json = news.next().flatten().unwrap_or(json.take()),
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 500,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn it_agrees_with_serde_json_however_a_document_is_cut(
        document in document(),
        sizes in vec(prop_oneof![1..24usize, 24..400usize], 1..8),
    ) {
        for spell in [Json::to_string, spaced] {
            let text = spell(&document);
            let mut expected = Vec::new();
            expect(&SHAPE, &serde_json::from_str(&text).unwrap(), spell, &mut expected);
            prop_assert_eq!(visits(text.as_bytes(), &sizes), Ok(expected), "{}", text);
        }
    }

    #[test]
    fn a_precedent_reads_what_the_pass_reads(
        earlier in document(),
        news in vec(proptest::option::of(document().prop_map(|mut it| it["v"].take())), 0..12),
        damage in vec((any::<prop::sample::Index>(), select(&br#""\{}[],: 0n"#[..])), 0..3),
    ) {
        let mut later = earlier.clone();
        vary(&mut later, &mut news.into_iter());
        for spell in [Json::to_string, spaced] {
            let (earlier, mut later) = (spell(&earlier).into_bytes(), spell(&later).into_bytes());
            prop_assert_eq!(fits(&earlier, &earlier), Precedent::new(&SHAPE, &earlier).is_some());
            fits(&earlier, &later);
            for &(at, byte) in &damage {
                later.insert(at.index(later.len()), byte);
                fits(&earlier, &later);
            }
        }
    }

    #[test]
    fn a_long_string_ends_at_its_first_unescaped_quote(
        runs in vec((select(vec!["\"", "a\"", "\\", "a"]), 1..150usize), 0..8),
        size in 1..700usize,
    ) {
        let text: String = runs.iter().map(|(run, times)| run.repeat(*times)).collect();
        let string = Json::from(text).to_string();
        let tail = "a".repeat(200);
        let rest = format!("{}{tail}", &string[1..]);
        let mut skip = Skip::new(b'"');
        let mut read = 0;
        for mut piece in rest.as_bytes().chunks(size) {
            let (contents, closed) = skip.feed(&mut piece);
            read += contents.len();
            if closed {
                break;
            }
        }
        prop_assert_eq!(read, string.len() - 2);
    }
}

#[test]
fn what_python_writes_beyond_the_standard_does_no_harm() {
    let document = r#"{"a":NaN,"v":-Infinity,"l":[Infinity],"v":1}"#;
    assert_eq!(read(document).unwrap(), "v=-Infinity;y=Infinity;l=;v=1;");
}

#[test]
fn every_short_escape_is_undone() {
    assert_eq!(read(r#"{"t":"\b\f\n\r\t\/\\\""}"#).unwrap(), r#"t=\x08\x0c\n\r\t/\\\";"#);
}

#[test]
fn an_escape_that_means_nothing_is_a_replacement_character() {
    for (escaped, text) in [
        (r"\ud83d", "?"),
        (r"\ude42a", "?a"),
        (r"\ud83da", "?a"),
        (r"\ud83d\n", "?\n"),
        (r"\ud83d\ud83d\uDE42", "?🙂"),
        (r"\x", "?"),
        (r"\u12", "?"),
    ] {
        let [found, expected] = [escaped, &text.replace('?', "\u{fffd}")]
            .map(|text| read(&format!(r#"{{"t":"{text}"}}"#)).unwrap());
        assert_eq!(found, expected, "{escaped}");
    }
}

#[test]
fn broken_structure_is_malformed() {
    for document in [
        r#"{"v"1}"#,
        r#"{"v":}"#,
        r#"{"v":nul}"#,
        "{v:1}",
        r#"{"v":1,}"#,
        "{]",
        r#"{"l":[1}"#,
        r#"{"l":[1 2]}"#,
    ] {
        assert_eq!(read(document), Err(Malformed), "{document}");
    }
}

#[test]
fn neither_length_nor_depth_takes_memory() {
    let long = "7".repeat(9000);
    let deep = "[".repeat(9000) + &"]".repeat(9000);
    let document = format!(r#"{{"{long}":{long},"l":[{deep}],"v":"{long}"}}"#);
    assert_eq!(read(&document).unwrap(), format!("y=container;l=;v={};", &long[..MAX_SCALAR]));
}

#[test]
fn what_follows_the_document_is_left() {
    let mut parser = Parser::new(&SHAPE);
    let mut input = &b"{} {}!"[..];
    for rest in [" {}!", "!"] {
        parser.feed(&mut input, &mut Visits::default()).unwrap();
        assert_eq!((parser.is_done(), input), (true, rest.as_bytes()));
        parser.reset();
    }
}

#[test]
fn a_count_is_a_whole_number_that_fits() {
    let count = |digits: &str| Value::Number(digits.as_bytes()).count();
    assert_eq!(["7", "7.0", "7e2"].map(count), [Some(7), Some(7), Some(700)]);
    assert_eq!(["-1", "7.5", "4294967296", "NaN"].map(count), [None; 4]);
    assert_eq!(Value::String(b"7").count(), None);
}
