//! A publisher. It sends, in one batch, all that its pace and its windows allow at that moment. A
//! paced message is stamped with when it was due and not when it went, so that time spent waiting
//! to send it counts as latency.

use std::ops::Range;

use anyhow::Result;

use super::confirms::Confirms;
use super::pace::Pace;
use super::payload_header::{PayloadHeader, SeriesId};
use super::recorder::Counts;
use super::shared::{LoadCounters, QueueCounters};
use super::template::Template;
use super::topology::Topology;
use super::worker::Turn;
use crate::client::Connection;
use crate::scenario::Load;

pub struct Publisher<'a> {
    load: &'a Load,
    load_index: usize,
    id: u16,
    shared: &'a LoadCounters,
    queues: &'a [QueueCounters],
    template: Template,
    /// The part of the template's current batch that the socket has yet to take.
    unwritten: Range<usize>,
    batch_limit: u64,
    pace: Option<Pace>,
    confirms: Confirms,
    sent: u64,
    /// How many messages it will send in all; fixed at the stop, if not before.
    total: u64,
    /// How many messages have been added to the shared count of settled ones.
    settled: u64,
    confirmed_in_read: u64,
    is_done: bool,
}

impl<'a> Publisher<'a> {
    pub fn new(
        topology: &'a Topology,
        load_index: usize,
        id: usize,
        shared: &'a LoadCounters,
        frame_max: u32,
    ) -> Self {
        let load = &topology.load;
        let template = Template::new(topology, id, frame_max);
        let queues = load.queues_of(id);
        // Publishers that share a queue each get a part of its window, or the first would always
        // take it all.
        let sharing = (load.publishers * queues.len()).div_ceil(load.queues) as u64;
        Self {
            load,
            load_index,
            id: id as u16,
            shared,
            queues: &shared.queues[queues],
            batch_limit: template
                .capacity()
                .min(load.in_flight.unwrap_or(u64::MAX).div_ceil(sharing)),
            template,
            unwritten: 0..0,
            pace: Pace::of(load, id),
            confirms: Confirms::default(),
            sent: 0,
            total: load.publish_count.unwrap_or(u64::MAX),
            settled: 0,
            confirmed_in_read: 0,
            is_done: false,
        }
    }

    /// Whether a frame is half written, so that nothing else may go on the connection.
    pub fn is_mid_batch(&self) -> bool {
        !self.unwritten.is_empty()
    }

    /// Sends what it may. Returns whether it wrote anything.
    pub fn send(&mut self, connection: &mut Connection, turn: &mut Turn) -> Result<bool> {
        let mut has_written = self.write(connection)?;
        let is_clear = !self.is_mid_batch() && connection.flush()?;
        if is_clear && self.load.confirm_window.is_none() {
            self.report_settled();
        }
        let count = if is_clear {
            self.sendable_count(turn)
        } else {
            0
        };
        if count > 0 {
            self.fill(count, turn);
            self.write(connection)?;
            if !self.is_mid_batch() {
                connection.flush()?;
            }
            has_written = true;
        }
        if turn.now >= turn.recorder.stop_at && self.sent < self.total {
            self.give_up_unsent(turn);
        }
        if !self.is_done && self.settled == self.total {
            self.is_done = true;
            self.shared.publishers_done.add(1);
        }
        Ok(has_written)
    }

    fn write(&mut self, connection: &mut Connection) -> Result<bool> {
        let written = connection.write(&self.template.bytes()[self.unwritten.clone()])?;
        self.unwritten.start += written;
        Ok(written > 0)
    }

    /// How many messages may go now. If only the pace holds them back, it asks for a turn when the
    /// next is due.
    fn sendable_count(&self, turn: &mut Turn) -> u64 {
        let mut count = self.batch_limit.min(self.total - self.sent);
        if let Some(window) = self.load.confirm_window {
            count = count.min(window - self.confirms.outstanding());
        }
        if let Some(limit) = self.load.in_flight {
            count = count.min(
                limit.saturating_sub(
                    self.queues
                        .iter()
                        .map(QueueCounters::backlog)
                        .max()
                        .unwrap_or(0),
                ),
            );
        }
        match self.pace {
            _ if count == 0 => 0,
            Some(pace) => {
                turn.next_due = turn.next_due.min(pace.due(self.sent));
                count.min(
                    pace.due_before(turn.now.min(turn.recorder.stop_at))
                        .saturating_sub(self.sent),
                )
            }
            None if turn.now >= turn.recorder.stop_at => 0,
            None => count,
        }
    }

