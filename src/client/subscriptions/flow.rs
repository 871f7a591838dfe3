//! Limits what queues send to consumers.
//!
//! Prefetch counts the messages that are unacknowledged, and the client chooses it. A window counts
//! the bytes that the socket has not yet taken, and the broker chooses it.

use std::mem;

use super::{ConsumerEntry, Subscriptions};
use crate::client::ClientContext;
use crate::message::QueueRequest;

impl Subscriptions {
    /// Sets the prefetch of each consumer that starts from now on, and lifts the global one.
    pub(crate) fn set_consumer_prefetch(&mut self, count: u16, context: &mut ClientContext) {
        self.set_global_prefetch(0, context);
        self.prefetch_count = count;
    }

    /// Sets the prefetch that all of the channel's consumers share. 0 is no limit.
    pub(crate) fn set_global_prefetch(&mut self, count: u16, context: &mut ClientContext) {
        // A new limit would give paused consumers credit again.
        if self.is_paused {
            return;
        }
        self.global_prefetch.set_limit(count, |serial, request| {
            context.send_request(self.channel, serial, self.entries[&serial].queue, request);
        });
    }

    /// Stops all deliveries for good, and leaves the consumers what they hold.
    ///
    /// Revoking their credit does that. A cancel would let a queue's next single active consumer
    /// start before these messages were back in front of the others.
    pub(crate) fn pause(&mut self, context: &mut ClientContext) {
        if self.is_paused {
            return;
        }
        self.is_paused = true;
        for (&serial, entry) in self.entries.iter() {
            if entry.consumer.is_some() {
                context.send_request(
                    self.channel,
                    serial,
                    entry.queue,
                    QueueRequest::RevokeCredit,
                );
            }
        }
    }

    pub(crate) fn needs_window_update(&self) -> bool {
        !self.awaiting_window_update.is_empty()
    }

    /// Lets queues deliver again as much as has gone to the sink. Call it only when the socket has
    /// taken all the output.
    pub(crate) fn update_windows(&mut self, context: &mut ClientContext) {
        for serial in self.awaiting_window_update.drain(..) {
            let Some(ConsumerEntry {
                consumer: Some(consumer),
                queue,
                ..
            }) = self.entries.get_mut(&serial)
            else {
                continue;
            };
            let spent_bytes = mem::take(&mut consumer.spent_bytes);
            let pool_bytes = context.outbox.budget.window_pool_bytes();
            if let Some(bytes) = consumer.window.resize(spent_bytes, pool_bytes) {
                context.send_request(
                    self.channel,
                    serial,
                    *queue,
                    QueueRequest::ResizeWindow { bytes },
                );
            }
            let update = QueueRequest::WindowUpdate { bytes: spent_bytes };
            context.send_request(self.channel, serial, *queue, update);
        }
    }

    pub(in crate::client) fn consumer_prefetch_count(&self) -> u16 {
        self.prefetch_count
    }

    pub(in crate::client) fn global_prefetch_count(&self) -> u16 {
        self.global_prefetch.limit()
    }

    pub(in crate::client) fn handle_prefetch_wanted(&mut self, serial: u32) {
        if !self.is_paused {
            self.global_prefetch.handle_prefetch_wanted(serial);
        }
    }

    pub(in crate::client) fn handle_credit_revoked(&mut self, serial: u32) {
        // The global prefetch does not know of the revocations that a pause sends.
        if !self.is_paused {
            self.global_prefetch.handle_credit_revoked(serial);
        }
    }

    #[inline]
    pub(super) fn charge_prefetch(&mut self, serial: u32, count: u32) {
        self.prefetched_count += u64::from(count);
        self.global_prefetch.handle_deliveries(serial, count);
    }

    pub(super) fn rebalance_prefetch(&mut self, context: &mut ClientContext) {
        if self.is_paused {
            return;
        }
        self.global_prefetch
            .rebalance(self.prefetched_count, |serial, request| {
                context.send_request(self.channel, serial, self.entries[&serial].queue, request);
            });
    }
}
