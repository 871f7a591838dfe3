//! Makes HTTP requests with a limit on their time, their number and the size of their responses.
//!
//! A URL's query may hold a password, so no error shows it. Redirects are not followed.

use std::time::Duration;

use anyhow::{Context, anyhow};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderName, USER_AGENT};
use hyper::{Request, StatusCode};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioTimer};
use percent_encoding::percent_decode_str;
use tokio::sync::Semaphore;
use url::{Position, Url};

use crate::config::ClientTls;

/// Further requests wait, within their timeout.
const MAX_CONCURRENT: usize = 128;
const MAX_RESPONSE_BYTES: usize = 1 << 20;

#[derive(Debug)]
pub(super) struct HttpClient {
    client: Client<HttpsConnector<HttpConnector>, Full<Bytes>>,
    timeout: Duration,
    permits: Semaphore,
}

pub(super) struct HttpRequest<'a> {
    pub(super) url: &'a Url,
    /// With a form it is a POST, and without one a GET.
    pub(super) form: Option<Bytes>,
    pub(super) headers: &'a [(HeaderName, &'a str)],
    /// Whether it may be sent again if its connection breaks. A server may close an idle
    /// connection just as a request is sent on it.
    pub(super) is_repeatable: bool,
}

pub(super) struct HttpResponse {
    pub(super) status: StatusCode,
    pub(super) body: Bytes,
}

impl HttpClient {
    pub(super) fn new(
        tls: &ClientTls,
        connection_timeout: Duration,
        timeout: Duration,
    ) -> anyhow::Result<Self> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        tcp.set_connect_timeout(Some(connection_timeout));
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls.load()?)
            .https_or_http()
            .enable_http1()
            .wrap_connector(tcp);
        let client = Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_max_idle_per_host(MAX_CONCURRENT)
            .http1_title_case_headers(true)
            .build(connector);
        Ok(Self {
            client,
            timeout,
            permits: Semaphore::new(MAX_CONCURRENT),
        })
    }

    pub(super) async fn send(&self, request: HttpRequest<'_>) -> anyhow::Result<HttpResponse> {
        let response = tokio::time::timeout(self.timeout, self.exchange(&request)).await;
        let timed_out = |_| Err(anyhow!("no answer within {} ms", self.timeout.as_millis()));
        response
            .unwrap_or_else(timed_out)
            .with_context(|| shown(request.url))
    }

    async fn exchange(&self, request: &HttpRequest<'_>) -> anyhow::Result<HttpResponse> {
        let _permit = self.permits.acquire().await?;
        let response = match self.client.request(request.build()?).await {
            Err(error) if request.is_repeatable && !error.is_connect() => {
                self.client.request(request.build()?).await?
            }
            response => response?,
        };
        let status = response.status();
        let body = Limited::new(response.into_body(), MAX_RESPONSE_BYTES);
        let body = body.collect().await.map_err(|error| anyhow!(error))?;
        Ok(HttpResponse {
            status,
            body: body.to_bytes(),
        })
    }
}

impl HttpRequest<'_> {
    fn build(&self) -> hyper::http::Result<Request<Full<Bytes>>> {
        let url = self.url;
        let target = &url[Position::BeforeHost..Position::AfterQuery];
        let mut builder = Request::builder()
            .uri(format!("{}://{target}", url.scheme()))
            .header(USER_AGENT, concat!("Lepus/", env!("CARGO_PKG_VERSION")))
            .header(ACCEPT, "*/*");
        if !url.username().is_empty() {
            let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
            let login = BASE64_STANDARD.encode(Vec::from_iter(percent_decode_str(&login)));
            builder = builder.header(AUTHORIZATION, format!("Basic {login}"));
        }
        for (name, value) in self.headers {
            builder = builder.header(name, *value);
        }
        match &self.form {
            Some(form) => builder
                .method("POST")
                .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
                .body(Full::new(form.clone())),
            None => builder.body(Full::default()),
        }
    }
}

/// `url` without its login and its query.
pub(super) fn shown(url: &Url) -> String {
    let rest = &url[Position::BeforeHost..Position::AfterPath];
    format!("{}://{rest}", url.scheme())
}
