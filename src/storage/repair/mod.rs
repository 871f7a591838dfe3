//! Checks every byte of a stopped broker's directory, and salvages a damaged one.
//!
//! A check writes nothing. A salvage never changes or deletes a damaged file: it moves the file to
//! a backup directory, and puts a new one in its place.

mod damaged_segment;
mod salvage;
mod selection;

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use rustix::fs::{CWD, RenameFlags};

pub use self::damaged_segment::DamagedSegment;
use self::salvage::Salvage;
use super::blocking_dir::LocalDir;
use super::boot_file::{BOOT_NAME, Boot};
use super::data_dir;
use super::format::frame::BLOCK_BYTES;
use super::format::{Corruption, segment};
use super::journal::{self, Contents};
use super::{Error, Journal};
use crate::base::{BootEpoch, IoBackend, LogId, QueueId, QueueRef, Seq, SeqMap, SeqSet};
use crate::message::{DeliveryState, Meta};
use crate::runtime::disk::block_on;

/// Starts that left nothing live behind have used epochs too. So a boot file that is made anew
/// skips this many.
const EPOCH_MARGIN: u32 = 10_000;
/// The bit of a queue's id that marks the records of a replica's Raft log.
const RAFT_LOG_BIT: u64 = 1 << 63;

/// A data directory that is locked, and has been checked.
///
/// Call [`check`](Self::check), and report its [`faults`](Self::faults). To salvage the directory,
/// [`edit`](Self::edit) any queues that must change, and then call [`apply`](Self::apply).
pub struct Repair {
    path: PathBuf,
    _lock: data_dir::Lock,
    /// `None` if neither copy can be read.
    boot: Option<Boot>,
    journal: Contents,
    logs: Vec<Salvage>,
}

/// Damage that the check found.
#[derive(Clone, Debug)]
pub struct Fault {
    pub path: PathBuf,
    pub offset: u64,
    pub(crate) what: &'static str,
}

/// How many of one queue's live messages can be read, and how many cannot.
#[derive(Clone, Copy, Debug, Default)]
pub struct MessageCounts {
    pub whole: u64,
    pub lost: u64,
}

/// The live messages of one queue, by whether their bodies can be read.
#[derive(Clone, Debug, Default)]
pub(crate) struct Messages {
    pub(crate) whole: SeqSet,
    pub(crate) lost: SeqSet,
}

/// Changes to a queue's messages, to be made while its damaged log is copied.
#[derive(Default)]
pub(crate) struct QueueEdit {
    pub(crate) removed: SeqSet,
    pub(crate) added: BTreeMap<Seq, (Meta, Bytes)>,
    pub(crate) delivery_states: SeqMap<DeliveryState>,
    /// It is added to every sequence number in the copy.
    pub(crate) seq_offset: u64,
}

/// It is called with the number of bytes done so far, and the total.
pub type Progress<'a> = &'a dyn Fn(u64, u64);

struct ProgressCounter<'a> {
    done_bytes: Cell<u64>,
    total_bytes: u64,
    report: Progress<'a>,
}

impl Repair {
    /// Reads all that is in the directory.
    pub fn check(path: &Path, progress: Progress) -> Result<Self, Error> {
        let lock = data_dir::Lock::take(path)?;
        data_dir::check_format(path)?;
        let boot = Boot::read(path);
        let journal_path = path.join(journal::NAME);
        let journal = if journal_path.exists() {
            Contents::read(&read_skipping_bad_blocks(&journal_path)?)
        } else {
            Contents::missing()
        };

        let log_path = |log| data_dir::log_path(path, LogId(log));
        let log_count = match boot {
            Some(boot) => boot.log_count,
            None => (0..u16::MAX)
                .take_while(|&log| log_path(log).exists())
                .count() as u16,
        };
        let total_bytes = (0..log_count).map(|log| log_bytes(&log_path(log))).sum();
        let progress = ProgressCounter::new(total_bytes, progress);
        let mut logs = Vec::new();
        for log in 0..log_count {
            let had_files = boot.is_some_and(|boot| log < boot.begun_log_count);
            logs.push(Salvage::check(&log_path(log), had_files, &progress)?);
        }
        Ok(Self {
            path: path.to_owned(),
            _lock: lock,
            boot,
            journal,
            logs,
        })
    }

    pub fn faults(&self) -> Vec<Fault> {
        let mut faults = Vec::new();
        if self.boot.is_none() {
            let corruption = Corruption::at(0, "neither copy can be read");
            faults.push(Fault::new(self.path.join(BOOT_NAME), corruption));
        }
        for &corruption in &self.journal.damage {
            faults.push(Fault::new(self.path.join(journal::NAME), corruption));
        }
        for log in &self.logs {
            faults.extend_from_slice(&log.faults);
        }
        faults
    }

