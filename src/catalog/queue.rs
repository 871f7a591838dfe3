//! The definition of a queue: what a declare may ask for, and the settings that follow from it and from the policies.

use std::sync::Arc;
use std::time::Duration;

use super::declare_error::{DeclareSubject, Shown};
use super::policy::{self, Policies};
use super::setting::{Setting, check_retry_delays, named_fields};
use super::{Placement, Policy, PolicyKind, precondition_failed};
use crate::base::{ConnectionId, Error, Name, QueueRef};
use crate::message::{
    DeadLetter, DelayedRetry, Overflow, QueueKind, QueueMetrics, QueueSettings, RetryOn, Table,
    Value,
};
use crate::routing::Seen;

const QUEUE_TYPE: &str = "x-queue-type";
const SALVAGED: &str = "x-salvaged";
const QUORUM_MAX_PRIORITY: u8 = 31;
const QUORUM_DELIVERY_LIMIT: i64 = 20;

#[derive(Clone, Debug)]
pub struct QueueDef {
    pub vhost: Name,
    pub name: Name,
    pub queue: QueueRef,
    pub placement: Placement,
    pub owner: Option<ConnectionId>,
    /// As declared. An exclusive queue may say so and still not survive a restart.
    pub(crate) durable: bool,
    /// As declared, and always with `x-queue-type`.
    pub(crate) arguments: Table,
    pub(crate) policy: Option<Arc<Policy>>,
    pub(crate) operator_policy: Option<Arc<Policy>>,
    pub settings: QueueSettings,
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

impl QueueDeclare<'_> {
    /// A default of quorum holds only for a queue that could be one.
    pub(crate) fn kind(&self, default: QueueKind) -> Result<QueueKind, Error> {
        let Some(asked) = self.arguments.get(QUEUE_TYPE) else {
            return Ok(if self.unfit_for_quorum().is_none() {
                default
            } else {
                QueueKind::Classic
            });
        };
        match asked.as_str() {
            Some("classic" | "rabbit_classic_queue") => Ok(QueueKind::Classic),
            Some("quorum" | "rabbit_quorum_queue") => Ok(QueueKind::Quorum),
            _ => Err(self.subject().invalid(
                QUEUE_TYPE,
                format!("expected classic or quorum, not {}", Shown(Some(asked))),
            )),
        }
    }

    pub(crate) fn check(&self, kind: QueueKind) -> Result<(), Error> {
        let subject = self.subject();
        if let Some(property) = self
            .unfit_for_quorum()
            .filter(|_| kind == QueueKind::Quorum)
        {
            return Err(precondition_failed(format!(
                "invalid property '{property}' for quorum {subject}"
            )));
        }
        for (argument, value) in named_fields(self.arguments) {
            if Setting::is_unimplemented_argument(argument) {
                return Err(subject.invalid(argument, "Lepus does not implement it"));
            }
            if kind == QueueKind::Quorum && matches!(argument, "x-queue-mode" | "x-queue-version") {
                return Err(subject.invalid(argument, "only classic queues take it"));
            }
            if let Some(setting) = Setting::of_argument(argument) {
                setting
                    .check(value)
                    .map_err(|why| subject.invalid(argument, why))?;
            }
        }
        let needs = |argument: &str, other: &str| match (
            self.arguments.get(argument),
            self.arguments.get(other),
        ) {
            (Some(_), None) => Err(subject.invalid(argument, format!("it needs {other} too"))),
            _ => Ok(()),
        };
        needs("x-dead-letter-routing-key", "x-dead-letter-exchange")?;
        if self
            .arguments
            .get("x-delayed-retry-type")
            .and_then(Value::as_str)
            != Some("disabled")
        {
            needs("x-delayed-retry-type", "x-delayed-retry-min")?;
        }
        check_retry_delays(self.arguments, "x-")
            .map_err(|(argument, why)| subject.invalid(&argument, why))
    }

    /// Compares flags and the arguments that have a meaning.
    pub(crate) fn check_equivalent(
        &self,
        kind: QueueKind,
        current: &QueueDef,
    ) -> Result<(), Error> {
        let subject = self.subject();
        subject.expect_same("durable", self.durable, current.durable)?;
        subject.expect_same(
            "auto_delete",
            self.auto_delete,
            current.settings.auto_delete,
        )?;
        subject.expect_same(
            QUEUE_TYPE,
            queue_type_name(kind),
            queue_type_name(current.settings.kind),
        )?;
        let is_ignored = |argument: &str| kind == QueueKind::Quorum && argument == "x-max-priority";
        let mut compared = Seen::default();
        for (argument, _) in named_fields(self.arguments).chain(named_fields(&current.arguments)) {
            let is_known = Setting::of_argument(argument).is_some()
                || Setting::is_unimplemented_argument(argument);
            if is_known && !is_ignored(argument) && compared.insert(&argument) {
                subject.expect(
                    argument,
                    self.arguments.get(argument),
                    current.arguments.get(argument),
                )?;
            }
        }
        Ok(())
    }

