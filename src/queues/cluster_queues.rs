//! What a cluster adds to one log: a site for each of its queues, and the parcels that those trade with other nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::classic::EffectContext;
use super::clustered_queue::ClusteredQueue;
use super::dead_letter::Notice;
use super::peer_outbox::PeerOutbox;
use super::pending_confirms::has_backlog;
use super::proxy::{
    PendingPublish, PendingPublishes, ProxiedPublish, ProxyContext, ProxySessions, QueueProxy,
};
use super::quorum::{Loader, QuorumQueue, ReplicaContext, ReplicaLimits, log_id, owner_of};
use crate::base::{
    Address, ConsumerAddress, Deadline, LogId, NodeId, Now, QueueId, QueueRef, Seq, SteadyTime,
    TimerHandle, Timers,
};
use crate::catalog::{Placement, QueueDef};
use crate::cluster::links::PeerBatch;
use crate::message::{Event, Meta, Outbox, Overflow, QueueRequest};
use crate::runtime::disk::Disk;
use crate::storage::{Lsn, Recovered, Store, TransientRoom};

/// How many sites' deadlines one turn attends to.
const TIMEOUTS_PER_TURN: usize = 256;
/// How many portions all snapshots together may send in each period.
const ALLOWANCE_PORTIONS: usize = 8;
const ALLOWANCE_PERIOD: Duration = Duration::from_millis(100);

pub(crate) struct ClusterQueues<D: Disk> {
    log: LogId,
    all: BTreeMap<QueueId, Box<ClusteredQueue>>,
    dirty: Vec<QueueId>,
    /// Those that wait for a sync or for the disk to catch up, and how the store stood when they were last woken.
    disk_waiters: (BTreeSet<QueueId>, (Lsn, bool)),
    timers: Timers<QueueId>,
    pending_publishes: PendingPublishes,

    /// Where the numbers of this boot start.
    first_seq: Seq,
    common: ReplicaResources<D>,
    /// The relayed targets of the publish at hand.
    targets: Vec<QueueId>,
}

/// What the replicas of one log share.
struct ReplicaResources<D: Disk> {
    store: Store<D>,
    peers: PeerOutbox,
    random: fastrand::Rng,
    limits: ReplicaLimits,
    held_bytes: usize,
    allowance_bytes: usize,
    allowance_until: SteadyTime,
}

impl<D: Disk> ClusterQueues<D> {
    /// `seed` spreads the elections.
    pub(crate) fn new(
        me: NodeId,
        log: LogId,
        store: Store<D>,
        first_seq: Seq,
        limits: ReplicaLimits,
        seed: u64,
    ) -> Self {
        let (peers, random) = (PeerOutbox::new(me), fastrand::Rng::with_seed(seed));
        Self {
            log,
            all: BTreeMap::new(),
            dirty: Vec::new(),
            disk_waiters: Default::default(),
            timers: Timers::default(),
            pending_publishes: PendingPublishes::default(),
            first_seq,
            common: ReplicaResources {
                store,
                peers,
                random,
                limits,
                held_bytes: 0,
                allowance_bytes: 0,
                allowance_until: SteadyTime(0),
            },
            targets: Vec::new(),
        }
    }

    pub(crate) fn log(&self) -> LogId {
        self.log
    }

    pub(crate) fn check_invariants(&self) {
        let held_bytes: usize = self
            .all
            .values()
            .map(|clustered_queue| clustered_queue.held_bytes)
            .sum();
        assert_eq!(
            self.common.held_bytes, held_bytes,
            "the replicas' memory is miscounted"
        );
        for clustered_queue in self.all.values() {
            if let Some(proxy) = &clustered_queue.proxy {
                proxy.check_invariants();
            }
            if let Some(group) = &clustered_queue.group {
                group.check_invariants();
            }
        }
    }

    pub(crate) fn next_timeout(&self) -> Deadline {
        self.timers.next()
    }

