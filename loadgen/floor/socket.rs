//! The sockets of the floor: non-blocking, edge-triggered, and never called in vain.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{self, Ipv4Addr, TcpListener};
use std::time::Duration;

use mio::net::TcpStream;
use mio::{Events, Interest, Poll, Token};

/// The most that one call reads or writes: enough to make the call's own cost vanish, and little
/// enough to stay in a core's cache.
pub const CHUNK_BYTES: usize = 256 * 1024;

pub struct Socket {
    stream: TcpStream,
    /// Readiness is remembered until a call comes back short.
    pub is_readable: bool,
    pub is_writable: bool,
}

impl Socket {
    /// Returns 0 if nothing has arrived.
    pub fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.is_readable {
            return Ok(0);
        }
        let count = zero_if_blocked(self.stream.read(buffer))?;
        self.is_readable = count == buffer.len();
        Ok(count)
    }

    /// Returns how much the socket took.
    pub fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !self.is_writable || bytes.is_empty() {
            return Ok(0);
        }
        let count = zero_if_blocked(self.stream.write(bytes))?;
        self.is_writable = count == bytes.len();
        Ok(count)
    }
}

fn zero_if_blocked(result: io::Result<usize>) -> io::Result<usize> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(0),
        result => result,
    }
}

/// One side's ends of the connections: first the publishers', and then the consumers'.
pub struct Sockets {
    poll: Poll,
    events: Events,
    pub all: Vec<Socket>,
}

impl Sockets {
    /// Makes `count` connections on the loopback interface, and returns both sides.
    pub fn connect(count: usize) -> io::Result<[Self; 2]> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let mut clients = Self::new()?;
        let mut servers = Self::new()?;
        for _ in 0..count {
            let client = net::TcpStream::connect(listener.local_addr()?)?;
            let server = loop {
                // Any program on the host may connect to the listener.
                let (server, peer) = listener.accept()?;
                if peer == client.local_addr()? {
                    break server;
                }
            };
            clients.add(client)?;
            servers.add(server)?;
        }
        Ok([clients, servers])
    }

    fn new() -> io::Result<Self> {
        Ok(Self {
            poll: Poll::new()?,
            events: Events::with_capacity(1024),
            all: Vec::new(),
        })
    }

    fn add(&mut self, stream: net::TcpStream) -> io::Result<()> {
        stream.set_nodelay(true)?;
        stream.set_nonblocking(true)?;
        let mut stream = TcpStream::from_std(stream);
        let interest = Interest::READABLE | Interest::WRITABLE;
        let token = Token(self.all.len());
        self.poll
            .registry()
            .register(&mut stream, token, interest)?;
        self.all.push(Socket {
            stream,
            is_readable: false,
            is_writable: true,
        });
        Ok(())
    }

    /// Collects readiness. It is an error if the other side has closed.
    pub fn wait(&mut self, timeout: Option<Duration>) -> io::Result<()> {
        match self.poll.poll(&mut self.events, timeout) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(()),
            result => result?,
        }
        for event in &self.events {
            if event.is_read_closed() || event.is_error() {
                return Err(ErrorKind::ConnectionReset.into());
            }
            let socket = &mut self.all[event.token().0];
            socket.is_readable |= event.is_readable();
            socket.is_writable |= event.is_writable();
        }
        Ok(())
    }
}
