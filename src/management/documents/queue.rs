//! Describes a queue. Its counts come from the metrics that its shard keeps current, so describing
//! it never asks a shard.

use std::sync::Arc;

use serde_json::{Value, json};

use super::connection::describe_consumers;
use super::projection::{Document, Fields, SortShortcut};
use crate::base::Counter;
use crate::catalog::{PolicyKind, QueueDef, Vhost, queue_type_name};
use crate::cluster::Member;
use crate::definitions::json::from_table;
use crate::management::RequestContext;
use crate::management::cluster::connections::Consumer;
use crate::management::cluster::nodes::{Availability, Nodes};
use crate::management::rates::{QUEUE_STATS, Reading};
use crate::message::{Meta, QueueKind, QueueMetrics};

/// About what a remembered key takes.
const BYTES_PER_KEY: u64 = 45;

/// Only a queue that deduplicates or keeps order per key has these.
const KEY_FIELDS: [&str; 4] = [
    "duplicates_dropped",
    "keys_remembered",
    "keys_evicted",
    "messages_held_back",
];

/// A queue as it is shown alone. A listing leaves the consumers out, since only the shards know
/// them.
pub(crate) struct QueueDetails {
    pub(crate) queue: Arc<QueueDef>,
    pub(crate) consumers: Vec<Consumer>,
}

impl Document for QueueDetails {
    fn name(&self) -> &str {
        &self.queue.name
    }

    fn describe(&self, context: &RequestContext, fields: &mut Fields) {
        self.queue.describe(context, fields);
        describe_consumers(context, &self.consumers, fields);
        // RabbitMQ fills these only if `management.rates_mode` is `detailed`.
        fields.put("incoming", json!([]));
        fields.put("deliveries", json!([]));

        let reports = || self.consumers.iter().map(Consumer::report);
        let exclusive = reports().find(|report| report.options.exclusive);
        let is_single_active = self.queue.settings.single_active_consumer;
        let single_active = reports().find(|report| is_single_active && report.active);
        fields.put(
            "exclusive_consumer_tag",
            exclusive.map(|report| report.tag.as_str()),
        );
        fields.put(
            "single_active_consumer_tag",
            single_active.map(|report| report.tag.as_str()),
        );
    }
}

impl Document for Arc<QueueDef> {
    fn name(&self) -> &str {
        &self.name
    }

    fn sort_shortcut(path: &str) -> Option<SortShortcut<Self>> {
        Some(match path {
            "name" => SortShortcut::Name,
            "messages" => SortShortcut::Count(|queue| Reading::of_queue(queue).messages()),
            "messages_ready" => SortShortcut::Count(|queue| queue.metrics.ready.get()),
            "messages_unacknowledged" => SortShortcut::Count(|queue| queue.metrics.unacked.get()),
            "consumers" => SortShortcut::Count(|queue| queue.metrics.consumers.get()),
            _ => {
                let wanted = path.strip_prefix("message_stats.")?.strip_suffix(".rate")?;
                let &(_, counters) = QUEUE_STATS
                    .iter()
                    .find(|([_, details], _)| *details == wanted)?;
                SortShortcut::Rate(Box::new(move |queue: &Self, context: &RequestContext| {
                    let trend = context.state.rates.of_queue(queue);
                    trend.rate(|reading| reading.sum(counters))
                }))
            }
        })
    }

    fn describe(&self, context: &RequestContext, fields: &mut Fields) {
        describe_declaration(self, fields);
        if let Some(vhost) = context.catalog.vhost(&self.vhost) {
            describe_policies(vhost, self, fields);
            describe_keys(vhost, self, fields);
        }
        describe_placement(self, &context.nodes, fields);
        let trend = context.state.rates.of_queue(self);
        trend.describe_depths(fields);
        trend.describe_stats(&[QUEUE_STATS], fields);
        describe_metrics(&self.metrics, trend.now.messages(), fields);
        describe_storage(self, trend.now.messages(), fields);
    }
}

fn describe_declaration(queue: &QueueDef, fields: &mut Fields) {
    fields.put("name", &*queue.name);
    fields.put("vhost", &*queue.vhost);
    fields.put("type", queue_type_name(queue.settings.kind));
    fields.put("durable", queue.durable);
    fields.put("auto_delete", queue.settings.auto_delete);
    fields.put("exclusive", queue.owner.is_some());
    fields.put("internal", false);
    fields.put("internal_owner", false);
    fields.put_with("arguments", || from_table(&queue.arguments));
}

fn describe_policies(vhost: &Vhost, queue: &QueueDef, fields: &mut Fields) {
    for (name, kind) in [
        ("policy", PolicyKind::Ordinary),
        ("operator_policy", PolicyKind::Operator),
    ] {
        fields.put_with(name, || {
            let policy = vhost.queue_policy(kind, queue);
            policy.map(|policy| &*policy.spec.name)
        });
    }
    fields.put_with("effective_policy_definition", || {
        from_table(&vhost.effective_policy(queue))
    });
    if fields.wants("delivery_limit") {
        match vhost.settings_of(queue).delivery_limit {
            Some(limit) => fields.put("delivery_limit", limit),
            None if queue.settings.kind == QueueKind::Quorum => {
                fields.put("delivery_limit", "unlimited");
            }
            None => {}
        }
    }
}

fn describe_keys(vhost: &Vhost, queue: &QueueDef, fields: &mut Fields) {
    let wants_any = KEY_FIELDS.iter().any(|name| fields.wants(name));
    let Some(settings) = wants_any.then(|| vhost.settings_of(queue)) else {
        return;
    };
    if settings.deduplication().is_some() {
        describe_deduplication(&queue.metrics, fields);
    }
    if settings.order_by().is_some() {
        fields.put("messages_held_back", queue.metrics.held_back.get());
    }
}

