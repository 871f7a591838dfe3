//! One member's part in the catalog's Raft group. Input and the time go in; notes and snapshots come out through a
//! [`World`]. It blocks on its journal, and on nothing else.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use protobuf::Message as _;
use raft::eraftpb::{ConfChange, ConfChangeV2, Entry, EntryType, Message, MessageType};
use raft::{RawNode, SnapshotStatus, StateRole};
use serde::{Deserialize, Serialize};

use super::lease::{LeaseMessage, Leases};
use super::proposer::Proposer;
use super::reconciler::{self, MembershipReconciler};
use super::{RaftStorage, replacement, storage};
use crate::base::{NodeId, SteadyTime};
use crate::catalog::{Catalog, Change, Command, Members, Membership, Origin, Reply};
use crate::cluster::links::{Expulsion, Incarnation, MembershipView, Status};
use crate::cluster::progress::JournalPosition;

/// How often [`Group::tick`] must be called.
pub(crate) const TICK: Duration = Duration::from_millis(100);
const HEARTBEAT_TICKS: usize = 2;
const ELECTION_TICKS: usize = 10;
const JOIN_INTERVAL: Duration = Duration::from_millis(500);

pub(crate) trait RaftOutput {
    fn send(&mut self, to: NodeId, note: &MetadataMessage);
    /// All of this is synced.
    fn publish(&mut self, catalog: &Catalog, changes: Vec<Change>);
    /// The lease covers what was last published. It may be shorter than the one before.
    fn set_lease(&mut self, until: SteadyTime);
    /// No node can serve an older catalog than the one that was published with this version.
    fn acknowledge(&mut self, version: u64);
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum MetadataMessage {
    Raft(Vec<u8>),
    Lease(LeaseMessage),
    /// The sender asks to be admitted.
    Join,
    /// The answer to `Join`, if taking a member's place would give up what this names.
    WouldLose(String),
    /// The sender has this member's data directory, and asks for its place.
    Rejoin(NodeId),
    /// The answer to `Rejoin`, if that member has been forgotten or replaced.
    NoPlace,
}

pub(crate) struct MetadataRaft {
    node: RawNode<RaftStorage>,
    run: Incarnation,
    proposer: Proposer,
    reconciler: MembershipReconciler,
    leases: Leases,
    random: fastrand::Rng,
    election_ticks: usize,
    /// The nodes of this cluster that there is a link to.
    peers: BTreeMap<NodeId, Status>,
    /// While there is one, the disk is full and Raft stands still.
    unsaved: Option<Unsaved>,
    published_index: u64,
    unacknowledged: VecDeque<Published>,
    join_at: SteadyTime,
    /// The nodes that have asked to be admitted since the last `advance`, each with the member whose
    /// data it has.
    applicants: BTreeMap<NodeId, Option<NodeId>>,
    /// Why this node has not been admitted, as a member last put it.
    would_lose: Option<String>,
}

struct Published {
    index: u64,
    version: u64,
}

/// What may be done once the ledger is synced.
struct Unsaved {
    number: u64,
    messages: Vec<Message>,
    committed: Vec<Entry>,
    has_failed: bool,
}

impl MetadataRaft {
    /// Applies all that the ledger knows to be committed.
    pub(crate) fn new(
        storage: RaftStorage,
        run: Incarnation,
        shard_count: u16,
        seed: u64,
        now: SteadyTime,
        output: &mut impl RaftOutput,
    ) -> anyhow::Result<Self> {
        let config = raft::Config {
            id: storage.identity().id.0,
            applied: storage.machine.applied_index,
            election_tick: ELECTION_TICKS,
            heartbeat_tick: HEARTBEAT_TICKS,
            max_size_per_msg: 1 << 20,
            check_quorum: true,
            pre_vote: true,
            ..raft::Config::default()
        };
        let node = RawNode::new(
            &config,
            storage,
            &slog::Logger::root(slog::Discard, slog::o!()),
        )?;
        // The catalog is first shown when it is as new as it ever was.
        let published_index = node.raft.raft_log.committed.saturating_sub(1);
        let mut group = Self {
            node,
            run,
            proposer: Proposer::new(run),
            reconciler: MembershipReconciler::default(),
            leases: Leases::new(NodeId(config.id), run, now),
            random: fastrand::Rng::with_seed(seed),
            election_ticks: ELECTION_TICKS,
            peers: BTreeMap::new(),
            unsaved: None,
            published_index,
            unacknowledged: VecDeque::new(),
            join_at: now,
            applicants: BTreeMap::new(),
            would_lose: None,
        };
        group.advance(now, output)?;
        group.node.mut_store().set_shard_count(shard_count);
        group.node.mut_store().save()?;
        Ok(group)
    }

