//! Channel-wide prefetch. The channel lends it to its consumers' queues, so that they deliver without a round trip, and
//! recalls what lies unused when another consumer goes hungry. What is held and lent never exceeds the limit.

use std::collections::BTreeMap;

use crate::message::QueueRequest;

#[derive(Debug, Default)]
pub(crate) struct GlobalPrefetch {
    /// 0 is no limit.
    limit: u16,
    /// The consumers that acknowledge, by serial.
    borrowers: BTreeMap<u32, Share>,
    next_turn: u64,
}

#[derive(Debug, Default)]
struct Share {
    /// Lent, and not yet seen again as deliveries.
    lent: u32,
    /// Recalls that are not yet answered. Nothing is lent meanwhile, so that the answer settles the account.
    recalls: u32,
    wants_prefetch: bool,
    last_turn: u64,
}

impl GlobalPrefetch {
    pub(crate) fn limit(&self) -> u16 {
        self.limit
    }

    pub(crate) fn set_limit(&mut self, limit: u16, mut ask: impl FnMut(u32, QueueRequest)) {
        let was_limited = std::mem::replace(&mut self.limit, limit) != 0;
        for (&serial, borrower) in &mut self.borrowers {
            match (was_limited, limit != 0) {
                (false, true) => ask(serial, borrower.recall()),
                (true, false) => ask(serial, QueueRequest::RemoveLimit),
                _ => {}
            }
        }
    }

    /// A newcomer counts as hungry, so that it has its share before its first message comes.
    pub(crate) fn add(&mut self, serial: u32) {
        self.borrowers.insert(
            serial,
            Share {
                wants_prefetch: true,
                ..Share::default()
            },
        );
    }

    pub(crate) fn remove(&mut self, serial: u32) {
        self.borrowers.remove(&serial);
    }

    #[inline]
    pub(crate) fn handle_delivery(&mut self, serial: u32) {
        if self.limit != 0
            && let Some(borrower) = self.borrowers.get_mut(&serial)
        {
            borrower.lent = borrower.lent.saturating_sub(1);
        }
    }

    pub(crate) fn handle_prefetch_wanted(&mut self, serial: u32) {
        if let Some(borrower) = self.borrowers.get_mut(&serial) {
            borrower.wants_prefetch = true;
        }
    }

    pub(crate) fn handle_credit_revoked(&mut self, serial: u32) {
        if let Some(borrower) = self.borrowers.get_mut(&serial) {
            (borrower.lent, borrower.recalls) = (0, borrower.recalls - 1);
        }
    }

    /// Lends what is free, given that the consumers hold `held_count` messages, and recalls what is needed elsewhere.
    pub(crate) fn rebalance(&mut self, held_count: u64, mut ask: impl FnMut(u32, QueueRequest)) {
        if self.limit == 0 {
            return;
        }
        let lent: i64 = self
            .borrowers
            .values()
            .map(|borrower| i64::from(borrower.lent))
            .sum();
        let free = i64::from(self.limit) - held_count as i64 - lent;
        if free > 0 {
            self.lend(free as u32, &mut ask);
        }
        if free < 0
            || self
                .borrowers
                .values()
                .any(|borrower| borrower.wants_prefetch)
        {
            let debtors = self
                .borrowers
                .iter_mut()
                .filter(|(_, borrower)| borrower.lent > 0 && borrower.recalls == 0);
            debtors.for_each(|(&serial, borrower)| ask(serial, borrower.recall()));
        }
    }

    /// Shares `free` among the hungry and those who have nothing, or among all if none is hungry.
    fn lend(&mut self, mut free: u32, ask: &mut impl FnMut(u32, QueueRequest)) {
        let any_wants_prefetch = self
            .borrowers
            .values()
            .any(|borrower| borrower.wants_prefetch);
        let is_eligible = |borrower: &Share| {
            borrower.recalls == 0
                && (borrower.wants_prefetch || borrower.lent == 0 || !any_wants_prefetch)
        };
        let mut takers: Vec<_> = self
            .borrowers
            .iter_mut()
            .filter(|(_, borrower)| is_eligible(borrower))
            .collect();
        takers.sort_by_key(|(_, borrower)| {
            (!borrower.wants_prefetch, borrower.lent, borrower.last_turn)
        });
        takers.truncate(free as usize);
        for (takers_left, (&serial, borrower)) in (1..=takers.len() as u32).rev().zip(takers) {
            let count = free.div_ceil(takers_left);
            free -= count;
            self.next_turn += 1;
            (borrower.lent, borrower.wants_prefetch, borrower.last_turn) =
                (borrower.lent + count, false, self.next_turn);
            ask(serial, QueueRequest::GrantCredit { count });
        }
    }
}

impl Share {
    fn recall(&mut self) -> QueueRequest {
        self.recalls += 1;
        QueueRequest::RevokeCredit
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rebalance(
        global_prefetch: &mut GlobalPrefetch,
        held_count: u64,
    ) -> Vec<(u32, QueueRequest)> {
        let mut asked = Vec::new();
        global_prefetch.rebalance(held_count, |serial, op| asked.push((serial, op)));
        asked
    }

    #[test]
    fn an_unused_loan_is_shared_with_a_newcomer() {
        let mut global_prefetch = GlobalPrefetch::default();
        global_prefetch.set_limit(3, |_, _| unreachable!("there are no consumers yet"));
        global_prefetch.add(1);
        assert_eq!(
            rebalance(&mut global_prefetch, 0),
            [(1, QueueRequest::GrantCredit { count: 3 })]
        );

        global_prefetch.add(2);
        assert_eq!(
            rebalance(&mut global_prefetch, 0),
            [(1, QueueRequest::RevokeCredit)]
        );
        global_prefetch.handle_delivery(1);
        assert_eq!(rebalance(&mut global_prefetch, 1), []);
        global_prefetch.handle_credit_revoked(1);
        assert_eq!(
            rebalance(&mut global_prefetch, 1),
            [
                (2, QueueRequest::GrantCredit { count: 1 }),
                (1, QueueRequest::GrantCredit { count: 1 })
            ]
        );
    }
}
