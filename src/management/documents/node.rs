//! Describes a node, and the overview of the whole cluster.

use std::fs;
use std::path::PathBuf;

use rustix::process::{Resource, getrlimit};
use serde_json::{Value, json};

use super::projection::{Document, Fields};
use crate::catalog::{Exchange, queue_type_name};
use crate::client::RABBITMQ_VERSION;
use crate::cluster::Member;
use crate::config::{Amqp, plugins};
use crate::definitions::parameters;
use crate::management::rates::{PUBLISHER_STATS, QUEUE_STATS};
use crate::management::{RequestContext, UserTag};
use crate::message::Meta;
use crate::shard::Listener;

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
        fields.put("exchange_types", enabled(Exchange::TYPES));
        fields.put("disable_stats", false);
        fields.put("enable_queue_totals", false);
        fields.put(
            "is_op_policy_updating_enabled",
            !config.api.locks_operator_policies,
        );
        fields.put(
            "sample_retention_policies",
            json!({ "global": [3600], "basic": [3600], "detailed": [] }),
        );
        fields.put_with("contexts", || http_contexts(context));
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
    let open = context.state.listeners().iter().filter(|it| it.is_open());
    let listeners = open.map(|listener| {
        json!({
            "node": context.config().node_name,
            "protocol": listener.protocol,
            "ip_address": listener.address.ip(),
            "port": listener.address.port(),
            "tls": listener.certificates.is_some(),
            "socket_opts": socket_options(listener, &context.config().amqp),
        })
    });
    listeners.collect()
}

fn socket_options(listener: &Listener, amqp: &Amqp) -> Value {
    match listener.client_port {
        Some(_) => json!({ "backlog": amqp.backlog, "nodelay": amqp.nodelay }),
        None => json!({ "port": listener.address.port() }),
    }
}

/// The HTTP listeners, as RabbitMQ lists its web applications. Empty for a caller without the tag
/// `monitoring`.
fn http_contexts(context: &RequestContext) -> Vec<Value> {
    let is_shown = |listener: &&Listener| {
        listener.client_port.is_none() && context.caller.is(UserTag::Monitoring)
    };
    let listeners = context.state.listeners().iter().filter(is_shown);
    let contexts = listeners.map(|listener| {
        let (description, path) = if listener.protocol.ends_with("prometheus") {
            ("RabbitMQ Prometheus", "")
        } else {
            ("RabbitMQ Management", &*context.config().api.path_prefix)
        };
        json!({
            "node": context.config().node_name,
            "description": description,
            "path": if path.is_empty() { "/" } else { path },
            "ip": listener.address.ip(),
            "port": listener.address.port().to_string(),
            "ssl": listener.certificates.is_some(),
            "ssl_opts": [],
        })
    });
    contexts.collect()
}

/// The form in which RabbitMQ lists exchange types and login mechanisms.
fn enabled<'a>(names: impl IntoIterator<Item = &'a str>) -> Value {
    let describe = |name| json!({ "name": name, "description": "", "enabled": true });
    names.into_iter().map(describe).collect()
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
        fields.put("cluster_links", json!([]));
        fields.put("enabled_plugins", plugins::BUILT_IN);
        fields.put_with("applications", applications);
        fields.put_with("exchange_types", || enabled(Exchange::TYPES));
        fields.put("mem_calculation_strategy", "rss");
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

/// Tools look here for the broker's version, and for its plugins.
fn applications() -> Value {
    let names = ["rabbit"].iter().chain(plugins::BUILT_IN);
    names
        .map(|name| json!({ "name": name, "description": "", "version": RABBITMQ_VERSION }))
        .collect()
}

/// The fields that nodes do not tell each other.
fn describe_this_node(context: &RequestContext, fields: &mut Fields) {
    let config = context.config();
    let path = |path: &PathBuf| path.to_string_lossy().into_owned();
    fields.put("db_dir", path(&config.data_dir));
    fields.put(
        "config_files",
        Value::from_iter(config.files.iter().map(path)),
    );
    let log_file = config.log.file.iter().map(|(file, _)| path(file));
    let stream = if config.log.console_is_stdout {
        "<stdout>"
    } else {
        "<stderr>"
    };
    let console = config.log.console.map(|_| stream.to_owned());
    fields.put("log_files", Value::from_iter(log_file.chain(console)));
    fields.put(
        "enabled_plugins_file",
        config.plugins_file.to_string_lossy(),
    );
    fields.put_with("contexts", || http_contexts(context));
    fields.put_with("auth_mechanisms", || {
        enabled(config.auth.mechanisms.iter().map(|it| it.name()))
    });

    let max_open_files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let max_open_files = max_open_files.min(u32::MAX.into());
    fields.put("fd_total", max_open_files);
    fields.put("sockets_total", max_open_files);
    fields.put_with("fd_used", || {
        fs::read_dir("/proc/self/fd").map(Iterator::count).ok()
    });
    let rates = &context.state.rates;
    rates.describe_churn(context.node_state(), fields);
    rates.describe_usage(context.node_state(), fields);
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
