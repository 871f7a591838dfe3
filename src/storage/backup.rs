//! The stream in which a running broker sends a backup, and the data directory that is written from it.
//!
//! A frame is its length as four big-endian bytes, a [`Frame`] in postcard's encoding, and a payload.
//! The stream is not a stored format: both ends must have the same [`VERSION`].

use std::io::{self, Read};
use std::path::Path;

use futures_lite::future::{self, BoxedLocal};
use serde::{Deserialize, Serialize};

use super::{DataDir, Error, Journal, Options, Store, Target};
use crate::base::{IoBackend, LogId, QueueRef, Seq};
use crate::message::{DeliveryState, Meta};
use crate::runtime::disk::{DirectDisk, block_on};

/// Raise it with any change to a frame, or to the stored form of a message or a record.
pub(crate) const VERSION: u32 = 1;
/// So much is read between two syncs.
const BATCH_BYTES: usize = 16 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Frame {
    /// The first. `message_count` is an estimate. Keep this variant as it is in every version.
    Begin {
        version: u32,
        log_count: u16,
        message_count: u64,
    },
    /// Its payload is the message in its stored form.
    Message {
        queue: QueueRef,
        seq: Seq,
        meta: Meta,
        delivery_state: Option<DeliveryState>,
    },
    /// Its payload is a record of the journal.
    Record,
    /// The last. Transient queues are left out, and only counted.
    End {
        message_count: u64,
        transient_queue_count: u64,
    },
    Failed(String),
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum BackupError {
    #[error("the broker's stream broke off: {0}")]
    Stream(#[from] io::Error),
    #[error("{0}")]
    Broker(String),
    #[error("the broker's backups are not of this release's kind: use its own lepus ctl")]
    OtherVersion,
    #[error(transparent)]
    Storage(#[from] Error),
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Progress {
    pub(crate) message_count: u64,
    pub(crate) expected_count: u64,
    pub(crate) bytes: u64,
    /// Known only at the end.
    pub(crate) transient_queue_count: u64,
}

impl Frame {
    pub(crate) fn write(&self, payload: &[u8], output: &mut Vec<u8>) {
        let head = postcard::to_stdvec(self).expect("plain data can be written to memory");
        output.extend(((head.len() + payload.len()) as u32).to_be_bytes());
        output.extend(head);
        output.extend(payload);
    }

    fn read<'a>(
        input: &mut impl Read,
        buffer: &'a mut Vec<u8>,
    ) -> Result<(Self, &'a [u8]), BackupError> {
        let mut length = [0; 4];
        input.read_exact(&mut length)?;
        let length = u64::from(u32::from_be_bytes(length));
        buffer.clear();
        if input.take(length).read_to_end(buffer)? as u64 != length {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        postcard::take_from_bytes(buffer).map_err(|_| BackupError::OtherVersion)
    }
}

/// Writes a data directory at `path`, which must be empty if it exists. No broker opens it unless
/// this has succeeded.
///
/// It is left as after a crash, so that its messages count as redelivered. Any of them may have been
/// delivered by the original since.
pub(crate) fn write(
    path: &Path,
    mut input: impl Read,
    on_progress: impl FnMut(Progress),
) -> Result<Progress, BackupError> {
    let (
        Frame::Begin {
            version: VERSION,
            log_count,
            message_count,
        },
        _,
    ) = Frame::read(&mut input, &mut Vec::new())?
    else {
        return Err(BackupError::OtherVersion);
    };
    let data_dir = DataDir::open(path, log_count)?;
    data_dir.mark_complete(false)?;
    let mut writer = Writer {
        data_dir: &data_dir,
        records: Vec::new(),
        progress: Progress {
            expected_count: message_count,
            ..Progress::default()
        },
    };
    let written = block_on(IoBackend::Epoll, writer.write_logs(input, on_progress));
    written.map_err(|cause| Error::io("write", path, cause))??;
    Journal::replace_in(&data_dir.dir()?, &writer.records)?;
    data_dir.mark_logs_begun(true)?;
    data_dir.mark_complete(true)?;
    Ok(writer.progress)
}

struct Writer<'a> {
    data_dir: &'a DataDir,
    records: Vec<Vec<u8>>,
    progress: Progress,
}

impl Writer<'_> {
    async fn write_logs(
        &mut self,
        input: impl Read,
        on_progress: impl FnMut(Progress),
    ) -> Result<(), BackupError> {
        let mut stores = Vec::new();
        let mut drivers: BoxedLocal<Result<(), Error>> = Box::pin(future::ready(Ok(())));
        for log in 0..self.data_dir.log_count() {
            let path = self.data_dir.log_path(LogId(log));
            let disk = DirectDisk::open(&path).map_err(|cause| Error::io("open", &path, cause))?;
            let (store, _) = Store::open(disk, Options::default(), |_| true).await?;
            stores.push(store.clone());
            drivers =
                Box::pin(async move { future::try_zip(drivers, store.run()).await.map(drop) });
        }
        let copy = async {
            self.copy(input, &stores, on_progress).await?;
            stores.iter().for_each(Store::close);
            Ok(())
        };
        future::try_zip(copy, async { Ok(drivers.await?) })
            .await
            .map(drop)
    }

    async fn copy(
        &mut self,
        mut input: impl Read,
        stores: &[Store<DirectDisk>],
        mut on_progress: impl FnMut(Progress),
    ) -> Result<(), BackupError> {
        let mut buffer = Vec::new();
        let mut unsynced_bytes = 0;
        loop {
            let (frame, payload) = Frame::read(&mut input, &mut buffer)?;
            match frame {
                Frame::Message {
                    queue,
                    seq,
                    meta,
                    delivery_state,
                } => {
                    let store = stores
                        .get(usize::from(queue.log.0))
                        .ok_or(BackupError::OtherVersion)?;
                    let target = Target {
                        queue: queue.id,
                        seq,
                        durable: true,
                    };
                    store.append(payload, meta, &[target]);
                    if let Some(state) = delivery_state {
                        store.save_delivery_state(queue.id, seq, state);
                    }
                    unsynced_bytes += payload.len();
                    self.progress.message_count += u64::from(!meta.is_key_record());
                    self.progress.bytes += payload.len() as u64;
                    on_progress(self.progress);
                }
                Frame::Record => self.records.push(payload.to_vec()),
                Frame::End {
                    message_count,
                    transient_queue_count,
                } if message_count == self.progress.message_count => {
                    self.progress.transient_queue_count = transient_queue_count;
                    return self.sync(stores).await;
                }
                Frame::Failed(reason) => return Err(BackupError::Broker(reason)),
                Frame::Begin { .. } | Frame::End { .. } => return Err(BackupError::OtherVersion),
            }
            if unsynced_bytes >= BATCH_BYTES {
                unsynced_bytes = 0;
                self.sync(stores).await?;
            }
        }
    }

    async fn sync(&self, stores: &[Store<DirectDisk>]) -> Result<(), BackupError> {
        for store in stores {
            store.sync(self.data_dir.path()).await?;
            store.shrink_cache();
        }
        Ok(())
    }
}
