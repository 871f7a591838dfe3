//! A lock-free queue with many senders and one reader.
//!
//! Sending must never wait, because two shards that waited on each other's full queues would
//! deadlock. Credit bounds what is sent instead.

use std::task::{Context, Poll};

use atomic_waker::AtomicWaker;
use crossbeam_queue::SegQueue;

#[derive(Debug)]
pub struct Inbox<T> {
    items: SegQueue<T>,
    reader: AtomicWaker,
}

impl<T> Default for Inbox<T> {
    fn default() -> Self {
        Self {
            items: SegQueue::new(),
            reader: AtomicWaker::new(),
        }
    }
}

impl<T> Inbox<T> {
    pub fn send(&self, item: T) {
        self.items.push(item);
        self.reader.wake();
    }

    /// Takes what has arrived by now. Later items are left, so that a busy sender cannot keep the
    /// reader here for ever.
    pub fn take(&self) -> impl Iterator<Item = T> {
        (0..self.items.len()).map_while(|_| self.items.pop())
    }

    pub(crate) fn poll_ready(&self, context: &mut Context) -> Poll<()> {
        if self.items.is_empty() {
            self.reader.register(context.waker());
        }
        // Look again, since an item may have been sent just before the waker was registered.
        if self.items.is_empty() {
            Poll::Pending
        } else {
            Poll::Ready(())
        }
    }
}
