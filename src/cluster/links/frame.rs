//! Frames: how a byte stream between two nodes is divided.
//!
//! A frame is a header and a payload. The header's layout is the same in every version of the
//! protocol, because the frame that settles the version has one too:
//!
//! | Bytes | Field |
//! |---|---|
//! | 1 | kind |
//! | 4 | length of the payload |
//! | 8 | the queue, node or call that the lane belongs to |
//! | 4 | length of the whole message, of which the payload is one chunk |

use std::collections::{BTreeMap, VecDeque};

use bytes::{Buf, BufMut, Bytes, BytesMut};

use super::byte_chain::ChainReader;
use super::{LinkError, Priority};
use crate::base::{NodeId, QueueId};

pub(crate) const HEADER_BYTES: usize = 17;
pub(crate) const MAX_MESSAGE_BYTES: usize = 1 << 30;
/// Far above what a node sends, so that a later version may send longer frames.
const MAX_PAYLOAD_BYTES: usize = 1 << 20;

/// A sequence of messages that keeps its order. The lanes of a link take turns, chunk by chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Lane {
    /// For the catalog's Raft group.
    Metadata,
    /// The request of the call with this number.
    Request(u64),
    Response(u64),
    Queue(QueueId, Priority),
    /// Tunnel messages that the receiver is to relay to that node.
    RelayTo(NodeId),
    /// Tunnel messages that the sender relays from that node.
    RelayFrom(NodeId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FrameKind {
    /// One whole [`ControlFrame`](super::wire::ControlFrame).
    Control,
    /// Shows that the sender is alive, and that packets of this size get through.
    Padding,
    Chunk {
        lane: Lane,
        message_bytes: usize,
    },
}

impl FrameKind {
    pub(crate) fn header(self, payload_bytes: usize) -> [u8; HEADER_BYTES] {
        debug_assert!(payload_bytes <= MAX_PAYLOAD_BYTES);
        let (kind, id, message_bytes) = match self {
            Self::Control => (0, 0, 0),
            Self::Padding => (1, 0, 0),
            Self::Chunk {
                lane,
                message_bytes,
            } => match lane {
                Lane::Metadata => (2, 0, message_bytes),
                Lane::Request(number) => (3, number, message_bytes),
                Lane::Response(number) => (4, number, message_bytes),
                Lane::Queue(queue, Priority::Control) => (5, queue.0, message_bytes),
                Lane::Queue(queue, Priority::Bulk) => (6, queue.0, message_bytes),
                Lane::RelayTo(node) => (7, node.0, message_bytes),
                Lane::RelayFrom(node) => (8, node.0, message_bytes),
            },
        };
        let mut header = [0; HEADER_BYTES];
        let mut out = &mut header[..];
        out.put_u8(kind);
        out.put_u32_le(payload_bytes as u32);
        out.put_u64_le(id);
        out.put_u32_le(message_bytes as u32);
        header
    }
}

/// A frame whose header has been read.
#[derive(Clone, Copy)]
struct OpenFrame {
    kind: FrameKind,
    missing_bytes: usize,
}

impl OpenFrame {
    fn parse(mut header: &[u8]) -> Result<Self, LinkError> {
        let kind = header.get_u8();
        let payload_bytes = header.get_u32_le() as usize;
        let id = header.get_u64_le();
        let message_bytes = header.get_u32_le() as usize;
        if payload_bytes > MAX_PAYLOAD_BYTES || message_bytes > MAX_MESSAGE_BYTES {
            return Err(LinkError::Violation("a frame that is too long"));
        }
        let chunk = |lane| FrameKind::Chunk {
            lane,
            message_bytes,
        };
        let kind = match kind {
            0 => FrameKind::Control,
            1 => FrameKind::Padding,
            2 => chunk(Lane::Metadata),
            3 => chunk(Lane::Request(id)),
            4 => chunk(Lane::Response(id)),
            5 => chunk(Lane::Queue(QueueId(id), Priority::Control)),
            6 => chunk(Lane::Queue(QueueId(id), Priority::Bulk)),
            7 => chunk(Lane::RelayTo(NodeId(id))),
            8 => chunk(Lane::RelayFrom(NodeId(id))),
            _ => return Err(LinkError::Violation("a frame of an unknown kind")),
        };
        Ok(Self {
            kind,
            missing_bytes: payload_bytes,
        })
    }
}

pub(crate) enum Decoded<'a> {
    Control(Vec<u8>),
    /// The part of a chunk that has arrived. It borrows from the input, so the bytes are copied
    /// only once, into their message.
    Fragment(Fragment<'a>),
}

pub(crate) struct Fragment<'a> {
    pub(crate) lane: Lane,
    message_bytes: usize,
    bytes: &'a [u8],
}

/// Reads frames from a stream that may be cut anywhere.
#[derive(Default)]
pub(crate) struct Decoder {
    header: [u8; HEADER_BYTES],
    header_bytes: usize,
    frame: Option<OpenFrame>,
    /// The payload so far, if `frame` is a control frame.
    control: Vec<u8>,
}

