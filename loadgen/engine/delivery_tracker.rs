//! Tracks the messages that came out of one queue. It finds duplicates, wrong order and gaps
//! exactly, in memory that grows with the gaps and not with the messages.
//!
//! A message is **excused** if the broker does not owe it: it was nacked, or an outage left its
//! fate open. It may then be lost, repeated or late without fault.

use std::ops::Range;

use foldhash::HashMap;

use super::payload_header::{PayloadHeader, SeriesId};
use super::range_set::RangeSet;

/// Messages of one series that the broker does not owe. No message is excused twice.
#[derive(Clone)]
pub struct Excuse {
    pub series_id: SeriesId,
    pub numbers: Range<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arrival {
    Owed,
    /// It is new, but was no longer expected.
    Excused,
    Again,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Findings {
    pub duplicated: u64,
    pub out_of_order: u64,
    /// Came again, and the broker said so.
    pub redelivered: u64,
    /// Excused, and came again.
    pub repeated: u64,
    /// Came for the first time after they were excused.
    pub arrived_excused: u64,
}

/// Call `enter` for each delivery, and `excuse` at any time before or after a message arrives.
#[derive(Default)]
pub struct DeliveryTracker {
    series: Vec<SeriesRecord>,
    indexes: HashMap<SeriesId, usize>,
    /// The series of the latest delivery, which is nearly always that of the next.
    latest: usize,
    pub findings: Findings,
}

struct SeriesRecord {
    id: SeriesId,
    seen: RangeSet,
    excused: RangeSet,
    /// One past the last number that each of the queue's consumers got. Order means nothing between
    /// consumers.
    next_by_consumer: Vec<u64>,
}

impl DeliveryTracker {
    /// Records a delivery to the consumer at `place`.
    #[inline(always)]
    pub fn enter(&mut self, header: PayloadHeader, place: usize, redelivered: bool) -> Arrival {
        if self.series.get(self.latest).map(|series| series.id) != Some(header.series_id) {
            self.latest = self.index_of(header.series_id);
        }
        let series = &mut self.series[self.latest];
        let findings = &mut self.findings;
        let is_excused = series.excused.contains(header.number);
        if !series.seen.insert(header.number) {
            if redelivered {
                findings.redelivered += 1;
            } else if is_excused {
                findings.repeated += 1;
            } else {
                findings.duplicated += 1;
            }
            return Arrival::Again;
        }
        if is_excused {
            findings.arrived_excused += 1;
            return Arrival::Excused;
        }
        // A message that another consumer gave back rightly comes after later ones.
        if !redelivered {
            if series.next_by_consumer.len() <= place {
                series.next_by_consumer.resize(place + 1, 0);
            }
            findings.out_of_order += u64::from(header.number < series.next_by_consumer[place]);
            series.next_by_consumer[place] = header.number + 1;
        }
        Arrival::Owed
    }

    /// Returns how many of the messages have not arrived.
    pub fn excuse(&mut self, excuse: Excuse) -> u64 {
        let index = self.index_of(excuse.series_id);
        let series = &mut self.series[index];
        let absent = series.seen.gaps_in(excuse.numbers.clone());
        series.excused.insert_range(excuse.numbers);
        absent.iter().map(|gap| gap.end - gap.start).sum()
    }

    fn index_of(&mut self, id: SeriesId) -> usize {
        *self.indexes.entry(id).or_insert_with(|| {
            self.series.push(SeriesRecord {
                id,
                seen: RangeSet::default(),
                excused: RangeSet::default(),
                next_by_consumer: Vec::new(),
            });
            self.series.len() - 1
        })
    }

    /// How many messages of other runs are missing between the first and the last that came.
    /// Nothing more can be known of those.
    pub fn gaps_outside(&self, run: u32) -> u64 {
        self.series
            .iter()
            .filter(|series| series.id.run() != run)
            .map(|series| series.seen.missing())
            .sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn header(priority: u8, number: u64) -> PayloadHeader {
        PayloadHeader {
            series_id: SeriesId::new(1, 0, priority),
            number,
            due: 0,
        }
    }

    #[test]
    fn order_is_judged_within_one_consumer_and_one_priority() {
        let mut tracker = DeliveryTracker::default();
        for (priority, number, place) in [(0, 1, 1), (0, 0, 0), (5, 0, 1), (0, 3, 1)] {
            let arrival = tracker.enter(header(priority, number), place, false);
            assert_eq!(arrival, Arrival::Owed);
        }
        assert_eq!(tracker.findings, Findings::default());
        assert_eq!(tracker.gaps_outside(2), 1);
        assert_eq!(tracker.enter(header(0, 2), 1, false), Arrival::Owed);
        assert_eq!(tracker.enter(header(0, 2), 0, false), Arrival::Again);
        let expected = Findings {
            out_of_order: 1,
            duplicated: 1,
            ..Findings::default()
        };
        assert_eq!(tracker.findings, expected);
        assert_eq!(tracker.gaps_outside(2), 0);
    }

    #[test]
    fn only_excused_and_redelivered_messages_may_be_late_or_repeated() {
        let mut tracker = DeliveryTracker::default();
        for number in [0, 1, 4] {
            tracker.enter(header(0, number), 0, false);
        }
        let series_id = header(0, 0).series_id;
        let numbers = 1..4;
        assert_eq!(tracker.excuse(Excuse { series_id, numbers }), 2);
        assert_eq!(tracker.enter(header(0, 2), 0, false), Arrival::Excused);
        for (number, redelivered) in [(1, false), (0, true), (4, false)] {
            let arrival = tracker.enter(header(0, number), 0, redelivered);
            assert_eq!(arrival, Arrival::Again);
        }
        let expected = Findings {
            duplicated: 1,
            out_of_order: 0,
            redelivered: 1,
            repeated: 1,
            arrived_excused: 1,
        };
        assert_eq!(tracker.findings, expected);
    }
}
