//! Formats text for people: it makes untrusted text safe to print, and figures easy to read.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};

use unicode_width::UnicodeWidthStr;

/// What stands in for a figure that does not exist.
pub const ABSENT: &str = "-";

/// Replaces each character that could control a terminal or reorder a line with its escape.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(needs_escape) {
        return text.into();
    }
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        if needs_escape(character) {
            shown.extend(character.escape_default());
        } else {
            shown.push(character);
        }
    }
    shown.into()
}

/// Whether this is a control character, a line separator or a mark of writing direction.
fn needs_escape(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}' | '\u{200f}')
        || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Like [`printable`], and ends each run of right-to-left words with an invisible left-to-right
/// mark. Without it, the figures and names that follow would be drawn into the run, in reverse.
pub fn isolated(text: &str) -> Cow<'_, str> {
    let text = printable(text);
    if !text.contains(is_right_to_left) {
        return text;
    }
    let mut shown = String::new();
    let mut words = text.split(' ').peekable();
    while let Some(word) = words.next() {
        let goes_on = word.ends_with(is_right_to_left)
            && words.peek().is_some_and(|next| next.starts_with(is_right_to_left));
        shown.push_str(word);
        shown.extend((word.contains(is_right_to_left) && !goes_on).then_some('\u{200e}'));
        shown.extend(words.peek().map(|_| ' '));
    }
    shown.into()
}

/// Whether it lies in the blocks that Unicode keeps for right-to-left scripts.
fn is_right_to_left(character: char) -> bool {
    matches!(character, '\u{590}'..='\u{8ff}' | '\u{fb1d}'..='\u{fdff}' | '\u{fe70}'..='\u{fefc}')
        || matches!(character, '\u{10800}'..='\u{10fff}' | '\u{1e800}'..='\u{1efff}')
}

/// Shortens the names that stand together on a page, so that no two of them look alike.
pub struct ShortNames<'a>(BTreeMap<&'a str, String>);

impl<'a> ShortNames<'a> {
    /// A name of over `limit` characters loses its middle, unless another would then equal it.
    pub fn new(names: impl IntoIterator<Item = &'a str>, limit: usize) -> Self {
        let mut alike = BTreeMap::<String, BTreeSet<&str>>::new();
        for name in names {
            let mut characters: Vec<_> = name.chars().collect();
            if characters.len() > limit {
                let tail = limit.saturating_sub(1) / 2;
                characters.splice(limit / 2..characters.len() - tail, ['…']);
            }
            alike.entry(String::from_iter(characters)).or_default().insert(name);
        }
        let distinct = alike.into_iter().filter(|(_, names)| names.len() == 1);
        Self(distinct.filter_map(|(short, names)| Some((*names.first()?, short))).collect())
    }

    /// A name that was not given to [`Self::new`] stays whole.
    pub fn of<'b>(&'b self, name: &'b str) -> &'b str {
        self.0.get(name).map_or(name, String::as_str)
    }
}

/// Shortens the text to `limit` characters, the last of which is then an ellipsis.
pub fn clipped(text: &str, limit: usize) -> Cow<'_, str> {
    match text.chars().nth(limit) {
        None => text.into(),
        Some(_) => text.chars().take(limit.saturating_sub(1)).chain(['…']).collect(),
    }
}

/// Wraps the text to `width` columns. The first line starts with `lead`, the others are indented as
/// far, and every line ends with a newline.
pub fn wrapped(lead: &str, text: &str, width: usize) -> String {
    let mut lines = String::new();
    let mut line = lead.to_owned();
    for word in isolated(text).split_inclusive(' ') {
        if line.len() > lead.len() && line.width() + word.trim_end().width() > width {
            lines.extend([line.trim_end(), "\n"]);
            line = " ".repeat(lead.len());
        }
        line.push_str(word);
    }
    lines + line.trim_end() + "\n"
}

/// A whole number with separators: `1,234,567`.
pub fn count(count: u64) -> String {
    let mut digits = count.to_string();
    for at in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(at, ',');
    }
    digits
}

/// A count and its noun, as in `1 file` or `2 files`.
pub fn plural(how_many: u64, noun: &str) -> String {
    let ending = match noun {
        _ if how_many == 1 => "",
        _ if noun.ends_with('s') || noun.ends_with("ch") => "es",
        _ => "s",
    };
    format!("{} {noun}{ending}", count(how_many))
}

/// Like [`number`], but a whole number has no decimals.
pub fn amount(value: f64) -> String {
    if value.fract() == 0.0 { count(value as u64) } else { number(value) }
}

/// A number to three significant digits, or whole if it has more: `0.435`, `20.0`, `3,012`.
pub fn number(value: f64) -> String {
    match value {
        _ if !value.is_finite() => ABSENT.into(),
        ..0.0 => format!("-{}", number(-value)),
        ..1e-9 => "0".into(),
        99.95.. => count(value.round() as u64),
        _ => {
            // Dividing by 0.9995 gives 9.996, which rounds to 10.0, the decimals of 10.
            let decimals = 2.0 - (value / 0.9995).log10().floor();
            format!("{value:.*}", decimals as usize)
        }
    }
}

