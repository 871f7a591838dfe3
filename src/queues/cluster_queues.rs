//! What a cluster adds to one log: a site for each of its queues, and the parcels that those trade with other nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::classic::EffectContext;
use super::clustered_queue::ClusteredQueue;
use super::dead_letter::{DeadLetterPublisher, Notice};
use super::peer_outbox::PeerOutbox;
use super::pending_confirms::has_backlog;
use super::proxy::{
    PendingPublish, PendingPublishes, ProxiedPublish, ProxyContext, ProxySessions, QueueProxy,
    RemoteConsumerShard,
};
use super::quorum::{Loader, QuorumQueue, ReplicaContext, ReplicaLimits, log_id, owner_of};
use crate::base::{
    ConsumerAddress, Deadline, LogId, NodeId, Now, QueueId, Seq, SteadyTime, TimerHandle, Timers,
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

pub struct ClusterQueues<D: Disk> {
    log: LogId,
    all: BTreeMap<QueueId, Box<ClusteredQueue>>,
    touched: Vec<QueueId>,
    /// Those that wait for a sync or for the disk to catch up, and how the store stood when they were last woken.
    disk_waiters: (BTreeSet<QueueId>, (Lsn, bool)),
    timers: Timers<QueueId>,
    joins: PendingPublishes,
    guests: RemoteConsumerShard,
    /// Where the numbers of this boot start.
    first_seq: Seq,
    common: ReplicaResources<D>,
    /// The relayed targets of the publish at hand.
    targets: Vec<QueueId>,
}

/// What the replicas of one log share.
struct ReplicaResources<D: Disk> {
    store: Store<D>,
    network: PeerOutbox,
    random: fastrand::Rng,
    limits: ReplicaLimits,
    held_bytes: usize,
    allowance_bytes: usize,
    allowance_until: SteadyTime,
}

impl<D: Disk> ClusterQueues<D> {
    /// `seed` spreads the elections.
    pub fn new(
        me: NodeId,
        (log, guests): (LogId, RemoteConsumerShard),
        store: Store<D>,
        first_seq: Seq,
        limits: ReplicaLimits,
        seed: u64,
    ) -> Self {
        let (network, random) = (PeerOutbox::new(me), fastrand::Rng::with_seed(seed));
        Self {
            log,
            all: BTreeMap::new(),
            touched: Vec::new(),
            disk_waiters: Default::default(),
            timers: Timers::default(),
            joins: PendingPublishes::default(),
            guests,
            first_seq,
            common: ReplicaResources {
                store,
                network,
                random,
                limits,
                held_bytes: 0,
                allowance_bytes: 0,
                allowance_until: SteadyTime(0),
            },
            targets: Vec::new(),
        }
    }

    pub fn log(&self) -> LogId {
        self.log
    }

    pub fn check_invariants(&self) {
        let held_bytes: usize = self.all.values().map(|site| site.held_bytes).sum();
        assert_eq!(
            self.common.held_bytes, held_bytes,
            "the replicas' memory is miscounted"
        );
        for site in self.all.values() {
            if let Some(relay) = &site.relay {
                relay.check_invariants();
            }
            if let Some(group) = &site.group {
                group.check_invariants();
            }
        }
    }

    pub fn next_timeout(&self) -> Deadline {
        self.timers.next()
    }

    /// Returns whether the queue lives here as on a lone node. If not, `found` gives what the store has under an id.
    pub fn add(
        &mut self,
        def: Arc<QueueDef>,
        mut found: impl FnMut(QueueId) -> Recovered,
        now: Now,
    ) -> bool {
        let id = def.queue.id;
        let relay = |home| Some(QueueProxy::new(id, home, self.first_seq.0, now.steady));
        let (relay, group) = match &def.placement {
            Placement::Local => return true,
            // A deleted classic queue drains at its home, and no other node has anything to ask it.
            Placement::Home(home) if def.settings.deleted_at.is_some() => {
                return *home == self.common.network.me();
            }
            Placement::Home(home) if *home == self.common.network.me() => (None, None),
            Placement::Home(home) => (relay(Some(*home)), None),
            Placement::Replicas { initial, .. } => {
                let loader = Loader::new(id, &found(log_id(id)), self.first_seq);
                (
                    relay(None),
                    Some(QuorumQueue::new(initial.clone(), loader, found(id))),
                )
            }
        };
        let (is_resident, sessions, timer) = (
            relay.is_none(),
            ProxySessions::new(id, self.guests),
            TimerHandle::default(),
        );
        self.all.insert(
            id,
            ClusteredQueue {
                def,
                relay,
                sessions,
                group,
                is_touched: false,
                timer,
                held_bytes: 0,
            }
            .into(),
        );
        self.mark_dirty(id);
        is_resident
    }

    pub fn change(&mut self, def: &Arc<QueueDef>, now: Now) {
        let Some(site) = mark_dirty(&mut self.all, &mut self.touched, def.queue.id) else {
            return;
        };
        let generation = def.placement.generation();
        if generation.number != site.def.placement.generation().number {
            tracing::warn!(
                vhost = ?def.vhost,
                queue = ?def.name,
                generation = generation.number,
                is_founder = generation.founder == Some(self.common.network.me()),
                "a quorum queue that had lost its majority starts again from one replica"
            );
        }
        site.def = def.clone();
        let Some(QuorumQueue {
            replica: Some(replica),
            leader,
            ..
        }) = &mut site.group
        else {
            return;
        };
        replica.wake(&mut self.common.around(def, now));
        if let Some(leader) = leader {
            leader.reconfigure(def, now);
        }
    }

    /// Answers all who wait for a queue that has been deleted, and stays only to send on its dead letters.
    pub fn close(&mut self, def: &Arc<QueueDef>, now: Now, outbox: &mut Outbox) {
        if !matches!(def.placement, Placement::Replicas { .. }) {
            return self.remove(def.queue.id, now, outbox);
        }
        self.change(def, now);
        // The relay keeps its session, by which this node knows the group's leader and voters.
        if let Some(site) = self.all.get_mut(&def.queue.id)
            && let Some(relay) = &mut site.relay
        {
            let mut out = ProxyContext {
                peers: &mut self.common.network,
                outbox,
                pending_publishes: &mut self.joins,
                now: now.steady,
            };
            relay.close(&def.meters, &mut out);
        }
    }

    pub fn remove(&mut self, id: QueueId, now: Now, outbox: &mut Outbox) {
        let Some(mut site) = self.all.remove(&id) else {
            return;
        };
        self.timers.cancel(id, &mut site.timer);
        self.common.held_bytes -= site.held_bytes;
        if let Some(relay) = &mut site.relay {
            let network = &mut self.common.network;
            relay.close(
                &site.def.meters,
                &mut ProxyContext {
                    peers: network,
                    outbox,
                    pending_publishes: &mut self.joins,
                    now: now.steady,
                },
            );
        }
        if site.group.is_some() {
            [id, log_id(id)]
                .into_iter()
                .for_each(|id| self.common.store.drop_queue(id));
        }
    }

    /// Notes a target of the publish at hand that is not a resident of the log.
    #[inline]
    pub fn add_target(&mut self, id: QueueId) {
        let site = self.all.get(&id);
        if site.is_some_and(|site| site.def.settings.deleted_at.is_none()) {
            self.targets.push(id);
        }
    }

    /// Whether a publish for a queue would be sent on at once, and not wait here in memory.
    pub fn can_relay_now(&self, id: QueueId) -> bool {
        self.all.get(&id).is_some_and(|site| {
            let has_session = site.relay.as_ref().and_then(QueueProxy::server).is_some();
            has_session && site.def.settings.deleted_at.is_none()
        })
    }

    /// Relays a message to the noted targets. If there were any, the verdict must wait, and this returns the credit that
    /// need not.
    #[inline]
    pub fn publish(
        &mut self,
        join: PendingPublish,
        meta: Meta,
        message: &[u8],
        now: Now,
    ) -> Option<u64> {
        if self.targets.is_empty() {
            return None;
        }
        let is_forwarded = join.from.connection.serial == DeadLetterPublisher::SERIAL;
        let (join, advanced_bytes) = self.joins.open(join, self.targets.len() as u32);
        let message = Bytes::copy_from_slice(message);
        for id in self.targets.drain(..) {
            let Some(ClusteredQueue {
                def,
                relay: Some(relay),
                ..
            }) = mark_dirty(&mut self.all, &mut self.touched, id)
            else {
                unreachable!("a queue that is no resident is relayed");
            };
            let takes_refusal = is_forwarded && def.settings.overflow == Overflow::RejectPublishDlx;
            let publish = ProxiedPublish {
                pending: join,
                meta,
                message: message.clone(),
                takes_refusal,
            };
            relay.publish(
                publish,
                now.steady,
                &mut self.common.network,
                &mut self.joins,
            );
        }
        Some(advanced_bytes)
    }

    /// Returns whether the queue has a relay to take the request.
    #[inline]
    pub fn handle_request(&mut self, from: ConsumerAddress, id: QueueId, op: QueueRequest) -> bool {
        let relay = mark_dirty(&mut self.all, &mut self.touched, id)
            .filter(|site| site.def.settings.deleted_at.is_none())
            .and_then(|site| site.relay.as_mut());
        relay
            .map(|relay| relay.handle_request(from, op, &mut self.common.network))
            .is_some()
    }

    pub fn handle_parcel(
        &mut self,
        from: NodeId,
        parcel: PeerBatch,
        now: Now,
        outbox: &mut Outbox,
    ) {
        if let Some(site) = mark_dirty(&mut self.all, &mut self.touched, parcel.queue) {
            let def = site.def.clone();
            site.handle_peer_batch(
                from,
                &parcel.bytes.into(),
                &mut self.common.around(&def, now),
                (outbox, &mut self.joins),
            );
        }
    }

    pub fn handle_peer(&mut self, node: NodeId, is_up: bool, now: Now, outbox: &mut Outbox) {
        self.common.network.set_reachable(node, is_up);
        for (&id, site) in &mut self.all {
            let def = site.def.clone();
            site.handle_peer(
                (node, is_up),
                &mut self.common.around(&def, now),
                (outbox, &mut self.joins),
            );
            self.touched
                .extend((!mem::replace(&mut site.is_touched, true)).then_some(id));
        }
    }

    pub fn set_retired(&mut self, retired: &BTreeSet<NodeId>) {
        self.common.network.set_retired(retired);
    }

    pub fn handle_notice(&mut self, notice: Notice, now: Now) {
        if let Some(group) = self
            .mark_dirty(notice.source.id)
            .and_then(|site| site.group.as_mut())
        {
            group.handle_notice(notice, now);
        }
    }

    /// Passes the lead of a queue to `heir`, or without one, away from this node.
    pub fn transfer_leadership(&mut self, id: QueueId, heir: Option<NodeId>, now: Now) {
        if let Some(ClusteredQueue {
            def,
            group: Some(group),
            ..
        }) = mark_dirty(&mut self.all, &mut self.touched, id)
        {
            group.transfer_leadership(heir, &mut self.common.around(def, now));
        }
    }

    pub fn transfer_all_leaderships(&mut self, now: Now) {
        let led: Vec<_> = self
            .all
            .iter()
            .filter(|(_, site)| site.is_serving())
            .map(|(&id, _)| id)
            .collect();
        led.into_iter()
            .for_each(|id| self.transfer_leadership(id, None, now));
    }

    /// Notes the sites whose deadlines have come, or whose bodies have been `loaded`, for the next flush.
    pub fn wake(&mut self, loaded: &[QueueId], now: Now) {
        for _ in 0..TIMEOUTS_PER_TURN {
            let Some(id) = self.timers.due(now) else {
                break;
            };
            let site = mark_dirty(&mut self.all, &mut self.touched, id)
                .expect("a deleted queue has no deadline");
            self.timers.cancel(id, &mut site.timer);
        }
        loaded
            .iter()
            .for_each(|&id| _ = self.mark_dirty(owner_of(id)));
    }

    /// Has the next flush look at a site, if the queue has one.
    #[inline]
    pub fn mark_dirty(&mut self, id: QueueId) -> Option<&mut ClusteredQueue> {
        mark_dirty(&mut self.all, &mut self.touched, id)
    }

    /// The first half of a flush: relays, replicas and leaders do what is due, and finished publishes are answered.
    pub fn advance(&mut self, services: &mut EffectContext<D>) {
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
        for id in &self.touched {
            let Some(site) = self.all.get_mut(id) else {
                continue;
            };
            let def = site.def.clone();
            site.advance(
                &mut self.common.around(&def, now),
                &mut self.joins,
                services,
            );
        }
        for PendingPublish {
            from,
            publish_seq: receipt,
            cost_bytes,
            accepted,
            needs_sync,
            is_target_unreachable: is_stranded,
        } in self.joins.take_finished()
        {
            if let Some(receipt) = receipt
                .filter(|_| is_stranded && from.connection.serial == DeadLetterPublisher::SERIAL)
            {
                services.context.outbox.send_event(
                    from,
                    Event::TargetUnreachable {
                        receipt: receipt.get(),
                    },
                );
            }
            receipt.into_iter().for_each(|receipt| {
                services
                    .answers
                    .confirm(from, receipt.get(), accepted, needs_sync)
            });
            if needs_sync {
                services.answers.return_credit(from.connection, cost_bytes);
            } else {
                services
                    .answers
                    .return_transient_credit(from.connection, cost_bytes, || None);
            }
        }
    }

    /// The second half: all that the log's queues have told guests goes to their relays.
    pub fn flush(&mut self, now: Now, outbox: &mut Outbox) {
        let network = &mut self.common.network;
        if let Some(events) = outbox.take_events_for(self.guests.0) {
            for (to, event, payload) in events.with_payloads() {
                if let Some(site) = mark_dirty(
                    &mut self.all,
                    &mut self.touched,
                    QueueId(to.connection.serial),
                ) {
                    site.sessions.send_event(to, event, payload, network);
                }
            }
            outbox.recycle_events(events);
        }
        let is_congested = self.disk_waiters.1.1;
        for id in self.touched.drain(..) {
            let Some(site) = self.all.get_mut(&id) else {
                continue;
            };
            site.is_touched = false;
            if site.is_serving() {
                // A verdict is another node's credit. A classic queue that its consumers keep short
                // adds little to what waits for the disk, so its publishers need not wait.
                let must_wait = is_congested
                    && (site.group.is_some()
                        || has_backlog(&site.def)
                        || self.common.store.transient_room() == TransientRoom::Exhausted);
                site.sessions
                    .flush(&site.def.meters, must_wait, now.steady, network);
            }
            let replica = site.group.as_ref().and_then(|group| group.replica.as_ref());
            if site.sessions.withholds_confirms()
                || replica.is_some_and(|replica| replica.awaits_disk())
            {
                self.disk_waiters.0.insert(id);
            }
            let held_bytes = replica.map_or(0, |replica| replica.held_bytes());
            self.common.held_bytes = self.common.held_bytes + held_bytes
                - mem::replace(&mut site.held_bytes, held_bytes);
            let timeout = site.next_timeout(network);
            self.timers.schedule(id, &mut site.timer, timeout);
        }
    }

    pub fn take_parcels(&mut self) -> impl Iterator<Item = (NodeId, PeerBatch)> {
        self.common.network.take_batches()
    }
}

impl<D: Disk> ReplicaResources<D> {
    fn around<'a>(&'a mut self, def: &'a QueueDef, now: Now) -> ReplicaContext<'a, D> {
        let wanted = match &def.placement {
            Placement::Local => &[],
            Placement::Home(home) => std::slice::from_ref(home),
            Placement::Replicas { members, .. } => &members[..],
        };
        let Self {
            store,
            network,
            random,
            allowance_bytes,
            held_bytes,
            limits,
            ..
        } = self;
        ReplicaContext {
            store,
            peers: network,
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
    touched: &mut Vec<QueueId>,
    id: QueueId,
) -> Option<&'a mut ClusteredQueue> {
    let site = all.get_mut(&id)?;
    if !mem::replace(&mut site.is_touched, true) {
        touched.push(id);
    }
    Some(site)
}
