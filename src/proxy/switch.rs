//! A flag by which one task tells another on the same thread to stop.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

#[derive(Default)]
pub(super) struct Switch {
    is_thrown: Cell<bool>,
    watcher: RefCell<Option<Waker>>,
}

impl Switch {
    pub(super) fn throw(&self) {
        if !self.is_thrown.replace(true) {
            self.watcher.take().into_iter().for_each(Waker::wake);
        }
    }

    /// If it is not thrown, this task is the one to be woken when it is.
    pub(super) fn poll_thrown(&self, cx: &Context<'_>) -> bool {
        match &mut *self.watcher.borrow_mut() {
            Some(watcher) => watcher.clone_from(cx.waker()),
            none => *none = Some(cx.waker().clone()),
        }
        self.is_thrown.get()
    }

    /// Runs `work` until it is done or the switch is thrown.
    pub(super) fn allows<T>(
        &self,
        mut work: Pin<&mut impl Future<Output = T>>,
    ) -> impl Future<Output = Option<T>> {
        poll_fn(move |cx| match self.poll_thrown(cx) {
            true => Poll::Ready(None),
            false => work.as_mut().poll(cx).map(Some),
        })
    }
}
