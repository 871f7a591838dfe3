//! A publisher's unconfirmed messages. A broker may confirm them singly, in bulk and in any order.

use std::collections::VecDeque;

use anyhow::{Result, ensure};

use super::shared::{NEVER, Nanos};

#[derive(Default)]
pub struct Confirms {
    /// When each message was due, from the oldest unconfirmed one on. `NEVER` marks one confirmed
    /// out of turn.
    due_times: VecDeque<Nanos>,
    /// How many messages came before those in `due_times`.
    base: u64,
    /// How many messages went on earlier connections. Each connection counts its tags from 1.
    tag_offset: u64,
    outstanding: u64,
}

impl Confirms {
    #[inline]
    pub fn expect(&mut self, due_times: impl Iterator<Item = Nanos>) {
        let before = self.due_times.len();
        self.due_times.extend(due_times);
        self.outstanding += (self.due_times.len() - before) as u64;
    }

    /// The next message goes on a new connection. All earlier ones must have been settled.
    pub fn restart_tags(&mut self) {
        debug_assert!(self.due_times.is_empty());
        self.tag_offset = self.base;
    }

    pub fn outstanding(&self) -> u64 {
        self.outstanding
    }

    /// Applies an ack or a nack. Calls `settled` with each message's index from 0 and due time, and
    /// returns how many.
    #[inline]
    pub fn settle(
        &mut self,
        tag: u64,
        multiple: bool,
        mut settled: impl FnMut(u64, Nanos),
    ) -> Result<u64> {
        let sent = self.base - self.tag_offset + self.due_times.len() as u64;
        let tag = if tag == 0 && multiple { sent } else { tag };
        ensure!(
            tag <= sent,
            "the broker confirmed message {tag}, but only {sent} were published"
        );
        let end = (tag + self.tag_offset).saturating_sub(self.base) as usize;
        let start = if multiple { 0 } else { end.saturating_sub(1) };
        let mut count = 0;
        for (index, due) in (self.base + start as u64..).zip(self.due_times.range_mut(start..end)) {
            if *due != NEVER {
                settled(index, std::mem::replace(due, NEVER));
                count += 1;
            }
        }
        ensure!(
            count > 0 || multiple,
            "the broker confirmed message {tag} twice"
        );
        let done = self
            .due_times
            .iter()
            .take_while(|&&due| due == NEVER)
            .count();
        self.due_times.drain(..done);
        self.base += done as u64;
        self.outstanding -= count;
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_message_is_settled_once_in_whatever_order_confirms_come() {
        let mut confirms = Confirms::default();
        confirms.expect(100..105);
        let mut settled = Vec::new();
        for (tag, multiple) in [(2, false), (3, true), (5, false)] {
            confirms
                .settle(tag, multiple, |index, due| settled.push((index, due)))
                .unwrap();
        }
        assert_eq!(settled, [(1, 101), (0, 100), (2, 102), (4, 104)]);
        assert_eq!(confirms.outstanding(), 1);
        for tag in [1, 5, 6] {
            assert!(confirms.settle(tag, false, |_, _| {}).is_err());
        }
    }
}
