//! The data directory: its lock, its format version and the count of its starts.
//!
//! Opening one that exists claims no disk space, and one of an unknown format is never written to.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use bytes::{Buf, BufMut};

use super::blocking_dir::LocalDir;
use super::format::frame::{BLOCK_BYTES, Frame, Header, Kind};
use super::format::segment;
use super::{BlockingDir, Error, Journal, journal};
use crate::base::{BootEpoch, LogId, Seq};

const FORMAT: u32 = 1;
const FORMAT_NAME: &str = "format";
const FORMAT_PREFIX: &str = "lepus data format ";
pub(super) const BOOT_NAME: &str = "boot";

/// A data directory, locked for as long as this lives.
#[derive(Debug)]
pub struct DataDir {
    path: PathBuf,
    _lock: File,
    boot_file: File,
    boot: Boot,
    begun_count: AtomicU16,
    is_new: bool,
}

impl DataDir {
    /// Creates the directory if need be, locks it, and begins a new boot epoch.
    pub fn open(path: impl AsRef<Path>, shard_count: u16) -> Result<Self, Error> {
        let path = path.as_ref();
        let unusable = |cause| Error::Unusable {
            path: path.to_owned(),
            cause,
        };
        create_directories(path).map_err(unusable)?;
        let lock = lock(path)?;
        if !path.join(FORMAT_NAME).try_exists().map_err(unusable)?
            && !log_path(path, LogId(0)).exists()
        {
            initialise(path).map_err(|error| match error {
                Error::Io { cause, .. } => unusable(cause),
                other => other,
            })?;
        }
        check_format(path)?;

        let boot_path = path.join(BOOT_NAME);
        let damaged = |what| Error::Damaged {
            path: boot_path.clone(),
            offset: 0,
            what,
        };
        let boot_file =
            File::options()
                .write(true)
                .open(&boot_path)
                .map_err(|cause| match cause.kind() {
                    io::ErrorKind::NotFound => damaged("the file is missing"),
                    _ => unusable(cause),
                })?;
        let last = Boot::read(path).ok_or_else(|| damaged("both copies fail their checksums"))?;
        if let Some(path) = (0..last.log_count)
            .map(|log| log_path(path, LogId(log)))
            .find(|path| !path.is_dir())
        {
            return Err(Error::Damaged {
                path,
                offset: 0,
                what: "the directory is missing",
            });
        }
        for log in last.log_count..shard_count {
            create_directories(&log_path(path, LogId(log))).map_err(unusable)?;
        }
        let boot = last.next(shard_count);
        boot.write(&boot_file).map_err(|cause| Error::Sync {
            path: boot_path.clone(),
            cause,
        })?;
        let (begun_count, is_new) = (boot.begun_count.into(), has_blank_journal(path));
        Ok(Self {
            path: path.to_owned(),
            _lock: lock,
            boot_file,
            boot,
            begun_count,
            is_new,
        })
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub fn epoch(&self) -> BootEpoch {
        self.boot.epoch
    }

    /// The most shards that the directory has ever been opened with.
    pub(crate) fn log_count(&self) -> u16 {
        self.boot.log_count
    }

    pub fn log_path(&self, log: LogId) -> PathBuf {
        log_path(&self.path, log)
    }

    /// Whether the journal had never had a record when the directory was opened.
    pub(crate) fn is_new(&self) -> bool {
        self.is_new
    }

    /// Messages below this were there during a crash, so they may have been delivered with no record of it.
    pub(crate) fn maybe_delivered_below(&self) -> Seq {
        Seq(self.boot.after_last_crash.first_id())
    }

    /// To be called once every log has been closed.
    pub(crate) fn mark_clean_stop(&self) -> Result<(), Error> {
        self.write_boot(false)
    }

    /// Records that all the logs have files, or that none need have.
    pub(crate) fn mark_logs_begun(&self, are_begun: bool) -> Result<(), Error> {
        let count = if are_begun { self.log_count() } else { 0 };
        if self.begun_count.swap(count, Relaxed) == count {
            Ok(())
        } else {
            self.write_boot(true)
        }
    }

    /// A log that had files and has none, as when its volume is not mounted. It would pass for a new one.
    pub(crate) fn emptied_log(&self) -> Option<PathBuf> {
        let is_segment = |file: fs::DirEntry| {
            file.file_name()
                .to_str()
                .and_then(segment::slot_of)
                .is_some()
        };
        let has_segments = |path: &PathBuf| {
            path.read_dir()
                .is_ok_and(|files| files.flatten().any(is_segment))
        };
        (0..self.boot.begun_count)
            .map(|log| self.log_path(LogId(log)))
            .find(|path| !has_segments(path))
    }

    fn write_boot(&self, running: bool) -> Result<(), Error> {
        let boot = Boot {
            running,
            begun_count: self.begun_count.load(Relaxed),
            ..self.boot
        };
        boot.write(&self.boot_file).map_err(|cause| Error::Sync {
            path: self.path.join(BOOT_NAME),
            cause,
        })
    }

    pub(super) fn dir(&self) -> Result<LocalDir, Error> {
        LocalDir::new(&self.path).map_err(|cause| Error::io("open", &self.path, cause))
    }
}

/// What one start hands to the next.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Boot {
    pub(crate) epoch: BootEpoch,
    pub(crate) after_last_crash: BootEpoch,
    pub(crate) log_count: u16,
    pub(crate) running: bool,
    /// How many of the logs are known to have files. Only the members of a cluster keep count.
    pub(crate) begun_count: u16,
}

