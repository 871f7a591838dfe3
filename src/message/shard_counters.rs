//! What one shard has counted since the start, over all its channels and queues. The counts outlive
//! those, so a metric that is read from here never goes down.

use super::{Drops, QueueKind, QueueSettings};
use crate::base::{Gauge, LocalCounters, SharedCounters};

/// Only its shard writes to it. The alignment keeps two shards' counters out of one cache line.
#[derive(Debug, Default)]
#[repr(align(128))]
pub struct ShardCounters {
    /// Each published body is in the first bucket that holds it. The last has no bound.
    bodies_by_size: [Gauge; Self::BODY_BUCKETS.len() + 1],
    body_bytes: Gauge,
    /// Indexed by [`QueueKind`], and then by [`DeadLetterStrategy`].
    by_queue: [[SharedCounters; DeadLetterStrategy::ALL.len()]; QueueKind::Reply as usize + 1],
    pub(crate) drops: Drops,
}

/// What becomes of a queue's dead messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum DeadLetterStrategy {
    Disabled,
    AtMostOnce,
    AtLeastOnce,
}

impl DeadLetterStrategy {
    pub(crate) const ALL: [Self; 3] = [Self::Disabled, Self::AtMostOnce, Self::AtLeastOnce];
}

impl ShardCounters {
    /// Upper bounds in bytes.
    pub(crate) const BODY_BUCKETS: [u64; 8] = [
        100,
        1_000,
        10_000,
        100_000,
        1_000_000,
        10_000_000,
        50_000_000,
        100_000_000,
    ];

    #[inline]
    pub(crate) fn count_body(&self, bytes: u64) {
        let bounds = Self::BODY_BUCKETS.iter();
        let bucket = &self.bodies_by_size[bounds.take_while(|&&bound| bound < bytes).count()];
        // With one writer, a load and a store are enough. That spares each message two locked
        // instructions.
        bucket.set(bucket.get() + 1);
        self.body_bytes.set(self.body_bytes.get() + bytes);
    }

    /// Adds what a queue has counted in one batch.
    pub(crate) fn count_queue(&self, settings: &QueueSettings, batch: &LocalCounters) {
        let strategy = match &settings.dead_letter {
            None => DeadLetterStrategy::Disabled,
            Some(target) if target.at_least_once => DeadLetterStrategy::AtLeastOnce,
            Some(_) => DeadLetterStrategy::AtMostOnce,
        };
        self.of_queues(settings.kind, strategy).absorb(batch);
    }

    pub(crate) fn bodies_by_size(&self) -> impl Iterator<Item = u64> {
        self.bodies_by_size.iter().map(Gauge::get)
    }

    pub(crate) fn body_bytes(&self) -> u64 {
        self.body_bytes.get()
    }

    pub(crate) fn of_queues(
        &self,
        kind: QueueKind,
        strategy: DeadLetterStrategy,
    ) -> &SharedCounters {
        &self.by_queue[kind as usize][strategy as usize]
    }
}
