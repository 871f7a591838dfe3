//! An exchange: what a declare may ask for, and the bindings that leave it.

use std::sync::Arc;
use std::time::Duration;

use imbl::OrdSet;

use super::declare_error::{DeclareSubject, Shown};
use super::policies::PolicyMemo;
use super::{BindingDef, MAX_NAME_BYTES, Placement, QueueDef, RecentHistory, precondition_failed};
use crate::base::{Error, LocalCounters, Name, QueueRef, SharedCounters};
use crate::message::{
    DeadLetter, KeySettings, Properties, QueueKind, QueueSettings, Table, UnroutableKeys, Value,
};
use crate::routing::{Draws, HashOn, HopLimit, Matching, Router};

pub(super) const DELAYED: &str = "x-delayed-message";
pub(super) const DEDUPLICATION: &str = "x-message-deduplication";
pub(crate) const EVENT_EXCHANGE: &str = "amq.rabbitmq.event";
pub(super) const DEFAULT_EVENT_VHOST: &str = "/";
pub(crate) const TRACE_EXCHANGE: &str = "amq.rabbitmq.trace";
pub(super) const LOCAL_RANDOM: &str = "x-local-random";
pub(super) const RECENT_HISTORY: &str = "x-recent-history";
pub(crate) const FEDERATION_UPSTREAM: &str = "x-federation-upstream";
const HISTORY_LENGTH: &str = "x-recent-history-length";
const DEFAULT_HISTORY_LENGTH: usize = 20;
const ALTERNATE: &str = "alternate-exchange";
const ROUTING_TYPES: &str =
    "direct, fanout, topic, headers, x-consistent-hash, x-modulus-hash or x-random";

/// The name and type of each exchange that every vhost has. The last is internal.
pub(super) const PREDECLARED: [(&str, &str); 7] = [
    ("", "direct"),
    ("amq.direct", "direct"),
    ("amq.fanout", "fanout"),
    ("amq.headers", "headers"),
    ("amq.match", "headers"),
    ("amq.topic", "topic"),
    (TRACE_EXCHANGE, "topic"),
];

#[derive(Clone, Debug)]
pub struct Exchange {
    pub(crate) name: Name,
    /// The type as declared, such as `topic`.
    pub(crate) kind: Name,
    pub(crate) durable: bool,
    pub(crate) auto_delete: bool,
    pub(crate) internal: bool,
    pub(crate) arguments: Arc<Table>,
    /// The alternate exchange in its arguments. For the one in effect, ask
    /// [`Vhost::alternate_of`](super::Vhost::alternate_of).
    pub(super) declared_alternate: Option<Name>,
    pub(super) policy_memo: PolicyMemo,
    /// What the holding queue of an `x-message-deduplication` exchange does with keys.
    pub(crate) keys: Option<Arc<KeySettings>>,
    /// Holds the messages of a delayed or a deduplication exchange until they are routed.
    pub(crate) holding_queue: Option<Arc<QueueDef>>,
    /// The last messages of an `x-recent-history` exchange.
    pub(super) history: Option<Arc<RecentHistory>>,
    pub(crate) metrics: Arc<SharedCounters>,
    /// What the other nodes have counted, as far as management has heard.
    pub(crate) remote_metrics: Arc<SharedCounters>,
    pub(crate) unroutable_keys: Arc<UnroutableKeys>,
    pub(crate) matching: Matching,
    /// `bindings`, indexed for matching.
    pub(super) router: Router,
    pub(super) bindings: OrdSet<Arc<BindingDef>>,
}

/// What an `exchange.declare` asks for.
pub(super) struct ExchangeDeclare<'a> {
    pub(crate) vhost: &'a Name,
    pub(crate) name: &'a Name,
    pub(crate) kind: &'a str,
    pub(crate) durable: bool,
    pub(crate) auto_delete: bool,
    pub(crate) internal: bool,
    pub(crate) arguments: &'a Table,
}

impl Exchange {
    /// The counts of all nodes together.
    pub(crate) fn cluster_counters(&self) -> LocalCounters {
        let mut counters = self.metrics.read();
        counters.absorb(&self.remote_metrics.read());
        counters
    }

    /// The values of `type` that are offered to people. Federation links declare one more.
    pub(crate) const TYPES: [&str; 11] = [
        "direct",
        "fanout",
        "headers",
        "topic",
        "x-consistent-hash",
        DELAYED,
        LOCAL_RANDOM,
        DEDUPLICATION,
        "x-modulus-hash",
        "x-random",
        RECENT_HISTORY,
    ];

