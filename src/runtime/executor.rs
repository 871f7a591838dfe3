//! Runs a shard's tasks on one CPU, on io_uring.

use std::ffi::CString;
use std::io;
use std::time::Duration;

use glommio::{GlommioError, LocalExecutor, LocalExecutorBuilder, Placement};
use rustix::process::{Resource, getrlimit};

use super::busy_poll::BusyPoll;
use super::direct_file::with_errno;
use super::ring::on_ring;
use super::scheduler;

/// In effect never. The scheduler yields by itself, for the reason that [`ring`](super::ring) gives.
const PREEMPT_INTERVAL: Duration = Duration::from_secs(3600);
/// The buffers that are registered with the ring. They count as locked memory.
const IO_MEMORY_BYTES: usize = 64 << 10;
/// glommio refuses to start with less.
const MIN_LOCKED_BYTES: u64 = 512 << 10;
const RING_DEPTH: usize = 512;

#[derive(Debug, thiserror::Error)]
pub(crate) enum StartError {
    #[error(
        "too little locked memory for io_uring: raise the limit with `ulimit -l 8192`, \
         LimitMEMLOCK=8M in systemd, or --ulimit memlock=8388608 in Docker"
    )]
    LockedMemory,
    #[error(
        "io_uring is blocked ({0}). In Docker, pass --security-opt seccomp=tuning/seccomp.json; \
         on a host, use Linux 5.8 or later with the sysctl kernel.io_uring_disabled=0"
    )]
    Blocked(String),
    #[error("cannot start a shard: {0}")]
    Other(String),
}

/// The CPUs to run on: those of the affinity mask, but no more than the cgroup's quota allows.
pub(crate) fn usable_cpus() -> io::Result<Vec<usize>> {
    let allowed = core_affinity::get_core_ids().ok_or_else(io::Error::last_os_error)?;
    Ok(allowed
        .into_iter()
        .map(|core| core.id)
        .take(std::thread::available_parallelism()?.get())
        .collect())
}

/// Pins this thread to `cpu`, and runs `main` and the tasks that it spawns until `main` ends. With
/// nothing to do, the thread polls for at most `busy_poll` before it sleeps.
///
/// The thread takes `name` only after glommio has started its helper thread, so that the helper
/// inherits the name that the thread had before.
pub(crate) fn run_pinned<T>(
    name: &str,
    cpu: usize,
    busy_poll: Duration,
    main: impl Future<Output = T>,
) -> Result<T, StartError> {
    let executor = LocalExecutorBuilder::new(Placement::Fixed(cpu))
        .preempt_timer(PREEMPT_INTERVAL)
        .io_memory(IO_MEMORY_BYTES)
        .ring_depth(RING_DEPTH)
        .make()
        .map_err(explain)?;
    if let Ok(name) = CString::new(name) {
        _ = rustix::thread::set_name(&name);
    }
    run_on(&executor, main, busy_poll).map_err(|error| StartError::Other(error.to_string()))
}

/// Runs work on a [`DirectDisk`](super::disk::DirectDisk) to its end, on a thread that is not a
/// shard.
pub fn block_on<T>(work: impl Future<Output = T>) -> io::Result<T> {
    let builder = LocalExecutorBuilder::default().preempt_timer(PREEMPT_INTERVAL);
    let executor = builder.io_memory(0).make().map_err(with_errno)?;
    run_on(&executor, work, Duration::ZERO)
}

fn run_on<T>(
    executor: &LocalExecutor,
    main: impl Future<Output = T>,
    busy_poll: Duration,
) -> io::Result<T> {
    let main = async {
        let result = main.await;
        finish_helper_work().await;
        result
    };
    executor.run(scheduler::run(main, BusyPoll::new(busy_poll)))
}

/// Names the likely cause of a failure to start, and its remedy.
fn explain(error: GlommioError<()>) -> StartError {
    let locked_limit = getrlimit(Resource::Memlock).current;
    if locked_limit.is_some_and(|limit| limit < MIN_LOCKED_BYTES) {
        return StartError::LockedMemory;
    }
    match error.raw_os_error() {
        Some(libc::ENOMEM) => StartError::LockedMemory,
        Some(libc::EPERM | libc::EACCES | libc::ENOSYS) => StartError::Blocked(error.to_string()),
        _ => StartError::Other(error.to_string()),
    }
}

/// Waits for what cancelled futures have left with glommio's helper thread. That thread panics if
/// the executor is gone by the time it has a result.
async fn finish_helper_work() {
    on_ring(glommio::executor().spawn_blocking(|| ())).await;
}
