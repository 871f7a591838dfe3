//! Which message of each key may be delivered.
//!
//! The oldest message of a key is its *head*. The others are *held back*, whatever their priorities.
//! When the head is acked or dead, it has *departed*. The next message becomes the head only once that
//! departure is durable. So no crash or failover brings back a message after a later one of its key
//! has been delivered.

use std::cmp::Reverse;
use std::collections::{BTreeSet, VecDeque};

use super::table::KeyTable;
use crate::base::{Columnar, Seq, SeqMap};
use crate::message::OrderKey;

/// How many keys are compared to find those that hold back the most.
const MAX_CANDIDATE_COUNT: usize = 1024;
/// The room that the list of departures keeps after a purge has made it long.
const KEPT_CAPACITY: usize = 1024;

#[derive(Debug, Default)]
pub(crate) struct KeyOrder {
    /// The key of each message that is a head or held back.
    keys: SeqMap<OrderKey>,
    /// Each key that has a head, or whose head's departure is not yet durable.
    busy: KeyTable<BusyKey>,
    held_back: BTreeSet<(OrderKey, Seq)>,
    /// The keys that hold back at least two messages, by the logarithm of their number.
    ranking: BTreeSet<(u32, OrderKey)>,
    /// The keys whose heads have departed, in that order.
    departed: VecDeque<OrderKey>,
    /// The departures that have been taken off `departed`.
    finished: Departures,
    awaited: Departures,
    announced: Departures,
    durable: Departures,
}

/// Counts the departures from one queue, and so stands for all that came up to some moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Departures(u64);

#[derive(Clone, Copy, Debug, Default)]
struct BusyKey {
    key: OrderKey,
    held_back_count: u32,
}

/// A key with the messages that it holds back.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct KeyBacklog {
    pub(crate) oldest: Seq,
    pub(crate) count: u32,
}

impl Columnar for OrderKey {
    type Columns = [u64; 1];

    fn to_columns(self) -> [u64; 1] {
        [u64::from_le_bytes(self.0)]
    }

    fn from_columns([key]: [u64; 1]) -> Self {
        Self(key.to_le_bytes())
    }
}

impl KeyOrder {
    pub(crate) fn held_back_count(&self) -> u64 {
        self.held_back.len() as u64
    }

    pub(crate) fn is_held_back(&self, seq: Seq) -> bool {
        let is_behind = |key| self.held_back.contains(&(key, seq));
        !self.held_back.is_empty() && self.keys.get(seq).is_some_and(is_behind)
    }

    /// Has [`awaits_departures`](Self::awaits_departures) cover all that there have been so far.
    pub(crate) fn await_departures(&mut self) {
        if !self.held_back.is_empty() {
            self.awaited = self.all_departures();
        }
    }

    /// Whether a message may be about to become a head that a get should see.
    pub(crate) fn awaits_departures(&self) -> bool {
        self.finished < self.awaited
    }

    /// Makes the next calls of [`add`](Self::add) for these keys quicker.
    pub(super) fn prefetch(&self, keys: impl Iterator<Item = OrderKey>) {
        self.busy.prefetch(keys);
    }

    /// Sequence numbers must rise. It does nothing for a message that it has already.
    pub(crate) fn add(&mut self, seq: Seq, key: OrderKey) {
        if self.keys.insert(seq, key).is_some() {
            return;
        }
        if self.change_count(key, 1) {
            self.held_back.insert((key, seq));
        } else {
            let new = BusyKey {
                key,
                held_back_count: 0,
            };
            self.busy.insert(key, new);
        }
    }

    /// Notes that a message has left or died. It does nothing for one without a key, or a second time.
    pub(crate) fn release(&mut self, seq: Seq) {
        let Some(key) = self.keys.remove(seq) else {
            return;
        };
        if self.held_back.remove(&(key, seq)) {
            self.change_count(key, -1);
        } else {
            self.departed.push_back(key);
        }
    }

