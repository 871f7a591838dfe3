//! One connection under load: it passes frames to its publisher or consumer, and deals with the
//! rest itself.

use anyhow::{Result, bail};
use lepus::protocols::amqp091::codec::{Frame, FrameKind, Method, write_heartbeat};

use super::consumer::Consumer;
use super::publisher::Publisher;
use super::worker::{Report, Turn};
use crate::client::{CHANNEL, Connection, Refusal};

pub struct Client<'a> {
    pub connection: Connection,
    role: Role<'a>,
    state: State,
}

pub enum Role<'a> {
    Publisher(Publisher<'a>),
    Consumer(Consumer<'a>),
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Open,
    Closing,
    Closed,
}

impl<'a> Client<'a> {
    pub fn new(connection: Connection, role: Role<'a>) -> Self {
        Self {
            connection,
            role,
            state: State::Open,
        }
    }

    pub fn is_closed(&self) -> bool {
        self.state == State::Closed
    }

    /// Reads once and writes once, so that no connection keeps the others waiting. Returns whether
    /// it did either.
    pub fn take_turn(&mut self, turn: &mut Turn) -> Result<bool> {
        if self.is_closed() {
            return Ok(false);
        }
        let has_read = self.receive(turn)?;
        if self.is_closed() {
            return Ok(true);
        }
        match self.send(turn) {
            Ok(has_written) => Ok(has_read || has_written),
            // The broker may have given its reason before it hung up.
            Err(error) => {
                self.connection.note_hang_up();
                while self.receive(turn)? {}
                Err(error)
            }
        }
    }

    fn receive(&mut self, turn: &mut Turn) -> Result<bool> {
        if !self.connection.read()? {
            return Ok(false);
        }
        turn.read_clock();
        let state = &mut self.state;
        match &mut self.role {
            Role::Consumer(consumer) => {
                let result = self.connection.take_frames(|frame, out| match frame.kind {
                    FrameKind::Method => match Method::parse(frame.payload)? {
                        Method::BasicDeliver {
                            delivery_tag,
                            redelivered,
                            ..
                        } => {
                            consumer.on_deliver(delivery_tag, redelivered);
                            Ok(())
                        }
                        _ => state.on_other(frame, out, turn),
                    },
                    FrameKind::Header => consumer.on_header(frame.payload, out, turn),
                    FrameKind::Body => consumer.on_body(frame.payload, out, turn),
                    FrameKind::Heartbeat => state.on_other(frame, out, turn),
                });
                consumer.after_read(turn);
                result?;
            }
            Role::Publisher(publisher) => {
                let result = self.connection.take_frames(|frame, out| match frame.kind {
                    FrameKind::Method => match Method::parse(frame.payload)? {
                        Method::BasicAck {
                            delivery_tag,
                            multiple,
                        } => publisher.on_ack(delivery_tag, multiple, turn),
                        Method::BasicNack {
                            delivery_tag,
                            multiple,
                            ..
                        } => publisher.on_nack(delivery_tag, multiple),
                        _ => state.on_other(frame, out, turn),
                    },
                    _ => state.on_other(frame, out, turn),
                });
                publisher.after_read(turn);
                result?;
            }
        }
        Ok(true)
    }

    fn send(&mut self, turn: &mut Turn) -> Result<bool> {
        match &mut self.role {
            _ if self.state != State::Open => {}
            Role::Publisher(publisher) if !turn.is_closing || publisher.is_mid_batch() => {
                return publisher.send(&mut self.connection, turn);
            }
            Role::Consumer(consumer) if !turn.is_closing && !consumer.has_reached_count() => {}
            role => {
                if let Role::Consumer(consumer) = role {
                    consumer.finish(&mut self.connection.out);
                }
                // The channel first: its close-ok shows that the broker has dealt with every
                // publish and ack.
                Connection::CLOSE_CHANNEL.write(CHANNEL, &mut self.connection.out);
                self.state = State::Closing;
            }
        }
        self.connection.flush()?;
        Ok(false)
    }
}

impl State {
    /// Any frame that is not part of a delivery or a confirm.
    #[cold]
    fn on_other(&mut self, frame: Frame, out: &mut Vec<u8>, turn: &Turn) -> Result<()> {
        match frame.kind {
            FrameKind::Heartbeat => write_heartbeat(out),
            FrameKind::Header | FrameKind::Body => {}
            FrameKind::Method => match Method::parse(frame.payload)? {
                Method::ChannelCloseOk => Connection::CLOSE_CONNECTION.write(0, out),
                Method::ConnectionCloseOk => *self = Self::Closed,
                Method::ConnectionBlocked { reason } => {
                    turn.report(Report::Blocked(reason.replace(char::is_control, " ")));
                }
                Method::ConnectionUnblocked => turn.report(Report::Unblocked),
                Method::BasicCancel { .. } => {
                    bail!("the broker cancelled a consumer; its queue may have been deleted")
                }
                Method::BasicReturn { .. } => {
                    bail!("the broker returned a message; its queue may have been deleted")
                }
                method => Refusal::check(&method, out)?,
            },
        }
        Ok(())
    }
}
