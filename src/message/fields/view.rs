//! Field tables read in place. A view is checked once, when it is made; looking into it never fails
//! or allocates.

use std::{fmt, iter};

use super::cursor::{Fault, Reader};
use super::table::{Table, Value};
use crate::base::Error;

/// How deep tables and arrays may nest, the outermost table included. It bounds every recursion
/// over them.
pub(crate) const MAX_TABLE_DEPTH: usize = 64;

/// A well-formed field table in wire form. Two views are equal if their bytes are.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct TableView<'a>(pub(super) &'a [u8]);

impl<'a> TableView<'a> {
    pub const EMPTY: Self = Self(&[]);

    /// Checks a table's entries, without the length that precedes them in a frame. An AMQPLAIN
    /// response has this form.
    pub(crate) fn parse(entries: &'a [u8]) -> Result<Self, Error> {
        Self::validate(entries, MAX_TABLE_DEPTH).map_err(|fault| fault.in_a("field table"))
    }

    pub(super) fn validate(entries: &'a [u8], depth_left: usize) -> Result<Self, Fault> {
        validate(entries, true, depth_left).map(|()| Self(entries))
    }

    /// The entries, as [`parse`](Self::parse) takes them.
    pub(crate) fn as_bytes(self) -> &'a [u8] {
        self.0
    }

    pub(crate) fn is_empty(self) -> bool {
        self.0.is_empty()
    }

    /// The first value of that name.
    #[inline]
    pub fn get(self, name: impl AsRef<[u8]>) -> Option<ValueView<'a>> {
        self.iter()
            .find_map(|(candidate, value)| (candidate == name.as_ref()).then_some(value))
    }

    #[inline]
    pub(crate) fn iter(self) -> impl Iterator<Item = (&'a [u8], ValueView<'a>)> + Clone {
        let mut reader = Reader::new(self.0);
        // The table is well-formed, so reading fails only at its end.
        iter::from_fn(move || {
            let name = reader.shortstr().ok()?;
            let value = ValueView::read(&mut reader).ok()?;
            Some((name, value))
        })
    }

    /// Whether any value, at any depth, has the type `L`. Some clients write it for a 64-bit
    /// integer, and others cannot read it.
    #[inline]
    pub(crate) fn has_capital_l_type(self) -> bool {
        self.0.contains(&b'L') && has_capital_l_type(self.0, true)
    }

    pub(crate) fn to_table(self) -> Table {
        self.iter()
            .map(|(name, value)| (name, value.to_value()))
            .collect()
    }
}

/// A well-formed field array in wire form.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ArrayView<'a>(&'a [u8]);

impl<'a> ArrayView<'a> {
    pub(crate) const EMPTY: Self = Self(&[]);
}

impl<'a> Iterator for ArrayView<'a> {
    type Item = ValueView<'a>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut reader = Reader::new(self.0);
        let value = ValueView::read(&mut reader).ok()?;
        self.0 = reader.rest;
        Some(value)
    }
}

