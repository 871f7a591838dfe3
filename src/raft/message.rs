//! A message between two members of a group. On the wire it is the crate's protobuf.

use bytes::Bytes;
use protobuf::wire_format::WireType;
use protobuf::{CodedOutputStream, Message as _, ProtobufResult};
use raft_rs::eraftpb::{self as proto, MessageType};

use super::log::encode;
use crate::base::NodeId;
use crate::message::LogPosition;

/// The numbers of `Message::entries` and `Entry::data` in the crate's protobuf.
const ENTRIES_FIELD: u32 = 7;
const DATA_FIELD: u32 = 4;
const IN_MEMORY: &str = "a message can be written to memory";

/// Raft allows any message to be lost, repeated or reordered.
#[derive(Debug)]
pub struct Message(pub(super) proto::Message);

/// The kinds of message that a group's user may need to tell apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum MessageKind {
    /// Entries from the leader.
    Append,
    Heartbeat,
    HeartbeatResponse,
    /// Asks for a vote or a pre-vote.
    VoteRequest,
    /// The leader tells its successor to stand for election at once.
    TimeoutNow,
    Snapshot,
    Other,
}

impl Message {
    pub(crate) fn kind(&self) -> MessageKind {
        match self.0.msg_type {
            MessageType::MsgAppend => MessageKind::Append,
            MessageType::MsgHeartbeat => MessageKind::Heartbeat,
            MessageType::MsgHeartbeatResponse => MessageKind::HeartbeatResponse,
            MessageType::MsgRequestVote | MessageType::MsgRequestPreVote => {
                MessageKind::VoteRequest
            }
            MessageType::MsgTimeoutNow => MessageKind::TimeoutNow,
            MessageType::MsgSnapshot => MessageKind::Snapshot,
            _ => MessageKind::Other,
        }
    }

    pub(crate) fn sender(&self) -> NodeId {
        NodeId(self.0.from)
    }

    pub(crate) fn recipient(&self) -> NodeId {
        NodeId(self.0.to)
    }

    pub(crate) fn term(&self) -> u64 {
        self.0.term
    }

    /// The commit index that a heartbeat or an append names.
    pub(crate) fn commit_index(&self) -> u64 {
        self.0.commit
    }

    /// The last entry of the candidate that sent this vote request.
    pub(crate) fn candidate_position(&self) -> LogPosition {
        debug_assert_eq!(self.kind(), MessageKind::VoteRequest);
        LogPosition {
            term: self.0.log_term,
            index: self.0.index,
        }
    }

    /// Appends the message to `buffer`.
    pub(crate) fn encode_into(&self, buffer: &mut Vec<u8>) {
        self.0.write_to_vec(buffer).expect(IN_MEMORY);
    }

    /// The encoded message, in parts. The data of each entry is a part of its own, which is shared
    /// with the log and not copied. Protobuf lets fields come in any order.
    pub(crate) fn encode_in_parts(mut self) -> Vec<Bytes> {
        let entries = self.0.take_entries();
        let mut parts = Vec::with_capacity(1 + 2 * entries.len());
        parts.push(encode(&self.0).into());
        for mut entry in entries {
            let data = entry.take_data();
            parts.push(encode_entry_head(&entry, data.len()).expect(IN_MEMORY));
            parts.push(data);
        }
        parts
    }

    /// The entries in the message share `bytes`, and are not copied.
    #[inline]
    pub(crate) fn decode(bytes: &Bytes) -> anyhow::Result<Self> {
        Ok(Self(proto::Message::parse_from_carllerche_bytes(bytes)?))
    }
}

/// All that comes before an entry's data in a message. `entry` has had its data taken out.
fn encode_entry_head(entry: &proto::Entry, data_bytes: usize) -> ProtobufResult<Bytes> {
    let data_field_bytes = protobuf::rt::tag_size(DATA_FIELD)
        + protobuf::rt::compute_raw_varint32_size(data_bytes as u32)
        + data_bytes as u32;
    let mut head = Vec::new();
    let mut output = CodedOutputStream::vec(&mut head);
    output.write_tag(ENTRIES_FIELD, WireType::WireTypeLengthDelimited)?;
    output.write_raw_varint32(entry.compute_size() + data_field_bytes)?;
    entry.write_to_with_cached_sizes(&mut output)?;
    output.write_tag(DATA_FIELD, WireType::WireTypeLengthDelimited)?;
    output.write_raw_varint32(data_bytes as u32)?;
    output.flush()?;
    drop(output);
    Ok(head.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parts_share_the_entries_and_decode_as_the_message() {
        let entry = |(data_bytes, index)| proto::Entry {
            entry_type: proto::EntryType::EntryConfChangeV2,
            term: 3,
            index,
            data: vec![7u8; data_bytes].into(),
            context: Bytes::from_static(b"context"),
            ..proto::Entry::default()
        };
        let sizes = [20_000, 0, 1, 127, 128];
        let append = proto::Message {
            msg_type: MessageType::MsgAppend,
            to: 2,
            commit: 9,
            entries: sizes.into_iter().zip(10..).map(entry).collect(),
            ..proto::Message::default()
        };
        let parts = Message(append.clone()).encode_in_parts();
        assert_eq!(parts[2].as_ptr(), append.entries[0].data.as_ptr());
        assert_eq!(Message::decode(&parts.concat().into()).unwrap().0, append);
    }
}
