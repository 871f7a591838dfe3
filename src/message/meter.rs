//! Counters that shards write and the management thread reads without asking them.
//!
//! Shards count in a plain [`Tally`] and add it to the shared [`Meters`] once a batch, never once a message.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use arc_swap::ArcSwapOption;
use serde::{Deserialize, Serialize};

use super::{GroupMembers, ReplicaReport, Seq};

/// Something that happens to messages. A node, vhost, exchange, queue or channel counts those that concern it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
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
    Got,
    GotNoAck,
    GetEmpty,
    Redelivered,
    Acked,
    DeadRejected,
    DeadExpired,
    DeadMaxlen,
    DeadDeliveryLimit,
    /// Dead letters that came into a queue.
    DeadLettersReceived,
    /// Dead letters or delayed messages of a queue that a target went without.
    DeadLettersDropped,
    /// Messages that a queue dropped because their stored bodies were damaged.
    Damaged,
}

const COUNTERS: usize = Counter::Damaged as usize + 1;

/// Counts that belong to one thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LocalCounters([u64; COUNTERS]);

impl LocalCounters {
    pub fn add(&mut self, counter: Counter, count: u64) {
        self.0[counter as usize] += count;
    }

    pub fn get(&self, counter: Counter) -> u64 {
        self.0[counter as usize]
    }

    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        Self(std::array::from_fn(|index| {
            self.0[index].saturating_sub(earlier.0[index])
        }))
    }

    pub fn absorb(&mut self, other: &Self) {
        self.0
            .iter_mut()
            .zip(other.0)
            .for_each(|(mine, theirs)| *mine += theirs);
    }
}

/// Counts that any thread may add to or read.
#[derive(Debug, Default)]
pub struct SharedCounters([AtomicCounter; COUNTERS]);

impl SharedCounters {
    pub fn add(&self, counter: Counter, count: u64) {
        self.0[counter as usize].add(count);
    }

    pub fn absorb(&self, tally: &LocalCounters) {
        self.0
            .iter()
            .zip(tally.0)
            .for_each(|(meter, count)| meter.add(count));
    }

    pub fn read(&self) -> LocalCounters {
        LocalCounters(std::array::from_fn(|index| self.0[index].get()))
    }
}

/// A number that only rises.
#[derive(Debug, Default)]
pub struct AtomicCounter(AtomicU64);

impl AtomicCounter {
    pub fn add(&self, count: u64) {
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

/// A queue's state as of its shard's last batch, which is before any client hears of that batch.
#[derive(Debug, Default)]
pub struct QueueMetrics {
    pub counters: SharedCounters,
    pub ready: Gauge,
    pub ready_bytes: Gauge,
    pub unacked: Gauge,
    pub unacked_bytes: Gauge,
    /// Messages that wait for a retry delay, or in a delayed exchange.
    pub delayed: Gauge,
    /// Dead letters that their targets have not yet taken.
    pub pending_dead_letters: Gauge,
    pub consumers: Gauge,
    /// 1 once the queue has been given messages of different priority levels.
    pub mixes_priorities: Gauge,
    /// When the oldest ready message was enqueued, as a [`Timestamp`](super::Timestamp). Zero if there is none.
    pub oldest_enqueued_at: Gauge,
    /// For a classic queue on this node, the [`Seq`] that its next message was to get when it was
    /// last served under the lease. Zero for any other queue.
    pub next_seq_under_lease: Gauge,
    /// In a cluster, the [`NodeId`](super::NodeId) of the node that serves the queue. Zero if this one knows of none.
    pub leader: Gauge,
    /// In a cluster, how many of the nodes that are to hold the queue this one can reach.
    pub online: Gauge,
    /// At a quorum queue's leader, how many of those nodes vote and have caught up. Zero elsewhere.
    pub in_sync: Gauge,
    /// A quorum queue's Raft configuration, as last heard. It follows the nodes that are to hold it, a step at a time.
    pub members: ArcSwapOption<GroupMembers>,
    /// 1 once this node has known of no leader for a quorum queue for longer than an election takes.
    pub is_leaderless: Gauge,
    /// While a quorum queue has no leader, what the replicas that this node reaches have on their disks.
    pub reports: ArcSwapOption<Vec<ReplicaReport>>,
}

impl QueueMetrics {
    /// Whether the message was in a classic queue of this node while the node still had its lease.
    /// No revocation that the node has missed was acknowledged by then, so the permissions that it
    /// knows are good enough for this message. That is what lets a node left alone be drained.
    pub fn predates_lease_loss(&self, seq: Seq) -> bool {
        seq.0 < self.next_seq_under_lease.get()
    }
}

/// The routing keys of an exchange's last few unroutable messages. A shard adds only a few a batch.
#[derive(Debug, Default)]
pub struct UnroutableKeys(Mutex<VecDeque<String>>);

impl UnroutableKeys {
    pub const KEPT: usize = 5;

    /// Skips the key if another thread is here, so that a shard never waits.
    pub fn note(&self, key: &[u8]) {
        if let Ok(mut keys) = self.0.try_lock() {
            let key = String::from_utf8_lossy(key);
            keys.retain(|known| *known != key);
            keys.truncate(Self::KEPT - 1);
            keys.push_front(key.into_owned());
        }
    }

    pub fn newest_first(&self) -> Vec<String> {
        self.0
            .lock()
            .map(|keys| keys.iter().cloned().collect())
            .unwrap_or_default()
    }
}

/// Counts what is open across all shards, such as a user's connections, and holds it to a limit.
#[derive(Clone, Debug, Default)]
pub struct Quota(Arc<AtomicU64>);

/// One of some [`Slots`], until it is dropped.
#[derive(Debug)]
pub struct Permit(Arc<AtomicU64>);

impl Quota {
    pub fn take(&self, limit: Option<u64>) -> Option<Permit> {
        let one_more = |taken| limit.is_none_or(|limit| taken < limit).then_some(taken + 1);
        self.0
            .fetch_update(Ordering::AcqRel, Relaxed, one_more)
            .ok()
            .map(|_| Permit(self.0.clone()))
    }

    pub fn taken(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::AcqRel);
    }
}
