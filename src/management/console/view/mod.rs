//! The parts that pages are built from. They render what they are given, and call no operation.

pub(super) mod chart;
pub(super) mod drawing;
pub(super) mod field;
mod graph_layout;
pub(super) mod layout;
pub(super) mod message;
mod search;
pub(super) mod table;
pub(super) mod widgets;
