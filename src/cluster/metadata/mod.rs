//! The catalog as a Raft group. Every command, transient ones too, is agreed on by a majority and
//! applied in the same order on all nodes. Nothing here opens a socket or reads a clock.
//!
//! | Module | Job |
//! |---|---|
//! | `group` | One node's part in the group. It joins the modules below. |
//! | `proposer` | This node's commands, until they are answered |
//! | `state`, `storage` | What the entries add up to, and the journal that holds them |
//! | `lease` | When a node may serve its copy of the catalog |
//! | `reconciler` | The leader's changes of Raft's members, and its evictions |
//! | `formation`, `replacement` | How a cluster begins, and what replacing a member would lose |
//! | `offline` | A stopped member's journal |

pub mod formation;
mod group;
mod lease;
mod offline;
mod proposer;
mod reconciler;
pub mod replacement;
mod state;
mod storage;

pub(crate) use self::group::{MetadataMessage, MetadataRaft, RaftOutput, TICK};
pub(crate) use self::offline::{StoredMember, new_node_id};
pub(crate) use self::proposer::ACKNOWLEDGEMENT_TIMEOUT;
pub(crate) use self::storage::{Identity, RaftStorage, is_member};

type CatalogRaft = crate::raft::RaftGroup<RaftStorage>;
