//! A proxy that makes a sound broker misbehave in a known way.

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread;

use lepus::protocols::amqp091::codec::{ContentHeader, Frame, FrameKind, MethodId};

/// A method from the broker, with its content if it has any.
pub struct Command {
    pub id: MethodId,
    /// How many with this id the connection has had, this one included.
    pub ordinal: usize,
    pub bytes: Vec<u8>,
}

/// Listens, and passes on whatever `tamper` makes of each command from the broker. Each connection
/// gets its own clone.
pub fn start(
    broker: SocketAddr,
    tamper: impl FnMut(Command) -> Vec<u8> + Clone + Send + 'static,
) -> SocketAddr {
    start_following(move || Some(broker), tamper)
}

/// As `start`, but asks where the broker is for each connection. It hangs up if there is none.
pub fn start_following(
    broker: impl Fn() -> Option<SocketAddr> + Send + 'static,
    tamper: impl FnMut(Command) -> Vec<u8> + Clone + Send + 'static,
) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for client in listener.incoming().map(Result::unwrap) {
            let Some(Ok(upstream)) = broker().map(TcpStream::connect) else {
                continue;
            };
            for socket in [&client, &upstream] {
                socket.set_nodelay(true).ok();
            }
            let mut from = client.try_clone().unwrap();
            let mut to = upstream.try_clone().unwrap();
            let tamper = tamper.clone();
            thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both)));
            thread::spawn(move || {
                (
                    relay(&upstream, &client, tamper),
                    client.shutdown(Shutdown::Both),
                )
            });
        }
    });
    address
}

fn relay(
    mut from: &TcpStream,
    mut to: &TcpStream,
    mut tamper: impl FnMut(Command) -> Vec<u8>,
) -> io::Result<()> {
    let mut input = Vec::new();
    let mut chunk = [0; 16 * 1024];
    let mut id = MethodId::default();
    let mut counts = HashMap::new();
    let mut bytes = Vec::new();
    let mut body_left = 0;
    while let count @ 1.. = from.read(&mut chunk)? {
        input.extend_from_slice(&chunk[..count]);
        while let Some((frame, used)) = Frame::parse(&input, 0).unwrap() {
            match frame.kind {
                FrameKind::Method => {
                    id = MethodId::peek(frame.payload).unwrap();
                    body_left = id.has_content().into();
                }
                FrameKind::Header => {
                    body_left = ContentHeader::parse(frame.payload).unwrap().body_bytes
                }
                FrameKind::Body | FrameKind::Heartbeat => body_left -= frame.payload.len() as u64,
            }
            bytes.extend(input.drain(..used));
            if body_left == 0 {
                let ordinal = *counts
                    .entry(id)
                    .and_modify(|count| *count += 1)
                    .or_insert(1);
                to.write_all(&tamper(Command {
                    id,
                    ordinal,
                    bytes: std::mem::take(&mut bytes),
                }))?;
            }
        }
    }
    Ok(())
}
