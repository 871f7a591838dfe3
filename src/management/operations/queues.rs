//! Lists, declares, purges, pauses, converts and deletes queues.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::auth::{Permission, Resource};
use crate::base::NodeId;
use crate::catalog::{Command, Placement, queue_type_name};
use crate::catalog::{Outcome, QueueDef, Vhost};
use crate::definitions::commands;
use crate::definitions::json::Object;
use crate::management::access::rule::{Admitted, Leased, Management};
use crate::management::documents::queue::QueueDetails;
use crate::management::operations::connections;
use crate::management::{Error, RequestContext, Result};
use crate::message::QueueKind;
use crate::message::QueueRequest;

/// A conversion takes as long as writing the queue's transient messages does.
const CONVERSION_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a conversion waits for the new replicas to catch up.
const REPLICA_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// What must hold for a queue to be deleted. By default, nothing need hold.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct DeleteConditions {
    pub(crate) if_unused: bool,
    pub(crate) if_empty: bool,
}

/// The queues of one vhost, or of all that the caller may enter.
pub(crate) fn list<'a>(
    context: &'a RequestContext,
    vhost: Option<&str>,
) -> Result<Vec<&'a Arc<QueueDef>>> {
    let vhosts = context.vhosts_in_scope(vhost)?;
    Ok(vhosts.into_iter().flat_map(Vhost::queues).collect())
}

pub(crate) fn find<'a>(
    context: &'a RequestContext,
    vhost: &str,
    name: &str,
) -> Result<&'a Arc<QueueDef>> {
    context
        .vhost(vhost)?
        .queue(name)
        .ok_or_else(Error::not_found)
}

pub(crate) async fn details(
    context: &RequestContext,
    vhost: &str,
    name: &str,
) -> Result<QueueDetails> {
    let queue = find(context, vhost, name)?.clone();
    let mut consumers = Vec::new();
    // Listing consumers asks every shard of every node, so skip it when there are none.
    if queue.metrics.consumers.get() > 0 {
        consumers = connections::consumers(context, Some(vhost)).await?;
        consumers.retain(|consumer| consumer.report().queue == queue.name);
    }
    Ok(QueueDetails { queue, consumers })
}

pub(crate) async fn declare(
    context: &Admitted<Leased<Management>>,
    vhost: &str,
    name: &str,
    fields: &Object,
) -> Result<Outcome> {
    context.node_state().server.churn.queues_declared.add(1);
    let command = commands::queue(&context.vhost(vhost)?.name, name, fields)?;
    context.run_or_not_found(command).await
}

/// Removes the ready messages. It needs no lease, since it changes no definition.
pub(crate) async fn purge(context: &RequestContext, vhost: &str, name: &str) -> Result<()> {
    let queue = context.queue(vhost, name, Permission::Read).await?;
    let client = &context.state.direct_client;
    client
        .remove(queue, QueueRequest::Purge, context.actor())
        .await?;
    Ok(())
}

pub(crate) async fn delete(
    context: &Admitted<Leased<Management>>,
    vhost: &str,
    name: &str,
    conditions: DeleteConditions,
) -> Result<()> {
    let queue = context.queue(vhost, name, Permission::Configure).await?;
    let client = &context.state.direct_client;
    if let Some(command) = queue.pre_delete_command() {
        client.apply(command, &context.actor()).await?;
    }
    // The queue decides its own deletion, since only it knows whether it is empty or unused.
    let request = QueueRequest::Delete {
        if_unused: conditions.if_unused,
        if_empty: conditions.if_empty,
    };
    client.remove(queue, request, context.actor()).await?;
    Ok(())
}

/// Gives up the dead letters that deleted queues of this name still hold.
pub(crate) async fn discard_draining(
    context: &Admitted<Leased<Management>>,
    vhost: &str,
    name: &str,
) -> Result<()> {
    context
        .check(vhost, Permission::Configure, Resource::Queue(name))
        .await?;
    let removals: Vec<_> = context
        .vhost(vhost)?
        .draining_queues()
        .filter(|queue| &*queue.name == name)
        .map(|queue| queue.remove_command())
        .collect();
    if removals.is_empty() {
        return Err(Error::not_found());
    }
    for removal in removals {
        context
            .state
            .direct_client
            .apply(removal, &context.actor())
            .await?;
    }
    Ok(())
}

/// Stops or resumes a queue's deliveries. It goes on taking messages.
pub(crate) async fn set_paused(
    context: &Admitted<Leased<Management>>,
    vhost: &str,
    name: &str,
    is_paused: bool,
) -> Result<()> {
    let queue = find(context, vhost, name)?;
    let command = Command::PauseQueue {
        vhost: queue.vhost.clone(),
        name: queue.name.clone(),
        is_paused,
    };
    context.run_or_not_found(command).await.map(drop)
}

/// Gives a queue the `type` in `fields`, and returns it once its messages are as safe as that type
/// promises.
pub(crate) async fn convert(
    context: &Admitted<Leased<Management>>,
    vhost: &str,
    name: &str,
    fields: &Object,
) -> Result<Arc<QueueDef>> {
    let queue = context.queue(vhost, name, Permission::Configure).await?;
    let limits = context.config().declares;
    let (kind, is_allowed) = match fields.required_text("type")? {
        "classic" => (QueueKind::Classic, limits.allows_classic_queues),
        "quorum" => (QueueKind::Quorum, limits.allows_quorum_queues),
        other => return Err(commands::one_of("type", "classic or quorum", other).into()),
    };
    if !is_allowed {
        let name = queue_type_name(kind);
        return Err(Error::bad_request(format!(
            "queue_types.{name}.enabled is false"
        )));
    }
    // Only a queue that answers can hand its messages over.
    let client = &context.state.direct_client;
    client.sync(queue).await?;
    let leader = Some(NodeId(queue.metrics.leader.get()));
    context.run(queue.convert_command(kind, leader)).await?;

    let converted =
        await_queue(context, queue, CONVERSION_TIMEOUT, |it| !it.is_converting()).await?;
    if converted.is_converting() {
        return Err(Error::unavailable(format!(
            "queue '{name}' is still being converted. That goes on by itself once its node answers"
        )));
    }
    client.sync(&converted).await?;
    await_queue(context, queue, REPLICA_TIMEOUT, |it| {
        has_all_running_voters(context, it)
    })
    .await
}

/// The queue's definition once it `is_ready`, or when the time is up.
async fn await_queue(
    context: &RequestContext,
    queue: &QueueDef,
    timeout: Duration,
    is_ready: impl Fn(&QueueDef) -> bool,
) -> Result<Arc<QueueDef>> {
    let deadline = Instant::now() + timeout;
    loop {
        let catalog = context.node_state().catalog.snapshot();
        let current = catalog
            .vhost(&queue.vhost)
            .and_then(|vhost| vhost.queue(&queue.name));
        let current = current
            .filter(|it| it.queue.id == queue.queue.id)
            .ok_or_else(Error::not_found)?;
        if is_ready(current) || Instant::now() >= deadline {
            return Ok(current.clone());
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

fn has_all_running_voters(context: &RequestContext, queue: &QueueDef) -> bool {
    if !matches!(queue.placement, Placement::Replicas { .. }) {
        return true;
    }
    let Some(group) = queue.metrics.members.load_full() else {
        return false;
    };
    let mut running = context.nodes.online_holders(queue);
    !group.is_joint() && running.all(|node| group.is_voter(node.id))
}
