//! The state machine of one queue, classic or quorum. It keeps an index entry for each message and never a body.
//! It does no I/O and reads no clock: requests and the time go in, and [`Effect`]s come out.

mod backlog;
mod consumers;
mod dead_letters;
mod deadlines;
mod effect;
mod history;
mod ledger;
mod levels;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::time::Duration;

use consumers::{Consumers, Taker};
pub use dead_letters::Reason;
pub use effect::{Effect, Effects, Handover};
pub use history::{Death, History};
use ledger::Ledger;
pub use ledger::Stored;

use crate::message::{
    Client, Counter, Deadline, Event, Meta, Now, Op, Outcome, Overflow, QueueMeters, QueueSettings,
    Refusal, Reply, Seq, SeqSet, SteadyTime, Totals,
};

/// How many messages one call may expire, drop, purge or requeue, so that a million of them hold nobody up.
const SLICE: usize = 2048;
/// A peek stops after the message that takes it past this.
const MAX_PEEK_BYTES: u64 = 32 << 20;
/// How long a queue that is to be deleted waits for the catalog before it asks again.
const DELETE_RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Queue {
    ledger: Ledger,
    consumers: Consumers,
    chores: VecDeque<Chore>,
    /// Requests that must see the result of the chores.
    deferred: VecDeque<(Client, Op)>,
    next_seq: Seq,
    last_used: SteadyTime,
    /// Whether the last slice of work left some undone.
    is_behind: bool,
    doom: Option<Doom>,
    /// Whether it has been deleted, and stays only to send on its dead letters.
    is_closed: bool,
}

/// Work on so many messages that it is done in slices. Nothing is delivered meanwhile, so that order holds.
#[derive(Debug)]
enum Chore {
    Settle(SeqSet, Outcome),
    Discard(SeqSet),
    Then(Effect),
}

/// The state of a queue between the decision to delete it and the catalog's doing so.
#[derive(Debug)]
struct Doom {
    ask_at: SteadyTime,
    /// Answers that wait for the deletion, so that whoever gets one finds the queue gone.
    farewells: Vec<Effect>,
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
    pub fn new(settings: QueueSettings, stored: Stored, first_seq: Seq, now: Now) -> Self {
        Self {
            consumers: Consumers::new(&settings),
            ledger: Ledger::new(settings, stored),
            chores: VecDeque::new(),
            deferred: VecDeque::new(),
            next_seq: first_seq,
            last_used: now.steady,
            is_behind: false,
            doom: None,
            is_closed: false,
        }
    }

    pub fn reconfigure(&mut self, settings: QueueSettings, effects: &mut Effects) {
        if settings.consumer_timeout != self.ledger.settings.consumer_timeout {
            let news = Event::ConsumerTimeout(settings.consumer_timeout);
            effects.extend(
                self.consumers
                    .subscribed()
                    .map(|client| Effect::Tell(client, news)),
            );
        }
        self.ledger.backlog.reconfigure(&settings);
        self.ledger.settings = settings;
    }

