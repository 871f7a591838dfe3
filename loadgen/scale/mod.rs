//! `scale`: one load against a local Lepus with more and more shards. Each run has a new broker,
//! and the shard counts take turns within each round. It reports only the counts that it ran.

mod local_broker;
mod placement;
mod report;

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use serde::Serialize;

use self::local_broker::LocalBroker;
use self::placement::{Cpu, Placement};
use crate::cpus;
use crate::engine::{self, Nanos, Observer, Outcome, Plan, RunStatus, Sample, ShardSpacing};
use crate::medians::Medians;
use crate::report::{Progress, units};
use crate::scenario::Scenario;
use crate::session::{Session, Status, Usage, Verdict};

/// A shard counts as busy if it used this share of the CPU time of the busiest.
const BUSY_SHARE: f64 = 0.1;

#[derive(clap::Args)]
pub struct ScaleOptions {
    /// The shard counts [default: 1, 2, 4 and so on, up to the number of CPUs]
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = value_parser!(u16).range(1..))]
    shards: Vec<u16>,
    /// Keep every connection and queue on this many shards, to show what idle ones cost
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    busy_shards: Option<u16>,
    /// Runs at each shard count, to take the median of
    #[arg(long, value_name = "N", default_value = "3", value_parser = value_parser!(u16).range(1..))]
    rounds: u16,
    /// The broker's program [default: the lepus beside this program, or else on the PATH]
    #[arg(long, value_name = "FILE")]
    lepus: Option<PathBuf>,
    /// The broker's configuration file. It must leave the guest user as it is
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Where each broker gets a data directory, which is deleted afterwards
    #[arg(long, value_name = "DIR", default_value = "/var/tmp")]
    data_dir: PathBuf,
}

/// One shard count.
#[derive(Serialize)]
struct Step {
    shards: u16,
    /// The most that were seen to be busy in a run.
    busy_shards: Option<usize>,
    #[serde(flatten)]
    placement: Placement,
    /// The throughput, as a multiple of the first step's.
    ratio: Option<f64>,
    #[serde(flatten)]
    medians: Medians,
}

impl ScaleOptions {
    fn program(&self) -> PathBuf {
        let beside = env::current_exe().map(|own| own.with_file_name("lepus"));
        let beside = beside.ok().filter(|path| path.is_file());
        self.lepus.clone().or(beside).unwrap_or("lepus".into())
    }

    fn shard_counts(&self, cpu_count: u16) -> Result<Vec<u16>> {
        let least = self.busy_shards.unwrap_or(1);
        ensure!(
            self.shards.iter().all(|&shards| shards >= least),
            "--busy-shards is above one of the --shards"
        );
        if !self.shards.is_empty() {
            return Ok(self.shards.clone());
        }
        let double = |&shards: &u16| (shards < cpu_count).then(|| cpu_count.min(2 * shards));
        Ok(std::iter::successors(Some(least), double).collect())
    }
}

/// Without a `scenario`, the load has enough queues for the largest step.
pub fn scale(
    session: &Session,
    scenario: Option<Scenario>,
    options: &ScaleOptions,
) -> Result<Status> {
    let cpus: Vec<_> = cpus::allowed()?.into_iter().map(Cpu::find).collect();
    let shard_counts = options.shard_counts(cpus.len() as u16).context(Usage)?;
    let busy_of = |shards: u16| usize::from(options.busy_shards.unwrap_or(shards));
    let most_busy = shard_counts.iter().map(|&shards| busy_of(shards)).max();
    let scenario = scenario.unwrap_or_else(|| Scenario::for_shards(most_busy.unwrap_or(1)));
    let plan = session.plan(&scenario)?;
    let step = |shards| Step {
        shards,
        busy_shards: None,
        placement: Placement::of(&cpus, busy_of(shards)),
        ratio: None,
        medians: Medians::default(),
    };
    let mut steps: Vec<_> = shard_counts.into_iter().map(step).collect();

    let mut verdict = Verdict::default();
    for round in 1..=options.rounds {
        for step in &mut steps {
            if step.medians.failed || session.is_interrupted() {
                continue;
            }
            let shards = units::plural(step.shards.into(), "shard");
            let label = format!("{shards}, round {round}");
            let mut progress = session.progress(label);
            let result = step.run(session, options, &plan, &mut progress);
            step.medians.add(result, &mut progress, &mut verdict);
        }
    }
    for step in &mut steps {
        step.medians.conclude();
    }
    let first = steps[0].medians.throughput.filter(|&first| first > 0.0);
    for step in &mut steps {
        step.ratio = step
            .medians
            .throughput
            .zip(first)
            .map(|(own, first)| own / first);
    }

    let mut document = report::document(&steps, &plan, options);
    document.problems = verdict.problems;
    let steps: Vec<_> = steps.iter().map(|step| session.stamp(step)).collect();
    session.publish(document, &steps)?;
    Ok(session.worst_of(verdict.status))
}

impl Step {
    fn run(
        &mut self,
        session: &Session,
        options: &ScaleOptions,
        plan: &Plan,
        progress: &mut Progress,
    ) -> Result<Outcome> {
        let Placement {
            broker_cpus,
            load_cpus,
            ..
        } = &self.placement;
        let plan = Plan {
            threads: session.threads().unwrap_or(load_cpus.len()),
            shard_spacing: options.busy_shards.map(|busy_shards| ShardSpacing {
                shards: self.shards.into(),
                busy_shards: busy_shards.into(),
            }),
            // They go with the broker.
            keep_queues: true,
            ..plan.clone()
        };
        let mut local = LocalBroker::start(options, self.shards, broker_cpus)?;
        let broker = local.wait_until_ready(session)?;
        let mut watcher = ShardWatcher {
            progress,
            broker: &local,
            times_at_start: None,
        };
        let outcome = cpus::run_on(load_cpus, || engine::run(&broker, &plan, &mut watcher))??;
        self.busy_shards = self.busy_shards.max(watcher.busy_shards());
        Ok(outcome)
    }
}

/// Measures which shards a run kept busy, so that the report need not trust the plan.
struct ShardWatcher<'a> {
    progress: &'a mut Progress,
    broker: &'a LocalBroker,
    times_at_start: Option<BTreeMap<String, Nanos>>,
}

impl ShardWatcher<'_> {
    fn busy_shards(&self) -> Option<usize> {
        let at_start = self.times_at_start.as_ref()?;
        let used = |(name, time): (String, Nanos)| time.checked_sub(*at_start.get(&name)?);
        let times: Vec<_> = self
            .broker
            .shard_times()
            .into_iter()
            .filter_map(used)
            .collect();
        let least = BUSY_SHARE * *times.iter().max()? as f64;
        Some(times.iter().filter(|&&time| time as f64 > least).count())
    }
}

impl Observer for ShardWatcher<'_> {
    fn on_status(&mut self, status: RunStatus) {
        self.times_at_start
            .get_or_insert_with(|| self.broker.shard_times());
        self.progress.on_status(status);
    }

    fn on_sample(&mut self, sample: &Sample) {
        self.progress.on_sample(sample);
    }

    fn on_notice(&mut self, text: &str) {
        self.progress.on_notice(text);
    }

    fn is_interrupted(&self) -> bool {
        self.progress.is_interrupted()
    }
}
