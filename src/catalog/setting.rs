//! The one list of what queue arguments and policies may say: each setting's values, who may set
//! it, and who wins when several do. An argument's name is the setting's with `x-` in front.

use std::fmt;

use smallvec::SmallVec;

use super::MAX_NAME_BYTES;
use super::declare_error::Shown;
use crate::message::{QueueKind, Table, Value};
use crate::routing::Seen;

/// Ten years, as in RabbitMQ.
pub(super) const MAX_MILLIS: i64 = 315_360_000_000;

const MILLIS: Values = Values::Millis(0);
const COUNT: Values = Values::Integer(0, i64::MAX);
const OVERFLOW: Values = Values::OneOf(&[
    "drop-head",
    "drop-lowest-priority",
    "reject-publish",
    "reject-publish-dlx",
]);
const LOCATOR: Values = Values::OneOf(&[
    "client-local",
    "balanced",
    "random",
    "least-leaders",
    "min-masters",
]);

// Where a setting may be given, as bits: in a declare, in a policy, or in an operator policy.
const ARGUMENT: u8 = 1;
const POLICY: u8 = 2;
const OPERATOR: u8 = 4;
const ANYONE: u8 = ARGUMENT | POLICY | OPERATOR;

const SETTINGS: &[Setting] = &[
    Setting::limit("message-ttl", MILLIS),
    Setting::limit("expires", Values::Millis(1)),
    Setting::limit("max-length", COUNT),
    Setting::limit("max-length-bytes", COUNT),
    Setting::limit("max-priority", Values::Integer(0, 255)),
    // A negative one is no limit.
    Setting::limit("delivery-limit", Values::Integer(i64::MIN, i64::MAX)),
    Setting::limit("consumer-timeout", MILLIS),
    Setting::choice("overflow", OVERFLOW, ANYONE),
    Setting::choice("dead-letter-exchange", Values::String, ARGUMENT | POLICY),
    Setting::choice(
        "dead-letter-routing-key",
        Values::RoutingKey,
        ARGUMENT | POLICY,
    ),
    Setting::choice(
        "dead-letter-strategy",
        Values::OneOf(&["at-most-once", "at-least-once"]),
        ARGUMENT | POLICY,
    ),
    Setting::choice(
        "delayed-retry-type",
        Values::OneOf(&["disabled", "all", "failed", "returned"]),
        ANYONE,
    ),
    Setting::choice("delayed-retry-min", MILLIS, ANYONE),
    Setting::choice("delayed-retry-max", MILLIS, ANYONE),
    Setting::choice("single-active-consumer", Values::Boolean, ARGUMENT),
    Setting::choice("message-deduplication", Values::Boolean, ARGUMENT | POLICY),
    Setting::choice(
        "deduplication-header",
        Values::HeaderName,
        ARGUMENT | POLICY,
    ),
    Setting::choice(
        "deduplication-property",
        Values::OneOf(&["message_id", "correlation_id"]),
        ARGUMENT | POLICY,
    ),
    Setting::choice("cache-ttl", MILLIS, ARGUMENT | POLICY),
    Setting::limit("cache-size", COUNT),
    Setting::choice("order-by-header", Values::HeaderName, ARGUMENT | POLICY),
    Setting::choice("order-by-routing-key", Values::Boolean, ARGUMENT | POLICY),
    Setting::choice("alternate-exchange", Values::String, POLICY),
    Setting::choice("federation-upstream", Values::String, POLICY),
    Setting::choice("federation-upstream-set", Values::String, POLICY),
    Setting::choice("federation-upstream-pattern", Values::String, POLICY),
    // These tune RabbitMQ's storage or its placement of replicas. They are accepted and have no
    // effect.
    Setting::choice(
        "queue-mode",
        Values::OneOf(&["default", "lazy"]),
        ARGUMENT | POLICY,
    ),
    Setting::choice("queue-version", Values::Integer(1, 2), ANYONE),
    Setting::choice("queue-leader-locator", LOCATOR, ARGUMENT | POLICY),
    Setting::choice("queue-master-locator", LOCATOR, ANYONE),
    Setting::choice(
        "quorum-initial-group-size",
        Values::Integer(1, i64::MAX),
        ARGUMENT,
    ),
    Setting::choice(
        "target-group-size",
        Values::Integer(1, i64::MAX),
        POLICY | OPERATOR,
    ),
    Setting::choice("max-in-memory-length", COUNT, ANYONE),
    Setting::choice("max-in-memory-bytes", COUNT, ANYONE),
    // These are for streams. A policy may have them, and then applies to none.
    Setting::choice("max-age", Values::String, POLICY),
    Setting::choice("stream-max-segment-size-bytes", COUNT, POLICY),
    Setting::choice("stream-filter-size-bytes", COUNT, POLICY),
    Setting::choice("initial-cluster-size", COUNT, POLICY),
];

