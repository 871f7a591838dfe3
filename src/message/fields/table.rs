//! Field tables that own their data, for arguments that are kept and headers that are rewritten.

use std::hash::{Hash, Hasher};
use std::{fmt, mem};

use bytes::BufMut;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::cursor::{MAX_SHORT_STRING_BYTES, Writer};
use super::view::{MAX_TABLE_DEPTH, TableView};
use crate::base::{Error, ErrorKind};

/// Named values in the order they were given. Names are bytes, and may repeat if a peer repeated
/// them.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Table(Vec<(Box<[u8]>, Value)>);

impl Table {
    pub const fn new() -> Self {
        Self(Vec::new())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The first value of that name.
    pub(crate) fn get(&self, name: impl AsRef<[u8]>) -> Option<&Value> {
        self.position(name.as_ref()).map(|index| &self.0[index].1)
    }

    pub(crate) fn get_mut(&mut self, name: impl AsRef<[u8]>) -> Option<&mut Value> {
        self.position(name.as_ref())
            .map(|index| &mut self.0[index].1)
    }

    /// Makes `value` the only one of that name, in the old one's place or else last. This searches
    /// the table, so `collect` a large one instead.
    pub fn insert(&mut self, name: impl AsRef<[u8]>, value: Value) {
        let name = name.as_ref();
        let index = self.position(name).unwrap_or(self.0.len());
        self.remove(name);
        self.0.insert(index, (name.into(), value));
    }

    /// Removes every value of that name, and returns the first.
    pub(crate) fn remove(&mut self, name: impl AsRef<[u8]>) -> Option<Value> {
        let first = mem::replace(self.get_mut(&name)?, Value::Void);
        self.0
            .retain(|(candidate, _)| **candidate != *name.as_ref());
        Some(first)
    }

    pub(crate) fn iter(&self) -> impl ExactSizeIterator<Item = (&[u8], &Value)> + Clone {
        self.0.iter().map(|(name, value)| (&**name, value))
    }

    /// A copy ordered by name, for comparing tables whose order means nothing.
    pub(crate) fn sorted(&self) -> Self {
        let mut entries = self.0.clone();
        entries.sort_by(|(left, _), (right, _)| left.cmp(right));
        Self(entries)
    }

    /// The wire form, whose [`view`](EncodedTable::view) goes into a method or properties.
    pub fn encoded(&self) -> EncodedTable {
        let mut entries = Vec::new();
        self.write_entries(&mut Writer::new(&mut entries));
        EncodedTable(entries)
    }

    /// Holds a table that was not decoded from the wire, such as one made from JSON, to the wire's
    /// limits on names and nesting.
    pub(crate) fn check_limits(&self) -> Result<(), Error> {
        self.check_entries(MAX_TABLE_DEPTH)
            .map_err(|text| Error::new(ErrorKind::PreconditionFailed, text))
    }

    fn check_entries(&self, depth_left: usize) -> Result<(), String> {
        if let Some((name, _)) = self
            .iter()
            .find(|(name, _)| name.len() > MAX_SHORT_STRING_BYTES)
        {
            return Err(format!(
                "a field name of {} bytes is over the limit of {MAX_SHORT_STRING_BYTES}",
                name.len()
            ));
        }
        Value::check_nested(self.iter().map(|(_, value)| value), depth_left)
    }

    fn position(&self, name: &[u8]) -> Option<usize> {
        self.iter().position(|(candidate, _)| candidate == name)
    }

    fn write_entries(&self, writer: &mut Writer) {
        for (name, value) in self.iter() {
            writer.shortstr(name);
            value.write(writer);
        }
    }
}

impl<N: AsRef<[u8]>> FromIterator<(N, Value)> for Table {
    fn from_iter<I: IntoIterator<Item = (N, Value)>>(entries: I) -> Self {
        Self(
            entries
                .into_iter()
                .map(|(name, value)| (name.as_ref().into(), value))
                .collect(),
        )
    }
}

impl<N: AsRef<[u8]>, const COUNT: usize> From<[(N, Value); COUNT]> for Table {
    fn from(entries: [(N, Value); COUNT]) -> Self {
        entries.into_iter().collect()
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter
            .debug_map()
            .entries(
                self.iter()
                    .map(|(name, value)| (String::from_utf8_lossy(name), value)),
            )
            .finish()
    }
}

impl Serialize for Table {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.encoded().0.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Table {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        // What was stored must load again, even if it was built in memory past the limit that peers
        // are held to.
        const STORED_DEPTH: usize = 4 * MAX_TABLE_DEPTH;
        let entries = Vec::<u8>::deserialize(deserializer)?;
        TableView::validate(&entries, STORED_DEPTH)
            .map(TableView::to_table)
            .map_err(de::Error::custom)
    }
}

/// A table's wire form, owned.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct EncodedTable(Vec<u8>);

impl EncodedTable {
    pub fn view(&self) -> TableView<'_> {
        TableView(&self.0)
    }
}

/// One value of a table or an array. Values are equal if type and bits are, so a NaN equals itself
/// and `I8(1)` is not `I32(1)`.
#[derive(Clone, Debug)]
pub enum Value {
    Bool(bool),
    I8(i8),
    U8(u8),
    I16(i16),
    U16(u16),
    I32(i32),
    U32(u32),
    I64(i64),
    F32(f32),
    F64(f64),
    /// `value` divided by ten to the power of `scale`.
    Decimal {
        scale: u8,
        value: u32,
    },
    /// Usually UTF-8, though nothing enforces it.
    String(Vec<u8>),
    Bytes(Vec<u8>),
    /// Seconds since the Unix epoch.
    Timestamp(u64),
    Array(Vec<Value>),
    Table(Table),
    Void,
}

