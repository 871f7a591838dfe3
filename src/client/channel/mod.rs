//! One ordered stream of a client's requests. It joins the topology, the publisher and the
//! subscriptions, and gives each event from a queue to the part that it concerns.

mod calls;
mod closing;
mod commit;

use std::mem;

pub(super) use self::commit::PendingCommit;
use super::call::PendingCall;
use super::client_context::NO_CONSUMER_SERIAL;
use super::subscriptions::Subscriptions;
use super::topology::Topology;
use super::{
    Answer, ChannelReport, ClientContext, ConnectionStatus, DeliveryTags, Publisher, Sink,
};
use crate::base::{ChannelId, Counter, Error, ErrorKind, LocalCounters, Permit, SteadyTime};
use crate::message::{Event, Payload, Reply, Settlement};

/// What a channel does in any protocol.
///
/// - Publishes go to [`publisher`](Self::publisher), and acks to [`settle`](Self::settle).
/// - Whatever needs the catalog or a queue's reply is a [`Call`](super::Call), and goes to
///   [`start_call`](Self::start_call). Until the call ends the channel [`is_busy`](Self::is_busy),
///   and the protocol must hold back the client's later requests. The [`Answer`] comes from
///   `start_call`, from [`handle_event`](Self::handle_event) or from
///   [`handle_command_result`](Self::handle_command_result).
/// - The protocol must also hold them back while the channel
///   [`has_sliced_work`](Self::has_sliced_work), and call
///   [`resume_sliced_work`](Self::resume_sliced_work) in each turn.
/// - A batch ends with the publisher's confirms, the subscriptions' flush, and
///   [`flush_counters`](Self::flush_counters).
/// - After any error, and before it is dropped, the channel must be [closed](Self::close).
#[derive(Debug)]
pub(crate) struct ClientChannel {
    id: ChannelId,
    topology: Topology,
    pub(crate) publisher: Publisher,
    pub(crate) subscriptions: Subscriptions,
    pending_call: Option<PendingCall>,
    /// The client is leaving, so gets, consumes, cancels and requests for counts are skipped.
    skips_read_only_calls: bool,
    /// The counts since it opened.
    counters: LocalCounters,
    /// Its place under the channel limits of the user and the node.
    _permits: [Permit; 2],
}

impl ClientChannel {
    /// Fails if a channel limit is reached. The session must never have used `id` before.
    pub(crate) fn open(id: ChannelId, context: &ClientContext) -> Result<Self, Error> {
        let limit_reached = |whose: &str| {
            let text = format!("the channel limit of {whose} is reached");
            Error::new(ErrorKind::NotAllowed, text)
        };
        let principal = &context.session.principal;
        let user_permit = principal
            .take_channel_permit()
            .ok_or_else(|| limit_reached(&format!("user '{}'", principal.name())))?;
        let node_permit = context
            .server
            .channels
            .take(context.server.amqp.channel_max_per_node)
            .ok_or_else(|| limit_reached("the node"))?;
        Ok(Self {
            id,
            topology: Topology::new(id),
            publisher: Publisher::new(id),
            subscriptions: Subscriptions::new(id),
            pending_call: None,
            skips_read_only_calls: false,
            counters: LocalCounters::default(),
            _permits: [user_permit, node_permit],
        })
    }

    #[inline]
    pub(crate) fn id(&self) -> ChannelId {
        self.id
    }