pub(super) fn describe_deduplication(metrics: &QueueMetrics, fields: &mut Fields) {
    let counters = metrics.counters.read();
    fields.put("duplicates_dropped", counters.get(Counter::Duplicates));
    fields.put("keys_remembered", metrics.remembered_keys.get());
    fields.put("keys_evicted", counters.get(Counter::KeysEvicted));
}

fn describe_placement(queue: &QueueDef, nodes: &Nodes, fields: &mut Fields) {
    let name = |node: &Member| Value::from(&*node.name);
    let server = nodes.server(queue);
    // A quorum queue without a leader is shown on its first replica.
    fields.put_with("node", || {
        server.or_else(|| nodes.holders(queue).next()).map(name)
    });
    let state = match nodes.availability(queue) {
        Availability::Running if queue.is_converting() => "converting",
        Availability::Running if queue.settings.is_paused => "paused",
        availability => availability.name(),
    };
    fields.put("state", state);
    fields.put("paused", queue.settings.is_paused);
    if queue.settings.kind == QueueKind::Quorum {
        fields.put_with("leader", || server.map(name));
        fields.put_with("members", || {
            Value::from_iter(nodes.holders(queue).map(name))
        });
        fields.put_with("voters", || Value::from_iter(nodes.voters(queue).map(name)));
        fields.put_with("online", || {
            Value::from_iter(nodes.online_holders(queue).map(name))
        });
    }
}

fn describe_metrics(metrics: &QueueMetrics, message_count: u64, fields: &mut Fields) {
    // RabbitMQ measures the share of time in which it could deliver. Lepus reports 1 while the
    // consumers keep the queue empty, and otherwise 0.
    let consumers_keep_up = metrics.consumers.get() > 0 && metrics.ready.get() == 0;
    let capacity = if consumers_keep_up { 1.0 } else { 0.0 };
    fields.put("consumers", metrics.consumers.get());
    fields.put("consumer_utilisation", capacity);
    fields.put("consumer_capacity", capacity);

    let dropped_count = metrics.counters.read().get(Counter::DeadLettersDropped);
    fields.put("messages_delayed", metrics.delayed.get());
    fields.put("messages_dlx", metrics.pending_dead_letters.get());
    fields.put("dead_letters_dropped", dropped_count);

    let ready_bytes = metrics.ready_bytes.get();
    let unacked_bytes = metrics.unacked_bytes.get();
    fields.put("message_bytes", ready_bytes + unacked_bytes);
    fields.put("message_bytes_ready", ready_bytes);
    fields.put("message_bytes_unacknowledged", unacked_bytes);

    let oldest_seconds = metrics.oldest_enqueued_at.get() / 1000;
    let oldest = (oldest_seconds > 0).then_some(oldest_seconds);
    fields.put("oldest_message_enqueued_at", oldest);
    fields.put_with("head_message_timestamp", || metrics.head_timestamp());

    // Bodies are not counted: they are in the log's cache, which queues share.
    let fixed_bytes = (size_of::<QueueDef>() + size_of::<QueueMetrics>()) as u64;
    let index_bytes = message_count * size_of::<Meta>() as u64;
    let key_bytes = metrics.remembered_keys.get() * BYTES_PER_KEY;
    fields.put("memory", fixed_bytes + index_bytes + key_bytes);
}

fn describe_storage(queue: &QueueDef, message_count: u64, fields: &mut Fields) {
    let metrics = &queue.metrics;
    let body_bytes = metrics.ready_bytes.get() + metrics.unacked_bytes.get();
    let (persistent_count, persistent_bytes) = match queue.settings.kind {
        QueueKind::Quorum => (message_count, body_bytes),
        _ if queue.settings.survives_restart => (
            message_count.saturating_sub(metrics.transient.get()),
            body_bytes.saturating_sub(metrics.transient_bytes.get()),
        ),
        _ => (0, 0),
    };
    fields.put("messages_persistent", persistent_count);
    fields.put("message_bytes_persistent", persistent_bytes);
    // No queue keeps bodies in memory of its own, or pages them out.
    for name in [
        "messages_ram",
        "messages_ready_ram",
        "messages_unacknowledged_ram",
        "message_bytes_ram",
        "messages_paged_out",
        "message_bytes_paged_out",
    ] {
        fields.put(name, 0);
    }
    if queue.settings.kind == QueueKind::Classic {
        let asked = queue.arguments.get("x-queue-version");
        fields.put(
            "storage_version",
            asked.and_then(|it| it.as_i64()).unwrap_or(2),
        );
    }
}

/// One row for each replica, as `rabbitmq-queues quorum_status` has them.
pub(crate) fn describe_replicas(queue: &QueueDef, nodes: &Nodes) -> Value {
    let leader = nodes.server(queue).map(|node| node.id);
    let rows = nodes.holders(queue).map(|node| {
        let state = match node.is_up {
            true if leader == Some(node.id) => "leader",
            true => "follower",
            false => "noproc",
        };
        let is_voter = nodes.is_voter(node.id, queue);
        let raft = queue
            .metrics
            .raft
            .get()
            .filter(|_| node.id == nodes.me().id);
        json!({
            "Node Name": node.name,
            "Raft State": state,
            "Membership": if is_voter { "voter" } else { "promotable" },
            "Term": raft.map(|raft| raft.term.get()),
            "Last Log Index": raft.map(|raft| raft.last.get()),
            "Last Written": raft.map(|raft| raft.synced.get()),
            "Commit Index": raft.map(|raft| raft.committed.get()),
            "Last Applied": raft.map(|raft| raft.applied.get()),
            "Snapshot Index": raft.map(|raft| raft.checkpointed.get()),
        })
    });
    rows.collect()
}
