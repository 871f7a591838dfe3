//! Watches a run from the calling thread: gathers the workers' samples, and decides when it is over
//! and how it ended.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use mio::Waker;

use super::outcome::{BrokerUse, Measurements};
use super::process::Process;
use super::shared::{LoadCounters, Nanos, QueueCounters, Shared, nanos, seconds};
use super::worker::Report;
use super::{Observer, Plan};

/// Rare, because this thread may share a core with a worker that is timing messages.
const TICK: Duration = Duration::from_millis(25);

/// How long an interrupted run waits for the messages in flight, and then for its connections to
/// close.
const INTERRUPT_GRACE: Nanos = 2_000_000_000;

/// The state of a run, for a progress line.
#[derive(Clone, Copy, Default)]
pub struct RunStatus {
    pub seconds: f64,
    pub stage: &'static str,
    pub published: u64,
    pub settled: u64,
    pub received: u64,
}

/// How a run ended, and what was measured.
#[derive(Default)]
pub struct Ending {
    pub measurements: Vec<Measurements>,
    pub failure: Option<String>,
    /// The broker went quiet with messages undelivered. They may be lost.
    pub has_stalled: bool,
    pub is_interrupted: bool,
    /// Whether it ran out of messages before it ran out of time.
    pub has_completed_count: bool,
    pub blocked_for: Option<String>,
    /// Whether publishers and consumers finished and closed, so that every message can be accounted
    /// for.
    pub is_orderly: bool,
    pub broker_use: Option<BrokerUse>,
}

pub struct Supervisor<'a> {
    plan: &'a Plan,
    shared: &'a Shared,
    wakers: &'a [Waker],
    reports: Receiver<Report>,
    observer: &'a mut dyn Observer,
    gauge: Option<BrokerGauge>,
    blocked_connections: usize,
    ending: Ending,
}

impl<'a> Supervisor<'a> {
    pub fn new(
        plan: &'a Plan,
        shared: &'a Shared,
        wakers: &'a [Waker],
        reports: Receiver<Report>,
        observer: &'a mut dyn Observer,
        broker: Option<Process>,
    ) -> Self {
        let measurements = plan
            .scenario
            .loads()
            .map(|load| Measurements::new(load.priorities))
            .collect();
        let gauge = broker.map(|process| BrokerGauge {
            process,
            first: None,
            last: CpuReading::default(),
            resident_bytes: 0,
        });
        let ending = Ending {
            measurements,
            ..Ending::default()
        };
        Self {
            plan,
            shared,
            wakers,
            reports,
            observer,
            gauge,
            blocked_connections: 0,
            ending,
        }
    }

    /// Returns once every worker has ended.
    pub fn supervise(mut self, timeout: Duration) -> Ending {
        self.shared.wait_for_start();
        let has_drained = self.watch(nanos(timeout));
        self.shared.stop_now();
        let has_closed = self.ending.failure.is_none()
            && self.blocked_connections == 0
            && self.close(nanos(timeout));
        self.shared.abort();
        self.wake_workers();
        while self.take_report() {}
        self.ending.is_orderly =
            self.ending.failure.is_none() && has_closed && (has_drained || self.ending.has_stalled);
        self.ending.broker_use = self.gauge.and_then(BrokerGauge::finish);
        self.ending
    }

    /// Follows the run to its end. Returns whether nothing is left in flight.
    fn watch(&mut self, timeout: Nanos) -> bool {
        let mut last_total = 0;
        let mut last_progress = 0;
        let mut give_up_at = Nanos::MAX;
        loop {
            let now = self.shared.now();
            let status = self.status();
            if let Some(gauge) = self
                .gauge
                .as_mut()
                .filter(|_| now >= self.shared.measure_from)
            {
                gauge.sample(now, self.shared.stop_at());
            }
            self.observer.on_status(status);
            if self.observer.is_interrupted() && !self.ending.is_interrupted {
                self.ending.is_interrupted = true;
                give_up_at = now + INTERRUPT_GRACE;
                self.stop();
            }
            if now < self.shared.stop_at() && self.has_completed_count() {
                self.ending.has_completed_count = true;
                self.stop();
            }
            if self.shared.now() >= self.shared.stop_at()
                && (0..self.shared.loads.len()).all(|load| self.is_drained(load))
            {
                return true;
            }

            let total = status.published + status.settled + status.received;
            let is_waiting = status.settled < status.published
                || self.shared.loads.iter().any(|load| backlog(load) > 0);
            if total != last_total || !is_waiting {
                last_total = total;
                last_progress = now;
            } else if now - last_progress > timeout {
                self.explain_stall(status, timeout);
                return false;
            }
            if self.ending.failure.is_some() || now >= give_up_at {
                return false;
            }
            if !self.take_report() {
                // Workers end early only when their consumers have received the count that was
                // asked for.
                self.ending.has_completed_count = self.ending.failure.is_none();
                return true;
            }
        }
    }

    fn has_completed_count(&self) -> bool {
        let load = &self.plan.scenario.load;
        let shared = &self.shared.loads[0];
        let has_consumed =
            load.consume_count.is_some() && shared.consumers_done.get() == load.consumers as u64;
        (has_consumed && load.consumers > 0) || (load.publishers > 0 && self.is_drained(0))
    }