    /// Returns whether the queue lives here as on a lone node. If not, `found` gives what the store has under an id.
    pub(crate) fn add(
        &mut self,
        def: Arc<QueueDef>,
        mut found: impl FnMut(QueueId) -> Recovered,
        now: Now,
    ) -> bool {
        let id = def.queue.id;
        let proxy = |home| Some(QueueProxy::new(id, home, self.first_seq.0, now.steady));
        let (proxy, group) = match &def.placement {
            Placement::Local => return true,
            // A deleted classic queue drains at its home, and no other node has anything to ask it.
            Placement::Home(home) if def.settings.deleted_at.is_some() => {
                return *home == self.common.peers.me();
            }
            Placement::Home(home) if *home == self.common.peers.me() => (None, None),
            Placement::Home(home) => (proxy(Some(*home)), None),
            Placement::Replicas { initial, .. } => {
                let loader = Loader::new(id, &found(log_id(id)), self.first_seq);
                (
                    proxy(None),
                    Some(QuorumQueue::new(initial.clone(), loader, found(id))),
                )
            }
        };
        let (is_local_queue, sessions, timer) = (
            proxy.is_none(),
            ProxySessions::new(QueueRef { log: self.log, id }),
            TimerHandle::default(),
        );
        self.all.insert(
            id,
            ClusteredQueue {
                def,
                proxy,
                sessions,
                group,
                is_dirty: false,
                timer,
                held_bytes: 0,
            }
            .into(),
        );
        self.mark_dirty(id);
        is_local_queue
    }

    pub(crate) fn change(&mut self, def: &Arc<QueueDef>, now: Now) {
        let Some(clustered_queue) = mark_dirty(&mut self.all, &mut self.dirty, def.queue.id) else {
            return;
        };
        let generation = def.placement.generation();
        if generation.number != clustered_queue.def.placement.generation().number {
            tracing::warn!(
                vhost = ?def.vhost,
                queue = ?def.name,
                generation = generation.number,
                is_founder = generation.founder == Some(self.common.peers.me()),
                "a quorum queue that had lost its majority starts again from one replica"
            );
        }
        clustered_queue.def = def.clone();
        let Some(QuorumQueue {
            replica: Some(replica),
            leader,
            ..
        }) = &mut clustered_queue.group
        else {
            return;
        };
        replica.wake(&mut self.common.cx(def, now));
        if let Some(leader) = leader {
            leader.reconfigure(def, now);
        }
    }

    /// Answers all who wait for a queue that has been deleted, and stays only to send on its dead letters.
    pub(crate) fn close(&mut self, def: &Arc<QueueDef>, now: Now, outbox: &mut Outbox) {
        if !matches!(def.placement, Placement::Replicas { .. }) {
            return self.remove(def.queue.id, now, outbox);
        }
        self.change(def, now);
        // The relay keeps its session, by which this node knows the group's leader and voters.
        if let Some(clustered_queue) = self.all.get_mut(&def.queue.id)
            && let Some(proxy) = &mut clustered_queue.proxy
        {
            let mut out = ProxyContext {
                peers: &mut self.common.peers,
                outbox,
                pending_publishes: &mut self.pending_publishes,
                now: now.steady,
            };
            proxy.close(&def.metrics, &mut out);
        }
    }

    pub(crate) fn remove(&mut self, id: QueueId, now: Now, outbox: &mut Outbox) {
        let Some(mut clustered_queue) = self.all.remove(&id) else {
            return;
        };
        self.timers.cancel(id, &mut clustered_queue.timer);
        self.common.held_bytes -= clustered_queue.held_bytes;
        if let Some(proxy) = &mut clustered_queue.proxy {
            let peers = &mut self.common.peers;
            proxy.close(
                &clustered_queue.def.metrics,
                &mut ProxyContext {
                    peers,
                    outbox,
                    pending_publishes: &mut self.pending_publishes,
                    now: now.steady,
                },
            );
        }
        if clustered_queue.group.is_some() {
            [id, log_id(id)]
                .into_iter()
                .for_each(|id| self.common.store.drop_queue(id));
        }
    }

