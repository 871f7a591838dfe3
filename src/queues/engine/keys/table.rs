//! A hash table for millions of keys that never stops its shard for long.
//!
//! A plain table moves all its entries when it grows. This one is split into parts once it is large,
//! and each part grows and shrinks alone. It offers no iteration, since its order is random and must
//! never decide the order of effects.

use std::hash::{BuildHasher, Hash};
use std::mem;

use foldhash::fast::RandomState;
use hashbrown::HashTable;

const MAX_UNSPLIT_LEN: usize = 2048;
const PART_COUNT: usize = 256;
/// A part with no more room than this is not worth shrinking.
const MIN_CAPACITY: usize = 16;

/// An entry need not hold its key. So each method that may move entries is given `key_of`, which
/// must know the key of every entry in the table.
#[derive(Debug)]
pub(super) struct KeyTable<T> {
    /// One, or [`PART_COUNT`].
    parts: Vec<HashTable<T>>,
    /// Its random seed keeps clients from choosing keys that collide.
    hasher: RandomState,
    len: usize,
}

impl<T> Default for KeyTable<T> {
    fn default() -> Self {
        Self {
            parts: vec![HashTable::new()],
            hasher: RandomState::default(),
            len: 0,
        }
    }
}

impl<T> KeyTable<T> {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// `matches` is shown the entries that may have this key.
    pub(super) fn find(&self, key: impl Hash, matches: impl FnMut(&T) -> bool) -> Option<&T> {
        let hash = self.hasher.hash_one(key);
        self.parts[self.part_of(hash)].find(hash, matches)
    }

    pub(super) fn find_mut(
        &mut self,
        key: impl Hash,
        matches: impl FnMut(&T) -> bool,
    ) -> Option<&mut T> {
        let hash = self.hasher.hash_one(key);
        let part = self.part_of(hash);
        self.parts[part].find_mut(hash, matches)
    }

    /// The table must not have the key yet.
    pub(super) fn insert<K: Hash>(&mut self, key: K, entry: T, key_of: impl Fn(&T) -> K) {
        if self.len == MAX_UNSPLIT_LEN && self.parts.len() == 1 {
            let new_parts = (0..PART_COUNT).map(|_| HashTable::new()).collect();
            for entry in mem::replace(&mut self.parts, new_parts)
                .into_iter()
                .flatten()
            {
                self.place(key_of(&entry), entry, &key_of);
            }
        }
        self.place(key, entry, &key_of);
        self.len += 1;
    }

    pub(super) fn remove<K: Hash>(
        &mut self,
        key: K,
        matches: impl FnMut(&T) -> bool,
        key_of: impl Fn(&T) -> K,
    ) -> Option<T> {
        let hash = self.hasher.hash_one(key);
        let part = self.part_of(hash);
        let part = &mut self.parts[part];
        let (entry, _) = part.find_entry(hash, matches).ok()?.remove();
        self.len -= 1;
        if part.num_buckets() > MIN_CAPACITY.max(5 * part.len()) {
            let hash_of = |entry: &T| self.hasher.hash_one(key_of(entry));
            part.shrink_to(part.len() + part.len() / 4, hash_of);
        }
        if self.len == 0 && self.parts.len() > 1 {
            self.parts = vec![HashTable::new()];
        }
        Some(entry)
    }

    #[cfg(test)]
    pub(super) fn heap_bytes(&self) -> usize {
        self.parts.iter().map(HashTable::allocation_size).sum()
    }

    fn place<K: Hash>(&mut self, key: K, entry: T, key_of: &impl Fn(&T) -> K) {
        let hash = self.hasher.hash_one(key);
        let part = self.part_of(hash);
        self.parts[part].insert_unique(hash, entry, |entry| self.hasher.hash_one(key_of(entry)));
    }

    /// A part itself uses the lowest bits of a hash and the highest seven.
    fn part_of(&self, hash: u64) -> usize {
        (hash >> 40) as usize & (self.parts.len() - 1)
    }
}
