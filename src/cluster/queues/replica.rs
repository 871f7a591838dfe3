//! One member of a quorum queue's Raft group. It drives the `raft` crate: saves what that wants saved, sends nothing
//! that promises more than is synced, and applies what is committed. An idle group stops ticking.

use std::collections::VecDeque;

use bytes::Bytes;
use protobuf::Message as _;
use raft::eraftpb::{ConfChange, Entry, EntryType, Message, MessageType};
use raft::{ProgressState, RawNode, StateRole};

use super::checkpoints::Checkpoints;
use super::contents::{Inventory, Summary};
use super::membership::{self, Step};
use super::pulse::{ELECTION_TICKS, MAX_ELECTION_TICKS, Pulse};
use super::raft_log::{RaftLog, snapshot_of};
use super::transfer::Transfers;
use super::wire::{self, Note, ReplicaNote};
use super::{Arrival, Contents, Loader, Surroundings, ghost};
use crate::message::{NodeId, QueueId, Seq, SteadyTime};
use crate::runtime::disk::Disk;
use crate::store::{Recovered, Store, Ticket};

pub struct Replica {
    queue: QueueId,
    node: RawNode<RaftLog>,
    contents: Contents,
    /// Each `Ready` that waits for the disk: its number, and the messages that may go afterwards.
    unsynced: VecDeque<(Ticket, u64, Vec<Message>)>,
    /// Covers the current term and vote.
    vote_ticket: Ticket,
    checkpoints: Checkpoints,
    /// Nothing happens until this is synced. A message that was removed must be gone from the disk before it can return.
    pause: Option<(Ticket, Option<Install>)>,
    transfers: Transfers,
    /// Where the snapshot that is coming in has got to.
    wanted_from: Option<Seq>,
    pulse: Pulse,
}

/// A snapshot whose messages are in the store.
struct Install {
    message: Message,
    summary: Summary,
}

impl Replica {
    /// One of the queue's `initial` members starts as a voter. Any other waits for a snapshot.
    pub fn new<D: Disk>(
        queue: QueueId,
        (loader, found): (Loader, Recovered),
        initial: &[NodeId],
        around: &mut Surroundings<D>,
    ) -> Self {
        let me = around.network.me();
        let is_founder = loader.is_empty() && initial.first() == Some(&me);
        let log = loader.finish(match initial.contains(&me) {
            true => Summary::founding(
                initial,
                found
                    .messages
                    .iter()
                    .last()
                    .map_or(Seq(1), |(seq, _)| seq.next()),
            ),
            false => Summary::default(),
        });
        let mut replica = Self {
            queue,
            contents: Contents::new(queue, log.summary().clone(), found),
            node: raft_node(me, log),
            unsynced: VecDeque::new(),
            vote_ticket: Ticket::default(),
            checkpoints: Checkpoints::default(),
            pause: None,
            transfers: Transfers::default(),
            wanted_from: None,
            pulse: Pulse::new(around.random),
        };
        replica.wake(around);
        if is_founder || replica.contents.summary.voters == [me.0] {
            _ = replica.node.campaign();
        }
        replica
    }

    pub fn contents(&self) -> &Contents {
        &self.contents
    }

    /// The voters as this replica has applied them. One that has nothing yet knows of none.
    pub fn voters(&self) -> &[u64] {
        &self.contents.summary.voters
    }

    /// The term in which this replica leads, once it has applied all that earlier leaders committed.
    pub fn serving_term(&self) -> Option<u64> {
        Some(self.node.raft.term).filter(|&term| self.leads() && self.contents.summary.term == term)
    }

    /// How many entries are on their way to being applied, or `None` while nothing may be proposed.
    pub fn proposals_under_way(&self) -> Option<u64> {
        let raft = &self.node.raft;
        (self.leads() && raft.lead_transferee.is_none())
            .then(|| raft.raft_log.last_index() - raft.raft_log.applied)
    }

    pub fn propose<D: Disk>(&mut self, mut entry: Vec<u8>, around: &mut Surroundings<D>) {
        // It is held until the next checkpoint, and accounted for by its length.
        entry.shrink_to(2 * entry.len());
        self.node
            .propose(Vec::new(), entry)
            .expect("a leader that is not handing over takes proposals");
        self.wake(around);
    }

