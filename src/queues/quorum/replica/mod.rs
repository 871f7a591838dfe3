//! One member of a quorum queue's Raft group.
//!
//! This file has the replica's state and its main step, [`Replica::advance`]. The rest is split by
//! job:
//!
//! | Module | Job |
//! |---|---|
//! | `messages` | What the other replicas send, snapshots included |
//! | `ticks` | Elections, a leader's routine work, and quiescing |
//! | `commit_watch` | Notices a leader whose entries do not get through |
//! | `host` | Stores, sends and applies what Raft produces |
//! | `forgotten` | A replica that has lost entries which it acknowledged |
//! | `generations` | A group that is founded anew |
//! | `body_repair`, `log_repair` | Damage to a message, and to the Raft log |
//!
//! A replica must never bring back a message whose removal it has applied.

mod body_repair;
mod commit_watch;
mod forgotten;
mod generations;
mod host;
mod log_repair;
mod messages;
mod ticks;

pub use self::body_repair::BodyMessage;
use self::body_repair::BodyRepair;
use self::commit_watch::CommitWatch;
use self::log_repair::LogRepair;
use super::checkpoints::Checkpoints;
use super::membership::{self, Reconciler};
use super::raft_log::{AppliedState, LoadedLog, QueueRaft, RaftLog};
use super::snapshot_sender::SnapshotSender;
use super::ticker::Ticker;
use super::{Applied, Loader, ReplicaContext, ReplicaState};
use crate::base::{NodeId, QueueId, Seq, SteadyTime};
use crate::message::{GroupMembers, RaftMetrics};
use crate::queues::engine::Stored;
use crate::raft::{ElectionBackoff, GroupConfig, Message, Replication, SyncMode};
use crate::runtime::disk::Disk;
use crate::storage::{Lsn, Recovered, Store};

const RAFT_CONFIG: GroupConfig = GroupConfig {
    // The shard must never wait for the disk.
    sync_mode: SyncMode::Pipelined,
    // Clients wait out each election, so the timeouts are short. `ElectionBackoff` makes up for it.
    max_election_ticks: 15,
    max_append_bytes: 256 << 10,
    max_inflight_appends: 32,
    // Only the leader serves the queue, so nobody waits for a follower to apply an entry.
    announces_commits: false,
    // Entries are bulk traffic on the links, and heartbeats are not.
    limits_resends: true,
    drops_stale_responses: true,
};

/// # Calling contract
///
/// Give it input with [`handle_message`](Self::handle_message),
/// [`handle_link_change`](Self::handle_link_change) and [`propose`](Self::propose), and then call
/// [`advance`](Self::advance). Call `advance` also:
///
/// - at [`next_timeout`](Self::next_timeout);
/// - when the store has synced, while [`awaits_disk`](Self::awaits_disk);
/// - when the store has loaded a message of the queue;
/// - after [`wake`](Self::wake), when the catalog changes the queue.
pub(crate) struct Replica {
    queue: QueueId,
    raft: QueueRaft,
    state: ReplicaState,
    /// The LSN of the last write of the term or vote. Once the store has synced it, the term, the
    /// vote and `RaftLog::acknowledged_before_loss` survive a crash. Until then a leader's Raft
    /// messages wait for the sync.
    term_and_vote_lsn: Lsn,
    checkpoints: Checkpoints,
    pause: Option<Pause>,
    snapshot_sender: SnapshotSender,
    /// While a snapshot comes in, the first message to ask for next.
    next_snapshot_seq: Option<Seq>,
    ticker: Ticker,
    elections: ElectionBackoff,
    reconciler: Reconciler,
    commit_watch: CommitWatch,
    wanted_transferee: Option<NodeId>,
    /// The latest generation that this replica has seen at work while it was of an earlier one.
    heard_generation: u64,
    body_repair: BodyRepair,
    /// `Some` while the Raft log that was read from the disk is damaged.
    log_repair: Option<Box<LogRepair>>,
}

/// A time in which the replica takes no part in Raft, because its next step relies on what it has
/// just done to the store. For one, a message that it has removed must be gone from the disk before
/// the same sequence number can come in again.
struct Pause {
    until_synced: Lsn,
    then: AfterPause,
}

enum AfterPause {
    Resume,
    /// Shows Raft a snapshot whose messages are in the store.
    InstallSnapshot {
        message: Box<Message>,
        applied_state: Box<AppliedState>,
    },
    FoundGeneration(u64),
}

