//! The order of syncing, sending and applying, on two members whose disks the test controls, and
//! the encodings that are part of the data format.

use bytes::Bytes;

use super::*;
use crate::base::NodeId;
use crate::message::{GroupMembers, LogPosition};

const PIPELINED: GroupConfig = config(SyncMode::Pipelined);
const ONE_AT_A_TIME: GroupConfig = config(SyncMode::OneAtATime);
const START: LogPosition = LogPosition { term: 1, index: 1 };

const fn config(sync_mode: SyncMode) -> GroupConfig {
    GroupConfig {
        sync_mode,
        max_election_ticks: 2 * ELECTION_TICKS,
        max_append_bytes: 1 << 20,
        max_inflight_appends: 8,
        announces_commits: true,
        limits_resends: true,
        drops_stale_responses: true,
    }
}

struct MemoryLog {
    voters: Vec<NodeId>,
    entries: Vec<Entry>,
}

impl Log for MemoryLog {
    /// A count of writes.
    type SyncPoint = usize;

    fn initial_state(&self) -> InitialState {
        InitialState {
            hard_state: HardState {
                term: START.term,
                vote: 0,
                commit: START.index,
            },
            applied_index: START.index,
            members: GroupMembers {
                voters: self.voters.clone(),
                ..GroupMembers::default()
            },
        }
    }

    fn base(&self) -> LogPosition {
        START
    }

    fn last_index(&self) -> u64 {
        START.index + self.entries.len() as u64
    }

    fn entry(&self, index: u64) -> &Entry {
        &self.entries[(index - START.index - 1) as usize]
    }

    fn snapshot(&self) -> Snapshot {
        unreachable!("the log drops no entry")
    }
}

#[derive(Default)]
struct Host {
    is_disk_stalled: bool,
    write_count: usize,
    synced_count: usize,
    outbox: Vec<Message>,
    applied: Vec<Bytes>,
}

impl GroupHost<MemoryLog> for Host {
    fn write(&mut self, log: &mut MemoryLog, writes: Writes) -> anyhow::Result<Written<usize>> {
        log.entries.extend(writes.entries);
        if writes.must_sync || writes.hard_state.is_some() {
            self.write_count += 1;
        }
        Ok(Written {
            sync_point: self.write_count,
            is_term_synced: true,
        })
    }

    fn try_sync(&mut self, _: &mut MemoryLog, point: usize) -> anyhow::Result<bool> {
        if !self.is_disk_stalled {
            self.synced_count = self.write_count;
        }
        Ok(point <= self.synced_count)
    }

    fn send(&mut self, _: &mut RaftGroup<MemoryLog>, message: Message) {
        self.outbox.push(message);
    }

    fn apply(
        &mut self,
        _: &mut RaftGroup<MemoryLog>,
        entry: &Entry,
        _: Option<GroupMembers>,
    ) -> anyhow::Result<()> {
        self.applied.extend(entry.proposal().cloned());
        Ok(())
    }
}

struct Member {
    group: RaftGroup<MemoryLog>,
    host: Host,
}

impl Member {
    /// Advances, and hands the messages that come of it to `other`.
    fn send_to(&mut self, other: &mut Member) {
        self.group.advance(&mut self.host).unwrap();
        for message in self.host.outbox.drain(..) {
            other.group.step(message);
        }
    }
}

struct Pair {
    leader: Member,
    follower: Member,
}

impl Pair {
    fn elect(config: &'static GroupConfig) -> Self {
        let member = |id| {
            let log = MemoryLog {
                voters: vec![NodeId(1), NodeId(2)],
                entries: Vec::new(),
            };
            Member {
                group: RaftGroup::new(NodeId(id), log, config).unwrap(),
                host: Host::default(),
            }
        };
        let mut pair = Self {
            leader: member(1),
            follower: member(2),
        };
        pair.leader.group.campaign();
        pair.exchange_messages();
        assert!(pair.leader.group.is_leader());
        pair
    }

    fn exchange_messages(&mut self) {
        for _ in 0..10 {
            self.leader.send_to(&mut self.follower);
            self.follower.send_to(&mut self.leader);
        }
    }

    fn propose(&mut self, data: &str) {
        self.leader.group.propose(data.into()).unwrap();
    }
}

#[test]
fn entry_is_not_committed_until_the_follower_has_synced_it() {
    for config in [&PIPELINED, &ONE_AT_A_TIME] {
        let mut pair = Pair::elect(config);
        pair.follower.host.is_disk_stalled = true;
        pair.propose("order");
        pair.exchange_messages();
        assert!(pair.leader.group.commit_index() < pair.leader.group.last_index());

        pair.follower.host.is_disk_stalled = false;
        pair.exchange_messages();
        assert_eq!(pair.leader.host.applied, ["order"]);
    }
}

#[test]
fn leader_replicates_while_it_syncs_but_does_not_count_its_own_copy() {
    for config in [&PIPELINED, &ONE_AT_A_TIME] {
        let mut pair = Pair::elect(config);
        pair.leader.host.is_disk_stalled = true;
        pair.propose("order");
        pair.exchange_messages();
        let last_index = pair.leader.group.last_index();
        assert_eq!(pair.follower.group.synced_index(), last_index);
        assert!(pair.leader.group.commit_index() < last_index);
    }
}

#[test]
fn only_a_pipelined_group_applies_before_its_commit_index_is_synced() {
    for (config, applied_count) in [(&PIPELINED, 1), (&ONE_AT_A_TIME, 0)] {
        let mut pair = Pair::elect(config);
        pair.propose("order");
        pair.leader.send_to(&mut pair.follower);
        pair.follower.send_to(&mut pair.leader);
        pair.leader.host.is_disk_stalled = true;
        pair.exchange_messages();
        assert_eq!(pair.leader.host.applied.len(), applied_count);
    }
}

#[test]
fn only_a_pipelined_follower_keeps_its_leader_while_its_disk_stalls() {
    for (config, keeps_leader) in [(&PIPELINED, true), (&ONE_AT_A_TIME, false)] {
        let mut pair = Pair::elect(config);
        pair.follower.host.is_disk_stalled = true;
        pair.propose("order");
        for _ in 0..3 * ELECTION_TICKS {
            if pair.leader.group.is_leader() {
                pair.leader.group.tick_leader();
            }
            pair.exchange_messages();
        }
        assert_eq!(pair.leader.group.is_leader(), keeps_leader);
    }
}

#[test]
fn snapshot_keeps_a_joint_configuration() {
    let snapshot = Snapshot {
        position: LogPosition { term: 2, index: 9 },
        members: GroupMembers {
            voters: vec![NodeId(1), NodeId(2)],
            outgoing: vec![NodeId(1), NodeId(3)],
            learners: vec![NodeId(4)],
            learners_next: vec![NodeId(3)],
        },
        data: Bytes::from_static(b"state"),
    };
    assert_eq!(Snapshot::decode(&snapshot.encode()).unwrap(), snapshot);
}

#[test]
fn entry_is_stored_as_the_crates_protobuf() {
    let entry = Entry {
        term: 3,
        index: 6,
        kind: EntryKind::Membership,
        data: Bytes::from_static(b"x"),
    };
    let stored = [0x08, 2, 0x10, 3, 0x18, 6, 0x22, 1, b'x'];
    assert_eq!(entry.encode(), stored);
    assert_eq!(Entry::decode(&stored).unwrap(), entry);
}
