//! When each of a shard's connections or queues next needs attention. A deadline that moves later is left where it is,
//! since waking early does no harm, so a busy owner seldom touches the set.

use std::collections::BTreeSet;

use crate::message::Timestamp;

#[derive(Debug)]
pub struct Deadlines<K>(BTreeSet<(Timestamp, K)>);

/// An owner's entry, which the owner keeps.
#[derive(Debug, Default)]
pub struct Booking(Option<Timestamp>);

impl<K> Default for Deadlines<K> {
    fn default() -> Self {
        Self(BTreeSet::new())
    }
}

impl<K: Copy + Ord> Deadlines<K> {
    pub fn next(&self) -> Option<Timestamp> {
        self.0.first().map(|&(time, _)| time)
    }

    pub fn book(&mut self, key: K, booking: &mut Booking, deadline: Option<Timestamp>) {
        if let Some(deadline) =
            deadline.filter(|&deadline| booking.0.is_none_or(|booked| deadline < booked))
        {
            self.cancel(key, booking);
            self.0.insert((*booking.0.insert(deadline), key));
        }
    }

    pub fn cancel(&mut self, key: K, booking: &mut Booking) {
        if let Some(booked) = booking.0.take() {
            self.0.remove(&(booked, key));
        }
    }

    /// An owner whose time has come. It stays until its booking is cancelled.
    pub fn due(&self, now: Timestamp) -> Option<K> {
        self.0
            .first()
            .filter(|&&(time, _)| time <= now)
            .map(|&(_, key)| key)
    }
}
