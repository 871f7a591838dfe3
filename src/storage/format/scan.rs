//! Walks through a segment's commits, checks every byte of them, and tells a torn tail from damage.
//!
//! A frame is written only once everything before it is synced. So a bad commit with a later frame
//! was once whole, and has been damaged since. A bad commit with no later frame is a torn tail: it
//! was never synced, and so nothing in it was confirmed.

use std::ops::ControlFlow;

use super::Corruption;
use super::frame::{self, BLOCK_BYTES, Header, IndexRecords, Kind};
use super::index_records::EntryReader;
use super::segment::Index;

/// The result of the walk.
#[derive(Default)]
pub(crate) struct Scan<'a> {
    /// The index records of each commit in which they are whole.
    commits: Vec<IndexRecords<'a>>,
    /// Everything that is wrong with the synced commits.
    pub(crate) damage: Vec<Corruption>,
    /// The first damage that is more than a bad body, and so leaves the log's state unknown.
    pub(crate) fatal_damage: Option<Corruption>,
    /// Whether the index records of some commits are lost.
    pub(crate) has_gap: bool,
    /// Where the commits end, not counting a torn one.
    pub(crate) end: usize,
    /// Whether the header of a torn commit is at `end`.
    pub(crate) is_torn: bool,
    /// Whether a commit marker is at `end`.
    pub(crate) has_commit_marker: bool,
}

impl<'a> Scan<'a> {
    /// Walks from `start` to `known_end`, or else to the last commit that was written whole.
    /// Everything before `known_end` is taken to have been synced.
    pub(crate) fn new(file: &'a [u8], salt: u64, start: usize, known_end: Option<usize>) -> Self {
        let mut scan = Self {
            end: start,
            ..Self::default()
        };
        while known_end.is_none_or(|end| scan.end < end) {
            if scan.read_commit(file, salt, known_end).is_break() {
                break;
            }
        }
        scan
    }

    pub(crate) fn index(&self) -> Index {
        let mut index = Index::default();
        for &records in &self.commits {
            index.extend(records);
        }
        index
    }

    /// Reads the frame at `self.end`, and moves past it if the walk can continue.
    fn read_commit(
        &mut self,
        file: &'a [u8],
        salt: u64,
        known_end: Option<usize>,
    ) -> ControlFlow<()> {
        let offset = self.end;
        let header = Header::at(file, offset, salt);
        let frame_bytes = header.map_or(BLOCK_BYTES, |header| header.frame_bytes());
        if offset + frame_bytes > file.len() {
            let corruption = Corruption::cut_short(file.len());
            self.damage.push(corruption);
            self.fatal_damage.get_or_insert(corruption);
            self.has_gap = true;
            return ControlFlow::Break(());
        }

        let commit = header.filter(|header| header.kind == Kind::Commit);
        let records = commit.and_then(|header| header.index_records(&file[offset..]));
        let corruption = match (commit, records) {
            (Some(header), Some(records)) => check_bodies(file, header, records).err(),
            _ => Some(Corruption::bad_commit(offset)),
        };

        let mut later_frame = None;
        if let Some(corruption) = corruption {
            later_frame = Header::after(file, offset, salt);
            let was_synced = later_frame.is_some() || known_end.is_some();
            if !was_synced {
                self.is_torn = commit.is_some();
                self.has_commit_marker =
                    header.is_some_and(|header| header.kind == Kind::CommitMarker);
                return ControlFlow::Break(());
            }
            self.damage.push(corruption);
            // Damage at any other offset is one bad body, which costs only its message.
            if corruption.offset == offset {
                self.fatal_damage.get_or_insert(corruption);
            }
        }

        if let Some(records) = records {
            self.commits.push(records);
            self.end += frame_bytes;
            return ControlFlow::Continue(());
        }
        self.has_gap = true;
        match later_frame {
            Some(next) if next.kind == Kind::Commit => {
                self.end = next.offset as usize;
                ControlFlow::Continue(())
            }
            _ => ControlFlow::Break(()),
        }
    }
}

/// Fails at the first bad body. Fails at the commit's own offset if every body is whole but they
/// are not this commit's, as when it overwrote a torn commit only in part.
fn check_bodies(file: &[u8], header: Header, records: IndexRecords) -> Result<(), Corruption> {
    const WHAT: &str = "a message fails its checksum";
    let mut reader = EntryReader::new(records.entries);
    let mut checksums = crc32fast::Hasher::new();
    while let Ok(Some(message)) = reader.next_message() {
        let record = file.get(message.record()).unwrap_or_default();
        if frame::verify_body(header.salt, message.offset as u64, record).is_none() {
            return Err(Corruption::at(message.offset, WHAT));
        }
        checksums.update(&record[message.body_bytes..]);
    }
    if checksums.finalize() != header.bodies_checksum {
        return Err(Corruption::at(header.offset as usize, WHAT));
    }
    Ok(())
}
