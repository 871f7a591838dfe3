//! Queues. Their counts come straight from the meters that their shards keep current, so no shard is asked.

use std::sync::Arc;

use serde_json::Value;

use super::connections::with_consumers;
use super::request::{self, ApiRequest, Reply};
use crate::auth::{Permission, Resource};
use crate::base::Counter;
use crate::catalog::{QueueDef, Vhost, queue_type_name};
use crate::client::ConsumerReport;
use crate::cluster::Member;
use crate::definitions::commands;
use crate::definitions::json::{from_table, joined, missing};
use crate::management::clients::Consumer;
use crate::management::messages::Presentation;
use crate::management::projection::{Document, Fields, Shortcut};
use crate::management::rates::{QUEUE_STATS, Reading};
use crate::management::{Error, RequestContext};
use crate::message::{Meta, QueueKind, QueueMetrics, Settlement};

impl Document for Arc<QueueDef> {
    fn name(&self) -> &str {
        &self.name
    }

    fn shortcut(path: &str) -> Option<Shortcut<Self>> {
        Some(match path {
            "name" => Shortcut::Name,
            "messages" => Shortcut::Level(|queue| Reading::of_queue(queue).messages()),
            "messages_ready" => Shortcut::Level(|queue| queue.metrics.ready.get()),
            "messages_unacknowledged" => Shortcut::Level(|queue| queue.metrics.unacked.get()),
            "consumers" => Shortcut::Level(|queue| queue.metrics.consumers.get()),
            _ => {
                let wanted = path.strip_prefix("message_stats.")?.strip_suffix(".rate")?;
                let &(_, counters) = QUEUE_STATS
                    .iter()
                    .find(|([_, details], _)| *details == wanted)?;
                Shortcut::Rate(|queue, actor| actor.context.rates.of_queue(queue), counters)
            }
        })
    }

    fn describe(&self, actor: &RequestContext, fields: &mut Fields) {
        let nodes = &actor.nodes;
        let (server, name) = (nodes.server(self), |node: &Member| Value::from(&*node.name));
        fields.put("name", &*self.name);
        fields.put("vhost", &*self.vhost);
        fields.put("type", queue_type_name(self.settings.kind));
        fields.put("durable", self.durable);
        fields.put("auto_delete", self.settings.auto_delete);
        fields.put("exclusive", self.owner.is_some());
        fields.put_with("arguments", || from_table(&self.arguments));
        fields.put_with("node", || {
            server.or_else(|| nodes.holders(self).next()).map(name)
        });
        fields.put("state", nodes.availability(self).name());
        fields.put(
            "policy",
            self.policy.as_ref().map(|policy| &*policy.spec.name),
        );
        fields.put(
            "operator_policy",
            self.operator_policy
                .as_ref()
                .map(|policy| &*policy.spec.name),
        );
        fields.put_with("effective_policy_definition", || {
            from_table(&self.effective_policy())
        });
        if self.settings.kind == QueueKind::Quorum {
            fields.put_with("leader", || server.map(name));
            fields.put_with("members", || {
                Value::from_iter(nodes.holders(self).map(name))
            });
            fields.put_with("voters", || Value::from_iter(nodes.voters(self).map(name)));
            fields.put_with("online", || {
                Value::from_iter(nodes.online_holders(self).map(name))
            });
        }
        if let Some(limit) = self.settings.delivery_limit {
            fields.put("delivery_limit", limit);
        }
        let trend = actor.context.rates.of_queue(self);
        trend.describe_depths(fields);
        trend.describe_stats(&[QUEUE_STATS], fields);
        describe_levels(&self.metrics, trend.now.messages(), fields);
    }
}

fn describe_levels(metrics: &QueueMetrics, messages: u64, fields: &mut Fields) {
    let (ready_bytes, unacked_bytes) = (metrics.ready_bytes.get(), metrics.unacked_bytes.get());
    let keeps_up = if metrics.consumers.get() > 0 && metrics.ready.get() == 0 {
        1.0
    } else {
        0.0
    };
    fields.put("consumers", metrics.consumers.get());
    fields.put("consumer_utilisation", keeps_up);
    fields.put("consumer_capacity", keeps_up);
    fields.put("messages_delayed", metrics.delayed.get());
    fields.put("messages_dlx", metrics.pending_dead_letters.get());
    fields.put(
        "dead_letters_dropped",
        metrics.counters.read().get(Counter::DeadLettersDropped),
    );
    fields.put("message_bytes", ready_bytes + unacked_bytes);
    fields.put("message_bytes_ready", ready_bytes);
    fields.put("message_bytes_unacknowledged", unacked_bytes);
    fields.put(
        "head_message_timestamp",
        Some(metrics.oldest_enqueued_at.get() / 1000).filter(|&seconds| seconds > 0),
    );
    // Bodies belong to the log's cache, which queues share.
    fields.put(
        "memory",
        (size_of::<QueueDef>() + size_of::<QueueMetrics>()) as u64
            + messages * size_of::<Meta>() as u64,
    );
}

