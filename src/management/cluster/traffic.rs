//! Brings in the other nodes' counts for each vhost and exchange, so that rates and charts cover the
//! whole cluster. A queue needs none of this, since every node hears of its counts.
//!
//! Only what a node has counted since its last answer is added, so no total falls when it restarts.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use super::nodes::Nodes;
use super::rpc::{self, Request, Response};
use crate::base::{Counter, LocalCounters, Name, NodeId};
use crate::catalog::Catalog;
use crate::management::ManagementState;
use crate::shard::NodeState;

/// A node is not asked again sooner than this.
const MIN_INTERVAL: Duration = Duration::from_millis(100);
/// Whoever wants the counts waits no longer for a slow node.
const MAX_WAIT: Duration = Duration::from_millis(200);
/// What a node counted long before this one started is left out, or it would show as one burst.
const MAX_HEAD_START: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(crate) struct RemoteTraffic {
    nodes: std::sync::Mutex<HashMap<NodeId, Arc<Mutex<Heard>>>>,
    has_news: AtomicBool,
}

/// A vhost, and perhaps an exchange in it.
type Object = (Name, Option<Name>);

#[derive(Default)]
struct Heard {
    asked_at: Option<Instant>,
    /// `None` until the node has answered.
    counts: Option<HashMap<Object, LocalCounters>>,
}

/// What one node has counted. Nodes send this to each other: keep the fields in order.
#[derive(Serialize, Deserialize)]
pub(crate) struct TrafficReport {
    uptime: Duration,
    /// Each with its last unroutable keys, newest first.
    objects: Vec<(Object, LocalCounters, Vec<String>)>,
}

impl TrafficReport {
    pub(super) fn of(node_state: &NodeState) -> Self {
        let mut objects = Vec::new();
        let is_used = |counters: &LocalCounters| *counters != LocalCounters::default();
        for vhost in node_state.catalog.snapshot().vhosts() {
            let counters = vhost.metrics.read();
            if is_used(&counters) {
                objects.push(((vhost.name.clone(), None), counters, Vec::new()));
            }
            for exchange in vhost.exchanges() {
                let counters = exchange.metrics.read();
                if is_used(&counters) {
                    let object = (vhost.name.clone(), Some(exchange.name.clone()));
                    objects.push((object, counters, exchange.unroutable_keys.newest_first()));
                }
            }
        }
        let uptime = node_state.uptime();
        Self { uptime, objects }
    }
}

impl RemoteTraffic {
    /// Whether any count has risen since the last call.
    pub(crate) fn take_news(&self) -> bool {
        self.has_news.swap(false, Relaxed)
    }
}

/// Call it before the counts of a vhost or an exchange are read.
pub(crate) async fn refresh(state: &Arc<ManagementState>) {
    if state.node_state.cluster.is_none() {
        return;
    }
    let mut tasks = Vec::new();
    for node in Nodes::of(&state.node_state).running_others() {
        let mut nodes = state
            .remote_traffic
            .nodes
            .lock()
            .expect("a panic ends the process");
        // A node that has yet to answer the last request is left alone.
        let Ok(mut heard) = nodes.entry(node.id).or_default().clone().try_lock_owned() else {
            continue;
        };
        if heard.asked_at.is_none_or(|at| at.elapsed() >= MIN_INTERVAL) {
            let (state, id) = (state.clone(), node.id);
            tasks.push(tokio::spawn(async move { heard.ask(id, &state).await }));
        }
    }
    let deadline = tokio::time::Instant::now() + MAX_WAIT;
    for task in tasks {
        _ = tokio::time::timeout_at(deadline, task).await;
    }
}

impl Heard {
    async fn ask(&mut self, node: NodeId, state: &ManagementState) {
        self.asked_at = Some(Instant::now());
        let Some(Response::Traffic(report)) = rpc::ask(state, node, Request::ReadTraffic).await
        else {
            return;
        };
        let is_history =
            self.counts.is_none() && report.uptime > state.node_state.uptime() + MAX_HEAD_START;
        let earlier = self.counts.take().unwrap_or_default();
        let catalog = state.node_state.catalog.snapshot();
        let mut counts = HashMap::default();
        for (object, counters, keys) in report.objects {
            let rise = counters.since_or_anew(&earlier.get(&object).copied().unwrap_or_default());
            if !is_history && rise != LocalCounters::default() {
                add(&catalog, &object, &rise, &keys);
                state.remote_traffic.has_news.store(true, Relaxed);
            }
            counts.insert(object, counters);
        }
        self.counts = Some(counts);
    }
}

fn add(catalog: &Catalog, (vhost, exchange): &Object, rise: &LocalCounters, keys: &[String]) {
    let Some(vhost) = catalog.vhost(vhost) else {
        return;
    };
    let Some(name) = exchange else {
        return vhost.remote_metrics.absorb(rise);
    };
    let Some(exchange) = vhost.exchange(name) else {
        return;
    };
    exchange.remote_metrics.absorb(rise);
    if rise.get(Counter::UnroutableDropped) + rise.get(Counter::UnroutableReturned) > 0 {
        for key in keys.iter().rev() {
            exchange.unroutable_keys.note(key.as_bytes());
        }
    }
}
