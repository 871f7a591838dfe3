//! Watches a run from the calling thread: gathers the workers' samples, and decides when it is over
//! and how it ended.

use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use super::outages::Outages;
use super::outcome::{BrokerUse, Measurements};
use super::process::{BrokerGauge, Process};
use super::shared::{LoadCounters, Nanos, QueueCounters, Shared, nanos, seconds};
use super::turn::Report;
use super::worker::Peer;
use super::{Observer, Plan};
use crate::scenario::{Routing, Settlement};

/// Rare, because this thread may share a core with a worker that is timing messages.
const TICK: Duration = Duration::from_millis(25);

/// How long an interrupted run waits for the messages in flight, and then for its connections to
/// close.
const INTERRUPT_GRACE: Nanos = 2_000_000_000;

/// Where the routing is unknown, so is what the consumers have yet to get. They are taken to have
/// it all once nothing has come for this long.
const QUIET_TIME: Nanos = 500_000_000;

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
    pub outages: Outages,
    /// Whether publishers and consumers finished and closed, so that every message can be accounted
    /// for.
    pub is_orderly: bool,
    pub broker_use: Option<BrokerUse>,
}

#[derive(Default)]
struct Movement {
    count: u64,
    since: Nanos,
}

pub struct Supervisor<'a> {
    plan: &'a Plan,
    shared: &'a Shared,
    peers: &'a [Peer],
    reports: Receiver<Report>,
    observer: &'a mut dyn Observer,
    gauge: Option<BrokerGauge>,
    blocked_connections: usize,
    /// How many of the main load's messages have been published or received, and since when.
    movement: Movement,
    ending: Ending,
}

impl<'a> Supervisor<'a> {
    pub fn new(
        plan: &'a Plan,
        shared: &'a Shared,
        peers: &'a [Peer],
        reports: Receiver<Report>,
        observer: &'a mut dyn Observer,
        broker: Option<Process>,
    ) -> Self {
        let measurements = plan
            .scenario
            .loads()
            .map(|load| Measurements::new(load.priorities))
            .collect();
        let gauge = broker.map(BrokerGauge::new);
        let ending = Ending {
            measurements,
            ..Ending::default()
        };
        Self {
            plan,
            shared,
            peers,
            reports,
            observer,
            gauge,
            blocked_connections: 0,
            movement: Movement::default(),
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
        let pause = (self.plan.scenario.load.longest_pause() * 1e9) as Nanos;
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
            self.follow_movement(now);
            if self.observer.is_interrupted() && !self.ending.is_interrupted {
                self.ending.is_interrupted = true;
                give_up_at = now + INTERRUPT_GRACE;
                self.stop();
            }
            if now < self.shared.stop_at() && self.has_completed_count() {
                self.ending.has_completed_count = true;
                self.stop();
            }
            // A broker that blocks may not have read all that was published.
            let is_blocked = self.blocked_connections > 0;
            if self.shared.now() >= self.shared.stop_at()
                && !is_blocked
                && (0..self.shared.loads.len()).all(|load| self.is_drained(load))
            {
                return true;
            }

            let total = status.published + status.settled + status.received;
            let is_waiting = is_blocked
                || status.settled < status.published
                || self.shared.loads.iter().any(|load| backlog(load) > 0);
            // An outage has a timeout of its own.
            if total != last_total || !is_waiting || self.ending.outages.is_ongoing() {
                last_total = total;
                last_progress = now;
            } else if now - last_progress > timeout.saturating_add(pause) {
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

    fn follow_movement(&mut self, now: Nanos) {
        if self.plan.scenario.load.routing == Routing::Unknown {
            let shared = &self.shared.loads[0];
            let received: u64 = shared.queues.iter().map(|queue| queue.received.get()).sum();
            let count = shared.published.get() + received;
            if count != self.movement.count {
                self.movement = Movement { count, since: now };
            }
        }
    }

    fn has_completed_count(&self) -> bool {
        let load = &self.plan.scenario.load;
        let counts_deliveries = load.consume_count.is_some() && load.consumers > 0;
        let has_consumed =
            self.shared.loads[0].consumers_done.get() == load.consuming_channels() as u64;
        // Requeued messages never run out.
        let can_run_out = !(counts_deliveries && load.settlement == Settlement::Requeue);
        (counts_deliveries && has_consumed)
            || (can_run_out && load.publishers > 0 && self.is_drained(0))
    }

    fn is_drained(&self, index: usize) -> bool {
        let shared = &self.shared.loads[index];
        let Some(load) = self.plan.scenario.loads().nth(index) else {
            return true;
        };
        let has_published = shared.publishers_done.get() == load.publishing_channels() as u64;
        let has_consumed = shared.consumers_done.get() == load.consuming_channels() as u64;
        let has_caught_up = if load.routing == Routing::Unknown {
            let pause = (load.longest_pause() * 1e9) as Nanos;
            self.shared.now() - self.movement.since > QUIET_TIME.saturating_add(pause)
        } else {
            backlog(shared) == 0
        };
        has_published && (has_consumed || has_caught_up) && !self.ending.outages.is_ongoing()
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
            .any(|load| load.consumers == 0 && load.answer_window().is_none());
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
            Ok(Report::ConnectionLost { at, node, reason }) => {
                let outages = &mut self.ending.outages;
                if !outages.is_ongoing() {
                    self.observer
                        .on_notice(&format!("{node}: {reason}; reconnecting"));
                }
                outages.on_lost(at, self.shared.measure_from, node, reason);
            }
            Ok(Report::ConnectionBack { at }) => {
                if let Some(seconds) = self.ending.outages.on_back(at) {
                    self.observer
                        .on_notice(&format!("every connection is back after {seconds:.2} s"));
                }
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
        for peer in self.peers {
            // A worker that misses this still wakes at the end of its interval.
            peer.waker.wake().ok();
        }
    }

    fn status(&self) -> RunStatus {
        let now = self.shared.now();
        let stage = match now {
            _ if self.ending.outages.is_ongoing() => "reconnecting",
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
