//! A message between two members of a group. On the wire it is the crate's protobuf.

use bytes::Bytes;
use protobuf::Message as _;
use raft_rs::eraftpb::{self as proto, MessageType};

use crate::base::NodeId;
use crate::message::LogPosition;

/// Room for the head of the frame that follows an encoded message in its buffer.
const SPARE_BYTES: usize = 256;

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
        buffer.reserve(self.0.compute_size() as usize + SPARE_BYTES);
        self.0
            .write_to_writer(buffer)
            .expect("a message can be written to memory");
    }

    /// The entries in the message share `bytes`, and are not copied.
    #[inline]
    pub(crate) fn decode(bytes: &Bytes) -> anyhow::Result<Self> {
        Ok(Self(proto::Message::parse_from_carllerche_bytes(bytes)?))
    }
}
