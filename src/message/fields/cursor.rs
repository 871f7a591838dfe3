//! The primitive field types, named as the specification names them, and a cursor each for reading
//! and writing them. A failure here is a plain `Fault`; its text is made only once it leaves the
//! codec.

use std::fmt::Display;

use bytes::BufMut;
use nom::bytes::take;
use nom::number::complete::{be_u8, be_u16, be_u32, be_u64};
use nom::{IResult, Parser};

use super::input::Input;
use super::view::{MAX_TABLE_DEPTH, TableView};
use crate::base::{Error, ErrorKind};

/// The most that a name, a routing key or a string property can hold.
pub const MAX_SHORT_STRING_BYTES: usize = 255;

/// Why bytes do not decode.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error("it ends in the middle of a field")]
    Truncated,
    #[error("bytes are left over after its last field")]
    TrailingBytes,
    #[error("a name is not valid UTF-8")]
    NotUtf8,
    #[error("a field table has a value of unknown type '{}'", .0.escape_ascii())]
    UnknownFieldType(u8),
    #[error("field tables and arrays are nested more than {MAX_TABLE_DEPTH} deep")]
    TooDeep,
    #[error("the flags announce more than the 14 properties that exist")]
    UnknownProperty,
}

impl Fault {
    /// The error for this fault in a `subject`, such as a "content header".
    #[cold]
    pub(crate) fn in_a(self, subject: impl Display) -> Error {
        Error::new(ErrorKind::Malformed, format!("malformed {subject}: {self}"))
    }
}

/// Takes fields off the front of a payload that has arrived whole.
#[derive(Clone, Copy)]
pub(crate) struct Reader<'a> {
    pub(crate) rest: &'a [u8],
    /// Adjacent bit fields share an octet, lowest bit first. No method has more than eight, or two
    /// runs of them.
    bits: Option<u8>,
}

impl<'a> Reader<'a> {
    #[inline]
    pub(crate) fn new(input: &'a [u8]) -> Self {
        Self {
            rest: input,
            bits: None,
        }
    }

    /// The parsers of numbers and slices fail in one way only.
    #[inline(always)]
    fn run<T>(
        &mut self,
        parser: impl FnOnce(Input<'a>) -> IResult<Input<'a>, T, ()>,
    ) -> Result<T, Fault> {
        let (Input(rest), value) = parser(Input(self.rest)).map_err(|_| Fault::Truncated)?;
        self.rest = rest;
        Ok(value)
    }

    #[inline(always)]
    fn slice(&mut self, count: usize) -> Result<&'a [u8], Fault> {
        self.run(|input| take(count).parse_complete(input))
            .map(|Input(taken)| taken)
    }

    #[inline(always)]
    pub(crate) fn bit(&mut self) -> Result<bool, Fault> {
        let bits = match self.bits {
            Some(bits) => bits,
            None => self.octet()?,
        };
        self.bits = Some(bits >> 1);
        Ok(bits & 1 == 1)
    }

    #[inline(always)]
    pub(crate) fn octet(&mut self) -> Result<u8, Fault> {
        self.run(be_u8)
    }

    #[inline(always)]
    pub(crate) fn short(&mut self) -> Result<u16, Fault> {
        self.run(be_u16)
    }

    #[inline(always)]
    pub(crate) fn long(&mut self) -> Result<u32, Fault> {
        self.run(be_u32)
    }

    #[inline(always)]
    pub(crate) fn longlong(&mut self) -> Result<u64, Fault> {
        self.run(be_u64)
    }

