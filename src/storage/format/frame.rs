//! The unit in which segments, the journal and the boot file are written: a header and three
//! sections (bodies, entries and changes), padded to whole blocks.
//!
//! A header holds its file's random salt and its own offset. So neither the old contents of a
//! recycled file nor the bytes of a message can be mistaken for a header.

use std::ops::Range;

use bytes::{Buf, BufMut};

use crate::runtime::AlignedBuf;

/// The unit of direct I/O. Every frame starts and ends on a multiple of it.
pub const BLOCK_BYTES: usize = 4096;
pub const HEADER_BYTES: usize = 44;
/// A header without its own checksum.
const HEADER_FIELDS_BYTES: usize = HEADER_BYTES - CHECKSUM_BYTES;
/// The size of the CRC-32 that follows each body, and ends each header.
pub(crate) const CHECKSUM_BYTES: usize = 4;

/// The salt of the small files that are overwritten in place, and never recycled.
pub(crate) const NO_SALT: u64 = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Opens a file and gives it its salt.
    Start = 1,
    Commit = 2,
    /// An empty frame that proves that everything before it was synced. The next commit overwrites
    /// it.
    CommitMarker = 3,
    /// The entries and changes of all of a segment's commits.
    Index = 4,
    /// A sealed segment's last block, which says where its index is.
    Seal = 5,
}

/// The first [`HEADER_BYTES`] of a frame.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub salt: u64,
    pub offset: u64,
    pub kind: Kind,
    bodies_bytes: u32,
    entries_bytes: u32,
    changes_bytes: u32,
    /// The checksum of the bodies' own checksums, which ties them to this frame.
    pub(crate) bodies_checksum: u32,
    pub(super) records_checksum: u32,
}

/// The encoded entries and changes of a frame. One checksum covers both.
///
/// A frame that describes no messages, such as a start or a commit of the journal, uses `changes`
/// for a payload of its own.
#[derive(Clone, Copy, Debug, Default)]
pub struct IndexRecords<'a> {
    pub entries: &'a [u8],
    pub changes: &'a [u8],
}

impl Kind {
    fn from_number(number: u32) -> Option<Self> {
        match number {
            1 => Some(Self::Start),
            2 => Some(Self::Commit),
            3 => Some(Self::CommitMarker),
            4 => Some(Self::Index),
            5 => Some(Self::Seal),
            _ => None,
        }
    }
}

impl Header {
    /// Parses the header at the start of `bytes`. Returns `None` unless it passes its checksum and
    /// was written at `offset`.
    pub fn parse(bytes: &[u8], offset: u64) -> Option<Self> {
        let (mut fields, mut checksum) = bytes.get(..HEADER_BYTES)?.split_at(HEADER_FIELDS_BYTES);
        if crc32fast::hash(fields) != checksum.get_u32_le() {
            return None;
        }
        let header = Self {
            salt: fields.get_u64_le(),
            offset: fields.get_u64_le(),
            kind: Kind::from_number(fields.get_u32_le())?,
            bodies_bytes: fields.get_u32_le(),
            entries_bytes: fields.get_u32_le(),
            changes_bytes: fields.get_u32_le(),
            bodies_checksum: fields.get_u32_le(),
            records_checksum: fields.get_u32_le(),
        };
        (header.offset == offset).then_some(header)
    }

    /// The header at `offset` of a whole file, if it has the file's salt.
    pub fn at(file: &[u8], offset: usize, salt: u64) -> Option<Self> {
        Self::parse(file.get(offset..)?, offset as u64).filter(|header| header.salt == salt)
    }

    /// The first intact header of a file, whatever its salt. A recycled file is overwritten from
    /// its start, so this header has the salt of the file's latest use.
    pub(crate) fn first_in(file: &[u8]) -> Option<Self> {
        (0..file.len())
            .step_by(BLOCK_BYTES)
            .find_map(|offset| Self::parse(&file[offset..], offset as u64))
    }

    /// The first header past `offset`. A frame is written only once everything before it is synced,
    /// so finding one proves that the frame at `offset` was once whole.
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

    /// Where the index records are, counted from the start of the frame.
    pub(super) fn records_range(&self) -> Range<usize> {
        let start = HEADER_BYTES + self.bodies_bytes as usize;
        start..start + self.entries_bytes as usize + self.changes_bytes as usize
    }

    /// The index records of this header's frame, if they pass their checksum. `frame` starts with
    /// the header.
    pub fn index_records<'a>(&self, frame: &'a [u8]) -> Option<IndexRecords<'a>> {
        let records = frame.get(self.records_range())?;
        let (entries, changes) = records.split_at(self.entries_bytes as usize);
        (crc32fast::hash(records) == self.records_checksum)
            .then_some(IndexRecords { entries, changes })
    }
}

/// A frame under construction: [push](Self::push_body) its bodies, then [finish](Self::finish) it.
pub struct Frame {
    bytes: AlignedBuf,
    salt: u64,
    offset: u64,
    /// The bodies' checksums, which are quicker to hash together than one by one.
    checksums: Vec<[u8; CHECKSUM_BYTES]>,
}

