//! Tells new content from repeated content in a Responses stream.
//!
//! Such a stream gives the same content up to four times, each time in a larger unit. Some servers
//! leave out the smaller units, so the content counts wherever it first appears.

use super::event::Delta;

/// The unit in which an event gives its content.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unit {
    Delta,
    /// The whole text, or all the arguments.
    Whole,
    Part,
    Item,
}

/// Where in a stream some content was.
#[derive(Clone, Copy, Debug)]
pub(super) struct Place {
    pub(super) unit: Unit,
    /// The index of the output item, if the server gives one.
    pub(super) item: Option<u32>,
}

impl Place {
    /// Whether content here is new, if the latest content of its kind was at `latest`.
    fn is_new_after(self, latest: Self) -> bool {
        match (self.item, latest.item) {
            _ if self.unit == Unit::Delta => true,
            (Some(item), Some(latest_item)) if item != latest_item => item > latest_item,
            _ => self.unit == latest.unit,
        }
    }
}

/// Remembers where new content of each kind last was.
#[derive(Debug, Default)]
pub(super) struct Repeats([Option<Place>; 4]);

impl Repeats {
    /// Removes from `delta` what earlier events have given.
    pub(super) fn remove_from(&mut self, delta: &mut Delta, place: Place) {
        let texts =
            [&mut delta.answer, &mut delta.reasoning, &mut delta.tool_name, &mut delta.tool];
        for (latest, text) in self.0.iter_mut().zip(texts) {
            if text.bytes() > 0 && latest.is_none_or(|latest| place.is_new_after(latest)) {
                *latest = Some(place);
            } else {
                text.clear();
            }
        }
        if delta.tool_name.bytes() == 0 {
            delta.tool_names = 0;
        }
    }
}
