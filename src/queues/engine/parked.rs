//! The *parked* dead letters: those whose publishing was blocked, and must be retried.
//!
//! They are grouped by what blocks them, so that letters for a target that stays blocked do not
//! hold up those for one that has recovered. A group retries its oldest letter from time to time,
//! and each letter that gets through lets two more follow. A parked letter costs a few bits.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::Reason;
use crate::base::{QueueId, Seq, SeqMap, SteadyTime};

/// The wait before a group's next attempt. It doubles with each one that fails.
const FIRST_RETRY_INTERVAL: Duration = Duration::from_millis(10);
const MAX_RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How many of one group's letters may be retried at once.
const MAX_IN_FLIGHT: usize = 1024;
/// Letters that have no route may each have another key, so the oldest says little about the rest.
/// Each attempt also retries this many of those, in rotation.
const UNROUTED_PROBE_COUNT: usize = 127;
/// A target may refuse the oldest letter only for its size. So one attempt in this many also
/// retries another letter.
const PROBE_INTERVAL: u32 = 8;

/// Why a dead letter must be retried, and how far it has got. Both lists are sorted.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Blockage {
    /// The targets that are full or out of reach. It is empty if the letter has no route.
    pub(crate) blocked_by: Vec<QueueId>,
    /// The targets that have the letter. They are not sent it again.
    pub(crate) accepted_by: Vec<QueueId>,
}

#[derive(Debug, Default)]
pub(super) struct Parked {
    groups: BTreeMap<Arc<Blockage>, RetryGroup>,
    /// When each group makes its next attempt.
    timers: BTreeSet<(SteadyTime, Arc<Blockage>)>,
    /// The letters whose retry is due, and that have not been taken for publishing.
    due: VecDeque<(Seq, Reason)>,
    /// The group of each letter that is due, or whose retry awaits its result.
    retrying: BTreeMap<Seq, Arc<Blockage>>,
    /// How many letters are in a group or in `retrying`.
    count: u64,
}

/// The letters that have the same [`Blockage`]. It has a timer exactly if it has letters and none
/// in flight.
#[derive(Debug, Default)]
struct RetryGroup {
    /// Those that are not in flight.
    letters: SeqMap<Reason>,
    /// How many of its letters are in [`Parked::retrying`].
    in_flight_count: usize,
    has_timer: bool,
    /// The attempts since a letter last made progress.
    failed_attempts: u32,
    /// Where the rotation through the letters after the oldest continues.
    probe_from: Seq,
}

impl Parked {
    pub(super) fn count(&self) -> u64 {
        self.count
    }

    pub(super) fn next_timeout(&self) -> Option<SteadyTime> {
        self.timers.first().map(|&(time, _)| time)
    }

    pub(super) fn due(&self) -> impl Iterator<Item = Seq> {
        self.due.iter().map(|&(seq, _)| seq)
    }

    pub(super) fn pop_due(&mut self) -> Option<(Seq, Reason)> {
        self.due.pop_front()
    }

    /// The targets that accepted a letter in earlier attempts.
    pub(super) fn taken_by(&self, seq: Seq) -> &[QueueId] {
        match self.retrying.get(&seq) {
            Some(blockage) => &blockage.accepted_by,
            None => &[],
        }
    }

    /// Starts the next attempt of one group whose time has come. Returns whether there was one.
    pub(super) fn retry_one_group(&mut self, now: SteadyTime) -> bool {
        if self.next_timeout().is_none_or(|time| now < time) {
            return false;
        }
        let (_, blockage) = self.timers.pop_first().expect("a timer is due");
        let group = self.group_mut(&blockage);
        group.has_timer = false;
        group.failed_attempts = group.failed_attempts.wrapping_add(1);
        let probe_count = if blockage.blocked_by.is_empty() {
            UNROUTED_PROBE_COUNT
        } else {
            usize::from(group.failed_attempts.is_multiple_of(PROBE_INTERVAL))
        };
        let mut probe_from = group.probe_from;
        self.retry_first_from(Seq(0), &blockage);
        for _ in 0..probe_count {
            let Some(seq) = self.retry_first_from(probe_from, &blockage) else {
                probe_from = Seq(0);
                break;
            };
            probe_from = seq.next();
        }
        self.group_mut(&blockage).probe_from = probe_from;
        true
    }

    /// Takes the result of publishing a letter, whether or not it was parked before. `blockage` is
    /// `None` if the letter is finished.
    pub(super) fn handle_result(
        &mut self,
        seq: Seq,
        reason: Reason,
        blockage: Option<Blockage>,
        now: SteadyTime,
    ) {
        let earlier = self.retrying.remove(&seq);
        if let Some(earlier) = &earlier {
            self.count -= 1;
            self.group_mut(earlier).in_flight_count -= 1;
            if blockage.as_ref() != Some(earlier) {
                // What blocked the group has given way. Two letters follow for each that gets
                // through, so the rate doubles with each round.
                self.group_mut(earlier).failed_attempts = 0;
                self.retry_first_from(Seq(0), earlier);
                self.retry_first_from(Seq(0), earlier);
            }
        }
        if let Some(blockage) = blockage {
            let blockage = Arc::new(blockage);
            let group = self.groups.entry(blockage.clone()).or_default();
            group.letters.insert(seq, reason);
            self.count += 1;
            self.schedule(blockage, now);
        }
        if let Some(earlier) = earlier {
            self.schedule(earlier, now);
        }
    }

    /// Makes the group's first letter at or after `start` due, and returns it.
    fn retry_first_from(&mut self, start: Seq, blockage: &Arc<Blockage>) -> Option<Seq> {
        let group = self.group_mut(blockage);
        if group.in_flight_count >= MAX_IN_FLIGHT {
            return None;
        }
        let (seq, reason) = group.letters.iter_from(start).next()?;
        group.letters.remove(seq);
        group.in_flight_count += 1;
        self.due.push_back((seq, reason));
        self.retrying.insert(seq, blockage.clone());
        Some(seq)
    }

    /// If the group has no letter in flight, this gives it a timer, or removes it if it is empty.
    fn schedule(&mut self, blockage: Arc<Blockage>, now: SteadyTime) {
        let group = self.group_mut(&blockage);
        if group.in_flight_count > 0 || group.has_timer {
            return;
        }
        if group.letters.is_empty() {
            self.groups.remove(&blockage);
            return;
        }
        group.has_timer = true;
        let factor = 2u32.saturating_pow(group.failed_attempts);
        let interval = FIRST_RETRY_INTERVAL.saturating_mul(factor);
        self.timers
            .insert((now + interval.min(MAX_RETRY_INTERVAL), blockage));
    }

    fn group_mut(&mut self, blockage: &Blockage) -> &mut RetryGroup {
        self.groups
            .get_mut(blockage)
            .expect("a group stays while it has letters or retries")
    }
}
