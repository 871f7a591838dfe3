//! Decides whether a shard that has run out of work keeps polling or goes to sleep.
//!
//! Waking up takes longer than handling a message, and on a virtual machine sometimes milliseconds.
//! Polling burns the core, so it is done only while most waits are short and no other thread needs
//! the core. A score keeps track of both.

use std::time::{Duration, Instant};

/// The shard polls while its score is at least this. Each wait within the limit adds 1.
const POLLING_SCORE: u8 = 16;
const MAX_SCORE: u8 = 2 * POLLING_SCORE;
const LONG_WAIT_PENALTY: u8 = 4;
const CONTENTION_PENALTY: u8 = 8;
/// If a yield takes longer than this, another thread had real work for the core.
const CONTENDED_YIELD: Duration = Duration::from_micros(100);
/// For how long a shard does not poll after contention has brought its score down.
const CONTENTION_PAUSE: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(super) struct BusyPoll {
    limit: Duration,
    score: u8,
    idle_since: Option<Instant>,
    paused_until: Option<Instant>,
}

impl BusyPoll {
    /// It never polls for longer than `limit` at a stretch.
    pub(super) fn new(limit: Duration) -> Self {
        Self {
            limit,
            score: 0,
            idle_since: None,
            paused_until: None,
        }
    }

    pub(super) fn handle_work(&mut self, now: Instant) {
        match self.idle_since.take() {
            Some(since) if now - since < self.limit => self.score = (self.score + 1).min(MAX_SCORE),
            Some(_) => self.score = self.score.saturating_sub(LONG_WAIT_PENALTY),
            None => {}
        }
    }

    /// Notes that there is no work, and returns whether to poll once more.
    pub(super) fn handle_idle(&mut self, now: Instant) -> bool {
        let since = *self.idle_since.get_or_insert(now);
        self.score >= POLLING_SCORE
            && now - since < self.limit
            && self.paused_until.is_none_or(|until| until <= now)
    }

    /// Notes that the shard yielded its core from `from` until `now`.
    pub(super) fn handle_yield(&mut self, from: Instant, now: Instant) {
        if now - from > CONTENDED_YIELD {
            self.score = self.score.saturating_sub(CONTENTION_PENALTY);
            self.paused_until = (self.score < POLLING_SCORE).then(|| now + CONTENTION_PAUSE);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: Duration = Duration::from_micros(400);

    /// Waits for each of `gaps_us` in turn, a hundred times over. Returns how many of the waits
    /// began with polling.
    fn polled_waits(busy_poll: &mut BusyPoll, now: &mut Instant, gaps_us: &[u64]) -> usize {
        let mut count = 0;
        for gap_us in gaps_us.repeat(100) {
            count += usize::from(busy_poll.handle_idle(*now));
            *now += Duration::from_micros(gap_us);
            busy_poll.handle_work(*now);
        }
        count
    }

    #[test]
    fn polls_only_while_most_waits_are_short() {
        let mut busy_poll = BusyPoll::new(LIMIT);
        let mut now = Instant::now();
        assert_eq!(polled_waits(&mut busy_poll, &mut now, &[2000, 150, 50]), 0);
        assert!(polled_waits(&mut busy_poll, &mut now, &[200]) >= 84);
        assert_eq!(
            polled_waits(&mut busy_poll, &mut now, &[200, 200, 200, 200, 3000]),
            500
        );
        assert!(polled_waits(&mut busy_poll, &mut now, &[3000]) <= 5);
    }

    #[test]
    fn polling_ends_at_the_limit() {
        let mut busy_poll = BusyPoll::new(LIMIT);
        let mut now = Instant::now();
        polled_waits(&mut busy_poll, &mut now, &[10]);
        assert!(busy_poll.handle_idle(now));
        assert!(!busy_poll.handle_idle(now + LIMIT));
        assert_eq!(
            polled_waits(&mut BusyPoll::new(Duration::ZERO), &mut now, &[0]),
            0
        );
    }

    #[test]
    fn contended_core_is_left_to_the_others_for_a_while() {
        let mut busy_poll = BusyPoll::new(LIMIT);
        let mut now = Instant::now();
        polled_waits(&mut busy_poll, &mut now, &[10]);
        for _ in 0..3 {
            busy_poll.handle_yield(now - LIMIT, now);
        }
        assert_eq!(polled_waits(&mut busy_poll, &mut now, &[10]), 0);
        now += CONTENTION_PAUSE;
        assert_eq!(polled_waits(&mut busy_poll, &mut now, &[10]), 100);
    }
}
