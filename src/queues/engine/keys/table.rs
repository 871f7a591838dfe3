//! A hash table for millions of keys. It differs from the standard one in three ways:
//!
//! - It is split into parts once it is large, and each part grows and shrinks alone. So it never stops
//!   its shard for long.
//! - A slot has its hash beside its entry. A look-up then reads one line of memory, which matters since
//!   nearly every one misses the CPU's cache. An entry need not hold its key.
//! - It offers no iteration, since its order is random and must never decide the order of effects.

use std::hash::{BuildHasher, Hash};
use std::hint::black_box;
use std::mem;

use foldhash::fast::RandomState;

/// A table that is not split never shrinks, since a busy queue fills and empties it all the time.
const MAX_UNSPLIT_LEN: usize = 4096;
const PART_BITS: u32 = 8;
const MIN_SLOT_COUNT: usize = 8;
/// A part is resized to this load, in percent, when it would leave the range below.
const RESIZED_LOAD: usize = 55;
const MAX_LOAD: usize = 76;
const MIN_LOAD: usize = 25;

#[derive(Debug)]
pub(super) struct KeyTable<T> {
    /// One, or one for each value of the highest [`PART_BITS`] of a hash.
    parts: Vec<Part<T>>,
    /// Its random seed keeps clients from choosing keys that collide.
    hasher: RandomState,
    len: usize,
}

/// Linear probing, without tombstones. It always has an empty slot, unless it has none at all.
#[derive(Debug, Default)]
struct Part<T> {
    slots: Vec<Slot<T>>,
    len: usize,
}

#[derive(Clone, Copy, Debug, Default)]
struct Slot<T> {
    /// 0 if the slot is empty.
    hash: u32,
    entry: T,
}

impl<T: Default> Default for KeyTable<T> {
    fn default() -> Self {
        Self {
            parts: vec![Part::default()],
            hasher: RandomState::default(),
            len: 0,
        }
    }
}

/// Each `matches` is shown the entries that may have the key, and says whether one does.
impl<T: Copy + Default> KeyTable<T> {
    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn find(&self, key: impl Hash, matches: impl Fn(T) -> bool) -> Option<T> {
        let hash = self.hash(key);
        let part = &self.parts[self.part_of(hash)];
        Some(part.slots[part.position(hash, matches)?].entry)
    }

    pub(super) fn find_mut(
        &mut self,
        key: impl Hash,
        matches: impl Fn(T) -> bool,
    ) -> Option<&mut T> {
        let hash = self.hash(key);
        let part = self.part_mut(hash);
        let index = part.position(hash, matches)?;
        Some(&mut part.slots[index].entry)
    }

    /// Brings the places of these keys into the CPU's cache. In a loop this short the misses overlap.
    pub(super) fn prefetch<K: Hash>(&self, keys: impl Iterator<Item = K>) {
        if !self.is_split() {
            return;
        }
        let first_hash = |key| {
            let hash = self.hash(key);
            let part = &self.parts[self.part_of(hash)];
            part.slots.get(part.home(hash)).map_or(0, |slot| slot.hash)
        };
        black_box(keys.map(first_hash).fold(0, |all, hash| all | hash));
    }

    /// The table must not have the key yet.
    pub(super) fn insert(&mut self, key: impl Hash, entry: T) {
        if self.len == MAX_UNSPLIT_LEN && !self.is_split() {
            let whole = mem::take(&mut self.parts[0]);
            self.parts.resize_with(1 << PART_BITS, Part::default);
            for slot in whole.slots.into_iter().filter(|slot| slot.hash != 0) {
                self.part_mut(slot.hash).insert(slot);
            }
        }
        let hash = self.hash(key);
        self.part_mut(hash).insert(Slot { hash, entry });
        self.len += 1;
    }

