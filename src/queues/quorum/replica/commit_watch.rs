//! Notices a leader whose entries do not get through.
//!
//! On links that keep breaking, small heartbeats arrive while large entries never do. Raft would
//! keep such a leader for ever, though the other voters might commit without it. A leader whose
//! links are merely slow must keep the lead.

/// How long a leader may commit nothing, though its followers answer and their disks work.
const PATIENCE_TICKS: usize = 40;
/// It has one tick more for each this many bytes that may be on the links ahead of its entries.
const BYTES_PER_TICK: usize = 128 << 10;
const MAX_DOUBLINGS: u32 = 6;

#[derive(Default)]
pub(super) struct CommitWatch {
    /// As of the last tick.
    commit_index: u64,
    stalled_ticks: usize,
    /// Whether a link has broken during the wait. One that stays up is moving data, however slowly.
    has_lost_link: bool,
    /// Each doubles the patience, so that some leader is left to finish even if all links are bad.
    resignations: u32,
}

impl CommitWatch {
    /// Something other than the leader's links explains the wait so far.
    pub(super) fn restart_wait(&mut self) {
        self.stalled_ticks = 0;
    }

    pub(super) fn record_lost_link(&mut self) {
        self.has_lost_link = true;
    }

    pub(super) fn record_resignation(&mut self) {
        self.stalled_ticks = 0;
        self.resignations = MAX_DOUBLINGS.min(self.resignations + 1);
    }

    /// Counts one of the leader's ticks.
    pub(super) fn tick(&mut self, commit_index: u64, last_index: u64) {
        let is_stalled = commit_index == self.commit_index && commit_index < last_index;
        self.commit_index = commit_index;
        if is_stalled {
            self.stalled_ticks += 1;
        } else {
            self.stalled_ticks = 0;
            self.has_lost_link = false;
        }
    }

    /// Whether the entries have waited too long on links that break. `held_bytes` bounds what may
    /// be ahead of them.
    pub(super) fn is_overdue(&self, held_bytes: usize) -> bool {
        let patience_ticks = (PATIENCE_TICKS + held_bytes / BYTES_PER_TICK) << self.resignations;
        self.has_lost_link && self.stalled_ticks >= patience_ticks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many ticks pass until the leader should step down, while one entry waits.
    fn patience(watch: &mut CommitWatch, held_bytes: usize) -> Option<usize> {
        for tick_count in 1..10_000 {
            watch.tick(0, 1);
            if watch.is_overdue(held_bytes) {
                return Some(tick_count);
            }
        }
        None
    }

    #[test]
    fn leader_keeps_the_lead_on_links_that_are_only_slow() {
        assert_eq!(patience(&mut CommitWatch::default(), 0), None);
    }

    #[test]
    fn link_that_broke_before_the_last_commit_is_forgotten() {
        let mut watch = CommitWatch::default();
        watch.record_lost_link();
        watch.tick(0, 0);
        assert_eq!(patience(&mut watch, 0), None);
    }

    #[test]
    fn leader_on_breaking_links_waits_longer_for_more_bytes_and_after_each_resignation() {
        let mut watch = CommitWatch::default();
        watch.record_lost_link();
        assert_eq!(patience(&mut watch, 1 << 20), Some(48));
        watch.record_resignation();
        assert_eq!(patience(&mut watch, 1 << 20), Some(96));
    }
}
