use std::collections::BTreeMap;

use fastrand::Rng;

use super::*;
use crate::base::pages::MIN_SPAN;

type Value = [u64; 2];

impl Columnar for Value {
    type Columns = Self;

    fn to_columns(self) -> Self {
        self
    }

    fn from_columns(columns: Self) -> Self {
        columns
    }
}

/// Makes a column in one of the shapes that the encodings are for, or in none of them.
fn random_column(rng: &mut Rng) -> impl FnMut() -> u64 + use<> {
    let mut rng = rng.fork();
    let shape = rng.u8(..7);
    let mut number = rng.u64(..) >> rng.u32(..64);
    let scale = u64::MAX >> rng.u32(..64);
    move || {
        let step = match shape {
            0 => 0,
            1 => scale,
            2 => u64::from(rng.u8(..100) == 0) * rng.u64(..=scale),
            3 => rng.u64(..=scale),
            4 => 1 + u64::from(rng.u8(..20) == 0) * (scale / 2),
            5 => return number.wrapping_add(rng.u64(..5).wrapping_mul(scale)),
            _ => return number.wrapping_add(rng.u64(..=scale)),
        };
        number = number.wrapping_add(step);
        number
    }
}

/// Mostly within a few blocks, and sometimes far from them.
fn random_range(rng: &mut Rng) -> Range<u64> {
    let far = u64::from(rng.u8(..8) == 0) * rng.u64(..6) * MIN_SPAN / 3 * BLOCK_LEN as u64;
    let start = far + rng.u64(..6 * BLOCK_LEN as u64);
    let longest = [3, 200, 3 * BLOCK_LEN as u64][rng.usize(..3)];
    start..start + rng.u64(..longest)
}

fn assert_agrees(map: &SeqMap<Value>, plain: &BTreeMap<Seq, Value>, from: Seq, count: usize) {
    let copied = |(&seq, &value): (&Seq, &Value)| (seq, value);
    assert_eq!((map.len(), map.is_empty()), (plain.len(), plain.is_empty()));
    assert_eq!(map.first(), plain.first_key_value().map(copied));
    assert_eq!(map.get(from), plain.get(&from).copied());
    assert_eq!(map.contains(from), plain.contains_key(&from));
    let expected = plain.range(from..).map(copied);
    assert!(map.iter_from(from).take(count).eq(expected.take(count)));

    let blocks = map
        .block_views()
        .skip_while(|block| block.number() < block_of_seq(from));
    for block in blocks.take(count.div_ceil(BLOCK_LEN)) {
        let start = block.number() * BLOCK_LEN as u64;
        let entries = plain.range(Seq(start)..Seq(start + BLOCK_LEN as u64));
        let expected: Vec<u64> = entries.clone().map(|(_, value)| value[1]).collect();
        match block.column(1, &mut Vec::new()) {
            Numbers::Equal(number) => assert!(expected.iter().all(|&other| other == number)),
            Numbers::Each(numbers) => assert_eq!(numbers, expected),
        }
        let odd = pages_of(block.number()).flat_map(|page| {
            members(
                page,
                map.select(page, u64::MAX, 1, |number| number % 2 == 1),
            )
        });
        assert!(
            odd.eq(entries
                .filter(|(_, value)| value[1] % 2 == 1)
                .map(|(&seq, _)| seq))
        );
    }
}

#[test]
fn agrees_with_a_plain_map() {
    for seed in 0..24 {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let mut map = SeqMap::default();
        let mut plain = BTreeMap::new();
        for step in 0..90 {
            let range = random_range(&mut rng);
            let seqs = Seq(range.start)..Seq(range.end);
            let mut columns = [random_column(&mut rng), random_column(&mut rng)];
            let mut next_value = || [columns[0](), columns[1]()];
            let percent = [3, 50, 97, 100][rng.usize(..4)];
            let mut some: Vec<Seq> = range.filter(|_| rng.u8(..100) < percent).map(Seq).collect();
            if rng.u8(..4) == 0 {
                rng.shuffle(&mut some);
            }
            // The first steps mostly insert, and the rest mostly remove.
            let inserts = (rng.u8(..4) > 0) == (step < 45);
            match (inserts, rng.bool()) {
                (true, true) => map.insert_range(seqs.clone(), |seq| {
                    let value = next_value();
                    plain.insert(seq, value);
                    value
                }),
                (true, false) => {
                    for seq in some {
                        let value = next_value();
                        assert_eq!(map.insert(seq, value), plain.insert(seq, value));
                    }
                }
                (false, true) => {
                    let mut removed = Vec::new();
                    map.remove_range(seqs.clone(), |seq, value| removed.push((seq, value)));
                    let expected = plain.extract_if(seqs.clone(), |_, _| true);
                    assert_eq!(removed, expected.collect::<Vec<_>>());
                }
                (false, false) => {
                    for seq in some {
                        assert_eq!(map.remove(seq), plain.remove(&seq));
                    }
                }
            }
            assert_agrees(&map, &plain, seqs.start, 300);
        }
        assert_agrees(&map, &plain, Seq(0), usize::MAX);
        map.remove_range(Seq(0)..Seq(u64::MAX), |seq, value| {
            assert_eq!(plain.pop_first(), Some((seq, value)));
        });
        assert!(map.is_empty() && plain.is_empty());
    }
}

