//! Gives each new queue its id, and the log on this node that stores or proxies it.

use std::sync::Arc;

use super::Catalog;
use crate::base::{LogId, QueueId, QueueRef};

#[derive(Clone, Debug)]
pub(super) struct QueueAllocator {
    next_id: QueueId,
    /// How many queues each shard runs.
    queue_counts: Arc<[u64]>,
}

impl QueueAllocator {
    pub(super) fn new(next_id: QueueId, shard_count: usize) -> Self {
        Self {
            next_id,
            queue_counts: vec![0; shard_count].into(),
        }
    }

    pub(super) fn shard_count(&self) -> usize {
        self.queue_counts.len()
    }

    /// Allocates a queue on the log of the shard that has the fewest.
    pub(super) fn allocate(&mut self) -> QueueRef {
        let emptiest_shard = (0..self.shard_count())
            .min_by_key(|&shard| self.queue_counts[shard])
            .unwrap_or(0);
        self.allocate_on(LogId(emptiest_shard as u16))
    }

    pub(super) fn allocate_on(&mut self, log: LogId) -> QueueRef {
        let id = self.next_id;
        self.next_id = QueueId(id.0 + 1);
        self.count_added(log);
        QueueRef { log, id }
    }

    /// Makes sure that `id`, which was allocated elsewhere, is not given out again.
    pub(super) fn reserve(&mut self, id: QueueId) {
        self.next_id = self.next_id.max(QueueId(id.0 + 1));
    }

    pub(super) fn count_added(&mut self, log: LogId) {
        *self.count_mut(log) += 1;
    }

    pub(super) fn count_removed(&mut self, log: LogId) {
        *self.count_mut(log) -= 1;
    }

    fn count_mut(&mut self, log: LogId) -> &mut u64 {
        // A node that once had more shards still has their logs, and deals them out in turn.
        let shard = usize::from(log.0) % self.shard_count();
        &mut Arc::make_mut(&mut self.queue_counts)[shard]
    }
}

impl Catalog {
    /// Spreads future queues over this many logs.
    pub(crate) fn set_shard_count(&mut self, shard_count: u16) {
        self.recount_queues(shard_count.into());
    }

    /// No queue has this id or a higher one yet.
    pub(crate) fn next_queue_id(&self) -> QueueId {
        self.allocator.next_id
    }

    pub(super) fn recount_queues(&mut self, shard_count: usize) {
        let mut allocator = QueueAllocator::new(self.allocator.next_id, shard_count);
        for def in self.all_queues() {
            allocator.count_added(def.queue.log);
        }
        self.allocator = allocator;
    }
}