    fn is_drained(&self, index: usize) -> bool {
        let shared = &self.shared.loads[index];
        self.plan.scenario.loads().nth(index).is_some_and(|load| {
            shared.publishers_done.get() == load.publishers as u64
                && (backlog(shared) == 0 || shared.consumers_done.get() == load.consumers as u64)
        })
    }

    fn explain_stall(&mut self, status: RunStatus, timeout: Nanos) {
        let timeout = seconds(timeout);
        let unsettled = status.published - status.settled;
        match &self.ending.blocked_for {
            Some(reason) if self.blocked_connections > 0 => {
                self.fail(format!(
                    "the broker has blocked publishing for {timeout} s: {reason}"
                ));
            }
            _ if unsettled > 0 => {
                self.fail(format!(
                    "the broker has been silent for {timeout} s with {unsettled} messages unconfirmed or unread"
                ));
            }
            _ => self.ending.has_stalled = true,
        }
    }

    /// Has the workers close their connections, and returns whether they all did.
    fn close(&mut self, timeout: Nanos) -> bool {
        // Without confirms, the sockets may still hold many seconds of publishes that the broker
        // has yet to read.
        let is_unbounded = self
            .plan
            .scenario
            .loads()
            .any(|load| load.consumers == 0 && load.confirm_window.is_none());
        let timeout = if is_unbounded { 10 * timeout } else { timeout };
        self.shared.close();
        self.wake_workers();
        let start = self.shared.now();
        while self.take_report() {
            self.ending.is_interrupted |= self.observer.is_interrupted();
            let waited = self.shared.now() - start;
            if self.ending.failure.is_some()
                || (self.ending.is_interrupted && waited > INTERRUPT_GRACE)
            {
                return false;
            }
            if waited > timeout {
                self.fail(format!(
                    "the broker has stopped answering: no close-ok in {} s",
                    seconds(timeout)
                ));
            }
        }
        true
    }

    /// Waits a tick at most for one report. Returns `false` once every worker has ended.
    fn take_report(&mut self) -> bool {
        match self.reports.recv_timeout(TICK) {
            Ok(Report::Sample(sample)) => {
                self.observer.on_sample(&sample);
                self.ending.measurements[sample.load].add(&sample);
            }
            Ok(Report::Blocked(reason)) => {
                if self.blocked_connections == 0 {
                    self.observer
                        .on_notice(&format!("the broker has blocked publishing: {reason}"));
                }
                self.blocked_connections += 1;
                self.ending.blocked_for = Some(reason);
            }
            Ok(Report::Unblocked) => {
                self.blocked_connections = self.blocked_connections.saturating_sub(1)
            }
            Ok(Report::Failed(error)) => self.fail(format!("{error:#}")),
            Err(error) => return error == RecvTimeoutError::Timeout,
        }
        true
    }

    fn fail(&mut self, reason: String) {
        self.ending.failure.get_or_insert(reason);
    }

    fn stop(&self) {
        self.shared.stop_now();
        self.wake_workers();
    }

    fn wake_workers(&self) {
        for waker in self.wakers {
            // A worker that misses this still wakes at the end of its interval.
            waker.wake().ok();
        }
    }

    fn status(&self) -> RunStatus {
        let now = self.shared.now();
        let stage = match now {
            _ if self.blocked_connections > 0 => "blocked",
            now if now >= self.shared.stop_at() => "draining",
            now if now < self.shared.measure_from => "warm-up",
            _ => "running",
        };
        let sum = |count: fn(&LoadCounters) -> u64| self.shared.loads.iter().map(count).sum();
        let settled = sum(|load| load.settled.get());
        let received = sum(|load| load.received.get());
        RunStatus {
            seconds: seconds(now),
            stage,
            published: sum(|load| load.published.get()),
            settled,
            received,
        }
    }
}

fn backlog(load: &LoadCounters) -> u64 {
    load.queues.iter().map(QueueCounters::backlog).sum()
}

/// Follows a local broker's CPU time and memory through the measured part of a run.
struct BrokerGauge {
    process: Process,
    first: Option<CpuReading>,
    last: CpuReading,
    resident_bytes: u64,
}

#[derive(Clone, Copy, Default)]
struct CpuReading {
    at: Nanos,
    used: Nanos,
}

impl BrokerGauge {
    fn sample(&mut self, now: Nanos, stop_at: Nanos) {
        if let Some(cpu) = self.process.cpu().filter(|_| now <= stop_at) {
            self.last = CpuReading { at: now, used: cpu };
            self.first.get_or_insert(self.last);
            self.resident_bytes = self
                .resident_bytes
                .max(self.process.resident_bytes().unwrap_or(0));
        }
    }

    fn finish(self) -> Option<BrokerUse> {
        let first = self.first.filter(|first| first.at < self.last.at)?;
        let cpu_percent =
            100.0 * (self.last.used - first.used) as f64 / (self.last.at - first.at) as f64;
        Some(BrokerUse {
            cpu_percent,
            cpu_us_per_message: None,
            peak_resident_bytes: self.resident_bytes,
        })
    }
}
