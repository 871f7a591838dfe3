//! The last messages of an `x-recent-history` exchange, for the queues that are bound to it later.
//! Each node keeps those that it has routed, in memory.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::message::{Message, Properties};

/// Beyond this the oldest messages go, however few are kept.
const MAX_BYTES: usize = 32 << 20;

#[derive(Debug)]
pub struct RecentHistory {
    max_count: usize,
    kept: Mutex<Kept>,
}

#[derive(Debug, Default)]
struct Kept {
    /// In their stored form, oldest first.
    messages: VecDeque<Arc<[u8]>>,
    bytes: usize,
}

impl RecentHistory {
    pub(super) fn new(max_count: usize) -> Self {
        Self {
            max_count,
            kept: Mutex::default(),
        }
    }

    #[cold]
    pub(super) fn add(&self, message: Message, properties: &Properties) {
        let headers = properties.headers.unwrap_or_default();
        let opt_out = headers.get("x-recent-history-no-store");
        if opt_out.is_some_and(|value| value.to_value().as_bool() == Some(true)) {
            return;
        }
        let mut stored = Vec::new();
        message.write(&mut stored);
        let stored = Arc::<[u8]>::from(stored);
        let mut kept = self.lock();
        kept.bytes += stored.len();
        kept.messages.push_back(stored);
        while (kept.messages.len() > self.max_count || kept.bytes > MAX_BYTES)
            && let Some(oldest) = kept.messages.pop_front()
        {
            kept.bytes -= oldest.len();
        }
    }

    /// In their stored form, oldest first.
    pub(crate) fn messages(&self) -> Vec<Arc<[u8]>> {
        self.lock().messages.iter().cloned().collect()
    }

    fn lock(&self) -> MutexGuard<'_, Kept> {
        self.kept.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