    /// Notes a target of the publish at hand that is not a resident of the log.
    #[inline]
    pub(crate) fn add_target(&mut self, id: QueueId) {
        let clustered_queue = self.all.get(&id);
        if clustered_queue
            .is_some_and(|clustered_queue| clustered_queue.def.settings.deleted_at.is_none())
        {
            self.targets.push(id);
        }
    }

    /// Whether a publish for a queue would be sent on at once, and not wait here in memory.
    pub(crate) fn can_proxy_now(&self, id: QueueId) -> bool {
        self.all.get(&id).is_some_and(|clustered_queue| {
            let has_session = clustered_queue
                .proxy
                .as_ref()
                .and_then(QueueProxy::server)
                .is_some();
            has_session && clustered_queue.def.settings.deleted_at.is_none()
        })
    }

    /// Relays a message to the noted targets. If there were any, the verdict must wait, and this returns the credit that
    /// need not.
    #[inline]
    pub(crate) fn publish(
        &mut self,
        pending: PendingPublish,
        meta: Meta,
        message: &[u8],
        now: Now,
    ) -> Option<u64> {
        if self.targets.is_empty() {
            return None;
        }
        let is_forwarded = matches!(pending.from.owner, Address::DeadLetters(_));
        let (pending, advanced_bytes) = self
            .pending_publishes
            .open(pending, self.targets.len() as u32);
        let message = Bytes::copy_from_slice(message);
        for id in self.targets.drain(..) {
            let Some(ClusteredQueue {
                def,
                proxy: Some(proxy),
                ..
            }) = mark_dirty(&mut self.all, &mut self.dirty, id)
            else {
                unreachable!("a queue that is no resident is relayed");
            };
            let takes_refusal = is_forwarded && def.settings.overflow == Overflow::RejectPublishDlx;
            let publish = ProxiedPublish {
                pending,
                meta,
                message: message.clone(),
                takes_refusal,
            };
            proxy.publish(
                publish,
                now.steady,
                &mut self.common.peers,
                &mut self.pending_publishes,
            );
        }
        Some(advanced_bytes)
    }

    /// Returns whether the queue has a relay to take the request.
    #[inline]
    pub(crate) fn handle_request(
        &mut self,
        from: ConsumerAddress,
        id: QueueId,
        op: QueueRequest,
    ) -> bool {
        let proxy = mark_dirty(&mut self.all, &mut self.dirty, id)
            .filter(|clustered_queue| clustered_queue.def.settings.deleted_at.is_none())
            .and_then(|clustered_queue| clustered_queue.proxy.as_mut());
        proxy
            .map(|proxy| proxy.handle_request(from, op, &mut self.common.peers))
            .is_some()
    }

    pub(crate) fn handle_batch(
        &mut self,
        from: NodeId,
        batch: PeerBatch,
        now: Now,
        outbox: &mut Outbox,
    ) {
        if let Some(clustered_queue) = mark_dirty(&mut self.all, &mut self.dirty, batch.queue) {
            let def = clustered_queue.def.clone();
            clustered_queue.handle_peer_batch(
                from,
                &batch.bytes.into(),
                &mut self.common.cx(&def, now),
                (outbox, &mut self.pending_publishes),
            );
        }
    }

    pub(crate) fn handle_peer(&mut self, node: NodeId, is_up: bool, now: Now, outbox: &mut Outbox) {
        self.common.peers.set_reachable(node, is_up);
        for (&id, clustered_queue) in &mut self.all {
            let def = clustered_queue.def.clone();
            clustered_queue.handle_peer(
                (node, is_up),
                &mut self.common.cx(&def, now),
                (outbox, &mut self.pending_publishes),
            );
            self.dirty
                .extend((!mem::replace(&mut clustered_queue.is_dirty, true)).then_some(id));
        }
    }

