//! One AMQP connection with one channel. It is set up by blocking calls, and then handed to a
//! worker, which drives it without blocking.

use std::io::{self, ErrorKind};
use std::mem;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use lepus::message::{Table, TableView, Value};
use lepus::protocols::amqp091::codec::{
    Frame, FrameKind, Method, MethodId, PROTOCOL_HEADER, ReplyCode,
};
use mio::event::Event;
use mio::{Interest, Registry, Token};

use super::Broker;
use super::transport::Transport;

pub const CHANNEL: u16 = 1;

const FRAME_MAX: u32 = 128 * 1024;

/// The input buffer starts small, since there may be thousands, and doubles whenever a read fills
/// it. The largest holds two whole frames and stays in a core's cache.
const INPUT_BYTES: std::ops::Range<usize> = 8 * 1024..2 * (FRAME_MAX as usize + 4096);

/// The broker closed the channel or the connection.
#[derive(Debug, thiserror::Error)]
#[error("the broker closed the {scope}: {code} {text}")]
pub struct Refusal {
    scope: &'static str,
    pub code: u16,
    text: String,
}

impl Refusal {
    /// Answers a close from the broker and turns it into an error. Any other method passes.
    pub fn check(method: &Method, out: &mut Vec<u8>) -> Result<(), Self> {
        let (scope, code, text) = match *method {
            Method::ChannelClose {
                reply_code,
                reply_text,
                ..
            } => {
                Method::ChannelCloseOk.write(CHANNEL, out);
                ("channel", reply_code, reply_text)
            }
            Method::ConnectionClose {
                reply_code,
                reply_text,
                ..
            } => {
                Method::ConnectionCloseOk.write(0, out);
                ("connection", reply_code, reply_text)
            }
            _ => return Ok(()),
        };
        Err(Self {
            scope,
            code,
            text: text.replace(char::is_control, " "),
        })
    }

    pub fn is(error: &anyhow::Error, code: ReplyCode) -> bool {
        error
            .downcast_ref::<Self>()
            .is_some_and(|refusal| refusal.code == code.number())
    }
}

pub struct Connection {
    transport: Transport,
    input: Vec<u8>,
    input_bytes: usize,
    /// Frames to send with the next `flush`.
    pub out: Vec<u8>,
    pub frame_max: u32,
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

    /// Connects, logs in and opens the channel. `name` shows in the broker's list of connections.
    pub fn open(broker: &Broker, name: &str) -> Result<Self> {
        let address = &broker.address;
        let mut connection = Self {
            transport: Transport::connect(broker)
                .with_context(|| format!("cannot connect to {}", address.label))?,
            input: vec![0; INPUT_BYTES.start],
            input_bytes: 0,
            out: PROTOCOL_HEADER.to_vec(),
            frame_max: FRAME_MAX,
            server: String::new(),
            readable: true,
            writable: true,
            hung_up: false,
        };
        connection.server = connection
            .wait_for(|reply| match reply {
                Method::ConnectionStart {
                    server_properties, ..
                } => Some(describe(server_properties)),
                _ => None,
            })
            .with_context(|| {
                format!(
                    "{} did not greet in AMQP 0-9-1 (is it the right port and scheme?)",
                    address.label
                )
            })?;
        connection.log_in(broker, name).with_context(|| {
            format!("{} refused the login of '{}'", address.label, address.user)
        })?;
        Method::ConnectionOpen {
            virtual_host: &address.vhost,
        }
        .write(0, &mut connection.out);
        connection
            .expect(MethodId::CONNECTION_OPEN_OK)
            .with_context(|| {
                format!(
                    "{} refused to open the vhost '{}'",
                    address.label, address.vhost
                )
            })?;
        connection.call(Method::ChannelOpen, MethodId::CHANNEL_OPEN_OK)?;
        Ok(connection)
    }

    fn log_in(&mut self, broker: &Broker, name: &str) -> Result<()> {
        let capabilities = [
            "authentication_failure_close",
            "basic.nack",
            "connection.blocked",
            "consumer_cancel_notify",
        ];
        let properties = Table::from([
            ("product", "lepus-loadgen".into()),
            ("version", env!("CARGO_PKG_VERSION").into()),
            ("connection_name", format!("lepus-loadgen {name}").into()),
            (
                "capabilities",
                Value::Table(
                    capabilities
                        .into_iter()
                        .map(|name| (name, true.into()))
                        .collect(),
                ),
            ),
        ]);
        Method::ConnectionStartOk {
            client_properties: properties.encoded().view(),
            mechanism: "PLAIN",
            response: format!("\0{}\0{}", broker.address.user, broker.address.password).as_bytes(),
            locale: "en_US",
        }
        .write(0, &mut self.out);
        let offered = self.wait_for(|reply| match reply {
            Method::ConnectionTune { frame_max, .. } => Some(frame_max),
            _ => None,
        })?;
        self.frame_max = if offered == 0 {
            FRAME_MAX
        } else {
            offered.min(FRAME_MAX)
        };
        // No heartbeats: a run notices a silent broker by its own timeout.
        Method::ConnectionTuneOk {
            channel_max: 1,
            frame_max: self.frame_max,
            heartbeat: 0,
        }
        .write(0, &mut self.out);
        Ok(())
    }

    pub fn set_timeout(&self, timeout: Duration) -> io::Result<()> {
        self.transport.set_read_timeout(timeout)
    }

    /// Sends a method on the channel, and blocks until its reply.
    pub fn call(&mut self, request: Method, reply: MethodId) -> Result<()> {
        request.write(CHANNEL, &mut self.out);
        self.expect(reply)
    }

    fn expect(&mut self, reply: MethodId) -> Result<()> {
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
                    Refusal::check(&method, out)?;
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
                Ok(0) => bail!("the broker dropped the connection without closing it"),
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
    #[inline]
    pub fn take_frames(
        &mut self,
        mut handle: impl FnMut(Frame, &mut Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        let input = &self.input[..self.input_bytes];
        let mut used = 0;
        let mut result = Ok(());
        while result.is_ok()
            && let Some((frame, frame_bytes)) = Frame::parse(&input[used..], FRAME_MAX)
                .context("the broker sent something that is not a frame")?
        {
            used += frame_bytes;
            result = handle(frame, &mut self.out);
        }
        self.input.copy_within(used..self.input_bytes, 0);
        self.input_bytes -= used;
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
        _ => Err(anyhow!(error).context("the broker dropped the connection without closing it")),
    }
}

/// Lepus gives RabbitMQ as its product, for the sake of clients, and its own name and version as the
/// platform.
fn describe(properties: TableView) -> String {
    let text = |name| {
        properties
            .get(name)
            .and_then(|value| value.as_str())
            .unwrap_or("?")
    };
    let platform = text("platform");
    let server = if platform.starts_with("Lepus ") {
        platform.to_owned()
    } else {
        format!("{} {} on {platform}", text("product"), text("version"))
    };
    server.replace(char::is_control, " ")
}
