//! Tracks a publisher's unconfirmed messages. Partitions confirm them in any order, and the
//! publisher's confirms come out in the order of publishing.

use std::collections::VecDeque;

/// [`push`](Self::push) each publish, pass on each partition's confirm to
/// [`record_partition_confirm`](Self::record_partition_confirm), and then call [`pop_confirm`](Self::pop_confirm)
/// until it returns `None`.
#[derive(Debug, Default)]
pub(crate) struct Unconfirmed {
    /// How many publishes have been popped. The first in `pending` has the confirm number
    /// `popped_count + 1`.
    popped_count: u64,
    pending: VecDeque<AwaitedConfirm>,
}

#[derive(Clone, Copy, Debug)]
struct AwaitedConfirm {
    /// How many partitions have yet to confirm it.
    awaited_partitions: u16,
    accepted: bool,
}

/// An ack or a nack of `count` publishes, up to and including the one numbered `last`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ConfirmRun {
    pub(crate) last: u64,
    pub(crate) count: u64,
    pub(crate) accepted: bool,
}

impl Unconfirmed {
    /// The number that the next publish will have. The first is 1.
    pub(crate) fn next_confirm_number(&self) -> u64 {
        self.popped_count + self.pending.len() as u64 + 1
    }

    pub(crate) fn pending_count(&self) -> usize {
        self.pending.len()
    }

    /// Whether every partition has confirmed every publish. It checks the newest first, as the
    /// likeliest not to be.
    pub(crate) fn are_all_answered(&self) -> bool {
        self.pending
            .iter()
            .rev()
            .all(|publish| publish.awaited_partitions == 0)
    }

    /// Records a publish that went to `partition_count` partitions. With none, it is accepted at
    /// once.
    pub(crate) fn push(&mut self, partition_count: u16) {
        self.pending.push_back(AwaitedConfirm {
            awaited_partitions: partition_count,
            accepted: true,
        });
    }

    /// Takes one partition's confirm. A nack from any partition makes the publish a nack.
    pub(crate) fn record_partition_confirm(&mut self, first: u64, count: u32, accepted: bool) {
        let start = (first - self.popped_count - 1) as usize;
        for publish in self.pending.range_mut(start..start + count as usize) {
            publish.awaited_partitions -= 1;
            publish.accepted &= accepted;
        }
    }

    /// Takes the oldest publishes that are complete and have the same result.
    pub(crate) fn pop_confirm(&mut self) -> Option<ConfirmRun> {
        let accepted = self.pending.front()?.accepted;
        let count = self
            .pending
            .iter()
            .take_while(|next| next.awaited_partitions == 0 && next.accepted == accepted)
            .count();
        if count == 0 {
            return None;
        }
        self.pending.drain(..count);
        self.popped_count += count as u64;
        Some(ConfirmRun {
            last: self.popped_count,
            count: count as u64,
            accepted,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_confirm_waits_for_every_log_and_every_earlier_publish() {
        let mut unconfirmed = Unconfirmed::default();
        for partition_count in [2, 1, 0, 1] {
            unconfirmed.push(partition_count);
        }
        unconfirmed.record_partition_confirm(1, 2, true);
        unconfirmed.record_partition_confirm(4, 1, true);
        assert_eq!(unconfirmed.pop_confirm(), None);

        unconfirmed.record_partition_confirm(1, 1, false);
        assert_eq!(
            unconfirmed.pop_confirm(),
            Some(ConfirmRun {
                last: 1,
                count: 1,
                accepted: false
            })
        );
        assert_eq!(
            unconfirmed.pop_confirm(),
            Some(ConfirmRun {
                last: 4,
                count: 3,
                accepted: true
            })
        );
        assert_eq!(
            (unconfirmed.pop_confirm(), unconfirmed.next_confirm_number()),
            (None, 5)
        );
    }
}
