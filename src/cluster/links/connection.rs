//! One byte stream to another node, and the handshake that decides whether it may carry a link.
//!
//! A link outlives its connection when it moves from a relay to a direct connection, so what is
//! queued or half received belongs to the link, and not here.

use std::net::IpAddr;

use bytes::Bytes;

use super::frame::{Decoder, FrameBuffer, FrameKind};
use super::handle::ProbeReply;
use super::peer_table::PeerTable;
use super::tunnel::Tunnel;
use super::wire::{ControlFrame, Heartbeat, Sections};
use super::{LinkError, NodeStatus, Protocols, Refusal};
use crate::base::{Name, NodeId};

/// Time is counted in ticks, and a tick that comes late counts once. So a node that stalls does not
/// blame its peers for the silence.
pub(crate) const MAX_SILENT_TICKS: u32 = 6;
/// The time allowed for connecting, and again for the handshake.
const HANDSHAKE_TICKS: u32 = 15;
const DRAIN_TICKS: u32 = 5;
const MTU_PROBE_INTERVAL_TICKS: u32 = 5;

/// Longer than a jumbo frame, so that it makes a full-size packet. TCP delivers nothing that
/// follows a lost packet, so on a path that drops such packets the peer hears silence.
static MTU_PROBE: [u8; 10 << 10] = [0; _];

/// Names a byte stream for as long as its [`Endpoint`](super::Endpoint) lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamId(pub u64);

/// Who opened a connection, and why.
pub(crate) enum Origin {
    Dialed(Name),
    Accepted(IpAddr),
    /// Opened by the peer, through a relay.
    Relayed,
    /// Dialed only to learn who is there. The reply is taken when it is sent.
    Probe(Option<ProbeReply>),
}

/// The node at the other end.
#[derive(Clone)]
pub(crate) struct Peer {
    /// As of the handshake.
    pub(crate) status: NodeStatus,
    pub(crate) protocols: Protocols,
}

pub(crate) enum State {
    Connecting,
    AwaitingVersions,
    AwaitingHello(Protocols),
    /// With the verdict that this node has sent.
    AwaitingVerdict(Peer, Option<Refusal>),
    /// Each end accepts the other, and full-size packets have passed both ways.
    Established(Peer, Role),
    /// Of no further use, and kept only so that the peer gets its last frames.
    Draining,
}

/// What an established connection does for the link to its peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// It carries no link, and is kept in case it is needed.
    Standby,
    /// `Start` has gone one way, and has yet to come back.
    Starting {
        serial: u64,
    },
    Carrying,
}

pub(crate) struct Connection {
    pub(crate) origin: Origin,
    /// `None` for a direct connection.
    pub(crate) tunnel: Option<Tunnel>,
    pub(crate) state: State,
    pub(crate) decoder: Decoder,
    pub(crate) output: FrameBuffer,
    /// The ticks since it was dialed, connected, established or set to drain, whichever was last.
    pub(crate) age_ticks: u32,
    /// The ticks since the last input.
    pub(crate) silent_ticks: u32,
}

impl Connection {
    pub(crate) fn new(origin: Origin, tunnel: Option<Tunnel>) -> Self {
        Self {
            origin,
            tunnel,
            state: State::Connecting,
            decoder: Decoder::default(),
            output: FrameBuffer::default(),
            age_ticks: 0,
            silent_ticks: 0,
        }
    }

    pub(crate) fn is_direct(&self) -> bool {
        self.tunnel.is_none()
    }

    pub(crate) fn relay(&self) -> Option<NodeId> {
        self.tunnel.as_ref().map(|tunnel| tunnel.id.relay)
    }

    /// The peer and the role, once it is established.
    pub(crate) fn established(&self) -> Option<(&Peer, Role)> {
        match &self.state {
            State::Established(peer, role) => Some((peer, *role)),
            _ => None,
        }
    }

    /// The peer whose link this connection carries.
    pub(crate) fn carried_link(&self) -> Option<NodeId> {
        match &self.state {
            State::Established(peer, Role::Carrying) => Some(peer.status.id),
            _ => None,
        }
    }

    /// Whether it leads to the node of this name, or is an attempt to.
    pub(crate) fn leads_to(&self, name: &Name) -> bool {
        match (&self.origin, &self.state) {
            (Origin::Dialed(dialed), _) => dialed == name,
            (_, State::Established(peer, _)) => peer.status.name == *name,
            _ => false,
        }
    }

    pub(crate) fn set_role(&mut self, new_role: Role) {
        debug_assert!(self.established().is_some());
        if let State::Established(_, role) = &mut self.state {
            *role = new_role;
        }
    }

    pub(crate) fn send(&mut self, frame: &ControlFrame) {
        self.output.push(FrameKind::Control, frame.encode());
    }

    pub(crate) fn begin_handshake(&mut self, protocols: Protocols) {
        self.state = State::AwaitingVersions;
        self.age_ticks = 0;
        self.send(&ControlFrame::Versions {
            protocols,
            release: env!("CARGO_PKG_VERSION").into(),
        });
    }

    pub(crate) fn drain(&mut self) {
        self.state = State::Draining;
        self.age_ticks = 0;
    }

