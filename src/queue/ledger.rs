//! The life of each message in a queue: ready, held, returned, dead and gone. It knows nothing of consumers.

use std::time::Duration;

use super::backlog::Backlog;
use super::dead_letters::{DeadLetters, Reason};
use super::{Effect, Effects, Handover};
use crate::message::{
    Client, Counter, Deadline, Meta, Now, Outcome, Overflow, QueueKind, QueueMeters, QueueSettings,
    RetryOn, Returns, Seq, SeqMap, Tally, Timestamp, Totals,
};

/// How many dead letters that may be dropped are kept for a target that is out of reach. No length limit counts them.
const MAX_POSTPONED: usize = 10_000;

/// What a queue finds on disk at start-up. The default is nothing.
#[derive(Debug, Default)]
pub struct Stored {
    pub messages: SeqMap<Meta>,
    pub returns: SeqMap<Returns>,
    /// Messages below this were in the queue at a crash, so they may have been delivered.
    pub maybe_delivered_below: Seq,
}

#[derive(Debug)]
pub struct Ledger {
    pub settings: QueueSettings,
    pub backlog: Backlog,
    pub tally: Tally,
    returns: SeqMap<Returns>,
    dead: DeadLetters,
    maybe_delivered_below: Seq,
    unacked_count: u64,
    unacked_bytes: u64,
}

impl Ledger {
    pub fn new(settings: QueueSettings, stored: Stored) -> Self {
        let Stored {
            messages,
            returns,
            maybe_delivered_below,
        } = stored;
        let mut backlog = Backlog::new(&settings, messages);
        let mut dead = DeadLetters::default();
        backlog.make_ready_where(|seq| returns.get(seq).is_none());
        for (seq, record) in returns.iter() {
            match record.death {
                Some(reason) => dead.push(seq, backlog.meta(seq), Reason::from_stored(reason)),
                None if record.not_before > Timestamp(0) => backlog.rest(seq, record.not_before),
                None => backlog.make_ready(seq, backlog.meta(seq)),
            }
        }
        let tally = Tally::default();
        Self {
            settings,
            backlog,
            tally,
            returns,
            dead,
            maybe_delivered_below,
            unacked_count: 0,
            unacked_bytes: 0,
        }
    }

    /// Describes a message as a client is to see it.
    #[inline]
    pub fn handover(&self, to: Client, seq: Seq, meta: Meta) -> Handover {
        let returns = self.returns.get(seq).map_or(0, |returns| returns.count);
        let shows_count =
            self.settings.kind == QueueKind::Quorum || self.settings.delivery_limit.is_some();
        Handover {
            to,
            seq,
            weight_bytes: meta.weight_bytes(),
            redelivered: returns > 0 || seq < self.maybe_delivered_below,
            delivery_count: if shows_count { returns } else { 0 },
            remaining: None,
            settled: false,
        }
    }

    /// Gives a client a message that is out. With `no_ack` that is the end of it.
    #[inline]
    pub fn hand_out(&mut self, to: Client, seq: Seq, meta: Meta, no_ack: bool) -> Handover {
        let handover = Handover {
            settled: no_ack,
            ..self.handover(to, seq, meta)
        };
        self.tally
            .add(Counter::Redelivered, handover.redelivered.into());
        if no_ack {
            self.forget(seq);
        } else {
            self.count_unacked(meta);
        }
        handover
    }

    /// Gives a client a message that has only just come. With `no_ack` it never needs an entry.
    #[inline]
    pub fn pass_on(&mut self, to: Client, seq: Seq, meta: Meta, no_ack: bool) -> Handover {
        if no_ack {
            self.backlog.note_level(meta);
        } else {
            self.backlog.add(seq, meta);
            self.count_unacked(meta);
        }
        let weight_bytes = meta.weight_bytes();
        Handover {
            to,
            seq,
            weight_bytes,
            redelivered: false,
            delivery_count: 0,
            remaining: None,
            settled: no_ack,
        }
    }

