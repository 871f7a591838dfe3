//! A file whose direct I/O is done by the shard's [`DiskThreads`].

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::retry_on_intr;

use super::direct_disk::{OpenMode, enable_direct_io, lock_for_writes};
use super::disk_threads::DiskThreads;
use super::file_closer;

/// Direct I/O needs its memory aligned to this.
const ALIGNMENT: usize = 4096;

pub struct ThreadedFile {
    /// Each call that is under way shares it.
    descriptor: Arc<Descriptor>,
    threads: Rc<DiskThreads>,
}

/// It is `None` only while it is dropped.
struct Descriptor(Option<File>);

/// Bytes at an aligned address, which can be sent to another thread.
struct AlignedBytes {
    padded: Vec<u8>,
    start: usize,
}

impl ThreadedFile {
    pub(super) async fn open(
        threads: Rc<DiskThreads>,
        path: PathBuf,
        mode: OpenMode,
    ) -> io::Result<Self> {
        let open = move || {
            let file = File::options()
                .read(true)
                .write(true)
                .create(mode == OpenMode::Create)
                .truncate(mode == OpenMode::Create)
                .mode(0o600)
                .custom_flags(libc::O_DSYNC)
                .open(path)?;
            enable_direct_io(&file)?;
            lock_for_writes(&file)?;
            Ok(Arc::new(Descriptor(Some(file))))
        };
        Ok(Self {
            descriptor: threads.run(open).await?,
            threads,
        })
    }

    pub(super) async fn allocate(&self, file_bytes: u64) -> io::Result<()> {
        self.run(move |file| {
            let allocate = || fallocate(file, FallocateFlags::empty(), 0, file_bytes);
            Ok(retry_on_intr(allocate)?)
        })
        .await
    }

    pub(super) async fn truncate(&self, file_bytes: u64) -> io::Result<()> {
        self.run(move |file| file.set_len(file_bytes)).await
    }

    pub(super) async fn sync(&self) -> io::Result<()> {
        self.run(File::sync_data).await
    }

    pub(super) async fn read(
        &self,
        offset: u64,
        bytes: usize,
        out: &mut Vec<u8>,
    ) -> io::Result<usize> {
        let read = move |file: &File| {
            let mut buffer = AlignedBytes::with_capacity(bytes);
            buffer.padded.resize(buffer.start + bytes, 0);
            let read_bytes = file.read_at(&mut buffer.padded[buffer.start..], offset)?;
            buffer.padded.truncate(buffer.start + read_bytes);
            Ok(buffer)
        };
        let buffer = self.run(read).await?;
        out.extend_from_slice(buffer.as_slice());
        Ok(buffer.as_slice().len())
    }

    pub(super) async fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<usize> {
        let mut buffer = AlignedBytes::with_capacity(bytes.len());
        buffer.padded.extend_from_slice(bytes);
        self.run(move |file| file.write_at(buffer.as_slice(), offset))
            .await
    }

    async fn run<T: Send + 'static>(
        &self,
        call: impl FnOnce(&File) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let descriptor = self.descriptor.clone();
        self.threads.run(move || call(descriptor.file())).await
    }
}

impl Descriptor {
    fn file(&self) -> &File {
        self.0.as_ref().expect("it has not been dropped")
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if let Some(file) = self.0.take() {
            file_closer::close(file.into());
        }
    }
}

impl AlignedBytes {
    /// It stays aligned for as long as no more than `bytes` are added.
    fn with_capacity(bytes: usize) -> Self {
        let mut padded: Vec<u8> = Vec::with_capacity(bytes + ALIGNMENT);
        let start = padded.as_ptr().align_offset(ALIGNMENT);
        padded.resize(start, 0);
        Self { padded, start }
    }

    fn as_slice(&self) -> &[u8] {
        &self.padded[self.start..]
    }
}
