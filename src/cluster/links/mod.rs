//! The links between nodes. There is one link for each pair of nodes, and it carries batches for
//! queues, messages for the metadata group, and calls for the management API. A link loses a
//! message only by going down, and both ends are then told.
//!
//! [`Endpoint`] is all of the logic, with no I/O and no clock. The `driver` module gives it a
//! thread and authenticated sockets, and other threads reach it through [`Links`].
//!
//! | Term | Meaning | Module |
//! |---|---|---|
//! | stream | Ordered bytes between two nodes: a socket or a tunnel | `driver`, `tunnel` |
//! | tunnel | A stream that a third node, the *relay*, passes on | `tunnel` |
//! | connection | A stream and its handshake. Two nodes may have several. | `connection` |
//! | link | What the rest of the broker sees. One connection at a time carries it. | `link` |
//! | lane | Messages on a link that keep their order | `frame`, `scheduler` |
//! | fence | Holds back a new link until every shard knows the old one is down | `peer_table` |
//! | tick | 200 ms, the unit of every timeout here | `endpoint` |

mod byte_chain;
mod clock_offset;
mod connection;
mod dialer;
mod driver;
mod endpoint;
mod error;
mod frame;
mod handle;
mod link;
mod peer_table;
mod router;
mod scheduler;
mod status;
#[cfg(test)]
mod tests;
mod tunnel;
mod wire;

use std::sync::Arc;

pub use self::byte_chain::ByteChain;
pub(crate) use self::clock_offset::MAX_CLOCK_OFFSET;
pub use self::connection::StreamId;
pub(crate) use self::driver::Options;
pub use self::endpoint::{Action, Endpoint, EndpointConfig};
pub use self::error::LinkError;
pub(crate) use self::handle::LinkReport;
pub use self::handle::Links;
pub(crate) use self::router::QueueChanges;
pub(crate) use self::status::{ClusterId, Incarnation, NodeStats};
pub use self::status::{Expulsion, MembershipView, NodeStatus, Refusal};

pub use self::wire::Protocols;
use crate::base::{LogId, NodeId, QueueId};

/// One queue's batch for its counterpart on another node. The link does not look inside.
#[derive(Clone, Debug)]
pub struct PeerBatch {
    pub(crate) queue: QueueId,
    pub(crate) priority: Priority,
    pub bytes: ByteChain,
}

/// Batches of one queue and one priority arrive in the order they were sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Priority {
    /// Votes, heartbeats and the like: small, and free to overtake any bulk batch.
    Control,
    Bulk,
}

/// Comes with the news that a link is down. No new link to that peer starts while a clone of the
/// fence lives, so drop it after sending the last batch that was meant for the old link.
pub type Fence = Arc<()>;

/// The running broker, as the links see it. The methods run on the links' thread, and must not
/// block.
///
/// For each peer the calls come in this order: `peer_up`, any number of `deliver`, `peer_down`.
pub(crate) trait LinkListener: Send + Sync {
    fn deliver(&self, from: NodeId, log: LogId, batch: PeerBatch);
    fn peer_up(&self, node: NodeId);
    fn peer_down(&self, node: NodeId, fence: Fence);
    /// [`Links::alarm`] has a new value.
    fn alarm_changed(&self);
    /// This node's state, for its next heartbeat.
    fn stats(&self) -> NodeStats;
}

/// What the catalog's thread hears from the links.
pub enum LinkEvent {
    /// The status of every node to which there is a link.
    Peers(Arc<Vec<NodeStatus>>),
    /// What that node gave to [`Links::send_metadata`].
    Metadata(NodeId, Vec<u8>),
    /// A peer refused this node for good.
    Expelled(Expulsion),
}

/// Serves [`Links::ask`]. It gets the request, and a function to call with the response from any
/// thread. It must not block.
pub(crate) type RequestHandler =
    Box<dyn Fn(Vec<u8>, Box<dyn FnOnce(Vec<u8>) + Send>) + Send + Sync>;
