//! Which nodes hold a queue.

use serde::{Deserialize, Serialize};

use crate::message::NodeId;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Placement {
    /// On a lone node.
    Local,
    /// On this node, for as long as the queue has its id.
    Home(NodeId),
    Replicas {
        /// The group as it began. The first should lead at first. Any other node starts empty and waits for a snapshot.
        initial: Vec<NodeId>,
        /// The group as it should be. Its leader brings Raft's membership to this, a step at a time.
        members: Vec<NodeId>,
    },
}
