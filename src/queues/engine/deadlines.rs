//! Finds the ready messages whose own TTL has run out.
//!
//! It orders blocks of 1,024 consecutive sequence numbers by their earliest deadline. Only when
//! that has come does a block get a time for each of its pages of 64, and a page is looked into
//! when its own time has come. So a backlog costs a few bits a message, and one while nothing in it
//! is due. A deadline has a time by each clock (see [`Arrivals`]), so the blocks are ordered twice.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use super::arrivals::Arrivals;
use crate::base::pages::{BLOCK_PAGES, Bitmap, block_of, block_of_seq, locate, members, pages_of};
use crate::base::{Deadline, Now, Seq, SeqMap, SeqSet, SteadyTime, Timestamp};
use crate::message::Meta;

#[derive(Debug, Default)]
pub(super) struct Deadlines {
    /// The messages that are ready and have a TTL.
    members: SeqSet,
    /// By their number.
    blocks: BTreeMap<u64, Block>,
    schedule: Schedule,
}

#[derive(Debug)]
struct Block {
    member_count: usize,
    /// If there are `pages`, it is the earliest of those.
    check_at: CheckAt,
    pages: Option<Box<[CheckAt; BLOCK_PAGES]>>,
}

/// No member of a block or a page expires before this. It may be early, as when the member that set
/// it has left. It is a [`Deadline`] in half the memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct CheckAt {
    wall: Timestamp,
    steady: SteadyTime,
}

/// The numbers of the blocks, by their `check_at` on each clock.
#[derive(Debug, Default)]
struct Schedule {
    by_wall: BTreeSet<(Timestamp, u64)>,
    by_steady: BTreeSet<(SteadyTime, u64)>,
}

/// A time that has come, by one of the clocks.
#[derive(Clone, Copy)]
enum Due {
    Wall(Timestamp),
    Steady(SteadyTime),
}

/// The result of one step of the search for an expired message.
#[derive(Clone, Copy, Debug)]
pub(super) enum Search {
    Expired(Seq),
    /// A page was looked into too early, and has been rescheduled. Search again.
    Unfinished,
    NothingExpired,
}

impl Deadlines {
    /// Nothing expires before this.
    pub(super) fn next_check(&self) -> Deadline {
        Deadline {
            steady: self.schedule.by_steady.first().map(|&(time, _)| time),
            wall: self.schedule.by_wall.first().map(|&(time, _)| time),
        }
    }

    pub(super) fn insert(&mut self, seq: Seq, deadline: Deadline) {
        let deadline = CheckAt::from(deadline);
        let (page, _) = locate(seq);
        let number = block_of(page);
        let block = self.blocks.entry(number).or_insert(Block::EMPTY);
        block.member_count += usize::from(self.members.insert(seq));
        if let Some(pages) = &mut block.pages {
            let page_time = &mut pages[page as usize % BLOCK_PAGES];
            *page_time = page_time.or(deadline);
        }
        let sooner = block.check_at.or(deadline);
        self.schedule.reschedule(number, block, sooner);
    }

    /// Inserts some messages of one block, none of which expires before `earliest`.
    pub(super) fn insert_block(&mut self, block: u64, bitmap: &Bitmap, earliest: Deadline) {
        debug_assert!(!self.blocks.contains_key(&block));
        let old_len = self.members.len();
        self.members.insert_block(block, bitmap);
        let mut new = Block::EMPTY;
        new.member_count = self.members.len() - old_len;
        self.schedule.reschedule(block, &mut new, earliest.into());
        self.blocks.insert(block, new);
    }

    pub(super) fn remove(&mut self, seq: Seq) {
        if !self.members.remove(seq) {
            return;
        }
        let number = block_of_seq(seq);
        if let Entry::Occupied(mut block) = self.blocks.entry(number) {
            block.get_mut().member_count -= 1;
            if block.get().member_count == 0 {
                self.schedule
                    .reschedule(number, &mut block.remove(), CheckAt::NEVER);
            }
        }
    }