    pub(crate) fn set_retired(&mut self, retired: &BTreeSet<NodeId>) {
        self.common.peers.set_retired(retired);
    }

    pub(crate) fn handle_notice(&mut self, notice: Notice, now: Now) {
        if let Some(group) = self
            .mark_dirty(notice.source.id)
            .and_then(|clustered_queue| clustered_queue.group.as_mut())
        {
            group.handle_notice(notice, now);
        }
    }

    /// Passes the lead of a queue to `heir`, or without one, away from this node.
    pub(crate) fn transfer_leadership(
        &mut self,
        id: QueueId,
        transferee: Option<NodeId>,
        now: Now,
    ) {
        if let Some(ClusteredQueue {
            def,
            group: Some(group),
            ..
        }) = mark_dirty(&mut self.all, &mut self.dirty, id)
        {
            group.transfer_leadership(transferee, &mut self.common.cx(def, now));
        }
    }

    pub(crate) fn transfer_all_leaderships(&mut self, now: Now) {
        let led: Vec<_> = self
            .all
            .iter()
            .filter(|(_, clustered_queue)| clustered_queue.is_serving())
            .map(|(&id, _)| id)
            .collect();
        led.into_iter()
            .for_each(|id| self.transfer_leadership(id, None, now));
    }

    /// Notes the sites whose deadlines have come, or whose bodies have been `loaded`, for the next flush.
    pub(crate) fn wake(&mut self, loaded: &[QueueId], now: Now) {
        for _ in 0..TIMEOUTS_PER_TURN {
            let Some(id) = self.timers.due(now) else {
                break;
            };
            let clustered_queue = mark_dirty(&mut self.all, &mut self.dirty, id)
                .expect("a deleted queue has no deadline");
            self.timers.cancel(id, &mut clustered_queue.timer);
        }
        loaded
            .iter()
            .for_each(|&id| _ = self.mark_dirty(owner_of(id)));
    }

    /// Has the next flush look at a site, if the queue has one.
    #[inline]
    pub(crate) fn mark_dirty(&mut self, id: QueueId) -> Option<&mut ClusteredQueue> {
        mark_dirty(&mut self.all, &mut self.dirty, id)
    }

    /// The first half of a flush: relays, replicas and leaders do what is due, and finished publishes are answered.
    pub(crate) fn advance(&mut self, services: &mut EffectContext<D>) {
        let (store, now) = (services.store, services.context.now);
        services
            .context
            .catalog
            .roster()
            .into_iter()
            .for_each(|roster| self.set_retired(roster.retired()));
        let state = (store.synced(), store.is_congested());
        if mem::replace(&mut self.disk_waiters.1, state) != state {
            mem::take(&mut self.disk_waiters.0)
                .into_iter()
                .for_each(|id| _ = self.mark_dirty(id));
        }
        if self.common.allowance_until <= now.steady {
            (self.common.allowance_bytes, self.common.allowance_until) = (
                ALLOWANCE_PORTIONS * self.common.limits.chunk_bytes,
                now.steady + ALLOWANCE_PERIOD,
            );
        }
        for id in &self.dirty {
            let Some(clustered_queue) = self.all.get_mut(id) else {
                continue;
            };
            let def = clustered_queue.def.clone();
            clustered_queue.advance(
                &mut self.common.cx(&def, now),
                &mut self.pending_publishes,
                services,
            );
        }
        for PendingPublish {
            from,
            publish_seq,
            cost_bytes,
            accepted,
            needs_sync,
            is_target_unreachable: is_stranded,
        } in self.pending_publishes.take_finished()
        {
            if let Some(publish_seq) =
                publish_seq.filter(|_| is_stranded && matches!(from.owner, Address::DeadLetters(_)))
            {
                services.context.outbox.send_event(
                    from,
                    Event::TargetUnreachable {
                        publish_seq: publish_seq.get(),
                    },
                );
            }
            publish_seq.into_iter().for_each(|publish_seq| {
                services
                    .confirms
                    .confirm(from, publish_seq.get(), accepted, needs_sync)
            });
            if needs_sync {
                services.confirms.return_credit(from.owner, cost_bytes);
            } else {
                services
                    .confirms
                    .return_transient_credit(from.owner, cost_bytes, || None);
            }
        }
    }

