//! Handlers for the overview and the nodes, and for the settings that change while a node runs.

use serde_json::{Map, Value, json};

use super::request::ApiRequest;
use super::response::{self, Reply};
use crate::client::RABBITMQ_VERSION;
use crate::config::{DiskLimit, MemoryWatermark};
use crate::definitions::json::Object;
use crate::management::access::rule::{Admin, Monitoring};
use crate::management::cluster::traffic;
use crate::management::documents::node::memory_breakdown;
use crate::management::operations::nodes;
use crate::management::{Error, ManagementState, Result};

pub(super) async fn overview(request: ApiRequest) -> Reply {
    traffic::refresh(&request.state).await;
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

/// Each part as a percentage, rounded up.
pub(super) async fn relative_memory(request: ApiRequest<Monitoring>) -> Reply {
    nodes::require_this_node(&request, request.param("name"))?;
    let mut memory = memory_breakdown(&request);
    let total_bytes = memory["total"]["rss"].as_u64().unwrap_or(0).max(1);
    for part in memory.as_object_mut().into_iter().flat_map(Map::values_mut) {
        if let Some(bytes) = part.as_u64() {
            *part = (100 * bytes).div_ceil(total_bytes).into();
        }
    }
    memory["total"] = 100.into();
    response::json(json!({ "memory": memory }))
}

/// A node that is still starting answers this before its routes exist.
pub(super) fn startup(_: &ManagementState) -> Reply {
    response::json(json!({ "is_booting": false }))
}

pub(super) fn version(_: &ManagementState) -> Reply {
    response::json(RABBITMQ_VERSION.into())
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
    nodes::revive(&request)?;
    response::no_content()
}

pub(super) async fn suspend_listeners(request: ApiRequest<Admin>) -> Reply {
    nodes::suspend_listeners(&request);
    response::no_content()
}

pub(super) async fn resume_listeners(request: ApiRequest<Admin>) -> Reply {
    nodes::resume_listeners(&request)?;
    response::no_content()
}

pub(super) async fn set_log_level(request: ApiRequest<Admin>) -> Reply {
    nodes::set_log_level(&request, request.fields()?.required_text("level")?)?;
    response::no_content()
}

pub(super) async fn reopen_log(request: ApiRequest<Admin>) -> Reply {
    nodes::reopen_log(&request)?;
    response::no_content()
}

pub(super) async fn clear_auth_cache(request: ApiRequest<Admin>) -> Reply {
    nodes::clear_auth_cache(&request);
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
