//! How each bridge is doing. A change goes to the log, the event exchange and the board that
//! management reads. None of it may hold a password.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard};

use serde::{Deserialize, Serialize};

use crate::audit::{Actor, Fact, ObjectKind, Weight};
use crate::base::{Name, Timestamp};
use crate::catalog::Component;
use crate::shard::NodeState;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct BridgeId {
    pub(crate) vhost: Name,
    pub(crate) kind: BridgeKind,
    /// That of its parameter: the shovel's name, or the upstream's.
    pub(crate) name: Name,
    /// A link's exchange or queue on this broker, and upstream. Both are empty for a shovel.
    pub(crate) resource: Name,
    pub(crate) upstream_resource: Name,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum BridgeKind {
    Shovel,
    ExchangeLink,
    QueueLink,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum State {
    Starting,
    Running,
    /// Its ends are open, but its destination takes nothing, for this reason.
    Blocked(String),
    /// It stays so while it tries again.
    Failed(String),
    Paused,
}

/// Nodes send these to each other, and postcard encodes by position.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Report {
    pub(crate) id: BridgeId,
    pub(crate) state: State,
    pub(crate) changed_at: Timestamp,
    /// Its URIs, queues and exchanges, under the names that the API gives them.
    pub(crate) ends: Vec<(String, String)>,
    /// The publishes since it started on this node, repeats included.
    pub(crate) forwarded_count: u64,
    /// The messages that it has taken and not yet acked.
    pub(crate) pending_count: u64,
}

#[derive(Default)]
pub(super) struct Board(Mutex<BTreeMap<BridgeId, Report>>);

/// One bridge's entry on the board, which goes when this is dropped.
pub(super) struct Reporter {
    report: Report,
    board: Arc<Board>,
    node_state: Arc<NodeState>,
}

impl BridgeKind {
    pub(crate) fn component(self) -> Component {
        match self {
            Self::Shovel => Component::Shovel,
            Self::ExchangeLink | Self::QueueLink => Component::Upstream,
        }
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Shovel => "shovel",
            Self::ExchangeLink => "exchange",
            Self::QueueLink => "queue",
        }
    }
}

impl fmt::Display for BridgeId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { name, resource, .. } = self;
        match self.kind {
            BridgeKind::Shovel => write!(formatter, "Shovel '{name}'"),
            kind => write!(
                formatter,
                "The link of {} '{resource}' to upstream '{name}'",
                kind.name()
            ),
        }
    }
}

impl State {
    /// RabbitMQ's word for it.
    pub(crate) fn name(&self, kind: BridgeKind) -> &'static str {
        match self {
            Self::Starting => "starting",
            Self::Running | Self::Blocked(_) => "running",
            Self::Failed(_) if kind == BridgeKind::Shovel => "terminated",
            Self::Failed(_) => "error",
            Self::Paused => "paused",
        }
    }

    pub(crate) fn reason(&self) -> Option<&str> {
        match self {
            Self::Blocked(reason) | Self::Failed(reason) => Some(reason),
            _ => None,
        }
    }
}

impl Board {
    pub(super) fn reports(&self) -> Vec<Report> {
        self.lock().values().cloned().collect()
    }

    fn lock(&self) -> MutexGuard<'_, BTreeMap<BridgeId, Report>> {
        self.0.lock().expect("a panic ends the process")
    }
}

impl Reporter {
    pub(super) fn new(
        id: BridgeId,
        state: State,
        board: Arc<Board>,
        node_state: Arc<NodeState>,
    ) -> Self {
        let report = Report {
            id,
            state,
            changed_at: node_state.now().wall,
            ends: Vec::new(),
            forwarded_count: 0,
            pending_count: 0,
        };
        let reporter = Self {
            report,
            board,
            node_state,
        };
        reporter.post();
        reporter.announce(["shovel.worker.status", "federation.link.status"]);
        reporter
    }

    pub(super) fn set_ends(&mut self, ends: Vec<(&str, String)>) {
        self.report.ends = ends
            .into_iter()
            .map(|(key, value)| (key.into(), value))
            .collect();
        self.post();
    }

    pub(super) fn set_state(&mut self, state: State) {
        if state == self.report.state {
            return;
        }
        let id = &self.report.id;
        let bridge = id.to_string();
        match &state {
            State::Failed(reason) => {
                tracing::warn!(vhost = &*id.vhost, bridge, reason, "a bridge has failed")
            }
            State::Blocked(reason) => {
                tracing::warn!(vhost = &*id.vhost, bridge, reason, "a bridge is blocked")
            }
            _ => tracing::info!(
                vhost = &*id.vhost,
                bridge,
                "a bridge is {}",
                state.name(id.kind)
            ),
        }
        self.report.state = state;
        self.report.changed_at = self.node_state.now().wall;
        self.post();
        self.announce(["shovel.worker.status", "federation.link.status"]);
    }

    pub(super) fn set_counts(&mut self, forwarded_count: u64, pending_count: u64) {
        self.report.forwarded_count = forwarded_count;
        self.report.pending_count = pending_count;
        if let Some(posted) = self.board.lock().get_mut(&self.report.id) {
            posted.forwarded_count = forwarded_count;
            posted.pending_count = pending_count;
        }
    }

    fn post(&self) {
        self.board
            .lock()
            .insert(self.report.id.clone(), self.report.clone());
    }

    fn announce(&self, [of_shovel, of_link]: [&'static str; 2]) {
        let Report {
            id, state, ends, ..
        } = &self.report;
        let action = if id.kind == BridgeKind::Shovel {
            of_shovel
        } else {
            of_link
        };
        let mut fact = Fact::new(action, ObjectKind::Parameter, &id.name)
            .in_vhost(&id.vhost)
            .with("status", state.name(id.kind))
            .weighing(Weight::EventOnly);
        for (key, value) in ends {
            fact = fact.with(key, value.as_str());
        }
        if let Some(reason) = state.reason() {
            fact = fact.with("reason", reason);
        }
        self.node_state.record(&Actor::broker(), [fact]);
    }
}

impl Drop for Reporter {
    fn drop(&mut self) {
        self.board.lock().remove(&self.report.id);
        self.announce(["shovel.worker.removed", "federation.link.removed"]);
    }
}
