//! Counts a queue's messages that are not persistent, for the API.

use crate::message::Meta;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Transient {
    pub(super) count: u64,
    pub(super) body_bytes: u64,
}

impl Transient {
    #[inline(always)]
    pub(super) fn add(&mut self, meta: Meta) {
        if !meta.is_persistent() {
            self.count += 1;
            self.body_bytes += meta.body_bytes();
        }
    }

    /// A message that was on the disk at the start has never been counted.
    #[inline(always)]
    pub(super) fn remove(&mut self, meta: Meta) {
        if !meta.is_persistent() {
            self.count = self.count.saturating_sub(1);
            self.body_bytes = self.body_bytes.saturating_sub(meta.body_bytes());
        }
    }
}
