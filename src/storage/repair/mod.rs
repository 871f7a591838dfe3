//! Checking a stopped broker's directory to the last byte, and salvaging a damaged one.
//!
//! A check writes nothing. A salvage never changes or deletes a damaged file: it sets it aside and puts a new one there.

mod damaged_segment;
mod salvage;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use rustix::fs::{CWD, RenameFlags};

pub use self::damaged_segment::DamagedSegment;
use self::salvage::Salvage;
use super::blocking_dir::LocalDir;
use super::data_dir::{self, BOOT_NAME, Boot};
use super::format::frame::BLOCK_BYTES;
use super::format::segment;
use super::journal::{self, Contents};
use super::{Error, Journal};
use crate::base::{BootEpoch, LogId, QueueId, QueueRef, Seq, SeqMap, SeqSet};
use crate::message::{DeliveryState, Meta};
use crate::runtime::disk::block_on;

/// A data directory that is locked for a check.
pub struct Repair {
    path: PathBuf,
    _lock: File,
    boot: Option<Boot>,
    journal: Contents,
    logs: Vec<Salvage>,
}

#[derive(Clone, Debug)]
pub struct Fault {
    pub path: PathBuf,
    pub offset: u64,
    pub(crate) what: &'static str,
}

/// The messages of one queue.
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
    pub(crate) returns: SeqMap<DeliveryState>,
    /// Is added to every message's number in the copy.
    pub(crate) seq_offset: u64,
}

/// Is told how many bytes are done, and of how many.
pub type Progress<'a> = &'a dyn Fn(u64, u64);

impl Repair {
    /// Reads all that is in the directory.
    pub fn check(path: &Path, progress: Progress) -> Result<Self, Error> {
        let lock = data_dir::lock(path)?;
        data_dir::check_format(path)?;
        let boot = Boot::read(path);
        let journal_path = path.join(journal::NAME);
        let journal = match journal_path.exists() {
            true => Contents::read(&read_what_can_be(&journal_path)?),
            false => Contents::missing(),
        };
        let log_path = |log| data_dir::log_path(path, LogId(log));
        let log_count = boot.map_or_else(
            || {
                (0..u16::MAX)
                    .take_while(|&log| log_path(log).exists())
                    .count() as u16
            },
            |boot| boot.log_count,
        );
        let size = |log, slot| {
            fs::metadata(log_path(log).join(segment::file_name(slot))).map_or(0, |it| it.len())
        };
        let log_size = |log| {
            salvage::slots(&log_path(log))
                .into_iter()
                .flatten()
                .map(move |slot| size(log, slot))
        };
        let advance = counter((0..log_count).flat_map(log_size).sum(), progress);
        let begun_count = boot.map_or(0, |boot| boot.begun_count);
        let logs = (0..log_count)
            .map(|log| Salvage::survey(&log_path(log), log < begun_count, &advance))
            .collect::<Result<_, _>>()?;
        Ok(Self {
            path: path.to_owned(),
            _lock: lock,
            boot,
            journal,
            logs,
        })
    }

