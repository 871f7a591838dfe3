//! Frames: a type, a channel and a length, then the payload and an end marker.

use super::{AmqpError, ReplyCode};
use crate::base::{Appender, append};
use crate::message::Reader;

/// What a client sends first, and what the broker answers to any other greeting.
pub const PROTOCOL_HEADER: &[u8; 8] = b"AMQP\x00\x00\x09\x01";

/// The type, the channel and the payload's size.
pub(super) const FRAME_HEADER_BYTES: usize = 7;

/// What a frame adds to its payload: its header and its end marker.
pub const FRAME_OVERHEAD_BYTES: usize = FRAME_HEADER_BYTES + 1;

pub(super) const FRAME_END: u8 = 0xCE;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum FrameKind {
    Method = 1,
    Header = 2,
    Body = 3,
    Heartbeat = 8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    pub kind: FrameKind,
    pub channel: u16,
    pub payload: &'a [u8],
}

impl<'a> Frame<'a> {
    /// Returns the frame at the start of `input` and how many bytes it takes up, or `None` until
    /// all of it has arrived.
    ///
    /// A frame of an unknown type, or over `frame_max` (0 for no limit), is refused as soon as its
    /// header has arrived. As in RabbitMQ, the limit applies to the payload alone, because some
    /// clients leave the overhead out when they split a body.
    #[inline(always)]
    pub fn parse(input: &'a [u8], frame_max: u32) -> Result<Option<(Self, usize)>, AmqpError> {
        let mut reader = Reader::new(input);
        let (Ok(kind), Ok(channel), Ok(payload_bytes)) =
            (reader.octet(), reader.short(), reader.long())
        else {
            return Ok(None);
        };
        let kind = match kind {
            1 => FrameKind::Method,
            2 => FrameKind::Header,
            3 => FrameKind::Body,
            8 => FrameKind::Heartbeat,
            _ => return Err(unknown_kind(kind)),
        };
        if payload_bytes > frame_max && frame_max != 0 {
            return Err(too_large(payload_bytes, frame_max));
        }
        match reader.rest.split_at_checked(payload_bytes as usize) {
            Some((payload, [FRAME_END, ..])) => {
                let frame = Self {
                    kind,
                    channel,
                    payload,
                };
                Ok(Some((frame, payload.len() + FRAME_OVERHEAD_BYTES)))
            }
            Some((_, &[end, ..])) => Err(bad_end(end)),
            _ => Ok(None),
        }
    }

    #[inline(always)]
    pub(crate) fn write(&self, out: &mut Vec<u8>) {
        append(
            out,
            FRAME_OVERHEAD_BYTES + self.payload.len(),
            #[inline(always)]
            |out| {
                put_frame_header(self.kind, self.channel, self.payload.len(), out);
                out.put(self.payload);
                out.put(&[FRAME_END]);
            },
        );
    }
}

#[inline(always)]
pub(super) fn put_frame_header(
    kind: FrameKind,
    channel: u16,
    payload_bytes: usize,
    out: &mut Appender,
) {
    out.put(&[kind as u8]);
    out.put(&channel.to_be_bytes());
    out.put(&(payload_bytes as u32).to_be_bytes());
}

pub fn write_heartbeat(out: &mut Vec<u8>) {
    let frame = Frame {
        kind: FrameKind::Heartbeat,
        channel: 0,
        payload: &[],
    };
    frame.write(out);
}

#[cold]
fn unknown_kind(kind: u8) -> AmqpError {
    AmqpError::new(ReplyCode::FrameError, format!("unknown frame type {kind}"))
}

#[cold]
fn too_large(payload_bytes: u32, frame_max: u32) -> AmqpError {
    let text = format!(
        "frame too large: a payload of {payload_bytes} bytes exceeds the frame_max of {frame_max}"
    );
    AmqpError::new(ReplyCode::FrameError, text)
}

#[cold]
fn bad_end(end: u8) -> AmqpError {
    AmqpError::new(
        ReplyCode::FrameError,
        format!("invalid frame end marker {end:#04x}, expected {FRAME_END:#04x}"),
    )
}
