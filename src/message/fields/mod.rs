//! The typed fields and tables that hold arguments, headers and properties. They are stored in
//! the encoding of AMQP 0-9-1.

mod cursor;
mod input;
mod table;
mod view;

pub use self::cursor::MAX_SHORT_STRING_BYTES;
pub(crate) use self::cursor::{Fault, Reader, Writer, as_text};
pub use self::table::{EncodedTable, Table, Value};
#[cfg(test)]
pub(crate) use self::view::MAX_TABLE_DEPTH;
pub use self::view::{ArrayView, TableView, ValueView};