    /// Looks into one page for the message with the earliest deadline, if that has come.
    pub(super) fn search(&mut self, now: Now, metas: &SeqMap<Meta>, arrivals: &Arrivals) -> Search {
        let Some((number, due)) = self.schedule.first_due(now) else {
            return Search::NothingExpired;
        };
        let block = self
            .blocks
            .get_mut(&number)
            .expect("a scheduled block has members");
        let pages = block.pages.get_or_insert_with(|| {
            let mut times = Box::new([CheckAt::NEVER; BLOCK_PAGES]);
            for (time, page) in times.iter_mut().zip(pages_of(number)) {
                if self.members.bits(page) != 0 {
                    *time = block.check_at;
                }
            }
            times
        });
        let (page_time, page) = (pages.iter_mut().zip(pages_of(number)))
            .find(|(time, _)| time.is(due))
            .expect("a block's time is that of one of its pages");
        let mut earliest = CheckAt::NEVER;
        for seq in members(page, self.members.bits(page)) {
            let meta = metas.get(seq).expect("a ready message has an entry");
            let ttl = meta.ttl().expect("only a message with a TTL is a member");
            let deadline = CheckAt::from(arrivals.deadline(seq, meta, ttl));
            // Only a message with exactly the page's time is taken. One with a later deadline may
            // have expired too, but another page may hold an earlier one.
            if deadline.is(due) {
                return Search::Expired(seq);
            }
            earliest = earliest.or(deadline);
        }
        *page_time = earliest;
        let check_at = pages.iter().copied().fold(CheckAt::NEVER, CheckAt::or);
        self.schedule.reschedule(number, block, check_at);
        Search::Unfinished
    }

    #[cfg(test)]
    pub(super) fn heap_bytes(&self) -> usize {
        let entry_bytes = size_of::<(u64, Block)>() + 2 * size_of::<(Timestamp, u64)>();
        let pages = self
            .blocks
            .values()
            .filter_map(|block| block.pages.as_deref());
        let page_bytes: usize = pages.map(size_of_val).sum();
        self.members.heap_bytes() + 2 * entry_bytes * self.blocks.len() + page_bytes
    }
}

impl Block {
    const EMPTY: Self = Self {
        member_count: 0,
        check_at: CheckAt::NEVER,
        pages: None,
    };
}

impl CheckAt {
    const NEVER: Self = Self {
        wall: Timestamp(u64::MAX),
        steady: SteadyTime(u64::MAX),
    };

    fn or(self, other: Self) -> Self {
        Self {
            wall: self.wall.min(other.wall),
            steady: self.steady.min(other.steady),
        }
    }

    fn is(self, due: Due) -> bool {
        match due {
            Due::Wall(time) => self.wall == time,
            Due::Steady(time) => self.steady == time,
        }
    }
}

impl From<Deadline> for CheckAt {
    fn from(deadline: Deadline) -> Self {
        Self {
            wall: Self::NEVER.wall.or_sooner(deadline.wall),
            steady: Self::NEVER.steady.or_sooner(deadline.steady),
        }
    }
}

impl Schedule {
    /// A block whose time has come.
    fn first_due(&self, now: Now) -> Option<(u64, Due)> {
        if let Some(&(time, number)) = self.by_wall.first()
            && time <= now.wall
        {
            return Some((number, Due::Wall(time)));
        }
        let &(time, number) = self.by_steady.first()?;
        (time <= now.steady).then_some((number, Due::Steady(time)))
    }

    fn reschedule(&mut self, number: u64, block: &mut Block, new: CheckAt) {
        let old = std::mem::replace(&mut block.check_at, new);
        if old.wall != new.wall {
            self.by_wall.remove(&(old.wall, number));
            if new != CheckAt::NEVER {
                self.by_wall.insert((new.wall, number));
            }
        }
        if old.steady != new.steady {
            self.by_steady.remove(&(old.steady, number));
            if new != CheckAt::NEVER {
                self.by_steady.insert((new.steady, number));
            }
        }
    }
}
