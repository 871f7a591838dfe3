//! Blocking requests to the management API, over the control socket or a URL. An error must never
//! show the URL's password.

use std::fmt::Display;
use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Buf, Bytes};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HOST};
use hyper::{Method, StatusCode};
use hyper_util::rt::TokioIo;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use rustix::fs::{Mode, OFlags};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use serde_json::Value;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpStream, UnixStream};
use tokio::runtime::Runtime;
use url::Url;

use super::failure::{Failure, Result, Status};
use crate::config::Environment;

const SOCKET_NAME: &str = "control.sock";
const SERVICE_DATA_DIR: &str = "/var/lib/lepus";
/// The characters that are escaped in a path segment or a query value.
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

#[derive(Clone)]
pub(crate) enum Client {
    /// Through the control socket in a data directory, which needs no login.
    Local { data_dir: PathBuf },
    /// Through a management port.
    Remote {
        url: String,
        cacert: Option<PathBuf>,
    },
}

pub(crate) struct Request {
    method: Method,
    path: Vec<String>,
    query: Vec<String>,
    reason: Option<String>,
    body: Bytes,
}

impl Request {
    /// `path` is what follows `/api/`, a name to a segment.
    pub(crate) fn new(method: Method, path: &[&str]) -> Request {
        let path = path
            .iter()
            .map(|segment| utf8_percent_encode(segment, RESERVED).to_string())
            .collect();
        Request {
            method,
            path,
            query: Vec::new(),
            reason: None,
            body: Bytes::new(),
        }
    }

    pub(crate) fn query(mut self, name: &str, value: impl ToString) -> Request {
        self.query.push(format!(
            "{name}={}",
            utf8_percent_encode(&value.to_string(), RESERVED)
        ));
        self
    }

    pub(crate) fn body(self, body: impl Into<Bytes>) -> Request {
        Request {
            body: body.into(),
            ..self
        }
    }

    /// What a client whose connection is closed will be told.
    pub(crate) fn reason(self, reason: &str) -> Request {
        Request {
            reason: Some(reason.replace(char::is_control, " ")),
            ..self
        }
    }

    fn build(
        self,
        prefix: &str,
        headers: &[(hyper::header::HeaderName, &str)],
    ) -> Result<hyper::Request<Full<Bytes>>> {
        // Without its last segment, a path names a whole collection.
        if self.path.iter().any(String::is_empty) {
            return Err(Status::Usage.because("a name is empty"));
        }
        let query = if self.query.is_empty() {
            String::new()
        } else {
            format!("?{}", self.query.join("&"))
        };
        let uri = format!("{prefix}/api/{}{query}", self.path.join("/"));
        let mut request = hyper::Request::builder()
            .method(self.method)
            .uri(uri)
            .header(CONTENT_TYPE, "application/json");
        for (name, value) in headers {
            request = request.header(name, *value);
        }
        if let Some(reason) = self.reason {
            request = request.header("x-reason", reason);
        }
        request
            .body(Full::new(self.body))
            .map_err(|error| Status::Usage.because(error.to_string()))
    }
}

pub(crate) struct Response {
    pub(crate) status: StatusCode,
    body: Bytes,
}

/// The body of a success, which is read as it arrives.
pub(crate) struct Download {
    runtime: Runtime,
    body: Incoming,
    chunk: Bytes,
    /// For each wait for more.
    timeout: Duration,
}

impl Response {
    /// The body of a success, which is `null` if it is empty. Any other response is a failure.
    pub(crate) fn json(self) -> Result<Value> {
        if !self.status.is_success() {
            return Err(self.failure());
        }
        if self.body.is_empty() {
            return Ok(Value::Null);
        }
        serde_json::from_slice(&self.body)
            .map_err(|_| Status::Other.because("the answer is not the management API's"))
    }

    /// The body whatever the status, or `null` if it is not JSON.
    pub(crate) fn body_or_null(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_default()
    }

    fn failure(&self) -> Failure {
        let status = match self.status.as_u16() {
            401 | 403 => Status::NotAllowed,
            400..500 | 503 => Status::Unavailable,
            _ => Status::Other,
        };
        let body = self.body_or_null();
        let text = match body["reason"].as_str() {
            Some(reason) => reason.trim().to_owned(),
            None => format!("the broker answered {}", self.status),
        };
        Failure {
            status,
            text,
            is_not_found: self.status == StatusCode::NOT_FOUND,
            is_starting: body["error"] == "starting",
        }
    }
}

