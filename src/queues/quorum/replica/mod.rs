//! One member of a quorum queue's Raft group. It drives the `raft` crate: saves what that wants saved, sends nothing
//! that promises more than is synced, and applies what is committed. An idle group stops ticking.

mod body_repair;
mod flow;
mod forgotten;
mod generations;
mod log_repair;

use std::collections::VecDeque;

use bytes::Bytes;
use protobuf::Message as _;
use raft::eraftpb::{Entry, EntryType, Message, MessageType};
use raft::{ProgressState, RawNode, StateRole};

pub use self::body_repair::BodyMessage;
use self::body_repair::BodyRepair;
use self::flow::CommitWatch;
use self::log_repair::LogRepair;
use super::checkpoints::Checkpoints;
use super::membership::{self, Reconciler, Step};
use super::raft_log::{RaftLog, snapshot_of};
use super::replica_state::{SnapshotIndex, SnapshotMeta};
use super::snapshot_sender::SnapshotSender;
use super::ticker::{ELECTION_TICKS, MAX_ELECTION_TICKS, Ticker};
use super::{Applied, Loader, ReplicaContext, ReplicaState};
use crate::base::{NodeId, QueueId, Seq, SteadyTime};
use crate::message::GroupMembers;
use crate::queues::wire::{self, PeerMessage, ReplicaMessage};
use crate::runtime::disk::Disk;
use crate::storage::{Lsn, Recovered, Store};

/// Feed it with [`handle_note`](Self::handle_note), [`handle_peer`](Self::handle_peer) and [`propose`](Self::propose),
/// and then call [`advance`](Self::advance). Call that also at [`next_timeout`](Self::next_timeout), when the catalog
/// changes the queue, and when the store has synced while [`awaits_disk`](Self::awaits_disk).
pub(crate) struct Replica {
    queue: QueueId,
    node: RawNode<RaftLog>,
    state: ReplicaState,
    /// Each `Ready` that waits for the disk: its number, and the messages that may go afterwards.
    unsynced: VecDeque<(Lsn, u64, Vec<Message>)>,
    /// Covers the current term and vote, and what the replica is known to have acknowledged.
    vote_lsn: Lsn,
    checkpoints: Checkpoints,
    /// Nothing happens until this is synced. A message that was removed must be gone from the disk before it can return.
    pause: Option<(Lsn, AfterSync)>,
    snapshot_sender: SnapshotSender,
    /// Where the snapshot that is coming in has got to.
    wanted_from: Option<Seq>,
    ticker: Ticker,
    reconciler: Reconciler,
    commit_watch: CommitWatch,
    /// The latest generation that this replica has seen at work while it was itself of an earlier one.
    heard_generation: u64,
    body_repair: BodyRepair,
    /// While the Raft log that was read from the disk is damaged.
    log_repair: Option<Box<LogRepair>>,
}

/// What a replica does when its pause ends.
enum AfterSync {
    Resume,
    /// Shows Raft a snapshot whose messages are in the store.
    Install {
        message: Box<Message>,
        snapshot_meta: Box<SnapshotMeta>,
    },
    Found {
        generation: u64,
    },
}

impl Replica {
    /// One of the queue's `initial` members starts as a voter. Any other waits for a snapshot.
    pub(crate) fn new<D: Disk>(
        queue: QueueId,
        (loader, found): (Loader, Recovered),
        initial: &[NodeId],
        cx: &mut ReplicaContext<D>,
    ) -> Self {
        let me = cx.peers.me();
        let is_founder = loader.is_empty() && initial.first() == Some(&me);
        let has_damage = loader.has_damage();
        let mut log = loader.finish(match initial.contains(&me) {
            // The damaged record may be its only checkpoint.
            _ if has_damage => SnapshotMeta::empty(cx.generation.number),
            true => SnapshotMeta::founding(
                initial,
                found
                    .messages
                    .iter()
                    .last()
                    .map_or(Seq(1), |(seq, _)| seq.next()),
            ),
            false => SnapshotMeta::default(),
        });
        let log_repair = log.take_entries_after_damage().map(|entries| {
            tracing::error!(
                queue_id = queue.0,
                "a replica's Raft log is damaged: it waits to hear from every other replica of its queue"
            );
            Box::new(LogRepair::new(entries, cx.now.steady))
        });
        let ticker = Ticker::new(log.snapshot_meta().term, cx.random);
        let mut replica = Self {
            queue,
            state: ReplicaState::new(queue, log.snapshot_meta().clone(), found),
            node: raft_node(me, log),
            unsynced: VecDeque::new(),
            vote_lsn: Lsn::default(),
            checkpoints: Checkpoints::default(),
            pause: None,
            snapshot_sender: SnapshotSender::default(),
            wanted_from: None,
            ticker,
            reconciler: Reconciler::default(),
            commit_watch: CommitWatch::default(),
            heard_generation: 0,
            body_repair: BodyRepair::default(),
            log_repair,
        };
        replica.wake(cx);
        let is_sole_voter = replica.members().all_voters().eq([me]);
        if (is_founder || is_sole_voter)
            && !replica.is_fenced(cx)
            && !replica.has_forgotten_entries()
        {
            _ = replica.node.campaign();
        }
        replica
    }

