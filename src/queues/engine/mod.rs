//! The state machine of one queue, classic or quorum.
//!
//! It keeps a [`Meta`] for each message, packed once the queue is deep, and never a body. It must
//! do no I/O and read no clock: requests and the time go in, and [`Effect`]s come out.
//!
//! Each message is in exactly one state:
//!
//! | State | Meaning |
//! |---|---|
//! | ready | It waits for a consumer, in order of priority and then of age. |
//! | delayed | It was requeued, and waits for its retry delay to end. |
//! | unacked | It was delivered, and its client has not settled it. |
//! | dead | It was rejected, expired or dropped, and waits to be published as a dead letter. |
//!
//! An unacked or dead message is said to be *checked out*: it keeps its `Meta` in the index, and is
//! neither ready nor delayed. A *client* is the [`ClientAddress`] that a request came from, whether
//! or not it has subscribed.

mod arrivals;
mod budget;
mod bulk;
mod consumers;
mod damage;
mod dead_letters;
mod deadlines;
mod delayed;
mod deletion;
mod delivery;
mod effect;
mod enqueue;
mod far;
mod index;
mod inspection;
mod keys;
mod latecomers;
mod levels;
mod parked;
mod requests;
mod rules;
mod states;
mod stored_block;
#[cfg(test)]
mod tests;
mod transient;
mod x_death;

use std::collections::VecDeque;
use std::mem;

pub use self::budget::WorkBudget;
use self::bulk::BulkOp;
use self::consumers::Consumers;
pub use self::dead_letters::{DeadLetterResult, DeadMessage, Reason};
use self::deletion::Lifecycle;
use self::delivery::DirectDelivery;
pub use self::effect::{Dispatch, Effect, Effects};
pub use self::enqueue::Admission;
use self::index::Reconfigured;
pub use self::keys::Departures;
pub(crate) use self::keys::{Coverage, NewKeyRecord};
pub use self::parked::Blockage;
pub(crate) use self::states::Incoming;
use self::states::MessageStates;
pub use self::states::Stored;
pub(crate) use self::x_death::{DeathRecord, XDeath};
use crate::base::{ClientAddress, Deadline, Now, Seq, SteadyTime};
use crate::message::{
    DeliveryState, Event, Meta, QueueMetrics, QueueRequest, QueueSettings, ShardCounters,
};

/// A queue that is behind with its work does no more of it while this many effects wait. Otherwise
/// one delivery that waits for its body would let a purge pile up an effect for each message.
const MAX_WAITING_EFFECTS: usize = 8192;

/// One queue's messages and consumers.
///
/// # Calling contract
///
/// Make it with [`new`](Self::new), from what the store has recovered. The caller keeps one
/// [`Effects`] list for the queue, passes it to every call, and keeps the bodies. In each batch:
///
/// 1. Give it each input: [`enqueue`](Self::enqueue) for a publish, [`handle`](Self::handle) for a
///    request, [`handle_dead_letter_result`](Self::handle_dead_letter_result) and
///    [`reconfigure`](Self::reconfigure). None of them does work that grows with the queue.
/// 2. Call [`advance`](Self::advance), which does such work as far as the shard's budget goes.
///    Until then, a message that could be delivered may not have been.
/// 3. While there is room for dead letters, publish the one that
///    [`next_dead_letter`](Self::next_dead_letter) returns, and call
///    [`mark_dead_letter_sent`](Self::mark_dead_letter_sent).
/// 4. Carry out the effects in order. If one must wait for its body, all later ones wait too. If
///    that body turns out to be lost, call [`drop_lost`](Self::drop_lost). Then call
///    [`resume_if_room`](Self::resume_if_room).
/// 5. Call [`report`](Self::report) before any client hears of the batch, and call `advance` again
///    by [`next_timeout`](Self::next_timeout).
///
/// A quorum queue's leader splits `enqueue` in two:
/// [`deliver_ready_then_check_limits`](Self::deliver_ready_then_check_limits) when it proposes a
/// publish, and [`insert`](Self::insert) when Raft has committed it.
///
/// # Keys
///
/// A queue that [has keys](Self::has_keys) needs more. After step 2, let it
/// [read keys](Self::read_keys) if it is [doing so](Self::is_reading_keys), and store its
/// [new key records](Self::take_new_key_record).
///
/// # Deletion
///
/// The queue decides its own deletion, and asks for it with [`Effect::Delete`]. Call
/// [`close`](Self::close) once the catalog has deleted it, for whatever reason. Then go on with the
/// steps above until it [is drained](Self::is_drained) of dead letters.
#[derive(Debug)]
pub struct Queue {
    states: MessageStates,
    consumers: Consumers,
    bulk_ops: VecDeque<BulkOp>,
    /// Requests that wait for the bulk operations, or for expiry and the length limit, because
    /// their result depends on those.
    deferred: VecDeque<(ClientAddress, QueueRequest)>,
    next_seq: Seq,
    /// What `x-expires` counts from.
    last_used: SteadyTime,
    /// When the last slice of work ended, if it left some undone. It is the queue's next timeout,
    /// so that the queue which has waited longest goes first.
    yielded_at: Option<SteadyTime>,
    /// Whether the undone work waits for effects to be carried out. It then needs no timeout.
    is_suspended: bool,
    /// Whether consumers get nothing, because a conversion is handing the queue over or it is stopping.
    is_held: bool,
    /// While the queue reads the keys of its messages, where that goes on.
    read_keys_from: Option<Seq>,
    lifecycle: Lifecycle,
}

