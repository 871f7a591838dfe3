//! Lists, declares, purges, pauses and deletes queues.

use std::sync::Arc;

use crate::auth::{Permission, Resource};
use crate::catalog::Command;
use crate::catalog::{Outcome, QueueDef, Vhost};
use crate::definitions::commands;
use crate::definitions::json::Object;
use crate::management::access::rule::{Admitted, Leased, Management};
use crate::management::documents::queue::QueueDetails;
use crate::management::operations::connections;
use crate::management::{Error, RequestContext, Result};
use crate::message::QueueRequest;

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