    /// Takes in a message. Its body must be stored before `effects` are carried out.
    #[inline]
    pub fn enqueue(&mut self, meta: Meta, now: Now, effects: &mut Effects) -> Admission {
        if self.is_closed {
            return Admission {
                accepted: true,
                seq: None,
            };
        }
        let accepted = self.has_room(meta, (0, 0), now, effects);
        if !accepted && self.ledger.settings.overflow == Overflow::RejectPublish {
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

    /// The first half of an enqueue. `incoming` is the count and the body bytes of those that are between the halves.
    #[inline]
    pub fn has_room(
        &mut self,
        meta: Meta,
        incoming: (u64, u64),
        now: Now,
        effects: &mut Effects,
    ) -> bool {
        if self.ledger.backlog.ready_count() > 0 && self.can_deliver() {
            self.dispatch(now, effects);
        }
        !self.ledger.refuses(meta, incoming)
    }

    /// The second half, for a message that has its enqueue time. One that was not accepted is dead-lettered.
    #[inline(always)]
    pub fn admit(&mut self, meta: Meta, accepted: bool, now: Now, effects: &mut Effects) -> Seq {
        let seq = self.next_seq;
        self.next_seq = seq.next();
        self.ledger.tally.add(Counter::Published, 1);
        if accepted && self.ledger.backlog.ready_count() == 0 && self.can_deliver() {
            let Taker { client, no_ack } = self.take_turn(seq, meta);
            effects.push_back(Effect::Hand(self.ledger.pass_on(client, seq, meta, no_ack)));
            return seq;
        }
        self.ledger.backlog.add(seq, meta);
        if !accepted {
            self.ledger.kill(seq, meta, Reason::Maxlen, effects);
        } else if self.ledger.backlog.has_expired(meta, now.wall) {
            self.ledger.kill(seq, meta, Reason::Expired, effects);
        } else {
            self.ledger.backlog.make_ready(seq, meta);
            (0..SLICE).find(|_| !self.ledger.shed_one(effects));
        }
        seq
    }

    /// Applies one request. Call [`advance`](Self::advance) after a batch of them.
    pub fn handle(&mut self, from: Client, op: Op, now: Now, effects: &mut Effects) {
        use Op::{Delete, Describe, Get, Leave, Peek, Purge, Release};
        if self.is_closed {
            effects.extend(op.answer_if_gone().map(|answer| Effect::Tell(from, answer)));
        } else if self.has_chores()
            && matches!(
                op,
                Delete { .. } | Describe | Get { .. } | Leave | Peek { .. } | Purge | Release(_)
            )
        {
            self.deferred.push_back((from, op));
        } else {
            self.apply(from, op, now, effects);
        }
    }

    /// Takes the result of an [`Effect::Forward`]: whether the dead letter had targets, and all of them took it.
    pub fn handle_forwarded(
        &mut self,
        seq: Seq,
        reason: Reason,
        taken: bool,
        now: Now,
        effects: &mut Effects,
    ) {
        self.ledger.finish_forward(seq, reason, taken, now, effects);
    }

    /// Takes back an [`Effect::Forward`] whose target is out of reach. It is offered again, unless very many are.
    pub fn postpone_forward(&mut self, seq: Seq, reason: Reason, now: Now, effects: &mut Effects) {
        self.ledger.postpone_forward(seq, reason, now, effects);
    }

    /// Does a slice of whatever is due: requeues, expiry, deliveries and dead letters.
    pub fn advance(&mut self, now: Now, effects: &mut Effects) {
        self.is_behind = false;
        self.do_chores(now, effects);
        if self.is_closed {
            return self.ledger.forward(now, effects);
        }
        while let Some((from, op)) = self.deferred.pop_front_if(|_| self.chores.is_empty()) {
            self.apply(from, op, now, effects);
        }
        self.catch_up(now, effects);
        self.ledger.forward(now, effects);
        if self.ledger.backlog.ready_count() > 0 {
            self.consumers.beg(effects);
        }
        if self.deletion_due().is_some_and(|due| due <= now.steady) {
            self.ask_for_deletion(now, effects);
        }
    }

    /// When [`advance`](Self::advance) must next be called, if no request comes first.
    pub fn next_timeout(&self) -> Deadline {
        if self.is_behind || self.has_chores() {
            return Deadline::AT_ONCE;
        }
        if self.is_closed {
            return Deadline::NEVER;
        }
        self.ledger
            .next_timeout()
            .or(Deadline::steady(self.deletion_due()))
    }

    /// Whether requeues or a purge are still under way. A clean stop waits for them.
    pub fn has_chores(&self) -> bool {
        !self.chores.is_empty() || !self.deferred.is_empty()
    }

    /// The messages whose bodies will be wanted next, for read-ahead.
    pub fn upcoming(&self) -> impl Iterator<Item = Seq> {
        self.ledger.upcoming()
    }

    /// Brings the shared counts up to date.
    pub fn report(&mut self, meters: &QueueMeters, totals: &Totals) {
        self.ledger.report(meters, totals);
        meters.consumers.set(self.consumers.count() as u64);
    }

    /// Tells all who wait for the queue that the catalog has deleted it. Advance it further until it is spent.
    pub fn close(&mut self, effects: &mut Effects) {
        self.is_closed = true;
        self.ledger.stop_keeping_dead_letters();
        for chore in std::mem::take(&mut self.chores) {
            match chore {
                Chore::Then(effect) => effects.push_back(effect),
                Chore::Settle(_, Outcome::Rejected) => self.chores.push_back(chore),
                Chore::Settle(..) | Chore::Discard(_) => {}
            }
        }
        effects.extend(self.doom.take().into_iter().flat_map(|doom| doom.farewells));
        effects.extend(
            self.deferred
                .drain(..)
                .filter_map(|(to, op)| Some(Effect::Tell(to, op.answer_if_gone()?))),
        );
        effects.extend(
            self.consumers
                .subscribed()
                .map(|client| Effect::Tell(client, Event::Ended)),
        );
    }

    /// Whether it is closed, and has sent on the messages that died in it.
    pub fn is_spent(&self) -> bool {
        self.is_closed && !self.may_have_letters_to_send()
    }

    pub fn may_have_letters_to_send(&self) -> bool {
        self.has_chores() || self.ledger.has_unanswered_dead_letters()
    }

    fn apply(&mut self, from: Client, op: Op, now: Now, effects: &mut Effects) {
        if let Some(doom) = &mut self.doom
            && let Some(answer) = op.answer_if_gone()
        {
            return doom.farewells.push(Effect::Tell(from, answer));
        }
        match op {
            Op::Describe => {
                self.last_used = now.steady;
                self.catch_up(now, effects);
                let counts = Reply::Counts {
                    ready: self.ready_count(),
                    consumers: self.consumers.count() as u32,
                };
                self.reply(from, counts, effects);
            }
            Op::Consume(terms) => {
                let result = self.consumers.subscribe(from, terms, effects);
                effects.push_back(reply(
                    from,
                    result.map_or_else(Reply::Refused, |()| Reply::Done),
                ));
            }
            Op::Cancel => {
                self.cancel(from, now, effects);
                self.reply(from, Reply::Done, effects);
            }
            Op::Release(outcome) => {
                self.cancel(from, now, effects);
                self.chores
                    .push_back(Chore::Settle(self.consumers.release(from), outcome));
                self.do_chores(now, effects);
                self.reply(from, Reply::Released, effects);
            }
            Op::Leave => self.leave(from, now, effects),
            Op::Get { no_ack } => self.get(from, no_ack, now, effects),
            Op::Peek { offset, count } => self.peek(from, offset, count, effects),
            Op::Settle {
                first,
                count,
                outcome,
            } => self.settle(from, first, count, outcome, now, effects),
            Op::Purge => self.purge(from, now, effects),
            Op::Delete {
                if_unused,
                if_empty,
            } => self.delete(from, if_unused, if_empty, now, effects),
            Op::Sync => self.after_chores(
                Effect::TellWhenSynced(from, Event::Reply(Reply::Done)),
                effects,
            ),
            Op::Refill { bytes } => self.consumers.refill(from, bytes, effects),
            Op::Lend { count } => {
                self.consumers
                    .set_loan(from, |loan| Some(loan + count), effects);
                self.dispatch(now, effects);
            }
            Op::Recall => {
                self.consumers.set_loan(from, |_| Some(0), effects);
                effects.push_back(Effect::Tell(from, Event::Repaid));
            }
            Op::Unlimit => self.consumers.set_loan(from, |_| None, effects),
        }
    }

    /// Brings the messages that wait up to date: ends rests, expires, delivers, and drops what is over a limit.
    fn catch_up(&mut self, now: Now, effects: &mut Effects) {
        let mut slice = 0..SLICE;
        slice.find(|_| !self.ledger.backlog.wake_one(now.wall));
        slice.find(|_| !self.ledger.expire_one(now, effects));
        self.dispatch(now, effects);
        self.is_behind |= slice.find(|_| !self.ledger.shed_one(effects)).is_none();
    }

    fn ready_count(&self) -> u32 {
        self.ledger
            .backlog
            .ready_count()
            .try_into()
            .unwrap_or(u32::MAX)
    }

    #[inline]
    fn can_deliver(&self) -> bool {
        self.consumers.can_take() && !self.has_chores() && self.doom.is_none()
    }

    /// Delivers while a consumer has room. Their windows bound how much that is.
    fn dispatch(&mut self, now: Now, effects: &mut Effects) {
        let mut expiries = 0..SLICE;
        while self.can_deliver()
            && let Some((seq, meta)) = self.ledger.backlog.take_head()
        {
            if !self.ledger.backlog.has_expired(meta, now.wall) {
                let Taker { client, no_ack } = self.take_turn(seq, meta);
                effects.push_back(Effect::Hand(
                    self.ledger.hand_out(client, seq, meta, no_ack),
                ));
                continue;
            }
            self.ledger.kill(seq, meta, Reason::Expired, effects);
            if expiries.next().is_none() {
                self.is_behind = true;
                break;
            }
        }
    }

    #[inline(always)]
    fn take_turn(&mut self, seq: Seq, meta: Meta) -> Taker {
        let taker = self
            .consumers
            .take_turn(seq, meta.weight_bytes())
            .expect("a consumer has room");
        self.ledger.tally.add(
            if taker.no_ack {
                Counter::DeliveredNoAck
            } else {
                Counter::Delivered
            },
            1,
        );
        taker
    }

    fn get(&mut self, from: Client, no_ack: bool, now: Now, effects: &mut Effects) {
        self.last_used = now.steady;
        while let Some((seq, meta)) = self.ledger.backlog.take_head() {
            if self.ledger.backlog.has_expired(meta, now.wall) {
                self.ledger.kill(seq, meta, Reason::Expired, effects);
                continue;
            }
            if !no_ack {
                self.consumers.hold(from, seq);
            }
            self.ledger.tally.add(
                if no_ack {
                    Counter::GotNoAck
                } else {
                    Counter::Got
                },
                1,
            );
            let handover = self.ledger.hand_out(from, seq, meta, no_ack);
            return effects.push_back(Effect::Hand(Handover {
                remaining: Some(self.ready_count()),
                ..handover
            }));
        }
        self.ledger.tally.add(Counter::GetEmpty, 1);
        effects.push_back(reply(from, Reply::Empty));
    }

    fn peek(&self, from: Client, offset: u64, count: u32, effects: &mut Effects) {
        let (mut remaining, mut shown_bytes) =
            (u64::from(self.ready_count()).saturating_sub(offset), 0);
        let offset = offset.try_into().unwrap_or(usize::MAX);
        for seq in self
            .ledger
            .backlog
            .in_delivery_order()
            .skip(offset)
            .take(count as usize)
        {
            let handover = self
                .ledger
                .handover(from, seq, self.ledger.backlog.meta(seq));
            remaining = remaining.saturating_sub(1);
            effects.push_back(Effect::Hand(Handover {
                remaining: Some(remaining as u32),
                ..handover
            }));
            shown_bytes += u64::from(handover.weight_bytes);
            if shown_bytes > MAX_PEEK_BYTES {
                break;
            }
        }
        effects.push_back(reply(from, Reply::Done));
    }

    fn settle(
        &mut self,
        from: Client,
        first: Seq,
        count: u32,
        outcome: Outcome,
        now: Now,
        effects: &mut Effects,
    ) {
        let Some(held) = self.consumers.held_by(from) else {
            return;
        };
        let seqs = (first.0..first.0 + u64::from(count))
            .map(Seq)
            .filter(|&seq| held.remove(seq));
        if count as usize > SLICE {
            self.chores
                .push_back(Chore::Settle(seqs.collect(), outcome));
        } else {
            seqs.for_each(|seq| self.ledger.settle(seq, outcome, now, effects));
        }
        self.consumers.reconsider(from, effects);
    }

    fn cancel(&mut self, from: Client, now: Now, effects: &mut Effects) {
        if self.consumers.cancel(from, effects) {
            self.last_used = now.steady;
            if self.ledger.settings.auto_delete && self.consumers.count() == 0 {
                self.ask_for_deletion(now, effects);
            }
        }
    }

    fn leave(&mut self, from: Client, now: Now, effects: &mut Effects) {
        for client in self.consumers.on_channel_of(from) {
            self.cancel(client, now, effects);
            self.chores.push_back(Chore::Settle(
                self.consumers.release(client),
                Outcome::Failed,
            ));
        }
        self.do_chores(now, effects);
    }

    fn purge(&mut self, from: Client, now: Now, effects: &mut Effects) {
        let count = self.waiting_count();
        self.chores
            .extend(self.ledger.backlog.take_all().map(Chore::Discard));
        self.after_chores(
            Effect::TellWhenSynced(from, Event::Reply(Reply::Removed(count))),
            effects,
        );
        self.do_chores(now, effects);
    }

    fn delete(
        &mut self,
        from: Client,
        if_unused: bool,
        if_empty: bool,
        now: Now,
        effects: &mut Effects,
    ) {
        let answer = if if_unused && self.consumers.count() > 0 {
            Reply::Refused(Refusal::InUse)
        } else if if_empty && self.waiting_count() > 0 {
            Reply::Refused(Refusal::NotEmpty)
        } else {
            self.ask_for_deletion(now, effects);
            Reply::Removed(self.waiting_count())
        };
        self.reply(from, answer, effects);
    }

    fn waiting_count(&self) -> u32 {
        self.ready_count()
            .saturating_add(self.ledger.backlog.resting_count() as u32)
    }

    fn deletion_due(&self) -> Option<SteadyTime> {
        let unused = self
            .ledger
            .settings
            .expires
            .filter(|_| self.consumers.count() == 0);
        self.doom
            .as_ref()
            .map(|doom| doom.ask_at)
            .or(unused.map(|expires| self.last_used.at_least(expires)))
    }

    fn ask_for_deletion(&mut self, now: Now, effects: &mut Effects) {
        let farewells = self
            .doom
            .take()
            .map(|doom| doom.farewells)
            .unwrap_or_default();
        self.doom = Some(Doom {
            ask_at: now.steady + DELETE_RETRY_INTERVAL,
            farewells,
        });
        effects.push_back(Effect::Delete);
    }

    /// Answers once all that was asked earlier has been done.
    fn reply(&mut self, to: Client, answer: Reply, effects: &mut Effects) {
        match &mut self.doom {
            Some(doom) => doom.farewells.push(reply(to, answer)),
            None => self.after_chores(reply(to, answer), effects),
        }
    }

    fn after_chores(&mut self, effect: Effect, effects: &mut Effects) {
        if self.chores.is_empty() {
            effects.push_back(effect)
        } else {
            self.chores.push_back(Chore::Then(effect))
        }
    }

    fn do_chores(&mut self, now: Now, effects: &mut Effects) {
        for _ in 0..SLICE {
            let Some(chore) = self.chores.front_mut() else {
                return;
            };
            let next = match chore {
                Chore::Settle(seqs, outcome) => seqs
                    .pop_first()
                    .map(|seq| self.ledger.settle(seq, *outcome, now, effects)),
                Chore::Discard(seqs) => seqs
                    .pop_first()
                    .map(|seq| _ = self.ledger.discard(seq, effects)),
                Chore::Then(effect) => {
                    effects.push_back(*effect);
                    None
                }
            };
            if next.is_none() {
                self.chores.pop_front();
            }
        }
    }
}

fn reply(to: Client, reply: Reply) -> Effect {
    Effect::Tell(to, Event::Reply(reply))
}
