//! What one log owes to publishers: confirms, which wait for the sync, and flow-control credit,
//! which waits for the disk to catch up. A confirm waits here only for the sync of this log's
//! classic queues. A proxied queue's confirm arrives here only after its serving node has done any
//! sync or Raft commit that it needs.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use crate::base::{Address, ClientAddress, QueueId};
use crate::catalog::QueueDef;
use crate::message::{Event, Outbox};
use crate::runtime::disk::Disk;
use crate::storage::{Lsn, Store, TransientRoom};

/// A queue with more than this has a backlog, and its consumers alone will not free memory soon.
const BACKLOG_BYTES: u64 = 1 << 20;
/// About what a message takes in memory beside its body.
const MESSAGE_OVERHEAD_BYTES: u64 = 128;

/// A queue's answer to a publish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum PublishOutcome {
    Ack,
    /// The queue is full.
    Nack,
    /// A nack because the queue could not be reached. It may have the message all the same.
    Unreachable,
}

impl PublishOutcome {
    #[inline(always)]
    pub(super) fn from_accepted(is_accepted: bool) -> Self {
        if is_accepted { Self::Ack } else { Self::Nack }
    }

    /// The event for `count` confirms with this outcome, numbered from `first`.
    #[inline(always)]
    pub(super) fn to_event(self, first: u64, count: u32) -> Event {
        Event::Confirmed {
            first,
            count,
            accepted: self == Self::Ack,
        }
    }
}

/// Adds the confirms of `next` to `event`, if they continue its run of like confirms. Returns whether
/// they did.
#[inline(always)]
pub(super) fn try_merge_confirms(event: &mut Event, next: Event) -> bool {
    if let Event::Confirmed {
        first,
        count,
        accepted,
    } = event
        && let Event::Confirmed {
            first: next_first,
            count: next_count,
            accepted: next_accepted,
        } = next
        && *first + u64::from(*count) == next_first
        && *accepted == next_accepted
    {
        *count += next_count;
        return true;
    }
    false
}

type Batch = Vec<(ClientAddress, Event)>;

/// Add confirms and credit as publishes are handled, and call [`send`](Self::send) at the end of
/// each flush.
#[derive(Debug, Default)]
pub(crate) struct ConfirmsAndCredit {
    /// Those that wait for nothing.
    ready: Batch,
    /// Those that need a sync which has not been asked for yet.
    unsynced: Batch,
    /// Those that wait for the log to be synced up to a position, oldest first.
    syncing: VecDeque<(Lsn, Batch)>,
    /// The credit that waits for nothing.
    ready_credit: Vec<Credit>,
    /// The credit for publishes that a durable classic queue of this log has stored. It waits while
    /// the store is congested.
    classic_sync_credit: Vec<Credit>,
    /// The credit for other publishes that came while memory was short.
    withheld_credit: Vec<WithheldCredit>,
    /// As of the last [`send`](Self::send).
    transient_room: TransientRoom,
}

#[derive(Clone, Copy, Debug)]
struct Credit {
    to: Address,
    bytes: u64,
}

#[derive(Debug)]
struct WithheldCredit {
    credit: Credit,
    /// The deepest of the log's classic queues that the publishes went to.
    queue: Option<Arc<QueueDef>>,
}

impl ConfirmsAndCredit {
    #[inline]
    pub(super) fn buffer_confirm(
        &mut self,
        to: ClientAddress,
        confirm_number: u64,
        outcome: PublishOutcome,
        needs_sync: bool,
    ) {
        self.buffer_confirms(to, confirm_number, 1, outcome, needs_sync);
    }

    #[inline]
    pub(super) fn buffer_confirms(
        &mut self,
        to: ClientAddress,
        first: u64,
        count: u32,
        outcome: PublishOutcome,
        needs_sync: bool,
    ) {
        let batch = if needs_sync {
            &mut self.unsynced
        } else {
            &mut self.ready
        };
        let event = outcome.to_event(first, count);
        if let Some((last_to, last_event)) = batch.last_mut()
            && *last_to == to
            && try_merge_confirms(last_event, event)
        {
            return;
        }
        batch.push((to, event));
    }

