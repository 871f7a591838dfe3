//! Reads the JSON that people and tools send, with errors that name the field, and converts between
//! JSON and field tables. An error must never quote a password.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

use super::{Error, Result};
use crate::message::{self, Table};

/// The text of a request body or a file. It is UTF-8 unless a byte order mark says otherwise.
pub(crate) fn decode(bytes: &[u8]) -> Result<Cow<'_, str>> {
    let (text, _encoding, has_errors) = encoding_rs::UTF_8.decode(bytes);
    if !has_errors {
        return Ok(text);
    }
    let is_garbled = |line: &str| line.contains(char::REPLACEMENT_CHARACTER);
    let line = text.lines().position(is_garbled).unwrap_or(0) + 1;
    Err(Error::new(format!(
        "line {line} is not valid UTF-8; save the text as UTF-8"
    )))
}

pub(crate) fn not_json(error: serde_json::Error) -> Error {
    Error::new(format!("not valid JSON: {error}"))
}

/// A JSON object, with a typed reader for each kind of field.
///
/// A field that is null counts as absent. A reader returns `Ok(None)` or an empty value for an
/// absent field, and an error for one of the wrong type. Booleans and integers may be given as
/// strings.
#[derive(Clone, Debug, Default)]
pub(crate) struct Object(pub Map<String, Value>);

