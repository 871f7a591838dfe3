//! What the queues of one log share because their node is in a cluster. A lone node has none of it.

use std::time::Duration;

use super::QueueContext;
use super::peer_outbox::PeerOutbox;
use super::proxy::{ProxyContext, PublishesAwaitingProxies};
use super::quorum::{ReplicaContext, ReplicaLimits};
use crate::base::{NodeId, Now, SteadyTime};
use crate::catalog::QueueDef;
use crate::message::Outbox;
use crate::runtime::disk::Disk;
use crate::storage::Store;

/// How many chunks all of a log's snapshots together may send in each period.
const SNAPSHOT_CHUNKS_PER_PERIOD: usize = 8;
const SNAPSHOT_PERIOD: Duration = Duration::from_millis(100);

pub(crate) struct ClusterSetup {
    pub(crate) me: NodeId,
    pub(crate) replica_limits: ReplicaLimits,
    /// Spreads the election timeouts.
    pub(crate) seed: u64,
}

pub(crate) struct ClusterResources<D: Disk> {
    pub(super) store: Store<D>,
    pub(super) peers: PeerOutbox,
    pub(super) awaiting_proxies: PublishesAwaitingProxies,
    /// What the replicas together hold of their Raft logs in memory, as of the last flush.
    pub(super) raft_log_memory_bytes: usize,
    replica_limits: ReplicaLimits,
    random: fastrand::Rng,
    /// How much more the snapshots may send in this period.
    snapshot_budget_bytes: usize,
    snapshot_period_end: SteadyTime,
}

impl<D: Disk> ClusterResources<D> {
    pub(super) fn new(setup: ClusterSetup, store: Store<D>) -> Self {
        Self {
            store,
            peers: PeerOutbox::new(setup.me),
            awaiting_proxies: PublishesAwaitingProxies::default(),
            raft_log_memory_bytes: 0,
            replica_limits: setup.replica_limits,
            random: fastrand::Rng::with_seed(setup.seed),
            snapshot_budget_bytes: 0,
            snapshot_period_end: SteadyTime(0),
        }
    }

    /// Learns of retired nodes, and renews the snapshots' budget if its period is over.
    pub(super) fn begin_flush(&mut self, context: &QueueContext) {
        if let Some(members) = context.catalog.members() {
            self.peers.set_retired(members.retired());
        }
        let now = context.now.steady;
        if self.snapshot_period_end <= now {
            self.snapshot_period_end = now + SNAPSHOT_PERIOD;
            self.snapshot_budget_bytes =
                SNAPSHOT_CHUNKS_PER_PERIOD * self.replica_limits.chunk_bytes;
        }
    }

    pub(super) fn replica_context<'a>(
        &'a mut self,
        def: &'a QueueDef,
        now: Now,
    ) -> ReplicaContext<'a, D> {
        ReplicaContext {
            store: &self.store,
            peers: &mut self.peers,
            wanted: def.placement.nodes(),
            generation: def.placement.generation(),
            now,
            random: &mut self.random,
            rate_budget_bytes: &mut self.snapshot_budget_bytes,
            held_bytes: self.raft_log_memory_bytes,
            limits: self.replica_limits,
        }
    }

    #[inline]
    pub(super) fn proxy_context<'a>(
        &'a mut self,
        now: Now,
        outbox: &'a mut Outbox,
    ) -> ProxyContext<'a> {
        ProxyContext {
            peers: &mut self.peers,
            outbox,
            awaiting_proxies: &mut self.awaiting_proxies,
            now: now.steady,
        }
    }

    /// Shows in a queue's metrics which node serves it, and how many of its nodes can be reached.
    pub(super) fn report_availability(&self, def: &QueueDef, server: Option<NodeId>) {
        let nodes = def.placement.nodes().iter();
        let online_count = nodes.filter(|&&node| self.peers.reaches(node)).count();
        def.metrics.leader.set(server.map_or(0, |node| node.0));
        def.metrics.online.set(online_count as u64);
    }
}
