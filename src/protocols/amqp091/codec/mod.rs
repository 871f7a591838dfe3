//! The AMQP 0-9-1 codec, in RabbitMQ's dialect. Parsing borrows from its input, and writing appends
//! to a buffer.
//!
//! No input may make it panic, and it must never allocate by a length that the peer declared.

mod content;
mod error;
mod frame;
mod method;
#[cfg(test)]
mod tests;

pub use self::content::{ContentHeader, write_content};
pub(crate) use self::content::{DeliverFields, write_content_header, write_deliver};
pub use self::error::{AmqpError, ReplyCode};
pub use self::frame::{FRAME_OVERHEAD_BYTES, Frame, FrameKind, PROTOCOL_HEADER, write_heartbeat};
pub use self::method::{Method, MethodId};
