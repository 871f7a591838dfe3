//! The client's side of a connection with one channel, which the broker opens to another broker.
//!
//! It takes the same [`Call`]s as the client core, and gives the same [`Answer`]s, so a bridge need
//! not know where its ends are. Nothing that the server sends may cause a panic.

mod handshake;
mod methods;

use std::mem;

pub(crate) use self::handshake::OutgoingLogin;
use super::codec::{
    AmqpError, Frame, FrameKind, Method, PROTOCOL_HEADER, ReplyCode, write_content, write_heartbeat,
};
use super::content_assembler::{ContentAssembler, take_content};
use super::heartbeat::Heartbeat;
use super::method_error::take_frame;
use crate::base::{Error, ErrorKind, SteadyTime};
use crate::catalog::IfUnroutable;
use crate::client::{Answer, Call};
use crate::message::{Message, Properties};

const CHANNEL: u16 = 1;

/// The most that RabbitMQ can be set to take.
const MAX_MESSAGE_BYTES: u64 = 512 << 20;

/// Give it input with [`handle_input`](Self::handle_input), write what
/// [`take_output`](Self::take_output) returns, and call [`handle_timeout`](Self::handle_timeout)
/// about twice a second. An error from any of these ends the connection.
///
/// The first [`Notice::Answered`] says that it is open. From then on, each [`Request`] must have
/// had its answer before the next is made. One that is refused closes the channel, and the next
/// request opens a new one.
pub(crate) struct Outgoing {
    /// `None` once the connection is open.
    login: Option<OutgoingLogin>,
    /// What the server calls its cluster.
    cluster_name: String,
    frame_max: u32,
    is_channel_open: bool,
    /// The message whose frames are arriving.
    content: Option<(Arrival, ContentAssembler)>,
    heartbeat: Heartbeat,
    output: Vec<u8>,
}

#[derive(Clone, Copy)]
pub(crate) enum Request<'a> {
    Call(Call<'a>),
    SetPrefetch(u16),
    SelectConfirms,
}

/// What the server has said.
pub(crate) enum Notice<'a> {
    /// A get that finds a message is answered with `Done`, after the message has arrived.
    Answered(Answer),
    Arrived(Arrival, Message<'a>),
    Confirmed(Confirm),
    Blocked(bool),
    ConsumerCancelled,
    ChannelClosed(Error),
}

/// Why a message has come.
#[derive(Clone, Copy)]
pub(crate) enum Arrival {
    Delivery { tag: u64, redelivered: bool },
    Get { tag: u64, redelivered: bool },
    Return,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Confirm {
    pub(crate) number: u64,
    /// Whether it also answers all earlier publishes that have had no answer.
    pub(crate) is_cumulative: bool,
    pub(crate) is_accepted: bool,
}

impl Outgoing {
    pub(crate) fn new(login: OutgoingLogin, now: SteadyTime) -> Self {
        Self {
            login: Some(login),
            cluster_name: String::new(),
            frame_max: handshake::FRAME_MAX,
            is_channel_open: false,
            content: None,
            heartbeat: Heartbeat::new(now),
            output: PROTOCOL_HEADER.to_vec(),
        }
    }

    pub(crate) fn cluster_name(&self) -> &str {
        &self.cluster_name
    }

    pub(crate) fn request(&mut self, request: Request) {
        if !mem::replace(&mut self.is_channel_open, true) {
            Method::ChannelOpen.write(CHANNEL, &mut self.output);
        }
        methods::of_request(request).write(CHANNEL, &mut self.output);
    }

    pub(crate) fn publish(&mut self, message: &Message, if_unroutable: IfUnroutable) {
        self.send(Method::BasicPublish {
            exchange: message.exchange,
            routing_key: message.routing_key,
            mandatory: if_unroutable == IfUnroutable::Return,
            immediate: false,
        });
        if self.is_channel_open {
            write_content(
                CHANNEL,
                message.properties,
                message.body,
                self.frame_max,
                &mut self.output,
            );
        }
    }

    pub(crate) fn ack(&mut self, delivery_tag: u64, multiple: bool) {
        self.send(Method::BasicAck {
            delivery_tag,
            multiple,
        });
    }

    /// The server's answer makes [`handle_input`](Self::handle_input) fail.
    pub(crate) fn close(&mut self) {
        self.is_channel_open = false;
        let close = Method::ConnectionClose {
            reply_code: ReplyCode::Success.number(),
            reply_text: "",
            class_id: 0,
            method_id: 0,
        };
        close.write(0, &mut self.output);
    }

    pub(crate) fn output_bytes(&self) -> usize {
        self.output.len()
    }

