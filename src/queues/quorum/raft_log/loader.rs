//! Reads a replica's Raft log back from its records. It writes nothing.

use bytes::Bytes;

use super::applied_state::AppliedState;
use super::record::{self, Checkpoint, StoredEntry};
use super::{RaftLog, raft_log_queue_id};
use crate::base::{QueueId, Seq, SeqSet};
use crate::raft::{Entry, Log};
use crate::runtime::disk::Disk;
use crate::storage::Store;

/// Reads a log at start-up, as fast as the store loads its records. Call
/// [`advance`](Self::advance) until it returns `true`, and then start the replica with it.
pub(crate) struct Loader {
    /// The id under which the store keeps the records.
    id: QueueId,
    unread: SeqSet,
    whole: Vec<(Seq, Bytes)>,
    damaged: Vec<Seq>,
    next_record: Seq,
}

pub(crate) struct LoadedLog {
    /// If a record that is still needed is damaged, the log ends before it.
    pub(crate) log: RaftLog,
    /// `None` unless there is such damage. The entries are whole and in order, but have gaps.
    pub(crate) entries_after_damage: Option<Vec<Entry>>,
}

/// Whatever can be read of a stopped replica's log. Unlike a [`RaftLog`], it may have gaps.
pub(crate) struct StoredLog {
    /// That of the last checkpoint.
    pub(crate) applied_state: Option<AppliedState>,
    /// The entries after that checkpoint.
    pub(crate) entries: Vec<Entry>,
}

impl Loader {
    /// `records` are those that the store has under [`raft_log_queue_id`]. New ones will be numbered
    /// after them, and from `first_record` at the least.
    pub(crate) fn new(queue: QueueId, records: SeqSet, first_record: Seq) -> Self {
        let last_record = records.iter_from(first_record).last();
        let next_record = last_record.map_or(first_record, Seq::next);
        Self {
            id: raft_log_queue_id(queue),
            unread: records,
            whole: Vec::new(),
            damaged: Vec::new(),
            next_record,
        }
    }

    /// Whether the log has no records at all.
    pub(crate) fn is_empty(&self) -> bool {
        self.unread.is_empty() && self.whole.is_empty() && self.damaged.is_empty()
    }

    pub(crate) fn has_damage(&self) -> bool {
        !self.damaged.is_empty()
    }

    /// Returns whether all has been read. If not, call it again when the store has loaded more.
    pub(crate) fn advance<D: Disk>(&mut self, store: &Store<D>) -> bool {
        while let Some(seq) = self.unread.first() {
            match store.read(self.id, seq, Bytes::copy_from_slice) {
                Some(record) => self.whole.push((seq, record)),
                None if store.is_damaged(self.id, seq) => self.damaged.push(seq),
                None => {
                    store.prefetch(self.id, self.unread.iter());
                    return false;
                }
            }
            self.unread.pop_first();
        }
        true
    }

    /// A log that has never saved its state starts from `initial`.
    pub(crate) fn finish(self, initial: AppliedState) -> LoadedLog {
        debug_assert!(self.unread.is_empty());
        let decoded = record::decode(&self.whole);
        let mut log = match decoded.state {
            Some(state) => {
                let mut log = RaftLog::new(self.id, state.checkpoint, self.next_record);
                log.hard_state.term = state.term;
                log.hard_state.vote = state.vote;
                log.acknowledged_before_loss = state.acknowledged;
                log
            }
            None => {
                let checkpoint = Checkpoint {
                    applied_state: initial,
                    first_record: Seq(0),
                };
                RaftLog::new(self.id, checkpoint, self.next_record)
            }
        };
        let whole = self.whole.iter().map(|&(seq, _)| seq);
        log.records = whole.chain(self.damaged.iter().copied()).collect();

        let first_record = log.checkpoint.first_record;
        let first_damaged = self.damaged.into_iter().find(|&seq| seq >= first_record);
        let mut after_damage: Vec<Entry> = Vec::new();
        for stored in decoded.entries {
            if stored.record < first_record {
                continue;
            }
            let is_usable = first_damaged.is_none_or(|damaged| {
                after_damage.is_empty() && stored.record < damaged && follows_on(&log, &stored)
            });
            if is_usable {
                log.hard_state.commit = log.hard_state.commit.max(stored.commit);
                log.hold(stored.entry, stored.record);
            } else {
                let is_replaced = |last: &mut Entry| last.index >= stored.entry.index;
                while after_damage.pop_if(is_replaced).is_some() {}
                after_damage.push(stored.entry);
            }
        }
        LoadedLog {
            log,
            entries_after_damage: first_damaged.map(|_| after_damage),
        }
    }
}

