//! The files of one log, as its store sees them. The real ones use direct I/O; a simulation brings its own.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_lite::future::poll_fn;
use glommio::GlommioError;
use glommio::io::{DmaFile, OpenOptions};
use glommio::timer::Timer;
use rustix::fs::{FlockOperation, flock};

use super::Blocks;

/// A directory of files. Offsets and sizes are multiples of 4096, and reads and writes may be short.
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
    /// Makes an empty file. Its name lasts only after [`sync_names`](Self::sync_names).
    async fn create(&self, name: &str) -> io::Result<Self::File>;
    async fn remove(&self, name: &str) -> io::Result<()>;
    async fn sync_names(&self) -> io::Result<()>;
    /// Grows a file and claims the space. On failure it may have grown part of the way.
    async fn allocate(&self, file: &Self::File, file_bytes: u64) -> io::Result<()>;
    async fn truncate(&self, file: &Self::File, file_bytes: u64) -> io::Result<()>;
    /// Makes a file's length last, and whatever an earlier process was writing to it.
    async fn sync(&self, file: &Self::File) -> io::Result<()>;
    /// Appends to `out`, and returns how much.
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
    /// The same, from memory that a real disk can use as it is.
    async fn write_blocks(
        &self,
        file: &Self::File,
        offset: u64,
        blocks: &Blocks,
    ) -> io::Result<usize> {
        self.write_synced(file, offset, blocks).await
    }
    /// May be polled any number of times, but by one task only.
    async fn sleep(&self, duration: Duration);
}

/// Keeps the copy into or out of an aligned buffer short.
const MAX_TRANSFER_BYTES: usize = 1 << 20;

/// A real directory, for use on a shard.
pub struct DirectDisk {
    path: PathBuf,
    directory: Arc<File>,
}

pub struct DirectFile(DmaFile);

impl DirectDisk {
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        Ok(Self {
            directory: Arc::new(File::open(&path)?),
            path: std::path::absolute(path)?,
        })
    }

    async fn open_file(&self, name: &str, create: bool) -> io::Result<DirectFile> {
        let mut options = OpenOptions::new();
        options
            .read(true)
            .write(true)
            .create(create)
            .truncate(create)
            .mode(0o600)
            .custom_flags(libc::O_DSYNC);
        let file = options
            .dma_open(self.path(name))
            .await
            .map_err(with_errno)?;
        // A write can outlive a killed process. The kernel keeps this lock until it is done, and `list` waits for that.
        flock(file.as_fd(), FlockOperation::NonBlockingLockShared)?;
        Ok(DirectFile(file))
    }
}

impl Drop for DirectFile {
    fn drop(&mut self) {
        // glommio closes the descriptor only when its reactor next runs, which may be never.
        let _ = flock(self.0.as_fd(), FlockOperation::Unlock);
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
            if let (true, Ok(name)) = (entry.path().is_file(), entry.file_name().into_string()) {
                let file = File::open(entry.path())?;
                file.lock()?;
                files.push((name, file.metadata()?.len()));
                file.unlock()?;
            }
        }
        Ok(files)
    }

    async fn open(&self, name: &str) -> io::Result<DirectFile> {
        self.open_file(name, false).await
    }

    async fn create(&self, name: &str) -> io::Result<DirectFile> {
        self.open_file(name, true).await
    }

    async fn remove(&self, name: &str) -> io::Result<()> {
        glommio::io::remove(self.path(name))
            .await
            .map_err(with_errno)
    }

    async fn sync_names(&self) -> io::Result<()> {
        let directory = self.directory.clone();
        glommio::executor()
            .spawn_blocking(move || directory.sync_all())
            .await
    }

    async fn allocate(&self, file: &DirectFile, file_bytes: u64) -> io::Result<()> {
        match file
            .0
            .pre_allocate(file_bytes, false)
            .await
            .map_err(with_errno)
        {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                self.truncate(file, file_bytes).await
            }
            result => result,
        }
    }

    async fn truncate(&self, file: &DirectFile, file_bytes: u64) -> io::Result<()> {
        file.0.truncate(file_bytes).await.map_err(with_errno)
    }

    async fn sync(&self, file: &DirectFile) -> io::Result<()> {
        file.0.fdatasync().await.map_err(with_errno)
    }

    async fn read(
        &self,
        file: &DirectFile,
        offset: u64,
        bytes: usize,
        out: &mut Vec<u8>,
    ) -> io::Result<usize> {
        let read = file
            .0
            .read_at_aligned(offset, bytes.min(MAX_TRANSFER_BYTES))
            .await
            .map_err(with_errno)?;
        out.extend_from_slice(&read);
        Ok(read.len())
    }

    async fn write_synced(
        &self,
        file: &DirectFile,
        offset: u64,
        bytes: &[u8],
    ) -> io::Result<usize> {
        let bytes = &bytes[..bytes.len().min(MAX_TRANSFER_BYTES)];
        let mut buffer = file.0.alloc_dma_buffer(bytes.len());
        buffer.as_bytes_mut().copy_from_slice(bytes);
        file.0.write_at(buffer, offset).await.map_err(with_errno)
    }

    async fn write_blocks(
        &self,
        file: &DirectFile,
        offset: u64,
        blocks: &Blocks,
    ) -> io::Result<usize> {
        super::task::hurry();
        match blocks
            .closed()
            .filter(|buffer| buffer.len() <= MAX_TRANSFER_BYTES)
        {
            Some(buffer) => file.0.write_rc_at(buffer, offset).await.map_err(with_errno),
            None => self.write_synced(file, offset, blocks).await,
        }
    }

    async fn sleep(&self, duration: Duration) {
        // A glommio timer leaks each time it is polled in vain, so this one is polled once.
        let deadline = Instant::now() + duration;
        let mut timer = pin!(Timer::new(duration));
        let mut armed = false;
        poll_fn(|cx| {
            if Instant::now() >= deadline {
                Poll::Ready(())
            } else if std::mem::replace(&mut armed, true) {
                Poll::Pending
            } else {
                timer.as_mut().poll(cx).map(drop)
            }
        })
        .await;
    }
}

/// Runs work on a [`DirectDisk`] to its end, on a thread that is not a shard.
pub fn block_on<T>(work: impl Future<Output = T>) -> io::Result<T> {
    // glommio can park with its task still runnable if this timer fires at a bad moment, and one task needs none.
    let builder = glommio::LocalExecutorBuilder::default().preempt_timer(Duration::from_secs(3600));
    Ok(builder.io_memory(0).make().map_err(with_errno)?.run(work))
}

/// glommio's own conversion loses the errno.
fn with_errno(error: GlommioError<()>) -> io::Error {
    error
        .raw_os_error()
        .map_or_else(|| error.into(), io::Error::from_raw_os_error)
}