    pub(crate) fn define(&self, kind: QueueKind, queue: QueueRef, policies: &Policies) -> QueueDef {
        let mut arguments = self.arguments.clone();
        arguments.insert(QUEUE_TYPE, Value::from(queue_type_name(kind)));
        let settings = QueueSettings {
            kind,
            survives_restart: self.durable && self.owner.is_none(),
            auto_delete: self.auto_delete,
            ..QueueSettings::default()
        };
        let mut def = QueueDef::new(self.vhost, self.name, queue, self.owner, settings);
        (def.durable, def.arguments) = (self.durable, arguments);
        def.apply_policies(policies);
        def
    }

    fn unfit_for_quorum(&self) -> Option<&'static str> {
        let faults = [
            (!self.durable, "non-durable"),
            (self.owner.is_some(), "exclusive-owner"),
            (self.auto_delete, "auto-delete"),
            (self.server_named, "server-named"),
        ];
        faults
            .into_iter()
            .find_map(|(is_so, fault)| is_so.then_some(fault))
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
    /// What an operator is told that it is. A hidden queue may have the name of one in service.
    pub(crate) fn kind_label(&self) -> &'static str {
        match self.settings.kind {
            _ if self.is_draining() => "deleted queue",
            QueueKind::Quorum => "quorum queue",
            QueueKind::Delay => "delayed exchange",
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
            arguments: Table::default(),
            policy: None,
            operator_policy: None,
            settings,
            metrics: Arc::default(),
        }
    }

    /// What its policy and its operator policy say together.
    pub(crate) fn effective_policy(&self) -> Table {
        policy::merge(self.policy.as_deref(), self.operator_policy.as_deref())
    }

    /// The definition under these policies, unless that is this one.
    pub(super) fn with_policies(&self, policies: &Policies) -> Option<Self> {
        let holds = |kind, held: &Option<Arc<Policy>>| {
            policy::is_same(
                policies
                    .for_queue(kind, &self.name, self.settings.kind)
                    .as_ref(),
                held.as_ref(),
            )
        };
        if holds(PolicyKind::Ordinary, &self.policy)
            && holds(PolicyKind::Operator, &self.operator_policy)
        {
            return None;
        }
        let mut changed = self.clone();
        changed.apply_policies(policies);
        Some(changed)
    }

    fn apply_policies(&mut self, policies: &Policies) {
        self.policy = policies.for_queue(PolicyKind::Ordinary, &self.name, self.settings.kind);
        self.operator_policy =
            policies.for_queue(PolicyKind::Operator, &self.name, self.settings.kind);
        self.settings = Resolved::new(&self.arguments, self.effective_policy(), self.settings.kind)
            .over(&self.settings);
        self.settings.is_salvaged = self.arguments.get(SALVAGED) == Some(&Value::Bool(true));
    }
}

/// The arguments of a queue that is declared for messages whose own queue is not in the catalog.
pub(crate) fn salvage_arguments() -> Table {
    Table::from([(SALVAGED, Value::Bool(true))])
}

/// The value of each setting, by its name in a policy, once arguments and policies have had their say.
struct Resolved(Table);

impl Resolved {
    fn new(arguments: &Table, mut policy: Table, kind: QueueKind) -> Self {
        for (argument, asked) in named_fields(arguments) {
            let Some(setting) = Setting::of_argument(argument) else {
                continue;
            };
            let value = match policy.get(setting.name) {
                // RabbitMQ's one exception to the rule that an argument beats a policy.
                Some(_) if kind == QueueKind::Quorum && setting.name == "overflow" => continue,
                Some(by_policy) => setting.resolve(asked, by_policy),
                None => asked,
            };
            policy.insert(setting.name, value.clone());
        }
        Self(policy)
    }

    /// Keeps the kind and flags of `declared`.
    fn over(&self, declared: &QueueSettings) -> QueueSettings {
        let is_quorum = declared.kind == QueueKind::Quorum;
        let delivery_limit = self
            .integer("delivery-limit")
            .or(is_quorum.then_some(QUORUM_DELIVERY_LIMIT));
        QueueSettings {
            single_active_consumer: self.0.get("single-active-consumer")
                == Some(&Value::Bool(true)),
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
            delivery_limit: delivery_limit.and_then(|limit| limit.try_into().ok()),
            delayed_retry: self.delayed_retry(),
            consumer_timeout: self.duration("consumer-timeout"),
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
            max: self.duration("delayed-retry-max").unwrap_or(min),
        })
    }

    fn integer<T: TryFrom<i64>>(&self, name: &str) -> Option<T> {
        self.0.get(name)?.as_i64()?.try_into().ok()
    }

    fn duration(&self, name: &str) -> Option<Duration> {
        self.integer(name).map(Duration::from_millis)
    }

    fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.as_str()
    }
}
