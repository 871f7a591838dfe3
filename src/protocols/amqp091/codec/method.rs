//! Every method, in both directions. The table at the end gives their ids and fields, and the enum,
//! the parser and the writer are all generated from it.

use std::fmt;

use bytes::BufMut;

use super::frame::{FRAME_END, FRAME_HEADER_BYTES};
use super::{AmqpError, FrameKind, ReplyCode};
use crate::message::{Fault, Reader, TableView, Writer};

/// A method's payload starts with its class and its number.
const ID_BYTES: usize = 4;

/// A method's class and number, as a close reports them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct MethodId {
    pub(crate) class: u16,
    pub(crate) method: u16,
}

impl MethodId {
    /// For a close that no method caused.
    pub(crate) const NONE: Self = Self {
        class: 0,
        method: 0,
    };

    /// The id that a method frame's payload starts with, even if the rest does not decode.
    #[inline(always)]
    pub fn peek(payload: &[u8]) -> Option<Self> {
        let id = Reader::new(payload).long().ok()?;
        Some(Self {
            class: (id >> 16) as u16,
            method: id as u16,
        })
    }

    /// Whether a header frame and a body follow the method.
    pub const fn has_content(self) -> bool {
        matches!(
            self,
            Self::BASIC_PUBLISH | Self::BASIC_RETURN | Self::BASIC_DELIVER | Self::BASIC_GET_OK
        )
    }

    /// Whether the method is sent once for each message. Only the code for these is inlined into
    /// callers: see `HOT_ONLY`.
    #[inline(always)]
    const fn is_hot(self) -> bool {
        matches!(
            self,
            Self::BASIC_PUBLISH | Self::BASIC_DELIVER | Self::BASIC_ACK
        )
    }
}

impl fmt::Display for MethodId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self.name() {
            Some(name) => formatter.write_str(name),
            None => write!(formatter, "method {} of class {}", self.method, self.class),
        }
    }
}

impl<'a> Method<'a> {
    /// Decodes the payload of a method frame.
    #[inline(always)]
    pub fn parse(payload: &'a [u8]) -> Result<Self, AmqpError> {
        if let Some(method) = Self::parse_hot(payload) {
            return Ok(method);
        }
        // This is not a tail call on purpose. Its result would share a place in memory with the
        // result above, which could then not stay in registers.
        let method = Self::parse_any(payload)?;
        Ok(method)
    }

    /// Returns `None` unless it is a valid method of those that are sent for each message.
    #[inline(always)]
    pub(crate) fn parse_hot(payload: &'a [u8]) -> Option<Self> {
        let id = MethodId::peek(payload)?;
        Self::read::<true>(id, &payload[ID_BYTES..]).ok()?
    }

    #[inline(never)]
    fn parse_any(payload: &'a [u8]) -> Result<Self, AmqpError> {
        let id = MethodId::peek(payload).ok_or_else(|| Fault::Truncated.in_a("method frame"))?;
        Self::read::<false>(id, &payload[ID_BYTES..])
            .map_err(|fault| fault.in_a(id))?
            .ok_or_else(|| AmqpError::new(ReplyCode::NotImplemented, format!("unknown {id}")))
    }

    /// Appends the method as a whole frame. A short string that is too long is cut.
    #[inline(always)]
    pub fn write(&self, channel: u16, out: &mut Vec<u8>) {
        if self.id().is_hot() {
            self.write_frame::<true>(channel, out)
        } else {
            self.write_any(channel, out)
        }
    }

    #[inline(never)]
    fn write_any(&self, channel: u16, out: &mut Vec<u8>) {
        self.write_frame::<false>(channel, out);
    }

