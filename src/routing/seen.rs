//! An ordered set that neither hashes nor allocates while it is small, and inserts in constant time
//! when it is large.

use std::hash::Hash;

use smallvec::SmallVec;

/// The first this many items are stored inline, and found by comparing each.
const SCANNED: usize = 16;

#[derive(Debug)]
pub(crate) struct Seen<T> {
    items: SmallVec<[T; SCANNED]>,
    /// Holds the items after the first `SCANNED`.
    index: Option<foldhash::HashSet<T>>,
}

impl<T> Default for Seen<T> {
    fn default() -> Self {
        Self {
            items: SmallVec::new(),
            index: None,
        }
    }
}

impl<T: Clone + Eq + Hash> Seen<T> {
    /// Adds the item unless it is there, and tells whether it was new.
    #[inline]
    pub(crate) fn insert(&mut self, item: &T) -> bool {
        if self.items.iter().take(SCANNED).any(|known| known == item) {
            return false;
        }
        if self.items.len() >= SCANNED && !self.index.get_or_insert_default().insert(item.clone()) {
            return false;
        }
        self.items.push(item.clone());
        true
    }

    /// The items, in the order of their first insertion.
    pub(crate) fn as_slice(&self) -> &[T] {
        &self.items
    }

    /// Empties the list and keeps its memory.
    #[inline]
    pub(crate) fn clear(&mut self) {
        if self.items.len() > SCANNED
            && let Some(index) = &mut self.index
        {
            index.clear();
        }
        self.items.clear();
    }
}
