//! What several rounds of one load on one broker come to.

use anyhow::Result;
use serde::Serialize;

use crate::engine::{Observer, Outcome};
use crate::report::Progress;
use crate::session::Verdict;
use crate::spread::{Spread, median};

/// Call `add` for each round, and then `conclude`. The figures are absent if a run went wrong.
#[derive(Default, Serialize)]
pub struct Medians {
    pub throughput: Option<f64>,
    pub throughput_spread: Option<Spread>,
    pub p99_us: Option<f64>,
    pub p99_us_spread: Option<Spread>,
    /// The broker's share of one core.
    pub cpu_percent: Option<f64>,
    pub cpu_us_per_message: Option<f64>,
    pub peak_resident_bytes: Option<f64>,
    pub failed: bool,
    pub runs: Vec<Outcome>,
}

impl Medians {
    pub fn add(&mut self, result: Result<Outcome>, progress: &mut Progress, verdict: &mut Verdict) {
        if let Some(error) = verdict.add(&result, progress) {
            self.failed = true;
            progress.on_notice(&error);
        }
        self.runs.extend(result);
    }

    pub fn conclude(&mut self) {
        if self.failed {
            return;
        }
        let runs = || self.runs.iter().filter(|run| !run.interrupted);
        let latencies = runs().filter_map(|run| run.main.furthest_latency());
        let broker_uses = || runs().filter_map(|run| run.broker_process);
        self.throughput_spread = Spread::of(runs().map(|run| run.main.throughput));
        self.throughput = self.throughput_spread.map(|spread| spread.median);
        self.p99_us_spread = Spread::of(latencies.map(|latency| latency.p99_us));
        self.p99_us = self.p99_us_spread.map(|spread| spread.median);
        self.cpu_percent = median(broker_uses().map(|used| used.cpu_percent));
        self.cpu_us_per_message = median(broker_uses().filter_map(|used| used.cpu_us_per_message));
        self.peak_resident_bytes =
            median(broker_uses().map(|used| used.peak_resident_bytes as f64));
    }
}
