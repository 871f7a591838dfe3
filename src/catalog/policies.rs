//! The policies of a vhost, and which of them applies to a queue or an exchange.
//!
//! The catalog stores a policy and nothing that follows from it. So a change of policy touches no
//! queue and no exchange here, however many it matches, and is whole or absent in every snapshot.
//! Readers ask the [`Vhost`] for what is in effect, and shards are told by a
//! [`PolicyChange`](super::PolicyChange).

use std::borrow::Cow;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use imbl::OrdMap;

use super::policy::merge;
use super::policy_index::PolicyIndex;
use super::{Exchange, Policy, PolicyKind, QueueDef, Vhost};
use crate::base::Name;
use crate::message::{QueueSettings, Table};

/// The policies of one vhost.
#[derive(Clone, Debug, Default)]
pub(super) struct Policies {
    ordinary: PolicySet,
    operator: PolicySet,
}

/// The policies of one kind.
#[derive(Clone, Debug, Default)]
pub(super) struct PolicySet {
    by_name: OrdMap<Name, Arc<Policy>>,
    /// Built when it is first needed, so that a replay or an import builds it once.
    ranking: Arc<OnceLock<Ranking>>,
}

/// The policies of a set, with the one that outranks all others first.
#[derive(Debug)]
struct Ranking {
    /// No other ranking of this process has it, and it is never 0.
    id: u32,
    index: PolicyIndex,
}

/// The result of the last search for one queue's or one exchange's policy of one kind.
///
/// The upper half is the id of the [`Ranking`] that was searched, and the lower half is the
/// position that was found. Snapshots with different policies share a memo, so it counts only for
/// that id.
#[derive(Debug, Default)]
pub(super) struct PolicyMemo(AtomicU64);

impl Clone for PolicyMemo {
    fn clone(&self) -> Self {
        Self(self.0.load(Ordering::Relaxed).into())
    }
}

impl Policies {
    pub(super) fn of(&self, kind: PolicyKind) -> &PolicySet {
        match kind {
            PolicyKind::Ordinary => &self.ordinary,
            PolicyKind::Operator => &self.operator,
        }
    }

    pub(super) fn of_mut(&mut self, kind: PolicyKind) -> &mut PolicySet {
        match kind {
            PolicyKind::Ordinary => &mut self.ordinary,
            PolicyKind::Operator => &mut self.operator,
        }
    }

    /// How many patterns may have to be tried for a queue, whatever its name is.
    pub(super) fn unindexed_count(&self) -> usize {
        let count = |set: &PolicySet| set.ranking().index.unindexed_count();
        count(&self.ordinary) + count(&self.operator)
    }
}

impl PolicySet {
    pub(super) fn insert(&mut self, policy: Policy) {
        self.by_name
            .insert(policy.spec.name.clone(), Arc::new(policy));
        self.ranking = Arc::default();
    }

    pub(super) fn remove(&mut self, name: &str) {
        self.by_name.remove(name);
        self.ranking = Arc::default();
    }

    /// The policies that `other` lacks, or has in another form.
    pub(super) fn differing_from<'a>(
        &'a self,
        other: &'a Self,
    ) -> impl Iterator<Item = &'a Arc<Policy>> {
        self.by_name.values().filter(|policy| {
            let namesake = other.by_name.get(&policy.spec.name);
            namesake.is_none_or(|namesake| namesake.spec != policy.spec)
        })
    }

    fn ranking(&self) -> &Ranking {
        // An id only tells whether a memo is current, so its value decides nothing.
        static NEXT_ID: AtomicU32 = AtomicU32::new(1);
        self.ranking.get_or_init(|| {
            let mut policies: Vec<_> = self.by_name.values().cloned().collect();
            policies.sort_unstable_by(|one, other| one.rank().cmp(&other.rank()));
            Ranking {
                id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
                index: PolicyIndex::new(policies),
            }
        })
    }

    /// The policy of the highest rank that is eligible and matches `name`. A memo must always come
    /// with the same name and the same test.
    fn best(
        &self,
        name: &str,
        memo: &PolicyMemo,
        is_eligible: impl Fn(&Policy) -> bool,
    ) -> Option<&Arc<Policy>> {
        if self.by_name.is_empty() {
            return None;
        }
        let Ranking { id, index } = self.ranking();
        let mut result = memo.0.load(Ordering::Relaxed);
        if result >> u32::BITS != u64::from(*id) {
            let past_the_end = index.policies().len();
            let position = index.find(name, is_eligible).unwrap_or(past_the_end);
            result = (u64::from(*id) << u32::BITS) | position as u64;
            memo.0.store(result, Ordering::Relaxed);
        }
        index.policies().get(result as u32 as usize)
    }
}

