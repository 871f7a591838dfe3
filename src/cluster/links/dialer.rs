//! The pace at which a node tries to reach each other node, directly and through a relay.

use std::collections::BTreeMap;

use crate::base::{Name, NodeId};

/// The wait before dialing again a node that was reached but would not link. It also limits how
/// fast a fake listener can try guesses at the secret.
const REFUSAL_PAUSE_TICKS: u32 = 5;
/// How long another node must reach a node that this one does not, before it is asked to relay.
/// That gives a direct connection the first chance, and the relay time to find that the node is
/// down for it too.
const RELAY_DELAY_TICKS: u32 = 2;

/// How long a direct connection must stay healthy before a relayed link moves to it. It is longer
/// than it takes to detect that full-size packets are lost.
pub(crate) const PROBATION_TICKS: u32 = 15;
/// A link goes down each time that its direct connection fails, so the probation doubles with each
/// move, up to this many times.
const MAX_PROBATION_DOUBLINGS: u32 = 3;
/// The probation is back to its shortest after five minutes without a move.
const MOVE_MEMORY_TICKS: u32 = 1500;

/// The state of this node's attempts to reach one other node.
#[derive(Default)]
struct Target {
    /// The ticks until it may be dialed again.
    pause_ticks: u32,
    /// For how many ticks in a row it has had no link to this node, but one to a possible relay.
    relayable_ticks: u32,
    /// How many tunnels have been opened to it.
    tunnel_count: usize,
    /// How often its link has lately moved from a tunnel to a direct connection.
    recent_moves: u32,
    ticks_since_move: u32,
}

pub(crate) struct Dialer {
    own_name: Name,
    seeds: Vec<Name>,
    members: Vec<Name>,
    /// Nodes that may exist. They are dialed only while no member is known.
    candidates: Vec<Name>,
    /// All that are dialed.
    targets: BTreeMap<Name, Target>,
}

impl Dialer {
    pub(crate) fn new(own_name: Name, seeds: Vec<Name>) -> Self {
        Self {
            own_name,
            seeds,
            members: Vec::new(),
            candidates: Vec::new(),
            targets: BTreeMap::new(),
        }
    }

    pub(crate) fn set_members(&mut self, members: &[Name]) {
        self.members = members.to_vec();
        self.update_targets();
    }

    pub(crate) fn set_candidates(&mut self, candidates: Vec<Name>) {
        self.candidates = candidates;
        self.update_targets();
    }

    fn update_targets(&mut self) {
        let others = if self.members.is_empty() {
            &self.candidates
        } else {
            &self.members
        };
        let mut old = std::mem::take(&mut self.targets);
        for name in self.seeds.iter().chain(others) {
            if *name != self.own_name && !self.targets.contains_key(name) {
                let target = old.remove(name).unwrap_or_default();
                self.targets.insert(name.clone(), target);
            }
        }
    }

    pub(crate) fn tick(&mut self, needs_relay: impl Fn(&Name) -> bool) {
        for (name, target) in &mut self.targets {
            target.pause_ticks = target.pause_ticks.saturating_sub(1);
            target.relayable_ticks = if needs_relay(name) {
                target.relayable_ticks.saturating_add(1)
            } else {
                0
            };
            target.ticks_since_move = target.ticks_since_move.saturating_add(1);
            if target.ticks_since_move > MOVE_MEMORY_TICKS {
                target.recent_moves = 0;
            }
        }
    }

    pub(crate) fn names(&self) -> Vec<Name> {
        self.targets.keys().cloned().collect()
    }

    pub(crate) fn may_dial(&self, name: &Name) -> bool {
        let target = self.targets.get(name);
        target.is_some_and(|target| target.pause_ticks == 0)
    }

    pub(crate) fn pause(&mut self, name: &Name) {
        if let Some(target) = self.targets.get_mut(name) {
            target.pause_ticks = REFUSAL_PAUSE_TICKS;
        }
    }

    /// Picks the relay for a new tunnel, if it is time for one. Each attempt takes the next of
    /// `routes`, so that one bad relay does not keep two nodes apart.
    pub(crate) fn pick_route(&mut self, name: &Name, routes: &[Route]) -> Option<Route> {
        let target = self.targets.get_mut(name)?;
        if routes.is_empty() || target.relayable_ticks <= RELAY_DELAY_TICKS {
            return None;
        }
        target.tunnel_count += 1;
        Some(routes[target.tunnel_count % routes.len()])
    }

    pub(crate) fn probation_ticks(&self, name: &Name) -> u32 {
        let target = self.targets.get(name);
        PROBATION_TICKS << target.map_or(0, |target| target.recent_moves)
    }

    pub(crate) fn record_move(&mut self, name: &Name) {
        if let Some(target) = self.targets.get_mut(name) {
            target.recent_moves = MAX_PROBATION_DOUBLINGS.min(target.recent_moves + 1);
            target.ticks_since_move = 0;
        }
    }
}

/// A way to `peer` through a node that has direct links to both.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub(crate) relay: NodeId,
    pub(crate) peer: NodeId,
}
