//! One AMQP connection. It is set up by blocking calls, and then handed to a worker, which drives
//! it without blocking.

use std::io::{self, ErrorKind};
use std::mem;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use lepus::protocols::amqp091::codec::{Frame, FrameKind, Method, MethodId, PROTOCOL_HEADER};
use mio::event::Event;
use mio::{Interest, Registry, Token};

use super::transport::Transport;
use super::{Broker, Disconnect, Refusal};

/// The channel of a connection that has only one.
pub const CHANNEL: u16 = 1;

pub(super) const FRAME_MAX: u32 = 128 * 1024;

const DROPPED: Disconnect = Disconnect("the broker dropped the connection without closing it");

/// The input buffer starts small, since there may be thousands, and doubles whenever a read fills
/// it. The largest holds two whole frames and stays in a core's cache.
const INPUT_BYTES: std::ops::Range<usize> = 8 * 1024..2 * (FRAME_MAX as usize + 4096);

pub struct ConnectionSettings {
    /// Shows in the broker's list of connections.
    pub name: String,
    pub channels: u16,
    pub heartbeat_seconds: u16,
}

pub struct Connection {
    transport: Transport,
    input: Vec<u8>,
    input_bytes: usize,
    /// Frames to send with the next `flush`.
    pub out: Vec<u8>,
    pub frame_max: u32,
    /// Which of the broker's nodes it goes to.
    pub node: usize,
    /// The product and version that the broker reports.
    pub server: String,
    // Readiness is edge-triggered, so it is remembered until a call would block.
    readable: bool,
    writable: bool,
    hung_up: bool,
}

