//! From the protocol header to `connection.open`: login, tuning and the choice of a vhost.
//!
//! Until it is over, a client can make the broker hold no more than one small frame.

use std::mem;
use std::ops::RangeInclusive;

use super::codec::{AmqpError, FrameKind, Method, MethodId, PROTOCOL_HEADER, ReplyCode};
use super::method_error::{MethodError, parse_method, take_frame};
use super::output::Output;
use crate::auth::{Credentials, Principal};
use crate::client::{ClientSession, Login, Peer, RABBITMQ_VERSION, ShardContext, Tuning};
use crate::config::{Amqp, Auth, Mechanism};
use crate::message::{Table, Value};

/// The largest frame before tuning. RabbitMQ's is half of it.
const HANDSHAKE_FRAME_MAX: u32 = 16 << 10;
const MIN_FRAME_MAX: u32 = 4096;
/// Older py-amqp and Qpid clients ask for 0-9-1 with the header of its predecessor.
const AMQP_0_9_HEADER: &[u8; 8] = b"AMQP\x01\x01\x00\x09";

/// The extensions to AMQP that the broker announces.
const CAPABILITIES: [&str; 9] = [
    "publisher_confirms",
    "exchange_exchange_bindings",
    "basic.nack",
    "consumer_cancel_notify",
    "connection.blocked",
    "consumer_priorities",
    "authentication_failure_close",
    "per_consumer_qos",
    "direct_reply_to",
];

/// What the broker waits for next.
#[derive(Debug)]
pub(super) enum Handshake {
    Header,
    StartOk,
    TuneOk(LoggedIn),
    Open(LoggedIn, Tuning),
}

/// What `connection.start-ok` has established.
#[derive(Debug)]
pub(super) struct LoggedIn {
    principal: Principal,
    mechanism: Mechanism,
    client_properties: Table,
}

/// The result of a handshake: a client that has logged in, and asks to open a vhost.
#[derive(Debug)]
pub(super) struct OpenRequest {
    pub(super) principal: Principal,
    pub(super) login: Login,
}

/// What the handshake has agreed about the frames that follow it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Negotiated {
    pub(super) frame_max: u32,
    pub(super) channel_max: u16,
    /// Whether the client understands a `basic.cancel` from the broker.
    pub(super) consumer_cancel_notify: bool,
    /// Whether the client understands `connection.blocked`.
    pub(super) blocked_notify: bool,
}

/// Why a handshake has failed.
#[derive(Debug)]
pub(super) enum HandshakeError {
    /// The client is told with `connection.close`.
    Close(MethodError),
    /// The client would not understand that, so only the log is told.
    Drop(AmqpError),
}

impl<E: Into<MethodError>> From<E> for HandshakeError {
    fn from(error: E) -> Self {
        Self::Close(error.into())
    }
}

impl Negotiated {
    pub(super) fn new(login: &Login) -> Self {
        let properties = &login.client_properties;
        Self {
            frame_max: login.tuning.frame_max,
            channel_max: login.tuning.channel_max,
            consumer_cancel_notify: has_capability(properties, "consumer_cancel_notify"),
            blocked_notify: has_capability(properties, "connection.blocked"),
        }
    }
}

impl Handshake {
    /// Reads what it can of `input`. It must not be called again once it has returned a request or
    /// an error.
    pub(super) fn handle(
        &mut self,
        input: &mut &[u8],
        peer: &Peer,
        output: &mut Output,
        context: &ShardContext,
    ) -> Result<Option<OpenRequest>, HandshakeError> {
        if let Self::Header = self {
            let Some((header, rest)) = input.split_first_chunk() else {
                return Ok(None);
            };
            *input = rest;
            check_header(header, output)?;
            write_start(peer, output, context);
            *self = Self::StartOk;
        }
        while let Some(frame) = take_frame(input, HANDSHAKE_FRAME_MAX)? {
            match (frame.kind, frame.channel) {
                (FrameKind::Heartbeat, 0) => {}
                (FrameKind::Method, 0) => {
                    let method = parse_method(frame.payload)?;
                    if let Some(request) = self.handle_method(method, peer, output, context)? {
                        return Ok(Some(request));
                    }
                }
                _ => {
                    let text = "the connection is not open yet";
                    return Err(AmqpError::new(ReplyCode::UnexpectedFrame, text).into());
                }
            }
        }
        Ok(None)
    }

