//! A segment file: a start frame, commits, unused space and, once it is sealed, an index and a seal
//! at the very end.
//!
//! A file is named for its *slot*, and keeps that name when it is recycled. The segment in it has a
//! *number*, which is never reused.

use bytes::{Buf, BufMut};

use super::frame::{self, BLOCK_BYTES, Frame, Header, IndexRecords, Kind};
use super::index_records::RunReader;

/// Identifies one of a log's files.
pub type Slot = u32;

pub(crate) const MAX_SLOTS: Slot = 1 << 20;
/// An empty file whose presence says that the log has had a segment.
pub(crate) const STARTED_NAME: &str = "started";

pub fn file_name(slot: Slot) -> String {
    format!("{slot:07}.segment")
}

/// The inverse of [`file_name`]. Returns `None` for any other name.
pub fn slot_of(name: &str) -> Option<Slot> {
    let slot = name.strip_suffix(".segment")?.parse().ok()?;
    (slot < MAX_SLOTS && file_name(slot) == name).then_some(slot)
}

/// The offset of a file's first commit. A damaged start frame is assumed to be one block long.
pub(crate) fn commits_start(file: &[u8]) -> usize {
    Header::parse(file, 0).map_or(BLOCK_BYTES, |header| header.frame_bytes())
}

/// A segment's first frame.
#[derive(Clone, Debug)]
pub struct Start {
    pub salt: u64,
    pub number: u64,
    /// Where the commits of the segment before this one end.
    pub(crate) previous_end: usize,
    /// A bit for each slot that held a needed segment when this one began.
    in_use: Vec<u8>,
}

impl Start {
    /// The size of `number` and `previous_end` in the frame.
    const FIXED_BYTES: usize = 12;

    /// The start of a new segment, with a fresh salt.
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
        let mut fields = header.index_records(file)?.changes;
        let number = fields.try_get_u64_le().ok()?;
        let previous_end = fields.try_get_u32_le().ok()? as usize;
        // The bound on the number leaves room to count up from it without overflow.
        if number >= 1 << 63 || fields.len() > MAX_SLOTS as usize / 8 {
            return None;
        }
        let in_use = fields.to_vec();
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
        frame::padded(Self::FIXED_BYTES + self.in_use.len())
    }

    pub(crate) fn slots_in_use(&self) -> impl Iterator<Item = Slot> {
        (0..self.in_use.len() as Slot * 8)
            .filter(|slot| self.in_use[*slot as usize / 8] & (1 << (slot % 8)) != 0)
    }
}

/// The index records of all of a segment's commits, joined together. A sealed segment stores them a
/// second time in this form, so that recovery need not read its bodies.
#[derive(Clone, Debug, Default)]
pub struct Index {
    pub(crate) entries: Vec<u8>,
    pub(crate) changes: Vec<u8>,
}

/// The commits of a file, up to the first whose header or index records are missing or damaged.
pub(crate) struct IntactCommits {
    pub(crate) index: Index,
    /// The offset just past the last of them.
    pub(crate) end: usize,
}

/// The index frame and the seal frame, which are written together to seal a segment.
pub struct SealFrames {
    pub offset: usize,
    pub bytes: Vec<u8>,
}

impl IntactCommits {
    /// Reads the commits from `offset` on. It does not check their bodies.
    pub(crate) fn read(file: &[u8], salt: u64, mut offset: usize) -> Self {
        let mut index = Index::default();
        while let Some(header) = Header::at(file, offset, salt)
            && header.kind == Kind::Commit
            && let Some(records) = header.index_records(&file[offset..])
        {
            index.extend(records);
            offset += header.frame_bytes();
        }
        Self { index, end: offset }
    }
}

impl Index {
    /// Reads the frame that a [`Seal`] points to.
    pub(crate) fn parse(frame: &[u8], offset: usize, salt: u64) -> Option<Self> {
        let header = Header::parse(frame, offset as u64)
            .filter(|header| header.salt == salt && header.kind == Kind::Index)?;
        let records = header.index_records(frame)?;
        Some(Self {
            entries: records.entries.to_vec(),
            changes: records.changes.to_vec(),
        })
    }

    /// Finds a file's index without the help of its seal.
    pub(crate) fn search(file: &[u8], salt: u64) -> Option<Self> {
        (0..file.len())
            .step_by(BLOCK_BYTES)
            .rev()
            .find_map(|offset| Self::parse(&file[offset..], offset, salt))
    }

    /// `None` if the entries are malformed.
    pub(crate) fn entry_count(&self) -> Option<u32> {
        let mut reader = RunReader::new(&self.entries);
        let mut count = 0;
        while let Some(run) = reader.next_run().ok()? {
            count = run.end_entry();
        }
        Some(count)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.entries.len() + self.changes.len()
    }

    pub fn extend(&mut self, records: IndexRecords) {
        self.entries.extend_from_slice(records.entries);
        self.changes.extend_from_slice(records.changes);
    }

    /// The frames that seal a segment with this index. The file must have room: see
    /// [`fits`](Self::fits).
    pub fn to_frames(
        &self,
        salt: u64,
        number: u64,
        commits_end: usize,
        file_bytes: usize,
    ) -> SealFrames {
        let seal_offset = file_bytes - BLOCK_BYTES;
        let index_offset = seal_offset - frame::padded(self.bytes());
        let records = IndexRecords {
            entries: &self.entries,
            changes: &self.changes,
        };
        let index_frame = Frame::new(salt, index_offset as u64).finish(Kind::Index, records);

        let mut fields = Vec::new();
        fields.put_u64_le(number);
        fields.put_u32_le(commits_end as u32);
        fields.put_u32_le(index_offset as u32);
        let seal_frame = Frame::plain(Kind::Seal, salt, seal_offset as u64, &fields);

        SealFrames {
            offset: index_offset,
            bytes: [&index_frame[..], &seal_frame[..]].concat(),
        }
    }

    /// Whether a file whose commits stop at `end` has room for a commit marker, this index and a
    /// seal.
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
            .filter(|header| header.salt == salt && header.kind == Kind::Seal)?;
        let mut fields = header.index_records(block)?.changes;
        let number = fields.try_get_u64_le().ok()?;
        let commits_end = fields.try_get_u32_le().ok()? as usize;
        let index_offset = fields.try_get_u32_le().ok()? as usize;
        (index_offset < offset && index_offset.is_multiple_of(BLOCK_BYTES)).then_some(Self {
            number,
            commits_end,
            index_offset,
        })
    }

    /// The seal of a whole file, if it has one.
    pub(crate) fn of_file(file: &[u8], salt: u64) -> Option<Self> {
        let offset = file.len().checked_sub(BLOCK_BYTES)?;
        Self::parse(&file[offset..], offset, salt)
    }
}
