//! The links between nodes. A link carries parcels for queues, notes for the catalog, and questions
//! for the management API. It loses something only by going down, which both ends are told.
//!
//! [`Endpoint`] is all of the logic, with no I/O and no clock. The `driver` module gives it a
//! thread and authenticated sockets, and other threads reach it through [`Links`].

mod clock_offset;
mod connection;
mod dialer;
mod driver;
mod endpoint;
mod error;
mod frame;
mod handle;
mod peer_table;
mod router;
mod scheduler;
mod status;
#[cfg(test)]
mod tests;
mod tunnel;
mod wire;

use std::sync::Arc;

pub(crate) use self::clock_offset::MAX_CLOCK_OFFSET;
pub use self::connection::StreamId;
pub(crate) use self::driver::Options;
pub use self::endpoint::{Action, Endpoint, EndpointConfig};
pub use self::error::LinkError;
pub(crate) use self::handle::LinkReport;
pub use self::handle::Links;
pub(crate) use self::router::Routes;
pub(crate) use self::status::{ClusterId, Incarnation, NodeStats};
pub use self::status::{Expulsion, MembershipView, Refusal, Status};

pub use self::wire::Protocols;
use crate::base::{LogId, NodeId, QueueId};

/// One queue's batch for its counterpart on another node. The link does not look inside.
#[derive(Clone, Debug)]
pub struct PeerBatch {
    pub(crate) queue: QueueId,
    pub(crate) priority: Priority,
    pub bytes: Vec<u8>,
}

/// Parcels of one queue and one priority arrive in the order they were sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Priority {
    /// Votes, heartbeats and the like: small, and free to overtake any bulk parcel.
    Control,
    Bulk,
}

/// Holds back the next link to a peer for as long as a clone of it lives.
pub type Fence = Arc<()>;

/// The running broker, as the links see it. Its methods run on their thread, and must not block.
pub(crate) trait LinkListener: Send + Sync {
    fn deliver(&self, from: NodeId, log: LogId, batch: PeerBatch);
    fn peer_up(&self, node: NodeId);
    fn peer_down(&self, node: NodeId, fence: Fence);
    fn alarm_changed(&self);
    fn stats(&self) -> NodeStats;
}

/// What the catalog's thread hears from the links.
pub enum Event {
    /// All that there is a link to.
    Peers(Arc<Vec<Status>>),
    Metadata(NodeId, Vec<u8>),
    Expelled(Expulsion),
}

/// Takes another node's question, and what sends the answer. It must not block.
pub(crate) type Answerer = Box<dyn Fn(Vec<u8>, Box<dyn FnOnce(Vec<u8>) + Send>) + Send + Sync>;
