//! A timer on the steady clock, for one task.

use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::reactor::{Reactor, TimerKey};
use crate::base::{Clock, SystemClock};

#[derive(Debug, Default)]
pub(crate) struct Timer {
    armed: Option<Armed>,
}

#[derive(Debug)]
struct Armed {
    reactor: Rc<Reactor>,
    key: TimerKey,
}

impl Timer {
    /// Ready once the steady clock has reached `deadline`. The task may also be woken before that.
    pub(crate) fn poll_until(&mut self, deadline: Duration, context: &mut Context) -> Poll<()> {
        let now = SystemClock.steady();
        if deadline <= now {
            return Poll::Ready(());
        }
        // A shard puts its deadline off in most turns. One early wake-up costs less than moving the
        // timer each time.
        let fires_in_time =
            |armed: &Armed| now < armed.key.deadline && armed.key.deadline <= deadline;
        if !self.armed.as_ref().is_some_and(fires_in_time) {
            let reactor = Reactor::current();
            let key = reactor.add_timer(deadline, context.waker().clone());
            self.armed = Some(Armed { reactor, key });
        }
        Poll::Pending
    }
}

impl Drop for Armed {
    fn drop(&mut self) {
        self.reactor.remove_timer(self.key);
    }
}
