//! One member's part in the catalog's Raft group. Input and the time go in; notes and snapshots come out through a
//! [`World`]. It blocks on its journal, and on nothing else.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use protobuf::Message as _;
use raft::eraftpb::{ConfChange, Entry, EntryType, Message, MessageType};
use raft::{RawNode, SnapshotStatus, StateRole};
use serde::{Deserialize, Serialize};

use super::ledger::{self, Ledger};
use super::proposer::Proposer;
use super::steward::{self, Steward};
use crate::catalog::{Catalog, Change, Command, Membership, Origin, Reply};
use crate::cluster::link::{Banishment, Run, Standing, Status};
use crate::message::NodeId;

/// How often [`Group::tick`] must be called.
pub const TICK: Duration = Duration::from_millis(100);
const HEARTBEAT_TICKS: usize = 2;
const ELECTION_TICKS: usize = 10;
const JOIN_INTERVAL: Duration = Duration::from_millis(500);

pub trait World {
    fn send(&mut self, to: NodeId, note: &Note);
    /// All of this is synced.
    fn publish(&mut self, catalog: &Catalog, changes: Vec<Change>);
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Note {
    Raft(Vec<u8>),
    /// The sender's clients now see the catalog as of this index.
    Applied(u64),
    /// The sender asks to be admitted.
    Join,
}

pub struct Group {
    node: RawNode<Ledger>,
    run: Run,
    proposer: Proposer,
    steward: Steward,
    /// The nodes of this cluster that there is a link to, and how far each is known to have applied.
    peers: BTreeMap<NodeId, (Status, u64)>,
    /// While there is one, the disk is full and Raft stands still.
    unsaved: Option<Unsaved>,
    published_index: u64,
    join_at: Duration,
}

/// What may be done once the ledger is synced.
struct Unsaved {
    number: u64,
    messages: Vec<Message>,
    committed: Vec<Entry>,
    has_failed: bool,
}

impl Group {
    /// Applies all that the ledger knows to be committed.
    pub fn new(
        ledger: Ledger,
        run: Run,
        shard_count: u16,
        world: &mut impl World,
    ) -> anyhow::Result<Self> {
        let config = raft::Config {
            id: ledger.identity().id.0,
            applied: ledger.machine.applied_index,
            election_tick: ELECTION_TICKS,
            heartbeat_tick: HEARTBEAT_TICKS,
            max_size_per_msg: 1 << 20,
            check_quorum: true,
            pre_vote: true,
            ..raft::Config::default()
        };
        let node = RawNode::new(
            &config,
            ledger,
            &slog::Logger::root(slog::Discard, slog::o!()),
        )?;
        // The catalog is first shown when it is as new as it ever was.
        let published_index = node.raft.raft_log.committed.saturating_sub(1);
        let (steward, peers, unsaved, join_at) = Default::default();
        let mut group = Self {
            node,
            run,
            proposer: Proposer::new(run),
            steward,
            peers,
            unsaved,
            published_index,
            join_at,
        };
        group.advance(Duration::ZERO, world)?;
        group.node.mut_store().set_shard_count(shard_count);
        group.node.mut_store().save()?;
        Ok(group)
    }

    pub fn catalog(&self) -> &Catalog {
        &self.node.store().machine.catalog
    }

    pub fn standing(&self) -> Standing {
        let (ledger, roster) = (
            self.node.store(),
            self.catalog().roster().cloned().unwrap_or_default(),
        );
        Standing {
            cluster: ledger.identity().cluster,
            members: roster.members().map(|(_, name)| name.clone()).collect(),
            retired: roster.retired().clone(),
            runs: ledger
                .machine
                .marks
                .iter()
                .map(|(node, mark)| (*node, mark.run))
                .collect(),
        }
    }

    pub fn is_voter(&self) -> bool {
        self.node
            .store()
            .machine
            .voters
            .voters
            .contains(&self.node.raft.id)
    }

    pub fn is_leader(&self) -> bool {
        self.node.raft.state == StateRole::Leader
    }

