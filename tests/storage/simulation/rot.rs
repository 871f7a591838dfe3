//! Damages a fake disk in the ways that a log must survive.
//!
//! It spares the last commit of a file, which cannot be told from a torn tail, and it damages at
//! most one frame of a segment, so that the other copy of its index records stays whole.

use std::collections::BTreeSet;

use fastrand::Rng;
use lepus::storage::format::frame::{BLOCK_BYTES, HEADER_BYTES, Header, Kind};
use lepus::storage::format::index_records::EntryReader;
use lepus::storage::format::segment::slot_of;

use crate::fake_disk::Device;

#[derive(Default)]
pub struct Rot {
    /// The sequence numbers of the messages of which some copy has been damaged.
    pub seqs: BTreeSet<u64>,
    salts_of_damaged_segments: BTreeSet<u64>,
}

impl Rot {
    /// Picks a frame, and damages one of its bodies or one bit of its header or index records.
    pub fn damage_one_frame(&mut self, device: &mut Device, random: &mut Rng) {
        let mut names: Vec<_> = device.files().into_iter().map(|(name, _)| name).collect();
        names.retain(|name| slot_of(name).is_some());
        let Some(name) = random.choice(names) else {
            return;
        };
        let file = device.contents(&name).to_vec();
        let Some(header) = random.choice(synced_frames(&file)) else {
            return;
        };
        let offset = header.offset as usize;
        let Some(records) = header.index_records(&file[offset..]) else {
            return;
        };
        let mut bodies = Vec::new();
        let mut reader = EntryReader::new(records.entries);
        while let (Kind::Commit, Ok(Some(message))) = (header.kind, reader.next_message()) {
            bodies.push((message.record(), message.targets[0].seq.0));
        }
        let records_start = bodies
            .last()
            .map_or(offset + HEADER_BYTES, |(record, _)| record.end);

        if let Some((record, seq)) = random.choice(bodies).filter(|_| random.u8(..3) > 0) {
            self.seqs.insert(seq);
            let block = record.start.next_multiple_of(BLOCK_BYTES);
            if block + BLOCK_BYTES <= record.end {
                device.spoil_block(&name, block);
            } else {
                device.flip_bit(&name, random.usize(record), random.u8(..8));
            }
        } else if self.salts_of_damaged_segments.insert(header.salt) {
            let records_bytes = records.entries.len() + records.changes.len();
            let position = if random.bool() || records_bytes == 0 {
                offset + random.usize(..HEADER_BYTES)
            } else {
                records_start + random.usize(..records_bytes)
            };
            device.flip_bit(&name, position, random.u8(..8));
        }
    }
}

/// The frames of a file's latest use, without its commit marker and any commit that no frame
/// follows.
fn synced_frames(file: &[u8]) -> Vec<Header> {
    let Some(Header { salt, .. }) = Header::parse(file, 0) else {
        return Vec::new();
    };
    let mut frames: Vec<_> = (0..file.len())
        .step_by(BLOCK_BYTES)
        .filter_map(|offset| Header::at(file, offset, salt))
        .collect();
    frames.pop_if(|last| last.kind == Kind::Commit);
    frames.retain(|frame| frame.kind != Kind::CommitMarker);
    frames
}
