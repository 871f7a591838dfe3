//! The load on the bare relay. It keeps a scenario's windows, pace and acks, and checks nothing.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::Serialize;

use super::pattern::{ACK_BYTES, Pattern};
use super::socket::{CHUNK_BYTES, Socket, Sockets};
use crate::engine::{Latencies, NEVER, Nanos, Pace, Process, nanos, seconds, thread_cpu};

/// How often the load looks for an interrupt while it has nothing to do.
const LONGEST_SLEEP: Nanos = 50_000_000;

#[derive(Clone, Copy, Serialize)]
pub struct RelayRun {
    pub seconds: f64,
    pub throughput: f64,
    /// Only of a paced load with consumers.
    pub p99_us: Option<f64>,
    /// Of one core.
    pub cpu_percent: f64,
    pub load_cpu_percent: f64,
}

#[derive(Default)]
struct Publisher<'a> {
    pace: Option<Pace<'a>>,
    sent: u64,
    unwritten_bytes: u64,
    confirmed: u64,
    /// The start of a confirm whose end has not arrived.
    partial_confirm: Vec<u8>,
}

#[derive(Clone, Default)]
struct Consumer {
    read_bytes: u64,
    written_ack_bytes: u64,
}

#[derive(Clone, Default)]
struct Queue {
    published: u64,
    received: u64,
    received_bytes: u64,
    /// When each paced message that is under way was due.
    due_times: VecDeque<Nanos>,
}

/// The counters at one moment.
struct Reading {
    at: Nanos,
    messages: u64,
    process_cpu: Nanos,
    load_cpu: Nanos,
}

struct Driver<'a> {
    pattern: &'a Pattern,
    start: Instant,
    publishers: Vec<Publisher<'a>>,
    consumers: Vec<Consumer>,
    /// Those that have consumers.
    queues: Vec<Queue>,
    /// Read into, and written from. Its content means nothing.
    buffer: Vec<u8>,
    latencies: Latencies,
    /// When the load has something to do even if no socket becomes ready.
    wake_at: Nanos,
}

/// Returns `None` if it was interrupted. The relay must be the only other busy thread of the
/// process, since it is charged with the rest of the CPU time.
pub fn run(
    pattern: &Pattern,
    mut sockets: Sockets,
    is_interrupted: impl Fn() -> bool,
) -> Result<Option<RelayRun>> {
    let process = Process::find(std::process::id() as i32)?;
    let mut driver = Driver::new(pattern);
    let mut first = None;
    while !is_interrupted() {
        let now = driver.now();
        if first.is_none() && now >= nanos(pattern.warm_up) {
            driver.latencies = Latencies::new(1);
            first = Some(driver.reading(process));
        }
        let phase_end = match &first {
            Some(first) => first.at + nanos(pattern.duration),
            None => nanos(pattern.warm_up),
        };
        if let Some(first) = first.as_ref().filter(|_| now >= phase_end) {
            return Ok(Some(driver.conclude(first, &driver.reading(process))));
        }
        driver.wake_at = phase_end;
        driver.take_turn(&mut sockets.all, now)?;
        // epoll counts whole milliseconds, so the load polls through the last one.
        let sleep = driver.wake_at.saturating_sub(now).min(LONGEST_SLEEP);
        sockets.wait(Some(Duration::from_millis(sleep / 1_000_000)))?;
    }
    Ok(None)
}

impl<'a> Driver<'a> {
    fn new(pattern: &'a Pattern) -> Self {
        let load = &pattern.load;
        let publisher = |index| Publisher {
            pace: Pace::of(load, index),
            ..Publisher::default()
        };
        Self {
            pattern,
            start: Instant::now(),
            publishers: (0..load.publishers).map(publisher).collect(),
            consumers: vec![Consumer::default(); load.consumers],
            queues: vec![Queue::default(); load.queues.min(load.consumers)],
            buffer: vec![0; CHUNK_BYTES],
            latencies: Latencies::new(1),
            wake_at: NEVER,
        }
    }

    fn now(&self) -> Nanos {
        nanos(self.start.elapsed())
    }

    /// A publisher's turn follows that of a consumer of its queue, so that it sends as soon as
    /// there is room.
    fn take_turn(&mut self, sockets: &mut [Socket], now: Nanos) -> Result<()> {
        let (publishers, consumers) = sockets.split_at_mut(self.publishers.len());
        for index in 0..publishers.len().max(consumers.len()) {
            if let Some(socket) = consumers.get_mut(index) {
                self.consume(index, socket)?;
            }
            if let Some(socket) = publishers.get_mut(index) {
                self.read_confirms(index, socket)?;
                self.publish(index, socket, now)?;
            }
        }
        Ok(())
    }

    fn consume(&mut self, index: usize, socket: &mut Socket) -> Result<()> {
        let pattern = self.pattern;
        let count = socket.read(&mut self.buffer)? as u64;
        if count > 0 {
            self.consumers[index].read_bytes += count;
            self.count_received(index % pattern.load.queues, count);
            // There may be more to read, or room for a publisher whose turn has passed.
            self.wake_at = 0;
        }
        if let Some(ack_every) = pattern.load.ack_every {
            let consumer = &mut self.consumers[index];
            let acks = consumer.read_bytes / (pattern.message_bytes * u64::from(ack_every));
            let owed = (acks * ACK_BYTES as u64 - consumer.written_ack_bytes) as usize;
            let written = socket.write(&self.buffer[..owed.min(CHUNK_BYTES)])?;
            consumer.written_ack_bytes += written as u64;
        }
        Ok(())
    }

