//! All of a node's links, as one state machine. It does no I/O, reads no clock, and draws no random
//! numbers, so the same calls always have the same results.

mod input;
mod relaying;
mod selection;

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::mpsc::UnboundedReceiver;

use super::connection::{Connection, Origin, State};
use super::dialer::Dialer;
use super::frame::Lane;
use super::handle::LinkCommand;
use super::peer_table::PeerTable;
use super::tunnel::TunnelMessage;
use super::{LinkError, LinkEvent, Links, MembershipView, NodeStatus, Protocols, StreamId};
use crate::base::{Name, NodeId, Now, SteadyTime};

const TICK: Duration = Duration::from_millis(200);
/// A node that cannot link keeps trying, so the same warning is given only this often.
const WARNING_INTERVAL: Duration = Duration::from_secs(30);
/// Bounds the warnings about callers in one interval, since anybody can cause those.
const MAX_CALLER_WARNINGS: usize = 64;

pub struct EndpointConfig {
    pub own: NodeStatus,
    pub membership: MembershipView,
    /// Whom to dial besides the members.
    pub seeds: Vec<Name>,
    /// [`Protocols::SUPPORTED`], except in a test.
    pub protocols: Protocols,
    pub on_event: Box<dyn Fn(LinkEvent) + Send>,
}

/// What the endpoint wants done with a socket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Action {
    /// Connect to the node of this name. Report the result with [`Endpoint::handle_connected`] or
    /// [`Endpoint::handle_closed`].
    Dial { stream: StreamId, name: Name },
    /// Close the stream, or give up dialing it. What it has not sent may be dropped.
    Close(StreamId),
}

/// A node's end of all its links.
///
/// Its owner provides reliable byte streams whose other ends have proved that they know the
/// cluster's secret, and drives it so:
///
/// 1. Report what happens with the `handle_` methods. Call [`Self::handle_commands`] when a
///    [`Links`] handle may have been used, and [`Self::handle_timeout`] at [`Self::poll_timeout`].
/// 2. After any of those, call [`Self::poll_action`] until it returns `None`.
/// 3. Then call [`Self::poll_transmit`] for each stream that can take bytes. Ask for little more
///    than the network takes at once: a heartbeat cannot overtake what has been handed out.
///
/// A call about a stream that is closed does nothing. The endpoint calls the
/// [`LinkListener`](super::LinkListener) and `on_event` from inside the `handle_` methods.
pub struct Endpoint {
    peers: PeerTable,
    dialer: Dialer,
    /// Those over a socket and those in a tunnel. The endpoint's owner knows only the former.
    connections: BTreeMap<StreamId, Connection>,
    commands: UnboundedReceiver<LinkCommand>,
    actions: VecDeque<Action>,
    /// As of the latest call.
    now: Now,
    next_tick: SteadyTime,
    last_stream: u64,
    last_serial: u64,
    /// When each recent warning was logged, by its text.
    warned_at: BTreeMap<String, SteadyTime>,
}

impl Endpoint {
    pub fn new(config: EndpointConfig, now: Now) -> (Self, Links) {
        let (links, commands) = Links::new(config.protocols);
        let dialer = Dialer::new(config.own.name.clone(), config.seeds);
        let peers = PeerTable::new(config.own, config.protocols, links.clone(), config.on_event);
        let mut endpoint = Self {
            peers,
            dialer,
            connections: BTreeMap::new(),
            commands,
            actions: VecDeque::new(),
            now,
            next_tick: now.steady,
            last_stream: 0,
            last_serial: 0,
            warned_at: BTreeMap::new(),
        };
        endpoint.set_membership(config.membership);
        (endpoint, links)
    }

    /// A stream that was dialed is ready.
    pub fn handle_connected(&mut self, stream: StreamId, now: Now) {
        self.now = now;
        if let Some(connection) = self.connections.get_mut(&stream) {
            debug_assert!(matches!(connection.state, State::Connecting));
            connection.begin_handshake(self.peers.protocols());
        }
    }

    /// Another node has called. `from` is only for the log.
    pub fn handle_accepted(&mut self, from: IpAddr, now: Now) -> StreamId {
        let stream = self.add_connection(Connection::new(Origin::Accepted(from), None));
        self.handle_connected(stream, now);
        stream
    }

    /// A caller was turned away before it had a stream. This only logs it.
    pub(crate) fn handle_rejected(&mut self, from: IpAddr, why: &LinkError, now: Now) {
        self.now = now;
        self.report_failure(&mut Origin::Accepted(from), why);
    }

    /// A stream has ended, or could not be dialed. No [`Action::Close`] follows.
    pub fn handle_closed(&mut self, stream: StreamId, why: LinkError, now: Now) {
        self.now = now;
        self.remove_connection(stream, why);
    }

