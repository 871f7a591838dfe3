//! Lists and changes RabbitMQ's runtime parameters and global parameters.
//!
//! Beside the parameters of bridges, Lepus offers vhost limits and operator policies under that name,
//! because RabbitMQ's tools expect them there. A policymaker may read those, but the commands that
//! change them need an administrator.

use serde_json::Value;

use crate::base::Name;
use crate::catalog::{BridgeChange, Component, ParameterKey};
use crate::catalog::{CLUSTER_NAME, Command, ImportEntry, Outcome, PolicyKind};
use crate::definitions::bridges;
use crate::definitions::commands::{self, VHOST_LIMITS};
use crate::definitions::json::Object;
use crate::definitions::{definition_json, parameters};
use crate::management::access::rule::{Admin, Admitted, Leased, Policymaker};
use crate::management::{Error, RequestContext, Result};

const LIMITS_COMPONENT: &str = "vhost-limits";
const OPERATOR_POLICY_COMPONENT: &str = "operator_policy";

/// Names one runtime parameter.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ParameterId<'a> {
    pub(crate) component: &'a str,
    pub(crate) vhost: &'a str,
    pub(crate) name: &'a str,
}

impl ParameterId<'_> {
    fn of_bridge(self) -> Result<ParameterKey> {
        let component = Component::from_name(self.component)
            .ok_or_else(|| commands::unknown_component(self.component))?;
        Ok(ParameterKey::new(self.vhost, component, self.name))
    }
}

/// The runtime parameters, narrowed to a component and a vhost if those are given.
pub(crate) fn list(
    context: &Admitted<Policymaker>,
    component: Option<&str>,
    vhost: Option<&str>,
) -> Result<Vec<Value>> {
    let vhosts = context.vhosts_in_scope(vhost)?.into_iter();
    let entries = vhosts
        .flat_map(definition_json::parameters)
        .filter(|entry| component.is_none_or(|component| entry["component"] == component));
    Ok(entries.collect())
}

pub(crate) fn find(context: &Admitted<Policymaker>, id: ParameterId) -> Result<Value> {
    entry_of(context, id)
}

/// `fields` has the `value`, and for a bridge perhaps `paused`.
pub(crate) async fn put(
    context: &Admitted<Leased<Policymaker>>,
    id: ParameterId<'_>,
    fields: &Object,
) -> Result<Outcome> {
    let vhost = &context.vhost(id.vhost)?.name;
    let command = match id.component {
        LIMITS_COMPONENT => replace_limits(vhost, &fields.object("value")?)?,
        OPERATOR_POLICY_COMPONENT => commands::policy(
            vhost,
            PolicyKind::Operator,
            id.name,
            &fields.object("value")?,
        )?,
        _ => {
            let checked = bridges::Checked::read(id.of_bridge()?, fields)?;
            require_access(context, &checked.local_vhosts).await?;
            checked.command
        }
    };
    context.run_or_not_found(command).await
}

/// A URI without a host needs no login, so its author must have access to the vhost.
async fn require_access(context: &RequestContext, vhosts: &[Name]) -> Result<()> {
    for vhost in vhosts {
        if context.with_access(vhost, |_, _| Ok(())).await.is_err() {
            return Err(Error::bad_request(format!(
                "a URI without a host names the vhost '{vhost}', which does not exist or is closed to user '{}'",
                context.caller.name()
            )));
        }
    }
    Ok(())
}

pub(crate) async fn delete(
    context: &Admitted<Leased<Policymaker>>,
    id: ParameterId<'_>,
) -> Result<Outcome> {
    entry_of(context, id)?;
    let command = match id.component {
        LIMITS_COMPONENT => replace_limits(id.vhost, &Object::default())?,
        OPERATOR_POLICY_COMPONENT => Command::DeletePolicy {
            vhost: id.vhost.into(),
            kind: PolicyKind::Operator,
            name: id.name.into(),
        },
        _ => Command::ChangeBridge(id.of_bridge()?, BridgeChange::Clear),
    };
    context.run_or_not_found(command).await
}

/// Pauses or resumes a shovel, or all links to an upstream.
pub(crate) async fn set_paused(
    context: &Admitted<Leased<Policymaker>>,
    id: ParameterId<'_>,
    is_paused: bool,
) -> Result<Outcome> {
    let key = id.of_bridge()?;
    if key.component == Component::UpstreamSet {
        return Err(Error::bad_request(
            "a set cannot be paused, but its upstreams can",
        ));
    }
    context
        .run_or_not_found(Command::ChangeBridge(key, BridgeChange::Pause(is_paused)))
        .await
}

pub(crate) fn list_global(context: &Admitted<Policymaker>) -> Vec<Value> {
    definition_json::global_parameters(&context.catalog).collect()
}

pub(crate) fn find_global(context: &Admitted<Policymaker>, name: &str) -> Result<Value> {
    definition_json::global_parameters(&context.catalog)
        .find(|entry| entry["name"] == name)
        .ok_or_else(Error::not_found)
}

pub(crate) async fn put_global(
    context: &Admitted<Leased<Policymaker>>,
    name: &str,
    value: &Value,
) -> Result<Outcome> {
    context.run_or_not_found(parameters::set(name, value)).await
}

pub(crate) async fn delete_global(
    context: &Admitted<Leased<Policymaker>>,
    name: &str,
) -> Result<Outcome> {
    let command = Command::SetParameter {
        name: name.into(),
        json: None,
    };
    context.run_or_not_found(command).await
}

/// The cluster's name is a global parameter.
pub(crate) async fn rename_cluster(
    context: &Admitted<Leased<Admin>>,
    name: &str,
) -> Result<Outcome> {
    context
        .run(parameters::set(CLUSTER_NAME, &name.into()))
        .await
}

/// The caller must have checked the tag, since a value may hold passwords.
pub(crate) fn entry_of(context: &RequestContext, id: ParameterId) -> Result<Value> {
    definition_json::parameters(context.vhost(id.vhost)?)
        .find(|entry| entry["component"] == id.component && entry["name"] == id.name)
        .ok_or_else(Error::not_found)
}

/// One command that lifts all limits of a vhost, and then sets those in `limits`.
fn replace_limits(vhost: &str, limits: &Object) -> Result<Command> {
    let lifts = VHOST_LIMITS.map(|(_, limit)| Command::SetLimit {
        limit,
        of: vhost.into(),
        value: None,
    });
    let sets = commands::limits(VHOST_LIMITS, vhost, limits)?;
    let entries = lifts.into_iter().chain(sets).map(|command| ImportEntry {
        label: "limits".into(),
        command,
    });
    Ok(Command::Import(entries.collect()))
}
