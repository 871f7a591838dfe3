//! RabbitMQ's incoming message interceptors, which stamp each published message with the time or
//! the node.

use crate::base::{Error, Timestamp};
use crate::config::{Config, Interceptors, Stamp};
use crate::message::{Message, Properties, Table, Value};

#[derive(Debug)]
pub(super) struct Stamps {
    interceptors: Interceptors,
    node_name: String,
}

impl Stamps {
    pub(super) fn of(config: &Config) -> Option<Self> {
        let interceptors = config.amqp.interceptors;
        let is_any_on = interceptors.timestamp.is_some() || interceptors.routing_node.is_some();
        is_any_on.then(|| Self {
            interceptors,
            node_name: config.node_name.clone(),
        })
    }

    /// The stamped message, which borrows its properties from `scratch`. That must be empty.
    pub(super) fn apply<'a>(
        &self,
        message: Message<'a>,
        now: Timestamp,
        scratch: &'a mut Vec<u8>,
    ) -> Result<Message<'a>, Error> {
        let mut properties = Properties::parse(message.properties)?;
        let mut headers = properties.headers.unwrap_or_default().to_table();
        if let Some(stamp) = self.interceptors.timestamp {
            if stamp == Stamp::Always || properties.timestamp.is_none() {
                properties.timestamp = Some(now.0 / 1000);
            }
            let millis = Value::I64(now.0.cast_signed());
            set_header(&mut headers, "timestamp_in_ms", millis, stamp);
        }
        if let Some(stamp) = self.interceptors.routing_node {
            let name = self.node_name.as_str().into();
            set_header(&mut headers, "x-routed-by", name, stamp);
        }
        properties.encode_with_headers(Some(&headers), scratch);
        Ok(Message {
            properties: scratch,
            ..message
        })
    }
}

fn set_header(headers: &mut Table, name: &str, value: Value, stamp: Stamp) {
    // A consumer may take the last of several headers with one name.
    while stamp == Stamp::Always && headers.get(name).is_some() {
        headers.remove(name);
    }
    if headers.get(name).is_none() {
        headers.insert(name, value);
    }
}
