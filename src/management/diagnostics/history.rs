//! An hour of traffic and depth, for charts. A series has a bounded number of points, and gains
//! none while nothing changes. Every vhost that is used has one, and so does a bounded number of
//! queues.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use crate::base::{Counter, LocalCounters, Name, QueueId, SharedCounters, Timestamp};
use crate::catalog::{Catalog, QueueDef, Vhost};
use crate::management::rates::Reading;

const RETENTION: Duration = Duration::from_hours(1);
/// This many of a series' newest points are all kept. Older ones are thinned to [`COARSE_STEP`].
const FINE_COUNT: usize = 126;
const COARSE_STEP: Duration = Duration::from_secs(30);
const MAX_QUEUES: usize = 500;

/// The totals and depths of a queue or a vhost at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Point {
    pub(crate) at: Timestamp,
    pub(crate) published: u64,
    pub(crate) delivered: u64,
    pub(crate) acked: u64,
    pub(crate) confirmed: u64,
    pub(crate) ready: u64,
    pub(crate) unacked: u64,
}

/// What a chart is drawn from: at least one point, in the order of time. Values between two points
/// are interpolated.
pub(crate) struct Trace(Vec<Point>);

#[derive(Default)]
pub(super) struct History {
    /// When the last whole sample was taken.
    sampled_at: Option<Timestamp>,
    vhosts: HashMap<Name, VhostSeries>,
    queues: HashMap<QueueId, Series>,
}

struct VhostSeries {
    /// These tell the vhost from an earlier one of the same name.
    counters: Arc<SharedCounters>,
    series: Series,
}

struct Series {
    /// The thinned points, which all come before `fine`.
    coarse: VecDeque<Point>,
    /// Never empty.
    fine: VecDeque<Point>,
    /// When the series last changed or was read.
    used_at: Timestamp,
}

impl Point {
    pub(super) fn of_traffic(counters: &LocalCounters, at: Timestamp) -> Self {
        let deliveries = [
            Counter::Delivered,
            Counter::DeliveredNoAck,
            Counter::Got,
            Counter::GotNoAck,
        ];
        Self {
            at,
            published: counters.get(Counter::Published),
            delivered: deliveries.map(|counter| counters.get(counter)).iter().sum(),
            acked: counters.get(Counter::Acked),
            confirmed: counters.get(Counter::Confirmed),
            ..Self::default()
        }
    }

    pub(super) fn of_queue(queue: &QueueDef, at: Timestamp) -> Self {
        Self::of_reading(Reading::of_queue(queue), at)
    }

    fn of_reading(reading: Reading, at: Timestamp) -> Self {
        Self {
            ready: reading.ready,
            unacked: reading.unacked,
            ..Self::of_traffic(&reading.counters, at)
        }
    }

    fn zero(at: Timestamp) -> Self {
        Self::default().at_time(at)
    }

    fn at_time(self, at: Timestamp) -> Self {
        Self { at, ..self }
    }
}

impl Trace {
    pub(crate) fn starts_at(&self) -> Timestamp {
        self.0[0].at
    }

    /// Outside the trace, the value is that of its nearest end.
    pub(crate) fn value_at(&self, at: Timestamp, read: fn(&Point) -> u64) -> f64 {
        let value = |point: &Point| read(point) as f64;
        let next_index = self.0.partition_point(|point| point.at <= at);
        if next_index == 0 {
            return value(&self.0[0]);
        }
        let before = &self.0[next_index - 1];
        let Some(after) = self.0.get(next_index) else {
            return value(before);
        };
        let fraction = at
            .since(before.at)
            .div_duration_f64(after.at.since(before.at));
        value(before) + fraction * (value(after) - value(before))
    }
}

impl History {
    pub(crate) fn record_vhost(&mut self, vhost: &Vhost, point: Point) {
        let zero = Point::zero(point.at);
        if let Some(known) = self.vhosts.get_mut(&vhost.name)
            && known.is_of(vhost)
        {
            known.series.record(point, self.sampled_at);
        } else if point != zero {
            let started = VhostSeries {
                counters: vhost.metrics.clone(),
                series: self.start_series(zero, point),
            };
            self.vhosts.insert(vhost.name.clone(), started);
        }
    }

    /// For a queue that has changed. `before` is how it was at the last sample.
    pub(crate) fn record_queue(&mut self, id: QueueId, before: Point, point: Point) {
        if let Some(series) = self.queues.get_mut(&id) {
            series.record(point, self.sampled_at);
        } else if self.queues.len() < MAX_QUEUES {
            self.queues.insert(id, self.start_series(before, point));
        }
    }

    /// Ends a sample, and forgets deleted vhosts and the queues whose series have been unused for
    /// long.
    pub(crate) fn finish_sample(&mut self, catalog: &Catalog, now: Timestamp) {
        self.sampled_at = Some(now);
        self.queues
            .retain(|_, series| now.since(series.used_at) < RETENTION);
        self.vhosts
            .retain(|name, known| catalog.vhost(name).is_some_and(|vhost| known.is_of(vhost)));
    }

