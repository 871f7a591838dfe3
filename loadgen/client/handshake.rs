//! The start of a connection: the greeting, the login and the vhost.

use anyhow::{Context, Result, ensure};
use lepus::message::{Table, TableView, Value};
use lepus::protocols::amqp091::codec::{Method, MethodId};

use super::connection::FRAME_MAX;
use super::{Address, Connection, ConnectionSettings};

impl Connection {
    pub(super) fn shake_hands(
        &mut self,
        address: &Address,
        settings: &ConnectionSettings,
    ) -> Result<()> {
        self.server = self
            .wait_for(|reply| match reply {
                Method::ConnectionStart {
                    server_properties, ..
                } => Some(describe(server_properties)),
                _ => None,
            })
            .with_context(|| {
                format!(
                    "{} did not greet in AMQP 0-9-1 (is it the right port and scheme?)",
                    address.host_and_port
                )
            })?;
        let channel_max = self.log_in(address, settings).with_context(|| {
            format!(
                "{} refused the login of '{}'",
                address.host_and_port, address.user
            )
        })?;
        ensure!(
            channel_max == 0 || settings.channels <= channel_max,
            "{} allows only {channel_max} channels on a connection",
            address.host_and_port
        );
        Method::ConnectionOpen {
            virtual_host: &address.vhost,
        }
        .write(0, &mut self.out);
        self.expect(MethodId::CONNECTION_OPEN_OK).with_context(|| {
            format!(
                "{} refused to open the vhost '{}'",
                address.host_and_port, address.vhost
            )
        })?;
        Ok(())
    }

    /// Returns the most channels that the broker allows, or 0 for no limit.
    fn log_in(&mut self, address: &Address, settings: &ConnectionSettings) -> Result<u16> {
        let capabilities = [
            "authentication_failure_close",
            "basic.nack",
            "connection.blocked",
            "consumer_cancel_notify",
        ];
        let properties = Table::from([
            ("product", "lepus-loadgen".into()),
            ("version", env!("CARGO_PKG_VERSION").into()),
            (
                "connection_name",
                format!("lepus-loadgen {}", settings.name).into(),
            ),
            (
                "capabilities",
                Value::Table(
                    capabilities
                        .into_iter()
                        .map(|name| (name, true.into()))
                        .collect(),
                ),
            ),
        ]);
        Method::ConnectionStartOk {
            client_properties: properties.encoded().view(),
            mechanism: "PLAIN",
            response: format!("\0{}\0{}", address.user, address.password).as_bytes(),
            locale: "en_US",
        }
        .write(0, &mut self.out);
        let (channel_max, offered) = self.wait_for(|reply| match reply {
            Method::ConnectionTune {
                channel_max,
                frame_max,
                ..
            } => Some((channel_max, frame_max)),
            _ => None,
        })?;
        self.frame_max = if offered == 0 {
            FRAME_MAX
        } else {
            offered.min(FRAME_MAX)
        };
        Method::ConnectionTuneOk {
            channel_max: settings.channels,
            frame_max: self.frame_max,
            heartbeat: settings.heartbeat_seconds,
        }
        .write(0, &mut self.out);
        Ok(channel_max)
    }
}

/// Lepus gives RabbitMQ as its product, for the sake of clients, and its own name and version as
/// the platform.
fn describe(properties: TableView) -> String {
    let text = |name| {
        properties
            .get(name)
            .and_then(|value| value.as_str())
            .unwrap_or("?")
    };
    let platform = text("platform");
    let server = if platform.starts_with("Lepus ") {
        platform.to_owned()
    } else {
        format!("{} {} on {platform}", text("product"), text("version"))
    };
    server.replace(char::is_control, " ")
}
