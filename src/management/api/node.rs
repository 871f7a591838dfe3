//! The overview, and the nodes: what each uses, and the few settings of this one that can change while it runs.

use std::fs;

use serde_json::{Value, json};

use super::request::{self, ApiRequest, Reply};
use crate::catalog::{Exchange, queue_type_name};
use crate::client::RABBITMQ_VERSION;
use crate::cluster::Member;
use crate::config::{DiskLimit, MemoryWatermark};
use crate::definitions::parameters;
use crate::management::projection::{Document, Fields};
use crate::management::rates::{PUBLISHER_STATS, QUEUE_STATS};
use crate::management::{Caller, Error, RequestContext, Result, UserTag};
use crate::message::Meta;

/// Tools insist on a version of Erlang, and some parse it. This is no real one.
const NO_ERLANG: &str = "0.0.0";

/// The parts of an Erlang node's memory. Clients need them all, and a Lepus node has nothing in these.
const ERLANG_MEMORY: &str = "allocated_unused atom code connection_channels connection_other connection_readers \
    connection_writers metadata_store metadata_store_ets metrics mgmt_db mnesia other_ets other_proc plugins \
    queue_procs quorum_ets quorum_queue_dlx_procs quorum_queue_procs reserved_unallocated \
    stream_queue_coordinator_procs stream_queue_procs stream_queue_replica_reader_procs";

/// With the numbers of connections and channels that the caller may see.
struct Overview(u64, u64);

impl Document for Overview {
    fn name(&self) -> &str {
        "overview"
    }

    fn describe(&self, actor: &RequestContext, fields: &mut Fields) {
        let (context, config) = (&actor.context, actor.context.config());
        describe_versions(env!("CARGO_PKG_VERSION"), fields);
        fields.put("product_name", "RabbitMQ");
        fields.put("product_version", RABBITMQ_VERSION);
        fields.put("management_version", RABBITMQ_VERSION);
        fields.put("node", config.node_name.as_str());
        fields.put("node_tags", parameters::tags(&config.node_tags));
        fields.put(
            "cluster_name",
            parameters::cluster_name(&actor.catalog, config),
        );
        fields.put("cluster_tags", parameters::cluster_tags(&actor.catalog));
        fields.put(
            "default_queue_type",
            queue_type_name(actor.catalog.defaults().default_queue_type),
        );
        fields.put(
            "exchange_types",
            Exchange::TYPES.map(|name| json!({ "name": name, "description": "", "enabled": true })),
        );
        fields.put("statistics_db_event_queue", 0);

        let trend = context.rates.of_vhosts(actor.monitored_vhosts());
        trend.describe_stats(&[QUEUE_STATS, PUBLISHER_STATS], fields);
        fields.nest("queue_totals", |fields| trend.describe_depths(fields));
        fields.nest("churn_rates", |fields| {
            context.rates.describe_churn(&context.node_state, fields)
        });
        fields.nest("object_totals", |fields| {
            let queues = actor.monitored_vhosts().flat_map(|vhost| vhost.queues());
            fields.put("connections", self.0);
            fields.put("channels", self.1);
            fields.put(
                "consumers",
                queues
                    .map(|queue| queue.metrics.consumers.get())
                    .sum::<u64>(),
            );
            fields.put(
                "queues",
                actor
                    .monitored_vhosts()
                    .map(|vhost| vhost.queues().len())
                    .sum::<usize>(),
            );
            fields.put(
                "exchanges",
                actor
                    .monitored_vhosts()
                    .map(|vhost| vhost.exchanges().len())
                    .sum::<usize>(),
            );
        });
        let listeners = context.listeners().iter().filter(|_| actor.caller.is(UserTag::Monitoring)).map(|listener| {
            let (ip, port, tls) = (listener.address.ip(), listener.address.port(), listener.certificates.is_some());
            let (node, protocol) = (&config.node_name, listener.protocol);
            json!({ "node": node, "protocol": protocol, "ip_address": ip, "port": port, "tls": tls })
        });
        fields.put("listeners", Value::from_iter(listeners));
    }
}

impl Document for Member {
    fn name(&self) -> &str {
        &self.name
    }

    fn describe(&self, actor: &RequestContext, fields: &mut Fields) {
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
        // Erlang's again. Earlier releases of rabbitmqadmin need them, and a check may divide by the total.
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
        if self.id == actor.nodes.me().id {
            let most_files = rustix::process::getrlimit(rustix::process::Resource::Nofile).current;
            fields.put("db_dir", actor.context.config().data_dir.to_string_lossy());
            fields.put(
                "fd_total",
                most_files.unwrap_or(u64::MAX).min(u32::MAX.into()),
            );
            fields.put_with("fd_used", || {
                fs::read_dir("/proc/self/fd").map(Iterator::count).ok()
            });
            actor
                .context
                .rates
                .describe_churn(&actor.context.node_state, fields);
        }
    }
}

