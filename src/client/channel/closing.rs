//! Winds a channel down.
//!
//! [`close`](ClientChannel::close) does it all at once. A protocol whose client has left requests
//! behind can take the steps one by one instead, so that the acks and publishes among those
//! requests still take effect.

use super::ClientChannel;
use crate::client::call::PendingCall;
use crate::client::client_context::{DESCRIBE_SERIAL, NO_CONSUMER_SERIAL};
use crate::client::topology::PendingTopologyCall;
use crate::client::{ClientContext, Sink};

impl ClientChannel {
    /// Gives up the get, consume, cancel or request for counts that is under way, and skips later
    /// ones. Their answers are of no use to a client that is leaving.
    pub(crate) fn abandon_read_only_calls(&mut self, context: &mut ClientContext) {
        self.skips_read_only_calls = true;
        self.topology.skip_counts();
        match &self.pending_call {
            // The release of the deliveries withdraws these from their queues.
            Some(
                PendingCall::Get { .. } | PendingCall::Consume { .. } | PendingCall::Cancel { .. },
            ) => {}
            Some(PendingCall::Topology(PendingTopologyCall::Describe { name, queue, .. })) => {
                self.topology.set_last_declared(name.clone());
                self.subscriptions
                    .withdraw(DESCRIBE_SERIAL, *queue, context);
            }
            _ => return,
        }
        self.pending_call = None;
    }

    /// Makes sure that a purge or a delete that has not reached its queue never does. The call
    /// still gets its answer.
    pub(crate) fn withdraw_purge_or_delete(&mut self, context: &mut ClientContext) {
        if let Some(PendingCall::Topology(
            PendingTopologyCall::Purge { queue, .. } | PendingTopologyCall::Delete { queue, .. },
        )) = self.pending_call
        {
            self.subscriptions
                .withdraw(NO_CONSUMER_SERIAL, queue, context);
        }
    }

    /// Ends the consumers, and gives back all that the channel holds. It must have stopped reading.
    pub(crate) fn release_deliveries(&mut self, context: &mut ClientContext, sink: &mut impl Sink) {
        debug_assert!(self.skips_read_only_calls);
        self.subscriptions.finish_settling(context);
        self.subscriptions.release_all(context, sink);
    }

    /// Drops the pending call, the open transaction and the publishes that have not been routed, and
    /// gives back all deliveries. Closing a channel again does nothing.
    ///
    /// The queues have their messages back once the subscriptions no longer await releases.
    pub(crate) fn close(&mut self, context: &mut ClientContext, sink: &mut impl Sink) {
        self.withdraw_purge_or_delete(context);
        self.abandon_read_only_calls(context);
        self.pending_call = None;
        self.publisher.drop_waiting(context);
        self.publisher.take_transaction(context);
        self.release_deliveries(context, sink);
        self.subscriptions.forget_delivery_tags();
    }
}
