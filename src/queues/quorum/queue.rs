//! What one node has of one quorum queue: a proxy for its own clients, a replica if it is a member,
//! and the queue itself while that replica leads.
//!
//! Clients always go through the proxy, even on the leader's node. The proxy numbers their publishes
//! and remembers their subscriptions, and so can repeat both to the next leader. That is what hides
//! a failover from them, and the lead may move at any moment.

use std::sync::Arc;

use bytes::Bytes;

use super::leader::{ProxiedRun, QuorumLeader};
use super::{Loader, Replica, ReplicaContext, Survey, raft_log_queue_id};
use crate::base::{ClientAddress, Deadline, NodeId, Now, Seq, SteadyTime};
use crate::catalog::{Placement, QueueDef};
use crate::cluster::links::ByteChain;
use crate::message::{EventGroup, Outbox, QueueRequest};
use crate::queues::QueueContext;
use crate::queues::cluster_resources::ClusterResources;
use crate::queues::confirms::PublishOutcome;
use crate::queues::conversion::{FinishRequest, SETTLE_TIMEOUT, is_taken_while_settling};
use crate::queues::dead_letter::Notice;
use crate::queues::driver::EffectContext;
use crate::queues::engine::Stored;
use crate::queues::packed_run::PackedRun;
use crate::queues::peer_outbox::PeerOutbox;
use crate::queues::proxy::{
    ClientInput, ConfirmGate, ProxyContext, ProxySessions, ProxyTarget, QueueProxy, SessionId,
};
use crate::queues::slot::Wakeup;
use crate::queues::wire::{self, PeerMessage, ProxyRequest, ReplicaMessage};
use crate::runtime::disk::Disk;
use crate::storage::{Lsn, Recovered, Store};

/// After any input, and at its [`wakeup`](Self::wakeup), advance its proxy, and then call
/// [`advance`](Self::advance) and [`flush_sessions`](Self::flush_sessions).
pub(crate) struct QuorumQueue {
    proxy: QueueProxy,
    /// The sessions of all proxies, this node's too. They are opened only while it serves.
    sessions: ProxySessions,
    /// What is on the disk, until it has been read and this node is a member.
    unopened: Option<UnopenedReplica>,
    replica: Option<Box<Replica>>,
    /// Exists only while `replica` leads, and only for one term.
    leader: Option<Box<QuorumLeader>>,
    /// It ends with `leader`.
    handover: Option<Box<Handover>>,
    survey: Survey,
    /// What the replica held of its Raft log in memory at the last flush.
    raft_log_memory_bytes: usize,
}

struct UnopenedReplica {
    /// The members with which the group began.
    initial_members: Vec<NodeId>,
    raft_log: Loader,
    messages: Recovered,
    /// The least number for a new message, if this node founds the group.
    next_seq: Seq,
    /// The removal of an earlier replica's messages must be synced before they can come in again.
    after_sync: Option<Lsn>,
}

/// A leader whose queue is to become a classic one, and that is the group's last voter. It takes
/// only settlements from then on: the catalog may end the group at any moment.
struct Handover {
    settle_until: SteadyTime,
    /// Set once every publish has been applied, and its message copied to the store.
    finish: Option<FinishRequest>,
}

impl QuorumQueue {
    /// `messages` are what the store has of them. `first_seq` is where this boot's numbers start,
    /// both for the Raft log's records and for the proxy's publishes.
    pub(crate) fn new<D: Disk>(
        def: &QueueDef,
        messages: Recovered,
        first_seq: Seq,
        now: Now,
        store: &Store<D>,
    ) -> Self {
        let proxy = QueueProxy::new(def.queue.id, ProxyTarget::Leader, first_seq.0, now.steady);
        let sessions = ProxySessions::new(def.queue);
        Self::from_parts(def, proxy, sessions, messages, first_seq, first_seq, store)
    }

