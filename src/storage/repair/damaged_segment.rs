//! What can still be read from one segment file, however damaged it is.

use std::collections::HashSet;

use crate::storage::format::frame::{self, BLOCK_BYTES, Header, Kind};
use crate::storage::format::notes::{Change, EntryReader, Message};
use crate::storage::format::segment::{Index, Scan, Seal, Start};

#[derive(Default)]
pub struct DamagedSegment {
    pub(crate) start: Option<Start>,
    pub(crate) seal: Option<Seal>,
    salt: u64,
    pub(crate) file_bytes: usize,
    pub(crate) commits_end: usize,
    pub(crate) has_frames: bool,
    pub(crate) has_commits: bool,
    pub(crate) entries: Vec<u8>,
    pub(crate) changes: Vec<Change>,
    /// The offsets of the bodies that fail their checksums.
    pub(crate) bad_bodies: HashSet<usize>,
    pub(crate) damage: Vec<(usize, &'static str)>,
    /// What is wrong with the seal or the index, if the segment should have them.
    pub(crate) index_damage: Option<(usize, &'static str)>,
    /// Whether some notes are lost, so that nobody can say what they held.
    pub(crate) has_gap: bool,
}

impl DamagedSegment {
    pub fn of(file: &[u8]) -> Self {
        let file = &file[..file.len() / BLOCK_BYTES * BLOCK_BYTES];
        let mut damaged = Self {
            start: Start::parse(file),
            file_bytes: file.len(),
            ..Self::default()
        };
        if damaged.start.is_none() {
            damaged
                .damage
                .push((0, "the first block fails its checksum"));
        }
        // A recycled file is written from its start, so the first header has the salt of its latest use.
        let Some(first) = (0..file.len())
            .step_by(BLOCK_BYTES)
            .find_map(|at| Header::parse(&file[at..], at as u64))
        else {
            return Self {
                has_gap: true,
                ..damaged
            };
        };
        let commits_start = if first.kind == Kind::Start {
            first.frame_bytes()
        } else {
            BLOCK_BYTES
        };
        (damaged.salt, damaged.has_frames) = (first.salt, true);
        damaged.seal = Seal::of(file, first.salt);
        let scan = Scan::new(
            file,
            first.salt,
            commits_start,
            damaged.seal.map(|seal| seal.commits_end),
        );
        (damaged.commits_end, damaged.has_commits) = (scan.end, scan.end > commits_start);
        damaged.damage.extend(&scan.damage);
        let index = damaged.read_index(file).unwrap_or_else(|| {
            let index = scan.index();
            damaged.has_gap = scan.has_gap;
            if damaged.damage.is_empty() && !index.fits(scan.end, file.len()) {
                damaged.damage.push((file.len(), "the file is cut short"));
            }
            index
        });
        damaged.read_notes(index, file);
        damaged
    }

    pub(crate) fn number(&self) -> Option<u64> {
        self.start
            .as_ref()
            .map(|start| start.number)
            .or(self.seal.map(|seal| seal.number))
    }

    /// The body of one of this segment's messages, if it is whole.
    pub(crate) fn verify<'a>(&self, file: &'a [u8], message: &Message) -> Option<&'a [u8]> {
        frame::verify_body(
            self.salt,
            message.offset as u64,
            file.get(message.record())?,
        )
    }

    fn read_index(&mut self, file: &[u8]) -> Option<Index> {
        let index = self.seal.and_then(|seal| {
            Index::parse(&file[seal.index_offset..], seal.index_offset, self.salt)
        });
        self.index_damage = index.is_none().then_some(match self.seal {
            Some(seal) => (seal.index_offset, "the index fails its checksum"),
            None => (file.len() - BLOCK_BYTES, "the seal is missing"),
        });
        index
    }

    fn read_notes(&mut self, index: Index, file: &[u8]) {
        let (mut changes, mut entries) = (&index.changes[..], EntryReader::new(&index.entries));
        let has_whole_changes = loop {
            match Change::read(&mut changes) {
                Ok(Some(change)) => self.changes.push(change),
                end => break end.is_ok(),
            }
        };
        let has_whole_entries = loop {
            match entries.next_message() {
                Ok(Some(message)) => {
                    if self.verify(file, &message).is_none() {
                        self.bad_bodies.insert(message.offset);
                    }
                }
                end => break end.is_ok(),
            }
        };
        if !has_whole_changes || !has_whole_entries {
            self.damage.push((0, "the index is malformed"));
            self.has_gap = true;
        }
        self.entries = index.entries;
    }
}
