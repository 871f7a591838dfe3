//! Runs a thread's tasks, with file operations on io_uring or on disk threads.

use std::ffi::CString;
use std::io;
use std::time::Duration;

use glommio::{GlommioError, LocalExecutor, LocalExecutorBuilder, Placement};
use rustix::process::{Resource, getrlimit};

use super::busy_poll::BusyPoll;
use super::disk_threads::DiskThreads;
use super::ring::on_ring;
use super::scheduler;
use crate::base::IoBackend;

/// In effect never. The scheduler yields by itself, for the reason that [`ring`](super::ring) gives.
const PREEMPT_INTERVAL: Duration = Duration::from_secs(3600);
/// The buffers that are registered with the ring. They count as locked memory.
const IO_MEMORY_BYTES: usize = 64 << 10;
/// glommio refuses to start with less.
const MIN_LOCKED_BYTES: u64 = 512 << 10;
const RING_DEPTH: usize = 512;

/// Make it and [`run`](Self::run) it on the same thread.
pub(crate) struct Executor(Backend);

enum Backend {
    Ring(Box<LocalExecutor>),
    Threads(Box<DiskThreads>),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum StartError {
    #[error(
        "io_uring has too little locked memory. Raise the limit with `ulimit -l 8192`, \
         LimitMEMLOCK=8M in systemd, or --ulimit memlock=8388608 in Docker"
    )]
    LockedMemory,
    #[error(
        "io_uring is not available ({0}). It needs Linux 5.8, the sysctl \
         kernel.io_uring_disabled=0, and in a container the seccomp profile tuning/seccomp.json"
    )]
    NoRing(String),
    #[error("cannot start a disk thread: {0}")]
    NoThread(io::Error),
}

impl Executor {
    /// Pins this thread to `cpu`, if one is given.
    pub(crate) fn new(backend: IoBackend, cpu: Option<usize>) -> Result<Self, StartError> {
        match backend {
            IoBackend::IoUring => {
                let placement = cpu.map_or(Placement::Unbound, Placement::Fixed);
                let builder = LocalExecutorBuilder::new(placement)
                    .preempt_timer(PREEMPT_INTERVAL)
                    .io_memory(IO_MEMORY_BYTES)
                    .ring_depth(RING_DEPTH);
                let executor = builder.make().map_err(explain)?;
                Ok(Self(Backend::Ring(Box::new(executor))))
            }
            IoBackend::Epoll => {
                let threads = DiskThreads::new().map_err(StartError::NoThread)?;
                if let Some(id) = cpu {
                    // A shard that cannot be pinned works all the same.
                    core_affinity::set_for_current(core_affinity::CoreId { id });
                }
                Ok(Self(Backend::Threads(Box::new(threads))))
            }
        }
    }

    /// Names this thread. Doing so only now lets glommio's helper thread keep the earlier name.
    pub(crate) fn name_thread(&self, name: &str) {
        if let Ok(name) = CString::new(name) {
            _ = rustix::thread::set_name(&name);
        }
    }

    /// Runs `main` and the tasks that it spawns until `main` ends. With nothing to do, the thread
    /// polls for at most `busy_poll` before it sleeps.
    pub(crate) fn run<T>(
        self,
        busy_poll: Duration,
        main: impl Future<Output = T>,
    ) -> io::Result<T> {
        let busy_poll = BusyPoll::new(busy_poll);
        match self.0 {
            Backend::Ring(executor) => {
                let main = async {
                    let result = main.await;
                    finish_helper_work().await;
                    result
                };
                executor.run(scheduler::run(main, IoBackend::IoUring, busy_poll))
            }
            Backend::Threads(threads) => {
                threads.install();
                // Without a ring, the scheduler does all its waiting itself.
                let scheduler = scheduler::run(main, IoBackend::Epoll, busy_poll);
                let result = futures_lite::future::block_on(scheduler);
                DiskThreads::uninstall();
                result
            }
        }
    }
}

/// Runs work on a [`DirectDisk`](super::disk::DirectDisk) to its end, on a thread that is not a
/// shard.
pub fn block_on<T>(backend: IoBackend, work: impl Future<Output = T>) -> io::Result<T> {
    let executor = Executor::new(backend, None).map_err(io::Error::other)?;
    executor.run(Duration::ZERO, work)
}

/// Names the likely cause of a failure to set up a ring, and its remedy.
fn explain(error: GlommioError<()>) -> StartError {
    let locked_limit = getrlimit(Resource::Memlock).current;
    let has_low_limit = locked_limit.is_some_and(|limit| limit < MIN_LOCKED_BYTES);
    if has_low_limit || error.raw_os_error() == Some(libc::ENOMEM) {
        return StartError::LockedMemory;
    }
    StartError::NoRing(error.to_string())
}

/// Waits for what cancelled futures have left with glommio's helper thread. That thread panics if
/// the executor is gone by the time it has a result.
async fn finish_helper_work() {
    on_ring(glommio::executor().spawn_blocking(|| ())).await;
}