/// Whether `stored` can be added to `log` without a gap. If the damaged record was the last
/// checkpoint, the entries that followed the one before it may already have been purged.
fn follows_on(log: &RaftLog, stored: &StoredEntry) -> bool {
    let has_checkpoint = log.base.index > 0;
    let possible_indexes = log.base.index + 1..=log.last_index() + 1;
    has_checkpoint && possible_indexes.contains(&stored.entry.index)
}

impl StoredLog {
    /// `records` are the log's whole records, in order.
    pub(crate) fn read(records: &[(Seq, Bytes)]) -> Self {
        let decoded = record::decode(records);
        let mut entries: Vec<StoredEntry> = Vec::new();
        for stored in decoded.entries {
            let is_replaced = |last: &mut StoredEntry| last.entry.index >= stored.entry.index;
            while entries.pop_if(is_replaced).is_some() {}
            entries.push(stored);
        }
        let checkpoint = decoded.state.map(|state| state.checkpoint);
        if let Some(checkpoint) = &checkpoint {
            entries.retain(|stored| stored.record >= checkpoint.first_record);
        }
        Self {
            applied_state: checkpoint.map(|checkpoint| checkpoint.applied_state),
            entries: entries.into_iter().map(|stored| stored.entry).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::NodeId;
    use crate::message::{GroupMembers, LogPosition};
    use crate::queues::quorum::raft_log::record::{Record, SavedState};
    use crate::queues::wire;
    use crate::raft::{EntryKind, HardState};

    fn load(records: Vec<Vec<u8>>) -> RaftLog {
        let mut loader = Loader::new(QueueId(1), SeqSet::default(), Seq(100));
        let records = records.into_iter().map(Bytes::from);
        loader.whole = (1..).map(Seq).zip(records).collect();
        loader.finish(AppliedState::default()).log
    }

    #[test]
    fn records_of_data_format_1_open() {
        // Term 3, a vote for node 8, and a checkpoint at entry 5 of term 2 with voters 8 and 7 and
        // learner 9.
        let state = vec![0, 0, 0, 0, 1, 3, 8, 5, 2, 2, 8, 7, 1, 9, 40, 0, 1];
        // Entry 6 of term 3, which changes the members.
        let entry = vec![0, 0, 0, 0, 0, 3, 6, 5, 1];
        let log = load(vec![state, entry]);

        let restarted = log.initial_state();
        let expected = HardState {
            term: 3,
            vote: 8,
            commit: 5,
        };
        assert_eq!(restarted.hard_state, expected);
        assert_eq!(restarted.members.voters, [NodeId(7), NodeId(8)]);
        assert_eq!(restarted.members.learners, [NodeId(9)]);
        assert_eq!(log.applied_state().next_seq, Seq(40));
        let kinds: Vec<_> = log.entries_after(5).map(|entry| entry.kind).collect();
        assert_eq!(kinds, [EntryKind::LegacyMembership]);
    }

    #[test]
    fn joint_configuration_survives_a_restart_and_a_snapshot() {
        let mut applied_state = AppliedState::founding(&[], Seq(1));
        applied_state.members = GroupMembers {
            voters: vec![NodeId(1), NodeId(2)],
            outgoing: vec![NodeId(1), NodeId(3)],
            learners: vec![NodeId(4)],
            learners_next: vec![NodeId(3)],
        };
        let state = SavedState {
            term: 1,
            vote: 0,
            checkpoint: Checkpoint {
                applied_state: applied_state.clone(),
                first_record: Seq(0),
            },
            acknowledged: LogPosition::default(),
        };
        let mut record = Vec::new();
        wire::put(&mut record, &Record::State(state), &[]);
        let log = load(vec![record]);

        assert_eq!(log.initial_state().members, applied_state.members);
        assert_eq!(log.snapshot().members, applied_state.members);
    }
}