impl Queue {
    /// A queue whose new messages are numbered from `first_seq`, which is above all that are
    /// stored.
    ///
    /// It indexes all of `stored` at once, which only a shard that is not yet serving can afford.
    /// One that is serving uses [`restore`](Self::restore).
    pub fn new(settings: QueueSettings, stored: Stored, first_seq: Seq, now: Now) -> Self {
        let lifecycle = match settings.deleted_at {
            Some(deleted_at) => Lifecycle::Closing { deleted_at },
            None => Lifecycle::Open,
        };
        let mut queue = Self {
            consumers: Consumers::new(&settings),
            states: MessageStates::new(settings, stored, now),
            bulk_ops: VecDeque::new(),
            deferred: VecDeque::new(),
            next_seq: first_seq,
            last_used: now.steady,
            yielded_at: None,
            is_suspended: false,
            is_held: false,
            read_keys_from: None,
            lifecycle,
        };
        queue.configure_keys(None, &mut Effects::new());
        queue.plan_reading_keys();
        queue
    }

    /// Adds stored messages, in the order of their sequence numbers, as far as the budget goes.
    /// Returns the first that is left for the next call. The queue must not be used before it has
    /// them all.
    pub(crate) fn restore(
        &mut self,
        messages: impl Iterator<Item = (Seq, Meta, Option<DeliveryState>)>,
        now: Now,
        budget: &mut WorkBudget,
    ) -> Option<Seq> {
        self.last_used = now.steady;
        let mut slice = budget.take_slice();
        for (seq, meta, delivery_state) in messages {
            if !slice.has_steps() {
                self.pause(now);
                return Some(seq);
            }
            slice.spend(1);
            self.states.restore(seq, meta, delivery_state, now);
        }
        budget.give_back(slice);
        self.plan_reading_keys();
        None
    }

    /// Panics if the counts disagree with the messages. It takes time in proportion to the queue's
    /// length.
    pub(crate) fn check_invariants(&self) {
        // A bulk operation keeps messages of its own, which are in no state meanwhile.
        if self.bulk_ops.is_empty() && !self.is_closed() {
            self.states.check_invariants(self.consumers.unacked_count());
        }
    }

    /// The number that the next message will get.
    pub(crate) fn next_seq(&self) -> Seq {
        self.next_seq
    }

    pub(crate) fn settings(&self) -> &QueueSettings {
        &self.states.settings
    }

