//! Lets the survivor of two voters go on once the cluster has retired the other for good.
//!
//! A majority of two is both, so the survivor has every committed entry and nobody else can have been elected. It
//! therefore answers in the other's name, until it has removed that one by an ordinary entry.

use protobuf::Message as _;
use raft::Raft;
use raft::eraftpb::{ConfChange, ConfChangeType, EntryType, Message, MessageType};

use super::Network;
use super::contents::Summary;
use super::raft_log::RaftLog;
use crate::message::NodeId;

/// What the addressee of `message` would say if it agreed to everything, where that is safe to assume.
pub fn answer(
    message: &Message,
    raft: &Raft<RaftLog>,
    applied: &Summary,
    network: &Network,
) -> Option<Message> {
    let (from, to) = (message.to, raft.id);
    let is_pair = applied.voters == [from, to] || applied.voters == [to, from];
    if !network.is_retired(NodeId(from)) || !is_pair || may_have_other_voters(raft, applied) {
        return None;
    }
    let msg_type = match message.msg_type {
        MessageType::MsgRequestPreVote => MessageType::MsgRequestPreVoteResponse,
        MessageType::MsgRequestVote => MessageType::MsgRequestVoteResponse,
        MessageType::MsgAppend | MessageType::MsgSnapshot => MessageType::MsgAppendResponse,
        MessageType::MsgHeartbeat => MessageType::MsgHeartbeatResponse,
        _ => return None,
    };
    Some(Message {
        msg_type,
        from,
        to,
        term: message.term,
        index: raft.raft_log.last_index(),
        ..Message::default()
    })
}

/// An entry that this replica has not applied may be committed, and have made a majority without it possible.
fn may_have_other_voters(raft: &Raft<RaftLog>, applied: &Summary) -> bool {
    let log = &raft.raft_log;
    let unapplied = log
        .store
        .entries_after(applied.index)
        .chain(log.unstable_entries());
    unapplied
        .filter(|entry| entry.entry_type == EntryType::EntryConfChange)
        .any(|entry| {
            let change = ConfChange::parse_from_carllerche_bytes(&entry.data)
                .expect("a leader wrote the change");
            change.change_type == ConfChangeType::AddNode || change.node_id == raft.id
        })
}
