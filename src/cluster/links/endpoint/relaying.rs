//! The endpoint's part in tunnels: as one of the two ends, and as the relay between them.

use super::Endpoint;
use crate::base::{Name, NodeId};
use crate::cluster::links::connection::{Connection, Origin};
use crate::cluster::links::dialer::Route;
use crate::cluster::links::frame::Lane;
use crate::cluster::links::tunnel::{MAX_RELAYED_BYTES, Tunnel, TunnelId, TunnelMessage};
use crate::cluster::links::{LinkError, StreamId};

impl Endpoint {
    pub(super) fn open_tunnel(&mut self, name: Name, route: Route) {
        // The number must not be that of another tunnel. The nonce sets it apart from those of this
        // node's earlier runs, and the lowest bit from those that the peer chooses.
        let own = self.peers.own();
        let unique = own.incarnation.nonce.wrapping_add(self.last_stream);
        let id = TunnelId {
            relay: route.relay,
            peer: route.peer,
            number: (unique << 1) | u64::from(own.id < route.peer),
        };
        self.add_tunnel(id, Origin::Dialed(name));
        self.send_in_tunnel(id, &TunnelMessage::Open);
    }

    fn add_tunnel(&mut self, id: TunnelId, origin: Origin) {
        let mut connection = Connection::new(origin, Some(Tunnel::new(id)));
        connection.begin_handshake(self.peers.protocols());
        self.add_connection(connection);
    }

    pub(super) fn send_in_tunnel(&mut self, id: TunnelId, message: &TunnelMessage) {
        // A link that is itself relayed carries no tunnel.
        if self
            .peers
            .link(id.relay)
            .is_some_and(|link| link.is_direct())
        {
            self.send(id.relay, Lane::RelayTo(id.peer), message.encode(id.number));
        }
    }

    /// Moves what waits for each tunnel to the link to its relay, as far as its window allows.
    pub(super) fn fill_tunnels(&mut self) {
        for stream in self.streams_where(|connection| !connection.is_direct()) {
            while let Some(room) = self.tunnel(stream).map(|tunnel| tunnel.room()) {
                let buffers = self.poll_transmit(stream, room);
                if buffers.is_empty() {
                    break;
                }
                let tunnel = self.tunnel(stream).expect("it was just found");
                let message = tunnel.wrap(&buffers);
                let TunnelId { relay, peer, .. } = tunnel.id;
                self.send(relay, Lane::RelayTo(peer), message);
            }
        }
    }

    /// As the relay, passes on a message of a tunnel between two other nodes.
    pub(super) fn forward(
        &mut self,
        from: NodeId,
        to: NodeId,
        message: Vec<u8>,
    ) -> Result<(), LinkError> {
        // If there is no such link, the sender learns it from this node's status.
        let Some(link) = self.peers.link(to).filter(|link| link.is_direct()) else {
            return Ok(());
        };
        let lane = Lane::RelayFrom(from);
        if link.scheduler.queued_bytes_in(lane) > MAX_RELAYED_BYTES {
            return Err(LinkError::Violation("more to relay than its window allows"));
        }
        self.send(to, lane, message);
        Ok(())
    }

    /// Takes a message that `relay` has passed on from `peer`.
    pub(super) fn handle_relayed(
        &mut self,
        relay: NodeId,
        peer: NodeId,
        bytes: &[u8],
    ) -> Result<(), LinkError> {
        let (number, message) = TunnelMessage::decode(bytes)?;
        let id = TunnelId {
            relay,
            peer,
            number,
        };
        let is_this_tunnel =
            |each: &Connection| each.tunnel.as_ref().is_some_and(|tunnel| tunnel.id == id);
        let stream = self.streams_where(is_this_tunnel).pop();
        match (message, stream) {
            (TunnelMessage::Open, None) => self.add_tunnel(id, Origin::Relayed),
            (TunnelMessage::Open, Some(stream)) => self.close(stream, LinkError::Replaced),
            (TunnelMessage::Data(data), Some(stream)) => {
                self.send_in_tunnel(id, &TunnelMessage::Ack(data.len() as u32));
                self.receive(stream, data);
            }
            (TunnelMessage::Data(_), None) => self.send_in_tunnel(id, &TunnelMessage::Close),
            (TunnelMessage::Ack(byte_count), Some(stream)) => {
                let tunnel = self.tunnel(stream).expect("it was just found");
                tunnel.handle_ack(byte_count as usize);
            }
            (TunnelMessage::Close, Some(stream)) => {
                self.remove_connection(stream, LinkError::Closed)
            }
            (TunnelMessage::Ack(_) | TunnelMessage::Close, None) => {}
        }
        Ok(())
    }

    /// Closes the tunnels through `relay` to nodes that it says it no longer reaches.
    pub(super) fn close_broken_tunnels(&mut self, relay: NodeId) {
        let Some(link) = self.peers.link(relay) else {
            return;
        };
        let reaches = |peer| link.neighbors.iter().any(|neighbor| neighbor.id == peer);
        let broken = self.streams_where(|connection| {
            let tunnel = connection.tunnel.as_ref();
            tunnel.is_some_and(|tunnel| tunnel.id.relay == relay && !reaches(tunnel.id.peer))
        });
        let name = link.peer.name.clone();
        for stream in broken {
            self.close(stream, LinkError::RelayLost(name.clone()));
        }
    }

    fn tunnel(&mut self, stream: StreamId) -> Option<&mut Tunnel> {
        self.connections.get_mut(&stream)?.tunnel.as_mut()
    }
}
