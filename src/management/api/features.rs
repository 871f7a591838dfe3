//! Handlers for RabbitMQ's feature flags, plugins and deprecations, which its tools ask about.

use serde_json::{Value, json};

use super::request::ApiRequest;
use super::response::{self, Reply};
use crate::management::Error;
use crate::management::access::rule::{Admin, Leased};

/// The flags of RabbitMQ 4.2, which tools read to learn how new a broker is. Each is always on.
const FLAGS: &[&str] = &[
    "classic_mirrored_queue_version",
    "classic_queue_type_delivery_support",
    "detailed_queues_endpoint",
    "direct_exchange_routing_v2",
    "drop_unroutable_metric",
    "empty_basic_get_metric",
    "feature_flags_v2",
    "implicit_default_bindings",
    "khepri_db",
    "listener_records_in_ets",
    "maintenance_mode_status",
    "message_containers",
    "message_containers_deaths_v2",
    "quorum_queue",
    "quorum_queue_non_voters",
    "rabbit_exchange_type_local_random",
    "rabbitmq_4.0.0",
    "rabbitmq_4.1.0",
    "rabbitmq_4.2.0",
    "restart_streams",
    "stream_filtering",
    "stream_queue",
    "stream_sac_coordinator_unblock_group",
    "stream_single_active_consumer",
    "stream_update_config_command",
    "tracking_records_in_ets",
    "user_limits",
    "virtual_host_metadata",
];

/// What RabbitMQ 4.2 has deprecated, and whether Lepus has it. The one with a setting is apart.
const DEPRECATED: &[(&str, bool)] = &[
    ("classic_queue_mirroring", false),
    ("global_qos", true),
    ("management_metrics_collection", true),
    ("queue_master_locator", true),
    ("ram_node_type", false),
];

pub(super) async fn list_flags(request: ApiRequest) -> Reply {
    let flags = FLAGS.iter().map(|name| {
        json!({
            "name": name,
            "desc": "",
            "doc_url": "",
            "state": "enabled",
            "stability": "required",
            "require_level": "hard",
            "experiment_level": "supported",
            "callbacks": [],
            "provided_by": "lepus",
        })
    });
    request.list(flags.collect())
}

/// Changes nothing, since a flag that exists is already on.
pub(super) async fn enable_flag(request: ApiRequest<Leased<Admin>>) -> Reply {
    let name = request.param("name");
    if name == "all" || FLAGS.contains(&name) {
        return response::no_content();
    }
    Err(Error::bad_request(format!(
        "Lepus has no feature flag '{name}'"
    )))
}

pub(super) async fn list_deprecated(request: ApiRequest) -> Reply {
    let allows_transient = request.config().declares.allows_transient_shared_queues;
    let configured = ("transient_nonexcl_queues", allows_transient);
    let features = DEPRECATED.iter().chain([&configured]);
    let rows = features.map(|&(name, is_permitted)| {
        json!({
            "name": name,
            "desc": "",
            "doc_url": "",
            "state": if is_permitted { "permitted" } else { "denied" },
            "deprecation_phase": if is_permitted { "permitted_by_default" } else { "removed" },
            "provided_by": "lepus",
        })
    });
    request.list(rows.collect())
}

/// The console has no extensions, and nothing that a client uses is about to be removed from Lepus.
pub(super) async fn empty_list(request: ApiRequest) -> Reply {
    request.list(Vec::<Value>::new())
}
