//! Counters that shards write and the management thread reads without asking them.
//!
//! Shards count in [`LocalCounters`], and add those to the [`SharedCounters`] once for each batch,
//! never for each message.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use serde::{Deserialize, Serialize};

/// Something that happens to messages. A node, vhost, exchange, queue or channel counts those that
/// concern it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Counter {
    /// Messages that came in: from clients, or into an exchange or a queue.
    Published,
    PublishedForConfirm,
    Confirmed,
    /// Copies that were sent on to queues.
    Routed,
    UnroutableDropped,
    UnroutableReturned,
    Delivered,
    DeliveredNoAck,
    /// Messages that were fetched with a get.
    Got,
    GotNoAck,
    GetEmpty,
    Redelivered,
    Acked,
    /// The traffic of a vhost's connections.
    ReceivedBytes,
    SentBytes,
    /// This and the next three count dead-lettered messages by their reason.
    DeadRejected,
    DeadExpired,
    DeadMaxlen,
    DeadDeliveryLimit,
    /// Dead letters that came into a queue.
    DeadLettersReceived,
    /// Dead letters or delayed messages of a queue that never reached a target.
    DeadLettersDropped,
    /// Messages that a queue dropped because their stored bodies were damaged.
    Damaged,
    /// Messages that a queue dropped because it had their deduplication keys.
    Duplicates,
    /// Keys that a queue forgot within their window, because it remembered too many.
    KeysEvicted,
}

const COUNTERS: usize = Counter::KeysEvicted as usize + 1;

/// Counts that belong to one thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct LocalCounters([u64; COUNTERS]);

impl LocalCounters {
    pub(crate) fn add(&mut self, counter: Counter, count: u64) {
        self.0[counter as usize] += count;
    }

    pub(crate) fn get(&self, counter: Counter) -> u64 {
        self.0[counter as usize]
    }

    #[must_use]
    pub(crate) fn since(&self, earlier: &Self) -> Self {
        Self(std::array::from_fn(|index| {
            self.0[index].saturating_sub(earlier.0[index])
        }))
    }

    /// As [`since`](Self::since), for counts that may have started again from zero.
    #[must_use]
    pub(crate) fn since_or_anew(&self, earlier: &Self) -> Self {
        let has_fallen = self
            .0
            .iter()
            .zip(earlier.0)
            .any(|(&now, before)| now < before);
        if has_fallen {
            *self
        } else {
            self.since(earlier)
        }
    }

    pub(crate) fn absorb(&mut self, other: &Self) {
        for (total, count) in self.0.iter_mut().zip(other.0) {
            *total += count;
        }
    }
}

/// Counts that any thread may add to or read.
#[derive(Debug, Default)]
pub(crate) struct SharedCounters([AtomicCounter; COUNTERS]);

impl SharedCounters {
    pub(crate) fn add(&self, counter: Counter, count: u64) {
        self.0[counter as usize].add(count);
    }

    pub(crate) fn absorb(&self, counts: &LocalCounters) {
        for (total, count) in self.0.iter().zip(counts.0) {
            total.add(count);
        }
    }

    pub(crate) fn read(&self) -> LocalCounters {
        LocalCounters(std::array::from_fn(|index| self.0[index].get()))
    }
}

/// A number that only rises.
#[derive(Debug, Default)]
pub struct AtomicCounter(AtomicU64);

impl AtomicCounter {
    pub(crate) fn add(&self, count: u64) {
        // Most counters of a batch are zero, and skipping them spares a contended cache line.
        if count != 0 {
            self.0.fetch_add(count, Relaxed);
        }
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

/// A level that one thread sets.
#[derive(Debug, Default)]
pub struct Gauge(AtomicU64);

impl Gauge {
    pub fn set(&self, level: u64) {
        self.0.store(level, Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}
