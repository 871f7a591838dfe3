//! A message on the wire: the content header with its properties, and the body frames that follow it.

use bytes::BufMut;

use super::error::{Error, ReplyCode};
use super::field::{Fault, Reader, Writer};
use super::frame::{FRAME_END, FRAME_OVERHEAD_BYTES, Frame, FrameKind};
use super::table::Table;
use super::view::TableView;

/// The only class whose methods carry content.
const BASIC_CLASS: u16 = 60;

/// The class, the unused weight and the body's size.
const HEADER_PREFIX_BYTES: usize = 12;

/// The payload of a header frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ContentHeader<'a> {
    /// What the peer says the body frames will add up to.
    pub body_bytes: u64,
    /// The flags and the properties, not yet checked: see [`Properties::parse`].
    pub properties: &'a [u8],
}

impl<'a> ContentHeader<'a> {
    #[inline(always)]
    pub fn parse(payload: &'a [u8]) -> Result<Self, Error> {
        let mut reader = Reader::new(payload);
        let (Ok(class), Ok(_weight), Ok(body_bytes)) =
            (reader.short(), reader.short(), reader.longlong())
        else {
            return Err(Fault::Truncated.in_a("content header"));
        };
        if class != BASIC_CLASS {
            return Err(wrong_class(class));
        }
        Ok(Self {
            body_bytes,
            properties: reader.rest,
        })
    }
}

/// Appends a header frame and as many body frames as `frame_max` (0 for no limit) calls for.
#[inline(always)]
pub fn write_content(
    channel: u16,
    properties: &[u8],
    body: &[u8],
    frame_max: u32,
    out: &mut Vec<u8>,
) {
    write_content_header(channel, properties, body.len() as u64, out);
    let frame_bytes = if frame_max == 0 { u32::MAX } else { frame_max } as usize;
    for payload in body.chunks(frame_bytes.saturating_sub(FRAME_OVERHEAD_BYTES).max(1)) {
        Frame {
            kind: FrameKind::Body,
            channel,
            payload,
        }
        .write(out);
    }
}

/// Appends only the header frame, for a caller that frames the body itself.
#[inline(always)]
pub fn write_content_header(channel: u16, properties: &[u8], body_bytes: u64, out: &mut Vec<u8>) {
    // Assembled on the stack, so that the buffer's capacity is checked once.
    let mut head = [0; 7 + HEADER_PREFIX_BYTES];
    head[0] = FrameKind::Header as u8;
    head[1..3].copy_from_slice(&channel.to_be_bytes());
    head[3..7].copy_from_slice(&((HEADER_PREFIX_BYTES + properties.len()) as u32).to_be_bytes());
    head[7..9].copy_from_slice(&BASIC_CLASS.to_be_bytes());
    head[11..].copy_from_slice(&body_bytes.to_be_bytes());
    out.put_slice(&head);
    out.put_slice(properties);
    out.put_u8(FRAME_END);
}

macro_rules! properties {
    ($($(#[$doc:meta])* $bit:literal $field:ident: $type:ty = $kind:ident,)*) => {
        /// A message's properties, borrowed from their wire form.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        pub struct Properties<'a> {
            $($(#[$doc])* pub $field: Option<$type>,)*
        }

        impl<'a> Properties<'a> {
            #[inline(always)]
            fn read(mut reader: Reader<'a>) -> Result<Self, Fault> {
                let flags = reader.short()?;
                let mut properties = Self::default();
                if flags != 0 {
                    $(if flags & (1 << $bit) != 0 {
                        properties.$field = Some(reader.$kind()?);
                    })*
                    if flags & !(0 $(| (1 << $bit))*) != 0 {
                        return Err(Fault::UnknownProperty);
                    }
                }
                reader.end()?;
                Ok(properties)
            }

            /// Appends the flags and the properties.
            pub fn encode(&self, out: &mut Vec<u8>) {
                let mut writer = Writer::new(out);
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
        Self::read(Reader::new(input)).map_err(|fault| fault.in_a("content header"))
    }

    /// Like [`encode`](Self::encode), with `headers` in place of its own.
    pub fn encode_with_headers(&self, headers: Option<&Table>, out: &mut Vec<u8>) {
        let headers = headers.map(Table::encoded);
        Properties {
            headers: headers.as_ref().map(|headers| headers.view()),
            ..*self
        }
        .encode(out);
    }
}

#[cold]
fn wrong_class(class: u16) -> Error {
    let text = format!(
        "expected content header for class {BASIC_CLASS}, got one for class {class} instead"
    );
    Error::new(ReplyCode::UnexpectedFrame, text)
}