    /// If this node founds the group, its new messages are numbered above `next_seq`.
    pub(crate) fn from_parts<D: Disk>(
        def: &QueueDef,
        proxy: QueueProxy,
        sessions: ProxySessions,
        messages: Recovered,
        first_record: Seq,
        next_seq: Seq,
        store: &Store<D>,
    ) -> Self {
        let Placement::Replicas { initial, .. } = &def.placement else {
            unreachable!("only a replicated queue has a group");
        };
        let id = def.queue.id;
        let was_converted = def.conversions.has_any;
        let unopened = UnopenedReplica {
            initial_members: initial.clone(),
            raft_log: Loader::new(id, store.seqs_of(raft_log_queue_id(id)), first_record),
            messages,
            next_seq: if was_converted { next_seq } else { Seq(1) },
            after_sync: was_converted.then(|| store.request_sync()),
        };
        Self {
            proxy,
            sessions,
            unopened: Some(unopened),
            replica: None,
            leader: None,
            handover: None,
            survey: Survey::default(),
            raft_log_memory_bytes: 0,
        }
    }

    /// What a classic queue takes over. All the messages are in the store on return.
    pub(crate) fn into_parts<D: Disk>(
        mut self,
        def: &QueueDef,
        cluster: &mut ClusterResources<D>,
    ) -> (QueueProxy, ProxySessions, Stored) {
        cluster.raft_log_memory_bytes -= self.raft_log_memory_bytes;
        let metrics = &def.metrics;
        metrics.in_sync.set(0);
        metrics.is_leaderless.set(0);
        metrics.members.store(None);
        metrics.reports.store(None);
        let stored = match (self.replica.take(), self.unopened.take()) {
            (Some(replica), _) => replica.into_stored(&cluster.store),
            (None, unopened) => {
                let found = unopened.map(|it| it.messages).unwrap_or_default();
                let last = found.messages.iter().last();
                Stored {
                    maybe_delivered_below: last.map_or(Seq(0), |(seq, _)| seq.next()),
                    messages: found.messages,
                    delivery_states: found.delivery_states,
                }
            }
        };
        (self.proxy, self.sessions, stored)
    }

    pub(crate) fn proxy(&self) -> &QueueProxy {
        &self.proxy
    }

    #[inline]
    pub(crate) fn proxy_mut(&mut self) -> &mut QueueProxy {
        &mut self.proxy
    }

    /// Passes on the leader's events for a client. This node's own proxy is given them directly,
    /// which saves a copy of each message. They overtake nothing, since the shard has handled the
    /// peer batches of one flush before it begins the next.
    #[inline]
    pub(crate) fn send_to_proxy(
        &mut self,
        to: ClientAddress,
        events: EventGroup,
        context: &mut ProxyContext,
    ) {
        let Some(recipient) = self.sessions.account_for_events(to, events) else {
            return;
        };
        if recipient.session.node == context.peers.me() {
            self.proxy.handle_local_events(recipient, events, context);
        } else {
            self.sessions.send_events(recipient, events, context.peers);
        }
    }

    pub(crate) fn raft_log_memory_bytes(&self) -> usize {
        self.raft_log_memory_bytes
    }

    /// Whether this node leads the group, and is ready for clients.
    pub(crate) fn is_serving(&self) -> bool {
        self.leader.as_ref().is_some_and(|leader| leader.is_ready())
    }

    /// Takes what the proxy or the replica on `node` has sent. That may be this node.
    pub(crate) fn handle_peer_batch<D: Disk>(
        &mut self,
        def: &QueueDef,
        node: NodeId,
        batch: ByteChain,
        cluster: &mut ClusterResources<D>,
        now: Now,
        outbox: &mut Outbox,
    ) {
        // A new queue's first election may be in this very batch.
        self.open_replica(def, &mut cluster.replica_context(def, now));
        for (message, payload) in wire::peer_messages(batch) {
            match message {
                PeerMessage::ProxyRequest(number, request) => {
                    let session = SessionId { node, number };
                    self.handle_proxy_request(def, session, request, payload, now);
                }
                PeerMessage::ProxyResponse(number, response) => {
                    let session = SessionId { node, number };
                    let context = &mut cluster.proxy_context(now, outbox);
                    self.proxy
                        .handle_response(session, response, &payload, &def.metrics, context);
                }
                PeerMessage::Replica(generation, message) => {
                    // Each generation is a Raft group of its own.
                    if generation == def.placement.generation().number {
                        let context = &mut cluster.replica_context(def, now);
                        self.handle_replica_message(node, message, payload, context);
                    }
                }
            }
        }
    }

