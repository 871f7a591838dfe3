//! The catalog's group on three and five nodes, under lost, delayed, repeated and reordered notes, one-way partitions,
//! power cuts, full disks, wiped disks and changing shard counts. `LEPUS_SEED=123` repeats one run.

mod disk;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, mpsc};

use disk::Disk;
use fastrand::Rng;

use super::{Group, Identity, Ledger, Note, TICK, World};
use crate::amqp::{Error, Table};
use crate::catalog::{Catalog, Change, Command, Defaults, Effects, Outcome, Placement, Roster};
use crate::cluster::link::{ClusterId, Run, Status};
use crate::message::{BootEpoch, GroupMembers, LogId, Name, NodeId, QueueId, SteadyTime};
use crate::store::Journal;

const CLUSTER: ClusterId = ClusterId(1);
const STEPS_PER_TICK: u32 = 4;
const STORMY_STEPS: u32 = 1600;
const CALM_STEPS: u32 = 600;

struct Node {
    status: Status,
    disk: Disk,
    group: Option<Group>,
    outside: Outside,
}

#[derive(Default)]
struct Outside {
    sent: Vec<(NodeId, Note)>,
    /// Every queue that this node has shown, and not shown to be deleted. It outlives a restart, as the logs do.
    logs: BTreeMap<QueueId, LogId>,
    /// The names of the queues that this node shows.
    shown: BTreeSet<Name>,
    lease_until: SteadyTime,
}

impl World for Outside {
    fn send(&mut self, to: NodeId, note: &Note) {
        self.sent.push((to, note.clone()));
    }

    fn publish(&mut self, catalog: &Catalog, changes: Vec<Change>) {
        for change in changes {
            if let Change::QueueDeleted(def) = change {
                self.logs.remove(&def.queue.id);
            }
        }
        let logs: BTreeMap<_, _> = catalog
            .all_queues()
            .map(|def| (def.queue.id, def.queue.log))
            .collect();
        assert!(
            self.logs.iter().all(|(id, log)| logs.get(id) == Some(log)),
            "a queue vanished or changed its log"
        );
        self.logs = logs;
        // A shard would report these, and an empty node is not admitted while they are unknown.
        for def in catalog.all_queues() {
            def.meters.members.store(Some(Arc::new(GroupMembers {
                voters: def.placement.nodes().to_vec(),
                ..GroupMembers::default()
            })));
        }
        self.shown = catalog.all_queues().map(|def| def.name.clone()).collect();
    }

    fn set_lease(&mut self, until: SteadyTime) {
        self.lease_until = until;
    }

    fn acknowledge(&mut self, _: u64) {}
}

/// A queue's name, whether the command was to declare it, and the answer.
type Answer = (Name, bool, Result<Outcome, Error>);

struct Simulation {
    rng: Rng,
    step: u32,
    nodes: Vec<Node>,
    /// From and to, by position.
    cuts: BTreeSet<(usize, usize)>,
    /// With when each arrives.
    notes: Vec<(u32, NodeId, NodeId, Note)>,
    answers: (mpsc::Sender<Answer>, mpsc::Receiver<Answer>),
    /// Whether each queue must exist in the end. One whose fate is in doubt is not here.
    promised: BTreeMap<Name, bool>,
    /// The last acknowledged change to each queue, unless a later one has been asked for.
    acknowledged: BTreeMap<Name, bool>,
}

impl Simulation {
    fn new(seed: u64, size: usize) -> Self {
        let mut rng = Rng::with_seed(seed);
        let nodes: Vec<_> = (0..size)
            .map(|place| blank_node(format!("n{place}").into(), &mut rng))
            .collect();
        let mut lone = Catalog::new(BootEpoch(1), 1, Defaults::default());
        let (description, tags, default_queue_type, protected, creator) = Default::default();
        let vhost = Command::PutVhost {
            name: "/".into(),
            description,
            tags,
            default_queue_type,
            protected,
            creator,
        };
        lone.apply(&vhost, &mut Effects::default()).unwrap();
        let roster = Roster::new(
            nodes
                .iter()
                .map(|node| (node.status.id, node.status.name.clone())),
        );
        let mut founder = open(&nodes[0].disk);
        founder.found(CLUSTER, &lone, roster).unwrap();
        founder.save().unwrap();
        let (cuts, notes, promised) = Default::default();
        Self {
            rng,
            step: 0,
            nodes,
            cuts,
            notes,
            answers: mpsc::channel(),
            promised,
            acknowledged: BTreeMap::new(),
        }
    }

