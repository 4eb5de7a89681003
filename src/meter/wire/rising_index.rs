//! Joins the choices of a server that numbers its tokens in the choice's index, as TGI did.

use super::event::Event;

/// Follows the index of a response's events for as long as it rises with each.
#[derive(Clone, Copy, Debug, Default)]
pub(super) enum RisingIndex {
    /// One choice was asked for, and no event has named it yet.
    Possible,
    Rising {
        first: u32,
        last: u32,
    },
    /// Each index is a choice of its own.
    #[default]
    RuledOut,
}

impl RisingIndex {
    /// Gives the event's choice the first index of the run, if it continues the run.
    pub(super) fn renumber(&mut self, event: &mut Event) {
        let delta = match event.deltas_mut() {
            [] => return,
            [delta] => delta,
            _ => {
                *self = Self::RuledOut;
                return;
            }
        };
        let index = delta.index();
        let first = match *self {
            Self::Possible => index,
            Self::Rising { first, last } if index > last => first,
            // An event that only ends the answer has no new token to number.
            Self::Rising { first, last } if index == last && !delta.has_output() => first,
            Self::Rising { .. } | Self::RuledOut => {
                *self = Self::RuledOut;
                return;
            }
        };
        *self = match delta.finish {
            Some(_) => Self::RuledOut,
            None => Self::Rising { first, last: index },
        };
        delta.index = Some(first);
        event.usage_choice = event.usage_choice.and(Some(first));
    }
}
