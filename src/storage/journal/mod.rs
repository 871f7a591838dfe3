//! The catalog's journal: opaque records, committed in groups that survive a crash whole or not at
//! all.
//!
//! Its calls block, so it belongs on the catalog's thread and never on a shard.

mod contents;

use std::io;
use std::path::PathBuf;

pub(super) use self::contents::Contents;
use self::contents::{correct_flipped_bits, put_record};
use super::error::lacks_space;
use super::format::Corruption;
use super::format::frame::{self, BLOCK_BYTES, Frame, Header, Kind};
use super::{BlockingDir, BlockingFile, DataDir, Error};

pub(super) const NAME: &str = "catalog.journal";
/// A rewrite goes to this file, which is then renamed.
const NEXT_NAME: &str = "catalog.journal.next";
/// Space that is kept allocated past the end, so that queues can still be declared and deleted on a
/// full disk.
const RESERVE_BYTES: usize = 1 << 20;
/// The file grows by this much more than it must, so that few commits pay for growing it.
const GROWTH_BYTES: usize = 256 << 10;
/// A rewrite is due once the journal has doubled, and has grown by this much besides.
const REWRITE_SLACK_BYTES: usize = 1 << 20;

/// The durable records of the catalog, in one file.
///
/// [`open`](Self::open) it and replay its records, then [`commit`](Self::commit) each change before
/// acting on it. Whenever it [`wants_rewrite`](Self::wants_rewrite), give
/// [`rewrite`](Self::rewrite) the records of the current state. After a fatal error every call
/// fails.
pub struct Journal {
    dir: Box<dyn BlockingDir>,
    file: JournalFile,
    /// The length at which the next rewrite is due.
    rewrite_at: usize,
    has_failed: bool,
}

struct JournalFile {
    handle: Box<dyn BlockingFile>,
    salt: u64,
    /// Where the next commit goes.
    end: usize,
    file_bytes: usize,
}

impl Journal {
    /// Opens the journal and returns its records, oldest first.
    pub(crate) fn open(data_dir: &DataDir) -> Result<(Self, Vec<Vec<u8>>), Error> {
        Self::open_in(Box::new(data_dir.dir()?))
    }

    /// Puts an empty journal in `dir`, in place of any that is there.
    pub fn create_in(dir: &dyn BlockingDir) -> Result<(), Error> {
        Self::replace_in(dir, &[])
    }

    pub(super) fn replace_in(dir: &dyn BlockingDir, records: &[Vec<u8>]) -> Result<(), Error> {
        JournalFile::replace(dir, records).map(drop)
    }

