//! All the queues of one shard, behind the only interface that the shard calls.
//!
//! Nothing here waits, opens a socket or reads a clock. Output goes to the [`QueueContext`], to
//! the stores, and to the batches for other nodes.

use std::sync::Arc;
use std::task::{self, Poll};

use super::catalog_backlog::{CatalogBacklog, Slice};
use super::dead_letter::DeadLetterPublisher;
use super::{Partition, QueueContext};
use crate::base::{Deadline, LogId, NodeId, Now, QueueRef, ShardId};
use crate::catalog::{CatalogChange, QueueDef};
use crate::cluster::links::PeerBatch;
use crate::message::{BUDGET_POLL_INTERVAL, DropReason, Event, Requests};
use crate::runtime::disk::Disk;

/// A shard's partitions, and the publisher of their dead letters.
///
/// In each turn the shard calls:
///
/// 1. [`begin_turn`](Self::begin_turn), once.
/// 2. The `handle_*` methods, for its input. These only change state and mark queues as dirty.
/// 3. [`flush`](Self::flush), which carries out what the dirty queues have decided. The shard then
///    sends the outbox, the commands and the [peer batches](Self::send_peer_batches). Steps 2 and 3
///    may be repeated.
///
/// It may then sleep until [`poll_ready`](Self::poll_ready) wakes it, or until
/// [`next_timeout`](Self::next_timeout). The last call of all is [`close`](Self::close).
pub(crate) struct ShardQueues<D: Disk> {
    /// One for each log whose number, modulo the shard count, is the shard's. They are in order.
    partitions: Vec<Partition<D>>,
    shard: ShardId,
    shard_count: u16,
    dead_letter_publisher: DeadLetterPublisher,
    catalog_backlog: CatalogBacklog,
}

/// What a flush does with the dead letters that wait in the queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeadLetterMode {
    Publish,
    /// They stay in their queues, because the shard is stopping or a backup is ending.
    Keep,
}

impl<D: Disk> ShardQueues<D> {
    pub(crate) fn new(shard: ShardId, shard_count: u16, partitions: Vec<Partition<D>>) -> Self {
        Self {
            partitions,
            shard,
            shard_count,
            dead_letter_publisher: DeadLetterPublisher::new(shard),
            catalog_backlog: CatalogBacklog::default(),
        }
    }

    /// Renews the work budgets, marks as dirty each queue whose wait is over, and takes a slice of
    /// the catalog's backlog.
    pub(crate) fn begin_turn(&mut self, context: &mut QueueContext) {
        for partition in &mut self.partitions {
            partition.begin_turn(context.now);
        }
        while let Some(queue) = context.outbox.budget.next_admitted(context.now.steady) {
            self.partition(queue.log).resume_deliveries(queue.id);
        }
        self.advance_catalog_backlog(context);
    }

    pub(crate) fn handle_requests(
        &mut self,
        log: LogId,
        requests: &Requests,
        context: &mut QueueContext,
    ) {
        self.partition(log)
            .handle_requests(requests, context.now, context.outbox);
    }

    /// Takes an event that is addressed to this shard's `Address::DeadLetters`.
    pub(crate) fn handle_dead_letter_event(&mut self, event: Event, context: &QueueContext) {
        self.dead_letter_publisher.handle_event(event, context);
    }

    /// Follows a change to the shard's queues or their policies, and ignores any other change.
    pub(crate) fn handle_catalog_change(
        &mut self,
        change: CatalogChange,
        context: &mut QueueContext,
    ) {
        let now = context.now;
        match change {
            CatalogChange::QueueCreated(def) => {
                self.partition(def.queue.log).create_queue(def, now)
            }
            CatalogChange::QueueChanged(def) if def.settings.deleted_at.is_some() => {
                let partition = self.partition(def.queue.log);
                partition.close_queue(def, now, context.outbox);
            }
            CatalogChange::QueueChanged(def) => {
                self.partition(def.queue.log)
                    .change_queue(def, now, context.outbox)
            }
            CatalogChange::QueueDeleted(def) => {
                if let Some(def) = self.catalog_backlog.add_removal(def) {
                    self.remove_queue(&def, context);
                }
            }
            CatalogChange::PoliciesChanged(change) => {
                for partition in &mut self.partitions {
                    partition.add_policy_change(change.clone());
                }
                self.catalog_backlog.add_policy_change(change);
            }
            CatalogChange::AccessChanged | CatalogChange::BoundToHistory { .. } => {}
        }
    }

    /// Drops `waiter` once the changes of the catalog so far have reached all their queues.
    pub(crate) fn await_catalog_backlog(&mut self, waiter: Box<dyn Send>) {
        self.catalog_backlog.add_waiter(waiter);
    }

    fn advance_catalog_backlog(&mut self, context: &mut QueueContext) {
        let is_here = |queue: QueueRef| queue.log.shard(self.shard_count) == self.shard;
        match self.catalog_backlog.next_slice(is_here) {
            Some(Slice::ApplyPolicies { queues, completes }) => {
                for queue in queues {
                    self.partition(queue.log).apply_policies(queue.id);
                }
                if let Some(change) = completes {
                    for partition in &mut self.partitions {
                        partition.complete_policy_change(&change);
                    }
                }
            }
            Some(Slice::Remove(defs)) => {
                for def in defs {
                    self.remove_queue(&def, context);
                }
            }
            None => {}
        }
    }

