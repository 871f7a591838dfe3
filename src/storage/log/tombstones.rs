//! Which of one segment's entries are gone and which have been returned, and which segment holds the note of each.

use std::collections::BTreeMap;

use crate::message::DeliveryState;
use crate::storage::format::notes::Change;
use crate::storage::format::segment::Slot;

/// What one change note is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TombstoneKey {
    DeadWord(u32),
    Returns(u32),
}

/// Where the latest note on a topic is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum TombstoneLocation {
    #[default]
    Nobody,
    /// It waits for a commit.
    Pending,
    Segment(Slot),
}

#[derive(Default)]
pub(crate) struct Tombstones {
    words: Vec<Word>,
    returns: BTreeMap<u32, (DeliveryState, TombstoneLocation)>,
    entry_count: u32,
}

/// Sixty-four neighbouring entries.
#[derive(Clone, Copy, Default)]
struct Word {
    dead: u64,
    /// The entries that share their body with the one before.
    joined: u64,
    holder: TombstoneLocation,
}

impl Tombstones {
    pub(crate) fn entry_count(&self) -> u32 {
        self.entry_count
    }

    /// Adds the entries of one body, and returns the first.
    pub(crate) fn add_entries(&mut self, count: u32) -> u32 {
        let first = self.entry_count;
        self.entry_count += count;
        self.word_mut((self.entry_count - 1) / 64);
        for entry in first + 1..self.entry_count {
            self.words[entry as usize / 64].joined |= 1 << (entry % 64);
        }
        first
    }

    pub(crate) fn is_dead(&self, entry: u32) -> bool {
        self.word(entry).dead & 1 << (entry % 64) != 0
    }

    /// Returns who held a note of the entry's returns.
    pub(crate) fn kill(&mut self, entry: u32) -> TombstoneLocation {
        self.words[entry as usize / 64].dead |= 1 << (entry % 64);
        self.returns
            .remove(&entry)
            .map_or(TombstoneLocation::Nobody, |(_, holder)| holder)
    }

    /// Whether a live entry shares the body of this dead one.
    pub(crate) fn has_live_sibling(&self, entry: u32) -> bool {
        let is_joined = |entry: u32| self.word(entry).joined & 1 << (entry % 64) != 0;
        // A run of dead, joined entries ends at a live sibling or at the edge of the body's entries.
        let run_ends = |entry: u32| !(self.word(entry).dead & self.word(entry).joined);
        let mut after = entry + 1;
        while run_ends(after) >> (after % 64) == 0 {
            after = (after / 64 + 1) * 64;
        }
        if is_joined(after + (run_ends(after) >> (after % 64)).trailing_zeros()) {
            return true;
        }
        let mut before = entry;
        while run_ends(before) << (63 - before % 64) == 0 {
            before = before / 64 * 64 - 1;
        }
        !self.is_dead(before - (run_ends(before) << (63 - before % 64)).leading_zeros())
    }

    pub(crate) fn returns(&self, entry: u32) -> Option<DeliveryState> {
        self.returns.get(&entry).map(|&(returns, _)| returns)
    }

    pub(crate) fn set_returns(&mut self, entry: u32, returns: DeliveryState) {
        self.returns.entry(entry).or_default().0 = returns;
    }

    pub(crate) fn add_dead(&mut self, word: u32, bits: u64) {
        self.word_mut(word).dead |= bits;
    }

    /// `None` if there is no longer anything to say on the topic.
    pub(crate) fn holder_mut(&mut self, topic: TombstoneKey) -> Option<&mut TombstoneLocation> {
        match topic {
            TombstoneKey::DeadWord(word) => self
                .words
                .get_mut(word as usize)
                .map(|word| &mut word.holder),
            TombstoneKey::Returns(entry) => self.returns.get_mut(&entry).map(|(_, holder)| holder),
        }
    }

    /// The topics whose notes are in a segment, with its slot.
    pub(crate) fn held_topics(&self) -> impl Iterator<Item = (TombstoneKey, Slot)> {
        let words = (0..)
            .zip(&self.words)
            .map(|(index, word)| (TombstoneKey::DeadWord(index), word.holder));
        let returns = self
            .returns
            .iter()
            .map(|(&entry, &(_, holder))| (TombstoneKey::Returns(entry), holder));
        words
            .chain(returns)
            .filter_map(|(topic, holder)| match holder {
                TombstoneLocation::Segment(slot) => Some((topic, slot)),
                _ => None,
            })
    }

    pub(crate) fn note(&self, segment: u64, topic: TombstoneKey) -> Change {
        match topic {
            TombstoneKey::DeadWord(word) => Change::Dead {
                segment,
                word,
                bits: self.words[word as usize].dead,
            },
            TombstoneKey::Returns(entry) => Change::Returned {
                segment,
                entry,
                returns: self.returns[&entry].0,
            },
        }
    }

    pub(crate) fn shrink(&mut self) {
        self.words.shrink_to_fit();
    }

    fn word(&self, entry: u32) -> Word {
        self.words
            .get(entry as usize / 64)
            .copied()
            .unwrap_or_default()
    }

    fn word_mut(&mut self, word: u32) -> &mut Word {
        if self.words.len() <= word as usize {
            self.words.resize(word as usize + 1, Word::default());
        }
        &mut self.words[word as usize]
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn body_dies_with_its_last_entry(counts in proptest::collection::vec(prop_oneof![1..4u32, 60..200u32], 1..6), seed: u64) {
            let (mut tombstones, mut entries, mut left) = (Tombstones::default(), Vec::new(), counts.clone());
            for (body, &count) in counts.iter().enumerate() {
                entries.extend((tombstones.add_entries(count)..).take(count as usize).map(|entry| (entry, body)));
            }
            fastrand::Rng::with_seed(seed).shuffle(&mut entries);
            for (entry, body) in entries {
                tombstones.kill(entry);
                left[body] -= 1;
                prop_assert_eq!(tombstones.has_live_sibling(entry), left[body] > 0);
            }
        }
    }
}
