//! The HTTP backend. A web service answers each login and each question with `allow` or `deny`.

use anyhow::{anyhow, bail};
use hyper::StatusCode;
use url::{Url, form_urlencoded};

use super::http_client::{HttpClient, HttpRequest, shown};
use super::{Failure, Subject};
use crate::auth::verdicts::{Question, ResourceKind};
use crate::config::{self, HttpMethod};

#[derive(Debug)]
pub(super) struct HttpBackend {
    settings: config::HttpBackend,
    client: HttpClient,
}

enum Answer {
    /// With the words that follow it.
    Allow(Vec<String>),
    Deny,
}

type Fields<'a> = Vec<(&'static str, &'a [u8])>;

impl HttpBackend {
    pub(super) fn load(settings: &config::HttpBackend) -> anyhow::Result<Self> {
        let client = HttpClient::new(
            &settings.tls,
            settings.connection_timeout,
            settings.request_timeout,
        )?;
        Ok(Self {
            settings: settings.clone(),
            client,
        })
    }

    /// Returns the user's tags. A login with a certificate has no password.
    pub(super) async fn log_in(
        &self,
        name: &str,
        password: Option<&str>,
    ) -> Result<Vec<String>, Failure> {
        let mut fields = vec![("username", name.as_bytes())];
        fields.extend(password.map(|password| ("password", password.as_bytes())));
        match self.call(&self.settings.user_url, fields).await? {
            Answer::Allow(tags) => Ok(tags),
            Answer::Deny => Err(Failure::refused("the service has denied it")),
        }
    }

    pub(super) async fn ask(&self, user: &Subject, question: &Question) -> Result<bool, Failure> {
        let tags = user.tags.join(" ");
        let ip;
        let mut fields = vec![("username", user.name.as_bytes())];
        let url = match question {
            Question::Vhost { vhost, address } => {
                ip = address.to_string();
                fields.extend([("vhost", vhost.as_bytes()), ("ip", ip.as_bytes())]);
                &self.settings.vhost_url
            }
            Question::Resource {
                vhost,
                kind,
                name,
                permission,
                routing_key,
            } => {
                fields.extend([
                    ("vhost", vhost.as_bytes()),
                    ("resource", kind.name().as_bytes()),
                    ("name", name.as_bytes()),
                    ("permission", permission.name().as_bytes()),
                ]);
                if *kind == ResourceKind::Topic {
                    fields.extend([
                        ("routing_key", &routing_key[..]),
                        ("variable_map.username", user.name.as_bytes()),
                        ("variable_map.vhost", vhost.as_bytes()),
                    ]);
                    &self.settings.topic_url
                } else {
                    &self.settings.resource_url
                }
            }
        };
        fields.push(("tags", tags.as_bytes()));
        Ok(matches!(self.call(url, fields).await?, Answer::Allow(_)))
    }

    async fn call(&self, url: &Url, fields: Fields<'_>) -> anyhow::Result<Answer> {
        let form = encode(&fields);
        let mut url = url.clone();
        let form = match self.settings.method {
            HttpMethod::Post => Some(form.into()),
            HttpMethod::Get => {
                let parts = url.query().into_iter().chain([form.as_str()]);
                url.set_query(Some(&Vec::from_iter(parts).join("&")));
                None
            }
        };
        let request = HttpRequest {
            url: &url,
            form,
            headers: &[],
            is_repeatable: true,
        };
        let response = self.client.send(request).await?;
        if !matches!(response.status, StatusCode::OK | StatusCode::CREATED) {
            bail!("{} answered with status {}", shown(&url), response.status);
        }
        Answer::parse(&response.body)
            .ok_or_else(|| anyhow!("{} answered with neither allow nor deny", shown(&url)))
    }
}

impl Answer {
    fn parse(body: &[u8]) -> Option<Self> {
        let text = String::from_utf8_lossy(body).to_lowercase();
        let mut words = text.split_whitespace();
        match words.next()? {
            "allow" => Some(Self::Allow(words.map(str::to_owned).collect())),
            "deny" => Some(Self::Deny),
            _ => None,
        }
    }
}

/// A routing key need not be text, so the values are encoded as bytes.
fn encode(fields: &Fields) -> String {
    let pairs = fields.iter().map(|(name, value)| {
        let value = String::from_iter(form_urlencoded::byte_serialize(value));
        format!("{name}={value}")
    });
    Vec::from_iter(pairs).join("&")
}
