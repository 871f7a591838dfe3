//! What a change record is about, and where it is.
//!
//! A segment is never modified. What happens to its entries is stored as change records in
//! whichever segment is the head at the time, so the log must know where the latest of each is.

use crate::message::DeliveryState;
use crate::storage::format::segment::{MAX_SLOTS, Slot};

/// Only the latest record with each key matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::storage::log) enum ChangeKey {
    /// Which entries of a word have been removed.
    Tombstones { word: u32 },
    /// Which entries of a word have this delivery state.
    DeliveryStates { word: u32, state: DeliveryState },
}

/// Where the latest change record with some key is: in a segment, or as one of the constants says.
/// It is one number, because a deep log may have one for each word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ChangeLocation(u32);

impl ChangeLocation {
    /// None has been written, or none is needed any more.
    pub(super) const NOWHERE: Self = Self(MAX_SLOTS);
    /// It waits for a commit.
    pub(super) const PENDING: Self = Self(MAX_SLOTS + 1);

    pub(super) fn in_segment(slot: Slot) -> Self {
        debug_assert!(slot < MAX_SLOTS);
        Self(slot)
    }

    pub(super) fn segment(self) -> Option<Slot> {
        (self.0 < MAX_SLOTS).then_some(self.0)
    }
}
