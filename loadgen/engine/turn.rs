//! What the connections of one worker share, and what they tell the supervisor.

use std::sync::mpsc::Sender;

use super::delivery_tracker::DeliveryTracker;
use super::recorder::{Recorder, Sample};
use super::shared::{NEVER, Nanos, Shared};

/// What a worker tells the supervisor while it runs.
pub enum Report {
    Sample(Box<Sample>),
    Blocked(String),
    Unblocked,
    ConnectionLost {
        at: Nanos,
        node: String,
        reason: String,
    },
    ConnectionBack {
        at: Nanos,
    },
    Failed(anyhow::Error),
}

/// What a connection may use and change during its turn.
pub struct Turn<'a> {
    pub shared: &'a Shared,
    /// As of the last read or batch.
    pub now: Nanos,
    pub is_closing: bool,
    pub recorder: Recorder,
    /// One for each queue that this worker consumes. All of a queue's consumers are on one worker.
    pub trackers: Vec<QueueTracker>,
    /// When the next paced message can go.
    pub next_due: Nanos,
    /// When a slow consumer has something to do. Unlike `next_due`, it is not worth spinning for.
    pub next_timeout: Nanos,
    /// Whether messages were consumed, which a publisher on another worker may be waiting for.
    pub has_made_room: bool,
    /// Whether there is an outage or an excuse that every worker must look at.
    pub has_news: bool,
    reports: Sender<Report>,
}

pub struct QueueTracker {
    pub load: usize,
    pub queue: usize,
    pub tracker: DeliveryTracker,
}

impl<'a> Turn<'a> {
    pub fn new(shared: &'a Shared, recorder: Recorder, reports: Sender<Report>) -> Self {
        Self {
            shared,
            now: 0,
            is_closing: false,
            recorder,
            trackers: Vec::new(),
            next_due: NEVER,
            next_timeout: NEVER,
            has_made_room: false,
            has_news: false,
            reports,
        }
    }

    #[inline]
    pub fn read_clock(&mut self) -> Nanos {
        self.now = self.shared.now();
        self.now
    }

    pub fn report(&self, report: Report) {
        // The supervisor is gone only if the run failed to start.
        self.reports.send(report).ok();
    }

    pub fn report_samples(&mut self) {
        for sample in self.recorder.cut(self.now).collect::<Vec<_>>() {
            self.report(Report::Sample(Box::new(sample)));
        }
    }

    /// Tells every publisher of the run that a connection was lost, or has come back.
    pub fn announce_outage(&mut self) {
        self.shared.outage_events.add(1);
        self.has_news = true;
    }
}

impl QueueTracker {
    /// Stops waiting for the messages that publishers have excused.
    pub fn take_excuses(&mut self, shared: &Shared) {
        let queue = &shared.loads[self.load].queues[self.queue];
        for excuse in queue.take_excuses() {
            queue.written_off.add(self.tracker.excuse(excuse));
        }
    }
}
