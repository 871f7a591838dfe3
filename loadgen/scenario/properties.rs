//! The properties and headers that a user gives to every message.

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use lepus::message::{MAX_SHORT_STRING_BYTES, Properties, Table, Value};
use serde::Serialize;

/// Keys and values as they were given. A key that is not PerfTest's name for a property is a
/// header.
#[derive(Clone, Debug, Default, Serialize)]
pub struct MessageProperties(Vec<(String, String)>);

impl MessageProperties {
    pub fn new(pairs: Vec<(String, String)>) -> Result<Self> {
        let properties = Self(pairs);
        properties.parse()?;
        Ok(properties)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        let pair = self.0.iter().rfind(|(name, _)| name == key);
        pair.map(|(_, text)| text.as_str())
    }

    /// These properties and one more header.
    pub fn with_header(&self, name: &str, text: &str) -> Self {
        let mut pairs = self.0.clone();
        pairs.push((name.into(), text.into()));
        Self(pairs)
    }

    /// The wire form. The load's own delivery mode and priority take the place of the user's.
    pub fn encode(&self, is_persistent: bool, priority: Option<u8>) -> Vec<u8> {
        let (mut properties, headers) = self.parse().expect("`new` has checked them");
        if is_persistent {
            properties.delivery_mode = Some(2);
        }
        properties.priority = priority.or(properties.priority);
        let mut bytes = Vec::new();
        properties.encode_with_headers((!headers.is_empty()).then_some(&headers), &mut bytes);
        bytes
    }

    fn parse(&self) -> Result<(Properties<'_>, Table)> {
        let mut properties = Properties::default();
        let mut headers = Table::new();
        for (key, text) in &self.0 {
            let short_string = match key.as_str() {
                "contentType" => &mut properties.content_type,
                "contentEncoding" => &mut properties.content_encoding,
                "correlationId" => &mut properties.correlation_id,
                "replyTo" => &mut properties.reply_to,
                "expiration" => &mut properties.expiration,
                "messageId" => &mut properties.message_id,
                "type" => &mut properties.kind,
                "userId" => &mut properties.user_id,
                "appId" => &mut properties.app_id,
                "clusterId" => &mut properties.cluster_id,
                "deliveryMode" => {
                    let mode = text.parse().ok().filter(|mode| matches!(mode, 1 | 2));
                    properties.delivery_mode = Some(mode.context("deliveryMode is 1 or 2")?);
                    continue;
                }
                "priority" => {
                    let priority = text.parse().ok();
                    properties.priority = Some(priority.context("a priority is from 0 to 255")?);
                    continue;
                }
                "timestamp" => {
                    let time = text.parse::<Timestamp>().ok();
                    let seconds = time.and_then(|time| time.as_second().try_into().ok());
                    properties.timestamp =
                        Some(seconds.context("a timestamp is like 2007-12-03T10:15:30+01:00")?);
                    continue;
                }
                _ => {
                    headers.insert(key, value_of(text));
                    continue;
                }
            };
            ensure!(
                text.len() <= MAX_SHORT_STRING_BYTES,
                "{key} is at most {MAX_SHORT_STRING_BYTES} bytes"
            );
            *short_string = Some(text.as_bytes());
        }
        Ok((properties, headers))
    }
}

/// Arguments from the command line, as a table.
pub fn table_of(pairs: &[(String, String)]) -> Table {
    let mut table = Table::new();
    for (key, text) in pairs {
        table.insert(key, value_of(text));
    }
    table
}

/// A whole number or a boolean if the text reads as one, and otherwise a string.
fn value_of(text: &str) -> Value {
    let number = text.parse().map(Value::I64);
    number
        .or_else(|_| text.parse().map(Value::Bool))
        .unwrap_or_else(|_| text.into())
}
