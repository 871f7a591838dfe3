//! All that a run's threads share: its clock, its schedule and a few counters. Workers write here
//! once a batch, never once a message.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::thread;
use std::time::{Duration, Instant};

use super::Plan;
use super::topology::{Queue, Topology};

/// A time since the start of the run, or a length of time.
pub type Nanos = u64;

pub const NEVER: Nanos = Nanos::MAX;

/// Time for the workers to start, so that the first messages are not late.
const HEAD_START: Duration = Duration::from_millis(10);

pub fn nanos(duration: Duration) -> Nanos {
    duration.as_nanos().try_into().unwrap_or(NEVER)
}

pub fn seconds(nanos: Nanos) -> f64 {
    nanos as f64 / 1e9
}

pub struct Shared {
    pub run_id: u32,
    start: OnceLock<Instant>,
    /// The end of the warm-up.
    pub measure_from: Nanos,
    stop_at: AtomicU64,
    closing: AtomicBool,
    aborted: AtomicBool,
    pub loads: Vec<LoadCounters>,
}

#[derive(Default)]
pub struct LoadCounters {
    pub queues: Vec<QueueCounters>,
    pub published: Count,
    /// Confirmed or refused or, without confirms, written to the socket.
    pub settled: Count,
    pub nacked: Count,
    pub received: Count,
    pub publishers_done: Count,
    pub consumers_done: Count,
}

/// This run's messages into and out of one queue.
#[derive(Default)]
pub struct QueueCounters {
    /// Whether this run's consumers, and no others, read the queue.
    pub is_watched: bool,
    pub published: Count,
    pub refused: Count,
    pub received: Count,
}

impl QueueCounters {
    /// How many messages the broker has taken on.
    pub fn accepted(&self) -> u64 {
        let refused = self.refused.get();
        self.published.get() - refused
    }

    /// How many messages the consumers still have to get.
    pub fn backlog(&self) -> u64 {
        if self.is_watched {
            self.accepted().saturating_sub(self.received.get())
        } else {
            0
        }
    }
}

#[derive(Default)]
pub struct Count(AtomicU64);

impl Count {
    pub fn get(&self) -> u64 {
        self.0.load(SeqCst)
    }

    pub fn add(&self, count: u64) {
        if count > 0 {
            self.0.fetch_add(count, SeqCst);
        }
    }
}

impl Shared {
    pub fn new(run_id: u32, plan: &Plan, topologies: &[Topology]) -> Self {
        let load_counters = |topology: &Topology| {
            let counters = |(index, queue): (usize, &Queue)| QueueCounters {
                is_watched: topology.load.consumers_of(index).len() > 0
                    && !queue.has_other_consumers,
                ..QueueCounters::default()
            };
            LoadCounters {
                queues: topology.queues.iter().enumerate().map(counters).collect(),
                ..LoadCounters::default()
            }
        };
        Self {
            run_id,
            start: OnceLock::new(),
            measure_from: nanos(plan.warm_up),
            stop_at: plan
                .duration
                .map_or(NEVER, |duration| nanos(plan.warm_up + duration))
                .into(),
            closing: false.into(),
            aborted: false.into(),
            loads: topologies.iter().map(load_counters).collect(),
        }
    }

    /// The first call fixes the start, a moment ahead.
    pub fn start_clock(&self) -> Instant {
        *self.start.get_or_init(|| Instant::now() + HEAD_START)
    }

    pub fn wait_for_start(&self) {
        thread::sleep(self.start_clock().saturating_duration_since(Instant::now()));
    }

    #[inline]
    pub fn now(&self) -> Nanos {
        nanos(self.start_clock().elapsed())
    }

    /// When publishing and the measurement end. Consumers go on until they have everything.
    pub fn stop_at(&self) -> Nanos {
        self.stop_at.load(SeqCst)
    }

    pub fn stop_now(&self) {
        self.stop_at.fetch_min(self.now(), SeqCst);
    }

    /// Tells the workers to close their connections in good order.
    pub fn close(&self) {
        self.closing.store(true, SeqCst);
    }

    pub fn is_closing(&self) -> bool {
        self.closing.load(SeqCst)
    }

    /// Tells the workers to drop their connections and return.
    pub fn abort(&self) {
        self.aborted.store(true, SeqCst);
    }

    pub fn is_aborted(&self) -> bool {
        self.aborted.load(SeqCst)
    }
}
