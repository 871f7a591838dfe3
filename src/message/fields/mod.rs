//! The typed fields and tables that hold arguments, headers and properties. They are stored in
//! the encoding of AMQP 0-9-1.

mod cursor;
mod input;
mod table;
mod view;

pub use self::cursor::{Fault, MAX_SHORT_STRING_BYTES, Reader, Writer};
pub use self::table::{EncodedTable, Table, Value};
pub use self::view::{ArrayView, MAX_TABLE_DEPTH, TableView, ValueView};
