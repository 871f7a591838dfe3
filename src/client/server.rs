//! What all of a node's connections share, across shards and protocols.

use std::sync::Arc;

use super::stamps::Stamps;
use crate::audit::Audit;
use crate::base::{AtomicCounter, Quota, SharedCounters};
use crate::config::{Amqp, Auth, Config};

/// The RabbitMQ release whose behaviour Lepus follows, and which it reports as its own version.
pub(crate) const RABBITMQ_VERSION: &str = "4.2.5";

/// The settings that apply to every client, and the node-wide counts that clients add to.
#[derive(Debug)]
pub struct Server {
    pub(crate) amqp: Amqp,
    pub(crate) auth: Auth,
    pub(crate) relaxes_redeclares: bool,
    /// See [`Access::check_event_listener`](crate::auth::Access::check_event_listener).
    pub(crate) guards_events: bool,
    pub(crate) audit: Audit,
    /// `None` unless an interceptor is configured.
    pub(super) stamps: Option<Stamps>,
    /// From the configuration. A name in the catalog overrides it.
    pub(crate) cluster_name: String,
    pub connections: Quota,
    pub(crate) channels: Quota,
    pub(crate) churn: ConnectionChurn,
    pub(crate) metrics: Arc<SharedCounters>,
}

/// Counts since the node started.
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
        Self {
            amqp: config.amqp.clone(),
            auth: config.auth.clone(),
            relaxes_redeclares: config.declares.relaxes_redeclares,
            guards_events: !config.events.is_requested,
            audit: Audit::new(config),
            stamps: Stamps::of(config),
            cluster_name: config.cluster_name.clone(),
            connections: Quota::default(),
            channels: Quota::default(),
            churn: ConnectionChurn::default(),
            metrics: Arc::default(),
        }
    }
}
