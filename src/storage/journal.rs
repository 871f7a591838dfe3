//! The catalog's log: opaque records, committed in groups that survive a crash whole or not at all.
//!
//! It blocks, so it belongs on the catalog's thread and never on a shard.

use std::io;
use std::path::PathBuf;

use bytes::{Buf, BufMut};

use super::error::lacks_space;
use super::format::correction::{correct_commits, correct_start};
use super::format::frame::{self, BLOCK_BYTES, Frame, Header, Kind};
use super::{BlockingDir, BlockingFile, DataDir, Error};

pub(super) const NAME: &str = "catalog.journal";
const NEXT_NAME: &str = "catalog.journal.next";
/// Space kept claimed past the end, so that queues can still be declared and deleted on a full disk.
const RESERVE_BYTES: usize = 1 << 20;
const GROWTH_BYTES: usize = 256 << 10;
const REWRITE_SLACK_BYTES: usize = 1 << 20;

pub struct Journal {
    dir: Box<dyn BlockingDir>,
    file: JournalFile,
    rewrite_at: usize,
    failed: bool,
}

struct JournalFile {
    handle: Box<dyn BlockingFile>,
    salt: u64,
    end: usize,
    file_bytes: usize,
}

impl Journal {
    /// Opens the journal and returns its records, oldest first.
    pub(crate) fn open(data_dir: &DataDir) -> Result<(Self, Vec<Vec<u8>>), Error> {
        Self::open_in(Box::new(data_dir.dir()?))
    }

    /// Puts an empty journal in `folder`, in place of any that is there.
    pub fn create_in(dir: &dyn BlockingDir) -> Result<(), Error> {
        Self::replace_in(dir, &[])
    }

    pub(super) fn replace_in(dir: &dyn BlockingDir, records: &[Vec<u8>]) -> Result<(), Error> {
        JournalFile::replace(dir, records).map(drop)
    }