    /// Passes the lead to `heir`, or to whoever is best placed.
    pub fn hand_over<D: Disk>(&mut self, heir: Option<NodeId>, around: &mut Surroundings<D>) {
        let best = || {
            membership::heir(
                &self.node.raft,
                &self.contents.summary,
                around.wanted,
                around.network,
            )
        };
        if let Some(heir) = heir
            .map(|node| node.0)
            .or_else(best)
            .filter(|_| self.pause.is_none())
        {
            self.node.transfer_leader(heir);
            self.wake(around);
        }
    }

    /// At the leader, how many of the wanted members vote and have caught up. A voter that has yet to be removed counts
    /// against them, since it still raises the majority.
    pub fn in_sync_count<D: Disk>(&self, around: &Surroundings<D>) -> usize {
        let voters = || {
            self.contents
                .summary
                .voters
                .iter()
                .copied()
                .filter(|_| self.leads())
        };
        let is_wanted = |id| around.wanted.contains(&NodeId(id));
        let sound = voters().filter(|&id| {
            is_wanted(id) && membership::is_caught_up(&self.node.raft, id, around.network)
        });
        sound
            .count()
            .saturating_sub(voters().filter(|&id| !is_wanted(id)).count())
    }

    pub fn held_bytes(&self) -> usize {
        self.node.store().held_bytes()
    }

    pub fn awaits_disk(&self) -> bool {
        !self.unsynced.is_empty() || self.checkpoints.await_disk() || self.pause.is_some()
    }

    pub fn next_timeout(&self) -> Option<SteadyTime> {
        self.pulse.next_tick().filter(|_| self.pause.is_none())
    }

    pub fn has_work(&self) -> bool {
        self.pause.is_none() && self.node.has_ready()
    }

    pub fn wake<D: Disk>(&mut self, around: &mut Surroundings<D>) {
        self.pulse.wake(around);
    }

    pub fn handle_peer<D: Disk>(
        &mut self,
        node: NodeId,
        is_up: bool,
        around: &mut Surroundings<D>,
    ) {
        self.wake(around);
        if !is_up {
            self.node.report_unreachable(node.0);
            if self.node.raft.leader_id == node.0 {
                self.node.raft.election_elapsed = ELECTION_TICKS;
            }
        }
    }

    pub fn handle_note<D: Disk>(
        &mut self,
        from: NodeId,
        note: ReplicaNote,
        payload: Bytes,
        around: &mut Surroundings<D>,
    ) {
        let (raft, applied) = (&self.node.raft, &self.contents.summary);
        let is_from_leader = raft.leader_id == from.0;
        let is_wanted = around.wanted.contains(&around.network.me());
        let mut answer = |note| {
            around
                .network
                .send(from, self.queue, Note::Replica(note), &[])
        };
        match note {
            _ if self.pause.is_some() => {}
            ReplicaNote::Raft => {
                let message = Message::parse_from_carllerche_bytes(&payload);
                self.step(
                    message.expect("all nodes of a cluster write one format"),
                    around,
                );
            }
            ReplicaNote::Rest { term, commit }
                if is_from_leader
                    && is_wanted
                    && (raft.term, raft.raft_log.committed) == (term, commit) =>
            {
                self.pulse.rest();
            }
            // Until a restart would remember the removal, this replica may need the other's vote again.
            ReplicaNote::Unwanted
                if self.serving_term().is_some()
                    && raft.prs().get(from.0).is_none()
                    && self.checkpoints.have_the_members(self.node.store()) =>
            {
                answer(ReplicaNote::Retire {
                    term: applied.term,
                    index: applied.index,
                });
            }
            ReplicaNote::Retire { term, index }
                if !is_wanted
                    && applied.index > 0
                    && (raft.raft_log.last_term(), raft.raft_log.last_index()) <= (term, index) =>
            {
                self.retire(around);
            }
            ReplicaNote::Offer { number } if is_from_leader && !around.store.is_congested() => {
                answer(ReplicaNote::Want {
                    number,
                    from: self.wanted_from.unwrap_or(applied.next_seq),
                });
            }
            ReplicaNote::Want { number, from: seq } => {
                self.transfers
                    .handle_want(from, number, (seq, around.limits.portion_bytes))
            }
            // What was live later than this replica has applied is nothing that it has removed.
            ReplicaNote::Copy {
                applied: index,
                seq,
                meta,
            } if is_from_leader && index > applied.index => {
                self.contents.add_copy(seq, meta, &payload, around.store);
                self.wanted_from = Some(seq.next());
                self.wake(around);
            }
            ReplicaNote::Floor(floor) if is_from_leader => {
                self.contents.raise_floor(floor, around.store)
            }
            ReplicaNote::Finish { term } if is_from_leader && term == raft.term => {
                self.finish_snapshot(wire::decode(&payload), around.store);
            }
            _ => {}
        }
    }

