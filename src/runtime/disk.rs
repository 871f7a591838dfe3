//! The files of one log, as its store sees them. The real ones use direct I/O, and the simulation
//! brings its own.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use super::AlignedBuf;
pub use super::direct_disk::DirectDisk;
pub use super::executor::block_on;

/// A directory of files. Reads and writes are in whole blocks of 4096 bytes, and may be short.
#[expect(
    async_fn_in_trait,
    reason = "a disk never leaves its shard, so its futures need not be Send"
)]
pub trait Disk: 'static {
    type File: 'static;

    fn path(&self, name: &str) -> PathBuf;
    /// The name and size of every file, once no write of an earlier process can still arrive.
    async fn list(&self) -> io::Result<Vec<(String, u64)>>;
    async fn open(&self, name: &str) -> io::Result<Self::File>;
    /// Makes an empty file. Its name is durable only after [`sync_names`](Self::sync_names).
    async fn create(&self, name: &str) -> io::Result<Self::File>;
    async fn remove(&self, name: &str) -> io::Result<()>;
    async fn sync_names(&self) -> io::Result<()>;
    /// Grows a file and claims the space. On failure it may have grown part of the way.
    async fn allocate(&self, file: &Self::File, file_bytes: u64) -> io::Result<()>;
    async fn truncate(&self, file: &Self::File, file_bytes: u64) -> io::Result<()>;
    /// Makes a file's length durable, and whatever an earlier process was writing to it.
    async fn sync(&self, file: &Self::File) -> io::Result<()>;
    /// Appends what it reads to `out`, and returns how many bytes that was.
    async fn read(
        &self,
        file: &Self::File,
        offset: u64,
        bytes: usize,
        out: &mut Vec<u8>,
    ) -> io::Result<usize>;
    /// Returns how much is written and synced. A power cut before then may leave any part of it.
    async fn write_synced(&self, file: &Self::File, offset: u64, bytes: &[u8])
    -> io::Result<usize>;
    /// Like [`write_synced`](Self::write_synced), but a real disk needs no copy of the bytes.
    async fn write_blocks(
        &self,
        file: &Self::File,
        offset: u64,
        blocks: &AlignedBuf,
    ) -> io::Result<usize> {
        self.write_synced(file, offset, blocks).await
    }
    /// The future may be polled any number of times, but by one task only.
    async fn sleep(&self, duration: Duration);
}
