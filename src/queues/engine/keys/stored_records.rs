//! Which [key records](super::record) a queue has: what the next one holds, and which are obsolete.

use std::collections::BTreeMap;

use super::cache::KeyCache;
use super::record::{Body, Coverage, NewKeyRecord};
use crate::base::{Seq, Timestamp};

const MAX_KEYS_PER_RECORD: usize = 1024;
/// A slow queue writes a record for each ack, and a record takes more memory than a key. So a run of
/// small records is merged whenever it has so many, until it has [`MERGED_KEY_COUNT`] keys.
const MAX_SMALL_RECORD_COUNT: usize = 16;
const MERGED_KEY_COUNT: usize = 128;

#[derive(Debug, Default)]
pub(super) struct StoredRecords {
    by_seq: BTreeMap<Seq, Coverage>,
    /// The keys with this number and higher ones are in no record yet.
    unrecorded_from: Seq,
    small: Option<SmallRecords>,
    /// Those that a later record has replaced.
    replaced: Vec<Seq>,
    /// The oldest record can outlive any number of later ones. So each new record pays for a look at two
    /// others, which are taken in turn.
    check_from: Seq,
    owed_check_count: u32,
}

/// The latest records, which have few keys in all.
#[derive(Clone, Copy, Debug)]
struct SmallRecords {
    first_number: Seq,
    record_count: usize,
    key_count: usize,
}

impl StoredRecords {
    pub(super) fn contains(&self, seq: Seq) -> bool {
        self.by_seq.contains_key(&seq)
    }

    /// A record with the first of the keys that are in none yet.
    pub(super) fn take_new(&mut self, cache: &KeyCache, now: Timestamp) -> Option<NewKeyRecord> {
        let new = cache.iter_from(self.unrecorded_from);
        let new_count = new.take(MERGED_KEY_COUNT).count();
        if new_count == 0 {
            return None;
        }
        let start = self.plan_start(new_count);
        let mut keys = Vec::new();
        for (number, entry) in cache.iter_from(start).take(MAX_KEYS_PER_RECORD) {
            keys.push(entry);
            self.unrecorded_from = number.next();
        }
        let source = cache.settings.source.clone();
        Some(Body { source, keys }.into_record(Coverage(start..self.unrecorded_from), now))
    }

    /// Notes that a record has been stored, or read. Sequence numbers must rise.
    pub(super) fn add(&mut self, seq: Seq, coverage: Coverage) {
        let numbers = &coverage.0;
        while let Some(last) = self.by_seq.last_entry()
            && numbers.start <= last.get().0.start
            && last.get().0.end <= numbers.end
        {
            self.replaced.push(last.remove_entry().0);
        }
        if numbers.contains(&self.unrecorded_from) {
            self.unrecorded_from = numbers.end;
        }
        self.by_seq.insert(seq, coverage);
        self.owed_check_count = self.owed_check_count.saturating_add(2);
    }

    /// Takes one step in the search for records of which no key is needed. Returns whether there was one
    /// to take. `discard` is given each such record.
    pub(super) fn discard_obsolete(&mut self, cache: &KeyCache, discard: impl FnOnce(Seq)) -> bool {
        if let Some(seq) = self.replaced.pop() {
            discard(seq);
            return true;
        }
        let is_obsolete = |coverage: &Coverage| !cache.has_any_of(&coverage.0);
        let Some((&oldest, coverage)) = self.by_seq.first_key_value() else {
            return false;
        };
        let mut seq = oldest;
        if !is_obsolete(coverage) {
            if self.owed_check_count == 0 {
                return false;
            }
            self.owed_check_count -= 1;
            let next = self.by_seq.range(self.check_from..).next();
            seq = next.map_or(oldest, |(&seq, _)| seq);
            self.check_from = seq.next();
        }
        if is_obsolete(&self.by_seq[&seq]) {
            self.by_seq.remove(&seq);
            discard(seq);
        }
        true
    }

    /// The number of the next record's first key. It lies back if that record is to replace small ones.
    fn plan_start(&mut self, new_count: usize) -> Seq {
        if new_count >= MERGED_KEY_COUNT {
            self.small = None;
            return self.unrecorded_from;
        }
        let small = self.small.get_or_insert(SmallRecords {
            first_number: self.unrecorded_from,
            record_count: 0,
            key_count: 0,
        });
        small.record_count += 1;
        small.key_count += new_count;
        let first_number = small.first_number;
        if small.key_count >= MERGED_KEY_COUNT {
            self.small = None;
        } else if small.record_count == MAX_SMALL_RECORD_COUNT {
            small.record_count = 1;
        } else {
            return self.unrecorded_from;
        }
        first_number
    }
}
