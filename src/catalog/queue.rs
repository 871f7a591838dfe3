//! The definition of a queue: what a declare may ask for, and the settings that follow from its
//! arguments and the policies.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use super::conversion::Conversions;
use super::declare_error::{DeclareSubject, Shown};
use super::policies::PolicyMemo;
use super::setting::{
    ALWAYS_COMPARED, MAX_MILLIS, STREAM_ARGUMENTS, Setting, SettingValues, compared_arguments,
    is_unchecked_argument, named_fields,
};
use super::{Placement, key_settings, precondition_failed};
use crate::base::{ConnectionId, Error, Name, QueueRef};
use crate::message::{
    DeadLetter, DelayedRetry, Overflow, QueueKind, QueueMetrics, QueueSettings, RetryOn, Table,
    Value,
};

const QUEUE_TYPE: &str = "x-queue-type";
pub(super) const SALVAGED: &str = "x-salvaged";
const QUORUM_MAX_PRIORITY: u8 = 31;
const QUORUM_DELIVERY_LIMIT: i64 = 20;

/// What a queue is, apart from its messages and consumers. It is immutable: a change makes a new
/// one.
///
/// The catalog's own definition is the queue as it was declared, with no policy in it. A shard
/// holds [the one in effect](super::Catalog::def_in_effect), which differs only in its settings.
#[derive(Clone, Debug)]
pub struct QueueDef {
    pub vhost: Name,
    pub name: Name,
    /// The id is the same on every node of a cluster, but the log is this node's own.
    pub queue: QueueRef,
    pub placement: Placement,
    /// The connection of an exclusive queue. The module `owner` says how one on another node looks.
    pub owner: Option<ConnectionId>,
    /// As declared. An exclusive queue may say so and still not survive a restart.
    pub(crate) durable: bool,
    /// As declared, and always with `x-queue-type`.
    pub(crate) arguments: Arc<Table>,
    /// In the catalog, what follows from the arguments alone. For anything that a policy can set,
    /// ask [`Vhost::settings_of`](super::Vhost::settings_of).
    pub settings: QueueSettings,
    pub(crate) conversions: Conversions,
    pub(super) policy_memo: PolicyMemo,
    pub(super) operator_policy_memo: PolicyMemo,
    pub metrics: Arc<QueueMetrics>,
}

/// What a `queue.declare` asks for.
pub(super) struct QueueDeclare<'a> {
    pub(crate) vhost: &'a Name,
    pub(crate) name: &'a Name,
    pub(crate) durable: bool,
    pub(crate) auto_delete: bool,
    pub(crate) owner: Option<ConnectionId>,
    pub(crate) server_named: bool,
    pub(crate) arguments: &'a Table,
}

/// The value of `x-queue-type`.
pub(crate) fn queue_type_name(kind: QueueKind) -> &'static str {
    if kind == QueueKind::Quorum {
        "quorum"
    } else {
        "classic"
    }
}

impl<'a> QueueDeclare<'a> {
    /// The declare of a durable queue that has no other flag set.
    pub(crate) fn durable(vhost: &'a Name, name: &'a Name, arguments: &'a Table) -> Self {
        Self {
            vhost,
            name,
            durable: true,
            auto_delete: false,
            owner: None,
            server_named: false,
            arguments,
        }
    }

    /// The type in `x-queue-type`, or else `default`. A queue that cannot be a quorum queue is
    /// classic whatever the default is.
    pub(crate) fn kind(&self, default: QueueKind) -> Result<QueueKind, Error> {
        match self.stated_kind()? {
            Some(kind) => Ok(kind),
            None if self.unfit_for_quorum().is_none() => Ok(default),
            None => Ok(QueueKind::Classic),
        }
    }

