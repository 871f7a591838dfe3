//! The `boot` file: what one start of the broker hands to the next.
//!
//! It holds two copies, which are overwritten in place one after the other. So a power cut leaves
//! one whole, and a start needs no new disk space.

use std::path::Path;
use std::{fs, io};

use bytes::{Buf, BufMut};

use super::format::frame::{BLOCK_BYTES, Frame, Header, Kind, NO_SALT};
use super::{BlockingDir, BlockingFile, Error};
use crate::base::BootEpoch;

pub(super) const BOOT_NAME: &str = "boot";
/// The first copy is written first, so it is the newer one if it is whole.
const COPY_OFFSETS: [usize; 2] = [0, BLOCK_BYTES];

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Boot {
    /// The count of starts. Ids and sequence numbers begin with it, so that none is used twice.
    pub(super) epoch: BootEpoch,
    /// The epoch of the first start after the last crash.
    pub(super) after_last_crash: BootEpoch,
    pub(super) log_count: u16,
    /// It is cleared at a clean stop, so a start that finds it set follows a crash.
    pub(super) is_running: bool,
    /// How many of the logs are known to have files. Only the members of a cluster keep count.
    pub(super) begun_log_count: u16,
}

impl Boot {
    /// Returns `None` if neither copy can be read.
    pub(super) fn read(data_dir: &Path) -> Option<Self> {
        let file = fs::read(data_dir.join(BOOT_NAME)).ok()?;
        COPY_OFFSETS
            .into_iter()
            .find_map(|offset| Self::parse_copy(&file, offset))
    }

    /// The contents for the start that follows this one.
    pub(super) fn next(self, shard_count: u16) -> Self {
        let epoch = BootEpoch(self.epoch.0 + 1);
        let has_crashed = self.is_running;
        Self {
            epoch,
            after_last_crash: if has_crashed {
                epoch
            } else {
                self.after_last_crash
            },
            log_count: self.log_count.max(shard_count),
            is_running: true,
            begun_log_count: self.begun_log_count,
        }
    }

    pub(super) fn create(self, dir: &dyn BlockingDir) -> Result<(), Error> {
        let create = || {
            let file = dir.create(BOOT_NAME)?;
            self.write(&*file)?;
            dir.sync()
        };
        create().map_err(|cause| Error::io("write", dir.path(BOOT_NAME), cause))
    }

    pub(super) fn overwrite(self, dir: &dyn BlockingDir) -> Result<(), Error> {
        let written = dir.open(BOOT_NAME).and_then(|file| self.write(&*file));
        written.map_err(|cause| Error::io("write", dir.path(BOOT_NAME), cause))
    }

    pub(super) fn write(self, file: &dyn BlockingFile) -> io::Result<()> {
        let mut fields = Vec::new();
        fields.put_u32_le(self.epoch.0);
        fields.put_u32_le(self.after_last_crash.0);
        fields.put_u16_le(self.log_count);
        fields.put_u8(self.is_running.into());
        fields.put_u16_le(self.begun_log_count);
        for offset in COPY_OFFSETS {
            let offset = offset as u64;
            file.write(offset, &Frame::plain(Kind::Start, NO_SALT, offset, &fields))?;
            file.sync()?;
        }
        Ok(())
    }

    fn parse_copy(file: &[u8], offset: usize) -> Option<Self> {
        let header = Header::at(file, offset, NO_SALT)?;
        let mut fields = header.index_records(&file[offset..])?.changes;
        Some(Self {
            epoch: BootEpoch(fields.try_get_u32_le().ok()?),
            after_last_crash: BootEpoch(fields.try_get_u32_le().ok()?),
            log_count: fields.try_get_u16_le().ok()?,
            is_running: fields.try_get_u8().ok()? != 0,
            // A file from an earlier release may end before this field.
            begun_log_count: fields.try_get_u16_le().unwrap_or(0),
        })
    }
}
