//! The settings of the HTTP backend, which asks a web service about each login and permission.

use std::time::Duration;

use url::Url;

use crate::config::ClientTls;
use crate::config::settings::Settings;
use crate::config::value::keywords;

#[derive(Clone, Debug)]
pub(crate) struct HttpBackend {
    pub(crate) user_url: Url,
    pub(crate) vhost_url: Url,
    pub(crate) resource_url: Url,
    pub(crate) topic_url: Url,
    pub(crate) method: HttpMethod,
    /// For a whole request, its connection included.
    pub(crate) request_timeout: Duration,
    pub(crate) connection_timeout: Duration,
    pub(crate) tls: ClientTls,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HttpMethod {
    Get,
    Post,
}

keywords!(HttpMethod { Get = "get", Post = "post" });

impl HttpBackend {
    pub(super) fn read(settings: &mut Settings) -> Self {
        let has_user_path = settings.has("auth_http.user_path");
        let mut url = |check: &str| {
            let key = format!("auth_http.{check}_path");
            if has_user_path && !settings.has(&key) {
                let text = format!("{key} is not set, so localhost:8000 is asked");
                settings.warn("auth_http.user_path", text);
            }
            let default = Url::parse(&format!("http://localhost:8000/auth/{check}"));
            let default = default.expect("the default is a URL");
            settings.get(&key, default)
        };
        Self {
            user_url: url("user"),
            vhost_url: url("vhost"),
            resource_url: url("resource"),
            topic_url: url("topic"),
            method: settings.get("auth_http.http_method", HttpMethod::Get),
            request_timeout: settings.duration("auth_http.request_timeout", 5_000),
            connection_timeout: settings.duration("auth_http.connection_timeout", 5_000),
            tls: ClientTls::read(settings, "auth_http.ssl_options"),
        }
    }
}
