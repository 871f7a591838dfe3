//! What links promise, checked on endpoints in a simulated network.

mod network;

use std::collections::BTreeMap;

use self::network::{DEFAULT_BYTES_PER_STEP, Heard, Network, Path, QUEUE_COUNT, created};
use super::*;
use crate::base::BootEpoch;

const A: usize = 0;
const B: usize = 1;
const C: usize = 2;
const MIB: usize = 1 << 20;
const OPEN: Path = Path::Open(DEFAULT_BYTES_PER_STEP);

fn id(node: usize) -> NodeId {
    NodeId(node as u64 + 1)
}

pub(crate) fn status(node: usize) -> NodeStatus {
    NodeStatus {
        id: id(node),
        name: format!("lepus@node{node}").into(),
        incarnation: Incarnation {
            epoch: BootEpoch(1),
            nonce: node as u64,
        },
        cluster: None,
        has_data: false,
        stats: None,
        progress: Default::default(),
    }
}

fn queue(number: u64) -> QueueId {
    QueueId(BootEpoch(1).first_id() + number)
}

impl Network {
    fn send(&self, from: usize, to: usize, number: u64, priority: Priority, bytes: Vec<u8>) {
        let batch = PeerBatch {
            queue: queue(number),
            priority,
            bytes: bytes.into(),
        };
        self.nodes[from].links.send(id(to), batch);
    }

    /// What `node` has heard from `peer` since the last look, in short.
    fn take_news(&mut self, node: usize, peer: usize) -> Vec<String> {
        let describe = |heard| match heard {
            Heard::Up => "up".to_owned(),
            Heard::Down => "down".to_owned(),
            Heard::Batch(batch) => format!("{} bytes", batch.bytes.len()),
            Heard::Metadata(message) => format!("metadata of {}", message.len()),
        };
        let heard = self.take_heard(node).into_iter();
        let from_peer = heard.filter(|(from, _)| *from == id(peer));
        from_peer.map(|(_, heard)| describe(heard)).collect()
    }

    fn is_relayed(&self, node: usize, peer: usize) -> bool {
        let report = self.report(node, peer).expect("the link is up");
        report.relayed_by.is_some()
    }

    /// Three nodes, of which A and B reach each other only through C.
    fn relayed() -> Self {
        let mut network = Self::linked(3);
        network.set_both_ways(A, B, Path::Cut);
        network.run(2500);
        assert_eq!(network.take_news(A, B), ["down", "up"]);
        assert_eq!(network.take_news(B, A), ["down", "up"]);
        network
    }
}

#[test]
fn batches_keep_their_order_and_wait_for_a_queue_that_is_yet_to_come() {
    let mut network = Network::linked(2);
    network.nodes[B].links.update_queues(QueueChanges {
        deleted: vec![queue(0)],
        ..created(QUEUE_COUNT..QUEUE_COUNT)
    });
    for (number, length) in [(QUEUE_COUNT, 1), (0, 2), (QUEUE_COUNT, 0), (1, MIB), (1, 3)] {
        network.send(A, B, number, Priority::Bulk, vec![0; length]);
    }
    network.run(500);
    assert_eq!(network.take_news(B, A), ["1048576 bytes", "3 bytes"]);
    let routes = created(QUEUE_COUNT..QUEUE_COUNT + 1);
    network.nodes[B].links.update_queues(routes);
    network.step();
    assert_eq!(network.take_news(B, A), ["1 bytes", "0 bytes"]);
}

#[test]
fn both_ends_hear_of_a_reset_and_nothing_sent_behind_the_fence_crosses_the_next_link() {
    for (fenced, other) in [(A, B), (B, A)] {
        let mut network = Network::linked(2);
        network.nodes[fenced].holds_fences = true;
        network.reset(A, B);
        network.run(5000);
        assert_eq!(network.take_news(fenced, other), ["down"]);
        assert_eq!(network.take_news(other, fenced), ["down"]);
        network.send(fenced, other, 0, Priority::Bulk, vec![0]);
        network.nodes[fenced].holds_fences = false;
        network.run(500);
        network.send(fenced, other, 0, Priority::Bulk, vec![0; 2]);
        network.run(100);
        assert_eq!(network.take_news(other, fenced), ["up", "2 bytes"]);
    }
}

