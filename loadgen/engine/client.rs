//! One connection under load: it passes frames to its publishers or consumers, and deals with the
//! rest itself.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use lepus::protocols::amqp091::codec::{Frame, FrameKind, Method, ReplyCode, write_heartbeat};

use super::consumer::Consumer;
use super::dialer::Dialer;
use super::publisher::Publisher;
use super::turn::{Report, Turn};
use crate::client::{Connection, Disconnect, Refusal};

/// A heartbeat tick comes twice in each interval, and a broker may be silent for two intervals.
const MOST_SILENT_TICKS: u8 = 4;

/// Call `start`, and then `take_turn` until it `is_closed`. After an error that `is_outage`, call
/// `disconnect`, and later give it a new connection and `start` it again.
pub struct Client<'a> {
    pub connection: Connection,
    pub dialer: Arc<Dialer>,
    role: Role<'a>,
    status: Status,
    /// The publisher whose turn comes first. Only it can be in the middle of a batch.
    first_publisher: usize,
    /// Whether a slow consumer has all the deliveries that it will hold.
    is_full: bool,
    silent_ticks: u8,
}

/// One for each channel, in their order.
pub enum Role<'a> {
    Publishers(Vec<Publisher<'a>>),
    Consumers(Vec<Consumer<'a>>),
}

/// What the frames that are not about messages change.
#[derive(Default)]
struct Status {
    state: State,
    /// The channels close first: their close-oks show that the broker has dealt with every publish
    /// and ack.
    open_channels: u16,
    is_blocked: bool,
    unanswered_consumes: usize,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum State {
    #[default]
    Disconnected,
    Open,
    /// The publishers have closed their channels.
    Closing,
    Closed,
}

impl<'a> Client<'a> {
    pub fn new(connection: Connection, dialer: Arc<Dialer>, role: Role<'a>) -> Self {
        Self {
            connection,
            dialer,
            role,
            status: Status::default(),
            first_publisher: 0,
            is_full: false,
            silent_ticks: 0,
        }
    }

    pub fn start(&mut self) {
        self.status.state = State::Open;
        self.status.open_channels = self.dialer.channels();
        self.silent_ticks = 0;
        if let Role::Consumers(consumers) = &mut self.role {
            for consumer in consumers.iter_mut().filter(|c| !c.has_reached_count()) {
                consumer.subscribe(&mut self.connection.out);
                self.status.unanswered_consumes += 1;
            }
        }
    }

    /// Whether it has a connection, on which the broker has accepted all its consumers.
    pub fn is_established(&self) -> bool {
        self.status.state != State::Disconnected && self.status.unanswered_consumes == 0
    }

    pub fn is_closed(&self) -> bool {
        self.status.state == State::Closed
    }

    fn is_connected(&self) -> bool {
        !matches!(self.status.state, State::Disconnected | State::Closed)
    }

    /// Reads once and writes once for each channel, so that no connection keeps the others waiting.
    /// Returns whether it did anything.
    #[inline]
    pub fn take_turn(&mut self, turn: &mut Turn) -> Result<bool> {
        if !self.is_connected() {
            return Ok(false);
        }
        let has_read = !self.is_full && self.receive(turn)?;
        if self.is_closed() {
            return Ok(true);
        }
        match self.send(turn) {
            Ok(has_worked) => Ok(has_read || has_worked),
            // The broker may have given its reason before it hung up.
            Err(error) if error.is::<Disconnect>() => {
                self.connection.note_hang_up();
                while self.receive(turn)? {}
                Err(error)
            }
            Err(error) => Err(error),
        }
    }

    #[inline]
    fn receive(&mut self, turn: &mut Turn) -> Result<bool> {
        if !self.connection.read()? {
            return Ok(false);
        }
        turn.read_clock();
        self.silent_ticks = 0;
        let connection = &mut self.connection;
        match &mut self.role {
            Role::Consumers(all) => receive_deliveries(connection, all, &mut self.status, turn)?,
            Role::Publishers(all) => receive_confirms(connection, all, &mut self.status, turn)?,
        }
        Ok(true)
    }

    #[inline]
    fn send(&mut self, turn: &mut Turn) -> Result<bool> {
        let mut has_worked = false;
        match &mut self.role {
            _ if self.status.state != State::Open => {}
            Role::Publishers(publishers)
                if !turn.is_closing || publishers[self.first_publisher].is_mid_batch() =>
            {
                let count = publishers.len();
                for index in (self.first_publisher..count).chain(0..self.first_publisher) {
                    has_worked |= publishers[index].send(&mut self.connection, turn)?;
                    if publishers[index].is_mid_batch() {
                        self.first_publisher = index;
                        return Ok(has_worked);
                    }
                }
                self.first_publisher += 1;
                if self.first_publisher == count {
                    self.first_publisher = 0;
                }
                return Ok(has_worked);
            }
            Role::Publishers(_) => {
                for channel in 1..=self.status.open_channels {
                    Connection::CLOSE_CHANNEL.write(channel, &mut self.connection.out);
                }
                self.status.state = State::Closing;
            }
            Role::Consumers(consumers) => {
                for consumer in consumers.iter_mut() {
                    has_worked |= consumer.work(&mut self.connection.out, turn)?;
                }
                self.is_full = consumers.iter().any(Consumer::is_full);
            }
        }
        self.connection.flush()?;
        Ok(has_worked)
    }

    pub fn on_heartbeat_tick(&mut self) -> Result<()> {
        if !self.is_connected() {
            return Ok(());
        }
        if self.connection.out.is_empty() {
            write_heartbeat(&mut self.connection.out);
        }
        self.silent_ticks += u8::from(!self.is_full);
        if self.silent_ticks > MOST_SILENT_TICKS {
            bail!(Disconnect("the broker missed its heartbeats"));
        }
        Ok(())
    }

    /// The least time that the broker has been silent. It is zero unless it missed its heartbeats.
    pub fn missed_heartbeats_for(&self) -> Duration {
        if self.silent_ticks <= MOST_SILENT_TICKS {
            return Duration::ZERO;
        }
        self.dialer.broker.heartbeat_tick() * MOST_SILENT_TICKS.into()
    }

    /// Whether a new connection, perhaps to another node, may get past the error.
    pub fn is_outage(&self, error: &anyhow::Error) -> bool {
        // A classic queue is not found while its node is down.
        let is_consumer = matches!(self.role, Role::Consumers(_));
        error.is::<Disconnect>()
            || Refusal::is(error, ReplyCode::ConnectionForced)
            || Refusal::is(error, ReplyCode::InternalError)
            || (is_consumer && Refusal::is(error, ReplyCode::NotFound))
    }

    pub fn disconnect(&mut self, turn: &mut Turn) -> Result<()> {
        self.connection.shut_down();
        self.is_full = false;
        if mem::take(&mut self.status).is_blocked {
            turn.report(Report::Unblocked);
        }
        match &mut self.role {
            Role::Publishers(all) => all.iter_mut().try_for_each(|one| one.on_disconnect(turn)),
            Role::Consumers(all) => all.iter_mut().try_for_each(|one| one.on_disconnect(turn)),
        }
    }

    /// Some connection of the run was lost, or has come back.
    pub fn on_outage(&mut self, turn: &mut Turn) {
        if let Role::Publishers(publishers) = &mut self.role {
            for publisher in publishers {
                publisher.on_outage(turn);
            }
        }
    }
}

#[inline(never)]
fn receive_deliveries(
    connection: &mut Connection,
    consumers: &mut [Consumer],
    status: &mut Status,
    turn: &mut Turn,
) -> Result<()> {
    let result = connection.take_frames(|frame, out| {
        let Some(consumer) = on_channel(consumers, frame.channel) else {
            return status.on_connection_frame(frame.kind, frame.payload, out, turn);
        };
        match frame.kind {
            FrameKind::Method => match Method::parse(frame.payload)? {
                Method::BasicDeliver {
                    delivery_tag,
                    redelivered,
                    ..
                } => consumer.on_deliver(delivery_tag, redelivered),
                Method::TxCommitOk => consumer.on_commit_ok(turn),
                _ => status.on_method(frame.channel, frame.payload, out, turn)?,
            },
            FrameKind::Header => consumer.on_header(frame.payload, out, turn)?,
            FrameKind::Body => consumer.on_body(frame.payload, out, turn)?,
            FrameKind::Heartbeat => {}
        }
        Ok(())
    });
    for consumer in consumers {
        consumer.after_read(turn);
    }
    result
}

#[inline(never)]
fn receive_confirms(
    connection: &mut Connection,
    publishers: &mut [Publisher],
    status: &mut Status,
    turn: &mut Turn,
) -> Result<()> {
    let result = connection.take_frames(|frame: Frame, out| {
        let Some(publisher) = on_channel(publishers, frame.channel) else {
            return status.on_connection_frame(frame.kind, frame.payload, out, turn);
        };
        if frame.kind != FrameKind::Method {
            return Ok(());
        }
        match Method::parse(frame.payload)? {
            Method::BasicAck {
                delivery_tag,
                multiple,
            } => publisher.on_ack(delivery_tag, multiple, turn),
            Method::BasicNack {
                delivery_tag,
                multiple,
                ..
            } => publisher.on_nack(delivery_tag, multiple, turn),
            Method::TxCommitOk => publisher.on_commit_ok(turn),
            Method::BasicReturn { .. } => publisher.on_return(),
            _ => status.on_method(frame.channel, frame.payload, out, turn),
        }
    });
    for publisher in publishers {
        publisher.after_read(turn);
    }
    result
}

/// Channel 0 is the connection's own.
#[inline(always)]
fn on_channel<T>(all: &mut [T], channel: u16) -> Option<&mut T> {
    all.get_mut(usize::from(channel).wrapping_sub(1))
}

impl Status {
    #[cold]
    fn on_connection_frame(
        &mut self,
        kind: FrameKind,
        payload: &[u8],
        out: &mut Vec<u8>,
        turn: &Turn,
    ) -> Result<()> {
        match kind {
            FrameKind::Method => self.on_method(0, payload, out, turn),
            FrameKind::Heartbeat => {
                write_heartbeat(out);
                Ok(())
            }
            FrameKind::Header | FrameKind::Body => {
                bail!("the broker sent a message on a channel that is not open")
            }
        }
    }

    /// Any method that is not about a message.
    #[cold]
    fn on_method(
        &mut self,
        channel: u16,
        payload: &[u8],
        out: &mut Vec<u8>,
        turn: &Turn,
    ) -> Result<()> {
        match Method::parse(payload)? {
            Method::BasicConsumeOk { .. } => {
                self.unanswered_consumes = (self.unanswered_consumes.checked_sub(1))
                    .context("the broker answered a consume that was not sent")?;
            }
            Method::ChannelCloseOk => {
                self.open_channels = self.open_channels.saturating_sub(1);
                if self.open_channels == 0 {
                    Connection::CLOSE_CONNECTION.write(0, out);
                }
            }
            Method::ConnectionCloseOk => self.state = State::Closed,
            Method::ConnectionBlocked { reason } if !self.is_blocked => {
                self.is_blocked = true;
                turn.report(Report::Blocked(reason.replace(char::is_control, " ")));
            }
            Method::ConnectionUnblocked if self.is_blocked => {
                self.is_blocked = false;
                turn.report(Report::Unblocked);
            }
            Method::BasicCancel { .. } => bail!(Disconnect(
                "the broker cancelled a consumer; its queue may have been deleted"
            )),
            method => Refusal::check(&method, channel, out)?,
        }
        Ok(())
    }
}