    pub(crate) fn handle_link_change<D: Disk>(
        &mut self,
        def: &QueueDef,
        node: NodeId,
        is_up: bool,
        cluster: &mut ClusterResources<D>,
        now: Now,
        outbox: &mut Outbox,
    ) {
        if !is_up {
            let channel = self.sessions.end(node);
            if let (Some(channel), Some(leader)) = (channel, &mut self.leader) {
                leader.handle_request(channel, QueueRequest::Leave, now);
            }
        }
        self.proxy
            .handle_link_change(node, is_up, &mut cluster.proxy_context(now, outbox));
        if let Some(replica) = &mut self.replica {
            replica.handle_link_change(node, is_up, &mut cluster.replica_context(def, now));
        }
    }

    pub(crate) fn handle_notice(&mut self, notice: Notice, now: Now) {
        if let Some(leader) = &mut self.leader {
            leader.handle_notice(notice, now);
        }
    }

    /// Follows a change of the queue's definition from `old` to `new`.
    pub(crate) fn reconfigure<D: Disk>(
        &mut self,
        old: &QueueDef,
        new: &QueueDef,
        cluster: &mut ClusterResources<D>,
        now: Now,
    ) {
        let generation = new.placement.generation();
        if generation.number != old.placement.generation().number && !old.is_converting() {
            tracing::warn!(
                vhost = &*new.vhost,
                queue = &*new.name,
                generation = generation.number,
                is_founder = generation.founder == Some(cluster.peers.me()),
                "a quorum queue that had lost its majority starts again from one replica"
            );
        }
        // The wanted members may have changed, which a quiescent group would not notice.
        if let Some(replica) = &mut self.replica {
            replica.wake(&mut cluster.replica_context(new, now));
        }
        if let Some(leader) = &mut self.leader {
            leader.reconfigure(new, now);
        }
    }

    /// Only the leader applies a queue's settings, so this does not wake a quiescent group.
    pub(crate) fn change_settings(&mut self, def: &QueueDef) {
        if let Some(leader) = &mut self.leader {
            leader.change_settings(def);
        }
    }

    /// Passes the lead to `transferee`. Without one, passes it to any other member if it is here.
    pub(crate) fn transfer_leadership<D: Disk>(
        &mut self,
        transferee: Option<NodeId>,
        context: &mut ReplicaContext<D>,
    ) {
        let Some(replica) = &mut self.replica else {
            return;
        };
        if let Some(leader) = &mut self.leader
            && replica.established_term() == Some(leader.term())
        {
            // Nothing can be proposed during the transfer, and an ack that is left behind would
            // have its message delivered again.
            leader.propose_all(replica, context);
        } else if transferee.is_none() {
            return;
        }
        replica.transfer_leadership(transferee, context);
    }

    /// Does all that is due for the replica and the leader, and updates the queue's metrics.
    pub(crate) fn advance<D: Disk>(
        &mut self,
        def: &Arc<QueueDef>,
        cluster: &mut ClusterResources<D>,
        effect_context: &mut EffectContext,
    ) {
        let context = &mut cluster.replica_context(def, effect_context.shard.now);
        self.open_replica(def, context);
        self.advance_replica(def, context, effect_context);
        let replica = self.replica.as_deref_mut();
        if let Some(transferee) = replica.and_then(Replica::take_wanted_transferee) {
            self.transfer_leadership(Some(transferee), context);
            self.advance_replica(def, context, effect_context);
        }

        if def.is_converting() {
            self.advance_handover(def, context.store, &mut effect_context.shard);
        } else {
            self.handover = None;
        }

        let server = if self.is_serving() {
            Some(context.peers.me())
        } else {
            self.proxy.serving_node()
        };
        self.report_replica(def, server, context);
        let has_leader = server.is_some();
        let replica = self.replica.as_deref();
        if let Some(command) = self.survey.advance(def, has_leader, replica, context) {
            effect_context.shard.submit(command);
        }
        cluster.report_availability(def, server);
    }

    /// Opens the sessions that proxies have asked for, and sends them their confirms and the
    /// queue's counts. It also accounts for the replica's memory.
    pub(crate) fn flush_sessions<D: Disk>(
        &mut self,
        def: &QueueDef,
        is_congested: bool,
        cluster: &mut ClusterResources<D>,
        now: SteadyTime,
    ) {
        if self.is_serving() {
            let gate = if is_congested {
                ConfirmGate::Withhold
            } else {
                ConfirmGate::Send
            };
            self.sessions
                .flush(&def.metrics, gate, now, &mut cluster.peers);
        }
        cluster.raft_log_memory_bytes -= self.raft_log_memory_bytes;
        self.raft_log_memory_bytes = self.replica.as_deref().map_or(0, Replica::held_bytes);
        cluster.raft_log_memory_bytes += self.raft_log_memory_bytes;
    }