#[test]
fn request_gets_its_response_or_fails_with_the_link() {
    let mut network = Network::linked(2);
    let answerer: RequestHandler = Box::new(|request, reply| reply(request.repeat(2)));
    network.nodes[B].links.set_request_handler(answerer);
    let mut response = network.nodes[A].links.ask(id(B), vec![5]);
    network.run(100);
    assert_eq!(response.try_recv(), Ok(vec![5, 5]));

    network.set_both_ways(A, B, Path::Cut);
    let mut response = network.nodes[A].links.ask(id(B), vec![5]);
    network.run(2000);
    let closed = tokio::sync::oneshot::error::TryRecvError::Closed;
    assert_eq!(response.try_recv(), Err(closed));
}

#[test]
fn control_batches_metadata_and_other_queues_do_not_wait_for_large_messages() {
    let mut network = Network::linked(2);
    for number in 0..8 {
        network.send(A, B, number, Priority::Bulk, vec![0; 16 * MIB]);
    }
    network.run(100);
    network.send(A, B, 0, Priority::Control, vec![0; 1]);
    network.nodes[A].links.send_metadata(id(B), vec![0; 2]);
    network.send(A, B, 9, Priority::Bulk, vec![0; 3]);
    network.send(A, B, 10, Priority::Bulk, vec![0; 100_000]);
    network.step();
    assert_eq!(network.take_news(B, A)[..2], ["1 bytes", "metadata of 2"]);
    network.run(100);
    assert_eq!(network.take_news(B, A).last().unwrap(), "100000 bytes");
}

#[test]
fn large_metadata_holds_up_only_later_metadata_and_is_not_starved_by_many_queues() {
    let mut network = Network::linked(2);
    for number in 0..QUEUE_COUNT {
        network.send(A, B, number, Priority::Bulk, vec![0; MIB]);
    }
    network.nodes[A]
        .links
        .send_metadata(id(B), vec![0; 4 * MIB]);
    network.nodes[A].links.send_metadata(id(B), vec![0; 2]);
    network.run(100);
    network.send(A, B, 0, Priority::Control, vec![0; 1]);
    network.step();
    assert_eq!(network.take_news(B, A), ["1 bytes"]);
    network.run(700);
    assert_eq!(
        network.take_news(B, A),
        ["metadata of 4194304", "metadata of 2"]
    );
}

#[test]
fn flood_of_control_batches_does_not_starve_bulk() {
    let mut network = Network::linked(2);
    for _ in 0..1000 {
        network.send(A, B, 0, Priority::Control, vec![0; 10_000]);
    }
    network.send(A, B, 0, Priority::Bulk, vec![0; 1]);
    network.run(100);
    assert!(network.take_news(B, A).contains(&"1 bytes".to_owned()));
}

#[test]
fn link_that_loses_large_packets_either_way_goes_down_and_stays_down_until_mended() {
    for (from, to) in [(A, B), (B, A)] {
        let mut network = Network::linked(2);
        network.set_path(from, to, Path::DropsLargePackets);
        network.run(3000);
        assert_eq!(network.take_news(A, B), ["down"]);
        assert_eq!(network.take_news(B, A), ["down"]);
        network.run(20_000);
        assert!(network.take_heard(A).is_empty() && network.take_heard(B).is_empty());
        network.set_path(from, to, OPEN);
        network.run(4000);
        assert_eq!(network.take_news(A, B), ["up"]);
    }
}

#[test]
fn link_that_loses_large_packets_does_not_come_back_on_a_standby_from_before_the_fault() {
    for (from, to) in [(A, B), (B, A)] {
        // Both nodes have dialed, so there is a standby, which has yet to send its next probe.
        let mut network = Network::linked(2);
        network.set_path(from, to, Path::DropsLargePackets);
        network.send(from, to, 0, Priority::Bulk, vec![0; 8000]);
        network.run(5000);
        assert_eq!(network.take_news(A, B), ["down"]);
        assert_eq!(network.take_news(B, A), ["down"]);
    }
}

