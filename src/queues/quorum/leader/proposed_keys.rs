//! The keys and key records that a leader has proposed, and that are not yet applied.
//!
//! A duplicate of such a key is confirmed by a later entry than its original, and so never before the
//! original is committed.

use std::collections::VecDeque;

use foldhash::HashSet;

use crate::message::{KeyDigest, MessageKeys};
use crate::queues::engine::Coverage;

#[derive(Default)]
pub(super) struct ProposedKeys {
    /// Those of each accepted publish, oldest first.
    messages: VecDeque<MessageKeys>,
    digests: HashSet<KeyDigest>,
    pub(super) records: VecDeque<Coverage>,
}

impl ProposedKeys {
    pub(super) fn has_original_of(&self, keys: MessageKeys) -> bool {
        let key = keys.deduplication;
        key.is_some_and(|key| self.digests.contains(&key.digest))
    }

    pub(super) fn push(&mut self, keys: MessageKeys) {
        self.digests
            .extend(keys.deduplication.map(|key| key.digest));
        self.messages.push_back(keys);
    }

    /// The keys of the accepted publish that is being applied, unless it was proposed without.
    #[inline]
    pub(super) fn pop(&mut self) -> Option<MessageKeys> {
        let keys = self.messages.pop_front()?;
        if let Some(key) = keys.deduplication {
            self.digests.remove(&key.digest);
        }
        Some(keys)
    }

    /// For when the queue's keys have changed. It then reads those of these messages itself.
    pub(super) fn forget_messages(&mut self) {
        self.messages.clear();
        self.digests.clear();
    }
}
