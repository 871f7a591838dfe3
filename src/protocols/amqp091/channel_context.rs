//! What a channel may touch while it handles a frame or an event: its connection's shared state, and its shard's.

use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use super::codec::{AmqpError, ReplyCode};
use super::lease::LEASE_TIMEOUT;
use super::output::Output;
use crate::auth::Access;
use crate::base::{
    ChannelAddress, ChannelId, ConnectionId, ConsumerAddress, ConsumerId, QueueRef, SteadyTime,
    Timestamp,
};
use crate::catalog::{Catalog, Command, Routes, Vhost};
use crate::client::undelivered::Undelivered;
use crate::client::{ExchangeCache, Login, Server, ShardContext, WindowPool};
use crate::message::{Event, Outbox, QueueRequest, ShardCounters};

/// The state that the channels of one connection share.
#[derive(Debug)]
pub(crate) struct ConnectionState {
    pub(crate) id: ConnectionId,
    pub(crate) login: Login,
    pub(crate) access: Access,
    pub(crate) consumer_cancel_notify: bool,
    pub(crate) opened_at: SteadyTime,
    /// The same moment as a time of day, for reports.
    pub(crate) connected_at: Timestamp,
    /// The cost of the publishes that queues have not yet given back.
    pub(crate) in_flight_bytes: u64,
    /// The bytes of half-received messages and open transactions.
    pub(crate) staged_bytes: usize,
    /// Whether it has ever asked for a queue that must go when it does.
    pub(crate) owns_queues: bool,
    pub(crate) exchange_cache: ExchangeCache,
    pub(crate) has_hung_up: bool,
    /// When its channels stop waiting for the lease, if one has waited since the node last had it.
    pub(crate) lease_deadline: Option<SteadyTime>,
}

pub(crate) struct ChannelContext<'a> {
    pub(crate) now: SteadyTime,
    /// See [`Context::has_lease`].
    pub(crate) has_lease: bool,
    /// See [`Context::is_acknowledged`].
    pub(crate) is_acknowledged: bool,
    pub(crate) connection: &'a mut ConnectionState,
    pub(crate) out: &'a mut Output,
    pub(crate) server: &'a Server,
    pub(crate) catalog: &'a Catalog,
    pub(crate) outbox: &'a mut Outbox,
    pub(crate) routes: &'a mut Routes,
    pub(crate) totals: &'a ShardCounters,
    pub(crate) windows: &'a Arc<WindowPool>,
    undelivered: &'a mut Undelivered,
    commands: &'a mut Vec<(Option<ChannelAddress>, Command)>,
    random: &'a mut fastrand::Rng,
    vhost: Option<&'a Vhost>,
}

impl<'a> ChannelContext<'a> {
    #[inline]
    pub(crate) fn new(
        connection: &'a mut ConnectionState,
        out: &'a mut Output,
        context: &'a mut ShardContext,
    ) -> Self {
        let ShardContext {
            now,
            has_lease,
            is_acknowledged,
            catalog,
            outbox,
            commands,
            routes,
            counters: totals,
            server,
            random,
            undelivered,
            windows,
            ..
        } = context;
        Self {
            now: now.steady,
            has_lease: *has_lease,
            is_acknowledged: *is_acknowledged,
            connection,
            out,
            server,
            catalog,
            outbox,
            routes,
            totals,
            commands,
            random,
            undelivered,
            windows,
            vhost: None,
        }
    }

    #[inline]
    pub(crate) fn vhost(&mut self) -> Result<&'a Vhost, AmqpError> {
        if self.vhost.is_none() {
            self.vhost = self.catalog.vhost(&self.connection.login.vhost);
        }
        let deleted = || format!("vhost '{}' is deleted", self.connection.login.vhost);
        self.vhost
            .ok_or_else(|| AmqpError::new(ReplyCode::ConnectionForced, deleted()))
    }

    #[inline]
    pub(crate) fn client(&self, channel: ChannelId, serial: u32) -> ConsumerAddress {
        ConsumerAddress {
            owner: self.connection.id.into(),
            consumer: ConsumerId { channel, serial },
        }
    }

    #[inline]
    pub(crate) fn send_request(
        &mut self,
        channel: ChannelId,
        serial: u32,
        queue: QueueRef,
        op: QueueRequest,
    ) {
        self.outbox
            .send_request(self.client(channel, serial), queue, op);
    }

    /// Has the no-ack messages that are on their way to a released client put back in `queue`.
    pub(crate) fn expect_undelivered(&mut self, channel: ChannelId, serial: u32, queue: QueueRef) {
        let client = self.client(channel, serial);
        self.undelivered.expect(client, queue);
    }

    /// Takes an event for a client that has been released.
    #[cold]
    pub(crate) fn handle_stray_event(
        &mut self,
        channel: ChannelId,
        serial: u32,
        event: Event,
        message: &[u8],
    ) {
        let client = self.client(channel, serial);
        self.undelivered
            .handle_event(client, event, message, self.outbox);
    }

    pub(crate) fn start_lease_wait(&mut self) {
        self.connection
            .lease_deadline
            .get_or_insert(self.now + LEASE_TIMEOUT);
    }

    /// Whether the lease has come back, or the time to wait for it has run out.
    pub(crate) fn is_lease_wait_over(&self) -> bool {
        self.has_lease
            || self
                .connection
                .lease_deadline
                .is_some_and(|deadline| deadline <= self.now)
    }

    pub(crate) fn submit(&mut self, channel: ChannelId, command: Command) {
        let connection = self.connection.id;
        self.commands.push((
            Some(ChannelAddress {
                connection,
                channel,
            }),
            command,
        ));
    }

    /// A name that nobody else has.
    pub(crate) fn generate_name(&mut self, prefix: &str) -> String {
        format!(
            "{prefix}{}",
            BASE64_URL_SAFE_NO_PAD.encode(self.random.u128(..).to_le_bytes())
        )
    }
}
