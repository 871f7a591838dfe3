//! What a channel may touch while it handles input or an event: its session, and part of its shard.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use super::lease::LEASE_TIMEOUT;
use super::pending_counts::PendingCounts;
use super::removals::Removals;
use super::undelivered::Undelivered;
use super::window::WindowPool;
use super::{ClientSession, Server, ShardContext};
use crate::audit::QueueNames;
use crate::auth::{self, Verdicts};
use crate::base::{
    ChannelAddress, ChannelId, ClientAddress, ConsumerId, Error, QueueRef, SteadyTime, Timestamp,
};
use crate::catalog::{Catalog, Command, Exchange, Routes, Vhost};
use crate::message::{Delivery, Event, Outbox, Payload, QueueRequest, ShardCounters};
use crate::queues::Submission;
use crate::routing::RoutingBudget;

/// The serial under which a channel publishes, purges, deletes and commits. Consumers and gets have
/// the serials between this one and [`DESCRIBE_SERIAL`].
pub(super) const NO_CONSUMER_SERIAL: u32 = 0;
/// The serial under which a channel asks for a queue's counts. Such a request can be given up, and
/// its late reply must not be taken for that of a purge or a delete.
pub(super) const DESCRIBE_SERIAL: u32 = u32::MAX;

/// Borrows a session and its shard for one batch of input, or for one event.
///
/// The catalog cannot change during the borrow, so the session's vhost is looked up only once.
pub(crate) struct ClientContext<'a> {
    pub(crate) now: SteadyTime,
    pub(super) wall_time: Timestamp,
    /// See [`ShardContext::has_lease`].
    pub(crate) has_lease: bool,
    /// Whether a publish can never have to wait, either for the lease or for a backend, and needs
    /// no stamp.
    pub(super) can_publish_at_once: bool,
    /// Whether a firehose or a follow may want to see the messages.
    pub(super) is_observed: bool,
    pub(super) has_alarm: bool,
    pub(crate) session: &'a mut ClientSession,
    pub(crate) server: &'a Server,
    /// See [`ShardContext::is_catalog_acknowledged`].
    pub(super) is_catalog_acknowledged: bool,
    pub(super) outbox: &'a mut Outbox,
    /// The queues of the message that was routed last.
    pub(super) routes: &'a mut Routes,
    /// The exchange that `routes` began at, if they were found during this borrow.
    pub(super) routed_exchange: Option<&'a Exchange>,
    pub(super) routing_budget: &'a mut RoutingBudget,
    pub(super) shard_counters: &'a ShardCounters,
    pub(super) pending_counts: &'a mut PendingCounts,
    pub(super) windows: &'a Arc<WindowPool>,
    pub(super) catalog: &'a Catalog,
    pub(super) removals: &'a mut Removals,
    pub(super) queue_names: &'a mut QueueNames,
    undelivered: &'a mut Undelivered,
    commands: &'a mut Vec<Submission>,
    auth_requests: &'a mut Vec<(ChannelAddress, auth::Request)>,
    random: &'a mut fastrand::Rng,
    cached_vhost: Option<&'a Vhost>,
}

impl<'a> ClientContext<'a> {
    #[inline]
    pub(crate) fn new(session: &'a mut ClientSession, shard: &'a mut ShardContext) -> Self {
        Self {
            now: shard.now.steady,
            wall_time: shard.now.wall,
            has_lease: shard.has_lease,
            can_publish_at_once: shard.has_lease
                && !session.access.is_remote()
                && shard.server.stamps.is_none(),
            is_observed: shard.server.audit.observes(
                session.access.vhost(),
                &shard.catalog,
                shard.now.steady,
            ),
            has_alarm: shard.alarm.is_some(),
            removals: &mut shard.removals,
            queue_names: &mut shard.queue_names,
            session,
            server: &shard.server,
            is_catalog_acknowledged: shard.is_catalog_acknowledged,
            outbox: &mut shard.outbox,
            routes: &mut shard.routes,
            routed_exchange: None,
            routing_budget: &mut shard.routing_budget,
            shard_counters: &shard.counters,
            pending_counts: &mut shard.pending_counts,
            windows: &shard.windows,
            catalog: &shard.catalog,
            undelivered: &mut shard.undelivered,
            commands: &mut shard.commands,
            auth_requests: &mut shard.auth_requests,
            random: &mut shard.random,
            cached_vhost: None,
        }
    }

