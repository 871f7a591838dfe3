//! Finds the ready messages whose own TTL has run out. It orders groups of 64 neighbours by their earliest deadline, and
//! looks into a group only when that has come, so it stays small enough for the CPU's cache at any depth.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use crate::message::pages::{locate, members};
use crate::message::{Meta, Seq, SeqMap, Timestamp};

#[derive(Debug, Default)]
pub struct Deadlines {
    /// By the number of their page.
    groups: BTreeMap<u64, Group>,
    soonest_first: BTreeSet<(Timestamp, u64)>,
}

#[derive(Debug)]
struct Group {
    members: u64,
    /// No member expires before this. It is early if the member that set it has left.
    check_at: Timestamp,
}

impl Deadlines {
    /// Nothing expires before this.
    pub fn next_check(&self) -> Option<Timestamp> {
        self.soonest_first.first().map(|&(check_at, _)| check_at)
    }

    #[inline]
    pub fn insert(&mut self, seq: Seq, meta: Meta) {
        let (Some(deadline), (page, bit)) = (meta.expires_at(), locate(seq)) else {
            return;
        };
        let group = self.groups.entry(page).or_insert(Group {
            members: 0,
            check_at: deadline,
        });
        if group.members == 0 || deadline < group.check_at {
            group.book(page, deadline, &mut self.soonest_first);
        }
        group.members |= bit;
    }

    pub fn remove(&mut self, seq: Seq) {
        let (page, bit) = locate(seq);
        let Entry::Occupied(mut group) = self.groups.entry(page) else {
            return;
        };
        group.get_mut().members &= !bit;
        if group.get().members == 0 {
            self.soonest_first.remove(&(group.remove().check_at, page));
        }
    }

    /// The message with the earliest deadline, if that has come.
    pub fn first_expired(
        &mut self,
        now: Timestamp,
        metas: &SeqMap<Meta>,
    ) -> Option<(Timestamp, Seq)> {
        loop {
            let &(check_at, page) = self
                .soonest_first
                .first()
                .filter(|&&(check_at, _)| check_at <= now)?;
            let group = self.groups.get_mut(&page)?;
            let from = members(page, group.members).next()?;
            let neighbours = metas
                .iter_from(from)
                .take_while(|&(seq, _)| locate(seq).0 == page);
            let listed = neighbours.filter(|&(seq, _)| group.members & locate(seq).1 != 0);
            let (deadline, seq) = listed
                .filter_map(|(seq, meta)| Some((meta.expires_at()?, seq)))
                .min()?;
            if deadline == check_at {
                return Some((deadline, seq));
            }
            group.book(page, deadline, &mut self.soonest_first);
        }
    }
}

impl Group {
    fn book(
        &mut self,
        page: u64,
        check_at: Timestamp,
        soonest_first: &mut BTreeSet<(Timestamp, u64)>,
    ) {
        soonest_first.remove(&(std::mem::replace(&mut self.check_at, check_at), page));
        soonest_first.insert((check_at, page));
    }
}