#[test]
fn relayed_link_returns_to_direct_under_load_without_going_down_or_losing_anything() {
    let mut network = Network::relayed();
    assert_eq!(
        network.report(A, B).unwrap().relayed_by,
        Some(status(C).name)
    );
    network.set_both_ways(A, B, OPEN);
    let mut expected = Vec::new();
    for length in 100_000..100_400 {
        network.send(A, B, 0, Priority::Bulk, vec![0; length]);
        network.send(B, A, 0, Priority::Bulk, vec![0; length]);
        expected.push(format!("{length} bytes"));
        network.run(20);
    }
    network.run(2000);
    assert!(!network.is_relayed(A, B) && !network.is_relayed(B, A));
    assert_eq!(network.take_news(A, B), expected);
    assert_eq!(network.take_news(B, A), expected);
}

#[test]
fn relayed_link_goes_down_at_both_ends_when_the_relay_loses_either() {
    for lost in [A, B] {
        let mut network = Network::relayed();
        network.set_both_ways(lost, C, Path::Cut);
        network.run(2000);
        assert_eq!(network.take_news(A, B), ["down"]);
        assert_eq!(network.take_news(B, A), ["down"]);
    }
}

#[test]
fn relay_to_a_slow_node_holds_little_and_control_still_gets_through() {
    let mut network = Network::relayed();
    // 10 Mbit/s. A relay that held more than its bound would end the link.
    network.set_path(C, B, Path::Open(12_500));
    network.send(A, B, 0, Priority::Bulk, vec![0; 64 * MIB]);
    network.run(5000);
    network.send(A, B, 0, Priority::Control, vec![0; 1]);
    network.run(400);
    assert_eq!(network.take_news(B, A), ["1 bytes"]);
}

#[test]
fn direct_path_that_keeps_failing_does_not_disturb_a_relayed_link() {
    let mut network = Network::relayed();
    for _ in 0..10 {
        network.set_both_ways(A, B, OPEN);
        network.run(1500);
        network.set_both_ways(A, B, Path::Cut);
        network.run(2000);
    }
    assert!(network.take_news(A, B).is_empty());
}

#[test]
fn nodes_agree_on_the_highest_shared_protocol_and_know_the_lowest_of_all() {
    let range = |oldest, newest| Protocols { oldest, newest };
    let mut network = Network::new(&[range(3, 6), range(4, 5), range(3, 4)]);
    assert_eq!(network.nodes[A].links.lowest_protocol(), 3);
    network.run(500);
    assert_eq!(network.report(A, B).unwrap().protocol, 5);
    assert_eq!(network.report(B, A).unwrap().protocol, 5);
    assert_eq!(network.nodes[A].links.lowest_protocol(), 4);

    let mut network = Network::new(&[range(3, 4), range(5, 6)]);
    network.run(5000);
    assert!(network.take_heard(A).is_empty() && network.take_heard(B).is_empty());
    let probe = network.nodes[A].links.clone();
    let (reply, mut response) = tokio::sync::oneshot::channel();
    probe.command(handle::LinkCommand::Probe(status(B).name, reply));
    network.run(100);
    let why = response.try_recv().unwrap().unwrap_err();
    assert!(why.ends_with("cluster protocol 5 to 6, and this node speaks 3 to 4"));
}

#[test]
fn both_nodes_see_that_their_clocks_disagree_and_a_delay_is_not_taken_for_that() {
    let mut network = Network::linked(2);
    network.set_both_ways(A, B, Path::Cut);
    network.run(1000);
    network.set_both_ways(A, B, OPEN);
    network.step();
    assert_eq!(network.report(A, B).unwrap().clock_offset_millis, 0);

    network.nodes[B].clock_lead_millis = 3000;
    network.run(1000);
    assert_eq!(network.report(A, B).unwrap().clock_offset_millis, 3000);
    assert_eq!(network.report(B, A).unwrap().clock_offset_millis, -3000);
    assert!(network.report(B, A).unwrap().clocks_disagree());
    network.nodes[B].clock_lead_millis = 0;
    network.run(3000);
    assert!(!network.report(B, A).unwrap().clocks_disagree());
}

