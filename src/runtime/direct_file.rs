//! Opens and closes files for direct I/O without blocking the shard, and without glommio's
//! `dma_open`.
//!
//! That function calls `statfs` on the path after the open, on the shard's thread, and unwraps the
//! result. So it aborts the process if the file has been unlinked meanwhile or the disk gives an
//! error. It is the only way to get a `DmaFile`, so it is called once, on a file in memory. Each
//! real file is a duplicate of that one whose descriptor is then redirected.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::Path;
use std::rc::Rc;
use std::sync::{OnceLock, mpsc};
use std::thread;

use glommio::GlommioError;
use glommio::io::{DmaFile, OpenOptions};
use rustix::fs::{FlockOperation, MemfdFlags, OFlags, fcntl_setfl, flock, fstatfs, memfd_create};
use rustix::io::Errno;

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

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum OpenMode {
    Existing,
    /// Makes the file, or empties it.
    Create,
}

pub(super) struct FileOpener {
    /// The file that real ones are duplicated from. It is on tmpfs, for which glommio never
    /// picks its busy-polled ring.
    placeholder: DmaFile,
    /// Whether `flock` is answered from memory. Elsewhere it may wait for a server.
    has_local_locks: bool,
}

pub struct DirectFile {
    pub(super) dma: DmaFile,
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

    pub(super) async fn open(
        self: &Rc<Self>,
        path: &Path,
        mode: OpenMode,
    ) -> io::Result<DirectFile> {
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
        let file = DirectFile {
            dma,
            opener: self.clone(),
        };
        opened.close().await.map_err(with_errno)?;

        match fcntl_setfl(&file.dma, OFlags::DIRECT) {
            // A file system without direct I/O, such as tmpfs, still syncs each write.
            Ok(()) | Err(Errno::INVAL) => {}
            Err(errno) => return Err(errno.into()),
        }
        // A write can outlive a killed process. The kernel keeps this lock until it is done, and
        // the next process waits for the lock when it lists the directory.
        if self.has_local_locks {
            flock(&file.dma, FlockOperation::NonBlockingLockShared)?;
        } else {
            let copy = file.dma.as_fd().try_clone_to_owned()?;
            let lock = move || flock(copy, FlockOperation::NonBlockingLockShared);
            glommio::executor().spawn_blocking(lock).await?;
        }
        Ok(file)
    }
}

impl Drop for DirectFile {
    /// The last close of an unlinked file frees its blocks, and waits for the disk to do so. Even
    /// through the ring that happens on the calling thread, so another thread does it.
    fn drop(&mut self) {
        // glommio closes `dma` through the ring.
        super::ring::submit_soon();
        if let Some(closer) = closer()
            && let Ok(file) = self.dma.as_fd().try_clone_to_owned()
            && redirect(&self.dma, &self.opener.placeholder).is_ok()
        {
            _ = closer.try_send(file);
        } else {
            // glommio closes the descriptor only when its reactor next runs, which may be never.
            _ = flock(&self.dma, FlockOperation::Unlock);
        }
    }
}

/// Closes the descriptors that it is sent. `None` if its thread could not be started.
fn closer() -> Option<&'static mpsc::SyncSender<OwnedFd>> {
    /// While the thread waits for a hung disk, files beyond these are closed in place.
    const MAX_WAITING: usize = 256;
    static CLOSER: OnceLock<Option<mpsc::SyncSender<OwnedFd>>> = OnceLock::new();
    let start = || {
        let (sender, files) = mpsc::sync_channel::<OwnedFd>(MAX_WAITING);
        let close_all = move || {
            for file in files {
                _ = flock(&file, FlockOperation::Unlock);
            }
        };
        let thread = thread::Builder::new().name("file-closer".into());
        thread.spawn(close_all).ok().map(|_| sender)
    };
    CLOSER.get_or_init(start).as_ref()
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
