//! One link that is up: what waits to be sent on it, what has partly arrived, and what is known of
//! its peer. All of that survives a move from one connection to another.

use std::collections::BTreeMap;

use bytes::Bytes;
use tokio::sync::oneshot;

use super::clock_offset::ClockOffset;
use super::connection::Peer;
use super::frame::{FrameBuffer, FrameKind, Lane, MAX_MESSAGE_BYTES, Reassembler};
use super::scheduler::Scheduler;
use super::wire::Neighbor;
use super::{ByteChain, LinkError, NodeStatus, Protocols, StreamId};
use crate::base::NodeId;

/// Senders keep to their credit, so only a peer that sends but does not read lets this much pile
/// up.
const MAX_QUEUED_BYTES: usize = 768 << 20;

pub(super) struct Link {
    /// As of the latest heartbeat.
    pub(super) peer: NodeStatus,
    /// Tells this link from earlier and later ones between the same two nodes.
    pub(super) serial: u64,
    /// The connection that carries it.
    pub(super) stream: StreamId,
    /// The node that relays it, if it is not direct.
    pub(super) relay: Option<NodeId>,
    pub(super) flow: Flow,
    /// The nodes to which the peer can relay.
    pub(super) neighbors: Vec<Neighbor>,
    pub(super) scheduler: Scheduler,
    pub(super) reassembler: Reassembler,
    /// The versions that the peer speaks.
    pub(super) protocols: Protocols,
    /// Whether the shards have been told that it is up. Batches and calls need an open link, but
    /// metadata messages do not, since the shards cannot start without those.
    pub(super) is_open: bool,
    /// Goes ahead of all that is scheduled, so that the peer has opened its end of the link before
    /// any batch arrives. A newer status replaces it.
    pub(super) unsent_status: Option<Bytes>,
    /// Where the response to each of this node's requests goes. Dropping these fails the calls.
    pub(super) pending_calls: BTreeMap<u64, oneshot::Sender<Vec<u8>>>,
    pub(super) clock_offset: ClockOffset,
    pub(super) has_clock_warning: bool,
}

/// Whether a link sends, or waits to move to another connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Flow {
    Running,
    /// This node has sent `Pause`, and moves the link to `target` when the peer agrees.
    Moving {
        target: StreamId,
    },
    /// This node has agreed to a `Pause`, and waits for `Resume`.
    Paused,
}

impl Link {
    pub(super) fn new(peer: Peer, serial: u64, stream: StreamId, relay: Option<NodeId>) -> Self {
        Self {
            peer: peer.status,
            serial,
            stream,
            relay,
            flow: Flow::Running,
            neighbors: Vec::new(),
            scheduler: Scheduler::new(),
            reassembler: Reassembler::default(),
            protocols: peer.protocols,
            is_open: false,
            unsent_status: None,
            pending_calls: BTreeMap::new(),
            clock_offset: ClockOffset::default(),
            has_clock_warning: false,
        }
    }

    pub(super) fn is_direct(&self) -> bool {
        self.relay.is_none()
    }

    pub(super) fn has_output(&self) -> bool {
        self.flow == Flow::Running && (self.unsent_status.is_some() || !self.scheduler.is_empty())
    }

    /// Moves frames to `out` until it holds `target_bytes`, or nothing waits.
    pub(super) fn fill(&mut self, out: &mut FrameBuffer, target_bytes: usize) {
        if self.flow != Flow::Running || out.len() >= target_bytes {
            return;
        }
        if let Some(status) = self.unsent_status.take() {
            out.push(FrameKind::Control, status);
        }
        self.scheduler.fill(out, target_bytes);
    }

    /// After an error the link must be closed, since it may not lose a message and stay up.
    pub(super) fn send(&mut self, lane: Lane, message: ByteChain) -> Result<(), LinkError> {
        if self.scheduler.queued_bytes() > MAX_QUEUED_BYTES {
            return Err(LinkError::NotReading);
        }
        if message.len() > MAX_MESSAGE_BYTES {
            return Err(LinkError::Io("a message for it is too long".into()));
        }
        self.scheduler.push(lane, message);
        Ok(())
    }
}
