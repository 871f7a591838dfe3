//! Real endpoints, joined by byte streams that can be slow, cut, or unable to carry large packets.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};

use super::{queue, status};
use crate::base::{BootEpoch, LogId, NodeId, Now, QueueRef, SteadyTime, Timestamp};
use crate::catalog::{Catalog, Defaults};
use crate::cluster::links::*;

const STEP_MILLIS: u64 = 10;
/// 100 Mbit/s.
pub(crate) const DEFAULT_BYTES_PER_STEP: usize = 125_000;
const SMALL_PACKET_BYTES: usize = 1400;
pub(crate) const QUEUE_COUNT: u64 = 100;

#[derive(Debug)]
pub(crate) enum Heard {
    Up,
    Down,
    Batch(PeerBatch),
    Metadata(Vec<u8>),
}

/// What a node's shards and catalog have been told.
#[derive(Default)]
pub(crate) struct Listener {
    heard: Mutex<Vec<(NodeId, Heard)>>,
    /// Dropped at each step, unless the node holds them.
    fences: Mutex<Vec<Fence>>,
}

impl Listener {
    fn hear(&self, from: NodeId, heard: Heard) {
        self.heard.lock().unwrap().push((from, heard));
    }
}

impl LinkListener for Listener {
    fn deliver(&self, from: NodeId, _: LogId, batch: PeerBatch) {
        self.hear(from, Heard::Batch(batch));
    }

    fn peer_up(&self, node: NodeId) {
        self.hear(node, Heard::Up);
    }

    fn peer_down(&self, node: NodeId, fence: Fence) {
        self.hear(node, Heard::Down);
        self.fences.lock().unwrap().push(fence);
    }

    fn alarm_changed(&self) {}

    fn stats(&self) -> NodeStats {
        NodeStats::default()
    }
}

pub(crate) struct Node {
    pub(crate) endpoint: Endpoint,
    pub(crate) links: Links,
    pub(crate) holds_fences: bool,
    pub(crate) clock_lead_millis: u64,
    listener: Arc<Listener>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Path {
    /// Carries this many bytes in a step.
    Open(usize),
    Cut,
    DropsLargePackets,
}

#[derive(Clone, Copy, Debug, PartialEq)]
struct Socket {
    node: usize,
    stream: StreamId,
}

/// One direction of a TCP connection.
struct Pipe {
    from: Socket,
    to: Socket,
    /// Sent and lost, so that nothing later arrives until the path is mended.
    in_flight: Vec<u8>,
    is_closed: bool,
}

pub(crate) struct Network {
    pub(crate) nodes: Vec<Node>,
    pub(crate) millis: u64,
    paths: BTreeMap<(usize, usize), Path>,
    pipes: Vec<Pipe>,
    random: fastrand::Rng,
}

impl Network {
    /// Nodes are known by their index, and the id of each is one more.
    pub(crate) fn new(protocols: &[Protocols]) -> Self {
        let membership = MembershipView {
            members: (0..protocols.len()).map(|node| status(node).name).collect(),
            ..MembershipView::default()
        };
        let start = |(node, &protocols)| {
            let listener = Arc::new(Listener::default());
            let catalog = listener.clone();
            let config = EndpointConfig {
                own: status(node),
                membership: membership.clone(),
                seeds: Vec::new(),
                protocols,
                on_event: Box::new(move |event| {
                    if let LinkEvent::Metadata(from, message) = event {
                        catalog.hear(from, Heard::Metadata(message));
                    }
                }),
            };
            let (endpoint, links) = Endpoint::new(config, Now::default());
            let catalog = Catalog::new(BootEpoch(1), 1, Defaults::default());
            links.open(listener.clone(), catalog.into());
            links.update_queues(created(0..QUEUE_COUNT));
            Node {
                endpoint,
                links,
                holds_fences: false,
                clock_lead_millis: 0,
                listener,
            }
        };
        Self {
            nodes: protocols.iter().enumerate().map(start).collect(),
            millis: 0,
            paths: BTreeMap::new(),
            pipes: Vec::new(),
            random: fastrand::Rng::with_seed(0),
        }
    }

    /// All links are up, and all that was heard so far is forgotten.
    pub(crate) fn linked(node_count: usize) -> Self {
        let mut network = Self::new(&vec![Protocols::SUPPORTED; node_count]);
        network.run(500);
        for node in 0..node_count {
            assert_eq!(network.take_heard(node).len(), node_count - 1);
        }
        network
    }

    pub(crate) fn set_path(&mut self, from: usize, to: usize, path: Path) {
        self.paths.insert((from, to), path);
    }

    pub(crate) fn set_both_ways(&mut self, one: usize, other: usize, path: Path) {
        self.set_path(one, other, path);
        self.set_path(other, one, path);
    }

