//! Tells what a policy would do, by trying it on a copy of the catalog.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::Serialize;

use super::policies::Kind;
use crate::base::{Name, Timestamp};
use crate::catalog::{Catalog, Policy, QueueDef};
use crate::definitions::commands;
use crate::definitions::json::Object;
use crate::management::Result;
use crate::management::access::rule::{Admitted, Leased};
use crate::management::diagnostics::BrokenRoute;
use crate::management::format::{counted, size, span};
use crate::message::QueueSettings;

#[derive(Default, Serialize)]
pub(crate) struct Preview {
    /// Those that it would apply to, and those that it applies to now.
    pub(crate) queues: Vec<QueueEffect>,
    pub(crate) exchanges: Vec<Name>,
    pub(crate) warnings: BTreeSet<String>,
}

#[derive(Serialize)]
pub(crate) struct QueueEffect {
    pub(crate) name: Name,
    /// In words, the messages that it would drop, and the policy that it would push aside.
    pub(crate) effects: Vec<String>,
}

pub(crate) fn preview<K: Kind>(
    context: &Admitted<Leased<K::Editor>>,
    vhost: &str,
    name: &str,
    fields: &Object,
) -> Result<Preview> {
    let before = context.vhost(vhost)?;
    let mut catalog = Catalog::clone(&context.catalog);
    catalog.dry_run(&commands::policy(&before.name, K::KIND, name, fields)?)?;
    let after = catalog.find_vhost(vhost)?;
    let is_this = |policy: Option<&Arc<Policy>>| policy.is_some_and(|it| *it.spec.name == *name);
    let now = context.node_state().now().wall;

    let mut preview = Preview::default();
    for queue in after.queues() {
        let old_policy = before.queue_policy(K::KIND, queue);
        let applies = is_this(after.queue_policy(K::KIND, queue));
        if !applies && !is_this(old_policy) {
            continue;
        }
        let settings = after.settings_of(queue);
        let mut effects = losses(queue, &before.settings_of(queue), &settings, now);
        match old_policy {
            Some(_) if !applies => effects.push("is no longer under this policy".into()),
            Some(old) if *old.spec.name != *name => {
                effects.push(format!("is no longer under policy '{}'", old.spec.name));
            }
            _ => {}
        }
        let name = queue.name.clone();
        preview.queues.push(QueueEffect { name, effects });
        preview
            .warnings
            .extend(BrokenRoute::of(after, &settings).map(|it| it.warning()));
    }
    // The warning is due even if the policy matches no queue yet.
    let definition = fields.object("definition")?;
    if let Some(exchange) = definition.text("dead-letter-exchange")? {
        let broken = BrokenRoute::to(after, exchange, definition.text("dead-letter-routing-key")?);
        preview.warnings.extend(broken.map(|it| it.warning()));
    }
    let exchanges = after
        .exchanges()
        .filter(|it| is_this(after.exchange_policy(it)));
    preview.exchanges = exchanges.map(|exchange| exchange.name.clone()).collect();
    preview.exchanges.sort_unstable();
    // The queues that lose something come first.
    preview.queues.sort_by_key(|queue| queue.effects.is_empty());
    Ok(preview)
}

/// What a queue would lose if it had the settings `new` in place of `old`.
pub(super) fn losses(
    queue: &QueueDef,
    old: &QueueSettings,
    new: &QueueSettings,
    now: Timestamp,
) -> Vec<String> {
    let metrics = &queue.metrics;
    let ready_count = metrics.ready.get();
    let verb = if new.dead_letter.is_some() {
        "dead-letters"
    } else {
        "drops"
    };
    let excess_count = new
        .max_length
        .map_or(0, |max| ready_count.saturating_sub(max));
    let excess_bytes = new
        .max_length_bytes
        .map_or(0, |max| metrics.ready_bytes.get().saturating_sub(max));
    let has_new_limit =
        (new.max_length, new.max_length_bytes) != (old.max_length, old.max_length_bytes);
    let mut losses = Vec::new();
    if new.overflow.drops_queued() {
        if excess_count > 0 {
            losses.push(format!(
                "{verb} {} over the length limit",
                counted(excess_count, "message")
            ));
        }
        if excess_bytes > 0 {
            losses.push(format!(
                "{verb} {} of messages over the size limit",
                size(excess_bytes)
            ));
        }
    } else if (excess_count > 0 || excess_bytes > 0) && has_new_limit {
        losses.push("refuses new messages, since it is over the limit".into());
    }
    if let Some(ttl) = new
        .message_ttl
        .filter(|_| new.message_ttl != old.message_ttl && ready_count > 0)
    {
        let age = now.since(Timestamp(metrics.oldest_enqueued_at.get()));
        let when = match ttl.checked_sub(age) {
            Some(left) => format!("in {}", span(left)),
            None => "at once".into(),
        };
        losses.push(format!(
            "{verb} up to {} as expired, the first {when}",
            counted(ready_count, "message")
        ));
    }
    if let Some(unused) = new.expires.filter(|_| new.expires != old.expires) {
        let messages = counted(metrics.message_count(), "message");
        losses.push(format!(
            "is deleted with its {messages} once unused for {}",
            span(unused)
        ));
    }
    losses
}
