//! Decides a request's outcome, from how the exchange ended and what its answer showed.

use super::ending::Ending;
use super::open::Meter;
use crate::meter::record::{Cause, Outcome, Purpose};

impl Meter {
    pub(super) fn outcome(&self, ending: Ending) -> (Outcome, Option<Cause>) {
        let answer = &self.answer;
        let client_left =
            if answer.outputs().is_some() { Outcome::Cancelled } else { Outcome::Abandoned };
        let failed = |cause: Cause| (cause.outcome().unwrap_or(client_left), Some(cause));
        if let Some(cause) = self.reported_failure() {
            return failed(cause);
        }
        match (answer.unreadable(), ending) {
            (Some(fault), Ending::Clean) => failed(Cause::Unreadable(fault)),
            (None, _) if self.has_bare_end_marker() => failed(Cause::EndedEarly),
            (None, _) if answer.is_finished() => (Outcome::Completed, None),
            // For an API without a terminal event, a clean end completes the answer, unless
            // its last events could not be read.
            (None, Ending::Clean) => match (answer.skipped(), answer.dialect) {
                (None, Some(dialect)) if dialect.ends_with_body => (Outcome::Completed, None),
                (Some(fault), Some(dialect)) if dialect.ends_with_body => {
                    failed(Cause::Unreadable(fault))
                }
                _ => failed(Cause::EndedEarly),
            },
            (_, Ending::ClientLeft) => (client_left, None),
            // The tap can answer 400 only while the upstream has not answered.
            (_, Ending::Failed(Cause::UploadBroken)) if self.head.is_some() => {
                (client_left, Some(Cause::UploadBroken))
            }
            (_, Ending::Failed(cause)) if self.head.is_none() && ending.status() == Some(400) => {
                (Outcome::ClientError, Some(cause))
            }
            (_, Ending::Failed(cause)) => failed(cause),
        }
    }

    /// Whether the answer's end was marked although the answer had not reached it. Gateways add a
    /// marker to a stream that broke off, and some servers to a request that they aborted.
    fn has_bare_end_marker(&self) -> bool {
        let answer = &self.answer;
        let needs_finish_reason = match answer.dialect {
            Some(dialect) => dialect.needs_finish_reason,
            None => self.request().operation().generates(),
        };
        if !answer.is_terminated() || !needs_finish_reason || self.is_acknowledged() {
            return false;
        }
        if !self.has_finish_reason() {
            // A whole answer may have spent its tokens on reasoning that it does not show.
            let is_whole = self.response.as_ref().is_some_and(|it| !it.is_streamed());
            let has_output =
                answer.outputs().is_some() || (is_whole && answer.output(false).tokens > 0);
            return self.expects_finish_reason || !has_output;
        }
        // Some gateways spread one choice over several indexes, and finish only one of them.
        self.expects_finish_reason
            && self.request().choices() > 1
            && answer.has_choice_without_finish_reason()
    }

    /// Whether the whole response says only that the request will run in the background.
    fn is_acknowledged(&self) -> bool {
        self.purpose() == Some(Purpose::Background) && self.head.is_some_and(|it| !it.streamed)
    }

    /// Whether an error in the body came in place of any output and any count.
    fn was_refused_in_body(&self) -> bool {
        self.answer.failure().is_some_and(|cause| cause != Cause::BrokenOff)
            && self.answer.outputs().is_none()
            && !self.answer.has_usage()
    }

    /// Whether the record has token counts. It has if the server accepted the request, or may
    /// have, and the response was readable.
    pub(super) fn has_tokens(&self, outcome: Outcome) -> bool {
        let was_accepted = match self.head {
            Some(_) => self.is_accepted() && !self.was_refused_in_body() && !self.is_acknowledged(),
            None if !self.was_sent || self.request.is_cut_short() => false,
            None => {
                !matches!(outcome, Outcome::Unreachable | Outcome::Rejected | Outcome::ClientError)
            }
        };
        was_accepted && outcome != Outcome::Unreadable && self.answer.unreadable().is_none()
    }
}
