//! One node's part in the catalog's Raft group. Input and the time go in, and messages and
//! snapshots of the catalog come out through a [`RaftOutput`]. It blocks on its journal, and on
//! nothing else.
//!
//! A change passes these stages: it is committed, synced and applied; the catalog is *published* to
//! this node's shards; and once no node can serve an older catalog, it is *acknowledged*. Its
//! client must not be answered before that.

mod admission;
mod host;
mod peers;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use self::admission::Admission;
use self::peers::Peers;
use super::lease::{LeaseMessage, Leases};
use super::proposer::Proposer;
use super::reconciler::Evictions;
use super::{CatalogRaft, RaftStorage};
use crate::base::{NodeId, SteadyTime};
use crate::catalog::{Catalog, CatalogChange, Command, Reply};
use crate::cluster::links::{Expulsion, Incarnation, MembershipView, NodeStatus};
use crate::cluster::progress::JournalPosition;
use crate::message::GroupMembers;
use crate::raft::{ELECTION_TICKS, ElectionTimer, GroupConfig, Message, MessageKind, SyncMode};

/// How often [`MetadataRaft::tick`] must be called.
pub(crate) const TICK: Duration = Duration::from_millis(100);

const RAFT_CONFIG: GroupConfig = GroupConfig {
    // A restart drops the messages of any queue that the catalog does not know, so the catalog must
    // never come back older than it was.
    sync_mode: SyncMode::OneAtATime,
    max_election_ticks: 2 * ELECTION_TICKS,
    max_append_bytes: 1 << 20,
    max_inflight_appends: 256,
    // A change is acknowledged only when the followers have applied it too.
    announces_commits: true,
    // All of the group's messages travel in order on one lane of a link.
    limits_resends: false,
    // A member that has lost entries is expelled, and a needless election interrupts no lease.
    drops_stale_responses: false,
};

pub(crate) trait RaftOutput {
    fn send(&mut self, to: NodeId, message: &MetadataMessage);
    /// Shows the shards a new catalog, all of which is synced.
    fn publish(&mut self, catalog: &Catalog, changes: Vec<CatalogChange>);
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

/// # Calling contract
///
/// Give it input with [`set_peers`](Self::set_peers), [`handle_message`](Self::handle_message),
/// [`submit`](Self::submit) and, every [`TICK`], [`tick`](Self::tick). Then call
/// [`advance`](Self::advance). An error from any method means that the node must stop.
pub(crate) struct MetadataRaft {
    raft: CatalogRaft,
    election_timer: ElectionTimer,
    incarnation: Incarnation,
    peers: Peers,
    proposer: Proposer,
    evictions: Evictions,
    leases: Leases,
    admission: Admission,
    publications: Publications,
    /// Whether the last attempt to sync the journal failed, as it does on a full disk.
    is_journal_failing: bool,
}

/// The catalogs that have been shown to this node's shards.
struct Publications {
    /// The index of the latest.
    last_index: u64,
    /// Oldest first.
    unacknowledged: VecDeque<Publication>,
}

struct Publication {
    index: u64,
    version: u64,
}

impl MetadataRaft {
    /// Applies and publishes all that the journal knows to be committed.
    pub(crate) fn new(
        storage: RaftStorage,
        incarnation: Incarnation,
        shard_count: u16,
        seed: u64,
        now: SteadyTime,
        output: &mut impl RaftOutput,
    ) -> anyhow::Result<Self> {
        let me = storage.identity().id;
        let raft = CatalogRaft::new(me, storage, &RAFT_CONFIG)?;
        let publications = Publications {
            // So the catalog is first published when it is as new as it ever was.
            last_index: raft.commit_index().saturating_sub(1),
            unacknowledged: VecDeque::new(),
        };
        let mut group = Self {
            raft,
            election_timer: ElectionTimer::new(seed),
            incarnation,
            peers: Peers::new(me),
            proposer: Proposer::new(incarnation),
            evictions: Evictions::default(),
            leases: Leases::new(me, incarnation, now),
            admission: Admission::new(now),
            publications,
            is_journal_failing: false,
        };
        // The stored entries must be applied with the shard count that they had the first time.
        group.advance(now, output)?;
        let storage = group.raft.log_mut();
        storage.set_shard_count(shard_count);
        storage.save()?;
        Ok(group)
    }

    pub(crate) fn me(&self) -> NodeId {
        self.raft.me()
    }

    pub(crate) fn catalog(&self) -> &Catalog {
        &self.raft.log().state.catalog
    }

    pub(crate) fn membership(&self) -> MembershipView {
        self.raft.log().membership_view()
    }

    /// A node that is being promoted counts only once the joint configuration has been left.
    pub(crate) fn is_voter(&self) -> bool {
        let members = self.raft_members();
        let is_being_promoted = members.is_joint() && !members.outgoing.contains(&self.me());
        members.voters.contains(&self.me()) && !is_being_promoted
    }

    /// Whether every command that was submitted has been answered.
    pub(crate) fn is_idle(&self) -> bool {
        self.proposer.is_idle()
    }

    /// Whether this node waits to be given back its former place.
    pub(crate) fn is_rejoining(&self) -> bool {
        self.raft.log().predecessor().is_some()
    }

    pub(crate) fn saved_position(&self) -> JournalPosition {
        self.raft.log().saved_position()
    }

    pub(crate) fn lease_until(&self) -> SteadyTime {
        self.leases.lease_until()
    }

    /// To be called at a clean stop, once the node serves no client.
    pub(crate) fn release_lease(&mut self) {
        self.leases.release();
    }