    pub(super) fn send_when_synced(&mut self, to: ClientAddress, event: Event) {
        self.unsynced.push((to, event));
    }

    /// Returns the credit for a publish that a durable classic queue of this log has stored.
    #[inline]
    pub(super) fn return_credit_when_uncongested(&mut self, to: Address, bytes: u64) {
        add_credit(&mut self.classic_sync_credit, Credit { to, bytes });
    }

    /// Returns the credit for a publish that is transient or goes only through proxies, so that a
    /// disk which is behind or hung does not hold it up. `deepest_queue` is called only while
    /// memory is short.
    #[inline]
    pub(super) fn return_credit_when_memory_allows(
        &mut self,
        to: Address,
        bytes: u64,
        deepest_queue: impl FnOnce() -> Option<Arc<QueueDef>>,
    ) {
        let credit = Credit { to, bytes };
        if self.transient_room == TransientRoom::Ample {
            add_credit(&mut self.ready_credit, credit);
        } else if bytes > 0 {
            self.withhold(WithheldCredit {
                credit,
                queue: deepest_queue(),
            });
        }
    }

    /// Asks for the sync that the latest confirms need, and sends all that need wait no longer.
    pub(super) fn send<D: Disk>(&mut self, store: &Store<D>, outbox: &mut Outbox) {
        if !self.unsynced.is_empty() {
            self.syncing
                .push_back((store.request_sync(), mem::take(&mut self.unsynced)));
        }
        while let Some((_, batch)) = self.syncing.pop_front_if(|(lsn, _)| *lsn <= store.synced()) {
            self.ready.extend(batch);
        }
        for (to, event) in self.ready.drain(..) {
            outbox.send_event(to, event);
        }
        self.send_credit(store, outbox);
    }

    #[cold]
    fn withhold(&mut self, withheld: WithheldCredit) {
        if let Some(last) = self.withheld_credit.last_mut()
            && last.credit.to == withheld.credit.to
            && last.queue_id() == withheld.queue_id()
        {
            last.credit.bytes += withheld.credit.bytes;
        } else {
            self.withheld_credit.push(withheld);
        }
    }

    fn send_credit<D: Disk>(&mut self, store: &Store<D>, outbox: &mut Outbox) {
        let room = store.transient_room();
        self.transient_room = room;
        let is_due = |withheld: &mut WithheldCredit| !is_held_back(withheld.queue.as_deref(), room);
        for withheld in self.withheld_credit.extract_if(.., is_due) {
            add_credit(&mut self.ready_credit, withheld.credit);
        }
        if !self.classic_sync_credit.is_empty() && !store.is_congested() {
            self.ready_credit.append(&mut self.classic_sync_credit);
        }
        for Credit { to, bytes } in self.ready_credit.drain(..) {
            outbox.send_event(to.into(), Event::Credit { bytes });
        }
    }
}

impl WithheldCredit {
    fn queue_id(&self) -> Option<QueueId> {
        self.queue.as_ref().map(|def| def.queue.id)
    }
}

/// Whether the credit for transient or proxied publishes to `queue` must wait until spilling has
/// freed memory.
pub(super) fn is_held_back(queue: Option<&QueueDef>, room: TransientRoom) -> bool {
    match room {
        TransientRoom::Ample => false,
        TransientRoom::Scarce => queue.is_some_and(has_backlog),
        TransientRoom::Exhausted => true,
    }
}

pub(super) fn has_backlog(queue: &QueueDef) -> bool {
    depth_bytes(queue) > BACKLOG_BYTES
}

/// About how much memory a queue's messages would take, as of its last flush.
pub(super) fn depth_bytes(queue: &QueueDef) -> u64 {
    let metrics = &queue.metrics;
    let count = metrics.ready.get() + metrics.unacked.get() + metrics.delayed.get();
    metrics.ready_bytes.get() + metrics.unacked_bytes.get() + count * MESSAGE_OVERHEAD_BYTES
}

#[inline]
fn add_credit(owed: &mut Vec<Credit>, credit: Credit) {
    match owed.last_mut() {
        Some(last) if last.to == credit.to => last.bytes += credit.bytes,
        _ if credit.bytes == 0 => {}
        _ => owed.push(credit),
    }
}
