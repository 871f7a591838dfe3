//! The bytes of the journal: a start frame, commits, and a commit marker. It does no I/O.
//!
//! The start holds the journal's length when it was last written whole. A commit holds records,
//! each with its length before it.

use std::ops::ControlFlow;

use bytes::{Buf, BufMut};

use crate::storage::format::Corruption;
use crate::storage::format::correction::{correct_commits, correct_start};
use crate::storage::format::frame::{self, BLOCK_BYTES, Frame, Header, Kind};

/// The length before each record.
const LENGTH_BYTES: usize = 4;
/// A rewrite makes small commits, so that a bad block costs few records.
const MAX_REWRITTEN_COMMIT_BYTES: usize = 4 * BLOCK_BYTES;

/// All that can be read from a journal's bytes.
#[derive(Default)]
pub(in crate::storage) struct Contents {
    /// The records of the commits that are whole, oldest first.
    pub(crate) records: Vec<Vec<u8>>,
    /// Everything that is wrong with what had been synced.
    pub(crate) damage: Vec<Corruption>,
    pub(super) salt: u64,
    /// Where the next commit goes.
    pub(super) end: usize,
    /// Where the commits ended when the journal was last written whole.
    pub(super) rewritten_bytes: usize,
    /// Whether part of a commit that was never synced is at `end`.
    pub(super) is_torn: bool,
}

impl Contents {
    pub(crate) fn missing() -> Self {
        Self {
            damage: vec![Corruption::MISSING_FILE],
            ..Self::default()
        }
    }

    pub(crate) fn read(file: &[u8]) -> Self {
        let first_header = Header::first_in(file);
        let mut contents = Self {
            salt: first_header.map_or(0, |header| header.salt),
            end: BLOCK_BYTES,
            ..Self::default()
        };
        match first_header.and_then(|header| read_start(file, header)) {
            Some(rewritten_bytes) => contents.rewritten_bytes = rewritten_bytes.min(file.len()),
            None => contents.damage.push(Corruption::BAD_START),
        }
        while contents.read_commit(file).is_continue() {}
        contents
    }

    /// Reads the frame at `self.end`, and moves past it if there may be more to read.
    fn read_commit(&mut self, file: &[u8]) -> ControlFlow<()> {
        let header = Header::at(file, self.end, self.salt);
        let frame_bytes = header.map_or(BLOCK_BYTES, |header| header.frame_bytes());
        if self.end + frame_bytes > file.len() {
            self.damage.push(Corruption::cut_short(file.len()));
            return ControlFlow::Break(());
        }
        if header.is_some_and(|header| header.kind == Kind::CommitMarker) {
            return ControlFlow::Break(());
        }
        if let Some(header) = header
            && let Some(sections) = header.index_records(&file[self.end..])
            && let Some(records) = split_records(sections.changes)
        {
            self.records.extend(records);
            self.end += frame_bytes;
            return ControlFlow::Continue(());
        }

        // A later frame proves that this one was synced, and so does being part of a rewrite.
        let later_frame = Header::after(file, self.end, self.salt);
        if later_frame.is_some() || self.end < self.rewritten_bytes {
            self.damage.push(Corruption::bad_commit(self.end));
        }
        let Some(later_frame) = later_frame else {
            self.is_torn = file[self.end..].iter().any(|&byte| byte != 0);
            return ControlFlow::Break(());
        };
        self.end = later_frame.offset as usize;
        ControlFlow::Continue(())
    }
}

/// A whole journal. Its last block is the commit marker.
pub(super) fn encode(salt: u64, records: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    // The first block is left for the start, which needs the length.
    let mut bytes = vec![0; BLOCK_BYTES];
    let mut payload = Vec::new();
    let mut records = records.into_iter().peekable();
    while let Some(record) = records.next() {
        put_record(&mut payload, record.as_ref());
        let next_record_fits = records.peek().is_some_and(|next| {
            let payload_bytes = payload.len() + LENGTH_BYTES + next.as_ref().len();
            frame::padded(payload_bytes) <= MAX_REWRITTEN_COMMIT_BYTES
        });
        if !next_record_fits {
            let offset = bytes.len() as u64;
            bytes.extend(Frame::plain(Kind::Commit, salt, offset, &payload));
            payload.clear();
        }
    }
    let end = bytes.len();
    bytes.extend(Frame::commit_marker(salt, end));
    let start = Frame::plain(Kind::Start, salt, 0, &(end as u64).to_le_bytes());
    bytes[..BLOCK_BYTES].copy_from_slice(&start);
    bytes
}

/// Appends a record to a commit's payload.
pub(super) fn put_record(payload: &mut Vec<u8>, record: &[u8]) {
    payload.put_u32_le(record.len().try_into().expect("a record is under 4 GiB"));
    payload.put_slice(record);
}

/// Returns the offset of the first frame that it corrected.
pub(super) fn correct_flipped_bits(file: &mut [u8]) -> Option<usize> {
    let corrected_start = correct_start(file);
    let salt = Header::parse(file, 0)?.salt;
    let corrected_commits = correct_commits(file, salt, BLOCK_BYTES);
    if corrected_start {
        Some(0)
    } else {
        corrected_commits.first().copied()
    }
}

/// The length that the start frame holds, if `header` is that of an intact start.
fn read_start(file: &[u8], header: Header) -> Option<usize> {
    if header.kind != Kind::Start {
        return None;
    }
    let mut payload = header.index_records(file)?.changes;
    Some(payload.try_get_u64_le().ok()? as usize)
}

fn split_records(mut payload: &[u8]) -> Option<Vec<Vec<u8>>> {
    let mut records = Vec::new();
    while !payload.is_empty() {
        let record_bytes = payload.try_get_u32_le().ok()?;
        records.push(payload.split_off(..record_bytes as usize)?.to_vec());
    }
    Some(records)
}
