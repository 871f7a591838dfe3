//! Tracks the messages that came out of one queue. It finds duplicates, wrong order and gaps
//! exactly, in memory that grows with the gaps and not with the messages.

use std::collections::BTreeMap;
use std::ops::Range;

use foldhash::HashMap;

use super::payload_header::{PayloadHeader, SeriesId};

#[derive(Default)]
pub struct DeliveryTracker {
    series: HashMap<SeriesId, SeriesRecord>,
    pub duplicated: u64,
    pub out_of_order: u64,
}

#[derive(Default)]
struct SeriesRecord {
    seen: RangeSet,
    /// One past the last number that each of the queue's consumers got. Order means nothing between
    /// consumers.
    next_by_consumer: Vec<u64>,
}

impl DeliveryTracker {
    /// Records a delivery to the consumer at `position`, and returns whether the message is new.
    #[inline]
    pub fn enter(
        &mut self,
        payload_header: PayloadHeader,
        position: usize,
        redelivered: bool,
    ) -> bool {
        let series = self.series.entry(payload_header.series_id).or_default();
        if !series.seen.insert(payload_header.number) {
            self.duplicated += 1;
            return false;
        }
        // A message that another consumer gave back rightly comes after later ones.
        if !redelivered {
            if series.next_by_consumer.len() <= position {
                series.next_by_consumer.resize(position + 1, 0);
            }
            self.out_of_order +=
                u64::from(payload_header.number < series.next_by_consumer[position]);
            series.next_by_consumer[position] = payload_header.number + 1;
        }
        true
    }

    /// How many messages of other runs are missing between the first and the last that came.
    /// Nothing more can be known of those.
    pub fn gaps_outside(&self, run: u32) -> u64 {
        self.series
            .iter()
            .filter(|(series_id, _)| series_id.run() != run)
            .map(|(_, series)| series.seen.missing())
            .sum()
    }
}

/// A set of numbers, as ranges that do not touch. The highest is kept apart, since nearly every
/// insert extends it.
#[derive(Default)]
struct RangeSet {
    highest: Range<u64>,
    lower: BTreeMap<u64, u64>,
}

impl RangeSet {
    #[inline]
    fn insert(&mut self, number: u64) -> bool {
        if number == self.highest.end {
            self.highest.end += 1;
            return true;
        }
        self.insert_elsewhere(number)
    }

    fn insert_elsewhere(&mut self, number: u64) -> bool {
        if number > self.highest.end {
            if !self.highest.is_empty() {
                self.lower.insert(self.highest.start, self.highest.end);
            }
            self.highest = number..number + 1;
            return true;
        }
        let start = match self.lower.range(..=number).next_back() {
            _ if self.highest.contains(&number) => return false,
            Some((_, &end)) if number < end => return false,
            Some((&start, &end)) if number == end => start,
            _ => number,
        };
        if number + 1 == self.highest.start {
            self.lower.remove(&start);
            self.highest.start = start;
        } else {
            let end = self.lower.remove(&(number + 1)).unwrap_or(number + 1);
            self.lower.insert(start, end);
        }
        true
    }

    fn missing(&self) -> u64 {
        let next_starts = self.lower.keys().skip(1).chain([&self.highest.start]);
        self.lower
            .values()
            .zip(next_starts)
            .map(|(end, next_start)| next_start - end)
            .sum()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn payload_header(priority: u8, number: u64) -> PayloadHeader {
        PayloadHeader {
            series_id: SeriesId::new(1, 0, priority),
            number,
            due: 0,
        }
    }

    #[test]
    fn ranges_agree_with_a_plain_set() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut numbers = RangeSet::default();
            let mut model = BTreeSet::new();
            for number in std::iter::repeat_with(|| random.u64(..40)).take(80) {
                assert_eq!(numbers.insert(number), model.insert(number), "seed {seed}");
                let span = model.last().unwrap() - model.first().unwrap() + 1;
                assert_eq!(numbers.missing(), span - model.len() as u64, "seed {seed}");
            }
        }
    }

    #[test]
    fn order_is_judged_within_one_consumer_and_one_priority() {
        let mut tracker = DeliveryTracker::default();
        for (priority, number, position) in [(0, 1, 1), (0, 0, 0), (5, 0, 1), (0, 3, 1)] {
            assert!(tracker.enter(payload_header(priority, number), position, false));
        }
        assert_eq!((tracker.out_of_order, tracker.gaps_outside(2)), (0, 1));
        assert!(tracker.enter(payload_header(0, 2), 1, false));
        assert!(!tracker.enter(payload_header(0, 2), 0, false));
        assert_eq!(
            (
                tracker.out_of_order,
                tracker.duplicated,
                tracker.gaps_outside(2)
            ),
            (1, 1, 0)
        );
    }
}
