//! Runs of one quorum queue in which the faults follow a script, and the seed varies only the
//! timing. Each ends as any run does: all is mended, and every confirmed message must arrive.

use std::cell::Cell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use lepus::base::NodeId;
use lepus::catalog::{Command, MembershipCommand, QueueDef};
use lepus::shard::NodeState;

use crate::clients::{Clients, Environment, scripted};
use crate::faults::{convert, set_replica};
use crate::network::Impairment;
use crate::node::{Crash, Storage, node_name};
use crate::plan::Plan;
use crate::world::World;

/// Long enough for a group with nothing to do to stop ticking.
const UNTIL_IDLE: Duration = Duration::from_secs(4);

struct Scenario {
    world: World,
    random: Rng,
}

fn for_each_seed(seeds: Range<u64>, node_count: usize, script: impl Fn(&mut Scenario)) {
    crate::logging::init();
    for seed in seeds {
        println!("seed {seed}");
        let mut random = Rng::with_seed(seed);
        let mut plan = Plan::new(node_count, &mut random);
        plan.longest_pause_ms = 100;
        plan.largest_body_bytes = 10_000;
        let mut world = World::new(plan, random.fork(), Clients::scripted);
        world.set_up();
        let mut scenario = Scenario { world, random };
        scenario.confirm(0, 5);
        scenario.world.run_for(UNTIL_IDLE);
        script(&mut scenario);
        scenario.mend();
        scenario.world.finish();
    }
}

impl Scenario {
    fn broker(&self, node: usize) -> Option<&Arc<NodeState>> {
        self.world.cluster.nodes[node].serving_broker()
    }

    /// The queue as `node` has it.
    fn queue(&self, node: usize) -> Option<Arc<QueueDef>> {
        let catalog = self.broker(node)?.catalog.snapshot();
        catalog.vhost("/")?.queue(scripted::QUEUE).cloned()
    }

    fn id(&self, node: usize) -> Option<NodeId> {
        Some(self.broker(node)?.cluster.as_ref()?.me())
    }

    fn nodes(&self) -> Range<usize> {
        0..self.world.cluster.nodes.len()
    }

    fn leads(&self, node: usize) -> bool {
        let leader = self
            .queue(node)
            .map(|queue| NodeId(queue.metrics.leader.get()));
        leader.is_some() && leader == self.id(node)
    }

    fn find_leader(&self) -> Option<usize> {
        self.nodes().find(|&node| self.leads(node))
    }

    /// The leader, and then the other nodes.
    fn leader_first<const N: usize>(&self) -> [usize; N] {
        let leader = self.find_leader().expect("the queue has a leader");
        std::array::from_fn(|offset| (leader + offset) % self.nodes().len())
    }

    fn confirmed_count(&self) -> usize {
        self.world.cluster.env.audit().confirmed_count()
    }

    /// Publishes through `node`, and returns how long the confirms took.
    fn confirm(&mut self, node: usize, count: usize) -> Duration {
        let env = self.world.cluster.env.clone();
        let started = env.now.get();
        let goal = self.confirmed_count() + count;
        scripted::publish(&env, node, count);
        self.run_until("publishes are not confirmed", |this| {
            this.confirmed_count() >= goal
        });
        env.now.get() - started
    }

    fn run_until(&mut self, failure: &str, is_done: impl Fn(&Self) -> bool) {
        let deadline = self.world.cluster.env.now.get() + Duration::from_secs(40);
        while !is_done(self) {
            assert!(self.world.cluster.env.now.get() < deadline, "{failure}");
            self.world.run_for(Duration::from_millis(10));
        }
    }

    /// Runs a client's script to its end.
    fn perform(&mut self, script: impl AsyncFnOnce(Rc<Environment>) + 'static) {
        let env = self.world.cluster.env.clone();
        let is_done = Rc::new(Cell::new(false));
        let flag = is_done.clone();
        env.clone().spawn(async move {
            script(env).await;
            flag.set(true);
        });
        self.run_until("the client is not served", |_| is_done.get());
    }

