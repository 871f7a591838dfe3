//! Blocking access to the files of one directory, behind traits so that a simulation can cut the
//! power.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use super::IoWatch;

/// Watches the I/O of every [`LocalDir`] of this process, which includes the journal's.
pub(crate) fn dir_io() -> &'static IoWatch {
    static WATCH: LazyLock<IoWatch> = LazyLock::new(IoWatch::default);
    &WATCH
}

/// A directory. A file's creation, renaming or removal is durable only once [`sync`](Self::sync)
/// has returned.
pub trait BlockingDir: Send {
    fn path(&self, name: &str) -> PathBuf;
    fn open(&self, name: &str) -> io::Result<Box<dyn BlockingFile>>;
    /// Makes an empty file, in place of any of that name.
    fn create(&self, name: &str) -> io::Result<Box<dyn BlockingFile>>;
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    fn remove(&self, name: &str) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

/// An open file. Changes to its bytes and its length are durable only once [`sync`](Self::sync) has
/// returned.
pub trait BlockingFile: Send {
    fn read_all(&self) -> io::Result<Vec<u8>>;
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;
    /// Grows the file and claims the disk space for it.
    fn allocate(&self, file_bytes: u64) -> io::Result<()>;
    fn sync(&self) -> io::Result<()>;
}

/// A real directory. It stays open, so a sync needs no new file descriptor.
pub(crate) struct LocalDir {
    path: PathBuf,
    directory: File,
}

impl LocalDir {
    pub(crate) fn new(path: &Path) -> io::Result<Self> {
        Ok(Self {
            path: path.to_owned(),
            directory: File::open(path)?,
        })
    }
}

impl BlockingDir for LocalDir {
    fn path(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    fn open(&self, name: &str) -> io::Result<Box<dyn BlockingFile>> {
        let _operation = dir_io().begin();
        let file = File::options()
            .read(true)
            .write(true)
            .open(self.path(name))?;
        Ok(Box::new(file))
    }

    fn create(&self, name: &str) -> io::Result<Box<dyn BlockingFile>> {
        let _operation = dir_io().begin();
        let file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o600)
            .open(self.path(name))?;
        Ok(Box::new(file))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        let _operation = dir_io().begin();
        fs::rename(self.path(from), self.path(to))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        let _operation = dir_io().begin();
        fs::remove_file(self.path(name))
    }

    fn sync(&self) -> io::Result<()> {
        let _operation = dir_io().begin();
        self.directory.sync_all()
    }
}

impl BlockingFile for File {
    fn read_all(&self) -> io::Result<Vec<u8>> {
        let _operation = dir_io().begin();
        let mut bytes = vec![0; self.metadata()?.len() as usize];
        self.read_exact_at(&mut bytes, 0)?;
        Ok(bytes)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let _operation = dir_io().begin();
        self.write_all_at(bytes, offset)
    }

    fn allocate(&self, file_bytes: u64) -> io::Result<()> {
        let _operation = dir_io().begin();
        match rustix::fs::fallocate(self, rustix::fs::FallocateFlags::empty(), 0, file_bytes) {
            Err(rustix::io::Errno::OPNOTSUPP) => self.set_len(file_bytes),
            result => Ok(result?),
        }
    }

    fn sync(&self) -> io::Result<()> {
        let _operation = dir_io().begin();
        self.sync_data()
    }
}
