//! Wakes the shard when something that it may be waiting for has changed.

use std::mem;
use std::task::{Context, Poll, Waker};

use super::{Lsn, TransientRoom};

/// Everything about a log that its shard may wait for.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Status {
    pub(super) synced: Lsn,
    /// Whether any queue has a read to retry.
    pub(super) has_loaded: bool,
    pub(super) is_congested: bool,
    pub(super) is_full: bool,
    pub(super) transient_room: TransientRoom,
}

#[derive(Default)]
pub(super) struct StatusWatcher {
    last: Status,
    /// Whether the status has changed since [`poll`](Self::poll) was last ready.
    has_changed: bool,
    waker: Option<Waker>,
}

impl StatusWatcher {
    /// Wakes the shard if `status` differs from the last one.
    pub(super) fn update(&mut self, status: Status) {
        if status == self.last {
            return;
        }
        self.last = status;
        self.has_changed = true;
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    /// Records that the shard has taken the loaded queues, so that the next one counts as a change.
    pub(super) fn clear_loaded(&mut self) {
        self.last.has_loaded = false;
    }

    pub(super) fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        if mem::take(&mut self.has_changed) {
            return Poll::Ready(());
        }
        match &mut self.waker {
            Some(waker) => waker.clone_from(context.waker()),
            None => self.waker = Some(context.waker().clone()),
        }
        Poll::Pending
    }
}
