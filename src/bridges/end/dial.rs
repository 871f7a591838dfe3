//! Opens a socket to another broker, with TLS if its URI asks for that.

use std::fmt::Display;
use std::sync::Arc;

use anyhow::ensure;
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use crate::base::{Error, ErrorKind};
use crate::config::ClientTls;
use crate::definitions::bridges::RemoteAddress;

/// Far more than any bundle of certificates has.
const MAX_TLS_FILE_BYTES: u64 = 4 << 20;

pub(super) trait Stream: AsyncRead + AsyncWrite + Unpin {}

impl<S: AsyncRead + AsyncWrite + Unpin> Stream for S {}

pub(super) async fn dial(address: &RemoteAddress) -> Result<Box<dyn Stream>, Error> {
    let connected = TcpStream::connect((address.host.as_str(), address.port)).await;
    let socket = connected.map_err(failed("cannot connect"))?;
    socket.set_nodelay(true).map_err(failed("cannot connect"))?;
    let Some(tls) = address.tls.clone() else {
        return Ok(Box::new(socket));
    };
    // The files are read for each connection, so a renewed certificate needs no restart.
    let loaded = tokio::task::spawn_blocking(move || load(&tls)).await;
    let config = loaded
        .expect("a panic ends the process")
        .map_err(failed("cannot set up TLS"))?;
    let name =
        ServerName::try_from(address.server_name.clone()).map_err(failed("cannot set up TLS"))?;
    let secured = TlsConnector::from(Arc::new(config))
        .connect(name, socket)
        .await;
    Ok(Box::new(
        secured.map_err(failed("the TLS handshake failed"))?,
    ))
}

/// A policymaker chooses the paths, and must not make the broker read a device or a huge file.
fn load(tls: &ClientTls) -> anyhow::Result<ClientConfig> {
    for path in tls.files() {
        let is_plausible = path
            .metadata()
            .is_ok_and(|it| it.is_file() && it.len() <= MAX_TLS_FILE_BYTES);
        ensure!(
            is_plausible,
            "{} is missing, or is no PEM file",
            path.display()
        );
    }
    tls.load()
}

pub(super) fn failed<E: Display>(what: &str) -> impl Fn(E) -> Error {
    move |cause| Error::new(ErrorKind::Unavailable, format!("{what}: {cause:#}"))
}
