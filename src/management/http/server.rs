//! Serves an axum router over TCP, TLS or the control socket. A listener has a bounded number of
//! connections, and a silent connection is closed.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, fs, io};

use axum::Router;
use axum::http::Request;
use hyper::body::{Body, Incoming};
use hyper::header::{CONNECTION, HeaderValue};
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;

use crate::config::Certificates;

pub(crate) const CONTROL_SOCKET: &str = "control.sock";

const MAX_CONNECTIONS: usize = 1024;
const MAX_HEAD_BYTES: usize = 64 * 1024;
/// For a TLS handshake, and for the next request's headers.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(60);
/// Accepting fails while the process has no file descriptor to spare.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

tokio::task_local! {
    /// The socket of the connection that the task serves.
    static SOCKET: RawFd;
}

/// Whether the client of the request at hand has closed its socket, or at least its sending half.
///
/// A request is not cancelled then, since some clients still read the response. So a request that
/// waits for long must call this from time to time.
pub(crate) fn has_client_hung_up() -> bool {
    let Ok(descriptor) = SOCKET.try_with(|descriptor| *descriptor) else {
        return false;
    };
    // SAFETY: a request is polled by its connection, which owns the socket and keeps it open.
    let socket = unsafe { BorrowedFd::borrow_raw(descriptor) };
    let mut hang_up = [PollFd::new(&socket, PollFlags::RDHUP)];
    poll(&mut hang_up, Some(&Timespec::default())).is_ok_and(|count| count > 0)
}

/// Where a request came from. Every request carries one among its extensions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Peer {
    Network {
        address: IpAddr,
        tls: bool,
    },
    /// Through the control socket.
    Owner,
}

impl Peer {
    pub(crate) fn address(self) -> IpAddr {
        match self {
            Self::Network { address, .. } => address,
            Self::Owner => Ipv4Addr::LOCALHOST.into(),
        }
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Network { address, .. } => address.fmt(formatter),
            Self::Owner => formatter.write_str(CONTROL_SOCKET),
        }
    }
}

/// Binds the control socket. The caller holds the directory's lock, so an existing socket was left
/// by a crash and can be removed.
pub(crate) fn bind_control(data_dir: &Path) -> io::Result<std::os::unix::net::UnixListener> {
    let path = data_dir.join(CONTROL_SOCKET);
    let _ = fs::remove_file(&path);
    // A socket's address holds only 107 bytes, which a data directory's path may exceed.
    let directory = fs::File::open(data_dir)?;
    let short_path = format!("/proc/self/fd/{}/{CONTROL_SOCKET}", directory.as_raw_fd());
    let listener = std::os::unix::net::UnixListener::bind(short_path)?;
    fs::set_permissions(&path, fs::Permissions::from_mode(0o600))?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Never returns. At [`MAX_CONNECTIONS`], further clients wait in the accept backlog.
pub(crate) async fn serve(
    listener: TcpListener,
    certificates: Option<Certificates>,
    router: Router,
) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let Ok((stream, address)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let certificates = certificates.clone();
        let router = router.clone();
        tokio::spawn(async move {
            let served = SOCKET.scope(
                stream.as_raw_fd(),
                serve_tcp_connection(stream, address, certificates, router),
            );
            if let Err(error) = served.await {
                tracing::debug!(%address, %error, "an HTTP connection failed");
            }
            drop(permit);
        });
    }
}

/// Never returns. Serves only the broker's own user and root, who then need no login.
pub(crate) async fn serve_control(listener: UnixListener, router: Router) {
    const ROOT: u32 = 0;
    let owner = rustix::process::geteuid().as_raw();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        // The socket's mode is not enough, since it was wider for a moment after the bind.
        let is_owner = stream
            .peer_cred()
            .is_ok_and(|peer| peer.uid() == owner || peer.uid() == ROOT);
        if is_owner {
            let descriptor = stream.as_raw_fd();
            let served = serve_requests(stream, Peer::Owner, router.clone());
            tokio::spawn(SOCKET.scope(descriptor, served));
        }
    }
}

async fn serve_tcp_connection(
    stream: TcpStream,
    address: SocketAddr,
    certificates: Option<Certificates>,
    router: Router,
) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let peer = Peer::Network {
        address: address.ip().to_canonical(),
        tls: certificates.is_some(),
    };
    let Some(certificates) = certificates else {
        return serve_requests(stream, peer, router).await;
    };
    let handshake = TlsAcceptor::from(certificates.current()).accept(stream);
    let stream = tokio::time::timeout(SILENCE_TIMEOUT, handshake).await??;
    serve_requests(stream, peer, router).await
}

async fn serve_requests(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    peer: Peer,
    router: Router,
) -> io::Result<()> {
    let router = TowerToHyperService::new(router);
    let service = service_fn(|mut request: Request<Incoming>| {
        request.extensions_mut().insert(peer);
        let has_body = !request.body().is_end_stream();
        let response = router.call(request);
        async move {
            response.await.map(|mut response| {
                // hyper closes the connection if a refusal left the body unread. Without this
                // header, the client would send its next request on it.
                if has_body && response.status().is_client_error() {
                    response
                        .headers_mut()
                        .insert(CONNECTION, HeaderValue::from_static("close"));
                }
                response
            })
        }
    });
    hyper::server::conn::http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(SILENCE_TIMEOUT)
        .max_buf_size(MAX_HEAD_BYTES)
        .title_case_headers(true)
        .half_close(true)
        .serve_connection(TokioIo::new(stream), service)
        .await
        .map_err(io::Error::other)
}