impl Decoder {
    /// Takes bytes from the front of `input`. Returns `None` once it has used them all.
    pub(crate) fn decode<'a>(
        &mut self,
        input: &mut &'a [u8],
    ) -> Result<Option<Decoded<'a>>, LinkError> {
        while !input.is_empty() {
            let mut frame = match self.frame.take() {
                Some(frame) => frame,
                None => {
                    let part = take(input, HEADER_BYTES - self.header_bytes);
                    self.header[self.header_bytes..][..part.len()].copy_from_slice(part);
                    self.header_bytes += part.len();
                    if self.header_bytes < HEADER_BYTES {
                        break;
                    }
                    self.header_bytes = 0;
                    OpenFrame::parse(&self.header)?
                }
            };
            let bytes = take(input, frame.missing_bytes);
            frame.missing_bytes -= bytes.len();
            let is_complete = frame.missing_bytes == 0;
            if !is_complete {
                self.frame = Some(frame);
            }
            match frame.kind {
                FrameKind::Padding => {}
                FrameKind::Control => {
                    self.control.extend_from_slice(bytes);
                    if is_complete {
                        return Ok(Some(Decoded::Control(std::mem::take(&mut self.control))));
                    }
                }
                FrameKind::Chunk {
                    lane,
                    message_bytes,
                } => {
                    return Ok(Some(Decoded::Fragment(Fragment {
                        lane,
                        message_bytes,
                        bytes,
                    })));
                }
            }
        }
        Ok(None)
    }
}

/// Splits up to `count` bytes off the front of `input`.
fn take<'a>(input: &mut &'a [u8], count: usize) -> &'a [u8] {
    let (front, rest) = input.split_at(count.min(input.len()));
    *input = rest;
    front
}

/// The messages that have partly arrived on a link: at most one for each lane.
#[derive(Default)]
pub(crate) struct Reassembler {
    partial: BTreeMap<Lane, Vec<u8>>,
}

impl Reassembler {
    /// Returns the message, if this fragment completes it.
    pub(crate) fn push(&mut self, fragment: Fragment) -> Result<Option<Vec<u8>>, LinkError> {
        let mut message = match self.partial.remove(&fragment.lane) {
            Some(message) => message,
            None => Vec::with_capacity(fragment.message_bytes),
        };
        if message.len() + fragment.bytes.len() > fragment.message_bytes {
            return Err(LinkError::Violation("a chunk that overruns its message"));
        }
        message.extend_from_slice(fragment.bytes);
        if message.len() == fragment.message_bytes {
            return Ok(Some(message));
        }
        self.partial.insert(fragment.lane, message);
        Ok(None)
    }
}

/// Whole frames that wait to be written. Headers and short payloads are gathered in one buffer,
/// and a long payload stays in the buffer of its message.
#[derive(Default)]
pub(crate) struct FrameBuffer {
    sealed: VecDeque<Bytes>,
    /// Comes after all of `sealed`.
    open: BytesMut,
    len: usize,
}

impl FrameBuffer {
    const MAX_COPIED_BYTES: usize = 2 << 10;
    const ALLOCATION_BYTES: usize = 16 << 10;

    pub(crate) fn len(&self) -> usize {
        self.len
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn push(&mut self, kind: FrameKind, payload: Bytes) {
        self.push_header(kind, payload.len());
        self.push_payload(payload);
    }

    /// Adds a frame whose payload is the next `payload_bytes` of `message`.
    pub(crate) fn push_from(
        &mut self,
        kind: FrameKind,
        message: &mut ChainReader,
        payload_bytes: usize,
    ) {
        self.push_header(kind, payload_bytes);
        let left_after = message.remaining() - payload_bytes;
        while message.remaining() > left_after {
            self.push_payload(message.take_part(message.remaining() - left_after));
        }
    }

    fn push_header(&mut self, kind: FrameKind, payload_bytes: usize) {
        self.len += HEADER_BYTES + payload_bytes;
        self.copy(&kind.header(payload_bytes));
    }

    fn push_payload(&mut self, payload: Bytes) {
        if payload.len() <= Self::MAX_COPIED_BYTES {
            self.copy(&payload);
        } else {
            self.seal();
            self.sealed.push_back(payload);
        }
    }

    /// Takes up to `max_bytes` from the front.
    pub(crate) fn take(&mut self, max_bytes: usize) -> Vec<Bytes> {
        self.seal();
        let mut taken = Vec::new();
        let mut room = max_bytes;
        while room > 0
            && let Some(mut buffer) = self.sealed.pop_front()
        {
            if buffer.len() > room {
                self.sealed.push_front(buffer.split_off(room));
            }
            room -= buffer.len();
            self.len -= buffer.len();
            taken.push(buffer);
        }
        taken
    }

    fn copy(&mut self, bytes: &[u8]) {
        // Growing the buffer would copy what it holds.
        if self.open.capacity() - self.open.len() < bytes.len() {
            self.seal();
            self.open.reserve(Self::ALLOCATION_BYTES);
        }
        self.open.extend_from_slice(bytes);
    }

    /// Moves what `open` holds to the end of `sealed`.
    fn seal(&mut self) {
        if !self.open.is_empty() {
            self.sealed.push_back(self.open.split().freeze());
        }
    }
}
