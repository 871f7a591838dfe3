//! From the protocol header to `connection.open`: login, tuning and the choice of a vhost.
//! Until it is over, a client can make the broker hold no more than one small frame.

use super::codec::{AmqpError, FrameKind, Method, MethodId, PROTOCOL_HEADER, ReplyCode};
use super::method_error::{MethodError, parse_method, take_frame};
use super::output::Output;
use crate::base::Name;
use crate::catalog::{Catalog, User};
use crate::client::{Login, Peer, Server, ShardContext, Tuning, has_capability};
use crate::config::{Auth, Mechanism};
use crate::message::{Table, TableView};

/// The largest frame before tuning. RabbitMQ's is half of it.
const HANDSHAKE_FRAME_MAX: u32 = 16 << 10;
const MIN_FRAME_MAX: u32 = 4096;

/// What the broker waits for next.
#[derive(Debug)]
pub(crate) enum Handshake {
    Header,
    StartOk,
    TuneOk {
        user: Name,
        mechanism: Mechanism,
        client_properties: Table,
    },
    Open(Login),
}

/// Why a handshake ends without a session.
#[derive(Debug)]
pub(crate) enum HandshakeError {
    /// The client is told with `connection.close`.
    Close(MethodError),
    /// The client would not understand that, so only the log is told.
    Drop(AmqpError),
}

impl<F: Into<MethodError>> From<F> for HandshakeError {
    fn from(failure: F) -> Self {
        Self::Close(failure.into())
    }
}

impl Handshake {
    /// Reads what it can of `input`. Returns the login once the client has asked for a vhost.
    pub(crate) fn handle(
        &mut self,
        input: &mut &[u8],
        peer: &Peer,
        out: &mut Output,
        context: &ShardContext,
    ) -> Result<Option<Login>, HandshakeError> {
        if let Self::Header = self {
            let Some((header, rest)) = input.split_first_chunk() else {
                return Ok(None);
            };
            *input = rest;
            greet(header, peer, out, context)?;
            *self = Self::StartOk;
        }
        while let Some(frame) = take_frame(input, HANDSHAKE_FRAME_MAX)? {
            match (frame.kind, frame.channel) {
                (FrameKind::Heartbeat, 0) => {}
                (FrameKind::Method, 0) => {
                    if let Some(login) =
                        self.handle_method(parse_method(frame.payload)?, peer, out, context)?
                    {
                        return Ok(Some(login));
                    }
                }
                _ => {
                    return Err(AmqpError::new(
                        ReplyCode::UnexpectedFrame,
                        "the connection is not open yet",
                    )
                    .into());
                }
            }
        }
        Ok(None)
    }

    fn handle_method(
        &mut self,
        method: Method,
        peer: &Peer,
        out: &mut Output,
        context: &ShardContext,
    ) -> Result<Option<Login>, HandshakeError> {
        let server = &*context.server;
        *self = match (std::mem::replace(self, Self::Header), method) {
            (
                Self::StartOk,
                Method::ConnectionStartOk {
                    client_properties,
                    mechanism,
                    response,
                    ..
                },
            ) => {
                let client_properties = client_properties.to_table();
                let mechanism = offered(&server.auth, peer)
                    .find(|known| known.name() == mechanism)
                    .ok_or_else(|| {
                        let text = format!("unknown authentication mechanism '{mechanism}'");
                        MethodError::new(ReplyCode::CommandInvalid, method.id(), text)
                    })?;
                let user = match log_in(mechanism, response, peer, &server.auth, &context.catalog) {
                    Ok(user) => user,
                    Err(cause) => {
                        return Err(refuse(mechanism, &cause, &client_properties, peer, server));
                    }
                };
                server.churn.logins_accepted.add(1);
                let amqp = &server.amqp;
                let (channel_max, frame_max, heartbeat) =
                    (amqp.channel_max, amqp.frame_max, amqp.heartbeat);
                out.method(
                    0,
                    Method::ConnectionTune {
                        channel_max,
                        frame_max,
                        heartbeat,
                    },
                );
                Self::TuneOk {
                    user,
                    mechanism,
                    client_properties,
                }
            }
            (
                Self::TuneOk {
                    user,
                    mechanism,
                    client_properties,
                },
                Method::ConnectionTuneOk {
                    channel_max,
                    frame_max,
                    heartbeat,
                },
            ) => {
                let asked = Tuning {
                    channel_max,
                    frame_max,
                    heartbeat_seconds: heartbeat,
                };
                let tuning = agree(asked, server).map_err(MethodError::of(method.id()))?;
                Self::Open(Login {
                    user,
                    vhost: Name::default(),
                    mechanism,
                    client_properties,
                    tuning,
                })
            }
            (Self::Open(login), Method::ConnectionOpen { virtual_host }) => {
                return Ok(Some(Login {
                    vhost: virtual_host.into(),
                    ..login
                }));
            }
            (_, Method::ConnectionClose { .. }) => {
                out.method(0, Method::ConnectionCloseOk);
                return Err(HandshakeError::Drop(AmqpError::new(
                    ReplyCode::Success,
                    "the client left during the handshake",
                )));
            }
            _ => {
                let text = format!("{} is out of place in the handshake", method.id());
                return Err(MethodError::new(ReplyCode::CommandInvalid, method.id(), text).into());
            }
        };
        Ok(None)
    }
}

