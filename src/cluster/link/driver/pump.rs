//! Moves bytes between one socket and the endpoint.
//!
//! A heartbeat cannot overtake what the endpoint has handed out, so little of that may wait here or
//! in the kernel. The batch that is taken at a time, and the unsent bytes that the kernel may hold,
//! both follow the speed of the network.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::Bytes;
use socket2::SockRef;
use tokio::io::{AsyncBufRead, AsyncWrite};
use tokio::sync::Notify;
use tokio::task::yield_now;

use super::LinkDriver;
use super::tls::Stream;
use crate::cluster::link::{LinkError, StreamId};

const MIN_BATCH_BYTES: usize = 32 << 10;
const MAX_BATCH_BYTES: usize = 256 << 10;
/// A batch is doubled if a full one was written within the first time, and halved if it took longer
/// than the second.
const FAST_WRITE: Duration = Duration::from_millis(5);
const SLOW_WRITE: Duration = Duration::from_millis(25);
/// After this much in one direction, the thread turns to its other sockets and its timer.
const TURN_BYTES: usize = 512 << 10;

/// Runs until the socket fails, and returns why.
pub async fn run(
    driver: &Rc<LinkDriver>,
    stream: StreamId,
    socket: Stream,
    has_output: &Notify,
) -> LinkError {
    let socket = RefCell::new(socket);
    let Err(error) = tokio::select! {
        result = read(driver, stream, &socket) => result,
        result = write(driver, stream, &socket, has_output) => result,
    };
    error.into()
}

type Never = std::convert::Infallible;

async fn read(
    driver: &Rc<LinkDriver>,
    stream: StreamId,
    socket: &RefCell<Stream>,
) -> io::Result<Never> {
    let read_once = |cx: &mut Context| -> Poll<io::Result<usize>> {
        let mut socket = socket.borrow_mut();
        // The endpoint copies straight from the buffer that TLS has decrypted into.
        let bytes = ready!(Pin::new(&mut *socket).poll_fill_buf(cx))?;
        let byte_count = bytes.len();
        if byte_count == 0 {
            return Poll::Ready(Err(io::ErrorKind::UnexpectedEof.into()));
        }
        driver.update(|endpoint, now| endpoint.handle_input(stream, bytes, now));
        Pin::new(&mut *socket).consume(byte_count);
        Poll::Ready(Ok(byte_count))
    };
    loop {
        let mut turn_bytes = 0;
        while turn_bytes < TURN_BYTES {
            turn_bytes += poll_fn(&read_once).await?;
        }
        yield_now().await;
    }
}

async fn write(
    driver: &LinkDriver,
    stream: StreamId,
    socket: &RefCell<Stream>,
    has_output: &Notify,
) -> io::Result<Never> {
    let mut batch_bytes = MIN_BATCH_BYTES;
    let mut turn_bytes = 0;
    limit_unsent(&socket.borrow(), batch_bytes)?;
    loop {
        let buffers = driver
            .endpoint
            .borrow_mut()
            .poll_transmit(stream, batch_bytes);
        if buffers.is_empty() {
            has_output.notified().await;
            continue;
        }
        let byte_count: usize = buffers.iter().map(Bytes::len).sum();
        let started = Instant::now();
        write_all(socket, &buffers).await?;
        let elapsed = started.elapsed();

        let next_batch_bytes = if elapsed > SLOW_WRITE {
            MIN_BATCH_BYTES.max(batch_bytes / 2)
        } else if elapsed < FAST_WRITE && byte_count == batch_bytes {
            MAX_BATCH_BYTES.min(batch_bytes * 2)
        } else {
            batch_bytes
        };
        if next_batch_bytes != batch_bytes {
            batch_bytes = next_batch_bytes;
            limit_unsent(&socket.borrow(), batch_bytes)?;
        }
        turn_bytes += byte_count;
        if turn_bytes >= TURN_BYTES {
            turn_bytes = 0;
            yield_now().await;
        }
    }
}

/// Returns once the kernel has taken all of `buffers`.
async fn write_all(socket: &RefCell<Stream>, buffers: &[Bytes]) -> io::Result<()> {
    let mut slices: Vec<IoSlice> = buffers.iter().map(|buffer| IoSlice::new(buffer)).collect();
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        let write = poll_fn(|cx| Pin::new(&mut *socket.borrow_mut()).poll_write_vectored(cx, rest));
        match write.await? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            byte_count => IoSlice::advance_slices(&mut rest, byte_count),
        }
    }
    poll_fn(|cx| Pin::new(&mut *socket.borrow_mut()).poll_flush(cx)).await
}

/// Bytes that are in flight do not count, so this does not limit a long, fast path. The kernel asks
/// for more when half of the limit is left, which is one batch.
fn limit_unsent(socket: &Stream, batch_bytes: usize) -> io::Result<()> {
    let tcp = socket.get_ref().0.get_ref();
    SockRef::from(tcp).set_tcp_notsent_lowat(2 * batch_bytes as u32)
}