    /// Does all that is due. The changes that this replica proposed while serving are added to `arrivals`.
    pub fn advance<D: Disk>(&mut self, arrivals: &mut Vec<Arrival>, around: &mut Surroundings<D>) {
        let synced = around.store.synced();
        let mut installed = None;
        match self.pause.take_if(|(ticket, _)| *ticket <= synced) {
            Some((_, Some(Install { message, summary }))) => {
                _ = self.node.step(message);
                installed = Some(summary);
            }
            None if self.pause.is_some() => return,
            _ => {}
        }
        if self
            .pulse
            .next_tick()
            .is_some_and(|at| at <= around.now.steady)
            && installed.is_none()
        {
            self.tick(around);
        }
        loop {
            while let Some((_, number, messages)) =
                self.unsynced.pop_front_if(|(ticket, ..)| *ticket <= synced)
            {
                self.node.on_persist_ready(number);
                self.send(messages, around);
            }
            // A snapshot counts as applied only once it is synced.
            self.node.advance_apply_to(
                self.contents
                    .summary
                    .index
                    .min(self.node.raft.raft_log.persisted),
            );
            if !self.node.has_ready() {
                break;
            }
            self.handle_ready(&mut installed, arrivals, around);
        }
        if self.leads() {
            self.transfers
                .advance(self.queue, self.node.raft.term, &self.contents, around);
        }
        self.reclaim(around);
    }

    fn leads(&self) -> bool {
        self.node.raft.state == StateRole::Leader
    }

    fn step<D: Disk>(&mut self, mut message: Message, around: &mut Surroundings<D>) {
        let (kind, raft) = (message.msg_type, &mut self.node.raft);
        let is_behind_disk = raft.raft_log.persisted < raft.raft_log.last_index();
        match kind {
            // A replica that has nothing may once have had entries that the candidate lacks.
            MessageType::MsgRequestVote | MessageType::MsgRequestPreVote
                if self.contents.summary.index == 0 =>
            {
                return;
            }
            MessageType::MsgTimeoutNow if is_behind_disk => return,
            MessageType::MsgAppend
                if around.store.is_full() || around.is_overrun() && is_behind_disk =>
            {
                return;
            }
            // These two are for a replica that retired and was taken on again, while its answers were under way.
            MessageType::MsgHeartbeat if message.commit > raft.raft_log.last_index() => {
                message.commit = 0
            }
            MessageType::MsgAppendResponse if message.reject && message.reject_hint == 0 => {
                if let Some(progress) = raft
                    .mut_prs()
                    .get_mut(message.from)
                    .filter(|progress| progress.matched > 0)
                {
                    progress.matched = 0;
                    progress.become_probe();
                }
            }
            _ => {}
        }
        _ = self.node.step(message);
        if kind != MessageType::MsgHeartbeatResponse || !self.leads() {
            self.wake(around);
        }
    }

    fn tick<D: Disk>(&mut self, around: &mut Surroundings<D>) {
        self.pulse.beat(&self.node.raft, around);
        let is_wanted = around.wanted.contains(&around.network.me());
        if self.leads() {
            self.node.tick();
            return self.lead(around);
        }
        if self.contents.summary.index == 0 {
            self.pulse.rest();
            if !is_wanted && !self.contents.messages().is_empty() {
                self.contents
                    .remove_all(Seq(0)..Seq(u64::MAX), around.store);
                (self.pause, self.wanted_from) = (Some((around.store.ticket(), None)), None);
            }
            return;
        }
        if !is_wanted && around.random.usize(..ELECTION_TICKS / 2) == 0 {
            around
                .network
                .broadcast(self.queue, Note::Replica(ReplicaNote::Unwanted));
        }
        self.pulse
            .count_down(&mut self.node.raft, &self.contents.summary.voters, around);
    }