    fn run(mut self) {
        while self.step < STORMY_STEPS {
            self.disturb();
            if self.rng.u32(..10) == 0 {
                self.submit();
            }
            self.turn(true);
        }
        self.cuts.clear();
        for place in 0..self.nodes.len() {
            let mut disk = self.nodes[place].disk.state();
            (disk.is_full, disk.fuse) = (false, None);
            drop(disk);
            self.start(place);
        }
        (0..CALM_STEPS).for_each(|_| self.turn(false));
        let last = self.declare(0);
        (0..CALM_STEPS / 10).for_each(|_| self.turn(false));
        assert_eq!(self.promised.get(&last), Some(&true), "no progress");
        assert!(self.is_whole(), "a node has no vote");
        for node in &self.nodes {
            assert!(self.now() < node.outside.lease_until, "a node has no lease");
        }
        self.check();
    }

    fn check(&self) {
        let listing = |node: &Node| -> BTreeMap<Name, (QueueId, Placement)> {
            let queues = node.group.as_ref().unwrap().catalog().all_queues();
            queues
                .map(|def| (def.name.clone(), (def.queue.id, def.placement.clone())))
                .collect()
        };
        let first = listing(&self.nodes[0]);
        self.nodes
            .iter()
            .for_each(|node| assert_eq!(listing(node), first));
        self.promised
            .iter()
            .for_each(|(name, exists)| assert_eq!(first.contains_key(name), *exists, "{name}"));
    }

    fn disturb(&mut self) {
        let (place, other) = (
            self.rng.usize(..self.nodes.len()),
            self.rng.usize(..self.nodes.len()),
        );
        match self.rng.u32(..1000) {
            0..4 => self.nodes[place].group = None,
            4..8 => self.nodes[place].disk.state().fuse = Some(self.rng.u32(..4)),
            8..10 => self.nodes[place].disk.state().is_full = true,
            10..18 => _ = self.cuts.insert((place, other)),
            18..21 => self
                .cuts
                .extend((0..self.nodes.len()).flat_map(|other| [(place, other), (other, place)])),
            21..31 => self.cuts.clear(),
            31..41 if self.is_whole() => {
                self.nodes[place] = blank_node(self.nodes[place].status.name.clone(), &mut self.rng)
            }
            41..120 => self.start(place),
            _ => {}
        }
    }

    fn is_whole(&self) -> bool {
        self.nodes
            .iter()
            .all(|node| node.group.as_ref().is_some_and(Group::is_voter))
    }

    fn start(&mut self, place: usize) {
        let now = self.now();
        let node = &mut self.nodes[place];
        if node.group.is_none() {
            node.disk.power_on();
            node.status.run.epoch.0 += 1;
            let shard_count = self.rng.u16(1..4);
            node.group = Some(
                Group::new(
                    open(&node.disk),
                    node.status.run,
                    shard_count,
                    self.rng.u64(..),
                    now,
                    &mut node.outside,
                )
                .unwrap(),
            );
        }
    }

    fn submit(&mut self) {
        let place = self.rng.usize(..self.nodes.len());
        let Some(group) = &self.nodes[place].group else {
            return;
        };
        let declared = self
            .promised
            .iter()
            .filter(|(_, exists)| **exists)
            .map(|(name, _)| name);
        let victim = self
            .rng
            .choice(declared.collect::<Vec<_>>())
            .filter(|_| self.rng.u32(..3) == 0);
        match victim.and_then(|name| group.catalog().vhost("/")?.queue(name).cloned()) {
            Some(def) => {
                self.promised.remove(&def.name);
                self.acknowledged.remove(&def.name);
                let delete = Command::DeleteQueue {
                    vhost: "/".into(),
                    name: def.name.clone(),
                    id: def.queue.id,
                };
                self.ask(place, def.name.clone(), delete);
            }
            None => _ = self.declare(place),
        }
    }

    fn declare(&mut self, place: usize) -> Name {
        let (vhost, name) = ("/".into(), Name::from(format!("q{}", self.step)));
        let arguments: Table = [("x-queue-type", "quorum".into())].into_iter().collect();
        let (auto_delete, owner, server_named) = Default::default();
        let declare = Command::DeclareQueue {
            vhost,
            name: name.clone(),
            durable: true,
            auto_delete,
            owner,
            server_named,
            arguments,
        };
        self.ask(place, name.clone(), declare);
        name
    }

    fn ask(&mut self, place: usize, name: Name, command: Command) {
        let (now, answers) = (self.now(), self.answers.0.clone());
        let is_declare = matches!(command, Command::DeclareQueue { .. });
        let reply = Box::new(move |outcome| answers.send((name, is_declare, outcome)).unwrap());
        self.nodes[place]
            .group
            .as_mut()
            .unwrap()
            .submit(command, reply, now);
    }