    /// Whether every linked node has heard of the release.
    pub(crate) fn is_release_known(&self) -> bool {
        self.leases.is_release_known()
    }

    /// `reply` is called from a later `advance`, when the change is acknowledged or has timed out.
    pub(crate) fn submit(&mut self, command: Command, reply: Reply, now: SteadyTime) {
        self.proposer.submit(command, reply, now);
    }

    /// Spares the cluster the wait for an election, where nobody else can be leading.
    pub(crate) fn campaign_if_alone(&mut self) {
        let is_just_founded = self.raft.last_index() == 1 && self.raft.term() == 1;
        let has_one_voter = self.raft_members().voters.len() == 1;
        if self.is_voter() && (is_just_founded || has_one_voter) {
            self.raft.campaign();
        }
    }

    /// Hands the lead to the linked voter with most entries, before a stop. Returns whether this
    /// node leads and there is such a voter.
    pub(crate) fn resign(&mut self) -> bool {
        if !self.raft.is_leader() {
            return false;
        }
        let transferee = self
            .peers
            .linked()
            .filter(|&node| self.raft_members().is_voter(node))
            .max_by_key(|&node| self.raft.progress(node).map(|progress| progress.matched));
        if let Some(transferee) = transferee {
            self.raft.transfer_leadership(transferee);
        }
        transferee.is_some()
    }

    /// Remembers that this node must never take part again, and returns the error to stop with.
    pub(crate) fn expel(&mut self, expulsion: Expulsion) -> anyhow::Error {
        self.raft.log_mut().record_expulsion(expulsion)
    }

    /// `linked` is every node that there is a link to, of this cluster or not.
    pub(crate) fn set_peers(&mut self, linked: &Arc<Vec<NodeStatus>>) {
        self.peers
            .set_linked(linked, self.raft.log().identity().cluster);
        self.leases.set_linked(self.peers.incarnations());
    }

    pub(crate) fn handle_message(
        &mut self,
        from: NodeId,
        message: MetadataMessage,
    ) -> anyhow::Result<()> {
        if !self.peers.is_linked(from) {
            return Ok(());
        }
        match message {
            MetadataMessage::Raft(bytes) => self.handle_raft_message(bytes.into())?,
            MetadataMessage::Lease(message) => self.leases.handle_message(from, message),
            MetadataMessage::Join => self.admission.add_applicant(from, None),
            MetadataMessage::Rejoin(predecessor) => {
                self.admission.add_applicant(from, Some(predecessor));
            }
            MetadataMessage::WouldLose(summary) => self.admission.record_refusal(summary),
            MetadataMessage::NoPlace if self.is_rejoining() => {
                return Err(self.expel(Expulsion::Retired));
            }
            MetadataMessage::NoPlace => {}
        }
        Ok(())
    }

    fn handle_raft_message(&mut self, bytes: Bytes) -> anyhow::Result<()> {
        if self.is_raft_halted() {
            return Ok(());
        }
        let message = Message::decode(&bytes)?;
        // A leader's heartbeat names no commit that this node has not acknowledged. If the log is
        // shorter, the data directory is an old copy.
        let is_heartbeat = message.kind() == MessageKind::Heartbeat;
        if is_heartbeat && message.commit_index() > self.raft.last_index() {
            return Err(self.expel(Expulsion::RolledBack));
        }
        self.raft.step(message);
        Ok(())
    }

    /// `now` must have been read after all the messages that were handled so far had arrived.
    pub(crate) fn tick(&mut self, now: SteadyTime, output: &mut impl RaftOutput) {
        if !self.is_raft_halted() {
            self.election_timer.tick(&mut self.raft);
        }
        self.leases.tick(now);
        let down = self.members_down();
        self.evictions.set_down(&down, now);
        self.ask_for_admission(now, output);
    }

    /// Does all that follows from the input so far.
    pub(crate) fn advance(
        &mut self,
        now: SteadyTime,
        output: &mut impl RaftOutput,
    ) -> anyhow::Result<()> {
        // A write to the journal may take long, and other nodes' leases should not wait for it.
        flush_leases(&mut self.leases, output);
        self.consider_applicants(now, output);
        self.advance_raft(now, output)?;

        let acknowledged_index = self.leases.acknowledged_index();
        let unacknowledged = &mut self.publications.unacknowledged;
        while let Some(oldest) = unacknowledged.pop_front_if(|it| it.index <= acknowledged_index) {
            output.acknowledge(oldest.version);
        }
        self.proposer.answer(acknowledged_index, now);
        Ok(())
    }

    /// As of the last applied entry. They follow the catalog's members, some steps behind.
    fn raft_members(&self) -> &GroupMembers {
        &self.raft.log().state.raft_members
    }

    /// While the journal cannot be synced, Raft gets neither messages nor ticks.
    fn is_raft_halted(&self) -> bool {
        self.raft.awaits_sync()
    }

    /// None if this node is in a minority, since from there it is the others who look dead.
    fn members_down(&self) -> Vec<NodeId> {
        if !self.peers.sees_quorum(self.raft_members()) {
            return Vec::new();
        }
        let members = self.raft.log().state.member_ids();
        members.filter(|&node| !self.peers.is_up(node)).collect()
    }
}

/// The lease takes effect first, since the messages may promise that it has ended.
fn flush_leases(leases: &mut Leases, output: &mut impl RaftOutput) {
    output.set_lease(leases.lease_until());
    for (to, message) in leases.take_messages() {
        output.send(to, &MetadataMessage::Lease(message));
    }
}
