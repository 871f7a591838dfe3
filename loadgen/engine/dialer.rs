//! Opens one of a load's connections and prepares its channels, at the start and after an outage.

use std::time::Duration;

use anyhow::Result;
use lepus::protocols::amqp091::codec::{Method, MethodId};

use crate::client::{Broker, Connection, ConnectionSettings};
use crate::scenario::Load;

/// It owns all that it needs, so that a thread which reconnects may outlive the run.
pub struct Dialer {
    pub broker: Broker,
    settings: ConnectionSettings,
    /// What to ask on each channel, with the reply to wait for.
    requests: Vec<(Method<'static>, MethodId)>,
}

const SELECT_TX: (Method, MethodId) = (Method::TxSelect, MethodId::TX_SELECT_OK);

impl Dialer {
    pub fn for_publishers(broker: &Broker, load: &Load, index: usize) -> Self {
        let mut dialer = Self::new(broker, "publisher", index, load.publisher_channels);
        if load.confirm_window.is_some() {
            let select = Method::ConfirmSelect { nowait: false };
            dialer.requests.push((select, MethodId::CONFIRM_SELECT_OK));
        }
        dialer
            .requests
            .extend(load.publish_tx_size.map(|_| SELECT_TX));
        dialer
    }

    pub fn for_consumers(broker: &Broker, load: &Load, index: usize) -> Self {
        let mut dialer = Self::new(broker, "consumer", index, load.consumer_channels);
        for (prefetch_count, global) in [(load.prefetch, false), (load.channel_prefetch, true)] {
            if prefetch_count > 0 {
                let qos = Method::BasicQos {
                    prefetch_size: 0,
                    prefetch_count,
                    global,
                };
                dialer.requests.push((qos, MethodId::BASIC_QOS_OK));
            }
        }
        dialer
            .requests
            .extend(load.consume_tx_size.map(|_| SELECT_TX));
        dialer
    }

    fn new(broker: &Broker, role: &str, index: usize, channels: u16) -> Self {
        Self {
            broker: broker.clone(),
            settings: ConnectionSettings {
                name: format!("{role} {}", index + 1),
                channels,
                heartbeat_seconds: broker.heartbeat_seconds,
            },
            requests: Vec::new(),
        }
    }

    pub fn channels(&self) -> u16 {
        self.settings.channels
    }

    /// Blocks. `timeout` is for each step.
    pub fn dial(&self, node: usize, timeout: Duration) -> Result<Connection> {
        let mut connection = Connection::open(&self.broker, node, &self.settings, timeout)?;
        for channel in 1..=self.settings.channels {
            for &(request, reply) in &self.requests {
                connection.call_on(channel, request, reply)?;
            }
        }
        Ok(connection)
    }
}
