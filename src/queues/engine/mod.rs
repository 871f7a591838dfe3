//! The state machine of one queue, classic or quorum. It keeps an index entry for each message and never a body.
//! It does no I/O and reads no clock: requests and the time go in, and [`Effect`]s come out.

mod arrivals;
mod budget;
mod bulk;
mod consumers;
mod damage;
mod dead_letters;
mod deadlines;
mod deletion;
mod effect;
mod index;
mod levels;
mod parked;
mod states;
#[cfg(test)]
mod tests;
mod x_death;

use std::collections::VecDeque;

pub use self::budget::WorkBudget;
use self::bulk::{BulkOp, Peek};
use self::consumers::{Consumers, SelectedConsumer};
pub use self::dead_letters::{DeadLetterResult, DeadMessage, Reason};
use self::deletion::Lifecycle;
pub use self::effect::{Dispatch, Effect, Effects};
use self::levels::Position;
pub use self::parked::Blockage;
use self::states::MessageStates;
pub use self::states::Stored;
pub(crate) use self::x_death::{DeathRecord, XDeath};
use crate::base::{ConsumerAddress, Counter, Deadline, Now, Seq, SteadyTime};
use crate::message::{
    DeliveryState, Event, Meta, Overflow, QueueMetrics, QueueRequest, QueueSettings, Reply,
    Settlement, ShardCounters,
};

/// A settlement of up to this many messages is done as it arrives. Its connection has just done as
/// much work to make it, and acks must not stop deliveries as a bulk operation does.
const MAX_DIRECT_SETTLE_COUNT: u32 = 2048;

/// In each batch, call these in order:
///
/// 1. [`enqueue`](Self::enqueue), [`handle`](Self::handle), [`handle_forwarded`](Self::handle_forwarded)
///    and [`reconfigure`](Self::reconfigure), for each input. None does work that grows with the queue.
/// 2. [`advance`](Self::advance), which does such work as far as the shard's budget goes.
/// 3. [`next_dead_letter`](Self::next_dead_letter) and [`mark_dead_letter_sent`](Self::mark_dead_letter_sent),
///    while there is room to publish dead letters.
/// 4. Carry out the effects in order, and call `advance` again by [`next_timeout`](Self::next_timeout).
#[derive(Debug)]
pub struct Queue {
    states: MessageStates,
    consumers: Consumers,
    bulk_ops: VecDeque<BulkOp>,
    /// Requests that must see the result of the bulk operations, or of expiry and the length limit.
    deferred: VecDeque<(ConsumerAddress, QueueRequest)>,
    next_seq: Seq,
    last_used: SteadyTime,
    /// When the last slice of work ended, if it left some undone. Such queues take turns by this time.
    paused_at: Option<SteadyTime>,
    lifecycle: Lifecycle,
}

/// What became of a published message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Admission {
    pub accepted: bool,
    /// The number to store its body under. A refused message has one if it is to be dead-lettered.
    pub seq: Option<Seq>,
}

impl Queue {
    /// A queue whose new messages are numbered from `first_seq`, which is above all that are stored.
    ///
    /// It indexes all of `stored` at once, which only a shard that is not yet serving can afford.
    /// One that is serving uses [`restore`](Self::restore).
    pub fn new(settings: QueueSettings, stored: Stored, first_seq: Seq, now: Now) -> Self {
        let lifecycle = match settings.deleted_at {
            Some(deleted_at) => Lifecycle::Closing { deleted_at },
            None => Lifecycle::Open,
        };
        Self {
            consumers: Consumers::new(&settings),
            states: MessageStates::new(settings, stored, now),
            bulk_ops: VecDeque::new(),
            deferred: VecDeque::new(),
            next_seq: first_seq,
            last_used: now.steady,
            paused_at: None,
            lifecycle,
        }
    }

