//! A seeded simulation of whole nodes: the real shards, connections, catalog, stores and links, on
//! fake disks, sockets, network and clocks. `docs/testing.md` says what it does and checks.
//!
//! | Variable | Effect on `seeds_keep_every_promise` |
//! |---|---|
//! | `LEPUS_SEED=123` | Replays one run. `LEPUS_LOG=info` shows its log. |
//! | `LEPUS_SECONDS=600` | Runs fresh seeds for that long, from `LEPUS_SEED` on if that is set. |

mod audit;
mod clients;
#[allow(dead_code, reason = "the store's own simulation uses the rest")]
#[path = "../storage/fake_disk.rs"]
mod fake_disk;
mod faults;
mod logging;
mod network;
mod node;
mod payments;
mod plan;
mod runtime;
mod scenarios;
mod socket;
mod world;

use std::ops::Range;
use std::panic::catch_unwind;
use std::time::{Duration, Instant};

use clients::Clients;
use fastrand::Rng;
use plan::Plan;
use world::{Summary, World};

const FIXED_SEEDS: Range<u64> = 0..12;
const MOST_FAILURES: usize = 20;

fn simulate(seed: u64) -> Summary {
    logging::init();
    let node_count = [1, 3, 3, 5][(seed % 4) as usize];
    let mut random = Rng::with_seed(seed);
    let plan = Plan::new(node_count, &mut random);
    tracing::info!(seed, ?plan, "starting a run");
    let mut world = World::new(plan, random, Clients::random);
    world.set_up();
    world.inject_faults();
    world.finish()
}

fn variable(name: &str) -> Option<u64> {
    let text = std::env::var(name).ok()?;
    Some(
        text.parse()
            .unwrap_or_else(|_| panic!("{name} must be a whole number")),
    )
}

#[test]
fn seeds_keep_every_promise() {
    let time_limit = variable("LEPUS_SECONDS").map(Duration::from_secs);
    let seeds = match (variable("LEPUS_SEED"), time_limit) {
        (None, None) => FIXED_SEEDS,
        (Some(seed), None) => seed..seed + 1,
        (first, Some(_)) => first.unwrap_or_else(|| fastrand::u64(..1 << 40))..u64::MAX,
    };

    let started = Instant::now();
    let mut total = Summary::default();
    let mut run_count = 0;
    let mut failed = Vec::new();
    for seed in seeds.clone() {
        run_count += 1;
        match catch_unwind(|| simulate(seed)) {
            Ok(summary) => total.add(&summary),
            Err(_) => {
                println!("seed {seed} failed");
                failed.push(seed);
            }
        }
        let is_time_up = time_limit.is_some_and(|limit| started.elapsed() >= limit);
        if is_time_up || failed.len() >= MOST_FAILURES {
            break;
        }
    }
    println!(
        "{run_count} seeds from {}: {:.0?} simulated, {} faults, {} messages confirmed, {} deliveries",
        seeds.start,
        total.simulated,
        total.fault_count,
        total.confirmed_count,
        total.delivery_count
    );
    assert!(
        failed.is_empty(),
        "seeds {failed:?} failed. Replay one: LEPUS_SEED={} tests/simulate",
        failed[0]
    );
    assert!(total.delivery_count > 0);
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(simulate(1), simulate(1));
}
