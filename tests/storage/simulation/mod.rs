//! Seeded simulations: the real store is run several times on one fake disk, and each run ends in a
//! crash or a clean stop.
//!
//! `LEPUS_SEED=123 cargo test simulation` replays one seed, and `LEPUS_SEEDS=100000` runs more of
//! them.

mod log;
mod rot;

use std::panic::catch_unwind;

use fastrand::Rng;
use lepus::storage::{Error, Options};

use crate::fake_disk::{FakeDisk, Faults};

/// What a seed decides before the first run.
pub struct World {
    pub disk: FakeDisk,
    pub options: Options,
    pub random: Rng,
    faults: Faults,
}

impl World {
    fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let mut sometimes = |chance| if random.u8(..3) == 0 { chance } else { 0.0 };
        let short_chance = sometimes(0.3);
        let refusal_chance = sometimes(0.02);
        let failure_chance = sometimes(0.003);
        let min_file_bytes = 32 << 10 << random.u8(..2);
        let options = Options {
            cache_bytes: 64 << 10 << random.u8(..4),
            sizes_bytes: [0, 500, 1 << 20][random.usize(..3)],
            commit_bytes: 8 << 10 << random.u8(..3),
            min_file_bytes,
            segment_bytes: min_file_bytes << random.u8(1..3),
            ..Options::default()
        };
        let capacity_bytes = (random.u8(..3) == 0)
            .then(|| 4 * min_file_bytes + options.segment_bytes * random.usize(..6));
        let faults = Faults {
            short_chance,
            refusal_chance,
            failure_chance,
            capacity_bytes,
            lie_chance: 0.0,
        };
        Self {
            disk: FakeDisk::new(random.u64(..)),
            options,
            random,
            faults,
        }
    }

    /// Decides when the next run will be cut short. A short one ends during recovery.
    pub fn begin_run(&mut self) {
        let device = &mut *self.disk.device();
        device.faults = self.faults;
        device.operations_left = match self.random.u8(..8) {
            0 | 1 => self.random.u64(1..120),
            2 => u64::MAX,
            _ => self.random.u64(100..1200),
        };
    }

    /// In the last run nothing goes wrong, but the disk is no larger.
    pub fn begin_last_run(&mut self) {
        self.disk.device().faults = Faults {
            capacity_bytes: self.faults.capacity_bytes,
            ..Faults::default()
        };
    }

    /// A run may end in an error only if the disk gave cause, and never in a report of damage.
    pub fn end_run(&mut self, error: Option<Error>) {
        let device = &mut *self.disk.device();
        match error {
            None => {}
            Some(Error::Full { .. })
                if self.faults.capacity_bytes.is_some() || self.faults.refusal_chance > 0.0 => {}
            Some(Error::Sync { .. } | Error::Unreadable { .. } | Error::Io { .. })
                if device.has_failed
                    || device.operations_left == 0
                    || self.faults.refusal_chance > 0.0 => {}
            Some(error) => panic!("{error}"),
        }
        if self.random.u8(..3) == 0 {
            device.kill()
        } else {
            device.cut_power()
        }
    }

    pub fn has_small_disk(&self) -> bool {
        self.faults.capacity_bytes.is_some()
    }
}

fn for_each_seed(default_count: u64, simulate: fn(World)) {
    let number = |name| {
        std::env::var(name).ok().map(|text| {
            text.parse()
                .unwrap_or_else(|_| panic!("{name} must be a number"))
        })
    };
    let seeds = match number("LEPUS_SEED") {
        Some(seed) => seed..seed + 1,
        None => 0..number("LEPUS_SEEDS").unwrap_or(default_count),
    };
    let fails = |&seed: &u64| {
        let world = World::new(seed);
        let setting = format!(
            "seed {seed}: {:?}, segments of {} bytes",
            world.faults, world.options.segment_bytes
        );
        catch_unwind(|| simulate(world))
            .inspect_err(|_| eprintln!("{setting}"))
            .is_err()
    };
    let failed: Vec<_> = seeds.filter(fails).take(8).collect();
    assert!(
        failed.is_empty(),
        "seeds {failed:?} fail. Replay one: LEPUS_SEED={} cargo test simulation",
        failed[0]
    );
}

#[test]
fn log_keeps_what_it_confirmed_and_nothing_it_removed() {
    for_each_seed(200, log::simulate);
}

#[test]
fn rot_costs_only_the_messages_that_it_hits() {
    for_each_seed(100, log::simulate_with_rot);
}

#[test]
fn seeds_reach_compaction() {
    let compacts = |seed: &u64| {
        let world = World::new(*seed);
        let metrics = world.options.metrics.clone();
        log::simulate(world);
        metrics.compacted_bytes.get() > 0
    };
    assert!((0..20).filter(compacts).count() >= 5);
}

#[test]
fn disk_that_ignores_a_sync_is_caught() {
    let with_lies = |seed| {
        let mut world = World::new(seed);
        world.faults.lie_chance = 0.02;
        log::simulate(world);
    };
    assert!((0..20).any(|seed| catch_unwind(|| with_lies(seed)).is_err()));
}