    /// The second half: all that the log's queues have told guests goes to their relays.
    pub(crate) fn flush(&mut self, now: Now, outbox: &mut Outbox) {
        let peers = &mut self.common.peers;
        if let Some(events) = outbox.take_proxy_events(self.log) {
            for (to, event, payload) in events.with_payloads() {
                if let Address::Proxy { queue, .. } = to.owner
                    && let Some(clustered_queue) = mark_dirty(&mut self.all, &mut self.dirty, queue)
                {
                    clustered_queue
                        .sessions
                        .send_event(to, event, payload, peers);
                }
            }
            outbox.recycle_events(events);
        }
        let is_congested = self.disk_waiters.1.1;
        for id in self.dirty.drain(..) {
            let Some(clustered_queue) = self.all.get_mut(&id) else {
                continue;
            };
            clustered_queue.is_dirty = false;
            if clustered_queue.is_serving() {
                // A verdict is another node's credit. A classic queue that its consumers keep short
                // adds little to what waits for the disk, so its publishers need not wait.
                let must_wait = is_congested
                    && (clustered_queue.group.is_some()
                        || has_backlog(&clustered_queue.def)
                        || self.common.store.transient_room() == TransientRoom::Exhausted);
                clustered_queue.sessions.flush(
                    &clustered_queue.def.metrics,
                    must_wait,
                    now.steady,
                    peers,
                );
            }
            let replica = clustered_queue
                .group
                .as_ref()
                .and_then(|group| group.replica.as_ref());
            if clustered_queue.sessions.withholds_confirms()
                || replica.is_some_and(|replica| replica.awaits_disk())
            {
                self.disk_waiters.0.insert(id);
            }
            let held_bytes = replica.map_or(0, |replica| replica.held_bytes());
            self.common.held_bytes = self.common.held_bytes + held_bytes
                - mem::replace(&mut clustered_queue.held_bytes, held_bytes);
            let timeout = clustered_queue.next_timeout(peers);
            self.timers
                .schedule(id, &mut clustered_queue.timer, timeout);
        }
    }

    pub(crate) fn take_batches(&mut self) -> impl Iterator<Item = (NodeId, PeerBatch)> {
        self.common.peers.take_batches()
    }
}

impl<D: Disk> ReplicaResources<D> {
    fn cx<'a>(&'a mut self, def: &'a QueueDef, now: Now) -> ReplicaContext<'a, D> {
        let wanted = match &def.placement {
            Placement::Local => &[],
            Placement::Home(home) => std::slice::from_ref(home),
            Placement::Replicas { members, .. } => &members[..],
        };
        let Self {
            store,
            peers,
            random,
            allowance_bytes,
            held_bytes,
            limits,
            ..
        } = self;
        ReplicaContext {
            store,
            peers,
            wanted,
            generation: def.placement.generation(),
            now,
            random,
            rate_budget_bytes: allowance_bytes,
            held_bytes: *held_bytes,
            limits: *limits,
        }
    }
}

#[inline]
fn mark_dirty<'a>(
    all: &'a mut BTreeMap<QueueId, Box<ClusteredQueue>>,
    dirty: &mut Vec<QueueId>,
    id: QueueId,
) -> Option<&'a mut ClusteredQueue> {
    let clustered_queue = all.get_mut(&id)?;
    if !mem::replace(&mut clustered_queue.is_dirty, true) {
        dirty.push(id);
    }
    Some(clustered_queue)
}
