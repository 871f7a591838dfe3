//! The end of a queue.
//!
//! A queue decides its own deletion, asks the catalog, and is closed once the catalog has agreed. A
//! closed queue serves no client. It only drains: it keeps the messages that had died in it until
//! their targets have them, and discards the others.

use std::mem;
use std::time::Duration;

use super::bulk::BulkOp;
use super::index::Detached;
use super::{Effect, Effects, Queue, WorkBudget, reply};
use crate::base::{ConsumerAddress, Now, SteadyTime, Timestamp};
use crate::message::{Event, QueueKind, Refusal, Reply};

/// How long a queue waits for the catalog before it asks again.
const ASK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(crate) enum Lifecycle {
    Open,
    /// The queue has asked the catalog to delete it.
    Deleting {
        ask_at: SteadyTime,
        /// They wait for the deletion, so that whoever gets one finds the queue gone.
        deferred_replies: Vec<Effect>,
    },
    /// The queue is closed, and still finding out which of its messages had died by then.
    Closing {
        deleted_at: Timestamp,
    },
    /// Only dead letters are left.
    Draining {
        report_at: SteadyTime,
    },
}

impl Queue {
    /// Whether the queue has decided on its deletion, or has been deleted.
    #[inline]
    pub(crate) fn is_ending(&self) -> bool {
        !matches!(self.lifecycle, Lifecycle::Open)
    }

    #[inline]
    pub(crate) fn is_closed(&self) -> bool {
        matches!(
            self.lifecycle,
            Lifecycle::Closing { .. } | Lifecycle::Draining { .. }
        )
    }

    /// Whether it is closed, and has no dead letter left.
    pub(crate) fn is_drained(&self) -> bool {
        match self.lifecycle {
            // A deleted exchange can route nothing more.
            Lifecycle::Draining { .. } if self.settings().kind == QueueKind::Delay => true,
            Lifecycle::Draining { .. } => self.states.dead_letters.count() == 0,
            _ => false,
        }
    }

    /// Tells all who wait for the queue that the catalog has deleted it. Closing it again does nothing.
    pub fn close(&mut self, now: Now, effects: &mut Effects) {
        if self.is_closed() {
            return;
        }
        let settings = &mut self.states.settings;
        let deleted_at = settings.deleted_at.unwrap_or(now.wall);
        let makes_dead_letters =
            settings.dead_letter.is_some() && settings.kind != QueueKind::Delay;
        // If the catalog does not keep the queue, nothing could show or end a wait for a route.
        if settings.deleted_at.is_none()
            && let Some(route) = &mut settings.dead_letter
        {
            route.at_least_once = false;
        }
        for op in mem::take(&mut self.bulk_ops) {
            match op {
                BulkOp::Then(effect) => effects.push_back(effect),
                BulkOp::Peek(peek) => effects.push_back(reply(peek.client, Reply::Gone)),
                _ if makes_dead_letters => self.bulk_ops.push_back(op),
                _ => {}
            }
        }
        let closed = if makes_dead_letters {
            Lifecycle::Closing { deleted_at }
        } else {
            Lifecycle::Draining {
                report_at: now.steady,
            }
        };
        if let Lifecycle::Deleting {
            deferred_replies, ..
        } = mem::replace(&mut self.lifecycle, closed)
        {
            effects.extend(deferred_replies);
        }
        for (client, op) in self.deferred.drain(..) {
            if let Some(answer) = op.reply_if_gone() {
                effects.push_back(Effect::Notify(client, answer));
            }
        }
        for client in self.consumers.subscribed() {
            effects.push_back(Effect::Notify(client, Event::ConsumerCancelled));
        }
    }

    pub(super) fn advance_closed(
        &mut self,
        now: Now,
        slice: &mut WorkBudget,
        effects: &mut Effects,
    ) {
        self.run_bulk_ops(now, slice, effects);
        if let Lifecycle::Closing { deleted_at } = self.lifecycle {
            // Expiry leaves no record, so after a restart this finds the expired dead letters again.
            let cutoff = Now {
                steady: SteadyTime(0),
                wall: deleted_at,
            };
            slice.repeat(|| self.states.index.release_delayed(now));
            slice.repeat(|| self.states.expire_one(cutoff, effects));
            if !slice.has_steps() {
                return;
            }
            self.lifecycle = Lifecycle::Draining {
                report_at: now.steady,
            };
            // A queue that is drained already goes in one piece, which is cheaper.
            if !self.is_drained() {
                self.discard_live_messages();
            }
        }
        if self.deletion_due().is_some_and(|due| due <= now.steady) {
            self.lifecycle = Lifecycle::Draining {
                report_at: now.steady + ASK_INTERVAL,
            };
            effects.push_back(Effect::Drained);
        }
    }

    pub(super) fn delete(
        &mut self,
        from: ConsumerAddress,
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

    /// When the queue next has to ask the catalog to delete it, or to remove it after draining.
    pub(super) fn deletion_due(&self) -> Option<SteadyTime> {
        match self.lifecycle {
            Lifecycle::Open if self.consumers.count() > 0 => None,
            Lifecycle::Open => Some(self.last_used.at_least(self.settings().expires?)),
            Lifecycle::Deleting { ask_at, .. } => Some(ask_at),
            Lifecycle::Closing { .. } => None,
            Lifecycle::Draining { report_at } => {
                let is_in_catalog = self.settings().deleted_at.is_some();
                (is_in_catalog && self.is_drained()).then_some(report_at)
            }
        }
    }

    pub(super) fn ask_for_deletion(&mut self, now: Now, effects: &mut Effects) {
        debug_assert!(!self.is_closed());
        let next_ask = now.steady + ASK_INTERVAL;
        if let Lifecycle::Deleting { ask_at, .. } = &mut self.lifecycle {
            *ask_at = next_ask;
        } else {
            self.lifecycle = Lifecycle::Deleting {
                ask_at: next_ask,
                deferred_replies: Vec::new(),
            };
        }
        if self.settings().dead_letter.is_some() {
            // The request follows the records of all rejections so far, which a draining queue needs.
            self.after_bulk_ops(Effect::Delete, effects);
        } else {
            effects.push_back(Effect::Delete);
        }
    }

    fn discard_live_messages(&mut self) {
        let mut live = self.states.index.take_all();
        live.extend(self.consumers.release_all().map(Detached::Set));
        self.bulk_ops.extend(live.into_iter().map(BulkOp::Discard));
    }
}
