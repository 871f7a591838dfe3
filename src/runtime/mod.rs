//! The executor, sockets, timers and files of a shard. No other module may name glommio.
//!
//! A shard reaches the machine only through the traits [`Runtime`], [`Socket`], [`disk::Disk`] and
//! [`Clock`](crate::base::Clock). The seeded simulation implements the same traits.

mod aligned_buf;
mod busy_poll;
mod direct_disk;
pub mod disk;
mod disk_threads;
mod executor;
mod file_closer;
mod inbox;
mod linux;
mod listener;
pub(crate) mod machine;
mod reactor;
mod ring;
mod ring_file;
mod scheduler;
mod socket;
mod task;
mod tcp_socket;
#[cfg(test)]
mod tests;
mod threaded_file;
mod timer;

use std::io;
use std::path::Path;
use std::task::{Context, Poll};
use std::time::Duration;

pub use self::aligned_buf::AlignedBuf;
pub(crate) use self::executor::Executor;
pub use self::inbox::Inbox;
pub(crate) use self::linux::Linux;
pub(crate) use self::listener::{Port, listen};
pub use self::socket::{AcceptedSocket, PeerState, Socket};

/// What one shard needs of the thread that it runs on.
pub trait Runtime: 'static {
    type Disk: disk::Disk;

    /// Whether the shard checks all its state after each turn. That is far too slow for real use.
    const CHECKS_INVARIANTS: bool = false;

    /// Opens the directory of one log.
    fn open_disk(&mut self, path: &Path) -> io::Result<Self::Disk>;

    /// Starts a task on the shard's thread. It must end by itself.
    fn spawn(&mut self, task: impl Future<Output = ()> + 'static) -> io::Result<()>;

    /// Ready once the steady clock has reached `deadline`. The task may also be woken before that.
    fn poll_timer(&mut self, deadline: Duration, task: &mut Context) -> Poll<()>;

    /// A seed for the shard's random choices, such as generated names and election timeouts.
    fn random_seed(&mut self) -> io::Result<u64>;
}
