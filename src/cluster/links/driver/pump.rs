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
use crate::cluster::links::{LinkError, StreamId};

const MIN_BATCH_BYTES: usize = 32 << 10;
const MAX_BATCH_BYTES: usize = 256 << 10;
const PERIOD: Duration = Duration::from_millis(100);
/// A batch is this fraction of what the socket takes in a period. The kernel holds only a few
/// batches, so the room that a larger batch makes there is never mistaken for a faster network.
const BATCHES_PER_PERIOD: usize = 8;
/// After this much in one direction, the thread turns to its other sockets and its timer.
const TURN_BYTES: usize = 512 << 10;

/// Runs until the socket fails, and returns why.
pub(crate) async fn run(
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
    let read_once = |context: &mut Context| -> Poll<io::Result<usize>> {
        let mut socket = socket.borrow_mut();
        // The endpoint copies straight from the buffer that TLS has decrypted into.
        let bytes = ready!(Pin::new(&mut *socket).poll_fill_buf(context))?;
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
    let mut throughput = Throughput::new(Instant::now());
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
        write_all(socket, &buffers).await?;

        throughput.record(byte_count, Instant::now());
        let next_batch_bytes = throughput.batch_bytes();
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

/// What a socket has taken lately.
struct Throughput {
    period_start: Instant,
    this_period_bytes: usize,
    last_period_bytes: usize,
}

impl Throughput {
    fn new(now: Instant) -> Self {
        Self {
            period_start: now,
            this_period_bytes: 0,
            last_period_bytes: 0,
        }
    }

    fn record(&mut self, byte_count: usize, now: Instant) {
        if now - self.period_start >= PERIOD {
            self.period_start = now;
            self.last_period_bytes = std::mem::take(&mut self.this_period_bytes);
        }
        self.this_period_bytes += byte_count;
    }

    /// A power of two, so that it seldom changes.
    fn batch_bytes(&self) -> usize {
        let share = self.this_period_bytes.max(self.last_period_bytes) / BATCHES_PER_PERIOD;
        1 << share.clamp(MIN_BATCH_BYTES, MAX_BATCH_BYTES).ilog2()
    }
}

/// Returns once the kernel has taken all of `buffers`.
async fn write_all(socket: &RefCell<Stream>, buffers: &[Bytes]) -> io::Result<()> {
    let mut slices: Vec<IoSlice> = buffers.iter().map(|buffer| IoSlice::new(buffer)).collect();
    let mut rest = &mut slices[..];
    while !rest.is_empty() {
        let write = poll_fn(|context| {
            Pin::new(&mut *socket.borrow_mut()).poll_write_vectored(context, rest)
        });
        match write.await? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            byte_count => IoSlice::advance_slices(&mut rest, byte_count),
        }
    }
    poll_fn(|context| Pin::new(&mut *socket.borrow_mut()).poll_flush(context)).await
}

/// Bytes that are in flight do not count, so this does not limit a long, fast path. The kernel asks
/// for more when half of the limit is left, which is one batch.
fn limit_unsent(socket: &Stream, batch_bytes: usize) -> io::Result<()> {
    let tcp = socket.get_ref().0.get_ref();
    SockRef::from(tcp).set_tcp_notsent_lowat(2 * batch_bytes as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Writes for a second to a socket that holds two batches and drains at this rate. Returns the
    /// largest batch.
    fn largest_batch(bytes_per_milli: usize) -> usize {
        let start = Instant::now();
        let mut throughput = Throughput::new(start);
        let mut unsent_bytes: usize = 0;
        let mut largest = 0;
        for millis in 0..1000 {
            unsent_bytes = unsent_bytes.saturating_sub(bytes_per_milli);
            while unsent_bytes < 2 * throughput.batch_bytes() {
                let batch_bytes = throughput.batch_bytes();
                largest = largest.max(batch_bytes);
                unsent_bytes += batch_bytes;
                throughput.record(batch_bytes, start + Duration::from_millis(millis));
            }
        }
        largest
    }

    #[test]
    fn batch_stays_small_on_a_slow_network_and_grows_on_a_fast_one() {
        assert_eq!(largest_batch(1250), MIN_BATCH_BYTES);
        assert_eq!(largest_batch(125_000), MAX_BATCH_BYTES);
    }
}
