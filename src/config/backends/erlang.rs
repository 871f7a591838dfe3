//! Turns the backends' parameters in `advanced.config` into the keys of `rabbitmq.conf` that mean
//! the same. Whether they are valid is decided when those keys are read.

use serde_json::Map;

use crate::config::erlang_term::Term;

/// Keys with their values, as a file would have them.
type Lines = Vec<(String, String)>;

/// The applications of the backends, each with the prefix of its keys.
const FAMILIES: &[(&str, &str)] = &[
    ("rabbitmq_auth_backend_cache", "auth_cache"),
    ("rabbitmq_auth_backend_http", "auth_http"),
    ("rabbitmq_auth_backend_ldap", "auth_ldap"),
    ("rabbitmq_auth_backend_oauth2", "auth_oauth2"),
];

/// The parameters whose keys have other names.
const RENAMED: &[(&str, &str)] = &[
    ("extra_scopes_source", "additional_scopes_key"),
    ("pool_size", "connection_pool_size"),
    ("resource_access_query", "queries.resource_access"),
    ("tag_queries", "queries.tags"),
    ("topic_access_query", "queries.topic_access"),
    ("vhost_access_query", "queries.vhost_access"),
];

/// The members of `key_config` that are about TLS.
const KEY_CONFIG_TLS: &[&str] = &[
    "cacertfile",
    "crl_check",
    "depth",
    "fail_if_no_peer_cert",
    "hostname_verification",
    "peer_verification",
    "verify",
];

/// `None` if the parameter is not about logins, or names a chain that cannot be read.
pub(in crate::config) fn translate_parameter(
    application: &str,
    parameter: &str,
    value: &Term,
) -> Option<Lines> {
    let is_console_login = parameter.starts_with("oauth_") || parameter == "disable_basic_auth";
    match (application, parameter) {
        ("rabbit", "auth_backends") => chain("auth_backends", value),
        ("rabbitmq_web_dispatch", "auth_backends") => chain("http_dispatch.auth_backends", value),
        ("rabbitmq_management", _) if is_console_login => {
            nested(&format!("management.{parameter}"), value)
        }
        _ => {
            let (_, family) = FAMILIES.iter().find(|(name, _)| *name == application)?;
            // This key is refused if the backend is in use, and has no effect otherwise.
            let unreadable = || vec![(format!("{family}.erlang_only.{parameter}"), String::new())];
            Some(of_backend(family, parameter, value).unwrap_or_else(unreadable))
        }
    }
}

fn of_backend(family: &str, parameter: &str, value: &Term) -> Option<Lines> {
    let renamed = RENAMED.iter().find(|(name, _)| *name == parameter);
    let name = renamed.map_or(parameter, |(_, key)| key);
    let key = format!("{family}.{name}");
    match (parameter, value) {
        _ if name.starts_with("queries.") => Some(vec![(key, value.to_string())]),
        ("cached_backend", _) => link(&key, value),
        ("dn_lookup_bind" | "other_bind", Term::Tuple(account)) => match &account[..] {
            [dn, password] => Some(vec![
                (format!("{key}.user_dn"), dn.as_text()?.to_owned()),
                (format!("{key}.password"), password.as_text()?.to_owned()),
            ]),
            _ => None,
        },
        ("key_config", _) => concat(value.as_properties()?, |(name, value)| {
            of_key_config(family, name, value)
        }),
        ("scope_aliases", Term::Map(aliases)) => concat(aliases, |(alias, scopes)| {
            let Term::List(scopes) = scopes else {
                return None;
            };
            let scopes: Option<Vec<_>> = scopes.iter().map(Term::as_text).collect();
            Some(vec![(labelled(&key, alias.as_text()?), scopes?.join(" "))])
        }),
        // This option asks Erlang to accept wildcard certificates, which Lepus always does.
        ("ssl_options", _) => concat(value.as_properties()?, |(name, value)| match name {
            "customize_hostname_check" => Some(Vec::new()),
            _ => nested(&format!("{key}.{name}"), value),
        }),
        _ => nested(&key, value),
    }
}

fn of_key_config(family: &str, name: &str, value: &Term) -> Option<Lines> {
    match value {
        Term::Map(keys) if name == "signing_keys" => concat(keys, |(id, key)| {
            let key_name = labelled(&format!("{family}.inline_signing_keys"), id.as_text()?);
            Some(vec![(key_name, signing_key(key)?)])
        }),
        _ if KEY_CONFIG_TLS.contains(&name) => nested(&format!("{family}.https.{name}"), value),
        _ => nested(&format!("{family}.{name}"), value),
    }
}

/// The text of `{pem, TEXT}`, `{json, TEXT}` or `{map, MAP}`.
fn signing_key(key: &Term) -> Option<String> {
    let Term::Tuple(members) = key else {
        return None;
    };
    match (members.first()?.as_atom()?, members.get(1)?) {
        ("pem" | "json", text) => text.as_text().map(str::to_owned),
        ("map", Term::Map(fields)) => {
            let mut object = Map::new();
            for (name, value) in fields {
                object.insert(name.as_text()?.to_owned(), value.as_text()?.into());
            }
            serde_json::to_string(&object).ok()
        }
        _ => None,
    }
}

fn chain(key: &str, value: &Term) -> Option<Lines> {
    let Term::List(links) = value else {
        return None;
    };
    concat((1..).zip(links), |(number, value)| {
        link(&format!("{key}.{number}"), value)
    })
}

/// A module, or a pair of modules for authentication and authorisation.
fn link(key: &str, value: &Term) -> Option<Lines> {
    let Term::Tuple(pair) = value else {
        return Some(vec![(key.to_owned(), value.as_atom()?.to_owned())]);
    };
    let [authn, authz] = &pair[..] else {
        return None;
    };
    Some(vec![
        (format!("{key}.authn"), authn.as_atom()?.to_owned()),
        (format!("{key}.authz"), authz.as_atom()?.to_owned()),
    ])
}

/// A simple value is one key. Properties get a key each, and the items of a list are numbered.
fn nested(key: &str, value: &Term) -> Option<Lines> {
    if let Some(properties) = value.as_properties() {
        return concat(properties, |(name, value)| {
            nested(&format!("{key}.{name}"), value)
        });
    }
    if let Term::List(items) = value {
        return concat((1..).zip(items), |(number, item)| {
            nested(&format!("{key}.{number}"), item)
        });
    }
    let text = value.as_text().or(value.as_atom())?;
    Some(vec![(key.to_owned(), text.to_owned())])
}

/// The lines of all the items, or `None` if any cannot be read.
fn concat<T>(
    items: impl IntoIterator<Item = T>,
    lines_of: impl FnMut(T) -> Option<Lines>,
) -> Option<Lines> {
    let lines: Option<Vec<Lines>> = items.into_iter().map(lines_of).collect();
    Some(lines?.concat())
}

fn labelled(key: &str, label: &str) -> String {
    format!("{key}.{}", label.replace('.', "\\."))
}
