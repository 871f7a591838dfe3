//! Users, with their limits, permissions and topic permissions.

use std::sync::Arc;

use serde_json::{Value, json};

use super::request::{self, ApiRequest, Reply};
use crate::catalog::{Command, Entry, User};
use crate::definitions::commands::{self, USER_LIMITS};
use crate::definitions::definition_json;
use crate::definitions::json::missing;
use crate::management::{Error, Result, UserTag};

pub(crate) async fn whoami(call: ApiRequest) -> Reply {
    let tags = call.caller.user().map_or_else(
        || json!([UserTag::Administrator.tag()]),
        |user| json!(user.tags),
    );
    request::json(json!({ "name": call.caller.name(), "tags": tags, "is_internal_user": true }))
}

pub(crate) async fn list(call: ApiRequest) -> Reply {
    call.list(call.catalog.users().map(|user| definition_json::user(user)))
}

pub(crate) async fn without_permissions(call: ApiRequest) -> Reply {
    call.list(
        call.catalog
            .users()
            .filter(|user| user.permissions.is_empty())
            .map(|user| definition_json::user(user)),
    )
}

pub(crate) async fn show(call: ApiRequest) -> Reply {
    call.show(Some(definition_json::user(named(&call)?)))
}

pub(crate) async fn put(call: ApiRequest) -> Reply {
    call.answer(commands::user(
        call.part("user"),
        &call.fields()?,
        &call.catalog,
    )?)
    .await
}

pub(crate) async fn delete(call: ApiRequest) -> Reply {
    call.answer(Command::DeleteUser {
        name: call.part("user").into(),
    })
    .await
}

pub(crate) async fn delete_many(call: ApiRequest) -> Reply {
    let names = call
        .fields()?
        .list("users")?
        .ok_or_else(|| missing("users"))?;
    let delete = |label: String| Entry {
        command: Command::DeleteUser {
            name: label.as_str().into(),
        },
        label,
    };
    call.answer(Command::Import(names.into_iter().map(delete).collect()))
        .await
}

pub(crate) async fn limits(call: ApiRequest) -> Reply {
    let limits = |user: &Arc<User>| {
        Some(json!({ "user": user.name, "value": definition_json::user_limits(user)? }))
    };
    call.list(scope(&call)?.into_iter().filter_map(limits))
}

pub(crate) async fn set_limit(call: ApiRequest) -> Reply {
    let value = call
        .fields()?
        .integer("value")?
        .ok_or_else(|| missing("value"))?;
    call.answer(commands::limit(
        USER_LIMITS,
        &named(&call)?.name,
        call.part("limit"),
        Some(value),
    )?)
    .await
}

pub(crate) async fn lift_limit(call: ApiRequest) -> Reply {
    call.answer(commands::limit(
        USER_LIMITS,
        &named(&call)?.name,
        call.part("limit"),
        None,
    )?)
    .await
}

pub(crate) async fn permissions(call: ApiRequest) -> Reply {
    call.list(held(&call, definition_json::permissions)?)
}

pub(crate) async fn permission(call: ApiRequest) -> Reply {
    call.show(held(&call, definition_json::permissions)?.pop())
}

pub(crate) async fn permit(call: ApiRequest) -> Reply {
    let command = commands::permissions(call.part("vhost"), call.part("user"), &call.fields()?)?;
    call.answer(command).await.map_err(Error::blaming_body)
}

pub(crate) async fn revoke(call: ApiRequest) -> Reply {
    call.answer(Command::ClearPermissions {
        vhost: call.part("vhost").into(),
        user: call.part("user").into(),
    })
    .await
}

pub(crate) async fn topic_permissions(call: ApiRequest) -> Reply {
    let held = held(&call, definition_json::topic_permissions)?;
    let names_both = call
        .optional_part("vhost")
        .and(call.optional_part("user"))
        .is_some();
    if names_both && held.is_empty() {
        Err(Error::not_found())
    } else {
        call.list(held)
    }
}

pub(crate) async fn permit_topics(call: ApiRequest) -> Reply {
    let command =
        commands::topic_permissions(call.part("vhost"), call.part("user"), &call.fields()?)?;
    call.answer(command).await.map_err(Error::blaming_body)
}

pub(crate) async fn revoke_topics(call: ApiRequest) -> Reply {
    let (vhost, user) = (call.part("vhost").into(), call.part("user").into());
    call.answer(Command::ClearTopicPermissions {
        vhost,
        user,
        exchange: call.optional_part("exchange").map(Into::into),
    })
    .await
}

fn named(call: &ApiRequest) -> Result<&Arc<User>> {
    call.catalog
        .user(call.part("user"))
        .ok_or_else(Error::not_found)
}

/// The user in the path, or all.
fn scope(call: &ApiRequest) -> Result<Vec<&Arc<User>>> {
    Ok(if call.optional_part("user").is_some() {
        vec![named(call)?]
    } else {
        call.catalog.users().collect()
    })
}

/// The permissions of one kind, narrowed by whichever of user and vhost the path names.
fn held(call: &ApiRequest, entries: fn(&User, Option<&str>) -> Vec<Value>) -> Result<Vec<Value>> {
    call.scope()?;
    Ok(scope(call)?
        .into_iter()
        .flat_map(|user| entries(user, call.optional_part("vhost")))
        .collect())
}