/// RabbitMQ refuses these on any queue but a stream. An argument that it does not know is ignored.
pub(super) const STREAM_ARGUMENTS: &[&str] = &[
    "x-max-age",
    "x-stream-max-segment-size-bytes",
    "x-initial-cluster-size",
];

/// What a redeclare of any queue must repeat, even under the relaxed checks.
pub(super) const ALWAYS_COMPARED: &[&str] = &[
    "x-dead-letter-exchange",
    "x-dead-letter-routing-key",
    "x-expires",
    "x-max-length",
    "x-max-length-bytes",
    "x-message-ttl",
    "x-single-active-consumer",
];

/// The further arguments that RabbitMQ 4.2 compares on a redeclare, by the type of the queue.
pub(super) fn compared_arguments(queue: QueueKind) -> &'static [&'static str] {
    match queue {
        QueueKind::Classic => &[
            "x-max-priority",
            "x-overflow",
            "x-queue-leader-locator",
            "x-queue-master-locator",
            "x-queue-mode",
            "x-queue-version",
        ],
        QueueKind::Quorum => &[
            "x-dead-letter-strategy",
            "x-delivery-limit",
            "x-max-in-memory-bytes",
            "x-max-in-memory-length",
            "x-overflow",
            "x-queue-leader-locator",
            "x-quorum-initial-group-size",
        ],
        QueueKind::Holding | QueueKind::Reply => &[],
    }
}

/// Whether RabbitMQ 4.2 takes any value for this argument. One that makes no sense has no effect.
pub(super) fn is_unchecked_argument(argument: &str, queue: QueueKind) -> bool {
    match argument {
        "x-consumer-timeout" => true,
        "x-delivery-limit" => queue == QueueKind::Quorum,
        "x-queue-master-locator" => queue == QueueKind::Classic,
        _ => argument.starts_with("x-delayed-retry-"),
    }
}

/// The keys for which RabbitMQ 4.2 skips a policy, by the type of the queue. Its lists also have
/// the keys of mirroring, which no policy here can hold, and `max-priority`, which only Lepus takes
/// in a policy.
pub(super) fn unsuitable_policy_keys(queue: QueueKind) -> &'static [&'static str] {
    match queue {
        QueueKind::Classic => &[
            "delivery-limit",
            "dead-letter-strategy",
            "max-in-memory-length",
            "max-in-memory-bytes",
            "target-group-size",
            "max-age",
            "stream-max-segment-size-bytes",
            "initial-cluster-size",
        ],
        QueueKind::Quorum => &[
            "queue-mode",
            "queue-master-locator",
            "max-age",
            "stream-max-segment-size-bytes",
            "initial-cluster-size",
        ],
        QueueKind::Holding | QueueKind::Reply => &[],
    }
}

pub(super) struct Setting {
    pub(crate) name: &'static str,
    values: Values,
    set_by: u8,
    /// If it is set in two places, the lower value applies, whichever place has precedence.
    is_limit: bool,
}

/// The values that a setting may have.
#[derive(Clone, Copy)]
enum Values {
    /// The lowest and the highest that are allowed.
    Integer(i64, i64),
    /// A time of at least this. Only in a policy may it be over [`MAX_MILLIS`].
    Millis(i64),
    OneOf(&'static [&'static str]),
    /// Any bytes. A name that no exchange can have is like that of one which does not exist.
    String,
    RoutingKey,
    HeaderName,
    Boolean,
}

impl Setting {
    const fn limit(name: &'static str, values: Values) -> Self {
        Self {
            name,
            values,
            set_by: ANYONE,
            is_limit: true,
        }
    }

    const fn choice(name: &'static str, values: Values, set_by: u8) -> Self {
        Self {
            name,
            values,
            set_by,
            is_limit: false,
        }
    }

