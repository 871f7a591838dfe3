//! The threads that make a shard's blocking file calls where there is no ring.
//!
//! A shard has one at first. It gets another whenever a call finds all of them busy, so that a read
//! does not wait behind a sync.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::{io, mem};

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::sync::oneshot;

/// Further calls wait for one of these.
const MAX_THREADS: usize = 16;

thread_local! {
    static CURRENT: RefCell<Option<Rc<DiskThreads>>> = const { RefCell::new(None) };
}

/// The executor [installs](Self::install) one, and files find it through
/// [`current`](Self::current).
pub(super) struct DiskThreads {
    shared: Arc<Shared>,
    threads: RefCell<Vec<JoinHandle<()>>>,
    /// The CPUs that the shard's thread had before it was pinned. On the shard's own CPU, a call
    /// would compete with the shard.
    cpus: CpuSet,
}

/// The lock is held only to pass a job, and never during a file call.
#[derive(Default)]
struct Shared {
    queue: Mutex<JobQueue>,
    has_changed: Condvar,
}

#[derive(Default)]
struct JobQueue {
    jobs: VecDeque<Job>,
    /// How many threads are inside a file call.
    busy_count: usize,
    is_closed: bool,
}

/// Makes a file call, and returns what passes its result on. A thread counts as free in between,
/// so the call that follows from that result does not start another thread.
type Job = Box<dyn FnOnce() -> Reply + Send>;
type Reply = Box<dyn FnOnce()>;

impl DiskThreads {
    /// Starts the first thread. Call it before the calling thread is pinned.
    pub(super) fn new() -> io::Result<Self> {
        let threads = Self {
            shared: Arc::default(),
            threads: RefCell::default(),
            cpus: sched_getaffinity(None)?,
        };
        threads.add_thread()?;
        Ok(threads)
    }

    pub(super) fn install(self) {
        CURRENT.set(Some(Rc::new(self)));
    }

    pub(super) fn uninstall() {
        CURRENT.take();
    }

    /// `None` on a thread that has a ring.
    pub(super) fn current() -> Option<Rc<Self>> {
        CURRENT.with_borrow(Clone::clone)
    }

    /// Makes `call` on one of the threads. As on the ring, dropping the future does not cancel it.
    pub(super) async fn run<T: Send + 'static>(
        &self,
        call: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let (sender, result) = oneshot::channel();
        self.submit(Box::new(move || {
            let result = call();
            Box::new(move || _ = sender.send(result))
        }));
        result.await.expect("every job is run")
    }

    fn submit(&self, job: Job) {
        let mut queue = self.shared.lock();
        queue.jobs.push_back(job);
        let wanted_count = queue.busy_count + queue.jobs.len();
        drop(queue);
        self.shared.has_changed.notify_one();
        if self.threads.borrow().len() < wanted_count.min(MAX_THREADS) {
            // If no thread can be started, the job waits for one of those that there are.
            _ = self.add_thread();
        }
    }

    fn add_thread(&self) -> io::Result<()> {
        let shared = self.shared.clone();
        let cpus = self.cpus;
        let builder = thread::Builder::new().name("disk".into());
        let thread = builder.spawn(move || {
            _ = sched_setaffinity(None, &cpus);
            while let Some(job) = shared.take_job() {
                let reply = job();
                shared.lock().busy_count -= 1;
                reply();
            }
        })?;
        self.threads.borrow_mut().push(thread);
        Ok(())
    }
}

/// Waits for the calls that have been submitted.
impl Drop for DiskThreads {
    fn drop(&mut self) {
        self.shared.lock().is_closed = true;
        self.shared.has_changed.notify_all();
        for thread in mem::take(self.threads.get_mut()) {
            _ = thread.join();
        }
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, JobQueue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Waits for a job. It is `None` once the queue is closed and empty.
    fn take_job(&self) -> Option<Job> {
        let must_wait = |queue: &mut JobQueue| queue.jobs.is_empty() && !queue.is_closed;
        let mut queue = self
            .has_changed
            .wait_while(self.lock(), must_wait)
            .unwrap_or_else(PoisonError::into_inner);
        let job = queue.jobs.pop_front()?;
        queue.busy_count += 1;
        Some(job)
    }
}
