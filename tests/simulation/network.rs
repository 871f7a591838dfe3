//! The network between nodes: byte streams as TCP gives them, under each node's real link endpoint.
//! What cannot pass is held up, as if it were sent again and again, until its stream is closed.

use std::collections::{BTreeMap, VecDeque};
use std::net::Ipv4Addr;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use fastrand::Rng;
use lepus::base::Now;
use lepus::cluster::links::{
    Action, Endpoint, EndpointConfig, LinkError, LinkEvent, Links, Protocols, StreamId,
};
use lepus::node::LinkSetup;

use crate::node::{Crash, node_name};
use crate::runtime::FakeClock;

/// A black hole lets packets up to this size pass.
const SMALL_PACKET_BYTES: usize = 1200;
const WRITE_BYTES: usize = 16 << 10;
/// How much of a stream may be on its way.
const WINDOW_BYTES: usize = 1 << 20;
/// A route takes no more bytes while it needs this long to send those that it has.
const SEND_BACKLOG: Duration = Duration::from_millis(10);

/// One direction between two nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub from: usize,
    pub to: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Impairment {
    Cut,
    BlackHole,
    Slow {
        delay: Duration,
        jitter: Duration,
        bytes_per_second: u64,
    },
}

#[derive(Default)]
struct RouteState {
    /// Of several slow ones, the last counts.
    impairments: Vec<Impairment>,
    busy_until: Duration,
}

enum Packet {
    Connect,
    Accept,
    Data(Vec<u8>),
    Close,
}

/// One end of a stream. Ends are numbered in pairs, so the other end of `n` is `n ^ 1`.
struct End {
    peer_node: usize,
    /// What the endpoint calls the stream. The called end has none until it has accepted.
    stream: Option<StreamId>,
    is_connected: bool,
    /// The packets that are on their way to this end, each with the time it can arrive.
    incoming: VecDeque<(Duration, Packet)>,
    incoming_bytes: usize,
}

#[derive(Default)]
struct Host {
    process: Option<(Endpoint, Arc<FakeClock>)>,
    ends: BTreeMap<u64, End>,
}

pub struct Network {
    hosts: Vec<Host>,
    routes: BTreeMap<Route, RouteState>,
    next_end: u64,
    sent_bytes: usize,
    now: Duration,
    random: Rng,
}

impl Network {
    pub fn new(node_count: usize, random: Rng) -> Self {
        Self {
            hosts: (0..node_count).map(|_| Host::default()).collect(),
            routes: BTreeMap::new(),
            next_end: 0,
            sent_bytes: 0,
            now: Duration::ZERO,
            random,
        }
    }

    pub fn advance(&mut self, now: Duration) {
        self.now = now;
    }

    /// All the payload that the nodes have sent to each other.
    pub fn sent_bytes(&self) -> usize {
        self.sent_bytes
    }

    /// `is_chosen` is given the sender and the receiver.
    pub fn routes_where(&self, is_chosen: impl Fn(usize, usize) -> bool) -> Vec<Route> {
        let mut routes = Vec::new();
        for from in 0..self.hosts.len() {
            for to in 0..self.hosts.len() {
                if from != to && is_chosen(from, to) {
                    routes.push(Route { from, to });
                }
            }
        }
        routes
    }

    pub fn mend_all(&mut self) {
        self.routes.clear();
    }

    pub fn impair(&mut self, routes: &[Route], impairment: Impairment) {
        for route in routes {
            self.routes
                .entry(*route)
                .or_default()
                .impairments
                .push(impairment);
        }
    }

    pub fn mend(&mut self, routes: &[Route], impairment: Impairment) {
        for route in routes {
            let impairments = &mut self.routes.entry(*route).or_default().impairments;
            let index = impairments.iter().position(|it| *it == impairment);
            impairments.remove(index.expect("it was impaired"));
        }
    }

    /// Resets some of a node's streams, as a firewall might. What was on its way is lost.
    pub fn reset(&mut self, node: usize) {
        let ends: Vec<_> = self.hosts[node]
            .ends
            .iter()
            .map(|(&id, end)| (id, end.peer_node))
            .collect();
        for (id, peer_node) in ends {
            if self.random.bool() {
                continue;
            }
            for (host, id) in [(node, id), (peer_node, id ^ 1)] {
                let noticed_at = self.now + Duration::from_millis(self.random.u64(..300));
                if let Some(end) = self.hosts[host].ends.get_mut(&id) {
                    end.incoming = [(noticed_at, Packet::Close)].into();
                }
            }
        }
    }

    pub fn start_links(
        &mut self,
        node: usize,
        setup: LinkSetup,
        clock: Arc<FakeClock>,
    ) -> (Links, mpsc::Receiver<LinkEvent>) {
        let (sender, events) = mpsc::channel();
        let catalog = setup.catalog;
        let config = EndpointConfig {
            own: setup.own,
            membership: setup.membership,
            seeds: setup.seeds,
            protocols: Protocols::SUPPORTED,
            on_event: Box::new(move |event| {
                _ = sender.send(event);
                catalog.wake();
            }),
        };
        let (endpoint, links) = Endpoint::new(config, Now::read(&*clock));
        self.hosts[node].process = Some((endpoint, clock));
        (links, events)
    }

    /// After a kill the kernel closes the streams. After a power cut the peers hear nothing.
    pub fn end_links(&mut self, node: usize, crash: Crash) {
        self.hosts[node].process = None;
        let ids: Vec<_> = self.hosts[node].ends.keys().copied().collect();
        for id in ids {
            match crash {
                Crash::Kill => self.close(node, id),
                Crash::PowerCut => _ = self.hosts[node].ends.remove(&id),
            }
        }
    }

