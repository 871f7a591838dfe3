//! The runtime of a real shard: sockets and timers through epoll, and direct I/O through the
//! thread's [`IoBackend`](crate::base::IoBackend).

use std::io;
use std::path::Path;
use std::task::{Context, Poll};
use std::time::Duration;

use super::direct_disk::DirectDisk;
use super::timer::Timer;
use super::{Runtime, task};

/// It works only inside [`Executor::run`](super::Executor::run).
#[derive(Debug, Default)]
pub(crate) struct Linux {
    timer: Timer,
}

impl Runtime for Linux {
    type Disk = DirectDisk;

    fn open_disk(&mut self, path: &Path) -> io::Result<DirectDisk> {
        DirectDisk::open(path)
    }

    fn spawn(&mut self, task: impl Future<Output = ()> + 'static) -> io::Result<()> {
        task::spawn(task);
        Ok(())
    }

    fn poll_timer(&mut self, deadline: Duration, task: &mut Context) -> Poll<()> {
        self.timer.poll_until(deadline, task)
    }

    fn random_seed(&mut self) -> io::Result<u64> {
        getrandom::u64().map_err(io::Error::other)
    }
}
