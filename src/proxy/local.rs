//! How the tasks of one thread find and wake each other.
//!
//! These are used for every chunk. Unlike tokio's primitives, they take no lock.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::ops::Deref;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};

use slab::Slab;
use tokio::task::yield_now;

/// A signal with one waiting task.
#[derive(Default)]
pub(super) struct Signal {
    is_fired: Cell<bool>,
    waiter: WakerSlot,
}

impl Signal {
    pub(super) fn fire(&self) {
        if !self.is_fired.get() {
            self.is_fired.set(true);
            self.waiter.wake();
        }
    }

    pub(super) fn reset(&self) {
        self.is_fired.set(false);
    }

    pub(super) fn is_fired(&self) -> bool {
        self.is_fired.get()
    }

    /// Whether it has fired. If not, the current task is woken when it does.
    pub(super) fn poll_fired(&self, cx: &Context<'_>) -> bool {
        self.waiter.register(cx);
        self.is_fired.get()
    }

    /// Runs `work` to its end, or returns `None` as soon as the signal has fired.
    pub(super) fn run_until_fired<T>(
        &self,
        mut work: Pin<&mut impl Future<Output = T>>,
    ) -> impl Future<Output = Option<T>> {
        poll_fn(move |cx| {
            if self.poll_fired(cx) {
                return Poll::Ready(None);
            }
            work.as_mut().poll(cx).map(Some)
        })
    }
}

/// The waker of the task that registered last.
#[derive(Default)]
pub(super) struct WakerSlot(RefCell<Option<Waker>>);

impl WakerSlot {
    pub(super) fn register(&self, cx: &Context<'_>) {
        match &mut *self.0.borrow_mut() {
            Some(waker) => waker.clone_from(cx.waker()),
            none => *none = Some(cx.waker().clone()),
        }
    }

    pub(super) fn wake(&self) {
        if let Some(waker) = self.0.take() {
            waker.wake();
        }
    }
}

/// The list through which a thread's tick reaches its open items of one kind.
pub(super) struct Registry<T>(Rc<RefCell<Slab<Rc<T>>>>);

impl<T> Registry<T> {
    pub(super) fn new() -> Self {
        Self(Rc::default())
    }

    pub(super) fn register(&self, item: Rc<T>) -> Registration<T> {
        let place = Place { items: self.0.clone(), key: self.0.borrow_mut().insert(item.clone()) };
        Registration { place, item }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }

    /// Visits all items in batches. Traffic passes between two batches, so that a visit to ten
    /// thousand streams delays no chunk.
    pub(super) async fn visit(&self, mut visit: impl FnMut(&[Rc<T>])) {
        let end = self.0.borrow().iter().next_back().map_or(0, |(last, _)| last + 1);
        let mut batch = Vec::new();
        for first in (0..end).step_by(BATCH_SIZE) {
            if first > 0 {
                yield_now().await;
            }
            // The items are cloned, because a visit may end their registration.
            let keys = first..first + BATCH_SIZE;
            batch.extend(keys.filter_map(|key| self.0.borrow().get(key).cloned()));
            visit(&batch);
            batch.clear();
        }
    }
}

/// Keeps an item in its [`Registry`] until it is dropped.
pub(super) struct Registration<T> {
    place: Place<T>,
    item: Rc<T>,
}

impl<T> Registration<T> {
    /// Returns `None` if the item has another owner, or its registry is being visited.
    pub(super) fn into_inner(self) -> Option<T> {
        drop(self.place);
        Rc::into_inner(self.item)
    }
}

impl<T> Deref for Registration<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.item
    }
}

struct Place<T> {
    items: Rc<RefCell<Slab<Rc<T>>>>,
    key: usize,
}

impl<T> Drop for Place<T> {
    fn drop(&mut self) {
        // The item is dropped after the borrow has ended, since its own drop may reach this list.
        let _item = self.items.borrow_mut().try_remove(self.key);
    }
}

const BATCH_SIZE: usize = 64;