    pub fn faults(&self) -> Vec<Fault> {
        let fault = |name, (offset, what)| Fault {
            path: self.path.join(name),
            offset,
            what,
        };
        let boot = self
            .boot
            .is_none()
            .then(|| fault(BOOT_NAME, (0, "neither copy can be read")));
        let journal = self
            .journal
            .damage
            .iter()
            .map(|&damage| fault(journal::NAME, damage));
        boot.into_iter()
            .chain(journal)
            .chain(self.logs.iter().flat_map(|log| log.faults.clone()))
            .collect()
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
        self.boot.is_some_and(|boot| boot.begun_count > 0)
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
    pub fn tallies(&self) -> BTreeMap<QueueRef, MessageCounts> {
        let tally = |messages: Messages| MessageCounts {
            whole: messages.whole.len() as u64,
            lost: messages.lost.len() as u64,
        };
        let queues = self.messages().into_iter();
        queues.map(|(queue, it)| (queue, tally(it))).collect()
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
        debug_assert!(!log.faults.is_empty(), "only a damaged log is copied");
        log.edits.insert(queue.id, edit);
    }

    /// Whether a log has lost notes: messages that no tally counts, or acks.
    pub fn has_gap(&self, log: LogId) -> bool {
        self.logs
            .get(usize::from(log.0))
            .is_some_and(|log| log.has_gap)
    }

    /// Replaces what is damaged, and returns the directory where that is kept. If it is interrupted, run it again.
    ///
    /// `records` replace the journal's if it is damaged or has others. That is done before any log is
    /// replaced. `last_id` is the highest id of a queue in them.
    pub fn apply(
        &self,
        records: &[Vec<u8>],
        last_id: u64,
        progress: Progress,
    ) -> Result<PathBuf, Error> {
        let prefix = if self.faults().is_empty() {
            "before-recovery"
        } else {
            "damaged"
        };
        let mut names = (1..).map(|number| self.path.join(format!("{prefix}-{number}")));
        let kept = names
            .find(|path| !path.exists())
            .expect("the numbers do not run out");
        data_dir::create_directories(&kept).map_err(|cause| Error::io("create", &kept, cause))?;
        let dir =
            LocalDir::new(&self.path).map_err(|cause| Error::io("open", &self.path, cause))?;
        let has_gap = self.logs.iter().any(|log| log.has_gap);
        let has_new_records = records != self.records();
        match self.boot {
            None => {
                self.keep_copy(BOOT_NAME, &kept)?;
                let boot = Boot {
                    // Starts that left nothing live behind have used epochs too.
                    epoch: BootEpoch(self.last_epoch_used(last_id).0 + 10_000),
                    running: true,
                    log_count: self.log_count(),
                    ..Boot::default()
                };
                boot.create(&dir)?;
            }
            // Acked messages may come back, and as after a crash they must be flagged redelivered.
            Some(boot) if has_gap || has_new_records => {
                let boot = Boot {
                    // The file may be an older copy than the logs.
                    epoch: boot.epoch.max(self.last_epoch_used(last_id)),
                    running: true,
                    ..boot
                };
                boot.overwrite(&dir)?;
            }
            Some(_) => {}
        }
        if self.is_journal_damaged() || has_new_records {
            self.keep_copy(journal::NAME, &kept)?;
            Journal::replace_in(&dir, records)?;
        }
        let total_bytes = self.damaged_logs().map(|(_, log)| log.needed_bytes()).sum();
        let advance = counter(total_bytes, progress);
        for (id, log) in self.damaged_logs() {
            replace_log(
                log,
                &data_dir::log_path(&self.path, id),
                &data_dir::log_path(&kept, id),
                &advance,
            )?;
        }
        Ok(kept)
    }

    fn damaged_logs(&self) -> impl Iterator<Item = (LogId, &Salvage)> {
        let logs = (0..).map(LogId).zip(&self.logs);
        logs.filter(|(_, log)| !log.faults.is_empty())
    }

    /// The latest start that gave out `last_id`, or an id or a number that is still on the disk.
    fn last_epoch_used(&self, mut last_id: u64) -> BootEpoch {
        for (queue, messages) in self.messages() {
            let seqs = messages.whole.iter().chain(messages.lost.iter());
            // The top bit of an id marks a replica's Raft log.
            last_id = seqs.fold(last_id.max(queue.id.0 << 1 >> 1), |last, seq| {
                last.max(seq.0)
            });
        }
        BootEpoch((last_id / BootEpoch(1).first_id()) as u32)
    }

    fn keep_copy(&self, name: &str, kept: &Path) -> Result<(), Error> {
        let (from, to) = (self.path.join(name), kept.join(name));
        if from.exists() {
            let bytes = read_what_can_be(&from)?;
            let copy = fs::write(&to, bytes)
                .and_then(|()| sync(&to))
                .and_then(|()| sync(kept));
            copy.map_err(|cause| Error::io("write", to, cause))?;
        }
        Ok(())
    }
}

/// The new log is written where the old is to be kept, and then the two change places at once.
fn replace_log(
    log: &Salvage,
    path: &Path,
    kept: &Path,
    advance: &dyn Fn(u64),
) -> Result<(), Error> {
    for path in [path, kept] {
        data_dir::create_directories(path).map_err(|cause| Error::io("create", path, cause))?;
    }
    let copied = block_on(log.copy(kept, advance))
        .unwrap_or_else(|cause| Err(Error::io("use io_uring for", kept, cause)));
    if copied.is_err() {
        let _ = fs::remove_dir_all(kept);
        return copied;
    }
    let swap = || {
        rustix::fs::renameat_with(CWD, path, CWD, kept, RenameFlags::EXCHANGE)?;
        [path, kept]
            .into_iter()
            .filter_map(Path::parent)
            .try_for_each(sync)
    };
    swap().map_err(|cause| Error::io("replace", path, cause))
}

/// A block that the disk refuses reads as zeros, which fail their checksum.
fn read_what_can_be(path: &Path) -> Result<Vec<u8>, Error> {
    let file = File::open(path).map_err(|cause| Error::io("open", path, cause))?;
    let mut bytes = vec![
        0;
        file.metadata()
            .map_err(|cause| Error::io("read", path, cause))?
            .len() as usize
    ];
    if file.read_exact_at(&mut bytes, 0).is_err() {
        for (offset, block) in (0..)
            .step_by(BLOCK_BYTES)
            .zip(bytes.chunks_mut(BLOCK_BYTES))
        {
            file.read_exact_at(block, offset)
                .unwrap_or_else(|_| block.fill(0));
        }
    }
    Ok(bytes)
}

fn sync(path: &Path) -> std::io::Result<()> {
    File::open(path)?.sync_all()
}

fn counter(total_bytes: u64, progress: Progress) -> impl Fn(u64) {
    let done_bytes = std::cell::Cell::new(0);
    move |bytes| {
        done_bytes.set(done_bytes.get() + bytes);
        progress(done_bytes.get(), total_bytes);
    }
}