    pub(crate) fn state(&self) -> &ReplicaState {
        &self.state
    }

    /// As this replica has applied them. One that has nothing yet knows of none.
    pub(crate) fn members(&self) -> &GroupMembers {
        &self.state.meta.members
    }

    /// The term in which this replica leads, once it has applied all that earlier leaders committed.
    pub(crate) fn serving_term(&self) -> Option<u64> {
        Some(self.node.raft.term).filter(|&term| self.leads() && self.state.meta.term == term)
    }

    /// How many entries are on their way to being applied, or `None` while nothing may be proposed.
    pub(crate) fn proposals_under_way(&self) -> Option<u64> {
        let raft = &self.node.raft;
        (self.leads() && raft.lead_transferee.is_none())
            .then(|| raft.raft_log.last_index() - raft.raft_log.applied)
    }

    pub(crate) fn propose<D: Disk>(&mut self, mut entry: Vec<u8>, cx: &mut ReplicaContext<D>) {
        // It is held until the next checkpoint, and accounted for by its length.
        entry.shrink_to(2 * entry.len());
        self.node
            .propose(Vec::new(), entry)
            .expect("a leader that is not handing over takes proposals");
        self.wake(cx);
    }

    /// Passes the lead to `heir`, or to whoever is best placed.
    pub(crate) fn transfer_leadership<D: Disk>(
        &mut self,
        transferee: Option<NodeId>,
        cx: &mut ReplicaContext<D>,
    ) {
        let best = || membership::transferee(&self.node.raft, self.members(), cx.wanted, cx.peers);
        if let Some(transferee) = transferee.or_else(best).filter(|_| self.pause.is_none()) {
            self.node.transfer_leader(transferee.0);
            self.wake(cx);
        }
    }

    /// At the leader, how many of the wanted members vote, have caught up and have no damage. Operators
    /// stop a node on the strength of this, so it must never count a replica that cannot help elect a leader.
    pub(crate) fn in_sync_count<D: Disk>(&self, cx: &ReplicaContext<D>) -> usize {
        // A joint configuration also needs a majority of the outgoing voters, who may have none to spare.
        if !self.leads() || self.members().is_joint() {
            return 0;
        }
        let raft = &self.node.raft;
        let change_index = self.checkpoints.last_change_of_members();
        let mut in_sync_count: usize = 0;
        let mut unwanted_count = 0;
        for node in self.members().all_voters() {
            // A replica goes by the old voters until it knows that their change is committed.
            let knows_voters = membership::knows_commit(raft, node, change_index);
            let is_near = membership::is_near(raft, node, cx.peers);
            if !cx.wanted.contains(&node) {
                unwanted_count += 1;
            } else if knows_voters && is_near && !self.has_damage(node, cx) {
                in_sync_count += 1;
            }
        }
        // A voter that has yet to be removed still raises the majority.
        in_sync_count.saturating_sub(unwanted_count)
    }

    pub(crate) fn check_invariants(&self) {
        let raft_log = &self.node.raft.raft_log;
        let checkpoint = self.node.store().snapshot_meta().index;
        let applied = self.state.meta.index;
        assert!(
            checkpoint <= applied,
            "a checkpoint covers entries that are not applied"
        );
        assert!(
            applied <= raft_log.committed,
            "an entry was applied before it was committed"
        );
        assert!(
            raft_log.committed <= raft_log.last_index(),
            "a committed entry is missing"
        );
    }

