//! Finds the ready messages whose own TTL has run out. It orders groups of 64 neighbours by their earliest deadline, and
//! looks into a group only when that has come, so it stays small enough for the CPU's cache at any depth.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};

use crate::message::{Meta, Seq, SeqMap, Timestamp};

#[derive(Debug, Default)]
pub struct Deadlines {
    /// By their first sequence number.
    groups: BTreeMap<Seq, Group>,
    soonest_first: BTreeSet<(Timestamp, Seq)>,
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

    pub fn insert(&mut self, seq: Seq, meta: Meta) {
        let (Some(deadline), (first, bit)) = (own_deadline(meta), locate(seq)) else { return };
        let group = self.groups.entry(first).or_insert(Group { members: 0, check_at: deadline });
        if group.members == 0 || deadline < group.check_at {
            group.book(first, deadline, &mut self.soonest_first);
        }
        group.members |= bit;
    }

    pub fn remove(&mut self, seq: Seq) {
        let (first, bit) = locate(seq);
        let Entry::Occupied(mut group) = self.groups.entry(first) else { return };
        group.get_mut().members &= !bit;
        if group.get().members == 0 {
            self.soonest_first.remove(&(group.remove().check_at, first));
        }
    }

    /// The message with the earliest deadline, if that has come.
    pub fn first_expired(&mut self, now: Timestamp, metas: &SeqMap<Meta>) -> Option<(Timestamp, Seq)> {
        loop {
            let &(check_at, first) = self.soonest_first.first().filter(|&&(check_at, _)| check_at <= now)?;
            let group = self.groups.get_mut(&first)?;
            let neighbours = metas.iter_from(first).take_while(|&(seq, _)| locate(seq).0 == first);
            let members = neighbours.filter(|&(seq, _)| group.members & locate(seq).1 != 0);
            let (deadline, seq) = members.filter_map(|(seq, meta)| Some((own_deadline(meta)?, seq))).min()?;
            if deadline == check_at {
                return Some((deadline, seq));
            }
            group.book(first, deadline, &mut self.soonest_first);
        }
    }
}

impl Group {
    fn book(&mut self, first: Seq, check_at: Timestamp, soonest_first: &mut BTreeSet<(Timestamp, Seq)>) {
        soonest_first.remove(&(std::mem::replace(&mut self.check_at, check_at), first));
        soonest_first.insert((check_at, first));
    }
}

fn own_deadline(meta: Meta) -> Option<Timestamp> {
    meta.ttl().map(|ttl| meta.enqueued_at().at_least(ttl))
}

/// The group that holds `seq`, and its bit there.
fn locate(seq: Seq) -> (Seq, u64) {
    (Seq(seq.0 & !63), 1 << (seq.0 & 63))
}