impl Frame {
    pub fn new(salt: u64, offset: u64) -> Self {
        let mut bytes = AlignedBuf::with_capacity(BLOCK_BYTES);
        bytes.extend(&[0; HEADER_BYTES]);
        Self {
            bytes,
            salt,
            offset,
            checksums: Vec::new(),
        }
    }

    /// A finished frame with no bodies and no entries, and `payload` as its changes section.
    pub(crate) fn plain(kind: Kind, salt: u64, offset: u64, payload: &[u8]) -> Vec<u8> {
        let records = IndexRecords {
            entries: &[],
            changes: payload,
        };
        Self::new(salt, offset).finish(kind, records).to_vec()
    }

    pub(crate) fn commit_marker(salt: u64, offset: usize) -> Vec<u8> {
        Self::plain(Kind::CommitMarker, salt, offset as u64, &[])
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
        let checksum = body_checksum(self.salt, self.body_offset(), body);
        // With room for what follows it, a huge body is not copied a second time.
        self.bytes.reserve(
            body.len() + CHECKSUM_BYTES,
            self.bytes.len() + 2 * BLOCK_BYTES,
        );
        self.bytes.extend(body);
        self.bytes.extend(&checksum);
        self.checksums.push(checksum);
    }

    /// Appends the index records and the padding, and fills in the header.
    pub fn finish(mut self, kind: Kind, records: IndexRecords) -> AlignedBuf {
        let bodies_end = self.bytes.len();
        let frame_bytes =
            padded(bodies_end - HEADER_BYTES + records.entries.len() + records.changes.len());
        self.bytes.reserve(frame_bytes - bodies_end, 0);
        self.bytes.extend(records.entries);
        self.bytes.extend(records.changes);
        let records_checksum = crc32fast::hash(&self.bytes[bodies_end..]);
        self.bytes
            .extend(&[0; BLOCK_BYTES][..frame_bytes - self.bytes.len()]);
        self.bytes.close();

        let mut fields = &mut self.bytes[..HEADER_BYTES];
        fields.put_u64_le(self.salt);
        fields.put_u64_le(self.offset);
        fields.put_u32_le(kind as u32);
        for section_bytes in [
            bodies_end - HEADER_BYTES,
            records.entries.len(),
            records.changes.len(),
        ] {
            fields.put_u32_le(section_bytes.try_into().expect("a section is under 4 GiB"));
        }
        fields.put_u32_le(crc32fast::hash(self.checksums.as_flattened()));
        fields.put_u32_le(records_checksum);
        let checksum = crc32fast::hash(&self.bytes[..HEADER_FIELDS_BYTES]);
        self.bytes[HEADER_FIELDS_BYTES..HEADER_BYTES].copy_from_slice(&checksum.to_le_bytes());
        self.bytes
    }
}

/// Returns the body if it passes its checksum. `record` is the body followed by that checksum, as
/// read from `offset` of a file.
pub(crate) fn verify_body(salt: u64, offset: u64, record: &[u8]) -> Option<&[u8]> {
    let (body, checksum) = record.split_last_chunk()?;
    (body_checksum(salt, offset, body) == *checksum).then_some(body)
}

/// The size of the body that `bytes` start with, if it is whole and they include its checksum. It
/// tries every size, so it is slow, and each one tried may match by a chance of one in 2³².
pub(crate) fn find_body_size(salt: u64, offset: u64, bytes: &[u8]) -> Option<usize> {
    let mut hasher = body_hasher(salt, offset);
    for (body_bytes, following) in bytes.windows(CHECKSUM_BYTES).enumerate() {
        if hasher.clone().finalize().to_le_bytes() == following {
            return Some(body_bytes);
        }
        hasher.update(&following[..1]);
    }
    None
}

fn body_checksum(salt: u64, offset: u64, body: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let mut hasher = body_hasher(salt, offset);
    hasher.update(body);
    hasher.finalize().to_le_bytes()
}

/// The salt and the offset seed the checksum, so a body passes only in the place it was written to.
fn body_hasher(salt: u64, offset: u64) -> crc32fast::Hasher {
    crc32fast::Hasher::new_with_initial((salt ^ offset) as u32)
}

/// The size of a frame whose sections come to `section_bytes`.
pub(crate) fn padded(section_bytes: usize) -> usize {
    (HEADER_BYTES + section_bytes).next_multiple_of(BLOCK_BYTES)
}

/// The smallest range of whole blocks that contains `range`.
pub(crate) fn whole_blocks(range: Range<usize>) -> Range<usize> {
    round_down_to_block(range.start)..range.end.next_multiple_of(BLOCK_BYTES)
}

pub(crate) fn round_down_to_block(bytes: usize) -> usize {
    bytes / BLOCK_BYTES * BLOCK_BYTES
}

pub(crate) fn new_salt() -> u64 {
    getrandom::u64().expect("the kernel gives random bytes")
}
