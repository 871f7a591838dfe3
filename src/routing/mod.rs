//! Matches a message against the bindings of one exchange. A router is persistent: a clone is O(1)
//! and shares its structure, and a change costs O(log n). Following a match to the next exchange is
//! the catalog's job.

mod arguments;
mod consistent_hash;
mod headers;
mod seen;
mod small_map;
mod target;
#[cfg(test)]
mod tests;
mod topic;

use std::sync::Arc;

pub(crate) use self::arguments::{BindingArguments, same_value};
pub(crate) use self::consistent_hash::HashOn;
use self::consistent_hash::WeightedTargets;
use self::headers::HeaderBindings;
pub(crate) use self::seen::Seen;
pub(crate) use self::small_map::SmallMap;
pub(crate) use self::target::Target;
use self::target::Targets;
use self::topic::Trie;
use crate::message::Properties;

/// A persistent hash map with a fast hasher that is seeded at random.
pub(crate) type HashMap<K, V> =
    imbl::GenericHashMap<K, V, foldhash::fast::RandomState, imbl::shared_ptr::DefaultSharedPtr>;

/// How an exchange chooses among its bindings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Matching {
    Direct,
    Fanout,
    Topic,
    Headers,
    ConsistentHash(HashOn),
}

/// One binding, as a router needs it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rule<'a> {
    pub(crate) key: &'a [u8],
    pub(crate) arguments: &'a BindingArguments,
    pub(crate) target: &'a Target,
    /// The name of the queue or exchange. Unlike a queue's id, it is the same wherever the topology
    /// is declared.
    pub(crate) target_name: &'a str,
}

/// Why an exchange cannot take a binding.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum InvalidRule {
    #[error("invalid x-match: expected the string all, any, all-with-x or any-with-x")]
    MatchMode,
    #[error(
        "the binding key of a consistent hash exchange is its weight, an integer from 1 to {}",
        consistent_hash::MAX_WEIGHT
    )]
    Weight,
}

/// The bindings of one exchange, indexed in the way that suits its type.
#[derive(Clone, Debug)]
pub(crate) struct Router(Index);

#[derive(Clone, Debug)]
enum Index {
    Direct(SmallMap<Arc<[u8]>, Targets>),
    Fanout(Targets),
    Topic(Trie),
    Headers(HeaderBindings),
    ConsistentHash(HashOn, WeightedTargets),
}

impl Router {
    pub(crate) fn new(matching: &Matching) -> Self {
        Self(match matching {
            Matching::Direct => Index::Direct(SmallMap::default()),
            Matching::Fanout => Index::Fanout(Targets::default()),
            Matching::Topic => Index::Topic(Trie::default()),
            Matching::Headers => Index::Headers(HeaderBindings::default()),
            Matching::ConsistentHash(on) => {
                Index::ConsistentHash(on.clone(), WeightedTargets::default())
            }
        })
    }

    /// Adds a rule, or changes nothing. A rule that is added twice must be removed twice.
    pub(crate) fn add(&mut self, rule: Rule) -> Result<(), InvalidRule> {
        match &mut self.0 {
            Index::Direct(keys) => keys
                .get_or_insert(rule.key.into(), Targets::default)
                .add(rule.target),
            Index::Fanout(targets) => targets.add(rule.target),
            Index::Topic(trie) => trie.add(rule.key, rule.target),
            Index::Headers(bindings) => bindings.add(rule)?,
            Index::ConsistentHash(_, targets) => targets.add(rule)?,
        }
        Ok(())
    }

    pub(crate) fn remove(&mut self, rule: Rule) {
        match &mut self.0 {
            Index::Direct(keys) => keys.update_or_remove(rule.key, |targets| {
                targets.remove(rule.target);
                !targets.is_empty()
            }),
            Index::Fanout(targets) => targets.remove(rule.target),
            Index::Topic(trie) => trie.remove(rule.key, rule.target),
            Index::Headers(bindings) => bindings.remove(rule),
            Index::ConsistentHash(_, targets) => targets.remove(rule),
        }
    }

    /// Calls `found` with the target of each matching rule, so perhaps more than once with the same
    /// one. `keys` holds the routing key, then those of the CC and BCC headers.
    #[inline]
    pub(crate) fn route<'a>(
        &'a self,
        keys: &[&[u8]],
        properties: &Properties,
        found: &mut impl FnMut(&'a Target),
    ) {
        match &self.0 {
            Index::Direct(targets_by_key) => {
                for &key in keys {
                    if let Some(targets) = targets_by_key.get(key) {
                        targets.for_each(found);
                    }
                }
            }
            Index::Fanout(targets) => targets.for_each(found),
            Index::Topic(trie) => {
                for key in keys {
                    trie.route(key, found);
                }
            }
            Index::Headers(bindings) => bindings.route(properties.headers, found),
            Index::ConsistentHash(on, targets) => {
                let routing_key = keys.first().copied().unwrap_or_default();
                if let Some(target) = targets.choose(on.hash(routing_key, properties)) {
                    found(target);
                }
            }
        }
    }
}
