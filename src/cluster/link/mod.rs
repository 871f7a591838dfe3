//! One encrypted connection to each other node, on a thread of their own.

use tokio::sync::mpsc::UnboundedSender;

use crate::message::{NodeId, QueueId};

/// One queue's batch for its counterpart on another node. The link does not look inside.
#[derive(Clone, Debug)]
pub struct Parcel {
    pub queue: QueueId,
    pub bytes: Vec<u8>,
}

#[derive(Clone)]
pub struct Links(pub UnboundedSender<(NodeId, Parcel)>);

impl Links {
    /// Never waits. The parcel is dropped if the link is down.
    pub fn send(&self, to: NodeId, parcel: Parcel) {
        _ = self.0.send((to, parcel));
    }
}
