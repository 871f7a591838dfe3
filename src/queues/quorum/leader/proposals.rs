//! Packs a leader's changes into Raft entries, many to an entry, and decides when each is proposed.

use std::collections::VecDeque;
use std::time::Duration;

use bytes::Bytes;

use crate::base::{Seq, SteadyTime};
use crate::cluster::links::ByteChain;
use crate::queues::quorum::LogCommand;
use crate::queues::wire;

/// An entry takes no more changes once it is this large.
const ENTRY_BYTES: usize = 256 << 10;
/// With this many entries proposed but not applied, the next one waits and gathers more changes,
/// unless it is full.
const PIPELINE_ENTRIES: u64 = 3;
/// How long removals that nobody waits for are held back, so that they can share an entry with
/// publishes. An entry of their own costs every replica a sync, which the next publish waits behind.
const LINGER: Duration = Duration::from_millis(5);
/// A leader that still leads this long after it began to hand over has given that up.
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(30);

/// Counts the entries of one leader from 1, and is no Raft index. Zero comes before the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct EntryNumber(pub(super) u64);

/// The entries that are still to be proposed. Call [`advance`](Self::advance) before taking any,
/// and again at [`next_timeout`](Self::next_timeout).
#[derive(Default)]
pub(super) struct ProposalBuffer {
    entries: VecDeque<ByteChain>,
    last_entry: EntryNumber,
    /// The entries up to this one do not linger. Only the last entry can be a later one.
    last_urgent_entry: EntryNumber,
    /// When the last entry stops lingering, if it has begun to.
    linger_until: Option<SteadyTime>,
    no_linger_until: SteadyTime,
    /// The latest removals, which are in no entry yet because the run may still grow.
    removals: Option<RemovalRun>,
}

#[derive(Clone, Copy)]
struct RemovalRun {
    first: Seq,
    count: u32,
}

impl ProposalBuffer {
    /// The entry with the latest change, whether or not it has been proposed.
    #[inline]
    pub(super) fn last_entry(&self) -> EntryNumber {
        self.last_entry
    }

    /// Adds a change that does not linger. `payload` is only shared until its entry is taken.
    #[inline]
    pub(super) fn add(&mut self, command: LogCommand, payload: &[Bytes]) {
        wire::put_shared(self.entry_with_room(), &command, payload);
        self.end_linger();
    }

    #[inline]
    pub(super) fn add_removal(&mut self, seq: Seq) {
        match &mut self.removals {
            Some(run) if run.first.0 + u64::from(run.count) == seq.0 => run.count += 1,
            _ => {
                self.pack_removals();
                self.removals = Some(RemovalRun {
                    first: seq,
                    count: 1,
                });
            }
        }
    }

    /// Returns the entry with the latest change, for someone who will wait for it. So no change
    /// that has been made so far lingers.
    pub(super) fn expedite(&mut self) -> EntryNumber {
        self.pack_removals();
        self.end_linger();
        self.last_entry
    }

    /// Returns an entry that follows every change so far and has not been proposed yet, even if it
    /// must change nothing. Its commit therefore proves that this leader still has a majority.
    pub(super) fn barrier(&mut self) -> EntryNumber {
        self.expedite();
        if self.entries.is_empty() {
            let nothing = LogCommand::Remove {
                first: Seq(0),
                count: 0,
            };
            self.add(nothing, &[]);
        }
        self.last_entry
    }

    /// Lets nothing linger during a handover, because the leader may not last until it is due.
    pub(super) fn begin_handover(&mut self, now: SteadyTime) {
        self.no_linger_until = now + HANDOVER_TIMEOUT;
        self.expedite();
    }

    /// Puts the latest removals into an entry, and begins or ends that entry's linger.
    pub(super) fn advance(&mut self, now: SteadyTime) {
        self.pack_removals();
        if self.last_urgent_entry < self.last_entry {
            let until = *self.linger_until.get_or_insert(now + LINGER);
            let is_full = self.entries.back().is_some_and(is_full);
            if until <= now || is_full || now < self.no_linger_until {
                self.end_linger();
            }
        }
    }

