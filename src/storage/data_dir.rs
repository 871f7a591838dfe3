//! The data directory: its lock, its format version and the count of its starts.
//!
//! Opening one that exists needs no new disk space, and one of an unknown format is never written
//! to.

use std::fs::{self, DirBuilder, File, TryLockError};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use super::blocking_dir::LocalDir;
use super::boot_file::{BOOT_NAME, Boot};
use super::format::frame::{BLOCK_BYTES, Header, Kind};
use super::format::{Corruption, segment};
use super::{BlockingDir, Error, Journal, journal};
use crate::base::{BootEpoch, LogId, Seq};

/// The format that is written. Every earlier one is read as it is.
const FORMAT: u32 = 2;
const FORMAT_NAME: &str = "format";
const INCOMPLETE_NAME: &str = "incomplete-backup";
const FORMAT_PREFIX: &str = "lepus data format ";

/// A data directory, locked for as long as this lives.
#[derive(Debug)]
pub struct DataDir {
    path: PathBuf,
    _lock: Lock,
    boot_file: File,
    /// As written when the directory was opened.
    boot: Boot,
    /// The current value of [`Boot::begun_log_count`].
    begun_log_count: AtomicU16,
    is_new: bool,
}

impl DataDir {
    /// Creates the directory if need be, locks it, and begins a new boot epoch.
    pub fn open(path: impl AsRef<Path>, shard_count: u16) -> Result<Self, Error> {
        let path = path.as_ref();
        create_directories(path).map_err(|cause| unusable(path, cause))?;
        let mut lock = Lock::take(path)?;
        initialise_if_new(path)?;
        lock.exclude_other_hosts(path)?;
        check_format(path)?;

        let boot_path = path.join(BOOT_NAME);
        let boot_file = match File::options().write(true).open(&boot_path) {
            Ok(file) => file,
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => {
                return Err(Error::damaged(boot_path, Corruption::MISSING_FILE));
            }
            Err(cause) => return Err(unusable(path, cause)),
        };
        let Some(last_boot) = Boot::read(path) else {
            let corruption = Corruption::at(0, "both copies fail their checksums");
            return Err(Error::damaged(boot_path, corruption));
        };
        prepare_log_directories(path, last_boot.log_count, shard_count)?;
        upgrade_format(path)?;
        let boot = last_boot.next(shard_count);
        boot.write(&boot_file).map_err(|cause| Error::Sync {
            path: boot_path,
            cause,
        })?;

        Ok(Self {
            path: path.to_owned(),
            _lock: lock,
            boot_file,
            boot,
            begun_log_count: AtomicU16::new(boot.begun_log_count),
            is_new: has_blank_journal(path),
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

    /// Messages with a lower sequence number were stored at the time of a crash, so they may have
    /// been delivered with no record of it.
    pub(crate) fn maybe_delivered_below(&self) -> Seq {
        Seq(self.boot.after_last_crash.first_id())
    }

    /// To be called once every log has been closed.
    pub(crate) fn mark_clean_stop(&self) -> Result<(), Error> {
        self.write_boot(Boot {
            is_running: false,
            ..self.current_boot()
        })
    }

    /// Records that all the logs have files, or that none need have.
    pub(crate) fn mark_logs_begun(&self, are_begun: bool) -> Result<(), Error> {
        let count = if are_begun { self.log_count() } else { 0 };
        let previous_count = self.begun_log_count.swap(count, Relaxed);
        if previous_count == count {
            return Ok(());
        }
        self.write_boot(self.current_boot())
    }

    /// Finds a log that once had files and now has none, as when its volume is not mounted. Opening
    /// it would start a new, empty log.
    pub(crate) fn emptied_log(&self) -> Option<PathBuf> {
        (0..self.boot.begun_log_count)
            .map(|log| self.log_path(LogId(log)))
            .find(|path| !has_segments(path))
    }

    fn current_boot(&self) -> Boot {
        Boot {
            begun_log_count: self.begun_log_count.load(Relaxed),
            ..self.boot
        }
    }

    fn write_boot(&self, boot: Boot) -> Result<(), Error> {
        boot.write(&self.boot_file).map_err(|cause| Error::Sync {
            path: self.path.join(BOOT_NAME),
            cause,
        })
    }

    /// While a directory is marked as incomplete it has no format file, so no broker opens it.
    pub(super) fn mark_complete(&self, is_complete: bool) -> Result<(), Error> {
        let mut names = [FORMAT_NAME, INCOMPLETE_NAME];
        if is_complete {
            names.reverse();
        }
        let [from, to] = names.map(|name| self.path.join(name));
        let renamed = fs::rename(&from, to).and_then(|()| File::open(&self.path)?.sync_all());
        renamed.map_err(|cause| Error::io("rename", &from, cause))
    }

    pub(super) fn dir(&self) -> Result<LocalDir, Error> {
        LocalDir::new(&self.path).map_err(|cause| Error::io("open", &self.path, cause))
    }
}

pub(super) fn log_path(data_dir: &Path, log: LogId) -> PathBuf {
    data_dir.join(format!("log-{}", log.0))
}

/// Keeps other processes out of a data directory. It leaves no file behind, and changes none.
#[derive(Debug)]
pub(super) struct Lock {
    _directory: File,
    /// On NFS, a directory's lock is known only to this host. That of a file is kept by the server.
    format_file: Option<File>,
}

impl Lock {
    pub(super) fn take(path: &Path) -> Result<Self, Error> {
        let directory = File::open(path).map_err(|cause| unusable(path, cause))?;
        let mut lock = Self {
            _directory: lock_exclusively(directory, path)?,
            format_file: None,
        };
        lock.exclude_other_hosts(path)?;
        Ok(lock)
    }

    /// Locks the format file, if there is one yet. NFS needs a descriptor that may write for that.
    fn exclude_other_hosts(&mut self, path: &Path) -> Result<(), Error> {
        // Whoever cannot open the file for writing can change nothing, or fails at the next step.
        if self.format_file.is_none()
            && let Ok(file) = File::options().write(true).open(path.join(FORMAT_NAME))
        {
            self.format_file = Some(lock_exclusively(file, path)?);
        }
        Ok(())
    }
}

fn lock_exclusively(file: File, data_dir: &Path) -> Result<File, Error> {
    match file.try_lock() {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(Error::Locked {
            path: data_dir.to_owned(),
        }),
        Err(TryLockError::Error(cause)) => Err(unusable(data_dir, cause)),
    }
}

/// Returns the directory's format, if this release can read it.
pub(super) fn check_format(data_dir: &Path) -> Result<u32, Error> {
    let path = data_dir.join(FORMAT_NAME);
    let text = match fs::read_to_string(&path) {
        Err(cause) if cause.kind() == io::ErrorKind::PermissionDenied => {
            return Err(unusable(data_dir, cause));
        }
        text => text.unwrap_or_default(),
    };
    match parse_format(&text) {
        Some(found @ 1..=FORMAT) => Ok(found),
        Some(found) if found > FORMAT => Err(Error::NewerFormat {
            path: data_dir.to_owned(),
            found,
            known: FORMAT,
        }),
        _ => Err(Error::NoFormat { path }),
    }
}

/// Call it before writing to a log, so that an earlier release refuses the directory instead of
/// taking the new records for damage. The line is overwritten in place, which needs no new space.
pub(super) fn upgrade_format(data_dir: &Path) -> Result<(), Error> {
    if check_format(data_dir)? == FORMAT {
        return Ok(());
    }
    let path = data_dir.join(FORMAT_NAME);
    let overwrite = || {
        let file = File::options().write(true).open(&path)?;
        file.write_all_at(format_line().as_bytes(), 0)?;
        file.sync_all()
    };
    overwrite().map_err(|cause| Error::io("write", &path, cause))
}

fn format_line() -> String {
    format!("{FORMAT_PREFIX}{FORMAT}\n")
}

fn parse_format(text: &str) -> Option<u32> {
    let first_line = text.lines().next()?;
    first_line.strip_prefix(FORMAT_PREFIX)?.trim().parse().ok()
}

/// Creates `path` and its parents, and syncs the name of each new one. Otherwise a power cut could
/// lose a directory with all that is in it.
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
    for parent in path.ancestors().skip(1).take(new_count) {
        File::open(parent)?.sync_all()?;
    }
    Ok(())
}

fn unusable(data_dir: &Path, cause: io::Error) -> Error {
    Error::Unusable {
        path: data_dir.to_owned(),
        cause,
    }
}

/// Checks that the existing logs have their directories, and creates those of the new ones.
fn prepare_log_directories(
    data_dir: &Path,
    existing_count: u16,
    wanted_count: u16,
) -> Result<(), Error> {
    for log in 0..existing_count {
        let path = log_path(data_dir, LogId(log));
        if !path.is_dir() {
            return Err(Error::damaged(path, Corruption::MISSING_DIRECTORY));
        }
    }
    for log in existing_count..wanted_count {
        let path = log_path(data_dir, LogId(log));
        create_directories(&path).map_err(|cause| unusable(data_dir, cause))?;
    }
    Ok(())
}

/// A directory with a log is not new, even if it has lost its format file. Initialising it would
/// erase its definitions.
fn initialise_if_new(path: &Path) -> Result<(), Error> {
    let has_format = path
        .join(FORMAT_NAME)
        .try_exists()
        .map_err(|cause| unusable(path, cause))?;
    if has_format || log_path(path, LogId(0)).exists() {
        return Ok(());
    }
    initialise(path).map_err(|error| match error {
        Error::Io { cause, .. } => unusable(path, cause),
        other => other,
    })
}

/// The format file comes last, so a start that is interrupted here begins again.
fn initialise(path: &Path) -> Result<(), Error> {
    let dir = LocalDir::new(path).map_err(|cause| Error::io("open", path, cause))?;
    Boot::default().create(&dir)?;
    Journal::create_in(&dir)?;
    let write_format = || {
        let file = dir.create("format.next")?;
        file.write(0, format_line().as_bytes())?;
        file.sync()?;
        dir.rename("format.next", FORMAT_NAME)?;
        dir.sync()
    };
    write_format().map_err(|cause| Error::io("write", dir.path(FORMAT_NAME), cause))
}

/// In a journal with no records, the commit marker directly follows the start.
fn has_blank_journal(data_dir: &Path) -> bool {
    let offset = BLOCK_BYTES as u64;
    let mut block = [0; BLOCK_BYTES];
    let read = File::open(data_dir.join(journal::NAME))
        .and_then(|file| file.read_exact_at(&mut block, offset));
    if read.is_err() {
        return false;
    }
    Header::parse(&block, offset).is_some_and(|header| header.kind == Kind::CommitMarker)
}

fn has_segments(log: &Path) -> bool {
    let Ok(files) = log.read_dir() else {
        return false;
    };
    files.flatten().any(|file| {
        let slot = file.file_name().to_str().and_then(segment::slot_of);
        slot.is_some()
    })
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
    fn broker_on_another_nfs_client_is_locked_out() {
        let temp = tempfile::tempdir().unwrap();
        drop(DataDir::open(temp.path(), 1).unwrap());
        // Of that broker's locks, only the one on a file would be seen here.
        let format_file = File::open(temp.path().join(FORMAT_NAME)).unwrap();
        format_file.lock().unwrap();
        assert!(matches!(
            DataDir::open(temp.path(), 1),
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
    fn earlier_release_refuses_a_directory_that_this_one_has_opened() {
        let temp = tempfile::tempdir().unwrap();
        drop(DataDir::open(temp.path(), 1).unwrap());
        fs::write(temp.path().join(FORMAT_NAME), "lepus data format 1\n").unwrap();
        drop(DataDir::open(temp.path(), 1).unwrap());
        assert_eq!(check_format(temp.path()).unwrap(), 2);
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
