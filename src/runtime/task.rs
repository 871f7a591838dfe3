//! A thread's tasks, and how they are woken from any thread.
//!
//! A wake-up costs a system call only if it comes from another thread while this one sleeps.

use std::cell::RefCell;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::task::{Context, Poll, Wake, Waker};

use rustix::event::{EventfdFlags, eventfd};

type Spawned = Pin<Box<dyn Future<Output = ()>>>;

thread_local! {
    /// The tasks that have been started since the scheduler last looked.
    static SPAWNED: RefCell<Vec<Spawned>> = const { RefCell::new(Vec::new()) };
    static EXECUTOR_WAKER: RefCell<Option<ExecutorWaker>> = const { RefCell::new(None) };
}

/// glommio's own waker for the scheduler, which must not leave its thread.
struct ExecutorWaker {
    /// Identifies the scheduler.
    sleep: Arc<Sleep>,
    waker: Waker,
}

/// Starts a task on this thread. It is dropped if the main task ends first.
pub(super) fn spawn(task: impl Future<Output = ()> + 'static) {
    SPAWNED.with_borrow_mut(|spawned| spawned.push(Box::pin(task)));
}

/// The main task, which the scheduler holds itself, and those that have been spawned.
pub(super) struct Tasks {
    sleep: Arc<Sleep>,
    main: WakeState,
    spawned: Vec<(WakeState, Spawned)>,
}

struct WakeState {
    flag: Arc<WakeFlag>,
    waker: Waker,
}

struct WakeFlag {
    is_woken: AtomicBool,
    sleep: Arc<Sleep>,
}

/// A waker sets its task's flag and then reads `is_asleep`. The thread sets `is_asleep` and then
/// reads the flags. All four are sequentially consistent, so at least one sees the other.
struct Sleep {
    is_asleep: AtomicBool,
    eventfd: OwnedFd,
}

impl Tasks {
    pub(super) fn new() -> io::Result<Self> {
        let sleep = Arc::new(Sleep {
            is_asleep: AtomicBool::new(false),
            eventfd: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
        });
        Ok(Self {
            main: WakeState::new(&sleep),
            spawned: Vec::new(),
            sleep,
        })
    }

    /// It is written to when another thread wakes a task while this one sleeps.
    pub(super) fn eventfd(&self) -> BorrowedFd<'_> {
        self.sleep.eventfd.as_fd()
    }

    /// `waker` is woken when glommio wakes a task while this thread sleeps there.
    pub(super) fn set_executor_waker(&self, waker: Waker) {
        EXECUTOR_WAKER.set(Some(ExecutorWaker {
            sleep: self.sleep.clone(),
            waker,
        }));
    }

    pub(super) fn poll_main<T>(&self, main: Pin<&mut impl Future<Output = T>>) -> Poll<T> {
        self.main.poll_if_woken(main)
    }

    /// Polls once each of the spawned tasks that has been woken.
    pub(super) fn poll_spawned(&mut self) {
        SPAWNED.with_borrow_mut(|started| {
            for task in started.drain(..) {
                self.spawned.push((WakeState::new(&self.sleep), task));
            }
        });
        self.spawned
            .retain_mut(|(state, task)| state.poll_if_woken(task.as_mut()).is_pending());
    }

    pub(super) fn is_any_woken(&self) -> bool {
        self.main.is_woken()
            || self.spawned.iter().any(|(state, _)| state.is_woken())
            || SPAWNED.with_borrow(|started| !started.is_empty())
    }

    /// Returns whether the thread may sleep. Either way, call [`end_sleep`](Self::end_sleep) next.
    pub(super) fn begin_sleep(&self) -> bool {
        self.sleep.is_asleep.store(true, SeqCst);
        !self.is_any_woken()
    }

    pub(super) fn end_sleep(&self) {
        self.sleep.is_asleep.store(false, SeqCst);
    }
}

impl Drop for Tasks {
    fn drop(&mut self) {
        EXECUTOR_WAKER.take();
    }
}

impl WakeState {
    /// A new task counts as woken.
    fn new(sleep: &Arc<Sleep>) -> Self {
        let flag = Arc::new(WakeFlag {
            is_woken: AtomicBool::new(true),
            sleep: sleep.clone(),
        });
        Self {
            waker: flag.clone().into(),
            flag,
        }
    }

    fn is_woken(&self) -> bool {
        self.flag.is_woken.load(SeqCst)
    }

    fn poll_if_woken<F: Future + ?Sized>(&self, task: Pin<&mut F>) -> Poll<F::Output> {
        if !self.flag.is_woken.swap(false, SeqCst) {
            return Poll::Pending;
        }
        task.poll(&mut Context::from_waker(&self.waker))
    }
}

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        self.is_woken.store(true, SeqCst);
        // The load spares a busy thread's cache line a write from every other thread.
        let is_asleep = &self.sleep.is_asleep;
        if !is_asleep.load(SeqCst) || !is_asleep.swap(false, SeqCst) {
            return;
        }
        EXECUTOR_WAKER.with_borrow(|executor| match executor {
            Some(own) if Arc::ptr_eq(&own.sleep, &self.sleep) => own.waker.wake_by_ref(),
            // It fails only if the count would overflow, which takes 2^64 wake-ups.
            _ => _ = rustix::io::write(&self.sleep.eventfd, &1u64.to_ne_bytes()),
        });
    }
}
