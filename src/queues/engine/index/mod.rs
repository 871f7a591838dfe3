//! A queue's messages, and the order and deadlines of those that are ready or delayed.
//!
//! A message that is neither is *checked out*: it is unacked, or on its way to a dead-letter
//! exchange. It keeps its sequence number, and so its place for when it comes back.

mod ordering;

use std::mem;
use std::ops::Range;

use self::ordering::OrderedMessages;
use super::arrivals::Arrivals;
use super::deadlines::{Deadlines, Search};
use super::delayed::{Delay, Delayed};
use super::far::Priorities;
use super::latecomers::Latecomers;
use super::levels::{Position, PriorityLevels};
use super::rules::Rules;
use super::stored_block::StoredBlock;
use super::transient::Transient;
use crate::base::{BlockView, Deadline, Now, Seq, SeqMap, SeqSet, SteadyTime, Timestamp};
use crate::message::{Meta, QueueSettings};

/// If [`reconfigure`](Self::reconfigure) asks for it, call [`reindex_one`](Self::reindex_one) until
/// it returns false. Meanwhile messages may be added and counted, but none may be taken.
#[derive(Debug)]
pub(super) struct MessageIndex {
    rules: Rules,
    /// Every message, whatever its state.
    metas: SeqMap<Meta>,
    arrivals: Arrivals,
    ready: PriorityLevels,
    /// This and `ready_bytes` include the ready messages in `outdated`.
    ready_count: u64,
    ready_bytes: u64,
    /// `None` unless the queue keeps order per key.
    ordering: Option<Box<OrderedMessages>>,
    latecomers: Latecomers,
    transient: Transient,
    /// The extremes of the priority levels that messages have ever come in at.
    lowest_level_seen: u8,
    highest_level_seen: u8,
    /// For messages with a TTL of their own. The queue's TTL needs no index: it takes the oldest
    /// first.
    deadlines: Deadlines,
    delayed: Delayed,
    /// Messages that were indexed under earlier rules.
    outdated: Vec<Detached>,
}

/// Messages that have been taken out of the index in one piece, to be dealt with one by one.
#[derive(Debug)]
pub(super) enum Detached {
    Set(SeqSet),
    Delayed(Delayed),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reconfigured {
    Done,
    /// The waiting messages must be indexed again under the new settings.
    NeedsReindex,
}

impl MessageIndex {
    pub(super) fn new(settings: &QueueSettings) -> Self {
        Self {
            rules: Rules::of(settings),
            metas: SeqMap::default(),
            arrivals: Arrivals::default(),
            ready: PriorityLevels::default(),
            ready_count: 0,
            ready_bytes: 0,
            ordering: None,
            latecomers: Latecomers::NONE,
            transient: Transient::default(),
            lowest_level_seen: u8::MAX,
            highest_level_seen: 0,
            deadlines: Deadlines::default(),
            delayed: Delayed::default(),
            outdated: Vec::new(),
        }
    }

    #[inline]
    pub(super) fn ready_count(&self) -> u64 {
        self.ready_count
    }

    pub(super) fn ready_bytes(&self) -> u64 {
        self.ready_bytes
    }

    #[inline]
    pub(super) fn latecomers(&self) -> Latecomers {
        self.latecomers
    }

    /// Makes the newest message a latecomer, and all that follow it. It must not be ready yet.
    pub(super) fn mark_late(&mut self, seq: Seq) {
        self.latecomers.start = self.latecomers.start.min(seq);
    }

    /// Makes the oldest latecomer an ordinary message. Returns whether there was one.
    #[inline]
    pub(super) fn admit_latecomer(&mut self) -> bool {
        if self.latecomers.count == 0 {
            return false;
        }
        let seq = (self.ready.oldest_from(self.latecomers.start)).expect("a latecomer is ready");
        self.latecomers.remove(seq, self.meta(seq));
        self.latecomers.start = self.latecomers.start.max(seq.next());
        true
    }

