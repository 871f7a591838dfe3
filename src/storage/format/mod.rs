//! The bytes of data format 1. Nothing here does I/O, and no input may make it panic.

pub mod correction;
pub mod frame;
pub mod notes;
pub mod segment;

pub use self::notes::Target;