    /// Takes the next frame of the handshake. After an error the connection is draining.
    pub(crate) fn handle_handshake(
        &mut self,
        frame: ControlFrame,
        peers: &PeerTable,
    ) -> Result<(), LinkError> {
        match (std::mem::replace(&mut self.state, State::Draining), frame) {
            (State::AwaitingVersions, ControlFrame::Versions { protocols, release }) => {
                self.handle_versions(protocols, release, peers)
            }
            (State::AwaitingHello(protocols), ControlFrame::Hello(hello)) => {
                self.handle_hello(protocols, hello, peers)
            }
            (State::AwaitingVerdict(peer, ours), ControlFrame::Verdict(theirs)) => {
                self.handle_verdict(peer, ours, theirs, peers)
            }
            _ => Err(LinkError::Violation("a frame out of turn")),
        }
    }

    fn handle_versions(
        &mut self,
        theirs: Protocols,
        release: String,
        peers: &PeerTable,
    ) -> Result<(), LinkError> {
        let ours = peers.protocols();
        if ours.highest_shared(theirs).is_none() {
            return Err(LinkError::Incompatible {
                release,
                theirs,
                ours,
            });
        }
        // The peer reads the hello only if the MTU probe got through, and its verdict then says so.
        self.send_mtu_probe();
        let hello = match self.origin {
            Origin::Probe(_) => None,
            _ => Some(peers.heartbeat().to_sections()),
        };
        self.send(&ControlFrame::Hello(hello));
        self.state = State::AwaitingHello(theirs);
        Ok(())
    }

    fn handle_hello(
        &mut self,
        protocols: Protocols,
        hello: Option<Sections>,
        peers: &PeerTable,
    ) -> Result<(), LinkError> {
        let Some(sections) = hello else {
            self.drain();
            return Ok(());
        };
        let status = Heartbeat::from_sections(&sections)?.status;
        let verdict = match &mut self.origin {
            Origin::Probe(reply) => {
                if let Some(reply) = reply.take() {
                    _ = reply.send(Ok(status));
                }
                self.drain();
                return Ok(());
            }
            Origin::Dialed(name) if *name != status.name => {
                Some(Refusal::Misnamed(status.name.clone()))
            }
            _ => peers.refusal(&status),
        };
        self.send(&ControlFrame::Verdict(verdict.clone()));
        self.state = State::AwaitingVerdict(Peer { status, protocols }, verdict);
        Ok(())
    }

    fn handle_verdict(
        &mut self,
        peer: Peer,
        ours: Option<Refusal>,
        theirs: Option<Refusal>,
        peers: &PeerTable,
    ) -> Result<(), LinkError> {
        // An expelled node must learn that it is, even if it refuses the peer too.
        if let Some(refusal @ Refusal::Expelled(_)) = theirs {
            return Err(LinkError::RefusedByPeer(refusal));
        }
        if let Some(refusal) = ours {
            return Err(LinkError::Refused(refusal));
        }
        if let Some(refusal) = theirs {
            return Err(LinkError::RefusedByPeer(refusal));
        }
        if peer.status.id == peers.own_id() {
            return Err(LinkError::SameIdentity);
        }
        self.state = State::Established(peer, Role::Standby);
        self.age_ticks = 0;
        Ok(())
    }

    /// Counts a tick, and sends a sign of life. Fails if the connection's time is up.
    pub(crate) fn tick(&mut self) -> Result<(), LinkError> {
        self.age_ticks = self.age_ticks.saturating_add(1);
        self.silent_ticks += 1;
        if let Some(tunnel) = &mut self.tunnel {
            tunnel.tick();
        }
        match self.state {
            State::Established(..) if self.silent_ticks > MAX_SILENT_TICKS => {
                Err(LinkError::Silent)
            }
            State::Established(..) => {
                self.keep_alive();
                Ok(())
            }
            State::Draining if self.age_ticks > DRAIN_TICKS => Err(LinkError::Closed),
            _ if self.age_ticks <= HANDSHAKE_TICKS => Ok(()),
            _ => Err(LinkError::Silent),
        }
    }

    /// Whether the handshake has long been stuck at its first full-size packets. Either end may be
    /// the first to give up on it.
    pub(crate) fn is_stuck_at_mtu_probe(&self) -> bool {
        let is_past_small_packets = matches!(
            self.state,
            State::AwaitingHello(_) | State::AwaitingVerdict(..)
        );
        self.is_direct() && is_past_small_packets && self.silent_ticks > MAX_SILENT_TICKS
    }

    fn keep_alive(&mut self) {
        // The frames that already wait will make full-size packets, and show that this node is
        // alive.
        if self.output.len() >= MTU_PROBE.len() {
            return;
        }
        if self.age_ticks.is_multiple_of(MTU_PROBE_INTERVAL_TICKS) {
            self.send_mtu_probe();
        } else {
            self.output.push(FrameKind::Padding, Bytes::new());
        }
    }

    fn send_mtu_probe(&mut self) {
        // A tunnel's packets are those of two direct connections, which have their own probes.
        let padding = if self.is_direct() {
            &MTU_PROBE[..]
        } else {
            &[]
        };
        self.output
            .push(FrameKind::Padding, Bytes::from_static(padding));
    }
}
