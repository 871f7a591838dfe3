//! Puts a published message together from its frames. It holds only bytes that have arrived, never a declared size.

use super::codec::{AmqpError, ContentHeader, Frame, FrameKind, ReplyCode};
use super::method_error::take_frame;
use crate::message::Message;

/// A message whose frames did not come in one piece.
#[derive(Debug)]
pub(crate) struct ContentAssembler {
    exchange: String,
    routing_key: Vec<u8>,
    pub(crate) mandatory: bool,
    /// The properties, and the size of the body, once the header frame has come.
    header: Option<(Vec<u8>, usize)>,
    body: Vec<u8>,
}

impl ContentAssembler {
    pub(crate) fn new(exchange: &str, routing_key: &[u8], mandatory: bool) -> Self {
        Self {
            exchange: exchange.into(),
            routing_key: routing_key.into(),
            mandatory,
            header: None,
            body: Vec::new(),
        }
    }

    pub(crate) fn staged_bytes(&self) -> usize {
        self.header
            .as_ref()
            .map_or(0, |(properties, _)| properties.len())
            + self.body.len()
    }

    pub(crate) fn add(&mut self, frame: Frame, max_message_bytes: u64) -> Result<(), AmqpError> {
        let unexpected = |expected| {
            AmqpError::new(
                ReplyCode::UnexpectedFrame,
                format!("expected {expected} of a message"),
            )
        };
        match (&self.header, frame.kind) {
            (None, FrameKind::Header) => {
                let header = ContentHeader::parse(frame.payload)?;
                if header.body_bytes > max_message_bytes {
                    let size = header.body_bytes;
                    let text = format!(
                        "message size {size} is larger than configured max size {max_message_bytes}"
                    );
                    return Err(AmqpError::new(ReplyCode::PreconditionFailed, text));
                }
                self.header = Some((header.properties.to_vec(), header.body_bytes as usize));
            }
            (&Some((_, body_bytes)), FrameKind::Body) => {
                let needed = self.body.len() + frame.payload.len();
                if needed > body_bytes {
                    let text = format!(
                        "the body is longer than the {body_bytes} bytes that its header declared"
                    );
                    return Err(AmqpError::new(ReplyCode::FrameError, text));
                }
                if needed > self.body.capacity() {
                    self.body.reserve_exact(
                        needed.max(self.body.len() * 2).min(body_bytes) - self.body.len(),
                    );
                }
                self.body.extend_from_slice(frame.payload);
            }
            (None, _) => return Err(unexpected("the header frame")),
            (Some(_), _) => return Err(unexpected("a body frame")),
        }
        Ok(())
    }

    /// The message, once all of it is here.
    pub(crate) fn message(&self) -> Option<Message<'_>> {
        let (properties, _) = self
            .header
            .as_ref()
            .filter(|(_, body_bytes)| self.body.len() == *body_bytes)?;
        let (exchange, routing_key, body) = (&self.exchange, &self.routing_key, &self.body);
        Some(Message {
            exchange,
            routing_key,
            properties,
            body,
            ..Message::default()
        })
    }
}

/// The usual case, which needs no copy: takes a header and one body frame off `input`, if they are next and are a whole
/// and acceptable message. Returns its properties and its body. Anything else is left for [`Incoming`] to judge.
#[inline(always)]
pub(crate) fn take_content<'a>(
    input: &mut &'a [u8],
    channel: u16,
    frame_max: u32,
    max_message_bytes: u64,
) -> Option<(&'a [u8], &'a [u8])> {
    let mut rest = *input;
    let header = ContentHeader::parse(take_payload(
        &mut rest,
        FrameKind::Header,
        channel,
        frame_max,
    )?)
    .ok()?;
    let body = if header.body_bytes == 0 {
        &[]
    } else {
        take_payload(&mut rest, FrameKind::Body, channel, frame_max)?
    };
    (body.len() as u64 == header.body_bytes && header.body_bytes <= max_message_bytes).then(|| {
        *input = rest;
        (header.properties, body)
    })
}

#[inline(always)]
fn take_payload<'a>(
    input: &mut &'a [u8],
    kind: FrameKind,
    channel: u16,
    frame_max: u32,
) -> Option<&'a [u8]> {
    let frame = take_frame(input, frame_max).ok()??;
    (frame.kind == kind && frame.channel == channel).then_some(frame.payload)
}
