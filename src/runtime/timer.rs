//! A shard's one timer, set for the earliest of its deadlines.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::base::{Clock, SystemClock};

/// A far deadline is approached in steps, which keeps it within what the ring's timers can express.
const MAX_SLEEP: Duration = Duration::from_secs(3600);

#[derive(Debug, Default)]
pub(crate) struct Timer {
    armed: Option<(Duration, glommio::timer::Timer)>,
}

impl Timer {
    /// Ready once the steady clock has reached `deadline`. The task may also be woken before that.
    pub(crate) fn poll_until(&mut self, deadline: Duration, context: &mut Context) -> Poll<()> {
        let now = SystemClock.steady();
        if deadline <= now {
            return Poll::Ready(());
        }
        // glommio leaks a little each time a timer is polled, so each is polled once, and replaced only by a sooner one.
        if self
            .armed
            .as_ref()
            .is_none_or(|&(armed, _)| armed <= now || deadline < armed)
        {
            let sleep = MAX_SLEEP.min(deadline - now);
            let (_, timer) = self
                .armed
                .insert((now + sleep, glommio::timer::Timer::new(sleep)));
            return Pin::new(timer).poll(context).map(drop);
        }
        Poll::Pending
    }
}
