//! A message on the wire: the content header with its properties, and the body frames after it.

use super::frame::{FRAME_END, put_frame_header};
use super::{AmqpError, FRAME_OVERHEAD_BYTES, Frame, FrameKind, MethodId, ReplyCode};
use crate::base::{Appender, append};
use crate::message::{Fault, Message, Reader};

/// The only class whose methods carry content.
const BASIC_CLASS: u16 = 60;

/// The class, the unused weight and the body's size.
const HEADER_PREFIX_BYTES: usize = 12;

/// The payload of a header frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContentHeader<'a> {
    /// What the peer says the body frames will add up to.
    pub body_bytes: u64,
    /// The flags and the properties, not yet checked: see `Properties::parse`.
    pub properties: &'a [u8],
}

impl<'a> ContentHeader<'a> {
    #[inline(always)]
    pub fn parse(payload: &'a [u8]) -> Result<Self, AmqpError> {
        let mut reader = Reader::new(payload);
        let (Ok(class), Ok(_weight), Ok(body_bytes)) =
            (reader.short(), reader.short(), reader.longlong())
        else {
            return Err(Fault::Truncated.in_a("content header").into());
        };
        if class != BASIC_CLASS {
            return Err(wrong_class(class));
        }
        Ok(Self {
            body_bytes,
            properties: reader.rest,
        })
    }
}

/// The fields of a `basic.deliver` that do not come from its message.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeliverFields<'a> {
    pub(crate) consumer_tag: &'a [u8],
    pub(crate) delivery_tag: u64,
    pub(crate) redelivered: bool,
}

/// Appends the same bytes as [`Method::write`](super::Method::write) does for a `basic.deliver`, only faster.
#[inline(always)]
pub(crate) fn write_deliver(
    channel: u16,
    fields: DeliverFields,
    message: &Message,
    out: &mut Vec<u8>,
) {
    /// The method's id, the delivery tag, the flag and three lengths.
    const FIXED_BYTES: usize = 4 + 8 + 1 + 3;
    let MethodId { class, method } = MethodId::BASIC_DELIVER;
    let exchange = message.exchange.as_bytes();
    let payload_bytes =
        FIXED_BYTES + fields.consumer_tag.len() + exchange.len() + message.routing_key.len();
    append(
        out,
        FRAME_OVERHEAD_BYTES + payload_bytes,
        #[inline(always)]
        |out| {
            put_frame_header(FrameKind::Method, channel, payload_bytes, out);
            out.put(&class.to_be_bytes());
            out.put(&method.to_be_bytes());
            put_short_string(fields.consumer_tag, out);
            out.put(&fields.delivery_tag.to_be_bytes());
            out.put(&[fields.redelivered.into()]);
            put_short_string(exchange, out);
            put_short_string(message.routing_key, out);
            out.put(&[FRAME_END]);
        },
    );
}

/// Appends a header frame and as many body frames as `frame_max` (0 for no limit) calls for.
#[inline(always)]
pub fn write_content(
    channel: u16,
    properties: &[u8],
    body: &[u8],
    frame_max: u32,
    out: &mut Vec<u8>,
) {
    write_content_header(channel, properties, body.len() as u64, out);
    let frame_bytes = if frame_max == 0 { u32::MAX } else { frame_max } as usize;
    let payload_max = frame_bytes.saturating_sub(FRAME_OVERHEAD_BYTES).max(1);
    for payload in body.chunks(payload_max) {
        let frame = Frame {
            kind: FrameKind::Body,
            channel,
            payload,
        };
        frame.write(out);
    }
}

/// Appends only the header frame, for a caller that frames the body itself.
#[inline(always)]
pub(crate) fn write_content_header(
    channel: u16,
    properties: &[u8],
    body_bytes: u64,
    out: &mut Vec<u8>,
) {
    const WEIGHT: u16 = 0;
    let payload_bytes = HEADER_PREFIX_BYTES + properties.len();
    append(
        out,
        FRAME_OVERHEAD_BYTES + payload_bytes,
        #[inline(always)]
        |out| {
            put_frame_header(FrameKind::Header, channel, payload_bytes, out);
            out.put(&BASIC_CLASS.to_be_bytes());
            out.put(&WEIGHT.to_be_bytes());
            out.put(&body_bytes.to_be_bytes());
            out.put(properties);
            out.put(&[FRAME_END]);
        },
    );
}

#[inline(always)]
fn put_short_string(text: &[u8], out: &mut Appender) {
    let length = u8::try_from(text.len()).expect("it came as a short string");
    out.put(&[length]);
    out.put(text);
}

#[cold]
fn wrong_class(class: u16) -> AmqpError {
    let text = format!(
        "expected content header for class {BASIC_CLASS}, got one for class {class} instead"
    );
    AmqpError::new(ReplyCode::UnexpectedFrame, text)
}