    pub(crate) fn catalog(&self) -> &Catalog {
        &self.node.store().machine.catalog
    }

    pub(crate) fn membership(&self) -> MembershipView {
        let (storage, roster) = (
            self.node.store(),
            self.catalog().roster().cloned().unwrap_or_default(),
        );
        MembershipView {
            cluster: storage.identity().cluster,
            members: roster.members().map(|(_, name)| name.clone()).collect(),
            retired: roster.retired().clone(),
            superseded: storage.superseded(),
            runs: storage
                .machine
                .marks
                .iter()
                .map(|(node, mark)| (*node, mark.run))
                .collect(),
        }
    }

    /// A node that is being promoted counts only once the joint configuration has been left.
    pub(crate) fn is_voter(&self) -> bool {
        let applied = &self.node.store().machine.voters;
        let me = self.me().0;
        applied.voters.contains(&me)
            && (applied.voters_outgoing.is_empty() || applied.voters_outgoing.contains(&me))
    }

    pub(crate) fn is_leader(&self) -> bool {
        self.node.raft.state == StateRole::Leader
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.proposer.is_idle()
    }

    /// While this node waits to take a member's place, what would be lost by that.
    pub(crate) fn would_lose(&self) -> Option<&str> {
        let is_admitted = self.catalog().roster().is_some();
        self.would_lose.as_deref().filter(|_| !is_admitted)
    }

    /// Whether this node waits to be given back its former place.
    pub(crate) fn is_rejoining(&self) -> bool {
        self.node.store().predecessor().is_some()
    }

    pub(crate) fn saved_position(&self) -> JournalPosition {
        self.node.store().saved_position()
    }

    pub(crate) fn lease_until(&self) -> SteadyTime {
        self.leases.lease_until()
    }

    /// To be called at a clean stop, once the node serves no client.
    pub(crate) fn release_lease(&mut self) {
        self.leases.release();
    }

    pub(crate) fn is_release_known(&self) -> bool {
        self.leases.is_release_known()
    }

    pub(crate) fn submit(&mut self, command: Command, reply: Reply, now: SteadyTime) {
        self.proposer.submit(command, reply, now);
    }

    /// Spares the cluster the wait for an election, where nobody else can be leading.
    pub(crate) fn campaign_if_alone(&mut self) {
        let is_new = self.node.raft.raft_log.last_index() == 1 && self.node.raft.term == 1;
        if self.is_voter() && (is_new || self.node.store().machine.voters.voters.len() == 1) {
            _ = self.node.campaign();
        }
    }

    /// Hands the lead to another node, before a stop. Returns whether there is one to hand it to.
    pub(crate) fn resign(&mut self) -> bool {
        let progress = self.node.raft.prs();
        let heirs = self
            .peers
            .keys()
            .filter(|node| self.is_leader() && progress.conf().voters().contains(node.0));
        let transferee = heirs
            .max_by_key(|node| progress.get(node.0).map(|peer| peer.matched))
            .copied();
        transferee
            .map(|transferee| self.node.transfer_leader(transferee.0))
            .is_some()
    }

    /// Remembers that this node must never take part again, and returns the error to stop with.
    pub(crate) fn expel(&mut self, expulsion: Expulsion) -> anyhow::Error {
        self.node
            .mut_store()
            .edit_identity(|identity| identity.expulsion = Some(expulsion));
        self.node
            .mut_store()
            .save()
            .map_or_else(anyhow::Error::from, |()| expulsion.into())
    }