    /// Ends the delivery of a message that a client held.
    #[inline]
    pub fn settle(&mut self, seq: Seq, outcome: Outcome, now: Now, effects: &mut Effects) {
        let meta = if outcome == Outcome::Acked {
            self.discard(seq, effects)
        } else {
            self.backlog.meta(seq)
        };
        self.unacked_count -= 1;
        self.unacked_bytes -= meta.body_bytes();
        match outcome {
            Outcome::Acked => self.tally.add(Counter::Acked, 1),
            Outcome::Rejected => self.kill(seq, meta, Reason::Rejected, effects),
            Outcome::Untouched => self.backlog.make_ready(seq, meta),
            Outcome::Returned | Outcome::Failed => self.requeue(seq, meta, outcome, now, effects),
        }
    }

    /// Removes a message that is out, for good.
    #[inline]
    pub fn discard(&mut self, seq: Seq, effects: &mut Effects) -> Meta {
        effects.push_back(Effect::Remove(seq));
        self.forget(seq)
    }

    /// Dead-letters a message that is out, or drops it if the queue has no dead-letter exchange.
    pub fn kill(&mut self, seq: Seq, meta: Meta, reason: Reason, effects: &mut Effects) {
        if self.settings.kind != QueueKind::Delay {
            self.tally.add(reason.counter(), 1);
        }
        if self.settings.dead_letter.is_none() {
            self.discard(seq, effects);
            return;
        }
        self.dead.push(seq, meta, reason);
        // After a restart an expired message expires again. The other deaths must be remembered.
        if reason != Reason::Expired {
            effects.push_back(Effect::Record(
                seq,
                Returns {
                    death: reason.to_stored(),
                    ..Returns::default()
                },
            ));
        }
    }

    /// Whether the queue refuses publishes when full, and would be over its limit with this one and the `incoming`.
    #[inline]
    pub fn refuses(&self, meta: Meta, (incoming_count, incoming_bytes): (u64, u64)) -> bool {
        if !matches!(
            self.settings.overflow,
            Overflow::RejectPublish | Overflow::RejectPublishDlx
        ) {
            return false;
        }
        let mut count =
            self.backlog.ready_count() + self.backlog.resting_count() + incoming_count + 1;
        let mut bytes = self.backlog.ready_bytes() + incoming_bytes + meta.body_bytes();
        if self.keeps_dead_letters() {
            count += self.dead.count();
            bytes += self.dead.body_bytes();
        }
        self.exceeds_limits(count, bytes)
    }

    /// Drops one message if the queue is over its limit and may drop. Returns whether it did.
    #[inline]
    pub fn shed_one(&mut self, effects: &mut Effects) -> bool {
        if !self.exceeds_limits(self.backlog.ready_count(), self.backlog.ready_bytes()) {
            return false;
        }
        let victim = match self.settings.overflow {
            Overflow::DropHead => self.backlog.take_head(),
            Overflow::DropLowestPriority => self.backlog.take_lowest(),
            Overflow::RejectPublish | Overflow::RejectPublishDlx => None,
        };
        victim
            .map(|(seq, meta)| self.kill(seq, meta, Reason::Maxlen, effects))
            .is_some()
    }

    /// Ends one message that is past its deadline. Returns whether there was one.
    pub fn expire_one(&mut self, now: Now, effects: &mut Effects) -> bool {
        self.backlog
            .take_expired(now.wall)
            .map(|(seq, meta)| self.kill(seq, meta, Reason::Expired, effects))
            .is_some()
    }

    /// Sends on as many dead letters as their window allows.
    pub fn forward(&mut self, now: Now, effects: &mut Effects) {
        self.dead.retry_if_due(now.steady);
        while let Some((seq, reason)) = self.dead.pop(|seq| self.backlog.meta(seq)) {
            effects.push_back(Effect::Forward(seq, reason));
        }
    }

    pub fn finish_forward(
        &mut self,
        seq: Seq,
        reason: Reason,
        taken: bool,
        now: Now,
        effects: &mut Effects,
    ) {
        if taken || !self.keeps_dead_letters() {
            let meta = self.discard(seq, effects);
            self.dead.handle_finished(meta);
        } else {
            self.dead
                .handle_refused(seq, self.backlog.meta(seq), reason, now.steady);
        }
    }

