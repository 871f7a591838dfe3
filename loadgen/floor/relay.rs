//! The bare relay. It passes the bytes of each publisher to the consumers of its queues, with one
//! read and one write, and does nothing that a broker could leave out.

use std::io::{self, ErrorKind};
use std::time::Duration;

use super::pattern::{ACK_BYTES, Pattern};
use super::socket::{CHUNK_BYTES, Socket, Sockets};

#[derive(Clone, Default)]
struct Publisher {
    read_bytes: u64,
    confirmed: u64,
    /// The latest confirm, which starts with the count of messages that it covers.
    confirm: [u8; ACK_BYTES],
    unwritten_confirm_bytes: usize,
}

#[derive(Clone, Default)]
struct Consumer {
    /// What the socket or the prefetch has held back. No more is read for it meanwhile.
    held: Vec<u8>,
    held_from: usize,
    written_bytes: u64,
    ack_bytes: u64,
}

/// Relays until the load closes its connections.
pub fn run(pattern: &Pattern, sockets: Sockets) -> io::Result<()> {
    match relay(pattern, sockets) {
        Err(error)
            if matches!(
                error.kind(),
                ErrorKind::ConnectionReset | ErrorKind::BrokenPipe
            ) =>
        {
            Ok(())
        }
        result => result,
    }
}

fn relay(pattern: &Pattern, mut sockets: Sockets) -> io::Result<()> {
    let load = &pattern.load;
    let mut publishers = vec![Publisher::default(); load.publishers];
    let mut consumers = vec![Consumer::default(); load.consumers];
    // For each queue, the consumer whose turn it is. It is past the last if the queue has none.
    let mut next_consumers: Vec<usize> = (0..load.queues).collect();
    let mut buffer = vec![0; CHUNK_BYTES];
    loop {
        let mut has_more = false;
        let (publisher_sockets, consumer_sockets) = sockets.all.split_at_mut(load.publishers);
        for (consumer, socket) in consumers.iter_mut().zip(&mut *consumer_sockets) {
            consumer.ack_bytes += socket.read(&mut buffer)? as u64;
            consumer.write_held(socket, pattern)?;
            has_more |= socket.is_readable;
        }
        for (index, socket) in publisher_sockets.iter_mut().enumerate() {
            let publisher = &mut publishers[index];
            if socket.is_readable {
                let targets = &mut next_consumers[load.queues_of(index)];
                let is_held = |&target: &usize| {
                    let consumer = consumers.get(target);
                    consumer.is_some_and(|consumer| !consumer.held.is_empty())
                };
                if !targets.iter().any(is_held) {
                    let count = socket.read(&mut buffer)?;
                    publisher.read_bytes += count as u64;
                    has_more |= socket.is_readable;
                    for target in targets.iter_mut().filter(|next| **next < load.consumers) {
                        let socket = &mut consumer_sockets[*target];
                        consumers[*target].forward(&buffer[..count], socket, pattern)?;
                        *target += load.queues;
                        if *target >= load.consumers {
                            *target %= load.queues;
                        }
                    }
                }
            }
            if load.confirm_window.is_some() {
                publisher.confirm(socket, pattern)?;
            }
        }
        sockets.wait(has_more.then_some(Duration::ZERO))?;
    }
}

impl Publisher {
    /// Sends one confirm for all the whole messages that have been read.
    fn confirm(&mut self, socket: &mut Socket, pattern: &Pattern) -> io::Result<()> {
        self.write_confirm(socket)?;
        let has_new_message = self.read_bytes >= (self.confirmed + 1) * pattern.message_bytes;
        if has_new_message && self.unwritten_confirm_bytes == 0 {
            self.confirmed = self.read_bytes / pattern.message_bytes;
            self.confirm[..8].copy_from_slice(&self.confirmed.to_le_bytes());
            self.unwritten_confirm_bytes = ACK_BYTES;
            self.write_confirm(socket)?;
        }
        Ok(())
    }

    fn write_confirm(&mut self, socket: &mut Socket) -> io::Result<()> {
        let unwritten = &self.confirm[ACK_BYTES - self.unwritten_confirm_bytes..];
        self.unwritten_confirm_bytes -= socket.write(unwritten)?;
        Ok(())
    }
}

impl Consumer {
    fn forward(&mut self, bytes: &[u8], socket: &mut Socket, pattern: &Pattern) -> io::Result<()> {
        debug_assert!(self.held.is_empty());
        let written = socket.write(self.within_prefetch(bytes, pattern))?;
        self.written_bytes += written as u64;
        self.held.extend_from_slice(&bytes[written..]);
        Ok(())
    }

    fn write_held(&mut self, socket: &mut Socket, pattern: &Pattern) -> io::Result<()> {
        if self.held.is_empty() {
            return Ok(());
        }
        let written = socket.write(self.within_prefetch(&self.held[self.held_from..], pattern))?;
        self.written_bytes += written as u64;
        self.held_from += written;
        if self.held_from == self.held.len() {
            self.held.clear();
            self.held_from = 0;
        }
        Ok(())
    }

    fn within_prefetch<'a>(&self, bytes: &'a [u8], pattern: &Pattern) -> &'a [u8] {
        let prefetch = u64::from(pattern.load.prefetch);
        let Some(ack_every) = pattern.load.ack_every.filter(|_| prefetch > 0) else {
            return bytes;
        };
        let acked = self.ack_bytes / ACK_BYTES as u64 * u64::from(ack_every);
        let room = (acked + prefetch) * pattern.message_bytes - self.written_bytes;
        &bytes[..bytes.len().min(room as usize)]
    }
}
