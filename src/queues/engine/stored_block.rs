//! Sums up a block of stored messages from its columns, so that a restart indexes a backlog without
//! a look at each message.

use std::time::Duration;

use super::rules::Rules;
use crate::base::pages::{BLOCK_PAGES, Bitmap, members};
use crate::base::{BlockView, Numbers, Seq, Timestamp};
use crate::message::{DeliveryState, Meta};

/// What the index needs to know of a block whose messages are all ready.
pub(super) struct StoredBlock {
    pub(super) number: u64,
    pub(super) first: (Seq, Meta),
    /// Enqueue times rise from the first message's to this.
    pub(super) last_enqueued_at: Timestamp,
    pub(super) count: u64,
    pub(super) body_bytes: u64,
    /// The messages of each level that has any.
    pub(super) levels: Vec<(u8, Bitmap)>,
    /// The messages that have a TTL of their own, and the shortest of those.
    pub(super) own_ttls: Option<(Bitmap, Duration)>,
}

impl StoredBlock {
    /// Returns `None` if an enqueue time goes back, or the block has a key record. `buffer` is only to spare allocations.
    pub(super) fn read(
        block: BlockView<Meta>,
        rules: Rules,
        buffer: &mut Vec<u64>,
    ) -> Option<Self> {
        let last_enqueued_at = match block.column(Meta::TIME_COLUMN, buffer) {
            Numbers::Equal(time) => time,
            Numbers::Each(times) if times.is_sorted() => *times.last()?,
            Numbers::Each(_) => return None,
        };
        let is_message = |number| !Meta::from_column(Meta::PRIORITY_COLUMN, number).is_key_record();
        if !block.column(Meta::PRIORITY_COLUMN, buffer).all(is_message) {
            return None;
        }
        let bitmap = block.bitmap();
        let count = bitmap.iter().map(|bits| u64::from(bits.count_ones())).sum();
        let body_bytes = match block.column(Meta::BODY_BYTES_COLUMN, buffer) {
            Numbers::Equal(bytes) => bytes * count,
            Numbers::Each(sizes) => sizes.iter().sum(),
        };
        Some(Self {
            number: block.number(),
            first: block.entries().next()?,
            last_enqueued_at: Timestamp(last_enqueued_at),
            count,
            body_bytes,
            levels: split_by_level(&bitmap, block.column(Meta::PRIORITY_COLUMN, buffer), rules),
            own_ttls: own_ttls(&bitmap, block.column(Meta::TTL_COLUMN, buffer), rules),
        })
    }
}

/// Whether none of these states makes its message dead or delayed.
pub(super) fn are_all_ready(
    states: BlockView<DeliveryState>,
    now: Timestamp,
    buffer: &mut Vec<u64>,
) -> bool {
    let deaths = states.column(DeliveryState::DEATH_COLUMN, buffer);
    deaths.all(|death| death == 0)
        && states
            .column(DeliveryState::NOT_BEFORE_COLUMN, buffer)
            .all(|not_before| not_before <= now.0)
}

fn split_by_level(bitmap: &Bitmap, priorities: Numbers, rules: Rules) -> Vec<(u8, Bitmap)> {
    let numbers = match priorities {
        Numbers::Equal(number) => return vec![(rules.level_of_column(number), *bitmap)],
        Numbers::Each(numbers) => numbers,
    };
    let mut by_level = vec![[0; BLOCK_PAGES]; usize::from(rules.max_priority) + 1];
    for_each_bit(bitmap, numbers, |page, bit, number| {
        by_level[usize::from(rules.level_of_column(number))][page] |= bit;
    });
    let levels = (0..=u8::MAX).zip(by_level);
    levels
        .filter(|(_, bitmap)| *bitmap != [0; BLOCK_PAGES])
        .collect()
}

fn own_ttls(bitmap: &Bitmap, ttls: Numbers, rules: Rules) -> Option<(Bitmap, Duration)> {
    let numbers = match ttls {
        Numbers::Equal(number) => return Some((*bitmap, rules.own_ttl_of_column(number)?)),
        Numbers::Each(numbers) => numbers,
    };
    // The column rises with the TTL, and has 0 for none.
    let lowest = numbers
        .iter()
        .copied()
        .filter(|&number| number != 0)
        .min()?;
    let shortest = rules.own_ttl_of_column(lowest)?;
    let mut with_ttl = [0; BLOCK_PAGES];
    for_each_bit(bitmap, numbers, |page, bit, number| {
        with_ttl[page] |= bit * u64::from(number != 0);
    });
    Some((with_ttl, shortest))
}

/// Shows each of `numbers` with its place in `bitmap`: the index of its page, and its bit there.
#[inline(always)]
fn for_each_bit(bitmap: &Bitmap, numbers: &[u64], mut visit: impl FnMut(usize, u64, u64)) {
    let mut numbers = numbers.iter();
    for (page, &bits) in bitmap.iter().enumerate() {
        for (Seq(offset), &number) in members(0, bits).zip(&mut numbers) {
            visit(page, 1 << offset, number);
        }
    }
}
