//! Shares the large messages that are on their way to consumers, and bounds their memory.
//!
//! A consumer's window does not bound large messages, since one message may overdraw it and there
//! may be many consumers. So each shard has one budget for all that its queues and proxies have
//! sent.

use std::collections::{BTreeMap, VecDeque};
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use foldhash::fast::FixedState;
use foldhash::{HashMap, HashSet};

use crate::base::{Address, ClientAddress, QueueId, QueueRef, SteadyTime};

/// A message of this size is shared by reference. A smaller one is cheaper to copy.
pub const LARGE_MESSAGE_BYTES: usize = 128 << 10;
/// Memory is freed on other threads, which wake nobody. So a shard that waits for room checks this
/// often.
pub(crate) const BUDGET_POLL_INTERVAL: Duration = Duration::from_millis(5);

const MIN_LIMIT_BYTES: usize = 48 << 20;
/// A reservation lapses after this long, since its queue may have been deleted or lost its lead.
const RESERVATION_LIFETIME: Duration = Duration::from_secs(5);
/// For how long the budget counts as contended after a delivery last had to wait for room.
const CONTENTION_HOLD: Duration = Duration::from_millis(100);
/// How much of each end of a message is hashed, to look for an equal message that is already
/// shared.
const SAMPLE_BYTES: usize = 1024;

/// One shard's budget.
///
/// A queue calls [`reserve`](Self::reserve) before it reads a large message from the store, and
/// [`release`](Self::release) once it has sent it. If `reserve` fails, the queue waits until
/// [`next_admitted`](Self::next_admitted) names it. Queues are admitted in the order they asked.
#[derive(Debug)]
pub(crate) struct DeliveryBudget {
    limit_bytes: usize,
    usage: Arc<Usage>,
    reservations: BTreeMap<QueueId, Reservation>,
    waiting: VecDeque<Waiter>,
    /// The queues in `waiting`.
    waiting_ids: HashSet<QueueId>,
    /// The shared messages, by the hash of their length and their two ends.
    by_sample: HashMap<u64, Weak<Content>>,
    /// The size of `by_sample` at which its dead entries are next removed.
    prune_at_len: usize,
}

/// The part of a budget that other threads update, as they drop messages.
#[derive(Debug, Default)]
struct Usage {
    /// The size of all shared messages.
    held_bytes: AtomicUsize,
    /// The size of the copies that links carry to other nodes.
    in_transit_bytes: AtomicUsize,
    /// A [`SteadyTime`].
    contended_until: AtomicU64,
}

#[derive(Debug)]
struct Waiter {
    queue: QueueRef,
    bytes: usize,
}

#[derive(Debug)]
struct Reservation {
    bytes: usize,
    expires_at: SteadyTime,
}

/// A large message in its stored form. It counts against the budget until its last clone is
/// dropped.
#[derive(Clone, Debug)]
pub(crate) struct SharedMessage {
    content: Arc<Content>,
    transit_charge: Option<Arc<TransitCharge>>,
}

#[derive(Debug)]
struct Content {
    bytes: Vec<u8>,
    usage: Arc<Usage>,
}

/// Stands for the copy of a large message that a link carries to another node, until it is dropped.
#[derive(Debug)]
pub(crate) struct TransitCharge {
    bytes: usize,
    usage: Arc<Usage>,
}

impl Default for DeliveryBudget {
    fn default() -> Self {
        Self::new(0)
    }
}

impl DeliveryBudget {
    pub(crate) fn new(limit_bytes: usize) -> Self {
        Self {
            limit_bytes: limit_bytes.max(MIN_LIMIT_BYTES),
            usage: Arc::default(),
            reservations: BTreeMap::new(),
            waiting: VecDeque::new(),
            waiting_ids: HashSet::default(),
            by_sample: HashMap::default(),
            prune_at_len: 0,
        }
    }

    /// Whether a large message may be sent now, without overtaking a queue that waits.
    pub(crate) fn has_room(&self) -> bool {
        self.waiting.is_empty() && !self.is_full()
    }

