//! What one log owes to publishers: confirms, which wait for the sync, and credit, which waits for the disk to catch up.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use crate::base::{Address, ConsumerAddress};
use crate::catalog::QueueDef;
use crate::message::{Event, Outbox};
use crate::runtime::disk::Disk;
use crate::storage::{Lsn, Store, TransientRoom};

/// A queue with more than this has a backlog, and its consumers alone will not free memory soon.
const BACKLOG_BYTES: u64 = 1 << 20;
/// About what a message takes in memory beside its body.
const MESSAGE_OVERHEAD_BYTES: u64 = 128;

type Batch = Vec<(ConsumerAddress, Event)>;

#[derive(Debug, Default)]
pub(crate) struct PendingConfirms {
    ready: Batch,
    unsynced: Batch,
    syncing: VecDeque<(Lsn, Batch)>,
    /// The credit for publishes that need a sync. It waits while the store is congested.
    durable_credit: Vec<(Address, u64)>,
    /// The credit for other publishes, which waits only if it was owed while memory was short.
    transient_credit: Vec<(Address, u64)>,
    withheld_credit: Vec<WithheldCredit>,
    /// As of the last [`send`](Self::send).
    transient_room: TransientRoom,
}

#[derive(Debug)]
struct WithheldCredit {
    to: Address,
    bytes: u64,
    /// The deepest of the log's queues that the publishes went to.
    queue: Option<Arc<QueueDef>>,
}

impl PendingConfirms {
    #[inline]
    pub(crate) fn confirm(
        &mut self,
        to: ConsumerAddress,
        publish_seq: u64,
        is_accepted: bool,
        needs_sync: bool,
    ) {
        let batch = if needs_sync {
            &mut self.unsynced
        } else {
            &mut self.ready
        };
        if let Some((
            client,
            Event::Confirmed {
                first,
                count,
                accepted,
            },
        )) = batch.last_mut()
            && (*client, *first + u64::from(*count), *accepted) == (to, publish_seq, is_accepted)
        {
            *count += 1;
        } else {
            batch.push((
                to,
                Event::Confirmed {
                    first: publish_seq,
                    count: 1,
                    accepted: is_accepted,
                },
            ));
        }
    }

    pub(crate) fn send_when_synced(&mut self, to: ConsumerAddress, event: Event) {
        self.unsynced.push((to, event));
    }

    /// Owes the credit for a publish that needs a sync.
    #[inline]
    pub(crate) fn return_credit(&mut self, to: Address, bytes: u64) {
        add_credit(&mut self.durable_credit, to, bytes);
    }

    /// Owes the credit for a publish that needs no sync of this log, so that a disk that is behind
    /// or hung does not hold it up. `deepest_queue` is called only while memory is short.
    #[inline]
    pub(crate) fn return_transient_credit(
        &mut self,
        to: Address,
        bytes: u64,
        deepest_queue: impl FnOnce() -> Option<Arc<QueueDef>>,
    ) {
        if self.transient_room == TransientRoom::Ample {
            add_credit(&mut self.transient_credit, to, bytes);
        } else if bytes > 0 {
            self.withhold(to, bytes, deepest_queue());
        }
    }

    #[cold]
    fn withhold(&mut self, to: Address, bytes: u64, queue: Option<Arc<QueueDef>>) {
        let id = |queue: &Option<Arc<QueueDef>>| queue.as_ref().map(|def| def.queue.id);
        match self.withheld_credit.last_mut() {
            Some(last) if last.to == to && id(&last.queue) == id(&queue) => last.bytes += bytes,
            _ => self
                .withheld_credit
                .push(WithheldCredit { to, bytes, queue }),
        }
    }

    /// Asks for the sync that the latest answers need, and sends all that need wait no longer.
    pub(crate) fn send<D: Disk>(&mut self, store: &Store<D>, outbox: &mut Outbox) {
        if !self.unsynced.is_empty() {
            self.syncing
                .push_back((store.lsn(), mem::take(&mut self.unsynced)));
        }
        while let Some((_, batch)) = self.syncing.pop_front_if(|(lsn, _)| *lsn <= store.synced()) {
            self.ready.extend(batch);
        }
        self.ready
            .drain(..)
            .for_each(|(to, event)| outbox.send_event(to, event));
        self.send_credit(store, outbox);
    }

    fn send_credit<D: Disk>(&mut self, store: &Store<D>, outbox: &mut Outbox) {
        let room = store.transient_room();
        self.transient_room = room;
        self.withheld_credit.retain(|credit| {
            let must_wait = is_held_back(credit.queue.as_deref(), room);
            if !must_wait {
                add_credit(&mut self.transient_credit, credit.to, credit.bytes);
            }
            must_wait
        });
        if !self.durable_credit.is_empty() && !store.is_congested() {
            self.transient_credit.append(&mut self.durable_credit);
        }
        for (to, bytes) in self.transient_credit.drain(..) {
            outbox.send_event(to.into(), Event::Credit { bytes });
        }
    }
}

/// Whether those who publish transient messages to `queue` must wait for the disk.
pub(crate) fn is_held_back(queue: Option<&QueueDef>, room: TransientRoom) -> bool {
    match room {
        TransientRoom::Ample => false,
        TransientRoom::Scarce => queue.is_some_and(has_backlog),
        TransientRoom::Exhausted => true,
    }
}

pub(crate) fn has_backlog(queue: &QueueDef) -> bool {
    depth_bytes(queue) > BACKLOG_BYTES
}

/// As of the queue's last batch.
pub(crate) fn depth_bytes(queue: &QueueDef) -> u64 {
    let metrics = &queue.metrics;
    let count = metrics.ready.get() + metrics.unacked.get() + metrics.delayed.get();
    metrics.ready_bytes.get() + metrics.unacked_bytes.get() + count * MESSAGE_OVERHEAD_BYTES
}

#[inline]
fn add_credit(credit: &mut Vec<(Address, u64)>, to: Address, bytes: u64) {
    match credit.last_mut() {
        Some((connection, owed_bytes)) if *connection == to => *owed_bytes += bytes,
        _ if bytes == 0 => {}
        _ => credit.push((to, bytes)),
    }
}