    pub(super) fn next_timeout(&self) -> Option<SteadyTime> {
        self.linger_until
    }

    pub(super) fn take_next(&mut self) -> Option<Vec<u8>> {
        self.entries.pop_front().map(ByteChain::into_vec)
    }

    /// The next entry, unless it lingers, or the pipeline is full and the entry can still grow.
    pub(super) fn take_due(&mut self, unapplied_count: u64) -> Option<Vec<u8>> {
        let has_room = unapplied_count < PIPELINE_ENTRIES;
        let lingers = self.last_urgent_entry < self.last_entry;
        if is_full(self.entries.front()?) || (has_room && !lingers) {
            return self.take_next();
        }
        None
    }

    fn pack_removals(&mut self) {
        if let Some(RemovalRun { first, count }) = self.removals.take() {
            let command = LogCommand::Remove { first, count };
            wire::put_shared(self.entry_with_room(), &command, &[]);
        }
    }

    #[inline]
    fn entry_with_room(&mut self) -> &mut ByteChain {
        if self.entries.back().is_none_or(is_full) {
            self.end_linger();
            self.entries.push_back(ByteChain::default());
            self.last_entry.0 += 1;
        }
        self.entries.back_mut().expect("an entry has been begun")
    }

    #[inline]
    fn end_linger(&mut self) {
        self.last_urgent_entry = self.last_entry;
        self.linger_until = None;
    }
}

#[inline]
fn is_full(entry: &ByteChain) -> bool {
    entry.len() >= ENTRY_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::message::DeliveryState;

    const START: SteadyTime = SteadyTime(100);

    fn with_lingering_removal() -> ProposalBuffer {
        let mut proposals = ProposalBuffer::default();
        proposals.add_removal(Seq(1));
        proposals.advance(START);
        assert!(proposals.take_due(0).is_none());
        proposals
    }

    fn command_count(entry: &[u8]) -> usize {
        wire::frames::<LogCommand>(entry).count()
    }

    #[test]
    fn removal_shares_the_entry_of_the_next_change() {
        let mut proposals = with_lingering_removal();
        let seq = Seq(2);
        let state = DeliveryState::default();
        proposals.add(LogCommand::SaveDeliveryState { seq, state }, &[]);
        proposals.advance(START);
        assert_eq!(command_count(&proposals.take_due(0).unwrap()), 2);
        assert_eq!(proposals.next_timeout(), None);
    }

    #[test]
    fn later_removals_do_not_prolong_a_linger() {
        let mut proposals = with_lingering_removal();
        proposals.add_removal(Seq(5));
        proposals.advance(START + LINGER / 2);
        assert_eq!(proposals.next_timeout(), Some(START + LINGER));

        proposals.advance(START + LINGER);
        // A timeout in the past would keep the shard awake while the pipeline is full.
        assert!(proposals.take_due(PIPELINE_ENTRIES).is_none());
        assert_eq!(proposals.next_timeout(), None);
        assert_eq!(command_count(&proposals.take_due(0).unwrap()), 2);
    }

    #[test]
    fn removal_that_someone_waits_for_does_not_linger() {
        for wait in [ProposalBuffer::expedite, ProposalBuffer::barrier] {
            let mut proposals = with_lingering_removal();
            assert_eq!(wait(&mut proposals), EntryNumber(1));
            assert!(proposals.take_due(0).is_some());
        }
    }

    #[test]
    fn nothing_lingers_at_a_leader_until_it_has_given_up_handing_over() {
        let mut proposals = ProposalBuffer::default();
        proposals.begin_handover(START);
        proposals.add_removal(Seq(1));
        proposals.advance(START);
        assert!(proposals.take_due(0).is_some());

        proposals.add_removal(Seq(2));
        proposals.advance(START + HANDOVER_TIMEOUT);
        assert!(proposals.take_due(0).is_none());
    }
}