    fn run_for_up_to(&mut self, millis: u64) {
        let duration = Duration::from_millis(self.random.u64(..millis));
        self.world.run_for(duration);
    }

    fn impair(&mut self, impairment: Impairment, is_affected: impl Fn(usize, usize) -> bool) {
        let network = &mut self.world.cluster.network;
        network.impair(&network.routes_where(is_affected), impairment);
    }

    fn isolate(&mut self, node: usize) {
        self.impair(Impairment::Cut, |from, to| from == node || to == node);
    }

    fn crash(&mut self, node: usize) {
        self.world.cluster.crash(node, Crash::PowerCut);
    }

    fn start(&mut self, node: usize) {
        let cluster = &mut self.world.cluster;
        cluster.nodes[node].start(&mut cluster.network);
    }

    /// Destroys a node's directory, and starts the node on an empty one.
    fn wipe(&mut self, node: usize) {
        self.crash(node);
        self.world.cluster.nodes[node].storage = Storage::empty(&mut self.random);
        self.start(node);
    }

    fn hang_disks(&mut self, node: usize) {
        self.world.cluster.nodes[node].hang_logs();
    }

    /// Asks, through `node`, for exactly these replicas.
    fn ask_for_members(&mut self, node: usize, members: &[usize]) {
        let broker = self.broker(node).expect("it serves");
        let queue = self.queue(node).expect("it serves");
        for &member in members {
            set_replica(broker, &queue, member, true);
        }
        for other in self.nodes().filter(|other| !members.contains(other)) {
            set_replica(broker, &queue, other, false);
        }
    }

    fn await_members(&mut self, members: &[usize]) {
        self.run_until("the members do not change", |this| {
            let Some(queue) = this.find_leader().and_then(|leader| this.queue(leader)) else {
                return false;
            };
            let group = queue.metrics.members.load_full().unwrap_or_default();
            let voters = &group.voters;
            let is_voter = |&node: &usize| this.id(node).is_some_and(|id| voters.contains(&id));
            group.outgoing.is_empty()
                && voters.len() == members.len()
                && members.iter().all(is_voter)
                && queue.metrics.in_sync.get() == members.len() as u64
        });
    }

    fn set_members(&mut self, members: &[usize]) {
        self.ask_for_members(members[0], members);
        self.await_members(members);
    }

    fn submit(&self, node: usize, command: Command) {
        let broker = self.broker(node).expect("it serves");
        broker.catalog.submit(command, Box::new(drop));
    }

    /// Does what an operator's `recover_queue` does.
    fn refound_from(&mut self, founder: usize) {
        let command = self
            .queue(founder)
            .unwrap()
            .refound_command(self.id(founder).unwrap());
        self.submit(founder, command);
        self.run_until("the founder does not serve", |this| {
            let generation = this
                .queue(founder)
                .map(|queue| queue.placement.generation());
            generation.is_some_and(|it| it.number > 0) && this.leads(founder)
        });
    }

    fn mend(&mut self) {
        self.world.cluster.network.mend_all();
        for node in self.nodes() {
            self.world.cluster.nodes[node].storage.mend();
            if !self.world.cluster.nodes[node].is_running() {
                self.start(node);
            }
        }
    }
}

fn slow(delay_ms: u64, bytes_per_second: u64) -> Impairment {
    Impairment::Slow {
        delay: Duration::from_millis(delay_ms),
        jitter: Duration::ZERO,
        bytes_per_second,
    }
}

#[test]
fn an_idle_queue_serves_again_within_three_seconds_of_its_leader_falling_silent() {
    for_each_seed(0..6, 3, |scenario| {
        let [leader, follower] = scenario.leader_first();
        scenario.isolate(leader);
        let outage = scenario.confirm(follower, 1);
        assert!(outage < Duration::from_secs(3), "it took {outage:?}");
    });
}

#[test]
fn a_leader_that_is_cut_off_and_destroyed_has_confirmed_nothing_alone() {
    for_each_seed(0..2, 3, |scenario| {
        let [leader] = scenario.leader_first();
        let confirmed_count = scenario.confirmed_count();
        scenario.isolate(leader);
        scripted::publish(&scenario.world.cluster.env, leader, 10);
        scenario.world.run_for(Duration::from_secs(1));
        assert_eq!(scenario.confirmed_count(), confirmed_count);
        scenario.wipe(leader);
    });
}