impl Replica {
    /// One of the queue's `initial` members starts as a voter. Any other waits for a snapshot.
    ///
    /// `loader` has read all of the Raft log, and `found` is what the store has of the messages.
    /// A founder numbers new ones from `least_seq` at the least.
    pub(crate) fn new<D: Disk>(
        queue: QueueId,
        loader: Loader,
        found: Recovered,
        initial: &[NodeId],
        least_seq: Seq,
        context: &mut ReplicaContext<D>,
    ) -> Self {
        let me = context.peers.me();
        let is_first_leader = loader.is_empty() && initial.first() == Some(&me);
        let without_checkpoint = if loader.has_damage() {
            // The damaged record may be its only checkpoint, so it cannot assume that it is new.
            AppliedState::empty(context.generation.number)
        } else if initial.contains(&me) {
            let last_message = found.messages.iter().last();
            let next_seq = last_message.map_or(least_seq, |(seq, _)| seq.next().max(least_seq));
            AppliedState::founding(initial, next_seq)
        } else {
            AppliedState::default()
        };
        let LoadedLog {
            log,
            entries_after_damage,
        } = loader.finish(without_checkpoint);
        let log_repair = entries_after_damage.map(|entries| {
            tracing::error!(
                queue_id = queue.0,
                "a replica's Raft log is damaged: it waits to hear from every other replica of \
                 its queue"
            );
            Box::new(LogRepair::new(entries, context.now.steady))
        });
        let applied_state = log.applied_state().clone();
        let mut replica = Self {
            queue,
            raft: start_raft(me, log),
            elections: ElectionBackoff::new(applied_state.term, &RAFT_CONFIG, context.random),
            state: ReplicaState::new(queue, applied_state, found),
            term_and_vote_lsn: Lsn::default(),
            checkpoints: Checkpoints::default(),
            pause: None,
            snapshot_sender: SnapshotSender::default(),
            next_snapshot_seq: None,
            ticker: Ticker::default(),
            reconciler: Reconciler::default(),
            commit_watch: CommitWatch::default(),
            wanted_transferee: None,
            heard_generation: 0,
            body_repair: BodyRepair::default(),
            log_repair,
        };
        replica.wake(context);
        // Where nobody else can be leading, there is no need to wait for an election timeout.
        let is_sole_voter = replica.members().all_voters().eq([me]);
        let may_lead = !replica.is_barred_from_raft(context) && !replica.has_forgotten_entries();
        if (is_first_leader || is_sole_voter) && may_lead {
            replica.raft.campaign();
        }
        replica
    }

    pub(crate) fn state(&self) -> &ReplicaState {
        &self.state
    }

    pub(crate) fn copy_all_to_store<D: Disk>(&mut self, store: &Store<D>) {
        self.state.copy_all_to_store(store);
    }

    /// The messages as a classic queue takes them over.
    pub(crate) fn into_stored<D: Disk>(mut self, store: &Store<D>) -> Stored {
        self.copy_all_to_store(store);
        self.state.into_stored()
    }

    /// As this replica has applied them. One that has no log yet knows of none.
    pub(crate) fn members(&self) -> &GroupMembers {
        &self.state.applied.members
    }

    /// The term in which this replica leads, once it has applied all that earlier leaders
    /// committed.
    pub(crate) fn established_term(&self) -> Option<u64> {
        is_established_leader(&self.raft, &self.state).then(|| self.raft.term())
    }

    /// How many entries are on their way to being applied, or `None` while nothing may be proposed.
    pub(crate) fn unapplied_count_if_proposable(&self) -> Option<u64> {
        let takes_proposals = self.raft.is_leader() && !self.raft.is_transferring_leadership();
        takes_proposals.then(|| self.raft.last_index() - self.raft.applied_index())
    }

    /// `entry` is a run of [`LogCommand`](super::LogCommand) frames. Call this only while
    /// [`unapplied_count_if_proposable`](Self::unapplied_count_if_proposable) is `Some`.
    pub(crate) fn propose<D: Disk>(&mut self, mut entry: Vec<u8>, context: &mut ReplicaContext<D>) {
        // Limit the spare capacity, since the buffer is held at least until the next checkpoint and
        // the memory budget counts only its length.
        entry.shrink_to(2 * entry.len());
        self.raft
            .propose(entry)
            .expect("a leader that is not handing over takes proposals");
        self.wake(context);
    }

    /// The voter that [`advance`](Self::advance) has found should lead instead of this one. The
    /// caller starts the transfer, once it has proposed all that it holds.
    pub(crate) fn take_wanted_transferee(&mut self) -> Option<NodeId> {
        self.wanted_transferee.take()
    }