    #[inline(always)]
    fn write_frame<const HOT_ONLY: bool>(&self, channel: u16, out: &mut Vec<u8>) {
        let MethodId { class, method } = self.id();
        let [h0, h1] = channel.to_be_bytes();
        let [c0, c1] = class.to_be_bytes();
        let [m0, m1] = method.to_be_bytes();
        let start = out.len();
        // The four zeros are the payload's size, which is filled in below.
        out.put_slice(&[FrameKind::Method as u8, h0, h1, 0, 0, 0, 0, c0, c1, m0, m1]);
        self.write_fields::<HOT_ONLY>(&mut Writer::new(out));
        let payload_bytes = (out.len() - start - FRAME_HEADER_BYTES) as u32;
        out[start + 3..start + FRAME_HEADER_BYTES].copy_from_slice(&payload_bytes.to_be_bytes());
        out.put_u8(FRAME_END);
    }
}

/// The Rust type of each kind of field that `Reader` and `Writer` have. The kinds are those of the
/// specification, and two more for short strings that hold text: `name` and `prose`.
#[rustfmt::skip]
macro_rules! field_type {
    ($a:lifetime bit) => { bool };
    ($a:lifetime octet) => { u8 };
    ($a:lifetime short) => { u16 };
    ($a:lifetime long) => { u32 };
    ($a:lifetime longlong) => { u64 };
    ($a:lifetime shortstr) => { &$a [u8] };
    ($a:lifetime longstr) => { &$a [u8] };
    ($a:lifetime name) => { &$a str };
    ($a:lifetime prose) => { &$a str };
    ($a:lifetime table) => { TableView<$a> };
}

