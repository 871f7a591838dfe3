//! Which connection carries the link to a peer. There may be several, because both nodes dial, and
//! both may open tunnels. The node with the lower id is the *chooser*, and the other is the
//! *follower*.
//!
//! To start a link, the chooser sends `Start` on a connection, and the follower sends it back.
//!
//! A relayed link moves to a direct connection without going down, in three frames:
//!
//! 1. The chooser sends `Pause` through the tunnel, and then none of the link's frames.
//! 2. The follower, which now has all of the chooser's frames, does the same.
//! 3. The chooser, which now has all of the follower's, sends `Resume` on the direct connection.

use super::Endpoint;
use crate::base::NodeId;
use crate::cluster::links::connection::{Connection, MAX_SILENT_TICKS, Peer, Role};
use crate::cluster::links::dialer::PROBATION_TICKS;
use crate::cluster::links::link::{Flow, Link};
use crate::cluster::links::wire::ControlFrame;
use crate::cluster::links::{LinkError, StreamId};

const OUT_OF_TURN: LinkError = LinkError::Violation("a frame out of turn");

impl Endpoint {
    fn is_chooser_for(&self, node: NodeId) -> bool {
        self.peers.own_id() < node
    }

    /// Takes the next step towards a link with `node`, if it has none and may have one.
    pub(super) fn start_link(&mut self, node: NodeId) {
        if self.peers.link(node).is_some() || self.peers.is_fenced(node) {
            return;
        }
        let mut starting = None;
        let mut standbys = Vec::new();
        for (&stream, connection) in &self.connections {
            match connection.established() {
                Some((peer, _)) if peer.status.id != node => {}
                Some((_, Role::Starting { serial })) => starting = Some((stream, serial)),
                Some((_, Role::Standby)) => standbys.push(stream),
                _ => {}
            }
        }
        if !self.is_chooser_for(node) {
            // The follower only agrees to a `Start`, which may have had to wait for a fence.
            if let Some((stream, serial)) = starting {
                self.connection_mut(stream)
                    .send(&ControlFrame::Start { serial });
                self.add_link(stream, serial);
            }
            return;
        }
        // The newest direct connection is the likeliest to work.
        let rank = |stream: &StreamId| (self.connections[stream].is_direct(), *stream);
        let best = standbys.into_iter().max_by_key(rank);
        if starting.is_none()
            && let Some(stream) = best
        {
            self.last_serial += 1;
            // The epoch makes serials rise across restarts too.
            let serial = self.peers.own().incarnation.epoch.first_id() + self.last_serial;
            let connection = self.connection_mut(stream);
            connection.set_role(Role::Starting { serial });
            connection.send(&ControlFrame::Start { serial });
        }
    }

    pub(super) fn handle_start(&mut self, stream: StreamId, serial: u64) -> Result<(), LinkError> {
        let (peer, role) = self.established(stream);
        let node = peer.status.id;
        if self.is_chooser_for(node) {
            if role != (Role::Starting { serial }) {
                return Err(OUT_OF_TURN);
            }
            self.add_link(stream, serial);
            return Ok(());
        }
        if role != Role::Standby {
            return Err(OUT_OF_TURN);
        }
        // A `Start` may have been delayed on a connection that the chooser has since given up.
        let is_stale =
            |link: &Link| link.peer.incarnation == peer.status.incarnation && link.serial > serial;
        if self.peers.link(node).is_some_and(is_stale) {
            return Err(LinkError::Replaced);
        }
        let is_earlier_choice = |other: &Connection| {
            let established = other.established();
            established.is_some_and(|(peer, role)| peer.status.id == node && role != Role::Standby)
        };
        for other in self.streams_where(is_earlier_choice) {
            self.close(other, LinkError::Replaced);
        }
        if let Some(connection) = self.connections.get_mut(&stream) {
            connection.set_role(Role::Starting { serial });
            self.start_link(node);
        }
        Ok(())
    }

    fn add_link(&mut self, stream: StreamId, serial: u64) {
        let (peer, _) = self.established(stream);
        // The members may have changed since the handshake.
        if let Some(refusal) = self.peers.refusal(&peer.status) {
            return self.close(stream, LinkError::Refused(refusal));
        }
        let connection = self.connection_mut(stream);
        connection.set_role(Role::Carrying);
        let relay = connection.relay();
        self.peers.add(Link::new(peer, serial, stream, relay));
        self.announce();
    }

