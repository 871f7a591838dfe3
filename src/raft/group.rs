//! [`RaftGroup`]: how it is configured, what can be asked of it, and its input.

use std::collections::VecDeque;

use raft_rs::eraftpb::{self as proto, MessageType};
use raft_rs::{INVALID_ID, ProgressState, RawNode, SnapshotStatus, StateRole};

use super::log::LogAdapter;
use super::ready::UnsyncedReady;
use super::{ELECTION_TICKS, HardState, Log, MembershipChange, Message, Snapshot, SyncMode};
use crate::base::NodeId;
use crate::message::LogPosition;

const HEARTBEAT_TICKS: usize = 2;

/// One node's part in one Raft group.
///
/// # Calling contract
///
/// 1. Give it input, in any order and amount: messages with [`step`](Self::step), proposals with
///    [`propose`](Self::propose), and ticks with an [`ElectionTimer`](super::ElectionTimer) or an
///    [`ElectionBackoff`](super::ElectionBackoff). Input only changes memory.
/// 2. Call [`advance`](Self::advance). That is the only method that stores, sends or applies
///    anything, all through the [`GroupHost`](super::GroupHost) that it is given.
/// 3. While [`awaits_sync`](Self::awaits_sync), call `advance` again when the disk has synced more.
///
/// The caller may drop applied entries from the front of the log at any time. After any other
/// change to the log's entries, term or vote, it must replace the group with a new one.
pub(crate) struct RaftGroup<L: Log> {
    pub(super) node: RawNode<LogAdapter<L>>,
    pub(super) config: &'static GroupConfig,
    /// Oldest first.
    pub(super) unsynced: VecDeque<UnsyncedReady<L::SyncPoint>>,
    /// How far the state machine has got. After a snapshot this is ahead of the disk for a while.
    pub(super) state_machine_index: u64,
}

/// The ways in which groups differ.
pub(crate) struct GroupConfig {
    pub(crate) sync_mode: SyncMode,
    /// An election timeout is at least [`ELECTION_TICKS`], and less than this.
    pub(crate) max_election_ticks: usize,
    /// How much data one append carries, unless a single entry is larger.
    pub(crate) max_append_bytes: u64,
    /// How many appends may be on their way to one follower.
    pub(crate) max_inflight_appends: usize,
    /// Whether the leader tells followers of each commit at once. Otherwise they learn of it with
    /// the next append or heartbeat.
    pub(crate) announces_commits: bool,
    /// Turns on the `flow_control` module. It is for a group whose heartbeats can overtake its
    /// entries, and relies on links that lose nothing while they are up.
    pub(crate) limits_resends: bool,
    /// Ignores two responses that would mislead the crate: a pre-vote granted for an earlier term,
    /// and a rejection from a follower that has lost entries (see the `lost_entries` module).
    pub(crate) drops_stale_responses: bool,
}

/// What a leader knows of one member's log.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Progress {
    /// The member has acknowledged the entries up to this index.
    pub(crate) matched: u64,
    /// The member has said that it knows the entries up to this index to be committed.
    pub(crate) commit_index: u64,
    pub(crate) replication: Replication,
}

/// How a leader is bringing a member up to date.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Replication {
    /// It is finding out where their logs agree, with one append at a time.
    Probing,
    /// It sends entries as they are proposed.
    Streaming,
    /// It no longer has the entries that the member lacks.
    NeedsSnapshot,
}

/// What became of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stepped {
    Delivered,
    /// See [`GroupConfig::drops_stale_responses`].
    Ignored,
}

/// There is no leader, or the leader is handing over.
#[derive(Debug)]
pub(crate) struct ProposalDropped;

impl<L: Log> RaftGroup<L> {
    /// Starts as a follower. The first [`advance`](Self::advance) applies the entries that the log
    /// knows to be committed.
    pub(crate) fn new(me: NodeId, log: L, config: &'static GroupConfig) -> anyhow::Result<Self> {
        let applied_index = log.initial_state().applied_index;
        let crate_config = raft_rs::Config {
            id: me.0,
            applied: applied_index,
            election_tick: ELECTION_TICKS,
            max_election_tick: config.max_election_ticks,
            heartbeat_tick: HEARTBEAT_TICKS,
            max_size_per_msg: config.max_append_bytes,
            max_inflight_msgs: config.max_inflight_appends,
            check_quorum: true,
            pre_vote: true,
            skip_bcast_commit: !config.announces_commits,
            ..raft_rs::Config::default()
        };
        let logger = slog::Logger::root(slog::Discard, slog::o!());
        Ok(Self {
            node: RawNode::new(&crate_config, LogAdapter(log), &logger)?,
            config,
            unsynced: VecDeque::new(),
            state_machine_index: applied_index,
        })
    }

    pub(crate) fn log(&self) -> &L {
        &self.node.store().0
    }

    pub(crate) fn log_mut(&mut self) -> &mut L {
        &mut self.node.mut_store().0
    }

    pub(crate) fn me(&self) -> NodeId {
        NodeId(self.node.raft.id)
    }

    pub(crate) fn term(&self) -> u64 {
        self.node.raft.term
    }

    /// As it is in memory, which may be ahead of the log.
    pub(crate) fn hard_state(&self) -> HardState {
        HardState::from_proto(&self.node.raft.hard_state())
    }

    pub(crate) fn is_leader(&self) -> bool {
        self.node.raft.state == StateRole::Leader
    }

    /// The leader of the current term, if this member knows of one.
    pub(crate) fn leader(&self) -> Option<NodeId> {
        let id = self.node.raft.leader_id;
        (id != INVALID_ID).then_some(NodeId(id))
    }

