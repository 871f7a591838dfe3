//! The prefetch that all of a channel's consumers share.
//!
//! The channel grants it to their queues as credit, so that a delivery needs no round trip. When
//! one consumer runs short, the channel revokes what the others have not used and shares it out
//! again. Unacknowledged messages and credit together never exceed the limit.
//!
//! As in RabbitMQ, a consumer that does not acknowledge uses none of the prefetch, but waits while
//! the others have used it up.

use std::collections::{BTreeMap, BTreeSet};

use crate::message::QueueRequest;

/// Methods that take `send` call it with a consumer's serial and a request for its queue.
#[derive(Debug, Default)]
pub(super) struct GlobalPrefetch {
    /// 0 is no limit.
    limit: u16,
    /// The consumers that acknowledge, by serial.
    shares: BTreeMap<u32, Share>,
    grant_count: u64,
    /// The serials of the other consumers.
    no_ack_consumers: BTreeSet<u32>,
    /// As of the last rebalance.
    is_used_up: bool,
}

/// One consumer's part of the prefetch.
#[derive(Debug, Default)]
struct Share {
    /// Granted, and not yet seen again as deliveries.
    credit: u32,
    /// Revocations that the queue has yet to answer. Nothing is granted meanwhile, so the answer
    /// means that the queue has no credit left.
    pending_revocations: u32,
    /// Whether its queue has messages for it, and no credit.
    wants_prefetch: bool,
    /// The `grant_count` of its latest grant. Among equals, the longest wait is served first.
    last_grant: u64,
}

impl GlobalPrefetch {
    pub(super) fn limit(&self) -> u16 {
        self.limit
    }

    #[inline]
    pub(super) fn is_limited(&self) -> bool {
        self.limit != 0
    }

    pub(super) fn set_limit(&mut self, limit: u16, mut send: impl FnMut(u32, QueueRequest)) {
        let was_limited = self.is_limited();
        self.limit = limit;
        let is_limited = self.is_limited();
        if is_limited == was_limited {
            return;
        }
        for (&serial, share) in &mut self.shares {
            if is_limited {
                send(serial, share.revoke());
            } else {
                send(serial, QueueRequest::RemoveLimit);
            }
        }
    }

    /// A new consumer wants prefetch, so that it has its share before its first message comes.
    pub(super) fn add(&mut self, serial: u32) {
        let share = Share {
            wants_prefetch: true,
            ..Share::default()
        };
        self.shares.insert(serial, share);
    }

    pub(super) fn add_no_ack(&mut self, serial: u32) {
        self.no_ack_consumers.insert(serial);
    }

    /// Whether a new consumer must begin without credit.
    pub(super) fn holds_back(&self, no_ack: bool) -> bool {
        if no_ack {
            self.is_used_up
        } else {
            self.is_limited()
        }
    }

    pub(super) fn remove(&mut self, serial: u32) {
        self.no_ack_consumers.remove(&serial);
        self.shares.remove(&serial);
    }

    #[inline]
    pub(super) fn handle_deliveries(&mut self, serial: u32, count: u32) {
        if self.is_limited()
            && let Some(share) = self.shares.get_mut(&serial)
        {
            share.credit = share.credit.saturating_sub(count);
        }
    }

    pub(super) fn handle_prefetch_wanted(&mut self, serial: u32) {
        if let Some(share) = self.shares.get_mut(&serial) {
            share.wants_prefetch = true;
        }
    }

    pub(super) fn handle_credit_revoked(&mut self, serial: u32) {
        if let Some(share) = self.shares.get_mut(&serial) {
            share.credit = 0;
            share.pending_revocations -= 1;
        }
    }

    /// Grants what is free, given that the consumers hold `held_count` messages, and revokes what
    /// is needed elsewhere.
    pub(super) fn rebalance(&mut self, held_count: u64, mut send: impl FnMut(u32, QueueRequest)) {
        let is_used_up = self.is_limited() && held_count >= self.limit.into();
        if is_used_up != self.is_used_up {
            self.is_used_up = is_used_up;
            let request = if is_used_up {
                QueueRequest::RevokeCredit
            } else {
                QueueRequest::RemoveLimit
            };
            for &serial in &self.no_ack_consumers {
                send(serial, request);
            }
        }
        if !self.is_limited() {
            return;
        }
        let granted: i64 = self
            .shares
            .values()
            .map(|share| i64::from(share.credit))
            .sum();
        // It is negative when the client has lowered the limit.
        let free = i64::from(self.limit) - held_count as i64 - granted;
        if free > 0 {
            self.grant(free as u32, &mut send);
        }
        if free < 0 || self.is_prefetch_wanted() {
            for (&serial, share) in &mut self.shares {
                if share.credit > 0 && share.pending_revocations == 0 {
                    send(serial, share.revoke());
                }
            }
        }
    }

    fn is_prefetch_wanted(&self) -> bool {
        self.shares.values().any(|share| share.wants_prefetch)
    }

    /// Shares `free` among the consumers that want prefetch or have none. If none wants any, it is
    /// shared among all.
    fn grant(&mut self, mut free: u32, send: &mut impl FnMut(u32, QueueRequest)) {
        let is_for_all = !self.is_prefetch_wanted();
        let mut recipients: Vec<_> = self
            .shares
            .iter_mut()
            .filter(|(_, share)| share.pending_revocations == 0)
            .filter(|(_, share)| is_for_all || share.wants_prefetch || share.credit == 0)
            .collect();
        recipients
            .sort_by_key(|(_, share)| (!share.wants_prefetch, share.credit, share.last_grant));
        recipients.truncate(free as usize);

        let mut recipients_left = recipients.len() as u32;
        for (&serial, share) in recipients {
            let count = free.div_ceil(recipients_left);
            free -= count;
            recipients_left -= 1;
            self.grant_count += 1;
            share.credit += count;
            share.wants_prefetch = false;
            share.last_grant = self.grant_count;
            send(serial, QueueRequest::GrantCredit { count });
        }
    }
}

impl Share {
    fn revoke(&mut self) -> QueueRequest {
        self.pending_revocations += 1;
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
        let mut requests = Vec::new();
        global_prefetch.rebalance(held_count, |serial, request| {
            requests.push((serial, request))
        });
        requests
    }

    #[test]
    fn unused_credit_is_shared_with_a_new_consumer() {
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
        global_prefetch.handle_deliveries(1, 1);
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
