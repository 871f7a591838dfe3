//! A log's files, by slot. It completes short reads and writes, keeps a few descriptors open, and
//! gives errors that name the file.
//!
//! It must never report a failed disk as damaged data, or retry a write after a failed sync.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::LogMetrics;
use crate::runtime::AlignedBuf;
use crate::runtime::disk::Disk;
use crate::storage::Error;
use crate::storage::error::{lacks_descriptors, lacks_space};
use crate::storage::format::Corruption;
use crate::storage::format::frame::{BLOCK_BYTES, Header, round_down_to_block};
use crate::storage::format::segment::{self, Index, Seal, Slot};
use crate::storage::io_watch::WatchedDisk;

/// How long to wait for disk space or a file descriptor before asking again.
pub(super) const RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_OPEN_FILES: usize = 8;
/// How often a block is tried alone before it counts as unreadable.
const BLOCK_ATTEMPTS: usize = 3;
/// After a read has failed, this much is read one block at a time, to find the bad block.
const BLOCK_BY_BLOCK_BYTES: usize = 256 << 10;

pub(super) struct Files<D: Disk> {
    pub(super) disk: WatchedDisk<D>,
    metrics: Arc<LogMetrics>,
    /// The most recently used first.
    open_files: RefCell<VecDeque<(Slot, Rc<D::File>)>>,
    /// Rises whenever a file is created or removed. A descriptor whose opening overlapped that may
    /// be of the old file, and is not kept.
    generation: Cell<u64>,
    /// By slot and offset. A disk can take seconds to fail, so these are not asked for again.
    unreadable_blocks: RefCell<BTreeSet<(Slot, usize)>>,
}

impl<D: Disk> Files<D> {
    pub(super) fn new(disk: D, metrics: Arc<LogMetrics>) -> Self {
        Self {
            disk: WatchedDisk::new(disk, metrics.clone()),
            metrics,
            open_files: RefCell::default(),
            generation: Cell::new(0),
            unreadable_blocks: RefCell::default(),
        }
    }

    pub(super) fn path(&self, slot: Slot) -> PathBuf {
        self.disk.path(&segment::file_name(slot))
    }

    pub(super) fn damaged(&self, slot: Slot, corruption: Corruption) -> Error {
        Error::damaged(self.path(slot), corruption)
    }

    /// Logs and counts damage to a segment's start, index, seal or index records that has cost no
    /// message so far.
    pub(super) fn log_damaged_frame(&self, slot: Slot, corruption: Corruption) {
        self.metrics.damaged_segments.add(1);
        let Corruption { offset, what } = corruption;
        let file = self.path(slot);
        tracing::error!(
            file = %file.display(),
            offset,
            "{what}: moving the segment's messages to a new one"
        );
    }

    async fn open(&self, slot: Slot) -> Result<Rc<D::File>, Error> {
        let generation = self.generation.get();
        let file = match self.find_open(slot) {
            Some(file) => file,
            None => {
                let name = segment::file_name(slot);
                let opened = self
                    .retry_while_out_of_descriptors(async || self.disk.open(&name).await)
                    .await;
                Rc::new(opened.map_err(|cause| Error::io("open", self.path(slot), cause))?)
            }
        };
        if generation == self.generation.get() {
            let mut open_files = self.open_files.borrow_mut();
            open_files.retain(|(open_slot, _)| *open_slot != slot);
            open_files.truncate(MAX_OPEN_FILES - 1);
            open_files.push_front((slot, file.clone()));
        }
        Ok(file)
    }

    fn find_open(&self, slot: Slot) -> Option<Rc<D::File>> {
        let open_files = self.open_files.borrow();
        let (_, file) = open_files
            .iter()
            .find(|(open_slot, _)| *open_slot == slot)?;
        Some(file.clone())
    }

    /// Creates a file that will be there after a power cut. Returns false, and leaves no file, if
    /// there is no space.
    pub(super) async fn try_create(&self, slot: Slot, file_bytes: usize) -> Result<bool, Error> {
        let name = segment::file_name(slot);
        let created = self
            .retry_while_out_of_descriptors(async || self.disk.create(&name).await)
            .await;
        match created.map(drop) {
            Ok(()) => self.close_descriptor(slot),
            Err(cause) if lacks_space(&cause) => return Ok(false),
            Err(cause) => return Err(Error::io("create", self.path(slot), cause)),
        }
        let has_space = self.try_resize(slot, 0, file_bytes).await?;
        if has_space {
            self.sync_names().await?;
        } else {
            self.remove(slot).await?;
        }
        Ok(has_space)
    }