    /// RabbitMQ writes `undefined` for a queue that was declared without a type.
    fn stated_kind(&self) -> Result<Option<QueueKind>, Error> {
        let Some(asked) = self.arguments.get(QUEUE_TYPE) else {
            return Ok(None);
        };
        match asked.as_bytes() {
            Some(b"undefined") => Ok(None),
            Some(b"classic" | b"rabbit_classic_queue") => Ok(Some(QueueKind::Classic)),
            Some(b"quorum" | b"rabbit_quorum_queue") => Ok(Some(QueueKind::Quorum)),
            _ => Err(self.subject().invalid(
                QUEUE_TYPE,
                format!("expected classic or quorum, not {}", Shown(Some(asked))),
            )),
        }
    }

    /// Checks the flags and arguments of a queue that does not exist yet.
    pub(crate) fn check(&self, kind: QueueKind) -> Result<(), Error> {
        let subject = self.subject();
        if kind == QueueKind::Quorum
            && let Some(property) = self.unfit_for_quorum()
        {
            return Err(precondition_failed(format!(
                "invalid property '{property}' for quorum {subject}"
            )));
        }
        for (argument, value) in named_fields(self.arguments) {
            if STREAM_ARGUMENTS.contains(&argument) {
                return Err(subject.invalid(argument, "only streams take it"));
            }
            if kind == QueueKind::Quorum && matches!(argument, "x-queue-mode" | "x-queue-version") {
                return Err(subject.invalid(argument, "only classic queues take it"));
            }
            if let Some(setting) = Setting::of_argument(argument)
                && !is_unchecked_argument(argument, kind)
            {
                setting
                    .check_argument(value)
                    .map_err(|why| subject.invalid(argument, why))?;
            }
        }
        let has = |argument| self.arguments.get(argument).is_some();
        if has("x-dead-letter-routing-key") && !has("x-dead-letter-exchange") {
            let why = "it needs x-dead-letter-exchange too";
            return Err(subject.invalid("x-dead-letter-routing-key", why));
        }
        key_settings::check_one_source(self.arguments, "x-")
            .map_err(|conflict| subject.invalid(&conflict.name, conflict.why))
    }

    /// Checks a redeclare against the queue that exists, as far as RabbitMQ does.
    pub(crate) fn check_equivalent(
        &self,
        kind: QueueKind,
        current: &QueueDef,
    ) -> Result<(), Error> {
        let subject = self.subject();
        self.check_same_key_arguments(current)?;
        // Clients go on declaring a converted queue as it was. Only what both types have counts.
        if current.conversions.has_any {
            subject.check_same("auto_delete", self.auto_delete, false)?;
            return self.check_same_arguments(ALWAYS_COMPARED, current);
        }
        // An exclusive queue ends with its connection, whatever it says.
        if current.owner.is_none() {
            subject.check_same("durable", self.durable, current.durable)?;
        }
        subject.check_same(
            "auto_delete",
            self.auto_delete,
            current.settings.auto_delete,
        )?;
        subject.check_same(
            QUEUE_TYPE,
            queue_type_name(kind),
            queue_type_name(current.settings.kind),
        )?;
        self.check_same_arguments(ALWAYS_COMPARED, current)?;
        self.check_same_arguments(compared_arguments(kind), current)
    }

    /// Whether this passes for a redeclare of a quorum queue, though it was written for a classic
    /// one.
    pub(super) fn is_relaxed_redeclare(&self, current: &QueueDef) -> bool {
        current.settings.kind == QueueKind::Quorum
            && self.owner.is_none()
            && matches!(self.stated_kind(), Ok(None | Some(QueueKind::Classic)))
            && self.check_same_arguments(ALWAYS_COMPARED, current).is_ok()
            && self.check_same_key_arguments(current).is_ok()
    }

    /// A declare may leave these out, as it may with RabbitMQ's plugin. But a client that asks for one
    /// must not be left to believe that it has it.
    fn check_same_key_arguments(&self, current: &QueueDef) -> Result<(), Error> {
        let is_asked = |name: &&str| {
            let stated = self.arguments.get(name);
            stated.is_some_and(|value| {
                *value != Value::Bool(false) || current.arguments.get(name).is_some()
            })
        };
        let mut asked = key_settings::ARGUMENTS.into_iter().filter(is_asked);
        asked.try_for_each(|name| self.check_same_arguments(&[name], current))
    }