/// What tells two values of one type apart.
#[derive(PartialEq, Hash)]
enum Identity<'a> {
    Bits(u64),
    Bytes(&'a [u8]),
    Array(&'a [Value]),
    Table(&'a Table),
}

impl Value {
    /// An integer of any width.
    pub(crate) fn as_i64(&self) -> Option<i64> {
        match *self {
            Self::I8(number) => Some(number.into()),
            Self::U8(number) => Some(number.into()),
            Self::I16(number) => Some(number.into()),
            Self::U16(number) => Some(number.into()),
            Self::I32(number) => Some(number.into()),
            Self::U32(number) => Some(number.into()),
            Self::I64(number) => Some(number),
            _ => None,
        }
    }

    pub(crate) fn as_bool(&self) -> Option<bool> {
        if let Self::Bool(value) = self {
            Some(*value)
        } else {
            None
        }
    }

    /// A string or a byte array.
    pub(crate) fn as_bytes(&self) -> Option<&[u8]> {
        if let Self::String(bytes) | Self::Bytes(bytes) = self {
            Some(bytes)
        } else {
            None
        }
    }

    /// A string that is valid UTF-8.
    pub(crate) fn as_str(&self) -> Option<&str> {
        if let Self::String(bytes) = self {
            str::from_utf8(bytes).ok()
        } else {
            None
        }
    }

    pub(crate) fn as_array(&self) -> Option<&[Value]> {
        if let Self::Array(values) = self {
            Some(values)
        } else {
            None
        }
    }

    pub(crate) fn as_table(&self) -> Option<&Table> {
        if let Self::Table(table) = self {
            Some(table)
        } else {
            None
        }
    }

    /// The byte that precedes the value on the wire.
    fn type_tag(&self) -> u8 {
        match self {
            Self::Bool(_) => b't',
            Self::I8(_) => b'b',
            Self::U8(_) => b'B',
            Self::I16(_) => b's',
            Self::U16(_) => b'u',
            Self::I32(_) => b'I',
            Self::U32(_) => b'i',
            Self::I64(_) => b'l',
            Self::F32(_) => b'f',
            Self::F64(_) => b'd',
            Self::Decimal { .. } => b'D',
            Self::String(_) => b'S',
            Self::Bytes(_) => b'x',
            Self::Timestamp(_) => b'T',
            Self::Array(_) => b'A',
            Self::Table(_) => b'F',
            Self::Void => b'V',
        }
    }

    fn write(&self, writer: &mut Writer) {
        writer.octet(self.type_tag());
        match self {
            Self::Bool(value) => writer.octet((*value).into()),
            Self::I8(number) => writer.out.put_i8(*number),
            Self::U8(number) => writer.octet(*number),
            Self::I16(number) => writer.out.put_i16(*number),
            Self::U16(number) => writer.short(*number),
            Self::I32(number) => writer.out.put_i32(*number),
            Self::U32(number) => writer.long(*number),
            Self::I64(number) => writer.out.put_i64(*number),
            Self::F32(number) => writer.out.put_f32(*number),
            Self::F64(number) => writer.out.put_f64(*number),
            Self::Decimal { scale, value } => {
                writer.octet(*scale);
                writer.long(*value);
            }
            Self::String(bytes) | Self::Bytes(bytes) => writer.longstr(bytes),
            Self::Timestamp(seconds) => writer.longlong(*seconds),
            Self::Array(values) => writer.sized(|writer| {
                for value in values {
                    value.write(writer);
                }
            }),
            Self::Table(table) => writer.sized(|writer| table.write_entries(writer)),
            Self::Void => {}
        }
    }

    fn check_nested<'a>(
        mut values: impl Iterator<Item = &'a Self>,
        depth_left: usize,
    ) -> Result<(), String> {
        let too_deep = || format!("tables and arrays are nested more than {MAX_TABLE_DEPTH} deep");
        let depth_left = depth_left.checked_sub(1).ok_or_else(too_deep)?;
        values.try_for_each(|value| match value {
            Self::Array(values) => Self::check_nested(values.iter(), depth_left),
            Self::Table(table) => table.check_entries(depth_left),
            _ => Ok(()),
        })
    }

    /// What equality and hashing compare: the type's tag, and the contents.
    fn identity(&self) -> (u8, Identity<'_>) {
        let identity = match self {
            Self::Bool(value) => Identity::Bits((*value).into()),
            Self::F32(number) => Identity::Bits(number.to_bits().into()),
            Self::F64(number) => Identity::Bits(number.to_bits()),
            Self::Decimal { scale, value } => {
                Identity::Bits((u64::from(*scale) << 32) | u64::from(*value))
            }
            Self::Timestamp(seconds) => Identity::Bits(*seconds),
            Self::String(bytes) | Self::Bytes(bytes) => Identity::Bytes(bytes),
            Self::Array(values) => Identity::Array(values),
            Self::Table(table) => Identity::Table(table),
            integer_or_void => {
                Identity::Bits(integer_or_void.as_i64().unwrap_or(0).cast_unsigned())
            }
        };
        (self.type_tag(), identity)
    }
}

impl PartialEq for Value {
    fn eq(&self, other: &Self) -> bool {
        self.identity() == other.identity()
    }
}

impl Eq for Value {}

impl Hash for Value {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.identity().hash(hasher);
    }
}

/// Only the types that every client can read convert implicitly, and a double for numbers that come
/// from JSON.
macro_rules! value_from {
    ($($type:ty => $variant:ident,)*) => {$(
        impl From<$type> for Value {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

value_from! {
    bool => Bool,
    i32 => I32,
    i64 => I64,
    u32 => I64,
    f64 => F64,
    &str => String,
    String => String,
    &[u8] => String,
    Vec<Value> => Array,
    Table => Table,
}
