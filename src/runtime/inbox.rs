//! A lock-free queue with many senders and one reader. Sending never waits: two shards that waited on each other's
//! full queues would deadlock. Credit bounds what is sent instead.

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

    /// What has arrived by now. What arrives meanwhile is left, so that a busy sender cannot keep the reader here.
    pub fn take(&self) -> impl Iterator<Item = T> {
        (0..self.items.len()).map_while(|_| self.items.pop())
    }

    pub(crate) fn poll_ready(&self, context: &mut Context) -> Poll<()> {
        if self.items.is_empty() {
            self.reader.register(context.waker());
        }
        if self.items.is_empty() {
            Poll::Pending
        } else {
            Poll::Ready(())
        }
    }
}