    pub(crate) fn set_peers(&mut self, peers: &Arc<Vec<Status>>) {
        let cluster = self.node.store().identity().cluster;
        self.peers = peers
            .iter()
            .filter(|peer| peer.cluster == cluster)
            .map(|peer| (peer.id, peer.clone()))
            .collect();
        self.leases
            .set_linked(self.peers.values().map(|peer| (peer.id, peer.run)));
    }

    pub(crate) fn handle_message(
        &mut self,
        from: NodeId,
        note: MetadataMessage,
    ) -> anyhow::Result<()> {
        if !self.peers.contains_key(&from) {
            return Ok(());
        }
        match note {
            MetadataMessage::Lease(note) => self.leases.handle_message(from, note),
            MetadataMessage::Join => _ = self.applicants.insert(from, None),
            MetadataMessage::Rejoin(predecessor) => {
                _ = self.applicants.insert(from, Some(predecessor))
            }
            MetadataMessage::NoPlace if self.is_rejoining() => {
                return Err(self.expel(Expulsion::Retired));
            }
            MetadataMessage::NoPlace => {}
            MetadataMessage::WouldLose(summary) => self.would_lose = Some(summary),
            MetadataMessage::Raft(_) if self.unsaved.is_some() => {}
            MetadataMessage::Raft(bytes) => {
                let (message, raft) = (Message::parse_from_bytes(&bytes)?, &self.node.raft);
                // A leader names no commit in a heartbeat that this node has not acknowledged.
                if message.msg_type == MessageType::MsgHeartbeat
                    && message.commit > raft.raft_log.last_index()
                {
                    return Err(self.expel(Expulsion::RolledBack));
                }
                // What Raft has no use for is as good as lost, and the protocol allows for that.
                _ = self.node.step(message);
            }
        }
        Ok(())
    }

    /// `now` must have been read after all the notes that were handled so far had arrived.
    pub(crate) fn tick(&mut self, now: SteadyTime, output: &mut impl RaftOutput) {
        if self.unsaved.is_none() {
            self.tick_raft();
        }
        self.leases.tick(now);
        let (me, members) = (
            self.me(),
            self.catalog()
                .roster()
                .into_iter()
                .flat_map(|roster| roster.ids()),
        );
        let (here, others): (Vec<_>, Vec<_>) = members.partition(|&node| node == me);
        // From a minority, it is the others who look dead.
        let is_down = |node: &NodeId| !self.peers.contains_key(node) && self.sees_majority();
        self.reconciler
            .watch(others.into_iter().filter(is_down).collect(), now);
        if here.is_empty() && now >= self.join_at && !self.peers.is_empty() {
            self.join_at = now + JOIN_INTERVAL;
            let request = self
                .node
                .store()
                .predecessor()
                .map_or(MetadataMessage::Join, MetadataMessage::Rejoin);
            for &peer in self.peers.keys() {
                output.send(peer, &request);
            }
        }
    }

    /// Replaces the crate's own random election timeout with one that follows from the seed.
    fn tick_raft(&mut self) {
        if self.node.raft.election_elapsed == 0 {
            self.election_ticks = self.random.usize(ELECTION_TICKS..2 * ELECTION_TICKS);
        }
        self.node
            .raft
            .set_randomized_election_timeout(self.election_ticks);
        self.node.tick();
    }

    /// Does all that follows from the input so far. An error means that this node cannot go on.
    pub(crate) fn advance(
        &mut self,
        now: SteadyTime,
        output: &mut impl RaftOutput,
    ) -> anyhow::Result<()> {
        // A write to the journal may take long, and other nodes' leases should not wait for it.
        self.send_lease_notes(output);
        while let Some((applicant, has_data_of)) = self.applicants.pop_first() {
            self.consider(applicant, has_data_of, now, output);
        }
        while self.settle(now, output)? {
            if self.can_commit() {
                self.propose(now);
            }
            if !self.node.has_ready() {
                break;
            }
            self.take_ready(output)?;
        }
        let acknowledged_index = self.leases.acknowledged_index();
        while let Some(published) = self
            .unacknowledged
            .pop_front_if(|it| it.index <= acknowledged_index)
        {
            output.acknowledge(published.version);
        }
        self.proposer.answer(acknowledged_index, now);
        Ok(())
    }

