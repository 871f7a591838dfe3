//! Describes a node, and the overview of the whole cluster.

use std::fs;

use rustix::process::{Resource, getrlimit};
use serde_json::{Value, json};

use super::projection::{Document, Fields};
use crate::catalog::{Exchange, queue_type_name};
use crate::client::RABBITMQ_VERSION;
use crate::cluster::Member;
use crate::definitions::parameters;
use crate::management::rates::{PUBLISHER_STATS, QUEUE_STATS};
use crate::management::{RequestContext, UserTag};
use crate::message::Meta;

/// Tools insist on a version of Erlang, and some parse it. No real release has this number.
const ERLANG_VERSION: &str = "0.0.0";

/// The parts of an Erlang node's memory that a Lepus node lacks. Clients fail if one is missing.
const UNUSED_MEMORY_PARTS: &str = "allocated_unused atom code connection_channels \
    connection_other connection_readers connection_writers metadata_store metadata_store_ets \
    metrics mgmt_db mnesia other_ets other_proc plugins queue_procs quorum_ets \
    quorum_queue_dlx_procs quorum_queue_procs reserved_unallocated \
    stream_queue_coordinator_procs stream_queue_procs stream_queue_replica_reader_procs";

/// The cluster's totals, as far as the caller may see them.
pub(crate) struct Overview {
    pub(crate) connection_count: u64,
    pub(crate) channel_count: u64,
}

impl Document for Overview {
    fn name(&self) -> &str {
        "overview"
    }

    fn describe(&self, context: &RequestContext, fields: &mut Fields) {
        let config = context.config();
        describe_versions(env!("CARGO_PKG_VERSION"), fields);
        fields.put("product_name", "RabbitMQ");
        fields.put("product_version", RABBITMQ_VERSION);
        fields.put("management_version", RABBITMQ_VERSION);
        fields.put("node", config.node_name.as_str());
        fields.put("node_tags", parameters::tags(&config.node_tags));
        fields.put(
            "cluster_name",
            parameters::cluster_name(&context.catalog, config),
        );
        fields.put("cluster_tags", parameters::cluster_tags(&context.catalog));
        fields.put(
            "default_queue_type",
            queue_type_name(context.catalog.defaults().default_queue_type),
        );
        fields.put(
            "exchange_types",
            Exchange::TYPES.map(|name| json!({ "name": name, "description": "", "enabled": true })),
        );
        fields.put("statistics_db_event_queue", 0);
        fields.put("listeners", listeners(context));

        let rates = &context.state.rates;
        let trend = rates.of_vhosts(context.monitored_vhosts());
        trend.describe_stats(&[QUEUE_STATS, PUBLISHER_STATS], fields);
        fields.nest("queue_totals", |fields| trend.describe_depths(fields));
        fields.nest("churn_rates", |fields| {
            rates.describe_churn(context.node_state(), fields);
        });
        fields.nest("object_totals", |fields| {
            self.describe_totals(context, fields)
        });
    }
}

impl Overview {
    fn describe_totals(&self, context: &RequestContext, fields: &mut Fields) {
        let mut queue_count = 0;
        let mut exchange_count = 0;
        let mut consumer_count = 0;
        for vhost in context.monitored_vhosts() {
            queue_count += vhost.queues().len();
            exchange_count += vhost.exchanges().len();
            for queue in vhost.queues() {
                consumer_count += queue.metrics.consumers.get();
            }
        }
        fields.put("connections", self.connection_count);
        fields.put("channels", self.channel_count);
        fields.put("consumers", consumer_count);
        fields.put("queues", queue_count);
        fields.put("exchanges", exchange_count);
    }
}

/// Empty for a caller without the tag `monitoring`.
fn listeners(context: &RequestContext) -> Vec<Value> {
    if !context.caller.is(UserTag::Monitoring) {
        return Vec::new();
    }
    let listeners = context.state.listeners().iter().map(|listener| {
        json!({
            "node": context.config().node_name,
            "protocol": listener.protocol,
            "ip_address": listener.address.ip(),
            "port": listener.address.port(),
            "tls": listener.certificates.is_some(),
        })
    });
    listeners.collect()
}

impl Document for Member {
    fn name(&self) -> &str {
        &self.name
    }

    fn describe(&self, context: &RequestContext, fields: &mut Fields) {
        fields.put("name", &*self.name);
        fields.put("type", "disc");
        fields.put("running", self.is_up);
        if !self.is_up {
            return;
        }
        let stats = &self.stats;
        describe_versions(&stats.version, fields);
        fields.put("being_drained", stats.is_drained);
        fields.put("partitions", json!([]));
        fields.put("enabled_plugins", json!([]));
        fields.put("os_pid", stats.os_pid.to_string());
        fields.put("uptime", stats.uptime_millis);
        fields.put("processors", stats.shard_count);
        // These three describe Erlang's processes. Older releases of rabbitmqadmin need them, and
        // the total is not 0 because a monitoring check may divide by it.
        fields.put("run_queue", 0);
        fields.put("proc_used", 0);
        fields.put("proc_total", 1);
        fields.put("mem_used", stats.memory_used_bytes);
        fields.put("mem_limit", stats.memory_limit_bytes);
        fields.put("mem_alarm", stats.memory_alarm);
        fields.put("disk_free", stats.disk_free_bytes);
        fields.put("disk_free_limit", stats.disk_limit_bytes);
        fields.put("disk_free_alarm", stats.disk_alarm);
        fields.put("disk_stalled", stats.disk_stalled_millis > 0);
        fields.put("sockets_used", stats.connection_count);
        if self.id == context.nodes.me().id {
            describe_this_node(context, fields);
        }
    }
}

/// The fields that nodes do not tell each other.
fn describe_this_node(context: &RequestContext, fields: &mut Fields) {
    let max_open_files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    fields.put("db_dir", context.config().data_dir.to_string_lossy());
    fields.put("fd_total", max_open_files.min(u32::MAX.into()));
    fields.put_with("fd_used", || {
        fs::read_dir("/proc/self/fd").map(Iterator::count).ok()
    });
    context
        .state
        .rates
        .describe_churn(context.node_state(), fields);
}

fn describe_versions(lepus_version: &str, fields: &mut Fields) {
    fields.put("lepus_version", lepus_version);
    fields.put("rabbitmq_version", RABBITMQ_VERSION);
    fields.put("erlang_version", ERLANG_VERSION);
    fields.put(
        "erlang_full_version",
        format!("none: this is Lepus {lepus_version}"),
    );
    fields.put("rates_mode", "basic");
}

/// This node's memory, under the nearest of RabbitMQ's categories.
pub(crate) fn memory_breakdown(context: &RequestContext) -> Value {
    let node_state = context.node_state();
    let resident_bytes = node_state.resources.memory_used_bytes.get();
    let logs = node_state.log_metrics.iter();
    let body_bytes: u64 = logs.map(|log| log.cache_bytes.get()).sum();
    let trend = context.state.rates.of_vhosts(context.catalog.vhosts());
    let index_bytes = trend.now.messages() * size_of::<Meta>() as u64;
    let other_bytes = resident_bytes.saturating_sub(body_bytes + index_bytes);

    let mut memory = Value::from_iter(UNUSED_MEMORY_PARTS.split(' ').map(|part| (part, 0)));
    memory["binary"] = body_bytes.into();
    memory["msg_index"] = index_bytes.into();
    memory["other_system"] = other_bytes.into();
    memory["strategy"] = "rss".into();
    memory["total"] = json!({
        "rss": resident_bytes,
        "allocated": resident_bytes,
        "erlang": resident_bytes,
    });
    memory
}
