//! Handlers for the overview and the nodes, and for the settings that change while a node runs.

use serde_json::{Value, json};

use super::request::ApiRequest;
use super::response::{self, Reply};
use crate::config::{DiskLimit, MemoryWatermark};
use crate::definitions::json::Object;
use crate::management::access::rule::{Admin, Monitoring};
use crate::management::documents::node::memory_breakdown;
use crate::management::operations::nodes;
use crate::management::{Error, Result};

pub(super) async fn overview(request: ApiRequest) -> Reply {
    request.show(nodes::overview(&request).await?)
}

pub(super) async fn list(request: ApiRequest<Monitoring>) -> Reply {
    request.list(nodes::list(&request))
}

pub(super) async fn show(request: ApiRequest<Monitoring>) -> Reply {
    request.show(nodes::find(&request, request.param("name"))?)
}

pub(super) async fn memory(request: ApiRequest<Monitoring>) -> Reply {
    nodes::require_this_node(&request, request.param("name"))?;
    response::json(json!({ "memory": memory_breakdown(&request) }))
}

pub(super) async fn auth_attempts(request: ApiRequest<Monitoring>) -> Reply {
    nodes::require_this_node(&request, request.param("name"))?;
    let churn = &request.node_state().server.churn;
    let accepted = churn.logins_accepted.get();
    let refused = churn.logins_refused.get();
    request.list(vec![json!({
        "protocol": "amqp091",
        "auth_attempts": accepted + refused,
        "auth_attempts_succeeded": accepted,
        "auth_attempts_failed": refused,
    })])
}

pub(super) async fn set_memory_watermark(request: ApiRequest<Admin>) -> Reply {
    let watermark = match Threshold::parse(&request.fields()?, 1.0)? {
        Threshold::Bytes(bytes) => MemoryWatermark::Absolute(bytes),
        Threshold::ShareOfMemory(share) => MemoryWatermark::Relative(share),
    };
    nodes::set_memory_watermark(&request, watermark);
    response::no_content()
}

pub(super) async fn set_disk_limit(request: ApiRequest<Admin>) -> Reply {
    // The free space that is required may be any multiple of the memory.
    let limit = match Threshold::parse(&request.fields()?, f64::MAX)? {
        Threshold::Bytes(bytes) => DiskLimit::Absolute(bytes),
        Threshold::ShareOfMemory(share) => DiskLimit::Relative(share),
    };
    nodes::set_disk_limit(&request, limit);
    response::no_content()
}

pub(super) async fn drain(request: ApiRequest<Admin>) -> Reply {
    nodes::drain(&request).await;
    response::no_content()
}

pub(super) async fn revive(request: ApiRequest<Admin>) -> Reply {
    nodes::revive(&request);
    response::no_content()
}

pub(super) async fn stop(request: ApiRequest<Admin>) -> Reply {
    nodes::stop(&request)?;
    response::no_content()
}

/// The level at which a resource alarm is raised.
enum Threshold {
    Bytes(u64),
    ShareOfMemory(f64),
}

impl Threshold {
    /// Reads exactly one of `absolute` and `relative`.
    fn parse(fields: &Object, max_share: f64) -> Result<Self> {
        let absolute = fields.integer("absolute")?;
        let relative = fields.get("relative").map(Value::as_f64);
        match (absolute, relative) {
            (Some(bytes), None) => Ok(Self::Bytes(bytes)),
            (None, Some(Some(share))) if (0.0..=max_share).contains(&share) => {
                Ok(Self::ShareOfMemory(share))
            }
            _ => Err(Error::bad_request(
                "give either 'absolute', in bytes, or 'relative', as a share of the total memory",
            )),
        }
    }
}
