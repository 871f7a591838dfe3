//! The one driver of TiKV's `raft` crate. The catalog and each quorum queue run a [`RaftGroup`].
//!
//! A user of this module supplies a [`Log`], from which Raft reads entries, and a
//! [`GroupHost`], which stores, sends and applies what Raft produces.
//!
//! No type of the crate or of protobuf may leave this module, and nothing here does I/O or reads a
//! clock. Several work-arounds reach into the crate's public fields and rely on how it behaves, so
//! its version is pinned. Read `election`, `flow_control` and `lost_entries` before an upgrade.

mod election;
mod flow_control;
mod group;
mod log;
mod lost_entries;
mod membership;
mod message;
mod ready;
#[cfg(test)]
mod tests;

pub(crate) use self::election::{ELECTION_TICKS, ElectionBackoff, ElectionTimer};
pub(crate) use self::group::{GroupConfig, RaftGroup, Replication, Stepped};
pub(crate) use self::log::{Entry, EntryKind, HardState, InitialState, Log, Snapshot};
pub(crate) use self::membership::MembershipChange;
pub use self::message::Message;
pub(crate) use self::message::MessageKind;
pub(crate) use self::ready::{GroupHost, SyncMode, Writes, Written};