    pub(crate) fn held_bytes(&self) -> usize {
        self.node.store().held_bytes()
    }

    pub(crate) fn awaits_disk(&self) -> bool {
        !self.unsynced.is_empty() || self.checkpoints.await_disk() || self.pause.is_some()
    }

    pub(crate) fn next_timeout(&self) -> Option<SteadyTime> {
        let next_poll = self.log_repair.as_ref().map(|repair| repair.next_timeout());
        let of_raft = self.ticker.next_tick().into_iter().chain(next_poll);
        let of_raft = of_raft.filter(|_| self.pause.is_none());
        of_raft.chain(self.body_repair.next_timeout()).min()
    }

    pub(crate) fn has_work(&self) -> bool {
        self.pause.is_none() && self.node.has_ready()
    }

    pub(crate) fn wake<D: Disk>(&mut self, cx: &mut ReplicaContext<D>) {
        self.ticker.wake(cx);
    }

    pub(crate) fn handle_peer<D: Disk>(
        &mut self,
        node: NodeId,
        is_up: bool,
        cx: &mut ReplicaContext<D>,
    ) {
        self.wake(cx);
        if !is_up {
            self.commit_watch.note_lost_link();
            self.node.report_unreachable(node.0);
            if self.node.raft.leader_id == node.0 {
                self.node.raft.election_elapsed = ELECTION_TICKS;
            }
        }
    }

    /// The note must have been sent in the catalog's current generation.
    pub(crate) fn handle_message<D: Disk>(
        &mut self,
        from: NodeId,
        note: ReplicaMessage,
        payload: Bytes,
        cx: &mut ReplicaContext<D>,
    ) {
        // Repairs promise nothing to Raft, so they go on whatever state the replica is in.
        match note {
            ReplicaMessage::Body(seq, note) => {
                return self.handle_body_note(from, seq, note, &payload, cx);
            }
            ReplicaMessage::LogPoll => return self.answer_log_poll(from, cx),
            ReplicaMessage::LogStatus => {
                let generation = cx.generation.number;
                return self.handle_log_status(from, wire::decode(&payload), generation);
            }
            _ => {}
        }
        if self.is_fenced(cx) {
            if matches!(note, ReplicaMessage::Raft | ReplicaMessage::Retire { .. })
                && !cx.generation.is_sealed
            {
                self.heard_generation = cx.generation.number;
            }
            return;
        }
        let (raft, applied) = (&self.node.raft, &self.state.meta);
        let is_from_leader = raft.leader_id == from.0;
        let is_wanted = cx.wanted.contains(&cx.peers.me());
        match note {
            _ if self.pause.is_some() => {}
            ReplicaMessage::Raft => {
                let message = Message::parse_from_carllerche_bytes(&payload);
                self.step(
                    message.expect("all nodes of a cluster write one format"),
                    cx,
                );
            }
            ReplicaMessage::Quiesce { term, commit }
                if is_from_leader
                    && is_wanted
                    && (raft.term, raft.raft_log.committed) == (term, commit) =>
            {
                self.ticker.quiesce();
            }
            // The sender may erase itself only once its removal is in this leader's checkpoint.
            // Before that, a restart could bring back a configuration that needs its vote.
            ReplicaMessage::Unwanted
                if self.serving_term().is_some()
                    && cx.generation.founder.is_none()
                    && raft.prs().get(from.0).is_none()
                    && self.checkpoints.have_the_members(self.node.store()) =>
            {
                cx.send(
                    from,
                    self.queue,
                    ReplicaMessage::Retire {
                        term: applied.term,
                        index: applied.index,
                    },
                );
            }
            ReplicaMessage::Retire { term, index }
                if !is_wanted
                    && applied.index > 0
                    && (raft.raft_log.last_term(), raft.raft_log.last_index()) <= (term, index) =>
            {
                self.erase(cx);
            }
            ReplicaMessage::SnapshotOffer { number }
                if is_from_leader && !cx.store.is_congested() =>
            {
                cx.send(
                    from,
                    self.queue,
                    ReplicaMessage::SnapshotRequest {
                        number,
                        from: self.wanted_from.unwrap_or(applied.next_seq),
                    },
                );
            }
            ReplicaMessage::SnapshotRequest { number, from: seq } => self
                .snapshot_sender
                .handle_request(from, number, (seq, cx.limits.chunk_bytes)),
            // Accept a snapshot message only if the leader read it at a later index than ours.
            // Otherwise it could bring back a message that we have removed.
            ReplicaMessage::SnapshotChunk {
                applied: index,
                seq,
                meta,
            } if is_from_leader && index > applied.index => {
                self.state.add_copy(seq, meta, &payload, cx.store);
                self.wanted_from = Some(seq.next());
                self.wake(cx);
            }
            ReplicaMessage::Forgotten { term } if self.leads() && term == raft.term => {
                self.handle_forgotten(from);
                self.wake(cx);
            }
            ReplicaMessage::DiskBehind => self.commit_watch.excuse(),
            ReplicaMessage::LowWaterMark(floor) if is_from_leader => {
                self.state.raise_floor(floor, cx.store)
            }
            ReplicaMessage::SnapshotDone { term } if is_from_leader && term == raft.term => {
                self.finish_snapshot(wire::decode(&payload), cx.store);
            }
            _ => {}
        }
    }

