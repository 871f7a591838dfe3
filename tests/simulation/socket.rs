//! A client's connection to a node: two bounded buffers, and the ways in which it can end.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use lepus::base::Clock;
use lepus::runtime::{AcceptedSocket, Inbox, PeerState, Socket};

use crate::runtime::FakeClock;

#[derive(Debug, Default)]
struct State {
    capacity: usize,
    to_broker: VecDeque<u8>,
    to_client: VecDeque<u8>,
    has_client_closed: bool,
    has_broker_closed: bool,
    /// The node's clock, and what it read when the client's machine fell silent.
    vanished: Option<(Arc<FakeClock>, Duration)>,
    acked_bytes: u64,
    /// The broker has been told `WouldBlock`, and must be woken when that is over.
    is_read_stalled: bool,
    is_write_stalled: bool,
    ready: Option<(u64, Arc<Inbox<u64>>)>,
}

#[derive(Clone, Debug)]
struct Shared(Arc<Mutex<State>>);

pub struct ClientSocket {
    shared: Shared,
}

#[derive(Debug)]
pub struct BrokerSocket(Shared);

/// Each direction holds `capacity` bytes.
pub fn pair(capacity: usize) -> (ClientSocket, BrokerSocket) {
    let shared = Shared(Arc::new(Mutex::new(State {
        capacity,
        ..State::default()
    })));
    (
        ClientSocket {
            shared: shared.clone(),
        },
        BrokerSocket(shared),
    )
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0
            .lock()
            .unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}

impl State {
    fn wake_broker(&self) {
        if let Some((token, ready)) = &self.ready {
            ready.send(*token);
        }
    }
}

impl ClientSocket {
    /// Returns how much the socket took.
    pub fn write(&mut self, bytes: &[u8]) -> usize {
        let state = &mut *self.shared.lock();
        let count = bytes.len().min(state.capacity - state.to_broker.len());
        state.to_broker.extend(&bytes[..count]);
        if count > 0 && std::mem::take(&mut state.is_read_stalled) {
            state.wake_broker();
        }
        count
    }

    /// Appends what has arrived. Returns whether more may come.
    pub fn read(&mut self, out: &mut Vec<u8>) -> bool {
        let state = &mut *self.shared.lock();
        if !state.to_client.is_empty() {
            state.to_client.read_to_end(out).expect("it is memory");
            if std::mem::take(&mut state.is_write_stalled) {
                state.wake_broker();
            }
        }
        !state.has_broker_closed
    }

    pub fn vanish(self, clock: Arc<FakeClock>) {
        let time = clock.steady();
        self.shared.lock().vanished = Some((clock, time));
    }
}

impl Drop for ClientSocket {
    fn drop(&mut self) {
        let state = &mut *self.shared.lock();
        if state.vanished.is_none() {
            state.has_client_closed = true;
            state.wake_broker();
        }
    }
}

impl AcceptedSocket for BrokerSocket {
    fn remote_address(&self) -> io::Result<SocketAddr> {
        Ok((Ipv4Addr::LOCALHOST, 40_000).into())
    }

    fn local_address(&self) -> io::Result<SocketAddr> {
        Ok((Ipv4Addr::LOCALHOST, 5672).into())
    }

    fn register(
        self: Box<Self>,
        token: u64,
        ready: Arc<Inbox<u64>>,
    ) -> io::Result<Box<dyn Socket>> {
        self.0.lock().ready = Some((token, ready));
        Ok(self)
    }
}

impl Socket for BrokerSocket {
    fn is_readable(&mut self) -> bool {
        let state = self.0.lock();
        !state.is_read_stalled || state.has_client_closed
    }

    fn peer_state(&self) -> io::Result<PeerState> {
        let state = self.0.lock();
        let silent_since = state
            .vanished
            .as_ref()
            .map(|(clock, time)| clock.steady() - *time);
        Ok(PeerState {
            has_hung_up: state.has_client_closed,
            unresponsive_for: silent_since.unwrap_or_default(),
            acked_bytes: state.acked_bytes,
        })
    }
}

impl Read for BrokerSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let state = &mut *self.0.lock();
        let count = buffer.len().min(state.to_broker.len());
        state.to_broker.read_exact(&mut buffer[..count])?;
        state.is_read_stalled = count < buffer.len();
        if count == 0 && !state.has_client_closed {
            return Err(ErrorKind::WouldBlock.into());
        }
        Ok(count)
    }
}

impl Write for BrokerSocket {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let state = &mut *self.0.lock();
        if state.has_client_closed {
            return Err(ErrorKind::BrokenPipe.into());
        }
        let count = bytes.len().min(state.capacity - state.to_client.len());
        state.to_client.extend(&bytes[..count]);
        if state.vanished.is_none() {
            state.acked_bytes += count as u64;
        }
        state.is_write_stalled = count < bytes.len();
        if count == 0 {
            return Err(ErrorKind::WouldBlock.into());
        }
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for BrokerSocket {
    fn drop(&mut self) {
        let state = &mut *self.0.lock();
        state.has_broker_closed = true;
        state.ready = None;
    }
}