    pub(super) async fn remove(&self, slot: Slot) -> Result<(), Error> {
        let removed = self.disk.remove(&segment::file_name(slot)).await;
        self.close_descriptor(slot);
        removed.map_err(|cause| Error::io("remove", self.path(slot), cause))
    }

    /// Changes a file's length and syncs it. Returns false, with the file as long as it was, if
    /// there is no space.
    pub(super) async fn try_resize(
        &self,
        slot: Slot,
        from_bytes: usize,
        to_bytes: usize,
    ) -> Result<bool, Error> {
        let file = self.open(slot).await?;
        if to_bytes <= from_bytes {
            self.truncate(slot, &file, to_bytes).await?;
            return Ok(true);
        }
        match self.disk.allocate(&file, to_bytes as u64).await {
            Ok(()) => {
                self.sync(slot).await?;
                Ok(true)
            }
            Err(cause) if lacks_space(&cause) => {
                // The file may have grown part of the way.
                self.truncate(slot, &file, from_bytes).await?;
                Ok(false)
            }
            Err(cause) => Err(Error::io("grow", self.path(slot), cause)),
        }
    }

    async fn truncate(&self, slot: Slot, file: &D::File, file_bytes: usize) -> Result<(), Error> {
        let truncated = self.disk.truncate(file, file_bytes as u64).await;
        truncated.map_err(|cause| Error::io("truncate", self.path(slot), cause))?;
        self.sync(slot).await
    }

    pub(super) async fn sync(&self, slot: Slot) -> Result<(), Error> {
        let file = self.open(slot).await?;
        self.disk.sync(&file).await.map_err(|cause| Error::Sync {
            path: self.path(slot),
            cause,
        })
    }

    pub(super) async fn sync_names(&self) -> Result<(), Error> {
        self.disk.sync_names().await.map_err(|cause| Error::Sync {
            path: self.disk.path(""),
            cause,
        })
    }

    /// Reads a range of whole blocks. Bytes that are lost, to a bad sector or a shortened file,
    /// read as zeros and so fail their checksum. An error means that the disk as a whole does not
    /// answer, which says nothing about the data.
    pub(super) async fn read(&self, slot: Slot, range: Range<usize>) -> Result<Vec<u8>, Error> {
        let file = self.open(slot).await?;
        let mut bytes = Vec::with_capacity(range.len());
        let mut block_by_block_end = 0;
        let mut failures = 0;
        while bytes.len() < range.len() {
            let offset = range.start + bytes.len();
            let mut end = self.next_unreadable(slot, offset..range.end);
            if end == offset {
                bytes.resize(bytes.len() + BLOCK_BYTES, 0);
                continue;
            }
            if offset < block_by_block_end {
                end = offset + BLOCK_BYTES;
            }
            let read = self
                .disk
                .read(&file, offset as u64, end - offset, &mut bytes);
            match read.await {
                Ok(count) if count > 0 && count.is_multiple_of(BLOCK_BYTES) => failures = 0,
                // The file ends early.
                Ok(_) => bytes.resize(range.len(), 0),
                Err(cause) if is_temporary(&cause) => self.disk.sleep(RETRY_DELAY).await,
                Err(cause) if !is_media_error(&cause) || !self.disk_answers().await => {
                    return Err(Error::Unreadable {
                        path: self.path(slot),
                        offset: offset as u64,
                        cause,
                    });
                }
                Err(_) if offset >= block_by_block_end => {
                    block_by_block_end = offset + BLOCK_BY_BLOCK_BYTES
                }
                Err(_) if failures + 1 < BLOCK_ATTEMPTS => {
                    failures += 1;
                    self.disk.sleep(RETRY_DELAY).await;
                }
                Err(cause) => {
                    failures = 0;
                    let file = self.path(slot);
                    tracing::error!(
                        file = %file.display(),
                        offset,
                        "a block cannot be read: {cause}"
                    );
                    self.unreadable_blocks.borrow_mut().insert((slot, offset));
                }
            }
        }
        self.metrics.read_bytes.add(bytes.len() as u64);
        Ok(bytes)
    }

    /// The first block of `range` that is known to be unreadable, or else its end.
    fn next_unreadable(&self, slot: Slot, range: Range<usize>) -> usize {
        let blocks = self.unreadable_blocks.borrow();
        let next = blocks.range((slot, range.start)..(slot, range.end)).next();
        next.map_or(range.end, |&(_, offset)| offset)
    }

    /// Whether any other block can be read. A lost path to a disk fails every read with the same
    /// error as a bad sector does, and no message may be given up for that.
    async fn disk_answers(&self) -> bool {
        let open_files = self.open_files.borrow().clone();
        for offset in [0, BLOCK_BYTES, 4 * BLOCK_BYTES] {
            for (_, file) in &open_files {
                let mut block = Vec::new();
                let read = self.disk.read(file, offset as u64, BLOCK_BYTES, &mut block);
                // A file system answers for a block that was never written without asking the disk.
                if read.await.is_ok() && block.iter().any(|&byte| byte != 0) {
                    return true;
                }
            }
        }
        false
    }