    fn fill(&mut self, count: u64, turn: &mut Turn) {
        let now = turn.read_clock();
        let levels = u64::from(self.load.priorities);
        let mut number = self.sent / levels;
        let mut priority = (self.sent % levels) as u8;
        let batch_bytes = self.template.fill(count as usize, || {
            let due = self.pace.map_or(now, |pace| pace.due(self.sent));
            let payload_header = PayloadHeader {
                series_id: SeriesId::new(turn.shared.run_id, self.id, priority),
                number,
                due,
            };
            if self.load.confirm_window.is_some() {
                self.confirms.expect(due);
            }
            self.sent += 1;
            priority += 1;
            if priority == self.load.priorities {
                number += 1;
                priority = 0;
            }
            payload_header
        });
        self.unwritten = 0..batch_bytes;
        for queue in self.queues {
            queue.published.add(count);
        }
        self.shared.published.add(count);
        turn.recorder.count(
            self.load_index,
            now,
            Counts {
                published: count,
                ..Counts::default()
            },
        );
    }

    /// Ends publishing. Messages that were due and never went are recorded with the time they had
    /// waited, which is the least their latency could have been. Otherwise a stall at the end of a
    /// run would leave no trace.
    fn give_up_unsent(&mut self, turn: &mut Turn) {
        const STEPS: u64 = 10_000;
        if let Some(pace) = self.pace {
            let first = self.sent.max(pace.due_before(turn.recorder.measure_from));
            let end = self
                .total
                .min(pace.due_before(turn.recorder.stop_at))
                .max(first);
            let step = (end - first).div_ceil(STEPS).max(1);
            let sample = &mut turn.recorder.samples[self.load_index];
            sample.unsent += end - first;
            for index in (first..end).step_by(step as usize) {
                let count = step.min(end - index);
                let waited = turn.now.saturating_sub(pace.due(index + count - 1));
                let priority = (index % u64::from(self.load.priorities)) as u8;
                for _ in self.queues.iter().filter(|counters| counters.is_watched) {
                    sample.end_to_end.record(priority, waited, count);
                }
                if self.load.confirm_window.is_some() {
                    sample.confirm.record(priority, waited, count);
                }
            }
        }
        self.total = self.sent;
    }

    #[inline]
    pub fn on_ack(&mut self, tag: u64, multiple: bool, turn: &mut Turn) -> Result<()> {
        let now = turn.now;
        let measure_from = turn.recorder.measure_from;
        let levels = u64::from(self.load.priorities);
        let latencies = &mut turn.recorder.samples[self.load_index].confirm;
        self.confirmed_in_read += self.confirms.settle(tag, multiple, |index, due| {
            if due >= measure_from {
                let priority = if levels == 1 {
                    0
                } else {
                    (index % levels) as u8
                };
                latencies.record(priority, now.saturating_sub(due), 1);
            }
        })?;
        Ok(())
    }

    pub fn on_nack(&mut self, tag: u64, multiple: bool) -> Result<()> {
        let count = self.confirms.settle(tag, multiple, |_, _| {})?;
        for queue in self.queues {
            queue.refused.add(count);
        }
        self.shared.nacked.add(count);
        Ok(())
    }

    pub fn after_read(&mut self, turn: &mut Turn) {
        if self.load.confirm_window.is_some() {
            self.report_settled();
            let confirmed = std::mem::take(&mut self.confirmed_in_read);
            turn.recorder.count(
                self.load_index,
                turn.now,
                Counts {
                    confirmed,
                    ..Counts::default()
                },
            );
        }
    }

    fn report_settled(&mut self) {
        let settled = self.sent - self.confirms.outstanding();
        self.shared.settled.add(settled - self.settled);
        self.settled = settled;
    }
}