    fn handle_method(
        &mut self,
        method: Method,
        peer: &Peer,
        output: &mut Output,
        context: &ShardContext,
    ) -> Result<Option<OpenRequest>, HandshakeError> {
        let limits = &context.server.amqp;
        match (mem::replace(self, Self::Header), method) {
            (
                Self::StartOk,
                Method::ConnectionStartOk {
                    client_properties,
                    mechanism,
                    response,
                    ..
                },
            ) => {
                let client = log_in(
                    mechanism,
                    response,
                    client_properties.to_table(),
                    peer,
                    context,
                )?;
                let tune = Method::ConnectionTune {
                    channel_max: limits.channel_max,
                    frame_max: limits.frame_max,
                    heartbeat: limits.heartbeat,
                };
                output.method(0, tune);
                *self = Self::TuneOk(client);
                Ok(None)
            }
            (
                Self::TuneOk(client),
                Method::ConnectionTuneOk {
                    channel_max,
                    frame_max,
                    heartbeat,
                },
            ) => {
                let requested = Tuning {
                    channel_max,
                    frame_max,
                    heartbeat_seconds: heartbeat,
                };
                let tuning = negotiate(requested, limits).map_err(MethodError::of(method.id()))?;
                *self = Self::Open(client, tuning);
                Ok(None)
            }
            (Self::Open(client, tuning), Method::ConnectionOpen { virtual_host }) => {
                let login = Login {
                    user: client.principal.name().clone(),
                    vhost: virtual_host.into(),
                    mechanism: client.mechanism,
                    client_properties: client.client_properties,
                    tuning,
                };
                let principal = client.principal;
                Ok(Some(OpenRequest { principal, login }))
            }
            (_, Method::ConnectionClose { .. }) => {
                output.method(0, Method::ConnectionCloseOk);
                let text = "the client left during the handshake";
                Err(HandshakeError::Drop(AmqpError::new(
                    ReplyCode::Success,
                    text,
                )))
            }
            _ => {
                let text = format!("{} is out of place in the handshake", method.id());
                Err(MethodError::new(ReplyCode::CommandInvalid, method.id(), text).into())
            }
        }
    }
}

/// A client that asks for another protocol is sent the header of the one that the broker speaks.
fn check_header(header: &[u8; 8], output: &mut Output) -> Result<(), HandshakeError> {
    if header == PROTOCOL_HEADER || header == AMQP_0_9_HEADER {
        return Ok(());
    }
    output.raw(PROTOCOL_HEADER);
    let text = format!(
        "the client opened with \"{}\", which is not AMQP 0-9-1",
        header.escape_ascii()
    );
    Err(HandshakeError::Drop(AmqpError::new(
        ReplyCode::FrameError,
        text,
    )))
}

fn write_start(peer: &Peer, output: &mut Output, context: &ShardContext) {
    let mechanisms = offered_mechanisms(&context.server.auth, peer)
        .map(Mechanism::name)
        .collect::<Vec<_>>()
        .join(" ");
    let properties = server_properties(context).encoded();
    let start = Method::ConnectionStart {
        version_major: 0,
        version_minor: 9,
        server_properties: properties.view(),
        mechanisms: mechanisms.as_bytes(),
        locales: b"en_US",
    };
    output.method(0, start);
}