#[test]
fn a_pair_outlives_the_loss_of_each_of_its_nodes_in_turn() {
    for_each_seed(0..2, 3, |scenario| {
        scenario.set_members(&[0, 1]);
        scripted::keep_publishing(&scenario.world.cluster.env);
        for node in [0, 1] {
            scenario.run_for_up_to(1_000);
            scenario.wipe(node);
            scenario.await_members(&[0, 1]);
        }
    });
}

#[test]
fn the_last_voter_remembers_that_it_is_alone() {
    for_each_seed(0..4, 3, |scenario| {
        scenario.set_members(&[0, 1]);
        scenario.set_members(&[0]);
        scenario.run_for_up_to(1_500);
        scenario.crash(0);
        scenario.crash(1);
        scenario.start(0);
        scenario.confirm(0, 1);
    });
}

#[test]
fn a_node_lost_at_any_moment_of_a_change_of_members_loses_nothing() {
    for_each_seed(0..8, 3, |scenario| {
        let [leader, lagging] = scenario.leader_first();
        scripted::keep_publishing(&scenario.world.cluster.env);
        let delay_ms = scenario.random.u64(..300);
        scenario.impair(slow(delay_ms, 100_000), |from, to| {
            (from, to) == (leader, lagging)
        });
        scenario.run_for_up_to(1_000);
        scenario.ask_for_members(leader, &[leader, lagging]);
        scenario.run_for_up_to(2_000);
        let any = scenario.random.usize(..3);
        let victim = if scenario.random.bool() { leader } else { any };
        scenario.wipe(victim);
        // The recovery must survive crashes too.
        for _ in 0..scenario.random.usize(..3) {
            scenario.run_for_up_to(2_500);
            let node = scenario.random.usize(..3);
            scenario.crash(node);
            scenario.start(node);
        }
    });
}

#[test]
fn one_of_three_voters_waits_for_an_operator() {
    for_each_seed(0..1, 5, |scenario| {
        scenario.set_members(&[0, 1, 2]);
        scenario.crash(0);
        scenario.crash(1);
        scenario.world.run_for(UNTIL_IDLE);
        for node in [0, 1] {
            let name = node_name(node).into();
            scenario.submit(2, Command::Membership(MembershipCommand::Forget { name }));
        }
        scenario.world.run_for(Duration::from_secs(8));
        let queue = scenario.queue(2).unwrap();
        assert_eq!(queue.placement.generation().number, 0);
        assert_eq!(queue.metrics.is_leaderless.get(), 1);

        scenario.refound_from(2);
        scenario.wipe(0);
        scenario.wipe(1);
    });
}

#[test]
fn a_founder_keeps_what_it_never_knew_to_be_committed() {
    for_each_seed(0..2, 5, |scenario| {
        scenario.set_members(&[0, 1, 2]);
        let [leader] = scenario.leader_first();
        let committed_count = scenario.queue(leader).unwrap().metrics.ready.get();
        for follower in (0..3).filter(|&node| node != leader) {
            scenario.hang_disks(follower);
        }
        scripted::publish(&scenario.world.cluster.env, leader, 3);
        scenario.world.run_for(Duration::from_millis(500));
        for node in 0..3 {
            scenario.crash(node);
        }
        scenario.start(leader);
        scenario.run_until("it does not start", |this| this.broker(leader).is_some());
        scenario.refound_from(leader);
        scenario.run_until("the entries are gone", |this| {
            // The publishers send theirs again, and so each message is there twice.
            this.queue(leader).unwrap().metrics.ready.get() == committed_count + 6
        });
    });
}

#[test]
fn a_founder_that_has_lost_its_log_does_not_found_again() {
    for_each_seed(0..2, 3, |scenario| {
        scenario.refound_from(0);
        scenario.confirm(0, 20);
        scenario.await_members(&[0, 1, 2]);
        scenario.world.run_for(UNTIL_IDLE);
        scenario.crash(0);
        let empty = Storage::empty(&mut scenario.random);
        scenario.world.cluster.nodes[0].storage.logs = empty.logs;
        scenario.isolate(0);
        scenario.start(0);
        scenario.world.run_for(Duration::from_secs(3));
        assert!(!scenario.leads(0));
    });
}