impl Connection {
    pub const CLOSE_CHANNEL: Method<'static> = Method::ChannelClose {
        reply_code: 200,
        reply_text: "done",
        class_id: 0,
        method_id: 0,
    };
    pub const CLOSE_CONNECTION: Method<'static> = Method::ConnectionClose {
        reply_code: 200,
        reply_text: "done",
        class_id: 0,
        method_id: 0,
    };

    /// A connection with one channel, for blocking calls, to the first node that takes it.
    pub fn open_any(broker: &Broker, name: &str) -> Result<Self> {
        let open = |node| Self::open_plain(broker, node, name, broker.timeout_per_node());
        let mut result = open(0);
        for node in 1..broker.nodes.len() {
            result = result.or_else(|error| open(node).or(Err(error)));
        }
        result
    }

    /// A connection with one channel, for blocking calls. `timeout` is for opening it.
    pub fn open_plain(broker: &Broker, node: usize, name: &str, timeout: Duration) -> Result<Self> {
        let settings = ConnectionSettings {
            name: name.into(),
            channels: 1,
            heartbeat_seconds: 0,
        };
        let connection = Self::open(broker, node, &settings, timeout)?;
        connection.set_timeout(broker.timeout)?;
        Ok(connection)
    }

    /// Connects, logs in and opens the channels, which are numbered from 1.
    pub fn open(
        broker: &Broker,
        node: usize,
        settings: &ConnectionSettings,
        timeout: Duration,
    ) -> Result<Self> {
        let address = &broker.nodes[node].address;
        let mut connection = Self {
            transport: Transport::connect(&broker.nodes[node], timeout)
                .with_context(|| format!("cannot connect to {}", address.host_and_port))?,
            node,
            input: vec![0; INPUT_BYTES.start],
            input_bytes: 0,
            out: PROTOCOL_HEADER.to_vec(),
            frame_max: FRAME_MAX,
            server: String::new(),
            readable: true,
            writable: true,
            hung_up: false,
        };
        connection.shake_hands(address, settings)?;
        for channel in 1..=settings.channels {
            connection.call_on(channel, Method::ChannelOpen, MethodId::CHANNEL_OPEN_OK)?;
        }
        Ok(connection)
    }

    pub fn set_timeout(&self, timeout: Duration) -> io::Result<()> {
        self.transport.set_read_timeout(timeout)
    }

    /// Sends a method on the first channel, and blocks until its reply.
    pub fn call(&mut self, request: Method, reply: MethodId) -> Result<()> {
        self.call_on(CHANNEL, request, reply)
    }

    pub fn call_on(&mut self, channel: u16, request: Method, reply: MethodId) -> Result<()> {
        request.write(channel, &mut self.out);
        self.expect(reply)
    }

    pub(super) fn expect(&mut self, reply: MethodId) -> Result<()> {
        self.wait_for(|method| (method.id() == reply).then_some(()))
    }

    /// Sends `out`, and blocks until a method that `pick` accepts.
    pub fn wait_for<T>(&mut self, pick: impl Fn(Method) -> Option<T>) -> Result<T> {
        let mut picked = None;
        loop {
            self.flush()?;
            self.readable = true;
            let answered = self.receive(|frame, out| {
                if frame.kind == FrameKind::Method {
                    let method = Method::parse(frame.payload)?;
                    Refusal::check(&method, frame.channel, out)?;
                    picked = picked.take().or_else(|| pick(method));
                }
                Ok(())
            })?;
            ensure!(answered, "the broker did not answer in time");
            if let Some(picked) = picked {
                return Ok(picked);
            }
        }
    }

    pub fn close(mut self) -> Result<()> {
        Self::CLOSE_CONNECTION.write(0, &mut self.out);
        self.expect(MethodId::CONNECTION_CLOSE_OK)
    }

    /// Lets the broker know that the connection is given up, so that it takes back its deliveries.
    pub fn shut_down(&self) {
        self.transport.shut_down();
    }

    /// From here on no call blocks.
    pub fn register(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        registry.register(
            self.transport.make_nonblocking()?,
            token,
            Interest::READABLE | Interest::WRITABLE,
        )
    }

    pub fn note(&mut self, event: &Event) {
        self.readable |= event.is_readable();
        self.writable |= event.is_writable();
        if event.is_read_closed() || event.is_error() {
            self.note_hang_up();
        }
    }

    /// No further event will come, so reading goes on to the end of the stream.
    pub fn note_hang_up(&mut self) {
        (self.hung_up, self.readable) = (true, true);
    }

    /// Reads once and hands over each whole frame. Returns whether anything was read.
    fn receive(&mut self, handle: impl FnMut(Frame, &mut Vec<u8>) -> Result<()>) -> Result<bool> {
        let has_read = self.read()?;
        self.take_frames(handle)?;
        Ok(has_read)
    }

    /// Reads once, if the socket may have something. Returns whether it had.
    #[inline]
    pub fn read(&mut self) -> Result<bool> {
        while self.readable {
            match self.transport.read(&mut self.input[self.input_bytes..]) {
                Ok(0) => bail!(DROPPED),
                Ok(count) => {
                    self.input_bytes += count;
                    if self.input_bytes == self.input.len() {
                        self.input
                            .resize((2 * self.input_bytes).min(INPUT_BYTES.end), 0);
                    } else if self.transport.short_read_drains() {
                        self.readable = self.hung_up;
                    }
                    return Ok(true);
                }
                Err(error) => self.readable = may_retry(error)?,
            }
        }
        Ok(false)
    }

    /// Hands each whole frame that has been read to `handle`, with the buffer for replies.
    #[inline(always)]
    pub fn take_frames(
        &mut self,
        mut handle: impl FnMut(Frame, &mut Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let input = &self.input[..self.input_bytes];
        let mut used = 0;
        // The frame is not passed through a combinator, which would move it through memory.
        let result = loop {
            match Frame::parse(&input[used..], FRAME_MAX) {
                Ok(Some((frame, frame_bytes))) => {
                    used += frame_bytes;
                    if let Err(error) = handle(frame, &mut self.out) {
                        break Err(error);
                    }
                }
                Ok(None) => break Ok(()),
                Err(error) => {
                    break Err(error).context("the broker sent something that is not a frame");
                }
            }
        };
        if used > 0 {
            self.input.copy_within(used..self.input_bytes, 0);
            self.input_bytes -= used;
        }
        result
    }

    /// Writes as much of `bytes` as the socket takes, ahead of `out`, and returns how much that
    /// was.
    pub fn write(&mut self, bytes: &[u8]) -> Result<usize> {
        let mut written = 0;
        while self.writable && written < bytes.len() {
            match self.transport.write(&bytes[written..]) {
                Ok(count) => written += count,
                Err(error) => self.writable = may_retry(error)?,
            }
        }
        Ok(written)
    }

    /// Writes what it can of `out`. Returns whether everything so far has reached the socket.
    #[inline]
    pub fn flush(&mut self) -> Result<bool> {
        if !self.out.is_empty() {
            let mut out = mem::take(&mut self.out);
            out.drain(..self.write(&out)?);
            self.out = out;
        }
        while self.writable {
            match self.transport.flush() {
                Ok(()) => return Ok(true),
                Err(error) => self.writable = may_retry(error)?,
            }
        }
        Ok(false)
    }
}

/// Returns whether to repeat the call: yes after a signal, and no if it would block. Any other
/// error ends the connection.
fn may_retry(error: io::Error) -> Result<bool> {
    match error.kind() {
        ErrorKind::Interrupted => Ok(true),
        ErrorKind::WouldBlock => Ok(false),
        _ => Err(anyhow!(error).context(DROPPED)),
    }
}