    /// The bindings whose source this is, by destination and key.
    pub(crate) fn bindings(&self) -> impl ExactSizeIterator<Item = &Arc<BindingDef>> {
        self.bindings.iter()
    }

    /// It takes constant time, and may answer no for bindings that are equal.
    pub(crate) fn shares_bindings_with(&self, other: &Self) -> bool {
        self.bindings.ptr_eq(&other.bindings)
    }

    pub(crate) fn is_predeclared(&self) -> bool {
        self.name.is_empty() || self.name.starts_with("amq.")
    }

    pub(super) fn is_local_random(&self) -> bool {
        *self.kind == *LOCAL_RANDOM
    }

    pub(super) fn needs_holding_queue(&self) -> bool {
        *self.kind == *DELAYED || self.keys.is_some()
    }

    /// Gives the exchange the hidden queue in which its messages wait. When a delay is over, or at once
    /// if the message is no duplicate, it is dead-lettered back to the exchange.
    pub(super) fn attach_holding_queue(
        &mut self,
        vhost: &Name,
        queue: QueueRef,
        placement: Placement,
    ) {
        debug_assert!(self.needs_holding_queue());
        let settings = QueueSettings {
            kind: QueueKind::Holding,
            survives_restart: self.durable,
            dead_letter: Some(DeadLetter {
                exchange: self.name.clone(),
                routing_key: None,
                at_least_once: false,
            }),
            keys: self.keys.clone(),
            ..QueueSettings::default()
        };
        let def = QueueDef::new(vhost, &self.name, queue, None, settings);
        self.holding_queue = Some(Arc::new(QueueDef { placement, ..def }));
    }
}

