//! Lists and changes policies and operator policies.
//!
//! Whoever may enter a vhost may list both kinds. All else needs a policymaker for a policy, and an
//! administrator for an operator policy.

use serde_json::Value;

use crate::catalog::{Command, Outcome, PolicyKind};
use crate::definitions::json::Object;
use crate::definitions::{commands, definition_json};
use crate::management::access::rule::{Admin, Admitted, Leased, Policymaker, Rule};
use crate::management::{Error, RequestContext, Result};

/// A kind of policy, with the rule for reading or changing a single one.
pub(crate) trait Kind: 'static {
    const KIND: PolicyKind;
    type Editor: Rule;
}

pub(crate) enum Ordinary {}

impl Kind for Ordinary {
    const KIND: PolicyKind = PolicyKind::Ordinary;
    type Editor = Policymaker;
}

pub(crate) enum Operator {}

impl Kind for Operator {
    const KIND: PolicyKind = PolicyKind::Operator;
    type Editor = Admin;
}

/// The policies of one vhost, or of all that the caller may enter.
pub(crate) fn list<K: Kind>(context: &RequestContext, vhost: Option<&str>) -> Result<Vec<Value>> {
    let mut entries = Vec::new();
    for vhost in context.vhosts_in_scope(vhost)? {
        let policies = vhost.policies(K::KIND);
        entries.extend(policies.map(|policy| definition_json::policy(vhost, policy)));
    }
    Ok(entries)
}

pub(crate) fn find<K: Kind>(
    context: &Admitted<K::Editor>,
    vhost: &str,
    name: &str,
) -> Result<Value> {
    let vhost = context.vhost(vhost)?;
    let policy = vhost.policy(K::KIND, name).ok_or_else(Error::not_found)?;
    Ok(definition_json::policy(vhost, policy))
}

/// Adds or replaces a policy.
pub(crate) async fn put<K: Kind>(
    context: &Admitted<Leased<K::Editor>>,
    vhost: &str,
    name: &str,
    fields: &Object,
) -> Result<Outcome> {
    let command = commands::policy(&context.vhost(vhost)?.name, K::KIND, name, fields)?;
    context.run_or_not_found(command).await
}

pub(crate) async fn delete<K: Kind>(
    context: &Admitted<Leased<K::Editor>>,
    vhost: &str,
    name: &str,
) -> Result<Outcome> {
    let command = Command::DeletePolicy {
        vhost: context.vhost(vhost)?.name.clone(),
        kind: K::KIND,
        name: name.into(),
    };
    context.run_or_not_found(command).await
}
