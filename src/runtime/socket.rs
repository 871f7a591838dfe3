//! A TCP socket that never waits. The ring says when it is ready, so one task can serve thousands without a future each.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use glommio::io::{PollState, PollableFd};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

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

    /// What the kernel knows of the other end. It reads nothing, and costs system calls.
    fn peer_state(&self) -> io::Result<PeerState>;
}

#[derive(Clone, Copy, Debug, Default)]
pub struct PeerState {
    /// Whether its FIN or RST has arrived. Unread data may lie before that.
    pub has_hung_up: bool,
    /// For how long its host has acknowledged nothing, although it was sent something. It is zero
    /// for a peer that only does not read, since its host answers the probes of its closed window.
    pub unresponsive_for: Duration,
    /// How many bytes its host has acknowledged in all.
    pub acked_bytes: u64,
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
        let (reading, writing) = (Direction::default(), Direction::default());
        Ok(Self {
            reading,
            writing,
            stream: PollableFd::new(stream)?,
            waker: Arc::new(ReadyWaker { token, ready }).into(),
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

    /// `TCP_USER_TIMEOUT` would be simpler, but it also ends a connection whose window stays closed.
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
