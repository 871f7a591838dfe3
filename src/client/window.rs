//! Sizes consumers' windows, so that their sum is bounded by the shard.
//!
//! A window is how many bytes of deliveries may be on their way to a consumer's socket. Each has
//! [`MIN_WINDOW_BYTES`] of its own, and borrows the rest from its shard's pool. Sizes change only
//! when a window is refilled, so this costs nothing for each message.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use crate::message::WINDOW_BYTES;

const MIN_WINDOW_BYTES: u32 = 16 << 10;
const MAX_BORROWED_BYTES: u32 = WINDOW_BYTES - MIN_WINDOW_BYTES;
/// A window takes at most one part in this many of what the others have left. So busy consumers
/// settle on equal shares, and there is room for one that comes later.
const SHARE_DIVISOR: usize = 16;

/// What the windows of one shard have borrowed. Only that shard's thread uses it.
#[derive(Debug, Default)]
pub(crate) struct WindowPool {
    borrowed_bytes: AtomicUsize,
}

/// One consumer's window. Dropping it gives back what it has borrowed.
#[derive(Debug)]
pub(crate) struct Window {
    borrowed_bytes: u32,
    pool: Arc<WindowPool>,
}

impl Window {
    /// A shard's first consumers start with full windows. Later ones start small, so that many idle
    /// consumers leave most of the pool to the busy ones.
    pub(crate) fn open(pool: &Arc<WindowPool>, pool_bytes: usize) -> Self {
        let mut window = Self {
            borrowed_bytes: 0,
            pool: pool.clone(),
        };
        if pool.borrowed_bytes.load(Relaxed) < pool_bytes / 3 {
            window.set_borrowed(MAX_BORROWED_BYTES);
        }
        window
    }

    pub(crate) fn bytes(&self) -> u32 {
        MIN_WINDOW_BYTES + self.borrowed_bytes
    }

    /// Grows by the bytes that the socket has taken, as far as the window's share of the pool goes,
    /// or shrinks to that share. Returns the new size if it has changed.
    pub(crate) fn resize(&mut self, sent_bytes: u32, pool_bytes: usize) -> Option<u32> {
        let others_bytes = self.pool.borrowed_bytes.load(Relaxed) - self.borrowed_bytes as usize;
        let share_bytes = pool_bytes.saturating_sub(others_bytes) / SHARE_DIVISOR;
        let allowed_bytes = share_bytes.min(MAX_BORROWED_BYTES as usize) as u32;
        let wanted_bytes = self.borrowed_bytes.saturating_add(sent_bytes);
        let borrowed_bytes = wanted_bytes.min(allowed_bytes);
        if borrowed_bytes == self.borrowed_bytes {
            return None;
        }
        self.set_borrowed(borrowed_bytes);
        Some(self.bytes())
    }

    fn set_borrowed(&mut self, bytes: u32) {
        let total = &self.pool.borrowed_bytes;
        total.fetch_sub(self.borrowed_bytes as usize, Relaxed);
        total.fetch_add(bytes as usize, Relaxed);
        self.borrowed_bytes = bytes;
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        self.set_borrowed(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const POOL_BYTES: usize = 24 << 20;

    fn open(pool: &Arc<WindowPool>, count: usize) -> Vec<Window> {
        (0..count).map(|_| Window::open(pool, POOL_BYTES)).collect()
    }

    fn send_full_windows(windows: &mut [Window], rounds: usize) {
        for _ in 0..rounds {
            for window in windows.iter_mut() {
                window.resize(window.bytes(), POOL_BYTES);
            }
        }
    }

    #[test]
    fn few_consumers_always_have_full_windows() {
        let mut windows = open(&Arc::default(), 16);
        for window in &mut windows {
            assert_eq!(window.bytes(), WINDOW_BYTES);
            assert_eq!(window.resize(WINDOW_BYTES, POOL_BYTES), None);
        }
    }

    #[test]
    fn busy_consumer_among_many_idle_ones_gets_a_full_window() {
        let pool = Arc::default();
        let _idle = open(&pool, 10_000);
        let mut busy = open(&pool, 1);
        send_full_windows(&mut busy, 5);
        assert_eq!(busy[0].bytes(), WINDOW_BYTES);
    }

    #[test]
    fn many_busy_consumers_stay_within_the_pool_and_give_it_back() {
        let pool = Arc::default();
        let mut windows = open(&pool, 5000);
        for _ in 0..10 {
            send_full_windows(&mut windows, 1);
            assert!(pool.borrowed_bytes.load(Relaxed) <= POOL_BYTES);
        }
        drop(windows);
        assert_eq!(pool.borrowed_bytes.load(Relaxed), 0);
    }
}