impl Client {
    /// A URL, if there is one, comes before a data directory.
    pub(crate) fn new(
        url: Option<String>,
        cacert: Option<PathBuf>,
        data_dir: Option<&Path>,
    ) -> Self {
        match url.filter(|url| !url.is_empty()) {
            Some(url) => Self::Remote { url, cacert },
            None => Self::Local {
                data_dir: local_data_dir(data_dir),
            },
        }
    }

    pub(crate) fn send(&self, request: Request, timeout: Duration) -> Result<Response> {
        let (status, download) = self.start(request, timeout)?;
        download.into_response(status)
    }

    /// Any response but a success is a failure.
    pub(crate) fn download(&self, request: Request, timeout: Duration) -> Result<Download> {
        let (status, download) = self.start(request, timeout)?;
        if !status.is_success() {
            return Err(download.into_response(status)?.failure());
        }
        Ok(download)
    }

    fn start(&self, request: Request, timeout: Duration) -> Result<(StatusCode, Download)> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(|error| Status::Other.because(error.to_string()))?;
        let sending = async {
            match self {
                Client::Local { data_dir } => send_local(data_dir, request).await,
                Client::Remote { url, cacert } => {
                    send_remote(&parse_url(url)?, cacert.as_deref(), request).await
                }
            }
        };
        let Ok(response) = runtime.block_on(async { tokio::time::timeout(timeout, sending).await })
        else {
            // Dropping the runtime would wait for a name lookup that has already taken too long.
            runtime.shutdown_background();
            return Err(Status::Unavailable.because(timed_out(timeout)));
        };
        let (head, body) = response?.into_parts();
        let download = Download {
            runtime,
            body,
            chunk: Bytes::new(),
            timeout,
        };
        Ok((head.status, download))
    }

    pub(crate) fn is_local(&self) -> bool {
        matches!(self, Client::Local { .. })
    }

    /// The host in the URL, if there is one.
    pub(crate) fn remote_host(&self) -> Option<String> {
        let Client::Remote { url, .. } = self else {
            return None;
        };
        parse_url(url).ok().map(|url| host_of(&url).to_owned())
    }

    /// The process behind the control socket, if this one can see it.
    pub(crate) fn local_process(&self) -> Option<rustix::process::Pid> {
        let Client::Local { data_dir } = self else {
            return None;
        };
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_io()
            .build()
            .ok()?;
        let socket = runtime.block_on(connect_local(data_dir)).ok()?;
        let pid = socket.peer_cred().ok()?.pid()?;
        rustix::process::Pid::from_raw(pid)
    }
}

impl Download {
    fn into_response(mut self, status: StatusCode) -> Result<Response> {
        let mut body = Vec::new();
        self.read_to_end(&mut body).map_err(no_answer)?;
        let body = body.into();
        Ok(Response { status, body })
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.chunk.is_empty() {
            let next = async { tokio::time::timeout(self.timeout, self.body.frame()).await };
            match self.runtime.block_on(next) {
                Ok(Some(frame)) => {
                    self.chunk = frame
                        .map_err(io::Error::other)?
                        .into_data()
                        .unwrap_or_default()
                }
                Ok(None) => return Ok(0),
                Err(_) => return Err(io::Error::other(timed_out(self.timeout))),
            }
        }
        let count = buffer.len().min(self.chunk.len());
        self.chunk.copy_to_slice(&mut buffer[..count]);
        Ok(count)
    }
}

/// The directory that `lepus serve` would use. If nothing names one and the default is not there,
/// it is that of the system's service, so that `sudo rabbitmqctl` needs no flag.
fn local_data_dir(flag: Option<&Path>) -> PathBuf {
    let usual = Environment::new(std::env::vars_os()).data_dir(flag);
    let is_default = usual == Environment::default().data_dir(None);
    let of_service = Path::new(SERVICE_DATA_DIR);
    if is_default && !usual.exists() && of_service.exists() {
        return of_service.into();
    }
    usual
}

fn timed_out(timeout: Duration) -> String {
    format!("no answer within {timeout:?}; --timeout allows longer")
}

fn no_answer(error: impl Display) -> Failure {
    Status::Unavailable.because(format!("no HTTP answer came: {error}"))
}