    /// Takes the next bytes of a stream, which may be cut anywhere.
    pub fn handle_input(&mut self, stream: StreamId, bytes: &[u8], now: Now) {
        self.now = now;
        self.receive(stream, bytes);
    }

    /// Carries out all that was asked through the [`Links`] handles. Returns whether there was
    /// anything.
    pub fn handle_commands(&mut self, now: Now) -> bool {
        self.now = now;
        // A shard sends its last batch for an old link before it drops the fence. So a fence is
        // lifted only after the commands that were given before it was dropped.
        let dropped_fences = self.peers.dropped_fences();
        let mut has_worked = !dropped_fences.is_empty();
        while let Ok(command) = self.commands.try_recv() {
            self.handle_command(command);
            has_worked = true;
        }
        for node in dropped_fences {
            self.peers.lift_fence(node);
            self.start_link(node);
        }
        has_worked
    }

    /// [`Self::handle_commands`] for an owner that sleeps: it is woken by the next command.
    pub(super) fn poll_commands(&mut self, context: &mut Context, now: Now) -> Poll<()> {
        let command = std::task::ready!(self.commands.poll_recv(context));
        self.now = now;
        self.handle_command(command.expect("the peer table holds a sender"));
        self.handle_commands(now);
        Poll::Ready(())
    }

    pub(crate) fn poll_timeout(&self) -> SteadyTime {
        self.next_tick
    }

    /// Does nothing before [`Self::poll_timeout`].
    pub fn handle_timeout(&mut self, now: Now) {
        if now.steady < self.next_tick {
            return;
        }
        self.next_tick = now.steady + TICK;
        self.handle_commands(now);
        for stream in self.streams_where(|_| true) {
            if let Some(connection) = self.connections.get_mut(&stream)
                && let Err(why) = connection.tick()
            {
                self.close_standbys_on_path_of(stream);
                self.close(stream, why);
            }
        }
        self.promote_or_close_standbys();
        self.dial_missing();
        self.peers.forget_abandoned_calls();
        self.announce();
    }

    pub fn poll_action(&mut self) -> Option<Action> {
        self.fill_tunnels();
        self.actions.pop_front()
    }

    /// Whether [`Self::poll_transmit`] has anything for this stream.
    pub fn has_output(&self, stream: StreamId) -> bool {
        let Some(connection) = self.connections.get(&stream) else {
            return false;
        };
        let link = connection
            .carried_link()
            .and_then(|node| self.peers.link(node));
        !connection.output.is_empty() || link.is_some_and(|link| link.has_output())
    }

    /// The next bytes to write to a stream: at most `max_bytes`, and no buffer if none wait.
    pub fn poll_transmit(&mut self, stream: StreamId, max_bytes: usize) -> Vec<Bytes> {
        let Some(connection) = self.connections.get_mut(&stream) else {
            return Vec::new();
        };
        if let Some(node) = connection.carried_link()
            && let Some(link) = self.peers.link_mut(node)
        {
            link.fill(&mut connection.output, max_bytes);
        }
        connection.output.take(max_bytes)
    }

    fn handle_command(&mut self, command: LinkCommand) {
        match command {
            LinkCommand::SendBatch(to, batch) => {
                if let Err(why) = self.peers.send_batch(to, batch) {
                    self.close_link(to, why);
                }
            }
            LinkCommand::SendMetadata(to, message) => self.send(to, Lane::Metadata, message),
            LinkCommand::SetMembership(membership) => self.set_membership(membership),
            LinkCommand::SetCandidates(names) => self.dialer.set_candidates(names),
            LinkCommand::Open(listener, catalog) => {
                self.peers.open(listener, &catalog);
                self.announce();
            }
            LinkCommand::Reroute(routes) => self.peers.update_queues(routes),
            LinkCommand::Announce => self.announce(),
            LinkCommand::Request { to, request, reply } => {
                if let Err(why) = self.peers.send_request(to, request, reply) {
                    self.close_link(to, why);
                }
            }
            LinkCommand::Response {
                to,
                link_serial,
                number,
                response,
            } => {
                if self.peers.link(to).map(|link| link.serial) == Some(link_serial) {
                    self.send(to, Lane::Response(number), response);
                }
            }
            LinkCommand::Probe(name, reply) => self.dial(name, Origin::Probe(Some(reply))),
        }
    }

    fn set_membership(&mut self, membership: MembershipView) {
        self.dialer.set_members(&membership.members);
        self.peers.set_membership(membership);
        self.announce();
    }

    /// Sends this node's status to all peers. Then opens the links that have become usable, and
    /// closes those to peers that no longer belong.
    fn announce(&mut self) {
        self.peers.announce(self.now.wall);
        for node in self.peers.nodes() {
            if let Err(why) = self.peers.admit_or_refuse(node) {
                self.close_link(node, why);
            }
        }
    }

