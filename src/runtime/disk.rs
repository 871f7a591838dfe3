//! The files of one log, as its store sees them. The real ones use direct I/O; a simulation brings its own.

use std::cell::OnceCell;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_lite::future::poll_fn;
use glommio::GlommioError;
use glommio::timer::Timer;

use super::AlignedBuf;
use super::direct_file::{DirectFile, FileOpener, OpenMode};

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
        blocks: &AlignedBuf,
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
    /// Made at the first open, which is the first chance to wait.
    opener: OnceCell<Rc<FileOpener>>,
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
        let opener = match self.opener.get() {
            Some(opener) => opener,
            None => {
                let opener = Rc::new(FileOpener::new(&self.directory).await?);
                self.opener.get_or_init(|| opener)
            }
        };
        opener.open(&self.path(name), mode).await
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
        self.open_file(name, OpenMode::Existing).await
    }

    async fn create(&self, name: &str) -> io::Result<DirectFile> {
        self.open_file(name, OpenMode::Create).await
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
            .dma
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
        file.dma.truncate(file_bytes).await.map_err(with_errno)
    }

    async fn sync(&self, file: &DirectFile) -> io::Result<()> {
        file.dma.fdatasync().await.map_err(with_errno)
    }

    async fn read(
        &self,
        file: &DirectFile,
        offset: u64,
        bytes: usize,
        out: &mut Vec<u8>,
    ) -> io::Result<usize> {
        let read = file
            .dma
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
        let mut buffer = file.dma.alloc_dma_buffer(bytes.len());
        buffer.as_bytes_mut().copy_from_slice(bytes);
        file.dma.write_at(buffer, offset).await.map_err(with_errno)
    }

    async fn write_blocks(
        &self,
        file: &DirectFile,
        offset: u64,
        blocks: &AlignedBuf,
    ) -> io::Result<usize> {
        super::task::hurry();
        match blocks
            .closed()
            .filter(|buffer| buffer.len() <= MAX_TRANSFER_BYTES)
        {
            Some(buffer) => file
                .dma
                .write_rc_at(buffer, offset)
                .await
                .map_err(with_errno),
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
    let executor = builder.io_memory(0).make().map_err(with_errno)?;
    Ok(executor.run(async {
        let result = work.await;
        finish_helper_work().await;
        result
    }))
}

/// Waits for what cancelled futures have left with glommio's helper thread. That thread panics if
/// the executor is gone by the time it has a result.
pub(super) async fn finish_helper_work() {
    glommio::executor().spawn_blocking(|| ()).await;
}

/// glommio's own conversion loses the errno.
pub(super) fn with_errno(error: GlommioError<()>) -> io::Error {
    error
        .raw_os_error()
        .map_or_else(|| error.into(), io::Error::from_raw_os_error)
}
