//! The objects that one scrape describes. Which they are is fixed at its start; their counters are
//! read as it goes.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::sync::Arc;

use super::page::Object;
use crate::base::{LocalCounters, Name};
use crate::catalog::{Catalog, Exchange, QueueDef, Vhost};
use crate::client::{ChannelReport, ConnectionReport};
use crate::management::cluster::nodes::Nodes;
use crate::message::{DeadLetterStrategy, QueueKind};
use crate::shard::NodeState;

pub(crate) type Queue = Arc<QueueDef>;

pub(crate) struct Scrape<'a> {
    pub(crate) node_state: &'a NodeState,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) nodes: Arc<Nodes>,
    /// `None` if the shards were not asked, or did not answer in time.
    pub(crate) clients: Option<Clients>,
    /// The vhosts that were asked for. Empty for all.
    vhosts: &'a BTreeSet<String>,
    queues: OnceCell<Arc<[Queue]>>,
}

pub(crate) struct Clients {
    pub(crate) connections: Arc<[Connection]>,
    pub(crate) channels: Arc<[Channel]>,
}

pub(crate) struct Connection {
    name: String,
    vhost: Name,
    pub(crate) received_bytes: u64,
    pub(crate) sent_bytes: u64,
    pub(crate) channel_count: u64,
}

pub(crate) struct Channel {
    name: String,
    vhost: Name,
    pub(crate) report: ChannelReport,
}

/// An exchange does not know its vhost, which its labels need.
pub(crate) struct PlacedExchange {
    pub(crate) vhost: Name,
    pub(crate) def: Arc<Exchange>,
}

impl<'a> Scrape<'a> {
    pub(crate) fn new(
        node_state: &'a NodeState,
        connections: Option<Vec<ConnectionReport>>,
        vhosts: &'a BTreeSet<String>,
    ) -> Self {
        let mut scrape = Self {
            node_state,
            catalog: node_state.catalog.snapshot(),
            nodes: Arc::new(Nodes::of(node_state)),
            clients: None,
            vhosts,
            queues: OnceCell::new(),
        };
        if let Some(mut reports) = connections {
            reports.retain(|report| scrape.covers(&report.login.vhost));
            scrape.clients = Some(Clients::new(reports));
        }
        scrape
    }

    pub(crate) fn vhosts(&self) -> impl Iterator<Item = &Vhost> {
        self.catalog
            .vhosts()
            .filter(|vhost| self.covers(&vhost.name))
    }

    /// The queues that run on this node, so that a sum over the nodes counts each once.
    pub(crate) fn queues(&self) -> &Arc<[Queue]> {
        self.queues.get_or_init(|| {
            self.all_queues()
                .filter(|queue| self.nodes.runs_here(queue))
                .cloned()
                .collect()
        })
    }

    pub(crate) fn all_queues(&self) -> impl Iterator<Item = &Queue> {
        self.vhosts().flat_map(Vhost::queues)
    }

    pub(crate) fn exchanges(&self) -> impl Iterator<Item = PlacedExchange> {
        self.vhosts().flat_map(|vhost| {
            vhost.exchanges().map(|def| PlacedExchange {
                vhost: vhost.name.clone(),
                def: def.clone(),
            })
        })
    }

    /// What all queues of these kinds and strategies have counted since the start, deleted ones
    /// included.
    pub(crate) fn queue_totals(
        &self,
        kinds: &[QueueKind],
        strategies: &[DeadLetterStrategy],
    ) -> LocalCounters {
        let mut sum = LocalCounters::default();
        for shard in &self.node_state.shard_metrics {
            for &kind in kinds {
                for &strategy in strategies {
                    sum.absorb(&shard.totals.of_queues(kind, strategy).read());
                }
            }
        }
        sum
    }

    pub(crate) fn covers(&self, vhost: &str) -> bool {
        self.vhosts.is_empty() || self.vhosts.contains(vhost)
    }
}

impl Clients {
    fn new(reports: Vec<ConnectionReport>) -> Self {
        let mut connections = Vec::new();
        let mut channels = Vec::new();
        for connection in reports {
            let name = connection.peer.to_string();
            let vhost = connection.login.vhost;
            let channel_count = connection.channels.len() as u64;
            for report in connection.channels {
                channels.push(Channel {
                    name: format!("{name} ({})", report.number),
                    vhost: vhost.clone(),
                    report,
                });
            }
            connections.push(Connection {
                name,
                vhost,
                received_bytes: connection.traffic.received_bytes,
                sent_bytes: connection.traffic.sent_bytes,
                channel_count,
            });
        }
        Self {
            connections: connections.into(),
            channels: channels.into(),
        }
    }
}

impl Object for Queue {
    fn labels(&self) -> impl IntoIterator<Item = (&'static str, &str)> {
        [("vhost", &*self.vhost), ("queue", &*self.name)]
    }
}

impl Object for PlacedExchange {
    fn labels(&self) -> impl IntoIterator<Item = (&'static str, &str)> {
        [("vhost", &*self.vhost), ("exchange", &*self.def.name)]
    }
}

impl Object for Connection {
    /// RabbitMQ does call a connection's label `channel`.
    fn labels(&self) -> impl IntoIterator<Item = (&'static str, &str)> {
        [("channel", &*self.name), ("vhost", &*self.vhost)]
    }
}

impl Object for Channel {
    fn labels(&self) -> impl IntoIterator<Item = (&'static str, &str)> {
        [("channel", &*self.name), ("vhost", &*self.vhost)]
    }
}