    pub fn open_in(dir: Box<dyn BlockingDir>) -> Result<(Self, Vec<Vec<u8>>), Error> {
        let path = dir.path(NAME);
        let handle = dir.open(NAME).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => Error::damaged(path.clone(), Corruption::MISSING_FILE),
            _ => Error::io("open", &path, cause),
        })?;
        let mut bytes = handle
            .read_all()
            .map_err(|cause| Error::io("read", &path, cause))?;
        let corrected_at = correct_flipped_bits(&mut bytes);
        let contents = Contents::read(&bytes);
        if let Some(&corruption) = contents.damage.first() {
            return Err(Error::damaged(path, corruption));
        }
        if contents.is_torn {
            tracing::warn!(
                file = %path.display(),
                offset = contents.end,
                "dropped a commit that was never synced"
            );
        }
        // What a killed process wrote can be read before it is on the disk.
        handle
            .sync()
            .and_then(|()| dir.sync())
            .map_err(|cause| Error::Sync { path, cause })?;
        // An unfinished rewrite only wastes space, and the next one replaces it.
        let _ = dir.remove(NEXT_NAME);
        let file = JournalFile {
            handle,
            salt: contents.salt,
            end: contents.end,
            file_bytes: bytes.len(),
        };
        let mut journal = Self {
            dir,
            file,
            rewrite_at: next_rewrite_at(contents.rewritten_bytes),
            has_failed: false,
        };
        journal.write_commit_marker_or_warn();
        if let Some(offset) = corrected_at {
            journal.replace_corrected(offset, &contents.records)?;
        }
        Ok((journal, contents.records))
    }

    /// If there is no room for a new file, the next start corrects the old one again.
    fn replace_corrected(&mut self, offset: usize, records: &[Vec<u8>]) -> Result<(), Error> {
        tracing::error!(file = %self.path().display(), offset, "corrected a flipped bit");
        match self.rewrite(records) {
            Err(error) if !error.is_fatal() => {
                tracing::warn!(%error, "cannot replace the damaged journal");
                Ok(())
            }
            result => result,
        }
    }

    /// Appends `records` and syncs them. Unless the error [is fatal](Error::is_fatal), the journal
    /// stays usable.
    pub(crate) fn commit(
        &mut self,
        records: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Result<(), Error> {
        let mut payload = Vec::new();
        for record in records {
            put_record(&mut payload, record.as_ref());
        }
        if payload.is_empty() {
            return Ok(());
        }
        self.unless_failed(|journal| journal.write_commit(&payload))
    }

    /// Whether the journal has doubled since it was last rewritten.
    pub(crate) fn wants_rewrite(&self) -> bool {
        self.file.end > self.rewrite_at
    }

    /// Replaces all records at once. Unless the error [is fatal](Error::is_fatal), the old ones
    /// stay in use.
    pub(crate) fn rewrite(
        &mut self,
        records: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Result<(), Error> {
        self.unless_failed(|journal| {
            // If this attempt fails, the next comes while some of the reserve is left.
            journal.rewrite_at = (journal.file.end + RESERVE_BYTES / 8).max(REWRITE_SLACK_BYTES);
            journal.file = JournalFile::replace(&*journal.dir, records)?;
            journal.rewrite_at = next_rewrite_at(journal.file.end);
            Ok(())
        })
    }

    fn write_commit(&mut self, payload: &[u8]) -> Result<(), Error> {
        let offset = self.file.end as u64;
        let frame = Frame::plain(Kind::Commit, self.file.salt, offset, payload);
        // The extra block is for the commit marker.
        self.make_room(frame.len() + BLOCK_BYTES)?;
        if let Err(cause) = self.file.handle.write(offset, &frame) {
            self.invalidate_failed_commit()?;
            self.sync()?;
            return Err(Error::io("write", self.path(), cause));
        }
        self.sync()?;
        self.file.end += frame.len();
        self.write_commit_marker_or_warn();
        Ok(())
    }

    /// Runs `change`, unless an earlier one ended in a fatal error. After a failed sync the kernel
    /// may have dropped the data, and a second sync could falsely succeed.
    fn unless_failed(
        &mut self,
        change: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if self.has_failed {
            return Err(Error::Sync {
                path: self.path(),
                cause: io::Error::other("an earlier write failed"),
            });
        }
        change(self).inspect_err(|error| self.has_failed = error.is_fatal())
    }

    /// Makes the file long enough for `bytes` more, and the reserve if the disk has space for that.
    /// The length is synced before it is used, so a file that ends early is damaged and not torn.
    fn make_room(&mut self, bytes: usize) -> Result<(), Error> {
        let needed = self.file.end + bytes;
        if needed + RESERVE_BYTES <= self.file.file_bytes {
            return Ok(());
        }
        let wanted = needed + RESERVE_BYTES + GROWTH_BYTES;
        match self.file.handle.allocate(wanted as u64) {
            Ok(()) => {
                self.sync()?;
                self.file.file_bytes = wanted;
                Ok(())
            }
            Err(cause) if lacks_space(&cause) && needed <= self.file.file_bytes => Ok(()),
            Err(cause) => Err(Error::io("grow", self.path(), cause)),
        }
    }

    /// Overwrites the header of a commit whose write failed. Enough of it may have been written for
    /// the next start to accept it, although its caller is told that it failed.
    fn invalidate_failed_commit(&self) -> Result<(), Error> {
        let Err(cause) = self.write_commit_marker() else {
            return Ok(());
        };
        // The marker is not needed if the commit's header never got into the file.
        let is_commit_absent = self.file.handle.read_all().is_ok_and(|file| {
            let header = Header::at(&file, self.file.end, self.file.salt);
            header.is_none_or(|header| header.kind == Kind::CommitMarker)
        });
        if is_commit_absent {
            return Ok(());
        }
        Err(Error::Sync {
            path: self.path(),
            cause,
        })
    }

    /// The marker lets a later start tell damage to the last commit from a torn write. The commit
    /// is safe without it.
    fn write_commit_marker_or_warn(&self) {
        if let Err(error) = self.write_commit_marker() {
            tracing::warn!(
                file = %self.path().display(),
                %error,
                "cannot mark the end of the journal"
            );
        }
    }

    fn write_commit_marker(&self) -> io::Result<()> {
        let marker = Frame::commit_marker(self.file.salt, self.file.end);
        self.file.handle.write(self.file.end as u64, &marker)
    }

    fn sync(&self) -> Result<(), Error> {
        self.file.handle.sync().map_err(|cause| Error::Sync {
            path: self.path(),
            cause,
        })
    }

    fn path(&self) -> PathBuf {
        self.dir.path(NAME)
    }
}

impl JournalFile {
    /// Writes a new journal beside the old one, and renames it into place.
    fn replace(
        dir: &dyn BlockingDir,
        records: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Result<Self, Error> {
        let salt = frame::new_salt();
        let bytes = contents::encode(salt, records);
        // The next commit overwrites the commit marker.
        let end = bytes.len() - BLOCK_BYTES;
        let file_bytes = bytes.len() + RESERVE_BYTES + GROWTH_BYTES;
        let path = dir.path(NEXT_NAME);
        let write = || {
            let handle = dir.create(NEXT_NAME)?;
            handle.allocate(file_bytes as u64)?;
            handle.write(0, &bytes).map(|()| handle)
        };
        let abandon = |action, cause| {
            let _ = dir.remove(NEXT_NAME);
            Error::io(action, &path, cause)
        };
        let handle = write().map_err(|cause| abandon("write", cause))?;
        handle.sync().map_err(|cause| Error::Sync {
            path: path.clone(),
            cause,
        })?;
        dir.rename(NEXT_NAME, NAME)
            .map_err(|cause| abandon("rename", cause))?;
        dir.sync().map_err(|cause| Error::Sync {
            path: dir.path(NAME),
            cause,
        })?;
        Ok(Self {
            handle,
            salt,
            end,
            file_bytes,
        })
    }
}

fn next_rewrite_at(rewritten_bytes: usize) -> usize {
    2 * rewritten_bytes + REWRITE_SLACK_BYTES
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;

    fn with_commits(commits: &[&[u8]]) -> (tempfile::TempDir, DataDir, File) {
        let temp = tempfile::tempdir().unwrap();
        let data_dir = DataDir::open(temp.path(), 1).unwrap();
        let (mut journal, _) = Journal::open(&data_dir).unwrap();
        for record in commits {
            journal.commit([record]).unwrap();
        }
        let file = File::options()
            .write(true)
            .open(temp.path().join(NAME))
            .unwrap();
        (temp, data_dir, file)
    }

    #[test]
    fn flipped_bit_is_corrected_and_the_file_replaced() {
        for offset in [
            9,
            BLOCK_BYTES + 9,
            BLOCK_BYTES + 1000,
            2 * BLOCK_BYTES + 1000,
        ] {
            let (temp, data_dir, file) = with_commits(&[&[1; 2000], &[2; 2000]]);
            let read = || std::fs::read(temp.path().join(NAME)).unwrap();
            file.write(offset as u64, &[read()[offset] ^ 4]).unwrap();
            assert_eq!(Journal::open(&data_dir).unwrap().1, [[1; 2000], [2; 2000]]);
            assert_eq!(Contents::read(&read()).damage, []);
        }
    }

    #[test]
    fn torn_commit_is_dropped_and_written_over() {
        let (_temp, data_dir, file) = with_commits(&[b"kept", &[7; 5000]]);
        file.write(3 * 4096, &[0; 2 * 4096]).unwrap();
        let (mut journal, records) = Journal::open(&data_dir).unwrap();
        assert_eq!(records, [b"kept"]);
        journal.commit([b"next"]).unwrap();
        assert_eq!(Journal::open(&data_dir).unwrap().1, [b"kept", b"next"]);
    }

    #[test]
    fn damage_to_any_commit_names_its_offset() {
        for block in 0..3 {
            let (_temp, data_dir, file) = with_commits(&[b"first", b"last"]);
            file.write(block * 4096 + 46, b"!!").unwrap();
            let error = Journal::open(&data_dir).err().unwrap();
            assert!(
                matches!(error, Error::Damaged { offset, .. } if offset == block * 4096),
                "{error}"
            );
        }
    }

    #[test]
    fn file_cut_short_is_damage() {
        let (_temp, data_dir, file) = with_commits(&[b"first", b"last"]);
        file.set_len(2 * 4096).unwrap();
        assert!(matches!(
            Journal::open(&data_dir),
            Err(Error::Damaged { offset: 8192, .. })
        ));
    }

    #[test]
    fn rewrite_replaces_all_records() {
        let (_temp, data_dir, _) = with_commits(&[&vec![1; 2 << 20]]);
        let (mut journal, _) = Journal::open(&data_dir).unwrap();
        assert!(journal.wants_rewrite());
        let mut records: Vec<_> = (0..3000)
            .map(|number| format!("record {number}").into_bytes())
            .collect();
        journal.rewrite(&records).unwrap();
        assert!(!journal.wants_rewrite());
        journal.commit([b"later"]).unwrap();
        records.push(b"later".to_vec());
        assert_eq!(Journal::open(&data_dir).unwrap().1, records);
    }
}
