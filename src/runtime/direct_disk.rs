//! A real directory as a [`Disk`], with direct I/O through the shard's ring.

use std::cell::OnceCell;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::poll_fn;

use super::AlignedBuf;
use super::direct_file::{DirectFile, FileOpener, OpenMode, with_errno};
use super::disk::Disk;
use super::ring::on_ring;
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
                let opener = Rc::new(on_ring(FileOpener::new(&self.directory)).await?);
                self.opener.get_or_init(|| opener)
            }
        };
        on_ring(opener.open(&self.path(name), mode)).await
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
                let file = File::open(entry.path())?;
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
        on_ring(glommio::io::remove(self.path(name)))
            .await
            .map_err(with_errno)
    }

    async fn sync_names(&self) -> io::Result<()> {
        let directory = self.directory.clone();
        on_ring(glommio::executor().spawn_blocking(move || directory.sync_all())).await
    }

    async fn allocate(&self, file: &DirectFile, file_bytes: u64) -> io::Result<()> {
        let result = on_ring(file.dma.pre_allocate(file_bytes, false)).await;
        match result.map_err(with_errno) {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                self.truncate(file, file_bytes).await
            }
            result => result,
        }
    }

    async fn truncate(&self, file: &DirectFile, file_bytes: u64) -> io::Result<()> {
        on_ring(file.dma.truncate(file_bytes))
            .await
            .map_err(with_errno)
    }

    async fn sync(&self, file: &DirectFile) -> io::Result<()> {
        on_ring(file.dma.fdatasync()).await.map_err(with_errno)
    }

    async fn read(
        &self,
        file: &DirectFile,
        offset: u64,
        bytes: usize,
        out: &mut Vec<u8>,
    ) -> io::Result<usize> {
        let read = on_ring(
            file.dma
                .read_at_aligned(offset, bytes.min(MAX_TRANSFER_BYTES)),
        )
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
        on_ring(file.dma.write_at(buffer, offset))
            .await
            .map_err(with_errno)
    }

    async fn write_blocks(
        &self,
        file: &DirectFile,
        offset: u64,
        blocks: &AlignedBuf,
    ) -> io::Result<usize> {
        let shared = blocks.share_if_closed();
        match shared.filter(|buffer| buffer.len() <= MAX_TRANSFER_BYTES) {
            Some(buffer) => on_ring(file.dma.write_rc_at(buffer, offset))
                .await
                .map_err(with_errno),
            None => self.write_synced(file, offset, blocks).await,
        }
    }

    async fn sleep(&self, duration: Duration) {
        let deadline = SystemClock.steady() + duration;
        let mut timer = Timer::default();
        poll_fn(|task| timer.poll_until(deadline, task)).await;
    }
}
