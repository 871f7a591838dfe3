//! The dead letters and delayed messages that a shard has dropped, for metrics and findings.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::base::{AtomicCounter, Name, SteadyTime};

/// How many causes of drops a shard remembers.
const MAX_RECENT: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum DropReason {
    MissingExchange,
    Unroutable,
    Cycle,
    Refused,
    Deleted,
    DeliveryLimit,
}

impl DropReason {
    pub(crate) const ALL: [Self; 6] = [
        Self::MissingExchange,
        Self::Unroutable,
        Self::Cycle,
        Self::Refused,
        Self::Deleted,
        Self::DeliveryLimit,
    ];

    /// The value of a metric's label.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::MissingExchange => "missing_exchange",
            Self::Unroutable => "unroutable",
            Self::Cycle => "cycle",
            Self::Refused => "refused",
            Self::Deleted => "deleted",
            Self::DeliveryLimit => "delivery_limit",
        }
    }

    pub(crate) fn explanation(self) -> &'static str {
        match self {
            Self::MissingExchange => "the dead-letter exchange does not exist",
            Self::Unroutable => "the exchange found no queue for them",
            Self::Cycle => "they would have gone round a cycle of queues without a rejection",
            Self::Refused => "a target queue was full and refused them",
            Self::Deleted => "their exchange or vhost was deleted, or an operator discarded them",
            Self::DeliveryLimit => {
                "they passed the delivery limit, and it has no dead-letter exchange"
            }
        }
    }
}

/// Some messages of one queue or delayed exchange that were dropped for one reason.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Dropped {
    pub(crate) vhost: Name,
    pub(crate) name: Name,
    /// Whether `name` is that of a delayed exchange, and not of a queue.
    pub(crate) is_delayed: bool,
    pub(crate) reason: DropReason,
    pub(crate) count: u64,
    pub(crate) last_at: SteadyTime,
}

impl Dropped {
    pub(crate) fn has_same_cause(&self, other: &Self) -> bool {
        self.reason == other.reason
            && self.is_delayed == other.is_delayed
            && self.name == other.name
            && self.vhost == other.vhost
    }
}

/// One shard's drops. They are kept here because they outlive the queues and exchanges concerned.
#[derive(Debug, Default)]
pub(crate) struct Drops {
    by_reason: [AtomicCounter; DropReason::ALL.len()],
    /// Newest first.
    recent: Mutex<VecDeque<Dropped>>,
}

impl Drops {
    /// Counts the drops, and merges them into any recent ones with the same cause.
    pub(crate) fn add(&self, dropped: &Dropped) {
        self.by_reason[dropped.reason as usize].add(dropped.count);
        let mut recent = self.lock();
        let position = recent
            .iter()
            .position(|earlier| earlier.has_same_cause(dropped));
        let earlier = position.and_then(|position| recent.remove(position));
        recent.truncate(MAX_RECENT - 1);
        recent.push_front(Dropped {
            count: dropped.count + earlier.map_or(0, |earlier| earlier.count),
            ..dropped.clone()
        });
    }

    pub(crate) fn count(&self, reason: DropReason) -> u64 {
        self.by_reason[reason as usize].get()
    }

    pub(crate) fn recent(&self) -> Vec<Dropped> {
        self.lock().iter().cloned().collect()
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<Dropped>> {
        self.recent.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