    /// What a leader does at each tick: snapshots, changes of membership, and going to rest.
    fn lead<D: Disk>(&mut self, around: &mut Surroundings<D>) {
        self.offer_snapshots(around);
        self.tell_floor(around);
        let (raft, applied) = (&self.node.raft, &self.contents.summary);
        if self.pulse.has_disk_stalled()
            && let Some(heir) = membership::heir(raft, applied, around.wanted, around.network)
            && raft
                .prs()
                .get(heir)
                .is_some_and(|progress| progress.matched > raft.raft_log.persisted)
        {
            return self.hand_over(Some(NodeId(heir)), around);
        }
        if self.serving_term().is_none()
            || raft.has_pending_conf()
            || raft.lead_transferee.is_some()
        {
            return self.wake(around);
        }
        match membership::next_step(raft, applied, around.wanted, around.network) {
            Some(Step::Change(change_type, node_id)) => {
                _ = self.node.propose_conf_change(
                    vec![],
                    ConfChange {
                        change_type,
                        node_id,
                        ..ConfChange::default()
                    },
                );
                return self.wake(around);
            }
            Some(Step::HandOver) => return self.hand_over(None, around),
            None => {}
        }
        let (term, commit) = (raft.term, raft.raft_log.last_index());
        let reachable = || {
            raft.prs()
                .iter()
                .filter(|&(&id, _)| around.network.reaches(NodeId(id)))
        };
        if raft.raft_log.applied < commit
            || reachable().any(|(_, progress)| progress.matched < commit)
        {
            self.pulse.wake(around);
        } else if self.pulse.has_been_idle() {
            let rest = Note::Replica(ReplicaNote::Rest { term, commit });
            let followers: Vec<_> = reachable()
                .map(|(&id, _)| NodeId(id))
                .filter(|id| id.0 != raft.id)
                .collect();
            // A heartbeat that followed the note would wake them again.
            self.node.raft.msgs.clear();
            followers
                .into_iter()
                .for_each(|node| around.network.send(node, self.queue, rest, &[]));
            self.pulse.rest();
        }
    }

    /// A follower that cannot take entries, for lack of room or because it is far behind, must still be able to free space.
    fn tell_floor<D: Disk>(&self, around: &mut Surroundings<D>) {
        let raft = &self.node.raft;
        let floor = Note::Replica(ReplicaNote::Floor(self.contents.floor()));
        for (&id, _) in raft
            .prs()
            .iter()
            .filter(|(_, progress)| progress.matched < self.contents.summary.index)
        {
            around.network.send(NodeId(id), self.queue, floor, &[]);
        }
    }

    fn offer_snapshots<D: Disk>(&mut self, around: &mut Surroundings<D>) {
        let laggards = self
            .node
            .raft
            .prs()
            .iter()
            .filter(|(_, progress)| progress.state == ProgressState::Snapshot);
        let laggards: Vec<_> = laggards.map(|(&id, _)| NodeId(id)).collect();
        self.transfers.offer(self.queue, &laggards, around);
    }