    pub fn is_idle(&self) -> bool {
        self.proposer.is_idle()
    }

    pub fn submit(&mut self, command: Command, reply: Reply, now: Duration) {
        self.proposer.submit(command, reply, now);
    }

    /// Spares the cluster the wait for an election, where nobody else can be leading.
    pub fn campaign_if_alone(&mut self) {
        let is_new = self.node.raft.raft_log.last_index() == 1 && self.node.raft.term == 1;
        if self.is_voter() && (is_new || self.node.store().machine.voters.voters.len() == 1) {
            _ = self.node.campaign();
        }
    }

    /// Hands the lead to another node, before a stop. Returns whether there is one to hand it to.
    pub fn resign(&mut self) -> bool {
        let progress = self.node.raft.prs();
        let heirs = self
            .peers
            .keys()
            .filter(|node| self.is_leader() && progress.conf().voters().contains(node.0));
        let heir = heirs
            .max_by_key(|node| progress.get(node.0).map(|peer| peer.matched))
            .copied();
        heir.map(|heir| self.node.transfer_leader(heir.0)).is_some()
    }

    /// Remembers that this node must never take part again, and returns the error to stop with.
    pub fn banish(&mut self, banishment: Banishment) -> anyhow::Error {
        self.node
            .mut_store()
            .edit_identity(|identity| identity.banishment = Some(banishment));
        self.node
            .mut_store()
            .save()
            .map_or_else(anyhow::Error::from, |()| banishment.into())
    }

    pub fn set_peers(&mut self, peers: &Arc<Vec<Status>>) {
        let former = std::mem::take(&mut self.peers);
        for peer in peers
            .iter()
            .filter(|peer| peer.cluster == self.node.store().identity().cluster)
        {
            let applied_index = former.get(&peer.id).map_or(0, |(_, index)| *index);
            self.peers.insert(peer.id, (peer.clone(), applied_index));
        }
    }

    pub fn handle_note(&mut self, from: NodeId, note: Note, now: Duration) -> anyhow::Result<()> {
        let Some((peer, applied_index)) = self.peers.get_mut(&from) else {
            return Ok(());
        };
        match note {
            Note::Applied(index) => *applied_index = index.max(*applied_index),
            Note::Join => {
                let admit = Membership::Admit {
                    node: from,
                    name: peer.name.clone(),
                };
                self.submit(Command::Membership(admit), Box::new(drop), now);
            }
            Note::Raft(_) if self.unsaved.is_some() => {}
            Note::Raft(bytes) => {
                let (message, raft) = (Message::parse_from_bytes(&bytes)?, &self.node.raft);
                // A leader names no commit in a heartbeat that this node has not acknowledged.
                if message.msg_type == MessageType::MsgHeartbeat
                    && message.commit > raft.raft_log.last_index()
                {
                    return Err(self.banish(Banishment::RolledBack));
                }
                // What Raft has no use for is as good as lost, and the protocol allows for that.
                _ = self.node.step(message);
            }
        }
        Ok(())
    }

    pub fn tick(&mut self, now: Duration, world: &mut impl World) {
        if self.unsaved.is_none() {
            self.node.tick();
        }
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
        self.steward
            .watch(others.into_iter().filter(is_down).collect(), now);
        if here.is_empty() && now >= self.join_at && !self.peers.is_empty() {
            self.join_at = now + JOIN_INTERVAL;
            self.peers
                .keys()
                .for_each(|&peer| world.send(peer, &Note::Join));
        }
    }

    /// Does all that follows from the input so far. An error means that this node cannot go on.
    pub fn advance(&mut self, now: Duration, world: &mut impl World) -> anyhow::Result<()> {
        while self.settle(now, world)? {
            if self.can_commit() {
                self.propose(now);
            }
            if !self.node.has_ready() {
                break;
            }
            self.take_ready(world)?;
        }
        let serving = self
            .peers
            .values()
            .filter(|(peer, _)| peer.vitals.is_some());
        self.proposer.answer(
            serving.map(|(_, index)| *index).min().unwrap_or(u64::MAX),
            now,
        );
        Ok(())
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
        let voters = &self.node.store().machine.voters.voters;
        voters
            .iter()
            .filter(|&&id| id == self.me().0 || self.peers.contains_key(&NodeId(id)))
            .count()
            > voters.len() / 2
    }

