//! A file whose direct I/O goes through the shard's ring. It is opened and closed without blocking
//! the shard, and without glommio's `dma_open`.
//!
//! That function calls `statfs` on the path after the open, on the shard's thread, and unwraps the
//! result. So it aborts the process if the file has been unlinked meanwhile or the disk gives an
//! error. It is the only way to get a `DmaFile`, so it is called once, on a file in memory. Each
//! real file is a duplicate of that one whose descriptor is then redirected.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd};
use std::path::Path;
use std::rc::Rc;

use glommio::GlommioError;
use glommio::io::{DmaFile, OpenOptions};
use rustix::fs::{FlockOperation, MemfdFlags, flock, fstatfs, memfd_create};

use super::direct_disk::{OpenMode, enable_direct_io, lock_for_writes};
use super::ring::on_ring;
use super::{AlignedBuf, file_closer};

/// The magic numbers of ext4, XFS, Btrfs, ZFS, F2FS, tmpfs and overlayfs.
const LOCAL_FILE_SYSTEMS: [u32; 7] = [
    0xef53,
    0x5846_5342,
    0x9123_683e,
    0x2fc1_2fc1,
    0xf2f5_2010,
    0x0102_1994,
    0x794c_7630,
];

pub(super) struct FileOpener {
    /// The file that real ones are duplicated from. It is on tmpfs, for which glommio never
    /// picks its busy-polled ring.
    placeholder: DmaFile,
    /// Whether `flock` is answered from memory. Elsewhere it may wait for a server.
    has_local_locks: bool,
}

pub struct RingFile {
    dma: DmaFile,
    opener: Rc<FileOpener>,
}

impl FileOpener {
    /// For the files in `directory`.
    pub(super) async fn new(directory: &File) -> io::Result<Self> {
        let file_system = fstatfs(directory)?.f_type as u32;
        let in_memory = memfd_create("lepus-placeholder", MemfdFlags::CLOEXEC)?;
        let path = format!("/proc/self/fd/{}", in_memory.as_raw_fd());
        let placeholder = match DmaFile::open(path).await.map_err(with_errno) {
            // /proc is not mounted. /dev is a tmpfs too.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                DmaFile::open("/dev/null").await.map_err(with_errno)?
            }
            opened => opened?,
        };
        Ok(Self {
            placeholder,
            has_local_locks: LOCAL_FILE_SYSTEMS.contains(&file_system),
        })
    }

    pub(super) async fn open(self: &Rc<Self>, path: &Path, mode: OpenMode) -> io::Result<RingFile> {
        let dma = self.placeholder.dup().map_err(with_errno)?;
        let opened = OpenOptions::new()
            .read(true)
            .write(true)
            .create(mode == OpenMode::Create)
            .truncate(mode == OpenMode::Create)
            .mode(0o600)
            .custom_flags(libc::O_DSYNC)
            .buffered_open(path)
            .await
            .map_err(with_errno)?;
        redirect(&dma, &opened)?;
        let file = RingFile {
            dma,
            opener: self.clone(),
        };
        opened.close().await.map_err(with_errno)?;

        enable_direct_io(&file.dma)?;
        if self.has_local_locks {
            lock_for_writes(&file.dma)?;
        } else {
            let copy = file.dma.as_fd().try_clone_to_owned()?;
            let lock = move || lock_for_writes(copy);
            glommio::executor().spawn_blocking(lock).await?;
        }
        Ok(file)
    }
}

impl RingFile {
    pub(super) async fn allocate(&self, file_bytes: u64) -> io::Result<()> {
        let allocation = self.dma.pre_allocate(file_bytes, false);
        on_ring(allocation).await.map_err(with_errno)
    }

    pub(super) async fn truncate(&self, file_bytes: u64) -> io::Result<()> {
        let truncation = self.dma.truncate(file_bytes);
        on_ring(truncation).await.map_err(with_errno)
    }

    pub(super) async fn sync(&self) -> io::Result<()> {
        on_ring(self.dma.fdatasync()).await.map_err(with_errno)
    }

    pub(super) async fn read(
        &self,
        offset: u64,
        bytes: usize,
        out: &mut Vec<u8>,
    ) -> io::Result<usize> {
        let read = self.dma.read_at_aligned(offset, bytes);
        let read = on_ring(read).await.map_err(with_errno)?;
        out.extend_from_slice(&read);
        Ok(read.len())
    }

    pub(super) async fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<usize> {
        let mut buffer = self.dma.alloc_dma_buffer(bytes.len());
        buffer.as_bytes_mut().copy_from_slice(bytes);
        let write = self.dma.write_at(buffer, offset);
        on_ring(write).await.map_err(with_errno)
    }

    /// Needs no copy of a buffer that is closed.
    pub(super) async fn write_blocks(&self, offset: u64, blocks: &AlignedBuf) -> io::Result<usize> {
        let Some(buffer) = blocks.share_if_closed() else {
            return self.write(offset, blocks).await;
        };
        let write = self.dma.write_rc_at(buffer, offset);
        on_ring(write).await.map_err(with_errno)
    }
}

impl Drop for RingFile {
    fn drop(&mut self) {
        // glommio closes `dma` through the ring. By then it refers to the placeholder.
        super::ring::submit_soon();
        if let Ok(file) = self.dma.as_fd().try_clone_to_owned()
            && redirect(&self.dma, &self.opener.placeholder).is_ok()
        {
            file_closer::close(file);
        } else {
            // glommio closes the descriptor only when its reactor next runs, which may be never.
            _ = flock(&self.dma, FlockOperation::Unlock);
        }
    }
}

/// Makes the descriptor of `file` refer to what `target` does.
fn redirect(file: &DmaFile, target: &impl AsRawFd) -> io::Result<()> {
    // SAFETY: both descriptors are open, since their owners are borrowed. `file` stays the only
    // owner of its number, which `dup3` replaces in one step.
    match unsafe { libc::dup3(target.as_raw_fd(), file.as_raw_fd(), libc::O_CLOEXEC) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

/// Converts an error. glommio's own conversion would lose the errno.
pub(super) fn with_errno(error: GlommioError<()>) -> io::Error {
    error
        .raw_os_error()
        .map_or_else(|| error.into(), io::Error::from_raw_os_error)
}
