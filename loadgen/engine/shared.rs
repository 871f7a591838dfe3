//! All that a run's threads share: its clock, its schedule and a few counters. Workers write here
//! once a batch, never once a message.

use std::mem;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use super::Plan;
use super::delivery_tracker::Excuse;
use super::topology::{Queue, Topology};
use crate::scenario::{Routing, Settlement};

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
    /// Rises whenever a connection is lost or comes back.
    pub outage_events: Count,
    /// Rises whenever a queue may have new excuses.
    pub excuses_posted: Count,
}

#[derive(Default)]
pub struct LoadCounters {
    pub queues: Vec<QueueCounters>,
    pub published: Count,
    /// Confirmed or refused or, without confirms, written to the socket.
    pub settled: Count,
    pub nacked: Count,
    pub returned: Count,
    /// Awaited an answer when their connection was lost.
    pub unconfirmed: Count,
    pub received: Count,
    pub publishers_done: Count,
    pub consumers_done: Count,
}

/// This run's messages into and out of one queue.
#[derive(Default)]
pub struct QueueCounters {
    has_consumers: bool,
    /// Whether this run's consumers take messages out of the queue for good.
    pub is_emptied: bool,
    /// Whether they must get every message that this run publishes to it.
    pub is_watched: bool,
    pub published: Count,
    /// Each once, and not those that had been excused.
    pub received: Count,
    pub excused: Count,
    /// Those of `excused` that had not been received by then. Only the queue's tracker can tell.
    pub written_off: Count,
    /// On their way from publishers to the tracker.
    excuses: Mutex<Vec<Excuse>>,
}

impl QueueCounters {
    /// How many messages the broker must still deliver or hold.
    #[inline]
    pub fn owed(&self) -> u64 {
        // `published` is read last, since it is the first to rise.
        let done = if self.is_emptied {
            self.received.get() + self.written_off.get()
        } else {
            self.excused.get()
        };
        self.published.get().saturating_sub(done)
    }

    /// How many messages the consumers still have to get.
    #[inline]
    pub fn backlog(&self) -> u64 {
        if self.is_watched { self.owed() } else { 0 }
    }

    pub fn post_excuse(&self, excuse: &Excuse) {
        self.excused.add(excuse.numbers.end - excuse.numbers.start);
        if self.has_consumers && !excuse.numbers.is_empty() {
            let mut excuses = self.excuses.lock().expect("a worker panicked");
            excuses.push(excuse.clone());
        }
    }

    pub fn take_excuses(&self) -> Vec<Excuse> {
        mem::take(&mut self.excuses.lock().expect("a worker panicked"))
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
            let load = &topology.load;
            let counters = |(index, queue): (usize, &Queue)| {
                let has_consumers = load.consumers_of(index).len() > 0;
                let is_emptied = has_consumers && load.settlement != Settlement::Requeue;
                let is_reached = load.routing != Routing::Unknown;
                QueueCounters {
                    has_consumers,
                    is_emptied,
                    is_watched: is_emptied && is_reached && !queue.has_other_consumers,
                    ..QueueCounters::default()
                }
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
            outage_events: Count::default(),
            excuses_posted: Count::default(),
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
