//! What the broker can say about itself beyond its counts: an hour's history, findings, and the shape of a vhost.
//! One task samples the shared meters. It never asks a shard, and does nothing while the shards do nothing.

mod dead_letters;
mod findings;
mod history;
mod members;
mod policies;
mod replays;
mod symptom;
mod topology;
mod watch;

use std::sync::{Arc, Mutex, MutexGuard};

use tokio::time::MissedTickBehavior;

pub(crate) use self::findings::Subject;
use self::history::History;
pub(crate) use self::history::{Point, Trace};
pub(crate) use self::replays::Replays;
pub(crate) use self::topology::{Node, Topology, Via};
use self::watch::Watch;
pub(crate) use self::watch::unroutable_count;
use super::ManagementState;
use crate::base::Timestamp;
use crate::catalog::{Catalog, QueueDef, Vhost};
use crate::shard::NodeState;

/// How many queues are sampled before requests get a turn.
const SLICE_COUNT: usize = 2048;

#[derive(Default)]
pub(crate) struct Diagnostics {
    watch: Mutex<Watch>,
    history: Mutex<History>,
    loads: Mutex<Loads>,
    pub(crate) replays: Replays,
}

/// The share of the last interval that each shard spent working.
#[derive(Default)]
struct Loads {
    sampled_at: Timestamp,
    busy_nanos: Vec<u64>,
    shares: Vec<f64>,
}

impl Diagnostics {
    /// The sum of some vhosts, up to `now`.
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

    /// From 0 to 1, by shard.
    pub(crate) fn shard_loads(&self) -> Vec<f64> {
        lock(&self.loads).shares.clone()
    }

    async fn sample(&self, node_state: &NodeState, catalog: &Catalog) {
        let now = node_state.now().wall;
        let is_stirred = lock(&self.loads).measure(node_state, now);
        if lock(&self.watch).begin(node_state, is_stirred) {
            let mut sampled_count = 0;
            for vhost in catalog.vhosts() {
                let mut total = Point::of_traffic(&vhost.metrics.read(), now);
                for queue in vhost.queues() {
                    let point = Point::of_queue(queue, now);
                    (total.ready, total.unacked) =
                        (total.ready + point.ready, total.unacked + point.unacked);
                    if let Some(before) = lock(&self.watch).note_queue(queue, now) {
                        lock(&self.history).note_queue(queue.queue.id, before, point);
                    }
                    sampled_count += 1;
                    if sampled_count % SLICE_COUNT == 0 {
                        tokio::task::yield_now().await;
                    }
                }
                lock(&self.watch).note_exchanges(vhost);
                lock(&self.history).note_vhost(vhost, total);
            }
            lock(&self.watch).forget_deleted();
        }
        lock(&self.history).finish(catalog, now);
    }
}

/// Runs for as long as the management thread does.
pub(crate) async fn keep_sampling(context: Arc<ManagementState>) {
    let mut ticks = tokio::time::interval(context.config().api.sample_interval);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        context
            .diagnostics
            .sample(&context.node_state, &context.node_state.catalog.snapshot())
            .await;
    }
}

impl Loads {
    /// Returns whether any shard has worked since the last time.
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
        std::mem::replace(&mut self.busy_nanos, busy_nanos) != self.busy_nanos
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a panic ends the process")
}