    /// How much the windows of the shard's consumers may borrow, which bounds the small messages.
    pub(crate) fn window_pool_bytes(&self) -> usize {
        self.limit_bytes / 2
    }

    pub(crate) fn has_waiters(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Returns whether `queue` may read and send a message of this size. If not, the queue now
    /// waits for its turn.
    #[inline]
    pub(crate) fn reserve(&mut self, queue: QueueRef, weight_bytes: u32, now: SteadyTime) -> bool {
        let bytes = weight_bytes as usize;
        bytes < LARGE_MESSAGE_BYTES || self.reserve_large(queue, bytes, now)
    }

    /// Ends the reservation for a message that `queue` has sent.
    #[inline]
    pub(crate) fn release(&mut self, queue: QueueId, weight_bytes: u32) {
        if weight_bytes as usize >= LARGE_MESSAGE_BYTES {
            self.reservations.remove(&queue);
        }
    }

    /// Reserves room for the queue that has waited longest, if there is room, and returns it.
    pub(crate) fn next_admitted(&mut self, now: SteadyTime) -> Option<QueueRef> {
        if self.waiting.is_empty() {
            return None;
        }
        self.reservations
            .retain(|_, reservation| now < reservation.expires_at);
        if self.is_full() {
            self.record_contention(now);
            return None;
        }
        let Waiter { queue, bytes } = self.waiting.pop_front()?;
        self.waiting_ids.remove(&queue.id);
        self.add_reservation(queue.id, bytes, now);
        Some(queue)
    }

    /// Returns whether a proxy may ask for more large messages.
    ///
    /// What is in transit to other nodes does not count here. If it did, two nodes that were full
    /// of messages for each other would wait for ever.
    pub(crate) fn admit_proxy(&mut self, now: SteadyTime) -> bool {
        let has_room = self.usage.held_bytes.load(Relaxed) < self.limit_bytes;
        if !has_room {
            self.record_contention(now);
        }
        has_room
    }

    /// Returns the shared copy of `message`, and makes one if there is none.
    ///
    /// Equal messages are found by their content, because the queues of a fan-out read the same
    /// message from the store at different times, or from different records.
    pub(super) fn share(&mut self, message: &[u8]) -> SharedMessage {
        debug_assert!(message.len() >= LARGE_MESSAGE_BYTES);
        let head = &message[..SAMPLE_BYTES];
        let tail = &message[message.len() - SAMPLE_BYTES..];
        let sample = FixedState::default().hash_one((message.len(), head, tail));
        let known = self.by_sample.get(&sample).and_then(Weak::upgrade);
        let content = match known {
            Some(known) if known.bytes == message => known,
            _ => self.add_content(sample, message),
        };
        SharedMessage {
            content,
            transit_charge: None,
        }
    }

    /// A reference to `message` for one client. If that is on another node, the link needs a copy.
    pub(super) fn reference_for(
        &self,
        message: &SharedMessage,
        to: ClientAddress,
    ) -> SharedMessage {
        let mut reference = message.clone();
        if matches!(to.owner, Address::ProxiedClient { .. }) {
            let bytes = message.bytes().len();
            self.usage.in_transit_bytes.fetch_add(bytes, Relaxed);
            let usage = self.usage.clone();
            reference.transit_charge = Some(Arc::new(TransitCharge { bytes, usage }));
        }
        reference
    }

    fn add_content(&mut self, sample: u64, message: &[u8]) -> Arc<Content> {
        self.usage.held_bytes.fetch_add(message.len(), Relaxed);
        let content = Arc::new(Content {
            bytes: message.to_vec(),
            usage: self.usage.clone(),
        });
        if self.by_sample.len() >= self.prune_at_len {
            self.by_sample.retain(|_, known| known.strong_count() > 0);
            self.prune_at_len = 2 * self.by_sample.len() + 16;
        }
        self.by_sample.insert(sample, Arc::downgrade(&content));
        content
    }

    fn reserve_large(&mut self, queue: QueueRef, bytes: usize, now: SteadyTime) -> bool {
        if self.reservations.contains_key(&queue.id) {
            return true;
        }
        if self.has_room() {
            self.add_reservation(queue.id, bytes, now);
            return true;
        }
        if self.waiting_ids.insert(queue.id) {
            self.waiting.push_back(Waiter { queue, bytes });
        }
        false
    }

    fn add_reservation(&mut self, queue: QueueId, bytes: usize, now: SteadyTime) {
        let expires_at = now + RESERVATION_LIFETIME;
        self.reservations
            .insert(queue, Reservation { bytes, expires_at });
    }

    /// The last message to be admitted may overdraw the limit, so one of any size gets through.
    fn is_full(&self) -> bool {
        let reserved_bytes: usize = self
            .reservations
            .values()
            .map(|reservation| reservation.bytes)
            .sum();
        let held_bytes = self.usage.held_bytes.load(Relaxed);
        let in_transit_bytes = self.usage.in_transit_bytes.load(Relaxed);
        reserved_bytes + held_bytes + in_transit_bytes >= self.limit_bytes
    }

    fn record_contention(&self, now: SteadyTime) {
        let until = now + CONTENTION_HOLD;
        self.usage.contended_until.store(until.0, Relaxed);
    }
}

impl SharedMessage {
    pub(crate) fn bytes(&self) -> &[u8] {
        &self.content.bytes
    }