async fn connect_local(data_dir: &Path) -> io::Result<UnixStream> {
    match UnixStream::connect(data_dir.join(SOCKET_NAME)).await {
        // A socket's address holds only 107 bytes of path. The directory's descriptor has a shorter
        // one.
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
            let directory =
                rustix::fs::open(data_dir, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
            UnixStream::connect(format!(
                "/proc/self/fd/{}/{SOCKET_NAME}",
                directory.as_raw_fd()
            ))
            .await
        }
        connected => connected,
    }
}

async fn send_local(data_dir: &Path, request: Request) -> Result<hyper::Response<Incoming>> {
    let request = request.build("", &[(HOST, "localhost")])?;
    let stream = connect_local(data_dir)
        .await
        .map_err(|error| local_failure(data_dir, &error))?;
    round_trip(stream, request).await
}

fn local_failure(data_dir: &Path, error: &io::Error) -> Failure {
    let socket = data_dir.join(SOCKET_NAME);
    let socket = socket.display();
    match error.kind() {
        io::ErrorKind::PermissionDenied => Status::NotAllowed.because(format!(
            "only the broker's own user may open {socket}; run as it, or use --url"
        )),
        io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused => {
            Status::Unavailable.because(format!(
                "no broker answers at {socket}. Start one, or say where it is with --data-dir \
                 or --url"
            ))
        }
        _ => Status::Unavailable.because(format!("cannot open {socket}: {error}")),
    }
}

pub(crate) fn parse_url(text: &str) -> Result<Url> {
    let text = if text.contains("://") {
        text.to_owned()
    } else {
        format!("http://{text}")
    };
    // A raw # or ? in a password would make the user's name pass for the host's.
    let is_valid = |url: &Url| {
        matches!(url.scheme(), "http" | "https") && !url[url::Position::BeforePath..].contains('@')
    };
    Url::parse(&text).ok().filter(is_valid).ok_or_else(|| {
        Status::Usage
            .because("a URL must be http[s]://USER:PASSWORD@HOST:PORT, with / ? # in a password as %2F %3F %23")
    })
}

fn host_of(url: &Url) -> &str {
    url.host_str().unwrap_or_default().trim_matches(['[', ']'])
}

/// The `Authorization` header for the login in the URL, which defaults to `guest`.
fn basic_authorization(url: &Url) -> String {
    let login = match url.username() {
        "" => "guest:guest".to_owned(),
        user => format!("{user}:{}", url.password().unwrap_or_default()),
    };
    let unescaped: Vec<u8> = percent_decode_str(&login).collect();
    format!("Basic {}", BASE64_STANDARD.encode(unescaped))
}

async fn send_remote(
    url: &Url,
    cacert: Option<&Path>,
    request: Request,
) -> Result<hyper::Response<Incoming>> {
    let authorization = basic_authorization(url);
    let authority = &url[url::Position::BeforeHost..url::Position::AfterPort];
    let prefix = url.path().trim_end_matches('/');
    let prefix = prefix.strip_suffix("/api").unwrap_or(prefix);
    let request = request.build(
        prefix,
        &[(HOST, authority), (AUTHORIZATION, &authorization)],
    )?;

    let unreachable = |error: io::Error| {
        Status::Unavailable.because(format!("cannot reach {authority}: {error}"))
    };
    let host = host_of(url);
    let port = url.port_or_known_default().unwrap_or_default();
    let stream = TcpStream::connect((host, port))
        .await
        .map_err(unreachable)?;
    if url.scheme() == "http" {
        return round_trip(stream, request).await;
    }
    let name = ServerName::try_from(host.to_owned())
        .map_err(|error| unreachable(io::Error::other(error)))?;
    let connector = tls_connector(cacert)
        .map_err(|error| Status::Usage.because(format!("--cacert: {error}")))?;
    let stream = connector.connect(name, stream).await.map_err(unreachable)?;
    round_trip(stream, request).await
}

fn tls_connector(cacert: Option<&Path>) -> anyhow::Result<tokio_rustls::TlsConnector> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(match cacert {
        Some(file) => {
            CertificateDer::pem_file_iter(file)?.collect::<std::result::Result<_, _>>()?
        }
        None => rustls_native_certs::load_native_certs().certs,
    });
    let builder =
        rustls::ClientConfig::builder_with_provider(Arc::new(crate::config::crypto_provider()));
    let config = builder
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    Ok(Arc::new(config).into())
}

async fn round_trip(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    request: hyper::Request<Full<Bytes>>,
) -> Result<hyper::Response<Incoming>> {
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.map_err(no_answer)?;
    tokio::spawn(connection);
    sender.send_request(request).await.map_err(no_answer)
}
