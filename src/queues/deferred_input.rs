//! The input of a queue that is reading its keys, and so cannot tell a duplicate yet.
//!
//! Publishes wait here, and so do the requests that came after one and must see it. The publishers'
//! credit bounds how many there are.

use std::collections::VecDeque;

use super::engine::Queue;
use crate::base::ClientAddress;
use crate::message::QueueRequest;

/// `P` is a run of publishes, in the form that the queue's type needs.
pub(super) struct DeferredInput<P>(VecDeque<Input<P>>);

pub(crate) enum Input<P> {
    Publish(P),
    Request(ClientAddress, QueueRequest),
}

impl<P> Default for DeferredInput<P> {
    fn default() -> Self {
        Self(VecDeque::new())
    }
}

impl<P> DeferredInput<P> {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub(super) fn must_defer_publishes(&self, queue: &Queue) -> bool {
        queue.is_reading_keys() || !self.is_empty()
    }

    #[inline]
    pub(super) fn must_defer(&self, request: QueueRequest) -> bool {
        !self.is_empty() && !request.is_about_deliveries()
    }

    pub(super) fn push(&mut self, input: Input<P>) {
        self.0.push_back(input);
    }

    /// Whether there is input that the queue can take by now.
    #[inline]
    pub(super) fn is_due(&self, queue: &Queue) -> bool {
        !self.is_empty() && !queue.is_reading_keys()
    }

    /// In the order in which it came.
    pub(super) fn take_all(&mut self) -> VecDeque<Input<P>> {
        std::mem::take(&mut self.0)
    }
}
