//! How a queue handles each [`QueueRequest`].
//!
//! A request must see the result of all earlier ones, although large ones are done in slices. So a
//! request that depends on unfinished work is deferred, and a reply waits behind the bulk
//! operations that came before it.

use super::bulk::{BulkOp, Peek};
use super::deletion::Lifecycle;
use super::{Effect, Effects, Queue, WorkBudget};
use crate::base::{ClientAddress, Now, Seq};
use crate::message::{ConsumerOptions, Event, QueueRequest, Refusal, Reply, Settlement};

/// A settlement of up to this many messages is done as it arrives. Its connection has just done as
/// much work to make it, and acks must not stop deliveries as a bulk operation does.
const MAX_DIRECT_SETTLE_COUNT: u32 = 2048;

impl Queue {
    /// Applies one request, or keeps it for [`advance`](Self::advance) if it must wait for other
    /// work.
    pub fn handle(
        &mut self,
        from: ClientAddress,
        request: QueueRequest,
        now: Now,
        effects: &mut Effects,
    ) {
        if self.is_closed() {
            if let Some(event) = request.reply_if_gone() {
                effects.push_back(Effect::Notify(from, event));
            }
            return;
        }
        if let (QueueRequest::Get { .. }, Some(order)) = (request, self.states.index.order_mut()) {
            order.await_departures();
        }
        let must_wait = if depends_on_ready_messages(request) {
            self.has_bulk_work()
                || !self.catch_up(now, &mut WorkBudget::for_request(), effects)
                || self.awaits_keys(request)
        } else {
            takes_back_unacked(request) && self.has_bulk_work()
        };
        if must_wait {
            self.deferred.push_back((from, request));
        } else {
            self.apply(from, request, now, effects);
        }
    }

    /// Requeues every unacked message, so that each is flagged as redelivered after a restart.
    pub(crate) fn release_all(&mut self) {
        for unacked in self.consumers.take_all_unacked() {
            self.bulk_ops
                .push_back(BulkOp::Release(unacked, Settlement::RequeuedAsFailed));
        }
    }

    pub(super) fn run_deferred_requests(
        &mut self,
        now: Now,
        budget: &mut WorkBudget,
        effects: &mut Effects,
    ) {
        while self.bulk_ops.is_empty()
            && let Some(&(from, request)) = self.deferred.front()
        {
            if depends_on_ready_messages(request) && !self.catch_up(now, budget, effects) {
                return;
            }
            if self.awaits_keys(request) {
                return;
            }
            self.deferred.pop_front();
            self.apply(from, request, now, effects);
            self.run_bulk_ops(now, budget, effects);
        }
    }

    /// Whether a request must wait until keys have been read, or until the message that follows an
    /// acked one of its key may be delivered.
    pub(super) fn awaits_keys(&self, request: QueueRequest) -> bool {
        match request {
            QueueRequest::Get { .. } => {
                let order = self.states.index.order();
                self.is_reading_keys() || order.is_some_and(|order| order.awaits_departures())
            }
            QueueRequest::Take(_) | QueueRequest::Purge => self.is_reading_keys(),
            _ => false,
        }
    }

    /// Replies once everything that was asked earlier has been done, including a deletion.
    pub(super) fn reply_in_order(
        &mut self,
        to: ClientAddress,
        reply: Reply,
        effects: &mut Effects,
    ) {
        let effect = Effect::reply(to, reply);
        match &mut self.lifecycle {
            Lifecycle::Deleting {
                deferred_replies, ..
            } => deferred_replies.push(effect),
            _ => self.emit_after_bulk_ops(effect, effects),
        }
    }

