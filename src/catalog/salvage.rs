//! The queue that a repair declares for messages whose own queue is not in the catalog. A lone node
//! and a cluster's member store it in different ways, but an operator must find the same queue.

use super::queue::SALVAGED;
use crate::base::{Name, QueueId};
use crate::message::{Table, Value};

/// The vhost, name and arguments of a salvaged queue. It is always durable.
pub(crate) struct SalvagedQueue {
    /// The vhost may be lost too, so create it first if it is missing.
    pub(crate) vhost: Name,
    pub(crate) name: Name,
    pub(crate) arguments: Table,
}

impl SalvagedQueue {
    /// For the messages that are stored under `id`.
    pub(crate) fn new(id: QueueId) -> Self {
        Self {
            vhost: "/".into(),
            name: format!("salvaged-{}", id.0).into(),
            arguments: Table::from([(SALVAGED, Value::Bool(true))]),
        }
    }
}
