//! A consumer: one channel. It reads each delivery's frames, checks the message for duplicates and
//! order, records its latency and settles it.

use std::mem;

use anyhow::{Result, anyhow};
use lepus::protocols::amqp091::codec::{ContentHeader, Method};

use super::backlog::{Backlog, Step};
use super::delivery_tracker::Arrival;
use super::payload_header::PayloadHeader;
use super::recorder::Counts;
use super::shared::{LoadCounters, NEVER};
use super::topology::Topology;
use super::turn::Turn;
use crate::client::Connection;
use crate::scenario::{Load, Settlement, table_of};

/// Indexes that say which load and queue a consumer belongs to.
#[derive(Clone, Copy)]
pub struct ConsumerPosition {
    pub load: usize,
    pub queue: usize,
    /// The queue's tracker among those of the worker.
    pub tracker: usize,
    /// Its place among the queue's consumers.
    pub place: usize,
    pub channel: u16,
}

/// Call `subscribe` on each new connection. In each turn, give it the frames that have arrived,
/// then call `after_read`, and then `work`. It closes its own channel.
pub struct Consumer<'a> {
    load: &'a Load,
    queue_name: &'a str,
    shared: &'a LoadCounters,
    position: ConsumerPosition,
    delivery: Delivery,
    /// Only a slow consumer has one.
    backlog: Option<Box<Backlog<'a>>>,
    /// How many more messages it takes. Any beyond that stay unacked, and go back to the queue.
    wanted: u64,
    is_finished: bool,
    last_tag: u64,
    unacked: u16,
    uncommitted: u16,
    received_in_read: u64,
    /// Those of `received_in_read` that the broker owed to this run.
    owed_in_read: u64,
}

/// A delivery whose frames are arriving, or have.
#[derive(Clone, Copy, Default)]
pub struct Delivery {
    pub tag: u64,
    redelivered: bool,
    body_bytes: u64,
    arrived_bytes: u64,
    payload_header: Option<PayloadHeader>,
}

impl<'a> Consumer<'a> {
    pub fn new(
        topology: &'a Topology,
        position: ConsumerPosition,
        shared: &'a LoadCounters,
    ) -> Self {
        let load = &topology.load;
        Self {
            load,
            queue_name: &topology.queues[position.queue].name,
            shared,
            position,
            delivery: Delivery::default(),
            backlog: None,
            wanted: load.consume_count.unwrap_or(u64::MAX),
            is_finished: false,
            last_tag: 0,
            unacked: 0,
            uncommitted: 0,
            received_in_read: 0,
            owed_in_read: 0,
        }
    }

    /// Appends its `basic.consume` to `out`.
    pub fn subscribe(&mut self, out: &mut Vec<u8>) {
        let load = self.load;
        self.backlog = load
            .has_slow_consumers()
            .then(|| Box::new(Backlog::new(load)));
        Method::BasicConsume {
            queue: self.queue_name,
            consumer_tag: b"loadgen",
            no_local: false,
            no_ack: load.ack_every.is_none(),
            exclusive: false,
            nowait: false,
            arguments: table_of(&load.consumer_arguments).encoded().view(),
        }
        .write(self.position.channel, out);
    }

    pub fn has_reached_count(&self) -> bool {
        self.wanted == 0
    }

    pub fn is_full(&self) -> bool {
        self.backlog.as_deref().is_some_and(Backlog::is_full)
    }

    #[inline(always)]
    pub fn on_deliver(&mut self, tag: u64, redelivered: bool) {
        self.delivery.tag = tag;
        self.delivery.redelivered = redelivered;
        self.delivery.arrived_bytes = 0;
    }

    #[inline(always)]
    pub fn on_header(&mut self, payload: &[u8], out: &mut Vec<u8>, turn: &mut Turn) -> Result<()> {
        self.delivery.body_bytes = ContentHeader::parse(payload)?.body_bytes;
        if self.delivery.body_bytes == 0 {
            self.on_empty_body(out, turn)
        } else {
            Ok(())
        }
    }

    #[cold]
    fn on_empty_body(&mut self, out: &mut Vec<u8>, turn: &mut Turn) -> Result<()> {
        self.on_body(&[], out, turn)
    }

    #[inline(always)]
    pub fn on_body(&mut self, payload: &[u8], out: &mut Vec<u8>, turn: &mut Turn) -> Result<()> {
        // A local copy stays in registers.
        let mut delivery = self.delivery;
        if delivery.arrived_bytes == 0 {
            delivery.payload_header = PayloadHeader::read(payload);
        }
        delivery.arrived_bytes += payload.len() as u64;
        if delivery.arrived_bytes < delivery.body_bytes {
            self.delivery = delivery;
        } else if self.wanted > 0 {
            match &mut self.backlog {
                None => {
                    self.take(delivery, turn)?;
                    self.settle(delivery.tag, out);
                }
                Some(backlog) => backlog.push(delivery, turn.now),
            }
        }
        Ok(())
    }

    pub fn on_commit_ok(&mut self, turn: &Turn) {
        if let Some(backlog) = &mut self.backlog {
            backlog.on_commit_ok(turn.now);
        }
    }

    /// Does what is due in a slow consumer, and finishes at its count or at the end of the run.
    /// Returns whether any delivery was worked on.
    #[inline]
    pub fn work(&mut self, out: &mut Vec<u8>, turn: &mut Turn) -> Result<bool> {
        let has_worked = self.backlog.is_some() && self.work_on_backlog(out, turn)?;
        if (turn.is_closing || self.has_reached_count()) && !self.is_finished {
            self.finish(out, turn)?;
        }
        Ok(has_worked)
    }

