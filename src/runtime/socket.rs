//! A TCP socket that never waits. The ring says when it is ready, so one task can serve thousands without a future each.

use std::io::{self, ErrorKind, IoSlice, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use glommio::io::{PollState, PollableFd};

use super::Inbox;

/// A read or write that cannot go on fails with `WouldBlock`. The socket's token is sent when it may be tried again.
#[derive(Debug)]
pub struct Socket {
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

impl Socket {
    pub fn new(stream: TcpStream, token: u64, ready: Arc<Inbox<u64>>) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        let (reading, writing) = (Direction::default(), Direction::default());
        Ok(Self {
            reading,
            writing,
            stream: PollableFd::new(stream)?,
            waker: Arc::new(Bell { token, ready }).into(),
        })
    }

    /// Whether a read may find something. It makes no system call.
    pub fn is_readable(&mut self) -> bool {
        let (Direction { is_stalled, poll }, context) =
            (&mut self.reading, &mut Context::from_waker(&self.waker));
        *is_stalled = *is_stalled && self.stream.poll_readable(context, poll).is_pending();
        !*is_stalled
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

impl Read for Socket {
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

impl Write for Socket {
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

impl Drop for Socket {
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
