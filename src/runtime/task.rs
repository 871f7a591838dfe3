//! How a shard's tasks take turns with the ring, and how other threads wake them.
//!
//! glommio can go to sleep with a task still runnable: if its preemption timer, or a wake-up from another thread,
//! completes just as it is about to run the tasks, it concludes that there are none. So Lepus uses neither. A task gives
//! way by waiting for a poll that is always ready, and other threads ring an eventfd that the ring polls like a socket.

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
/// glommio still wakes itself now and then, for its helper thread. This bounds the rare sleep that comes of it.
const BACKSTOP: Duration = Duration::from_millis(250);

thread_local! {
    /// The doorbell of this thread's main task, and the task's own waker, which must not leave the thread.
    static MAIN_TASK: RefCell<Option<(RawFd, Waker)>> = const { RefCell::new(None) };
    /// Whether the main task's doorbell has rung since it last ran.
    static HAS_RUNG: Cell<bool> = const { Cell::new(false) };
    static IS_HURRIED: Cell<bool> = const { Cell::new(false) };
}

struct Doorbell(OwnedFd);

impl Wake for Doorbell {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        MAIN_TASK.with_borrow(|main| match main {
            Some((doorbell, task)) if *doorbell == self.0.as_raw_fd() => {
                HAS_RUNG.set(true);
                task.wake_by_ref();
            }
            // It fails only if the count is about to overflow, and then the bell is ringing already.
            _ => _ = rustix::io::write(&self.0, &1u64.to_ne_bytes()),
        });
    }
}

/// Runs an executor's main task. The waker that it is polled with may be used on any thread. While the task waits, the
/// ring is polled for as long as `vigil` sees fit.
pub(super) async fn run_main<T>(
    main: impl Future<Output = T>,
    mut busy_poll: BusyPoll,
) -> io::Result<T> {
    let doorbell = Arc::new(Doorbell(new_eventfd()?));
    let (ready_waker, mut ringing, mut look) = (
        PollableFd::new(doorbell.0.as_raw_fd())?,
        PollState::new(),
        PollState::new(),
    );
    let waker = Waker::from(doorbell.clone());
    let mut backstop = Timer::default();
    let (mut main, mut is_looking) = (pin!(main), false);
    let main = poll_fn(|task| {
        MAIN_TASK.with_borrow_mut(|main| {
            _ = main.get_or_insert_with(|| (ready_waker.as_raw_fd(), task.waker().clone()))
        });
        while ready_waker.poll_readable(task, &mut ringing).is_ready() {
            _ = rustix::io::read(&doorbell.0, &mut [0; 8]);
            HAS_RUNG.set(true);
        }
        _ = backstop.poll_until(SystemClock.steady() + BACKSTOP, task);
        let has_work = HAS_RUNG.take();
        if has_work {
            busy_poll.handle_work(Instant::now());
        }
        if (has_work || !is_looking)
            && let Poll::Ready(result) = main.as_mut().poll(&mut Context::from_waker(&waker))
        {
            return Poll::Ready(result);
        }
        let now = Instant::now();
        is_looking = !HAS_RUNG.get() && busy_poll.keeps_looking(now);
        if is_looking && !has_work {
            std::thread::yield_now();
            busy_poll.handle_yield(now, Instant::now());
        }
        while is_looking && ready_waker.poll_writable(task, &mut look).is_ready() {}
        Poll::Pending
    });
    let result = in_slices(main)?.await;
    MAIN_TASK.take();
    Ok(result)
}

/// Starts a task that ends by itself, since glommio leaks one that is cancelled. Its waker must stay on this thread.
pub(crate) fn spawn(task: impl Future<Output = ()> + 'static) -> io::Result<()> {
    glommio::spawn_local(in_slices(task)?).detach();
    Ok(())
}

/// Has the next task give way before it does anything. The ring submits nothing until all have, and the disk would idle.
pub(super) fn hurry() {
    IS_HURRIED.set(true);
}

/// Lets the ring be served whenever `task` has worked for a [`SLICE`].
fn in_slices<T>(task: impl Future<Output = T>) -> io::Result<impl Future<Output = T>> {
    let always_writable = new_eventfd()?;
    Ok(async move {
        let ring = PollableFd::new(always_writable).expect("a task runs on an executor");
        let (mut task, mut round_trip, mut worked) = (pin!(task), PollState::new(), Duration::ZERO);
        poll_fn(|context| {
            if IS_HURRIED.take() {
                worked = SLICE;
            }
            if worked >= SLICE {
                _ = ready!(ring.poll_writable(context, &mut round_trip));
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
