//! A load's rates and latencies in each interval. It keeps histograms only for the latest few, so
//! that a long run stays small.

use std::collections::BTreeMap;

use hdrhistogram::Histogram;
use serde::Serialize;

use super::outcome::Rates;
use super::recorder::{Counts, Sample};
use super::shared::{Nanos, seconds};

/// Workers report an interval at about the same time, so this many are seldom needed.
const OPEN_INTERVALS: usize = 4;

/// The interval that ends `seconds` after the warm-up.
#[derive(Serialize)]
pub struct Moment {
    pub seconds: f64,
    #[serde(flatten)]
    pub per_second: Rates,
    /// Of the messages that arrived in it.
    pub latency: Option<Percentiles>,
    pub confirm_latency: Option<Percentiles>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Percentiles {
    pub p50_us: f64,
    pub p99_us: f64,
    pub max_us: f64,
}

/// Each map is by the start of the interval.
#[derive(Default)]
pub struct Timeline {
    counts: BTreeMap<Nanos, Counts>,
    end_to_end: LatencyTimeline,
    confirm: LatencyTimeline,
}

#[derive(Default)]
struct LatencyTimeline {
    open: BTreeMap<Nanos, Histogram<u64>>,
    closed: BTreeMap<Nanos, Percentiles>,
}

impl Timeline {
    pub fn add(&mut self, sample: &Sample) {
        *self.counts.entry(sample.start).or_default() += sample.counts;
        self.end_to_end
            .add(sample.start, sample.end_to_end.overall());
        self.confirm.add(sample.start, sample.confirm.overall());
    }

    pub fn moments(&self, length: Nanos, interval: Nanos) -> Vec<Moment> {
        // A very short last interval would show as a spike or a dip that did not happen.
        let is_shown = |start: Nanos| start == 0 || start + interval / 4 <= length;
        let moment = |start: Nanos| {
            let end = length.min(start + interval);
            let counts = self.counts.get(&start).copied().unwrap_or_default();
            // The last one also has the messages that arrived after the stop.
            let arrivals_end = if is_shown(start + interval) {
                start + interval
            } else {
                Nanos::MAX
            };
            Moment {
                seconds: seconds(end),
                per_second: Rates::of(counts, end - start),
                latency: self.end_to_end.worst_between(start, arrivals_end),
                confirm_latency: self.confirm.worst_between(start, arrivals_end),
            }
        };
        (0..length)
            .step_by(interval as usize)
            .filter(|&start| is_shown(start))
            .map(moment)
            .collect()
    }
}

impl LatencyTimeline {
    fn add(&mut self, start: Nanos, histogram: Histogram<u64>) {
        if histogram.is_empty() {
            return;
        }
        match self.open.get_mut(&start) {
            Some(sum) => *sum += histogram,
            None => _ = self.open.insert(start, histogram),
        }
        if self.open.len() > OPEN_INTERVALS
            && let Some((start, oldest)) = self.open.pop_first()
        {
            let percentiles = Percentiles::of(&oldest);
            let closed = self.closed.entry(start).or_insert(percentiles);
            *closed = closed.worst(percentiles);
        }
    }

    fn worst_between(&self, start: Nanos, end: Nanos) -> Option<Percentiles> {
        let closed = self.closed.range(start..end).map(|(_, closed)| *closed);
        let open = self.open.range(start..end);
        open.map(|(_, histogram)| Percentiles::of(histogram))
            .chain(closed)
            .reduce(Percentiles::worst)
    }
}

impl Percentiles {
    fn of(histogram: &Histogram<u64>) -> Self {
        let at = |quantile| histogram.value_at_quantile(quantile) as f64 / 1e3;
        Self {
            p50_us: at(0.5),
            p99_us: at(0.99),
            max_us: at(1.0),
        }
    }

    fn worst(self, other: Self) -> Self {
        Self {
            p50_us: self.p50_us.max(other.p50_us),
            p99_us: self.p99_us.max(other.p99_us),
            max_us: self.max_us.max(other.max_us),
        }
    }
}
