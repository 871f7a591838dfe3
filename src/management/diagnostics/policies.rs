//! Finds the policies that queues ignore because one of their keys does not suit the queue type.

use crate::base::Name;
use crate::catalog::{PolicyKind, QueueDef, Vhost, queue_type_name};
use crate::management::format::counted;
use crate::message::QueueKind;

/// One policy, and the queues of one type that it would apply to but for one key.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct PassedOver {
    pub(crate) policy: Name,
    kind: PolicyKind,
    key: &'static str,
    queue_type: QueueKind,
    first_queue: Name,
    queue_count: u64,
}

impl PassedOver {
    /// Looks at one queue if `only` names it, and otherwise at all of the vhost's.
    pub(crate) fn find(vhost: &Vhost, only: Option<&QueueDef>) -> Vec<Self> {
        let mut found = Vec::new();
        for kind in [PolicyKind::Ordinary, PolicyKind::Operator] {
            for policy in vhost.policies(kind) {
                for queue_type in [QueueKind::Classic, QueueKind::Quorum] {
                    // Most policies stop here, so most vhosts need no pass over their queues.
                    let Some(key) = policy.spec.unsuitable_key(queue_type) else {
                        continue;
                    };
                    let candidates: Vec<&QueueDef> = match only {
                        Some(queue) => vec![queue],
                        None => vhost.queues().map(|queue| &**queue).collect(),
                    };
                    let mut queues = candidates.into_iter().filter(|queue| {
                        queue.settings.kind == queue_type
                            && vhost.is_passed_over(kind, policy, queue)
                    });
                    if let Some(first) = queues.next() {
                        found.push(Self {
                            policy: policy.spec.name.clone(),
                            kind,
                            key,
                            queue_type,
                            first_queue: first.name.clone(),
                            queue_count: 1 + queues.count() as u64,
                        });
                    }
                }
            }
        }
        found
    }

    pub(crate) fn describe(&self) -> String {
        let Self {
            policy,
            key,
            first_queue,
            ..
        } = self;
        let noun = match self.kind {
            PolicyKind::Ordinary => "Policy",
            PolicyKind::Operator => "Operator policy",
        };
        let others = match self.queue_count - 1 {
            0 => String::new(),
            count => format!(" and {}", counted(count, "other queue")),
        };
        let queue_type = queue_type_name(self.queue_type);
        format!(
            "{noun} '{policy}' matches queue '{first_queue}'{others}, but none of it applies \
             there, because its key '{key}' does not suit {queue_type} queues. Give each type of \
             queue a policy of its own, with apply-to classic_queues or quorum_queues."
        )
    }
}
