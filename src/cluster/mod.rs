//! Several nodes as one broker: the links between them, and the Raft groups that run over those.

pub mod links;
pub mod metadata;
pub mod progress;
mod view;

pub use self::links::{Links, PeerBatch};
pub use self::view::Cluster;
pub(crate) use self::view::Member;
