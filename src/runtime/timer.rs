//! A shard's one timer, set for the earliest of its deadlines.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use crate::base::{Clock, SystemClock};

/// A far deadline is approached in steps, which keeps it within the range of the ring's timers.
const MAX_SLEEP: Duration = Duration::from_secs(3600);

#[derive(Debug, Default)]
pub(crate) struct Timer {
    armed: Option<Armed>,
}

#[derive(Debug)]
struct Armed {
    fires_at: Duration,
    timer: glommio::timer::Timer,
}

impl Timer {
    /// Ready once the steady clock has reached `deadline`. The task may also be woken before that.
    pub(crate) fn poll_until(&mut self, deadline: Duration, context: &mut Context) -> Poll<()> {
        let now = SystemClock.steady();
        if deadline <= now {
            return Poll::Ready(());
        }
        // glommio leaks a little each time that a timer is polled. So each is polled once, and is
        // replaced only when it has fired or would fire too late.
        if let Some(armed) = &self.armed
            && now < armed.fires_at
            && armed.fires_at <= deadline
        {
            return Poll::Pending;
        }
        let sleep = MAX_SLEEP.min(deadline - now);
        let armed = self.armed.insert(Armed {
            fires_at: now + sleep,
            timer: glommio::timer::Timer::new(sleep),
        });
        Pin::new(&mut armed.timer).poll(context).map(drop)
    }
}
