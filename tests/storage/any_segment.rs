//! Gives any bytes to everything that reads a segment. The fuzzer and a property test both call this.

use futures_lite::future::pending;
use lepus::runtime::disk::Disk;
use lepus::storage::format::frame::{BLOCK_BYTES, Frame, Kind, Notes};
use lepus::storage::format::segment::{Index, Start, file_name};
use lepus::storage::repair::DamagedSegment;
use lepus::storage::{Options, Store};

use crate::fake_disk::FakeDisk;
use crate::scheduler::{self, stillness};

const FILE_BYTES: usize = 64 << 10;

/// Checksums would stop nearly any input at the door, so most of it becomes the notes of frames that pass them.
///
/// The first byte says where it goes, and the second where entries end and changes begin.
pub fn read(input: &[u8]) {
    let [place, split, rest @ ..] = &input[..input.len().min(2 * BLOCK_BYTES)] else {
        return;
    };
    let (entries, changes) = rest.split_at(rest.len().min(usize::from(*split)));
    let (old, new) = (
        Start::new(1, 0, [].into_iter()),
        Start::new(2, 2 * BLOCK_BYTES, [0].into_iter()),
    );
    let (mut index, mut notes) = (Index::default(), Notes::default());
    match place % 3 {
        0 => index.extend(Notes { entries, changes }),
        1 => notes = Notes { entries, changes },
        _ => {}
    }
    let mut frame = Frame::new(old.salt, BLOCK_BYTES as u64);
    (0..8).for_each(|_| frame.push_body(b"body"));
    let (index_offset, seal) = index.to_frames(old.salt, old.number, new.previous_end, FILE_BYTES);
    let mut files = [
        [
            old.to_frame(),
            frame.finish(Kind::Commit, Notes::default()).to_vec(),
            vec![0; index_offset - new.previous_end],
            seal,
        ]
        .concat(),
        [
            new.to_frame(),
            Frame::new(new.salt, BLOCK_BYTES as u64)
                .finish(Kind::Commit, notes)
                .to_vec(),
        ]
        .concat(),
    ];
    files[1].extend(vec![0; FILE_BYTES - files[1].len()]);
    if place % 3 == 2 {
        let raw = files[usize::from(split & 1)]
            .iter_mut()
            .skip(usize::from(place / 3 % 16) * BLOCK_BYTES);
        raw.zip(rest).for_each(|(byte, noise)| *byte ^= noise);
    }
    files.iter().for_each(|file| drop(DamagedSegment::of(file)));
    open_and_drain(files);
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
        let messages = || {
            recovered
                .iter()
                .flat_map(|(&queue, it)| it.messages.iter().map(move |(seq, _)| (queue, seq)))
        };
        for (queue, seq) in messages() {
            store.read(queue, seq, |body| assert_eq!(body, b"body"));
            store.prefetch(queue, [seq].into_iter());
        }
        stillness().await;
        messages().for_each(|(queue, seq)| store.remove(queue, seq));
        store.close();
        pending().await
    };
    scheduler::run(&disk, store.run(), drain);
}
