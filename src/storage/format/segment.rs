//! A segment file: a start, commits, unused space and, once it is sealed, an index and a seal at the very end.
//!
//! A file is named for its *slot* and keeps that name when it is recycled. Its segment's *number* is never reused.

use bytes::{Buf, BufMut};

use super::frame::{self, BLOCK_BYTES, Frame, Header, Kind, Notes};
use super::notes::EntryReader;

pub type Slot = u32;

pub(crate) const MAX_SLOTS: Slot = 1 << 20;
/// An empty file whose presence says that the log has had a segment.
pub(crate) const STARTED_NAME: &str = "started";

pub fn file_name(slot: Slot) -> String {
    format!("{slot:07}.segment")
}

pub fn slot_of(name: &str) -> Option<Slot> {
    name.strip_suffix(".segment")?
        .parse()
        .ok()
        .filter(|&slot| slot < MAX_SLOTS && file_name(slot) == name)
}

/// Where the first commit of a file is. If its start is damaged, that is taken to be one block.
pub(crate) fn commits_start(file: &[u8]) -> usize {
    Header::parse(file, 0).map_or(BLOCK_BYTES, |header| header.frame_bytes())
}

/// A segment's first frame.
#[derive(Clone, Debug)]
pub struct Start {
    pub salt: u64,
    pub number: u64,
    /// Where the commits of the segment before this one end.
    pub previous_end: usize,
    /// A bit for each slot that held a needed segment when this one began.
    in_use: Vec<u8>,
}

impl Start {
    pub fn new(number: u64, previous_end: usize, slots_in_use: impl Iterator<Item = Slot>) -> Self {
        let mut in_use = Vec::new();
        for slot in slots_in_use {
            in_use.resize(in_use.len().max(slot as usize / 8 + 1), 0);
            in_use[slot as usize / 8] |= 1 << (slot % 8);
        }
        Self {
            salt: frame::new_salt(),
            number,
            previous_end,
            in_use,
        }
    }

    pub(crate) fn parse(file: &[u8]) -> Option<Self> {
        let header = Header::parse(file, 0).filter(|header| header.kind == Kind::Start)?;
        let mut fields = header.notes(file)?.changes;
        let number = fields
            .try_get_u64_le()
            .ok()
            .filter(|&number| number < 1 << 63)?;
        let previous_end = fields.try_get_u32_le().ok()? as usize;
        let in_use = (fields.len() <= MAX_SLOTS as usize / 8).then(|| fields.to_vec())?;
        Some(Self {
            salt: header.salt,
            number,
            previous_end,
            in_use,
        })
    }

    pub fn to_frame(&self) -> Vec<u8> {
        let mut fields = Vec::new();
        fields.put_u64_le(self.number);
        fields.put_u32_le(self.previous_end as u32);
        fields.put_slice(&self.in_use);
        Frame::plain(Kind::Start, self.salt, 0, &fields)
    }

    pub(crate) fn frame_bytes(&self) -> usize {
        frame::padded(12 + self.in_use.len())
    }

    pub(crate) fn slots_in_use(&self) -> impl Iterator<Item = Slot> {
        (0..self.in_use.len() as Slot * 8)
            .filter(|slot| self.in_use[*slot as usize / 8] & 1 << (slot % 8) != 0)
    }
}

/// The notes of all of a segment's commits.
#[derive(Clone, Debug, Default)]
pub struct Index {
    pub(crate) entries: Vec<u8>,
    pub(crate) changes: Vec<u8>,
}

impl Index {
    /// Reads the frame that a [`Seal`] points to.
    pub(crate) fn parse(frame: &[u8], offset: usize, salt: u64) -> Option<Self> {
        let header = Header::parse(frame, offset as u64)
            .filter(|it| it.salt == salt && it.kind == Kind::Index)?;
        let notes = header.notes(frame)?;
        Some(Self {
            entries: notes.entries.to_vec(),
            changes: notes.changes.to_vec(),
        })
    }

    /// Finds a file's index without the help of its seal.
    pub(crate) fn search(file: &[u8], salt: u64) -> Option<Self> {
        (0..file.len())
            .step_by(BLOCK_BYTES)
            .rev()
            .find_map(|offset| Self::parse(&file[offset..], offset, salt))
    }

    /// Joins the notes of the commits from `offset` up to the first that is missing or damaged, and
    /// returns where that is. Bodies are not checked.
    pub(crate) fn of_commits(file: &[u8], salt: u64, mut offset: usize) -> (Self, usize) {
        let mut index = Self::default();
        while let Some(header) = Header::at(file, offset, salt)
            && header.kind == Kind::Commit
            && let Some(notes) = header.notes(&file[offset..])
        {
            index.extend(notes);
            offset += header.frame_bytes();
        }
        (index, offset)
    }

    /// `None` if the entries are malformed.
    pub(crate) fn entry_count(&self) -> Option<u32> {
        let mut reader = EntryReader::new(&self.entries);
        let mut count = 0;
        while let Some(message) = reader.next_message().ok()? {
            count = message.first_entry + message.targets.len() as u32;
        }
        Some(count)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.entries.len() + self.changes.len()
    }

    pub fn extend(&mut self, notes: Notes) {
        self.entries.extend_from_slice(notes.entries);
        self.changes.extend_from_slice(notes.changes);
    }