    pub fn postpone_forward(&mut self, seq: Seq, reason: Reason, now: Now, effects: &mut Effects) {
        if self.settings.kind == QueueKind::Delay || self.dead.refused_count() < MAX_POSTPONED {
            self.dead
                .handle_refused(seq, self.backlog.meta(seq), reason, now.steady);
        } else {
            self.finish_forward(seq, reason, false, now, effects);
        }
    }

    /// Lets each dead letter that is left be offered just once more, because the queue has been deleted.
    pub fn stop_keeping_dead_letters(&mut self) {
        self.settings
            .dead_letter
            .iter_mut()
            .for_each(|route| route.at_least_once = false);
    }

    pub fn has_unanswered_dead_letters(&self) -> bool {
        self.dead.has_unanswered()
    }

    /// The messages whose bodies will be wanted next.
    pub fn upcoming(&self) -> impl Iterator<Item = Seq> {
        self.dead.upcoming().chain(self.backlog.in_delivery_order())
    }

    pub fn next_timeout(&self) -> Deadline {
        Deadline {
            steady: self.dead.retry_at(),
            wall: self.backlog.next_timeout(),
        }
    }

    pub fn report(&mut self, meters: &QueueMeters, totals: &Totals) {
        let (mut ready, mut delayed) = (self.backlog.ready_count(), self.backlog.resting_count());
        if self.settings.kind == QueueKind::Delay {
            (ready, delayed) = (0, ready);
        }
        totals.count_queue(&self.settings, &self.tally);
        meters.counters.absorb(&std::mem::take(&mut self.tally));
        meters.ready.set(ready);
        meters.ready_bytes.set(self.backlog.ready_bytes());
        meters.unacked.set(self.unacked_count);
        meters.unacked_bytes.set(self.unacked_bytes);
        meters.delayed.set(delayed);
        meters
            .mixes_priorities
            .set(self.backlog.mixes_priorities().into());
        meters.dying.set(self.dead.count());
        meters
            .oldest_enqueued_at
            .set(self.backlog.oldest_enqueued_at().unwrap_or_default().0);
    }

    fn requeue(&mut self, seq: Seq, meta: Meta, outcome: Outcome, now: Now, effects: &mut Effects) {
        let count = self
            .returns
            .get(seq)
            .map_or(0, |returns| returns.count)
            .saturating_add(1);
        if self
            .settings
            .delivery_limit
            .is_some_and(|limit| count > limit)
        {
            return self.kill(seq, meta, Reason::DeliveryLimit, effects);
        }
        let mut returns = Returns {
            count,
            ..Returns::default()
        };
        match self.retry_delay(outcome, count) {
            Duration::ZERO => self.backlog.make_ready(seq, meta),
            delay => {
                returns.not_before = now.wall.at_least(delay);
                self.backlog.rest(seq, returns.not_before);
            }
        }
        self.returns.insert(seq, returns);
        effects.push_back(Effect::Record(seq, returns));
    }

    fn retry_delay(&self, outcome: Outcome, returns: u32) -> Duration {
        let applies = |on| match on {
            RetryOn::All => true,
            RetryOn::Failed => outcome == Outcome::Failed,
            RetryOn::Returned => outcome == Outcome::Returned,
        };
        let retry = self
            .settings
            .delayed_retry
            .filter(|retry| applies(retry.on));
        retry.map_or(Duration::ZERO, |retry| {
            retry.min.saturating_mul(returns).min(retry.max)
        })
    }

    fn keeps_dead_letters(&self) -> bool {
        self.settings
            .dead_letter
            .as_ref()
            .is_some_and(|dead_letter| dead_letter.at_least_once)
    }

    #[inline]
    fn exceeds_limits(&self, count: u64, bytes: u64) -> bool {
        self.settings.max_length.is_some_and(|max| count > max)
            || self
                .settings
                .max_length_bytes
                .is_some_and(|max| bytes > max)
    }

    #[inline]
    fn count_unacked(&mut self, meta: Meta) {
        self.unacked_count += 1;
        self.unacked_bytes += meta.body_bytes();
    }

    #[inline]
    fn forget(&mut self, seq: Seq) -> Meta {
        if !self.returns.is_empty() {
            self.returns.remove(seq);
        }
        self.backlog.forget(seq)
    }
}
