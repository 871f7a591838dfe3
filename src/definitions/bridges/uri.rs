//! An `amqp` or `amqps` URI, with RabbitMQ's options in its query.

use std::collections::BTreeMap;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use url::Url;

use crate::base::Name;
use crate::catalog::MAX_NAME_BYTES;
use crate::config::{ClientTls, Secret};

const FORM: &str = "expected amqp[s]://USER:PASSWORD@HOST:PORT/VHOST, with / ? # @ in a password \
                    or a vhost as %2F %3F %23 %40";

/// It is short, so that a link that has been cut is noticed soon.
const DEFAULT_HEARTBEAT_SECONDS: u16 = 5;
const DEFAULT_CONNECTION_TIMEOUT_MS: u32 = 10_000;

#[derive(Clone, Debug)]
pub(crate) struct AmqpUri {
    /// The URI without its login and its query, for statuses and headers.
    pub(crate) shown: String,
    pub(crate) vhost: Name,
    /// `None` if there is no host, which means this broker.
    pub(crate) remote: Option<RemoteAddress>,
}

#[derive(Clone, Debug)]
pub(crate) struct RemoteAddress {
    pub(crate) host: String,
    pub(crate) port: u16,
    pub(crate) user: String,
    pub(crate) password: Secret,
    /// Whether to log in with the TLS certificate.
    pub(crate) is_external_login: bool,
    pub(crate) tls: Option<ClientTls>,
    /// The name that the server's certificate must have.
    pub(crate) server_name: String,
    pub(crate) heartbeat_seconds: u16,
    pub(crate) connection_timeout: Duration,
}

impl AmqpUri {
    /// The error never quotes `text`.
    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        let (scheme, rest) = text.trim().split_once("://").ok_or(FORM)?;
        let is_secure = match scheme.to_ascii_lowercase().as_str() {
            "amqp" => false,
            "amqps" => true,
            _ => return Err(FORM.into()),
        };
        let (authority, rest) = rest.split_at(rest.find(['/', '?']).unwrap_or(rest.len()));
        let (path, query) = rest.split_once('?').unwrap_or((rest, ""));
        let encoded_vhost = path.strip_prefix('/').unwrap_or_default();
        // A raw / ? or # in a password would make the rest of it pass for a vhost or an option.
        let has_stray_at = rest.contains('@') && !authority.is_empty();
        if encoded_vhost.contains(['/', '#']) || authority.contains('#') || has_stray_at {
            return Err(FORM.into());
        }
        let vhost = decode(encoded_vhost)?;
        if vhost.len() > MAX_NAME_BYTES {
            return Err(format!("the vhost may have at most {MAX_NAME_BYTES} bytes"));
        }
        let host_and_port = authority.rsplit('@').next().unwrap_or_default();
        let remote = if host_and_port.is_empty() {
            None
        } else {
            Some(RemoteAddress::parse(authority, query, is_secure)?)
        };
        Ok(Self {
            shown: format!("{scheme}://{host_and_port}{path}"),
            vhost: if vhost.is_empty() {
                "/".into()
            } else {
                vhost.into()
            },
            remote,
        })
    }
}

impl RemoteAddress {
    fn parse(authority: &str, query: &str, is_secure: bool) -> Result<Self, String> {
        let url = Url::parse(&format!("amqp://{authority}")).map_err(|_| FORM)?;
        let host = url.host_str().ok_or(FORM)?.trim_matches(['[', ']']);
        let options: BTreeMap<_, _> = url::form_urlencoded::parse(query.as_bytes())
            .into_owned()
            .collect();
        let is_external_login = match options
            .get("auth_mechanism")
            .map(|it| it.to_lowercase())
            .as_deref()
        {
            None | Some("plain" | "amqplain") => false,
            Some("external") => true,
            Some(_) => return Err("'auth_mechanism' must be plain or external".into()),
        };
        let user = Some(url.username()).filter(|user| !user.is_empty());
        let server_name = options
            .get("server_name_indication")
            .filter(|it| *it != "disable");
        let timeout_ms = number(&options, "connection_timeout")?.filter(|&ms| ms > 0);
        Ok(Self {
            host: host.into(),
            port: url.port().unwrap_or(if is_secure { 5671 } else { 5672 }),
            user: decode(user.unwrap_or("guest"))?,
            password: Secret::new(decode(url.password().unwrap_or("guest"))?),
            is_external_login,
            tls: is_secure
                .then(|| ClientTls::from_options(&options))
                .transpose()?,
            server_name: server_name.map_or(host, String::as_str).into(),
            heartbeat_seconds: number(&options, "heartbeat")?.unwrap_or(DEFAULT_HEARTBEAT_SECONDS),
            connection_timeout: Duration::from_millis(
                timeout_ms.unwrap_or(DEFAULT_CONNECTION_TIMEOUT_MS).into(),
            ),
        })
    }
}

fn number<T: std::str::FromStr>(
    options: &BTreeMap<String, String>,
    name: &str,
) -> Result<Option<T>, String> {
    let parsed = options.get(name).map(|text| text.parse()).transpose();
    parsed.map_err(|_| format!("'{name}' must be a whole number"))
}

fn decode(text: &str) -> Result<String, String> {
    let decoded = percent_decode_str(text).decode_utf8();
    Ok(decoded.map_err(|_| "it is not valid UTF-8")?.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uri_without_a_host_means_this_broker() {
        for (text, vhost) in [
            ("amqp://", "/"),
            ("amqp:///", "/"),
            ("amqp:///%2f", "/"),
            ("amqp://u:p@/a%20b", "a b"),
        ] {
            let uri = AmqpUri::parse(text).unwrap();
            assert_eq!((&*uri.vhost, uri.remote.is_none()), (vhost, true), "{text}");
        }
    }

    #[test]
    fn login_and_options_are_read_and_not_shown() {
        let uri =
            AmqpUri::parse(" amqps://ann:s%2Fe@c@[::1]/shop?heartbeat=7&password=key ").unwrap();
        assert_eq!(uri.shown, "amqps://[::1]/shop");
        let remote = uri.remote.unwrap();
        assert_eq!(
            (&*remote.host, remote.port, remote.heartbeat_seconds),
            ("::1", 5671, 7)
        );
        assert_eq!((&*remote.user, remote.password.expose()), ("ann", "s/e@c"));
    }

    #[test]
    fn password_that_was_not_escaped_is_refused_and_not_quoted() {
        for password in [
            "12/secret",
            "12?secret",
            "12#secret",
            "a/secret/b",
            "p@ss/secret",
        ] {
            let why = AmqpUri::parse(&format!("amqp://ann:{password}@mq")).unwrap_err();
            assert!(!why.contains("secret"));
        }
    }
}
