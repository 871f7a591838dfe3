//! Runs all of a thread's tasks, and chooses where the thread waits.
//!
//! It waits in the [`Reactor`]. With io_uring it is itself one task of glommio, and while a file
//! operation is under way it waits in the ring, which then watches the reactor too.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::{Duration, Instant};
use std::{io, mem};

use super::busy_poll::BusyPoll;
use super::reactor::{Reactor, Wait};
use super::ring::Ring;
use super::task::Tasks;
use crate::base::IoBackend;

/// How long busy tasks may keep events and completions waiting.
const MAX_BUSY_TIME: Duration = Duration::from_micros(200);

struct Scheduler {
    // Fields drop in order, and each of these may use the later ones.
    tasks: Tasks,
    ring: Option<Ring>,
    reactor: Rc<Reactor>,
    busy_poll: BusyPoll,
    /// When the reactor's events, and the ring's completions, were last taken.
    reactor_served_at: Instant,
    ring_served_at: Instant,
}

/// Runs `main`, and the tasks that it spawns, until `main` ends. With nothing to do, the thread
/// polls for as long as `busy_poll` allows before it sleeps.
pub(super) async fn run<T>(
    main: impl Future<Output = T>,
    backend: IoBackend,
    busy_poll: BusyPoll,
) -> io::Result<T> {
    let mut scheduler = Scheduler::new(backend, busy_poll)?;
    if scheduler.ring.is_some() {
        let executor_waker = poll_fn(|task| Poll::Ready(task.waker().clone())).await;
        scheduler.tasks.set_executor_waker(executor_waker);
    }
    let mut main = pin!(main);
    loop {
        if let Poll::Ready(result) = scheduler.tasks.poll_main(main.as_mut()) {
            return Ok(result);
        }
        scheduler.tasks.poll_spawned();
        if scheduler.tasks.is_any_woken() {
            scheduler.serve_if_due().await?;
        } else {
            scheduler.wait_for_work().await?;
        }
    }
}

impl Scheduler {
    fn new(backend: IoBackend, busy_poll: BusyPoll) -> io::Result<Self> {
        let tasks = Tasks::new()?;
        let reactor = Reactor::install(tasks.eventfd())?;
        let ring = match backend {
            IoBackend::IoUring => Some(Ring::new(&reactor)?),
            IoBackend::Epoll => None,
        };
        Ok(Self {
            tasks,
            ring,
            reactor,
            busy_poll,
            reactor_served_at: Instant::now(),
            ring_served_at: Instant::now(),
        })
    }

    fn is_ring_in_use(&self) -> bool {
        self.ring.as_ref().is_some_and(Ring::is_in_use)
    }

    /// Takes events and completions between the tasks' turns, without waiting for any.
    async fn serve_if_due(&mut self) -> io::Result<()> {
        let now = Instant::now();
        let may_have_completions =
            self.is_ring_in_use() && now - self.ring_served_at >= MAX_BUSY_TIME;
        let has_submissions = self.ring.as_ref().is_some_and(Ring::has_submissions);
        if has_submissions || may_have_completions {
            self.serve_ring().await;
        }
        if now - self.reactor_served_at >= MAX_BUSY_TIME {
            self.serve_reactor()?;
        }
        Ok(())
    }

    async fn wait_for_work(&mut self) -> io::Result<()> {
        while !self.tasks.is_any_woken() {
            if self.busy_poll.handle_idle(Instant::now()) {
                self.poll_once().await?;
            } else if self.is_ring_in_use() {
                self.sleep_in_ring().await?;
            } else {
                self.sleep_in_reactor()?;
            }
        }
        self.busy_poll.handle_work(Instant::now());
        Ok(())
    }

    async fn poll_once(&mut self) -> io::Result<()> {
        if self.is_ring_in_use() {
            self.serve_ring().await;
        }
        self.serve_reactor()?;
        if !self.tasks.is_any_woken() {
            std::thread::yield_now();
            self.busy_poll
                .handle_yield(self.reactor_served_at, Instant::now());
        }
        Ok(())
    }

    fn sleep_in_reactor(&mut self) -> io::Result<()> {
        let wait = if self.tasks.begin_sleep() {
            Wait::UntilReady
        } else {
            Wait::NotAtAll
        };
        self.reactor.collect_events(wait)?;
        self.tasks.end_sleep();
        self.wake_for_events();
        Ok(())
    }

    async fn sleep_in_ring(&mut self) -> io::Result<()> {
        let mut has_events = false;
        let mut has_slept = false;
        if let Some(ring) = &mut self.ring
            && self.tasks.begin_sleep()
        {
            poll_fn(|task| {
                has_events = ring.poll_reactor(task).is_ready();
                if has_events || mem::replace(&mut has_slept, true) {
                    Poll::Ready(())
                } else {
                    Poll::Pending
                }
            })
            .await;
        }
        if has_slept {
            self.ring_served_at = Instant::now();
        }
        self.tasks.end_sleep();
        if has_events {
            self.serve_reactor()?;
        }
        Ok(())
    }

    async fn serve_ring(&mut self) {
        if let Some(ring) = &mut self.ring {
            poll_fn(|task| ring.poll_pass(task)).await;
        }
        self.ring_served_at = Instant::now();
    }

    fn serve_reactor(&mut self) -> io::Result<()> {
        self.reactor.collect_events(Wait::NotAtAll)?;
        self.wake_for_events();
        Ok(())
    }

    fn wake_for_events(&mut self) {
        self.reactor.dispatch_events();
        self.reactor_served_at = Instant::now();
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        Reactor::uninstall();
    }
}
