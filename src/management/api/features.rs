//! Handlers for RabbitMQ's feature flags, plugins and deprecations, which its tools ask about.

use serde_json::{Value, json};

use super::request::ApiRequest;
use super::response::{self, Reply};
use crate::management::Error;
use crate::management::access::rule::{Admin, Leased};

/// The names and descriptions of the flags that stand for something Lepus has. All are always on.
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

pub(super) async fn list_flags(request: ApiRequest) -> Reply {
    let flags = FLAGS.map(|(name, description)| {
        json!({
            "name": name,
            "desc": description,
            "doc_url": "",
            "state": "enabled",
            "stability": "required",
            "provided_by": "lepus",
        })
    });
    request.list(flags.to_vec())
}

/// Changes nothing, since a flag that exists is already on.
pub(super) async fn enable_flag(request: ApiRequest<Leased<Admin>>) -> Reply {
    let name = request.param("name");
    if name == "all" || FLAGS.iter().any(|(known, _)| *known == name) {
        return response::no_content();
    }
    Err(Error::bad_request(format!(
        "Lepus has no feature flag '{name}'"
    )))
}

/// Lepus has no plugins, and deprecates nothing.
pub(super) async fn empty_list(request: ApiRequest) -> Reply {
    request.list(Vec::<Value>::new())
}
