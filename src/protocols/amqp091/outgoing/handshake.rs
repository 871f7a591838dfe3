//! Logs in to another broker, and opens a vhost.

use super::{Notice, Outgoing, broken};
use crate::base::{Error, Name};
use crate::client::Answer;
use crate::config::Secret;
use crate::message::{Table, ValueView};
use crate::protocols::amqp091::codec::Method;

/// The largest frame that is taken, unless the server wants a smaller one.
pub(super) const FRAME_MAX: u32 = 1 << 20;
const MIN_FRAME_MAX: u32 = 4096;

pub(crate) struct OutgoingLogin {
    /// `None` to log in with the TLS certificate.
    pub(crate) user_and_password: Option<(String, Secret)>,
    pub(crate) vhost: Name,
    /// What the server's listings call the connection.
    pub(crate) connection_name: String,
    pub(crate) heartbeat_seconds: u16,
}

impl OutgoingLogin {
    fn client_properties(&self) -> Table {
        let capabilities = [
            "authentication_failure_close",
            "basic.nack",
            "connection.blocked",
            "consumer_cancel_notify",
            "exchange_exchange_bindings",
            "publisher_confirms",
        ];
        Table::from([
            ("product", "Lepus".into()),
            ("version", env!("CARGO_PKG_VERSION").into()),
            ("connection_name", self.connection_name.as_str().into()),
            (
                "capabilities",
                Table::from(capabilities.map(|name| (name, true.into()))).into(),
            ),
        ])
    }
}

impl Outgoing {
    pub(super) fn continue_handshake(
        &mut self,
        method: Method,
        notify: &mut impl FnMut(Notice),
    ) -> Result<(), Error> {
        let login = self.login.as_ref().expect("the connection is not open yet");
        match method {
            Method::ConnectionStart {
                server_properties, ..
            } => {
                let cluster_name = server_properties
                    .get("cluster_name")
                    .and_then(ValueView::as_str);
                self.cluster_name = cluster_name.unwrap_or_default().into();
                let (mechanism, response) = match &login.user_and_password {
                    Some((user, password)) => ("PLAIN", format!("\0{user}\0{}", password.expose())),
                    None => ("EXTERNAL", String::new()),
                };
                let client_properties = login.client_properties().encoded();
                let start_ok = Method::ConnectionStartOk {
                    client_properties: client_properties.view(),
                    mechanism,
                    response: response.as_bytes(),
                    locale: "en_US",
                };
                start_ok.write(0, &mut self.output);
            }
            Method::ConnectionTune { frame_max, .. } => {
                if frame_max != 0 {
                    self.frame_max = frame_max.clamp(MIN_FRAME_MAX, FRAME_MAX);
                }
                self.heartbeat.set_timeout(login.heartbeat_seconds);
                let tune_ok = Method::ConnectionTuneOk {
                    channel_max: 1,
                    frame_max: self.frame_max,
                    heartbeat: login.heartbeat_seconds,
                };
                tune_ok.write(0, &mut self.output);
                Method::ConnectionOpen {
                    virtual_host: &login.vhost,
                }
                .write(0, &mut self.output);
            }
            Method::ConnectionOpenOk => {
                self.login = None;
                notify(Notice::Answered(Answer::Done));
            }
            other => {
                return Err(broken(format!(
                    "it has sent {} during the login",
                    other.id()
                )));
            }
        }
        Ok(())
    }
}