fn describe_versions(version: &str, fields: &mut Fields) {
    fields.put("lepus_version", version);
    fields.put("rabbitmq_version", RABBITMQ_VERSION);
    fields.put("erlang_version", NO_ERLANG);
    fields.put(
        "erlang_full_version",
        format!("none: this is Lepus {version}"),
    );
    fields.put("rates_mode", "basic");
}

pub(crate) async fn overview(call: ApiRequest) -> Reply {
    let overview = match call
        .caller
        .user()
        .filter(|_| !call.caller.is(UserTag::Monitoring))
    {
        Some(user) if call.nodes.is_lone() => {
            Overview(user.connections.taken(), user.channels.taken())
        }
        Some(_) => {
            let own = call.connections().await;
            Overview(
                own.len() as u64,
                own.iter()
                    .map(|connection| connection.report.channels.len() as u64)
                    .sum(),
            )
        }
        None => {
            call.nodes
                .running()
                .fold(Overview(0, 0), |Overview(connections, channels), node| {
                    Overview(
                        connections + node.stats.connection_count,
                        channels + node.stats.channel_count,
                    )
                })
        }
    };
    call.show(Some(overview))
}

pub(crate) async fn list(call: ApiRequest) -> Reply {
    call.list(call.nodes.all().to_vec())
}

pub(crate) async fn show(call: ApiRequest) -> Reply {
    call.show(Some(named(&call)?.clone()))
}

pub(crate) async fn memory(call: ApiRequest) -> Reply {
    require_this_node(&call)?;
    let node_state = &call.context.node_state;
    let resident = node_state.resources.memory_used_bytes.get();
    let bodies: u64 = node_state
        .log_metrics
        .iter()
        .map(|log| log.cache_bytes.get())
        .sum();
    let index = call
        .context
        .rates
        .of_vhosts(call.catalog.vhosts())
        .now
        .messages()
        * size_of::<Meta>() as u64;
    let mut memory = Value::from_iter(ERLANG_MEMORY.split(' ').map(|part| (part, 0)));
    memory["binary"] = bodies.into();
    memory["msg_index"] = index.into();
    memory["other_system"] = resident.saturating_sub(bodies + index).into();
    memory["strategy"] = "rss".into();
    memory["total"] = json!({ "rss": resident, "allocated": resident, "erlang": resident });
    request::json(json!({ "memory": memory }))
}

pub(crate) async fn logins(call: ApiRequest) -> Reply {
    require_this_node(&call)?;
    let churn = &call.context.node_state.server.churn;
    let (accepted, refused) = (churn.logins_accepted.get(), churn.logins_refused.get());
    call.list([json!({
        "protocol": "amqp091",
        "auth_attempts": accepted + refused,
        "auth_attempts_succeeded": accepted,
        "auth_attempts_failed": refused,
    })])
}

pub(crate) async fn set_memory_watermark(call: ApiRequest) -> Reply {
    let watermark = limit(
        &call,
        1.0,
        MemoryWatermark::Absolute,
        MemoryWatermark::Relative,
    )?;
    call.context
        .node_state
        .resources
        .set_memory_watermark(watermark);
    call.context.node_state.check_resources();
    request::no_content()
}

pub(crate) async fn set_disk_limit(call: ApiRequest) -> Reply {
    call.context.node_state.resources.set_disk_limit(limit(
        &call,
        f64::MAX,
        DiskLimit::Absolute,
        DiskLimit::Relative,
    )?);
    call.context.node_state.check_resources();
    request::no_content()
}

pub(crate) async fn drain(call: ApiRequest, is_drained: bool) -> Reply {
    call.context.node_state.set_drained(is_drained);
    if is_drained {
        call.give_up_leads().await;
    }
    request::no_content()
}

pub(crate) async fn stop(call: ApiRequest) -> Reply {
    if !matches!(call.caller, Caller::Owner) {
        return Err(Error::forbidden(
            "only the control socket can stop the broker: run lepus ctl on its host",
        ));
    }
    call.context
        .node_state
        .request_stop()
        .map_err(|error| Error::unavailable(error.to_string()))?;
    request::no_content()
}

fn named(call: &ApiRequest) -> Result<&Member> {
    call.nodes
        .all()
        .iter()
        .find(|node| *node.name == *call.part("name"))
        .ok_or_else(Error::not_found)
}

fn require_this_node(call: &ApiRequest) -> Result<()> {
    match named(call)? {
        node if node.id == call.nodes.me().id => Ok(()),
        node => Err(Error::bad_request(format!(
            "only node '{}' itself knows that: ask its own API",
            node.name
        ))),
    }
}

fn limit<T>(
    call: &ApiRequest,
    max_share: f64,
    absolute: fn(u64) -> T,
    relative: fn(f64) -> T,
) -> Result<T> {
    let fields = call.fields()?;
    match (
        fields.integer("absolute")?,
        fields.get("relative").map(Value::as_f64),
    ) {
        (Some(bytes), None) => Ok(absolute(bytes)),
        (None, Some(Some(share))) if (0.0..=max_share).contains(&share) => Ok(relative(share)),
        _ => Err(Error::bad_request(
            "give either 'absolute', in bytes, or 'relative', as a share of the total memory",
        )),
    }
}
