//! Adapts a policy that mirrored classic queues in RabbitMQ 3, so that it can be imported.
//!
//! Its `ha-*` keys are dropped. Quorum queues ignored the whole policy because of those keys, and
//! must go on ignoring the rest of it, or its limits would start to drop their messages.

use crate::catalog::{ApplyTo, PolicySpec};
use crate::message::{QueueKind, Value};

/// What [`drop_keys`] did to a policy.
pub(super) struct DroppedKeys {
    keys: Vec<String>,
    remainder: Remainder,
}

/// What becomes of the rest of the policy.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Remainder {
    /// It has no other keys.
    Empty,
    /// It applied to no queue and no exchange.
    Unused,
    /// It does not apply to quorum queues even without the dropped keys.
    Unchanged,
    /// Its `apply-to` is narrowed to classic queues.
    ForClassicQueues,
    /// It must apply to exchanges and classic queues, which no `apply-to` can say. So it gains
    /// `queue-mode`, a key that has no effect but makes quorum queues ignore the policy.
    WithQueueMode,
}

/// Removes the mirroring keys and adapts the rest. `None` if the policy has no such keys.
pub(super) fn drop_keys(policy: &mut PolicySpec) -> Option<DroppedKeys> {
    let keys: Vec<String> = policy
        .definition
        .iter()
        .map(|(key, _)| String::from_utf8_lossy(key).into_owned())
        .filter(|key| PolicySpec::is_retired_key(key))
        .collect();
    if keys.is_empty() {
        return None;
    }
    for key in &keys {
        policy.definition.remove(key);
    }
    let remainder = Remainder::of(policy);
    match remainder {
        Remainder::ForClassicQueues => policy.apply_to = ApplyTo::ClassicQueues,
        Remainder::WithQueueMode => policy
            .definition
            .insert("queue-mode", Value::from("default")),
        Remainder::Empty | Remainder::Unused | Remainder::Unchanged => {}
    }
    Some(DroppedKeys { keys, remainder })
}

impl Remainder {
    fn of(policy: &PolicySpec) -> Self {
        if policy.definition.is_empty() {
            return Self::Empty;
        }
        let suits = |kind| policy.unsuitable_key(kind).is_none();
        let has_key_for_exchanges = policy.definition.get("alternate-exchange").is_some();
        match policy.apply_to {
            ApplyTo::Exchanges | ApplyTo::ClassicQueues | ApplyTo::Streams => Self::Unchanged,
            ApplyTo::QuorumQueues => Self::Unused,
            ApplyTo::All | ApplyTo::Queues if !suits(QueueKind::Quorum) => Self::Unchanged,
            ApplyTo::All if has_key_for_exchanges => Self::WithQueueMode,
            ApplyTo::All | ApplyTo::Queues if suits(QueueKind::Classic) => Self::ForClassicQueues,
            ApplyTo::All | ApplyTo::Queues => Self::Unused,
        }
    }
}

impl DroppedKeys {
    pub(super) fn skips_policy(&self) -> bool {
        matches!(self.remainder, Remainder::Empty | Remainder::Unused)
    }

    pub(super) fn warning(&self, label: &str) -> String {
        let rest = match self.remainder {
            Remainder::Empty => "; nothing else was in it, so it is skipped",
            Remainder::Unused => "; with those keys it applied to no queue, so it is skipped",
            Remainder::Unchanged => "",
            Remainder::ForClassicQueues => {
                "; its apply-to is now classic_queues, since those keys kept it from quorum queues"
            }
            Remainder::WithQueueMode => {
                "; it now has queue-mode, which keeps it from quorum queues as those keys did"
            }
        };
        let keys = self.keys.join(", ");
        format!("dropped {keys} from {label}, as classic queues are not mirrored{rest}")
    }
}
