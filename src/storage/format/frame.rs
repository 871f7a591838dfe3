//! The unit in which the journal and the segments are written: a header and three sections, padded to whole blocks.
//!
//! A header holds its file's random salt and its own offset, so neither what a recycled file held before nor the bytes
//! of a message can pass for one.

use bytes::{Buf, BufMut};

use crate::runtime::AlignedBuf;

pub const BLOCK_BYTES: usize = 4096;
pub const HEADER_BYTES: usize = 44;
/// The checksum that follows each body.
pub(crate) const CHECK_BYTES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Opens a file and gives it its salt.
    Start = 1,
    Commit = 2,
    /// Vouches that all before it was synced. The next commit takes its place.
    CommitMarker = 3,
    /// The entries and changes of all of a segment's commits.
    Index = 4,
    /// A sealed segment's last block, which says where its index is.
    Seal = 5,
}

#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub salt: u64,
    pub offset: u64,
    pub kind: Kind,
    bodies_bytes: u32,
    entries_bytes: u32,
    changes_bytes: u32,
    /// The checksum of the bodies' own checksums, which ties them to this frame.
    pub(crate) bodies_check: u32,
    pub(super) notes_check: u32,
}

/// The two sections that say what a frame means. One checksum covers both.
#[derive(Clone, Copy, Debug, Default)]
pub struct Notes<'a> {
    pub entries: &'a [u8],
    pub changes: &'a [u8],
}

impl Header {
    /// Reads the header that `bytes` start with, if they are one that was written at `offset`.
    pub fn parse(bytes: &[u8], offset: u64) -> Option<Self> {
        let (mut fields, mut check) = bytes.get(..HEADER_BYTES)?.split_at(HEADER_BYTES - 4);
        if crc32fast::hash(fields) != check.get_u32_le() {
            return None;
        }
        let header = Self {
            salt: fields.get_u64_le(),
            offset: fields.get_u64_le(),
            kind: *[
                Kind::Start,
                Kind::Commit,
                Kind::CommitMarker,
                Kind::Index,
                Kind::Seal,
            ]
            .get((fields.get_u32_le() as usize).checked_sub(1)?)?,
            bodies_bytes: fields.get_u32_le(),
            entries_bytes: fields.get_u32_le(),
            changes_bytes: fields.get_u32_le(),
            bodies_check: fields.get_u32_le(),
            notes_check: fields.get_u32_le(),
        };
        (header.offset == offset).then_some(header)
    }

    /// The header at `offset` of a whole file, if it has the file's salt.
    pub fn at(file: &[u8], offset: usize, salt: u64) -> Option<Self> {
        Self::parse(file.get(offset..)?, offset as u64).filter(|header| header.salt == salt)
    }

    /// The first header past `offset`. A frame is written only once all before it is synced, so it proves that.
    pub(crate) fn after(file: &[u8], offset: usize, salt: u64) -> Option<Self> {
        (offset + BLOCK_BYTES..file.len())
            .step_by(BLOCK_BYTES)
            .find_map(|offset| Self::at(file, offset, salt))
    }

    /// The frame's size with its padding.
    pub(crate) fn frame_bytes(&self) -> usize {
        padded(
            self.bodies_bytes as usize + self.entries_bytes as usize + self.changes_bytes as usize,
        )
    }

    /// Where in the frame its notes are.
    pub(super) fn notes_range(&self) -> std::ops::Range<usize> {
        let start = HEADER_BYTES + self.bodies_bytes as usize;
        start..start + self.entries_bytes as usize + self.changes_bytes as usize
    }

    /// The notes of the frame that `frame` starts with, if they are whole.
    pub fn notes<'a>(&self, frame: &'a [u8]) -> Option<Notes<'a>> {
        let notes = frame.get(self.notes_range())?;
        let (entries, changes) = notes.split_at(self.entries_bytes as usize);
        (crc32fast::hash(notes) == self.notes_check).then_some(Notes { entries, changes })
    }
}

