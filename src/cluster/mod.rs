//! Several nodes as one broker: the links between them, and the Raft groups that run over those.

pub mod link;

pub use link::{Links, PeerBatch, Priority};

pub mod control;
pub mod progress;
pub mod queues;
mod view;

pub use view::{Cluster, Member};
