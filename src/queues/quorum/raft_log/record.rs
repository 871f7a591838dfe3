//! The records of a replica's Raft log. All that is serialised here is part of the data format.

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::applied_state::{AppliedState, AppliedStateV1};
use crate::base::Seq;
use crate::message::LogPosition;
use crate::queues::wire;
use crate::raft::{Entry, EntryKind};

/// The trailer of a record, which is one [`wire`] frame.
#[derive(Debug, Serialize, Deserialize)]
pub(super) enum Record {
    /// The payload is the entry's data. It replaces any earlier entries at and after its index.
    Entry {
        term: u64,
        index: u64,
        /// The commit index when the entry was written.
        commit: u64,
        kind: EntryKind,
    },
    /// What data format 1 wrote in place of `State`.
    StateV1 {
        term: u64,
        vote: u64,
        applied_state: AppliedStateV1,
        first_record: Seq,
    },
    /// Only the last of these counts.
    State(SavedState),
}

/// All of a log but its entries.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct SavedState {
    pub(super) term: u64,
    pub(super) vote: u64,
    pub(super) checkpoint: Checkpoint,
    pub(super) acknowledged: LogPosition,
}

/// Says that the store has all that the entries up to `applied_state.index` did.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    pub(super) applied_state: AppliedState,
    /// The records before this one are obsolete.
    pub(super) first_record: Seq,
}

/// An entry as it was read back.
pub(super) struct StoredEntry {
    pub(super) entry: Entry,
    pub(super) record: Seq,
    pub(super) commit: u64,
}

/// The records of a log, sorted by kind.
pub(super) struct DecodedRecords {
    /// The last that was saved.
    pub(super) state: Option<SavedState>,
    /// In the order of writing, including those that are replaced or obsolete.
    pub(super) entries: Vec<StoredEntry>,
}

/// `records` are whole, and in order. The entries share their bytes.
pub(super) fn decode(records: &[(Seq, Bytes)]) -> DecodedRecords {
    let mut state = None;
    let mut entries = Vec::new();
    for (record, bytes) in records {
        let (trailer, payload) = wire::frames(bytes).next().expect("a record is one frame");
        match trailer {
            Record::Entry {
                term,
                index,
                commit,
                kind,
            } => entries.push(StoredEntry {
                entry: Entry {
                    term,
                    index,
                    kind,
                    data: bytes.slice_ref(payload),
                },
                record: *record,
                commit,
            }),
            Record::StateV1 {
                term,
                vote,
                applied_state,
                first_record,
            } => {
                state = Some(SavedState {
                    term,
                    vote,
                    checkpoint: Checkpoint {
                        applied_state: applied_state.into(),
                        first_record,
                    },
                    acknowledged: LogPosition::default(),
                });
            }
            Record::State(saved) => state = Some(saved),
        }
    }
    DecodedRecords { state, entries }
}
