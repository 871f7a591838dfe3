//! Remembers the routing keys of an exchange's unroutable messages, so that the console can show
//! why they reach no queue.

use std::collections::VecDeque;
use std::sync::Mutex;

/// The routing keys of an exchange's last few unroutable messages. A shard adds only a few a batch.
#[derive(Debug, Default)]
pub(crate) struct UnroutableKeys(Mutex<VecDeque<String>>);

impl UnroutableKeys {
    pub(crate) const KEPT: usize = 5;

    /// Records a key. It is skipped if another thread has the lock, so that a shard never waits.
    pub(crate) fn note(&self, key: &[u8]) {
        if let Ok(mut keys) = self.0.try_lock() {
            let key = String::from_utf8_lossy(key);
            keys.retain(|known| *known != key);
            keys.truncate(Self::KEPT - 1);
            keys.push_front(key.into_owned());
        }
    }

    pub(crate) fn newest_first(&self) -> Vec<String> {
        self.0
            .lock()
            .map(|keys| keys.iter().cloned().collect())
            .unwrap_or_default()
    }
}