    /// Takes an event for a consumer or a channel that no longer exists.
    #[cold]
    pub(crate) fn handle_stray_event(
        &mut self,
        channel: ChannelId,
        serial: u32,
        event: Event,
        message: &[u8],
    ) {
        let to = self.address(channel, serial);
        self.undelivered
            .handle_event(to, event, message, self.outbox);
    }

    #[cold]
    pub(crate) fn handle_stray_deliveries<'m>(
        &mut self,
        channel: ChannelId,
        serial: u32,
        deliveries: impl Iterator<Item = (Delivery, Payload<'m>)>,
    ) {
        for (delivery, payload) in deliveries {
            self.handle_stray_event(channel, serial, Event::Deliver(delivery), payload.bytes);
        }
    }

    /// Starts the session's wait for the lease, unless it has started already.
    pub(crate) fn start_lease_wait(&mut self) {
        self.session
            .lease_deadline
            .get_or_insert(self.now + LEASE_TIMEOUT);
    }

    /// Whether the lease has come back, or the time to wait for it has run out.
    pub(crate) fn is_lease_wait_over(&self) -> bool {
        let deadline = self.session.lease_deadline;
        self.has_lease || deadline.is_some_and(|deadline| deadline <= self.now)
    }

    /// The session's vhost. It fails if the vhost has been deleted.
    #[inline]
    pub(super) fn vhost(&mut self) -> Result<&'a Vhost, Error> {
        if self.cached_vhost.is_none() {
            self.cached_vhost = self.catalog.vhost(self.session.vhost());
        }
        self.cached_vhost
            .ok_or_else(|| self.session.vhost_deleted())
    }

    #[inline]
    pub(super) fn address(&self, channel: ChannelId, serial: u32) -> ClientAddress {
        ClientAddress {
            owner: self.session.id.into(),
            consumer: ConsumerId { channel, serial },
        }
    }

    #[inline]
    pub(super) fn send_request(
        &mut self,
        channel: ChannelId,
        serial: u32,
        queue: QueueRef,
        request: QueueRequest,
    ) {
        let from = self.address(channel, serial);
        self.outbox.send_request(from, queue, request);
    }

    /// Has the no-ack messages that are on their way to a released consumer put back in `queue`.
    pub(super) fn expect_undelivered(&mut self, channel: ChannelId, serial: u32, queue: QueueRef) {
        let consumer = self.address(channel, serial);
        self.undelivered.expect(consumer, queue);
    }

    /// Sends a command to the catalog. Its outcome comes back addressed to `channel`.
    pub(super) fn submit(&mut self, channel: ChannelId, command: Command) {
        let reply_to = ChannelAddress {
            connection: self.session.id,
            channel,
        };
        let sender = Some((reply_to, self.session.actor()));
        self.commands.push(Submission { command, sender });
    }

    /// Sends a request to the backends. Its reply comes back addressed to `channel`.
    pub(super) fn ask_backends(&mut self, channel: ChannelId, request: auth::Request) {
        let connection = self.session.id;
        self.auth_requests.push((
            ChannelAddress {
                connection,
                channel,
            },
            request,
        ));
    }

    /// Sends the question of the check that has just failed as undecided.
    pub(super) fn send_inquiry(&mut self, channel: ChannelId, verdicts: &mut Verdicts) {
        let inquiry = verdicts.take_inquiry();
        self.ask_backends(
            channel,
            inquiry
                .expect("an undecided check leaves its question")
                .into(),
        );
    }

    /// Makes a unique name from 128 random bits.
    pub(super) fn generate_name(&mut self, prefix: &str) -> String {
        let suffix = BASE64_URL_SAFE_NO_PAD.encode(self.random.u128(..).to_le_bytes());
        format!("{prefix}{suffix}")
    }
}