    /// Resets the TCP connections between two nodes.
    pub(crate) fn reset(&mut self, one: usize, other: usize) {
        for pipe in &mut self.pipes {
            let ends = [pipe.from.node, pipe.to.node];
            pipe.is_closed |= ends.contains(&one) && ends.contains(&other);
        }
    }

    pub(crate) fn take_heard(&mut self, node: usize) -> Vec<(NodeId, Heard)> {
        std::mem::take(&mut self.nodes[node].listener.heard.lock().unwrap())
    }

    pub(crate) fn report(&self, node: usize, peer: usize) -> Option<LinkReport> {
        let reports = self.nodes[node].links.reports();
        let name = status(peer).name;
        reports.iter().find(|report| report.peer == name).cloned()
    }

    pub(crate) fn run(&mut self, millis: u64) {
        for _ in 0..millis / STEP_MILLIS {
            self.step();
        }
    }

    pub(crate) fn step(&mut self) {
        self.millis += STEP_MILLIS;
        for index in 0..self.nodes.len() {
            let now = self.now(index);
            let node = &mut self.nodes[index];
            if !node.holds_fences {
                node.listener.fences.lock().unwrap().clear();
            }
            node.endpoint.handle_commands(now);
            node.endpoint.handle_timeout(now);
            while let Some(action) = self.nodes[index].endpoint.poll_action() {
                self.act(index, action);
            }
        }
        for mut pipe in std::mem::take(&mut self.pipes) {
            self.carry(&mut pipe);
            if pipe.is_closed && self.path(pipe.from.node, pipe.to.node) != Path::Cut {
                let now = self.now(pipe.to.node);
                let endpoint = &mut self.nodes[pipe.to.node].endpoint;
                endpoint.handle_closed(pipe.to.stream, LinkError::Closed, now);
            } else {
                self.pipes.push(pipe);
            }
        }
    }

    fn act(&mut self, node: usize, action: Action) {
        match action {
            Action::Dial { stream, name } => {
                let to = (0..self.nodes.len()).find(|to| status(*to).name == name);
                let to = to.unwrap();
                if self.path(node, to) == Path::Cut || self.path(to, node) == Path::Cut {
                    return;
                }
                let now = self.now(node);
                self.nodes[node].endpoint.handle_connected(stream, now);
                let dialer = Socket { node, stream };
                let now = self.now(to);
                let endpoint = &mut self.nodes[to].endpoint;
                let stream = endpoint.handle_accepted(Ipv4Addr::LOCALHOST.into(), now);
                let listener = Socket { node: to, stream };
                for (from, to) in [(dialer, listener), (listener, dialer)] {
                    self.pipes.push(Pipe {
                        from,
                        to,
                        in_flight: Vec::new(),
                        is_closed: false,
                    });
                }
            }
            Action::Close(stream) => {
                for pipe in &mut self.pipes {
                    pipe.is_closed |= pipe.from == Socket { node, stream };
                }
            }
        }
    }

    fn carry(&mut self, pipe: &mut Pipe) {
        let path = self.path(pipe.from.node, pipe.to.node);
        let max_bytes = match path {
            Path::Open(bytes) => bytes,
            Path::Cut | Path::DropsLargePackets => DEFAULT_BYTES_PER_STEP,
        };
        if pipe.in_flight.is_empty() {
            let endpoint = &mut self.nodes[pipe.from.node].endpoint;
            pipe.in_flight = endpoint.poll_transmit(pipe.from.stream, max_bytes).concat();
            assert!(pipe.in_flight.len() <= max_bytes);
        }
        let is_too_large =
            path == Path::DropsLargePackets && pipe.in_flight.len() > SMALL_PACKET_BYTES;
        if path == Path::Cut || is_too_large {
            return;
        }
        let bytes = std::mem::take(&mut pipe.in_flight);
        let (first, second) = bytes.split_at(self.random.usize(..=bytes.len()));
        let now = self.now(pipe.to.node);
        for part in [first, second].into_iter().filter(|part| !part.is_empty()) {
            let endpoint = &mut self.nodes[pipe.to.node].endpoint;
            endpoint.handle_input(pipe.to.stream, part, now);
        }
    }

    fn path(&self, from: usize, to: usize) -> Path {
        let path = self.paths.get(&(from, to)).copied();
        path.unwrap_or(Path::Open(DEFAULT_BYTES_PER_STEP))
    }

    fn now(&self, node: usize) -> Now {
        Now {
            steady: SteadyTime(self.millis),
            wall: Timestamp(self.millis + self.nodes[node].clock_lead_millis),
        }
    }
}

/// The news that the queues of these numbers, and no later ones, exist.
pub(crate) fn created(numbers: std::ops::Range<u64>) -> QueueChanges {
    let horizon = queue(numbers.end);
    let created = numbers.map(|number| QueueRef {
        log: LogId(0),
        id: queue(number),
    });
    QueueChanges {
        created: created.collect(),
        deleted: Vec::new(),
        next_queue_id: horizon,
    }
}