    /// Does all that is due. The changes that this replica proposed while serving are added to `arrivals`.
    pub(crate) fn advance<D: Disk>(
        &mut self,
        applied_entries: &mut Vec<Applied>,
        cx: &mut ReplicaContext<D>,
    ) {
        if self.is_fenced(cx) {
            self.stand_down();
        }
        let synced = cx.store.synced();
        let mut installed = None;
        match self.pause.take_if(|(lsn, _)| *lsn <= synced) {
            Some((
                _,
                AfterSync::Install {
                    message,
                    snapshot_meta,
                },
            )) => {
                _ = self.node.step(*message);
                installed = Some(*snapshot_meta);
            }
            Some((_, AfterSync::Found { generation })) => self.found(generation, cx),
            None if self.pause.is_some() => return self.repair_bodies(cx),
            Some((_, AfterSync::Resume)) | None => {}
        }
        if self
            .ticker
            .next_tick()
            .is_some_and(|at| at <= cx.now.steady)
            && installed.is_none()
        {
            self.tick(cx);
        }
        loop {
            while let Some((_, number, messages)) =
                self.unsynced.pop_front_if(|(lsn, ..)| *lsn <= synced)
            {
                self.node.on_persist_ready(number);
                self.send(messages, cx);
            }
            // A snapshot counts as applied only once it is synced.
            self.node
                .advance_apply_to(self.state.meta.index.min(self.node.raft.raft_log.persisted));
            if !self.node.has_ready() {
                break;
            }
            self.handle_ready(&mut installed, applied_entries, cx);
        }
        if self.leads() {
            self.snapshot_sender
                .advance(self.queue, self.node.raft.term, &self.state, cx);
        }
        self.repair_bodies(cx);
        if self.log_repair.is_some() {
            // A checkpoint would remove the damaged record, and a restart would then trust the log.
            return self.repair_log(cx);
        }
        self.reclaim(cx);
        self.follow_generation(cx);
    }

    fn leads(&self) -> bool {
        self.node.raft.state == StateRole::Leader
    }

    fn pause_until_synced<D: Disk>(&mut self, then: AfterSync, store: &Store<D>) {
        self.pause = Some((store.lsn(), then));
    }

    fn step<D: Disk>(&mut self, mut message: Message, cx: &mut ReplicaContext<D>) {
        let kind = message.msg_type;
        let raft = &self.node.raft;
        let is_behind_disk = raft.raft_log.persisted < raft.raft_log.last_index();
        let is_refused = match kind {
            MessageType::MsgRequestVote | MessageType::MsgRequestPreVote => {
                !self.may_vote_for(&message)
            }
            // The crate would count a late grant for an earlier term, and so start an election that nobody wants.
            MessageType::MsgRequestPreVoteResponse => {
                !message.reject && message.term != raft.term + 1
            }
            MessageType::MsgTimeoutNow => is_behind_disk || self.has_forgotten_entries(),
            MessageType::MsgAppend => {
                cx.store.is_full() || (cx.is_over_hard_limit() && is_behind_disk)
            }
            MessageType::MsgAppendResponse => {
                self.leads() && self.contradicts_acknowledged(&message)
            }
            _ => false,
        };
        if is_refused {
            return;
        }
        match kind {
            MessageType::MsgHeartbeat => {
                self.check_acknowledged(&mut message, cx);
                if is_behind_disk || cx.store.is_full() {
                    cx.send(NodeId(message.from), self.queue, ReplicaMessage::DiskBehind);
                }
                _ = self.node.step(message);
            }
            MessageType::MsgHeartbeatResponse if self.leads() => {
                self.step_heartbeat_response(message)
            }
            MessageType::MsgAppendResponse if self.leads() => self.step_append_response(message),
            _ => _ = self.node.step(message),
        }
        if kind != MessageType::MsgHeartbeatResponse || !self.leads() {
            self.wake(cx);
        }
    }