    pub(super) fn transient(&self) -> Transient {
        self.transient
    }

    pub(super) fn is_reindexing(&self) -> bool {
        !self.outdated.is_empty()
    }

    pub(super) fn delayed_count(&self) -> u64 {
        let mut count = self.delayed.len();
        for messages in &self.outdated {
            if let Detached::Delayed(delayed) = messages {
                count += delayed.len();
            }
        }
        count as u64
    }

    pub(super) fn check_invariants(&self, checked_out_count: u64) {
        assert_eq!(
            self.metas.len() as u64,
            self.ready_count + self.delayed_count() + checked_out_count,
            "each message is ready, delayed or checked out"
        );
        let mut ready_count = 0;
        let mut ready_bytes = 0;
        for position in self.ready_from(Position::HEAD) {
            ready_count += 1;
            ready_bytes += self.meta(position.seq).body_bytes();
        }
        assert_eq!(
            (self.ready_count, self.ready_bytes),
            (ready_count, ready_bytes)
        );
        let is_late = |position: &Position| position.seq >= self.latecomers.start;
        let late_count = self.ready_from(Position::HEAD).filter(is_late).count();
        assert_eq!(self.latecomers.count, late_count as u64);
        if let Some(order) = self.order() {
            order.check_invariants();
        }
    }

    pub(super) fn mixes_priorities(&self) -> bool {
        self.lowest_level_seen < self.highest_level_seen
    }

    pub(super) fn meta(&self, seq: Seq) -> Meta {
        self.metas
            .get(seq)
            .expect("a message keeps its entry until it is forgotten")
    }

    /// Every message, whatever its state.
    pub(super) fn metas(&self) -> &SeqMap<Meta> {
        &self.metas
    }

    pub(super) fn into_metas(self) -> SeqMap<Meta> {
        self.metas
    }

    pub(super) fn is_ready(&self, seq: Seq, meta: Meta) -> bool {
        self.ready.contains(self.rules.level(meta), seq)
    }

    /// The ready messages in delivery order, from `start` on.
    pub(super) fn ready_from(&self, start: Position) -> impl Iterator<Item = Position> {
        let priorities = Priorities::new(&self.metas, &self.rules);
        self.ready.iter_from(start, priorities)
    }

    /// About how many messages [`ready_from`](Self::ready_from) looks at for each that it yields.
    pub(super) fn iteration_cost(&self) -> u64 {
        self.ready.iteration_cost()
    }

    pub(super) fn oldest_enqueued_at(&self) -> Option<Timestamp> {
        self.ready.oldest().map(|seq| self.meta(seq).enqueued_at())
    }

    /// Adds a message that is checked out. Sequence numbers must rise.
    #[inline]
    pub(super) fn add(&mut self, seq: Seq, meta: Meta, now: Now) {
        self.record_level(meta);
        self.record_arrival(seq, meta, now);
        self.transient.add(meta);
        self.metas.insert(seq, meta);
    }

    /// Adds a key record, which counts as checked out until it is forgotten.
    pub(super) fn add_key_record(&mut self, seq: Seq, meta: Meta) {
        self.metas.insert(seq, meta);
    }

    /// As [`add`](Self::add) for each of `seqs`, with the next of `metas`.
    #[inline]
    pub(super) fn add_range(
        &mut self,
        seqs: Range<Seq>,
        mut metas: impl Iterator<Item = Meta> + Clone,
        now: Now,
    ) {
        for (seq, meta) in (seqs.start.0..seqs.end.0).map(Seq).zip(metas.clone()) {
            self.record_level(meta);
            self.record_arrival(seq, meta, now);
            self.transient.add(meta);
        }
        let next_meta = |_| metas.next().expect("each number has a message");
        self.metas.insert_range(seqs, next_meta);
    }

