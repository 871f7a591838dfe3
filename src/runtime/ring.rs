//! Decides when the scheduler must return to glommio, which alone can serve the ring.
//!
//! One pass of glommio's loop takes several system calls, and a sleep there also takes a memory
//! barrier on every core. So the scheduler returns to it only while a file operation is under way.
//! Every such operation must therefore be wrapped in [`on_ring`], or it would never be submitted.
//!
//! glommio can go to sleep with a task still runnable. That happens if its preemption timer, or a
//! wake-up from another thread, completes just as it is about to run the tasks. So Lepus uses
//! neither. It comes back from glommio through a poll in the ring: of a descriptor that is always
//! ready, or of the reactor.

use std::cell::Cell;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use glommio::io::{PollState, PollableFd};
use glommio::timer::Timer;
use rustix::event::{EventfdFlags, eventfd};

use super::reactor::Reactor;

/// glommio's helper thread still wakes it across threads. This bounds the rare sleep that follows.
const MAX_SLEEP: Duration = Duration::from_millis(250);

thread_local! {
    static OPERATION_COUNT: Cell<usize> = const { Cell::new(0) };
    /// Whether glommio has been given something since the ring was last served.
    static HAS_SUBMISSIONS: Cell<bool> = const { Cell::new(false) };
}

/// Runs one of glommio's file operations.
pub(super) async fn on_ring<T>(operation: impl Future<Output = T>) -> T {
    struct UnderWay;

    impl Drop for UnderWay {
        fn drop(&mut self) {
            OPERATION_COUNT.set(OPERATION_COUNT.get() - 1);
        }
    }

    OPERATION_COUNT.set(OPERATION_COUNT.get() + 1);
    let _under_way = UnderWay;
    submit_soon();
    operation.await
}

/// Has the ring served before the next task runs. The disk would be idle until then.
pub(super) fn submit_soon() {
    HAS_SUBMISSIONS.set(true);
}

/// The scheduler's two ways to return to glommio. Each `poll_` method is given glommio's own task.
pub(super) struct Ring {
    always_ready: PollableFd<OwnedFd>,
    pass: PollState,
    reactor: PollableFd<RawFd>,
    reactor_poll: PollState,
    sleep_limit: Option<SleepLimit>,
}

struct SleepLimit {
    fires_at: Instant,
    _timer: Timer,
}

impl Ring {
    /// It must be dropped before `reactor`.
    pub(super) fn new(reactor: &Reactor) -> io::Result<Self> {
        Ok(Self {
            always_ready: PollableFd::new(eventfd(0, EventfdFlags::CLOEXEC)?)?,
            pass: PollState::new(),
            reactor: PollableFd::new(reactor.as_fd().as_raw_fd())?,
            reactor_poll: PollState::new(),
            sleep_limit: None,
        })
    }

    pub(super) fn has_submissions(&self) -> bool {
        HAS_SUBMISSIONS.get()
    }

    /// Whether the ring has anything to submit or to complete.
    pub(super) fn is_in_use(&self) -> bool {
        self.has_submissions() || OPERATION_COUNT.get() > 0
    }

    /// Ready once glommio has submitted what waits, and taken the completions, without sleeping.
    pub(super) fn poll_pass(&mut self, task: &mut Context) -> Poll<()> {
        let poll = self.always_ready.poll_writable(task, &mut self.pass);
        if poll.is_pending() {
            self.prepare_to_return(task);
        }
        poll.map(drop)
    }

    /// Ready if the reactor may have events. Otherwise the caller must return to glommio, which
    /// may sleep until the reactor has some, or until an operation completes.
    pub(super) fn poll_reactor(&mut self, task: &mut Context) -> Poll<()> {
        let poll = self.reactor.poll_readable(task, &mut self.reactor_poll);
        if poll.is_pending() {
            self.prepare_to_return(task);
        }
        poll.map(drop)
    }

    fn prepare_to_return(&mut self, task: &mut Context) {
        HAS_SUBMISSIONS.set(false);
        // glommio leaks a little each time that a timer is polled, so each is polled once.
        let now = Instant::now();
        let limit = self.sleep_limit.as_ref();
        if limit.is_none_or(|limit| limit.fires_at <= now) {
            let mut timer = Timer::new(MAX_SLEEP);
            _ = Pin::new(&mut timer).poll(task);
            self.sleep_limit = Some(SleepLimit {
                fires_at: now + MAX_SLEEP,
                _timer: timer,
            });
        }
    }
}