    fn tick<D: Disk>(&mut self, cx: &mut ReplicaContext<D>) {
        self.ticker.tick(&self.node.raft, cx);
        if self.leads() {
            self.node.tick();
            return self.lead(cx);
        }
        let is_wanted = cx.wanted.contains(&cx.peers.me());
        let is_fenced = self.is_fenced(cx);
        let has_log = self.state.meta.index > 0;
        let has_messages = !self.state.messages().is_empty();
        if !has_log && !is_fenced {
            self.ticker.quiesce();
            if !is_wanted && has_messages {
                self.remove_all_messages(cx.store);
            }
            return;
        }
        let is_to_be_erased = !is_wanted && (has_log || has_messages);
        if is_to_be_erased && cx.random.usize(..ELECTION_TICKS / 2) == 0 {
            cx.broadcast(self.queue, ReplicaMessage::Unwanted, &[]);
        }
        if is_fenced {
            if !is_to_be_erased {
                self.ticker.quiesce();
            }
        } else if self.has_forgotten_entries() {
            // It does not campaign, but must notice that its leader is gone in order to vote for another.
            self.node.raft.election_elapsed += 1;
        } else {
            self.ticker
                .tick_election(&mut self.node.raft, &self.state.meta.members, cx);
        }
    }

    /// What a leader does at each tick: it offers snapshots, steps down if it is stuck, changes the
    /// members, and stops ticking if the group is idle.
    fn lead<D: Disk>(&mut self, cx: &mut ReplicaContext<D>) {
        self.offer_snapshots(cx);
        self.tell_floor(cx);
        if self.watch_commits(cx) {
            // No follower has its whole log, so the lead cannot be transferred.
            self.stand_down();
            self.ticker.abstain();
            return self.wake(cx);
        }
        let (raft, members) = (&self.node.raft, &self.state.meta.members);
        if self.ticker.has_disk_stalled()
            && let Some(transferee) = membership::transferee(raft, members, cx.wanted, cx.peers)
            && raft
                .prs()
                .get(transferee.0)
                .is_some_and(|progress| progress.matched > raft.raft_log.persisted)
        {
            return self.transfer_leadership(Some(transferee), cx);
        }
        // A founder takes on no other replica while the catalog could still have it found the generation again.
        if self.serving_term().is_none()
            || cx.generation.founder.is_some()
            || raft.has_pending_conf()
            || raft.lead_transferee.is_some()
        {
            return self.wake(cx);
        }
        match self
            .reconciler
            .next_step(raft, members, cx.wanted, cx.peers)
        {
            Some(Step::Propose(change)) => {
                _ = self.node.propose_conf_change(Vec::new(), change);
                return self.wake(cx);
            }
            Some(Step::TransferLeadership) => return self.transfer_leadership(None, cx),
            None => {}
        }
        let (term, commit) = (raft.term, raft.raft_log.last_index());
        let reachable = || {
            raft.prs()
                .iter()
                .filter(|&(&id, _)| cx.peers.reaches(NodeId(id)))
        };
        if raft.raft_log.applied < commit
            || reachable().any(|(_, progress)| progress.matched < commit)
        {
            self.ticker.wake(cx);
        } else if self.ticker.has_been_idle() {
            let followers: Vec<_> = reachable()
                .map(|(&id, _)| NodeId(id))
                .filter(|id| id.0 != raft.id)
                .collect();
            // A heartbeat that followed the note would wake them again.
            self.node.raft.msgs.clear();
            for node in followers {
                cx.send(node, self.queue, ReplicaMessage::Quiesce { term, commit });
            }
            self.ticker.quiesce();
        }
    }

