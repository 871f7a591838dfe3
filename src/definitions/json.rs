//! Reads the JSON that people and tools send, with errors that name the field, and converts field tables both ways.

use std::borrow::Cow;

use serde_json::{Map, Value};

use super::{Error, Result};
use crate::message::{self, Table};

/// The text of a body or file. A byte order mark decides the encoding, which is otherwise UTF-8.
pub(crate) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    match encoding_rs::UTF_8.decode(bytes) {
        (text, _, false) => Ok(text),
        (text, ..) => {
            let line = text
                .lines()
                .position(|line| line.contains(char::REPLACEMENT_CHARACTER))
                .unwrap_or(0)
                + 1;
            Err(Error::new(format!(
                "line {line} is not valid UTF-8; save the text as UTF-8"
            )))
        }
    }
}

pub(crate) fn not_json(why: serde_json::Error) -> Error {
    Error::new(format!("not valid JSON: {why}"))
}

/// A JSON object. A field that is null counts as absent.
#[derive(Clone, Debug, Default)]
pub(crate) struct Object(pub Map<String, Value>);

impl Object {
    /// No bytes at all are an empty object.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        match decode(bytes)?.trim() {
            "" => Ok(Self::default()),
            text => Self::new(serde_json::from_str(text).map_err(not_json)?),
        }
    }

    /// RabbitMQ writes an empty object as `[]` in places.
    pub(crate) fn new(value: Value) -> Result<Self> {
        match value {
            Value::Object(fields) => Ok(Self(fields)),
            Value::Array(items) if items.is_empty() => Ok(Self::default()),
            other => Err(Error::new(format!(
                "expected a JSON object, not {}",
                shown(&other)
            ))),
        }
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name).filter(|value| !value.is_null())
    }

    pub(crate) fn text(&self, name: &str) -> Result<Option<&str>> {
        self.read(name, "a string", Value::as_str)
    }

    pub(crate) fn required_text(&self, name: &str) -> Result<&str> {
        self.text(name)?.ok_or_else(|| missing(name))
    }

    /// A string that is one of a few words, in lower case and without the spaces around it. A blank one is absent.
    pub(crate) fn word(&self, name: &str) -> Result<Option<String>> {
        Ok(self
            .text(name)?
            .map(|word| word.trim().to_ascii_lowercase())
            .filter(|word| !word.is_empty()))
    }

    pub(crate) fn flag(&self, name: &str) -> Result<Option<bool>> {
        self.read(name, "true or false", |value| {
            value.as_bool().or_else(|| parse_flag(value.as_str()?))
        })
    }

    pub(crate) fn integer<T: TryFrom<i64>>(&self, name: &str) -> Result<Option<T>> {
        let number = self.read(name, "an integer", |value| {
            whole(value).or_else(|| value.as_str()?.trim().parse().ok())
        })?;
        let fit = |number: i64| {
            number
                .try_into()
                .map_err(|_| Error::new(format!("'{name}' cannot be {number}")))
        };
        number.map(fit).transpose()
    }

    pub(crate) fn object(&self, name: &str) -> Result<Self> {
        self.get(name).map_or(Ok(Self::default()), |value| {
            Self::new(value.clone()).map_err(|error| error.within(name))
        })
    }

    /// A list of strings, or one string with commas.
    pub(crate) fn list(&self, name: &str) -> Result<Option<Vec<String>>> {
        self.read(name, "a list of strings", |value| {
            let items: Vec<_> = match value {
                Value::String(text) => text.split(',').collect(),
                _ => value
                    .as_array()?
                    .iter()
                    .map(Value::as_str)
                    .collect::<Option<_>>()?,
            };
            Some(
                items
                    .into_iter()
                    .map(str::trim)
                    .filter(|item| !item.is_empty())
                    .map(String::from)
                    .collect(),
            )
        })
    }

    /// Empty if it is absent.
    pub(crate) fn table(&self, name: &str) -> Result<Table> {
        self.object(name)?.to_checked_table(name)
    }

    /// A table of queue arguments or policy keys, in which `60000.0` can only mean the integer.
    pub(crate) fn settings(&self, name: &str) -> Result<Table> {
        let mut fields = self.object(name)?;
        for value in fields.0.values_mut() {
            if let Some(number) = whole(value).filter(|_| value.is_f64()) {
                *value = number.into();
            }
        }
        fields.to_checked_table(name)
    }

    fn to_checked_table(&self, name: &str) -> Result<Table> {
        let table = to_table(&self.0);
        table
            .check_limits()
            .map_err(|error| Error::new(error.text).within(name))?;
        Ok(table)
    }

    fn read<'a, T>(
        &'a self,
        name: &str,
        expected: &str,
        read: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.get(name) else {
            return Ok(None);
        };
        let found = || {
            if name.contains("password") {
                "another type".into()
            } else {
                shown(value)
            }
        };
        read(value)
            .map(Some)
            .ok_or_else(|| Error::new(format!("'{name}' must be {expected}, not {}", found())))
    }
}

