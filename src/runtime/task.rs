//! How a shard's tasks take turns with the ring, and how other threads wake them.
//!
//! glommio can go to sleep with a task still runnable. That happens if its preemption timer, or a
//! wake-up from another thread, completes just as it is about to run the tasks. So Lepus uses
//! neither. A task yields by waiting for a ring poll that is always ready, and other threads write
//! to an eventfd that the ring polls like a socket.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker, ready};
use std::time::{Duration, Instant};

use glommio::io::{PollState, PollableFd};
use rustix::event::{EventfdFlags, eventfd};

use super::busy_poll::BusyPoll;
use super::timer::Timer;
use crate::base::{Clock, SystemClock};

/// How long a busy task may keep the ring's submissions and completions waiting.
const SLICE: Duration = Duration::from_micros(200);
/// glommio's helper thread still wakes it across threads. This bounds the rare sleep that follows.
const MAX_SLEEP: Duration = Duration::from_millis(250);

thread_local! {
    static MAIN_TASK: RefCell<Option<MainTask>> = const { RefCell::new(None) };
    /// Whether the main task has been woken since it last ran.
    static IS_WOKEN: Cell<bool> = const { Cell::new(false) };
    /// Whether the next task to run must first let the ring be served.
    static WANTS_SUBMIT: Cell<bool> = const { Cell::new(false) };
}

struct MainTask {
    /// Identifies the [`EventfdWaker`] that belongs to this thread.
    eventfd: RawFd,
    /// glommio's own waker, which must not leave the thread.
    waker: Waker,
}

/// Wakes a main task from any thread. From the task's own thread, that takes no system call.
struct EventfdWaker(OwnedFd);

impl Wake for EventfdWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        MAIN_TASK.with_borrow(|main| match main {
            Some(main) if main.eventfd == self.0.as_raw_fd() => {
                IS_WOKEN.set(true);
                main.waker.wake_by_ref();
            }
            _ => {
                // It fails only if the count would overflow, and then a wake-up is pending anyway.
                _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
            }
        });
    }
}

/// Runs an executor's main task, with a waker that may be used on any thread. While the task waits,
/// the ring is polled for as long as `busy_poll` allows.
pub(super) async fn run_main<T>(
    main: impl Future<Output = T>,
    mut busy_poll: BusyPoll,
) -> io::Result<T> {
    let eventfd = Arc::new(EventfdWaker(new_eventfd()?));
    let waker = Waker::from(eventfd.clone());
    let pollable = PollableFd::new(eventfd.0.as_raw_fd())?;
    let mut wake_up_poll = PollState::new();
    let mut spin_poll = PollState::new();
    let mut sleep_limit = Timer::default();
    let mut is_spinning = false;
    let mut main = pin!(main);
    let main = poll_fn(|task| {
        MAIN_TASK.with_borrow_mut(|main| {
            main.get_or_insert_with(|| MainTask {
                eventfd: pollable.as_raw_fd(),
                waker: task.waker().clone(),
            });
        });
        // The loop ends with a poll pending in the ring, ready for the next wake-up.
        while pollable.poll_readable(task, &mut wake_up_poll).is_ready() {
            _ = rustix::io::read(&eventfd.0, &mut [0; 8]);
            IS_WOKEN.set(true);
        }
        _ = sleep_limit.poll_until(SystemClock.steady() + MAX_SLEEP, task);

        let has_work = IS_WOKEN.take();
        if has_work {
            busy_poll.handle_work(Instant::now());
        }
        let is_empty_spin = is_spinning && !has_work;
        if !is_empty_spin
            && let Poll::Ready(result) = main.as_mut().poll(&mut Context::from_waker(&waker))
        {
            return Poll::Ready(result);
        }

        let now = Instant::now();
        is_spinning = !IS_WOKEN.get() && busy_poll.handle_idle(now);
        if is_spinning {
            if !has_work {
                std::thread::yield_now();
                busy_poll.handle_yield(now, Instant::now());
            }
            // An eventfd is always writable. So once this poll is pending, it brings the task back
            // after one pass of the ring, and the thread does not sleep.
            while pollable.poll_writable(task, &mut spin_poll).is_ready() {}
        }
        Poll::Pending
    });
    let result = in_slices(main)?.await;
    MAIN_TASK.take();
    Ok(result)
}

/// Starts a task. It must end by itself, since glommio leaks one that is cancelled, and its waker
/// must stay on this thread.
pub(super) fn spawn(task: impl Future<Output = ()> + 'static) -> io::Result<()> {
    glommio::spawn_local(in_slices(task)?).detach();
    Ok(())
}

/// Makes the next task yield before it does anything. The ring submits nothing until every task has
/// yielded, and the disk would be idle meanwhile.
pub(super) fn submit_soon() {
    WANTS_SUBMIT.set(true);
}

/// Lets the ring be served whenever `task` has worked for a [`SLICE`].
fn in_slices<T>(task: impl Future<Output = T>) -> io::Result<impl Future<Output = T>> {
    let always_writable = new_eventfd()?;
    Ok(async move {
        let pollable = PollableFd::new(always_writable).expect("a task runs on an executor");
        let mut task = pin!(task);
        let mut round_trip = PollState::new();
        let mut worked = Duration::ZERO;
        poll_fn(|context| {
            if WANTS_SUBMIT.take() {
                worked = SLICE;
            }
            if worked >= SLICE {
                _ = ready!(pollable.poll_writable(context, &mut round_trip));
                worked = Duration::ZERO;
            }
            let started = Instant::now();
            let poll: Poll<T> = task.as_mut().poll(context);
            worked += started.elapsed();
            poll
        })
        .await
    })
}

fn new_eventfd() -> io::Result<OwnedFd> {
    Ok(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?)
}