    #[inline(always)]
    pub(crate) fn shortstr(&mut self) -> Result<&'a [u8], Fault> {
        let length = self.octet()?;
        self.slice(length as usize)
    }

    #[inline]
    pub(crate) fn longstr(&mut self) -> Result<&'a [u8], Fault> {
        let length = self.long()?;
        self.slice(length as usize)
    }

    /// A short string that must be UTF-8.
    #[inline(always)]
    pub(crate) fn name(&mut self) -> Result<&'a str, Fault> {
        as_text(self.shortstr()?).ok_or(Fault::NotUtf8)
    }

    /// A short string that is only for people to read, such as a reply text. It ends at the first
    /// invalid byte, so a peer that cut it inside a character can still close its connection.
    pub(crate) fn prose(&mut self) -> Result<&'a str, Fault> {
        Ok(self
            .shortstr()?
            .utf8_chunks()
            .next()
            .map_or("", |chunk| chunk.valid()))
    }

    #[inline]
    pub(crate) fn table(&mut self) -> Result<TableView<'a>, Fault> {
        TableView::validate(self.longstr()?, MAX_TABLE_DEPTH)
    }

    /// Checks that nothing is left to read.
    #[inline]
    pub(crate) fn end(self) -> Result<(), Fault> {
        if self.rest.is_empty() {
            Ok(())
        } else {
            Err(Fault::TrailingBytes)
        }
    }
}

/// Appends fields to a buffer. It mirrors [`Reader`], and cannot fail.
pub(crate) struct Writer<'a> {
    pub(crate) out: &'a mut Vec<u8>,
    /// How many bit fields have been written into the last octet.
    bit_count: u8,
}

impl<'a> Writer<'a> {
    #[inline]
    pub(crate) fn new(out: &'a mut Vec<u8>) -> Self {
        Self { out, bit_count: 0 }
    }

    #[inline(always)]
    pub(crate) fn bit(&mut self, value: bool) {
        match self.out.last_mut() {
            Some(bits) if self.bit_count > 0 => *bits |= u8::from(value) << self.bit_count,
            _ => self.out.put_u8(value.into()),
        }
        self.bit_count += 1;
    }

    #[inline]
    pub(crate) fn octet(&mut self, value: u8) {
        self.out.put_u8(value);
    }

    #[inline]
    pub(crate) fn short(&mut self, value: u16) {
        self.out.put_u16(value);
    }

    #[inline]
    pub(crate) fn long(&mut self, value: u32) {
        self.out.put_u32(value);
    }

    #[inline]
    pub(crate) fn longlong(&mut self, value: u64) {
        self.out.put_u64(value);
    }

    /// Cuts a value that is too long, since its length would otherwise wrap and corrupt the frame.
    #[inline(always)]
    pub(crate) fn shortstr(&mut self, value: &[u8]) {
        let value = if value.len() > MAX_SHORT_STRING_BYTES {
            cut_short(value)
        } else {
            value
        };
        self.out.put_u8(value.len() as u8);
        if !value.is_empty() {
            self.out.put_slice(value);
        }
    }

    pub(crate) fn longstr(&mut self, value: &[u8]) {
        self.sized(|writer| writer.out.put_slice(value));
    }

    #[inline]
    pub(crate) fn name(&mut self, value: &str) {
        self.shortstr(value.as_bytes());
    }

    pub(crate) fn prose(&mut self, value: &str) {
        self.name(value);
    }

    pub(crate) fn table(&mut self, value: TableView) {
        self.longstr(value.as_bytes());
    }

    /// Writes `content` after its 32-bit length.
    #[inline(always)]
    pub(crate) fn sized(&mut self, content: impl FnOnce(&mut Self)) {
        self.out.put_u32(0);
        let start = self.out.len();
        content(self);
        let length = (self.out.len() - start) as u32;
        self.out[start - 4..start].copy_from_slice(&length.to_be_bytes());
    }
}

/// `str::from_utf8`, made quick for names. Nearly all are ASCII, and only that check is inlined.
#[inline(always)]
pub(crate) fn as_text(bytes: &[u8]) -> Option<&str> {
    if bytes.is_ascii() {
        // SAFETY: ASCII is valid UTF-8.
        return Some(unsafe { str::from_utf8_unchecked(bytes) });
    }
    str::from_utf8(bytes).ok()
}

/// The longest prefix that fits a short string. Valid UTF-8 is cut between characters.
#[cold]
fn cut_short(value: &[u8]) -> &[u8] {
    let end = match str::from_utf8(value) {
        Ok(text) => text.floor_char_boundary(MAX_SHORT_STRING_BYTES),
        Err(_) => MAX_SHORT_STRING_BYTES,
    };
    &value[..end]
}
