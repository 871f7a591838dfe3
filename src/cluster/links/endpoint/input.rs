//! Decodes what arrives on a connection, and passes each frame to the part that handles it.

use super::Endpoint;
use crate::base::NodeId;
use crate::cluster::links::connection::State;
use crate::cluster::links::frame::{Decoded, Fragment, Lane};
use crate::cluster::links::wire::{self, ControlFrame, Heartbeat};
use crate::cluster::links::{LinkError, LinkEvent, PeerBatch, Refusal, StreamId};

impl Endpoint {
    /// Takes the next bytes of a socket or a tunnel, and closes the connection if they are invalid.
    pub(super) fn receive(&mut self, stream: StreamId, bytes: &[u8]) {
        if let Err(why) = self.decode(stream, bytes) {
            self.close(stream, why);
        }
    }

    fn decode(&mut self, stream: StreamId, mut bytes: &[u8]) -> Result<(), LinkError> {
        // Any frame may close the connection, so it is looked up again for each.
        while let Some(connection) = self.connections.get_mut(&stream) {
            if matches!(connection.state, State::Draining) {
                break;
            }
            connection.silent_ticks = 0;
            let carried_link = connection.carried_link();
            match (connection.decoder.decode(&mut bytes)?, carried_link) {
                (None, _) => break,
                (Some(Decoded::Control(frame)), _) => {
                    self.handle_control(stream, wire::decode(&frame)?)?;
                }
                (Some(Decoded::Fragment(fragment)), Some(from)) => {
                    self.handle_fragment(from, fragment)?;
                }
                (Some(Decoded::Fragment(_)), None) => {
                    return Err(LinkError::Violation("a message before the link was up"));
                }
            }
        }
        Ok(())
    }

    fn handle_control(&mut self, stream: StreamId, frame: ControlFrame) -> Result<(), LinkError> {
        let connection = self
            .connections
            .get_mut(&stream)
            .expect("a frame was just read from this connection");
        if connection.established().is_none() {
            self.handle_handshake(stream, frame);
            return Ok(());
        }
        match (frame, connection.carried_link()) {
            (ControlFrame::Status(sections), Some(from)) => {
                let heartbeat = Heartbeat::from_sections(&sections)?;
                self.peers
                    .handle_heartbeat(from, heartbeat, self.now.wall)?;
                self.close_broken_tunnels(from);
                Ok(())
            }
            (ControlFrame::Start { serial }, None) => self.handle_start(stream, serial),
            (ControlFrame::Pause, Some(from)) => self.handle_pause(from),
            (ControlFrame::Resume { serial }, _) => self.handle_resume(stream, serial),
            _ => Err(LinkError::Violation("a frame out of turn")),
        }
    }

    fn handle_handshake(&mut self, stream: StreamId, frame: ControlFrame) {
        let mut connection = self
            .connections
            .remove(&stream)
            .expect("a frame was just read from this connection");
        if let Err(why) = connection.handle_handshake(frame, &self.peers) {
            // The peer needs this node's last frame to give the same reason in its own log.
            connection.drain();
            self.report_failure(&mut connection.origin, &why);
            if let LinkError::RefusedByPeer(Refusal::Expelled(expulsion)) = why {
                self.peers.notify(LinkEvent::Expelled(expulsion));
            }
        }
        let peer = connection.established().map(|(peer, _)| peer.status.id);
        self.connections.insert(stream, connection);
        if let Some(node) = peer {
            self.start_link(node);
        }
    }

    fn handle_fragment(&mut self, from: NodeId, fragment: Fragment) -> Result<(), LinkError> {
        let lane = fragment.lane;
        let link = self.peers.link_mut(from).expect("its connection is open");
        let Some(bytes) = link.reassembler.push(fragment)? else {
            return Ok(());
        };
        match lane {
            Lane::Queue(queue, priority) => {
                let batch = PeerBatch {
                    queue,
                    priority,
                    bytes: bytes.into(),
                };
                self.peers.handle_batch(from, batch)?;
            }
            Lane::Metadata => self.peers.notify(LinkEvent::Metadata(from, bytes)),
            Lane::Request(number) => self.peers.handle_request(from, number, bytes),
            Lane::Response(number) => self.peers.handle_response(from, number, bytes),
            Lane::RelayTo(_) | Lane::RelayFrom(_) if !link.is_direct() => {
                return Err(LinkError::Violation("a tunnel inside a tunnel"));
            }
            Lane::RelayTo(to) => self.forward(from, to, bytes)?,
            Lane::RelayFrom(peer) => self.handle_relayed(from, peer, &bytes)?,
        }
        Ok(())
    }
}