    /// The catalog's records that are whole.
    pub(crate) fn records(&self) -> &[Vec<u8>] {
        &self.journal.records
    }

    pub(crate) fn is_journal_damaged(&self) -> bool {
        !self.journal.damage.is_empty()
    }

    /// Whether the directory has served as a cluster's member, whatever its journal says.
    pub(crate) fn has_served_in_cluster(&self) -> bool {
        self.boot.is_some_and(|boot| boot.begun_log_count > 0)
    }

    pub(crate) fn log_count(&self) -> u16 {
        self.logs.len() as u16
    }

    pub(crate) fn has_damaged_logs(&self) -> bool {
        self.damaged_logs().next().is_some()
    }

    /// Every queue that has messages, whether or not the catalog knows it.
    pub(crate) fn messages(&self) -> BTreeMap<QueueRef, Messages> {
        let mut queues = BTreeMap::new();
        for (log, salvage) in (0..).map(LogId).zip(&self.logs) {
            for (id, messages) in salvage.messages() {
                queues.insert(QueueRef { log, id }, messages);
            }
        }
        queues
    }

    /// The counts of [`messages`](Self::messages).
    pub fn message_counts(&self) -> BTreeMap<QueueRef, MessageCounts> {
        let count = |messages: Messages| MessageCounts {
            whole: messages.whole.len() as u64,
            lost: messages.lost.len() as u64,
        };
        let queues = self.messages().into_iter();
        queues
            .map(|(queue, messages)| (queue, count(messages)))
            .collect()
    }

    /// Loads the whole messages of some of a log's queues.
    pub(crate) fn read(
        &self,
        log: LogId,
        is_wanted: impl Fn(QueueId) -> bool,
    ) -> Result<BTreeMap<QueueId, BTreeMap<Seq, Bytes>>, Error> {
        self.logs[usize::from(log.0)].read(is_wanted)
    }

    /// Has [`apply`](Self::apply) change a queue whose log is damaged.
    pub(crate) fn edit(&mut self, queue: QueueRef, edit: QueueEdit) {
        let log = &mut self.logs[usize::from(queue.log.0)];
        debug_assert!(log.is_damaged(), "only a damaged log is copied");
        log.edits.insert(queue.id, edit);
    }

    /// Whether a log has lost index records. It may then lack messages that nothing counts, or
    /// bring back acknowledged ones.
    pub fn has_gap(&self, log: LogId) -> bool {
        self.logs
            .get(usize::from(log.0))
            .is_some_and(|log| log.has_gap)
    }

    /// Replaces what is damaged, and returns the directory to which the old files were moved. If it
    /// is interrupted, run it again.
    ///
    /// `records` replace the journal's if it is damaged or has others. That is done before any log
    /// is replaced. `last_id` is the highest id of a queue in them.
    pub fn apply(
        &self,
        records: &[Vec<u8>],
        last_id: u64,
        progress: Progress,
    ) -> Result<PathBuf, Error> {
        data_dir::upgrade_format(&self.path)?;
        let backup = self.create_backup_directory()?;
        let dir =
            LocalDir::new(&self.path).map_err(|cause| Error::io("open", &self.path, cause))?;
        let has_gap = self.logs.iter().any(|log| log.has_gap);
        let has_new_records = records != self.records();
        match self.boot {
            None => {
                self.back_up(BOOT_NAME, &backup)?;
                let boot = Boot {
                    epoch: BootEpoch(self.last_epoch_used(last_id).0 + EPOCH_MARGIN),
                    is_running: true,
                    log_count: self.log_count(),
                    ..Boot::default()
                };
                boot.create(&dir)?;
            }
            // Acknowledged messages may come back. Recording a crash gets them flagged as
            // redelivered.
            Some(boot) if has_gap || has_new_records => {
                let boot = Boot {
                    // The file may be an older copy than the logs.
                    epoch: boot.epoch.max(self.last_epoch_used(last_id)),
                    is_running: true,
                    ..boot
                };
                boot.overwrite(&dir)?;
            }
            Some(_) => {}
        }
        if self.is_journal_damaged() || has_new_records {
            self.back_up(journal::NAME, &backup)?;
            Journal::replace_in(&dir, records)?;
        }
        let total_bytes = self.damaged_logs().map(|(_, log)| log.needed_bytes()).sum();
        let progress = ProgressCounter::new(total_bytes, progress);
        for (id, log) in self.damaged_logs() {
            let path = data_dir::log_path(&self.path, id);
            replace_log(log, &path, &data_dir::log_path(&backup, id), &progress)?;
        }
        Ok(backup)
    }

