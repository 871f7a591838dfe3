//! The catalog as a Raft group. Every command, transient ones too, is agreed on by a majority and applied in the same
//! order on all nodes. Nothing here opens a socket or reads a clock.

pub mod formation;
mod group;
mod lease;
mod ledger;
mod machine;
mod offline;
mod proposer;
pub mod replacement;

mod steward;

pub use group::{MetadataMessage, MetadataRaft, RaftOutput, TICK};
pub use lease::LEASE;
pub use ledger::{Identity, RaftStorage, is_member};
pub use offline::{StoredMember, new_node_id};
pub use proposer::ACKNOWLEDGEMENT_TIMEOUT;