    /// Whether other deliveries wait for the memory that this message takes.
    pub(crate) fn blocks_other_consumers(&self, now: SteadyTime) -> bool {
        now.0 < self.content.usage.contended_until.load(Relaxed)
    }

    /// If the message is for another node, the charge to keep until that node has taken it.
    pub(crate) fn transit_charge(&self) -> Option<Arc<TransitCharge>> {
        self.transit_charge.clone()
    }
}

impl Drop for Content {
    fn drop(&mut self) {
        self.usage.held_bytes.fetch_sub(self.bytes.len(), Relaxed);
    }
}

impl Drop for TransitCharge {
    fn drop(&mut self) {
        self.usage.in_transit_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::LogId;

    const NOW: SteadyTime = SteadyTime(1000);
    const HALF: usize = MIN_LIMIT_BYTES / 2;

    fn queue(id: u64) -> QueueRef {
        QueueRef {
            log: LogId(0),
            id: QueueId(id),
        }
    }

    #[test]
    fn equal_messages_share_memory_and_similar_ones_do_not() {
        let mut budget = DeliveryBudget::default();
        let mut bytes = vec![0; LARGE_MESSAGE_BYTES];
        let first = budget.share(&bytes);
        let second = budget.share(&bytes);
        bytes[LARGE_MESSAGE_BYTES / 2] = 1;
        let third = budget.share(&bytes);
        assert_eq!(first.bytes().as_ptr(), second.bytes().as_ptr());
        assert_eq!(third.bytes(), bytes);
    }

    #[test]
    fn queues_are_admitted_in_order_as_memory_is_freed() {
        let mut budget = DeliveryBudget::default();
        let held = budget.share(&vec![0; HALF]);
        assert!(budget.reserve(queue(1), HALF as u32, NOW));
        assert!(!budget.reserve(queue(3), HALF as u32, NOW));
        assert!(!budget.reserve(queue(2), HALF as u32, NOW));
        assert!(budget.reserve(queue(4), 100, NOW));
        assert_eq!(budget.next_admitted(NOW), None);
        assert!(held.blocks_other_consumers(NOW));

        drop(held);
        assert_eq!(budget.next_admitted(NOW), Some(queue(3)));
        assert_eq!(budget.next_admitted(NOW), None);
        let later = NOW + RESERVATION_LIFETIME;
        assert_eq!(budget.next_admitted(later), Some(queue(2)));
    }
}
