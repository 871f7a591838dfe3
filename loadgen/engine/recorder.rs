//! A worker's measurements, cut into intervals. Rates count what happens between the warm-up and
//! the stop. Latencies count every message that was due then, however late it arrives.

use std::mem;
use std::ops::AddAssign;

use hdrhistogram::Histogram;

use super::shared::Nanos;

/// Latencies in nanoseconds, to three digits, in one histogram for each priority.
#[derive(Clone)]
pub struct Latencies(Vec<Histogram<u64>>);

impl Latencies {
    pub fn new(priorities: u8) -> Self {
        let mut empty = Histogram::new_with_bounds(16, 32, 3).expect("the bounds are valid");
        empty.auto(true);
        Self(vec![empty; priorities.into()])
    }

    pub fn record(&mut self, priority: u8, latency: Nanos, count: u64) {
        if let Some(histogram) = self.0.get_mut(usize::from(priority)) {
            histogram
                .record_n(latency, count)
                .expect("the histogram grows as needed");
        }
    }

    pub fn add(&mut self, other: &Self) {
        for (sum, histogram) in self.0.iter_mut().zip(&other.0) {
            *sum += histogram;
        }
    }

    pub fn by_priority(&self) -> &[Histogram<u64>] {
        &self.0
    }

    pub fn overall(&self) -> Histogram<u64> {
        self.0[1..]
            .iter()
            .fold(self.0[0].clone(), |sum, histogram| sum + histogram)
    }
}

/// Latencies as they are recorded. Messages that were sent in one batch and arrive in one read have
/// the same latency, so each priority counts such a run before it touches its histogram.
pub struct LatencyTally {
    runs: Vec<Run>,
    latencies: Latencies,
}

#[derive(Clone, Copy, Default)]
struct Run {
    latency: Nanos,
    count: u64,
}

impl LatencyTally {
    fn new(priorities: u8) -> Self {
        Self {
            runs: vec![Run::default(); priorities.into()],
            latencies: Latencies::new(priorities),
        }
    }

    #[inline(always)]
    pub fn record(&mut self, priority: u8, latency: Nanos, count: u64) {
        match self.runs.get_mut(usize::from(priority)) {
            Some(run) if run.latency == latency => run.count += count,
            Some(_) => self.start_run(priority, Run { latency, count }),
            None => {}
        }
    }

    #[inline(never)]
    fn start_run(&mut self, priority: u8, run: Run) {
        let ended = mem::replace(&mut self.runs[usize::from(priority)], run);
        if ended.count > 0 {
            self.latencies.record(priority, ended.latency, ended.count);
        }
    }

    fn take(&mut self) -> Latencies {
        let priorities = self.runs.len() as u8;
        for priority in 0..priorities {
            self.start_run(priority, Run::default());
        }
        mem::replace(&mut self.latencies, Latencies::new(priorities))
    }
}

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub published: u64,
    pub confirmed: u64,
    pub received: u64,
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.published += other.published;
        self.confirmed += other.confirmed;
        self.received += other.received;
    }
}

/// What one worker saw of one load in one interval.
pub struct Sample {
    pub load: usize,
    /// Since the end of the warm-up.
    pub start: Nanos,
    pub length: Nanos,
    pub counts: Counts,
    /// When `counts` last changed, on the run's clock.
    pub last_counted: Nanos,
    pub end_to_end: Latencies,
    pub confirm: Latencies,
    /// Paced messages whose time came, but which the run ended without sending.
    pub unsent: u64,
}

impl Sample {
    pub fn empty(priorities: u8) -> Self {
        let latencies = Latencies::new(priorities);
        let end_to_end = latencies.clone();
        let confirm = latencies;
        Self {
            load: 0,
            start: 0,
            length: 0,
            counts: Counts::default(),
            last_counted: 0,
            end_to_end,
            confirm,
            unsent: 0,
        }
    }
}

/// A `Sample` whose interval has not ended.
pub struct OpenSample {
    counts: Counts,
    last_counted: Nanos,
    pub end_to_end: LatencyTally,
    pub confirm: LatencyTally,
    pub unsent: u64,
}

pub struct Recorder {
    /// One for each load.
    pub samples: Vec<OpenSample>,
    pub measure_from: Nanos,
    pub stop_at: Nanos,
    interval: Nanos,
    /// Of the open samples, since the end of the warm-up.
    start: Nanos,
}

impl Recorder {
    pub fn new(
        priorities: impl Iterator<Item = u8>,
        measure_from: Nanos,
        stop_at: Nanos,
        interval: Nanos,
    ) -> Self {
        let open = |priorities| OpenSample {
            counts: Counts::default(),
            last_counted: 0,
            end_to_end: LatencyTally::new(priorities),
            confirm: LatencyTally::new(priorities),
            unsent: 0,
        };
        let samples = priorities.map(open).collect();
        Self {
            samples,
            measure_from,
            stop_at,
            interval,
            start: 0,
        }
    }

    pub fn count(&mut self, load: usize, now: Nanos, counts: Counts) {
        if (self.measure_from..self.stop_at).contains(&now) {
            self.samples[load].counts += counts;
            self.samples[load].last_counted = now;
        }
    }

    pub fn interval_end(&self) -> Nanos {
        self.measure_from + self.start + self.interval
    }

    /// Hands over the open samples, and opens those of the interval that `now` is in.
    pub fn cut(&mut self, now: Nanos) -> impl Iterator<Item = Sample> {
        let elapsed = now.saturating_sub(self.measure_from);
        let start = mem::replace(&mut self.start, elapsed - elapsed % self.interval);
        let length = (elapsed - start).min(self.interval);
        let samples = self.samples.iter_mut().enumerate();
        samples.map(move |(load, open)| Sample {
            load,
            start,
            length,
            counts: mem::take(&mut open.counts),
            last_counted: open.last_counted,
            end_to_end: open.end_to_end.take(),
            confirm: open.confirm.take(),
            unsent: mem::take(&mut open.unsent),
        })
    }
}
