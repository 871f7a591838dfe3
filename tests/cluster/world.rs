//! The nodes, their network and one clock; the harm that is done to them; and what must hold once that stops.

mod bad_days;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use lepus::catalog::{Command, Membership, Placement, QueueDef};
use lepus::cluster::Parcel;
use lepus::message::{Deadline, Meta, NodeId, Now, Overflow, QueueKind, QueueSettings, Seq};

use crate::clients::{Audit, Pace};
use crate::network::{Mail, Network};
use crate::node::{Node, QUEUE, define};

const STEP_MS: u64 = 10;
const PATIENCE_MS: u64 = 30_000;
const IDLE: Pace = Pace {
    publishing: 0.0,
    settling: 0.0,
};

pub struct World {
    random: fastrand::Rng,
    now: u64,
    nodes: Vec<Node>,
    network: Network,
    /// As the catalog has it. Each node learns of a change in its own time.
    def: QueueDef,
    pace: Pace,
    audit: Audit,
    /// Whether the voters are known to be the members. Otherwise a wipe could take the only copy.
    are_members_settled: bool,
    retired: BTreeSet<NodeId>,
}

impl World {
    pub fn new(seed: u64, node_count: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let nodes: Vec<_> = (1..=node_count as u64)
            .map(|id| Node::new(NodeId(id), random.u64(..)))
            .collect();
        let initial: Vec<_> = nodes
            .iter()
            .map(|node| node.id)
            .take(if random.bool() { 3 } else { 5 })
            .collect();
        let settings = QueueSettings {
            kind: QueueKind::Quorum,
            survives_restart: true,
            max_length: (seed % 3 == 2).then_some(40),
            overflow: Overflow::RejectPublish,
            ..QueueSettings::default()
        };
        let def = define(
            settings,
            Placement::Replicas {
                members: initial.clone(),
                initial,
                generation: Default::default(),
            },
        );
        let (network, audit, retired) = Default::default();
        let mut world = Self {
            random,
            now: 1_000_000,
            nodes,
            network,
            def,
            pace: IDLE,
            audit,
            are_members_settled: true,
            retired,
        };
        world.heal();
        world
    }

    /// Does one thing to the cluster, and lets some time pass.
    pub fn do_harm(&mut self) {
        let any = self.random.usize(..self.nodes.len());
        let place = self.leader().filter(|_| self.random.bool()).unwrap_or(any);
        let other = (place + self.random.usize(1..self.nodes.len())) % self.nodes.len();
        match self.random.u8(..20) {
            0..3 => self.stop(place),
            3 => (0..self.nodes.len()).for_each(|place| self.stop(place)),
            4 => self.isolate(place),
            5 | 6 => self.network.cut((place, other), self.now),
            7 => self
                .network
                .reset((place, other), self.now, &mut self.random),
            8 | 9 => self.network.mischief = self.random.f64() * 0.3,
            10 | 11 => {
                self.nodes[place].disk_step = Duration::from_micros(self.random.u64(10..200))
            }
            12 | 13 if self.are_members_settled => self.wipe(place),
            12 if self.members().len() > 1 => {
                self.heal();
                self.come_to_rest();
                self.wipe(place);
            }
            12..15 => self.change_members(),
            15 => {
                let (heir, now) = (
                    Some(self.nodes[other].id).filter(|_| self.random.bool()),
                    Now::from_millis(self.now),
                );
                self.nodes[place]
                    .process
                    .iter_mut()
                    .for_each(|it| it.sites().hand_over(QUEUE.id, heir, now));
            }
            _ => self.heal(),
        }
        (0..self.nodes.len())
            .for_each(|place| _ = (self.random.u8(..3) == 0).then(|| self.start(place)));
        let rests = self.random.u8(..12) == 0;
        self.pace = if rests {
            IDLE
        } else {
            Pace {
                publishing: 0.1,
                settling: self.random.f64().powi(3),
            }
        };
        let pause_ms = if rests { 3000 } else { self.random.u64(..1500) };
        self.run_for(pause_ms);
    }

