//! Lists and changes users, with their limits, permissions and topic permissions.
//!
//! Even reading needs an administrator, since a user's entry has its password hash.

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

pub(crate) fn list(cx: &Admitted<Admin>) -> Vec<Value> {
    let users = cx.catalog.users();
    users.map(|user| definition_json::user(user)).collect()
}

pub(crate) fn without_permissions(cx: &Admitted<Admin>) -> Vec<Value> {
    cx.catalog
        .users()
        .filter(|user| user.permissions.is_empty())
        .map(|user| definition_json::user(user))
        .collect()
}

pub(crate) fn find(cx: &Admitted<Admin>, name: &str) -> Result<Value> {
    Ok(definition_json::user(user_named(cx, name)?))
}

/// Adds or replaces a user.
pub(crate) async fn put(
    cx: &Admitted<Leased<Admin>>,
    name: &str,
    fields: &Object,
) -> Result<Outcome> {
    let command = commands::user(name, fields, &cx.catalog)?;
    cx.run_or_not_found(command).await
}

pub(crate) async fn delete(cx: &Admitted<Leased<Admin>>, name: &str) -> Result<Outcome> {
    let command = Command::DeleteUser { name: name.into() };
    cx.run_or_not_found(command).await
}

/// Deletes the users in one change to the catalog.
pub(crate) async fn delete_many(
    cx: &Admitted<Leased<Admin>>,
    names: Vec<String>,
) -> Result<Outcome> {
    let entries = names.into_iter().map(|name| ImportEntry {
        command: Command::DeleteUser {
            name: name.as_str().into(),
        },
        label: name,
    });
    let command = Command::Import(entries.collect());
    cx.run_or_not_found(command).await
}

/// An entry for each user in scope that has a limit.
pub(crate) fn limits(cx: &Admitted<Admin>, user: Option<&str>) -> Result<Vec<Value>> {
    let mut entries = Vec::new();
    for user in users_in_scope(cx, user)? {
        if let Some(limits) = definition_json::user_limits(user) {
            entries.push(json!({ "user": user.name, "value": limits }));
        }
    }
    Ok(entries)
}

/// Sets a limit to the `value` in `fields`.
pub(crate) async fn set_limit(
    cx: &Admitted<Leased<Admin>>,
    user: &str,
    limit: &str,
    fields: &Object,
) -> Result<Outcome> {
    let value = fields.integer("value")?.ok_or_else(|| missing("value"))?;
    let command = commands::limit(USER_LIMITS, &user_named(cx, user)?.name, limit, Some(value))?;
    cx.run_or_not_found(command).await
}

pub(crate) async fn lift_limit(
    cx: &Admitted<Leased<Admin>>,
    user: &str,
    limit: &str,
) -> Result<Outcome> {
    let command = commands::limit(USER_LIMITS, &user_named(cx, user)?.name, limit, None)?;
    cx.run_or_not_found(command).await
}

pub(crate) fn permissions(cx: &Admitted<Admin>, filter: Filter) -> Result<Vec<Value>> {
    matching_entries(cx, filter, definition_json::permissions)
}

pub(crate) async fn set_permissions(
    cx: &Admitted<Leased<Admin>>,
    vhost: &str,
    user: &str,
    fields: &Object,
) -> Result<Outcome> {
    let command = commands::permissions(vhost, user, fields)?;
    let result = cx.run_or_not_found(command).await;
    result.map_err(Error::not_found_as_bad_request)
}

pub(crate) async fn clear_permissions(
    cx: &Admitted<Leased<Admin>>,
    vhost: &str,
    user: &str,
) -> Result<Outcome> {
    let command = Command::ClearPermissions {
        vhost: vhost.into(),
        user: user.into(),
    };
    cx.run_or_not_found(command).await
}

pub(crate) fn topic_permissions(cx: &Admitted<Admin>, filter: Filter) -> Result<Vec<Value>> {
    matching_entries(cx, filter, definition_json::topic_permissions)
}

pub(crate) async fn set_topic_permissions(
    cx: &Admitted<Leased<Admin>>,
    vhost: &str,
    user: &str,
    fields: &Object,
) -> Result<Outcome> {
    let command = commands::topic_permissions(vhost, user, fields)?;
    let result = cx.run_or_not_found(command).await;
    result.map_err(Error::not_found_as_bad_request)
}

/// Clears the user's topic permissions on one exchange, or on all in the vhost.
pub(crate) async fn clear_topic_permissions(
    cx: &Admitted<Leased<Admin>>,
    vhost: &str,
    user: &str,
    exchange: Option<&str>,
) -> Result<Outcome> {
    let command = Command::ClearTopicPermissions {
        vhost: vhost.into(),
        user: user.into(),
        exchange: exchange.map(Into::into),
    };
    cx.run_or_not_found(command).await
}

fn user_named<'a>(cx: &'a RequestContext, name: &str) -> Result<&'a Arc<User>> {
    cx.catalog.user(name).ok_or_else(Error::not_found)
}

/// The user named `only`, or else all users.
fn users_in_scope<'a>(cx: &'a RequestContext, only: Option<&str>) -> Result<Vec<&'a Arc<User>>> {
    match only {
        Some(name) => Ok(vec![user_named(cx, name)?]),
        None => Ok(cx.catalog.users().collect()),
    }
}

/// `entries_of` gives a user's permissions of one kind, in one vhost or in all.
fn matching_entries(
    cx: &RequestContext,
    filter: Filter,
    entries_of: fn(&User, Option<&str>) -> Vec<Value>,
) -> Result<Vec<Value>> {
    if let Some(vhost) = filter.vhost {
        cx.vhost(vhost)?;
    }
    let users = users_in_scope(cx, filter.user)?.into_iter();
    Ok(users
        .flat_map(|user| entries_of(user, filter.vhost))
        .collect())
}
