//! A consumer. It reads each delivery's frames, checks the message for duplicates and order,
//! records its latency and acks it.

use std::mem;

use anyhow::{Result, ensure};
use lepus::message::TableView;
use lepus::protocols::amqp091::codec::{ContentHeader, Method};

use super::payload_header::PayloadHeader;
use super::recorder::Counts;
use super::shared::LoadCounters;
use super::topology::Topology;
use super::worker::Turn;
use crate::client::CHANNEL;
use crate::scenario::Load;

/// Indexes that say which load and queue a consumer belongs to.
#[derive(Clone, Copy)]
pub struct ConsumerPosition {
    pub load: usize,
    pub queue: usize,
    /// The queue's tracker among those of the worker.
    pub tracker: usize,
    /// Its place among the queue's consumers.
    pub place: usize,
}

pub struct Consumer<'a> {
    load: &'a Load,
    shared: &'a LoadCounters,
    position: ConsumerPosition,
    delivery: Delivery,
    /// How many more messages it takes. Any beyond that stay unacked, and go back to the queue.
    wanted: u64,
    last_tag: u64,
    unacked: u16,
    may_ack: bool,
    received_in_read: u64,
    /// Those of `received_in_read` that this run published, without duplicates.
    own_in_read: u64,
}

/// The delivery whose frames are arriving.
#[derive(Default)]
struct Delivery {
    tag: u64,
    redelivered: bool,
    body_bytes: u64,
    arrived_bytes: u64,
    payload_header: Option<PayloadHeader>,
}

impl<'a> Consumer<'a> {
    /// Appends its `basic.consume` to `out`.
    pub fn new(
        topology: &'a Topology,
        position: ConsumerPosition,
        shared: &'a LoadCounters,
        out: &mut Vec<u8>,
    ) -> Self {
        let load = &topology.load;
        Method::BasicConsume {
            queue: &topology.queues[position.queue].name,
            consumer_tag: b"loadgen",
            no_local: false,
            no_ack: load.ack_every.is_none(),
            exclusive: false,
            nowait: false,
            arguments: TableView::EMPTY,
        }
        .write(CHANNEL, out);
        Self {
            load,
            shared,
            position,
            delivery: Delivery::default(),
            wanted: load.consume_count.unwrap_or(u64::MAX),
            last_tag: 0,
            unacked: 0,
            may_ack: load.ack_every.is_some(),
            received_in_read: 0,
            own_in_read: 0,
        }
    }

    pub fn has_reached_count(&self) -> bool {
        self.wanted == 0
    }

    #[inline]
    pub fn on_deliver(&mut self, tag: u64, redelivered: bool) {
        self.delivery = Delivery {
            tag,
            redelivered,
            ..Delivery::default()
        };
    }

    #[inline]
    pub fn on_header(&mut self, payload: &[u8], out: &mut Vec<u8>, turn: &mut Turn) -> Result<()> {
        self.delivery.body_bytes = ContentHeader::parse(payload)?.body_bytes;
        if self.delivery.body_bytes == 0 {
            self.accept(out, turn)
        } else {
            Ok(())
        }
    }

    #[inline]
    pub fn on_body(&mut self, payload: &[u8], out: &mut Vec<u8>, turn: &mut Turn) -> Result<()> {
        if self.delivery.arrived_bytes == 0 {
            self.delivery.payload_header = PayloadHeader::read(payload);
        }
        self.delivery.arrived_bytes += payload.len() as u64;
        if self.delivery.arrived_bytes >= self.delivery.body_bytes {
            self.accept(out, turn)
        } else {
            Ok(())
        }
    }

    #[inline]
    fn accept(&mut self, out: &mut Vec<u8>, turn: &mut Turn) -> Result<()> {
        if self.wanted == 0 {
            return Ok(());
        }
        self.wanted -= 1;
        self.received_in_read += 1;
        let Delivery {
            tag,
            redelivered,
            arrived_bytes,
            payload_header,
            ..
        } = self.delivery;
        if let Some(payload_header) = payload_header
            && turn.trackers[self.position.tracker].enter(
                payload_header,
                self.position.place,
                redelivered,
            )
            && payload_header.series_id.run() == turn.shared.run_id
        {
            let sent_bytes = self.load.body_bytes as u64;
            ensure!(
                arrived_bytes == sent_bytes,
                "a body of {sent_bytes} bytes came back with {arrived_bytes}"
            );
            self.own_in_read += 1;
            if payload_header.due >= turn.recorder.measure_from {
                let latencies = &mut turn.recorder.samples[self.position.load].end_to_end;
                latencies.record(
                    payload_header.series_id.priority(),
                    turn.now.saturating_sub(payload_header.due),
                    1,
                );
            }
        }
        if self.may_ack {
            self.last_tag = tag;
            self.unacked += 1;
            if Some(self.unacked) == self.load.ack_every {
                self.ack(out);
            }
        }
        Ok(())
    }

    #[inline]
    fn ack(&mut self, out: &mut Vec<u8>) {
        Method::BasicAck {
            delivery_tag: self.last_tag,
            multiple: self.unacked > 1,
        }
        .write(CHANNEL, out);
        self.unacked = 0;
    }

    pub fn after_read(&mut self, turn: &mut Turn) {
        let received = mem::take(&mut self.received_in_read);
        if received > 0 {
            turn.recorder.count(
                self.position.load,
                turn.now,
                Counts {
                    received,
                    ..Counts::default()
                },
            );
            turn.has_made_room = true;
            self.shared.queues[self.position.queue]
                .received
                .add(mem::take(&mut self.own_in_read));
            self.shared.received.add(received);
            self.shared
                .consumers_done
                .add(self.has_reached_count().into());
        }
    }

    /// Acks what it has taken, before its channel closes.
    pub fn finish(&mut self, out: &mut Vec<u8>) {
        if self.unacked > 0 {
            self.ack(out);
        }
        if mem::take(&mut self.may_ack) {
            self.wanted = 0;
        }
    }
}
