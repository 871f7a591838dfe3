//! What can still be read from one segment file, however damaged it is. It does no I/O, and no
//! input may make it panic.

use std::collections::HashSet;

use crate::storage::format::Corruption;
use crate::storage::format::frame::{self, BLOCK_BYTES, Header, Kind};
use crate::storage::format::index_records::{Change, EntryReader, Malformed, MessageRecord};
use crate::storage::format::scan::Scan;
use crate::storage::format::segment::{Index, Seal, Start};

/// The findings about one file, which may also turn out to be whole.
#[derive(Default)]
pub struct DamagedSegment {
    pub(super) start: Option<Start>,
    pub(super) seal: Option<Seal>,
    salt: u64,
    pub(super) file_bytes: usize,
    pub(super) commits_end: usize,
    /// Whether the file has any intact header.
    pub(super) has_frames: bool,
    pub(super) has_commits: bool,
    /// The encoded entries, from the index or else from the commits.
    pub(super) entries: Vec<u8>,
    pub(super) changes: Vec<Change>,
    /// The offsets of the bodies that fail their checksums.
    pub(super) bad_bodies: HashSet<usize>,
    pub(super) damage: Vec<Corruption>,
    /// What is wrong with the seal or the index. It is damage only if the segment should have them.
    pub(super) index_damage: Option<Corruption>,
    /// Whether some index records are lost in both copies.
    pub(super) has_gap: bool,
}

impl DamagedSegment {
    pub fn read(file: &[u8]) -> Self {
        let file = &file[..frame::round_down_to_block(file.len())];
        let mut segment = Self {
            start: Start::parse(file),
            file_bytes: file.len(),
            ..Self::default()
        };
        if segment.start.is_none() {
            segment.damage.push(Corruption::BAD_START);
        }
        match Header::first_in(file) {
            Some(first_header) => segment.read_frames(file, first_header),
            None => segment.has_gap = true,
        }
        segment
    }

    /// Returns `None` if both the start and the seal are lost.
    pub(super) fn number(&self) -> Option<u64> {
        match &self.start {
            Some(start) => Some(start.number),
            None => self.seal.map(|seal| seal.number),
        }
    }

    /// The body of one of this segment's messages, if it is whole.
    pub(super) fn verify<'a>(&self, file: &'a [u8], message: &MessageRecord) -> Option<&'a [u8]> {
        let record = file.get(message.record())?;
        frame::verify_body(self.salt, message.offset as u64, record)
    }

    fn read_frames(&mut self, file: &[u8], first_header: Header) {
        self.has_frames = true;
        self.salt = first_header.salt;
        self.seal = Seal::of_file(file, self.salt);

        let commits_start = match first_header.kind {
            Kind::Start => first_header.frame_bytes(),
            _ => BLOCK_BYTES,
        };
        let known_end = self.seal.map(|seal| seal.commits_end);
        let scan = Scan::new(file, self.salt, commits_start, known_end);
        self.commits_end = scan.end;
        self.has_commits = scan.end > commits_start;
        self.damage.extend(&scan.damage);

        let index = match self.read_index(file) {
            Ok(index) => index,
            Err(corruption) => {
                self.index_damage = Some(corruption);
                self.has_gap = scan.has_gap;
                let index = scan.index();
                if self.damage.is_empty() && !index.fits(scan.end, file.len()) {
                    self.damage.push(Corruption::cut_short(file.len()));
                }
                index
            }
        };
        let changes = self.read_changes(&index.changes);
        let entries = self.find_bad_bodies(&index.entries, file);
        if changes.is_err() || entries.is_err() {
            self.damage.push(Corruption::MALFORMED_INDEX);
            self.has_gap = true;
        }
        self.entries = index.entries;
    }

    fn read_index(&self, file: &[u8]) -> Result<Index, Corruption> {
        let Some(Seal { index_offset, .. }) = self.seal else {
            return Err(Corruption::missing_seal(file.len() - BLOCK_BYTES));
        };
        Index::parse(&file[index_offset..], index_offset, self.salt)
            .ok_or(Corruption::bad_index(index_offset))
    }

    /// Keeps the changes up to the first that is malformed.
    fn read_changes(&mut self, mut encoded: &[u8]) -> Result<(), Malformed> {
        while let Some(change) = Change::read(&mut encoded)? {
            self.changes.push(change);
        }
        Ok(())
    }

    fn find_bad_bodies(&mut self, entries: &[u8], file: &[u8]) -> Result<(), Malformed> {
        let mut reader = EntryReader::new(entries);
        while let Some(message) = reader.next_message()? {
            if self.verify(file, &message).is_none() {
                self.bad_bodies.insert(message.offset);
            }
        }
        Ok(())
    }
}
