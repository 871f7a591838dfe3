//! A TCP socket that never waits. The ring says when it is ready, so one task can serve thousands without a future each.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use glommio::io::{PollState, PollableFd};

use super::Inbox;

/// A connection that a listener has accepted, on its way to the shard that will serve it.
pub trait AcceptedSocket: Send {
    fn remote_address(&self) -> io::Result<SocketAddr>;

    fn local_address(&self) -> io::Result<SocketAddr>;

    /// Binds the socket to the calling shard. `token` is sent to `ready` whenever a read or a write
    /// that could not go on may be tried again.
    fn register(self: Box<Self>, token: u64, ready: Arc<Inbox<u64>>)
    -> io::Result<Box<dyn Socket>>;
}

/// A stream that never waits: a read or write that cannot go on fails with `WouldBlock`.
pub trait Socket: Read + Write + std::fmt::Debug {
    /// Whether a read may find something. It makes no system call.
    fn is_readable(&mut self) -> bool;
}

impl AcceptedSocket for TcpStream {
    fn remote_address(&self) -> io::Result<SocketAddr> {
        self.peer_addr()
    }

    fn local_address(&self) -> io::Result<SocketAddr> {
        self.local_addr()
    }

    fn register(
        self: Box<Self>,
        token: u64,
        ready: Arc<Inbox<u64>>,
    ) -> io::Result<Box<dyn Socket>> {
        Ok(Box::new(UringSocket::new(*self, token, ready)?))
    }
}

#[derive(Debug)]
struct UringSocket {
    // The polls are cancelled before the descriptor is closed, since fields drop in order.
    reading: Direction,
    writing: Direction,
    stream: PollableFd<TcpStream>,
    waker: Waker,
}

#[derive(Debug, Default)]
struct Direction {
    is_stalled: bool,
    poll: PollState,
}

struct Bell {
    token: u64,
    ready: Arc<Inbox<u64>>,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.ready.send(self.token);
    }
}

impl UringSocket {
    fn new(stream: TcpStream, token: u64, ready: Arc<Inbox<u64>>) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        let (reading, writing) = (Direction::default(), Direction::default());
        Ok(Self {
            reading,
            writing,
            stream: PollableFd::new(stream)?,
            waker: Arc::new(Bell { token, ready }).into(),
        })
    }

    fn is_writable(&mut self) -> bool {
        let (Direction { is_stalled, poll }, context) =
            (&mut self.writing, &mut Context::from_waker(&self.waker));
        *is_stalled = *is_stalled && self.stream.poll_writable(context, poll).is_pending();
        !*is_stalled
    }

    fn send(
        &mut self,
        total: usize,
        send: impl FnOnce(&TcpStream) -> io::Result<usize>,
    ) -> io::Result<usize> {
        if !self.is_writable() {
            return Err(ErrorKind::WouldBlock.into());
        }
        let result = send(self.stream.get_ref());
        if falls_short(&result, total) {
            self.writing.is_stalled = true;
            self.is_writable();
        }
        result
    }
}

impl Socket for UringSocket {
    fn is_readable(&mut self) -> bool {
        let (Direction { is_stalled, poll }, context) =
            (&mut self.reading, &mut Context::from_waker(&self.waker));
        *is_stalled = *is_stalled && self.stream.poll_readable(context, poll).is_pending();
        !*is_stalled
    }
}

impl Read for UringSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.is_readable() {
            return Err(ErrorKind::WouldBlock.into());
        }
        let result = self.stream.get_mut().read(buffer);
        if falls_short(&result, buffer.len()) {
            self.reading.is_stalled = true;
            self.is_readable();
        }
        result
    }
}

impl Write for UringSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.send(bytes.len(), |mut stream| stream.write(bytes))
    }

    fn write_vectored(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        self.send(parts.iter().map(|part| part.len()).sum(), |mut stream| {
            stream.write_vectored(parts)
        })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for UringSocket {
    /// The ring keeps the socket open until it has cancelled the polls. The peer need not wait for that.
    fn drop(&mut self) {
        _ = self.stream.get_ref().shutdown(Shutdown::Write);
    }
}

/// A short read or write has exhausted the socket just as `WouldBlock` has, which saves the call that would say so.
fn falls_short(result: &io::Result<usize>, total: usize) -> bool {
    result.as_ref().map_or_else(
        |error| error.kind() == ErrorKind::WouldBlock,
        |&done| done < total,
    )
}
