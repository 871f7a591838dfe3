//! What the management thread of one node asks of another's. The asker has already checked its caller's rights. A node
//! that is down or slow is left out of an answer, and never fails it.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};

use super::{ManagementState, RequestContext};
use crate::base::{ConnectionId, Name, NodeId, QueueId};
use crate::client::ConnectionReport;
use crate::cluster::Member;
use crate::shard::ShardMessage;

const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Question {
    Connections,
    Close {
        connection: ConnectionId,
        reason: String,
    },
    ReplicasInSync,
    PassLead {
        vhost: Name,
        queue: Name,
        id: QueueId,
        transferee: NodeId,
    },
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Answer {
    Done,
    Connections(Vec<ConnectionReport>),
    /// For each queue that the node leads.
    ReplicasInSync(Vec<(QueueId, u64)>),
}

/// Answers the other nodes from now on. It must be called within the management thread's runtime.
pub(crate) fn serve(context: &Arc<ManagementState>) {
    let Some(cluster) = &context.node_state.cluster else {
        return;
    };
    let (context, runtime) = (Arc::downgrade(context), tokio::runtime::Handle::current());
    cluster.links.answer_with(Box::new(move |question, reply| {
        // An empty reply is no answer, which is what a newer release gets for a question that this one lacks.
        let (Some(context), Ok(question)) = (context.upgrade(), postcard::from_bytes(&question))
        else {
            return reply(Vec::new());
        };
        runtime.spawn(async move { reply(encode(&answer(&context, question).await)) });
    }));
}

impl RequestContext {
    /// Puts a question to one node, which may be this one.
    pub(super) async fn ask(&self, node: NodeId, question: Question) -> Option<Answer> {
        match &self.context.node_state.cluster {
            Some(cluster) if node != cluster.me() => {
                receive(
                    cluster.links.ask(node, encode(&question)),
                    Instant::now() + PATIENCE,
                )
                .await
            }
            _ => Some(answer(&self.context, question).await),
        }
    }

    /// Puts a question to all the running nodes at once.
    pub(super) async fn ask_all(&self, question: Question) -> Vec<(&Member, Answer)> {
        let links = self
            .context
            .node_state
            .cluster
            .as_ref()
            .map(|cluster| &cluster.links);
        let pending: Vec<_> = self
            .nodes
            .running_others()
            .filter_map(|node| Some((node, links?.ask(node.id, encode(&question)))))
            .collect();
        let mut answers = vec![(self.nodes.me(), answer(&self.context, question).await)];
        let deadline = Instant::now() + PATIENCE;
        for (node, reply) in pending {
            answers.extend(receive(reply, deadline).await.map(|answer| (node, answer)));
        }
        answers
    }
}

async fn answer(context: &ManagementState, question: Question) -> Answer {
    let (node_state, catalog) = (&context.node_state, context.node_state.catalog.snapshot());
    match question {
        Question::Connections => Answer::Connections(context.direct_client.connections().await),
        Question::Close { connection, reason } => {
            // The node may have restarted with fewer shards since it was listed.
            if connection.shard.0 < node_state.inboxes.shard_count() {
                context.direct_client.close_connection(connection, &reason);
            }
            Answer::Done
        }
        Question::ReplicasInSync => {
            let counts = catalog
                .all_queues()
                .map(|queue| (queue.queue.id, queue.metrics.in_sync.get()));
            Answer::ReplicasInSync(counts.filter(|&(_, count)| count > 0).collect())
        }
        Question::PassLead {
            vhost,
            queue,
            id,
            transferee,
        } => {
            if let Some(queue) = catalog
                .vhost(&vhost)
                .and_then(|vhost| vhost.queue_with_id(&queue, id))
                .map(|def| def.queue)
            {
                let shard = queue.log.shard(node_state.inboxes.shard_count());
                node_state
                    .inboxes
                    .inbox(shard)
                    .send(ShardMessage::TransferLeadership {
                        queue,
                        to: Some(transferee),
                    });
            }
            Answer::Done
        }
    }
}

async fn receive(
    reply: tokio::sync::oneshot::Receiver<Vec<u8>>,
    deadline: Instant,
) -> Option<Answer> {
    postcard::from_bytes(&timeout_at(deadline, reply).await.ok()?.ok()?).ok()
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("plain data can be written to memory")
}
