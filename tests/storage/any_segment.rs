//! Gives any bytes to everything that reads a segment. The fuzzer and a property test both call
//! this.

use futures_lite::future::pending;
use lepus::runtime::disk::Disk;
use lepus::storage::format::frame::{BLOCK_BYTES, Frame, IndexRecords, Kind};
use lepus::storage::format::segment::{Index, Start, file_name};
use lepus::storage::repair::DamagedSegment;
use lepus::storage::{Options, Store};

use crate::fake_disk::FakeDisk;
use crate::scheduler::{self, until_idle};

const FILE_BYTES: usize = 64 << 10;

/// Builds a log of a sealed segment and a head, puts `input` into it, and reads it.
///
/// Checksums would reject nearly any raw input, so most inputs become the index records of frames
/// with valid checksums. The first byte says where the input goes, and the second where its entries
/// end and its changes begin.
pub fn read(input: &[u8]) {
    let [place, split, rest @ ..] = &input[..input.len().min(2 * BLOCK_BYTES)] else {
        return;
    };
    let (entries, changes) = rest.split_at(rest.len().min(usize::from(*split)));
    let records = IndexRecords { entries, changes };
    let files = match place % 3 {
        0 => build_log(records, IndexRecords::default()),
        1 => build_log(IndexRecords::default(), records),
        _ => {
            let mut files = build_log(IndexRecords::default(), IndexRecords::default());
            let file = &mut files[usize::from(split & 1)];
            let offset = usize::from(place / 3 % 16) * BLOCK_BYTES;
            for (byte, noise) in file[offset..].iter_mut().zip(rest) {
                *byte ^= noise;
            }
            files
        }
    };
    for file in &files {
        DamagedSegment::read(file);
    }
    open_and_drain(files);
}

/// A sealed segment with eight bodies and the index `in_index`, and a head with one commit of
/// `in_head`.
fn build_log(in_index: IndexRecords, in_head: IndexRecords) -> [Vec<u8>; 2] {
    let commits_end = 2 * BLOCK_BYTES;
    let start = Start::new(1, 0, [].into_iter());
    let mut commit = Frame::new(start.salt, BLOCK_BYTES as u64);
    for _ in 0..8 {
        commit.push_body(b"body");
    }
    let mut index = Index::default();
    index.extend(in_index);
    let seal = index.to_frames(start.salt, start.number, commits_end, FILE_BYTES);
    let mut sealed = start.to_frame();
    sealed.extend_from_slice(&commit.finish(Kind::Commit, IndexRecords::default()));
    sealed.resize(seal.offset, 0);
    sealed.extend(seal.bytes);

    let start = Start::new(2, commits_end, [0].into_iter());
    let commit = Frame::new(start.salt, BLOCK_BYTES as u64);
    let mut head = start.to_frame();
    head.extend_from_slice(&commit.finish(Kind::Commit, in_head));
    head.resize(FILE_BYTES, 0);
    [sealed, head]
}

fn open_and_drain(files: [Vec<u8>; 2]) {
    let disk = FakeDisk::new(0);
    let options = Options {
        min_file_bytes: FILE_BYTES,
        segment_bytes: 2 * FILE_BYTES,
        ..Options::default()
    };
    let open = async {
        for (slot, bytes) in (0..).zip(files) {
            let file = disk.create(&file_name(slot)).await.unwrap();
            disk.allocate(&file, FILE_BYTES as u64).await.unwrap();
            disk.sync(&file).await.unwrap();
            disk.write_synced(&file, 0, &bytes).await.unwrap();
        }
        Store::open(disk.clone(), options, |_| true).await
    };
    let Some(Ok((store, recovered))) = scheduler::run(&disk, open, pending()) else {
        return;
    };
    let drain = async {
        let mut messages = Vec::new();
        for (&queue, recovered) in &recovered {
            messages.extend(recovered.messages.iter().map(|(seq, _)| (queue, seq)));
        }
        for &(queue, seq) in &messages {
            store.read(queue, seq, |body| assert_eq!(body, b"body"));
            store.prefetch(queue, [seq].into_iter());
        }
        until_idle().await;
        for (queue, seq) in messages {
            store.remove(queue, seq);
        }
        store.close();
        pending().await
    };
    scheduler::run(&disk, store.run(), drain);
}