/// Each row is `class method "name" ID Variant [reserved] { fields } + [reserved];`. Reserved
/// fields are skipped when read, and written empty.
///
/// With `HOT_ONLY`, `read` and `write_fields` leave out all but the hot methods at compile time,
/// which makes them small enough to inline.
macro_rules! methods {
    ($(
        $class:literal $method:literal $name:literal $id:ident $variant:ident
        $([$($before:ident)*])? $({ $($field:ident: $kind:ident),* })? $(+ [$($after:ident)*])?;
    )*) => {
        /// A method with its fields, which borrow from the frame.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Method<'a> {
            $(#[doc = concat!("`", $name, "`")]
            $variant $({ $($field: field_type!('a $kind)),* })?,)*
        }

        impl MethodId {
            $(pub const $id: Self = Self { class: $class, method: $method };)*

            /// Such as `basic.publish`, or `None` if there is no such method.
            pub const fn name(self) -> Option<&'static str> {
                match self {
                    $(Self::$id => Some($name),)*
                    _ => None,
                }
            }
        }

        impl<'a> Method<'a> {
            #[inline]
            pub const fn id(&self) -> MethodId {
                match self {
                    $(Self::$variant { .. } => MethodId::$id,)*
                }
            }

            #[inline(always)]
            fn read<const HOT_ONLY: bool>(
                id: MethodId,
                fields: &'a [u8],
            ) -> Result<Option<Self>, Fault> {
                let mut reader = Reader::new(fields);
                let method = match id {
                    $(MethodId::$id if const { !HOT_ONLY || MethodId::$id.is_hot() } => {
                        $($(reader.$before()?;)*)?
                        $($(let $field = reader.$kind()?;)*)?
                        $($(reader.$after()?;)*)?
                        Self::$variant $({ $($field),* })?
                    })*
                    _ => return Ok(None),
                };
                reader.end()?;
                Ok(Some(method))
            }

            #[inline(always)]
            fn write_fields<const HOT_ONLY: bool>(&self, writer: &mut Writer) {
                match *self {
                    $(Self::$variant $({ $($field),* })?
                        if const { !HOT_ONLY || MethodId::$id.is_hot() } => {
                        $($(writer.$before(Default::default());)*)?
                        $($(writer.$kind($field);)*)?
                        $($(writer.$after(Default::default());)*)?
                    })*
                    _ => {}
                }
            }
        }
    };
}

methods! {
    10 10 "connection.start" CONNECTION_START ConnectionStart {
        version_major: octet, version_minor: octet, server_properties: table, mechanisms: longstr,
        locales: longstr
    };
    10 11 "connection.start-ok" CONNECTION_START_OK ConnectionStartOk
        { client_properties: table, mechanism: name, response: longstr, locale: prose };
    10 20 "connection.secure" CONNECTION_SECURE ConnectionSecure { challenge: longstr };
    10 21 "connection.secure-ok" CONNECTION_SECURE_OK ConnectionSecureOk { response: longstr };
    10 30 "connection.tune" CONNECTION_TUNE ConnectionTune
        { channel_max: short, frame_max: long, heartbeat: short };
    10 31 "connection.tune-ok" CONNECTION_TUNE_OK ConnectionTuneOk
        { channel_max: short, frame_max: long, heartbeat: short };
    10 40 "connection.open" CONNECTION_OPEN ConnectionOpen { virtual_host: name } + [shortstr bit];
    10 41 "connection.open-ok" CONNECTION_OPEN_OK ConnectionOpenOk [shortstr];
    10 50 "connection.close" CONNECTION_CLOSE ConnectionClose
        { reply_code: short, reply_text: prose, class_id: short, method_id: short };
    10 51 "connection.close-ok" CONNECTION_CLOSE_OK ConnectionCloseOk;
    10 60 "connection.blocked" CONNECTION_BLOCKED ConnectionBlocked { reason: prose };
    10 61 "connection.unblocked" CONNECTION_UNBLOCKED ConnectionUnblocked;
    10 70 "connection.update-secret" CONNECTION_UPDATE_SECRET ConnectionUpdateSecret
        { new_secret: longstr, reason: prose };
    10 71 "connection.update-secret-ok" CONNECTION_UPDATE_SECRET_OK ConnectionUpdateSecretOk;

    20 10 "channel.open" CHANNEL_OPEN ChannelOpen [shortstr];
    20 11 "channel.open-ok" CHANNEL_OPEN_OK ChannelOpenOk [longstr];
    20 20 "channel.flow" CHANNEL_FLOW ChannelFlow { active: bit };
    20 21 "channel.flow-ok" CHANNEL_FLOW_OK ChannelFlowOk { active: bit };
    20 40 "channel.close" CHANNEL_CLOSE ChannelClose
        { reply_code: short, reply_text: prose, class_id: short, method_id: short };
    20 41 "channel.close-ok" CHANNEL_CLOSE_OK ChannelCloseOk;

    30 10 "access.request" ACCESS_REQUEST AccessRequest
        { realm: prose, exclusive: bit, passive: bit, active: bit, write: bit, read: bit };
    30 11 "access.request-ok" ACCESS_REQUEST_OK AccessRequestOk { ticket: short };

    40 10 "exchange.declare" EXCHANGE_DECLARE ExchangeDeclare [short] {
        exchange: name, kind: name, passive: bit, durable: bit, auto_delete: bit, internal: bit,
        nowait: bit, arguments: table
    };
    40 11 "exchange.declare-ok" EXCHANGE_DECLARE_OK ExchangeDeclareOk;
    40 20 "exchange.delete" EXCHANGE_DELETE ExchangeDelete [short]
        { exchange: name, if_unused: bit, nowait: bit };
    40 21 "exchange.delete-ok" EXCHANGE_DELETE_OK ExchangeDeleteOk;
    40 30 "exchange.bind" EXCHANGE_BIND ExchangeBind [short]
        { destination: name, source: name, routing_key: shortstr, nowait: bit, arguments: table };
    40 31 "exchange.bind-ok" EXCHANGE_BIND_OK ExchangeBindOk;
    40 40 "exchange.unbind" EXCHANGE_UNBIND ExchangeUnbind [short]
        { destination: name, source: name, routing_key: shortstr, nowait: bit, arguments: table };
    40 51 "exchange.unbind-ok" EXCHANGE_UNBIND_OK ExchangeUnbindOk;

    50 10 "queue.declare" QUEUE_DECLARE QueueDeclare [short] {
        queue: name, passive: bit, durable: bit, exclusive: bit, auto_delete: bit, nowait: bit,
        arguments: table
    };
    50 11 "queue.declare-ok" QUEUE_DECLARE_OK QueueDeclareOk
        { queue: name, message_count: long, consumer_count: long };
    50 20 "queue.bind" QUEUE_BIND QueueBind [short]
        { queue: name, exchange: name, routing_key: shortstr, nowait: bit, arguments: table };
    50 21 "queue.bind-ok" QUEUE_BIND_OK QueueBindOk;
    50 30 "queue.purge" QUEUE_PURGE QueuePurge [short] { queue: name, nowait: bit };
    50 31 "queue.purge-ok" QUEUE_PURGE_OK QueuePurgeOk { message_count: long };
    50 40 "queue.delete" QUEUE_DELETE QueueDelete [short]
        { queue: name, if_unused: bit, if_empty: bit, nowait: bit };
    50 41 "queue.delete-ok" QUEUE_DELETE_OK QueueDeleteOk { message_count: long };
    50 50 "queue.unbind" QUEUE_UNBIND QueueUnbind [short]
        { queue: name, exchange: name, routing_key: shortstr, arguments: table };
    50 51 "queue.unbind-ok" QUEUE_UNBIND_OK QueueUnbindOk;

    60 10 "basic.qos" BASIC_QOS BasicQos
        { prefetch_size: long, prefetch_count: short, global: bit };
    60 11 "basic.qos-ok" BASIC_QOS_OK BasicQosOk;
    60 20 "basic.consume" BASIC_CONSUME BasicConsume [short] {
        queue: name, consumer_tag: shortstr, no_local: bit, no_ack: bit, exclusive: bit,
        nowait: bit, arguments: table
    };
    60 21 "basic.consume-ok" BASIC_CONSUME_OK BasicConsumeOk { consumer_tag: shortstr };
    60 30 "basic.cancel" BASIC_CANCEL BasicCancel { consumer_tag: shortstr, nowait: bit };
    60 31 "basic.cancel-ok" BASIC_CANCEL_OK BasicCancelOk { consumer_tag: shortstr };
    60 40 "basic.publish" BASIC_PUBLISH BasicPublish [short]
        { exchange: name, routing_key: shortstr, mandatory: bit, immediate: bit };
    60 50 "basic.return" BASIC_RETURN BasicReturn
        { reply_code: short, reply_text: prose, exchange: name, routing_key: shortstr };
    60 60 "basic.deliver" BASIC_DELIVER BasicDeliver {
        consumer_tag: shortstr, delivery_tag: longlong, redelivered: bit, exchange: name,
        routing_key: shortstr
    };
    60 70 "basic.get" BASIC_GET BasicGet [short] { queue: name, no_ack: bit };
    60 71 "basic.get-ok" BASIC_GET_OK BasicGetOk {
        delivery_tag: longlong, redelivered: bit, exchange: name, routing_key: shortstr,
        message_count: long
    };
    60 72 "basic.get-empty" BASIC_GET_EMPTY BasicGetEmpty [shortstr];
    60 80 "basic.ack" BASIC_ACK BasicAck { delivery_tag: longlong, multiple: bit };
    60 90 "basic.reject" BASIC_REJECT BasicReject { delivery_tag: longlong, requeue: bit };
    60 100 "basic.recover-async" BASIC_RECOVER_ASYNC BasicRecoverAsync { requeue: bit };
    60 110 "basic.recover" BASIC_RECOVER BasicRecover { requeue: bit };
    60 111 "basic.recover-ok" BASIC_RECOVER_OK BasicRecoverOk;
    60 120 "basic.nack" BASIC_NACK BasicNack
        { delivery_tag: longlong, multiple: bit, requeue: bit };

    85 10 "confirm.select" CONFIRM_SELECT ConfirmSelect { nowait: bit };
    85 11 "confirm.select-ok" CONFIRM_SELECT_OK ConfirmSelectOk;

    90 10 "tx.select" TX_SELECT TxSelect;
    90 11 "tx.select-ok" TX_SELECT_OK TxSelectOk;
    90 20 "tx.commit" TX_COMMIT TxCommit;
    90 21 "tx.commit-ok" TX_COMMIT_OK TxCommitOk;
    90 30 "tx.rollback" TX_ROLLBACK TxRollback;
    90 31 "tx.rollback-ok" TX_ROLLBACK_OK TxRollbackOk;
}