    pub fn heal_and_audit(&mut self) {
        self.heal();
        self.pace = Pace {
            publishing: 0.1,
            settling: 0.5,
        };
        let goal = self.audit.confirmed_count + 20;
        self.run_until("new publishes are confirmed", |world| {
            world.audit.confirmed_count > goal
        });

        self.come_to_rest();
        let backlogs = self.backlogs();
        for (node, backlog) in self.nodes.iter_mut().zip(&backlogs) {
            let Placement::Replicas { members, .. } = &self.def.placement else {
                unreachable!()
            };
            let process = node.process.as_mut().unwrap();
            assert!(
                process.clients.are_answered(),
                "the clients of {:?} still wait",
                node.id
            );
            if members.contains(&node.id) {
                self.audit
                    .check_backlog(process.sites().contents(QUEUE.id).unwrap().messages());
            } else {
                assert_eq!(
                    backlog,
                    &[],
                    "{:?} is no member, and keeps messages",
                    node.id
                );
            }
        }
        let leader = self.leader().expect("the queue has a leader");
        for (node, backlog) in self
            .nodes
            .iter()
            .zip(&backlogs)
            .filter(|(node, _)| self.members().contains(&node.id))
        {
            assert!(
                *backlog == backlogs[leader],
                "{:?} disagrees with its leader",
                node.id
            );
        }

        self.pace = Pace {
            publishing: 0.0,
            settling: 1.0,
        };
        self.run_until("the queue is empty", |world| {
            world.backlogs().iter().all(Vec::is_empty)
        });
        self.audit.close();
    }

    /// How long after a resting leader is cut off another node's publish is confirmed.
    pub fn time_failover(&mut self) -> u64 {
        self.come_to_rest();
        let (leader, started) = (self.leader().unwrap(), self.now);
        self.isolate(leader);
        self.pace = Pace {
            publishing: 1.0,
            settling: 0.0,
        };
        self.run_until("a publish is confirmed", |world| {
            world.audit.confirmed_count > 0
        });
        self.now - started
    }

    pub fn destroy_isolated_leader(&mut self, forges_acks: bool) {
        self.come_to_rest();
        let leader = self.leader().unwrap();
        self.isolate(leader);
        (self.network.forges_acks, self.pace) = (
            forges_acks,
            Pace {
                publishing: 0.2,
                settling: 0.0,
            },
        );
        self.run_for(500);
        self.wipe(leader);
        self.heal_and_audit();
    }

    /// Two members, of which one is wiped, and then the other once it has passed on what it had.
    pub fn wipe_both_of_a_pair(&mut self) {
        self.set_members(vec![self.nodes[0].id, self.nodes[1].id]);
        for place in [0, 1] {
            self.pace = Pace {
                publishing: 0.2,
                settling: 0.05,
            };
            self.run_for(1000);
            self.come_to_rest();
            self.pace = Pace {
                publishing: 0.2,
                settling: 0.05,
            };
            self.run_for(300);
            self.wipe(place);
            self.heal();
        }
        self.heal_and_audit();
    }

    /// The last voter crashes as soon as the other has erased its replica.
    pub fn shrink_to_one_and_crash(&mut self) {
        self.set_members(vec![self.nodes[0].id, self.nodes[1].id]);
        self.pace = Pace {
            publishing: 0.2,
            settling: 0.0,
        };
        self.run_until("a publish is confirmed", |world| {
            world.audit.confirmed_count > 0
        });
        self.come_to_rest();
        self.set_members(vec![self.nodes[0].id]);
        self.run_until("the other replica is erased", |world| {
            world.backlogs()[1].is_empty()
        });
        self.stop(0);
        self.heal_and_audit();
    }

