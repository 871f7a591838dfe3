//! What a shard gives its connections with each call: the time, the catalog, and places to put
//! what they want done.

use std::sync::Arc;

use super::Server;
use super::pending_counts::PendingCounts;
use super::removals::Removals;
use super::undelivered::Undelivered;
use super::window::WindowPool;
use crate::audit::{Fact, QueueNames};
use crate::auth;
use crate::base::{Alarm, ChannelAddress, ChannelId, ClientAddress, ConnectionId, Now};
use crate::catalog::{Catalog, Routes};
use crate::message::{Event, Outbox, ShardCounters};
use crate::queues::Submission;
use crate::routing::RoutingBudget;

/// There is one for each shard, and all of the shard's connections take turns with it.
///
/// The shard keeps the time, the catalog, the lease and the alarm up to date. It sends what has
/// collected in `outbox`, `commands`, `auth_requests` and `pending_counts` before it writes to any
/// socket.
pub struct ShardContext {
    pub now: Now,
    pub catalog: Arc<Catalog>,
    /// Whether `catalog` is known to hold every change for which any client has had its answer. A
    /// lone node always knows that, and a member of a cluster only while it has a lease.
    pub has_lease: bool,
    /// Whether no other node can be serving an older catalog. While this is false, even a declare
    /// or bind that changes nothing is submitted, so that its reply waits until no node serves an
    /// older catalog.
    pub(crate) is_catalog_acknowledged: bool,
    pub alarm: Option<Alarm>,
    /// Requests for queues, and events for connections.
    pub outbox: Outbox,
    /// Changes for the catalog.
    pub commands: Vec<Submission>,
    /// What the queues have done unasked.
    pub(crate) facts: Vec<Fact>,
    /// Logins and questions for the backends, each with the channel that waits for its reply.
    pub auth_requests: Vec<(ChannelAddress, auth::Request)>,
    /// Reused for each message, so that routing does not allocate.
    pub(crate) routes: Routes,
    /// The shard renews it in each turn.
    pub routing_budget: RoutingBudget,
    pub counters: Arc<ShardCounters>,
    pub(crate) pending_counts: PendingCounts,
    pub(crate) server: Arc<Server>,
    pub(crate) random: fastrand::Rng,
    pub(crate) undelivered: Undelivered,
    pub(crate) removals: Removals,
    pub(super) queue_names: QueueNames,
    pub(crate) windows: Arc<WindowPool>,
}

impl ShardContext {
    /// `seed` decides the names that the broker generates.
    pub fn new(server: Arc<Server>, catalog: Arc<Catalog>, now: Now, seed: u64) -> Self {
        Self {
            now,
            catalog,
            has_lease: true,
            is_catalog_acknowledged: true,
            alarm: None,
            outbox: Outbox::default(),
            commands: Vec::new(),
            facts: Vec::new(),
            removals: Removals::default(),
            queue_names: QueueNames::default(),
            auth_requests: Vec::new(),
            routes: Routes::default(),
            routing_budget: RoutingBudget::default(),
            counters: Arc::default(),
            pending_counts: PendingCounts::default(),
            server,
            random: fastrand::Rng::with_seed(seed),
            undelivered: Undelivered::default(),
            windows: Arc::default(),
        }
    }

    /// The reply comes addressed to the connection's default [`ChannelId`].
    pub(crate) fn ask_backends(&mut self, connection: ConnectionId, request: auth::Request) {
        let channel = ChannelId::default();
        self.auth_requests.push((
            ChannelAddress {
                connection,
                channel,
            },
            request,
        ));
    }

    /// Takes an event for a channel or a connection that has gone.
    pub(crate) fn handle_stray_event(&mut self, to: ClientAddress, event: Event, message: &[u8]) {
        self.undelivered
            .handle_event(to, event, message, &mut self.outbox);
    }
}
