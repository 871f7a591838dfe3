//! What a Raft log holds, and the trait through which Raft reads it.
//!
//! The `encode` methods write the crate's protobuf, which is part of the data format.

use bytes::Bytes;
use protobuf::Message as _;
use raft_rs::eraftpb as proto;
use raft_rs::{GetEntriesContext, RaftState, StorageError};
use serde::{Deserialize, Serialize};

use super::membership::{from_conf_state, to_conf_state};
use crate::message::{GroupMembers, LogPosition};

/// A group's log, as far as it is in memory. It has no gaps.
///
/// Raft only reads through this trait. It writes through
/// [`GroupHost::write`](super::GroupHost::write), and an entry must be readable as soon as
/// that returns, synced or not.
pub(crate) trait Log {
    /// Names a point in the sequence of writes, so that the group can ask whether it is synced.
    type SyncPoint: Copy;

    /// Read once, when the group starts.
    fn initial_state(&self) -> InitialState;

    /// The position of the entry before the first one. A follower that lacks that entry needs a
    /// snapshot.
    fn base(&self) -> LogPosition;

    /// The index of the last entry, or that of the base if there are no entries.
    fn last_index(&self) -> u64;

    /// `index` is after the base, and no later than the last index.
    fn entry(&self, index: u64) -> &Entry;

    /// A snapshot for a follower. It covers at least the entries up to the base.
    fn snapshot(&self) -> Snapshot;
}

/// What a member has stored from before its start.
pub(crate) struct InitialState {
    pub(crate) hard_state: HardState,
    /// The state machine already reflects the entries up to this one.
    pub(crate) applied_index: u64,
    /// As of `applied_index`.
    pub(crate) members: GroupMembers,
}

/// The state that Raft needs back after a restart, beside the entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct HardState {
    pub(crate) term: u64,
    /// The id of the node that has this member's vote in `term`, or 0 for none.
    pub(crate) vote: u64,
    pub(crate) commit: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub(crate) term: u64,
    pub(crate) index: u64,
    pub(crate) kind: EntryKind,
    pub(crate) data: Bytes,
}

/// This is part of the data format. Format 1 had a `bool` here, which is encoded as the first two
/// variants are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum EntryKind {
    /// A proposal for the state machine, or the empty entry with which a leader begins its term.
    Normal,
    /// A change of one member without joint consensus. Only data format 1 wrote these.
    LegacyMembership,
    /// A [`MembershipChange`](super::MembershipChange).
    Membership,
}

/// A state machine's state as of one entry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Snapshot {
    /// The last entry that the snapshot covers.
    pub(crate) position: LogPosition,
    pub(crate) members: GroupMembers,
    /// Empty if the state travels apart from Raft's messages.
    pub(crate) data: Bytes,
}

impl HardState {
    pub(super) fn from_proto(state: &proto::HardState) -> Self {
        Self {
            term: state.term,
            vote: state.vote,
            commit: state.commit,
        }
    }

    fn to_proto(self) -> proto::HardState {
        proto::HardState {
            term: self.term,
            vote: self.vote,
            commit: self.commit,
            ..proto::HardState::default()
        }
    }
}

impl Entry {
    pub(crate) fn position(&self) -> LogPosition {
        LogPosition {
            term: self.term,
            index: self.index,
        }
    }

    /// What was proposed for the state machine. `None` for the entries that Raft adds itself, and
    /// for changes of members.
    pub(crate) fn proposal(&self) -> Option<&Bytes> {
        let is_proposal = self.kind == EntryKind::Normal && !self.data.is_empty();
        is_proposal.then_some(&self.data)
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        encode(&self.to_proto())
    }

    pub(crate) fn decode(bytes: &[u8]) -> anyhow::Result<Self> {
        Ok(Self::from_proto(proto::Entry::parse_from_bytes(bytes)?))
    }

