//! The store on a real disk, and under a seeded simulation of a bad one.

mod any_segment;
mod backlog;
mod client;
mod damage;
mod fake_disk;
mod real_disk;
mod repair;
mod scheduler;
mod simulation;

use proptest::collection::vec;
use proptest::prelude::*;

/// One base record: the first body is at offset 4140, and the first entry is number 0.
const BASE_RECORD: [u8; 4] = [1, 0xac, 0x20, 0];

/// A message record for a body of 4 bytes with one durable target.
fn message_record(queue_delta: u8, seq_delta: u8) -> [u8; 8] {
    [2, 4, 0, 0, 1, 0, queue_delta, seq_delta]
}

/// A run record for two bodies of 4 bytes with one durable target. Its second column has excesses.
fn run_record(queue_delta: u8, seq_delta: u8) -> Vec<u8> {
    let columns = [&[0, 0][..], &[0, 1, 50, 0, 1], &[0, 0], &[8, 0]].concat();
    [&[3, 2][..], &columns, &[1, 0, queue_delta, seq_delta]].concat()
}

proptest! {
    /// Most of the input is valid entries for the eight bodies that are there, so that the readers
    /// get past the first byte.
    #[test]
    fn no_segment_makes_its_readers_panic(
        place: u8,
        targets in vec((0..4u8, 0..9u8), 0..9),
        run in proptest::option::of((0..4u8, 0..9u8)),
        noise in vec(prop_oneof![0..5u8, any::<u8>()], 0..24),
        flip in proptest::option::of(any::<(prop::sample::Index, u8)>()),
    ) {
        let mut entries = BASE_RECORD.to_vec();
        if let Some((queue, seq)) = run {
            entries.extend(run_record(queue, seq));
        }
        for (queue, seq) in targets {
            entries.extend(message_record(queue, seq));
        }
        let changes = if place < 128 { Vec::new() } else { noise };
        let mut input = [vec![place, entries.len() as u8], entries, changes].concat();
        if let Some((index, bits)) = flip {
            *index.get_mut(&mut input) ^= bits;
        }
        any_segment::read(&input);
    }
}
