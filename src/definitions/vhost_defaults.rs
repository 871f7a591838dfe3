//! Gives a new vhost the limits, operator policies and users that this node's configuration has for
//! its name.
//!
//! They become part of the command that makes the vhost, so the other nodes of a cluster need no
//! such configuration.

use super::commands::parse_apply_to;
use super::{Error, Result};
use crate::base::Name;
use crate::catalog::{
    Catalog, Command, ImportEntry, Limit, Password, Pattern, PolicyKind, PolicySpec,
};
use crate::config::{DefaultLimits, DefaultPolicy, DefaultUser, VhostDefaults, VhostSelector};
use crate::message::Value;

/// Adds the defaults to a `PutVhost`. They take effect only if that command creates the vhost. Any
/// other command is returned as it is.
pub(crate) fn with_defaults(
    put: Command,
    defaults: &VhostDefaults,
    catalog: &Catalog,
) -> Result<Command> {
    let Command::PutVhost { name, .. } = &put else {
        return Ok(put);
    };
    let mut if_created = Vec::new();
    // Only the first limits that match apply, but all matching policies and users do.
    for limits in &defaults.limits {
        if selects(&limits.vhosts, name)? {
            if_created.extend(limit_entries(limits, name));
            break;
        }
    }
    for policy in &defaults.policies {
        if selects(&policy.vhosts, name)? {
            if_created.push(policy_entry(policy, name)?);
        }
    }
    for user in &defaults.users {
        if selects(&user.vhosts, name)? {
            if_created.extend(user_entries(user, name, catalog));
        }
    }
    if if_created.is_empty() {
        return Ok(put);
    }
    Ok(Command::Provision {
        put: Box::new(put),
        if_created,
    })
}

/// Tries every default on a scratch vhost in an `empty` catalog, so that a faulty default stops the
/// start. Otherwise it would be noticed only when somebody creates a vhost.
pub(crate) fn check(defaults: &VhostDefaults, empty: &Catalog) -> Result<()> {
    let vhost = Name::from("example");
    let put = Command::ensure_vhost(vhost.clone());
    let mut entries = vec![ImportEntry {
        label: vhost.to_string(),
        command: put,
    }];
    for limits in &defaults.limits {
        compile_pattern(&limits.vhosts)?;
    }
    for policy in &defaults.policies {
        compile_pattern(&policy.vhosts)?;
        entries.push(policy_entry(policy, &vhost)?);
    }
    for user in &defaults.users {
        compile_pattern(&user.vhosts)?;
        entries.extend(user_entries(user, &vhost, empty));
    }
    empty
        .preview(&entries)
        .map_err(|error| Error::new(error.text))?;
    Ok(())
}

fn selects(vhosts: &VhostSelector, vhost: &str) -> Result<bool> {
    Ok(compile_pattern(vhosts)?.matches(vhost.as_bytes()))
}

fn compile_pattern(vhosts: &VhostSelector) -> Result<Pattern> {
    Pattern::new(&vhosts.pattern).map_err(|error| Error::new(error.text).within(&vhosts.family))
}

/// An entry that an error names by the setting that it comes from.
fn entry(vhosts: &VhostSelector, command: Command) -> ImportEntry {
    ImportEntry {
        label: vhosts.family.clone(),
        command,
    }
}

fn limit_entries(limits: &DefaultLimits, vhost: &Name) -> [ImportEntry; 2] {
    let set = |limit, value| {
        let of = vhost.clone();
        entry(&limits.vhosts, Command::SetLimit { limit, of, value })
    };
    [
        set(Limit::VhostConnections, limits.max_connections),
        set(Limit::VhostQueues, limits.max_queues),
    ]
}

fn policy_entry(policy: &DefaultPolicy, vhost: &Name) -> Result<ImportEntry> {
    let apply_to = parse_apply_to("apply_to", &policy.apply_to)
        .map_err(|error| error.within(&policy.vhosts.family))?;
    let spec = PolicySpec {
        name: policy.name.as_str().into(),
        pattern: policy.queue_pattern.clone(),
        apply_to,
        priority: 0,
        definition: policy
            .definition
            .iter()
            .map(|(key, value)| (key.as_str(), Value::from(*value)))
            .collect(),
    };
    let put = Command::PutPolicy {
        vhost: vhost.clone(),
        kind: PolicyKind::Operator,
        policy: spec,
    };
    Ok(entry(&policy.vhosts, put))
}

/// A user who exists already keeps the password and the tags, and only gains the permissions.
fn user_entries(user: &DefaultUser, vhost: &Name, catalog: &Catalog) -> [ImportEntry; 2] {
    let name = Name::from(user.name.as_str());
    let create_if_absent = Command::PutUser {
        name: name.clone(),
        password: None,
        tags: None,
    };
    let set_password_and_tags = Command::PutUser {
        name: name.clone(),
        password: user
            .password
            .as_ref()
            .map(|text| Password::new(catalog.defaults().hashing, text.expose().as_bytes())),
        tags: Some(user.tags.clone()),
    };
    let provision = Command::Provision {
        put: Box::new(create_if_absent),
        if_created: vec![entry(&user.vhosts, set_password_and_tags)],
    };
    let set_permissions = Command::SetPermissions {
        vhost: vhost.clone(),
        user: name,
        configure: user.configure.clone(),
        write: user.write.clone(),
        read: user.read.clone(),
    };
    [
        entry(&user.vhosts, provision),
        entry(&user.vhosts, set_permissions),
    ]
}
