//! Policies, operator policies, and the runtime and global parameters.

use serde_json::Value;

use super::request::{ApiRequest, Reply};
use crate::catalog::{Command, Entry, PolicyKind};
use crate::definitions::commands::{self, VHOST_LIMITS};
use crate::definitions::json::{Object, missing};
use crate::definitions::{definition_json, parameters};
use crate::management::{Error, Result};

pub(crate) async fn list(call: ApiRequest, kind: PolicyKind) -> Reply {
    let scope = call.scope()?;
    call.list(scope.iter().flat_map(|vhost| {
        vhost
            .policies(kind)
            .map(|policy| definition_json::policy(vhost, policy))
    }))
}

pub(crate) async fn show(call: ApiRequest, kind: PolicyKind) -> Reply {
    let vhost = call.own_vhost()?;
    call.show(
        vhost
            .policy(kind, call.part("name"))
            .map(|policy| definition_json::policy(vhost, policy)),
    )
}

pub(crate) async fn put(call: ApiRequest, kind: PolicyKind) -> Reply {
    call.answer(commands::policy(
        &call.own_vhost()?.name,
        kind,
        call.part("name"),
        &call.fields()?,
    )?)
    .await
}

pub(crate) async fn delete(call: ApiRequest, kind: PolicyKind) -> Reply {
    call.answer(Command::DeletePolicy {
        vhost: call.own_vhost()?.name.clone(),
        kind,
        name: call.part("name").into(),
    })
    .await
}

pub(crate) async fn parameters(call: ApiRequest) -> Reply {
    call.list(matching_parameters(&call)?)
}

pub(crate) async fn parameter(call: ApiRequest) -> Reply {
    call.show(matching_parameters(&call)?.pop())
}

pub(crate) async fn put_parameter(call: ApiRequest) -> Reply {
    let (vhost, value) = (&call.own_vhost()?.name, call.fields()?.object("value")?);
    match call.part("component") {
        "vhost-limits" => replace_limits(&call, vhost, &value).await,
        "operator_policy" => {
            call.answer(commands::policy(
                vhost,
                PolicyKind::Operator,
                call.part("name"),
                &value,
            )?)
            .await
        }
        other => Err(commands::unknown_component(other).into()),
    }
}

pub(crate) async fn delete_parameter(call: ApiRequest) -> Reply {
    matching_parameters(&call)?
        .pop()
        .ok_or_else(Error::not_found)?;
    match call.part("component") {
        "vhost-limits" => replace_limits(&call, call.part("vhost"), &Object::default()).await,
        _ => delete(call, PolicyKind::Operator).await,
    }
}

pub(crate) async fn globals(call: ApiRequest) -> Reply {
    call.list(definition_json::global_parameters(&call.catalog))
}

pub(crate) async fn global(call: ApiRequest) -> Reply {
    call.show(
        definition_json::global_parameters(&call.catalog)
            .find(|entry| entry["name"] == call.part("name")),
    )
}

pub(crate) async fn put_global(call: ApiRequest) -> Reply {
    call.answer(parameters::set(
        call.part("name"),
        call.fields()?
            .get("value")
            .ok_or_else(|| missing("value"))?,
    ))
    .await
}

pub(crate) async fn delete_global(call: ApiRequest) -> Reply {
    call.answer(Command::SetParameter {
        name: call.part("name").into(),
        json: None,
    })
    .await
}

/// Narrowed by whichever of component, vhost and name the path has.
fn matching_parameters(call: &ApiRequest) -> Result<Vec<Value>> {
    let fits = |entry: &Value, field| {
        call.optional_part(field)
            .is_none_or(|wanted| entry[field] == wanted)
    };
    let all = call
        .scope()?
        .into_iter()
        .flat_map(definition_json::parameters);
    Ok(all
        .filter(|entry| fits(entry, "component") && fits(entry, "name"))
        .collect())
}

async fn replace_limits(call: &ApiRequest, vhost: &str, limits: &Object) -> Reply {
    let lifted = VHOST_LIMITS.map(|(_, limit)| Command::SetLimit {
        limit,
        of: vhost.into(),
        value: None,
    });
    let steps = lifted
        .into_iter()
        .chain(commands::limits(VHOST_LIMITS, vhost, limits)?);
    call.answer(Command::Import(
        steps
            .map(|command| Entry {
                label: "limits".into(),
                command,
            })
            .collect(),
    ))
    .await
}