    pub fn open_in(dir: Box<dyn BlockingDir>) -> Result<(Self, Vec<Vec<u8>>), Error> {
        let path = dir.path(NAME);
        let handle = dir.open(NAME).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => Error::Damaged {
                path: path.clone(),
                offset: 0,
                what: "the file is missing",
            },
            _ => Error::io("open", &path, cause),
        })?;
        let mut bytes = handle
            .read_all()
            .map_err(|cause| Error::io("read", &path, cause))?;
        let corrected_at = correct_flipped_bits(&mut bytes);
        let contents = Contents::read(&bytes);
        if let Some(&(offset, what)) = contents.damage.first() {
            return Err(Error::Damaged { path, offset, what });
        }
        if contents.torn {
            tracing::warn!(file = %path.display(), offset = contents.end, "dropped a commit that was never synced");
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
            rewrite_at: 2 * contents.rewritten_bytes,
            failed: false,
        };
        journal.mark();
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

    /// Appends `records` and syncs them. Unless the error [is fatal](Error::is_fatal), the journal stays usable.
    pub(crate) fn commit(
        &mut self,
        records: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Result<(), Error> {
        let mut changes = Vec::new();
        records
            .into_iter()
            .for_each(|record| put_record(&mut changes, record.as_ref()));
        if changes.is_empty() {
            return Ok(());
        }
        self.unless_failed(|journal| {
            let frame = Frame::plain(
                Kind::Commit,
                journal.file.salt,
                journal.file.end as u64,
                &changes,
            );
            journal.make_room(frame.len() + BLOCK_BYTES)?;
            let written = journal.file.handle.write(journal.file.end as u64, &frame);
            if written.is_err() {
                journal.revoke()?;
            }
            journal.sync()?;
            written.map_err(|cause| Error::io("write", journal.path(), cause))?;
            journal.file.end += frame.len();
            journal.mark();
            Ok(())
        })
    }

    /// Whether the journal has doubled since it was last rewritten.
    pub(crate) fn wants_rewrite(&self) -> bool {
        self.file.end > self.rewrite_at + REWRITE_SLACK_BYTES
    }

    /// Replaces all records at once. Unless the error [is fatal](Error::is_fatal), the old ones stay in use.
    pub(crate) fn rewrite(
        &mut self,
        records: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Result<(), Error> {
        self.unless_failed(|journal| {
            // After a failure, the next attempt comes while some of the reserve is left.
            journal.rewrite_at = journal
                .file
                .end
                .saturating_sub(REWRITE_SLACK_BYTES - RESERVE_BYTES / 8);
            journal.file = JournalFile::replace(&*journal.dir, records)?;
            journal.rewrite_at = 2 * journal.file.end;
            Ok(())
        })
    }

    fn unless_failed(
        &mut self,
        change: impl FnOnce(&mut Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if self.failed {
            return Err(Error::Sync {
                path: self.path(),
                cause: io::Error::other("an earlier write failed"),
            });
        }
        change(self).inspect_err(|error| self.failed = error.is_fatal())
    }

    /// The length is synced before it is used, so a file that ends early was cut short and not torn.
    fn make_room(&mut self, bytes: usize) -> Result<(), Error> {
        let needed = self.file.end + bytes;
        if needed + RESERVE_BYTES <= self.file.file_bytes {
            return Ok(());
        }
        let wanted = needed + RESERVE_BYTES + GROWTH_BYTES;
        match self.file.handle.allocate(wanted as u64) {
            Ok(()) => self.sync().map(|()| self.file.file_bytes = wanted),
            Err(cause) if lacks_space(&cause) && needed <= self.file.file_bytes => Ok(()),
            Err(cause) => Err(Error::io("grow", self.path(), cause)),
        }
    }

    /// Enough of a failed commit may have been written to be read back, so it must be covered before it is refused.
    fn revoke(&self) -> Result<(), Error> {
        let end = self.file.end;
        let is_gone = |file: Vec<u8>| {
            Header::at(&file, end, self.file.salt).is_none_or(|it| it.kind == Kind::CommitMarker)
        };
        match self.write_mark() {
            Err(cause) if !self.file.handle.read_all().is_ok_and(is_gone) => Err(Error::Sync {
                path: self.path(),
                cause,
            }),
            _ => Ok(()),
        }
    }

    /// Lets a later start tell damage to the last commit from a torn one. The commit is safe without it.
    fn mark(&self) {
        if let Err(error) = self.write_mark() {
            tracing::warn!(file = %self.path().display(), %error, "cannot mark the end of the journal");
        }
    }

    fn write_mark(&self) -> io::Result<()> {
        let end = self.file.end as u64;
        self.file.handle.write(
            end,
            &Frame::plain(Kind::CommitMarker, self.file.salt, end, &[]),
        )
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
    fn replace(
        dir: &dyn BlockingDir,
        records: impl IntoIterator<Item = impl AsRef<[u8]>>,
    ) -> Result<Self, Error> {
        let salt = frame::new_salt();
        let (bytes, end) = lay_out(salt, records);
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

/// A whole journal, and where its mark is. The commits are small, so that a bad block costs few records.
fn lay_out(salt: u64, records: impl IntoIterator<Item = impl AsRef<[u8]>>) -> (Vec<u8>, usize) {
    let (mut bytes, mut changes) = (vec![0; BLOCK_BYTES], Vec::new());
    let mut records = records.into_iter().peekable();
    while let Some(record) = records.next() {
        put_record(&mut changes, record.as_ref());
        if records.peek().is_none_or(|next| {
            frame::padded(changes.len() + 4 + next.as_ref().len()) > 4 * BLOCK_BYTES
        }) {
            bytes.extend(Frame::plain(
                Kind::Commit,
                salt,
                bytes.len() as u64,
                &changes,
            ));
            changes.clear();
        }
    }
    let end = bytes.len();
    bytes.extend(Frame::plain(Kind::CommitMarker, salt, end as u64, &[]));
    bytes[..BLOCK_BYTES].copy_from_slice(&Frame::plain(
        Kind::Start,
        salt,
        0,
        &(end as u64).to_le_bytes(),
    ));
    (bytes, end)
}

/// Returns the offset of the first frame that it corrected.
fn correct_flipped_bits(file: &mut [u8]) -> Option<usize> {
    let start = correct_start(file).then_some(0);
    let salt = Header::parse(file, 0)?.salt;
    let commits = correct_commits(file, salt, BLOCK_BYTES);
    start.or(commits.first().copied())
}

fn put_record(changes: &mut Vec<u8>, record: &[u8]) {
    changes.put_u32_le(record.len().try_into().expect("a record is under 4 GiB"));
    changes.put_slice(record);
}

/// All that can be read from a journal's bytes.
#[derive(Default)]
pub(super) struct Contents {
    pub(crate) records: Vec<Vec<u8>>,
    /// The offset and nature of each fault in what had been synced.
    pub(crate) damage: Vec<(u64, &'static str)>,
    salt: u64,
    end: usize,
    rewritten_bytes: usize,
    torn: bool,
}

impl Contents {
    pub(crate) fn missing() -> Self {
        Self {
            damage: vec![(0, "the file is missing")],
            ..Self::default()
        }
    }

    pub(crate) fn read(file: &[u8]) -> Self {
        let mut contents = Self {
            end: BLOCK_BYTES,
            ..Self::default()
        };
        let mut headers = (0..file.len())
            .step_by(BLOCK_BYTES)
            .filter_map(|at| Header::parse(&file[at..], at as u64));
        let first = headers.next();
        contents.salt = first.map_or(0, |header| header.salt);
        let start = first
            .filter(|header| header.kind == Kind::Start)
            .and_then(|header| header.notes(file));
        match start.and_then(|mut notes| notes.changes.try_get_u64_le().ok()) {
            Some(end) => contents.rewritten_bytes = file.len().min(end as usize),
            None => contents
                .damage
                .push((0, "the first block fails its checksum")),
        }
        while contents.read_frame(file) {}
        contents
    }

    /// Returns whether there is more to read.
    fn read_frame(&mut self, file: &[u8]) -> bool {
        let header = Header::at(file, self.end, self.salt);
        if self.end + header.map_or(BLOCK_BYTES, |header| header.frame_bytes()) > file.len() {
            self.damage
                .push((file.len() as u64, "the file is cut short"));
            return false;
        }
        if header.is_some_and(|header| header.kind == Kind::CommitMarker) {
            return false;
        }
        if let Some(header) = header
            && let Some(records) = header
                .notes(&file[self.end..])
                .and_then(|notes| split_records(notes.changes))
        {
            self.records.extend(records);
            self.end += header.frame_bytes();
            return true;
        }
        let next = Header::after(file, self.end, self.salt);
        if next.is_some() || self.end < self.rewritten_bytes {
            self.damage
                .push((self.end as u64, "a synced commit fails its checksum"));
        }
        self.torn = next.is_none() && file[self.end..].iter().any(|&byte| byte != 0);
        next.inspect(|next| self.end = next.offset as usize)
            .is_some()
    }
}

fn split_records(mut changes: &[u8]) -> Option<Vec<Vec<u8>>> {
    let mut records = Vec::new();
    while !changes.is_empty() {
        let record_bytes = changes.try_get_u32_le().ok()?;
        records.push(changes.split_off(..record_bytes as usize)?.to_vec());
    }
    Some(records)
}

#[cfg(test)]
mod tests {
    use std::fs::File;

    use super::*;

    fn with_commits(commits: &[&[u8]]) -> (tempfile::TempDir, DataDir, File) {
        let temp = tempfile::tempdir().unwrap();
        let data_dir = DataDir::open(temp.path(), 1).unwrap();
        let (mut journal, _) = Journal::open(&data_dir).unwrap();
        commits
            .iter()
            .for_each(|record| journal.commit([record]).unwrap());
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
