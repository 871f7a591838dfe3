//! The state that all of a node's threads share. A shard must be able to read it without a lock.

mod link_listener;
mod publishing;
mod resource_monitor;

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use self::resource_monitor::ResourceMonitor;
use super::inboxes::{Inboxes, ShardMessage};
use crate::auth::BackendService;
use crate::base::{Alarm, AtomicCounter, Clock, Gauge, Now, SteadyTime};
use crate::catalog::{CatalogChange, CatalogHandle};
use crate::client::Server;
use crate::cluster::Cluster;
use crate::config::{Certificates, Config};
use crate::message::{QueueKind, ShardCounters};
use crate::runtime::Port;
use crate::storage::LogMetrics;

/// It is built once at start-up, and every thread holds it in an `Arc`.
pub struct NodeState {
    pub(crate) config: Config,
    clock: Arc<dyn Clock>,
    started: SteadyTime,
    pub catalog: CatalogHandle,
    /// `None` on a lone node.
    pub cluster: Option<Arc<Cluster>>,
    /// `None` if the catalog is the only backend for logins.
    pub(crate) backends: Option<BackendService>,
    pub inboxes: Inboxes,
    pub server: Arc<Server>,
    pub resources: ResourceMonitor,
    /// Indexed by shard.
    pub(crate) shard_metrics: Vec<ShardMetrics>,
    /// Indexed by log.
    pub log_metrics: Vec<Arc<LogMetrics>>,
    pub(crate) queues_created: AtomicCounter,
    pub(crate) queues_deleted: AtomicCounter,
    /// Set once, before any client is served.
    pub(crate) listeners: OnceLock<Vec<Listener>>,
    is_drained: AtomicBool,
    /// How many backups want the dead letters to stay where they are.
    dead_letter_holds: AtomicUsize,
}

/// Written by one shard in each turn. The alignment keeps two shards off the same cache line.
#[derive(Debug, Default)]
#[repr(align(128))]
pub(crate) struct ShardMetrics {
    /// The time spent working. Its rate is the shard's load.
    pub(crate) busy_nanos: AtomicCounter,
    pub(crate) connections: Gauge,
    pub(crate) queues: Gauge,
    /// 1 while a log of the shard cannot write for lack of room.
    pub(crate) disk_full: Gauge,
    pub(crate) totals: Arc<ShardCounters>,
}

/// A port that the node listens on.
#[derive(Clone)]
pub(crate) struct Listener {
    /// As RabbitMQ names it: `amqp`, `amqp/ssl`, `http`, `https`, `http/prometheus` or
    /// `https/prometheus`.
    pub(crate) protocol: &'static str,
    pub(crate) address: SocketAddr,
    pub(crate) certificates: Option<Certificates>,
    /// `None` for HTTP, which stays open so that an operator can still reach the node.
    pub(crate) client_port: Option<Arc<Port>>,
}

impl Listener {
    pub(crate) fn is_open(&self) -> bool {
        self.client_port.as_ref().is_none_or(|port| port.is_open())
    }
}

impl NodeState {
    pub fn new(
        config: Config,
        clock: Arc<dyn Clock>,
        catalog: CatalogHandle,
        resources: ResourceMonitor,
        shard_count: u16,
        log_count: u16,
    ) -> Self {
        Self {
            server: Server::new(&config).into(),
            config,
            started: Now::read(&*clock).steady,
            clock,
            catalog,
            cluster: None,
            backends: None,
            inboxes: Inboxes::new(shard_count),
            resources,
            shard_metrics: (0..shard_count).map(|_| ShardMetrics::default()).collect(),
            log_metrics: (0..log_count).map(|_| Arc::default()).collect(),
            queues_created: AtomicCounter::default(),
            queues_deleted: AtomicCounter::default(),
            listeners: OnceLock::new(),
            is_drained: AtomicBool::new(false),
            dead_letter_holds: AtomicUsize::new(0),
        }
    }

    pub(crate) fn now(&self) -> Now {
        Now::read(&*self.clock)
    }

    /// For a login or a question that the catalog alone cannot decide.
    pub(crate) fn backends(&self) -> &BackendService {
        let backends = self.backends.as_ref();
        backends.expect("a chain with other backends has started their thread")
    }

    pub(crate) fn uptime(&self) -> Duration {
        self.now().steady.since(self.started)
    }

