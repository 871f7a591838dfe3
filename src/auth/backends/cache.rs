//! Remembers a backend's answers for a fixed time.

use std::collections::{HashMap, VecDeque};
use std::hash::Hash;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use crate::config;

/// Beyond this many answers, the oldest is forgotten early.
const MAX_COUNT: usize = 100_000;

pub(super) struct Cache<K, V> {
    settings: config::Cache,
    entries: Mutex<Entries<K, V>>,
}

/// Both collections have the same keys.
struct Entries<K, V> {
    values: HashMap<K, V>,
    /// With the time of the answer, oldest first.
    order: VecDeque<(Instant, K)>,
}

impl<K: Clone + Eq + Hash, V: Clone> Cache<K, V> {
    pub(super) fn new(settings: config::Cache) -> Self {
        let entries = Entries {
            values: HashMap::new(),
            order: VecDeque::new(),
        };
        Self {
            settings,
            entries: Mutex::new(entries),
        }
    }

    pub(super) fn get(&self, key: &K) -> Option<V> {
        self.current_entries().values.get(key).cloned()
    }

    /// A refusal is kept only if the settings say so. An answer that is there already keeps its
    /// time.
    pub(super) fn insert(&self, key: K, value: V, is_acceptance: bool) {
        if !is_acceptance && !self.settings.keeps_refusals {
            return;
        }
        let mut entries = self.current_entries();
        if entries.values.insert(key.clone(), value).is_none() {
            entries.order.push_back((Instant::now(), key));
        }
    }

    pub(super) fn clear(&self) {
        let mut entries = self.current_entries();
        entries.values.clear();
        entries.order.clear();
    }

    fn current_entries(&self) -> MutexGuard<'_, Entries<K, V>> {
        let mut entries = self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        let Entries { values, order } = &mut *entries;
        while let Some((_, key)) = order.pop_front_if(|(answered_at, _)| {
            values.len() >= MAX_COUNT || answered_at.elapsed() >= self.settings.ttl
        }) {
            values.remove(&key);
        }
        entries
    }
}