    fn apply(
        &mut self,
        from: ClientAddress,
        request: QueueRequest,
        now: Now,
        effects: &mut Effects,
    ) {
        // A queue that has asked for its deletion answers as if it were gone, once it is.
        if let Lifecycle::Deleting {
            deferred_replies, ..
        } = &mut self.lifecycle
            && let Some(event) = request.reply_if_gone()
        {
            deferred_replies.push(Effect::Notify(from, event));
            return;
        }
        match request {
            QueueRequest::Consume(ConsumerOptions { no_ack: true, .. })
            | QueueRequest::Get { no_ack: true }
                if self.states.index.order().is_some() =>
            {
                effects.push_back(Effect::reply(from, Reply::Refused(Refusal::NeedsAcks)));
            }
            QueueRequest::Describe => {
                self.last_used = now.steady;
                let counts = Reply::Counts {
                    ready: self.ready_count(),
                    consumers: self.consumers.count() as u32,
                };
                self.reply_in_order(from, counts, effects);
            }
            QueueRequest::Consume(options) => {
                let reply = match self.consumers.subscribe(from, options, effects) {
                    Ok(()) => Reply::Done,
                    Err(refusal) => Reply::Refused(refusal),
                };
                effects.push_back(Effect::reply(from, reply));
            }
            QueueRequest::Cancel => {
                self.cancel(from, now, effects);
                self.reply_in_order(from, Reply::Done, effects);
            }
            QueueRequest::Release(settlement) => {
                self.cancel(from, now, effects);
                let unacked = self.consumers.remove(from);
                self.start_bulk_op(BulkOp::Release(unacked, settlement), now, effects);
                self.reply_in_order(from, Reply::Released, effects);
            }
            QueueRequest::Leave => self.release_channel(from, now, effects),
            QueueRequest::Get { .. } | QueueRequest::Take(_) => {
                self.get(from, request, now, effects)
            }
            QueueRequest::Scan { from: first, count } => self.scan(from, first, count, effects),
            QueueRequest::ShowKeyBacklogs => self.show_key_backlogs(from, effects),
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
            QueueRequest::Sync => {
                let done = Effect::NotifyWhenSynced(from, Event::Reply(Reply::Done));
                self.emit_after_bulk_ops(done, effects);
            }
            QueueRequest::WindowUpdate { bytes } => {
                self.consumers.update_window(from, bytes, effects);
            }
            QueueRequest::ResizeWindow { bytes } => {
                self.consumers.resize_window(from, bytes, effects);
            }
            QueueRequest::GrantCredit { count } => {
                self.consumers.grant_credit(from, count, effects);
                // The credit is used at once, or a revocation in the same batch would undo it.
                self.deliver_ready(now, &mut WorkBudget::for_request(), effects);
            }
            QueueRequest::RevokeCredit => {
                self.consumers.set_credit(from, Some(0), effects);
                effects.push_back(Effect::Notify(from, Event::CreditRevoked));
            }
            QueueRequest::RemoveLimit => self.consumers.set_credit(from, None, effects),
        }
    }

    /// Ignores the messages in the range that are not unacked messages of this client.
    fn settle(
        &mut self,
        from: ClientAddress,
        first: Seq,
        count: u32,
        settlement: Settlement,
        now: Now,
        effects: &mut Effects,
    ) {
        let Some(unacked) = self.consumers.unacked_mut(from) else {
            return;
        };
        let seqs = first.0..first.0 + u64::from(count);
        if count > MAX_DIRECT_SETTLE_COUNT {
            self.bulk_ops
                .push_back(BulkOp::Settle(from, seqs, settlement));
            return;
        }
        if settlement == Settlement::Acked && count > 1 {
            unacked.remove_range(first..Seq(seqs.end), |run| {
                self.states.ack_range(run, effects)
            });
        } else {
            for seq in seqs.map(Seq) {
                if unacked.remove(seq) {
                    self.states.settle(seq, settlement, now, effects);
                }
            }
        }
        self.consumers.refresh(from, effects);
    }

    fn cancel(&mut self, from: ClientAddress, now: Now, effects: &mut Effects) {
        let was_subscribed = self.consumers.cancel(from, effects);
        if !was_subscribed {
            return;
        }
        self.last_used = now.steady;
        if self.states.settings.auto_delete && self.consumers.count() == 0 {
            self.request_deletion(now, effects);
        }
    }

    /// Cancels every client on the channel of `from`, and requeues their unacked messages.
    fn release_channel(&mut self, from: ClientAddress, now: Now, effects: &mut Effects) {
        for client in self.consumers.on_channel_of(from) {
            self.cancel(client, now, effects);
            let unacked = self.consumers.remove(client);
            self.bulk_ops
                .push_back(BulkOp::Release(unacked, Settlement::RequeuedAsFailed));
        }
        self.run_bulk_ops(now, &mut WorkBudget::for_request(), effects);
    }

    fn purge(&mut self, from: ClientAddress, now: Now, effects: &mut Effects) {
        let removed = Event::Reply(Reply::Removed(self.waiting_count()));
        for messages in self.states.index.take_all() {
            self.bulk_ops.push_back(BulkOp::Discard(messages));
        }
        let reply = Effect::NotifyWhenSynced(from, removed);
        self.start_bulk_op(BulkOp::Emit(reply), now, effects);
    }
}

fn depends_on_ready_messages(request: QueueRequest) -> bool {
    matches!(
        request,
        QueueRequest::Delete { .. }
            | QueueRequest::Describe
            | QueueRequest::Get { .. }
            | QueueRequest::Peek { .. }
            | QueueRequest::Purge
            | QueueRequest::Take(_)
            | QueueRequest::Scan { .. }
            | QueueRequest::ShowKeyBacklogs
    )
}

/// Such a request must not overtake a settlement or a get of the same client that is unfinished.
fn takes_back_unacked(request: QueueRequest) -> bool {
    matches!(request, QueueRequest::Leave | QueueRequest::Release(_))
}
