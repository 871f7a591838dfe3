//! A log's files by slot: whole reads and writes, a few open descriptors, and errors that name the file.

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
use crate::storage::format::frame::{BLOCK_BYTES, Header};
use crate::storage::format::segment::{self, Index, Seal, Slot};
use crate::storage::io_watch::WatchedDisk;

/// How long to wait for disk space or a file descriptor before asking again.
pub(crate) const RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_OPEN_FILES: usize = 8;
/// How often a block is tried alone before it counts as unreadable.
const BLOCK_ATTEMPTS: usize = 3;
/// After a read has failed, so much of it is done block by block.
const CAREFUL_BYTES: usize = 256 << 10;

pub(crate) struct Files<D: Disk> {
    pub(crate) disk: WatchedDisk<D>,
    metrics: Arc<LogMetrics>,
    latest_first: RefCell<VecDeque<(Slot, Rc<D::File>)>>,
    /// Rises when a name comes to mean another file, so that an open which began before is not kept.
    generation: Cell<u64>,
    /// By slot and offset. A disk can take seconds to fail, so these are not asked for again.
    unreadable_blocks: RefCell<BTreeSet<(Slot, usize)>>,
}

impl<D: Disk> Files<D> {
    pub(crate) fn new(disk: D, metrics: Arc<LogMetrics>) -> Self {
        Self {
            disk: WatchedDisk::new(disk, metrics.clone()),
            metrics,
            latest_first: RefCell::default(),
            generation: Cell::new(0),
            unreadable_blocks: RefCell::default(),
        }
    }

    pub(crate) fn path(&self, slot: Slot) -> PathBuf {
        self.disk.path(&segment::file_name(slot))
    }

    pub(crate) fn damaged(&self, slot: Slot, offset: usize, what: &'static str) -> Error {
        Error::Damaged {
            path: self.path(slot),
            offset: offset as u64,
            what,
        }
    }

    /// Reports damage to a segment's start, index, seal or notes that has cost nothing so far.
    pub(crate) fn log_damaged_frame(&self, slot: Slot, offset: usize, what: &'static str) {
        self.metrics.damaged_segments.add(1);
        let file = self.path(slot);
        tracing::error!(file = %file.display(), offset, "{what}: moving the segment's messages to a new one");
    }

    pub(crate) async fn open(&self, slot: Slot) -> Result<Rc<D::File>, Error> {
        let known = self
            .latest_first
            .borrow()
            .iter()
            .find(|(open, _)| *open == slot)
            .map(|(_, file)| file.clone());
        let (generation, name) = (self.generation.get(), || segment::file_name(slot));
        let file = match known {
            Some(file) => file,
            None => {
                let opened = self
                    .with_descriptor(async || self.disk.open(&name()).await)
                    .await;
                Rc::new(opened.map_err(|cause| Error::io("open", self.path(slot), cause))?)
            }
        };
        if generation == self.generation.get() {
            let mut latest_first = self.latest_first.borrow_mut();
            latest_first.retain(|(open, _)| *open != slot);
            latest_first.truncate(MAX_OPEN_FILES - 1);
            latest_first.push_front((slot, file.clone()));
        }
        Ok(file)
    }

    /// Makes a file that will be there after a power cut. Returns false, and leaves none, if there is no space.
    pub(crate) async fn create(&self, slot: Slot, file_bytes: usize) -> Result<bool, Error> {
        let name = segment::file_name(slot);
        match self
            .with_descriptor(async || self.disk.create(&name).await)
            .await
        {
            Ok(_) => self.forget(slot),
            Err(cause) if lacks_space(&cause) => return Ok(false),
            Err(cause) => return Err(Error::io("create", self.path(slot), cause)),
        }
        let has_space = self.resize(slot, 0, file_bytes).await?;
        if has_space {
            self.sync_names().await
        } else {
            self.remove(slot).await
        }
        .map(|()| has_space)
    }

    pub(crate) async fn remove(&self, slot: Slot) -> Result<(), Error> {
        let removed = self.disk.remove(&segment::file_name(slot)).await;
        self.forget(slot);
        removed.map_err(|cause| Error::io("remove", self.path(slot), cause))
    }

    /// Returns false, with the file as long as it was, if there is no space.
    pub(crate) async fn resize(
        &self,
        slot: Slot,
        from_bytes: usize,
        to_bytes: usize,
    ) -> Result<bool, Error> {
        let file = self.open(slot).await?;
        let mut file_bytes = to_bytes;
        if to_bytes > from_bytes {
            match self.disk.allocate(&file, to_bytes as u64).await {
                Ok(()) => return self.sync(slot).await.map(|()| true),
                Err(cause) if lacks_space(&cause) => file_bytes = from_bytes,
                Err(cause) => return Err(Error::io("grow", self.path(slot), cause)),
            }
        }
        let truncated = self.disk.truncate(&file, file_bytes as u64).await;
        truncated.map_err(|cause| Error::io("truncate", self.path(slot), cause))?;
        self.sync(slot).await.map(|()| file_bytes == to_bytes)
    }

    pub(crate) async fn sync(&self, slot: Slot) -> Result<(), Error> {
        let file = self.open(slot).await?;
        self.disk.sync(&file).await.map_err(|cause| Error::Sync {
            path: self.path(slot),
            cause,
        })
    }

