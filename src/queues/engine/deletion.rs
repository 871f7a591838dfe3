//! The end of a queue.
//!
//! A queue decides its own deletion, since only it knows whether it is empty or unused. It asks the
//! catalog, and is *closed* once the catalog has agreed. A closed queue serves no client. It only
//! *drains*: it keeps the messages that had died in it until their targets have them, and discards
//! the others.

use std::mem;
use std::time::Duration;

use super::bulk::BulkOp;
use super::index::Detached;
use super::{Effect, Effects, Queue, WorkBudget};
use crate::base::{ClientAddress, Now, SteadyTime, Timestamp};
use crate::message::{Event, QueueKind, Refusal, Reply};

/// How long a queue waits for the catalog before it asks again.
const CATALOG_RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub(super) enum Lifecycle {
    Open,
    /// The queue has asked the catalog to delete it.
    Deleting {
        /// When to ask again.
        retry_at: SteadyTime,
        /// They wait for the deletion, so that a client which gets one finds the queue gone.
        deferred_replies: Vec<Effect>,
        /// Whether no client has asked for it, and the audit trail has yet to hear of that.
        is_unreported: bool,
    },
    /// The queue is closed, and is still finding out which of its messages had died by then.
    Closing {
        deleted_at: Timestamp,
    },
    /// The queue is closed, and keeps only its dead letters.
    Draining {
        /// The earliest time to tell the catalog that none is left.
        report_at: SteadyTime,
    },
}

impl Queue {
    /// Whether the queue has decided on its deletion, or has been deleted.
    #[inline]
    pub(crate) fn is_ending(&self) -> bool {
        !matches!(self.lifecycle, Lifecycle::Open)
    }

    /// Whether the catalog has deleted the queue.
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
            // An exchange that has been deleted can route nothing more.
            Lifecycle::Draining { .. } if self.settings().kind == QueueKind::Holding => true,
            Lifecycle::Draining { .. } => self.states.dead_letters.count() == 0,
            _ => false,
        }
    }

    /// Returns true once, after the queue has decided on its deletion because it was unused.
    #[inline]
    pub(crate) fn take_own_deletion(&mut self) -> bool {
        match &mut self.lifecycle {
            Lifecycle::Deleting { is_unreported, .. } => mem::take(is_unreported),
            _ => false,
        }
    }

    /// Call it once the catalog has deleted the queue. It answers every request that waits, and
    /// cancels the consumers. A second call does nothing.
    pub fn close(&mut self, now: Now, effects: &mut Effects) {
        if self.is_closed() {
            return;
        }
        self.stop_waiting_for_keys();
        self.states.deduplication = None;
        let settings = &mut self.states.settings;
        let deleted_at = settings.deleted_at.unwrap_or(now.wall);
        let makes_dead_letters =
            settings.dead_letter.is_some() && settings.kind != QueueKind::Holding;
        // If the catalog does not keep the queue while it drains, no operator could see it or
        // remove it. So it must not wait for ever for a target.
        if settings.deleted_at.is_none()
            && let Some(route) = &mut settings.dead_letter
        {
            route.at_least_once = false;
        }

        for operation in mem::take(&mut self.bulk_ops) {
            match operation {
                BulkOp::Emit(effect) => effects.push_back(effect),
                BulkOp::Peek(peek) => effects.push_back(Effect::reply(peek.client, Reply::Gone)),
                // An unfinished rejection or requeue may yet make dead letters.
                _ if makes_dead_letters => self.bulk_ops.push_back(operation),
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
        let previous = mem::replace(&mut self.lifecycle, closed);
        if let Lifecycle::Deleting {
            deferred_replies, ..
        } = previous
        {
            effects.extend(deferred_replies);
        }
        for (client, request) in self.deferred.drain(..) {
            if let Some(event) = request.reply_if_gone() {
                effects.push_back(Effect::Notify(client, event));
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
            // Only messages that had expired by the deletion become dead letters. Expiry is not
            // stored, so after a restart this finds them again.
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
            // The shard drops a drained queue as a whole, which is cheaper than one by one.
            if !self.is_drained() {
                self.discard_live_messages();
            }
        }
        if self.is_catalog_request_due(now) {
            self.lifecycle = Lifecycle::Draining {
                report_at: now.steady + CATALOG_RETRY_INTERVAL,
            };
            effects.push_back(Effect::Drained);
        }
    }

    pub(super) fn delete(
        &mut self,
        from: ClientAddress,
        if_unused: bool,
        if_empty: bool,
        now: Now,
        effects: &mut Effects,
    ) {
        let reply = if if_unused && self.consumers.count() > 0 {
            Reply::Refused(Refusal::InUse)
        } else if if_empty && self.waiting_count() > 0 {
            Reply::Refused(Refusal::NotEmpty)
        } else {
            self.request_deletion(now, effects);
            // The client's own node reports the deletion, with its user.
            self.take_own_deletion();
            Reply::Removed(self.waiting_count())
        };
        self.reply_in_order(from, reply, effects);
    }

    /// When the queue next has to ask the catalog to delete it, or to remove it after draining.
    pub(super) fn next_catalog_request_at(&self) -> Option<SteadyTime> {
        match self.lifecycle {
            Lifecycle::Open if self.consumers.count() > 0 => None,
            Lifecycle::Open => Some(self.last_used.at_least(self.settings().expires?)),
            Lifecycle::Deleting { retry_at, .. } => Some(retry_at),
            Lifecycle::Closing { .. } => None,
            Lifecycle::Draining { report_at } => {
                let is_in_catalog = self.settings().deleted_at.is_some();
                (is_in_catalog && self.is_drained()).then_some(report_at)
            }
        }
    }

    pub(super) fn is_catalog_request_due(&self, now: Now) -> bool {
        self.next_catalog_request_at()
            .is_some_and(|time| time <= now.steady)
    }

    pub(super) fn request_deletion(&mut self, now: Now, effects: &mut Effects) {
        debug_assert!(!self.is_closed());
        let next_retry = now.steady + CATALOG_RETRY_INTERVAL;
        if let Lifecycle::Deleting { retry_at, .. } = &mut self.lifecycle {
            *retry_at = next_retry;
        } else {
            self.lifecycle = Lifecycle::Deleting {
                retry_at: next_retry,
                deferred_replies: Vec::new(),
                is_unreported: true,
            };
        }
        if self.settings().dead_letter.is_some() {
            // Every rejection so far must be stored first, or after a restart the draining queue
            // would not know those messages to be dead.
            self.emit_after_bulk_ops(Effect::Delete, effects);
        } else {
            effects.push_back(Effect::Delete);
        }
    }

    fn discard_live_messages(&mut self) {
        let mut live = self.states.index.take_all();
        let unacked = self.consumers.take_all_unacked();
        live.extend(unacked.into_iter().map(Detached::Set));
        self.bulk_ops.extend(live.into_iter().map(BulkOp::Discard));
    }
}