    /// Adds stored messages, in the order of their sequence numbers, as far as the budget goes. The
    /// queue must not be used before it has them all. Returns the first that is left.
    pub(crate) fn restore(
        &mut self,
        messages: impl Iterator<Item = (Seq, Meta, Option<DeliveryState>)>,
        now: Now,
        budget: &mut WorkBudget,
    ) -> Option<Seq> {
        self.last_used = now.steady;
        let mut slice = budget.take_slice();
        for (seq, meta, returns) in messages {
            if !slice.has_steps() {
                self.pause(now);
                return Some(seq);
            }
            slice.spend(1);
            self.states.restore(seq, meta, returns, now);
        }
        budget.give_back(slice);
        None
    }

    /// It takes time in proportion to the queue's length.
    pub(crate) fn check_invariants(&self) {
        // A bulk operation keeps messages of its own, which are in no state meanwhile.
        if self.bulk_ops.is_empty() && !self.is_closed() {
            self.states.check_invariants(self.consumers.held_count());
        }
    }

    /// The number that the next message will get.
    pub(crate) fn next_seq(&self) -> Seq {
        self.next_seq
    }

    pub(crate) fn settings(&self) -> &QueueSettings {
        &self.states.settings
    }

    pub(crate) fn reconfigure(&mut self, settings: QueueSettings, effects: &mut Effects) {
        if settings.consumer_timeout != self.states.settings.consumer_timeout {
            let news = Event::ConsumerTimeout(settings.consumer_timeout);
            effects.extend(
                self.consumers
                    .subscribed()
                    .map(|client| Effect::Notify(client, news)),
            );
        }
        if self.states.index.reconfigure(&settings) {
            self.bulk_ops.push_front(BulkOp::Reindex);
        }
        self.states.settings = settings;
    }

    /// Takes in a message. Its body must be stored before `effects` are carried out.
    #[inline]
    pub fn enqueue(&mut self, meta: Meta, now: Now, effects: &mut Effects) -> Admission {
        if self.is_closed() {
            return Admission {
                accepted: true,
                seq: None,
            };
        }
        let accepted = self.check_length_limits(meta, (0, 0), now, effects);
        if !accepted && self.states.settings.overflow == Overflow::RejectPublish {
            return Admission {
                accepted,
                seq: None,
            };
        }
        Admission {
            accepted,
            seq: Some(self.admit(meta.with_enqueued_at(now.wall), accepted, now, effects)),
        }
    }

    /// A short cut for [`enqueue`](Self::enqueue), for a message that a consumer takes at once.
    /// Returns `None`, and changes nothing, if the message would wait or be refused.
    #[inline(always)]
    pub(crate) fn try_deliver_directly(&mut self, meta: Meta, now: Now) -> Option<Dispatch> {
        if !self.can_skip_index() || self.states.refuses(meta, (0, 0)) {
            return None;
        }
        let seq = self.take_next_seq();
        Some(self.deliver_directly(seq, meta.with_enqueued_at(now.wall), now))
    }

    /// The first half of an enqueue. `incoming` is the count and the body bytes of those that are between the halves.
    #[inline]
    pub(crate) fn check_length_limits(
        &mut self,
        meta: Meta,
        incoming: (u64, u64),
        now: Now,
        effects: &mut Effects,
    ) -> bool {
        if self.states.index.ready_count() > 0 && self.can_deliver() {
            self.dispatch(now, &mut WorkBudget::for_request(), effects);
        }
        !self.states.refuses(meta, incoming)
    }

    /// The second half, for a message that has its enqueue time. One that was not accepted is dead-lettered.
    #[inline(always)]
    pub(crate) fn admit(
        &mut self,
        meta: Meta,
        accepted: bool,
        now: Now,
        effects: &mut Effects,
    ) -> Seq {
        let seq = self.take_next_seq();
        if accepted && self.can_skip_index() {
            effects.push_back(Effect::Deliver(self.deliver_directly(seq, meta, now)));
            return seq;
        }
        self.states.index.add(seq, meta, now);
        if !accepted {
            self.states.dead_letter(seq, meta, Reason::Maxlen, effects);
        } else if self.states.index.has_expired(seq, meta, now) {
            self.states.dead_letter(seq, meta, Reason::Expired, effects);
        } else {
            self.states.index.make_ready(seq, meta);
            self.trim_after_publish(now, effects);
        }
        seq
    }

