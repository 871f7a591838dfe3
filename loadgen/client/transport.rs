//! A TCP stream, with or without TLS. It blocks until it is made non-blocking, and reads and writes
//! alike either way.

use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::net::{self, Shutdown, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, Result};
use mio::net::TcpStream;
use rustls::ClientConnection;
use socket2::SockRef;

use super::Node;

/// rustls asks for 4 KiB at a time, which would be a system call for every few messages.
const TLS_READ_BYTES: usize = 128 * 1024;

pub struct Transport {
    socket: BufReader<TcpStream>,
    tls: Option<Box<ClientConnection>>,
}

impl Transport {
    pub fn connect(node: &Node, timeout: Duration) -> Result<Self> {
        let mut socket = dial(node, timeout)?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(timeout))?;
        socket.set_write_timeout(Some(timeout))?;
        let mut tls = None;
        if let Some(config) = &node.tls {
            let mut session =
                ClientConnection::new(config.clone(), node.address.host.clone().try_into()?)?;
            session.set_buffer_limit(None);
            while session.is_handshaking() {
                session.complete_io(&mut socket).context(
                    "the TLS handshake failed (is this the broker's TLS port, and does --ca-file name its issuer?)",
                )?;
            }
            tls = Some(Box::new(session));
        }
        let buffer_bytes = if tls.is_some() { TLS_READ_BYTES } else { 0 };
        Ok(Self {
            socket: BufReader::with_capacity(buffer_bytes, TcpStream::from_std(socket)),
            tls,
        })
    }

    pub fn set_read_timeout(&self, timeout: Duration) -> io::Result<()> {
        SockRef::from(self.socket.get_ref()).set_read_timeout(Some(timeout))
    }

    pub fn make_nonblocking(&mut self) -> io::Result<&mut TcpStream> {
        SockRef::from(self.socket.get_ref()).set_nonblocking(true)?;
        Ok(self.socket.get_mut())
    }

    pub fn shut_down(&self) {
        // It fails only if the connection is gone already.
        self.socket.get_ref().shutdown(Shutdown::Both).ok();
    }

    /// Whether a read that does not fill its buffer shows that the socket is empty.
    pub fn short_read_drains(&self) -> bool {
        self.tls.is_none()
    }

    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(tls) = &mut self.tls else {
            return self.socket.get_mut().read(buffer);
        };
        let mut filled = 0;
        while filled < buffer.len() {
            match tls.reader().read(&mut buffer[filled..]) {
                Ok(0) => break,
                Ok(count) => filled += count,
                Err(error) if error.kind() != ErrorKind::WouldBlock => break,
                Err(_) if filled > 0 && self.socket.buffer().is_empty() => break,
                Err(_) => {
                    tls.read_tls(&mut self.socket)?;
                    tls.process_new_packets().map_err(io::Error::other)?;
                }
            }
        }
        Ok(filled)
    }

    /// With TLS the bytes are only encrypted, and go out with the next `flush`.
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.flush()?;
        match &mut self.tls {
            Some(tls) => tls.writer().write(bytes),
            None => self.socket.get_mut().write(bytes),
        }
    }

    pub fn flush(&mut self) -> io::Result<()> {
        while let Some(tls) = self.tls.as_mut().filter(|tls| tls.wants_write()) {
            tls.write_tls(self.socket.get_mut())?;
        }
        Ok(())
    }
}

/// Tries each address of the host, since `localhost` often has two and a broker listens on one.
fn dial(node: &Node, timeout: Duration) -> io::Result<net::TcpStream> {
    let mut last_error = io::Error::other("the host has no address");
    for address in (node.address.host.as_str(), node.address.port).to_socket_addrs()? {
        match net::TcpStream::connect_timeout(&address, timeout) {
            Ok(socket) => return Ok(socket),
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}