    pub(crate) fn of_argument(argument: &str) -> Option<&'static Self> {
        Self::named(argument.strip_prefix("x-")?, ARGUMENT)
    }

    pub(crate) fn of_policy(key: &str) -> Option<&'static Self> {
        Self::named(key, POLICY)
    }

    pub(crate) fn of_operator_policy(key: &str) -> Option<&'static Self> {
        Self::named(key, OPERATOR)
    }

    fn named(name: &str, set_by: u8) -> Option<&'static Self> {
        SETTINGS
            .iter()
            .find(|setting| setting.name == name && setting.set_by & set_by != 0)
    }

    /// The error says what is allowed.
    pub(crate) fn check_argument(&self, value: &Value) -> Result<(), String> {
        match self.values {
            Values::Millis(min) => Values::Integer(min, MAX_MILLIS).check(value),
            values => values.check(value),
        }
    }

    pub(crate) fn check_in_policy(&self, value: &Value) -> Result<(), String> {
        self.values.check(value)
    }

    /// Whether the value makes sense. It allocates nothing.
    pub(crate) fn allows(&self, value: &Value) -> bool {
        self.values.allow(value)
    }

    /// The value that holds when two sources set this: the lower of two limits, or else the
    /// preferred one.
    pub(crate) fn resolve<'a>(&self, preferred: &'a Value, other: &'a Value) -> &'a Value {
        // A negative value means no limit.
        let bound = |value: &Value| {
            value
                .as_i64()
                .and_then(|number| u64::try_from(number).ok())
                .unwrap_or(u64::MAX)
        };
        if self.is_limit && bound(other) < bound(preferred) {
            other
        } else {
            preferred
        }
    }
}

impl Values {
    fn allow(self, value: &Value) -> bool {
        match self {
            Self::Integer(min, max) => value
                .as_i64()
                .is_some_and(|number| (min..=max).contains(&number)),
            Self::Millis(min) => value.as_i64().is_some_and(|number| number >= min),
            Self::OneOf(words) => value.as_str().is_some_and(|word| words.contains(&word)),
            Self::String => matches!(value, Value::String(_)),
            Self::RoutingKey => value
                .as_str()
                .is_some_and(|key| key.len() <= MAX_NAME_BYTES),
            Self::HeaderName => value
                .as_str()
                .is_some_and(|name| (1..=MAX_NAME_BYTES).contains(&name.len())),
            Self::Boolean => matches!(value, Value::Bool(_)),
        }
    }

    fn check(self, value: &Value) -> Result<(), String> {
        if self.allow(value) {
            return Ok(());
        }
        Err(format!("expected {self}, not {}", Shown(Some(value))))
    }
}

/// Values by the names that their settings have in a policy. They are borrowed from the policies
/// and arguments, so that working out a queue's settings copies no table.
#[derive(Default)]
pub(super) struct SettingValues<'a>(SmallVec<[(&'a str, &'a Value); 8]>);

impl<'a> SettingValues<'a> {
    pub(super) fn get(&self, name: &str) -> Option<&'a Value> {
        let mut values = self.0.iter();
        values.find_map(|&(key, value)| (key == name).then_some(value))
    }

    pub(super) fn set(&mut self, name: &'a str, value: &'a Value) {
        match self.0.iter_mut().find(|(key, _)| *key == name) {
            Some((_, old)) => *old = value,
            None => self.0.push((name, value)),
        }
    }

    pub(super) fn to_table(&self) -> Table {
        let values = self.0.iter();
        values.map(|&(key, value)| (key, value.clone())).collect()
    }
}

impl<'a> FromIterator<(&'a str, &'a Value)> for SettingValues<'a> {
    fn from_iter<I: IntoIterator<Item = (&'a str, &'a Value)>>(values: I) -> Self {
        Self(values.into_iter().collect())
    }
}

/// The fields whose names are text, as those of all settings are. Of several with one name, the
/// first counts.
pub(super) fn named_fields(table: &Table) -> impl Iterator<Item = (&str, &Value)> {
    let mut seen = Seen::default();
    table
        .iter()
        .filter_map(|(name, value)| Some((str::from_utf8(name).ok()?, value)))
        .filter(move |(name, _)| seen.insert(name))
}

/// Checks that a policy's longest retry delay is not below its shortest.
pub(super) fn check_retry_delays(definition: &Table) -> Result<(), String> {
    if let Some(min) = definition.get("delayed-retry-min").and_then(Value::as_i64)
        && let Some(max) = definition.get("delayed-retry-max").and_then(Value::as_i64)
        && max < min
    {
        return Err(format!(
            "expected at least delayed-retry-min, which is {min}"
        ));
    }
    Ok(())
}

impl fmt::Display for Values {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Integer(i64::MIN, _) => write!(formatter, "an integer"),
            Self::Integer(min, i64::MAX) | Self::Millis(min) => {
                write!(formatter, "an integer of at least {min}")
            }
            Self::Integer(min, max) => write!(formatter, "an integer from {min} to {max}"),
            Self::OneOf(words) => write!(formatter, "one of {}", words.join(", ")),
            Self::String => write!(formatter, "a string"),
            Self::RoutingKey => write!(formatter, "a string of at most {MAX_NAME_BYTES} bytes"),
            Self::HeaderName => {
                write!(formatter, "a header's name, of 1 to {MAX_NAME_BYTES} bytes")
            }
            Self::Boolean => write!(formatter, "a boolean"),
        }
    }
}
