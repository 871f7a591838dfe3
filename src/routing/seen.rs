//! A set that keeps the order of insertion. It neither hashes nor allocates while it is small, and
//! does not hash while its items come in rising order, as the queues of one fan-out do.

use std::hash::Hash;

use smallvec::SmallVec;

/// This many items are stored inline, and this many that are out of order are found by comparing
/// each.
const SCANNED: usize = 16;

#[derive(Debug)]
pub(crate) struct Seen<T> {
    items: SmallVec<[T; SCANNED]>,
    /// How many of the first items are in rising order. A binary search finds those.
    sorted_count: usize,
    /// Holds the items that come after the sorted and the scanned ones.
    index: Option<foldhash::HashSet<T>>,
}

impl<T> Default for Seen<T> {
    #[inline]
    fn default() -> Self {
        Self {
            items: SmallVec::new(),
            sorted_count: 0,
            index: None,
        }
    }
}

impl<T: Clone + Ord + Hash> Seen<T> {
    /// Adds the item unless it is there, and tells whether it was new.
    #[inline]
    pub(crate) fn insert(&mut self, item: &T) -> bool {
        let is_sorted = self.sorted_count == self.items.len();
        if !is_sorted || self.items.last().is_some_and(|last| item <= last) {
            return self.insert_out_of_order(item);
        }
        self.items.push(item.clone());
        self.sorted_count += 1;
        true
    }

    /// The items, in the order of their first insertion.
    #[inline]
    pub(crate) fn as_slice(&self) -> &[T] {
        &self.items
    }

    /// Empties the list and keeps its memory.
    #[inline]
    pub(crate) fn clear(&mut self) {
        if self.items.len() > self.sorted_count + SCANNED
            && let Some(index) = &mut self.index
        {
            index.clear();
        }
        self.items.clear();
        self.sorted_count = 0;
    }

    fn insert_out_of_order(&mut self, item: &T) -> bool {
        let (sorted, rest) = self.items.split_at(self.sorted_count);
        let scanned = &rest[..rest.len().min(SCANNED)];
        if sorted.binary_search(item).is_ok() || scanned.contains(item) {
            return false;
        }
        if rest.len() >= SCANNED && !self.index.get_or_insert_default().insert(item.clone()) {
            return false;
        }
        self.items.push(item.clone());
        true
    }
}
