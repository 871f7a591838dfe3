//! Works out which messages a stopped replica has, from its stored messages and whatever is left of
//! its Raft log. It must never leave out a message that may have been confirmed and not acked.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::log_command::{self, Change};
use super::raft_log::StoredLog;
use crate::base::{Seq, SeqMap, SeqSet};
use crate::message::{DeliveryState, Meta};

/// What a replica's entries do to the messages that its last checkpoint left in the store.
#[derive(Default)]
pub(crate) struct Replayed {
    pub(crate) removed: SeqSet,
    /// The messages that lie only in entries.
    pub(crate) added: BTreeMap<Seq, (Meta, Bytes)>,
    pub(crate) delivery_states: SeqMap<DeliveryState>,
}

/// Applies every entry, committed or not. `stored` are the whole messages in the store, and
/// `records` the whole records of the Raft log, in order.
pub(crate) fn replay(stored: &SeqSet, records: &[(Seq, Bytes)]) -> Replayed {
    let log = StoredLog::read(records);
    let applied_state = log.applied_state.as_ref();
    let mut next_index = applied_state.map(|applied_state| applied_state.index + 1);
    let mut next_seq = applied_state.map_or(Seq(0), |applied_state| applied_state.next_seq);
    // A message's number follows from the count of those before it. Once an entry is missing, the
    // numbers from here up are unknown, so later messages get new ones and their acks are ignored.
    let mut unknown_from = None;
    let mut replayed = Replayed::default();
    for entry in &log.entries {
        if unknown_from.is_none() && next_index != Some(entry.index) {
            unknown_from = Some(next_seq);
            next_seq = next_seq.max(stored.iter().last().map_or(Seq(1), Seq::next));
        }
        next_index = Some(entry.index + 1);
        let Some(commands) = entry.proposal() else {
            continue;
        };
        let is_known = |seq: Seq| unknown_from.is_none_or(|first| seq < first);
        for change in log_command::changes(commands) {
            match change {
                Change::Publish(_, Some(kept)) | Change::SaveKeyRecord(kept) => {
                    for (index, meta) in kept.metas().enumerate() {
                        if !stored.contains(next_seq) {
                            let message = kept.run.as_bytes().slice_ref(kept.run.message(index));
                            replayed.added.insert(next_seq, (meta, message));
                        }
                        next_seq = next_seq.next();
                    }
                }
                Change::Remove(seqs) => {
                    let seqs = (seqs.start.0..seqs.end.0).map(Seq);
                    for seq in seqs.filter(|&seq| is_known(seq)) {
                        replayed.added.remove(&seq);
                        replayed.removed.insert(seq);
                    }
                }
                Change::SaveDeliveryState(seq, state) if is_known(seq) => {
                    replayed.delivery_states.insert(seq, state);
                }
                Change::Publish(_, None) | Change::SaveDeliveryState(..) => {}
            }
        }
    }
    replayed
}