/// The product and the version are RabbitMQ's, because clients choose their behaviour by them.
fn server_properties(context: &ShardContext) -> Table {
    let server = &context.server;
    let lepus = concat!("Lepus ", env!("CARGO_PKG_VERSION"));
    let information = format!("{lepus}, compatible with RabbitMQ {RABBITMQ_VERSION}");
    let capabilities = CAPABILITIES
        .into_iter()
        .map(|name| (name, Value::Bool(true)));
    let renamed_cluster = context.catalog.cluster_name();
    let cluster_name = renamed_cluster.as_ref().unwrap_or(&server.cluster_name);
    let mut properties = Table::from([
        ("capabilities", Value::Table(capabilities.collect())),
        ("cluster_name", cluster_name.as_str().into()),
        ("information", information.as_str().into()),
        ("platform", lepus.into()),
        ("product", "RabbitMQ".into()),
        ("version", RABBITMQ_VERSION.into()),
    ]);
    for (name, value) in &server.amqp.server_properties {
        properties.insert(name, value.as_str().into());
    }
    properties
}

/// `EXTERNAL` is offered only to a client that has shown a certificate.
fn offered_mechanisms(auth: &Auth, peer: &Peer) -> impl Iterator<Item = Mechanism> {
    let has_certificate = peer.certificate().is_some();
    auth.mechanisms
        .iter()
        .copied()
        .filter(move |&mechanism| mechanism != Mechanism::External || has_certificate)
}

fn log_in(
    mechanism_name: &str,
    response: &[u8],
    client_properties: Table,
    peer: &Peer,
    context: &ShardContext,
) -> Result<LoggedIn, HandshakeError> {
    let mut offered = offered_mechanisms(&context.server.auth, peer);
    let Some(mechanism) = offered.find(|mechanism| mechanism.name() == mechanism_name) else {
        let text = format!("unknown authentication mechanism '{mechanism_name}'");
        let method = MethodId::CONNECTION_START_OK;
        return Err(MethodError::new(ReplyCode::CommandInvalid, method, text).into());
    };
    let credentials = Credentials::from_sasl(mechanism, response, peer.certificate());
    match ClientSession::log_in(mechanism, credentials, peer, context) {
        Ok(principal) => Ok(LoggedIn {
            principal,
            mechanism,
            client_properties,
        }),
        Err(error) if has_capability(&client_properties, "authentication_failure_close") => {
            Err(HandshakeError::Close(AmqpError::from(error).into()))
        }
        Err(error) => Err(HandshakeError::Drop(error.into())),
    }
}

/// A client may lower the broker's limits, and 0 leaves them as they are. Its heartbeat wins.
fn negotiate(requested: Tuning, limits: &Amqp) -> Result<Tuning, AmqpError> {
    let channel_max = negotiate_limit(
        "channel_max",
        requested.channel_max.into(),
        1..=limits.channel_max.into(),
    )?;
    let frame_max = negotiate_limit(
        "frame_max",
        requested.frame_max,
        MIN_FRAME_MAX..=limits.frame_max,
    )?;
    Ok(Tuning {
        channel_max: channel_max as u16,
        frame_max,
        heartbeat_seconds: requested.heartbeat_seconds,
    })
}

fn negotiate_limit(
    name: &str,
    requested: u32,
    allowed: RangeInclusive<u32>,
) -> Result<u32, AmqpError> {
    if requested == 0 {
        return Ok(*allowed.end());
    }
    if !allowed.contains(&requested) {
        let (least, most) = allowed.into_inner();
        let text = format!("negotiated {name} = {requested} is not in {least}..{most}");
        return Err(AmqpError::new(ReplyCode::NotAllowed, text));
    }
    Ok(requested)
}

/// Whether a client says that it understands an extension.
fn has_capability(client_properties: &Table, name: &str) -> bool {
    let capabilities = client_properties
        .get("capabilities")
        .and_then(Value::as_table);
    let capability = capabilities.and_then(|capabilities| capabilities.get(name));
    capability.and_then(|value| value.as_bool()) == Some(true)
}
