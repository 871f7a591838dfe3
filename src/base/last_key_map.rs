//! A hash map that tries the position of the last key first. A batch names the same channel,
//! consumer or queue many times in a row, and comparing a key costs a fraction of hashing it.

use std::hash::Hash;
use std::ops::{Deref, DerefMut};

type Entries<K, V> = indexmap::IndexMap<K, V, foldhash::fast::RandomState>;

#[derive(Debug)]
pub(crate) struct LastKeyMap<K, V> {
    entries: Entries<K, V>,
    /// The index of the last key. It is only a guess, so a change to `entries` may leave it wrong.
    hint: usize,
}

impl<K, V> Default for LastKeyMap<K, V> {
    fn default() -> Self {
        Self {
            entries: Entries::default(),
            hint: 0,
        }
    }
}

impl<K: Hash + Eq, V> LastKeyMap<K, V> {
    #[inline(always)]
    pub(crate) fn get_mut(&mut self, key: &K) -> Option<&mut V> {
        if !self.is_at(self.hint, key) {
            // A fan-out visits its queues and consumers in the order in which they were added.
            self.hint = if self.is_at(self.hint + 1, key) {
                self.hint + 1
            } else {
                self.entries.get_index_of(key)?
            };
        }
        self.entries
            .get_index_mut(self.hint)
            .map(|(_, value)| value)
    }

    pub(crate) fn remove(&mut self, key: &K) -> Option<V> {
        self.entries.swap_remove(key)
    }

    #[inline(always)]
    fn is_at(&self, index: usize, key: &K) -> bool {
        let entry = self.entries.get_index(index);
        entry.is_some_and(|(found, _)| found == key)
    }
}

impl<K: Hash + Eq, V> Extend<(K, V)> for LastKeyMap<K, V> {
    fn extend<I: IntoIterator<Item = (K, V)>>(&mut self, entries: I) {
        self.entries.extend(entries);
    }
}

impl<K, V> Deref for LastKeyMap<K, V> {
    type Target = Entries<K, V>;

    fn deref(&self) -> &Self::Target {
        &self.entries
    }
}

impl<K, V> DerefMut for LastKeyMap<K, V> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.entries
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hint_that_a_removal_has_outdated_finds_no_wrong_value() {
        let mut map = LastKeyMap::default();
        map.extend([(1, 'a'), (2, 'b'), (3, 'c')]);
        assert_eq!(map.get_mut(&1), Some(&mut 'a'));
        map.remove(&1);
        assert_eq!(map.get_mut(&1), None);
        assert_eq!(map.get_mut(&2), Some(&mut 'b'));
        map.remove(&3);
        assert_eq!(map.get_mut(&2), Some(&mut 'b'));
    }
}