    fn turn(&mut self, is_stormy: bool) {
        self.step += 1;
        for place in 0..self.nodes.len() {
            if let Err(error) = self.drive(place) {
                assert!(format!("{error:#}").contains("power cut"), "{error:#}");
                self.nodes[place].group = None;
            }
            let from = self.nodes[place].status.id;
            for (to, note) in std::mem::take(&mut self.nodes[place].outside.sent) {
                let (copies, most_steps) = match self.rng.u32(..20) {
                    0 if is_stormy => (0, 1),
                    1 if is_stormy => (2, 100),
                    _ => (1, 2),
                };
                (0..copies).for_each(|_| {
                    self.notes.push((
                        self.step + self.rng.u32(..most_steps),
                        from,
                        to,
                        note.clone(),
                    ))
                });
            }
        }
        self.notes.retain(|(due, ..)| *due + 1 >= self.step);
        for (name, is_declare, outcome) in self.answers.1.try_iter() {
            match outcome {
                Ok(outcome) => {
                    assert!(
                        outcome.is_change() || !is_declare,
                        "{name} was declared twice"
                    );
                    self.acknowledged.insert(name.clone(), is_declare);
                    self.promised.insert(name, is_declare);
                }
                Err(error) if error.text.contains("not made") => {
                    _ = self.promised.insert(name, !is_declare)
                }
                Err(_) => {}
            }
        }
        self.check_leases();
    }

    /// A node with a lease shows every change that has been acknowledged.
    fn check_leases(&self) {
        for node in &self.nodes {
            if node.group.is_some() && self.now() < node.outside.lease_until {
                for (name, exists) in &self.acknowledged {
                    let is_shown = node.outside.shown.contains(name);
                    assert_eq!(is_shown, *exists, "{name} on {}", node.status.name);
                }
            }
        }
    }

    /// A node takes for up whoever it can hear.
    fn drive(&mut self, place: usize) -> anyhow::Result<()> {
        let is_heard = |other: usize| other != place && !self.cuts.contains(&(other, place));
        let heard = self
            .nodes
            .iter()
            .enumerate()
            .filter(|(other, node)| is_heard(*other) && node.group.is_some());
        let (peers, now) = (
            Arc::new(heard.map(|(_, node)| node.status.clone()).collect()),
            self.now(),
        );
        let Node {
            status,
            group: Some(group),
            outside,
            ..
        } = &mut self.nodes[place]
        else {
            return Ok(());
        };
        group.set_peers(&peers);
        for (_, from, _, note) in self
            .notes
            .extract_if(.., |(due, _, to, _)| *due <= self.step && *to == status.id)
        {
            group.handle_note(from, note)?;
        }
        if self.step.is_multiple_of(STEPS_PER_TICK) {
            group.tick(now, outside);
        }
        group.advance(now, outside)
    }

    fn now(&self) -> SteadyTime {
        SteadyTime(0) + TICK / STEPS_PER_TICK * self.step
    }
}

fn blank_node(name: Name, rng: &mut Rng) -> Node {
    let (id, disk, cluster) = (NodeId(rng.u64(1..)), Disk::default(), Some(CLUSTER));
    Journal::create_in(&disk).unwrap();
    let identity = Identity {
        id,
        cluster,
        shard_count: 2,
        sponsor: None,
        banishment: None,
    };
    Ledger::blank(
        Journal::open_in(Box::new(disk.clone())).unwrap().0,
        identity,
    )
    .save()
    .unwrap();
    let status = Status {
        id,
        name,
        run: Run {
            epoch: BootEpoch(0),
            nonce: 0,
        },
        cluster,
        has_data: false,
        vitals: None,
        progress: Default::default(),
    };
    Node {
        status,
        disk,
        group: None,
        outside: Outside::default(),
    }
}

fn open(disk: &Disk) -> Ledger {
    let (journal, records) = Journal::open_in(Box::new(disk.clone())).unwrap();
    Ledger::load(journal, &records).unwrap()
}

#[test]
fn catalogs_agree_and_keep_their_word() {
    let number = |name| {
        std::env::var(name)
            .ok()
            .map(|text| text.parse::<u64>().unwrap())
    };
    for seed in
        number("LEPUS_SEED").map_or(0..number("LEPUS_SEEDS").unwrap_or(6), |seed| seed..seed + 1)
    {
        println!("LEPUS_SEED={seed}");
        Simulation::new(seed, if seed % 2 == 0 { 3 } else { 5 }).run();
    }
}