    /// Applies one request, or keeps it for [`advance`](Self::advance) if it must wait for bulk work.
    pub fn handle(
        &mut self,
        from: ConsumerAddress,
        op: QueueRequest,
        now: Now,
        effects: &mut Effects,
    ) {
        if self.is_closed() {
            effects.extend(
                op.reply_if_gone()
                    .map(|answer| Effect::Notify(from, answer)),
            );
            return;
        }
        let must_wait = if sees_ready_messages(op) {
            self.has_bulk_work() || !self.catch_up(now, &mut WorkBudget::for_request(), effects)
        } else {
            matches!(op, QueueRequest::Leave | QueueRequest::Release(_)) && self.has_bulk_work()
        };
        if must_wait {
            self.deferred.push_back((from, op));
        } else {
            self.apply(from, op, now, effects);
        }
    }

    /// Does a slice of whatever is due: bulk operations, expiry, deliveries and the length limit.
    pub fn advance(&mut self, now: Now, budget: &mut WorkBudget, effects: &mut Effects) {
        let mut slice = budget.take_slice();
        self.states.dead_letters.retry_due(now.steady, &mut slice);
        if self.is_closed() {
            self.advance_closed(now, &mut slice, effects);
        } else {
            self.advance_open(now, &mut slice, effects);
        }
        let is_unfinished = !slice.has_steps() || self.has_bulk_work();
        self.paused_at = is_unfinished.then_some(now.steady);
        budget.give_back(slice);
    }

    /// Asks for another [`advance`](Self::advance) as soon as other queues have had their turn.
    pub(crate) fn pause(&mut self, now: Now) {
        self.paused_at = Some(now.steady);
    }

    /// When [`advance`](Self::advance) must next be called, if no request comes first.
    pub fn next_timeout(&self) -> Deadline {
        if self.paused_at.is_some() {
            return Deadline::steady(self.paused_at);
        }
        if self.has_bulk_work() {
            return Deadline::AT_ONCE;
        }
        let of_messages = if self.is_closed() {
            Deadline::steady(self.states.dead_letters.next_timeout())
        } else {
            self.states.next_timeout()
        };
        of_messages.or(Deadline::steady(self.deletion_due()))
    }

    /// Whether requeues, a purge or the like are still under way. A clean stop waits for them.
    #[inline]
    pub(crate) fn has_bulk_work(&self) -> bool {
        !self.bulk_ops.is_empty() || !self.deferred.is_empty()
    }

    /// The ready messages in delivery order, for read-ahead.
    pub(crate) fn upcoming(&self) -> impl Iterator<Item = Seq> {
        let ready = self.states.index.ready_from(Position::HEAD);
        ready.map(|position| position.seq)
    }

