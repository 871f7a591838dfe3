//! An hour of readings, from which the API gives the samples of a count. It is kept for every vhost
//! and for a bounded number of queues and exchanges, and grows only while they change.

use std::collections::VecDeque;
use std::time::Duration;

use foldhash::HashMap;

use super::{Key, Reading};
use crate::base::Timestamp;

const RETENTION: Duration = Duration::from_hours(1);
/// The readings of this last stretch are [`FINE_STEP`] apart, and older ones [`COARSE_STEP`].
const FINE_SPAN: Duration = Duration::from_mins(5);
const FINE_STEP: Duration = Duration::from_secs(2);
const COARSE_STEP: Duration = Duration::from_mins(1);
const MAX_SERIES: usize = 500;

pub(super) struct History {
    /// Every object without a series has stood still since then.
    known_since: Timestamp,
    /// Each reading holds until the next. None is empty.
    series: HashMap<Key, VecDeque<(Timestamp, Reading)>>,
}

impl History {
    pub(super) fn new(now: Timestamp) -> Self {
        Self {
            known_since: now,
            series: HashMap::default(),
        }
    }

    /// Takes the new reading of an object that has changed since it read `before`.
    pub(super) fn record(&mut self, key: Key, before: Reading, reading: Reading, now: Timestamp) {
        let has_room = self.series.len() < MAX_SERIES || matches!(key, Key::Vhost(_));
        if !has_room && !self.series.contains_key(&key) {
            self.known_since = now;
            return;
        }
        let start = || [(self.known_since, before)].into();
        let series = self.series.entry(key).or_insert_with(start);
        series.push_back((now, reading));
        thin(series, now);
    }

    /// Forgets the objects that no longer exist, or that have stood still for the whole hour.
    pub(super) fn retain(&mut self, exists: impl Fn(&Key) -> bool, now: Timestamp) {
        let is_recent = |(at, _): &(Timestamp, Reading)| now.since(*at) < RETENTION;
        self.series
            .retain(|key, series| exists(key) && series.back().is_some_and(is_recent));
        let oldest_kept = Timestamp(now.0.saturating_sub(RETENTION.as_millis() as u64));
        self.known_since = self.known_since.max(oldest_kept);
    }

    /// What an object read at an earlier time, if that is known. `latest` is its last sample.
    pub(super) fn reading_at(&self, key: Key, latest: Reading, at: Timestamp) -> Option<Reading> {
        let Some(series) = self.series.get(&key) else {
            return (at >= self.known_since).then_some(latest);
        };
        let count = series.partition_point(|(time, _)| *time <= at);
        Some(series[count.checked_sub(1)?].1)
    }
}

/// Drops each reading that a later one of the same step replaces.
fn thin(series: &mut VecDeque<(Timestamp, Reading)>, now: Timestamp) {
    let step_of = |at: Timestamp| match now.since(at) {
        age if age > RETENTION => None,
        age if age > FINE_SPAN => Some(at.0 / COARSE_STEP.as_millis() as u64),
        _ => Some(at.0 / FINE_STEP.as_millis() as u64),
    };
    // The first reading says since when the object is known, so it stays until it is too old.
    while series.get(1).is_some_and(|(at, _)| step_of(*at).is_none()) {
        series.pop_front();
    }
    for index in (1..series.len() - 1).rev() {
        if step_of(series[index].0) == step_of(series[index + 1].0) {
            series.remove(index);
        }
    }
}