#[test]
fn a_replica_that_forgot_entries_elects_nobody_who_lacks_them() {
    for_each_seed(0..2, 3, |scenario| {
        let [leader, restored, behind] = scenario.leader_first();
        // It stores nothing, but its answers to heartbeats keep the leader in place.
        scenario.hang_disks(behind);
        scenario.confirm(leader, 1_000);
        scenario.world.run_for(UNTIL_IDLE);

        // Its logs are from before the first entry. Heartbeats reach it long before the entries do.
        scenario.crash(restored);
        let empty = Storage::empty(&mut scenario.random);
        scenario.world.cluster.nodes[restored].storage.logs = empty.logs;
        scenario.impair(slow(10, 60_000), |from, to| {
            (from, to) == (leader, restored)
        });
        scenario.start(restored);
        scenario.run_until("it does not start", |this| this.broker(restored).is_some());
        scenario.world.run_for(Duration::from_secs(3));
        scenario.crash(leader);
        scenario.crash(restored);
        scenario.crash(behind);
        scenario.world.cluster.nodes[behind].storage.mend();
        scenario.start(restored);
        scenario.start(behind);
        scenario.world.run_for(Duration::from_secs(8));
        assert_eq!(scenario.find_leader(), None);
    });
}

#[test]
fn a_leader_whose_disk_hangs_gives_way() {
    for_each_seed(0..2, 3, |scenario| {
        let [leader, follower] = scenario.leader_first();
        scenario.hang_disks(leader);
        for _ in 0..20 {
            scenario.confirm(follower, 5);
        }
        scenario.run_until("it keeps the lead", |this| !this.leads(leader));
    });
}

#[test]
fn a_follower_that_cannot_write_frees_what_is_consumed() {
    for_each_seed(0..2, 3, |scenario| {
        let [leader, follower] = scenario.leader_first();
        scenario.confirm(leader, 60);
        scenario.world.run_for(UNTIL_IDLE);
        let live_bytes = |this: &Scenario| -> u64 {
            let logs = &this.broker(follower).unwrap().log_metrics;
            logs.iter().map(|log| log.live_bytes.get()).sum()
        };
        let before = live_bytes(scenario);
        scenario.hang_disks(follower);
        scripted::keep_consuming(&scenario.world.cluster.env);
        scenario.run_until("it keeps the messages", |this| {
            live_bytes(this) < before / 4
        });
    });
}

#[test]
fn a_leader_whose_large_packets_are_dropped_gives_way_within_seconds() {
    for_each_seed(0..2, 3, |scenario| {
        let [leader, follower] = scenario.leader_first();
        scenario.impair(Impairment::BlackHole, |from, _| from == leader);
        let outage = scenario.confirm(follower, 30);
        assert!(outage < Duration::from_secs(8), "it took {outage:?}");
    });
}

#[test]
fn a_node_that_reaches_a_majority_and_not_the_leader_is_served_within_seconds() {
    for_each_seed(0..2, 3, |scenario| {
        let [leader, follower] = scenario.leader_first();
        scenario.impair(Impairment::Cut, |from, to| {
            (from, to) == (leader, follower) || (from, to) == (follower, leader)
        });
        let outage = scenario.confirm(follower, 1);
        assert!(outage < Duration::from_secs(5), "it took {outage:?}");
    });
}

#[test]
fn entries_that_are_slow_to_arrive_are_not_sent_again_and_again() {
    for_each_seed(0..2, 3, |scenario| {
        let [leader] = scenario.leader_first();
        let env = scenario.world.cluster.env.clone();
        scenario.impair(slow(50, 100_000), |from, _| from == leader);
        let sent_before = scenario.world.cluster.network.sent_bytes();
        let published_before = env.audit().body_bytes();
        scenario.confirm(leader, 600);
        let sent = scenario.world.cluster.network.sent_bytes() - sent_before;
        let needed = 2 * (env.audit().body_bytes() - published_before);
        assert!(
            sent < 2 * needed,
            "{sent} bytes were sent where {needed} were needed"
        );
        assert!(scenario.leads(leader));
    });
}

