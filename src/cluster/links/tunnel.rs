//! A byte stream between two nodes, carried by their direct links to a third. It stands in for a
//! socket, so everything above it works as on a direct connection.
//!
//! The third node, the relay, keeps no state: it moves each message from one link to the other.
//! It loses a message only when one of those links goes down, and the end of the tunnel that had
//! that link then closes the tunnel. So neither end ever reads past a gap.

use bytes::{Buf, BufMut, Bytes};

use super::LinkError;
use super::scheduler::CHUNK_BYTES;
use crate::base::NodeId;

const MIN_WINDOW_BYTES: usize = 128 << 10;
const MAX_WINDOW_BYTES: usize = 4 << 20;
/// The most that a relay holds for one pair of nodes in one direction. A sender that keeps to its
/// window stays below it.
pub(crate) const MAX_RELAYED_BYTES: usize = 4 * MAX_WINDOW_BYTES;

const HEADER_BYTES: usize = 9;
const MAX_DATA_BYTES: usize = CHUNK_BYTES - HEADER_BYTES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct TunnelId {
    pub(crate) relay: NodeId,
    pub(crate) peer: NodeId,
    /// Chosen by the end that opens the tunnel.
    pub(crate) number: u64,
}

pub(crate) enum TunnelMessage<'a> {
    Open,
    Data(&'a [u8]),
    /// This many more bytes of data have arrived.
    Ack(u32),
    Close,
}

impl<'a> TunnelMessage<'a> {
    pub(crate) fn encode(&self, number: u64) -> Vec<u8> {
        let mut out = Vec::new();
        out.put_u64_le(number);
        match self {
            Self::Open => out.put_u8(0),
            Self::Data(bytes) => {
                out.put_u8(1);
                out.put_slice(bytes);
            }
            Self::Ack(byte_count) => {
                out.put_u8(2);
                out.put_u32_le(*byte_count);
            }
            Self::Close => out.put_u8(3),
        }
        out
    }

    /// Returns the tunnel's number too.
    pub(crate) fn decode(mut bytes: &'a [u8]) -> Result<(u64, Self), LinkError> {
        let malformed = || LinkError::Violation("a relayed message that cannot be read");
        let number = bytes.try_get_u64_le().map_err(|_| malformed())?;
        let message = match bytes.try_get_u8() {
            Ok(0) => Self::Open,
            Ok(1) => Self::Data(bytes),
            Ok(2) => Self::Ack(bytes.try_get_u32_le().map_err(|_| malformed())?),
            Ok(3) => Self::Close,
            _ => return Err(malformed()),
        };
        Ok((number, message))
    }
}

/// One end of a tunnel.
pub(crate) struct Tunnel {
    pub(crate) id: TunnelId,
    unacked_bytes: usize,
    window_bytes: usize,
    acked_this_tick: usize,
}

impl Tunnel {
    pub(crate) fn new(id: TunnelId) -> Self {
        Self {
            id,
            unacked_bytes: 0,
            window_bytes: MIN_WINDOW_BYTES,
            acked_this_tick: 0,
        }
    }

    /// How many bytes the next data message may carry.
    pub(crate) fn room(&self) -> usize {
        let free_bytes = self.window_bytes.saturating_sub(self.unacked_bytes);
        free_bytes.min(MAX_DATA_BYTES)
    }

    /// Encodes a data message, and counts it against the window.
    pub(crate) fn wrap(&mut self, buffers: &[Bytes]) -> Vec<u8> {
        let byte_count = buffers.iter().map(Bytes::len).sum();
        debug_assert!(byte_count <= self.room());
        self.unacked_bytes += byte_count;
        let mut message = TunnelMessage::Data(&[]).encode(self.id.number);
        message.reserve_exact(byte_count);
        for buffer in buffers {
            message.extend_from_slice(buffer);
        }
        message
    }

    pub(crate) fn handle_ack(&mut self, byte_count: usize) {
        self.unacked_bytes = self.unacked_bytes.saturating_sub(byte_count);
        self.acked_this_tick += byte_count;
    }

    /// Nothing overtakes what is already in a tunnel, so the window is what a vote may have to wait
    /// for. Setting it to what got through in the last tick keeps that wait near one tick on a slow
    /// path, and lets the window grow on a fast one.
    pub(crate) fn tick(&mut self) {
        let acked_bytes = std::mem::take(&mut self.acked_this_tick);
        self.window_bytes = acked_bytes.clamp(MIN_WINDOW_BYTES, MAX_WINDOW_BYTES);
    }
}