    /// Passes a change of the catalog to the shards that it concerns.
    pub(crate) fn announce(&self, change: CatalogChange) {
        if let CatalogChange::BoundToHistory {
            history,
            vhost,
            destination,
        } = &change
        {
            return self.replay_history(history, vhost, destination);
        }
        let (CatalogChange::QueueCreated(def)
        | CatalogChange::QueueChanged(def)
        | CatalogChange::QueueDeleted(def)) = &change
        else {
            self.inboxes
                .broadcast(|| ShardMessage::CatalogChange(change.clone()));
            return;
        };
        if matches!(change, CatalogChange::QueueCreated(_)) && def.has_ignored_retry_arguments() {
            tracing::warn!(
                vhost = &*def.vhost,
                queue = &*def.name,
                "retries are not delayed: x-delayed-retry-type must be all, failed or returned, \
                 and needs x-delayed-retry-min in milliseconds"
            );
        }
        // The broker's internal queues are hidden from operators, and so are not counted.
        if matches!(def.settings.kind, QueueKind::Classic | QueueKind::Quorum) {
            match change {
                CatalogChange::QueueCreated(_) => self.queues_created.add(1),
                CatalogChange::QueueDeleted(_) => self.queues_deleted.add(1),
                _ => {}
            }
        }
        let shard = def.queue.log.shard(self.inboxes.shard_count());
        self.inboxes
            .inbox(shard)
            .send(ShardMessage::CatalogChange(change));
    }

    /// Measures memory, and raises or clears the alarms. It never waits for the disk.
    pub(crate) fn check_resources(&self) {
        self.resources.measure_memory();
        self.review_alarms();
        self.resources
            .check_disk_health(&self.log_metrics, self.uptime());
    }

    /// Raises or clears the alarms, by the latest measurements.
    pub fn review_alarms(&self) {
        let is_disk_full = self
            .shard_metrics
            .iter()
            .any(|metrics| metrics.disk_full.get() != 0);
        self.resources.review_alarms(is_disk_full, &self.inboxes);
    }

    /// What blocks publishers: an alarm on this node, or on any other that is up.
    pub(crate) fn alarm(&self) -> Option<Alarm> {
        self.resources
            .alarm()
            .or_else(|| self.cluster.as_ref()?.links.alarm())
    }

    #[inline]
    pub(crate) fn holds_dead_letters(&self) -> bool {
        self.dead_letter_holds.load(Ordering::Acquire) > 0
    }

    /// Keeps dead letters and delayed messages in their queues, until each call has been followed by
    /// one of [`release_dead_letters`](Self::release_dead_letters).
    pub(crate) fn hold_dead_letters(&self) {
        self.dead_letter_holds.fetch_add(1, Ordering::AcqRel);
    }

    pub(crate) fn release_dead_letters(&self) {
        self.dead_letter_holds.fetch_sub(1, Ordering::AcqRel);
        self.inboxes.broadcast(|| ShardMessage::DeadLettersReleased);
    }

    /// Whether the node is under maintenance, and refuses AMQP connections.
    pub(crate) fn is_drained(&self) -> bool {
        self.is_drained.load(Ordering::Acquire)
    }

    /// Starts or ends maintenance. Starting it closes every connection.
    pub fn set_drained(&self, is_drained: bool) {
        self.is_drained.store(is_drained, Ordering::Release);
        if let Some(cluster) = &self.cluster {
            cluster.links.announce();
        }
        if is_drained {
            self.inboxes
                .broadcast(|| ShardMessage::CloseAll("Node was put into maintenance mode".into()));
        }
    }

    pub(crate) fn open_client_ports(&self) -> io::Result<()> {
        for port in self.client_ports() {
            port.open().map_err(|error| {
                io::Error::other(format!("cannot listen on {}: {error}", port.address()))
            })?;
        }
        Ok(())
    }

    /// New clients are refused, and those that are connected stay.
    pub(crate) fn close_client_ports(&self) {
        for port in self.client_ports() {
            port.close();
        }
    }

    fn client_ports(&self) -> impl Iterator<Item = &Arc<Port>> {
        let listeners = self.listeners.get().into_iter().flatten();
        listeners.filter_map(|listener| listener.client_port.as_ref())
    }

    /// Starts a clean stop, just as a service manager would.
    pub(crate) fn request_stop() -> io::Result<()> {
        signal_hook::low_level::raise(signal_hook::consts::SIGTERM)
    }
}