    fn handle_ready<D: Disk>(
        &mut self,
        installed: &mut Option<Summary>,
        arrivals: &mut Vec<Arrival>,
        around: &mut Surroundings<D>,
    ) {
        let (mut ready, store) = (self.node.ready(), around.store);
        let log = self.node.mut_store();
        if ready
            .hs()
            .is_some_and(|hard_state| log.set_hard_state(hard_state.clone(), store))
        {
            self.vote_ticket = store.ticket();
        }
        let is_restored = !ready.snapshot().is_empty();
        if is_restored {
            self.contents.summary = installed
                .take()
                .expect("Raft is shown no snapshot but one that is installed");
            log.reset(self.contents.summary.clone(), store);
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
        if self.vote_ticket <= store.synced() {
            &mut now
        } else {
            &mut later
        }
        .extend(ready.take_messages());
        let earlier = self.unsynced.back().map(|&(ticket, ..)| ticket);
        let ticket = if ready.must_sync() {
            store.ticket()
        } else {
            earlier.unwrap_or_default()
        };
        self.unsynced.push_back((ticket, ready.number(), later));

        let committed = ready.take_committed_entries();
        self.node.advance_append_async(ready);
        self.send(now, around);
        committed
            .iter()
            .for_each(|entry| self.apply(entry, arrivals, store));
    }

    fn apply<D: Disk>(&mut self, entry: &Entry, arrivals: &mut Vec<Arrival>, store: &Store<D>) {
        if entry.entry_type == EntryType::EntryConfChange {
            let change = ConfChange::parse_from_carllerche_bytes(&entry.data)
                .expect("a leader wrote the change");
            let members = self
                .node
                .apply_conf_change(&change)
                .expect("a change leaves the group a voter");
            (self.contents.summary.voters, self.contents.summary.learners) =
                (members.voters, members.learners);
            self.checkpoints.note_change_of_members(entry.index);
            // A member can be elected between the proposal to remove it and its taking effect.
            let raft = &mut self.node.raft;
            if raft.state == StateRole::Leader && !raft.promotable() {
                raft.become_follower(raft.term, raft::INVALID_ID);
            }
        } else if !entry.data.is_empty() {
            let is_serving = self.serving_term().is_some();
            self.contents.apply(&entry.data, store, |arrival| {
                arrivals.extend(is_serving.then_some(arrival))
            });
        }
        (self.contents.summary.index, self.contents.summary.term) = (entry.index, entry.term);
        self.checkpoints.count_entry(RaftLog::weight_bytes(entry));
    }

    fn send<D: Disk>(&mut self, messages: Vec<Message>, around: &mut Surroundings<D>) {
        for message in messages {
            if let Some(answer) = ghost::answer(
                &message,
                &self.node.raft,
                &self.contents.summary,
                around.network,
            ) {
                _ = self.node.step(answer);
                continue;
            }
            if message.msg_type == MessageType::MsgSnapshot {
                self.offer_snapshots(around);
                continue;
            }
            around.network.send_with(
                NodeId(message.to),
                self.queue,
                Note::Replica(ReplicaNote::Raft),
                |out| {
                    out.reserve(message.compute_size() as usize + 256);
                    message
                        .write_to_writer(out)
                        .expect("a message can be written to memory");
                },
            );
        }
    }

    fn finish_snapshot<D: Disk>(&mut self, inventory: Inventory, store: &Store<D>) {
        if inventory.summary.index > self.contents.summary.index {
            self.wanted_from = self.contents.first_missing(&inventory);
            if self.wanted_from.is_some() {
                return;
            }
            self.contents.conform(&inventory, store);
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
        message.set_snapshot(snapshot_of(&inventory.summary));
        self.pause = Some((
            store.ticket(),
            Some(Install {
                message,
                summary: inventory.summary,
            }),
        ));
    }

    /// Forgets all but the term and the vote. The messages go once that is on disk.
    fn retire<D: Disk>(&mut self, around: &mut Surroundings<D>) {
        let hard_state = self.node.raft.hard_state();
        let mut log = self.node.mut_store().take();
        log.set_hard_state(hard_state, around.store);
        log.reset(Summary::default(), around.store);
        self.node = raft_node(around.network.me(), log);
        self.contents.save(Seq(u64::MAX), around.store);
        self.contents.summary = Summary::default();
        (self.unsynced, self.checkpoints) = Default::default();
        (self.pause, self.wanted_from) = (Some((around.store.ticket(), None)), None);
        self.wake(around);
    }

    /// Takes checkpoints, and frees the entries that they cover.
    fn reclaim<D: Disk>(&mut self, around: &mut Surroundings<D>) {
        let is_resting = self.pulse.next_tick().is_none();
        self.checkpoints.advance(
            self.node.mut_store(),
            &mut self.contents,
            is_resting,
            around,
        );
        let can_wait = self.leads()
            && self.held_bytes() <= around.limits.held_bytes / 2
            && !around.is_overrun();
        let awaited = self.node.raft.prs().iter().filter(|&(&id, progress)| {
            can_wait
                && progress.state == ProgressState::Replicate
                && around.network.reaches(NodeId(id))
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
        applied: log.summary().index,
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
