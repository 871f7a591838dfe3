//! The store on a real disk, and under a seeded simulation of a bad one.

mod any_segment;
mod client;
mod damage;
mod fake_disk;
mod real_disk;
mod repair;
mod scheduler;
mod simulation;

use proptest::collection::vec;
use proptest::prelude::*;

proptest! {
    #[test]
    fn no_segment_makes_its_readers_panic(
        place: u8,
        // Most of it is a run of entries for the eight bodies that are there, so that it gets past the first byte.
        targets in vec((0..4u8, 0..9u8), 0..9),
        noise in vec(prop_oneof![0..4u8, any::<u8>()], 0..24),
        flip in proptest::option::of(any::<(prop::sample::Index, u8)>()),
    ) {
        let messages = targets.into_iter().flat_map(|(queue, seq)| [2, 4, 0, 0, 1, 0, queue, seq]);
        let entries: Vec<u8> = [1, 0xac, 0x20, 0].into_iter().chain(messages).collect();
        let changes = if place < 128 { Vec::new() } else { noise };
        let mut input = [vec![place, entries.len() as u8], entries, changes].concat();
        flip.into_iter().for_each(|(index, bits)| *index.get_mut(&mut input) ^= bits);
        any_segment::read(&input);
    }
}
