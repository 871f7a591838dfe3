//! The two ways in which a shard can reach its disk.

/// Both give the same guarantees and write the same files. Sockets use epoll under either.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IoBackend {
    /// The shard submits file operations to a ring of its own.
    IoUring,
    /// The shard passes file operations to threads, which make blocking calls.
    Epoll,
}