impl Object {
    /// Blank input is an empty object.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        match decode(bytes)?.trim() {
            "" => Ok(Self::default()),
            text => Self::new(parse_value(text, 2).map_err(not_json)?),
        }
    }

    /// In places RabbitMQ writes an object as a list: an empty one, one of pairs, or one of objects.
    pub(crate) fn new(value: Value) -> Result<Self> {
        match value {
            Value::Object(fields) => Ok(Self(fields)),
            Value::Array(items) if let Some(fields) = fields_of_list(&items) => Ok(Self(fields)),
            other => Err(Error::new(format!(
                "expected a JSON object, not {}",
                describe(&other)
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

    /// A keyword, trimmed and in lower case. A blank one counts as absent.
    pub(crate) fn keyword(&self, name: &str) -> Result<Option<String>> {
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
        let number = self.read(name, "an integer", |value| match value {
            Value::String(text) => text.trim().parse().ok(),
            _ => whole_number(value),
        })?;
        let Some(number) = number else {
            return Ok(None);
        };
        match T::try_from(number) {
            Ok(number) => Ok(Some(number)),
            Err(_) => Err(Error::new(format!("'{name}' cannot be {number}"))),
        }
    }

    /// Empty if the field is absent.
    pub(crate) fn object(&self, name: &str) -> Result<Self> {
        match self.get(name) {
            Some(value) => Self::new(value.clone()).map_err(|error| error.within(name)),
            None => Ok(Self::default()),
        }
    }

    /// A list of strings, or one string with commas. Blank items are left out.
    pub(crate) fn list(&self, name: &str) -> Result<Option<Vec<String>>> {
        self.read(name, "a list of strings", |value| {
            let items: Vec<&str> = match value {
                Value::String(text) => text.split(',').collect(),
                Value::Array(items) => items.iter().map(Value::as_str).collect::<Option<_>>()?,
                _ => return None,
            };
            let trimmed = items.into_iter().map(str::trim);
            let not_blank = trimmed.filter(|item| !item.is_empty());
            Some(not_blank.map(String::from).collect())
        })
    }

    /// A field table, which is empty if the field is absent.
    pub(crate) fn table(&self, name: &str) -> Result<Table> {
        self.object(name)?.to_checked_table(name)
    }

    /// A table of queue arguments or policy keys, in which `60000.0` can only mean the integer.
    pub(crate) fn settings(&self, name: &str) -> Result<Table> {
        let mut fields = self.object(name)?;
        for value in fields.0.values_mut() {
            if value.is_f64()
                && let Some(number) = whole_number(value)
            {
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

    /// Reads a field with `convert`, which returns `None` for a value that is not as `expected`.
    fn read<'a, T>(
        &'a self,
        name: &str,
        expected: &str,
        convert: impl Fn(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let Some(value) = self.get(name) else {
            return Ok(None);
        };
        if let Some(converted) = convert(value) {
            return Ok(Some(converted));
        }
        // A password that was given as a number must not end up in a log.
        let found = if name.contains("password") {
            "another type".into()
        } else {
            describe(value)
        };
        Err(Error::new(format!(
            "'{name}' must be {expected}, not {found}"
        )))
    }
}

fn fields_of_list(items: &[Value]) -> Option<Map<String, Value>> {
    let mut fields = Map::new();
    for item in items {
        match (item, item.as_array().map(Vec::as_slice)) {
            (Value::Object(more), _) => fields.extend(more.clone()),
            (_, Some([Value::String(name), value])) => {
                _ = fields.insert(name.clone(), value.clone())
            }
            _ => return None,
        }
    }
    Some(fields)
}

/// The fields of a JSON object, not yet parsed. As in RabbitMQ, the first of several with one name
/// counts.
pub(super) struct RawFields<'a>(pub(super) BTreeMap<String, &'a RawValue>);

impl<'de> Deserialize<'de> for RawFields<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        serde_with::rust::maps_first_key_wins::deserialize(deserializer).map(Self)
    }
}

/// Takes the first of several fields with one name, in objects down to `depth`.
fn parse_value(text: &str, depth: u8) -> serde_json::Result<Value> {
    if depth == 0 || !text.starts_with('{') {
        return serde_json::from_str(text);
    }
    let RawFields(fields) = serde_json::from_str(text)?;
    let parsed = fields
        .into_iter()
        .map(|(name, raw)| Ok((name, parse_value(raw.get(), depth - 1)?)));
    parsed.collect::<serde_json::Result<_>>().map(Value::Object)
}

pub(crate) fn missing(name: &str) -> Error {
    Error::new(format!("'{name}' is missing"))
}

pub(crate) fn parse_flag(text: &str) -> Option<bool> {
    text.trim().to_ascii_lowercase().parse().ok()
}

/// An integer, or a float such as `5.0` that equals one. One beyond 64 bits counts as the greatest.
fn whole_number(value: &Value) -> Option<i64> {
    if let Some(integer) = value.as_i64() {
        return Some(integer);
    }
    let float = value.as_f64()?;
    (float.fract() == 0.0).then_some(float as i64)
}

/// A short form of a value, for an error.
fn describe(value: &Value) -> String {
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
        Value::Bool(flag) => message::Value::Bool(*flag),
        Value::Number(number) => match number.as_i64() {
            Some(integer) => message::Value::I64(integer),
            None => message::Value::F64(number.as_f64().unwrap_or_default()),
        },
        Value::String(text) => text.as_str().into(),
        Value::Array(items) => message::Value::Array(items.iter().map(to_field).collect()),
        Value::Object(fields) => message::Value::Table(to_table(fields)),
    }
}

/// Bytes that are not UTF-8 are replaced, so the conversion cannot always be undone.
pub(crate) fn from_table(table: &Table) -> Value {
    let mut fields = Map::new();
    for (name, value) in table.iter() {
        fields.insert(String::from_utf8_lossy(name).into(), from_field(value));
    }
    Value::Object(fields)
}

pub(crate) fn from_field(value: &message::Value) -> Value {
    match value {
        message::Value::Bool(flag) => (*flag).into(),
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
        // An integer of any width, or void, which becomes null.
        other => other.as_i64().into(),
    }
}

/// Encodes the items of a JSON list one at a time, with commas between them and no brackets.
pub(crate) fn comma_separated(items: impl Iterator<Item = Value>) -> impl Iterator<Item = Vec<u8>> {
    items.enumerate().map(|(index, item)| {
        let mut piece = if index == 0 { Vec::new() } else { vec![b','] };
        serde_json::to_writer(&mut piece, &item).expect("a JSON value can be written to memory");
        piece
    })
}
