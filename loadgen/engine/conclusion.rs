//! Turns what the workers and the audit found into the outcome of a run.

use super::Plan;
use super::audit::Audit;
use super::outcome::{BrokerUse, Faults, LoadOutcome, Outcome, OwnUse, Totals};
use super::shared::{Nanos, Shared, nanos, seconds};
use super::worker_pool::WorkerResults;
use crate::scenario::{Load, Routing, Settlement};

/// A worker that has work for this much of the time may be what limits the rate.
const BUSY_PERCENT: f64 = 90.0;

pub struct Conclusion<'a> {
    pub plan: &'a Plan,
    pub shared: &'a Shared,
    pub results: WorkerResults,
    /// One for each load, if the run ended in good order.
    pub audits: Option<Vec<Audit>>,
}

impl Conclusion<'_> {
    pub fn into_outcome(self, broker: String, server: String) -> Outcome {
        let ending = &self.results.ending;
        let end = if ending.has_completed_count {
            ending.measurements[0].last_counted()
        } else {
            self.shared.stop_at()
        };
        let length = end.saturating_sub(self.shared.measure_from);
        let scenario = &self.plan.scenario;
        let main = self.load_outcome(0, &scenario.load, length);
        let background = scenario.background.as_ref();
        let background = background.map(|load| self.load_outcome(1, load, length));
        let throughput = main.throughput + background.as_ref().map_or(0.0, |load| load.throughput);
        let per_message = |used: BrokerUse| BrokerUse {
            cpu_us_per_message: (throughput > 0.0).then(|| used.cpu_percent * 1e4 / throughput),
            ..used
        };
        let audits = self.audits.unwrap_or_default();
        let undelivered: u64 = audits.iter().map(|audit| audit.undelivered).sum();
        let stall = (undelivered > 0)
            .then(|| format!("the broker stopped delivering with {undelivered} messages queued"));
        let ending = self.results.ending;
        let mut outcome = Outcome {
            scenario: scenario.name,
            broker,
            server,
            seconds: seconds(length),
            main,
            background,
            outages: ending.outages.all,
            loadgen: OwnUse::of(&self.results.thread_times),
            broker_process: ending.broker_use.map(per_message),
            warnings: Vec::new(),
            failure: ending.failure.or(stall),
            interrupted: ending.is_interrupted,
        };
        outcome.warnings = warnings(&outcome, ending.blocked_for, &audits);
        outcome
    }

    fn load_outcome(&self, index: usize, load: &Load, length: Nanos) -> LoadOutcome {
        let counts = &self.shared.loads[index];
        let audit = self.audits.as_ref().map(|audits| &audits[index]);
        let audit = audit.filter(|_| load.routing != Routing::Unknown);
        let mut faults = Faults {
            lost: audit.map(|audit| audit.lost),
            ..Faults::default()
        };
        let mut totals = Totals {
            published: counts.published.get(),
            received: counts.received.get(),
            nacked: counts.nacked.get(),
            returned: counts.returned.get(),
            unconfirmed: counts.unconfirmed.get(),
            excused_lost: audit.map(|audit| audit.excused_lost),
            ..Totals::default()
        };
        let trackers = self.results.trackers.iter();
        for queue in trackers.filter(|queue| queue.load == index) {
            let findings = queue.tracker.findings;
            faults.duplicated += findings.duplicated;
            faults.out_of_order += findings.out_of_order;
            totals.redelivered += findings.redelivered;
            totals.repeated += findings.repeated;
            totals.gaps += queue.tracker.gaps_outside(self.shared.run_id);
        }
        let measurements = &self.results.ending.measurements[index];
        measurements.conclude(load, length, nanos(self.plan.interval), totals, faults)
    }
}

/// The reasons why the figures may mislead.
fn warnings(outcome: &Outcome, blocked_for: Option<String>, audits: &[Audit]) -> Vec<String> {
    let main = &outcome.main;
    let load = &main.settings;
    let Totals {
        unsent,
        nacked,
        returned,
        redelivered,
        gaps,
        ..
    } = main.totals;
    let busy = outcome.loadgen.busy_percent;
    let mut warnings = Vec::from_iter(
        blocked_for.map(|reason| format!("the broker blocked publishing: {reason}")),
    );
    if busy >= BUSY_PERCENT {
        warnings.push(format!(
            "the load generator was busy {busy:.0}% of the time and may be the bottleneck; \
             try more --threads"
        ));
    }
    if main.shortfall(outcome.seconds) > 0.01 {
        warnings.push(format!(
            "the rate was not reached: {unsent} messages were never sent, and latencies are \
             lower bounds"
        ));
    }
    if nacked > 0 {
        warnings.push(format!(
            "the broker refused {nacked} messages with basic.nack"
        ));
    }
    if returned > 0 {
        warnings.push(format!(
            "the broker returned {returned} messages that reached no queue"
        ));
    }
    if outcome.outages.is_empty() {
        if redelivered > 0 && load.settlement != Settlement::Requeue {
            warnings.push(format!(
                "{redelivered} messages were redelivered, though no connection was lost"
            ));
        }
    } else if load.survives_outages() {
        warnings.push("connections were lost, and the figures include the outages".into());
    } else {
        warnings.push(
            "connections were lost, and so messages may be: only persistent ones with confirms \
             and manual acks must survive an outage"
                .into(),
        );
    }
    if gaps > 0 {
        warnings.push(format!(
            "{gaps} messages of an earlier run were skipped: lost, or left to another consumer"
        ));
    }
    if audits.iter().any(|audit| audit.is_partial) {
        warnings.push("a queue has other consumers, so it was not checked for loss".into());
    }
    if outcome.seconds == 0.0 {
        warnings.push("the run ended during its warm-up, so nothing was measured".into());
    }
    warnings
}