    /// Moves relayed links to direct connections that have proved themselves, and closes the
    /// connections that no link needs.
    pub(super) fn promote_or_close_standbys(&mut self) {
        let is_standby = |each: &Connection| matches!(each.established(), Some((_, Role::Standby)));
        for stream in self.streams_where(is_standby) {
            let Some(connection) = self.connections.get(&stream) else {
                continue;
            };
            let Some((Peer { status, .. }, Role::Standby)) = connection.established() else {
                continue;
            };
            let node = status.id;
            let Some(link) = self.peers.link(node) else {
                continue;
            };
            if !self.is_chooser_for(node) || link.flow != Flow::Running {
                continue;
            }
            let is_better = connection.is_direct()
                && !link.is_direct()
                && link.peer.incarnation == status.incarnation;
            if is_better && connection.age_ticks >= self.dialer.probation_ticks(&status.name) {
                self.dialer.record_move(&status.name);
                self.pause(node, Flow::Moving { target: stream });
            } else if !is_better && connection.age_ticks >= PROBATION_TICKS {
                // It was kept this long in case the link had died unnoticed.
                self.close(stream, LinkError::Replaced);
            }
        }
    }

    /// If `silent` carries a direct link, closes the direct standbys from before its silence. They
    /// use the same path, and have only not yet met its fault, so the link would come up on one of
    /// them and go down again.
    pub(super) fn close_standbys_on_path_of(&mut self, silent: StreamId) {
        let connection = &self.connections[&silent];
        let Some(node) = connection.carried_link().filter(|_| connection.is_direct()) else {
            return;
        };
        let shares_the_fault = |other: &Connection| match other.established() {
            Some((peer, Role::Standby)) if peer.status.id == node => {
                other.is_direct() && other.age_ticks >= MAX_SILENT_TICKS
            }
            _ => false,
        };
        for standby in self.streams_where(shares_the_fault) {
            self.close(standby, LinkError::Silent);
        }
    }

    fn pause(&mut self, node: NodeId, flow: Flow) {
        let link = self.peers.link_mut(node).expect("the link is up");
        link.flow = flow;
        let stream = link.stream;
        self.connection_mut(stream).send(&ControlFrame::Pause);
    }

    pub(super) fn handle_pause(&mut self, node: NodeId) -> Result<(), LinkError> {
        let link = self.peers.link(node).expect("its connection is open");
        match link.flow {
            Flow::Running if !self.is_chooser_for(node) => self.pause(node, Flow::Paused),
            Flow::Moving { target } => {
                let serial = link.serial;
                let old = link.stream;
                // If the direct connection has failed meanwhile, the link goes on where it was.
                let has_target = self.connections.contains_key(&target);
                let new = if has_target { target } else { old };
                self.connection_mut(new)
                    .send(&ControlFrame::Resume { serial });
                if new != old {
                    // The follower closes it. Until it has read `Resume`, a close from here would
                    // take its link down.
                    self.connection_mut(old).drain();
                }
                self.resume(node, new);
            }
            Flow::Running | Flow::Paused => return Err(OUT_OF_TURN),
        }
        Ok(())
    }

    pub(super) fn handle_resume(&mut self, stream: StreamId, serial: u64) -> Result<(), LinkError> {
        let (Peer { status, .. }, _) = self.established(stream);
        let is_paused_link = |link: &&Link| {
            link.flow == Flow::Paused
                && link.serial == serial
                && link.peer.incarnation == status.incarnation
        };
        // The link may have gone down here after it was paused.
        let link = self.peers.link(status.id).filter(is_paused_link);
        let old = link.ok_or(LinkError::Replaced)?.stream;
        if stream != old {
            self.connection_mut(old).drain();
        }
        self.resume(status.id, stream);
        if stream != old {
            self.close(old, LinkError::Replaced);
        }
        Ok(())
    }

    fn resume(&mut self, node: NodeId, stream: StreamId) {
        let connection = self.connection_mut(stream);
        connection.set_role(Role::Carrying);
        let relay = connection.relay();
        let link = self.peers.link_mut(node).expect("the link is up");
        if relay.is_none() && !link.is_direct() {
            tracing::info!(node = %link.peer.name, "the link to the node is direct again");
        }
        link.flow = Flow::Running;
        link.stream = stream;
        link.relay = relay;
        self.peers.publish();
        self.announce();
    }

    fn connection_mut(&mut self, stream: StreamId) -> &mut Connection {
        self.connections
            .get_mut(&stream)
            .expect("the connection is open")
    }

    fn established(&self, stream: StreamId) -> (Peer, Role) {
        let established = self.connections[&stream].established();
        let (peer, role) = established.expect("the handshake is over");
        (peer.clone(), role)
    }
}