    fn create_backup_directory(&self) -> Result<PathBuf, Error> {
        let prefix = if self.faults().is_empty() {
            "before-recovery"
        } else {
            "damaged"
        };
        let backup = (1..)
            .map(|number| self.path.join(format!("{prefix}-{number}")))
            .find(|path| !path.exists())
            .expect("the numbers do not run out");
        data_dir::create_directories(&backup)
            .map_err(|cause| Error::io("create", &backup, cause))?;
        Ok(backup)
    }

    fn damaged_logs(&self) -> impl Iterator<Item = (LogId, &Salvage)> {
        let logs = (0..).map(LogId).zip(&self.logs);
        logs.filter(|(_, log)| log.is_damaged())
    }

    /// The latest epoch that gave out `last_id`, or any id or sequence number that is still on
    /// disk.
    fn last_epoch_used(&self, mut last_id: u64) -> BootEpoch {
        for (queue, messages) in self.messages() {
            last_id = last_id.max(queue.id.0 & !RAFT_LOG_BIT);
            for seq in messages.whole.iter().chain(messages.lost.iter()) {
                last_id = last_id.max(seq.0);
            }
        }
        let ids_per_epoch = BootEpoch(1).first_id();
        BootEpoch((last_id / ids_per_epoch) as u32)
    }

    /// Copies a file of the data directory to `backup`, if it exists.
    fn back_up(&self, name: &str, backup: &Path) -> Result<(), Error> {
        let original = self.path.join(name);
        if !original.exists() {
            return Ok(());
        }
        let bytes = read_skipping_bad_blocks(&original)?;
        let copy = backup.join(name);
        let write = || {
            fs::write(&copy, bytes)?;
            sync(&copy)?;
            sync(backup)
        };
        write().map_err(|cause| Error::io("write", &copy, cause))
    }
}

impl Fault {
    fn new(path: PathBuf, Corruption { offset, what }: Corruption) -> Self {
        Self {
            path,
            offset: offset as u64,
            what,
        }
    }
}

impl<'a> ProgressCounter<'a> {
    fn new(total_bytes: u64, report: Progress<'a>) -> Self {
        Self {
            done_bytes: Cell::new(0),
            total_bytes,
            report,
        }
    }

    fn add(&self, bytes: u64) {
        self.done_bytes.set(self.done_bytes.get() + bytes);
        (self.report)(self.done_bytes.get(), self.total_bytes);
    }
}

/// Writes the new log in `backup`, and then swaps the two directories in one atomic step.
fn replace_log(
    log: &Salvage,
    path: &Path,
    backup: &Path,
    progress: &ProgressCounter,
) -> Result<(), Error> {
    for path in [path, backup] {
        data_dir::create_directories(path).map_err(|cause| Error::io("create", path, cause))?;
    }
    let copied = block_on(IoBackend::Epoll, log.copy(backup, progress))
        .unwrap_or_else(|cause| Err(Error::io("start a thread for", backup, cause)));
    if copied.is_err() {
        let _ = fs::remove_dir_all(backup);
        return copied;
    }
    let swap = || {
        rustix::fs::renameat_with(CWD, path, CWD, backup, RenameFlags::EXCHANGE)?;
        [path, backup]
            .into_iter()
            .filter_map(Path::parent)
            .try_for_each(sync)
    };
    swap().map_err(|cause| Error::io("replace", path, cause))
}

/// A block that the disk cannot read is returned as zeros, which fail their checksum.
fn read_skipping_bad_blocks(path: &Path) -> Result<Vec<u8>, Error> {
    let file = File::open(path).map_err(|cause| Error::io("open", path, cause))?;
    let metadata = file
        .metadata()
        .map_err(|cause| Error::io("read", path, cause))?;
    let mut bytes = vec![0; metadata.len() as usize];
    if file.read_exact_at(&mut bytes, 0).is_ok() {
        return Ok(bytes);
    }
    for (index, block) in bytes.chunks_mut(BLOCK_BYTES).enumerate() {
        let offset = (index * BLOCK_BYTES) as u64;
        if file.read_exact_at(block, offset).is_err() {
            block.fill(0);
        }
    }
    Ok(bytes)
}

fn sync(path: &Path) -> std::io::Result<()> {
    File::open(path)?.sync_all()
}

/// The size of a log's segment files. It is only for showing progress, so it ignores errors.
fn log_bytes(log: &Path) -> u64 {
    let slots = salvage::list_slots(log).unwrap_or_default();
    slots
        .into_iter()
        .filter_map(|slot| fs::metadata(log.join(segment::file_name(slot))).ok())
        .map(|metadata| metadata.len())
        .sum()
}
