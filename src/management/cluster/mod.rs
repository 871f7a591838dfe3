//! What management knows of the whole cluster, and how it reaches the other nodes.
//!
//! A lone node counts as a cluster of one, so that nothing built on this needs a second case.
//! Nothing here checks the caller's rights: the operations do.

pub(super) mod connections;
pub(super) mod dead_letter_holds;
pub(super) mod leadership;
pub(super) mod nodes;
pub(super) mod rpc;
pub(super) mod traffic;