    #[inline]
    pub(super) fn record_level(&mut self, meta: Meta) {
        let level = self.rules.level(meta);
        self.lowest_level_seen = self.lowest_level_seen.min(level);
        self.highest_level_seen = self.highest_level_seen.max(level);
    }

    #[inline]
    pub(super) fn record_arrival(&mut self, seq: Seq, meta: Meta, now: Now) {
        self.arrivals.record(seq, meta, now.steady);
    }

    /// Records the arrival of a block of stored messages, and makes them ready. Returns false, and
    /// does nothing, if they must be taken one by one. `buffer` is only to spare allocations.
    pub(super) fn try_make_block_ready(
        &mut self,
        block: BlockView<Meta>,
        now: Now,
        buffer: &mut Vec<u64>,
    ) -> bool {
        let Some(block) = StoredBlock::read(block, self.rules, buffer) else {
            return false;
        };
        let (seq, meta) = block.first;
        self.record_arrival(seq, meta, now);
        self.record_arrival(seq, meta.with_enqueued_at(block.last_enqueued_at), now);
        for (level, bitmap) in &block.levels {
            self.ready.insert_block(*level, block.number, bitmap);
        }
        self.ready_count += block.count;
        self.ready_bytes += block.body_bytes;
        if let Some((bitmap, shortest)) = &block.own_ttls {
            let earliest = self.arrivals.deadline(seq, meta, *shortest);
            self.deadlines.insert_block(block.number, bitmap, earliest);
        }
        true
    }

    /// Takes over the entries of messages whose arrival has been recorded. It spares a start-up the
    /// copy that [`add`](Self::add) would make.
    pub(super) fn adopt(&mut self, metas: SeqMap<Meta>) {
        debug_assert!(self.metas.is_empty());
        self.metas = metas;
    }

    /// Drops a message that is checked out.
    pub(super) fn forget(&mut self, seq: Seq) -> Meta {
        let meta = self.metas.remove(seq).expect("a message is forgotten once");
        self.transient.remove(meta);
        meta
    }

    /// Drops messages that are checked out, and returns the size of their bodies.
    #[inline]
    pub(super) fn forget_range(&mut self, seqs: Range<Seq>) -> u64 {
        let mut body_bytes = 0;
        self.metas.remove_range(seqs, |_, meta| {
            body_bytes += meta.body_bytes();
            self.transient.remove(meta);
        });
        body_bytes
    }

    /// Puts a message that is checked out in its place among the ready.
    pub(super) fn make_ready(&mut self, seq: Seq, meta: Meta) {
        self.ready.insert(self.rules.level(meta), seq);
        self.add_if_deliverable(seq, meta);
        self.ready_count += 1;
        self.ready_bytes += meta.body_bytes();
        self.latecomers.add(seq, meta);
        if let Some(ttl) = self.rules.own_ttl(meta) {
            let deadline = self.arrivals.deadline(seq, meta, ttl);
            self.deadlines.insert(seq, deadline);
        }
    }

    /// Keeps a message that is checked out from being ready before `until`, unless it expires
    /// first.
    pub(super) fn delay(&mut self, seq: Seq, meta: Meta, until: SteadyTime, now: Now) {
        let expiry = self.expiry(seq, meta);
        let expiry_by_wall = expiry.wall.map(|time| now.steady + time.since(now.wall));
        let check_at = until.or_sooner(expiry.steady).or_sooner(expiry_by_wall);
        self.delayed.insert(Delay { seq, until }, check_at);
    }

    /// Makes one delayed message ready whose delay has ended, or which has expired and is now left
    /// to the search for those. Returns whether any was due.
    pub(super) fn release_delayed(&mut self, now: Now) -> bool {
        if self
            .delayed
            .next_check()
            .is_none_or(|time| now.steady < time)
        {
            return false;
        }
        let Delay { seq, until } = self.delayed.pop_first().expect("a message is due");
        let meta = self.meta(seq);
        if until <= now.steady || self.has_expired(seq, meta, now) {
            self.make_ready(seq, meta);
        } else {
            // It was to expire by now, but the system clock has been stepped back.
            self.delay(seq, meta, until, now);
        }
        true
    }