pub(crate) async fn list(call: ApiRequest) -> Reply {
    call.list_borrowed(
        call.scope()?.into_iter().flat_map(Vhost::queues).collect(),
        Arc::clone,
    )
}

pub(crate) async fn show(call: ApiRequest) -> Reply {
    let queue = call
        .own_vhost()?
        .queue(call.part("name"))
        .ok_or_else(Error::not_found)?;
    let mut consumers = Vec::new();
    if queue.metrics.consumers.get() > 0 {
        consumers = call.consumers().await;
        consumers.retain(|consumer| {
            *consumer.vhost() == *queue.vhost && consumer.report().queue == queue.name
        });
    }
    let tag_of = |wanted: fn(&ConsumerReport) -> bool| {
        consumers
            .iter()
            .map(Consumer::report)
            .find(|report| wanted(report))
            .map(|report| report.tag.as_str())
    };
    let mut document = with_consumers(&call, queue, &consumers)?;
    document["exclusive_consumer_tag"] = tag_of(|report| report.options.exclusive).into();
    document["single_active_consumer_tag"] = tag_of(|report| report.active)
        .filter(|_| queue.settings.single_active_consumer)
        .into();
    call.show(Some(document))
}

pub(crate) async fn declare(call: ApiRequest) -> Reply {
    call.context.node_state.server.churn.queues_declared.add(1);
    call.answer(commands::queue(
        &call.own_vhost()?.name,
        call.part("name"),
        &call.fields()?,
    )?)
    .await
}

pub(crate) async fn delete(call: ApiRequest) -> Reply {
    let (if_unused, if_empty) = (call.query_flag("if-unused")?, call.query_flag("if-empty")?);
    call.delete_queue(call.part("vhost"), call.part("name"), if_unused, if_empty)
        .await?;
    request::no_content()
}

/// Gives up the dead letters that deleted queues of this name still hold.
pub(crate) async fn discard_draining(call: ApiRequest) -> Reply {
    let (vhost, name) = (call.own_vhost()?, call.part("name"));
    let access = call.access(&vhost.name)?;
    access.check(Permission::Configure, Resource::Queue(name))?;
    let named = vhost.draining_queues().filter(|queue| &*queue.name == name);
    let removals: Vec<_> = named.map(|queue| queue.removal()).collect();
    if removals.is_empty() {
        return Err(Error::not_found());
    }
    for removal in removals {
        call.context.direct_client.apply(removal).await?;
    }
    request::no_content()
}

pub(crate) async fn purge(call: ApiRequest) -> Reply {
    call.purge(call.part("vhost"), call.part("name")).await?;
    request::no_content()
}

pub(crate) async fn get(call: ApiRequest) -> Reply {
    let (vhost, fields) = (&call.own_vhost()?.name, call.fields()?);
    let outcome = match fields
        .word("ackmode")?
        .ok_or_else(|| missing("ackmode"))?
        .as_str()
    {
        "ack_requeue_false" => Settlement::Acked,
        "ack_requeue_true" => Settlement::Requeued,
        "reject_requeue_false" => Settlement::Rejected,
        "reject_requeue_true" => Settlement::RequeuedAsFailed,
        other => {
            return Err(commands::one_of(
                "ackmode",
                "ack_requeue_true, ack_requeue_false, reject_requeue_true or reject_requeue_false",
                other,
            )
            .into());
        }
    };
    let (count, presentation) = (
        fields.integer("count")?.ok_or_else(|| missing("count"))?,
        Presentation::parse(&fields)?,
    );
    let fetched = call.get(vhost, call.part("name"), count, outcome).await?;
    let shown = joined(
        fetched
            .into_iter()
            .map(move |fetched| presentation.show(&fetched)),
    );
    Ok(request::streamed(
        [b"[".into()].into_iter().chain(shown).chain([b"]".into()]),
    ))
}