    fn send(&mut self, to: NodeId, lane: Lane, message: Vec<u8>) {
        if let Err(why) = self.peers.send(to, lane, message) {
            self.close_link(to, why);
        }
    }

    fn dial_missing(&mut self) {
        let peers = &self.peers;
        self.dialer
            .tick(|name| peers.link_named(name).is_none() && !peers.routes_to(name).is_empty());
        for name in self.dialer.names() {
            let mut has_socket = false;
            let mut has_tunnel = false;
            for connection in self.connections.values() {
                if connection.leads_to(&name) {
                    has_socket |= connection.is_direct();
                    has_tunnel |= !connection.is_direct();
                }
            }
            if !has_socket && self.dialer.may_dial(&name) {
                self.dial(name.clone(), Origin::Dialed(name.clone()));
            }
            if !has_tunnel
                && let Some(route) = self.dialer.pick_route(&name, &self.peers.routes_to(&name))
            {
                self.open_tunnel(name, route);
            }
        }
    }

    fn dial(&mut self, name: Name, origin: Origin) {
        let stream = self.add_connection(Connection::new(origin, None));
        self.actions.push_back(Action::Dial { stream, name });
    }

    fn add_connection(&mut self, connection: Connection) -> StreamId {
        self.last_stream += 1;
        let stream = StreamId(self.last_stream);
        self.connections.insert(stream, connection);
        stream
    }

    fn streams_where(&self, is_wanted: impl Fn(&Connection) -> bool) -> Vec<StreamId> {
        self.connections
            .iter()
            .filter(|(_, connection)| is_wanted(connection))
            .map(|(stream, _)| *stream)
            .collect()
    }

    fn close_link(&mut self, node: NodeId, why: LinkError) {
        if let Some(link) = self.peers.link(node) {
            self.close(link.stream, why);
        }
    }

    /// Ends a connection from this side.
    fn close(&mut self, stream: StreamId, why: LinkError) {
        let Some(connection) = self.connections.get(&stream) else {
            return;
        };
        let tunnel = connection.tunnel.as_ref().map(|tunnel| tunnel.id);
        self.remove_connection(stream, why);
        match tunnel {
            Some(tunnel) => self.send_in_tunnel(tunnel, &TunnelMessage::Close),
            None => self.actions.push_back(Action::Close(stream)),
        }
    }

    /// Forgets a connection, and takes down the link that it carried.
    fn remove_connection(&mut self, stream: StreamId, why: LinkError) {
        let Some(mut connection) = self.connections.remove(&stream) else {
            return;
        };
        let node = match &connection.state {
            State::Established(peer, _) => peer.status.id,
            State::Draining => return,
            _ if connection.is_stuck_at_mtu_probe() => {
                return self.report_failure(&mut connection.origin, &LinkError::NoFullSizePackets);
            }
            _ => return self.report_failure(&mut connection.origin, &why),
        };
        if connection.carried_link().is_some() {
            let name = self
                .peers
                .name_of(node)
                .expect("the link is still in the table");
            self.peers.remove(node, &why);
            for tunnel in self.streams_where(|other| other.relay() == Some(node)) {
                self.remove_connection(tunnel, LinkError::RelayLost(name.clone()));
            }
            // The new status tells the other peers that this node can no longer relay to `node`.
            self.announce();
        }
        self.start_link(node);
    }

    /// Reports a connection that failed before the end of its handshake: to whoever asked for a
    /// probe, or else in the log. A node that refused is not dialed again at once.
    fn report_failure(&mut self, origin: &mut Origin, why: &LinkError) {
        let now = self.now.steady;
        self.warned_at
            .retain(|_, time| now.since(*time) < WARNING_INTERVAL);
        let text = match origin {
            Origin::Probe(reply) => {
                if let Some(reply) = reply.take() {
                    _ = reply.send(Err(why.to_string()));
                }
                return;
            }
            Origin::Dialed(name) if why.is_refusal() => {
                self.dialer.pause(name);
                format!("refused to link with node {name}: {why}")
            }
            Origin::Dialed(name) => format!("cannot reach node {name}: {why}"),
            Origin::Accepted(from)
                if why.is_refusal() && self.warned_at.len() < MAX_CALLER_WARNINGS =>
            {
                format!("refused a node calling from {from}: {why}")
            }
            Origin::Relayed if why.is_refusal() => {
                format!("refused a node calling through another: {why}")
            }
            Origin::Accepted(_) | Origin::Relayed => return,
        };
        if let Entry::Vacant(entry) = self.warned_at.entry(text) {
            tracing::warn!("{}", entry.key());
            entry.insert(now);
        }
    }
}
