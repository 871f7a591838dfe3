//! Finds the ready messages whose own TTL has run out.
//!
//! It orders pages of 64 neighbours by their earliest deadline, and looks into a page only when that
//! has come. So it stays small enough for the CPU's cache at any depth. A deadline has a time by
//! each clock (see [`Arrivals`]), and so there are two orders.

use std::collections::{BTreeMap, BTreeSet};

use super::arrivals::Arrivals;
use crate::base::pages::{locate, members};
use crate::base::{Deadline, Now, Seq, SeqMap, SteadyTime, Timestamp};
use crate::message::Meta;

#[derive(Debug, Default)]
pub(crate) struct Deadlines {
    /// By their number.
    pages: BTreeMap<u64, Page>,
    order: Order,
}

#[derive(Debug, Default)]
struct Page {
    members: u64,
    /// No member expires before this. It is early if the member that set it has left.
    check_at: Deadline,
}

#[derive(Debug, Default)]
struct Order {
    by_wall: BTreeSet<(Timestamp, u64)>,
    by_steady: BTreeSet<(SteadyTime, u64)>,
}

/// The result of one step of the search for an expired message.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Search {
    Expired(Seq),
    /// A page's time had come too early, and has been corrected. Search again.
    Unfinished,
    NothingExpired,
}

impl Deadlines {
    /// Nothing expires before this.
    pub(crate) fn next_check(&self) -> Deadline {
        Deadline {
            steady: self.order.by_steady.first().map(|&(time, _)| time),
            wall: self.order.by_wall.first().map(|&(time, _)| time),
        }
    }

    pub(crate) fn insert(&mut self, seq: Seq, deadline: Deadline) {
        let (number, bit) = locate(seq);
        let page = self.pages.entry(number).or_default();
        page.members |= bit;
        let sooner = page.check_at.or(deadline);
        self.order.reschedule(number, page, sooner);
    }

    pub(crate) fn remove(&mut self, seq: Seq) {
        let (number, bit) = locate(seq);
        let Some(page) = self.pages.get_mut(&number) else {
            return;
        };
        page.members &= !bit;
        if page.members == 0 {
            self.order.reschedule(number, page, Deadline::NEVER);
            self.pages.remove(&number);
        }
    }

    /// Looks into one page for the message with the earliest deadline, if that has come.
    pub(crate) fn search(&mut self, now: Now, metas: &SeqMap<Meta>, arrivals: &Arrivals) -> Search {
        // Of the page's two times, `due` has only the one that has come.
        let (number, due) = match (self.order.by_wall.first(), self.order.by_steady.first()) {
            (Some(&(time, number)), _) if time <= now.wall => (number, Deadline::wall(Some(time))),
            (_, Some(&(time, number))) if time <= now.steady => {
                (number, Deadline::steady(Some(time)))
            }
            _ => return Search::NothingExpired,
        };
        let page = self
            .pages
            .get_mut(&number)
            .expect("a scheduled page has members");
        let mut earliest = Deadline::NEVER;
        for seq in members(number, page.members) {
            let meta = metas.get(seq).expect("a ready message has an entry");
            let ttl = meta.ttl().expect("only a message with a TTL is a member");
            let deadline = arrivals.deadline(seq, meta, ttl);
            // Taking only a message that has the page's very time keeps expiry in order across pages.
            if deadline.wall == due.wall || deadline.steady == due.steady {
                return Search::Expired(seq);
            }
            earliest = earliest.or(deadline);
        }
        self.order.reschedule(number, page, earliest);
        Search::Unfinished
    }
}

impl Order {
    fn reschedule(&mut self, number: u64, page: &mut Page, check_at: Deadline) {
        let old = std::mem::replace(&mut page.check_at, check_at);
        move_entry(&mut self.by_wall, number, old.wall, check_at.wall);
        move_entry(&mut self.by_steady, number, old.steady, check_at.steady);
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