impl Boot {
    fn next(self, shard_count: u16) -> Self {
        let epoch = BootEpoch(self.epoch.0 + 1);
        let after_last_crash = if self.running {
            epoch
        } else {
            self.after_last_crash
        };
        Self {
            epoch,
            after_last_crash,
            log_count: self.log_count.max(shard_count),
            running: true,
            ..self
        }
    }

    /// The first copy is written first, so it is the newer if it is whole.
    pub(crate) fn read(data_dir: &Path) -> Option<Self> {
        let file = fs::read(data_dir.join(BOOT_NAME)).ok()?;
        [0, BLOCK_BYTES].into_iter().find_map(|offset| {
            let mut fields = Header::at(&file, offset, 0)?
                .notes(&file[offset..])?
                .changes;
            Some(Self {
                epoch: BootEpoch(fields.try_get_u32_le().ok()?),
                after_last_crash: BootEpoch(fields.try_get_u32_le().ok()?),
                log_count: fields.try_get_u16_le().ok()?,
                running: fields.try_get_u8().ok()? != 0,
                begun_count: fields.try_get_u16_le().unwrap_or(0),
            })
        })
    }

    pub(crate) fn create(self, dir: &dyn BlockingDir) -> Result<(), Error> {
        let write = || {
            self.write(&*dir.create(BOOT_NAME)?)
                .and_then(|()| dir.sync())
        };
        write().map_err(|cause| Error::io("write", dir.path(BOOT_NAME), cause))
    }

    pub(crate) fn overwrite(self, dir: &dyn BlockingDir) -> Result<(), Error> {
        let written = dir.open(BOOT_NAME).and_then(|file| self.write(&*file));
        written.map_err(|cause| Error::io("write", dir.path(BOOT_NAME), cause))
    }

    /// Writes two copies in place, one after the other, so that a power cut leaves one whole.
    fn write(self, file: &dyn super::BlockingFile) -> io::Result<()> {
        let mut fields = Vec::new();
        fields.put_u32_le(self.epoch.0);
        fields.put_u32_le(self.after_last_crash.0);
        fields.put_u16_le(self.log_count);
        fields.put_u8(self.running.into());
        fields.put_u16_le(self.begun_count);
        [0, BLOCK_BYTES as u64].into_iter().try_for_each(|offset| {
            file.write(offset, &Frame::plain(Kind::Start, 0, offset, &fields))?;
            file.sync()
        })
    }
}

pub(super) fn log_path(data_dir: &Path, log: LogId) -> PathBuf {
    data_dir.join(format!("log-{}", log.0))
}

/// Locks the directory itself, which leaves no file behind.
pub(super) fn lock(path: &Path) -> Result<File, Error> {
    let unusable = |cause| Error::Unusable {
        path: path.to_owned(),
        cause,
    };
    let directory = File::open(path).map_err(unusable)?;
    match directory.try_lock() {
        Ok(()) => Ok(directory),
        Err(TryLockError::WouldBlock) => Err(Error::Locked {
            path: path.to_owned(),
        }),
        Err(TryLockError::Error(cause)) => Err(unusable(cause)),
    }
}

