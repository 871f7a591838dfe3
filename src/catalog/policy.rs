//! Policies, which set arguments on all the queues and exchanges whose names they match. One
//! ordinary policy and one operator policy apply to each: those with the highest priority. As in
//! RabbitMQ, a queue skips a whole policy that has a key which does not suit its type.

use std::sync::Arc;

use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::setting::{Setting, check_retry_delays, named_fields, unsuitable_policy_keys};
use super::{Pattern, QueueDef, check_name, precondition_failed};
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
            setting.check(value).map_err(|why| invalid(key, why))?;
        }
        check_retry_delays(&self.definition, "")
            .map_err(|setting| invalid(&setting.name, setting.why))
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
    } else if key.starts_with("federation-") || key.starts_with("stream-") || key == "max-age" {
        "Lepus has no federation and no streams"
    } else {
        "no such setting"
    }
}

impl Policy {
    pub(super) fn new(spec: PolicySpec) -> Result<Self, Error> {
        Ok(Self {
            pattern: Pattern::new(&spec.pattern)?,
            spec,
        })
    }

    /// Whether this policy, which is of `kind`, would apply to the queue if it had no unsuitable
    /// key.
    pub(crate) fn is_passed_over_by(&self, kind: PolicyKind, queue: &QueueDef) -> bool {
        let applied = match kind {
            PolicyKind::Ordinary => &queue.policy,
            PolicyKind::Operator => &queue.operator_policy,
        };
        self.spec.unsuitable_key(queue.settings.kind).is_some()
            && applied.as_ref().is_none_or(|other| self.outranks(other))
            && self.pattern.matches(queue.name.as_bytes())
    }

    /// Of equal priorities the first name wins.
    fn outranks(&self, other: &Self) -> bool {
        let by_priority = self.spec.priority.cmp(&other.spec.priority);
        let by_name = || other.spec.name.cmp(&self.spec.name);
        by_priority.then_with(by_name).is_gt()
    }
}

/// The policies of one vhost, by name.
#[derive(Clone, Debug, Default)]
pub(super) struct Policies {
    ordinary: OrdMap<Name, Arc<Policy>>,
    operator: OrdMap<Name, Arc<Policy>>,
}

impl Policies {
    pub(crate) fn of(&self, kind: PolicyKind) -> &OrdMap<Name, Arc<Policy>> {
        match kind {
            PolicyKind::Ordinary => &self.ordinary,
            PolicyKind::Operator => &self.operator,
        }
    }

    pub(crate) fn of_mut(&mut self, kind: PolicyKind) -> &mut OrdMap<Name, Arc<Policy>> {
        match kind {
            PolicyKind::Ordinary => &mut self.ordinary,
            PolicyKind::Operator => &mut self.operator,
        }
    }

    pub(crate) fn for_exchange(&self, name: &str) -> Option<Arc<Policy>> {
        // The default exchange takes no policy.
        if name.is_empty() {
            return None;
        }
        self.best(PolicyKind::Ordinary, name, |spec| {
            matches!(spec.apply_to, ApplyTo::All | ApplyTo::Exchanges)
        })
    }

    pub(crate) fn for_queue(
        &self,
        kind: PolicyKind,
        name: &str,
        queue: QueueKind,
    ) -> Option<Arc<Policy>> {
        let of_its_type = match queue {
            QueueKind::Classic => ApplyTo::ClassicQueues,
            QueueKind::Quorum => ApplyTo::QuorumQueues,
            QueueKind::Delay | QueueKind::Reply => return None,
        };
        self.best(kind, name, |spec| {
            [ApplyTo::All, ApplyTo::Queues, of_its_type].contains(&spec.apply_to)
                && spec.unsuitable_key(queue).is_none()
        })
    }

    fn best(
        &self,
        kind: PolicyKind,
        name: &str,
        is_eligible: impl Fn(&PolicySpec) -> bool,
    ) -> Option<Arc<Policy>> {
        let mut best: Option<&Arc<Policy>> = None;
        for policy in self.of(kind).values() {
            if best.is_none_or(|best| policy.outranks(best))
                && is_eligible(&policy.spec)
                && policy.pattern.matches(name.as_bytes())
            {
                best = Some(policy);
            }
        }
        best.cloned()
    }
}

/// What an ordinary policy and an operator policy say together.
pub(super) fn merge(ordinary: Option<&Policy>, operator: Option<&Policy>) -> Table {
    let mut merged = ordinary
        .map(|policy| policy.spec.definition.clone())
        .unwrap_or_default();
    for (key, cap) in operator
        .iter()
        .flat_map(|policy| named_fields(&policy.spec.definition))
    {
        let value: Value = match (Setting::of_policy(key), merged.get(key)) {
            (Some(setting), Some(asked)) => setting.resolve(cap, asked).clone(),
            _ => cap.clone(),
        };
        merged.insert(key, value);
    }
    merged
}

/// Compares by identity, which is enough because a changed policy is a new allocation.
pub(super) fn is_same(a: Option<&Arc<Policy>>, b: Option<&Arc<Policy>>) -> bool {
    a.map(Arc::as_ptr) == b.map(Arc::as_ptr)
}