/// The borrowed counterpart of [`Value`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ValueView<'a> {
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
    Decimal { scale: u8, value: u32 },
    String(&'a [u8]),
    Bytes(&'a [u8]),
    Timestamp(u64),
    Array(ArrayView<'a>),
    Table(TableView<'a>),
    Void,
}

impl<'a> ValueView<'a> {
    /// Reads one value, without looking inside a table or an array.
    #[inline(always)]
    fn read(reader: &mut Reader<'a>) -> Result<Self, Fault> {
        Ok(match reader.octet()? {
            b't' => Self::Bool(reader.octet()? != 0),
            b'b' => Self::I8(reader.octet()?.cast_signed()),
            b'B' => Self::U8(reader.octet()?),
            // The specification has `s` for a short string and `l` as unsigned. RabbitMQ and its
            // clients do not.
            b's' => Self::I16(reader.short()?.cast_signed()),
            b'u' => Self::U16(reader.short()?),
            b'I' => Self::I32(reader.long()?.cast_signed()),
            b'i' => Self::U32(reader.long()?),
            b'l' | b'L' => Self::I64(reader.longlong()?.cast_signed()),
            b'f' => Self::F32(f32::from_bits(reader.long()?)),
            b'd' => Self::F64(f64::from_bits(reader.longlong()?)),
            b'D' => Self::Decimal {
                scale: reader.octet()?,
                value: reader.long()?,
            },
            b'S' => Self::String(reader.longstr()?),
            b'x' => Self::Bytes(reader.longstr()?),
            b'T' => Self::Timestamp(reader.longlong()?),
            b'A' => Self::Array(ArrayView(reader.longstr()?)),
            b'F' => Self::Table(TableView(reader.longstr()?)),
            b'V' => Self::Void,
            other => return Err(Fault::UnknownFieldType(other)),
        })
    }

    /// An integer of any width.
    pub(crate) fn as_i64(self) -> Option<i64> {
        match self {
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

    /// A string or a byte array.
    pub(crate) fn as_bytes(self) -> Option<&'a [u8]> {
        if let Self::String(bytes) | Self::Bytes(bytes) = self {
            Some(bytes)
        } else {
            None
        }
    }

    /// A string that is valid UTF-8.
    pub fn as_str(self) -> Option<&'a str> {
        if let Self::String(bytes) = self {
            str::from_utf8(bytes).ok()
        } else {
            None
        }
    }

    pub(crate) fn as_array(self) -> Option<ArrayView<'a>> {
        if let Self::Array(array) = self {
            Some(array)
        } else {
            None
        }
    }

    pub(crate) fn as_table(self) -> Option<TableView<'a>> {
        if let Self::Table(table) = self {
            Some(table)
        } else {
            None
        }
    }

    pub(crate) fn to_value(self) -> Value {
        match self {
            Self::Bool(value) => Value::Bool(value),
            Self::I8(number) => Value::I8(number),
            Self::U8(number) => Value::U8(number),
            Self::I16(number) => Value::I16(number),
            Self::U16(number) => Value::U16(number),
            Self::I32(number) => Value::I32(number),
            Self::U32(number) => Value::U32(number),
            Self::I64(number) => Value::I64(number),
            Self::F32(number) => Value::F32(number),
            Self::F64(number) => Value::F64(number),
            Self::Decimal { scale, value } => Value::Decimal { scale, value },
            Self::String(bytes) => Value::String(bytes.to_vec()),
            Self::Bytes(bytes) => Value::Bytes(bytes.to_vec()),
            Self::Timestamp(seconds) => Value::Timestamp(seconds),
            Self::Array(array) => Value::Array(array.map(Self::to_value).collect()),
            Self::Table(table) => Value::Table(table.to_table()),
            Self::Void => Value::Void,
        }
    }
}

impl fmt::Debug for TableView<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.to_table().fmt(formatter)
    }
}

impl fmt::Debug for ArrayView<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_list().entries(*self).finish()
    }
}

/// Walks the entries of a table, which have names, or of an array, which do not.
fn validate(entries: &[u8], has_names: bool, depth_left: usize) -> Result<(), Fault> {
    let depth_left = depth_left.checked_sub(1).ok_or(Fault::TooDeep)?;
    let mut reader = Reader::new(entries);
    while !reader.rest.is_empty() {
        if has_names {
            reader.shortstr()?;
        }
        match ValueView::read(&mut reader)? {
            ValueView::Table(table) => validate(table.0, true, depth_left)?,
            ValueView::Array(array) => validate(array.0, false, depth_left)?,
            _ => {}
        }
    }
    Ok(())
}

/// Takes well-formed entries, as [`validate`] walks them.
fn has_capital_l_type(entries: &[u8], has_names: bool) -> bool {
    let mut reader = Reader::new(entries);
    while !has_names || reader.shortstr().is_ok() {
        let is_found = reader.rest.first() == Some(&b'L')
            || match ValueView::read(&mut reader) {
                Ok(ValueView::Table(table)) => has_capital_l_type(table.0, true),
                Ok(ValueView::Array(array)) => has_capital_l_type(array.0, false),
                Ok(_) => false,
                Err(_) => break,
            };
        if is_found {
            return true;
        }
    }
    false
}
