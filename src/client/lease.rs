//! What must wait while the node has no lease on its copy of the catalog.
//!
//! Without a lease, another node may have acknowledged a change that this node has not seen. So no
//! answer may rest on what the copy has or lacks. Logins and permissions are the exception: they
//! follow the copy, or nobody could drain a node that has lost the rest of its cluster. To keep
//! that safe, `subscriptions::withheld` holds back each message that could be newer than a missed
//! revocation. `publisher::lease` does the waiting for publishes.

use std::time::Duration;

use super::Call;
use super::publisher::REPLY_TO;
use super::topology::Topology;
use crate::base::{Error, ErrorKind};
use crate::catalog::Vhost;

/// How long a connection waits for the lease, from its first wait. It is several elections long.
/// After that it is refused at once, until the lease has come back.
pub(super) const LEASE_TIMEOUT: Duration = Duration::from_secs(10);

/// The error for a wait that has run out. `consequence` says what did not happen.
pub(crate) fn no_lease(consequence: &str) -> Error {
    let text = format!(
        "{consequence}: this node cannot reach a majority of the cluster, \
         so its definitions may be out of date"
    );
    Error::new(ErrorKind::Unavailable, text)
}

/// Whether the answer to `call` could be wrong if `vhost` is out of date.
pub(super) fn needs_lease(call: &Call, topology: &Topology, vhost: &Vhost) -> bool {
    // A queue that this node knows of needs no lease: if it has been deleted, the request to it
    // fails.
    let is_unknown_queue = |given_name| {
        topology
            .resolve_queue_name(given_name)
            .is_ok_and(|name| vhost.queue(&name).is_none())
    };
    match *call {
        Call::CheckExchange { name } => {
            // Nobody can delete or replace the built-in exchanges.
            let is_built_in = name.starts_with("amq.") && vhost.exchange(name).is_some();
            !is_built_in
        }
        Call::DeclareQueue(declaration) => declaration.name != REPLY_TO,
        Call::DeclareExchange(_)
        | Call::DeleteExchange { .. }
        | Call::Bind(_)
        | Call::Unbind(_)
        | Call::PurgeQueue { .. }
        | Call::DeleteQueue { .. } => true,
        Call::Consume(request) => is_unknown_queue(request.queue),
        Call::Get { queue, .. } => is_unknown_queue(queue),
        Call::Cancel { .. } | Call::Commit => false,
    }
}
