//! What goes wrong, and what operators do, at random moments. Faults overlap, and each is mended
//! after a random time.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use lepus::base::NodeId;
use lepus::catalog::{ApplyTo, Command, MembershipCommand, PolicyKind, PolicySpec, QueueDef};
use lepus::message::{QueueKind, Table, Value};
use lepus::shard::{NodeState, ShardMessage};

use crate::audit::MessageId;
use crate::fake_disk::FakeDisk;
use crate::network::{Impairment, Route};
use crate::node::{Crash, Storage, make_room, node_name};
use crate::plan::pick;
use crate::world::Cluster;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    Kill,
    PowerCut,
    /// The power fails between two operations of one disk, such as a write and its sync.
    PowerCutDuringIo,
    CleanStop,
    Freeze,
    /// The system clock is stepped away from the true time, perhaps across a restart, and back.
    WrongClock,
    SlowDisk,
    HungDisk,
    FullDisk,
    /// One bit of a stored body flips.
    Rot,
    Alarm,
    Drain,
    ChangePolicy,
    /// A queue is given the other type.
    Convert,
    /// A minority is cut off from the rest.
    Partition,
    /// One node hears nothing, or is not heard.
    OneWayPartition,
    /// Two nodes lose each other, and both still reach the rest.
    BrokenLink,
    ResetLinks,
    /// Delay, jitter and little bandwidth.
    SlowLinks,
    /// Full-size packets of one node are dropped, and small ones pass.
    BlackHole,
    TransferLeadership,
    AddReplica,
    RemoveReplica,
    /// A node starts on an empty directory. Unless the cluster takes it for a replacement, it gets
    /// its real one back.
    EmptyDirectory,
    /// A replica is removed while another lags, and then the leader's directory is gone.
    RemoveReplicaAndLoseLeader,
}

impl Fault {
    pub const ALL: [Self; 25] = [
        Self::Kill,
        Self::PowerCut,
        Self::PowerCutDuringIo,
        Self::CleanStop,
        Self::Freeze,
        Self::WrongClock,
        Self::SlowDisk,
        Self::HungDisk,
        Self::FullDisk,
        Self::Rot,
        Self::Alarm,
        Self::Drain,
        Self::ChangePolicy,
        Self::Convert,
        Self::Partition,
        Self::OneWayPartition,
        Self::BrokenLink,
        Self::ResetLinks,
        Self::SlowLinks,
        Self::BlackHole,
        Self::TransferLeadership,
        Self::AddReplica,
        Self::RemoveReplica,
        Self::EmptyDirectory,
        Self::RemoveReplicaAndLoseLeader,
    ];

    pub fn needs_cluster(self) -> bool {
        self as u8 >= Self::Partition as u8
    }

    pub fn removes_replicas(self) -> bool {
        self as u8 >= Self::RemoveReplica as u8
    }
}

/// What is still to happen because of a fault.
enum Sequel {
    Start,
    Restart,
    Thaw,
    CorrectClock,
    MendDisk,
    ClearAlarm,
    Revive,
    MendRoutes(Vec<Route>, Impairment),
    LoseDirectory,
    JudgeEmptyDirectory,
}

struct Pending {
    due_at: Duration,
    node: usize,
    sequel: Sequel,
}

pub struct Faults {
    random: Rng,
    next_at: Duration,
    pending: Vec<Pending>,
    count: usize,
}

