//! What tools ask about the cluster as a whole: its name, and RabbitMQ's feature flags.

use serde_json::{Value, json};

use super::request::{self, ApiRequest, Reply};
use crate::definitions::parameters;
use crate::management::Error;

/// Those of RabbitMQ's flags that stand for something Lepus has. They are always on.
const FLAGS: [(&str, &str); 8] = [
    ("detailed_queues_endpoint", "The route /api/queues/detailed"),
    (
        "drop_unroutable_metric",
        "A count of unroutable messages that were dropped",
    ),
    (
        "empty_basic_get_metric",
        "A count of basic.get on an empty queue",
    ),
    (
        "implicit_default_bindings",
        "Each queue is bound to the default exchange",
    ),
    ("maintenance_mode_status", "A node can be drained"),
    ("quorum_queue", "Quorum queues"),
    ("user_limits", "Limits on a user's connections and channels"),
    ("virtual_host_metadata", "Descriptions and tags of vhosts"),
];

pub(crate) async fn cluster_name(call: ApiRequest) -> Reply {
    request::json(json!({ "name": parameters::cluster_name(&call.catalog, call.context.config()) }))
}

pub(crate) async fn rename_cluster(call: ApiRequest) -> Reply {
    call.run(parameters::set(
        crate::catalog::CLUSTER_NAME,
        &call.fields()?.required_text("name")?.into(),
    ))
    .await?;
    request::no_content()
}

pub(crate) async fn flags(call: ApiRequest) -> Reply {
    call.list(FLAGS.map(|(name, desc)| {
        json!({
            "name": name,
            "desc": desc,
            "doc_url": "",
            "state": "enabled",
            "stability": "required",
            "provided_by": "lepus",
        })
    }))
}

pub(crate) async fn enable(call: ApiRequest) -> Reply {
    match call.part("name") {
        name if name == "all" || FLAGS.iter().any(|(known, _)| *known == name) => {
            request::no_content()
        }
        name => Err(Error::bad_request(format!(
            "Lepus has no feature flag '{name}'"
        ))),
    }
}

/// Lepus has no plugins, and deprecates nothing.
pub(crate) async fn none(call: ApiRequest) -> Reply {
    call.list::<Value>([])
}
