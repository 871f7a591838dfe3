//! Requests from the management thread of one node to that of another.
//!
//! The sending node has already checked its caller's rights, so the receiver checks none. A node
//! that is down or slow is left out of a listing, and must never fail it.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout_at};

use super::traffic::TrafficReport;
use crate::audit::{Entry, Sighted, TrailFilter, Watch};
use crate::base::{ConnectionId, Name, NodeId, QueueId};
use crate::bridges::{self, BridgeId};
use crate::client::ConnectionReport;
use crate::cluster::Member;
use crate::management::{ManagementState, RequestContext};
use crate::shard::ShardMessage;

const RESPONSE_TIMEOUT: Duration = Duration::from_secs(3);

/// postcard encodes this by position, so add variants only at the end.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Request {
    ListConnections,
    CloseConnection {
        connection: ConnectionId,
        reason: String,
    },
    CountReplicasInSync,
    TransferLeadership {
        vhost: Name,
        queue: Name,
        id: QueueId,
        transferee: NodeId,
    },
    AwaitCatalogBacklog,
    ReadTrail(TrailFilter),
    StartFollow(Watch),
    ReadFollow(u64),
    StopFollow(u64),
    /// A duration of zero ends the hold.
    HoldDeadLetters {
        backup: u64,
        duration: Duration,
    },
    ReadTraffic,
    ListBridges,
    RestartBridge(BridgeId),
}

/// postcard encodes this by position, so add variants only at the end.
#[derive(Serialize, Deserialize)]
pub(crate) enum Response {
    Done,
    Connections(Vec<ConnectionReport>),
    /// A count for each queue that the node leads.
    ReplicasInSync(Vec<(QueueId, u64)>),
    Trail(Vec<Entry>),
    TooManyFollows,
    Sighted(Vec<Sighted>),
    Traffic(TrafficReport),
    Bridges(Vec<bridges::Report>),
}

/// Answers the other nodes from now on. Call it inside the management thread's runtime.
pub(crate) fn serve(state: &Arc<ManagementState>) {
    let Some(cluster) = &state.node_state.cluster else {
        return;
    };
    // The state owns the links, so a strong reference from them would be a cycle.
    let state = Arc::downgrade(state);
    let runtime = tokio::runtime::Handle::current();
    cluster
        .links
        .set_request_handler(Box::new(move |encoded, reply| {
            // An empty reply counts as no response. A newer release gets one for a request that
            // this release does not know.
            let Some(state) = state.upgrade() else {
                return reply(Vec::new());
            };
            let Ok(request) = postcard::from_bytes(&encoded) else {
                return reply(Vec::new());
            };
            runtime.spawn(async move { reply(encode(&handle(&state, request).await)) });
        }));
}

/// Sends a request to one node, which may be this one. `None` if it does not respond in time.
pub(crate) async fn ask(
    state: &ManagementState,
    node: NodeId,
    request: Request,
) -> Option<Response> {
    match &state.node_state.cluster {
        Some(cluster) if node != cluster.me() => {
            let reply = cluster.links.ask(node, encode(&request));
            receive(reply, Instant::now() + RESPONSE_TIMEOUT).await
        }
        _ => Some(handle(state, request).await),
    }
}

/// Sends a request to all running nodes at once, and returns the responses that arrive in time.
pub(crate) async fn ask_all(
    context: &RequestContext,
    request: Request,
) -> Vec<(&Member, Response)> {
    let mut pending = Vec::new();
    if let Some(cluster) = &context.node_state().cluster {
        for node in context.nodes.running_others() {
            pending.push((node, cluster.links.ask(node.id, encode(&request))));
        }
    }
    let mut responses = vec![(context.nodes.me(), handle(&context.state, request).await)];
    let deadline = Instant::now() + RESPONSE_TIMEOUT;
    for (node, reply) in pending {
        if let Some(response) = receive(reply, deadline).await {
            responses.push((node, response));
        }
    }
    responses
}

async fn handle(state: &ManagementState, request: Request) -> Response {
    let inboxes = &state.node_state.inboxes;
    let catalog = state.node_state.catalog.snapshot();
    let audit = &state.node_state.server.audit;
    match request {
        Request::ListConnections => Response::Connections(state.direct_client.connections().await),
        Request::CloseConnection { connection, reason } => {
            // The node may have restarted with fewer shards since the connection was listed.
            if connection.shard <= inboxes.bridges() {
                state.direct_client.close_connection(connection, &reason);
            }
            Response::Done
        }
        Request::CountReplicasInSync => {
            let counts = catalog
                .all_queues()
                .map(|queue| (queue.queue.id, queue.metrics.in_sync.get()));
            Response::ReplicasInSync(counts.filter(|&(_, count)| count > 0).collect())
        }
        Request::TransferLeadership {
            vhost,
            queue,
            id,
            transferee,
        } => {
            if let Some(vhost) = catalog.vhost(&vhost)
                && let Some(definition) = vhost.queue_with_id(&queue, id)
            {
                let queue = definition.queue;
                let shard = queue.log.shard(inboxes.shard_count());
                inboxes.inbox(shard).send(ShardMessage::TransferLeadership {
                    queue,
                    to: Some(transferee),
                });
            }
            Response::Done
        }
        Request::AwaitCatalogBacklog => {
            state.direct_client.await_catalog_backlog().await;
            Response::Done
        }
        Request::ReadTrail(filter) => Response::Trail(audit.trail.matching(&filter)),
        Request::StartFollow(watch) => {
            let has_started = audit.follows.start(watch, state.node_state.now().steady);
            if has_started {
                Response::Done
            } else {
                Response::TooManyFollows
            }
        }
        Request::ReadFollow(id) => Response::Sighted(
            audit
                .follows
                .get(id)
                .map(|it| it.latest())
                .unwrap_or_default(),
        ),
        Request::StopFollow(id) => {
            audit.follows.stop(id);
            Response::Done
        }
        Request::HoldDeadLetters { backup, duration } => {
            state
                .dead_letter_holds
                .hold(backup, duration, &state.node_state);
            // A shard that has answered has also sent on the dead letters that it was handling.
            state.direct_client.await_catalog_backlog().await;
            Response::Done
        }
        Request::ListBridges => Response::Bridges(state.bridges.reports()),
        Request::RestartBridge(id) => {
            state.bridges.restart(id);
            Response::Done
        }
        Request::ReadTraffic => Response::Traffic(TrafficReport::of(&state.node_state)),
    }
}

async fn receive(reply: oneshot::Receiver<Vec<u8>>, deadline: Instant) -> Option<Response> {
    let Ok(Ok(encoded)) = timeout_at(deadline, reply).await else {
        return None;
    };
    postcard::from_bytes(&encoded).ok()
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data can be written to memory")
}
