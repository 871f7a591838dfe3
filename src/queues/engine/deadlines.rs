//! Finds the ready messages whose own TTL has run out.
//!
//! It groups messages into pages of 64 consecutive sequence numbers, orders the pages by their
//! earliest deadline, and looks into a page only when that has come. So it stays small enough for
//! the CPU's cache at any depth of queue. A deadline has a time by each clock (see [`Arrivals`]),
//! so the pages are ordered twice.

use std::collections::{BTreeMap, BTreeSet};

use super::arrivals::Arrivals;
use crate::base::pages::{locate, members};
use crate::base::{Deadline, Now, Seq, SeqMap, SteadyTime, Timestamp};
use crate::message::Meta;

#[derive(Debug, Default)]
pub(super) struct Deadlines {
    /// By their number.
    pages: BTreeMap<u64, Page>,
    schedule: Schedule,
}

#[derive(Debug, Default)]
struct Page {
    /// A bit for each of the page's messages that is ready and has a TTL.
    members: u64,
    /// No member expires before this. It is early if the member that set it has left.
    check_at: Deadline,
}

/// The numbers of the pages, by their `check_at` on each clock.
#[derive(Debug, Default)]
struct Schedule {
    by_wall: BTreeSet<(Timestamp, u64)>,
    by_steady: BTreeSet<(SteadyTime, u64)>,
}

/// The result of one step of the search for an expired message.
#[derive(Clone, Copy, Debug)]
pub(super) enum Search {
    Expired(Seq),
    /// A page was due only because of a message that has left, and has been rescheduled. Search
    /// again.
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
        let (page_number, bit) = locate(seq);
        let page = self.pages.entry(page_number).or_default();
        page.members |= bit;
        let sooner = page.check_at.or(deadline);
        self.schedule.reschedule(page_number, page, sooner);
    }

    pub(super) fn remove(&mut self, seq: Seq) {
        let (page_number, bit) = locate(seq);
        let Some(page) = self.pages.get_mut(&page_number) else {
            return;
        };
        page.members &= !bit;
        if page.members == 0 {
            self.schedule.reschedule(page_number, page, Deadline::NEVER);
            self.pages.remove(&page_number);
        }
    }

    /// Looks into one page for the message with the earliest deadline, if that has come.
    pub(super) fn search(&mut self, now: Now, metas: &SeqMap<Meta>, arrivals: &Arrivals) -> Search {
        let Some((page_number, due)) = self.schedule.first_due(now) else {
            return Search::NothingExpired;
        };
        let page = self
            .pages
            .get_mut(&page_number)
            .expect("a scheduled page has members");
        let mut earliest = Deadline::NEVER;
        for seq in members(page_number, page.members) {
            let meta = metas.get(seq).expect("a ready message has an entry");
            let ttl = meta.ttl().expect("only a message with a TTL is a member");
            let deadline = arrivals.deadline(seq, meta, ttl);
            // Only a message with exactly the page's time is taken. One with a later deadline may
            // have expired too, but another page may hold an earlier one.
            if deadline.wall == due.wall || deadline.steady == due.steady {
                return Search::Expired(seq);
            }
            earliest = earliest.or(deadline);
        }
        self.schedule.reschedule(page_number, page, earliest);
        Search::Unfinished
    }
}

impl Schedule {
    /// A page whose time has come. The deadline has only the time of the clock by which it is due.
    fn first_due(&self, now: Now) -> Option<(u64, Deadline)> {
        if let Some(&(time, page_number)) = self.by_wall.first()
            && time <= now.wall
        {
            return Some((page_number, Deadline::wall(Some(time))));
        }
        let &(time, page_number) = self.by_steady.first()?;
        (time <= now.steady).then(|| (page_number, Deadline::steady(Some(time))))
    }

    fn reschedule(&mut self, page_number: u64, page: &mut Page, check_at: Deadline) {
        let old = std::mem::replace(&mut page.check_at, check_at);
        move_entry(&mut self.by_wall, page_number, old.wall, check_at.wall);
        move_entry(
            &mut self.by_steady,
            page_number,
            old.steady,
            check_at.steady,
        );
    }
}

fn move_entry<T: Ord>(set: &mut BTreeSet<(T, u64)>, page: u64, from: Option<T>, to: Option<T>) {
    if from == to {
        return;
    }
    if let Some(time) = from {
        set.remove(&(time, page));
    }
    if let Some(time) = to {
        set.insert((time, page));
    }
}
