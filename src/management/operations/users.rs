//! Lists and changes users, with their limits, permissions and topic permissions.
//!
//! Even reading needs an administrator, since a user's entry has its password hash.

use crate::auth::{LoginAttempt, Proof};
use std::net::Ipv4Addr;
use std::sync::Arc;

use serde_json::{Value, json};

use crate::catalog::{Command, ImportEntry, Outcome, User};
use crate::definitions::commands::{self, USER_LIMITS};
use crate::definitions::definition_json;
use crate::definitions::json::{Object, missing};
use crate::management::access::rule::{Admin, Admitted, Leased};
use crate::management::{Error, RequestContext, Result};

/// Narrows a listing of permissions. The vhost and the user that it names must exist.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Filter<'a> {
    pub(crate) vhost: Option<&'a str>,
    pub(crate) user: Option<&'a str>,
}

pub(crate) fn list(context: &Admitted<Admin>) -> Vec<Value> {
    let users = context.catalog.users();
    users.map(|user| definition_json::user(user)).collect()
}

pub(crate) fn without_permissions(context: &Admitted<Admin>) -> Vec<Value> {
    context
        .catalog
        .users()
        .filter(|user| user.permissions.is_empty())
        .map(|user| definition_json::user(user))
        .collect()
}

pub(crate) fn find(context: &Admitted<Admin>, name: &str) -> Result<Value> {
    Ok(definition_json::user(user_named(context, name)?))
}

/// Whether an AMQP client on this host could log in with this name and password.
pub(crate) async fn authenticate(context: &Admitted<Admin>, name: &str, password: &str) -> bool {
    let attempt = LoginAttempt {
        user: name.into(),
        proof: Proof::Password(password.as_bytes().into()),
        address: Ipv4Addr::LOCALHOST.into(),
    };
    let chain = &context.config().auth.backends.chain;
    let login = context
        .state
        .authenticate(&attempt, chain, &context.catalog);
    login.await.is_ok()
}

/// Adds or replaces a user.
pub(crate) async fn put(
    context: &Admitted<Leased<Admin>>,
    name: &str,
    fields: &Object,
) -> Result<Outcome> {
    let command = commands::user(name, fields, &context.catalog)?;
    context.run_or_not_found(command).await
}

pub(crate) async fn delete(context: &Admitted<Leased<Admin>>, name: &str) -> Result<Outcome> {
    let command = Command::DeleteUser { name: name.into() };
    context.run_or_not_found(command).await
}

/// Deletes the users in one change to the catalog.
pub(crate) async fn delete_many(
    context: &Admitted<Leased<Admin>>,
    names: Vec<String>,
) -> Result<Outcome> {
    let entries = names.into_iter().map(|name| ImportEntry {
        command: Command::DeleteUser {
            name: name.as_str().into(),
        },
        label: name,
    });
    let command = Command::Import(entries.collect());
    context.run_or_not_found(command).await
}

/// An entry for each user in scope that has a limit.
pub(crate) fn limits(context: &Admitted<Admin>, user: Option<&str>) -> Result<Vec<Value>> {
    let mut entries = Vec::new();
    for user in users_in_scope(context, user)? {
        if let Some(limits) = definition_json::user_limits(user) {
            entries.push(json!({ "user": user.name, "value": limits }));
        }
    }
    Ok(entries)
}

/// Sets a limit to the `value` in `fields`.
pub(crate) async fn set_limit(
    context: &Admitted<Leased<Admin>>,
    user: &str,
    limit: &str,
    fields: &Object,
) -> Result<Outcome> {
    let value = fields.integer("value")?.ok_or_else(|| missing("value"))?;
    let command = commands::limit(
        USER_LIMITS,
        &user_named(context, user)?.name,
        limit,
        Some(value),
    )?;
    context.run_or_not_found(command).await
}

pub(crate) async fn lift_limit(
    context: &Admitted<Leased<Admin>>,
    user: &str,
    limit: &str,
) -> Result<Outcome> {
    let command = commands::limit(USER_LIMITS, &user_named(context, user)?.name, limit, None)?;
    context.run_or_not_found(command).await
}

pub(crate) fn permissions(context: &Admitted<Admin>, filter: Filter) -> Result<Vec<Value>> {
    matching_entries(context, filter, definition_json::permissions)
}

pub(crate) async fn set_permissions(
    context: &Admitted<Leased<Admin>>,
    vhost: &str,
    user: &str,
    fields: &Object,
) -> Result<Outcome> {
    let command = commands::permissions(vhost, user, fields)?;
    let result = context.run_or_not_found(command).await;
    result.map_err(Error::not_found_as_bad_request)
}

pub(crate) async fn clear_permissions(
    context: &Admitted<Leased<Admin>>,
    vhost: &str,
    user: &str,
) -> Result<Outcome> {
    let command = Command::ClearPermissions {
        vhost: vhost.into(),
        user: user.into(),
    };
    context.run_or_not_found(command).await
}

pub(crate) fn topic_permissions(context: &Admitted<Admin>, filter: Filter) -> Result<Vec<Value>> {
    matching_entries(context, filter, definition_json::topic_permissions)
}

pub(crate) async fn set_topic_permissions(
    context: &Admitted<Leased<Admin>>,
    vhost: &str,
    user: &str,
    fields: &Object,
) -> Result<Outcome> {
    let command = commands::topic_permissions(vhost, user, fields)?;
    let result = context.run_or_not_found(command).await;
    result.map_err(Error::not_found_as_bad_request)
}

/// Clears the user's topic permissions on one exchange, or on all in the vhost.
pub(crate) async fn clear_topic_permissions(
    context: &Admitted<Leased<Admin>>,
    vhost: &str,
    user: &str,
    exchange: Option<&str>,
) -> Result<Outcome> {
    let command = Command::ClearTopicPermissions {
        vhost: vhost.into(),
        user: user.into(),
        exchange: exchange.map(Into::into),
    };
    context.run_or_not_found(command).await
}

fn user_named<'a>(context: &'a RequestContext, name: &str) -> Result<&'a Arc<User>> {
    context.catalog.user(name).ok_or_else(Error::not_found)
}

/// The user named `only`, or else all users.
fn users_in_scope<'a>(
    context: &'a RequestContext,
    only: Option<&str>,
) -> Result<Vec<&'a Arc<User>>> {
    match only {
        Some(name) => Ok(vec![user_named(context, name)?]),
        None => Ok(context.catalog.users().collect()),
    }
}

/// `entries_of` gives a user's permissions of one kind, in one vhost or in all.
fn matching_entries(
    context: &RequestContext,
    filter: Filter,
    entries_of: fn(&User, Option<&str>) -> Vec<Value>,
) -> Result<Vec<Value>> {
    if let Some(vhost) = filter.vhost {
        context.vhost(vhost)?;
    }
    let users = users_in_scope(context, filter.user)?.into_iter();
    Ok(users
        .flat_map(|user| entries_of(user, filter.vhost))
        .collect())
}