    pub(super) fn remove(&mut self, key: impl Hash, matches: impl Fn(T) -> bool) {
        let hash = self.hash(key);
        let is_split = self.is_split();
        let part = self.part_mut(hash);
        let Some(index) = part.position(hash, matches) else {
            return;
        };
        part.remove(index);
        if is_split && 100 * (part.len + MIN_SLOT_COUNT) < MIN_LOAD * part.slots.len() {
            part.resize();
        }
        self.len -= 1;
        if is_split && self.len == 0 {
            self.parts = vec![Part::default()];
        }
    }

    #[cfg(test)]
    pub(super) fn heap_bytes(&self) -> usize {
        self.parts.iter().map(|it| size_of_val(&it.slots[..])).sum()
    }

    fn is_split(&self) -> bool {
        self.parts.len() > 1
    }

    fn hash(&self, key: impl Hash) -> u32 {
        (self.hasher.hash_one(key) as u32).max(1)
    }

    fn part_of(&self, hash: u32) -> usize {
        (hash >> (u32::BITS - PART_BITS)) as usize & (self.parts.len() - 1)
    }

    fn part_mut(&mut self, hash: u32) -> &mut Part<T> {
        let index = self.part_of(hash);
        &mut self.parts[index]
    }
}

impl<T: Copy + Default> Part<T> {
    /// Where the search for a hash begins. It goes by the bits that did not choose the part.
    fn home(&self, hash: u32) -> usize {
        ((u64::from(hash << PART_BITS) * self.slots.len() as u64) >> u32::BITS) as usize
    }

    fn next(&self, index: usize) -> usize {
        if index + 1 == self.slots.len() {
            0
        } else {
            index + 1
        }
    }

    fn position(&self, hash: u32, matches: impl Fn(T) -> bool) -> Option<usize> {
        let mut index = self.home(hash);
        loop {
            let slot = self.slots.get(index).filter(|slot| slot.hash != 0)?;
            if slot.hash == hash && matches(slot.entry) {
                return Some(index);
            }
            index = self.next(index);
        }
    }

    fn insert(&mut self, slot: Slot<T>) {
        self.len += 1;
        if 100 * self.len > MAX_LOAD * self.slots.len() {
            self.resize();
        }
        self.place(slot);
    }

    fn place(&mut self, slot: Slot<T>) {
        let mut index = self.home(slot.hash);
        while self.slots[index].hash != 0 {
            index = self.next(index);
        }
        self.slots[index] = slot;
    }

    /// Each later slot whose search would have ended at the gap moves into it.
    fn remove(&mut self, mut gap: usize) {
        let mut index = self.next(gap);
        while self.slots[index].hash != 0 {
            // These wrap as the slots do, and so compare the distances back from `index`.
            let from_home = index.wrapping_sub(self.home(self.slots[index].hash));
            if from_home >= index.wrapping_sub(gap) {
                self.slots[gap] = self.slots[index];
                gap = index;
            }
            index = self.next(index);
        }
        self.slots[gap] = Slot::default();
        self.len -= 1;
    }

    fn resize(&mut self) {
        let slot_count = MIN_SLOT_COUNT.max(100 * self.len / RESIZED_LOAD);
        let old = mem::replace(&mut self.slots, vec![Slot::default(); slot_count]);
        for slot in old.into_iter().filter(|slot| slot.hash != 0) {
            self.place(slot);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn holds_what_a_plain_set_would_while_it_grows_splits_and_empties() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut table = KeyTable::<u32>::default();
        let mut model = HashSet::new();
        for (key_count, insert_percent) in
            [(9, 50), (30_000, 90), (30_000, 20), (30_000, 0), (9, 50)]
        {
            for _ in 0..400_000 {
                let key = random.u32(..key_count);
                assert_eq!(table.find(key, |it| it == key), model.get(&key).copied());
                if random.u8(..100) >= insert_percent {
                    model.remove(&key);
                    table.remove(key, |it| it == key);
                } else if model.insert(key) {
                    table.insert(key, key);
                }
            }
            assert_eq!(table.len(), model.len());
            assert!(table.heap_bytes() <= 8 * (4 * model.len() + 32 * table.parts.len()));
        }
    }
}
