//! Queues. Their counts come straight from the meters that their shards keep current, so no shard is asked.

use std::sync::Arc;

use crate::catalog::{QueueDef, queue_type_name};
use crate::management::call::{Call, Reply};
use crate::management::document::{Document, Fields};
use crate::management::json::from_table;
use crate::management::rates::QUEUE_STATS;
use crate::management::{Actor, commands};
use crate::message::{Meta, QueueKind, QueueMeters};

impl Document for Arc<QueueDef> {
    fn name(&self) -> &str {
        &self.name
    }

    fn describe(&self, actor: &Actor, fields: &mut Fields) {
        let node = actor.context.config().node_name.as_str();
        fields.put("name", &*self.name);
        fields.put("vhost", &*self.vhost);
        fields.put("type", queue_type_name(self.settings.kind));
        fields.put("durable", self.durable);
        fields.put("auto_delete", self.settings.auto_delete);
        fields.put("exclusive", self.owner.is_some());
        fields.put_with("arguments", || from_table(&self.arguments));
        fields.put("node", node);
        fields.put("state", "running");
        fields.put("policy", self.policy.as_ref().map(|policy| &*policy.spec.name));
        fields.put("operator_policy", self.operator_policy.as_ref().map(|policy| &*policy.spec.name));
        fields.put_with("effective_policy_definition", || from_table(&self.effective_policy()));
        if self.settings.kind == QueueKind::Quorum {
            fields.put("leader", node);
            fields.put("members", [node]);
            fields.put("online", [node]);
        }
        if let Some(limit) = self.settings.delivery_limit {
            fields.put("delivery_limit", limit);
        }
        let trend = actor.context.rates.of_queue(self);
        trend.describe_depths(fields);
        trend.describe_stats(&[QUEUE_STATS], fields);
        describe_levels(&self.meters, trend.now.messages(), fields);
    }
}

fn describe_levels(meters: &QueueMeters, messages: u64, fields: &mut Fields) {
    let (ready_bytes, unacked_bytes) = (meters.ready_bytes.get(), meters.unacked_bytes.get());
    let keeps_up = if meters.consumers.get() > 0 && meters.ready.get() == 0 { 1.0 } else { 0.0 };
    fields.put("consumers", meters.consumers.get());
    fields.put("consumer_utilisation", keeps_up);
    fields.put("consumer_capacity", keeps_up);
    fields.put("messages_delayed", meters.delayed.get());
    fields.put("messages_dlx", meters.dying.get());
    fields.put("message_bytes", ready_bytes + unacked_bytes);
    fields.put("message_bytes_ready", ready_bytes);
    fields.put("message_bytes_unacknowledged", unacked_bytes);
    fields.put("head_message_timestamp", Some(meters.oldest_enqueued_at.get() / 1000).filter(|&seconds| seconds > 0));
    // Bodies belong to the log's cache, which queues share.
    fields
        .put("memory", (size_of::<QueueDef>() + size_of::<QueueMeters>()) as u64 + messages * size_of::<Meta>() as u64);
}

pub async fn list(call: Call) -> Reply {
    call.list(call.scope()?.into_iter().flat_map(|vhost| vhost.queues().cloned()))
}

pub async fn show(call: Call) -> Reply {
    call.show(call.own_vhost()?.queue(call.part("name")).cloned())
}

pub async fn declare(call: Call) -> Reply {
    call.answer(commands::queue(&call.own_vhost()?.name, call.part("name"), &call.fields()?)?).await
}