    /// Proposes to admit a node, unless that would give up data of the member whose name it has.
    fn consider(
        &mut self,
        applicant: NodeId,
        has_data_of: Option<NodeId>,
        now: SteadyTime,
        output: &mut impl RaftOutput,
    ) {
        let catalog = self.catalog();
        let (Some(peer), Some(roster)) = (self.peers.get(&applicant), catalog.roster()) else {
            return;
        };
        // Without a lease, this node may not know all the queues. The applicant asks again.
        if roster.name(applicant).is_some() || now >= self.lease_until() {
            return;
        }
        if let Some(predecessor) = has_data_of {
            if !roster.can_rejoin(&peer.name, predecessor) {
                return output.send(applicant, &MetadataMessage::NoPlace);
            }
            let rejoin = Membership::Rejoin {
                node: applicant,
                name: peer.name.clone(),
                predecessor,
            };
            return self.submit(Command::Membership(rejoin), Box::new(drop), now);
        }
        let predecessor = replacement::predecessor_of(peer, catalog);
        if let Some(member) = predecessor {
            let losses = replacement::losses(catalog, member, |node| self.is_up(node));
            if !losses.is_empty() {
                let summary = replacement::summarize(&losses, 0);
                return output.send(applicant, &MetadataMessage::WouldLose(summary));
            }
        }
        let admit = Membership::AdmitWithoutLoss {
            node: applicant,
            name: peer.name.clone(),
            predecessor,
        };
        self.submit(Command::Membership(admit), Box::new(drop), now);
    }

    /// The lease takes effect first, since the notes may promise that it has ended.
    fn send_lease_notes(&mut self, output: &mut impl RaftOutput) {
        output.set_lease(self.leases.lease_until());
        for (to, note) in self.leases.take_messages() {
            output.send(to, &MetadataMessage::Lease(note));
        }
    }

    /// As far as this node can tell. What is not proposed can be refused for certain.
    fn can_commit(&self) -> bool {
        if self.is_leader() {
            self.sees_majority()
        } else {
            self.peers.contains_key(&NodeId(self.node.raft.leader_id))
        }
    }

    fn sees_majority(&self) -> bool {
        let sees_majority_of = |voters: &[u64]| {
            let up_count = voters.iter().filter(|&&id| self.is_up(NodeId(id))).count();
            up_count > voters.len() / 2
        };
        let applied = &self.node.store().machine.voters;
        sees_majority_of(&applied.voters)
            && (applied.voters_outgoing.is_empty() || sees_majority_of(&applied.voters_outgoing))
    }

    fn is_up(&self, node: NodeId) -> bool {
        node == self.me() || self.peers.contains_key(&node)
    }

    fn change_voters(&mut self) {
        // Raft's configuration takes effect when it is applied. Waiting until a majority has
        // applied the last step keeps any two quorums that can still act within one step.
        if !self.leases.is_membership_acknowledged() {
            return;
        }
        let machine = &self.node.store().machine;
        let change = machine.catalog.roster().and_then(|roster| {
            reconciler::next_change(&self.node.raft, &machine.voters, roster, |node| {
                self.is_up(node)
            })
        });
        if let Some(change) = change {
            // One that is dropped is proposed again.
            _ = self.node.propose_conf_change(Vec::new(), change);
        }
    }

    fn propose(&mut self, now: SteadyTime) {
        let (me, term) = (self.me(), self.node.raft.term);
        if self.is_leader() {
            self.change_voters();
            while let Some(node) = self.reconciler.next_eviction(term, now) {
                self.submit(
                    Command::Membership(Membership::Evict(node)),
                    Box::new(drop),
                    now,
                );
            }
        }
        let origin = || Origin {
            node: me,
            up: self.peers.keys().copied().chain([me]).collect(),
            drained: self
                .peers
                .values()
                .filter(|peer| peer.is_drained())
                .map(|peer| peer.id)
                .collect(),
        };
        if let Some(data) = self.proposer.poll(term, now, origin) {
            // One that is dropped is sent again.
            _ = self.node.propose(Vec::new(), data);
        }
    }