pub(crate) fn missing(name: &str) -> Error {
    Error::new(format!("'{name}' is missing"))
}

pub(crate) fn parse_flag(text: &str) -> Option<bool> {
    text.trim().to_ascii_lowercase().parse().ok()
}

fn whole(value: &Value) -> Option<i64> {
    value.as_i64().or_else(|| {
        value
            .as_f64()
            .filter(|&number| number as i64 as f64 == number)
            .map(|number| number as i64)
    })
}

fn shown(value: &Value) -> String {
    match value {
        Value::Array(_) => "a list".into(),
        Value::Object(_) => "an object".into(),
        Value::String(text) => format!("\"{text:.60}\""),
        scalar => scalar.to_string(),
    }
}

fn to_table(fields: &Map<String, Value>) -> Table {
    fields
        .iter()
        .map(|(name, value)| (name, to_field(value)))
        .collect()
}

fn to_field(value: &Value) -> message::Value {
    match value {
        Value::Null => message::Value::Void,
        Value::Bool(truth) => message::Value::Bool(*truth),
        Value::Number(number) => number.as_i64().map_or_else(
            || message::Value::F64(number.as_f64().unwrap_or_default()),
            message::Value::I64,
        ),
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => message::Value::Array(items.iter().map(to_field).collect()),
        Value::Object(fields) => message::Value::Table(to_table(fields)),
    }
}

pub(crate) fn from_table(table: &Table) -> Value {
    Value::Object(
        table
            .iter()
            .map(|(name, value)| (String::from_utf8_lossy(name).into(), from_field(value)))
            .collect(),
    )
}

pub(crate) fn from_field(value: &message::Value) -> Value {
    match value {
        message::Value::Bool(truth) => (*truth).into(),
        message::Value::F32(number) => (*number).into(),
        message::Value::F64(number) => (*number).into(),
        message::Value::Decimal { scale, value } => {
            (f64::from(*value) / 10f64.powi((*scale).into())).into()
        }
        message::Value::String(bytes) | message::Value::Bytes(bytes) => {
            String::from_utf8_lossy(bytes).into()
        }
        message::Value::Timestamp(seconds) => (*seconds).into(),
        message::Value::Array(items) => items.iter().map(from_field).collect(),
        message::Value::Table(table) => from_table(table),
        other => other.as_i64().into(),
    }
}

/// The items of a JSON list, with commas between them.
pub(crate) fn joined(items: impl Iterator<Item = Value>) -> impl Iterator<Item = Vec<u8>> {
    items.enumerate().map(|(index, item)| {
        let mut piece = if index == 0 { Vec::new() } else { vec![b','] };
        serde_json::to_writer(&mut piece, &item).expect("a JSON value can be written to memory");
        piece
    })
}
