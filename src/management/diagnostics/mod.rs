//! What the broker can tell about itself beyond its counts: an hour of history for charts, findings
//! about what looks wrong, and the topology of a vhost.
//!
//! One task samples the shared counters. It never sends a request to a shard, and it skips the
//! queues while the shards are idle. Findings are worked out only when somebody asks for them.

mod broken_route;
mod dead_letters;
mod findings;
mod history;
mod members;
mod policies;
mod recent;
mod replays;
mod roles;
mod rules;
mod symptom;
mod topology;

use std::sync::{Arc, Mutex, MutexGuard};

use tokio::time::MissedTickBehavior;

pub(crate) use self::broken_route::BrokenRoute;
pub(crate) use self::findings::FindingScope;
use self::history::History;
pub(crate) use self::history::{Point, Trace};
use self::recent::RecentSamples;
pub(crate) use self::recent::unroutable_count;
pub(crate) use self::replays::{Progress, Replays};
pub(crate) use self::topology::{GraphNode, Topology, Via};
use super::ManagementState;
use super::cluster::traffic;
use crate::base::Timestamp;
use crate::catalog::{Catalog, QueueDef, Vhost};
use crate::shard::NodeState;

/// How many queues are sampled before requests get a turn.
const QUEUES_PER_TURN: usize = 2048;

#[derive(Default)]
pub(crate) struct Diagnostics {
    recent: Mutex<RecentSamples>,
    history: Mutex<History>,
    loads: Mutex<ShardLoads>,
    pub(crate) replays: Replays,
}

/// The share of the last interval that each shard spent working.
#[derive(Default)]
struct ShardLoads {
    sampled_at: Timestamp,
    busy_nanos: Vec<u64>,
    shares: Vec<f64>,
}

impl Diagnostics {
    /// A trace up to `now` for each of the vhosts that has been used.
    pub(crate) fn traces_of_vhosts<'a>(
        &self,
        vhosts: impl Iterator<Item = &'a Vhost>,
        now: Timestamp,
    ) -> Vec<Trace> {
        let history = lock(&self.history);
        vhosts
            .filter_map(|vhost| history.of_vhost(vhost, now))
            .collect()
    }

    /// Asking for a queue's history starts one, if it has none.
    pub(crate) fn trace_of_queue(&self, queue: &QueueDef, now: Timestamp) -> Trace {
        lock(&self.history).of_queue(queue, now)
    }

    /// Each shard's load, from 0 to 1.
    pub(crate) fn shard_loads(&self) -> Vec<f64> {
        lock(&self.loads).shares.clone()
    }

    async fn sample(&self, node_state: &NodeState, catalog: &Catalog, has_remote_news: bool) {
        let now = node_state.now().wall;
        let shards_have_worked = lock(&self.loads).measure(node_state, now);
        let needs_scan = {
            let mut recent = lock(&self.recent);
            recent.begin_sample(node_state, shards_have_worked || has_remote_news);
            recent.needs_scan()
        };
        if needs_scan {
            self.scan(catalog, now).await;
        }
        lock(&self.history).finish_sample(catalog, now);
    }

    /// Records every queue, exchange and vhost. Requests run on the same thread and take the same
    /// locks, so no lock may be held across the yield.
    async fn scan(&self, catalog: &Catalog, now: Timestamp) {
        let mut scanned_count = 0;
        for vhost in catalog.vhosts() {
            let mut total = Point::of_traffic(&vhost.cluster_counters(), now);
            for queue in vhost.queues() {
                let point = Point::of_queue(queue, now);
                total.ready += point.ready;
                total.unacked += point.unacked;
                if let Some(before) = lock(&self.recent).record_queue(queue, now) {
                    lock(&self.history).record_queue(queue.queue.id, before, point);
                }
                scanned_count += 1;
                if scanned_count % QUEUES_PER_TURN == 0 {
                    tokio::task::yield_now().await;
                }
            }
            lock(&self.recent).record_exchanges(vhost);
            lock(&self.history).record_vhost(vhost, total);
        }
        lock(&self.recent).forget_deleted();
    }
}

/// Runs for as long as the management thread does.
pub(crate) async fn keep_sampling(context: Arc<ManagementState>) {
    let mut ticks = tokio::time::interval(context.config().api.sample_interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        traffic::refresh(&context).await;
        let has_remote_news = context.remote_traffic.take_news();
        let node_state = &context.node_state;
        let catalog = node_state.catalog.snapshot();
        context
            .diagnostics
            .sample(node_state, &catalog, has_remote_news)
            .await;
    }
}

impl ShardLoads {
    /// Takes a new measurement. Returns whether any shard has worked since the last one.
    fn measure(&mut self, node_state: &NodeState, now: Timestamp) -> bool {
        let busy_nanos: Vec<_> = node_state
            .shard_metrics
            .iter()
            .map(|metrics| metrics.busy_nanos.get())
            .collect();
        let elapsed_nanos = now.since(self.sampled_at).as_nanos().max(1) as f64;
        self.busy_nanos.resize(busy_nanos.len(), 0);
        let share = |(now, before): (&u64, &u64)| ((now - before) as f64 / elapsed_nanos).min(1.0);
        self.shares = busy_nanos.iter().zip(&self.busy_nanos).map(share).collect();
        self.sampled_at = now;
        let has_worked = busy_nanos != self.busy_nanos;
        self.busy_nanos = busy_nanos;
        has_worked
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}