#[test]
fn builder_agrees_with_a_plain_map() {
    for seed in 0..40 {
        println!("seed {seed}");
        let mut rng = Rng::with_seed(seed);
        let mut builder = SeqMapBuilder::default();
        let mut plain = BTreeMap::new();
        let longest = [4, 40, 400, 4000][rng.usize(..4)];
        let mut step = [0, 1];
        let mut seq = rng.u64(..2000);
        while plain.len() < 5000 {
            let count = rng.usize(..longest);
            let first = [rng.u64(..3), rng.u64(..)];
            let run = block::Run { first, step, count };
            let entries = (0..count).map(|index| (Seq(seq + index as u64), run.value(index)));
            plain.extend(entries.clone());
            // One surprise in about 2,000 entries leaves some blocks without any.
            let surprise = rng.usize(..12_000 / longest);
            if surprise == 0 {
                let values: Vec<_> = entries.map(|(_, value)| value).collect();
                builder.push_slice(Seq(seq), &values);
            } else {
                builder.push_run(Seq(seq), count, first, step);
            }
            seq += count as u64 + u64::from(surprise == 1) * rng.u64(..100);
            if surprise == 2 {
                step = [rng.u64(..2), rng.u64(..)];
            }
        }
        assert_agrees(&builder.finish().unwrap(), &plain, Seq(0), usize::MAX);
    }
}

#[test]
fn builder_takes_slices_with_stretches_of_any_length() {
    for stretch_len in [1, 5, 40, 3000] {
        let values: Vec<_> = (0..5000).map(|index| [index / stretch_len, 7]).collect();
        let mut builder = SeqMapBuilder::default();
        for (seq, slice) in (100..).step_by(300).zip(values.chunks(300)) {
            builder.push_slice(Seq(seq), slice);
        }
        let plain = (100..).map(Seq).zip(values).collect();
        assert_agrees(&builder.finish().unwrap(), &plain, Seq(0), usize::MAX);
    }
}

#[test]
fn builder_reports_a_number_that_it_is_given_twice() {
    for (first, count) in [(5, 1), (1024, 1024), (4095, 3)] {
        for is_repeat_first in [false, true] {
            let mut runs = [(0, 4096), (first, count)];
            runs.rotate_left(is_repeat_first.into());
            let mut builder = SeqMapBuilder::default();
            for (first, count) in runs {
                builder.push_run(Seq(first), count, [0, 0], [0, 0]);
            }
            assert_eq!(builder.finish().err(), Some(DuplicateSeq));
        }
    }
}

const DEEP_LEN: u64 = 200_000;

fn deep_map(mut value_of: impl FnMut(u64) -> Value) -> SeqMap<Value> {
    let mut map = SeqMap::default();
    for seq in 1..=DEEP_LEN {
        map.insert(Seq(seq), value_of(seq));
    }
    map
}

fn assert_bits_each(map: &SeqMap<Value>, most: f64) {
    let bits = map.heap_bytes() as f64 * 8.0 / DEEP_LEN as f64;
    assert!(bits <= most, "{bits} bits an entry");
}

#[test]
fn deep_map_costs_little_more_than_the_information_in_it() {
    let mut rng = Rng::with_seed(1);
    let batched_time = |seq| (1 << 40) + seq / 700;
    assert_bits_each(&deep_map(|seq| [batched_time(seq), 100]), 2.0);
    assert_bits_each(&deep_map(|seq| [seq * 37, seq * 7 / 3]), 3.5);
    assert_bits_each(
        &deep_map(|seq| [batched_time(seq), rng.u64(16..=256)]),
        10.5,
    );
    let ttls = [1_000, 60_000, 86_400_000];
    assert_bits_each(&deep_map(|_| [0, ttls[rng.usize(..3)]]), 4.5);
}

#[test]
fn block_that_is_rewritten_between_appends_is_not_packed_each_time() {
    let mut map = deep_map(|seq| [seq, 0]);
    let first = 100 * BLOCK_LEN as u64;
    for index in 0..BLOCK_LEN as u64 {
        map.insert(Seq(first + index), [index, 1]);
        map.insert(Seq(DEEP_LEN + 1 + index), [index, 0]);
        assert!(map.loose.get(Seq(first)).is_some());
    }
}

#[test]
fn rewritten_entries_are_packed_again() {
    let mut map = deep_map(|seq| [seq, 0]);
    for seq in 1..=DEEP_LEN {
        map.insert(Seq(seq), [seq, 1]);
    }
    assert_bits_each(&map, 2.5);
}

#[test]
fn few_old_entries_do_not_keep_the_memory_of_their_neighbours() {
    let mut rng = Rng::with_seed(1);
    let mut map = deep_map(|_| [rng.u64(..), rng.u64(..)]);
    for seq in (1..=DEEP_LEN).filter(|seq| seq % 1000 != 1) {
        map.remove(Seq(seq));
    }
    assert_bits_each(&map, 3.0);
}

#[test]
fn entries_are_packed_only_once_they_stop_leaving() {
    let mut map = SeqMap::default();
    for seq in 0..30_000 {
        map.insert(Seq(seq + 5000), [seq, 0]);
        map.remove(Seq(seq));
        assert!(seq < 15_000 || map.packed.is_none());
    }
    for seq in 30_000..DEEP_LEN {
        map.insert(Seq(seq + 5000), [seq, 0]);
    }
    assert_bits_each(&map, 2.5);
}
