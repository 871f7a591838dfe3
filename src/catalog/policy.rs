//! Policies, which set arguments on all the queues and exchanges whose names they match. One
//! ordinary policy and one operator policy apply to each: those with the highest priority. As in
//! RabbitMQ, a queue skips a whole policy that has a key which does not suit its type.

use std::cmp::Reverse;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::exchange::alternate_in;
use super::policy_index::RequiredText;
use super::setting::{
    Setting, SettingValues, check_retry_delays, named_fields, unsuitable_policy_keys,
};
use super::{Pattern, check_name, key_settings, precondition_failed};
use crate::base::{Error, Name};
use crate::message::{QueueKind, Table, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PolicyKind {
    Ordinary,
    /// Caps what ordinary policies and arguments ask for.
    Operator,
}

/// A policy as an operator states it. A cluster stores this inside a command, so never change a
/// field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PolicySpec {
    pub name: Name,
    pub pattern: String,
    pub apply_to: ApplyTo,
    pub priority: i64,
    pub definition: Table,
}

/// A policy with its pattern compiled.
#[derive(Debug)]
pub(crate) struct Policy {
    pub(crate) spec: PolicySpec,
    pattern: Pattern,
    pub(super) required_text: RequiredText,
    /// The alternate exchange that its definition names.
    pub(super) alternate: Option<Name>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ApplyTo {
    All,
    Exchanges,
    Queues,
    ClassicQueues,
    QuorumQueues,
    /// Matches nothing, since there are none.
    Streams,
}

impl ApplyTo {
    pub(crate) const ALL: [Self; 6] = [
        Self::All,
        Self::Exchanges,
        Self::Queues,
        Self::ClassicQueues,
        Self::QuorumQueues,
        Self::Streams,
    ];

    pub(crate) fn from_name(name: &str) -> Option<Self> {
        Self::ALL
            .into_iter()
            .find(|apply_to| apply_to.name() == name)
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::All => "all",
            Self::Exchanges => "exchanges",
            Self::Queues => "queues",
            Self::ClassicQueues => "classic_queues",
            Self::QuorumQueues => "quorum_queues",
            Self::Streams => "streams",
        }
    }
}

impl PolicySpec {
    pub(super) fn check(&self, kind: PolicyKind) -> Result<(), Error> {
        check_name("a policy's name", &self.name)?;
        if self.definition.is_empty() {
            return Err(precondition_failed(
                "a policy's definition needs at least one key",
            ));
        }
        let invalid = |key: &str, why: String| {
            precondition_failed(format!("invalid policy key '{key}': {why}"))
        };
        for (key, value) in named_fields(&self.definition) {
            let setting = match kind {
                PolicyKind::Ordinary => Setting::of_policy(key),
                PolicyKind::Operator => Setting::of_operator_policy(key),
            };
            let setting = setting.ok_or_else(|| invalid(key, why_unknown(key).into()))?;
            setting
                .check_in_policy(value)
                .map_err(|why| invalid(key, why))?;
        }
        let mut federation_keys =
            named_fields(&self.definition).filter(|(key, _)| key.starts_with("federation-"));
        if let (Some((first, _)), Some((second, _))) =
            (federation_keys.next(), federation_keys.next())
        {
            return Err(invalid(
                second,
                format!("it cannot be combined with {first}"),
            ));
        }
        let pattern = self.definition.get("federation-upstream-pattern");
        if let Some(pattern) = pattern.and_then(Value::as_str) {
            Pattern::new(pattern)
                .map_err(|error| invalid("federation-upstream-pattern", error.text))?;
        }
        key_settings::check_one_source(&self.definition, "")
            .map_err(|conflict| invalid(&conflict.name, conflict.why))?;
        check_retry_delays(&self.definition).map_err(|why| invalid("delayed-retry-max", why))
    }

    /// The key, if any, that makes queues of this type skip the policy. A policy whose `apply-to`
    /// names one type is never skipped, since its author cannot have meant it for another.
    pub(crate) fn unsuitable_key(&self, queue: QueueKind) -> Option<&'static str> {
        if !matches!(self.apply_to, ApplyTo::All | ApplyTo::Queues) {
            return None;
        }
        unsuitable_policy_keys(queue)
            .iter()
            .copied()
            .find(|key| self.definition.get(key).is_some())
    }

    /// Whether a key is about the mirroring of classic queues, which RabbitMQ 4 removed.
    pub(crate) fn is_retired_key(key: &str) -> bool {
        key.starts_with("ha-")
    }
}

fn why_unknown(key: &str) -> &'static str {
    if PolicySpec::is_retired_key(key) {
        "classic queues are not mirrored; use a quorum queue"
    } else if Setting::of_policy(key).is_some() {
        "an operator policy sets only limits"
    } else if key
        .strip_prefix("x-")
        .and_then(Setting::of_policy)
        .is_some()
    {
        "a policy's keys have no 'x-' in front"
    } else {
        "no such setting"
    }
}

impl Policy {
    pub(super) fn new(spec: PolicySpec) -> Result<Self, Error> {
        let pattern = Pattern::new(&spec.pattern)?;
        let tree = pattern.syntax_tree();
        Ok(Self {
            pattern,
            required_text: tree
                .as_ref()
                .map_or(RequiredText::Unknown, RequiredText::of),
            alternate: alternate_in(&spec.definition),
            spec,
        })
    }

    pub(super) fn matches(&self, name: &str) -> bool {
        self.pattern.matches(name.as_bytes())
    }

    /// The policy with the lowest value wins: of those with the highest priority, the first by
    /// name.
    pub(super) fn rank(&self) -> (Reverse<i64>, &Name) {
        (Reverse(self.spec.priority), &self.spec.name)
    }

    pub(super) fn suits_exchanges(&self) -> bool {
        matches!(self.spec.apply_to, ApplyTo::All | ApplyTo::Exchanges)
    }

    pub(super) fn suits_queues(&self, kind: QueueKind) -> bool {
        let of_its_type = match kind {
            QueueKind::Classic => ApplyTo::ClassicQueues,
            QueueKind::Quorum => ApplyTo::QuorumQueues,
            QueueKind::Holding | QueueKind::Reply => return false,
        };
        [ApplyTo::All, ApplyTo::Queues, of_its_type].contains(&self.spec.apply_to)
            && self.spec.unsuitable_key(kind).is_none()
    }
}

/// What an ordinary policy and an operator policy say together.
pub(super) fn merge<'a>(
    ordinary: Option<&'a Arc<Policy>>,
    operator: Option<&'a Arc<Policy>>,
) -> SettingValues<'a> {
    let fields = |policy: Option<&'a Arc<Policy>>| {
        let policies = policy.into_iter();
        policies.flat_map(|policy| named_fields(&policy.spec.definition))
    };
    let mut merged: SettingValues = fields(ordinary).collect();
    for (key, cap) in fields(operator) {
        let value = match (Setting::of_policy(key), merged.get(key)) {
            (Some(setting), Some(asked)) => setting.resolve(cap, asked),
            _ => cap,
        };
        merged.set(key, value);
    }
    merged
}
