//! A client's socket, with or without TLS. Either way it reads and writes plaintext, and never
//! waits.

use std::io::{self, BufRead, ErrorKind, Read, Write};
use std::sync::Arc;

use rustls::{ServerConfig, ServerConnection};

use super::proxy::{HeaderReader, Origin};
use crate::client::TlsInfo;
use crate::config::{PeerCertificate, cipher_name, hash_name, key_exchange_name, protocol_name};
use crate::runtime::{PeerState, Socket};

/// The most that one read takes. It bounds how long one connection keeps the others waiting.
const READ_BYTES: usize = 256 << 10;
/// The limit for a read that starts inside a large frame. More large messages are likely to follow,
/// and they are little work for their size.
const LARGE_READ_BYTES: usize = 512 << 10;

#[derive(Debug)]
pub(super) struct Transport {
    socket: Box<dyn Socket>,
    tls: Option<Box<ServerConnection>>,
    /// `None` without a proxy, and once the header's origin has been taken.
    proxy: Option<Box<ProxyState>>,
}

#[derive(Debug)]
enum ProxyState {
    Reading(HeaderReader),
    Read(Origin),
}

/// The one buffer that all of a shard's connections read into, so that an idle one needs none.
pub(super) struct ReadBuffer {
    raw: Vec<u8>,
    decrypted: Vec<u8>,
}

impl Default for ReadBuffer {
    fn default() -> Self {
        Self {
            raw: vec![0; LARGE_READ_BYTES],
            decrypted: Vec::new(),
        }
    }
}

impl Transport {
    pub(super) fn new(
        socket: Box<dyn Socket>,
        tls: Option<Arc<ServerConfig>>,
        is_proxied: bool,
    ) -> io::Result<Self> {
        let tls = match tls {
            Some(config) => {
                let mut tls = ServerConnection::new(config).map_err(io::Error::other)?;
                tls.set_buffer_limit(Some(READ_BYTES));
                Some(Box::new(tls))
            }
            None => None,
        };
        let proxy = is_proxied.then(|| Box::new(ProxyState::Reading(HeaderReader::default())));
        Ok(Self { socket, tls, proxy })
    }

    /// What the PROXY header has said, once, after the read that completed it.
    #[inline]
    pub(super) fn take_origin(&mut self) -> Option<Origin> {
        let ProxyState::Read(origin) = **self.proxy.as_ref()? else {
            return None;
        };
        self.proxy = None;
        Some(origin)
    }

    pub(super) fn poll_readable(&mut self) -> bool {
        self.socket.is_readable()
    }

    pub(super) fn peer_state(&self) -> io::Result<PeerState> {
        self.socket.peer_state()
    }

    pub(super) fn is_handshaking(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.is_handshaking())
    }

    /// Whether all that [`write`](Self::write) has accepted has been passed to the socket.
    pub(super) fn is_flushed(&self) -> bool {
        self.tls.as_ref().is_none_or(|tls| !tls.wants_write())
    }

    pub(super) fn tls_info(&self) -> Option<TlsInfo> {
        let tls = self.tls.as_ref()?;
        let suite = tls.negotiated_cipher_suite()?;
        Some(TlsInfo {
            protocol: protocol_name(tls.protocol_version()?).into(),
            cipher: cipher_name(suite).into(),
            hash: hash_name(suite).into(),
            key_exchange: key_exchange_name(suite).into(),
            certificate: tls
                .peer_certificates()
                .and_then(|chain| PeerCertificate::parse(chain.first()?)),
        })
    }

    /// Returns what has arrived, which may be nothing. The end of the stream is reported as the
    /// error `UnexpectedEof`.
    pub(super) fn read<'a>(
        &mut self,
        buffer: &'a mut ReadBuffer,
        has_large_input: bool,
    ) -> io::Result<&'a [u8]> {
        let max_bytes = if has_large_input {
            LARGE_READ_BYTES
        } else {
            READ_BYTES
        };
        let mut raw = match unless_blocked(self.socket.read(&mut buffer.raw[..max_bytes]))? {
            Some(0) => return Err(ErrorKind::UnexpectedEof.into()),
            Some(count) => &buffer.raw[..count],
            None => &[],
        };
        if let Some(state) = self.proxy.as_deref_mut()
            && let ProxyState::Reading(reader) = state
            && let Some(origin) = reader.read(&mut raw)?
        {
            *state = ProxyState::Read(origin);
        }
        let Some(tls) = &mut self.tls else {
            return Ok(raw);
        };
        buffer.decrypted.clear();
        while !raw.is_empty() && tls.read_tls(&mut raw)? > 0 {
            if let Err(error) = tls.process_new_packets() {
                // The alert tells the client why, if the socket will take it.
                _ = tls.write_tls(&mut self.socket);
                return Err(io::Error::new(ErrorKind::InvalidData, error));
            }
            let mut reader = tls.reader();
            while let Ok(chunk) = reader.fill_buf()
                && !chunk.is_empty()
            {
                buffer.decrypted.extend_from_slice(chunk);
                let count = chunk.len();
                reader.consume(count);
            }
        }
        Ok(&buffer.decrypted)
    }

    /// Takes as much of `bytes` as it can, and returns how much that was.
    pub(super) fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else {
            if bytes.is_empty() {
                return Ok(0);
            }
            return Ok(unless_blocked(self.socket.write(bytes))?.unwrap_or(0));
        };
        let mut taken = 0;
        loop {
            // Encrypt more only once the socket has the last records, so that TLS buffers little.
            if !tls.wants_write() && taken < bytes.len() {
                taken += tls.writer().write(&bytes[taken..])?;
            }
            if !tls.wants_write() {
                return Ok(taken);
            }
            let is_socket_full = unless_blocked(tls.write_tls(&mut self.socket))?.is_none();
            if is_socket_full {
                return Ok(taken);
            }
        }
    }
}

impl Drop for Transport {
    fn drop(&mut self) {
        if let Some(tls) = &mut self.tls {
            tls.send_close_notify();
            _ = tls.write_tls(&mut self.socket);
        }
    }
}

/// Turns `WouldBlock` into `None`.
fn unless_blocked(result: io::Result<usize>) -> io::Result<Option<usize>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
        result => result.map(Some),
    }
}
