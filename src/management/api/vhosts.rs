//! Vhosts and their limits.

use axum::http::StatusCode;
use serde_json::json;

use super::request::{ApiRequest, Reply, no_content};
use crate::catalog::{Command, Vhost, queue_type_name};
use crate::definitions::commands::{self, VHOST_LIMITS};
use crate::definitions::definition_json;
use crate::definitions::json::missing;
use crate::management::projection::{Document, Fields};
use crate::management::rates::{PUBLISHER_STATS, QUEUE_STATS};
use crate::management::{Error, RequestContext};

impl Document for Vhost {
    fn name(&self) -> &str {
        &self.name
    }

    fn describe(&self, actor: &RequestContext, fields: &mut Fields) {
        fields.put("name", &*self.name);
        fields.put("description", &*self.description);
        fields.put("tags", &*self.tags);
        fields.put(
            "default_queue_type",
            queue_type_name(self.default_queue_type),
        );
        fields.put("protected_from_deletion", self.protected);
        fields.put("tracing", false);
        fields.put_with("metadata", || definition_json::vhost_metadata(self));
        let states = actor
            .nodes
            .all()
            .iter()
            .map(|node| (&*node.name, if node.is_up { "running" } else { "nodedown" }));
        fields.put_with("cluster_state", || serde_json::Value::from_iter(states));
        let trend = actor.context.rates.of_vhosts([self]);
        trend.describe_depths(fields);
        trend.describe_stats(&[QUEUE_STATS, PUBLISHER_STATS], fields);
    }
}

pub(crate) async fn list(call: ApiRequest) -> Reply {
    call.list(call.monitored_vhosts().cloned())
}

pub(crate) async fn show(call: ApiRequest) -> Reply {
    match call.catalog.vhost(call.part("name")) {
        Some(vhost) if !call.caller.may_monitor(&vhost.name) => {
            Err(call.caller.shut_out_of(&vhost.name))
        }
        vhost => call.show(vhost.cloned()),
    }
}

pub(crate) async fn put(call: ApiRequest) -> Reply {
    let creator = call.caller.user().map(|user| user.name.clone());
    call.answer(commands::vhost(
        call.part("name"),
        &call.fields()?,
        creator,
    )?)
    .await
}

pub(crate) async fn delete(call: ApiRequest) -> Reply {
    call.answer(Command::DeleteVhost {
        name: call.part("name").into(),
    })
    .await
    .map_err(|error| match error.status {
        StatusCode::BAD_REQUEST => Error::new(
            StatusCode::PRECONDITION_FAILED,
            "precondition_failed",
            error.reason,
        ),
        _ => error,
    })
}

pub(crate) async fn protect(call: ApiRequest, protected: bool) -> Reply {
    let (name, protected) = (call.vhost(call.part("name"))?.name.clone(), Some(protected));
    call.answer(Command::PutVhost {
        name,
        description: None,
        tags: None,
        default_queue_type: None,
        protected,
        creator: None,
    })
    .await
}

pub(crate) async fn limits(call: ApiRequest) -> Reply {
    let limits = |vhost: &Vhost| {
        Some(json!({ "vhost": vhost.name, "value": definition_json::vhost_limits(vhost)? }))
    };
    call.list(call.scope()?.into_iter().filter_map(limits))
}

pub(crate) async fn set_limit(call: ApiRequest) -> Reply {
    let value = call
        .fields()?
        .integer("value")?
        .ok_or_else(|| missing("value"))?;
    call.run(commands::limit(
        VHOST_LIMITS,
        &call.own_vhost()?.name,
        call.part("limit"),
        Some(value),
    )?)
    .await?;
    no_content()
}

pub(crate) async fn lift_limit(call: ApiRequest) -> Reply {
    call.answer(commands::limit(
        VHOST_LIMITS,
        &call.own_vhost()?.name,
        call.part("limit"),
        None,
    )?)
    .await
}
