//! A message's properties, read in place from the form in which they are stored.

use super::{Fault, Reader, Table, TableView, Writer};
use crate::base::Error;

/// Defines [`Properties`] with its decoder and encoder. Each line gives a property's bit in the
/// flags, its name, its type, and the method of [`Reader`] and [`Writer`] for it.
macro_rules! properties {
    ($($(#[$doc:meta])* $bit:literal $field:ident: $type:ty = $kind:ident,)*) => {
        /// A message's properties, borrowed from their wire form.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct Properties<'a> {
            $($(#[$doc])* pub $field: Option<$type>,)*
        }

        impl<'a> Properties<'a> {
            #[inline(always)]
            fn read(&mut self, mut reader: Reader<'a>) -> Result<(), Fault> {
                let flags = reader.short()?;
                if flags != 0 {
                    $(if flags & (1 << $bit) != 0 {
                        self.$field = Some(reader.$kind()?);
                    })*
                    if flags & !(0 $(| (1 << $bit))*) != 0 {
                        return Err(Fault::UnknownProperty);
                    }
                }
                reader.end()
            }

            /// Takes from `other` the properties that are absent here.
            #[must_use]
            pub(crate) fn or(self, other: Self) -> Self {
                Self {
                    $($field: self.$field.or(other.$field),)*
                }
            }

            /// Appends the flags and the properties.
            pub fn encode(&self, output: &mut Vec<u8>) {
                let mut writer = Writer::new(output);
                writer.short(0 $(| (u16::from(self.$field.is_some()) << $bit))*);
                $(if let Some(value) = self.$field {
                    writer.$kind(value);
                })*
            }
        }
    };
}

properties! {
    15 content_type: &'a [u8] = shortstr,
    14 content_encoding: &'a [u8] = shortstr,
    13 headers: TableView<'a> = table,
    /// 2 for a persistent message.
    12 delivery_mode: u8 = octet,
    11 priority: u8 = octet,
    10 correlation_id: &'a [u8] = shortstr,
    9 reply_to: &'a [u8] = shortstr,
    /// A time to live in milliseconds, in decimal digits.
    8 expiration: &'a [u8] = shortstr,
    7 message_id: &'a [u8] = shortstr,
    /// Seconds since the Unix epoch.
    6 timestamp: u64 = longlong,
    /// The specification calls it `type`.
    5 kind: &'a [u8] = shortstr,
    4 user_id: &'a [u8] = shortstr,
    3 app_id: &'a [u8] = shortstr,
    2 cluster_id: &'a [u8] = shortstr,
}

impl<'a> Properties<'a> {
    /// Decodes a header frame's payload from the flags on, and checks all of the headers.
    #[inline(always)]
    pub fn parse(input: &'a [u8]) -> Result<Self, Error> {
        let mut properties = Self::default();
        properties.fill_from(input)?;
        Ok(properties)
    }

    /// As [`parse`](Self::parse), into default properties. It spares each publish a copy of this
    /// large struct.
    #[inline(always)]
    pub(crate) fn fill_from(&mut self, input: &'a [u8]) -> Result<(), Error> {
        self.read(Reader::new(input))
            .map_err(|fault| fault.in_a("content header"))
    }

    /// Like [`encode`](Self::encode), with `headers` in place of its own.
    pub fn encode_with_headers(&self, headers: Option<&Table>, output: &mut Vec<u8>) {
        let headers = headers.map(Table::encoded);
        Properties {
            headers: headers.as_ref().map(|headers| headers.view()),
            ..*self
        }
        .encode(output);
    }
}
