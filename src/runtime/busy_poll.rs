//! Decides whether a shard that has run out of work looks for more or goes to sleep. Waking takes longer than a message
//! does, and on a virtual machine now and then milliseconds. Looking burns the core, so it is done only while it pays.

use std::time::{Duration, Instant};

/// A wait that looking would have covered adds 1 to the faith, up to twice this. Below this the shard sleeps.
const ENOUGH_FAITH: u8 = 16;
const LONG_WAIT_PENALTY: u8 = 4;
const CROWDING_PENALTY: u8 = 8;
/// An offer of the core that takes longer than this was taken up by a thread with real work.
const CROWDED_YIELD: Duration = Duration::from_micros(100);
/// How long a shard that has found its core crowded leaves it to the others.
const CROWDED_PAUSE: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(crate) struct BusyPoll {
    limit: Duration,
    score: u8,
    idle_since: Option<Instant>,
    paused_until: Option<Instant>,
}

impl BusyPoll {
    /// It never looks for longer than `limit` at a stretch.
    pub(crate) fn new(limit: Duration) -> Self {
        Self {
            limit,
            score: 0,
            idle_since: None,
            paused_until: None,
        }
    }

    pub(crate) fn handle_work(&mut self, now: Instant) {
        match self.idle_since.take() {
            Some(since) if now - since < self.limit => {
                self.score = (self.score + 1).min(2 * ENOUGH_FAITH)
            }
            Some(_) => self.score = self.score.saturating_sub(LONG_WAIT_PENALTY),
            None => {}
        }
    }

    /// Whether to look once more. Ask each time that there is no work.
    pub(crate) fn keeps_looking(&mut self, now: Instant) -> bool {
        let since = *self.idle_since.get_or_insert(now);
        self.score >= ENOUGH_FAITH
            && now - since < self.limit
            && self.paused_until.is_none_or(|until| until <= now)
    }

    /// The core was offered to other threads from `from` until `now`.
    pub(crate) fn handle_yield(&mut self, from: Instant, now: Instant) {
        if now - from > CROWDED_YIELD {
            self.score = self.score.saturating_sub(CROWDING_PENALTY);
            self.paused_until = (self.score < ENOUGH_FAITH).then(|| now + CROWDED_PAUSE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: Duration = Duration::from_micros(400);

    /// Waits for each of `gaps_us` in turn, a hundred times over. Returns how many of the waits began with a look.
    fn looks(busy_poll: &mut BusyPoll, now: &mut Instant, gaps_us: &[u64]) -> usize {
        let wait = |&gap_us: &&u64| {
            let has_looked = busy_poll.keeps_looking(*now);
            *now += Duration::from_micros(*gap_us);
            busy_poll.handle_work(*now);
            has_looked
        };
        gaps_us.repeat(100).iter().filter(wait).count()
    }

    #[test]
    fn looks_only_while_most_waits_are_short() {
        let (mut busy_poll, mut now) = (BusyPoll::new(LIMIT), Instant::now());
        assert_eq!(looks(&mut busy_poll, &mut now, &[2000, 150, 50]), 0);
        assert!(looks(&mut busy_poll, &mut now, &[200]) >= 84);
        assert_eq!(
            looks(&mut busy_poll, &mut now, &[200, 200, 200, 200, 3000]),
            500
        );
        assert!(looks(&mut busy_poll, &mut now, &[3000]) <= 5);
    }

    #[test]
    fn one_look_ends_at_the_limit() {
        let (mut busy_poll, mut now) = (BusyPoll::new(LIMIT), Instant::now());
        looks(&mut busy_poll, &mut now, &[10]);
        assert!(busy_poll.keeps_looking(now));
        assert!(!busy_poll.keeps_looking(now + LIMIT));
        assert_eq!(looks(&mut BusyPoll::new(Duration::ZERO), &mut now, &[0]), 0);
    }

    #[test]
    fn crowded_core_is_left_to_the_others_for_a_while() {
        let (mut busy_poll, mut now) = (BusyPoll::new(LIMIT), Instant::now());
        looks(&mut busy_poll, &mut now, &[10]);
        (0..3).for_each(|_| busy_poll.handle_yield(now - LIMIT, now));
        assert_eq!(looks(&mut busy_poll, &mut now, &[10]), 0);
        now += CROWDED_PAUSE;
        assert_eq!(looks(&mut busy_poll, &mut now, &[10]), 100);
    }
}
