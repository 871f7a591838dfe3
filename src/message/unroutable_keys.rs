//! Remembers the routing keys of an exchange's unroutable messages, so that the console can show
//! why they reach no queue.

use std::collections::VecDeque;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// The last few distinct routing keys of an exchange's unroutable messages.
#[derive(Debug, Default)]
pub(crate) struct UnroutableKeys {
    /// Newest first, each with its hash.
    keys: Mutex<VecDeque<(u64, String)>>,
    /// A copy of the hashes, so that a flood of one key takes no lock.
    hashes: [AtomicU64; Self::KEPT],
}

impl UnroutableKeys {
    pub(crate) const KEPT: usize = 5;

    /// Makes this key the newest.
    pub(crate) fn note(&self, key: &[u8]) {
        let hash = hash_of(key);
        let mut keys = self.lock();
        keys.retain(|(known, _)| *known != hash);
        keys.truncate(Self::KEPT - 1);
        keys.push_front((hash, String::from_utf8_lossy(key).into_owned()));
        for (copy, (hash, _)) in self.hashes.iter().zip(&*keys) {
            copy.store(*hash, Relaxed);
        }
    }

    pub(crate) fn contains(&self, key: &[u8]) -> bool {
        let hash = hash_of(key);
        self.hashes.iter().any(|known| known.load(Relaxed) == hash)
    }

    pub(crate) fn newest_first(&self) -> Vec<String> {
        self.lock().iter().map(|(_, key)| key.clone()).collect()
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<(u64, String)>> {
        self.keys.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn hash_of(key: &[u8]) -> u64 {
    foldhash::fast::FixedState::default().hash_one(key)
}