/// One node's view of its link to one peer, kept from what the node is told.
#[derive(Default)]
struct LinkModel {
    is_down: bool,
    /// Counts the links, so that the peer can tell which one a batch was sent on.
    generation: u64,
    sent: BTreeMap<u64, u64>,
    peer_generation: Option<u64>,
    received: BTreeMap<QueueId, u64>,
}

impl LinkModel {
    fn hear(&mut self, heard: Heard) {
        match heard {
            Heard::Up | Heard::Down => {
                assert_eq!(self.is_down, matches!(heard, Heard::Up));
                *self = Self {
                    is_down: !self.is_down,
                    generation: self.generation + 1,
                    ..Self::default()
                };
            }
            Heard::Batch(batch) => {
                let (generation, sequence): (u64, u64) =
                    postcard::from_bytes(&batch.bytes.into_vec()).unwrap();
                assert!(!self.is_down);
                assert_eq!(*self.peer_generation.get_or_insert(generation), generation);
                let received = self.received.entry(batch.queue).or_default();
                assert_eq!(sequence, *received, "a gap or a duplicate");
                *received += 1;
            }
            Heard::Metadata(_) => {}
        }
    }
}

#[test]
fn under_random_faults_each_link_delivers_a_prefix_and_all_end_up_direct() {
    const NODE_COUNT: usize = 4;
    let pairs = || (0..NODE_COUNT).flat_map(|one| (0..one).map(move |other| (one, other)));
    for seed in 0..8 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut network = Network::linked(NODE_COUNT);
        let mut models: BTreeMap<(usize, NodeId), LinkModel> = BTreeMap::new();
        for _ in 0..6000 {
            let from = random.usize(..NODE_COUNT);
            let to = (from + random.usize(1..NODE_COUNT)) % NODE_COUNT;
            match random.u32(..1000) {
                0..2 => network.set_both_ways(from, to, Path::Cut),
                2 => network.set_path(from, to, Path::Cut),
                3 => network.set_path(from, to, Path::DropsLargePackets),
                4 => network.set_path(from, to, Path::Open(5000)),
                5 => network.reset(from, to),
                6..16 => network.set_both_ways(from, to, OPEN),
                _ => {}
            }
            let model = models.entry((from, id(to))).or_default();
            if !model.is_down {
                let number = random.u64(..3);
                let sent = model.sent.entry(number).or_default();
                let mut bytes = postcard::to_stdvec(&(model.generation, *sent)).unwrap();
                *sent += 1;
                bytes.extend_from_slice(&vec![0; 1 << random.u32(..18)]);
                network.send(from, to, number, Priority::Bulk, bytes);
            }
            network.step();
            for node in 0..NODE_COUNT {
                for (peer, heard) in network.take_heard(node) {
                    models.entry((node, peer)).or_default().hear(heard);
                }
            }
        }
        for (one, other) in pairs() {
            network.set_both_ways(one, other, OPEN);
        }
        network.run(30_000);
        for (one, other) in pairs() {
            assert!(!network.is_relayed(one, other), "seed {seed}");
            assert!(!network.is_relayed(other, one), "seed {seed}");
        }
    }
}

#[test]
fn corrupt_input_ends_the_link_and_never_the_node() {
    for seed in 0..300 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut network = Network::linked(2);
        let now = crate::base::Now::from_millis(network.millis);
        for stream in [StreamId(1), StreamId(2)] {
            let length = random.u8(..24);
            let mut frame = vec![random.u8(..10), length, 0, 0, 0];
            frame.extend(random.u64(..3).to_le_bytes());
            frame.extend((u32::from(length) + random.u32(..2)).to_le_bytes());
            frame.extend((0..length).map(|_| random.u8(..8)));
            network.nodes[B].endpoint.handle_input(stream, &frame, now);
        }
        network.run(1000);
        assert!(network.report(A, B).is_some(), "seed {seed}");
    }
}