    /// Does what a node's links thread would.
    pub fn run_links(&mut self, node: usize) {
        let Some((mut endpoint, clock)) = self.hosts[node].process.take() else {
            return;
        };
        let now = Now::read(&*clock);
        let ids: Vec<_> = self.hosts[node].ends.keys().copied().collect();
        for &id in &ids {
            self.receive(node, id, &mut endpoint, now);
        }
        endpoint.handle_commands(now);
        endpoint.handle_timeout(now);
        while let Some(action) = endpoint.poll_action() {
            self.carry_out(node, action);
        }
        for &id in &ids {
            self.transmit(node, id, &mut endpoint);
        }
        self.hosts[node].process = Some((endpoint, clock));
    }

    fn receive(&mut self, node: usize, id: u64, endpoint: &mut Endpoint, now: Now) {
        while let Some(packet) = self.next_packet(node, id) {
            let end = self.hosts[node].ends.get_mut(&id).expect("it had a packet");
            match (packet, end.stream) {
                (Packet::Connect, _) => {
                    let address = Ipv4Addr::new(127, 0, 1, end.peer_node as u8);
                    end.stream = Some(endpoint.handle_accepted(address.into(), now));
                    end.is_connected = true;
                    self.send(node, id, Packet::Accept);
                }
                (Packet::Accept, Some(stream)) => {
                    end.is_connected = true;
                    endpoint.handle_connected(stream, now);
                }
                (Packet::Data(bytes), Some(stream)) => {
                    end.incoming_bytes -= bytes.len();
                    endpoint.handle_input(stream, &bytes, now);
                }
                (_, stream) => {
                    self.hosts[node].ends.remove(&id);
                    if let Some(stream) = stream {
                        endpoint.handle_closed(stream, LinkError::Closed, now);
                    }
                }
            }
        }
    }

    fn next_packet(&mut self, node: usize, id: u64) -> Option<Packet> {
        let end = self.hosts[node].ends.get_mut(&id)?;
        let (arrives_at, packet) = end.incoming.front()?;
        let route = self.routes.get(&Route {
            from: end.peer_node,
            to: node,
        });
        let impairments = route.map_or(&[][..], |route| &route.impairments);
        let is_large = matches!(packet, Packet::Data(bytes) if bytes.len() > SMALL_PACKET_BYTES);
        let is_held_up = impairments.contains(&Impairment::Cut)
            || (is_large && impairments.contains(&Impairment::BlackHole));
        if is_held_up || self.now < *arrives_at {
            return None;
        }
        end.incoming.pop_front().map(|(_, packet)| packet)
    }

    fn carry_out(&mut self, node: usize, action: Action) {
        match action {
            Action::Dial { stream, name } => {
                let peer = (0..self.hosts.len()).find(|&peer| node_name(peer) == *name);
                let peer = peer.expect("only members are dialled");
                let id = self.next_end;
                self.next_end += 2;
                self.hosts[node]
                    .ends
                    .insert(id, End::new(peer, Some(stream)));
                self.hosts[peer].ends.insert(id ^ 1, End::new(node, None));
                match self.hosts[peer].process {
                    Some(_) => self.send(node, id, Packet::Connect),
                    None => self.close(peer, id ^ 1),
                }
            }
            Action::Close(stream) => {
                let mut ends = self.hosts[node].ends.iter();
                if let Some((&id, _)) = ends.find(|(_, end)| end.stream == Some(stream)) {
                    self.close(node, id);
                }
            }
        }
    }

    fn transmit(&mut self, node: usize, id: u64, endpoint: &mut Endpoint) {
        let Some(&End {
            peer_node,
            stream: Some(stream),
            is_connected: true,
            ..
        }) = self.hosts[node].ends.get(&id)
        else {
            return;
        };
        while endpoint.has_output(stream) {
            let route = self.routes.get(&Route {
                from: node,
                to: peer_node,
            });
            let is_busy = route.is_some_and(|route| route.busy_until > self.now + SEND_BACKLOG);
            let other_end = self.hosts[peer_node].ends.get(&(id ^ 1));
            if is_busy || other_end.is_none_or(|end| end.incoming_bytes >= WINDOW_BYTES) {
                return;
            }
            let bytes = endpoint.poll_transmit(stream, WRITE_BYTES).concat();
            if bytes.is_empty() {
                return;
            }
            self.send(node, id, Packet::Data(bytes));
        }
    }

    fn close(&mut self, node: usize, id: u64) {
        self.send(node, id, Packet::Close);
        self.hosts[node].ends.remove(&id);
    }

    fn send(&mut self, node: usize, id: u64, packet: Packet) {
        let to = self.hosts[node].ends[&id].peer_node;
        let size = if let Packet::Data(bytes) = &packet {
            bytes.len()
        } else {
            0
        };
        let route = self.routes.entry(Route { from: node, to }).or_default();
        self.sent_bytes += size;
        let mut arrives_at = self.now;
        let is_slow = |it: &&Impairment| matches!(it, Impairment::Slow { .. });
        if let Some(&Impairment::Slow {
            delay,
            jitter,
            bytes_per_second,
        }) = route.impairments.iter().rfind(is_slow)
        {
            let sending = Duration::from_micros(size as u64 * 1_000_000 / bytes_per_second);
            route.busy_until = route.busy_until.max(self.now) + sending;
            arrives_at = route.busy_until + delay + jitter.mul_f64(self.random.f64());
        }
        if let Some(end) = self.hosts[to].ends.get_mut(&(id ^ 1)) {
            end.incoming_bytes += size;
            end.incoming.push_back((arrives_at, packet));
        }
    }
}

impl End {
    fn new(peer_node: usize, stream: Option<StreamId>) -> Self {
        Self {
            peer_node,
            stream,
            is_connected: false,
            incoming: VecDeque::new(),
            incoming_bytes: 0,
        }
    }
}