impl ExchangeDeclare<'_> {
    /// Checks a redeclare against the exchange that exists. As in RabbitMQ, most arguments may
    /// differ.
    pub(crate) fn check_equivalent(&self, current: &Exchange) -> Result<(), Error> {
        let subject = self.subject();
        subject.check_same("type", self.kind, &current.kind)?;
        subject.check_same("durable", self.durable, current.durable)?;
        subject.check_same("auto_delete", self.auto_delete, current.auto_delete)?;
        subject.check_same("internal", self.internal, current.internal)?;
        let compare = |argument| {
            subject.check_same_argument(
                argument,
                self.arguments.get(argument),
                current.arguments.get(argument),
            )
        };
        compare(ALTERNATE)?;
        if self.kind == DELAYED {
            compare("x-delayed-type")?;
        }
        Ok(())
    }

    /// Checks the arguments and builds the exchange. If it needs a holding queue, the caller must go on
    /// to call [`Exchange::attach_holding_queue`].
    pub(crate) fn define(&self) -> Result<Exchange, Error> {
        if let Some(other) = self.arguments.get(ALTERNATE)
            && !matches!(other, Value::String(_))
        {
            let why = format!("expected a string, not {}", Shown(Some(other)));
            return Err(self.subject().invalid(ALTERNATE, why));
        }
        let matching = self.matching()?;
        Ok(Exchange {
            name: self.name.clone(),
            kind: self.kind.into(),
            durable: self.durable,
            auto_delete: self.auto_delete,
            internal: self.internal,
            arguments: Arc::new(self.arguments.clone()),
            declared_alternate: alternate_in(self.arguments),
            policy_memo: PolicyMemo::default(),
            keys: (self.kind == DEDUPLICATION)
                .then(|| self.key_settings())
                .transpose()?,
            holding_queue: None,
            history: self.history()?,
            metrics: Arc::default(),
            remote_metrics: Arc::default(),
            unroutable_keys: Arc::default(),
            router: Router::new(&matching),
            matching,
            bindings: OrdSet::new(),
        })
    }

    fn matching(&self) -> Result<Matching, Error> {
        let kind = if self.kind == DELAYED {
            self.string_argument("x-delayed-type")?
        } else {
            Some(self.kind)
        };
        match kind {
            Some("direct") => Ok(Matching::Direct),
            Some("fanout") => Ok(Matching::Fanout),
            Some("topic") => Ok(Matching::Topic),
            Some("headers") => Ok(Matching::Headers),
            Some("x-consistent-hash") => self.hash_on().map(Matching::ConsistentHash),
            Some("x-modulus-hash") => Ok(Matching::OneOf(HashOn::RoutingKey)),
            Some("x-random") => Ok(Matching::OneOf(HashOn::Chance(Draws::default()))),
            _ if self.kind == LOCAL_RANDOM => Ok(Matching::OneOf(HashOn::Chance(Draws::default()))),
            _ if self.kind == RECENT_HISTORY || self.kind == DEDUPLICATION => Ok(Matching::Fanout),
            _ if self.kind == FEDERATION_UPSTREAM => Ok(Matching::WithinHops(
                HopLimit::from_arguments(self.arguments),
            )),
            _ if self.kind == DELAYED => Err(self
                .subject()
                .invalid("x-delayed-type", format!("expected {ROUTING_TYPES}"))),
            _ => Err(precondition_failed(format!(
                "unknown exchange type '{}': expected one of {}",
                self.kind,
                Exchange::TYPES.join(", ")
            ))),
        }
    }

    fn history(&self) -> Result<Option<Arc<RecentHistory>>, Error> {
        if self.kind != RECENT_HISTORY {
            return Ok(None);
        }
        let length = self.positive_argument(HISTORY_LENGTH)?;
        let length = length.map_or(DEFAULT_HISTORY_LENGTH, |it| it as usize);
        Ok(Some(Arc::new(RecentHistory::new(length))))
    }

    /// The value of an argument that must be a positive integer, or the text of one, if it is given.
    pub(super) fn positive_argument(&self, argument: &str) -> Result<Option<u64>, Error> {
        let Some(value) = self.arguments.get(argument) else {
            return Ok(None);
        };
        match value.as_i64().or_else(|| value.as_str()?.parse().ok()) {
            Some(number) if number > 0 => Ok(Some(number.unsigned_abs())),
            _ => {
                let why = format!("expected a positive integer, not {}", Shown(Some(value)));
                Err(self.subject().invalid(argument, why))
            }
        }
    }

    fn hash_on(&self) -> Result<HashOn, Error> {
        let invalid = |why| Err(self.subject().invalid("hash-property", why));
        match (
            self.string_argument("hash-header")?,
            self.string_argument("hash-property")?,
        ) {
            (None, None) => Ok(HashOn::RoutingKey),
            (Some(header), None) => Ok(HashOn::Header(header.into())),
            (None, Some("message_id")) => Ok(HashOn::MessageId),
            (None, Some("correlation_id")) => Ok(HashOn::CorrelationId),
            (None, Some("timestamp")) => Ok(HashOn::Timestamp),
            (None, Some(_)) => invalid("expected message_id, correlation_id or timestamp"),
            (Some(_), Some(_)) => invalid("it cannot be combined with hash-header"),
        }
    }

    /// The value of an argument that must be a short string if it is given.
    pub(super) fn string_argument(&self, argument: &str) -> Result<Option<&str>, Error> {
        let Some(value) = self.arguments.get(argument) else {
            return Ok(None);
        };
        if let Some(text) = value.as_str()
            && text.len() <= MAX_NAME_BYTES
        {
            return Ok(Some(text));
        }
        let why = format!(
            "expected a string of at most {MAX_NAME_BYTES} bytes, not {}",
            Shown(Some(value))
        );
        Err(self.subject().invalid(argument, why))
    }

    pub(super) fn subject(&self) -> DeclareSubject<'_> {
        DeclareSubject {
            kind: "exchange",
            name: self.name,
            vhost: self.vhost,
        }
    }
}

/// The alternate exchange that an exchange's arguments or a policy's definition name.
pub(super) fn alternate_in(table: &Table) -> Option<Name> {
    table.get(ALTERNATE)?.as_str().map(Name::from)
}

/// How long a message asks a delayed exchange to hold it: its `x-delay` header, if that is a
/// positive number of milliseconds or the text of one.
pub(crate) fn delay_of(properties: &Properties) -> Option<Duration> {
    let header = properties.headers?.get("x-delay")?;
    let millis = match (header.as_i64(), header.as_bytes()) {
        (Some(millis), _) => millis,
        (_, Some(text)) => str::from_utf8(text).ok()?.trim().parse().ok()?,
        _ => match header.to_value() {
            Value::F32(millis) => millis.ceil() as i64,
            Value::F64(millis) => millis.ceil() as i64,
            _ => return None,
        },
    };
    (millis > 0).then(|| Duration::from_millis(millis.unsigned_abs()))
}