impl Vhost {
    pub(crate) fn policy(&self, kind: PolicyKind, name: &str) -> Option<&Arc<Policy>> {
        self.policies.of(kind).by_name.get(name)
    }

    /// In the order of their names.
    pub(crate) fn policies(&self, kind: PolicyKind) -> impl Iterator<Item = &Arc<Policy>> {
        self.policies.of(kind).by_name.values()
    }

    /// The default exchange takes no policy.
    pub(crate) fn exchange_policy(&self, exchange: &Exchange) -> Option<&Arc<Policy>> {
        let is_eligible = |policy: &Policy| !exchange.name.is_empty() && policy.suits_exchanges();
        self.policies
            .ordinary
            .best(&exchange.name, &exchange.policy_memo, is_eligible)
    }

    /// The exchange that gets the messages which match no binding of `exchange`. An argument takes
    /// precedence over a policy.
    pub(crate) fn alternate_of<'a>(&'a self, exchange: &'a Exchange) -> Option<&'a Name> {
        let by_policy = || self.exchange_policy(exchange)?.alternate.as_ref();
        exchange.declared_alternate.as_ref().or_else(by_policy)
    }

    /// A draining queue takes no policy: it keeps the settings that it had when it was deleted.
    pub(crate) fn queue_policy(&self, kind: PolicyKind, queue: &QueueDef) -> Option<&Arc<Policy>> {
        let memo = match kind {
            PolicyKind::Ordinary => &queue.policy_memo,
            PolicyKind::Operator => &queue.operator_policy_memo,
        };
        let is_eligible =
            |policy: &Policy| !queue.is_draining() && policy.suits_queues(queue.settings.kind);
        self.policies.of(kind).best(&queue.name, memo, is_eligible)
    }

    /// What a queue's policy and its operator policy say together.
    pub(crate) fn effective_policy(&self, queue: &QueueDef) -> Table {
        let ordinary = self.queue_policy(PolicyKind::Ordinary, queue);
        let operator = self.queue_policy(PolicyKind::Operator, queue);
        merge(ordinary, operator).to_table()
    }

    /// What is in effect for one of this vhost's queues, given its arguments and both policies.
    pub(crate) fn settings_of<'a>(&self, queue: &'a QueueDef) -> Cow<'a, QueueSettings> {
        let ordinary = self.queue_policy(PolicyKind::Ordinary, queue);
        let operator = self.queue_policy(PolicyKind::Operator, queue);
        if ordinary.is_none() && operator.is_none() {
            return Cow::Borrowed(&queue.settings);
        }
        Cow::Owned(queue.settings_under(merge(ordinary, operator)))
    }

    /// Whether `policy`, which is of `kind`, would apply to the queue if it had no unsuitable key.
    pub(crate) fn is_passed_over(
        &self,
        kind: PolicyKind,
        policy: &Policy,
        queue: &QueueDef,
    ) -> bool {
        let applied = self.queue_policy(kind, queue);
        policy.spec.unsuitable_key(queue.settings.kind).is_some()
            && applied.is_none_or(|applied| policy.rank() < applied.rank())
            && policy.matches(&queue.name)
    }
}
