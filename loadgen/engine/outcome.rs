//! The result of a run, in the shape that the JSON output has.

use hdrhistogram::Histogram;
use serde::Serialize;

use super::outages::Outage;
use super::recorder::{Counts, Latencies, Sample};
use super::shared::{Nanos, seconds};
use super::timeline::{Moment, Timeline};
use super::worker::ThreadTime;
use crate::scenario::Load;
use crate::spread::Spread;

#[derive(Serialize)]
pub struct Outcome {
    pub scenario: &'static str,
    pub broker: String,
    /// What the broker says it is.
    pub server: String,
    /// The measured time, without warm-up or draining.
    pub seconds: f64,
    #[serde(flatten)]
    pub main: LoadOutcome,
    pub background: Option<LoadOutcome>,
    pub outages: Vec<Outage>,
    pub loadgen: OwnUse,
    pub broker_process: Option<BrokerUse>,
    pub warnings: Vec<String>,
    /// Why the run was cut short, if the broker is to blame.
    pub failure: Option<String>,
    pub interrupted: bool,
}

#[derive(Serialize)]
pub struct LoadOutcome {
    pub settings: Load,
    /// Messages a second at the furthest point that the load has: received, else confirmed, else
    /// published.
    pub throughput: f64,
    /// Among the intervals of the timeline.
    pub throughput_spread: Option<Spread>,
    pub per_second: Rates,
    pub latency: Option<Latency>,
    pub confirm_latency: Option<Latency>,
    pub totals: Totals,
    pub faults: Faults,
    pub timeline: Vec<Moment>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Rates {
    pub published: f64,
    pub confirmed: f64,
    pub received: f64,
}

/// Of the whole run, with its warm-up and draining.
#[derive(Default, Serialize)]
pub struct Totals {
    pub published: u64,
    pub received: u64,
    pub nacked: u64,
    pub returned: u64,
    /// Awaited a confirm or a commit when their connection was lost.
    pub unconfirmed: u64,
    /// Nacked, or left open by an outage, and neither received nor in the queue. `None` if loss was
    /// not checked.
    pub excused_lost: Option<u64>,
    /// Nacked, or left open by an outage, and received twice.
    pub repeated: u64,
    /// Received again, with the broker's flag that says so.
    pub redelivered: u64,
    /// Messages of other runs that are missing between those received.
    pub gaps: u64,
    pub unsent: u64,
}

#[derive(Default, Serialize)]
pub struct Faults {
    /// `None` if the run ended in a way that leaves it unknown.
    pub lost: Option<u64>,
    pub duplicated: u64,
    pub out_of_order: u64,
}

#[derive(Clone, Serialize)]
pub struct Latency {
    pub count: u64,
    pub min_us: f64,
    pub mean_us: f64,
    pub p50_us: f64,
    pub p90_us: f64,
    pub p99_us: f64,
    pub p99_9_us: f64,
    pub max_us: f64,
    /// Indexed by priority, if there are several.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub by_priority: Vec<Option<Latency>>,
    /// Pairs of a quantile and its latency in microseconds, denser towards the tail.
    #[serde(skip)]
    pub curve: Vec<(f64, f64)>,
}

#[derive(Serialize)]
pub struct OwnUse {
    pub threads: usize,
    /// Of one core, for all workers together, spinning included.
    pub cpu_percent: f64,
    /// How much of the time the busiest worker had work.
    pub busy_percent: f64,
}

#[derive(Clone, Copy, Serialize)]
pub struct BrokerUse {
    pub cpu_percent: f64,
    pub cpu_us_per_message: Option<f64>,
    pub peak_resident_bytes: u64,
}

impl Outcome {
    pub fn loads(&self) -> impl Iterator<Item = &LoadOutcome> {
        std::iter::once(&self.main).chain(&self.background)
    }

    /// What went wrong with the messages, in words, if anything did.
    pub fn faults(&self) -> Option<String> {
        let sum =
            |count: fn(&Faults) -> u64| self.loads().map(|load| count(&load.faults)).sum::<u64>();
        let counts = [
            sum(|f| f.lost.unwrap_or(0)),
            sum(|f| f.duplicated),
            sum(|f| f.out_of_order),
        ];
        let [lost, duplicated, out_of_order] = counts;
        (counts != [0; 3]).then(|| {
            format!("messages: {lost} lost, {duplicated} duplicated, {out_of_order} out of order")
        })
    }

    /// Each warning and error, as a line.
    pub fn problems(&self) -> impl Iterator<Item = String> {
        let errors = self
            .failure
            .clone()
            .into_iter()
            .chain(self.faults())
            .map(|error| format!("error: {error}"));
        self.warnings
            .iter()
            .map(|warning| format!("warning: {warning}"))
            .chain(errors)
    }
}

impl LoadOutcome {
    /// End to end if there are consumers, and otherwise to the confirm.
    pub fn furthest_latency(&self) -> Option<&Latency> {
        self.latency.as_ref().or(self.confirm_latency.as_ref())
    }

