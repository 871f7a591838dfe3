//! A set of numbers, in memory that grows with its gaps and not with its members.

use std::collections::BTreeMap;
use std::ops::Range;

/// Ranges that do not touch. The highest is kept apart, since nearly every insert extends it.
#[derive(Default)]
pub struct RangeSet {
    highest: Range<u64>,
    lower: BTreeMap<u64, u64>,
}

impl RangeSet {
    #[inline]
    pub fn contains(&self, number: u64) -> bool {
        number < self.highest.end && (number >= self.highest.start || self.lower_contains(number))
    }

    fn lower_contains(&self, number: u64) -> bool {
        let below = self.lower.range(..=number).next_back();
        below.is_some_and(|(_, &end)| number < end)
    }

    /// Returns whether the number is new.
    #[inline]
    pub fn insert(&mut self, number: u64) -> bool {
        if number == self.highest.end {
            self.highest.end += 1;
        } else if self.contains(number) {
            return false;
        } else {
            self.insert_range(number..number + 1);
        }
        true
    }

    pub fn insert_range(&mut self, range: Range<u64>) {
        let Range { mut start, mut end } = range;
        if start >= end {
            return;
        }
        if start > self.highest.end {
            if !self.highest.is_empty() {
                self.lower.insert(self.highest.start, self.highest.end);
            }
            self.highest = range;
            return;
        }
        while let Some((&other_start, &other_end)) = self.lower.range(..=end).next_back()
            && other_end >= start
        {
            self.lower.remove(&other_start);
            start = start.min(other_start);
            end = end.max(other_end);
        }
        if end >= self.highest.start {
            self.highest = start.min(self.highest.start)..end.max(self.highest.end);
        } else {
            self.lower.insert(start, end);
        }
    }

    /// The parts of `range` that are not in the set, in order.
    pub fn gaps_in(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let first = self.lower.range(..=range.start).next_back();
        let lower = self.lower.range(first.map_or(0, |(&start, _)| start)..);
        let members = lower
            .map(|(&start, &end)| start..end)
            .chain([self.highest.clone(), u64::MAX..u64::MAX]);
        let mut gaps = Vec::new();
        let mut from = range.start;
        for member in members {
            if from >= range.end {
                break;
            }
            if from < member.start {
                gaps.push(from..member.start.min(range.end));
            }
            from = from.max(member.end);
        }
        gaps
    }

    /// How many numbers are absent between the lowest and the highest.
    pub fn missing(&self) -> u64 {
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

    #[test]
    fn ranges_agree_with_a_plain_set() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut numbers = RangeSet::default();
            let mut model = BTreeSet::new();
            for _ in 0..80 {
                let number = random.u64(..60);
                let range = number..number + random.u64(1..9);
                let gaps = numbers.gaps_in(range.clone()).into_iter().flatten();
                let absent = range.clone().filter(|number| !model.contains(number));
                assert!(gaps.eq(absent), "seed {seed}");
                if random.u8(..6) == 0 {
                    numbers.insert_range(range.clone());
                    model.extend(range);
                } else {
                    assert_eq!(numbers.insert(number), model.insert(number), "seed {seed}");
                }
                let span = model.last().unwrap() - model.first().unwrap() + 1;
                assert_eq!(numbers.missing(), span - model.len() as u64, "seed {seed}");
            }
        }
    }
}
