//! A real TCP socket. Reads and writes are plain system calls, and the ring only polls for
//! readiness after one of them has found the socket empty or full.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use glommio::io::{PollState, PollableFd};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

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
    /// Whether the last call exhausted the socket, and the ring has not yet found it ready again.
    is_stalled: bool,
    poll: PollState,
}

/// Tells the shard which socket the ring has found ready.
struct ReadyWaker {
    token: u64,
    ready: Arc<Inbox<u64>>,
}

impl Wake for ReadyWaker {
    fn wake(self: Arc<Self>) {
        self.ready.send(self.token);
    }
}

impl UringSocket {
    fn new(stream: TcpStream, token: u64, ready: Arc<Inbox<u64>>) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self {
            reading: Direction::default(),
            writing: Direction::default(),
            stream: PollableFd::new(stream)?,
            waker: Arc::new(ReadyWaker { token, ready }).into(),
        })
    }

    fn is_writable(&mut self) -> bool {
        if self.writing.is_stalled {
            self.poll_for_writing();
        }
        !self.writing.is_stalled
    }

    /// Starts the ring's poll, or takes its result.
    fn poll_for_writing(&mut self) {
        let task = &mut Context::from_waker(&self.waker);
        let poll = self.stream.poll_writable(task, &mut self.writing.poll);
        self.writing.is_stalled = poll.is_pending();
    }

    fn poll_for_reading(&mut self) {
        let task = &mut Context::from_waker(&self.waker);
        let poll = self.stream.poll_readable(task, &mut self.reading.poll);
        self.reading.is_stalled = poll.is_pending();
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
        if has_exhausted_socket(&result, total) {
            self.poll_for_writing();
        }
        result
    }
}

impl Socket for UringSocket {
    fn is_readable(&mut self) -> bool {
        if self.reading.is_stalled {
            self.poll_for_reading();
        }
        !self.reading.is_stalled
    }

    /// `TCP_USER_TIMEOUT` would be simpler, but it also ends the connection of a live client that
    /// only keeps its window closed.
    fn peer_state(&self) -> io::Result<PeerState> {
        const UNANSWERED_WINDOW_PROBES: u8 = 3;
        let stream = self.stream.get_ref();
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

impl Read for UringSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !self.is_readable() {
            return Err(ErrorKind::WouldBlock.into());
        }
        let result = self.stream.get_mut().read(buffer);
        if has_exhausted_socket(&result, buffer.len()) {
            self.poll_for_reading();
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
    /// The ring keeps the socket open until it has cancelled the polls. A shutdown tells the peer
    /// at once.
    fn drop(&mut self) {
        _ = self.stream.get_ref().shutdown(Shutdown::Write);
    }
}

/// A short read or write says as much as `WouldBlock`, and saves the call that would return that.
fn has_exhausted_socket(result: &io::Result<usize>, total: usize) -> bool {
    match result {
        Ok(done) => *done < total,
        Err(error) => error.kind() == ErrorKind::WouldBlock,
    }
}