    /// Passes the lead to `transferee`, or without one to the voter that is best placed.
    pub(crate) fn transfer_leadership<D: Disk>(
        &mut self,
        transferee: Option<NodeId>,
        context: &mut ReplicaContext<D>,
    ) {
        if self.pause.is_some() {
            return;
        }
        if let Some(transferee) = transferee.or_else(|| self.best_transferee(context)) {
            self.raft.transfer_leadership(transferee);
            self.wake(context);
        }
    }

    /// At the leader, how many of the wanted members vote, have caught up and have no damage.
    /// Operators stop a node on the strength of this, so it must never count a replica that cannot
    /// help elect a leader.
    pub(crate) fn in_sync_count<D: Disk>(&self, context: &ReplicaContext<D>) -> usize {
        // A joint configuration also needs a majority of the outgoing voters, who may have none to
        // spare.
        if !self.raft.is_leader() || self.members().is_joint() {
            return 0;
        }
        let membership_index = self.checkpoints.membership_index();
        let mut in_sync_count: usize = 0;
        let mut unwanted_count = 0;
        for node in self.members().all_voters() {
            // A replica goes by the old voters until it knows that their change is committed.
            let progress = self.raft.progress(node);
            let knows_voters = progress.is_some_and(|it| it.commit_index >= membership_index);
            let is_near = membership::is_near(&self.raft, node, context.peers);
            if !context.wanted.contains(&node) {
                unwanted_count += 1;
            } else if knows_voters && is_near && !self.has_damage(node, context) {
                in_sync_count += 1;
            }
        }
        // A voter that has yet to be removed still raises the majority.
        in_sync_count.saturating_sub(unwanted_count)
    }

    pub(crate) fn report_progress(&self, metrics: &RaftMetrics) {
        metrics.term.set(self.raft.term());
        metrics.last.set(self.raft.last_index());
        metrics.synced.set(self.raft.synced_index());
        metrics.committed.set(self.raft.commit_index());
        metrics.applied.set(self.state.applied.index);
        metrics
            .checkpointed
            .set(self.raft.log().applied_state().index);
    }

    pub(crate) fn check_invariants(&self) {
        let applied_index = self.state.applied.index;
        assert!(
            self.raft.log().applied_state().index <= applied_index,
            "a checkpoint covers entries that are not applied"
        );
        assert!(
            applied_index <= self.raft.commit_index(),
            "an entry was applied before it was committed"
        );
        assert!(
            self.raft.commit_index() <= self.raft.last_index(),
            "a committed entry is missing"
        );
    }

    /// What the replica's Raft entries cost in memory.
    pub(crate) fn held_bytes(&self) -> usize {
        self.raft.log().held_bytes()
    }

    pub(crate) fn awaits_disk(&self) -> bool {
        self.raft.awaits_sync() || self.checkpoints.awaits_disk() || self.pause.is_some()
    }

    pub(crate) fn next_timeout(&self) -> Option<SteadyTime> {
        let body_retry = self.body_repair.next_timeout();
        if self.pause.is_some() {
            return body_retry;
        }
        let log_poll = self.log_repair.as_ref().map(|repair| repair.next_timeout());
        let timeouts = [self.ticker.next_tick(), log_poll, body_retry];
        timeouts.into_iter().flatten().min()
    }

    /// Whether there is input that [`advance`](Self::advance) would act on at once.
    pub(crate) fn has_work(&self) -> bool {
        self.pause.is_none() && self.raft.has_work()
    }

    /// Starts the ticks again if the replica is quiescent, and otherwise puts off quiescing.
    pub(crate) fn wake<D: Disk>(&mut self, context: &mut ReplicaContext<D>) {
        self.ticker.wake(context);
    }

    /// The link to `node` has come up or gone down.
    pub(crate) fn handle_link_change<D: Disk>(
        &mut self,
        node: NodeId,
        is_up: bool,
        context: &mut ReplicaContext<D>,
    ) {
        self.wake(context);
        if !is_up {
            self.commit_watch.record_lost_link();
            self.raft.report_unreachable(node);
        }
    }

