//! Gives back the memory of the read buffer that hyper holds while a request waits.
//!
//! An upload makes that buffer grow, and hyper keeps it only to notice the client's close. In an
//! overload, thousands of them would be half of the tap's memory.

use std::cell::Cell;
use std::task::Context;

use tokio::io::ReadBuf;

use super::local::WakerSlot;
use crate::base::memory;

/// Watches one connection's reads. A request that is answered before the next tick pays nothing.
#[derive(Default)]
pub(super) struct UnusedBuffer {
    state: Cell<State>,
    reader: WakerSlot,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    InUse,
    Empty,
    /// A tick has found it empty, and has woken its reader to show it again.
    Due,
    GivenBack,
}

impl UnusedBuffer {
    /// Notes a read that has brought bytes.
    pub(super) fn note_use(&self) {
        self.state.set(State::InUse);
    }

    /// Notes a read into `buffer` that is pending.
    pub(super) fn note_pending(&self, cx: &Context<'_>, buffer: &mut ReadBuf<'_>) {
        match self.state.get() {
            State::InUse if buffer.remaining() >= LARGE => {
                self.reader.register(cx);
                self.state.set(State::Empty);
            }
            State::Due => {
                memory::return_unfilled(buffer);
                self.state.set(State::GivenBack);
            }
            _ => {}
        }
    }

    pub(super) fn tick(&self) {
        if self.state.get() == State::Empty {
            self.state.set(State::Due);
            self.reader.wake();
        }
    }
}

/// A smaller buffer has too few whole pages to be worth a system call.
const LARGE: usize = 16 << 10;