    /// Checks out the first ready message, for an operator. With order per key that is the oldest, even
    /// if it is held back, so that a move keeps the order of each key whatever the priorities.
    pub(super) fn take_head(&mut self) -> Option<(Seq, Meta)> {
        if self.ordering.is_none() {
            return self.take_deliverable();
        }
        let seq = self.ready.oldest()?;
        Some((seq, self.take(seq)))
    }

    /// The oldest ready message of each level, from the lowest level up.
    pub(super) fn oldest_of_each_level(&self) -> impl DoubleEndedIterator<Item = Seq> {
        self.ready.oldest_of_each_level()
    }

    /// Checks out a message that is ready.
    pub(super) fn take(&mut self, seq: Seq) -> Meta {
        let was_ready = self.remove_ready(seq, self.meta(seq));
        debug_assert!(was_ready);
        self.uncount_ready(seq)
    }

    /// Checks out a message if it is ready, and returns whether it was.
    pub(super) fn take_if_ready(&mut self, seq: Seq) -> bool {
        let Some(meta) = self.metas.get(seq) else {
            return false;
        };
        let was_ready = self.remove_ready(seq, meta);
        if was_ready {
            self.uncount_ready(seq);
        }
        was_ready
    }

    /// Checks out all that is ready or delayed, in a time that does not depend on how many there
    /// are.
    pub(super) fn take_all(&mut self) -> Vec<Detached> {
        self.ready_count = 0;
        self.ready_bytes = 0;
        self.latecomers = Latecomers::NONE;
        self.deadlines = Deadlines::default();
        let mut all = mem::take(&mut self.outdated);
        all.extend(self.take_levels().into_sets().map(Detached::Set));
        all.push(Detached::Delayed(mem::take(&mut self.delayed)));
        all
    }

    /// Takes one step in the search for a ready message that has expired, wherever it stands.
    pub(super) fn search_expired(&mut self, now: Now) -> Search {
        debug_assert!(self.outdated.is_empty());
        let by_own_ttl = self.deadlines.search(now, &self.metas, &self.arrivals);
        let Some(by_queue_ttl) = self.search_by_queue_ttl(now) else {
            return by_own_ttl;
        };
        match by_own_ttl {
            Search::NothingExpired => Search::Expired(by_queue_ttl),
            Search::Unfinished => Search::Unfinished,
            Search::Expired(by_own_ttl) => {
                // Dead letters leave in the order of their deadlines.
                let order = |&seq: &Seq| (self.expiry(seq, self.meta(seq)).wall, seq);
                Search::Expired(std::cmp::min_by_key(by_own_ttl, by_queue_ttl, order))
            }
        }
    }

    #[inline]
    pub(super) fn has_expired(&self, seq: Seq, meta: Meta, now: Now) -> bool {
        self.expiry(seq, meta).is_due(now)
    }

    /// When a message may next expire or end its delay.
    pub(super) fn next_timeout(&self) -> Deadline {
        let delayed = self.delayed.next_check();
        let mut timeout = self.deadlines.next_check().or(Deadline::steady(delayed));
        if self.rules.message_ttl.is_some() {
            for seq in self.oldest_of_each_run() {
                timeout = timeout.or(self.expiry(seq, self.meta(seq)));
            }
        }
        timeout
    }

    pub(super) fn reconfigure(&mut self, settings: &QueueSettings) -> Reconfigured {
        let old = mem::replace(&mut self.rules, Rules::of(settings));
        if old.default_priority != self.rules.default_priority {
            self.lowest_level_seen = u8::MAX;
            self.highest_level_seen = 0;
        }
        let has_other_levels = old.max_priority != self.rules.max_priority
            || old.default_priority != self.rules.default_priority;
        if has_other_levels {
            let levels = self.take_levels().into_sets();
            self.outdated.extend(levels.map(Detached::Set));
        }
        if old.message_ttl != self.rules.message_ttl && !self.delayed.is_empty() {
            let delayed = mem::take(&mut self.delayed);
            self.outdated.push(Detached::Delayed(delayed));
        }
        if self.outdated.is_empty() {
            Reconfigured::Done
        } else {
            Reconfigured::NeedsReindex
        }
    }