    /// The index and seal of a segment whose commits stop at `end`, and the offset at which they go.
    pub fn to_frames(
        &self,
        salt: u64,
        number: u64,
        end: usize,
        file_bytes: usize,
    ) -> (usize, Vec<u8>) {
        let seal_offset = file_bytes - BLOCK_BYTES;
        let offset = seal_offset - frame::padded(self.bytes());
        let notes = Notes {
            entries: &self.entries,
            changes: &self.changes,
        };
        let mut frames = Frame::new(salt, offset as u64)
            .finish(Kind::Index, notes)
            .to_vec();
        let fields = [
            &number.to_le_bytes()[..],
            &(end as u32).to_le_bytes(),
            &(offset as u32).to_le_bytes(),
        ]
        .concat();
        frames.extend(Frame::plain(Kind::Seal, salt, seal_offset as u64, &fields));
        (offset, frames)
    }

    /// Whether a file has room after `end` for a mark, this index and a seal.
    pub(crate) fn fits(&self, end: usize, file_bytes: usize) -> bool {
        end + frame::padded(self.bytes()) + 2 * BLOCK_BYTES <= file_bytes
    }
}

/// A sealed segment's last block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Seal {
    pub(crate) number: u64,
    pub(crate) commits_end: usize,
    pub(crate) index_offset: usize,
}

impl Seal {
    pub(crate) fn parse(block: &[u8], offset: usize, salt: u64) -> Option<Self> {
        let header = Header::parse(block, offset as u64)
            .filter(|it| it.salt == salt && it.kind == Kind::Seal)?;
        let mut fields = header.notes(block)?.changes;
        let number = fields.try_get_u64_le().ok()?;
        let commits_end = fields.try_get_u32_le().ok()? as usize;
        let index_offset = fields.try_get_u32_le().ok()? as usize;
        (index_offset < offset && index_offset.is_multiple_of(BLOCK_BYTES)).then_some(Self {
            number,
            commits_end,
            index_offset,
        })
    }

    pub(crate) fn of(file: &[u8], salt: u64) -> Option<Self> {
        let offset = file.len().checked_sub(BLOCK_BYTES)?;
        Self::parse(&file[offset..], offset, salt)
    }
}

/// What a walk through a segment's commits finds.
#[derive(Default)]
pub(crate) struct Scan<'a> {
    /// The notes of each commit, if they are whole.
    commits: Vec<Notes<'a>>,
    /// The offset and nature of each fault in what had been synced.
    pub(crate) damage: Vec<(usize, &'static str)>,
    /// The first of those faults that is more than a bad body, and leaves the log's state unknown.
    pub(crate) fatal_damage: Option<(usize, &'static str)>,
    /// Whether the notes of some commits are lost.
    pub(crate) has_gap: bool,
    pub(crate) end: usize,
    pub(crate) is_torn: bool,
    pub(crate) is_marked: bool,
}

impl<'a> Scan<'a> {
    /// Walks from `start` to `known_end`, or else to the last commit that was written whole.
    pub(crate) fn new(file: &'a [u8], salt: u64, start: usize, known_end: Option<usize>) -> Self {
        let mut scan = Self {
            end: start,
            ..Self::default()
        };
        while known_end.is_none_or(|end| scan.end < end)
            && scan.step(file, salt, known_end.is_some())
        {}
        scan
    }

    pub(crate) fn index(&self) -> Index {
        let mut index = Index::default();
        self.commits.iter().for_each(|&notes| index.extend(notes));
        index
    }

    /// Returns whether there is more to read.
    fn step(&mut self, file: &'a [u8], salt: u64, known_synced: bool) -> bool {
        let header = Header::at(file, self.end, salt);
        if self.end + header.map_or(BLOCK_BYTES, |header| header.frame_bytes()) > file.len() {
            let fault = (file.len(), "the file is cut short");
            self.damage.push(fault);
            self.fatal_damage.get_or_insert(fault);
            self.has_gap = true;
            return false;
        }
        let commit = header.filter(|header| header.kind == Kind::Commit);
        let notes = commit.and_then(|header| header.notes(&file[self.end..]));
        let fault = match commit.zip(notes) {
            Some((header, notes)) => {
                first_bad_body(file, header, notes).map(|at| (at, "a message fails its checksum"))
            }
            None => Some((self.end, "a synced commit fails its checksum")),
        };
        let next = fault.and_then(|_| Header::after(file, self.end, salt));
        if fault.is_some() && next.is_none() && !known_synced {
            self.is_torn = commit.is_some();
            self.is_marked = header.is_some_and(|header| header.kind == Kind::CommitMarker);
            return false;
        }
        self.damage.extend(fault);
        // A fault at the commit's own offset is in its header or notes, or else its bodies are
        // whole ones of another commit.
        let fatal = fault.filter(|&(offset, _)| offset == self.end);
        self.fatal_damage = self.fatal_damage.or(fatal);
        if let Some((header, notes)) = commit.zip(notes) {
            self.commits.push(notes);
            self.end += header.frame_bytes();
            return true;
        }
        self.has_gap = true;
        next.filter(|next| next.kind == Kind::Commit)
            .inspect(|next| self.end = next.offset as usize)
            .is_some()
    }
}

fn first_bad_body(file: &[u8], header: Header, notes: Notes) -> Option<usize> {
    let (mut reader, mut checks) = (EntryReader::new(notes.entries), crc32fast::Hasher::new());
    while let Ok(Some(message)) = reader.next_message() {
        let record = file.get(message.record()).unwrap_or_default();
        if frame::verify_body(header.salt, message.offset as u64, record).is_none() {
            return Some(message.offset);
        }
        checks.update(&record[message.body_bytes..]);
    }
    (checks.finalize() != header.bodies_check).then_some(header.offset as usize)
}
