//! How routing counts its work, so that it can stop at any point and go on later.

use crate::message::TableView;

/// How much more work a search may do before it must pause. A step is about one look-up in a map.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Steps(pub(crate) u64);

/// Scanning, hashing or comparing this many bytes counts as a step.
const BYTES_PER_STEP: usize = 64;
const TABLE_BYTES_PER_STEP: usize = 8;

impl Steps {
    /// For a caller that keeps no client waiting.
    pub(crate) const UNLIMITED: Self = Self(u64::MAX);

    #[inline(always)]
    pub(crate) fn are_spent(self) -> bool {
        self.0 == 0
    }

    #[inline(always)]
    pub(crate) fn spend(&mut self, count: usize) {
        self.0 = self.0.saturating_sub(count as u64);
    }

    /// Spends what it costs to look these bytes up.
    #[inline(always)]
    pub(crate) fn spend_on(&mut self, bytes: &[u8]) {
        self.spend(1 + bytes.len() / BYTES_PER_STEP);
    }

    /// Spends what it costs at most to go through a table, whose fields take two bytes or more.
    pub(crate) fn spend_on_table(&mut self, table: TableView) {
        self.spend(table.as_bytes().len() / TABLE_BYTES_PER_STEP);
    }
}

/// Where a piece of work stands after it was given some [`Steps`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub(crate) enum Progress {
    Done,
    /// The steps ran out. Any number of further ones gets it further.
    Paused,
}
