//! From the protocol header to `connection.open`: login, tuning and the choice of a vhost.
//!
//! Until it is over, a client can make the broker hold no more than one small frame.

use std::mem;
use std::ops::RangeInclusive;

use super::codec::{AmqpError, FrameKind, Method, MethodId, PROTOCOL_HEADER, ReplyCode};
use super::method_error::{MethodError, parse_method, take_frame};
use super::output::Output;
use crate::auth::{Principal, Reply};
use crate::base::{ConnectionId, Error};
use crate::client::{
    Login, LoginProgress, Peer, PendingLogin, RABBITMQ_VERSION, ShardContext, Tuning,
};
use crate::config::{Amqp, Auth, Mechanism};
use crate::message::{Table, Value};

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
    /// The backends, to decide the login.
    Login(PendingLogin, StartOk),
    TuneOk(LoggedIn),
    Open(LoggedIn, Tuning),
    /// A backend, to say whether the user may open the vhost.
    VhostVerdict(OpenRequest),
}

/// What is kept of `connection.start-ok`.
#[derive(Debug)]
pub(super) struct StartOk {
    mechanism: Mechanism,
    client_properties: Table,
}

/// The connection that a handshake is for.
pub(super) struct HandshakeContext<'a> {
    pub(super) id: ConnectionId,
    pub(super) peer: &'a Peer,
    pub(super) output: &'a mut Output,
    pub(super) shard: &'a mut ShardContext,
}

#[derive(Debug)]
pub(super) struct LoggedIn {
    principal: Principal,
    start_ok: StartOk,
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

/// No method may be called again once one has returned a request or an error.
impl Handshake {
    /// Whether it takes no input until [`handle_auth_reply`](Self::handle_auth_reply).
    pub(super) fn awaits_backends(&self) -> bool {
        matches!(self, Self::Login(..) | Self::VhostVerdict(_))
    }

    /// Reads what it can of `input`.
    pub(super) fn handle_input(
        &mut self,
        input: &mut &[u8],
        context: &mut HandshakeContext,
    ) -> Result<Option<OpenRequest>, HandshakeError> {
        if let Self::Header = self {
            let Some((header, rest)) = input.split_first_chunk() else {
                return Ok(None);
            };
            *input = rest;
            check_header(header, context.output)?;
            write_start(context.peer, context.output, context.shard);
            *self = Self::StartOk;
        }
        let frame_max = context.shard.server.amqp.handshake_frame_max;
        while !self.awaits_backends()
            && let Some(frame) = take_frame(input, frame_max)?
        {
            match (frame.kind, frame.channel) {
                (FrameKind::Heartbeat, 0) => {}
                (FrameKind::Method, 0) => {
                    let method = parse_method(frame.payload)?;
                    if let Some(request) = self.handle_method(method, context)? {
                        return Ok(Some(request));
                    }
                }
                _ => {
                    let text = "the connection is not open yet";
                    let error = AmqpError::new(ReplyCode::UnexpectedFrame, text);
                    // Bunny may publish while it reconnects, and would take a close at this point
                    // for a wrong password.
                    return Err(match self {
                        Self::StartOk => HandshakeError::Drop(error),
                        _ => error.into(),
                    });
                }
            }
        }
        Ok(None)
    }

    pub(super) fn handle_auth_reply(
        &mut self,
        reply: Reply,
        context: &mut HandshakeContext,
    ) -> Result<Option<OpenRequest>, HandshakeError> {
        match (mem::replace(self, Self::Header), reply) {
            (Self::Login(login, start_ok), Reply::Login(result)) => {
                let result = result.map(|principal| *principal);
                let result = login.finish(result, context.peer, context.shard);
                *self = Self::after_login(result, start_ok, context)?;
                Ok(None)
            }
            (Self::VhostVerdict(mut request), Reply::Verdict(is_allowed)) => {
                let vhost = request.login.vhost.clone();
                request.principal.record_vhost_verdict(vhost, is_allowed);
                Ok(Some(request))
            }
            _ => unreachable!("a handshake has one request under way, and waits for its reply"),
        }
    }

    fn handle_method(
        &mut self,
        method: Method,
        context: &mut HandshakeContext,
    ) -> Result<Option<OpenRequest>, HandshakeError> {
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
                let mechanism = find_mechanism(mechanism, context)?;
                let start_ok = StartOk {
                    mechanism,
                    client_properties: client_properties.to_table(),
                };
                let HandshakeContext { id, peer, .. } = *context;
                *self = match PendingLogin::start(id, mechanism, response, peer, context.shard) {
                    LoginProgress::Decided(result) => Self::after_login(result, start_ok, context)?,
                    LoginProgress::Pending(login) => Self::Login(login, start_ok),
                };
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
                let limits = &context.shard.server.amqp;
                let tuning = negotiate(requested, limits).map_err(MethodError::of(method.id()))?;
                *self = Self::Open(client, tuning);
                Ok(None)
            }
            (Self::Open(client, tuning), Method::ConnectionOpen { virtual_host }) => {
                let login = Login {
                    user: client.principal.name().clone(),
                    vhost: virtual_host.into(),
                    mechanism: client.start_ok.mechanism,
                    client_properties: client.start_ok.client_properties,
                    tuning,
                };
                let principal = client.principal;
                Ok(self.ask_about_vhost(OpenRequest { principal, login }, context))
            }
            (_, Method::ConnectionClose { .. }) => {
                context.output.method(0, Method::ConnectionCloseOk);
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

    /// Answers a login that has been decided.
    fn after_login(
        result: Result<Principal, Error>,
        start_ok: StartOk,
        context: &mut HandshakeContext,
    ) -> Result<Self, HandshakeError> {
        let principal = result.map_err(|error| {
            if has_capability(&start_ok.client_properties, "authentication_failure_close") {
                HandshakeError::Close(AmqpError::from(error).into())
            } else {
                HandshakeError::Drop(error.into())
            }
        })?;
        let limits = &context.shard.server.amqp;
        let tune = Method::ConnectionTune {
            channel_max: limits.channel_max,
            frame_max: limits.frame_max,
            heartbeat: limits.heartbeat,
        };
        context.output.method(0, tune);
        Ok(Self::TuneOk(LoggedIn {
            principal,
            start_ok,
        }))
    }

    /// Returns the request, unless a backend must first be asked about its vhost.
    fn ask_about_vhost(
        &mut self,
        request: OpenRequest,
        context: &mut HandshakeContext,
    ) -> Option<OpenRequest> {
        let vhost = context.shard.catalog.vhost(&request.login.vhost);
        let Some(inquiry) = vhost.and_then(|vhost| request.principal.vhost_inquiry(&vhost.name))
        else {
            return Some(request);
        };
        context.shard.ask_backends(context.id, inquiry.into());
        *self = Self::VhostVerdict(request);
        None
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

fn find_mechanism(name: &str, context: &HandshakeContext) -> Result<Mechanism, MethodError> {
    let mut offered = offered_mechanisms(&context.shard.server.auth, context.peer);
    offered
        .find(|mechanism| mechanism.name() == name)
        .ok_or_else(|| {
            let text = format!("unknown authentication mechanism '{name}'");
            MethodError::new(
                ReplyCode::CommandInvalid,
                MethodId::CONNECTION_START_OK,
                text,
            )
        })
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