fn greet(
    header: &[u8; 8],
    peer: &Peer,
    out: &mut Output,
    ShardContext {
        server, catalog, ..
    }: &ShardContext,
) -> Result<(), HandshakeError> {
    // Older py-amqp and Qpid clients name 0-9-1 by its predecessor's header.
    if header != PROTOCOL_HEADER && header != b"AMQP\x01\x01\x00\x09" {
        out.raw(PROTOCOL_HEADER);
        let text = format!(
            "the client opened with \"{}\", which is not AMQP 0-9-1",
            header.escape_ascii()
        );
        return Err(HandshakeError::Drop(AmqpError::new(
            ReplyCode::FrameError,
            text,
        )));
    }
    let mechanisms = offered(&server.auth, peer)
        .map(Mechanism::name)
        .collect::<Vec<_>>()
        .join(" ");
    let renamed = catalog.cluster_name().map(|name| {
        let mut properties = server.server_properties.view().to_table();
        properties.insert("cluster_name", name.as_str().into());
        properties.encoded()
    });
    let start = Method::ConnectionStart {
        version_major: 0,
        version_minor: 9,
        server_properties: renamed.as_ref().unwrap_or(&server.server_properties).view(),
        mechanisms: mechanisms.as_bytes(),
        locales: b"en_US",
    };
    out.method(0, start);
    Ok(())
}

fn offered(auth: &Auth, peer: &Peer) -> impl Iterator<Item = Mechanism> {
    let has_certificate = peer
        .tls
        .as_ref()
        .is_some_and(|tls| tls.certificate.is_some());
    auth.mechanisms
        .iter()
        .copied()
        .filter(move |&mechanism| mechanism != Mechanism::External || has_certificate)
}

/// The user that a response proves the client to be, or else a cause that is for the log alone.
fn log_in(
    mechanism: Mechanism,
    response: &[u8],
    peer: &Peer,
    auth: &Auth,
    catalog: &Catalog,
) -> Result<Name, String> {
    let by_password = |name: &[u8], password: &[u8]| {
        let name = String::from_utf8_lossy(name);
        catalog
            .authenticate(&name, password)
            .ok_or_else(|| format!("user '{name}' is unknown or has another password"))
    };
    let user: &User = match mechanism {
        Mechanism::Plain => match response.splitn(3, |&byte| byte == 0).collect::<Vec<_>>()[..] {
            [_, name, password] => by_password(name, password)?,
            _ => return Err("the response is malformed".into()),
        },
        Mechanism::AmqPlain => {
            let fields = TableView::parse(response).map_err(|error| error.text)?;
            let field = |name| {
                fields
                    .get(name)
                    .and_then(|value| value.as_bytes())
                    .ok_or(format!("{name} is missing"))
            };
            by_password(field("LOGIN")?, field("PASSWORD")?)?
        }
        Mechanism::Anonymous => {
            let (name, password) = auth.anonymous.as_ref().ok_or("anonymous logins are off")?;
            by_password(name.as_bytes(), password.expose().as_bytes())?
        }
        Mechanism::External => {
            let certificate = peer.tls.as_ref().and_then(|tls| tls.certificate.as_ref());
            let name =
                certificate.and_then(|certificate| certificate.login_name(auth.certificate_login));
            let name =
                name.ok_or("the certificate lacks the field that ssl_cert_login_from names")?;
            catalog
                .user(&name)
                .ok_or_else(|| format!("the certificate names the unknown user '{name}'"))?
        }
    };
    if !peer.remote.ip().is_loopback()
        && auth.loopback_users.iter().any(|name| **name == *user.name)
    {
        return Err(format!(
            "user '{}' can only connect via localhost (see loopback_users)",
            user.name
        ));
    }
    Ok(user.name.clone())
}

fn refuse(
    mechanism: Mechanism,
    cause: &str,
    client_properties: &Table,
    peer: &Peer,
    server: &Server,
) -> HandshakeError {
    server.churn.logins_refused.add(1);
    tracing::warn!(target: "connection", connection = %peer, "{} login refused: {cause}", mechanism.name());
    let text = format!(
        "Login was refused using authentication mechanism {}. The broker's log has the cause.",
        mechanism.name()
    );
    let failure = MethodError::new(ReplyCode::AccessRefused, MethodId::NONE, text);
    if has_capability(client_properties, "authentication_failure_close") {
        HandshakeError::Close(failure)
    } else {
        HandshakeError::Drop(failure.error)
    }
}

/// A client may lower the broker's limits, and 0 leaves them as they are. Its heartbeat wins.
fn agree(asked: Tuning, server: &Server) -> Result<Tuning, AmqpError> {
    let within = |name: &str, asked: u32, least: u32, most: u32| match asked {
        0 => Ok(most),
        _ if (least..=most).contains(&asked) => Ok(asked),
        _ => Err(AmqpError::new(
            ReplyCode::NotAllowed,
            format!("negotiated {name} = {asked} is not in {least}..{most}"),
        )),
    };
    Ok(Tuning {
        channel_max: within(
            "channel_max",
            asked.channel_max.into(),
            1,
            server.amqp.channel_max.into(),
        )? as u16,
        frame_max: within(
            "frame_max",
            asked.frame_max,
            MIN_FRAME_MAX,
            server.amqp.frame_max,
        )?,
        heartbeat_seconds: asked.heartbeat_seconds,
    })
}
