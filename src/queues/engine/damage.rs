//! Drops a message whose body is lost, and undoes whatever the queue has promised about it.

use super::{DeadLetterResult, Dispatch, Effect, Effects, Queue, reply};
use crate::base::{Counter, Now, Seq};
use crate::message::{Event, QueueRequest, Reply};

impl Queue {
    /// Drops those of `lost` that are ready, about to be delivered, or next to be dead-lettered, and
    /// returns how many. Any other is with a consumer or waits for something, and is dropped by a
    /// later call if it is still there when its body is needed.
    ///
    /// `effects` are those that have not been carried out. Call [`advance`](Self::advance) afterwards.
    pub(crate) fn drop_lost(&mut self, lost: &[Seq], now: Now, effects: &mut Effects) -> u64 {
        debug_assert!(lost.is_sorted());
        let is_lost = |seq: Seq| lost.binary_search(&seq).is_ok();
        let mut dropped_count = 0;
        let mut has_changed = false;

        let mut index = 0;
        while let Some(&effect) = effects.get(index) {
            match effect {
                Effect::Deliver(dispatch) if is_lost(dispatch.seq) => {
                    effects.remove(index);
                    dropped_count += u64::from(self.withdraw(dispatch, index, effects));
                    has_changed = true;
                }
                _ => index += 1,
            }
        }
        while let Some(letter) = self.next_dead_letter().filter(|it| is_lost(it.seq)) {
            let (seq, reason) = (letter.seq, letter.reason);
            self.mark_dead_letter_sent();
            self.handle_dead_letter_result(seq, reason, DeadLetterResult::Finished, now, effects);
            dropped_count += 1;
        }
        // A bulk operation may have messages in hand that still look ready.
        if self.bulk_ops.is_empty() {
            for &seq in lost {
                if self.states.index.take_if_ready(seq) {
                    self.states.discard(seq, effects);
                    dropped_count += 1;
                }
            }
        }
        self.states.tally.add(Counter::Damaged, dropped_count);
        if has_changed || dropped_count > 0 {
            self.pause(now);
        }
        dropped_count
    }

    /// Undoes a handover that stood at `index` of `effects`. Returns whether that ends its message.
    fn withdraw(&mut self, dispatch: Dispatch, index: usize, effects: &mut Effects) -> bool {
        let Dispatch { to, seq, .. } = dispatch;
        if dispatch.is_peek {
            return false;
        }
        let will_be_told = |event| {
            effects
                .range(index..)
                .any(|it| *it == Effect::Notify(to, event))
        };
        let is_recalled = will_be_told(Event::CreditRevoked);
        let is_released = will_be_told(Event::Reply(Reply::Released));

        // A client that has left no longer holds the message, which has gone back into the queue.
        let is_held = self
            .consumers
            .held_by(to)
            .is_some_and(|held| held.remove(seq));
        if is_held {
            self.states.discard_unacked(seq, effects);
        } else if dispatch.settled {
            effects.push_back(Effect::Remove(seq));
        }
        let is_ended = is_held || dispatch.settled;

        if dispatch.remaining.is_none() {
            self.consumers
                .update_window(to, dispatch.weight_bytes, effects);
            // The channel writes off all that it has lent when it hears that the loan is repaid.
            if !is_recalled {
                self.consumers.restore_credit(to, effects);
            }
        } else if is_ended && !is_released {
            // Ahead of any request that is deferred, since the get came before them.
            let no_ack = dispatch.settled;
            self.deferred.push_front((to, QueueRequest::Get { no_ack }));
        } else {
            effects.insert(index, reply(to, Reply::Empty));
        }
        self.consumers.reconsider(to, effects);
        is_ended
    }
}