    /// Swaps the output with `buffer`, which is emptied first.
    pub(crate) fn take_output(&mut self, buffer: &mut Vec<u8>, now: SteadyTime) {
        buffer.clear();
        mem::swap(buffer, &mut self.output);
        if !buffer.is_empty() {
            self.heartbeat.mark_sent(now);
        }
    }

    /// `is_reading` is false while the caller leaves input unread, heartbeats included.
    pub(crate) fn handle_timeout(
        &mut self,
        is_reading: bool,
        now: SteadyTime,
    ) -> Result<(), Error> {
        if !is_reading {
            self.heartbeat.mark_peer_alive(now);
        }
        if self.heartbeat.is_peer_dead(now) {
            let seconds = self.heartbeat.silence_limit().as_secs();
            return Err(broken(format!(
                "it has sent nothing for {seconds} s, not even a heartbeat"
            )));
        }
        if self.heartbeat.is_send_due(now) && self.output.is_empty() {
            write_heartbeat(&mut self.output);
        }
        Ok(())
    }

    /// Takes the whole frames off `input`.
    pub(crate) fn handle_input(
        &mut self,
        input: &mut &[u8],
        now: SteadyTime,
        notify: &mut impl FnMut(Notice),
    ) -> Result<(), Error> {
        self.heartbeat.mark_peer_alive(now);
        while let Some(frame) = take_frame(input, self.frame_max).map_err(unreadable)? {
            match frame.kind {
                FrameKind::Heartbeat => {}
                FrameKind::Header | FrameKind::Body => self.handle_content(frame, notify)?,
                FrameKind::Method => {
                    let method = Method::parse(frame.payload).map_err(unreadable)?;
                    self.handle_method(method, input, notify)?;
                }
            }
        }
        Ok(())
    }

    fn send(&mut self, method: Method) {
        if self.is_channel_open {
            method.write(CHANNEL, &mut self.output);
        }
    }

    fn handle_method(
        &mut self,
        method: Method,
        input: &mut &[u8],
        notify: &mut impl FnMut(Notice),
    ) -> Result<(), Error> {
        if let Some((arrival, envelope)) = methods::arrival(method) {
            return self.begin_content(arrival, envelope, input, notify);
        }
        match method {
            Method::ConnectionClose {
                reply_code,
                reply_text,
                ..
            } => {
                Method::ConnectionCloseOk.write(0, &mut self.output);
                return Err(methods::refusal(reply_code, reply_text));
            }
            Method::ConnectionCloseOk => return Err(broken("the connection is closed")),
            Method::ChannelClose {
                reply_code,
                reply_text,
                ..
            } => {
                self.send(Method::ChannelCloseOk);
                self.is_channel_open = false;
                notify(Notice::ChannelClosed(methods::refusal(
                    reply_code, reply_text,
                )));
            }
            _ if self.login.is_some() => self.continue_handshake(method, notify)?,
            _ => {
                if let Some(notice) = methods::notice(method) {
                    notify(notice);
                }
            }
        }
        Ok(())
    }

    fn begin_content(
        &mut self,
        arrival: Arrival,
        envelope: Message,
        input: &mut &[u8],
        notify: &mut impl FnMut(Notice),
    ) -> Result<(), Error> {
        if let Some(content) = take_content(input, CHANNEL, self.frame_max, MAX_MESSAGE_BYTES) {
            let message = Message {
                properties: content.properties,
                body: content.body,
                ..envelope
            };
            return announce(arrival, message, notify);
        }
        let assembler =
            ContentAssembler::new(envelope.exchange, envelope.routing_key, IfUnroutable::Drop);
        self.content = Some((arrival, assembler));
        Ok(())
    }

    fn handle_content(
        &mut self,
        frame: Frame,
        notify: &mut impl FnMut(Notice),
    ) -> Result<(), Error> {
        let Some((arrival, assembler)) = &mut self.content else {
            return Err(broken("it has sent content without a method"));
        };
        assembler
            .add(frame, MAX_MESSAGE_BYTES)
            .map_err(unreadable)?;
        if let Some(message) = assembler.message() {
            announce(*arrival, message, notify)?;
            self.content = None;
        }
        Ok(())
    }
}

fn announce(
    arrival: Arrival,
    message: Message,
    notify: &mut impl FnMut(Notice),
) -> Result<(), Error> {
    Properties::parse(message.properties)?;
    notify(Notice::Arrived(arrival, message));
    if matches!(arrival, Arrival::Get { .. }) {
        notify(Notice::Answered(Answer::Done));
    }
    Ok(())
}

fn broken(text: impl Into<String>) -> Error {
    Error::new(ErrorKind::Unavailable, text)
}

fn unreadable(error: impl Into<AmqpError>) -> Error {
    Error::new(
        ErrorKind::Malformed,
        format!("it has sent what cannot be read: {}", error.into().text),
    )
}
