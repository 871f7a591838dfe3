//! A list without repeats that costs next to nothing while it is short, and stays linear when it is long.

use std::hash::Hash;

use smallvec::SmallVec;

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
        let is_new = !self.items.iter().take(SCANNED).any(|known| known == item)
            && (self.items.len() < SCANNED
                || self.index.get_or_insert_default().insert(item.clone()));
        if is_new {
            self.items.push(item.clone());
        }
        is_new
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