    fn check_same_arguments(&self, names: &[&str], current: &QueueDef) -> Result<(), Error> {
        for name in names {
            let received = self.arguments.get(name);
            self.subject()
                .check_same_argument(name, received, current.arguments.get(name))?;
        }
        Ok(())
    }

    /// Builds the definition without checking the declare, and with [`Placement::Local`].
    pub(crate) fn define(&self, kind: QueueKind, queue: QueueRef) -> QueueDef {
        let mut arguments = self.arguments.clone();
        arguments.insert(QUEUE_TYPE, Value::from(queue_type_name(kind)));
        let settings = QueueSettings {
            kind,
            survives_restart: self.durable && self.owner.is_none(),
            auto_delete: self.auto_delete,
            is_salvaged: arguments.get(SALVAGED) == Some(&Value::Bool(true)),
            ..QueueSettings::default()
        };
        let mut def = QueueDef::new(self.vhost, self.name, queue, self.owner, settings);
        def.durable = self.durable;
        def.arguments = Arc::new(arguments);
        def.settings = def.settings_under(SettingValues::default());
        def
    }

    /// The first property of this declare that a quorum queue cannot have, in RabbitMQ's words.
    fn unfit_for_quorum(&self) -> Option<&'static str> {
        if !self.durable {
            Some("non-durable")
        } else if self.owner.is_some() {
            Some("exclusive-owner")
        } else if self.auto_delete {
            Some("auto-delete")
        } else if self.server_named {
            Some("server-named")
        } else {
            None
        }
    }

    fn subject(&self) -> DeclareSubject<'_> {
        DeclareSubject {
            kind: "queue",
            name: self.name,
            vhost: self.vhost,
        }
    }
}

impl QueueDef {
    /// Whether this is an exchange's holding queue or a draining one, which no name leads to.
    pub(crate) fn is_hidden(&self) -> bool {
        self.settings.kind == QueueKind::Holding || self.is_draining()
    }

    /// Whether its arguments ask for delayed retries in a way that makes no sense. RabbitMQ 4.2
    /// accepts that, so the declare is not refused.
    pub(crate) fn has_ignored_retry_arguments(&self) -> bool {
        let kind = self.arguments.get("x-delayed-retry-type");
        kind.is_some_and(|kind| kind.as_str() != Some("disabled"))
            && self.settings.delayed_retry.is_none()
    }

    /// The kind of queue, for a message to an operator. The name alone is ambiguous, because a
    /// hidden queue may share it with a visible one.
    pub(crate) fn kind_label(&self) -> &'static str {
        match self.settings.kind {
            _ if self.is_draining() => "deleted queue",
            QueueKind::Quorum => "quorum queue",
            QueueKind::Holding if self.settings.keys.is_some() => "deduplication exchange",
            QueueKind::Holding => "delayed exchange",
            _ => "classic queue",
        }
    }

    pub(super) fn new(
        vhost: &Name,
        name: &Name,
        queue: QueueRef,
        owner: Option<ConnectionId>,
        settings: QueueSettings,
    ) -> Self {
        Self {
            vhost: vhost.clone(),
            name: name.clone(),
            queue,
            placement: Placement::Local,
            owner,
            durable: settings.survives_restart,
            arguments: Arc::default(),
            settings,
            conversions: Conversions::default(),
            policy_memo: PolicyMemo::default(),
            operator_policy_memo: PolicyMemo::default(),
            metrics: Arc::default(),
        }
    }

    /// The hidden queue that holds one channel's direct replies.
    pub(super) fn reply_queue(
        vhost: &Name,
        name: &Name,
        queue: QueueRef,
        owner: Option<ConnectionId>,
    ) -> Self {
        let settings = QueueSettings {
            kind: QueueKind::Reply,
            auto_delete: true,
            ..QueueSettings::default()
        };
        Self::new(vhost, name, queue, owner, settings)
    }

    /// A copy with these settings, or `None` if it has them already.
    pub(super) fn with_settings(&self, settings: Cow<QueueSettings>) -> Option<Arc<Self>> {
        (*settings != self.settings).then(|| {
            Arc::new(Self {
                settings: settings.into_owned(),
                ..self.clone()
            })
        })
    }

    /// The settings that follow from the arguments, and from these values of the policies.
    pub(super) fn settings_under<'a>(&'a self, mut values: SettingValues<'a>) -> QueueSettings {
        let is_quorum = self.settings.kind == QueueKind::Quorum;
        for (argument, asked) in named_fields(&self.arguments) {
            let Some(setting) = Setting::of_argument(argument).filter(|it| it.allows(asked)) else {
                continue;
            };
            let value = match values.get(setting.name) {
                // RabbitMQ's one exception to the rule that an argument beats a policy.
                Some(_) if is_quorum && setting.name == "overflow" => continue,
                Some(by_policy) => setting.resolve(asked, by_policy),
                None => asked,
            };
            values.set(setting.name, value);
        }
        values.to_settings(self)
    }
}