pub(super) fn check_format(data_dir: &Path) -> Result<(), Error> {
    let path = data_dir.join(FORMAT_NAME);
    let text = match fs::read_to_string(&path) {
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
            return Err(Error::Unusable {
                path: data_dir.to_owned(),
                cause,
            });
        }
        text => text.unwrap_or_default(),
    };
    match text
        .lines()
        .next()
        .and_then(|line| line.strip_prefix(FORMAT_PREFIX)?.trim().parse().ok())
    {
        Some(FORMAT) => Ok(()),
        Some(found) if found > FORMAT => Err(Error::NewerFormat {
            path: data_dir.to_owned(),
            found,
            known: FORMAT,
        }),
        _ => Err(Error::NoFormat { path }),
    }
}

/// Creates `path` and its parents, and syncs each new name, or a power cut could forget all that is below it.
pub(super) fn create_directories(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let new_count = path
        .ancestors()
        .take_while(|ancestor| !ancestor.exists())
        .count();
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(&path)?;
    path.ancestors()
        .skip(1)
        .take(new_count)
        .try_for_each(|parent| File::open(parent)?.sync_all())
}

/// The format file comes last, so a start that is interrupted here begins again.
fn initialise(path: &Path) -> Result<(), Error> {
    let dir = LocalDir::new(path).map_err(|cause| Error::io("open", path, cause))?;
    Boot::default().create(&dir)?;
    Journal::create_in(&dir)?;
    let write_format = || {
        let file = dir.create("format.next")?;
        file.write(0, format!("{FORMAT_PREFIX}{FORMAT}\n").as_bytes())?;
        file.sync()?;
        dir.rename("format.next", FORMAT_NAME)?;
        dir.sync()
    };
    write_format().map_err(|cause| Error::io("write", dir.path(FORMAT_NAME), cause))
}

fn has_blank_journal(data_dir: &Path) -> bool {
    use std::os::unix::fs::FileExt;

    let (mut block, offset) = ([0; BLOCK_BYTES], BLOCK_BYTES as u64);
    File::open(data_dir.join(journal::NAME))
        .and_then(|file| file.read_exact_at(&mut block, offset))
        .is_ok()
        && Header::parse(&block, offset).is_some_and(|header| header.kind == Kind::CommitMarker)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::BlockingFile;

    #[test]
    fn second_broker_is_locked_out() {
        let temp = tempfile::tempdir().unwrap();
        let _first = DataDir::open(temp.path().join("a/b"), 1).unwrap();
        assert!(matches!(
            DataDir::open(temp.path().join("a/b"), 1),
            Err(Error::Locked { .. })
        ));
    }

    #[test]
    fn crash_is_remembered_across_clean_stops() {
        let temp = tempfile::tempdir().unwrap();
        let start = |shard_count, stops_cleanly: bool| {
            let data_dir = DataDir::open(temp.path(), shard_count).unwrap();
            if stops_cleanly {
                data_dir.mark_clean_stop().unwrap();
            }
            (
                data_dir.epoch().0,
                data_dir.log_count(),
                data_dir.maybe_delivered_below().0 >> 40,
            )
        };
        assert_eq!(start(2, true), (1, 2, 0));
        assert_eq!(start(1, false), (2, 2, 0));
        assert_eq!(start(3, true), (3, 3, 3));
        assert_eq!(start(1, true), (4, 3, 3));
    }

    #[test]
    fn directory_is_new_until_the_catalog_has_a_record() {
        let temp = tempfile::tempdir().unwrap();
        drop(DataDir::open(temp.path(), 1).unwrap());
        let data_dir = DataDir::open(temp.path(), 1).unwrap();
        assert!(data_dir.is_new());
        Journal::open(&data_dir)
            .unwrap()
            .0
            .commit([b"vhost"])
            .unwrap();
        drop(data_dir);
        assert!(!DataDir::open(temp.path(), 1).unwrap().is_new());
    }

    #[test]
    fn epoch_survives_the_loss_of_either_copy() {
        let temp = tempfile::tempdir().unwrap();
        for (epoch, offset) in [(1, 0), (2, 4096), (3, 0)] {
            assert_eq!(
                DataDir::open(temp.path(), 1).unwrap().epoch(),
                BootEpoch(epoch)
            );
            File::options()
                .write(true)
                .open(temp.path().join(BOOT_NAME))
                .unwrap()
                .write(offset, &[9; 512])
                .unwrap();
        }
    }

    #[test]
    fn directory_that_lost_its_format_file_is_not_started_afresh() {
        let temp = tempfile::tempdir().unwrap();
        drop(DataDir::open(temp.path(), 1).unwrap());
        fs::remove_file(temp.path().join(FORMAT_NAME)).unwrap();
        assert!(matches!(
            DataDir::open(temp.path(), 1),
            Err(Error::NoFormat { .. })
        ));
    }
}
