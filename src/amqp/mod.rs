//! The AMQP 0-9-1 codec, in RabbitMQ's dialect. Parsing borrows from its input and writing appends to a buffer.
//! No input makes it panic, and it never allocates on a length that the peer declared.

mod content;
mod error;
mod field;
mod frame;
mod input;
mod method;
mod table;
#[cfg(test)]
mod tests;
mod view;

pub use content::{ContentHeader, Properties, write_content, write_content_header};
pub use error::{Error, ReplyCode};
pub use field::MAX_SHORT_STRING_BYTES;
pub use frame::{FRAME_OVERHEAD_BYTES, Frame, FrameKind, PROTOCOL_HEADER, write_heartbeat};
pub use method::{Method, MethodId};
pub use table::{EncodedTable, Table, Value};
pub use view::{ArrayView, MAX_TABLE_DEPTH, TableView, ValueView};
