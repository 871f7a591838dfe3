//! A real directory as a [`Disk`], with direct I/O through the shard's ring or its disk threads.

use std::cell::OnceCell;
use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::poll_fn;
use rustix::fs::{FlockOperation, OFlags, fcntl_setfl, flock};
use rustix::io::Errno;

use super::AlignedBuf;
use super::disk::Disk;
use super::disk_threads::DiskThreads;
use super::ring::on_ring;
use super::ring_file::{FileOpener, RingFile, with_errno};
use super::threaded_file::ThreadedFile;
use super::timer::Timer;
use crate::base::{Clock, SystemClock};

/// Keeps the copy into or out of an aligned buffer short.
const MAX_TRANSFER_BYTES: usize = 1 << 20;

/// A real directory, for use on a shard.
pub struct DirectDisk {
    path: PathBuf,
    directory: Arc<File>,
    /// Making it takes an `await`, so that is put off until the first file is opened.
    opener: OnceCell<Rc<FileOpener>>,
}

pub enum DirectFile {
    Ring(RingFile),
    Threaded(ThreadedFile),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OpenMode {
    Existing,
    /// Makes the file, or empties it.
    Create,
}

impl DirectDisk {
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self {
            directory: Arc::new(File::open(&path)?),
            path: std::path::absolute(path)?,
            opener: OnceCell::new(),
        })
    }

    async fn open_file(&self, name: &str, mode: OpenMode) -> io::Result<DirectFile> {
        let path = self.path(name);
        if let Some(threads) = DiskThreads::current() {
            let file = ThreadedFile::open(threads, path, mode).await?;
            return Ok(DirectFile::Threaded(file));
        }
        let opener = match self.opener.get() {
            Some(opener) => opener,
            None => {
                let opener = Rc::new(on_ring(FileOpener::new(&self.directory)).await?);
                self.opener.get_or_init(|| opener)
            }
        };
        on_ring(opener.open(&path, mode))
            .await
            .map(DirectFile::Ring)
    }
}

impl Disk for DirectDisk {
    type File = DirectFile;

    fn path(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    async fn list(&self) -> io::Result<Vec<(String, u64)>> {
        let mut files = Vec::new();
        for entry in self.path.read_dir()? {
            let entry = entry?;
            let Ok(name) = entry.file_name().into_string() else {
                continue;
            };
            if entry.path().is_file() {
                // NFS grants an exclusive lock only on a descriptor that may write.
                let file = File::options().write(true).open(entry.path())?;
                // The writes of a killed process hold a shared lock until they have finished.
                file.lock()?;
                files.push((name, file.metadata()?.len()));
                file.unlock()?;
            }
        }
        Ok(files)
    }

    async fn open(&self, name: &str) -> io::Result<DirectFile> {
        self.open_file(name, OpenMode::Existing).await
    }

    async fn create(&self, name: &str) -> io::Result<DirectFile> {
        self.open_file(name, OpenMode::Create).await
    }

    async fn remove(&self, name: &str) -> io::Result<()> {
        let path = self.path(name);
        match DiskThreads::current() {
            Some(threads) => threads.run(move || fs::remove_file(path)).await,
            None => on_ring(glommio::io::remove(path)).await.map_err(with_errno),
        }
    }

    async fn sync_names(&self) -> io::Result<()> {
        let directory = self.directory.clone();
        let sync = move || directory.sync_all();
        match DiskThreads::current() {
            Some(threads) => threads.run(sync).await,
            None => on_ring(glommio::executor().spawn_blocking(sync)).await,
        }
    }

    async fn allocate(&self, file: &DirectFile, file_bytes: u64) -> io::Result<()> {
        let result = match file {
            DirectFile::Ring(file) => file.allocate(file_bytes).await,
            DirectFile::Threaded(file) => file.allocate(file_bytes).await,
        };
        match result {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                self.truncate(file, file_bytes).await
            }
            result => result,
        }
    }

    async fn truncate(&self, file: &DirectFile, file_bytes: u64) -> io::Result<()> {
        match file {
            DirectFile::Ring(file) => file.truncate(file_bytes).await,
            DirectFile::Threaded(file) => file.truncate(file_bytes).await,
        }
    }

    async fn sync(&self, file: &DirectFile) -> io::Result<()> {
        match file {
            DirectFile::Ring(file) => file.sync().await,
            DirectFile::Threaded(file) => file.sync().await,
        }
    }

    async fn read(
        &self,
        file: &DirectFile,
        offset: u64,
        bytes: usize,
        out: &mut Vec<u8>,
    ) -> io::Result<usize> {
        let bytes = bytes.min(MAX_TRANSFER_BYTES);
        match file {
            DirectFile::Ring(file) => file.read(offset, bytes, out).await,
            DirectFile::Threaded(file) => file.read(offset, bytes, out).await,
        }
    }

    async fn write_synced(
        &self,
        file: &DirectFile,
        offset: u64,
        bytes: &[u8],
    ) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(MAX_TRANSFER_BYTES)];
        match file {
            DirectFile::Ring(file) => file.write(offset, bytes).await,
            DirectFile::Threaded(file) => file.write(offset, bytes).await,
        }
    }

    async fn write_blocks(
        &self,
        file: &DirectFile,
        offset: u64,
        blocks: &AlignedBuf,
    ) -> io::Result<usize> {
        match file {
            DirectFile::Ring(file) if blocks.len() <= MAX_TRANSFER_BYTES => {
                file.write_blocks(offset, blocks).await
            }
            _ => self.write_synced(file, offset, blocks).await,
        }
    }

    async fn sleep(&self, duration: Duration) {
        let deadline = SystemClock.steady() + duration;
        let mut timer = Timer::default();
        poll_fn(|task| timer.poll_until(deadline, task)).await;
    }
}

/// On a file system without direct I/O the file stays buffered. It has been opened with `O_DSYNC`,
/// so each write is still synced.
pub(super) fn enable_direct_io(file: impl AsFd) -> io::Result<()> {
    match fcntl_setfl(file, OFlags::DIRECT) {
        Ok(()) | Err(Errno::INVAL) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}

/// A write can outlive a killed process. The kernel keeps this lock until it is done, and the next
/// process waits for the lock when it lists the directory.
pub(super) fn lock_for_writes(file: impl AsFd) -> io::Result<()> {
    Ok(flock(file, FlockOperation::NonBlockingLockShared)?)
}