    /// The dead letter to publish next. It stays the same until it is marked as sent.
    pub fn next_dead_letter(&mut self) -> Option<DeadMessage<'_>> {
        let index = &self.states.index;
        self.states.dead_letters.peek(|seq| index.meta(seq))
    }

    /// Call [`handle_forwarded`](Self::handle_forwarded) once with its result.
    pub fn mark_dead_letter_sent(&mut self) {
        self.states.dead_letters.mark_sent();
    }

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

    /// Whether [`take_given_up_count`](Self::take_given_up_count) has any to report.
    #[inline]
    pub(crate) fn has_discarded_over_limit(&self) -> bool {
        self.states.given_up_count > 0
    }

    /// How many messages were discarded for passing the delivery limit since the last call.
    pub(crate) fn take_over_limit_count(&mut self) -> u64 {
        std::mem::take(&mut self.states.given_up_count).into()
    }

    /// Whether any dead letter has yet to be offered to its targets for the first time, or answered.
    pub(crate) fn may_have_dead_letters_to_send(&self) -> bool {
        self.has_bulk_work() || self.dead_letter_count() > self.states.dead_letters.blocked_count()
    }

    /// Brings the shared counts up to date.
    pub fn report(&mut self, metrics: &QueueMetrics, totals: &ShardCounters) {
        if self.is_closed() {
            // Other nodes answer a `queue.delete` with the last counts that they were told.
            return self.states.report_dead_letters(metrics, totals);
        }
        self.states.report(metrics, totals);
        metrics.consumers.set(self.consumers.count() as u64);
    }

    fn advance_open(&mut self, now: Now, slice: &mut WorkBudget, effects: &mut Effects) {
        self.run_bulk_ops(now, slice, effects);
        while self.bulk_ops.is_empty()
            && let Some(&(from, op)) = self.deferred.front()
        {
            if sees_ready_messages(op) && !self.catch_up(now, slice, effects) {
                break;
            }
            self.deferred.pop_front();
            self.apply(from, op, now, effects);
            self.run_bulk_ops(now, slice, effects);
        }
        self.catch_up(now, slice, effects);
        if self.states.index.ready_count() > 0 {
            self.consumers.request_prefetch(effects);
        }
        if self.deletion_due().is_some_and(|due| due <= now.steady) {
            self.ask_for_deletion(now, effects);
        }
    }

    fn apply(&mut self, from: ConsumerAddress, op: QueueRequest, now: Now, effects: &mut Effects) {
        if let Lifecycle::Deleting {
            deferred_replies, ..
        } = &mut self.lifecycle
            && let Some(answer) = op.reply_if_gone()
        {
            return deferred_replies.push(Effect::Notify(from, answer));
        }
        match op {
            QueueRequest::Describe => {
                self.last_used = now.steady;
                let counts = Reply::Counts {
                    ready: self.ready_count(),
                    consumers: self.consumers.count() as u32,
                };
                self.reply(from, counts, effects);
            }
            QueueRequest::Consume(options) => {
                let result = self.consumers.subscribe(from, options, effects);
                effects.push_back(reply(
                    from,
                    result.map_or_else(Reply::Refused, |()| Reply::Done),
                ));
            }
            QueueRequest::Cancel => {
                self.cancel(from, now, effects);
                self.reply(from, Reply::Done, effects);
            }
            QueueRequest::Release(settlement) => {
                self.cancel(from, now, effects);
                let held = self.consumers.release(from);
                self.start_bulk_op(BulkOp::Release(held, settlement), now, effects);
                self.reply(from, Reply::Released, effects);
            }
            QueueRequest::Leave => self.leave(from, now, effects),
            QueueRequest::Get { no_ack } => self.get(from, no_ack, now, effects),
            QueueRequest::Peek { offset, count } => {
                let peek = Peek::new(from, offset, count, self.states.index.ready_count());
                self.start_bulk_op(BulkOp::Peek(peek), now, effects);
            }
            QueueRequest::Settle {
                first,
                count,
                settlement,
            } => self.settle(from, first, count, settlement, now, effects),
            QueueRequest::Purge => self.purge(from, now, effects),
            QueueRequest::Delete {
                if_unused,
                if_empty,
            } => self.delete(from, if_unused, if_empty, now, effects),
            QueueRequest::Sync => self.after_bulk_ops(
                Effect::NotifyWhenSynced(from, Event::Reply(Reply::Done)),
                effects,
            ),
            QueueRequest::WindowUpdate { bytes } => {
                self.consumers.update_window(from, bytes, effects)
            }
            QueueRequest::ResizeWindow { bytes } => {
                self.consumers.resize_window(from, bytes, effects)
            }
            QueueRequest::GrantCredit { count } => {
                self.consumers
                    .set_credit(from, |loan| Some(loan + count), effects);
                self.dispatch(now, &mut WorkBudget::for_request(), effects);
            }
            QueueRequest::RevokeCredit => {
                self.consumers.set_credit(from, |_| Some(0), effects);
                effects.push_back(Effect::Notify(from, Event::CreditRevoked));
            }
            QueueRequest::RemoveLimit => self.consumers.set_credit(from, |_| None, effects),
        }
    }

    /// Brings the messages that wait up to date: ends retry delays, expires, delivers, and drops what
    /// is over a limit. Returns whether all of that is done.
    fn catch_up(&mut self, now: Now, budget: &mut WorkBudget, effects: &mut Effects) -> bool {
        if !self.bulk_ops.is_empty() {
            return false;
        }
        budget.repeat(|| self.states.index.release_delayed(now));
        budget.repeat(|| self.states.expire_one(now, effects));
        self.dispatch(now, budget, effects);
        budget.repeat(|| self.states.drop_overflow(effects));
        budget.has_steps()
    }

    #[inline]
    fn trim_after_publish(&mut self, now: Now, effects: &mut Effects) {
        let mut budget = WorkBudget::for_request();
        if self.paused_at.is_some() && !self.is_closed() {
            // Each publish helps a queue that is behind, so publishers cannot keep it behind for ever.
            self.catch_up(now, &mut budget, effects);
        } else if self.bulk_ops.is_empty() && !self.is_closed() {
            budget.repeat(|| self.states.drop_overflow(effects));
        }
    }

    fn ready_count(&self) -> u32 {
        self.states
            .index
            .ready_count()
            .try_into()
            .unwrap_or(u32::MAX)
    }

    #[inline]
    fn can_deliver(&self) -> bool {
        self.consumers.has_ready_consumer() && !self.has_bulk_work() && !self.is_ending()
    }

    /// Whether a new message would be the next to leave, and a consumer has room for it.
    #[inline(always)]
    fn can_skip_index(&self) -> bool {
        self.states.index.ready_count() == 0 && self.can_deliver()
    }

    #[inline(always)]
    fn take_next_seq(&mut self) -> Seq {
        let seq = self.next_seq;
        self.next_seq = seq.next();
        self.states.tally.add(Counter::Published, 1);
        seq
    }

    #[inline(always)]
    fn deliver_directly(&mut self, seq: Seq, meta: Meta, now: Now) -> Dispatch {
        let SelectedConsumer { client, no_ack } = self.select_consumer(seq, meta);
        self.states.deliver_new(client, seq, meta, no_ack, now)
    }

    /// Delivers while a consumer has room. Their windows bound the deliveries, and `budget` bounds the
    /// expired messages on the way.
    fn dispatch(&mut self, now: Now, budget: &mut WorkBudget, effects: &mut Effects) {
        while self.can_deliver()
            && let Some((seq, meta)) = self.states.index.take_head()
        {
            if self.states.index.has_expired(seq, meta, now) {
                self.states.dead_letter(seq, meta, Reason::Expired, effects);
                budget.spend(1);
                if !budget.has_steps() {
                    return;
                }
            } else {
                let SelectedConsumer { client, no_ack } = self.select_consumer(seq, meta);
                let dispatch = self.states.deliver(client, seq, meta, no_ack);
                effects.push_back(Effect::Deliver(dispatch));
            }
        }
    }

    #[inline(always)]
    fn select_consumer(&mut self, seq: Seq, meta: Meta) -> SelectedConsumer {
        let selected = self
            .consumers
            .select_consumer(seq, meta.weight_bytes())
            .expect("a consumer has room");
        self.states.tally.add(
            if selected.no_ack {
                Counter::DeliveredNoAck
            } else {
                Counter::Delivered
            },
            1,
        );
        selected
    }

    fn get(&mut self, from: ConsumerAddress, no_ack: bool, now: Now, effects: &mut Effects) {
        self.last_used = now.steady;
        let Some((seq, meta)) = self.states.index.take_head() else {
            self.states.tally.add(Counter::GetEmpty, 1);
            return effects.push_back(reply(from, Reply::Empty));
        };
        if self.states.index.has_expired(seq, meta, now) {
            // Only enqueue times in great disorder can hide an expired message from the search.
            self.states.dead_letter(seq, meta, Reason::Expired, effects);
            return self
                .deferred
                .push_front((from, QueueRequest::Get { no_ack }));
        }
        if no_ack {
            self.states.tally.add(Counter::GotNoAck, 1);
        } else {
            self.states.tally.add(Counter::Got, 1);
            self.consumers.hold(from, seq);
        }
        let dispatch = self.states.deliver(from, seq, meta, no_ack);
        effects.push_back(Effect::Deliver(Dispatch {
            remaining: Some(self.ready_count()),
            ..dispatch
        }));
    }

    fn settle(
        &mut self,
        from: ConsumerAddress,
        first: Seq,
        count: u32,
        settlement: Settlement,
        now: Now,
        effects: &mut Effects,
    ) {
        let Some(held) = self.consumers.held_by(from) else {
            return;
        };
        let seqs = first.0..first.0 + u64::from(count);
        if count > MAX_DIRECT_SETTLE_COUNT {
            return self
                .bulk_ops
                .push_back(BulkOp::Settle(from, seqs, settlement));
        }
        for seq in seqs.map(Seq) {
            if held.remove(seq) {
                self.states.settle(seq, settlement, now, effects);
            }
        }
        self.consumers.reconsider(from, effects);
    }

    fn cancel(&mut self, from: ConsumerAddress, now: Now, effects: &mut Effects) {
        if self.consumers.cancel(from, effects) {
            self.last_used = now.steady;
            if self.states.settings.auto_delete && self.consumers.count() == 0 {
                self.ask_for_deletion(now, effects);
            }
        }
    }

    fn leave(&mut self, from: ConsumerAddress, now: Now, effects: &mut Effects) {
        for client in self.consumers.on_channel_of(from) {
            self.cancel(client, now, effects);
            let held = self.consumers.release(client);
            self.bulk_ops
                .push_back(BulkOp::Release(held, Settlement::RequeuedAsFailed));
        }
        self.run_bulk_ops(now, &mut WorkBudget::for_request(), effects);
    }

    /// Takes back what every client holds, so that it is marked as redelivered after a restart.
    pub(crate) fn release_all(&mut self) {
        let held = self.consumers.release_all();
        self.bulk_ops
            .extend(held.map(|seqs| BulkOp::Release(seqs, Settlement::RequeuedAsFailed)));
    }

    fn purge(&mut self, from: ConsumerAddress, now: Now, effects: &mut Effects) {
        let removed = Event::Reply(Reply::Removed(self.waiting_count()));
        for messages in self.states.index.take_all() {
            self.bulk_ops.push_back(BulkOp::Discard(messages));
        }
        let answer = Effect::NotifyWhenSynced(from, removed);
        self.start_bulk_op(BulkOp::Then(answer), now, effects);
    }

    fn waiting_count(&self) -> u32 {
        self.ready_count()
            .saturating_add(self.states.index.delayed_count() as u32)
    }

    /// Answers once all that was asked earlier has been done.
    fn reply(&mut self, to: ConsumerAddress, answer: Reply, effects: &mut Effects) {
        match &mut self.lifecycle {
            Lifecycle::Deleting {
                deferred_replies, ..
            } => deferred_replies.push(reply(to, answer)),
            _ => self.after_bulk_ops(reply(to, answer), effects),
        }
    }

    fn after_bulk_ops(&mut self, effect: Effect, effects: &mut Effects) {
        if self.bulk_ops.is_empty() {
            effects.push_back(effect)
        } else {
            self.bulk_ops.push_back(BulkOp::Then(effect))
        }
    }

    /// A small operation is finished on return.
    fn start_bulk_op(&mut self, op: BulkOp, now: Now, effects: &mut Effects) {
        self.bulk_ops.push_back(op);
        self.run_bulk_ops(now, &mut WorkBudget::for_request(), effects);
    }
}

/// Whether a request's answer depends on which messages are ready.
fn sees_ready_messages(op: QueueRequest) -> bool {
    matches!(
        op,
        QueueRequest::Delete { .. }
            | QueueRequest::Describe
            | QueueRequest::Get { .. }
            | QueueRequest::Peek { .. }
            | QueueRequest::Purge
    )
}

fn reply(to: ConsumerAddress, reply: Reply) -> Effect {
    Effect::Notify(to, Event::Reply(reply))
}