impl SettingValues<'_> {
    /// What no argument or policy can set, such as the kind, is copied from `queue`.
    fn to_settings(&self, queue: &QueueDef) -> QueueSettings {
        let declared = &queue.settings;
        let is_quorum = declared.kind == QueueKind::Quorum;
        let delivery_limit = self
            .integer("delivery-limit")
            .or(is_quorum.then_some(QUORUM_DELIVERY_LIMIT));
        QueueSettings {
            single_active_consumer: self.get("single-active-consumer") == Some(&Value::Bool(true)),
            max_priority: if is_quorum {
                QUORUM_MAX_PRIORITY
            } else {
                self.integer("max-priority").unwrap_or(0)
            },
            message_ttl: self.duration("message-ttl"),
            expires: self.duration("expires"),
            max_length: self.integer("max-length"),
            max_length_bytes: self.integer("max-length-bytes"),
            overflow: match self.text("overflow") {
                Some("drop-lowest-priority") => Overflow::DropLowestPriority,
                Some("reject-publish") => Overflow::RejectPublish,
                Some("reject-publish-dlx") => Overflow::RejectPublishDlx,
                _ => Overflow::DropHead,
            },
            dead_letter: self
                .text("dead-letter-exchange")
                .map(|exchange| DeadLetter {
                    exchange: exchange.into(),
                    routing_key: self.text("dead-letter-routing-key").map(Name::from),
                    at_least_once: self.text("dead-letter-strategy") == Some("at-least-once"),
                }),
            // A negative limit means none.
            delivery_limit: delivery_limit.and_then(|limit| limit.try_into().ok()),
            delayed_retry: self.delayed_retry(),
            consumer_timeout: self.duration("consumer-timeout"),
            keys: self.key_settings(queue),
            ..*declared
        }
    }

    fn delayed_retry(&self) -> Option<DelayedRetry> {
        let on = match self.text("delayed-retry-type")? {
            "all" => RetryOn::All,
            "failed" => RetryOn::Failed,
            "returned" => RetryOn::Returned,
            _ => return None,
        };
        let min = self.duration("delayed-retry-min")?;
        Some(DelayedRetry {
            on,
            min,
            max: self.duration("delayed-retry-max").unwrap_or(min).max(min),
        })
    }

    pub(super) fn integer<T: TryFrom<i64>>(&self, name: &str) -> Option<T> {
        self.get(name)?.as_i64()?.try_into().ok()
    }

    pub(super) fn duration(&self, name: &str) -> Option<Duration> {
        let millis = self.integer::<i64>(name)?.min(MAX_MILLIS);
        millis.try_into().ok().map(Duration::from_millis)
    }

    pub(super) fn text(&self, name: &str) -> Option<&str> {
        self.get(name)?.as_str()
    }
}
