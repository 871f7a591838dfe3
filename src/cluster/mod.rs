//! Several nodes as one broker: the links between them, and the Raft groups that run over those.

pub mod link;

pub use link::{Links, Parcel};

use crate::message::NodeId;

/// What a node's threads know of their cluster.
pub struct Cluster {
    me: NodeId,
    pub links: Links,
}

impl Cluster {
    pub fn new(me: NodeId, links: Links) -> Self {
        Self { me, links }
    }

    pub fn me(&self) -> NodeId {
        self.me
    }
}
