//! A quorum queue on three and five simulated nodes: the code that shards run, on fake disks and a fake network.
//!
//! `LEPUS_SEED=123 cargo test --test cluster` replays one run, and `LEPUS_SEEDS=1000` makes that many.

mod clients;
#[allow(dead_code, reason = "the store's own simulation uses the rest")]
#[path = "../storage/fake_disk.rs"]
mod fake_disk;
mod network;
mod node;
mod world;

use std::panic::catch_unwind;

use world::World;

fn each_seed(default_count: u64, run: fn(u64)) {
    let number = |name| {
        std::env::var(name)
            .ok()
            .map(|text: String| text.parse::<u64>().expect("a whole number"))
    };
    let seeds = number("LEPUS_SEED")
        .map_or(0..number("LEPUS_SEEDS").unwrap_or(default_count), |seed| {
            seed..seed + 1
        });
    for seed in seeds {
        assert!(
            catch_unwind(|| run(seed)).is_ok(),
            "LEPUS_SEED={seed} replays this failure"
        );
    }
}

fn survive(seed: u64, node_count: usize) {
    let mut world = World::new(seed, node_count);
    for _ in 0..30 {
        world.do_harm();
    }
    world.heal_and_audit();
}

#[test]
fn three_nodes_lose_nothing_and_recover() {
    each_seed(12, |seed| survive(seed, 3));
}

#[test]
fn five_nodes_lose_nothing_and_recover() {
    each_seed(6, |seed| survive(seed, 5));
}

#[test]
fn a_resting_queue_serves_again_within_three_seconds_of_its_leader_falling_silent() {
    each_seed(10, |seed| {
        let outage_ms = World::new(seed, 3).time_failover();
        assert!(outage_ms < 3000, "it took {outage_ms} ms");
    });
}

#[test]
fn one_of_two_voters_carries_on_when_the_other_is_wiped() {
    each_seed(4, |seed| World::new(seed, 3).wipe_both_of_a_pair());
}

#[test]
fn the_last_voter_remembers_that_it_is_alone() {
    each_seed(4, |seed| World::new(seed, 3).shrink_to_one_and_crash());
}

#[test]
fn a_leader_whose_disk_hangs_gives_way() {
    each_seed(4, |seed| World::new(seed, 3).hang_the_leaders_disk());
}

#[test]
fn a_follower_that_cannot_write_frees_what_is_consumed() {
    each_seed(4, |seed| World::new(seed, 3).drain_past_a_stuck_follower());
}

#[test]
fn a_leader_that_is_cut_off_and_destroyed_has_confirmed_nothing_alone() {
    World::new(1, 3).destroy_isolated_leader(false);
}

/// The network answers for the followers, so the leader confirms what only it has.
#[test]
#[should_panic(expected = "was confirmed and is lost")]
fn the_audit_catches_a_confirm_before_the_majority() {
    World::new(1, 3).destroy_isolated_leader(true);
}

#[test]
fn a_node_lost_at_any_moment_of_a_change_of_members_loses_nothing() {
    each_seed(20, |seed| {
        World::new(seed, 3 + seed as usize % 2).lose_a_node_during_a_change()
    });
}

#[test]
fn a_founder_keeps_what_it_never_knew_to_be_committed_and_the_others_are_rebuilt() {
    each_seed(4, |seed| {
        World::new(seed, 3).refound_from_an_isolated_leader()
    });
}

#[test]
fn one_of_three_voters_waits_for_an_operator() {
    each_seed(2, |seed| World::new(seed, 3).lose_two_of_three());
}

#[test]
fn a_replica_that_forgot_entries_elects_nobody_who_lacks_them() {
    each_seed(4, |seed| {
        World::new(seed, 3).restore_a_follower_from_an_old_copy()
    });
}

#[test]
fn a_leader_whose_entries_do_not_get_through_gives_way() {
    each_seed(4, |seed| World::new(seed, 3).lose_the_leaders_entries());
}

#[test]
fn entries_that_are_slow_to_arrive_are_not_sent_again_and_again() {
    each_seed(4, |seed| World::new(seed, 3).delay_entries());
}

#[test]
fn elections_settle_when_round_trips_are_long() {
    each_seed(20, |seed| World::new(seed, 3).fail_over_on_long_links());
}

#[test]
fn a_founder_that_has_lost_its_log_does_not_found_again() {
    each_seed(2, |seed| {
        World::new(seed, 3).restore_a_founder_from_an_old_copy()
    });
}