    /// The bytes of a file's first frame, which may be damaged.
    pub(super) async fn read_start(&self, slot: Slot, file_bytes: usize) -> Result<Vec<u8>, Error> {
        let block = self.read(slot, 0..BLOCK_BYTES).await?;
        match Header::parse(&block, 0).map(|header| header.frame_bytes()) {
            Some(bytes) if bytes > BLOCK_BYTES => self.read(slot, 0..bytes.min(file_bytes)).await,
            _ => Ok(block),
        }
    }

    /// The index of a sealed segment. The outer error is a failure of the disk, and the inner one
    /// is damage, which the caller may be able to work around.
    pub(super) async fn read_index(
        &self,
        slot: Slot,
        salt: u64,
        file_bytes: usize,
    ) -> Result<Result<Index, Corruption>, Error> {
        let seal_offset = file_bytes - BLOCK_BYTES;
        let seal_block = self.read(slot, seal_offset..file_bytes).await?;
        let Some(seal) = Seal::parse(&seal_block, seal_offset, salt) else {
            return Ok(Err(Corruption::missing_seal(seal_offset)));
        };
        let frame = self.read(slot, seal.index_offset..seal_offset).await?;
        let index = Index::parse(&frame, seal.index_offset, salt);
        Ok(index.ok_or(Corruption::bad_index(seal.index_offset)))
    }

    /// Writes and syncs. After [`Error::Full`] the same bytes may be written again; after any other
    /// error, nothing.
    pub(super) async fn write(&self, slot: Slot, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.write_blocks(slot, offset, &AlignedBuf::from(bytes))
            .await
    }

    /// As [`write`](Self::write), without a copy.
    pub(super) async fn write_blocks(
        &self,
        slot: Slot,
        offset: usize,
        blocks: &AlignedBuf,
    ) -> Result<(), Error> {
        let file = self.open(slot).await?;
        // A disk replaces a bad sector when it is written to.
        let overwritten = (slot, offset)..(slot, offset + blocks.len());
        self.unreadable_blocks
            .borrow_mut()
            .retain(|block| !overwritten.contains(block));

        let mut done_bytes = 0;
        while done_bytes < blocks.len() {
            let started = Instant::now();
            let position = (offset + done_bytes) as u64;
            let result = if done_bytes == 0 {
                self.disk.write_blocks(&file, position, blocks).await
            } else {
                self.disk
                    .write_synced(&file, position, &blocks[done_bytes..])
                    .await
            };
            let written_bytes = match result {
                Ok(bytes) => round_down_to_block(bytes),
                Err(cause) if lacks_space(&cause) => 0,
                Err(cause) => {
                    return Err(Error::Sync {
                        path: self.path(slot),
                        cause,
                    });
                }
            };
            if written_bytes == 0 {
                return Err(Error::Full {
                    path: self.path(slot),
                });
            }
            self.metrics.count_sync(written_bytes, started.elapsed());
            done_bytes += written_bytes;
        }
        Ok(())
    }

    fn close_descriptor(&self, slot: Slot) {
        self.generation.set(self.generation.get() + 1);
        self.open_files
            .borrow_mut()
            .retain(|(open, _)| *open != slot);
    }

    /// Calls `open` until the process has a descriptor for it. Each failure closes one of this
    /// log's own.
    pub(super) async fn retry_while_out_of_descriptors(
        &self,
        open: impl AsyncFn() -> io::Result<D::File>,
    ) -> io::Result<D::File> {
        let mut delay = Duration::from_millis(1);
        loop {
            match open().await {
                Err(cause) if lacks_descriptors(&cause) => {
                    self.open_files.borrow_mut().pop_back();
                }
                result => return result,
            }
            self.disk.sleep(delay).await;
            delay = RETRY_DELAY.min(2 * delay);
        }
    }
}

/// The errors that disks and file systems give for a bad sector or for a failed checksum of theirs.
fn is_media_error(error: &io::Error) -> bool {
    use libc::{EBADMSG, EILSEQ, EIO, ENODATA};
    matches!(error.raw_os_error(), Some(EIO | ENODATA | EILSEQ | EBADMSG))
}

fn is_temporary(error: &io::Error) -> bool {
    use libc::{EAGAIN, EINTR, ENOMEM};
    matches!(error.raw_os_error(), Some(ENOMEM | EAGAIN | EINTR))
}
