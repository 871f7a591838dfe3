//! Drops a message whose body is lost, and undoes any delivery of it that has not been carried out.

use super::{DeadLetterResult, DeadMessage, Dispatch, Effect, Effects, Queue};
use crate::base::{Counter, Now, Seq};
use crate::message::{Event, QueueRequest, Reply};

impl Queue {
    /// Drops those of `lost` that are ready, about to be delivered, or next to be dead-lettered,
    /// and returns how many. Any other is unacked or waits for something. A later call drops it, if
    /// it is still there when its body is needed.
    ///
    /// `lost` is sorted. `effects` are all that have not been carried out. Call
    /// [`advance`](Self::advance) afterwards.
    pub(crate) fn drop_lost(&mut self, lost: &[Seq], now: Now, effects: &mut Effects) -> u64 {
        debug_assert!(lost.is_sorted());
        let is_lost = |seq: Seq| lost.binary_search(&seq).is_ok();
        let old_effect_count = effects.len();
        let mut dropped_count = 0;
        let mut has_undone_delivery = false;

        let mut position = 0;
        while let Some(&effect) = effects.get(position) {
            match effect {
                Effect::Deliver(dispatch) if is_lost(dispatch.seq) => {
                    effects.remove(position);
                    has_undone_delivery = true;
                    if self.undo_delivery(dispatch, position, effects) {
                        dropped_count += 1;
                    }
                }
                Effect::SendScanned { seq, .. } | Effect::MakeDurable(seq) if is_lost(seq) => {
                    effects.remove(position);
                    has_undone_delivery = true;
                }
                _ => position += 1,
            }
        }
        while let Some(DeadMessage { seq, reason, .. }) = self.next_dead_letter()
            && is_lost(seq)
        {
            self.mark_dead_letter_sent();
            self.handle_dead_letter_result(seq, reason, DeadLetterResult::Finished, now, effects);
            dropped_count += 1;
        }
        self.skip_lost_keys(lost, now);
        for &seq in lost {
            self.states.discard_key_record(seq, effects);
        }
        // During a bulk operation the index may be incomplete, so ready messages wait for a later
        // call.
        if self.bulk_ops.is_empty() {
            for &seq in lost {
                if self.states.index.take_if_ready(seq) {
                    self.states.discard(seq, effects);
                    dropped_count += 1;
                }
            }
        }
        self.states.counters.add(Counter::Damaged, dropped_count);
        if has_undone_delivery || dropped_count > 0 || effects.len() > old_effect_count {
            self.pause(now);
        }
        dropped_count
    }

    /// Undoes a delivery that has been removed from `position` of `effects`. Returns whether that
    /// also removed its message from the queue.
    fn undo_delivery(
        &mut self,
        dispatch: Dispatch,
        position: usize,
        effects: &mut Effects,
    ) -> bool {
        if dispatch.is_peek {
            return false;
        }
        let Dispatch { to, seq, .. } = dispatch;
        // The queue may have handled later requests of this client while the delivery waited.
        let will_be_sent = |event| {
            effects
                .range(position..)
                .any(|effect| *effect == Effect::Notify(to, event))
        };
        let was_credit_revoked = will_be_sent(Event::CreditRevoked);
        let has_client_left = will_be_sent(Event::Reply(Reply::Released));

        // If the client has left, the message is no longer unacked: it has been requeued.
        let was_unacked = self
            .consumers
            .unacked_mut(to)
            .is_some_and(|unacked| unacked.remove(seq));
        if was_unacked {
            self.states.discard_unacked(seq, effects);
        } else if dispatch.no_ack {
            effects.push_back(Effect::Remove(seq));
        }
        let is_removed = was_unacked || dispatch.no_ack;

        let was_get = dispatch.remaining.is_some();
        if !was_get {
            self.consumers
                .update_window(to, dispatch.weight_bytes, effects);
            // When a channel hears of a revocation, it takes back all the credit that it granted.
            if !was_credit_revoked {
                self.consumers.refund_credit(to, effects);
            }
        } else if is_removed && !has_client_left {
            // The get is tried again, ahead of the deferred requests, since it came before them.
            let no_ack = dispatch.no_ack;
            self.deferred.push_front((to, QueueRequest::Get { no_ack }));
        } else {
            effects.insert(position, Effect::reply(to, Reply::Empty));
        }
        self.consumers.refresh(to, effects);
        is_removed
    }
}
