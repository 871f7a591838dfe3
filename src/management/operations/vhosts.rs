//! Lists and changes vhosts and their limits.

use axum::http::StatusCode;
use serde_json::{Value, json};

use crate::catalog::{Command, Outcome, Vhost};
use crate::definitions::commands::{self, VHOST_LIMITS};
use crate::definitions::definition_json;
use crate::definitions::json::{Object, missing};
use crate::management::access::rule::{Admin, Admitted, Leased};
use crate::management::{Error, RequestContext, Result};

/// The vhosts that the caller may know of. A monitor may know of one that it may not enter.
pub(crate) fn list(context: &RequestContext) -> Vec<Vhost> {
    context.monitored_vhosts().cloned().collect()
}

pub(crate) fn find(context: &RequestContext, name: &str) -> Result<Vhost> {
    context.monitored_vhost(name).cloned()
}

/// Adds or updates a vhost. The user who adds one gets all permissions in it.
pub(crate) async fn put(
    context: &Admitted<Leased<Admin>>,
    name: &str,
    fields: &Object,
) -> Result<Outcome> {
    let creator = context.caller.user().map(|user| user.name.clone());
    let command = commands::vhost(name, fields, creator)?;
    let tracing = fields.flag("tracing")?;
    let outcome = context.run_or_not_found(command).await?;
    if let Some(is_on) = tracing.filter(|&is_on| is_on != context.catalog.is_traced(name)) {
        let vhost = name.into();
        context.run(Command::SetTracing { vhost, is_on }).await?;
    }
    Ok(outcome)
}

pub(crate) async fn delete(context: &Admitted<Leased<Admin>>, name: &str) -> Result<Outcome> {
    let command = Command::DeleteVhost { name: name.into() };
    match context.run_or_not_found(command).await {
        // RabbitMQ answers 412 for a vhost that is protected from deletion.
        Err(error) if error.status == StatusCode::BAD_REQUEST => Err(Error::new(
            StatusCode::PRECONDITION_FAILED,
            "precondition_failed",
            error.reason,
        )),
        result => result,
    }
}

pub(crate) async fn set_deletion_protection(
    context: &Admitted<Leased<Admin>>,
    name: &str,
    is_protected: bool,
) -> Result<Outcome> {
    let command = Command::PutVhost {
        name: context.vhost(name)?.name.clone(),
        description: None,
        tags: None,
        default_queue_type: None,
        protected: Some(is_protected),
        creator: None,
    };
    context.run_or_not_found(command).await
}

/// An entry for each vhost in scope that has a limit.
pub(crate) fn limits(context: &RequestContext, vhost: Option<&str>) -> Result<Vec<Value>> {
    let mut entries = Vec::new();
    for vhost in context.vhosts_in_scope(vhost)? {
        if let Some(limits) = definition_json::vhost_limits(vhost) {
            entries.push(json!({ "vhost": vhost.name, "value": limits }));
        }
    }
    Ok(entries)
}

/// Sets a limit to the `value` in `fields`.
pub(crate) async fn set_limit(
    context: &Admitted<Leased<Admin>>,
    vhost: &str,
    limit: &str,
    fields: &Object,
) -> Result<Outcome> {
    let value = fields.integer("value")?.ok_or_else(|| missing("value"))?;
    let command = commands::limit(
        VHOST_LIMITS,
        &context.vhost(vhost)?.name,
        limit,
        Some(value),
    )?;
    context.run(command).await
}

pub(crate) async fn lift_limit(
    context: &Admitted<Leased<Admin>>,
    vhost: &str,
    limit: &str,
) -> Result<Outcome> {
    let command = commands::limit(VHOST_LIMITS, &context.vhost(vhost)?.name, limit, None)?;
    context.run_or_not_found(command).await
}
