//! Keeps the bytes of damaged messages for the operator, each in a file of the log's directory.
//!
//! It never deletes a file that it has completed, and no failure here may stop the log.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use super::LogMetrics;
use super::files::Files;
use super::segments::SegmentId;
use crate::runtime::disk::Disk;
use crate::storage::format::frame::{BLOCK_BYTES, round_down_to_block};

const SUFFIX: &str = ".damaged";
const MAX_FILES: usize = 256;
/// The file that passes this bound is still kept, so that a message of any size can be set aside.
const MAX_BYTES: u64 = 64 << 20;

pub(super) struct SetAsideFiles {
    /// The size of each file, by name.
    sizes: BTreeMap<String, u64>,
    /// How many messages have not been kept since the last one that was.
    skipped_count: u64,
    metrics: Arc<LogMetrics>,
}

impl SetAsideFiles {
    /// `listing` has the name and size of every file in the directory.
    pub(super) fn new(listing: &[(String, u64)], metrics: Arc<LogMetrics>) -> Self {
        let kept = listing.iter().filter(|(name, _)| name.ends_with(SUFFIX));
        let set_aside = Self {
            sizes: kept.cloned().collect(),
            skipped_count: 0,
            metrics,
        };
        set_aside.metrics.set_aside_bytes.set(set_aside.bytes());
        set_aside
    }

    /// Logs the damage, and keeps `body` if there is room.
    pub(super) async fn keep<D: Disk>(
        &mut self,
        files: &Files<D>,
        segment: SegmentId,
        offset: usize,
        body: &[u8],
    ) {
        // A flood of damage is logged, and checked for room, at ever longer intervals.
        let is_due_for_report = (self.skipped_count + 1).is_power_of_two();
        if self.is_full() && is_due_for_report {
            self.forget_deleted(&files.disk).await;
        }
        let name = format!("{}-{offset}{SUFFIX}", segment.number);
        let result = if self.sizes.contains_key(&name) {
            Ok(())
        } else if self.is_full() {
            Err(io::Error::other("too many are set aside already"))
        } else {
            write(files, &name, body).await
        };

        let file = files.path(segment.slot);
        let file = file.display();
        match result {
            Ok(()) => {
                let kept = files.disk.path(&name);
                tracing::error!(
                    %file,
                    offset,
                    kept = %kept.display(),
                    "a message fails its checksum"
                );
                self.sizes.insert(name, body.len() as u64);
                self.skipped_count = 0;
            }
            Err(cause) => {
                self.skipped_count += 1;
                if is_due_for_report {
                    let not_kept = self.skipped_count;
                    tracing::error!(
                        %file,
                        offset,
                        not_kept,
                        "a message fails its checksum, and its bytes are not kept: {cause}"
                    );
                }
            }
        }
        self.metrics.set_aside_bytes.set(self.bytes());
    }

    fn bytes(&self) -> u64 {
        self.sizes.values().sum()
    }

    fn is_full(&self) -> bool {
        self.sizes.len() >= MAX_FILES || self.bytes() >= MAX_BYTES
    }

    /// The operator makes room by deleting files.
    async fn forget_deleted(&mut self, disk: &impl Disk) {
        for name in self.sizes.keys().cloned().collect::<Vec<_>>() {
            let opened = disk.open(&name).await;
            if opened.is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
                self.sizes.remove(&name);
            }
        }
    }
}

async fn write<D: Disk>(files: &Files<D>, name: &str, body: &[u8]) -> io::Result<()> {
    let disk = &files.disk;
    let file = files
        .retry_while_out_of_descriptors(async || disk.create(name).await)
        .await?;
    let written = write_contents(disk, &file, body).await;
    if written.is_err() {
        // A part of a message is of no use, and on a full disk its space is needed.
        _ = disk.remove(name).await;
    }
    written
}

/// Direct I/O writes whole blocks, so the file is written padded and then cut to size.
async fn write_contents<D: Disk>(disk: &D, file: &D::File, body: &[u8]) -> io::Result<()> {
    let mut padded = body.to_vec();
    padded.resize(body.len().max(1).next_multiple_of(BLOCK_BYTES), 0);
    disk.allocate(file, padded.len() as u64).await?;
    disk.sync(file).await?;
    let mut done_bytes = 0;
    while done_bytes < padded.len() {
        let written_bytes = disk
            .write_synced(file, done_bytes as u64, &padded[done_bytes..])
            .await?;
        if written_bytes < BLOCK_BYTES {
            return Err(io::ErrorKind::StorageFull.into());
        }
        done_bytes += round_down_to_block(written_bytes);
    }
    disk.truncate(file, body.len() as u64).await?;
    disk.sync(file).await?;
    disk.sync_names().await
}