    /// Applies new settings, as after a change of policy. They also apply to the messages that are
    /// already there.
    pub(crate) fn reconfigure(&mut self, settings: QueueSettings, effects: &mut Effects) {
        if settings.consumer_timeout != self.states.settings.consumer_timeout {
            let event = Event::ConsumerTimeout(settings.consumer_timeout);
            for client in self.consumers.subscribed() {
                effects.push_back(Effect::Notify(client, event));
            }
        }
        if self.states.index.reconfigure(&settings) == Reconfigured::NeedsReindex {
            // It goes first, because the other operations may read the index.
            self.bulk_ops.push_front(BulkOp::Reindex);
        }
        let old = &self.states.settings;
        if settings.kind.persists_everything() && !old.kind.persists_everything() {
            self.bulk_ops
                .push_back(BulkOp::MakeDurable(Seq(0)..self.next_seq));
        }
        let old = mem::replace(&mut self.states.settings, settings);
        self.configure_keys(old.keys.as_deref(), effects);
    }

    /// Ends deliveries to consumers for good.
    pub(crate) fn hold_deliveries(&mut self) {
        self.is_held = true;
    }

    /// Whether it has yet to find all the messages that a conversion must make durable.
    pub(crate) fn is_making_durable(&self) -> bool {
        let mut operations = self.bulk_ops.iter();
        operations.any(|operation| matches!(operation, BulkOp::MakeDurable(_)))
    }

    /// Does a slice of whatever is due: bulk operations, expiry, deliveries and the length limit.
    pub fn advance(&mut self, now: Now, budget: &mut WorkBudget, effects: &mut Effects) {
        self.is_suspended = effects.len() >= MAX_WAITING_EFFECTS
            && (self.yielded_at.is_some() || self.has_bulk_work());
        if self.is_suspended {
            return;
        }
        let mut slice = budget.take_slice();
        self.states.dead_letters.retry_due(now.steady, &mut slice);
        if self.is_closed() {
            self.advance_closed(now, &mut slice, effects);
        } else {
            self.advance_open(now, &mut slice, effects);
        }
        let is_unfinished = !slice.has_steps() || self.can_do_bulk_work();
        self.yielded_at = is_unfinished.then_some(now.steady);
        budget.give_back(slice);
    }

    /// Asks for another [`advance`](Self::advance) as soon as other queues have had their turn.
    pub(crate) fn pause(&mut self, now: Now) {
        self.yielded_at = Some(now.steady);
        self.is_suspended = false;
    }

    /// Lets work go on that [`advance`](Self::advance) put off because too many effects waited.
    #[inline]
    pub(crate) fn resume_if_room(&mut self, effects: &Effects) {
        self.is_suspended &= effects.len() >= MAX_WAITING_EFFECTS;
    }

    /// When [`advance`](Self::advance) must next be called, if no input comes first.
    pub fn next_timeout(&self) -> Deadline {
        if self.is_suspended {
            return Deadline::NEVER;
        }
        if self.yielded_at.is_some() {
            return Deadline::steady(self.yielded_at);
        }
        if self.can_do_bulk_work() {
            return Deadline::AT_ONCE;
        }
        let for_messages = if self.is_closed() || self.is_reading_keys() {
            Deadline::steady(self.states.dead_letters.next_timeout())
        } else {
            self.states.next_timeout().or(self.next_key_timeout())
        };
        for_messages.or(Deadline::steady(self.next_catalog_request_at()))
    }

    /// Whether requeues, a purge or the like are still under way. A clean stop waits for them.
    #[inline]
    pub(crate) fn has_bulk_work(&self) -> bool {
        !self.bulk_ops.is_empty() || !self.deferred.is_empty()
    }

    /// The messages that may be delivered, in that order, for read-ahead.
    pub(crate) fn upcoming(&self) -> impl Iterator<Item = Seq> {
        self.states.index.deliverable()
    }

