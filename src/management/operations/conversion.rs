//! Changes a queue's type. The catalog and the queue's node do the work, and this waits for them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::policy_preview::losses;
use crate::auth::Permission;
use crate::base::NodeId;
use crate::catalog::{Catalog, Command, Placement, QueueDef, queue_type_name};
use crate::definitions::commands;
use crate::definitions::json::Object;
use crate::management::access::rule::{Admitted, Leased, Management};
use crate::management::format::counted;
use crate::management::{Error, RequestContext, Result};
use crate::message::QueueKind;

/// A conversion takes as long as writing the queue's transient messages does.
const CONVERSION_TIMEOUT: Duration = Duration::from_secs(120);
/// How long a conversion waits for the new replicas to catch up.
const REPLICA_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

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
    client.peek(queue, 0, 0).await?;
    let leader = Some(NodeId(queue.metrics.leader.get()));
    let command = queue.convert_command(kind, leader);
    if kind != queue.settings.kind {
        refuse_losses(context, queue, &command)?;
    }
    context.run(command).await?;

    let is_over = |queue: &QueueDef| !queue.is_converting();
    let Some(converted) = await_queue(context, queue, CONVERSION_TIMEOUT, is_over).await? else {
        return Err(Error::unavailable(format!(
            "queue '{name}' is still being converted. That goes on by itself once its node answers"
        )));
    };
    client.sync(&converted).await?;
    let is_replicated = |queue: &QueueDef| has_all_running_voters(context, queue);
    await_queue(context, queue, REPLICA_TIMEOUT, is_replicated).await?.ok_or_else(|| {
        Error::unavailable(format!(
            "queue '{name}' is converted, but its new replicas are still catching up. Ask again to wait for them"
        ))
    })
}

/// Other policies may apply to the new type. And in a cluster the unacked messages are requeued,
/// which can take a bounded queue over its limit.
fn refuse_losses(context: &RequestContext, queue: &Arc<QueueDef>, command: &Command) -> Result<()> {
    let mut after = Catalog::clone(&context.catalog);
    after.dry_run(command)?;
    let old = &context.catalog.def_in_effect(queue).settings;
    let converted = after.find_vhost(&queue.vhost)?.find_queue(&queue.name)?;
    let new = &after.def_in_effect(converted).settings;
    let refusal = |why: String| {
        Err(Error::bad_request(format!(
            "cannot convert queue '{}': {why}",
            queue.name
        )))
    };

    let mut effects = losses(queue, old, new, context.node_state().now().wall);
    if old.dead_letter.is_some() && new.dead_letter.is_none() {
        effects.push("has no dead-letter exchange".into());
    }
    if !effects.is_empty() {
        let effects = effects.join(", and ");
        return refusal(format!(
            "under the policies for its new type it {effects}. Change those first"
        ));
    }
    let metrics = &queue.metrics;
    let unacked_count = metrics.unacked.get();
    let is_over =
        |max: Option<u64>, ready: u64, unacked: u64| max.is_some_and(|max| ready + unacked > max);
    let would_overflow = is_over(new.max_length, metrics.ready.get(), unacked_count)
        || is_over(
            new.max_length_bytes,
            metrics.ready_bytes.get(),
            metrics.unacked_bytes.get(),
        );
    if queue.placement != Placement::Local && would_overflow && new.overflow.drops_queued() {
        return refusal(format!(
            "its {} would be requeued, and push it over its length limit. Pause it until they are acked",
            counted(unacked_count, "unacked message")
        ));
    }
    Ok(())
}

/// The queue's definition once it `is_ready`. `None` if the time is up first.
async fn await_queue(
    context: &RequestContext,
    queue: &QueueDef,
    timeout: Duration,
    is_ready: impl Fn(&QueueDef) -> bool,
) -> Result<Option<Arc<QueueDef>>> {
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
            return Ok(is_ready(current).then(|| current.clone()));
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
