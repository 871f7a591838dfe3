//! Estimates how far a peer's time of day is from this node's. It never blames a clock for a slow
//! link.
//!
//! A heartbeat that arrives before the time at which it says it was sent proves that the sender's
//! clock is ahead by at least the difference. One that arrives late proves nothing, since it may
//! have been delayed. So each node measures only its peer's lead, and tells the peer what it found.

use std::collections::VecDeque;
use std::time::Duration;

use super::wire::ClockReading;
use crate::base::Timestamp;

/// Nodes whose clocks are further apart are reported.
pub(crate) const MAX_CLOCK_OFFSET: Duration = Duration::from_secs(2);
/// The best of this many samples counts, since a delayed heartbeat understates the lead.
const SAMPLE_COUNT: usize = 10;

#[derive(Default)]
pub(super) struct ClockOffset {
    peer_leads_millis: VecDeque<u64>,
    /// By how much this node's clock is ahead, as the peer last measured it.
    own_lead_millis: u64,
}

impl ClockOffset {
    pub(crate) fn record(&mut self, reading: ClockReading, received_at: Timestamp) {
        if self.peer_leads_millis.len() == SAMPLE_COUNT {
            self.peer_leads_millis.pop_front();
        }
        let lead_millis = reading.sent_at.0.saturating_sub(received_at.0);
        self.peer_leads_millis.push_back(lead_millis);
        self.own_lead_millis = reading.receiver_lead_millis;
    }

    /// What to put in a heartbeat for the peer.
    pub(crate) fn reading(&self, now: Timestamp) -> ClockReading {
        ClockReading {
            sent_at: now,
            receiver_lead_millis: self.peer_lead_millis(),
        }
    }

    /// Positive if the peer is ahead.
    pub(crate) fn millis(&self) -> i64 {
        let signed = |millis| i64::try_from(millis).unwrap_or(i64::MAX);
        signed(self.peer_lead_millis()) - signed(self.own_lead_millis)
    }

    fn peer_lead_millis(&self) -> u64 {
        self.peer_leads_millis.iter().copied().max().unwrap_or(0)
    }
}