    #[inline(never)]
    fn work_on_backlog(&mut self, out: &mut Vec<u8>, turn: &mut Turn) -> Result<bool> {
        // After the stop it hurries, or a run could take hours to account for what it published.
        let must_hurry = self.load.publishers > 0 && turn.now >= turn.recorder.stop_at;
        let now = if must_hurry { NEVER } else { turn.now };
        let mut has_worked = false;
        while let Some(backlog) = &mut self.backlog {
            match backlog.next(now) {
                Step::Take(_) if self.wanted == 0 => self.backlog = None,
                Step::Take(delivery) => self.take(delivery, turn)?,
                Step::Settle { tag } => self.settle(tag, out),
                Step::WaitUntil(time) => {
                    turn.next_timeout = turn.next_timeout.min(time);
                    break;
                }
            }
            has_worked = true;
        }
        self.after_read(turn);
        Ok(has_worked)
    }

    /// The moment at which an application would see the message.
    #[inline(always)]
    fn take(&mut self, delivery: Delivery, turn: &mut Turn) -> Result<()> {
        self.wanted -= 1;
        self.received_in_read += 1;
        let Some(header) = delivery.payload_header else {
            return Ok(());
        };
        let tracker = &mut turn.trackers[self.position.tracker].tracker;
        let arrival = tracker.enter(header, self.position.place, delivery.redelivered);
        if arrival == Arrival::Again || header.series_id.run() != turn.shared.run_id {
            return Ok(());
        }
        let sent_bytes = self.load.body_bytes_at(header.due) as u64;
        if delivery.arrived_bytes != sent_bytes {
            return Err(wrong_size(sent_bytes, delivery.arrived_bytes));
        }
        self.owed_in_read += u64::from(arrival == Arrival::Owed);
        if header.due >= turn.recorder.measure_from {
            let latency = turn.now.saturating_sub(header.due);
            let latencies = &mut turn.recorder.samples[self.position.load].end_to_end;
            latencies.record(header.series_id.priority(), latency, 1);
        }
        Ok(())
    }

    #[inline(always)]
    fn settle(&mut self, tag: u64, out: &mut Vec<u8>) {
        let Some(ack_every) = self.load.ack_every else {
            return;
        };
        self.last_tag = tag;
        self.unacked += 1;
        if self.unacked == ack_every {
            self.answer(out);
        }
        if let Some(size) = self.load.consume_tx_size {
            self.uncommitted += 1;
            if self.uncommitted == size {
                self.answer_and_commit(out);
            }
        }
    }

    #[inline]
    fn answer(&mut self, out: &mut Vec<u8>) {
        let delivery_tag = self.last_tag;
        let multiple = mem::take(&mut self.unacked) > 1;
        let channel = self.position.channel;
        match self.load.settlement {
            Settlement::Ack => Method::BasicAck {
                delivery_tag,
                multiple,
            }
            .write(channel, out),
            settlement => Method::BasicNack {
                delivery_tag,
                multiple,
                requeue: settlement == Settlement::Requeue,
            }
            .write(channel, out),
        }
    }

    fn answer_and_commit(&mut self, out: &mut Vec<u8>) {
        if self.unacked > 0 {
            self.answer(out);
        }
        if mem::take(&mut self.uncommitted) > 0 {
            Method::TxCommit.write(self.position.channel, out);
            if let Some(backlog) = &mut self.backlog {
                backlog.on_commit();
            }
        }
    }

    #[inline]
    pub fn after_read(&mut self, turn: &mut Turn) {
        let received = mem::take(&mut self.received_in_read);
        if received > 0 {
            let counts = Counts {
                received,
                ..Counts::default()
            };
            turn.recorder.count(self.position.load, turn.now, counts);
            turn.has_made_room = true;
            self.shared.queues[self.position.queue]
                .received
                .add(mem::take(&mut self.owed_in_read));
            self.shared.received.add(received);
            self.shared
                .consumers_done
                .add(self.has_reached_count().into());
        }
    }

    /// Settles what it has taken, and closes its channel. The broker then takes back the rest,
    /// which other consumers may be waiting for.
    #[cold]
    fn finish(&mut self, out: &mut Vec<u8>, turn: &mut Turn) -> Result<()> {
        self.is_finished = true;
        if let Some(tag) = self.backlog.as_deref().and_then(Backlog::tag_in_hand) {
            self.settle(tag, out);
        }
        self.answer_and_commit(out);
        Connection::CLOSE_CHANNEL.write(self.position.channel, out);
        self.end_backlog(turn)?;
        if self.load.ack_every.is_some() {
            self.wanted = 0;
        }
        Ok(())
    }

    pub fn on_disconnect(&mut self, turn: &mut Turn) -> Result<()> {
        self.is_finished = false;
        self.unacked = 0;
        self.uncommitted = 0;
        self.end_backlog(turn)
    }

    /// The broker takes back the deliveries that wait, unless they were acked automatically.
    fn end_backlog(&mut self, turn: &mut Turn) -> Result<()> {
        let backlog = self.backlog.take();
        if let Some(backlog) = backlog.filter(|_| self.load.ack_every.is_none()) {
            for delivery in backlog.into_waiting() {
                self.take(delivery, turn)?;
            }
            self.after_read(turn);
        }
        Ok(())
    }
}

#[cold]
fn wrong_size(sent_bytes: u64, arrived_bytes: u64) -> anyhow::Error {
    anyhow!("a body of {sent_bytes} bytes came back with {arrived_bytes}")
}