    /// Takes one step of indexing messages under new settings. Returns whether there was one to
    /// take.
    pub(super) fn reindex_one(&mut self, now: Now) -> bool {
        let Some(messages) = self.outdated.last_mut() else {
            return false;
        };
        match messages {
            Detached::Set(seqs) => {
                if let Some(seq) = seqs.pop_first() {
                    let meta = self.meta(seq);
                    self.ready.insert(self.rules.level(meta), seq);
                    self.add_if_deliverable(seq, meta);
                    return true;
                }
            }
            Detached::Delayed(delayed) => {
                if let Some(Delay { seq, until }) = delayed.pop_first() {
                    self.delay(seq, self.meta(seq), until, now);
                    return true;
                }
            }
        }
        self.outdated.pop();
        true
    }

    #[cfg(test)]
    pub(super) fn heap_bytes(&self) -> usize {
        let waiting_bytes = self.ready.heap_bytes() + self.delayed.heap_bytes();
        let order_bytes = self.order().map_or(0, |order| order.heap_bytes());
        self.metas.heap_bytes() + waiting_bytes + self.deadlines.heap_bytes() + order_bytes
    }

    /// Finds a ready message that has expired, among those that the queue's TTL would take first.
    fn search_by_queue_ttl(&mut self, now: Now) -> Option<Seq> {
        self.rules.message_ttl?;
        let mut head = None;
        if !self.arrivals.is_one_run() {
            let oldest = self.metas.first().map(|(seq, _)| seq);
            self.arrivals.forget_before(oldest);
            // If runs were merged, the head may have expired although no run's oldest has.
            head = self.ready_from(Position::HEAD).next().map(|head| head.seq);
        }
        self.oldest_of_each_run()
            .chain(head)
            .find(|&seq| self.has_expired(seq, self.meta(seq), now))
    }

    /// The ready messages that the queue's TTL may take next: the oldest of each run of
    /// [`Arrivals`].
    fn oldest_of_each_run(&self) -> impl Iterator<Item = Seq> {
        let later_runs = self
            .arrivals
            .later_run_starts()
            .filter_map(|start| self.ready.oldest_from(start));
        self.ready.oldest().into_iter().chain(later_runs)
    }

    #[inline]
    fn expiry(&self, seq: Seq, meta: Meta) -> Deadline {
        match self.rules.ttl(meta) {
            Some(ttl) => self.arrivals.deadline(seq, meta, ttl),
            None => Deadline::NEVER,
        }
    }

    /// Returns whether the message was ready.
    fn remove_ready(&mut self, seq: Seq, meta: Meta) -> bool {
        self.remove_deliverable(seq, meta);
        let priorities = Priorities::new(&self.metas, &self.rules);
        self.ready.remove(self.rules.level(meta), seq, priorities)
    }

    /// Finishes checking out a message that has been removed from `self.ready`.
    #[inline]
    fn uncount_ready(&mut self, seq: Seq) -> Meta {
        let meta = self.meta(seq);
        self.ready_count -= 1;
        self.ready_bytes -= meta.body_bytes();
        self.latecomers.remove(seq, meta);
        if self.rules.own_ttl(meta).is_some() {
            self.deadlines.remove(seq);
        }
        meta
    }
}

impl Detached {
    pub(super) fn pop(&mut self) -> Option<Seq> {
        match self {
            Self::Set(seqs) => seqs.pop_first(),
            Self::Delayed(delayed) => delayed.pop_first().map(|delay| delay.seq),
        }
    }
}