    fn take_ready(&mut self, output: &mut impl RaftOutput) -> anyhow::Result<()> {
        let mut ready = self.node.ready();
        let mut messages = ready.take_messages();
        // A leader may send while it writes, but not in a term that it could forget.
        if self.node.raft.term == self.node.store().saved_term() {
            self.send(std::mem::take(&mut messages), output);
        }
        messages.append(&mut ready.take_persisted_messages());
        let storage = self.node.mut_store();
        if !ready.snapshot().is_empty() {
            storage.install(ready.snapshot())?;
        }
        storage.append(ready.entries());
        ready
            .hs()
            .into_iter()
            .for_each(|hard_state| storage.set_hard_state(hard_state.clone()));
        let (number, committed) = (ready.number(), ready.take_committed_entries());
        self.unsaved = Some(Unsaved {
            number,
            messages,
            committed,
            has_failed: false,
        });
        self.node.advance_append_async(ready);
        Ok(())
    }

    /// Syncs, and does what waited for that. Returns whether it could.
    fn settle(&mut self, now: SteadyTime, output: &mut impl RaftOutput) -> anyhow::Result<bool> {
        if let Some(unsaved) = self.unsaved.take() {
            match self.node.mut_store().save() {
                Err(error) if error.is_fatal() => return Err(error.into()),
                Err(error) => {
                    if !unsaved.has_failed {
                        tracing::error!(%error, "this node takes no part in changes until it can store them");
                    }
                    self.unsaved = Some(Unsaved {
                        has_failed: true,
                        ..unsaved
                    });
                    return Ok(false);
                }
                Ok(()) => self.node.on_persist_ready(unsaved.number),
            }
            self.send(unsaved.messages, output);
            unsaved
                .committed
                .iter()
                .try_for_each(|entry| self.apply(entry, now))?;
            self.node.advance_apply();
        }
        let machine = &mut self.node.mut_store().machine;
        if self.published_index < machine.applied_index {
            self.published_index = machine.applied_index;
            output.publish(&machine.catalog, std::mem::take(&mut machine.changes));
            self.unacknowledged.push_back(Published {
                index: machine.applied_index,
                version: machine.catalog.version(),
            });
            let members = machine.catalog.roster().into_iter().flat_map(Members::ids);
            self.leases
                .set_applied(machine.applied_index, &machine.voters, members.collect());
            self.send_lease_notes(output);
            if let Some(expulsion) = self.membership().expulsion(self.me(), self.run) {
                return Err(self.expel(expulsion));
            }
            match self.node.mut_store().compact() {
                Err(error) if error.is_fatal() => return Err(error.into()),
                Err(error) => tracing::warn!(%error, "cannot compact the catalog's journal"),
                Ok(()) => {}
            }
        }
        Ok(true)
    }

    fn apply(&mut self, entry: &Entry, now: SteadyTime) -> anyhow::Result<()> {
        if entry.entry_type == EntryType::EntryConfChange {
            let voters = self
                .node
                .apply_conf_change(&ConfChange::parse_from_bytes(&entry.data)?)?;
            self.node.mut_store().machine.voters = voters;
        } else if entry.entry_type == EntryType::EntryConfChangeV2 {
            let change = ConfChangeV2::parse_from_bytes(&entry.data)?;
            self.node.mut_store().machine.voters = self.node.apply_conf_change(&change)?;
        } else if !entry.data.is_empty()
            && let Some((mark, outcomes)) = self.node.mut_store().machine.apply(&entry.data)?
        {
            self.proposer
                .handle_applied(mark, outcomes, entry.index, now);
        }
        let machine = &mut self.node.mut_store().machine;
        (machine.applied_index, machine.applied_term) = (entry.index, entry.term);
        Ok(())
    }

    fn send(&mut self, messages: Vec<Message>, output: &mut impl RaftOutput) {
        for message in messages {
            output.send(
                NodeId(message.to),
                &MetadataMessage::Raft(storage::encode(&message)),
            );
            // If it is lost, the next append is rejected and brings another.
            if message.msg_type == MessageType::MsgSnapshot {
                self.node
                    .report_snapshot(message.to, SnapshotStatus::Finish);
            }
        }
    }

    pub(crate) fn me(&self) -> NodeId {
        NodeId(self.node.raft.id)
    }
}
