//! A log's files by slot: whole reads and writes, a few open descriptors, and errors that name the file.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::LogMeters;
use crate::runtime::Blocks;
use crate::runtime::disk::Disk;
use crate::store::Error;
use crate::store::error::{lacks_descriptors, lacks_space};
use crate::store::format::frame::BLOCK_BYTES;
use crate::store::format::segment::{self, Index, Seal, Slot};

/// How long to wait for disk space or a file descriptor before asking again.
pub const RETRY_DELAY: Duration = Duration::from_millis(100);
const MAX_OPEN_FILES: usize = 8;

pub struct Files<D: Disk> {
    pub disk: D,
    meters: Arc<LogMeters>,
    latest_first: RefCell<VecDeque<(Slot, Rc<D::File>)>>,
    /// Rises when a name comes to mean another file, so that an open which began before is not kept.
    generation: Cell<u64>,
}

impl<D: Disk> Files<D> {
    pub fn new(disk: D, meters: Arc<LogMeters>) -> Self {
        Self {
            disk,
            meters,
            latest_first: RefCell::default(),
            generation: Cell::new(0),
        }
    }

    pub fn path(&self, slot: Slot) -> PathBuf {
        self.disk.path(&segment::file_name(slot))
    }

    pub fn damaged(&self, slot: Slot, offset: usize, what: &'static str) -> Error {
        Error::Damaged {
            path: self.path(slot),
            offset: offset as u64,
            what,
        }
    }

    pub async fn open(&self, slot: Slot) -> Result<Rc<D::File>, Error> {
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
    pub async fn create(&self, slot: Slot, file_bytes: usize) -> Result<bool, Error> {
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

    pub async fn remove(&self, slot: Slot) -> Result<(), Error> {
        let removed = self.disk.remove(&segment::file_name(slot)).await;
        self.forget(slot);
        removed.map_err(|cause| Error::io("remove", self.path(slot), cause))
    }

    /// Returns false, with the file as long as it was, if there is no space.
    pub async fn resize(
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

    pub async fn sync(&self, slot: Slot) -> Result<(), Error> {
        let file = self.open(slot).await?;
        self.disk.sync(&file).await.map_err(|cause| Error::Sync {
            path: self.path(slot),
            cause,
        })
    }

    pub async fn sync_names(&self) -> Result<(), Error> {
        self.disk.sync_names().await.map_err(|cause| Error::Sync {
            path: self.disk.path(""),
            cause,
        })
    }

    pub async fn read(&self, slot: Slot, range: Range<usize>) -> Result<Vec<u8>, Error> {
        let file = self.open(slot).await?;
        let mut bytes = Vec::with_capacity(range.len());
        while bytes.len() < range.len() {
            let offset = range.start + bytes.len();
            match self
                .disk
                .read(&file, offset as u64, range.end - offset, &mut bytes)
                .await
            {
                Ok(read_bytes) if read_bytes > 0 && read_bytes.is_multiple_of(BLOCK_BYTES) => {}
                Ok(read_bytes) => {
                    return Err(self.damaged(slot, offset + read_bytes, "the file is cut short"));
                }
                Err(cause) => {
                    return Err(Error::Unreadable {
                        path: self.path(slot),
                        offset: offset as u64,
                        cause,
                    });
                }
            }
        }
        self.meters.read_bytes.add(bytes.len() as u64);
        Ok(bytes)
    }

    /// The index of a sealed segment.
    pub async fn read_index(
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
    pub async fn write(&self, slot: Slot, offset: usize, bytes: &[u8]) -> Result<(), Error> {
        self.write_blocks(slot, offset, &Blocks::from(bytes)).await
    }

    pub async fn write_blocks(
        &self,
        slot: Slot,
        offset: usize,
        blocks: &Blocks,
    ) -> Result<(), Error> {
        let file = self.open(slot).await?;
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
            self.meters.count_sync(written_bytes, started.elapsed());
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
    async fn with_descriptor(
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