    pub(crate) fn wakeup(&self, peers: &PeerOutbox, now: SteadyTime) -> Wakeup {
        let mut wakeup = Wakeup {
            deadline: Deadline::steady(self.proxy.next_timeout(peers)),
            // Confirms are left unsent only while the store is congested.
            awaits_disk: self.sessions.has_unsent_confirms(),
        };
        wakeup.add_deadline(Deadline::steady(self.sessions.next_timeout()));
        wakeup.add_deadline(Deadline::steady(self.survey.next_timeout()));
        if let Some(replica) = &self.replica {
            wakeup.add_deadline(Deadline::steady(replica.next_timeout()));
            wakeup.awaits_disk |= replica.awaits_disk();
        }
        if let Some(leader) = &self.leader {
            wakeup.add_deadline(leader.next_timeout());
        }
        if let Some(unopened) = &self.unopened {
            wakeup.awaits_disk |= unopened.after_sync.is_some();
        }
        if let Some(handover) = &self.handover {
            let settle_until = Some(handover.settle_until).filter(|&time| now < time);
            wakeup.add_deadline(Deadline::steady(settle_until));
            if let Some(finish) = &handover.finish {
                finish.add_to(&mut wakeup);
            }
        }
        wakeup
    }

    /// Discards the messages and the Raft log of a queue that the catalog no longer has.
    pub(crate) fn discard<D: Disk>(&mut self, def: &QueueDef, cluster: &mut ClusterResources<D>) {
        cluster.raft_log_memory_bytes -= std::mem::take(&mut self.raft_log_memory_bytes);
        cluster.store.drop_queue(def.queue.id);
        cluster.store.drop_queue(raft_log_queue_id(def.queue.id));
    }

    pub(crate) fn check_invariants(&self) {
        self.proxy.check_invariants();
        if let Some(replica) = &self.replica {
            replica.check_invariants();
        }
        if let Some(leader) = &self.leader {
            leader.queue().check_invariants();
            assert_eq!(
                self.replica.as_deref().and_then(Replica::established_term),
                Some(leader.term()),
                "a queue is served without the lead"
            );
        }
    }

    /// Starts the replica, if this node is to have one and its Raft log has been read.
    fn open_replica<D: Disk>(&mut self, def: &QueueDef, context: &mut ReplicaContext<D>) {
        let Some(unopened) = &mut self.unopened else {
            return;
        };
        unopened
            .after_sync
            .take_if(|lsn| *lsn <= context.store.synced());
        let me = context.peers.me();
        // A former member needs its replica until the group has removed it.
        let has_data = !unopened.raft_log.is_empty() || !unopened.messages.messages.is_empty();
        let is_member = unopened.initial_members.contains(&me) || context.wanted.contains(&me);
        if !has_data && !is_member {
            return;
        }
        let is_loaded = unopened.after_sync.is_none() && unopened.raft_log.advance(context.store);
        if is_loaded && let Some(unopened) = self.unopened.take() {
            let replica = Replica::new(
                def.queue.id,
                unopened.raft_log,
                unopened.messages,
                &unopened.initial_members,
                unopened.next_seq,
                context,
            );
            self.replica = Some(Box::new(replica));
        }
    }

    #[inline]
    fn handle_proxy_request(
        &mut self,
        def: &QueueDef,
        session: SessionId,
        request: ProxyRequest,
        payload: Bytes,
        now: Now,
    ) {
        if self.handover.is_some() && !is_taken_while_settling(request) {
            return;
        }
        // A request for a session is remembered even by a follower, in case it comes to lead.
        let Some(input) = self.sessions.handle_request(session, request, now.steady) else {
            return;
        };
        let (Some(replica), Some(leader)) = (&self.replica, &mut self.leader) else {
            return;
        };
        match input {
            ClientInput::Request { from, request } => leader.handle_request(from, request, now),
            ClientInput::Publish { header, .. } => {
                let mut run = ProxiedRun {
                    node: session.node,
                    header,
                    messages: PackedRun::from_bytes(payload),
                    applied_count: 0,
                };
                // The proxy may repeat publishes that were committed, perhaps by an earlier leader.
                for number in (header.first_number..).take(run.messages.count()) {
                    let applied = replica.state().outcome_if_applied(run.node, number);
                    let Some(outcome) = applied.map(PublishOutcome::from_accepted) else {
                        break;
                    };
                    self.sessions
                        .buffer_confirms(run.node, number..number + 1, outcome);
                    run.applied_count += 1;
                }
                leader.publish(def, run, now);
            }
        }
    }

