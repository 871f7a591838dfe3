//! The delivery states of one segment's live entries.
//!
//! The entries of one word that have the same state form a *group*, which takes one change record.
//! So a mass requeue costs a few bits for each message, even if its entries are not consecutive.

use std::collections::BTreeMap;
use std::ops::Range;

use super::change_key::{ChangeKey, ChangeLocation};
use super::words::EntryBits;
use crate::message::DeliveryState;

const WORDS_PER_PAGE: u32 = 16;

#[derive(Default)]
pub(in crate::storage::log) struct DeliveryStates {
    /// No page is empty, and each is sorted by word.
    pages: BTreeMap<u32, Vec<Group>>,
}

/// No group is empty, and no entry is in two.
pub(super) struct Group {
    word: u32,
    pub(super) bits: u64,
    state: DeliveryState,
    pub(super) location: ChangeLocation,
}

impl DeliveryStates {
    #[inline]
    pub(in crate::storage::log) fn is_empty(&self) -> bool {
        self.pages.is_empty()
    }

    pub(in crate::storage::log) fn get(&self, entry: u32) -> Option<DeliveryState> {
        let EntryBits { word, bits } = EntryBits::of_entry(entry);
        let mut groups = self.groups_of(word).iter();
        Some(groups.find(|group| group.bits & bits != 0)?.state)
    }

    /// The entries of `word` that have `state`, or that have none.
    pub(super) fn bits_with(&self, word: u32, state: Option<DeliveryState>) -> u64 {
        let mut groups = self.groups_of(word).iter();
        match state {
            Some(state) => groups
                .find(|group| group.state == state)
                .map_or(0, |group| group.bits),
            None => groups.fold(u64::MAX, |bits, group| bits & !group.bits),
        }
    }

    /// The key of a record about `word` that waits for a commit.
    pub(super) fn first_pending(&self, word: u32) -> Option<ChangeKey> {
        let mut groups = self.groups_of(word).iter();
        let pending = groups.find(|group| group.location == ChangeLocation::PENDING);
        pending.map(Group::key)
    }

    pub(super) fn group_mut(&mut self, word: u32, state: DeliveryState) -> Option<&mut Group> {
        let page = self.pages.get_mut(&(word / WORDS_PER_PAGE))?;
        let range = range_of(page, word);
        page[range].iter_mut().find(|group| group.state == state)
    }

    /// Gives a state to entries that have none.
    pub(super) fn insert(&mut self, entries: EntryBits, state: DeliveryState) {
        let EntryBits { word, bits } = entries;
        debug_assert!(bits != 0);
        if let Some(group) = self.group_mut(word, state) {
            group.bits |= bits;
            return;
        }
        let page = self.pages.entry(word / WORDS_PER_PAGE).or_default();
        let group = Group {
            word,
            bits,
            state,
            location: ChangeLocation::NOWHERE,
        };
        page.insert(range_of(page, word).end, group);
    }

    /// Takes the states of some entries away. Returns where the records of the groups that this
    /// empties are.
    pub(super) fn remove(&mut self, entries: EntryBits) -> Vec<ChangeLocation> {
        let page_number = entries.word / WORDS_PER_PAGE;
        let Some(page) = self.pages.get_mut(&page_number) else {
            return Vec::new();
        };
        let emptied = page.extract_if(range_of(page, entries.word), |group| {
            group.bits &= !entries.bits;
            group.bits == 0
        });
        let locations = emptied.map(|group| group.location).collect();
        if page.is_empty() {
            self.pages.remove(&page_number);
        }
        locations
    }

    /// Each key with the location of its latest record.
    pub(super) fn records(&self) -> impl Iterator<Item = (ChangeKey, ChangeLocation)> {
        let groups = self.pages.values().flatten();
        groups.map(|group| (group.key(), group.location))
    }

    fn groups_of(&self, word: u32) -> &[Group] {
        match self.pages.get(&(word / WORDS_PER_PAGE)) {
            Some(page) => &page[range_of(page, word)],
            None => &[],
        }
    }
}

impl Group {
    fn key(&self) -> ChangeKey {
        ChangeKey::DeliveryStates {
            word: self.word,
            state: self.state,
        }
    }
}

/// Where in a page the groups of `word` are, or would be.
fn range_of(page: &[Group], word: u32) -> Range<usize> {
    let start = page.partition_point(|group| group.word < word);
    let count = page[start..].partition_point(|group| group.word == word);
    start..start + count
}