    /// A follower that cannot take entries, for lack of room or because it is far behind, must still be able to free space.
    fn tell_floor<D: Disk>(&self, cx: &mut ReplicaContext<D>) {
        let raft = &self.node.raft;
        let floor = ReplicaMessage::LowWaterMark(self.state.floor());
        for (&id, _) in raft
            .prs()
            .iter()
            .filter(|(_, progress)| progress.matched < self.state.meta.index)
        {
            cx.send(NodeId(id), self.queue, floor);
        }
    }

    fn offer_snapshots<D: Disk>(&mut self, cx: &mut ReplicaContext<D>) {
        let laggards = self
            .node
            .raft
            .prs()
            .iter()
            .filter(|(_, progress)| progress.state == ProgressState::Snapshot);
        let laggards: Vec<_> = laggards.map(|(&id, _)| NodeId(id)).collect();
        self.snapshot_sender.offer(self.queue, &laggards, cx);
    }

    fn handle_ready<D: Disk>(
        &mut self,
        installed: &mut Option<SnapshotMeta>,
        applied_entries: &mut Vec<Applied>,
        cx: &mut ReplicaContext<D>,
    ) {
        self.shorten_probes();
        let (mut ready, store) = (self.node.ready(), cx.store);
        let log = self.node.mut_store();
        if ready
            .hs()
            .is_some_and(|hard_state| log.set_hard_state(hard_state.clone(), store))
        {
            self.vote_lsn = store.lsn();
        }
        let is_restored = !ready.snapshot().is_empty();
        if is_restored {
            self.state.meta = installed
                .take()
                .expect("Raft is shown no snapshot but one that is installed");
            log.reset(self.state.meta.clone(), store);
            self.checkpoints = Checkpoints::default();
        }
        ready
            .take_entries()
            .into_iter()
            .for_each(|entry| log.append(entry, store));

        // The answer to a heartbeat promises nothing, and a slow disk must not look like a dead node.
        let is_free = |message: &Message| message.msg_type == MessageType::MsgHeartbeatResponse;
        let (mut now, mut later): (Vec<_>, Vec<_>) = ready
            .take_persisted_messages()
            .into_iter()
            .partition(is_free);
        if self.vote_lsn <= store.synced() {
            &mut now
        } else {
            &mut later
        }
        .extend(ready.take_messages());
        let earlier = self.unsynced.back().map(|&(lsn, ..)| lsn);
        let lsn = if ready.must_sync() {
            store.lsn()
        } else {
            earlier.unwrap_or_default()
        };
        self.unsynced.push_back((lsn, ready.number(), later));

        let committed = ready.take_committed_entries();
        self.node.advance_append_async(ready);
        self.send(now, cx);
        committed
            .iter()
            .for_each(|entry| self.apply(entry, applied_entries, store));
    }

    fn apply<D: Disk>(
        &mut self,
        entry: &Entry,
        applied_entries: &mut Vec<Applied>,
        store: &Store<D>,
    ) {
        if let Some(change) = membership::change_in(entry) {
            let members = self
                .node
                .apply_conf_change(&change)
                .expect("a change leaves the group a voter");
            self.state.meta.members = membership::from_conf_state(&members);
            if entry.entry_type == EntryType::EntryConfChange {
                self.state.meta.unjoint_term = entry.term;
            }
            self.checkpoints.note_change_of_members(entry.index);
            // A member can be elected between the proposal to remove it and its taking effect.
            let raft = &mut self.node.raft;
            if raft.state == StateRole::Leader && !raft.promotable() {
                raft.become_follower(raft.term, raft::INVALID_ID);
            }
        } else if !entry.data.is_empty() {
            let is_serving = self.serving_term().is_some();
            self.state.apply(&entry.data, store, |applied| {
                applied_entries.extend(is_serving.then_some(applied))
            });
        }
        (self.state.meta.index, self.state.meta.term) = (entry.index, entry.term);
        self.checkpoints.count_entry(RaftLog::weight_bytes(entry));
    }

    fn send<D: Disk>(&mut self, messages: Vec<Message>, cx: &mut ReplicaContext<D>) {
        if self.is_fenced(cx) {
            return;
        }
        for mut message in messages {
            if message.msg_type == MessageType::MsgHeartbeat {
                self.add_acknowledged(&mut message);
            }
            if message.msg_type == MessageType::MsgSnapshot {
                self.offer_snapshots(cx);
                continue;
            }
            cx.peers.send_at(
                flow::priority_of(&message),
                NodeId(message.to),
                self.queue,
                PeerMessage::Replica(cx.generation.number, ReplicaMessage::Raft),
                |out| {
                    out.reserve(message.compute_size() as usize + 256);
                    message
                        .write_to_writer(out)
                        .expect("a message can be written to memory");
                },
            );
        }
    }