    pub(crate) async fn sync_names(&self) -> Result<(), Error> {
        self.disk.sync_names().await.map_err(|cause| Error::Sync {
            path: self.disk.path(""),
            cause,
        })
    }

    /// What a bad sector or a shortened file has lost reads as zeros, and so fails its checksum.
    /// An error means that the disk as a whole does not answer, which says nothing about the data.
    pub(crate) async fn read(&self, slot: Slot, range: Range<usize>) -> Result<Vec<u8>, Error> {
        let file = self.open(slot).await?;
        let mut bytes = Vec::with_capacity(range.len());
        let mut careful_end = 0;
        let mut failures = 0;
        while bytes.len() < range.len() {
            let offset = range.start + bytes.len();
            let mut end = self.next_unreadable(slot, offset..range.end);
            if end == offset {
                bytes.resize(bytes.len() + BLOCK_BYTES, 0);
                continue;
            }
            if offset < careful_end {
                end = offset + BLOCK_BYTES;
            }
            let read = self
                .disk
                .read(&file, offset as u64, end - offset, &mut bytes);
            match read.await {
                Ok(count) if count > 0 && count.is_multiple_of(BLOCK_BYTES) => failures = 0,
                Ok(_) => bytes.resize(range.len(), 0),
                Err(cause) if is_temporary(&cause) => self.disk.sleep(RETRY_DELAY).await,
                Err(cause) if !is_media_error(&cause) || !self.disk_answers().await => {
                    return Err(Error::Unreadable {
                        path: self.path(slot),
                        offset: offset as u64,
                        cause,
                    });
                }
                Err(_) if offset >= careful_end => careful_end = offset + CAREFUL_BYTES,
                Err(_) if failures + 1 < BLOCK_ATTEMPTS => {
                    failures += 1;
                    self.disk.sleep(RETRY_DELAY).await;
                }
                Err(cause) => {
                    failures = 0;
                    let file = self.path(slot);
                    tracing::error!(file = %file.display(), offset, "a block cannot be read: {cause}");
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
        let open_files = self.latest_first.borrow().clone();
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
    pub(crate) async fn read_start(&self, slot: Slot, file_bytes: usize) -> Result<Vec<u8>, Error> {
        let block = self.read(slot, 0..BLOCK_BYTES).await?;
        match Header::parse(&block, 0).map(|header| header.frame_bytes()) {
            Some(bytes) if bytes > BLOCK_BYTES => self.read(slot, 0..bytes.min(file_bytes)).await,
            _ => Ok(block),
        }
    }

    /// The index of a sealed segment.
    pub(crate) async fn read_index(
        &self,
        slot: Slot,
        salt: u64,
        file_bytes: usize,
    ) -> Result<Index, Error> {
        let seal_offset = file_bytes - BLOCK_BYTES;
        let seal = Seal::parse(
            &self.read(slot, seal_offset..file_bytes).await?,
            seal_offset,
            salt,
        );
        let offset = seal
            .ok_or_else(|| self.damaged(slot, seal_offset, "the seal is missing"))?
            .index_offset;
        let index = Index::parse(&self.read(slot, offset..seal_offset).await?, offset, salt);
        index.ok_or_else(|| self.damaged(slot, offset, "the index fails its checksum"))
    }

    /// Writes and syncs. After [`Error::Full`] the same bytes may be written again; after any other error, nothing.
    pub(crate) async fn write(&self, slot: Slot, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.write_blocks(slot, offset, &AlignedBuf::from(bytes))
            .await
    }

    pub(crate) async fn write_blocks(
        &self,
        slot: Slot,
        offset: usize,
        blocks: &AlignedBuf,
    ) -> Result<(), Error> {
        let file = self.open(slot).await?;
        // A disk replaces a bad sector when it is written to.
        let written = (slot, offset)..(slot, offset + blocks.len());
        self.unreadable_blocks
            .borrow_mut()
            .retain(|block| !written.contains(block));
        let mut done = 0;
        while done < blocks.len() {
            let started = Instant::now();
            let written = match done {
                0 => self.disk.write_blocks(&file, offset as u64, blocks).await,
                _ => {
                    self.disk
                        .write_synced(&file, (offset + done) as u64, &blocks[done..])
                        .await
                }
            };
            let written_bytes = match written {
                Ok(written_bytes) if written_bytes >= BLOCK_BYTES => {
                    written_bytes / BLOCK_BYTES * BLOCK_BYTES
                }
                Err(cause) if !lacks_space(&cause) => {
                    return Err(Error::Sync {
                        path: self.path(slot),
                        cause,
                    });
                }
                _ => {
                    return Err(Error::Full {
                        path: self.path(slot),
                    });
                }
            };
            self.metrics.count_sync(written_bytes, started.elapsed());
            done += written_bytes;
        }
        Ok(())
    }

    fn forget(&self, slot: Slot) {
        self.generation.set(self.generation.get() + 1);
        self.latest_first
            .borrow_mut()
            .retain(|(open, _)| *open != slot);
    }

    /// Gives up one of this log's own descriptors, or else waits, for as long as the process has none to spare.
    pub(crate) async fn with_descriptor(
        &self,
        open: impl AsyncFn() -> io::Result<D::File>,
    ) -> io::Result<D::File> {
        let mut delay = Duration::from_millis(1);
        loop {
            match open().await {
                Err(cause) if lacks_descriptors(&cause) => {
                    drop(self.latest_first.borrow_mut().pop_back())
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
