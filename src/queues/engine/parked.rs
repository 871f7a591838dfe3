//! The dead letters that have been offered to their targets, and must be offered again.
//!
//! They are grouped by what blocks them, so letters for a target that stays blocked do not hold up
//! those for one that has recovered. A group tries its oldest letter from time to time, and each
//! letter that gets through lets two more follow. A parked letter costs about two bytes.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use super::Reason;
use crate::base::{QueueId, Seq, SeqMap, SteadyTime};

/// The wait before a group's next try. It doubles with each try that fails.
const FIRST_RETRY_INTERVAL: Duration = Duration::from_millis(10);
const MAX_RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// How many of one group's letters may be tried at once.
const MAX_RETRIES: usize = 1024;
/// Letters without a route have nothing else in common, so each try also offers this many in rotation.
const UNROUTED_SWEEP_COUNT: usize = 127;
/// A target may refuse the oldest letter only for its size, so one try in this many offers another too.
const SWEEP_EVERY: u32 = 8;

/// Why a dead letter must be offered again, and how far it has got. Both lists are sorted.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Blockage {
    /// The targets that are full or out of reach. It is empty if the letter has no route.
    pub(crate) blocked_by: Vec<QueueId>,
    /// The targets that have the letter. They are not sent it again.
    pub(crate) taken_by: Vec<QueueId>,
}

#[derive(Debug, Default)]
pub(crate) struct Parked {
    groups: BTreeMap<Arc<Blockage>, Group>,
    timers: BTreeSet<(SteadyTime, Arc<Blockage>)>,
    /// The letters that are due to be offered again.
    due: VecDeque<(Seq, Reason)>,
    /// The group of each letter that is due or on its way again.
    retrying: BTreeMap<Seq, Arc<Blockage>>,
    /// How many letters are in a group or in `retrying`.
    count: u64,
}

/// It has a timer exactly if it has letters and no retries.
#[derive(Debug, Default)]
struct Group {
    letters: SeqMap<Reason>,
    retry_count: usize,
    has_timer: bool,
    failed_tries: u32,
    sweep_from: Seq,
}

impl Parked {
    pub(crate) fn count(&self) -> u64 {
        self.count
    }

    pub(crate) fn next_timeout(&self) -> Option<SteadyTime> {
        self.timers.first().map(|&(time, _)| time)
    }

    pub(crate) fn due(&self) -> impl Iterator<Item = Seq> {
        self.due.iter().map(|&(seq, _)| seq)
    }

    pub(crate) fn pop_due(&mut self) -> Option<(Seq, Reason)> {
        self.due.pop_front()
    }

    /// The targets that took a letter in earlier tries.
    pub(crate) fn taken_by(&self, seq: Seq) -> &[QueueId] {
        match self.retrying.get(&seq) {
            Some(blockage) => &blockage.taken_by,
            None => &[],
        }
    }

    /// Starts the next try of one group whose time has come. Returns whether there was one.
    pub(crate) fn retry_one_group(&mut self, now: SteadyTime) -> bool {
        if self.next_timeout().is_none_or(|time| now < time) {
            return false;
        }
        let (_, blockage) = self.timers.pop_first().expect("a timer is due");
        let group = self.group(&blockage);
        group.has_timer = false;
        group.failed_tries = group.failed_tries.wrapping_add(1);
        let sweep_count = if blockage.blocked_by.is_empty() {
            UNROUTED_SWEEP_COUNT
        } else {
            usize::from(group.failed_tries.is_multiple_of(SWEEP_EVERY))
        };
        let mut sweep_from = group.sweep_from;
        self.retry_first_from(Seq(0), &blockage);
        for _ in 0..sweep_count {
            let Some(seq) = self.retry_first_from(sweep_from, &blockage) else {
                sweep_from = Seq(0);
                break;
            };
            sweep_from = seq.next();
        }
        self.group(&blockage).sweep_from = sweep_from;
        true
    }

    /// Takes the result of offering a letter, whether or not it was parked before.
    pub(crate) fn handle_result(
        &mut self,
        seq: Seq,
        reason: Reason,
        blockage: Option<Blockage>,
        now: SteadyTime,
    ) {
        let earlier = self.retrying.remove(&seq);
        if let Some(earlier) = &earlier {
            self.count -= 1;
            self.group(earlier).retry_count -= 1;
            if blockage.as_ref() != Some(earlier) {
                self.group(earlier).failed_tries = 0;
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
        let group = self.group(blockage);
        if group.retry_count >= MAX_RETRIES {
            return None;
        }
        let (seq, reason) = group.letters.iter_from(start).next()?;
        group.letters.remove(seq);
        group.retry_count += 1;
        self.due.push_back((seq, reason));
        self.retrying.insert(seq, blockage.clone());
        Some(seq)
    }

    /// Gives a group without retries a timer, or removes it if it is empty.
    fn schedule(&mut self, blockage: Arc<Blockage>, now: SteadyTime) {
        let group = self.group(&blockage);
        if group.retry_count > 0 || group.has_timer {
            return;
        }
        if group.letters.is_empty() {
            self.groups.remove(&blockage);
            return;
        }
        group.has_timer = true;
        let factor = 2u32.saturating_pow(group.failed_tries);
        let interval = FIRST_RETRY_INTERVAL.saturating_mul(factor);
        self.timers
            .insert((now + interval.min(MAX_RETRY_INTERVAL), blockage));
    }

    fn group(&mut self, blockage: &Blockage) -> &mut Group {
        self.groups
            .get_mut(blockage)
            .expect("a group stays while it has letters or retries")
    }
}