    fn finish_snapshot<D: Disk>(&mut self, snapshot_index: SnapshotIndex, store: &Store<D>) {
        if snapshot_index.meta.index > self.state.meta.index {
            self.wanted_from = self.state.first_missing(&snapshot_index);
            if self.wanted_from.is_some() {
                return;
            }
            self.state.conform(&snapshot_index, store);
        }
        let raft = &self.node.raft;
        let (from, to, term) = (raft.leader_id, raft.id, raft.term);
        let mut message = Message {
            msg_type: MessageType::MsgSnapshot,
            from,
            to,
            term,
            ..Message::default()
        };
        message.set_snapshot(snapshot_of(&snapshot_index.meta));
        let install = AfterSync::Install {
            message: message.into(),
            snapshot_meta: snapshot_index.meta.into(),
        };
        self.pause_until_synced(install, store);
    }

    /// Forgets all but the term, the vote and how far it has acknowledged entries. The messages stay for now.
    fn erase<D: Disk>(&mut self, cx: &mut ReplicaContext<D>) {
        let hard_state = self.node.raft.hard_state();
        let last = self.last_position();
        let snapshot_meta = SnapshotMeta::empty(self.state.meta.generation);
        let mut log = self.node.mut_store().take();
        log.set_hard_state(hard_state, cx.store);
        log.raise_acknowledged(last, cx.store);
        log.reset(snapshot_meta.clone(), cx.store);
        self.state.save(Seq(u64::MAX), cx.store);
        self.restart(log, snapshot_meta, cx);
        self.pause_until_synced(AfterSync::Resume, cx.store);
    }

    /// Only for a replica whose erasure is synced.
    fn remove_all_messages<D: Disk>(&mut self, store: &Store<D>) {
        debug_assert_eq!(self.state.meta.index, 0);
        self.state.remove_all(Seq(0)..Seq(u64::MAX), store);
        self.wanted_from = None;
        self.pause_until_synced(AfterSync::Resume, store);
    }

    /// Starts a new Raft node on a log that has just been reset to `summary`.
    fn restart<D: Disk>(
        &mut self,
        log: RaftLog,
        snapshot_meta: SnapshotMeta,
        cx: &mut ReplicaContext<D>,
    ) {
        self.node = raft_node(cx.peers.me(), log);
        self.state.restart(snapshot_meta);
        self.unsynced.clear();
        self.checkpoints = Checkpoints::default();
        self.snapshot_sender = SnapshotSender::default();
        self.reconciler = Reconciler::default();
        self.wanted_from = None;
        self.ticker = Ticker::new(self.node.raft.term, cx.random);
        self.wake(cx);
    }

    /// Takes checkpoints, and frees the entries that they cover.
    fn reclaim<D: Disk>(&mut self, cx: &mut ReplicaContext<D>) {
        let is_resting = self.ticker.next_tick().is_none();
        self.checkpoints
            .advance(self.node.mut_store(), &mut self.state, is_resting, cx);
        let can_wait = self.leads()
            && self.held_bytes() <= cx.limits.held_bytes / 2
            && !cx.is_over_hard_limit();
        let awaited = self.node.raft.prs().iter().filter(|&(&id, progress)| {
            can_wait && progress.state == ProgressState::Replicate && cx.peers.reaches(NodeId(id))
        });
        let index = awaited
            .map(|(_, progress)| progress.matched)
            .min()
            .unwrap_or(u64::MAX);
        self.node.mut_store().trim(index);
    }
}

fn raft_node(me: NodeId, log: RaftLog) -> RawNode<RaftLog> {
    let config = raft::Config {
        id: me.0,
        applied: log.snapshot_meta().index,
        election_tick: ELECTION_TICKS,
        max_election_tick: MAX_ELECTION_TICKS,
        heartbeat_tick: 2,
        max_size_per_msg: 256 << 10,
        max_inflight_msgs: 32,
        check_quorum: true,
        pre_vote: true,
        skip_bcast_commit: true,
        ..raft::Config::default()
    };
    RawNode::new(&config, log, &slog::Logger::root(slog::Discard, slog::o!()))
        .expect("the configuration is valid")
}
