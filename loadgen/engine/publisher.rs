//! A publisher: one channel. It sends, in one batch, all that its pace and its windows allow at
//! that moment. A paced message is stamped with when it was due and not when it went, so that time
//! spent waiting to send it counts as latency.

use std::mem;
use std::ops::Range;

use anyhow::{Result, ensure};
use lepus::protocols::amqp091::codec::Method;

use super::confirms::Confirms;
use super::delivery_tracker::Excuse;
use super::pace::Pace;
use super::payload_header::{PayloadHeader, SeriesId};
use super::range_set::RangeSet;
use super::recorder::Counts;
use super::shared::{LoadCounters, Nanos, QueueCounters};
use super::template::Template;
use super::topology::Topology;
use super::turn::Turn;
use crate::client::Connection;
use crate::scenario::{Load, Routing};

/// Indexes that say which load and connection a publisher belongs to.
#[derive(Clone, Copy)]
pub struct PublisherPosition {
    pub load: usize,
    pub connection: usize,
    pub channel: u16,
}

/// In each turn, give it the broker's answers, then call `after_read`, and then `send`. While it
/// `is_mid_batch`, nothing else may be written to its connection.
pub struct Publisher<'a> {
    load: &'a Load,
    position: PublisherPosition,
    id: u16,
    shared: &'a LoadCounters,
    queues: &'a [QueueCounters],
    template: Template,
    /// The part of the template's current batch that the socket has yet to take.
    unwritten: Range<usize>,
    /// Its part of a queue's window. Without that, the first publisher would always take it all.
    window_share: u64,
    pace: Option<Pace<'a>>,
    confirms: Confirms,
    is_committing: bool,
    /// Messages are numbered from 0, across all priorities.
    excused: RangeSet,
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
        position: PublisherPosition,
        shared: &'a LoadCounters,
    ) -> Self {
        let load = &topology.load;
        let id = position.connection * usize::from(load.publisher_channels)
            + usize::from(position.channel - 1);
        let queues = load.queues_of(position.connection);
        let sharing = (load.publishing_channels() * queues.len()).div_ceil(load.queues.max(1));
        let route = topology.route(position.connection, id);
        Self {
            load,
            position,
            id: id as u16,
            shared,
            queues: &shared.queues[queues],
            template: Template::new(load, route, position.channel),
            unwritten: 0..0,
            window_share: (load.in_flight.unwrap_or(u64::MAX)).div_ceil(sharing.max(1) as u64),
            pace: Pace::of(load, id),
            confirms: Confirms::default(),
            is_committing: false,
            excused: RangeSet::default(),
            sent: 0,
            total: load.publish_count.unwrap_or(u64::MAX),
            settled: 0,
            confirmed_in_read: 0,
            is_done: false,
        }
    }

    pub fn is_mid_batch(&self) -> bool {
        !self.unwritten.is_empty()
    }

    /// Finishes its last batch, or else starts the next. Returns whether it wrote anything.
    #[inline]
    pub fn send(&mut self, connection: &mut Connection, turn: &mut Turn) -> Result<bool> {
        if !self.is_mid_batch() && connection.flush()? {
            if self.load.answer_window().is_none() {
                self.report_settled();
            }
            let count = self.sendable_count(turn);
            if count > 0 {
                self.fill(count, connection.frame_max, turn);
            }
        }
        if turn.now >= turn.recorder.stop_at && self.sent < self.total {
            self.give_up_unsent(turn);
        }
        let mut has_written = false;
        if self.is_mid_batch() {
            let written = connection.write(&self.template.bytes()[self.unwritten.clone()])?;
            self.unwritten.start += written;
            has_written = written > 0;
        }
        if !self.is_mid_batch() && (self.commit_if_due(&mut connection.out) || has_written) {
            connection.flush()?;
        }
        if !self.is_done && self.settled == self.total {
            self.is_done = true;
            self.shared.publishers_done.add(1);
        }
        Ok(has_written)
    }

    /// How many messages may go now. If only the pace holds them back, it asks for a turn when the
    /// next is due.
    #[inline]
    fn sendable_count(&self, turn: &mut Turn) -> u64 {
        let unanswered = self.confirms.outstanding();
        let mut count = self.window_share.min(self.total - self.sent);
        if let Some(window) = self.load.answer_window() {
            count = count.min(window - unanswered);
        }
        // No consumer can make room for the rest of a transaction that has begun.
        let is_in_transaction = self.load.publish_tx_size.is_some() && unanswered > 0;
        if let Some(limit) = self.load.in_flight.filter(|_| !is_in_transaction) {
            let backlog = self.queues.iter().map(QueueCounters::backlog).max();
            count = count.min(limit.saturating_sub(backlog.unwrap_or(0)));
        }
        match self.pace {
            _ if count == 0 => 0,
            Some(pace) => {
                let due = pace.due(self.sent);
                turn.next_due = turn.next_due.min(due);
                let mut horizon = turn.now.min(turn.recorder.stop_at);
                if due >= horizon {
                    return 0;
                }
                // The messages of a batch all have one size. A consumer derives it from `due`,
                // with which `due_before` may disagree by a rounding.
                if let Some(sizes) = &self.load.variable_size {
                    horizon = horizon.min(sizes.at(due).ends_at);
                    while count > 1 && pace.due(self.sent + count - 1) >= horizon {
                        count /= 2;
                    }
                }
                count.min(pace.due_before(horizon).saturating_sub(self.sent).max(1))
            }
            None if turn.now >= turn.recorder.stop_at => 0,
            None => count,
        }
    }

    fn fill(&mut self, count: u64, frame_max: u32, turn: &mut Turn) {
        let now = turn.read_clock();
        let pace = self.pace;
        let due_of = |index: u64| -> Nanos { pace.map_or(now, |pace| pace.due(index)) };
        let body_bytes = self.load.body_bytes_at(due_of(self.sent));
        self.template.shape(body_bytes, frame_max);
        let count = count.min(self.template.capacity());
        let batch = self.sent..self.sent + count;
        if self.load.answer_window().is_some() {
            self.confirms.expect(batch.clone().map(due_of));
        }

        let levels = self.load.priorities;
        let run_id = turn.shared.run_id;
        let mut index = batch.start;
        let mut number = index / u64::from(levels);
        let mut priority = (index % u64::from(levels)) as u8;
        let batch_bytes = self.template.fill(count as usize, || {
            let payload_header = PayloadHeader {
                series_id: SeriesId::new(run_id, self.id, priority),
                number,
                due: due_of(index),
            };
            index += 1;
            priority += 1;
            if priority == levels {
                number += 1;
                priority = 0;
            }
            payload_header
        });
        self.unwritten = 0..batch_bytes;
        self.sent = batch.end;

        for queue in self.queues {
            queue.published.add(count);
        }
        self.shared.published.add(count);
        let counts = Counts {
            published: count,
            ..Counts::default()
        };
        turn.recorder.count(self.position.load, now, counts);
    }

    /// Commits a transaction that is full, or the last. Returns whether it did.
    #[inline]
    fn commit_if_due(&mut self, out: &mut Vec<u8>) -> bool {
        let Some(size) = self.load.publish_tx_size.filter(|_| !self.is_committing) else {
            return false;
        };
        let uncommitted = self.confirms.outstanding();
        self.is_committing = uncommitted == size || (uncommitted > 0 && self.sent == self.total);
        if self.is_committing {
            Method::TxCommit.write(self.position.channel, out);
        }
        self.is_committing
    }

    /// Ends publishing. Messages that were due and never went are recorded with the time they had
    /// waited, which is the least their latency could have been. Otherwise a stall at the end of a
    /// run would leave no trace.
    #[cold]
    fn give_up_unsent(&mut self, turn: &mut Turn) {
        const STEPS: u64 = 10_000;
        if let Some(pace) = self.pace {
            let first = self.sent.max(pace.due_before(turn.recorder.measure_from));
            let end = self
                .total
                .min(pace.due_before(turn.recorder.stop_at))
                .max(first);
            let step = (end - first).div_ceil(STEPS).max(1);
            let sample = &mut turn.recorder.samples[self.position.load];
            sample.unsent += end - first;
            for index in (first..end).step_by(step as usize) {
                let count = step.min(end - index);
                let waited = turn.now.saturating_sub(pace.due(index + count - 1));
                let priority = (index % u64::from(self.load.priorities)) as u8;
                for _ in self.queues.iter().filter(|counters| counters.is_watched) {
                    sample.end_to_end.record(priority, waited, count);
                }
                if self.load.answer_window().is_some() {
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
        let latencies = &mut turn.recorder.samples[self.position.load].confirm;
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

    pub fn on_commit_ok(&mut self, turn: &mut Turn) -> Result<()> {
        ensure!(
            mem::take(&mut self.is_committing),
            "the broker answered a commit that was not sent"
        );
        self.on_ack(0, true, turn)
    }

    pub fn on_nack(&mut self, tag: u64, multiple: bool, turn: &mut Turn) -> Result<()> {
        let count = self.excuse_unconfirmed(tag, multiple, turn)?;
        self.shared.nacked.add(count);
        Ok(())
    }

    pub fn on_return(&self) -> Result<()> {
        ensure!(
            self.load.routing == Routing::Unknown,
            "the broker returned a message; its queue may have been deleted"
        );
        self.shared.returned.add(1);
        Ok(())
    }

    #[inline]
    pub fn after_read(&mut self, turn: &mut Turn) {
        if self.load.answer_window().is_some() {
            self.report_settled();
            let counts = Counts {
                confirmed: mem::take(&mut self.confirmed_in_read),
                ..Counts::default()
            };
            turn.recorder.count(self.position.load, turn.now, counts);
        }
    }

    /// Its connection is gone. It sends nothing again, and goes on with the next message.
    pub fn on_disconnect(&mut self, turn: &mut Turn) -> Result<()> {
        self.unwritten = 0..0;
        self.is_committing = false;
        let count = self.excuse_unconfirmed(0, true, turn)?;
        self.shared.unconfirmed.add(count);
        self.confirms.restart_tags();
        self.report_settled();
        Ok(())
    }

    /// Some connection of the run was lost, or has come back.
    pub fn on_outage(&mut self, turn: &mut Turn) {
        if !self.load.survives_outages() {
            self.excuse(0..self.sent, turn);
        }
    }

    fn excuse_unconfirmed(&mut self, tag: u64, multiple: bool, turn: &mut Turn) -> Result<u64> {
        let mut runs: Vec<Range<u64>> = Vec::new();
        let count = self
            .confirms
            .settle(tag, multiple, |index, _| match runs.last_mut() {
                Some(run) if run.end == index => run.end += 1,
                _ => runs.push(index..index + 1),
            })?;
        for run in runs {
            self.excuse(run, turn);
        }
        Ok(count)
    }

    fn excuse(&mut self, indexes: Range<u64>, turn: &mut Turn) {
        let levels = u64::from(self.load.priorities);
        for new in self.excused.gaps_in(indexes.clone()) {
            for priority in 0..self.load.priorities {
                let number_from =
                    |index: u64| index.saturating_sub(priority.into()).div_ceil(levels);
                let excuse = Excuse {
                    series_id: SeriesId::new(turn.shared.run_id, self.id, priority),
                    numbers: number_from(new.start)..number_from(new.end),
                };
                for queue in self.queues {
                    queue.post_excuse(&excuse);
                }
            }
        }
        self.excused.insert_range(indexes);
        turn.shared.excuses_posted.add(1);
        turn.has_news = true;
    }

    fn report_settled(&mut self) {
        let settled = self.sent - self.confirms.outstanding();
        self.shared.settled.add(settled - self.settled);
        self.settled = settled;
    }
}