    #[inline]
    pub(super) fn from_proto(entry: proto::Entry) -> Self {
        let kind = match entry.entry_type {
            proto::EntryType::EntryNormal => EntryKind::Normal,
            proto::EntryType::EntryConfChange => EntryKind::LegacyMembership,
            proto::EntryType::EntryConfChangeV2 => EntryKind::Membership,
        };
        Self {
            term: entry.term,
            index: entry.index,
            kind,
            data: entry.data,
        }
    }

    #[inline]
    fn to_proto(&self) -> proto::Entry {
        let entry_type = match self.kind {
            EntryKind::Normal => proto::EntryType::EntryNormal,
            EntryKind::LegacyMembership => proto::EntryType::EntryConfChange,
            EntryKind::Membership => proto::EntryType::EntryConfChangeV2,
        };
        proto::Entry {
            entry_type,
            term: self.term,
            index: self.index,
            data: self.data.clone(),
            ..proto::Entry::default()
        }
    }
}

impl Snapshot {
    pub(crate) fn encode(&self) -> Vec<u8> {
        encode(&self.to_proto())
    }

    pub(crate) fn decode(bytes: &[u8]) -> anyhow::Result<Self> {
        Ok(Self::from_proto(&proto::Snapshot::parse_from_bytes(bytes)?))
    }

    pub(super) fn from_proto(snapshot: &proto::Snapshot) -> Self {
        let metadata = snapshot.get_metadata();
        Self {
            position: LogPosition {
                term: metadata.term,
                index: metadata.index,
            },
            members: from_conf_state(metadata.get_conf_state()),
            data: snapshot.data.clone(),
        }
    }

    pub(super) fn to_proto(&self) -> proto::Snapshot {
        let mut snapshot = proto::Snapshot::default();
        snapshot.set_data(self.data.clone());
        let metadata = snapshot.mut_metadata();
        metadata.index = self.position.index;
        metadata.term = self.position.term;
        metadata.set_conf_state(to_conf_state(&self.members));
        snapshot
    }
}

pub(super) fn encode(value: &impl protobuf::Message) -> Vec<u8> {
    value
        .write_to_bytes()
        .expect("Raft's messages have no required field")
}

/// Presents a [`Log`] to the crate.
pub(super) struct LogAdapter<L>(pub(super) L);

impl<L: Log> raft_rs::Storage for LogAdapter<L> {
    fn initial_state(&self) -> raft_rs::Result<RaftState> {
        let state = self.0.initial_state();
        Ok(RaftState::new(
            state.hard_state.to_proto(),
            to_conf_state(&state.members),
        ))
    }

    /// Returns the first entry whatever its size, or a large one could never be sent.
    fn entries(
        &self,
        low: u64,
        high: u64,
        max_bytes: impl Into<Option<u64>>,
        _: GetEntriesContext,
    ) -> raft_rs::Result<Vec<proto::Entry>> {
        if low <= self.0.base().index {
            return Err(StorageError::Compacted.into());
        }
        let mut entries = Vec::new();
        let mut room_bytes = max_bytes.into().unwrap_or(u64::MAX);
        for index in low..high {
            let entry = self.0.entry(index);
            let bytes = entry.data.len() as u64;
            if bytes > room_bytes && !entries.is_empty() {
                break;
            }
            room_bytes = room_bytes.saturating_sub(bytes);
            entries.push(entry.to_proto());
        }
        Ok(entries)
    }

    fn term(&self, index: u64) -> raft_rs::Result<u64> {
        let base = self.0.base();
        if index < base.index {
            Err(StorageError::Compacted.into())
        } else if index == base.index {
            Ok(base.term)
        } else if index > self.0.last_index() {
            Err(StorageError::Unavailable.into())
        } else {
            Ok(self.0.entry(index).term)
        }
    }

    fn first_index(&self) -> raft_rs::Result<u64> {
        Ok(self.0.base().index + 1)
    }

    fn last_index(&self) -> raft_rs::Result<u64> {
        Ok(self.0.last_index())
    }

    fn snapshot(&self, _request_index: u64, _to: u64) -> raft_rs::Result<proto::Snapshot> {
        Ok(self.0.snapshot().to_proto())
    }
}
