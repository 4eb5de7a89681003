//! Text from clients and logs, as it may appear on a page.

use maud::Render;

use crate::base::text;

/// Wraps text that a client may have chosen. It spells out control characters and direction
/// marks, which HTML escaping leaves in and which could reorder a line.
pub struct Printable<'a>(pub &'a str);

impl Render for Printable<'_> {
    fn render_to(&self, buffer: &mut String) {
        text::printable(self.0).render_to(buffer);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markup_and_direction_marks_stay_text() {
        let shown = Printable("<a b=\"c\">&\0\u{202e}").render().into_string();
        assert_eq!(shown, r"&lt;a b=&quot;c&quot;&gt;&amp;\u{0}\u{202e}");
    }
}
