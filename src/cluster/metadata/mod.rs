//! The catalog as a Raft group. Every command, transient ones too, is agreed on by a majority and applied in the same
//! order on all nodes. Nothing here opens a socket or reads a clock.

pub mod formation;
mod group;
mod lease;
mod offline;
mod proposer;
mod reconciler;
pub mod replacement;
mod state_machine;
mod storage;

pub(crate) use self::group::{MetadataMessage, MetadataRaft, RaftOutput, TICK};
pub(crate) use self::offline::{StoredMember, new_node_id};
pub(crate) use self::proposer::ACKNOWLEDGEMENT_TIMEOUT;
pub(crate) use self::storage::{Identity, RaftStorage, is_member};