    /// Does all that is due. What the replica applies while it is the established leader is added
    /// to `applied`.
    pub(crate) fn advance<D: Disk>(
        &mut self,
        applied: &mut Vec<Applied>,
        context: &mut ReplicaContext<D>,
    ) {
        if self.is_barred_from_raft(context) {
            self.raft.step_down();
        }
        let mut incoming_snapshot = None;
        let synced = context.store.synced();
        if let Some(pause) = self.pause.take_if(|pause| pause.until_synced <= synced) {
            match pause.then {
                AfterPause::Resume => {}
                AfterPause::InstallSnapshot {
                    message,
                    applied_state,
                } => {
                    self.raft.step(*message);
                    incoming_snapshot = Some(applied_state);
                }
                AfterPause::FoundGeneration(number) => self.bootstrap_generation(number, context),
            }
        }
        if self.pause.is_some() {
            return self.repair_bodies(context);
        }
        // A tick goes by the replica's state, which lags Raft's until the snapshot is installed.
        if self.ticker.is_due(context.now.steady) && incoming_snapshot.is_none() {
            self.tick(context);
        }
        self.advance_raft(incoming_snapshot, applied, context);
        if self.raft.is_leader() {
            self.snapshot_sender
                .advance(self.queue, self.raft.term(), &self.state, context);
        }
        self.repair_bodies(context);
        if self.log_repair.is_some() {
            // A checkpoint would remove the damaged record, and a restart would then trust the log.
            return self.repair_log(context);
        }
        self.reclaim_entries(context);
        self.follow_generation(context);
    }

    fn best_transferee<D: Disk>(&self, context: &ReplicaContext<D>) -> Option<NodeId> {
        membership::best_transferee(&self.raft, self.members(), context.wanted, context.peers)
    }

    fn pause_until_synced<D: Disk>(&mut self, then: AfterPause, store: &Store<D>) {
        self.pause = Some(Pause {
            until_synced: store.request_sync(),
            then,
        });
    }

    /// Takes checkpoints, and frees the entries that they cover.
    fn reclaim_entries<D: Disk>(&mut self, context: &mut ReplicaContext<D>) {
        let is_quiescent = self.ticker.is_quiescent();
        self.checkpoints
            .advance(self.raft.log_mut(), &mut self.state, is_quiescent, context);

        // While there is room, a leader keeps the entries that spare a follower a snapshot.
        let mut trim_index = u64::MAX;
        let has_room = self.held_bytes() <= context.limits.soft_limit_bytes / 2
            && !context.is_over_hard_limit();
        if self.raft.is_leader() && has_room {
            for (node, progress) in self.raft.all_progress() {
                if progress.replication == Replication::Streaming && context.peers.reaches(node) {
                    trim_index = trim_index.min(progress.matched);
                }
            }
        }
        self.raft.log_mut().trim(trim_index);
    }

    /// Forgets all but the term, the vote and how far the replica has acknowledged entries. The
    /// messages stay until that is synced, or a crash could leave a log without its messages.
    fn erase_log<D: Disk>(&mut self, context: &mut ReplicaContext<D>) {
        let hard_state = self.raft.hard_state();
        let last_position = self.raft.last_position();
        let mut log = self.raft.log_mut().take();
        log.set_hard_state(hard_state, context.store);
        log.raise_acknowledged(last_position, context.store);
        log.reset(
            AppliedState::empty(self.state.applied.generation),
            context.store,
        );
        self.state.copy_all_to_store(context.store);
        self.restart(log, context);
        self.pause_until_synced(AfterPause::Resume, context.store);
    }

    /// Only for a replica that has no log, on its disk too.
    fn erase_messages<D: Disk>(&mut self, store: &Store<D>) {
        debug_assert!(!self.state.applied.has_log());
        self.state.remove_all(store);
        self.next_snapshot_seq = None;
        self.pause_until_synced(AfterPause::Resume, store);
    }

    /// Starts Raft and the replica's state afresh, from a log that has just been reset.
    fn restart<D: Disk>(&mut self, log: RaftLog, context: &mut ReplicaContext<D>) {
        self.state.restart(log.applied_state().clone());
        self.raft = start_raft(context.peers.me(), log);
        self.checkpoints = Checkpoints::default();
        self.snapshot_sender = SnapshotSender::default();
        self.reconciler = Reconciler::default();
        self.next_snapshot_seq = None;
        self.ticker = Ticker::default();
        self.elections = ElectionBackoff::new(self.raft.term(), &RAFT_CONFIG, context.random);
        self.wake(context);
    }
}

fn start_raft(me: NodeId, log: RaftLog) -> QueueRaft {
    QueueRaft::new(me, log, &RAFT_CONFIG).expect("the configuration is valid")
}

/// A leader that has applied an entry of its own term has applied all that earlier ones committed.
#[inline]
fn is_established_leader(raft: &QueueRaft, state: &ReplicaState) -> bool {
    raft.is_leader() && state.applied.term == raft.term()
}

/// The followers that lack entries which the leader has dropped.
fn followers_needing_snapshots(raft: &QueueRaft) -> Vec<NodeId> {
    raft.all_progress()
        .filter(|(_, progress)| progress.replication == Replication::NeedsSnapshot)
        .map(|(node, _)| node)
        .collect()
}