    /// Whether a call is under way.
    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        self.pending_call.is_some()
    }

    /// Whether a publish or an ack needs further turns of the shard.
    #[inline]
    pub(crate) fn has_sliced_work(&self) -> bool {
        self.publisher.is_routing() || self.subscriptions.is_settling()
    }

    /// An error is that of a publish.
    pub(crate) fn resume_sliced_work(
        &mut self,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) -> Result<(), Error> {
        self.subscriptions.resume_settling(context);
        self.publisher.resume_routing(context, sink)
    }

    /// Ends deliveries. Inside a transaction, their queues are told at the commit.
    #[inline]
    pub(crate) fn settle(
        &mut self,
        tags: DeliveryTags,
        settlement: Settlement,
        context: &mut ClientContext,
    ) -> Result<(), Error> {
        match self.publisher.transaction_mut() {
            None => self.subscriptions.start_settling(tags, settlement, context),
            Some(transaction) => {
                let stage = |settled| transaction.settlements.push(settled);
                self.subscriptions.resolve(tags, settlement, stage)
            }
        }
    }

    /// Takes a queue's event. `consumer_serial` is that of the consumer or getter that it is for,
    /// or a reserved one for the channel's own requests. An answer or an error is that of the
    /// pending call.
    #[inline]
    pub(crate) fn handle_event(
        &mut self,
        consumer_serial: u32,
        event: Event,
        payload: Payload,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) -> Result<Option<Answer>, Error> {
        let subscriptions = &mut self.subscriptions;
        match event {
            Event::Deliver(delivery) => {
                let alone = std::iter::once((delivery, payload));
                subscriptions.handle_deliveries(consumer_serial, alone, context, sink);
            }
            Event::GetOk(delivery, remaining_count) => {
                self.handle_get_ok(
                    consumer_serial,
                    delivery,
                    remaining_count,
                    payload,
                    context,
                    sink,
                );
            }
            Event::Confirmed {
                first,
                count,
                accepted,
            } => {
                self.publisher
                    .handle_confirmed(first, count, accepted, context);
                return self.resume_commit();
            }
            Event::Reply(Reply::Released) => {
                context.handle_stray_event(self.id, consumer_serial, event, &[]);
                subscriptions.handle_released();
            }
            // This is the reply to a call that `abandon_read_only_calls` has given up.
            Event::Reply(_)
                if self.skips_read_only_calls && consumer_serial != NO_CONSUMER_SERIAL => {}
            Event::Reply(reply) => return self.handle_reply(reply, context, sink),
            Event::DeliveriesRequeued => {
                subscriptions.handle_requeued(consumer_serial, context);
                self.fail_commit_if_affected(consumer_serial)?;
            }
            Event::ConsumerCancelled => {
                if let Some(tag) = subscriptions.unsubscribe(consumer_serial, context, sink) {
                    self.notify_cancel(consumer_serial, &tag, sink);
                }
            }
            Event::Active(is_active) => subscriptions.handle_active(consumer_serial, is_active),
            Event::ConsumerTimeout(timeout) => {
                subscriptions.handle_timeout_changed(consumer_serial, timeout, context);
            }
            Event::PrefetchWanted => subscriptions.handle_prefetch_wanted(consumer_serial),
            Event::CreditRevoked => subscriptions.handle_credit_revoked(consumer_serial),
            // Credit is the session's. An unreachable target is followed by a refusal.
            Event::Credit { .. } | Event::TargetUnreachable { .. } => {}
        }
        Ok(None)
    }

    /// When [`handle_timeout`](Self::handle_timeout) is next due.
    pub(crate) fn next_timeout(&self) -> Option<SteadyTime> {
        // A client that waits for the answer to a get cannot be heard, so its acks are not overdue.
        if self.awaited_getter().is_some() {
            return None;
        }
        self.subscriptions.next_timeout()
    }

    /// Cancels the consumers that have left a delivery unacknowledged for too long, and requeues
    /// their messages. It fails where a cancel would not be enough.
    pub(crate) fn handle_timeout(
        &mut self,
        context: &mut ClientContext,
        sink: &mut impl Sink,
    ) -> Result<(), Error> {
        if self.next_timeout().is_none() {
            return Ok(());
        }
        for overdue in self.subscriptions.take_overdue(context) {
            let text = format!(
                "delivery acknowledgement on channel {} timed out after {} ms",
                self.id.number,
                overdue.timeout.as_millis()
            );
            let would_client_know = overdue.is_subscribed && sink.can_notify_cancel();
            // After a cancel, a transaction's publishes could commit without its acks.
            if !would_client_know || self.publisher.transaction().is_some() {
                return Err(Error::new(ErrorKind::PreconditionFailed, text));
            }
            let queue = self.subscriptions.queue_name(overdue.serial);
            tracing::warn!(
                user = &**context.session.user(),
                queue = queue.map(|name| &**name),
                "cancelling a consumer: {text}"
            );
            if let Some(tag) = self.subscriptions.release(overdue.serial, context, sink) {
                self.notify_cancel(overdue.serial, &tag, sink);
            }
        }
        Ok(())
    }

    /// Fails if the client may no longer read a queue that it consumes.
    pub(crate) fn check_consumer_access(&self, context: &ClientContext) -> Result<(), Error> {
        for name in self.subscriptions.consumed_queues() {
            // A channel's own reply queue needs no permission.
            if Some(name) != self.publisher.reply_queue.as_ref() {
                context.session.access.check_still_readable(name)?;
            }
        }
        Ok(())
    }

    /// Fails if the client may no longer read the queue that it has a get under way on.
    pub(crate) fn check_get_access(&self, context: &ClientContext) -> Result<(), Error> {
        if let Some(serial) = self.awaited_getter()
            && let Some(name) = self.subscriptions.queue_name(serial)
        {
            context.session.access.check_still_readable(name)?;
        }
        Ok(())
    }

    /// Adds the batch's counts to those of the channel, the vhost and the node.
    pub(crate) fn flush_counters(&mut self, context: &mut ClientContext) {
        let mut batch = mem::take(&mut self.publisher.counters);
        batch.absorb(&mem::take(&mut self.subscriptions.counters));
        self.counters.absorb(&batch);
        context.pending_counts.add(&context.server.metrics, &batch);
        if let Ok(vhost) = context.vhost() {
            context.pending_counts.add(&vhost.metrics, &batch);
        }
    }

    /// The bytes of its open transaction.
    pub(crate) fn staged_bytes(&self) -> usize {
        let transaction = self.publisher.transaction();
        transaction.map_or(0, |transaction| transaction.staged_bytes())
    }

    pub(crate) fn report(&self, connection: ConnectionStatus) -> ChannelReport {
        let has_published = self.counters.get(Counter::Published) > 0;
        let state = if connection == ConnectionStatus::Flow && has_published {
            ConnectionStatus::Flow
        } else {
            ConnectionStatus::Running
        };
        let transaction = self.publisher.transaction();
        ChannelReport {
            number: self.id.number,
            state,
            confirming: self.publisher.is_confirming(),
            transactional: transaction.is_some(),
            prefetch_count: self.subscriptions.consumer_prefetch_count(),
            global_prefetch_count: self.subscriptions.global_prefetch_count(),
            unacked_count: self.subscriptions.unacked_count(),
            unconfirmed_count: self.publisher.unconfirmed_count(),
            uncommitted_message_count: transaction.map_or(0, |open| open.message_count()),
            uncommitted_ack_count: transaction.map_or(0, |open| open.settlements.len()),
            counters: self.counters,
            consumers: self.subscriptions.report(),
        }
    }

    /// Tells the client that the broker has cancelled a consumer, unless the client is cancelling
    /// that consumer itself.
    fn notify_cancel(&self, serial: u32, tag: &[u8], sink: &mut impl Sink) {
        let is_client_cancelling = matches!(
            self.pending_call,
            Some(PendingCall::Cancel { serial: cancelled, .. }) if cancelled == serial
        );
        if sink.can_notify_cancel() && !is_client_cancelling {
            sink.notify_cancel(self.id, tag);
        }
    }
}