    fn handle_replica_message<D: Disk>(
        &mut self,
        from: NodeId,
        message: ReplicaMessage,
        payload: Bytes,
        context: &mut ReplicaContext<D>,
    ) {
        if let ReplicaMessage::Report = message {
            self.survey
                .handle_report(wire::decode(&payload), context.now.steady);
        } else if let Some(replica) = &mut self.replica {
            replica.handle_message(from, message, payload, context);
        }
    }

    /// Lets the replica and the leader feed each other until neither has more to do: applied
    /// entries make effects, and effects make proposals.
    fn advance_replica<D: Disk>(
        &mut self,
        def: &Arc<QueueDef>,
        context: &mut ReplicaContext<D>,
        effect_context: &mut EffectContext,
    ) {
        let Some(replica) = &mut self.replica else {
            return;
        };
        let now = context.now;
        let mut applied_changes = Vec::new();
        loop {
            replica.advance(&mut applied_changes, context);
            if let Some(command) = replica.take_repair_command(def) {
                effect_context.shard.submit(command);
            }

            let term = replica.established_term();
            if self.leader.as_deref().map(QuorumLeader::term) != term {
                // A new leader starts from the replica's state, which has all that was applied.
                // It knows no consumers, so every proxy must start afresh.
                self.leader =
                    term.map(|term| Box::new(QuorumLeader::new(term, def, replica.state(), now)));
                self.sessions.close_all(context.peers);
                self.handover = None;
                applied_changes.clear();
            }
            let Some(leader) = &mut self.leader else {
                return;
            };

            for applied in applied_changes.drain(..) {
                leader.handle_applied(applied, &mut self.sessions, now);
            }
            leader.advance(def, replica.state(), context.store, effect_context);
            leader.drop_lost(def, replica.lost_messages(), now);
            leader.propose_due(replica, context);
            if !replica.has_work() {
                return;
            }
        }
    }

    /// A new leader that is the last voter begins this before it opens any session. So it takes no
    /// publish after an earlier leader has asked the catalog to finish the conversion.
    fn advance_handover<D: Disk>(
        &mut self,
        def: &QueueDef,
        store: &Store<D>,
        context: &mut QueueContext,
    ) {
        let (Some(replica), Some(leader)) = (&mut self.replica, &mut self.leader) else {
            return;
        };
        let members = replica.members();
        let is_alone = members
            .all_voters()
            .eq(def.placement.nodes().iter().copied())
            && members.learners.is_empty()
            && !members.is_joint();
        if !is_alone && self.handover.is_none() {
            return;
        }
        let now = context.now.steady;
        leader.hold_deliveries();
        let handover = self.handover.get_or_insert_with(|| {
            Box::new(Handover {
                settle_until: now + SETTLE_TIMEOUT,
                finish: None,
            })
        });
        let is_settled = handover.settle_until <= now || !leader.queue().has_unacked();
        if handover.finish.is_none() && is_settled && leader.is_at_rest() {
            replica.copy_all_to_store(store);
            handover.finish = Some(FinishRequest::new(store));
        }
        if let Some(finish) = &mut handover.finish {
            finish.advance(def, store, context);
        }
    }

    fn report_replica<D: Disk>(
        &self,
        def: &QueueDef,
        server: Option<NodeId>,
        context: &ReplicaContext<D>,
    ) {
        let metrics = &def.metrics;
        let Some(replica) = &self.replica else {
            metrics.in_sync.set(0);
            return;
        };
        metrics.in_sync.set(replica.in_sync_count(context) as u64);
        replica.report_progress(metrics.raft.get_or_init(Box::default));

        // A leader on another node reports the members itself. This replica may be behind it.
        let is_served_elsewhere = server.is_some_and(|node| node != context.peers.me());
        let members = replica.members();
        if is_served_elsewhere || members.voters.is_empty() {
            return;
        }
        if metrics.members.load().as_deref() != Some(members) {
            metrics.members.store(Some(Arc::new(members.clone())));
        }
    }
}