/// Seconds in the unit that suits them: `25.0 ms`, `2.80 s`, `4 min 10 s`, `3 d 2 h`.
pub fn duration(seconds: f64) -> String {
    let in_two_units = |small_seconds: f64, per_large: u64, large: &str, small: &str| {
        let total = (seconds / small_seconds).round() as u64;
        match (count(total / per_large), total % per_large) {
            (whole, 0) => format!("{whole} {large}"),
            (whole, rest) => format!("{whole} {large} {rest} {small}"),
        }
    };
    match seconds {
        _ if !seconds.is_finite() => ABSENT.into(),
        ..0.9995 => format!("{} ms", number(seconds * 1e3)),
        ..59.95 => format!("{} s", number(seconds)),
        ..3_599.5 => in_two_units(1.0, 60, "min", "s"),
        ..86_370.0 => in_two_units(60.0, 60, "h", "min"),
        _ => in_two_units(3_600.0, 24, "d", "h"),
    }
}

/// A share as `80.0%` or `99.95%`. It is never rounded to 100% or to 0%.
pub fn percent(share: f64) -> String {
    match share {
        _ if !share.is_finite() => ABSENT.into(),
        0.0 => "0%".into(),
        1.0 => "100%".into(),
        0.0..0.001 => "<0.1%".into(),
        0.9999..1.0 if share > 0.9999 => ">99.99%".into(),
        0.98..1.0 => format!("{:.2}%", share * 100.0),
        _ => format!("{:.1}%", share * 100.0),
    }
}

/// A target as it was written: `99%`, `99.995%`.
pub fn target(share: f64) -> String {
    format!("{}%", (share * 1e8).round() / 1e6)
}

/// Writes as much of a range as is known, or returns `None` without its low end.
pub fn range(low: Option<f64>, estimate: Option<f64>, high: Option<f64>) -> Option<String> {
    let low = number(low?);
    Some(match (estimate.map(number), high.map(number)) {
        (Some(estimate), Some(high)) => format!("about {estimate} ({low} to {high})"),
        (None, Some(high)) => format!("{low} to {high}"),
        (_, None) => format!("{low} or more"),
    })
}

/// Shows the value, or [`ABSENT`] if there is none.
pub fn or_absent<T>(value: Option<T>, show: impl FnOnce(T) -> String) -> String {
    value.map_or(ABSENT.into(), show)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_that_controls_a_terminal_is_left() {
        assert_eq!(printable("llama-3 好 é \\"), "llama-3 好 é \\");
        assert_eq!(printable("a\x1b[2J\r\n\x07"), r"a\u{1b}[2J\r\n\u{7}");
        assert_eq!(printable("\u{9b}\u{7f}\u{202e}\u{2066}"), r"\u{9b}\u{7f}\u{202e}\u{2066}");
    }

    #[test]
    fn right_to_left_words_end_before_their_neighbours() {
        let marks = |text| isolated(text).replace('\u{200e}', "|");
        assert_eq!(marks("acme 12%"), "acme 12%");
        assert_eq!(marks("אב גד 12%, דה-1, وز"), "אב גד| 12%, דה-1,| وز|");
    }

    #[test]
    fn names_that_are_cut_stay_distinct() {
        let names = ["short", "customer-1", "customer-2", "one-1-of-two", "one-2-of-two", "short"];
        let short = ShortNames::new(names, 6);
        let expected = ["short", "cus…-1", "cus…-2", "one-1-of-two", "one-2-of-two", "short"];
        assert_eq!(names.map(|name| short.of(name)), expected);
    }

    #[test]
    fn long_text_is_clipped_between_characters() {
        assert_eq!(clipped("好好好", 3), "好好好");
        assert_eq!(clipped("好好好好", 3), "好好…");
    }

    #[test]
    fn numbers_have_three_digits_or_all_their_units() {
        assert_eq!([0, 999, 1000, 1_234_567].map(count), ["0", "999", "1,000", "1,234,567"]);
        assert_eq!(
            [0.0, 0.004_351, 0.9996, 9.996, 20.0, 99.96, 3012.4, -1.5, f64::NAN].map(number),
            ["0", "0.00435", "1.00", "10.0", "20.0", "100", "3,012", "-1.50", "-"]
        );
    }

    #[test]
    fn a_duration_that_rounds_up_takes_the_next_unit() {
        assert_eq!(
            [0.0, 0.0005, 0.025, 0.9996, 2.8, 59.96].map(duration),
            ["0 ms", "0.500 ms", "25.0 ms", "1.00 s", "2.80 s", "1 min"]
        );
        assert_eq!(
            [250.0, 3599.6, 5400.0, 86_399.0, 266_400.0, f64::INFINITY].map(duration),
            ["4 min 10 s", "1 h", "1 h 30 min", "1 d", "3 d 2 h", "-"]
        );
    }

    #[test]
    fn a_share_is_never_rounded_to_all_or_none() {
        assert_eq!(
            [0.0, 0.000_01, 0.8, 0.99, 0.9999, 0.999_999, 1.0, f64::NAN].map(percent),
            ["0%", "<0.1%", "80.0%", "99.00%", "99.99%", ">99.99%", "100%", "-"]
        );
    }
}