    /// A leader that is handing over takes no proposals.
    pub(crate) fn is_transferring_leadership(&self) -> bool {
        self.node.raft.lead_transferee.is_some()
    }

    /// Whether the leader's log may hold a change of members that it has not applied.
    pub(crate) fn is_changing_members(&self) -> bool {
        self.node.raft.has_pending_conf()
    }

    /// The last entry, even if it has not been written yet.
    pub(crate) fn last_position(&self) -> LogPosition {
        LogPosition {
            term: self.node.raft.raft_log.last_term(),
            index: self.last_index(),
        }
    }

    pub(crate) fn last_index(&self) -> u64 {
        self.node.raft.raft_log.last_index()
    }

    /// This member's own disk has the entries up to this index.
    pub(crate) fn synced_index(&self) -> u64 {
        self.node.raft.raft_log.persisted
    }

    pub(crate) fn has_unsynced_entries(&self) -> bool {
        self.synced_index() < self.last_index()
    }

    pub(crate) fn commit_index(&self) -> u64 {
        self.node.raft.raft_log.committed
    }

    /// A snapshot counts as applied only once it is synced.
    pub(crate) fn applied_index(&self) -> u64 {
        self.node.raft.raft_log.applied
    }

    /// `None` if `node` is no member. Only a leader keeps the figures up to date.
    pub(crate) fn progress(&self, node: NodeId) -> Option<Progress> {
        self.node.raft.prs().get(node.0).map(Progress::of)
    }

    /// The progress of every member, this one included. The order is arbitrary, but the same in
    /// every run, because the crate's map has no random seed.
    pub(crate) fn all_progress(&self) -> impl Iterator<Item = (NodeId, Progress)> {
        let members = self.node.raft.prs().iter();
        members.map(|(&id, progress)| (NodeId(id), Progress::of(progress)))
    }

    /// Takes a message from another member.
    pub(crate) fn step(&mut self, message: Message) -> Stepped {
        let message = message.0;
        if self.config.drops_stale_responses
            && (self.is_late_pre_vote(&message) || self.contradicts_acknowledged(&message))
        {
            return Stepped::Ignored;
        }
        let limits_resends = self.config.limits_resends && self.is_leader();
        match message.msg_type {
            MessageType::MsgAppendResponse if limits_resends => self.step_append_response(message),
            MessageType::MsgHeartbeatResponse if limits_resends => {
                self.step_heartbeat_response(message);
            }
            _ => self.step_raw_node(message),
        }
        Stepped::Delivered
    }

    /// A message that the crate refuses is as good as lost, which Raft allows for.
    #[inline]
    pub(super) fn step_raw_node(&mut self, message: proto::Message) {
        _ = self.node.step(message);
    }

    /// A follower passes the proposal on to its leader. Even one that is taken may never commit.
    pub(crate) fn propose(&mut self, data: Vec<u8>) -> Result<(), ProposalDropped> {
        self.node
            .propose(Vec::new(), data)
            .map_err(|_| ProposalDropped)
    }

    /// The change may be dropped, so the caller must propose it until it has been applied.
    pub(crate) fn propose_membership_change(&mut self, change: &MembershipChange) {
        _ = self.node.propose_conf_change(Vec::new(), change.to_proto());
    }

    /// Stands for election without waiting for a timeout.
    pub(crate) fn campaign(&mut self) {
        _ = self.node.campaign();
    }

    /// A follower passes the request on to its leader.
    pub(crate) fn transfer_leadership(&mut self, transferee: NodeId) {
        self.node.transfer_leader(transferee.0);
    }

    /// Becomes a follower that knows of no leader, in the same term.
    pub(crate) fn step_down(&mut self) {
        let raft = &mut self.node.raft;
        if raft.state != StateRole::Follower || raft.leader_id != INVALID_ID {
            raft.become_follower(raft.term, INVALID_ID);
        }
    }

    /// The link to `node` is down, and what was on its way may be lost. If `node` is the leader,
    /// this member stops waiting for its heartbeats.
    pub(crate) fn report_unreachable(&mut self, node: NodeId) {
        self.node.report_unreachable(node.0);
        if self.leader() == Some(node) {
            self.node.raft.election_elapsed = ELECTION_TICKS;
        }
    }

    /// Lets the leader go on with appends to `follower`. If the snapshot is lost, the next append
    /// is rejected and brings another.
    pub(crate) fn report_snapshot_sent(&mut self, follower: NodeId) {
        self.node
            .report_snapshot(follower.0, SnapshotStatus::Finish);
    }

    /// For a snapshot that reached this follower apart from Raft: the message that its present
    /// leader would have sent with it.
    pub(crate) fn snapshot_message(&self, snapshot: &Snapshot) -> Message {
        let raft = &self.node.raft;
        let mut message = proto::Message {
            msg_type: MessageType::MsgSnapshot,
            from: raft.leader_id,
            to: raft.id,
            term: raft.term,
            ..proto::Message::default()
        };
        message.set_snapshot(snapshot.to_proto());
        Message(message)
    }

    /// Drops the messages that the input since the last [`advance`](Self::advance) has produced.
    pub(crate) fn discard_unsent_messages(&mut self) {
        self.node.raft.msgs.clear();
    }
}

impl Progress {
    #[inline]
    fn of(progress: &raft_rs::Progress) -> Self {
        Self {
            matched: progress.matched,
            commit_index: progress.committed_index,
            replication: match progress.state {
                ProgressState::Probe => Replication::Probing,
                ProgressState::Replicate => Replication::Streaming,
                ProgressState::Snapshot => Replication::NeedsSnapshot,
            },
        }
    }
}
