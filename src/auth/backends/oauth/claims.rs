//! Finds the user, the scopes and the tags in a verified token's claims.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::token::{Token, words};
use crate::auth::backends::Failure;
use crate::auth::scopes::{Scope, matches_wildcard};
use crate::config::ResourceServer;

/// A check looks at each scope in turn.
const MAX_SCOPES: usize = 2048;
/// The second is where Keycloak's requesting party tokens have their scopes.
const SCOPE_CLAIMS: [&str; 2] = ["scope", "authorization.permissions.scopes"];
const PERMISSIONS: [&str; 3] = ["configure", "read", "write"];
const TAGS: [&str; 4] = ["administrator", "management", "monitoring", "policymaker"];

pub(super) fn user_name<'a>(token: &'a Token, server: &ResourceServer) -> &'a str {
    let mut claims = server.username_claims.iter();
    let name = claims.find_map(|claim| token.text(claim).filter(|name| !name.is_empty()));
    name.unwrap_or("unknown")
}

pub(super) fn scopes_and_tags(
    token: &Token,
    server: &ResourceServer,
) -> Result<(Vec<Scope>, Vec<String>), Failure> {
    let mut written = BTreeSet::new();
    let additional = server.additional_scope_claims.iter().map(String::as_str);
    for path in SCOPE_CLAIMS.into_iter().chain(additional) {
        for value in values_at(token, path) {
            add_scopes(value, server, &mut written);
        }
    }
    let aliased = written.iter().filter_map(|it| server.scope_aliases.get(it));
    let all = written.iter().chain(aliased.flatten());
    let own = all.filter_map(|scope| scope.strip_prefix(&server.scope_prefix));
    let mut own: BTreeSet<String> = own.map(str::to_owned).collect();
    add_authorization_details(token, server, &mut own);
    if own.len() > MAX_SCOPES {
        return Err(Failure::Refused(format!(
            "the token has over {MAX_SCOPES} scopes"
        )));
    }

    let claims = |name: &str| token.text(name);
    let scopes = own.iter().filter_map(|text| Scope::parse(text, &claims));
    let tags = own.iter().filter_map(|text| text.strip_prefix("tag:"));
    Ok((scopes.collect(), tags.map(str::to_owned).collect()))
}

/// The claim that is named `path`, dots and all, and those that are nested as it says. A step may
/// pass through an array of objects.
fn values_at<'a>(token: &'a Token, path: &str) -> Vec<&'a Value> {
    let mut values = Vec::new();
    if let Some((first, rest)) = path.split_once('.') {
        values.extend(token.claim(first));
        for name in rest.split('.') {
            let objects = values.into_iter().flat_map(|value| match value {
                Value::Array(items) => &items[..],
                other => std::slice::from_ref(other),
            });
            values = objects.filter_map(|object| object.get(name)).collect();
        }
    }
    values.extend(token.claim(path));
    values
}

/// An object has the scopes of each resource server under its id, without a prefix.
fn add_scopes(value: &Value, server: &ResourceServer, scopes: &mut BTreeSet<String>) {
    scopes.extend(words(value).map(str::to_owned));
    let own = value.get(&server.id).into_iter().flat_map(words);
    scopes.extend(own.map(|scope| format!("{}.{scope}", server.id)));
}

/// Adds the scopes that a rich authorization request (RFC 9396) amounts to.
fn add_authorization_details(
    token: &Token,
    server: &ResourceServer,
    scopes: &mut BTreeSet<String>,
) {
    let Some(own_type) = &server.authorization_type else {
        return;
    };
    let details = token
        .claim("authorization_details")
        .and_then(Value::as_array);
    for detail in details.into_iter().flatten() {
        if detail["type"] != **own_type {
            continue;
        }
        for path in words(&detail["locations"]).filter_map(|it| path_of(it, &server.id)) {
            for action in words(&detail["actions"]) {
                if TAGS.contains(&action) {
                    scopes.insert(format!("tag:{action}"));
                } else if PERMISSIONS.contains(&action) && scopes.len() <= MAX_SCOPES {
                    scopes.insert(format!("{action}:{path}"));
                }
            }
        }
    }
}

/// Turns `cluster:ID/vhost:V/queue:Q/routing-key:K` into `V/Q/K`, if it is for this cluster.
fn path_of(location: &str, server_id: &str) -> Option<String> {
    let parts = location.split('/').filter_map(|part| part.split_once(':'));
    let parts: BTreeMap<&str, &str> = parts.collect();
    if !matches_wildcard(parts.get("cluster")?, server_id) {
        return None;
    }
    let name = match (parts.get("queue"), parts.get("exchange")) {
        (Some(queue), Some(exchange)) if queue != exchange => return None,
        (queue, exchange) => queue.or(exchange).unwrap_or(&"*"),
    };
    let vhost = parts.get("vhost").unwrap_or(&"*");
    let key = parts.get("routing-key").unwrap_or(&"*");
    Some(format!("{vhost}/{name}/{key}"))
}
