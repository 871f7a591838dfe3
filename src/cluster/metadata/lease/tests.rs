//! Leases alone, on nodes that are told when to apply what.

use super::*;
use crate::base::BootEpoch;

const TICK_MILLIS: u64 = 100;

struct Nodes {
    all: Vec<Leases>,
    raft_members: GroupMembers,
    now: SteadyTime,
    /// These neither tick, send nor receive.
    frozen: BTreeSet<usize>,
    /// These pairs hear nothing of each other.
    cuts: Vec<[usize; 2]>,
}

/// The tests name a node by its place in `Nodes::all`.
fn id(place: usize) -> NodeId {
    NodeId(place as u64 + 1)
}

fn ids(places: impl IntoIterator<Item = usize>) -> Vec<NodeId> {
    places.into_iter().map(id).collect()
}

impl Nodes {
    /// All have applied index 1, and have run for longer than a lease lasts.
    fn new(count: usize) -> Self {
        let mut nodes = Self {
            all: Vec::new(),
            raft_members: GroupMembers {
                voters: ids(0..count),
                ..GroupMembers::default()
            },
            now: SteadyTime(1000),
            frozen: BTreeSet::new(),
            cuts: Vec::new(),
        };
        nodes.all = (0..count).map(|place| nodes.boot(place, 1)).collect();
        nodes.link();
        nodes.apply(1, 0..count);
        nodes.run_for(2 * LEASE);
        nodes
    }

    fn boot(&self, place: usize, epoch: u32) -> Leases {
        let incarnation = Incarnation {
            epoch: BootEpoch(epoch),
            nonce: place as u64,
        };
        Leases::new(id(place), incarnation, self.now)
    }

    fn restart(&mut self, place: usize) {
        let applied = self.all[place].applied;
        self.all[place] = self.boot(place, 2);
        self.link();
        self.apply(applied, [place]);
    }

    fn link(&mut self) {
        let incarnations: Vec<_> = self
            .all
            .iter()
            .map(|node| (node.me, node.incarnation))
            .collect();
        for node in &mut self.all {
            let me = node.me;
            node.set_linked(
                incarnations
                    .iter()
                    .copied()
                    .filter(|(other, _)| *other != me),
            );
        }
    }

    fn apply(&mut self, index: u64, places: impl IntoIterator<Item = usize>) {
        let members: BTreeSet<_> = (0..self.all.len()).map(id).collect();
        for place in places {
            self.all[place].set_applied(index, &self.raft_members, members.clone());
        }
        self.deliver();
    }

    fn deliver(&mut self) {
        let mut is_quiet = false;
        while !is_quiet {
            is_quiet = true;
            for from in 0..self.all.len() {
                for (to, message) in self.all[from].take_messages() {
                    let to = to.0 as usize - 1;
                    let is_cut = self.cuts.contains(&[from, to]) || self.cuts.contains(&[to, from]);
                    if !is_cut && !self.frozen.contains(&from) && !self.frozen.contains(&to) {
                        self.all[to].handle_message(id(from), message);
                        is_quiet = false;
                    }
                }
            }
        }
        self.assert_no_stale_lease();
    }

    fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        while self.now < end {
            self.now.0 += TICK_MILLIS;
            for (place, node) in self.all.iter_mut().enumerate() {
                if !self.frozen.contains(&place) {
                    node.tick(self.now);
                }
            }
            self.deliver();
        }
    }

    fn has_lease(&self, place: usize) -> bool {
        self.now < self.all[place].lease_until()
    }

    fn acknowledged(&self) -> u64 {
        let indexes = self.all.iter().map(Leases::acknowledged_index);
        indexes.max().unwrap()
    }

    fn assert_no_stale_lease(&self) {
        for (place, node) in self.all.iter().enumerate() {
            let is_stale = node.applied < self.acknowledged();
            assert!(!(is_stale && self.has_lease(place)), "node {place}");
        }
    }
}

#[test]
fn change_that_all_have_applied_is_acknowledged_at_once() {
    let mut nodes = Nodes::new(3);
    nodes.apply(2, [0, 1]);
    assert_eq!(nodes.acknowledged(), 1);
    nodes.apply(2, [2]);
    assert!(nodes.all.iter().all(|node| node.acknowledged_index() == 2));
}

#[test]
fn dead_node_delays_changes_once_and_the_others_keep_their_leases() {
    let mut nodes = Nodes::new(3);
    nodes.frozen.insert(2);
    nodes.apply(2, [0, 1]);
    nodes.run_for(LEASE + RENEWAL_INTERVAL);
    assert_eq!(nodes.acknowledged(), 2);
    nodes.apply(3, [0, 1]);
    assert_eq!(nodes.acknowledged(), 3);
    assert!(nodes.has_lease(0) && nodes.has_lease(1));
}

#[test]
fn cleanly_stopped_node_delays_nothing() {
    let mut nodes = Nodes::new(3);
    nodes.all[2].release();
    nodes.deliver();
    assert!(nodes.all[2].is_release_known());
    nodes.frozen.insert(2);
    nodes.apply(2, [0, 1]);
    assert_eq!(nodes.acknowledged(), 2);
}

#[test]
fn node_that_talks_but_cannot_apply_stops_delaying_changes() {
    let mut nodes = Nodes::new(3);
    nodes.apply(2, [0, 1]);
    nodes.run_for(2 * LEASE);
    nodes.apply(3, [0, 1]);
    assert_eq!(nodes.acknowledged(), 3);
    nodes.apply(3, [2]);
    nodes.run_for(RENEWAL_INTERVAL);
    assert!(nodes.has_lease(2));
}

#[test]
fn restarted_voter_honours_the_grants_that_it_has_forgotten() {
    let mut nodes = Nodes::new(3);
    nodes.cuts = vec![[0, 2]];
    nodes.run_for(2 * LEASE);
    nodes.cuts.push([1, 2]);
    nodes.restart(1);
    nodes.apply(2, [0, 1]);
    assert!(nodes.has_lease(2));
    nodes.run_for(2 * LEASE);
    assert_eq!(nodes.acknowledged(), 2);
}

#[test]
fn grant_that_was_long_on_its_way_gives_no_lease() {
    let mut nodes = Nodes::new(3);
    nodes.frozen.insert(2);
    let request = Request {
        incarnation: nodes.all[2].incarnation,
        sent_at_millis: nodes.now.0,
    };
    nodes.run_for(2 * LEASE);
    nodes.all[2].handle_message(id(0), LeaseMessage::Grant { request, index: 1 });
    assert!(!nodes.has_lease(2));
}

#[test]
fn one_of_two_keeps_its_lease_until_it_learns_of_a_third_voter() {
    let mut nodes = Nodes::new(3);
    nodes.raft_members = GroupMembers {
        voters: ids(0..2),
        learners: ids([2]),
        ..GroupMembers::default()
    };
    nodes.apply(2, 0..3);
    nodes.cuts = vec![[0, 1], [0, 2]];
    nodes.run_for(2 * LEASE);
    assert!(nodes.has_lease(0));

    nodes.raft_members = GroupMembers {
        voters: ids(0..3),
        outgoing: ids(0..2),
        ..GroupMembers::default()
    };
    nodes.apply(3, [1, 2]);
    nodes.run_for(2 * LEASE);
    assert!(!nodes.all[1].is_membership_acknowledged());
    nodes.apply(3, [0]);
    assert!(!nodes.has_lease(0));
}