impl Faults {
    pub fn new(random: Rng) -> Self {
        Self {
            random,
            next_at: Duration::ZERO,
            pending: Vec::new(),
            count: 0,
        }
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn are_over(&self) -> bool {
        self.pending.is_empty()
    }

    /// Whether a fault is in force that may keep a client waiting. A slow link or disk, or a wrong
    /// clock, is no excuse for a long wait.
    pub fn explain_waiting(&self) -> bool {
        self.pending.iter().any(|pending| {
            !matches!(
                pending.sequel,
                Sequel::MendRoutes(_, Impairment::Slow { .. }) | Sequel::CorrectClock
            )
        })
    }

    pub fn inject_if_due(&mut self, cluster: &mut Cluster) {
        let env = cluster.env.clone();
        if env.now.get() < self.next_at {
            return;
        }
        self.next_at = env.now.get() + self.millis(0..env.plan.longest_calm_ms);
        let fault = pick(&mut self.random, &env.plan.faults);
        let node = self.random.usize(..cluster.nodes.len());
        tracing::warn!(?fault, node, "FAULT");
        self.count += 1;
        self.inject(fault, node, cluster);
    }

    pub fn mend_what_is_due(&mut self, cluster: &mut Cluster) {
        let now = cluster.env.now.get();
        let due: Vec<_> = self.pending.extract_if(.., |it| it.due_at <= now).collect();
        for Pending { node, sequel, .. } in due {
            self.carry_out(sequel, node, cluster);
        }
        for number in 0..cluster.nodes.len() {
            let node = &mut cluster.nodes[number];
            let Some(reason) = node.exit_reason.take() else {
                continue;
            };
            // The cluster may have admitted the empty node just as its real directory came back.
            let was_replaced = reason.contains("replaced") && node.other_storage.is_some();
            assert!(was_replaced, "node {number} has exited by itself: {reason}");
            swap_directories(number, cluster);
            cluster.nodes[number].other_storage = None;
        }
    }

    fn inject(&mut self, fault: Fault, node: usize, cluster: &mut Cluster) {
        let now = cluster.env.now.get();
        let broker = cluster.nodes[node].serving_broker().cloned();
        match (fault, broker) {
            (Fault::Kill | Fault::PowerCut, _) => {
                let crash = if fault == Fault::Kill {
                    Crash::Kill
                } else {
                    Crash::PowerCut
                };
                let count = pick(&mut self.random, &[1, 1, 1, 2, cluster.nodes.len()]);
                for offset in 0..count {
                    let node = (node + offset) % cluster.nodes.len();
                    cluster.crash(node, crash);
                    self.later(Sequel::Start, node, now);
                }
            }
            (Fault::PowerCutDuringIo, _) => {
                let storage = &cluster.nodes[node].storage;
                let disk = self
                    .random
                    .choice(storage.disks().collect::<Vec<_>>())
                    .unwrap();
                disk.device().operations_left = self.random.u64(1..40);
                self.later(Sequel::MendDisk, node, now);
            }
            (Fault::FullDisk, Some(_)) => {
                for disk in cluster.nodes[node].storage.disks() {
                    let mut device = disk.device();
                    let used_bytes = device.used_bytes();
                    // A log that has never been opened needs room for its first files.
                    device.faults.capacity_bytes = (used_bytes > 0).then_some(used_bytes);
                }
                self.later(Sequel::MendDisk, node, now);
            }
            (Fault::CleanStop, _) => {
                cluster.nodes[node].stop(now);
                self.later(Sequel::Start, node, now);
            }
            (Fault::Freeze, _) => {
                cluster.nodes[node].is_frozen = true;
                self.later(Sequel::Thaw, node, now);
            }
            (Fault::WrongClock, _) => {
                let error_ms = pick(&mut self.random, &[-3_600_000, -20_000, 20_000, 3_600_000]);
                cluster.nodes[node].clock.set_error_ms(error_ms);
                if self.random.bool() {
                    cluster.crash(node, Crash::Kill);
                    cluster.nodes[node].start(&mut cluster.network);
                }
                self.later(Sequel::CorrectClock, node, now);
            }
            (Fault::SlowDisk, _) => {
                cluster.nodes[node].disk_slowdown = self.random.u32(10..200);
                self.later(Sequel::MendDisk, node, now);
            }
            (Fault::HungDisk, _) => {
                cluster.nodes[node].hang_logs();
                self.later(Sequel::MendDisk, node, now);
            }
            (Fault::Rot, _) => self.rot(cluster),
            (Fault::Alarm, Some(broker)) => {
                match self.random.bool() {
                    true => broker.resources.memory_used_bytes.set(u64::MAX),
                    false => broker.resources.disk_free_bytes.set(0),
                }
                self.later(Sequel::ClearAlarm, node, now);
            }
            (Fault::Drain, Some(broker)) => {
                broker.set_drained(true);
                self.later(Sequel::Revive, node, now);
            }
            (Fault::ChangePolicy, Some(broker)) => self.change_policy(&broker),
            (Fault::Convert, Some(broker)) => self.convert(&broker),
            (Fault::ResetLinks, _) => cluster.network.reset(node),
            (
                Fault::Partition
                | Fault::OneWayPartition
                | Fault::BrokenLink
                | Fault::SlowLinks
                | Fault::BlackHole,
                _,
            ) => self.impair_network(fault, node, cluster),
            (Fault::TransferLeadership, Some(broker)) => self.transfer_leadership(&broker),
            (Fault::AddReplica | Fault::RemoveReplica, Some(broker)) => {
                if let Some(queue) = self.any_quorum_queue(&broker) {
                    let member = self.random.usize(..cluster.nodes.len());
                    set_replica(&broker, &queue, member, fault == Fault::AddReplica);
                }
            }
            (Fault::EmptyDirectory, _) => self.carry_out(Sequel::LoseDirectory, node, cluster),
            (Fault::RemoveReplicaAndLoseLeader, Some(broker)) => {
                self.remove_replica_and_lose_leader(&broker, cluster);
            }
            (_, None) => {}
        }
    }

    fn carry_out(&mut self, sequel: Sequel, number: usize, cluster: &mut Cluster) {
        let now = cluster.env.now.get();
        let node = &mut cluster.nodes[number];
        let broker = node.serving_broker().cloned();
        match sequel {
            Sequel::Start if !node.is_running() => node.start(&mut cluster.network),
            Sequel::Start if node.is_stopping() => self.later(Sequel::Start, number, now),
            Sequel::Start => {}
            Sequel::Thaw => node.is_frozen = false,
            Sequel::Restart => {
                cluster.crash(number, Crash::Kill);
                cluster.nodes[number].start(&mut cluster.network);
            }
            Sequel::CorrectClock => {
                node.clock.set_error_ms(0);
                // The times that it stores from now on must hold in the next process.
                if self.random.bool() {
                    self.later(Sequel::Restart, number, now);
                }
            }
            Sequel::MendDisk => {
                node.disk_slowdown = 1;
                node.storage.mend();
                self.later(Sequel::Start, number, now);
            }
            Sequel::ClearAlarm => {
                if let Some(broker) = broker {
                    make_room(&broker.resources);
                }
            }
            Sequel::Revive => {
                if let Some(broker) = broker {
                    broker.set_drained(false);
                }
            }
            Sequel::MendRoutes(routes, impairment) => {
                tracing::warn!(?routes, ?impairment, "MENDED");
                cluster.network.mend(&routes, impairment);
            }
            Sequel::LoseDirectory => self.lose_directory(number, cluster),
            Sequel::JudgeEmptyDirectory => judge_empty_directory(number, cluster),
        }
    }

    fn impair_network(&mut self, fault: Fault, node: usize, cluster: &mut Cluster) {
        let count = cluster.nodes.len();
        let next = (node + self.random.usize(1..count)) % count;
        let between =
            |is_affected: &dyn Fn(usize, usize) -> bool| cluster.network.routes_where(is_affected);
        let is_outgoing = self.random.bool();
        let one_way = between(&|from, to| {
            if is_outgoing {
                from == node
            } else {
                to == node
            }
        });
        let (routes, impairment) = match fault {
            Fault::Partition => {
                let is_pair = count > 3 && self.random.bool();
                let is_cut_off = |one| one == node || (is_pair && one == next);
                (
                    between(&|from, to| is_cut_off(from) != is_cut_off(to)),
                    Impairment::Cut,
                )
            }
            Fault::OneWayPartition => (one_way, Impairment::Cut),
            Fault::BrokenLink => {
                let is_end = |one| one == node || one == next;
                (
                    between(&|from, to| is_end(from) && is_end(to)),
                    Impairment::Cut,
                )
            }
            Fault::BlackHole => (one_way, Impairment::BlackHole),
            _ if self.random.bool() => (one_way, self.slowness()),
            _ => (between(&|_, _| true), self.slowness()),
        };
        self.impair(routes, impairment, cluster);
    }

    fn slowness(&mut self) -> Impairment {
        Impairment::Slow {
            delay: self.millis(0..200),
            jitter: self.millis(0..100),
            bytes_per_second: pick(&mut self.random, &[300_000, 1_000_000, 10_000_000]),
        }
    }

    fn impair(&mut self, routes: Vec<Route>, impairment: Impairment, cluster: &mut Cluster) {
        tracing::warn!(?routes, ?impairment, "IMPAIRED");
        cluster.network.impair(&routes, impairment);
        let mut from = cluster.env.now.get();
        if matches!(impairment, Impairment::Slow { .. }) {
            from += self.millis(0..40_000);
        }
        self.later(Sequel::MendRoutes(routes, impairment), 0, from);
    }

    /// Only the first node rots, so that a quorum queue always has a whole copy elsewhere. Where
    /// there are classic queues, a rotten message may have had no other copy.
    fn rot(&mut self, cluster: &mut Cluster) {
        // Damage to the last commit before a crash looks like a write that was never synced.
        if !cluster.nodes[0].is_running() {
            return;
        }
        let settled = cluster.env.now.get().saturating_sub(Duration::from_secs(5));
        let mut audit = cluster.env.audit();
        let old = audit.published_before(settled);
        for _ in 0..old.len().min(10) {
            let id = MessageId(self.random.usize(old.clone()));
            let mut has_flipped = false;
            for disk in &cluster.nodes[0].storage.logs {
                has_flipped |= flip_bit_in(disk, id.marker().as_bytes());
            }
            if has_flipped {
                tracing::warn!(?id, "ROTTEN");
                if cluster.env.plan.quorum_share < 1.0 {
                    audit.excuse(id);
                }
            }
        }
    }

    /// The policy is too generous to drop anything, and still reconfigures every queue.
    fn change_policy(&mut self, broker: &NodeState) {
        let limit = Value::I64(self.random.i64(1 << 30..1 << 31));
        let policy = PolicySpec {
            name: "generous".into(),
            pattern: pick(&mut self.random, &[".*", "-a-", "^$"]).into(),
            apply_to: ApplyTo::Queues,
            priority: 0,
            definition: Table::from([("max-length-bytes", limit)]),
        };
        let command = Command::PutPolicy {
            vhost: "/".into(),
            kind: PolicyKind::Ordinary,
            policy,
        };
        broker.catalog.submit(command, Box::new(drop));
    }

    fn convert(&mut self, broker: &NodeState) {
        let catalog = broker.catalog.snapshot();
        let is_standing =
            |def: &&Arc<QueueDef>| def.name.starts_with("flow") || def.name.ends_with("parked");
        let mut queues: Vec<_> = catalog.all_queues().filter(is_standing).collect();
        queues.sort_by_key(|def| def.queue.id);
        if let Some(queue) = self.random.choice(queues) {
            convert(broker, queue);
        }
    }

    fn transfer_leadership(&mut self, broker: &NodeState) {
        let Some(def) = self.any_quorum_queue(broker) else {
            return;
        };
        let transferee = broker.cluster.as_ref().map(|cluster| cluster.me());
        let mail = ShardMessage::TransferLeadership {
            queue: def.queue,
            to: transferee.filter(|_| self.random.bool()),
        };
        broker
            .inboxes
            .inbox(def.queue.log.shard(broker.inboxes.shard_count()))
            .send(mail);
    }

    fn remove_replica_and_lose_leader(&mut self, broker: &NodeState, cluster: &mut Cluster) {
        let Some(queue) = self.any_quorum_queue(broker) else {
            return;
        };
        let catalog = broker.catalog.snapshot();
        let roster = catalog.members().expect("it is a cluster");
        let mut leader = None;
        let mut followers = Vec::new();
        for number in 0..cluster.nodes.len() {
            match roster.id(&node_name(number)) {
                Some(id) if id.0 == queue.metrics.leader.get() => leader = Some(number),
                Some(id) if queue.placement.nodes().contains(&id) => followers.push(number),
                _ => {}
            }
        }
        self.random.shuffle(&mut followers);
        let (Some(leader), [removed, rest @ ..]) = (leader, &followers[..]) else {
            return;
        };
        let due_at = cluster.env.now.get() + self.millis(0..8_000);
        if self.random.bool() {
            let lagging = rest.iter().map(|&to| Route { from: leader, to }).collect();
            let slowness = self.slowness();
            self.impair(lagging, slowness, cluster);
        } else {
            for &node in rest {
                cluster.nodes[node].hang_logs();
                self.later(Sequel::MendDisk, node, due_at);
            }
        }
        set_replica(broker, &queue, *removed, false);
        self.pending.push(Pending {
            due_at,
            node: leader,
            sequel: Sequel::LoseDirectory,
        });
    }

    /// Only a minority of the nodes is ever without its directory, since the definitions need the
    /// rest.
    fn lose_directory(&mut self, number: usize, cluster: &mut Cluster) {
        let is_judged =
            |it: &Pending| it.node == number && matches!(it.sequel, Sequel::JudgeEmptyDirectory);
        let absent_count = cluster.nodes.iter().filter(|node| !node.has_served).count();
        if absent_count >= cluster.nodes.len() / 2
            || !cluster.nodes[number].has_served
            || self.pending.iter().any(is_judged)
        {
            return;
        }
        tracing::warn!(node = number, "DIRECTORY LOST");
        cluster.nodes[number].other_storage = Some(Storage::empty(&mut self.random));
        swap_directories(number, cluster);
        let from = cluster.env.now.get() + Duration::from_secs(5);
        self.later(Sequel::JudgeEmptyDirectory, number, from);
    }

    fn any_quorum_queue(&mut self, broker: &NodeState) -> Option<Arc<QueueDef>> {
        let catalog = broker.catalog.snapshot();
        let is_quorum = |def: &&Arc<QueueDef>| def.settings.kind == QueueKind::Quorum;
        let mut queues: Vec<_> = catalog.all_queues().filter(is_quorum).cloned().collect();
        queues.sort_by_key(|def| def.queue.id);
        self.random.choice(queues)
    }

    fn later(&mut self, sequel: Sequel, node: usize, from: Duration) {
        let longest_ms = pick(&mut self.random, &[500, 3_000, 3_000, 12_000]);
        let due_at = from + self.millis(0..longest_ms);
        self.pending.push(Pending {
            due_at,
            node,
            sequel,
        });
    }

    fn millis(&mut self, range: std::ops::Range<u64>) -> Duration {
        Duration::from_millis(self.random.u64(range))
    }
}

/// The real directory is given up if the cluster has admitted the empty node, and put back if not.
fn judge_empty_directory(number: usize, cluster: &mut Cluster) {
    if cluster.nodes[number].has_served {
        tracing::warn!(node = number, "REPLACED");
        cluster.nodes[number].other_storage = None;
    } else {
        tracing::warn!(node = number, "DIRECTORY BACK");
        swap_directories(number, cluster);
    }
}

/// Starts a node again on its other directory.
fn swap_directories(number: usize, cluster: &mut Cluster) {
    cluster.crash(number, Crash::PowerCut);
    let node = &mut cluster.nodes[number];
    let other = node.other_storage.as_mut().expect("it has two");
    mem::swap(&mut node.storage, other);
    other.mend();
    node.has_served = false;
    node.start(&mut cluster.network);
}

/// Damages the first copy of `bytes` on the disk. Returns whether there is one.
fn flip_bit_in(disk: &FakeDisk, bytes: &[u8]) -> bool {
    let mut device = disk.device();
    for (name, _) in device.files() {
        if let Some(offset) = memchr::memmem::find(device.contents(&name), bytes) {
            device.flip_bit(&name, offset, 0);
            return true;
        }
    }
    false
}

pub fn set_replica(broker: &NodeState, def: &QueueDef, member: usize, is_wanted: bool) {
    tracing::warn!(queue = &*def.name, member, is_wanted, "MEMBERS");
    let vhost = def.vhost.clone();
    let queue = def.name.clone();
    let node = node_name(member).into();
    let change = match is_wanted {
        true => MembershipCommand::AddReplica { vhost, queue, node },
        false => MembershipCommand::DeleteReplica { vhost, queue, node },
    };
    broker
        .catalog
        .submit(Command::Membership(change), Box::new(drop));
}

pub fn convert(broker: &NodeState, def: &QueueDef) {
    let kind = match def.settings.kind {
        QueueKind::Quorum => QueueKind::Classic,
        _ => QueueKind::Quorum,
    };
    tracing::warn!(queue = &*def.name, ?kind, "CONVERT");
    let command = def.convert_command(kind, Some(NodeId(def.metrics.leader.get())));
    broker.catalog.submit(command, Box::new(drop));
}
