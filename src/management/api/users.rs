//! Handlers for users, with their limits, permissions and topic permissions.

use std::collections::HashSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::request::ApiRequest;
use super::response::{self, Reply};
use crate::catalog::Password;
use crate::definitions::json::missing;
use crate::management::access::rule::{Admin, Leased};
use crate::management::operations::users::{self, Filter};
use crate::management::{Caller, Error, UserTag};

pub(super) async fn whoami(request: ApiRequest) -> Reply {
    let caller = &request.caller;
    let mut tags = match caller {
        Caller::User(principal) => Vec::from_iter(principal.tags()),
        Caller::Owner => vec![UserTag::Administrator.name()],
    };
    let mut seen = HashSet::new();
    tags.retain(|tag| seen.insert(*tag));
    let is_internal = caller.user().is_some() || matches!(caller, Caller::Owner);
    response::json(json!({ "name": caller.name(), "tags": tags, "is_internal_user": is_internal }))
}

pub(super) async fn list(request: ApiRequest<Admin>) -> Reply {
    request.list(users::list(&request))
}

pub(super) async fn without_permissions(request: ApiRequest<Admin>) -> Reply {
    request.list(users::without_permissions(&request))
}

pub(super) async fn show(request: ApiRequest<Admin>) -> Reply {
    request.show(users::find(&request, request.param("user"))?)
}

pub(super) async fn put(request: ApiRequest<Leased<Admin>>) -> Reply {
    response::changed(users::put(&request, request.param("user"), &request.fields()?).await?)
}

pub(super) async fn delete(request: ApiRequest<Leased<Admin>>) -> Reply {
    response::changed(users::delete(&request, request.param("user")).await?)
}

pub(super) async fn delete_many(request: ApiRequest<Leased<Admin>>) -> Reply {
    let fields = request.fields()?;
    let names = fields.list("users")?.ok_or_else(|| missing("users"))?;
    response::changed(users::delete_many(&request, names).await?)
}

pub(super) async fn limits(request: ApiRequest<Admin>) -> Reply {
    request.list(users::limits(&request, request.optional_param("user"))?)
}

pub(super) async fn set_limit(request: ApiRequest<Leased<Admin>>) -> Reply {
    let user = request.param("user");
    let fields = request.fields()?;
    response::changed(users::set_limit(&request, user, request.param("limit"), &fields).await?)
}

pub(super) async fn lift_limit(request: ApiRequest<Leased<Admin>>) -> Reply {
    let user = request.param("user");
    response::changed(users::lift_limit(&request, user, request.param("limit")).await?)
}

/// A value for `password_hash`, as definitions files have it.
pub(super) async fn hash_password(request: ApiRequest) -> Reply {
    let hashing = request.catalog.defaults().hashing;
    let password = Password::new(hashing, request.param("password").as_bytes());
    response::json(json!({ "ok": BASE64_STANDARD.encode(password.hash) }))
}

pub(super) async fn list_permissions(request: ApiRequest<Admin>) -> Reply {
    request.list(users::permissions(&request, filter(&request))?)
}

pub(super) async fn show_permissions(request: ApiRequest<Admin>) -> Reply {
    let mut entries = users::permissions(&request, filter(&request))?;
    request.show(entries.pop().ok_or_else(Error::not_found)?)
}

pub(super) async fn set_permissions(request: ApiRequest<Leased<Admin>>) -> Reply {
    let vhost = request.param("vhost");
    let user = request.param("user");
    response::changed(users::set_permissions(&request, vhost, user, &request.fields()?).await?)
}

pub(super) async fn clear_permissions(request: ApiRequest<Leased<Admin>>) -> Reply {
    let vhost = request.param("vhost");
    response::changed(users::clear_permissions(&request, vhost, request.param("user")).await?)
}

pub(super) async fn list_topic_permissions(request: ApiRequest<Admin>) -> Reply {
    request.list(users::topic_permissions(&request, filter(&request))?)
}

/// A user has an entry for each exchange in a vhost, so this is a list too. An empty one is a 404.
pub(super) async fn show_topic_permissions(request: ApiRequest<Admin>) -> Reply {
    let mut entries = users::topic_permissions(&request, filter(&request))?;
    if let Some(exchange) = request.optional_param("exchange") {
        entries.retain(|entry| entry["exchange"] == exchange);
    }
    if entries.is_empty() {
        return Err(Error::not_found());
    }
    request.list(entries)
}

pub(super) async fn set_topic_permissions(request: ApiRequest<Leased<Admin>>) -> Reply {
    let vhost = request.param("vhost");
    let user = request.param("user");
    let fields = request.fields()?;
    response::changed(users::set_topic_permissions(&request, vhost, user, &fields).await?)
}

pub(super) async fn clear_topic_permissions(request: ApiRequest<Leased<Admin>>) -> Reply {
    let vhost = request.param("vhost");
    let user = request.param("user");
    let exchange = request.optional_param("exchange");
    response::changed(users::clear_topic_permissions(&request, vhost, user, exchange).await?)
}

fn filter(request: &ApiRequest<Admin>) -> Filter<'_> {
    Filter {
        vhost: request.optional_param("vhost"),
        user: request.optional_param("user"),
    }
}

pub(super) async fn authenticate(request: ApiRequest<Admin>) -> Reply {
    let fields = request.fields()?;
    let password = fields.required_text("password")?;
    let is_accepted = users::authenticate(&request, request.param("user"), password).await;
    response::json(json!({ "authenticated": is_accepted }))
}