    fn count_received(&mut self, queue: usize, bytes: u64) {
        let now = self.pattern.load.is_paced().then(|| self.now());
        let queue = &mut self.queues[queue];
        queue.received_bytes += bytes;
        let arrived = queue.received_bytes / self.pattern.message_bytes - queue.received;
        queue.received += arrived;
        if let Some(now) = now {
            for due in queue.due_times.drain(..arrived as usize) {
                self.latencies.record(0, now.saturating_sub(due), 1);
            }
        }
    }

    fn read_confirms(&mut self, index: usize, socket: &mut Socket) -> Result<()> {
        let count = socket.read(&mut self.buffer)?;
        if count > 0 {
            let publisher = &mut self.publishers[index];
            let input = &mut publisher.partial_confirm;
            input.extend_from_slice(&self.buffer[..count]);
            let (confirms, _) = input.as_chunks::<ACK_BYTES>();
            let whole_bytes = confirms.len() * ACK_BYTES;
            if let Some(count) = confirms.last().and_then(|confirm| confirm.first_chunk()) {
                publisher.confirmed = u64::from_le_bytes(*count);
            }
            input.drain(..whole_bytes);
        }
        Ok(())
    }

    fn publish(&mut self, index: usize, socket: &mut Socket, now: Nanos) -> Result<()> {
        if self.publishers[index].unwritten_bytes == 0 {
            self.start_batch(index, now);
        }
        let publisher = &mut self.publishers[index];
        let chunk_bytes = CHUNK_BYTES.min(publisher.unwritten_bytes as usize);
        publisher.unwritten_bytes -= socket.write(&self.buffer[..chunk_bytes])? as u64;
        if chunk_bytes > 0 && socket.is_writable {
            let has_more = publisher.unwritten_bytes > 0 || self.room(index) > 0;
            if has_more {
                self.wake_at = 0;
            }
        }
        Ok(())
    }

    /// How many messages the windows let a publisher send.
    fn room(&self, index: usize) -> u64 {
        let load = &self.pattern.load;
        let publisher = &self.publishers[index];
        let mut room = load.confirm_window.map_or(u64::MAX, |window| {
            window - (publisher.sent - publisher.confirmed)
        });
        if let Some(limit) = load.in_flight {
            for queue in load.queues_of(index).filter_map(|at| self.queues.get(at)) {
                room = room.min(limit - (queue.published - queue.received));
            }
        }
        room
    }

    fn start_batch(&mut self, index: usize, now: Nanos) {
        let pattern = self.pattern;
        let mut count = self.room(index);
        if count == 0 {
            return;
        }
        count = count.min((CHUNK_BYTES as u64 / pattern.message_bytes).max(1));
        let publisher = &mut self.publishers[index];
        if let Some(pace) = &publisher.pace {
            count = count.min(pace.due_before(now).saturating_sub(publisher.sent));
            self.wake_at = self.wake_at.min(pace.due(publisher.sent + count));
        }
        let batch = publisher.sent..publisher.sent + count;
        for queue in pattern.load.queues_of(index) {
            let Some(queue) = self.queues.get_mut(queue) else {
                break;
            };
            queue.published += count;
            if let Some(pace) = &publisher.pace {
                let due_times = batch.clone().map(|number| pace.due(number));
                queue.due_times.extend(due_times);
            }
        }
        publisher.sent = batch.end;
        publisher.unwritten_bytes = count * pattern.message_bytes;
    }

    /// Counts messages at the furthest point that the load has, as a run does.
    fn reading(&self, process: Process) -> Reading {
        let publishers = self.publishers.iter();
        let messages = if !self.queues.is_empty() {
            self.queues.iter().map(|queue| queue.received).sum()
        } else if self.pattern.load.confirm_window.is_some() {
            publishers.map(|publisher| publisher.confirmed).sum()
        } else {
            publishers.map(|publisher| publisher.sent).sum()
        };
        Reading {
            at: self.now(),
            messages,
            process_cpu: process.cpu().unwrap_or(0),
            load_cpu: thread_cpu(),
        }
    }

    fn conclude(&self, first: &Reading, last: &Reading) -> RelayRun {
        let length = last.at - first.at;
        let percent = |cpu: Nanos| 100.0 * cpu as f64 / length as f64;
        let load_cpu = last.load_cpu - first.load_cpu;
        let latencies = self.latencies.overall();
        RelayRun {
            seconds: seconds(length),
            throughput: (last.messages - first.messages) as f64 / seconds(length),
            p99_us: (!latencies.is_empty()).then(|| latencies.value_at_quantile(0.99) as f64 / 1e3),
            cpu_percent: percent((last.process_cpu - first.process_cpu).saturating_sub(load_cpu)),
            load_cpu_percent: percent(load_cpu),
        }
    }
}