#[test]
fn elections_settle_when_round_trips_are_long() {
    for_each_seed(0..6, 3, |scenario| {
        let [leader, follower] = scenario.leader_first();
        scenario.impair(slow(450, 10_000_000), |_, _| true);
        scenario.crash(leader);
        scenario.confirm(follower, 1);
    });
}

#[test]
fn a_deleted_pair_that_loses_a_node_still_sends_its_dead_letters() {
    for_each_seed(0..2, 3, |scenario| {
        scenario.perform(scripted::delete_pair_with_dead_letter);
        let catalog = scenario.broker(0).unwrap().catalog.snapshot();
        let pair = catalog.all_queues().find(|it| it.is_draining()).unwrap();
        let member = scenario.random.choice(pair.placement.nodes()).copied();
        let node = scenario.nodes().find(|&node| scenario.id(node) == member);
        scenario.wipe(node.unwrap());
        scenario.perform(scripted::route_dead_letters);
    });
}

#[test]
fn a_clean_stop_flags_what_clients_of_other_nodes_hold() {
    for_each_seed(0..2, 3, |scenario| {
        scenario.perform(scripted::hold_message_of_another_node);
        let cluster = &mut scenario.world.cluster;
        cluster.nodes[0].stop(cluster.env.now.get());
        scenario.run_until("it does not stop", |this| {
            !this.world.cluster.nodes[0].is_running()
        });
    });
}

#[test]
fn a_replica_is_not_given_up_while_the_one_that_stays_is_behind() {
    for_each_seed(0..2, 3, |scenario| {
        let [leader, behind] = scenario.leader_first();
        scenario.hang_disks(behind);
        scenario.confirm(leader, 5);
        scenario.ask_for_members(leader, &[leader, behind]);
        scenario.world.run_for(Duration::from_secs(8));
        scenario.crash(behind);
        scenario.wipe(leader);
    });
}

#[test]
fn a_restart_after_the_clock_was_corrected_releases_nothing_early() {
    for_each_seed(0..2, 1, |scenario| {
        let clock = scenario.world.cluster.nodes[0].clock.clone();
        clock.set_error_ms(-3_600_000);
        scenario.crash(0);
        scenario.start(0);
        scenario.world.run_for(Duration::from_secs(1));
        clock.set_error_ms(0);
        scenario.world.run_for(Duration::from_secs(1));
        scenario.perform(scripted::publish_with_ttl);
        scenario.crash(0);
    });
}

#[test]
fn a_client_that_hangs_up_while_it_waits_for_a_majority_gets_nothing_more() {
    for_each_seed(0..2, 3, |scenario| {
        scenario.set_members(&[1, 2]);
        scenario.crash(2);
        scenario.world.run_for(UNTIL_IDLE);
        scenario.perform(scripted::hang_up_during_get);
    });
}

#[test]
fn a_power_cut_at_any_moment_of_a_conversion_loses_nothing() {
    for node_count in [1, 3] {
        for_each_seed(0..3, node_count, |scenario| {
            scripted::keep_publishing(&scenario.world.cluster.env);
            scripted::keep_consuming(&scenario.world.cluster.env);
            for _ in 0..4 {
                let before = scenario.queue(0).unwrap();
                convert(scenario.broker(0).unwrap(), &before);
                let longest_ms = scenario.random.choice([20, 200, 3_000]).unwrap();
                scenario.run_for_up_to(longest_ms);
                let victim = scenario.random.usize(..node_count);
                scenario.crash(victim);
                scenario.start(victim);
                scenario.run_until("the conversion does not end", |this| {
                    let is_settled = |node| this.queue(node).is_some_and(|it| !it.is_converting());
                    this.nodes().all(is_settled)
                        && (node_count == 1 || this.find_leader().is_some())
                });
                scenario.confirm(0, 1);
            }
        });
    }
}
