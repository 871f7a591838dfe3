//! The AMQP listeners, and the limits and timeouts of their connections.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::time::Duration;

use super::ListenerFlag;
use super::settings::Settings;
use super::value::{ANY, Limit, Size};

const MIN_FRAME_BYTES: u32 = 4096;
/// Twice RabbitMQ's default. A smaller setting does not lower it.
const HANDSHAKE_FRAME_BYTES: u32 = 16 << 10;
const MAX_HANDSHAKE_FRAME_BYTES: u32 = 1 << 20;
const MAX_FRAME_BYTES: u32 = 128 << 20;
const MAX_MESSAGE_BYTES: u64 = 512 << 20;

#[derive(Clone, Debug)]
pub struct Amqp {
    /// `[::]` stands for every interface, IPv6 and IPv4: see [`Config`](super::Config).
    pub(crate) tcp_listeners: Vec<SocketAddr>,
    pub(crate) tls_listeners: Vec<SocketAddr>,
    pub(crate) backlog: u32,
    pub(crate) nodelay: bool,
    pub(crate) keepalive: bool,
    /// The interval that is proposed to clients, in seconds. 0 proposes no heartbeats.
    pub(crate) heartbeat: u16,
    /// Whether each connection starts with a PROXY header.
    pub(crate) proxy_protocol: bool,
    /// The largest frame before tuning. It bounds the size of a token.
    pub(crate) handshake_frame_max: u32,
    /// Never 0.
    pub(crate) frame_max: u32,
    /// Never 0.
    pub(crate) channel_max: u16,
    pub(crate) max_message_bytes: u64,
    pub(crate) consumer_timeout: Duration,
    pub(crate) handshake_timeout: Duration,
    pub(crate) tls_handshake_timeout: Duration,
    pub(crate) connection_max: Option<u64>,
    pub(crate) channel_max_per_node: Option<u64>,
    pub(crate) consumer_max_per_channel: Option<u64>,
    /// These replace the broker's own of the same name in `connection.start`.
    pub(crate) server_properties: Vec<(String, String)>,
    pub(crate) interceptors: Interceptors,
}

/// What is stamped on each published message. `None` leaves it as it is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Interceptors {
    pub(crate) timestamp: Option<Stamp>,
    pub(crate) routing_node: Option<Stamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stamp {
    Always,
    IfAbsent,
}

impl Interceptors {
    fn read(settings: &mut Settings) -> Self {
        let mut stamp = |name: &str| {
            let key = format!("message_interceptors.incoming.{name}.overwrite");
            let overwrites: bool = settings.optional(&key)?;
            Some(if overwrites {
                Stamp::Always
            } else {
                Stamp::IfAbsent
            })
        };
        Self {
            timestamp: stamp("set_header_timestamp"),
            routing_node: stamp("set_header_routing_node"),
        }
    }
}

impl Amqp {
    pub(super) fn read(settings: &mut Settings, flag: Option<ListenerFlag>) -> Amqp {
        let mut tcp_listeners =
            read_listeners(settings, "listeners.tcp", vec![SocketAddr::new(ANY, 5672)]);
        if let Some(flag) = flag {
            tcp_listeners = flag.address(ANY).into_iter().collect();
            settings.record_list("listeners.tcp", &tcp_listeners);
        }

        // In AMQP, a limit of 0 means no limit.
        let frame_max = match settings.get("frame_max", 131_072) {
            0 => MAX_FRAME_BYTES,
            max => max,
        };
        let channel_max = match settings.get("channel_max", 2047) {
            0 => u16::MAX,
            max => max,
        };
        let max_message_bytes = settings.get("max_message_size", Size(16 << 20)).0;
        settings.require_within(
            "frame_max",
            frame_max.into(),
            MIN_FRAME_BYTES.into()..=MAX_FRAME_BYTES.into(),
        );
        settings.require_within("max_message_size", max_message_bytes, 1..=MAX_MESSAGE_BYTES);

        Amqp {
            interceptors: Interceptors::read(settings),
            tcp_listeners,
            tls_listeners: read_listeners(settings, "listeners.ssl", Vec::new()),
            backlog: settings
                .get("tcp_listen_options.backlog", 4096)
                .min(i32::MAX as u32),
            nodelay: settings.get("tcp_listen_options.nodelay", true),
            keepalive: settings.get("tcp_listen_options.keepalive", false),
            heartbeat: settings.get("heartbeat", 60),
            proxy_protocol: settings.get("proxy_protocol", false),
            handshake_frame_max: settings
                .get("initial_frame_max", HANDSHAKE_FRAME_BYTES)
                .clamp(HANDSHAKE_FRAME_BYTES, MAX_HANDSHAKE_FRAME_BYTES),
            frame_max,
            channel_max,
            max_message_bytes,
            consumer_timeout: settings.duration("consumer_timeout", 1_800_000),
            handshake_timeout: settings.duration("handshake_timeout", 10_000),
            tls_handshake_timeout: settings.duration("ssl_handshake_timeout", 5_000),
            connection_max: read_connection_max(settings),
            channel_max_per_node: settings.limit("channel_max_per_node"),
            consumer_max_per_channel: settings.limit("consumer_max_per_channel"),
            server_properties: read_server_properties(settings),
        }
    }
}

impl Default for Amqp {
    fn default() -> Amqp {
        Amqp::read(&mut Settings::default(), None)
    }
}

fn read_server_properties(settings: &mut Settings) -> Vec<(String, String)> {
    let mut properties = Vec::new();
    for (property, key) in [("product", "product.name"), ("version", "product.version")] {
        if let Some(value) = settings.optional(key) {
            properties.push((property.to_owned(), value));
        }
    }
    properties
}

/// RabbitMQ has a second limit on connections, in its socket library. The lower one applies.
fn read_connection_max(settings: &mut Settings) -> Option<u64> {
    let of_sockets = settings
        .optional("ranch_connection_max")
        .and_then(|Limit(most)| most);
    let of_broker = settings.limit("connection_max");
    of_sockets.into_iter().chain(of_broker).min()
}

/// Leaves out an address that another in the list already covers, since binding both would fail.
fn read_listeners(settings: &mut Settings, key: &str, default: Vec<SocketAddr>) -> Vec<SocketAddr> {
    let mut listeners = settings.list(key, default);
    let wildcard_ports: HashSet<u16> = listeners
        .iter()
        .filter(|address| address.ip() == ANY)
        .map(SocketAddr::port)
        .collect();
    let mut seen = HashSet::new();
    listeners.retain(|address| {
        let covered = address.ip() != ANY && wildcard_ports.contains(&address.port());
        // Port 0 asks for any free port, so such listeners never clash.
        address.port() == 0 || (!covered && seen.insert(*address))
    });
    listeners
}