    /// The share of the paced messages that could not be sent.
    pub fn shortfall(&self, seconds: f64) -> f64 {
        let unsent = self.totals.unsent as f64;
        unsent / (unsent + self.per_second.published * seconds).max(1.0)
    }
}

impl Rates {
    pub fn named(self) -> [(&'static str, f64); 3] {
        [
            ("published", self.published),
            ("confirmed", self.confirmed),
            ("received", self.received),
        ]
    }

    fn furthest(self, load: &Load) -> f64 {
        if load.consumers > 0 {
            self.received
        } else if load.answer_window().is_some() {
            self.confirmed
        } else {
            self.published
        }
    }

    pub fn of(counts: Counts, length: Nanos) -> Self {
        let rate = |count| {
            if length == 0 {
                0.0
            } else {
                count as f64 / seconds(length)
            }
        };
        Self {
            published: rate(counts.published),
            confirmed: rate(counts.confirmed),
            received: rate(counts.received),
        }
    }
}

impl Latency {
    fn of(latencies: &Latencies) -> Option<Self> {
        let levels = latencies.by_priority();
        let by_priority = if levels.len() > 1 {
            levels.iter().map(Self::of_histogram).collect()
        } else {
            Vec::new()
        };
        Some(Self {
            by_priority,
            ..Self::of_histogram(&latencies.overall())?
        })
    }

    fn of_histogram(histogram: &Histogram<u64>) -> Option<Self> {
        let count = histogram.len();
        let at = |quantile| histogram.value_at_quantile(quantile) as f64 / 1e3;
        // Ten points for each further nine, as far as there are messages to tell them apart.
        let tails = (0..=60)
            .map(|step| 10f64.powf(f64::from(step) / -10.0))
            .take_while(|tail| tail * count as f64 >= 1.0);
        (count > 0).then(|| Self {
            count,
            min_us: histogram.min() as f64 / 1e3,
            mean_us: histogram.mean() / 1e3,
            p50_us: at(0.5),
            p90_us: at(0.9),
            p99_us: at(0.99),
            p99_9_us: at(0.999),
            max_us: histogram.max() as f64 / 1e3,
            by_priority: Vec::new(),
            curve: tails.map(|tail| (1.0 - tail, at(1.0 - tail))).collect(),
        })
    }
}

impl OwnUse {
    pub fn of(thread_times: &[ThreadTime]) -> Self {
        let percent = |part: Nanos, thread_time: &ThreadTime| {
            100.0 * part as f64 / thread_time.wall.max(1) as f64
        };
        let busy = thread_times.iter().map(|thread_time| {
            percent(
                thread_time.wall.saturating_sub(thread_time.idle),
                thread_time,
            )
        });
        let cpu_percent = thread_times
            .iter()
            .map(|thread_time| percent(thread_time.cpu, thread_time))
            .sum();
        Self {
            threads: thread_times.len(),
            cpu_percent,
            busy_percent: busy.fold(0.0, f64::max),
        }
    }
}

/// The samples of one load, added up.
pub struct Measurements {
    sum: Sample,
    timeline: Timeline,
}

impl Measurements {
    pub fn new(priorities: u8) -> Self {
        Self {
            sum: Sample::empty(priorities),
            timeline: Timeline::default(),
        }
    }

    pub fn add(&mut self, sample: &Sample) {
        self.timeline.add(sample);
        self.sum.counts += sample.counts;
        self.sum.last_counted = self.sum.last_counted.max(sample.last_counted);
        self.sum.end_to_end.add(&sample.end_to_end);
        self.sum.confirm.add(&sample.confirm);
        self.sum.unsent += sample.unsent;
    }

    pub fn last_counted(&self) -> Nanos {
        self.sum.last_counted
    }

    pub fn conclude(
        &self,
        load: &Load,
        length: Nanos,
        interval: Nanos,
        totals: Totals,
        faults: Faults,
    ) -> LoadOutcome {
        let per_second = Rates::of(self.sum.counts, length);
        let timeline = self.timeline.moments(length, interval);
        let throughputs = timeline
            .iter()
            .map(|moment| moment.per_second.furthest(load));
        LoadOutcome {
            settings: load.clone(),
            throughput: per_second.furthest(load),
            throughput_spread: Spread::of(throughputs),
            per_second,
            latency: Latency::of(&self.sum.end_to_end),
            confirm_latency: Latency::of(&self.sum.confirm),
            totals: Totals {
                unsent: self.sum.unsent,
                ..totals
            },
            faults,
            timeline,
        }
    }
}