    /// All departures so far, if there has been one since the last call.
    pub(super) fn announce_departures(&mut self) -> Option<Departures> {
        let all = self.all_departures();
        (std::mem::replace(&mut self.announced, all) < all).then_some(all)
    }

    pub(super) fn mark_durable(&mut self, departures: Departures) {
        // A count from before a change of policy may be higher than any of this order's own.
        self.durable = departures.min(self.announced);
    }

    pub(crate) fn has_durable_departure(&self) -> bool {
        self.finished < self.durable
    }

    /// Finishes the oldest departure, which must be durable. Returns the new head of its key, if any.
    pub(crate) fn finish_departure(&mut self) -> Option<Seq> {
        debug_assert!(self.has_durable_departure());
        let key = self.departed.pop_front()?;
        self.finished.0 += 1;
        if self.departed.is_empty() {
            self.departed.shrink_to(KEPT_CAPACITY);
        }
        let Some(head) = self.oldest_held_back(key) else {
            self.busy.remove(key, |it| it.key == key);
            return None;
        };
        self.held_back.remove(&(key, head));
        self.change_count(key, -1);
        Some(head)
    }

    /// The `limit` longest, with the longest first. If very many are within a factor of two of each
    /// other, it returns some of those.
    pub(super) fn longest_backlogs(&self, limit: usize) -> Vec<KeyBacklog> {
        let ranked = self.ranking.iter().rev().map(|&(_, key)| key);
        let mut candidates = BTreeSet::from_iter(ranked.take(MAX_CANDIDATE_COUNT));
        candidates.extend(self.keys_with_backlog().take(limit));
        let backlog_of = |key| {
            Some(KeyBacklog {
                oldest: self.oldest_held_back(key)?,
                count: self.busy.find(key, |it| it.key == key)?.held_back_count,
            })
        };
        let mut backlogs = Vec::from_iter(candidates.into_iter().filter_map(backlog_of));
        backlogs.sort_unstable_by_key(|backlog| (Reverse(backlog.count), backlog.oldest));
        backlogs.truncate(limit);
        backlogs
    }

    pub(crate) fn check_invariants(&self) {
        let head_count = self.keys.len() - self.held_back.len();
        assert_eq!(self.busy.len(), head_count + self.departed.len());
    }

    #[cfg(test)]
    pub(crate) fn heap_bytes(&self) -> usize {
        let held_back_bytes = 2 * self.held_back.len() * size_of::<(OrderKey, Seq)>();
        self.keys.heap_bytes() + self.busy.heap_bytes() + held_back_bytes
    }

    fn all_departures(&self) -> Departures {
        Departures(self.finished.0 + self.departed.len() as u64)
    }

    /// The keys that hold back any message.
    fn keys_with_backlog(&self) -> impl Iterator<Item = OrderKey> {
        let first = self.held_back.first();
        let after =
            |&&(key, _): &&(OrderKey, Seq)| self.held_back.range((key, Seq(u64::MAX))..).next();
        std::iter::successors(first, after).map(|&(key, _)| key)
    }

    fn oldest_held_back(&self, key: OrderKey) -> Option<Seq> {
        let mut of_key = self.held_back.range((key, Seq(0))..(key, Seq(u64::MAX)));
        of_key.next().map(|&(_, seq)| seq)
    }

    /// Changes the number of messages that a key holds back. Returns false if the key is not busy.
    fn change_count(&mut self, key: OrderKey, change: i32) -> bool {
        let Some(busy) = self.busy.find_mut(key, |it| it.key == key) else {
            return false;
        };
        let old_rank = busy.held_back_count.max(1).ilog2();
        busy.held_back_count = busy.held_back_count.saturating_add_signed(change);
        let rank = busy.held_back_count.max(1).ilog2();
        if rank != old_rank {
            self.ranking.remove(&(old_rank, key));
            if rank > 0 {
                self.ranking.insert((rank, key));
            }
        }
        true
    }
}
