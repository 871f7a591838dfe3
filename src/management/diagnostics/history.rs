//! An hour of traffic and depth, for charts. A series has a bounded number of points, and gains none while nothing
//! changes. Every vhost that is used has one, and so does a bounded number of queues.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use foldhash::HashMap;

use crate::base::{Counter, LocalCounters, Name, QueueId, SharedCounters, Timestamp};
use crate::catalog::{Catalog, QueueDef, Vhost};
use crate::management::rates::Reading;

const KEPT: Duration = Duration::from_hours(1);
/// The newest points are all kept. Before them, points are thinned to `COARSE_STEP`.
const FINE_COUNT: usize = 126;
const COARSE_STEP: Duration = Duration::from_secs(30);
const MAX_QUEUES: usize = 500;

/// The totals and depths of something at one moment.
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

/// Points in the order of time, at least one. Between two, a value changed evenly.
pub(crate) struct Trace(Vec<Point>);

#[derive(Default)]
pub(super) struct History {
    /// When the last whole sample was taken.
    sampled_at: Option<Timestamp>,
    /// The meters tell a vhost from an earlier one of its name.
    vhosts: HashMap<Name, (Arc<SharedCounters>, Series)>,
    queues: HashMap<QueueId, Series>,
}

struct Series {
    coarse: VecDeque<Point>,
    /// Never empty.
    fine: VecDeque<Point>,
    /// When it last changed or was looked at.
    used_at: Timestamp,
}

impl Point {
    pub(super) fn of_traffic(tally: &LocalCounters, at: Timestamp) -> Self {
        let deliveries = [
            Counter::Delivered,
            Counter::DeliveredNoAck,
            Counter::Got,
            Counter::GotNoAck,
        ];
        Self {
            at,
            published: tally.get(Counter::Published),
            delivered: deliveries.map(|counter| tally.get(counter)).iter().sum(),
            acked: tally.get(Counter::Acked),
            confirmed: tally.get(Counter::Confirmed),
            ..Self::default()
        }
    }

    pub(super) fn of_queue(queue: &QueueDef, at: Timestamp) -> Self {
        Self::of_reading(Reading::of_queue(queue), at)
    }

    fn of_reading(
        Reading {
            tally,
            ready,
            unacked,
            ..
        }: Reading,
        at: Timestamp,
    ) -> Self {
        Self {
            ready,
            unacked,
            ..Self::of_traffic(&tally, at)
        }
    }

    fn moved_to(self, at: Timestamp) -> Self {
        Self { at, ..self }
    }
}

impl Trace {
    pub(crate) fn starts_at(&self) -> Timestamp {
        self.0[0].at
    }

    pub(crate) fn value_at(&self, at: Timestamp, read: fn(&Point) -> u64) -> f64 {
        let index = self.0.partition_point(|point| point.at <= at);
        let before = &self.0[index.saturating_sub(1)];
        let Some(after) = self.0.get(index).filter(|_| index > 0) else {
            return read(before) as f64;
        };
        let share = at
            .since(before.at)
            .div_duration_f64(after.at.since(before.at));
        read(before) as f64 + share * (read(after) as f64 - read(before) as f64)
    }
}

impl History {
    pub(crate) fn note_vhost(&mut self, vhost: &Vhost, point: Point) {
        let zero = Point::default().moved_to(point.at);
        match self
            .vhosts
            .get_mut(&vhost.name)
            .filter(|(metrics, _)| Arc::ptr_eq(metrics, &vhost.metrics))
        {
            Some((_, series)) => series.record(point, self.sampled_at),
            None if point == zero => {}
            None => {
                _ = self.vhosts.insert(
                    vhost.name.clone(),
                    (vhost.metrics.clone(), self.series_from(zero, point)),
                )
            }
        }
    }

    /// For a queue that has changed. `before` is how it was at the last sample.
    pub(crate) fn note_queue(&mut self, id: QueueId, before: Point, point: Point) {
        if let Some(series) = self.queues.get_mut(&id) {
            series.record(point, self.sampled_at);
        } else if self.queues.len() < MAX_QUEUES {
            self.queues.insert(id, self.series_from(before, point));
        }
    }

