//! Finds the consumers and getters that have left a delivery unacknowledged for too long.
//!
//! There is no timer for each delivery. The channel keeps the earliest time at which any can be
//! overdue, and looks at each entry's oldest delivery then.

use std::time::Duration;

use foldhash::HashSet;

use super::Subscriptions;
use crate::base::SteadyTime;
use crate::client::ClientContext;

/// The unit in which a delivery's time is kept. Thirty-two bits of it last thirteen years.
const TICK: Duration = Duration::from_millis(100);

/// An entry whose oldest delivery is past its timeout.
#[derive(Clone, Copy, Debug)]
pub(in crate::client) struct Overdue {
    pub(in crate::client) serial: u32,
    pub(in crate::client) timeout: Duration,
    pub(in crate::client) is_subscribed: bool,
}

impl Subscriptions {
    pub(in crate::client) fn next_timeout(&self) -> Option<SteadyTime> {
        self.check_at
    }

    /// Returns the entries that are overdue, and sets the time of the next check for the rest.
    pub(in crate::client) fn take_overdue(&mut self, context: &ClientContext) -> Vec<Overdue> {
        let mut overdue = Vec::new();
        if self.check_at.is_none_or(|check_at| context.now < check_at) {
            return overdue;
        }
        self.check_at = None;

        let mut unchecked: HashSet<u32> = self
            .entries
            .iter()
            .filter(|(_, entry)| entry.unacked_count > 0)
            .map(|(&serial, _)| serial)
            .collect();
        for (_, unacked) in self.unacked.iter() {
            if unchecked.is_empty() {
                break;
            }
            let is_oldest_of_entry = unchecked.remove(&unacked.consumer_serial);
            if !is_oldest_of_entry {
                continue;
            }
            let entry = &self.entries[&unacked.consumer_serial];
            let delivered_at = context.session.opened_at + TICK * unacked.delivered_at;
            let deadline = ack_deadline(delivered_at, entry.timeout);
            if deadline <= context.now {
                overdue.push(Overdue {
                    serial: unacked.consumer_serial,
                    timeout: entry.timeout,
                    is_subscribed: entry.consumer.is_some(),
                });
            } else {
                self.check_at = Some(deadline.or_sooner(self.check_at));
            }
        }
        // The entries that are left hold only what an open transaction has acknowledged.
        for serial in unchecked {
            let deadline = context.now + self.entries[&serial].timeout;
            self.check_at = Some(deadline.or_sooner(self.check_at));
        }
        overdue
    }

    /// A policy has changed the timeout of a consumer's queue. `None` is the node's default.
    pub(in crate::client) fn handle_timeout_changed(
        &mut self,
        serial: u32,
        queue_timeout: Option<Duration>,
        context: &ClientContext,
    ) {
        if let Some(entry) = self.entries.get_mut(&serial)
            && let Some(consumer) = &entry.consumer
            && !consumer.has_own_timeout
        {
            entry.timeout = queue_timeout.unwrap_or(context.server.amqp.consumer_timeout);
            self.check_at = Some(context.now);
        }
    }
}

#[inline]
pub(super) fn ticks_since_opening(context: &ClientContext) -> u32 {
    let elapsed_ms = context.now.0.saturating_sub(context.session.opened_at.0);
    (elapsed_ms / TICK.as_millis() as u64) as u32
}

/// A delivery's time is rounded down to a tick, so one is added: no delivery times out early.
#[inline]
pub(super) fn ack_deadline(delivered_at: SteadyTime, timeout: Duration) -> SteadyTime {
    delivered_at + TICK + timeout
}