    /// While the leader's disk hangs, the others must confirm without it.
    pub fn hang_the_leaders_disk(&mut self) {
        self.come_to_rest();
        let leader = self.leader().unwrap();
        self.nodes[leader].disk_step = Duration::ZERO;
        self.pace = Pace {
            publishing: 0.2,
            settling: 0.5,
        };
        self.run_until("publishes are confirmed", |world| {
            world.audit.confirmed_count > 100
        });
        self.heal_and_audit();
    }

    /// A follower that can store nothing more still lets go of what the others have consumed.
    pub fn drain_past_a_stuck_follower(&mut self) {
        self.pace = Pace {
            publishing: 0.2,
            settling: 0.0,
        };
        self.run_until("there is a backlog", |world| {
            world.audit.confirmed_count > 30
        });
        self.come_to_rest();
        let follower = (self.leader().unwrap() + 1) % self.nodes.len();
        self.nodes[follower].disk_step = Duration::ZERO;
        self.pace = Pace {
            publishing: 0.0,
            settling: 1.0,
        };
        self.run_until("every replica is empty", |world| {
            world.backlogs().iter().all(Vec::is_empty)
        });
        self.heal_and_audit();
    }

    fn heal(&mut self) {
        self.network.mend(self.now, &mut self.random);
        self.network.mischief = 0.0;
        self.network.loses_bulk_of = None;
        for place in 0..self.nodes.len() {
            self.nodes[place].disk_step = Node::FAST_DISK;
            self.start(place);
        }
    }

    fn start(&mut self, place: usize) {
        if self.nodes[place].process.is_none() {
            self.nodes[place].start(&self.def, Now::from_millis(self.now), &mut self.random);
        }
    }

    fn stop(&mut self, place: usize) {
        self.nodes[place].stop(self.random.u8(..4) != 0);
        (0..self.nodes.len()).for_each(|other| {
            self.network
                .reset((place, other), self.now, &mut self.random)
        });
    }

    fn isolate(&mut self, place: usize) {
        for other in (0..self.nodes.len()).filter(|&other| other != place) {
            [(place, other), (other, place)]
                .into_iter()
                .for_each(|way| self.network.cut(way, self.now));
        }
    }

    /// The node comes back empty under a new id, once the others have seen the old one go.
    fn wipe(&mut self, place: usize) {
        self.stop(place);
        self.run_for(250);
        let (old, new) = (self.nodes[place].id, NodeId(self.nodes[place].id.0 + 100));
        self.retired.insert(old);
        self.nodes[place] = Node::new(new, self.random.u64(..));
        self.set_members(
            self.members()
                .iter()
                .map(|&id| if id == old { new } else { id })
                .collect(),
        );
    }

    fn change_members(&mut self) {
        let mut members: Vec<_> = self.nodes.iter().map(|node| node.id).collect();
        self.random.shuffle(&mut members);
        members.truncate(self.random.usize(1..=self.nodes.len() + 1));
        self.set_members(members);
    }

    fn members(&self) -> &[NodeId] {
        let Placement::Replicas { members, .. } = &self.def.placement else {
            unreachable!()
        };
        members
    }

    fn set_members(&mut self, wanted: Vec<NodeId>) {
        let Placement::Replicas { members, .. } = &mut self.def.placement else {
            unreachable!()
        };
        (*members, self.are_members_settled) = (wanted, false);
    }

    fn leader(&self) -> Option<usize> {
        self.nodes.iter().position(|node| {
            node.process
                .as_ref()
                .is_some_and(|it| it.def.meters.leader.get() == node.id.0)
        })
    }

    fn backlogs(&mut self) -> Vec<Vec<(Seq, Meta)>> {
        let backlog = |node: &mut Node| {
            Some(
                node.process
                    .as_mut()?
                    .sites()
                    .contents(QUEUE.id)?
                    .messages()
                    .iter_from(Seq(0))
                    .collect(),
            )
        };
        self.nodes
            .iter_mut()
            .map(|node| backlog(node).unwrap_or_default())
            .collect()
    }

