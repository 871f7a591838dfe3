//! A publisher's account of its unconfirmed messages. Logs answer in any order; verdicts come out in publishing order.

use std::collections::VecDeque;

#[derive(Debug, Default)]
pub(crate) struct Unconfirmed {
    /// How many have come out. The first one in `open` has the next number.
    closed: u64,
    open: VecDeque<PendingPublish>,
}

#[derive(Clone, Copy, Debug)]
struct PendingPublish {
    awaited_logs: u16,
    accepted: bool,
}

/// The verdict on `count` publishes, up to and including the one numbered `last`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Confirm {
    pub(crate) last: u64,
    pub(crate) count: u64,
    pub(crate) accepted: bool,
}

impl Unconfirmed {
    /// The number that the next publish will have. The first is 1.
    pub(crate) fn next_number(&self) -> u64 {
        self.closed + self.open.len() as u64 + 1
    }

    pub(crate) fn open_count(&self) -> usize {
        self.open.len()
    }

    pub(crate) fn are_all_answered(&self) -> bool {
        self.open
            .iter()
            .rev()
            .all(|publish_seq| publish_seq.awaited_logs == 0)
    }

    /// Records a publish that went to `log_count` logs. With none, it is accepted at once.
    pub(crate) fn push(&mut self, log_count: u16) {
        self.open.push_back(PendingPublish {
            awaited_logs: log_count,
            accepted: true,
        });
    }

    /// Takes one log's answer. One refusal is enough to refuse a publish.
    pub(crate) fn handle_confirmed(&mut self, first: u64, count: u32, accepted: bool) {
        let start = (first - self.closed - 1) as usize;
        for publish_seq in self.open.range_mut(start..start + count as usize) {
            publish_seq.awaited_logs -= 1;
            publish_seq.accepted &= accepted;
        }
    }

    pub(crate) fn pop_confirm(&mut self) -> Option<Confirm> {
        let accepted = self.open.front()?.accepted;
        let count = self
            .open
            .iter()
            .take_while(|next| next.awaited_logs == 0 && next.accepted == accepted)
            .count();
        self.open.drain(..count);
        self.closed += count as u64;
        (count > 0).then_some(Confirm {
            last: self.closed,
            count: count as u64,
            accepted,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_verdict_waits_for_every_log_and_every_earlier_publish() {
        let mut unconfirmed = Unconfirmed::default();
        [2, 1, 0, 1]
            .into_iter()
            .for_each(|log_count| unconfirmed.push(log_count));
        unconfirmed.handle_confirmed(1, 2, true);
        unconfirmed.handle_confirmed(4, 1, true);
        assert_eq!(unconfirmed.pop_confirm(), None);

        unconfirmed.handle_confirmed(1, 1, false);
        assert_eq!(
            unconfirmed.pop_confirm(),
            Some(Confirm {
                last: 1,
                count: 1,
                accepted: false
            })
        );
        assert_eq!(
            unconfirmed.pop_confirm(),
            Some(Confirm {
                last: 4,
                count: 3,
                accepted: true
            })
        );
        assert_eq!(
            (unconfirmed.pop_confirm(), unconfirmed.next_number()),
            (None, 5)
        );
    }
}
