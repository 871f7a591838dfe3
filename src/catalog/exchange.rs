//! An exchange: what a declare may ask for, and the bindings that leave it.

use std::sync::Arc;
use std::time::Duration;

use imbl::OrdSet;

use super::declare_error::{DeclareSubject, Shown};
use super::policy::Policies;
use super::{BindingDef, MAX_NAME_BYTES, Policy, QueueDef, precondition_failed};
use crate::base::{Error, Name, QueueRef, SharedCounters};
use crate::message::{
    DeadLetter, Properties, QueueKind, QueueSettings, Table, UnroutableKeys, Value,
};
use crate::routing::{HashOn, Matching, Router};

pub(super) const DELAYED: &str = "x-delayed-message";
const ALTERNATE: &str = "alternate-exchange";
const ROUTING_TYPES: &str = "direct, fanout, topic, headers or x-consistent-hash";

/// What every vhost has, with their types. The last is internal.
pub(super) const PREDECLARED: [(&str, &str); 7] = [
    ("", "direct"),
    ("amq.direct", "direct"),
    ("amq.fanout", "fanout"),
    ("amq.headers", "headers"),
    ("amq.match", "headers"),
    ("amq.topic", "topic"),
    ("amq.rabbitmq.trace", "topic"),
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
    pub(crate) policy: Option<Arc<Policy>>,
    /// Takes what matches no binding.
    pub(crate) alternate: Option<Name>,
    /// Holds the waiting messages of an `x-delayed-message` exchange.
    pub(crate) delay_queue: Option<Arc<QueueDef>>,
    pub(crate) metrics: Arc<SharedCounters>,
    pub(crate) unroutable_keys: Arc<UnroutableKeys>,
    pub(crate) matching: Matching,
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
    /// The values of `type` that a declare may give.
    pub(crate) const TYPES: [&str; 6] = [
        "direct",
        "fanout",
        "headers",
        "topic",
        "x-consistent-hash",
        DELAYED,
    ];

    /// The bindings whose source this is, by destination and key.
    pub(crate) fn bindings(&self) -> impl ExactSizeIterator<Item = &Arc<BindingDef>> {
        self.bindings.iter()
    }

    pub(crate) fn is_predeclared(&self) -> bool {
        self.name.is_empty() || self.name.starts_with("amq.")
    }

    pub(super) fn apply_policies(&mut self, policies: &Policies) {
        self.policy = policies.for_exchange(&self.name);
        let by_policy = || self.policy.as_ref()?.spec.definition.get(ALTERNATE);
        self.alternate = self
            .arguments
            .get(ALTERNATE)
            .or_else(by_policy)
            .and_then(Value::as_str)
            .map(Name::from);
    }
}

impl ExchangeDeclare<'_> {
    pub(crate) fn check_equivalent(&self, current: &Exchange) -> Result<(), Error> {
        let subject = self.subject();
        subject.expect_same("type", self.kind, &current.kind)?;
        subject.expect_same("durable", self.durable, current.durable)?;
        subject.expect_same("auto_delete", self.auto_delete, current.auto_delete)?;
        subject.expect_same("internal", self.internal, current.internal)?;
        let compare = |argument| {
            subject.expect(
                argument,
                self.arguments.get(argument),
                current.arguments.get(argument),
            )
        };
        compare(ALTERNATE)?;
        if self.kind == DELAYED {
            compare("x-delayed-type")?;
        }
        if matches!(current.matching, Matching::ConsistentHash(_)) {
            compare("hash-header")?;
            compare("hash-property")?;
        }
        Ok(())
    }

    /// Checks the declare and makes the exchange. `place` is called if it needs a queue for delayed messages.
    pub(crate) fn define(
        &self,
        policies: &Policies,
        place: impl FnOnce() -> Option<QueueRef>,
    ) -> Result<Exchange, Error> {
        self.text(ALTERNATE)?;
        let matching = self.matching()?;
        let delay_queue = if self.kind == DELAYED { place() } else { None };
        let mut exchange = Exchange {
            name: self.name.clone(),
            kind: self.kind.into(),
            durable: self.durable,
            auto_delete: self.auto_delete,
            internal: self.internal,
            arguments: Arc::new(self.arguments.clone()),
            policy: None,
            alternate: None,
            delay_queue: delay_queue.map(|queue| Arc::new(self.delay_queue(queue))),
            metrics: Arc::default(),
            unroutable_keys: Arc::default(),
            router: Router::new(&matching),
            matching,
            bindings: OrdSet::new(),
        };
        exchange.apply_policies(policies);
        Ok(exchange)
    }

    fn matching(&self) -> Result<Matching, Error> {
        let kind = if self.kind == DELAYED {
            self.text("x-delayed-type")?
        } else {
            Some(self.kind)
        };
        match kind {
            Some("direct") => Ok(Matching::Direct),
            Some("fanout") => Ok(Matching::Fanout),
            Some("topic") => Ok(Matching::Topic),
            Some("headers") => Ok(Matching::Headers),
            Some("x-consistent-hash") => self.hash_on().map(Matching::ConsistentHash),
            _ if self.kind == DELAYED => Err(self
                .subject()
                .invalid("x-delayed-type", format!("expected {ROUTING_TYPES}"))),
            _ => Err(precondition_failed(format!(
                "unknown exchange type '{}': expected {DELAYED}, {ROUTING_TYPES}",
                self.kind
            ))),
        }
    }

    fn hash_on(&self) -> Result<HashOn, Error> {
        let invalid = |why| Err(self.subject().invalid("hash-property", why));
        match (self.text("hash-header")?, self.text("hash-property")?) {
            (None, None) => Ok(HashOn::RoutingKey),
            (Some(header), None) => Ok(HashOn::Header(header.into())),
            (None, Some("message_id")) => Ok(HashOn::MessageId),
            (None, Some("correlation_id")) => Ok(HashOn::CorrelationId),
            (None, Some("timestamp")) => Ok(HashOn::Timestamp),
            (None, Some(_)) => invalid("expected message_id, correlation_id or timestamp"),
            (Some(_), Some(_)) => invalid("it cannot be combined with hash-header"),
        }
    }

    /// A message leaves this queue as a dead letter would, back to the exchange.
    fn delay_queue(&self, queue: QueueRef) -> QueueDef {
        let settings = QueueSettings {
            kind: QueueKind::Delay,
            survives_restart: self.durable,
            dead_letter: Some(DeadLetter {
                exchange: self.name.clone(),
                routing_key: None,
                at_least_once: false,
            }),
            ..QueueSettings::default()
        };
        QueueDef::new(self.vhost, self.name, queue, None, settings)
    }

    fn text(&self, argument: &str) -> Result<Option<&str>, Error> {
        let Some(value) = self.arguments.get(argument) else {
            return Ok(None);
        };
        let why = || {
            format!(
                "expected a string of at most {MAX_NAME_BYTES} bytes, not {}",
                Shown(Some(value))
            )
        };
        let text = value.as_str().filter(|text| text.len() <= MAX_NAME_BYTES);
        text.map(Some)
            .ok_or_else(|| self.subject().invalid(argument, why()))
    }

    fn subject(&self) -> DeclareSubject<'_> {
        DeclareSubject {
            kind: "exchange",
            name: self.name,
            vhost: self.vhost,
        }
    }
}

/// How long a message asks a delayed exchange to hold it: its `x-delay` header, if that is a positive number of
/// milliseconds or the text of one.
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
