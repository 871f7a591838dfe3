//! Puts a published message together from its frames. It allocates only for bytes that have
//! arrived, never for a size that the client has declared.

use super::codec::{AmqpError, ContentHeader, Frame, FrameKind, ReplyCode};
use super::codec::{Method, write_content};
use super::method_error::take_frame;
use crate::catalog::IfUnroutable;
use crate::message::Message;

/// A message whose frames did not come in one piece. [`add`](Self::add) each frame, until
/// [`message`](Self::message) returns it.
#[derive(Debug)]
pub(super) struct ContentAssembler {
    exchange: String,
    routing_key: Vec<u8>,
    pub(super) if_unroutable: IfUnroutable,
    /// `None` until the header frame has come.
    header: Option<Header>,
    body: Vec<u8>,
}

#[derive(Debug)]
struct Header {
    properties: Vec<u8>,
    body_bytes: usize,
}

/// What follows a `basic.publish`, where it lies in the input.
pub(super) struct Content<'a> {
    pub(super) properties: &'a [u8],
    pub(super) body: &'a [u8],
}

impl ContentAssembler {
    pub(super) fn new(exchange: &str, routing_key: &[u8], if_unroutable: IfUnroutable) -> Self {
        Self {
            exchange: exchange.into(),
            routing_key: routing_key.into(),
            if_unroutable,
            header: None,
            body: Vec::new(),
        }
    }

    pub(super) fn staged_bytes(&self) -> usize {
        let header = self.header.as_ref();
        header.map_or(0, |header| header.properties.len()) + self.body.len()
    }

    pub(super) fn add(&mut self, frame: Frame, max_message_bytes: u64) -> Result<(), AmqpError> {
        let expected = |what| {
            let text = format!("expected {what} of a message");
            Err(AmqpError::new(ReplyCode::UnexpectedFrame, text))
        };
        match (&self.header, frame.kind) {
            (None, FrameKind::Header) => self.add_header(frame.payload, max_message_bytes),
            (None, _) => expected("the header frame"),
            (Some(header), FrameKind::Body) => self.add_body(frame.payload, header.body_bytes),
            (Some(_), _) => expected("a body frame"),
        }
    }

    /// The message, once all of it is here.
    pub(super) fn message(&self) -> Option<Message<'_>> {
        self.message_with(&self.body)
    }

    /// The message, if `frame` is next and holds all of its body. That then needs no copy.
    pub(super) fn message_if_whole_body<'a>(&'a self, frame: Frame<'a>) -> Option<Message<'a>> {
        if frame.kind != FrameKind::Body || !self.body.is_empty() {
            return None;
        }
        self.message_with(frame.payload)
    }

    fn message_with<'a>(&'a self, body: &'a [u8]) -> Option<Message<'a>> {
        let header = self.header.as_ref()?;
        (body.len() == header.body_bytes).then(|| Message {
            exchange: &self.exchange,
            routing_key: &self.routing_key,
            properties: &header.properties,
            body,
            ..Message::default()
        })
    }

    fn add_header(&mut self, payload: &[u8], max_message_bytes: u64) -> Result<(), AmqpError> {
        let ContentHeader {
            body_bytes,
            properties,
        } = ContentHeader::parse(payload)?;
        if body_bytes > max_message_bytes {
            let text = format!(
                "message size {body_bytes} is larger than configured max size {max_message_bytes}"
            );
            return Err(AmqpError::new(ReplyCode::PreconditionFailed, text));
        }
        self.header = Some(Header {
            properties: properties.to_vec(),
            body_bytes: body_bytes as usize,
        });
        Ok(())
    }

    fn add_body(&mut self, payload: &[u8], body_bytes: usize) -> Result<(), AmqpError> {
        let needed_bytes = self.body.len() + payload.len();
        if needed_bytes > body_bytes {
            let text =
                format!("the body is longer than the {body_bytes} bytes that its header declared");
            return Err(AmqpError::new(ReplyCode::FrameError, text));
        }
        // The buffer doubles as a `Vec` would, but never grows past the size of the whole body.
        if needed_bytes > self.body.capacity() {
            let capacity = needed_bytes.max(self.body.len() * 2).min(body_bytes);
            self.body.reserve_exact(capacity - self.body.len());
        }
        self.body.extend_from_slice(payload);
        Ok(())
    }
}

/// The usual case, which needs no copy: takes a header and one body frame off `input`, if they are
/// next and make a whole message of an allowed size. Otherwise it leaves `input` as it is, and a
/// [`ContentAssembler`] takes the frames or reports what is wrong with them.
#[inline(always)]
pub(super) fn take_content<'a>(
    input: &mut &'a [u8],
    channel: u16,
    frame_max: u32,
    max_message_bytes: u64,
) -> Option<Content<'a>> {
    let mut rest = *input;
    let header = take_payload(&mut rest, FrameKind::Header, channel, frame_max)?;
    let header = ContentHeader::parse(header).ok()?;
    let body = if header.body_bytes == 0 {
        &[]
    } else {
        take_payload(&mut rest, FrameKind::Body, channel, frame_max)?
    };
    if body.len() as u64 != header.body_bytes || header.body_bytes > max_message_bytes {
        return None;
    }
    *input = rest;
    Some(Content {
        properties: header.properties,
        body,
    })
}

/// Takes a whole `basic.publish` on channel 0 off `input`, if its body is in one frame.
pub(crate) fn take_publish<'a>(input: &mut &'a [u8]) -> Option<Message<'a>> {
    let method = Method::parse(take_payload(input, FrameKind::Method, 0, 0)?).ok()?;
    let Method::BasicPublish {
        exchange,
        routing_key,
        ..
    } = method
    else {
        return None;
    };
    let Content { properties, body } = take_content(input, 0, 0, u64::MAX)?;
    Some(Message {
        exchange,
        routing_key,
        properties,
        body,
        ..Message::default()
    })
}

/// Writes what [`take_publish`] takes.
pub(crate) fn write_publish(message: &Message, output: &mut Vec<u8>) {
    let publish = Method::BasicPublish {
        exchange: message.exchange,
        routing_key: message.routing_key,
        mandatory: false,
        immediate: false,
    };
    publish.write(0, output);
    write_content(0, message.properties, message.body, 0, output);
}

/// Takes the next frame off `input`, and returns its payload if it is of this kind and channel.
#[inline(always)]
pub(super) fn take_payload<'a>(
    input: &mut &'a [u8],
    kind: FrameKind,
    channel: u16,
    frame_max: u32,
) -> Option<&'a [u8]> {
    let frame = take_frame(input, frame_max).ok()??;
    (frame.kind == kind && frame.channel == channel).then_some(frame.payload)
}