    /// The dead letter to publish next. It stays the same until it is marked as sent.
    pub fn next_dead_letter(&mut self) -> Option<DeadMessage<'_>> {
        let index = &self.states.index;
        self.states.dead_letters.select_next(|seq| index.meta(seq))
    }

    /// Moves past the [next dead letter](Self::next_dead_letter). Its result must later be given to
    /// [`handle_dead_letter_result`](Self::handle_dead_letter_result), exactly once.
    pub fn mark_dead_letter_sent(&mut self) {
        self.states.dead_letters.mark_sent();
    }

    /// Removes a dead letter that is finished, or keeps a blocked one for another attempt.
    pub fn handle_dead_letter_result(
        &mut self,
        seq: Seq,
        reason: Reason,
        result: DeadLetterResult,
        now: Now,
        effects: &mut Effects,
    ) {
        self.states
            .handle_dead_letter_result(seq, reason, result, now, effects);
        if self.is_drained() {
            // The next `advance` asks the catalog to remove the queue.
            self.pause(now);
        }
    }

    /// The dead letters that are still to be published, in order, for read-ahead.
    pub(crate) fn upcoming_dead_letters(&self) -> impl Iterator<Item = Seq> {
        self.states.dead_letters.upcoming()
    }

    /// How many messages have died and are not yet with all their targets.
    #[inline]
    pub(crate) fn dead_letter_count(&self) -> u64 {
        self.states.dead_letters.count()
    }

    /// Whether [`take_over_limit_count`](Self::take_over_limit_count) has any to report.
    #[inline]
    pub(crate) fn has_discarded_over_limit(&self) -> bool {
        self.states.over_limit_count > 0
    }

    /// How many messages were discarded for passing the delivery limit since the last call.
    pub(crate) fn take_over_limit_count(&mut self) -> u64 {
        mem::take(&mut self.states.over_limit_count).into()
    }

    /// Whether any dead letter still waits for its first attempt or for the result of that, or bulk
    /// work may yet make one.
    pub(crate) fn may_have_dead_letters_to_send(&self) -> bool {
        self.has_bulk_work() || self.dead_letter_count() > self.states.dead_letters.blocked_count()
    }

    /// Updates the metrics that other threads read.
    pub fn report(&mut self, metrics: &QueueMetrics, shard_counters: &ShardCounters) {
        if self.is_closed() {
            // The other gauges keep their values, because other nodes answer a `queue.delete` with
            // the last counts that they were told.
            self.states
                .report_counters_and_dead_letters(metrics, shard_counters);
            return;
        }
        self.states.report(metrics, shard_counters);
        metrics.consumers.set(self.consumers.count() as u64);

        metrics
            .has_regular_consumer
            .set(self.consumers.has_regular().into());
        if self.consumers.count() > 0 {
            metrics.has_had_consumers.set(1);
        }
    }

    fn advance_open(&mut self, now: Now, slice: &mut WorkBudget, effects: &mut Effects) {
        self.run_bulk_ops(now, slice, effects);
        if self.has_keys() {
            self.advance_keys(now, slice, effects);
        }
        self.run_deferred_requests(now, slice, effects);
        self.catch_up(now, slice, effects);
        self.announce_departures(effects);
        if self.states.index.has_deliverable() {
            self.consumers.request_prefetch(effects);
        }
        if self.is_catalog_request_due(now) {
            self.request_deletion(now, effects);
        }
    }

    /// Brings the waiting messages up to date: ends retry delays, expires, delivers, and drops what
    /// is over a length limit. Returns whether all of that is done.
    ///
    /// The order matters. An expired message must not be delivered, and a message that a consumer
    /// can take must not be dropped.
    fn catch_up(&mut self, now: Now, budget: &mut WorkBudget, effects: &mut Effects) -> bool {
        if !self.bulk_ops.is_empty() {
            return false;
        }
        // A message that left now would leave no key behind.
        if self.is_reading_keys() {
            return true;
        }
        budget.repeat(|| self.states.index.release_delayed(now));
        budget.repeat(|| self.states.expire_one(now, effects));
        self.deliver_ready(now, budget, effects);
        budget.repeat(|| self.states.drop_overflow(effects));
        budget.has_steps()
    }

    /// Whether there is bulk work, other than a request that waits for keys.
    #[inline]
    fn can_do_bulk_work(&self) -> bool {
        let next_request = self.deferred.front();
        !self.bulk_ops.is_empty()
            || next_request.is_some_and(|&(_, request)| !self.awaits_keys(request))
    }

    /// As clients are told it, in 32 bits.
    fn ready_count(&self) -> u32 {
        u32::try_from(self.states.index.ready_count()).unwrap_or(u32::MAX)
    }

    /// The ready and the delayed messages, which are what a purge or a deletion removes.
    fn waiting_count(&self) -> u32 {
        let delayed_count = self.states.index.delayed_count() as u32;
        self.ready_count().saturating_add(delayed_count)
    }
}