    /// `None` if the vhost has never been used.
    pub(crate) fn of_vhost(&self, vhost: &Vhost, now: Timestamp) -> Option<Trace> {
        let point = Point::of_reading(Reading::of_vhost(vhost), now);
        if let Some(known) = self.vhosts.get(&vhost.name)
            && known.is_of(vhost)
        {
            return Some(known.series.trace(self.sampled_at, point));
        }
        let zero = Point::zero(now);
        if point == zero {
            return None;
        }
        Some(self.start_series(zero, point).trace(None, point))
    }

    /// Starts a series if the queue has none, if need be in place of the least recently used.
    pub(crate) fn of_queue(&mut self, queue: &QueueDef, now: Timestamp) -> Trace {
        let id = queue.queue.id;
        let point = Point::of_queue(queue, now);
        if self.queues.len() >= MAX_QUEUES
            && !self.queues.contains_key(&id)
            && let Some((&stalest, _)) = self.queues.iter().min_by_key(|(_, series)| series.used_at)
        {
            self.queues.remove(&stalest);
        }
        let series = self.queues.entry(id).or_insert_with(|| Series::new(point));
        series.used_at = now;
        series.trace(self.sampled_at, point)
    }

    /// A series that goes from `before`, at the last sample, to `point`. What the very first sample
    /// finds was recovered from disk, so it is not shown as a rise.
    fn start_series(&self, before: Point, point: Point) -> Series {
        let first = match self.sampled_at {
            Some(at) => before.at_time(at),
            None => point,
        };
        let mut series = Series::new(first);
        series.record(point, None);
        series
    }
}

impl VhostSeries {
    fn is_of(&self, vhost: &Vhost) -> bool {
        Arc::ptr_eq(&self.counters, &vhost.metrics)
    }
}

impl Series {
    fn new(first: Point) -> Self {
        Self {
            coarse: VecDeque::new(),
            fine: [first].into(),
            used_at: first.at,
        }
    }

    fn last(&self) -> Point {
        self.fine[self.fine.len() - 1]
    }

    /// Adds `point` if its values differ from the last point's. `unchanged_until` is the latest
    /// time at which the old values were seen. They are repeated there, or a pause would be drawn
    /// as a slope.
    fn record(&mut self, point: Point, unchanged_until: Option<Timestamp>) {
        let last = self.last();
        if last.at_time(point.at) == point {
            return;
        }
        if let Some(at) = unchanged_until {
            self.push(last.at_time(at));
        }
        self.push(point);
        self.used_at = point.at;
    }

    fn push(&mut self, point: Point) {
        // The time may be that of the last point, or earlier if the clock was set back.
        if point.at <= self.last().at {
            return;
        }
        self.fine.push_back(point);
        if self.fine.len() > FINE_COUNT {
            self.thin_oldest_fine_point();
        }
        // One point from before the hour stays, to interpolate its start.
        while let Some(second) = self.coarse.get(1)
            && point.at.since(second.at) > RETENTION
        {
            self.coarse.pop_front();
        }
    }

    /// Keeps the point only if it is a coarse step after the last one kept, or comes before a
    /// pause.
    fn thin_oldest_fine_point(&mut self) {
        let oldest = self.fine.pop_front().expect("a series is never empty");
        let is_far =
            |other: &Point| other.at.0.abs_diff(oldest.at.0) >= COARSE_STEP.as_millis() as u64;
        let is_due = self.coarse.back().is_none_or(is_far);
        let precedes_pause = is_far(&self.fine[0]);
        if is_due || precedes_pause {
            self.coarse.push_back(oldest);
        }
    }

    /// The stored points, continued to `present`. `unchanged_until` is as for
    /// [`record`](Self::record).
    fn trace(&self, unchanged_until: Option<Timestamp>, present: Point) -> Trace {
        let mut points: Vec<_> = self.coarse.iter().chain(&self.fine).copied().collect();
        let mut last = self.last();
        if let Some(at) = unchanged_until
            && at > last.at
        {
            last.at = at;
            points.push(last);
        }
        if present.at > last.at {
            points.push(present);
        }
        Trace(points)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn depth(at_seconds: u64, ready: u64) -> Point {
        Point {
            at: Timestamp(at_seconds * 1000),
            ready,
            ..Point::default()
        }
    }

    #[test]
    fn a_busy_day_keeps_an_hour_in_bounded_room() {
        let mut series = Series::new(depth(0, 0));
        for second in 1..=86_400 {
            series.record(depth(second, second), Some(Timestamp((second - 1) * 1000)));
        }
        let trace = series.trace(None, depth(86_400, 86_400));
        assert!(trace.0.len() < 250, "{} points", trace.0.len());
        assert_eq!(
            trace.value_at(Timestamp(82_800_000), |point| point.ready),
            82_800.0
        );
    }

    #[test]
    fn a_pause_costs_nothing_and_stays_flat() {
        let mut series = Series::new(depth(0, 7));
        for second in 1..=100 {
            series.record(depth(second, 7), Some(Timestamp((second - 1) * 1000)));
        }
        series.record(depth(101, 9), Some(Timestamp(100_000)));
        let trace = series.trace(Some(Timestamp(200_000)), depth(202, 1));
        assert_eq!(series.fine.len(), 3);
        let seen = [99_000, 100_500, 200_000, 201_000]
            .map(|at| trace.value_at(Timestamp(at), |point| point.ready));
        assert_eq!(seen, [7.0, 8.0, 9.0, 5.0]);
    }
}
