//! Where a log's commits end. That only ever rises, so it tells a log from an older copy of itself.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::panic::RefUnwindSafe;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Waker;

use atomic_waker::AtomicWaker;
use serde::{Deserialize, Serialize};

use super::format::frame::{BLOCK_BYTES, Header};
use super::format::segment::{self, Scan, Seal, Start};

/// The newest segment's number, and below it the count of blocks that its commits end at.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct LogEnd(u64);

/// The end of what a running log has synced, for other threads.
#[derive(Debug, Default)]
pub(crate) struct SyncedEnd {
    end: AtomicU64,
    watcher: AtomicWaker,
}

impl LogEnd {
    /// Of a log that is damaged. It counts as later than any other, so that the damage is reported
    /// as such when the log is opened.
    const UNKNOWN: Self = Self(u64::MAX);
    /// A segment has fewer blocks than this many bits can count, since its offsets have 32.
    const BLOCK_BITS: u32 = 20;

    pub(super) fn new(segment_number: u64, end: usize) -> Self {
        Self(segment_number << Self::BLOCK_BITS | (end / BLOCK_BYTES) as u64)
    }

    /// Reads the start of each file of a log that is not open, and all of the newest. It blocks.
    pub(crate) fn of_files(log: &Path) -> Self {
        Self::find(log).ok().flatten().unwrap_or(Self::UNKNOWN)
    }

    fn find(log: &Path) -> io::Result<Option<Self>> {
        let mut has_segments = false;
        let mut newest = None;
        for file in log.read_dir()? {
            let file = file?;
            if file
                .file_name()
                .to_str()
                .and_then(segment::slot_of)
                .is_none()
            {
                continue;
            }
            has_segments = true;
            if let Some(start) = read_start(&file.path())? {
                newest = newest.max(Some((start.number, file.path())));
            }
        }
        let Some((_, path)) = newest else {
            return Ok((!has_segments).then(Self::default));
        };
        let bytes = fs::read(path)?;
        let file = &bytes[..bytes.len() / BLOCK_BYTES * BLOCK_BYTES];
        // A sealed segment has a successor, whose start must then be damaged or missing.
        let Some(start) = Start::parse(file).filter(|it| Seal::of(file, it.salt).is_none()) else {
            return Ok(None);
        };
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