    fn propose(&mut self, now: Duration) {
        let (me, term) = (self.me(), self.node.raft.term);
        if self.is_leader() {
            if let Some(change) = self
                .catalog()
                .roster()
                .and_then(|roster| steward::next_change(&self.node.raft, roster))
            {
                _ = self.node.propose_conf_change(Vec::new(), change);
            }
            while let Some(node) = self.steward.next_eviction(term, now) {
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
                .filter(|(peer, _)| peer.is_drained())
                .map(|(peer, _)| peer.id)
                .collect(),
        };
        if let Some(data) = self.proposer.poll(term, now, origin) {
            // One that is dropped is sent again.
            _ = self.node.propose(Vec::new(), data);
        }
    }

    fn take_ready(&mut self, world: &mut impl World) -> anyhow::Result<()> {
        let mut ready = self.node.ready();
        let mut messages = ready.take_messages();
        // A leader may send while it writes, but not in a term that it could forget.
        if self.node.raft.term == self.node.store().saved_term() {
            self.send(std::mem::take(&mut messages), world);
        }
        messages.append(&mut ready.take_persisted_messages());
        let ledger = self.node.mut_store();
        if !ready.snapshot().is_empty() {
            ledger.install(ready.snapshot())?;
        }
        ledger.append(ready.entries());
        ready
            .hs()
            .into_iter()
            .for_each(|hard_state| ledger.set_hard_state(hard_state.clone()));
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
    fn settle(&mut self, now: Duration, world: &mut impl World) -> anyhow::Result<bool> {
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
            self.send(unsaved.messages, world);
            unsaved
                .committed
                .iter()
                .try_for_each(|entry| self.apply(entry, now))?;
            self.node.advance_apply();
        }
        let machine = &mut self.node.mut_store().machine;
        if self.published_index < machine.applied_index {
            self.published_index = machine.applied_index;
            world.publish(&machine.catalog, std::mem::take(&mut machine.changes));
            self.peers
                .keys()
                .for_each(|&peer| world.send(peer, &Note::Applied(self.published_index)));
            if let Some(banishment) = self.standing().banishment(self.me(), self.run) {
                return Err(self.banish(banishment));
            }
            match self.node.mut_store().compact() {
                Err(error) if error.is_fatal() => return Err(error.into()),
                Err(error) => tracing::warn!(%error, "cannot compact the catalog's journal"),
                Ok(()) => {}
            }
        }
        Ok(true)
    }

    fn apply(&mut self, entry: &Entry, now: Duration) -> anyhow::Result<()> {
        if entry.entry_type == EntryType::EntryConfChange {
            let voters = self
                .node
                .apply_conf_change(&ConfChange::parse_from_bytes(&entry.data)?)?;
            self.node.mut_store().machine.voters = voters;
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

    fn send(&mut self, messages: Vec<Message>, world: &mut impl World) {
        for message in messages {
            world.send(NodeId(message.to), &Note::Raft(ledger::encode(&message)));
            // If it is lost, the next append is rejected and brings another.
            if message.msg_type == MessageType::MsgSnapshot {
                self.node
                    .report_snapshot(message.to, SnapshotStatus::Finish);
            }
        }
    }

    /// In place of Raft's own random choice, so that a simulation can be repeated.
    #[cfg(test)]
    pub fn set_election_delay(&mut self, ticks: usize) {
        self.node
            .raft
            .set_randomized_election_timeout(ELECTION_TICKS + ticks % ELECTION_TICKS);
    }

    fn me(&self) -> NodeId {
        NodeId(self.node.raft.id)
    }
}
