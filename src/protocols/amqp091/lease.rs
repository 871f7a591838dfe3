//! What must wait while the node has no lease on its copy of the catalog.
//!
//! Without a lease, another node may have acknowledged a change that this node has not seen. So no
//! answer may rest on what the copy has or lacks. Logins and permissions are the exception: they
//! follow the copy, or nobody could drain a node that has lost the rest of its cluster. To keep that
//! safe, `deliveries::withheld` holds back each message that could be newer than a missed revocation.

use std::sync::Arc;
use std::time::Duration;

use super::codec::{AmqpError, Method, ReplyCode};
use super::publisher::REPLY_TO;
use super::topology::Topology;
use crate::catalog::{QueueDef, Vhost};
use crate::message::{Message, QueueKind, header_keys};

/// How long a connection waits for the lease, from its first wait. It is several elections long.
/// After that it is refused at once, until the lease has come back.
pub(crate) const LEASE_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) fn no_lease(consequence: &str) -> AmqpError {
    let text = format!(
        "{consequence}: this node cannot reach a majority of the cluster, \
         so its definitions may be out of date"
    );
    AmqpError::new(ReplyCode::ResourceError, text)
}

/// Whether the answer to `method` could be wrong if `vhost` is out of date.
pub(crate) fn needs_lease(method: &Method, topology: &Topology, vhost: &Vhost) -> bool {
    match *method {
        // Nobody can delete or replace the built-in exchanges.
        Method::ExchangeDeclare {
            exchange,
            passive: true,
            ..
        } => !(exchange.starts_with("amq.") && vhost.exchange(exchange).is_some()),
        Method::QueueDeclare { queue, .. } => queue != REPLY_TO,
        Method::ExchangeDeclare { .. }
        | Method::ExchangeDelete { .. }
        | Method::ExchangeBind { .. }
        | Method::ExchangeUnbind { .. }
        | Method::QueueBind { .. }
        | Method::QueueUnbind { .. }
        | Method::QueuePurge { .. }
        | Method::QueueDelete { .. } => true,
        // A queue that is known answers for itself.
        Method::BasicConsume { queue, .. } | Method::BasicGet { queue, .. } => topology
            .queue_name(queue)
            .is_ok_and(|name| vhost.queue(&name).is_none()),
        _ => false,
    }
}

/// Whether `method` may be carried out ahead of earlier publishes that wait for the lease.
pub(crate) fn may_overtake_publishes(method: &Method) -> bool {
    matches!(
        method,
        Method::BasicNack { .. }
            | Method::BasicReject { .. }
            | Method::BasicRecover { .. }
            | Method::BasicRecoverAsync { .. }
            | Method::BasicQos { .. }
            | Method::BasicConsume { .. }
            | Method::BasicCancel { .. }
            | Method::BasicCancelOk { .. }
    )
}

/// The quorum queue that a message names through the default exchange, if that is all it names.
///
/// Such a message needs no lease. No binding bears on it, and only a queue that still has a
/// majority can confirm it. A classic queue would confirm it even after it had been replaced.
pub(crate) fn sole_quorum_target<'a>(
    message: &Message,
    vhost: &'a Vhost,
) -> Option<&'a Arc<QueueDef>> {
    if !message.exchange.is_empty() {
        return None;
    }
    let properties = message.decoded_properties();
    for header in ["CC", "BCC"] {
        if header_keys(&properties, header).ok()?.next().is_some() {
            return None;
        }
    }
    let queue = vhost.queue(str::from_utf8(message.routing_key).ok()?)?;
    (queue.settings.kind == QueueKind::Quorum).then_some(queue)
}