/// A frame under construction.
pub struct Frame {
    bytes: AlignedBuf,
    salt: u64,
    offset: u64,
    bodies_check: crc32fast::Hasher,
}

impl Frame {
    pub fn new(salt: u64, offset: u64) -> Self {
        let mut bytes = AlignedBuf::with_capacity(BLOCK_BYTES);
        bytes.extend(&[0; HEADER_BYTES]);
        Self {
            bytes,
            salt,
            offset,
            bodies_check: crc32fast::Hasher::new(),
        }
    }

    /// A whole frame that has nothing but a changes section.
    pub(crate) fn plain(kind: Kind, salt: u64, offset: u64, changes: &[u8]) -> Vec<u8> {
        Self::new(salt, offset)
            .finish(
                kind,
                Notes {
                    entries: &[],
                    changes,
                },
            )
            .to_vec()
    }

    pub(crate) fn reserve(&mut self, bytes: usize) {
        self.bytes.reserve(bytes, 0);
    }

    pub(crate) fn bodies_bytes(&self) -> usize {
        self.bytes.len() - HEADER_BYTES
    }

    /// Where in the file the next body goes.
    pub(crate) fn body_offset(&self) -> u64 {
        self.offset + self.bytes.len() as u64
    }

    pub fn push_body(&mut self, body: &[u8]) {
        let check = body_check(self.salt, self.body_offset(), body);
        // With room for what follows it, a huge body is not copied a second time.
        self.bytes
            .reserve(body.len() + CHECK_BYTES, self.bytes.len() + 2 * BLOCK_BYTES);
        self.bytes.extend(body);
        self.bytes.extend(&check);
        self.bodies_check.update(&check);
    }

    pub fn finish(mut self, kind: Kind, notes: Notes) -> AlignedBuf {
        let bodies_end = self.bytes.len();
        let frame_bytes =
            padded(bodies_end - HEADER_BYTES + notes.entries.len() + notes.changes.len());
        self.bytes.reserve(frame_bytes - bodies_end, 0);
        self.bytes.extend(notes.entries);
        self.bytes.extend(notes.changes);
        let notes_check = crc32fast::hash(&self.bytes[bodies_end..]);
        self.bytes
            .extend(&[0; BLOCK_BYTES][..frame_bytes - self.bytes.len()]);
        self.bytes.close();

        let mut fields = &mut self.bytes[..HEADER_BYTES];
        fields.put_u64_le(self.salt);
        fields.put_u64_le(self.offset);
        fields.put_u32_le(kind as u32);
        for section_bytes in [
            bodies_end - HEADER_BYTES,
            notes.entries.len(),
            notes.changes.len(),
        ] {
            fields.put_u32_le(section_bytes.try_into().expect("a section is under 4 GiB"));
        }
        fields.put_u32_le(self.bodies_check.finalize());
        fields.put_u32_le(notes_check);
        let check = crc32fast::hash(&self.bytes[..HEADER_BYTES - 4]);
        self.bytes[HEADER_BYTES - 4..HEADER_BYTES].copy_from_slice(&check.to_le_bytes());
        self.bytes
    }
}

/// The body of `record`, which is a body and its checksum as read from `offset`, if it is whole.
pub(crate) fn verify_body(salt: u64, offset: u64, record: &[u8]) -> Option<&[u8]> {
    let (body, check) = record.split_last_chunk()?;
    (body_check(salt, offset, body) == *check).then_some(body)
}

fn body_check(salt: u64, offset: u64, body: &[u8]) -> [u8; CHECK_BYTES] {
    let mut hasher = crc32fast::Hasher::new_with_initial((salt ^ offset) as u32);
    hasher.update(body);
    hasher.finalize().to_le_bytes()
}

/// The size of a frame whose sections come to `section_bytes`.
pub(crate) fn padded(section_bytes: usize) -> usize {
    (HEADER_BYTES + section_bytes).next_multiple_of(BLOCK_BYTES)
}

pub(crate) fn new_salt() -> u64 {
    getrandom::u64().expect("the kernel gives random bytes")
}
