//! What a connection is given with each call: the time, the catalog, and places to put what it wants done.

use std::sync::Arc;

use super::undelivered::Undelivered;
use super::window::WindowPool;
use crate::base::{AtomicCounter, ChannelAddress, ConsumerAddress, Now, Quota, SharedCounters};
use crate::catalog::{Catalog, Command, Routes};
use crate::config::{Amqp, Auth, Config};
use crate::message::{EncodedTable, Event, Outbox, ShardCounters, Table, Value};

/// The RabbitMQ release whose behaviour Lepus follows. Clients choose their ways by it.
pub(crate) const RABBITMQ_VERSION: &str = "4.2.5";

const CAPABILITIES: [&str; 9] = [
    "publisher_confirms",
    "exchange_exchange_bindings",
    "basic.nack",
    "consumer_cancel_notify",
    "connection.blocked",
    "consumer_priorities",
    "authentication_failure_close",
    "per_consumer_qos",
    "direct_reply_to",
];

/// One shard's side of all its connections.
pub struct ShardContext {
    pub now: Now,
    pub catalog: Arc<Catalog>,
    /// Whether `catalog` is known to hold every change that any node has acknowledged. A lone node
    /// always knows that, and a member of a cluster only while it has a lease.
    pub has_lease: bool,
    /// Whether no other node can be serving an older catalog. Until then, a method that `catalog`
    /// already satisfies goes to the cluster all the same, and so is answered once that holds.
    pub(crate) is_acknowledged: bool,
    pub alarm: Option<Alarm>,
    pub outbox: Outbox,
    /// Changes for the catalog. The result is for `handle_outcome` of the connection that is named, if one is.
    pub commands: Vec<(Option<ChannelAddress>, Command)>,
    pub(crate) routes: Routes,
    pub counters: Arc<ShardCounters>,
    pub(crate) server: Arc<Server>,
    pub(crate) random: fastrand::Rng,
    pub(crate) undelivered: Undelivered,
    pub(crate) windows: Arc<WindowPool>,
}

impl ShardContext {
    /// `seed` makes the names that the broker invents.
    pub fn new(server: Arc<Server>, catalog: Arc<Catalog>, now: Now, seed: u64) -> Self {
        let (outbox, routes, random) = (
            Outbox::default(),
            Routes::default(),
            fastrand::Rng::with_seed(seed),
        );
        Self {
            now,
            catalog,
            has_lease: true,
            is_acknowledged: true,
            alarm: None,
            outbox,
            commands: Vec::new(),
            routes,
            counters: Arc::default(),
            server,
            random,
            undelivered: Undelivered::default(),
            windows: Arc::default(),
        }
    }

    /// Takes an event for a channel or a connection that has gone.
    pub(crate) fn handle_stray_event(&mut self, to: ConsumerAddress, event: Event, message: &[u8]) {
        self.undelivered
            .handle_event(to, event, message, &mut self.outbox);
    }
}

/// A resource that the node is short of. Publishers are not read until it clears.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alarm {
    Memory,
    Disk,
}

/// What all of a node's connections have in common: the terms they are offered, and the counts they add to.
#[derive(Debug)]
pub struct Server {
    pub(crate) amqp: Amqp,
    pub(crate) auth: Auth,
    pub(crate) server_properties: EncodedTable,
    pub connections: Quota,
    pub(crate) channels: Quota,
    pub(crate) churn: ConnectionChurn,
    pub(crate) metrics: SharedCounters,
}

#[derive(Debug, Default)]
pub(crate) struct ConnectionChurn {
    pub(crate) connections_opened: AtomicCounter,
    pub(crate) connections_closed: AtomicCounter,
    pub(crate) channels_opened: AtomicCounter,
    pub(crate) channels_closed: AtomicCounter,
    pub(crate) queues_declared: AtomicCounter,
    pub(crate) logins_accepted: AtomicCounter,
    pub(crate) logins_refused: AtomicCounter,
}

impl Server {
    pub fn new(config: &Config) -> Self {
        let lepus = concat!("Lepus ", env!("CARGO_PKG_VERSION"));
        let mut properties = Table::from([
            (
                "capabilities",
                Value::Table(
                    CAPABILITIES
                        .into_iter()
                        .map(|name| (name, Value::Bool(true)))
                        .collect(),
                ),
            ),
            ("cluster_name", config.cluster_name.as_str().into()),
            (
                "information",
                format!("{lepus}, compatible with RabbitMQ {RABBITMQ_VERSION}")
                    .as_str()
                    .into(),
            ),
            ("platform", lepus.into()),
            ("product", "RabbitMQ".into()),
            ("version", RABBITMQ_VERSION.into()),
        ]);
        for (name, value) in &config.amqp.server_properties {
            properties.insert(name, value.as_str().into());
        }
        Self {
            amqp: config.amqp.clone(),
            auth: config.auth.clone(),
            server_properties: properties.encoded(),
            connections: Quota::default(),
            channels: Quota::default(),
            churn: ConnectionChurn::default(),
            metrics: SharedCounters::default(),
        }
    }
}