    fn come_to_rest(&mut self) {
        self.pace = IDLE;
        let mut last_heard = (0, self.now);
        self.run_until("the nodes fall silent, with no timer set", |world| {
            if last_heard.0 != world.network.parcel_count {
                last_heard = (world.network.parcel_count, world.now);
            }
            let mut processes = world.nodes.iter().flat_map(|node| &node.process);
            last_heard.1 + 500 < world.now
                && processes.all(|process| process.host.next_timeout() == Deadline::NEVER)
        });
    }

    fn run_for(&mut self, duration_ms: u64) {
        (0..duration_ms / STEP_MS).for_each(|_| self.step());
    }

    fn run_until(&mut self, goal: &str, mut is_reached: impl FnMut(&mut Self) -> bool) {
        let deadline = self.now + PATIENCE_MS;
        while !is_reached(self) {
            assert!(
                self.now < deadline,
                "it never happens that {goal}, with {:?}\n{}",
                self.members(),
                self.network.transcript()
            );
            self.step();
        }
    }

    fn step(&mut self) {
        self.now += STEP_MS;
        let now = Now::from_millis(self.now);
        let running: Vec<_> = (0..self.nodes.len())
            .filter(|&place| self.nodes[place].process.is_some())
            .collect();
        self.network.maintain(&running, self.now, &mut self.random);
        while let Some(((from, to), mail)) = self.network.receive(self.now) {
            let from = self.nodes[from].id;
            let Some(process) = &mut self.nodes[to].process else {
                continue;
            };
            let (sites, outbox) = (
                process.host.sites.as_mut().unwrap(),
                &mut process.context.outbox,
            );
            match mail {
                Mail::Parcel(bytes) => sites.handle_parcel(
                    from,
                    Parcel {
                        priority: lepus::cluster::Priority::Bulk,
                        queue: QUEUE.id,
                        bytes,
                    },
                    now,
                    outbox,
                ),
                Mail::Peer { is_up } => sites.handle_peer(from, is_up, now, outbox),
            }
        }
        running.into_iter().for_each(|place| self.turn(place, now));
    }

    fn turn(&mut self, place: usize, now: Now) {
        let ids: Vec<_> = self.nodes.iter().map(|node| node.id).collect();
        self.nodes[place].run_disk();
        let process = self.nodes[place].process.as_mut().unwrap();
        process.context.now = now;
        if process.def.placement != self.def.placement && self.random.u8(..20) == 0 {
            process.def = Arc::new(QueueDef {
                meters: process.def.meters.clone(),
                ..self.def.clone()
            });
            process.host.change_queue(process.def.clone(), now);
        }
        if process.def.placement == self.def.placement {
            process.sites().set_retired(&self.retired);
        }
        process.turn(self.pace, &mut self.audit, &mut self.random);
        for (_, command) in process.context.commands.drain(..) {
            match command {
                Command::Membership(Membership::SealQueue { generation, .. }) => {
                    self.def.placement.seal(generation);
                }
                Command::Membership(Membership::ConfirmFounding { generation, .. }) => {
                    self.def.placement.confirm_founding(generation);
                }
                Command::Membership(Membership::RefoundQueue {
                    generation,
                    founder,
                    ..
                }) => {
                    self.def.placement.refound(generation, founder);
                }
                _ => {}
            }
        }
        let sites = process.host.sites.as_mut().unwrap();
        for (to, parcel) in sites.take_parcels().collect::<Vec<_>>() {
            match ids.iter().position(|&id| id == to) {
                Some(other) if other != place => {
                    self.network
                        .send((place, other), &parcel, self.now, &mut self.random)
                }
                _ => sites.handle_parcel(to, parcel, now, &mut process.context.outbox),
            }
        }
    }
}
