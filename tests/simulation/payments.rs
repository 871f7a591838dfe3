//! The account of a queue that deduplicates and keeps order per key.
//!
//! A *payment* is published again and again. Each attempt has a body of its own, so a consumer's
//! message shows which attempt was enqueued. The payments of one *account* are to be taken in order.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::audit::MessageId;

/// The payments of one account are numbered in the order in which they were confirmed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Payment {
    pub account: u64,
    pub number: u64,
}

#[derive(Debug, Default)]
pub struct Payments {
    attempts: BTreeMap<MessageId, Payment>,
    attempts_by_payment: BTreeMap<Payment, Vec<MessageId>>,
    /// The attempt of each payment that consumers have had, and when they first had it.
    delivered: BTreeMap<Payment, (MessageId, Duration)>,
    /// Set if the run has faults under which the broker promises only to lose nothing.
    pub is_lenient: bool,
}

impl Payments {
    pub fn add_attempt(&mut self, id: MessageId, payment: Payment) {
        self.attempts.insert(id, payment);
        self.attempts_by_payment
            .entry(payment)
            .or_default()
            .push(id);
    }

    /// All attempts of the same payment as this one. For any other message, that alone.
    pub fn attempts_like(&self, id: MessageId) -> Vec<MessageId> {
        let payment = self.attempts.get(&id);
        payment.map_or_else(|| vec![id], |it| self.attempts_by_payment[it].clone())
    }

    /// Checks a delivery to a consumer that began at `subscribed_at`.
    pub fn observe(
        &mut self,
        id: MessageId,
        subscribed_at: Duration,
        now: Duration,
        is_acked: impl Fn(MessageId) -> bool,
    ) {
        let Some(&payment) = self.attempts.get(&id).filter(|_| !self.is_lenient) else {
            return;
        };
        let (first, _) = *self.delivered.entry(payment).or_insert((id, now));
        assert_eq!(first, id, "{payment:?} was enqueued twice");

        let neighbour = |number| self.delivered.get(&Payment { number, ..payment });
        if let Some(number) = payment.number.checked_sub(1) {
            assert!(
                neighbour(number).is_some_and(|&(before, _)| is_acked(before)),
                "{payment:?} came before the previous one was acked"
            );
        }
        // An older consumer may be reading late what was sent to it in time.
        assert!(
            neighbour(payment.number + 1).is_none_or(|&(_, time)| subscribed_at <= time),
            "{payment:?} came back after the next one"
        );
    }
}
