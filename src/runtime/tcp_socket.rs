//! A real TCP socket. Reads and writes are plain system calls, and none is made while the socket is
//! known to be empty or full.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::{AsFd, AsRawFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::reactor::{Reactor, Readiness};
use super::{AcceptedSocket, Inbox, PeerState, Socket};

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
        self.set_nonblocking(true)?;
        let reactor = Reactor::current();
        Ok(Box::new(TcpSocket {
            readiness: reactor.add_socket(self.as_fd(), token, ready)?,
            stream: *self,
            reactor,
        }))
    }
}

#[derive(Debug)]
struct TcpSocket {
    stream: TcpStream,
    readiness: Rc<Readiness>,
    reactor: Rc<Reactor>,
}

impl TcpSocket {
    fn send(
        &mut self,
        total: usize,
        send: impl FnOnce(&TcpStream) -> io::Result<usize>,
    ) -> io::Result<usize> {
        if !self.readiness.is_writable.get() {
            return Err(ErrorKind::WouldBlock.into());
        }
        let result = send(&self.stream);
        if self.is_exhausted_after(&result, total) {
            self.readiness.is_writable.set(false);
        }
        result
    }

    /// A short read or write says as much as `WouldBlock`, and saves the call that would return
    /// that. But if the connection has ended, only that call will reveal it.
    fn is_exhausted_after(&self, result: &io::Result<usize>, total: usize) -> bool {
        match result {
            Ok(done) => *done < total && !self.readiness.has_ended.get(),
            Err(error) => error.kind() == ErrorKind::WouldBlock,
        }
    }
}

impl Socket for TcpSocket {
    fn is_readable(&mut self) -> bool {
        self.readiness.is_readable.get()
    }

    /// `TCP_USER_TIMEOUT` would be simpler, but it also ends the connection of a live client that
    /// only keeps its window closed.
    fn peer_state(&self) -> io::Result<PeerState> {
        const UNANSWERED_WINDOW_PROBES: u8 = 3;
        let stream = &self.stream;
        let mut hang_up = [PollFd::new(stream, PollFlags::RDHUP)];
        let has_hung_up = poll(&mut hang_up, Some(&Timespec::default()))? > 0;
        let info = tcp_info(stream)?;
        let is_unanswered =
            info.tcpi_retransmits > 0 || info.tcpi_probes >= UNANSWERED_WINDOW_PROBES;
        let silent_ms = if is_unanswered {
            info.tcpi_last_ack_recv
        } else {
            0
        };
        Ok(PeerState {
            has_hung_up,
            unresponsive_for: Duration::from_millis(silent_ms.into()),
            acked_bytes: info.tcpi_bytes_acked,
        })
    }
}

fn tcp_info(stream: &TcpStream) -> io::Result<libc::tcp_info> {
    // SAFETY: `tcp_info` consists of integers, for which all zeros is a value.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut size = size_of::<libc::tcp_info>() as libc::socklen_t;
    // SAFETY: the descriptor is open, and the kernel writes at most `size` bytes to `info`.
    let result = unsafe {
        libc::getsockopt(
            stream.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            (&raw mut info).cast(),
            &mut size,
        )
    };
    if result != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(info)
}

impl Read for TcpSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.is_readable() {
            return Err(ErrorKind::WouldBlock.into());
        }
        let result = self.stream.read(buffer);
        if self.is_exhausted_after(&result, buffer.len()) {
            self.readiness.is_readable.set(false);
        }
        result
    }
}

impl Write for TcpSocket {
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

impl Drop for TcpSocket {
    /// A close with unread input sends only a reset. The shutdown lets a FIN go first.
    fn drop(&mut self) {
        _ = self.stream.shutdown(Shutdown::Write);
        self.reactor.remove_socket(self.stream.as_fd());
    }
}
