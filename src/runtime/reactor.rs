//! Tells a thread's tasks when their sockets and timers are ready.
//!
//! It is one edge-triggered epoll instance. A socket is registered once, so a message costs no
//! system call here beyond its share of one wait. A wait has no timeout of its own, because the
//! kernel would have to start and cancel a timer for each. A timerfd stands in for that, and is set
//! again only for an earlier deadline.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;
use std::{fmt, io};

use foldhash::HashMap;
use rustix::buffer::spare_capacity;
use rustix::event::epoll::{self, CreateFlags, Event, EventData, EventFlags};
use rustix::io::Errno;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use super::Inbox;
use crate::base::{Clock, SystemClock};

/// The most events that one wait takes. Any others are left for the next.
const MAX_EVENTS: usize = 1024;

thread_local! {
    static CURRENT: RefCell<Option<Rc<Reactor>>> = const { RefCell::new(None) };
}

/// The scheduler [installs](Self::install) one, and [collects its events](Self::collect_events) whenever its tasks
/// have nothing to do, and regularly while they have. Sockets and timers find it through
/// [`current`](Self::current).
pub(super) struct Reactor {
    epoll: OwnedFd,
    events: RefCell<Vec<Event>>,
    /// By descriptor, which is also the data of their events.
    sockets: RefCell<HashMap<u64, Rc<Readiness>>>,
    timerfd: OwnedFd,
    /// When `timerfd` will fire. No timer is due before that.
    fires_at: Cell<Option<Duration>>,
    timers: RefCell<BTreeMap<TimerKey, Waker>>,
    timer_count: Cell<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Wait {
    UntilReady,
    /// Take only the events that have already happened.
    NotAtAll,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct TimerKey {
    /// By the steady clock.
    pub(super) deadline: Duration,
    /// Tells timers with the same deadline apart.
    number: u64,
}

/// What is known of one socket without asking the kernel.
#[derive(Debug)]
pub(super) struct Readiness {
    /// The socket clears each of these when a call has exhausted it, and an event sets it again.
    pub(super) is_readable: Cell<bool>,
    pub(super) is_writable: Cell<bool>,
    /// Whether a FIN or an error has arrived. No further event will say so.
    pub(super) has_ended: Cell<bool>,
    token: u64,
    ready: Arc<Inbox<u64>>,
}

impl Reactor {
    /// Makes this thread's reactor. A write to `eventfd` will end its wait.
    pub(super) fn install(eventfd: BorrowedFd) -> io::Result<Rc<Self>> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        let reactor = Rc::new(Self {
            epoll: epoll::create(CreateFlags::CLOEXEC)?,
            events: RefCell::new(Vec::with_capacity(MAX_EVENTS)),
            sockets: RefCell::default(),
            timerfd: timerfd_create(TimerfdClockId::Boottime, flags)?,
            fires_at: Cell::new(None),
            timers: RefCell::default(),
            timer_count: Cell::new(0),
        });
        // Each write and each expiry is an edge, so neither descriptor is ever read.
        reactor.watch(eventfd, EventFlags::IN)?;
        reactor.watch(reactor.timerfd.as_fd(), EventFlags::IN)?;
        CURRENT.set(Some(reactor.clone()));
        Ok(reactor)
    }

    pub(super) fn uninstall() {
        CURRENT.take();
    }

    pub(super) fn current() -> Rc<Self> {
        let current = CURRENT.with_borrow(Clone::clone);
        current.expect("sockets and timers are used only by a scheduler's tasks")
    }

    /// `token` is sent to `ready` each time that the socket becomes readable or writable again.
    pub(super) fn add_socket(
        &self,
        socket: BorrowedFd,
        token: u64,
        ready: Arc<Inbox<u64>>,
    ) -> io::Result<Rc<Readiness>> {
        self.watch(socket, EventFlags::IN | EventFlags::OUT | EventFlags::RDHUP)?;
        let readiness = Rc::new(Readiness {
            is_readable: Cell::new(true),
            is_writable: Cell::new(true),
            has_ended: Cell::new(false),
            token,
            ready,
        });
        self.sockets
            .borrow_mut()
            .insert(event_data(socket), readiness.clone());
        Ok(readiness)
    }

    /// Call it just before the socket is closed, which takes it out of the epoll instance.
    pub(super) fn remove_socket(&self, socket: BorrowedFd) {
        self.sockets.borrow_mut().remove(&event_data(socket));
    }

    /// Wakes `waker` once the steady clock has reached `deadline`.
    pub(super) fn add_timer(&self, deadline: Duration, waker: Waker) -> TimerKey {
        self.timer_count.update(|count| count + 1);
        let key = TimerKey {
            deadline,
            number: self.timer_count.get(),
        };
        self.timers.borrow_mut().insert(key, waker);
        self.fire_no_later_than(deadline);
        key
    }

    pub(super) fn remove_timer(&self, key: TimerKey) {
        self.timers.borrow_mut().remove(&key);
    }

    /// Takes the kernel's events. Call [`dispatch_events`](Self::dispatch_events) next.
    pub(super) fn collect_events(&self, wait: Wait) -> io::Result<()> {
        let timeout = (wait == Wait::NotAtAll).then(Timespec::default);
        let events = &mut *self.events.borrow_mut();
        match epoll::wait(&self.epoll, spare_capacity(events), timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Wakes whoever waits for the events that have been collected.
    pub(super) fn dispatch_events(&self) {
        let sockets = self.sockets.borrow();
        for Event { data, flags, .. } in self.events.borrow_mut().drain(..) {
            if let Some(socket) = sockets.get(&data.u64()) {
                socket.handle_event(flags);
            } else if data.u64() == event_data(self.timerfd.as_fd()) {
                self.fire_timers();
            }
        }
    }

    fn watch(&self, descriptor: BorrowedFd, flags: EventFlags) -> io::Result<()> {
        let data = EventData::new_u64(event_data(descriptor));
        epoll::add(&self.epoll, descriptor, data, flags | EventFlags::ET)?;
        Ok(())
    }

    fn fire_timers(&self) {
        self.fires_at.set(None);
        let now = SystemClock.steady();
        let mut timers = self.timers.borrow_mut();
        while let Some(timer) = timers.first_entry() {
            if now < timer.key().deadline {
                return self.fire_no_later_than(timer.key().deadline);
            }
            timer.remove().wake();
        }
    }

    fn fire_no_later_than(&self, deadline: Duration) {
        if self.fires_at.get().is_some_and(|time| time <= deadline) {
            return;
        }
        self.fires_at.set(Some(deadline));
        let once = Itimerspec {
            it_interval: Timespec::default(),
            it_value: Timespec {
                tv_sec: deadline.as_secs().try_into().unwrap_or(i64::MAX),
                tv_nsec: deadline.subsec_nanos().into(),
            },
        };
        timerfd_settime(&self.timerfd, TimerfdTimerFlags::ABSTIME, &once)
            .expect("the descriptor and the time are valid");
    }
}

impl fmt::Debug for Reactor {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Reactor").finish_non_exhaustive()
    }
}

/// The descriptor is readable whenever a wait would return at once.
impl AsFd for Reactor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

impl Readiness {
    fn handle_event(&self, flags: EventFlags) {
        let has_failed = flags.intersects(EventFlags::HUP | EventFlags::ERR);
        let has_ended = has_failed || flags.contains(EventFlags::RDHUP);
        let mut has_changed = false;
        if has_ended {
            self.has_ended.set(true);
        }
        if has_ended || flags.contains(EventFlags::IN) {
            has_changed |= !self.is_readable.replace(true);
        }
        if has_failed || flags.contains(EventFlags::OUT) {
            has_changed |= !self.is_writable.replace(true);
        }
        if has_changed {
            self.ready.send(self.token);
        }
    }
}

fn event_data(descriptor: BorrowedFd) -> u64 {
    descriptor.as_raw_fd() as u64
}
