//! Where a log's commits end. That position only ever rises, so it tells a log from an older copy
//! of itself, such as a restored snapshot of the disk.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::panic::RefUnwindSafe;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;

use atomic_waker::AtomicWaker;
use serde::{Deserialize, Serialize};

use super::format::frame::{BLOCK_BYTES, Header, round_down_to_block};
use super::format::scan::Scan;
use super::format::segment::{self, Seal, Start};

/// The newest segment's number in the high bits, and the block at which its commits end in the low
/// ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct LogEnd(u64);

/// The end of what a running log has synced, for other threads.
#[derive(Debug, Default)]
pub(crate) struct SyncedEnd {
    end: AtomicU64,
    watcher: AtomicWaker,
}

impl LogEnd {
    /// The end of a damaged log. It counts as later than any other, so that the log is reported as
    /// damaged when it is opened, and not as an old copy.
    const UNKNOWN: Self = Self(u64::MAX);
    /// Offsets in a segment have 32 bits, so its block numbers fit into this many.
    const BLOCK_BITS: u32 = 20;

    pub(super) fn new(segment_number: u64, end: usize) -> Self {
        Self((segment_number << Self::BLOCK_BITS) | (end / BLOCK_BYTES) as u64)
    }

    /// The end of a log that is not open. It blocks, to read the start of each file and all of the
    /// newest.
    pub(crate) fn of_files(log: &Path) -> Self {
        Self::find(log).ok().flatten().unwrap_or(Self::UNKNOWN)
    }

    /// Returns `None` if the log is damaged.
    fn find(log: &Path) -> io::Result<Option<Self>> {
        let mut has_segments = false;
        let mut newest = None;
        for file in log.read_dir()? {
            let file = file?;
            let slot = file.file_name().to_str().and_then(segment::slot_of);
            if slot.is_none() {
                continue;
            }
            has_segments = true;
            if let Some(start) = read_start(&file.path())? {
                newest = newest.max(Some((start.number, file.path())));
            }
        }
        let Some((_, path)) = newest else {
            return Ok(if has_segments {
                None
            } else {
                Some(Self::default())
            });
        };
        let bytes = fs::read(path)?;
        let file = &bytes[..round_down_to_block(bytes.len())];
        let Some(start) = Start::parse(file) else {
            return Ok(None);
        };
        // A sealed segment has a successor, whose start must then be damaged or missing.
        if Seal::of_file(file, start.salt).is_some() {
            return Ok(None);
        }
        let scan = Scan::new(file, start.salt, start.frame_bytes(), None);
        Ok((!scan.has_gap).then(|| Self::new(start.number, scan.end)))
    }
}

// A panic can at worst lose a wake-up.
impl RefUnwindSafe for SyncedEnd {}

impl SyncedEnd {
    pub(crate) fn get(&self) -> LogEnd {
        LogEnd(self.end.load(Ordering::Acquire))
    }

    /// Has `waker` woken once, at the next change.
    pub(crate) fn watch(&self, waker: &Waker) {
        self.watcher.register(waker);
    }

    pub(super) fn set(&self, end: LogEnd) {
        self.end.store(end.0, Ordering::Release);
        self.watcher.wake();
    }
}

fn read_start(path: &Path) -> io::Result<Option<Start>> {
    let file = File::open(path)?;
    let file_bytes = file.metadata()?.len() as usize;
    if file_bytes < BLOCK_BYTES {
        return Ok(None);
    }
    let mut frame = vec![0; BLOCK_BYTES];
    file.read_exact_at(&mut frame, 0)?;
    let frame_bytes = Header::parse(&frame, 0).map_or(0, |header| header.frame_bytes());
    if (BLOCK_BYTES + 1..=file_bytes).contains(&frame_bytes) {
        frame.resize(frame_bytes, 0);
        file.read_exact_at(&mut frame, 0)?;
    }
    Ok(Start::parse(&frame))
}
