//! A message on the wire: the content header with its properties, and the body frames after it.

use bytes::BufMut;

use super::frame::{FRAME_END, FRAME_HEADER_BYTES};
use super::{AmqpError, FRAME_OVERHEAD_BYTES, Frame, FrameKind, ReplyCode};
use crate::message::{Fault, Reader};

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
    // Assembled on the stack, so that the buffer's capacity is checked once.
    let mut head = [0; FRAME_HEADER_BYTES + HEADER_PREFIX_BYTES];
    head[0] = FrameKind::Header as u8;
    head[1..3].copy_from_slice(&channel.to_be_bytes());
    head[3..7].copy_from_slice(&((HEADER_PREFIX_BYTES + properties.len()) as u32).to_be_bytes());
    head[7..9].copy_from_slice(&BASIC_CLASS.to_be_bytes());
    // Bytes 9 and 10 are the weight, which is always zero.
    head[11..].copy_from_slice(&body_bytes.to_be_bytes());
    out.put_slice(&head);
    out.put_slice(properties);
    out.put_u8(FRAME_END);
}

#[cold]
fn wrong_class(class: u16) -> AmqpError {
    let text = format!(
        "expected content header for class {BASIC_CLASS}, got one for class {class} instead"
    );
    AmqpError::new(ReplyCode::UnexpectedFrame, text)
}