    pub(crate) fn finish(&mut self, catalog: &Catalog, now: Timestamp) {
        self.sampled_at = Some(now);
        self.queues
            .retain(|_, series| now.since(series.used_at) < KEPT);
        self.vhosts.retain(|name, (metrics, _)| {
            catalog
                .vhost(name)
                .is_some_and(|vhost| Arc::ptr_eq(metrics, &vhost.metrics))
        });
    }

    /// `None` if it has never been used.
    pub(crate) fn of_vhost(&self, vhost: &Vhost, now: Timestamp) -> Option<Trace> {
        let (point, zero) = (
            Point::of_reading(Reading::of_vhost(vhost), now),
            Point::default().moved_to(now),
        );
        match self
            .vhosts
            .get(&vhost.name)
            .filter(|(metrics, _)| Arc::ptr_eq(metrics, &vhost.metrics))
        {
            Some((_, series)) => Some(series.trace(self.sampled_at, point)),
            None => (point != zero).then(|| self.series_from(zero, point).trace(None, point)),
        }
    }

    pub(crate) fn of_queue(&mut self, queue: &QueueDef, now: Timestamp) -> Trace {
        let (id, point) = (queue.queue.id, Point::of_queue(queue, now));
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

    /// What was there at the very first sample was recovered, and did not rise from anything.
    fn series_from(&self, before: Point, point: Point) -> Series {
        let mut series = Series::new(self.sampled_at.map_or(point, |at| before.moved_to(at)));
        series.record(point, None);
        series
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

    /// `unchanged_until` is when it was last seen to be as its last point says.
    fn record(&mut self, point: Point, unchanged_until: Option<Timestamp>) {
        let last = self.last();
        if last.moved_to(point.at) != point {
            unchanged_until
                .into_iter()
                .for_each(|at| self.push(last.moved_to(at)));
            self.push(point);
            self.used_at = point.at;
        }
    }

    fn push(&mut self, point: Point) {
        if point.at <= self.last().at {
            return;
        }
        self.fine.push_back(point);
        if self.fine.len() > FINE_COUNT
            && let Some(old) = self.fine.pop_front()
        {
            // The point before a pause stays too, or the pause would become a slope.
            let is_spaced =
                |other: &Point| other.at.0.abs_diff(old.at.0) >= COARSE_STEP.as_millis() as u64;
            if self.coarse.back().is_none_or(is_spaced) || is_spaced(&self.fine[0]) {
                self.coarse.push_back(old);
            }
        }
        while self
            .coarse
            .get(1)
            .is_some_and(|second| point.at.since(second.at) > KEPT)
        {
            self.coarse.pop_front();
        }
    }

    fn trace(&self, unchanged_until: Option<Timestamp>, now: Point) -> Trace {
        let mut points: Vec<_> = self.coarse.iter().chain(&self.fine).copied().collect();
        for point in unchanged_until
            .map(|at| self.last().moved_to(at))
            .into_iter()
            .chain([now])
        {
            if points.last().is_some_and(|last| last.at < point.at) {
                points.push(point);
            }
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
        (1..=86_400).for_each(|second| {
            series.record(depth(second, second), Some(Timestamp((second - 1) * 1000)))
        });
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
        (1..=100).for_each(|second| {
            series.record(depth(second, 7), Some(Timestamp((second - 1) * 1000)))
        });
        series.record(depth(101, 9), Some(Timestamp(100_000)));
        let trace = series.trace(Some(Timestamp(200_000)), depth(202, 1));
        assert_eq!(series.fine.len(), 3);
        let seen = [99_000, 100_500, 200_000, 201_000]
            .map(|at| trace.value_at(Timestamp(at), |point| point.ready));
        assert_eq!(seen, [7.0, 8.0, 9.0, 5.0]);
    }
}