    fn remove_queue(&mut self, def: &Arc<QueueDef>, context: &mut QueueContext) {
        let partition = self.partition(def.queue.log);
        let dropped_count = partition.remove_queue(def.queue.id, context.now, context.outbox);
        self.dead_letter_publisher
            .count_dropped(def, DropReason::Deleted, dropped_count, context);
    }

    /// Takes what a queue's counterpart on the node `from` has sent. That may be this node.
    pub(crate) fn handle_peer_batch(
        &mut self,
        from: NodeId,
        log: LogId,
        batch: PeerBatch,
        context: &mut QueueContext,
    ) {
        self.partition(log)
            .handle_peer_batch(from, batch, context.now, context.outbox);
    }

    pub(crate) fn handle_link_change(
        &mut self,
        node: NodeId,
        is_up: bool,
        context: &mut QueueContext,
    ) {
        for partition in &mut self.partitions {
            partition.handle_link_change(node, is_up, context.now, context.outbox);
        }
    }

    /// Passes the lead of a quorum queue to `to`, or with `None`, away from this node.
    pub(crate) fn transfer_leadership(&mut self, queue: QueueRef, to: Option<NodeId>, now: Now) {
        for partition in &mut self.partitions {
            partition.transfer_leadership(queue.id, to, now);
        }
    }

    /// Passes on the lead of every quorum queue that is served here, before a stop.
    pub(crate) fn transfer_all_leaderships(&mut self, now: Now) {
        for partition in &mut self.partitions {
            partition.transfer_all_leaderships(now);
        }
    }

    /// Advances the dirty queues, carries out their effects, and sends the confirms that are due.
    pub(crate) fn flush(&mut self, mode: DeadLetterMode, context: &mut QueueContext) {
        for notice in self.dead_letter_publisher.take_notices(context) {
            self.partition(notice.source.log)
                .handle_notice(notice, context.now);
        }
        for partition in &mut self.partitions {
            let publisher = match mode {
                DeadLetterMode::Publish => Some(&mut self.dead_letter_publisher),
                DeadLetterMode::Keep => None,
            };
            partition.flush(publisher, context);
        }
    }

    /// Gives `send` each batch that waits for a node, with the log that it comes from. A batch for
    /// this node itself must come back through [`handle_peer_batch`](Self::handle_peer_batch).
    pub(crate) fn send_peer_batches(&mut self, mut send: impl FnMut(NodeId, LogId, PeerBatch)) {
        for partition in &mut self.partitions {
            partition.send_peer_batches(&mut send);
        }
    }

    /// Ready if another turn is needed now. Otherwise a store's progress will wake the task.
    pub(crate) fn poll_ready(&self, task: &mut task::Context, context: &QueueContext) -> Poll<()> {
        if self.dead_letter_publisher.has_work(context) || !self.catalog_backlog.is_empty() {
            return Poll::Ready(());
        }
        for partition in &self.partitions {
            if partition.has_wide_work() || partition.store().poll_progress(task).is_ready() {
                return Poll::Ready(());
            }
        }
        Poll::Pending
    }

    pub(crate) fn next_timeout(&self, context: &QueueContext) -> Deadline {
        let mut deadline = self.dead_letter_publisher.next_timeout();
        for partition in &self.partitions {
            deadline = deadline.or(partition.next_timeout());
        }
        // Other threads free the delivery budget's memory, and they wake nobody.
        if context.outbox.budget.has_waiters() {
            let poll_at = context.now.steady + BUDGET_POLL_INTERVAL;
            deadline = deadline.or(Deadline::steady(Some(poll_at)));
        }
        deadline
    }

    /// Whether no wide work is left, and no confirm of a dead letter is expected soon. A
    /// clean stop waits for that, because an unconfirmed dead letter is published again after the
    /// restart.
    pub(crate) fn is_idle(&self) -> bool {
        self.dead_letter_publisher.is_idle()
            && !self.partitions.iter().any(Partition::has_wide_work)
    }

    /// Records all that has been settled, and tells each store to flush and end its task.
    pub(crate) fn close(&mut self, context: &mut QueueContext) {
        for partition in &mut self.partitions {
            partition.close(context);
        }
    }

    /// Has the next flush look at every queue, as after a time of [`DeadLetterMode::Keep`].
    pub(crate) fn wake_all(&mut self) {
        for partition in &mut self.partitions {
            partition.wake_all();
        }
    }

    /// Frees the bodies that can be read from the disk again.
    pub(crate) fn shrink_caches(&self) {
        for partition in &self.partitions {
            partition.store().shrink_cache();
        }
    }

    pub(crate) fn log_count(&self) -> usize {
        self.partitions.len()
    }

    /// How many queues run here without replication. On a lone node those are all of them.
    pub(crate) fn queue_count(&self) -> usize {
        self.partitions
            .iter()
            .map(Partition::classic_queue_count)
            .sum()
    }

    pub(crate) fn is_disk_full(&self) -> bool {
        self.partitions
            .iter()
            .any(|partition| partition.store().is_full())
    }

    pub(crate) fn check_invariants(&self) {
        for partition in &self.partitions {
            partition.check_invariants();
        }
    }

    fn partition(&mut self, log: LogId) -> &mut Partition<D> {
        &mut self.partitions[usize::from(log.0 / self.shard_count)]
    }
}
