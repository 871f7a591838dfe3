//! Matches a message against the bindings of one exchange. A router is persistent: a clone is O(1)
//! and shares its structure, and a change costs O(log n). Following a match to the next exchange is
//! the catalog's job.
//!
//! Every search counts its [`Steps`], and can pause when they run out. A shard's
//! [`RoutingBudget`] says how many there are.

mod arguments;
mod budget;
mod consistent_hash;
mod direct;
mod headers;
mod hops;
mod seen;
mod small_map;
mod sorted_map;
mod steps;
mod target;
#[cfg(test)]
mod tests;
mod topic;

pub(crate) use self::arguments::{BindingArguments, same_value};
pub use self::budget::RoutingBudget;
pub(crate) use self::budget::{Allowance, FREE_STEPS, RoutingShare};
pub(crate) use self::consistent_hash::{Draws, HashOn};
use self::consistent_hash::{HashSearch, WeightedTargets};
use self::direct::{DirectIndex, DirectSearch};
use self::headers::{HeadersIndex, HeadersSearch};
pub(crate) use self::hops::{HopLimit, RECEIVED_FROM, is_hop_at};
pub(crate) use self::seen::Seen;
pub(crate) use self::small_map::SmallMap;
pub(crate) use self::steps::{Progress, Steps};
pub(crate) use self::target::Target;
use self::target::{LongLists, Matches, Targets};
use self::topic::{TopicSearch, Trie};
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
    /// Chooses one binding, and gives all the same chance whatever their keys are.
    OneOf(HashOn),
    /// A fanout that leaves out the messages which must not cross a federation link.
    WithinHops(HopLimit),
}

impl Matching {
    /// Whether a message's properties have no part in it.
    #[inline]
    pub(crate) fn reads_only_keys(&self) -> bool {
        match self {
            Self::Direct | Self::Fanout | Self::Topic => true,
            Self::Headers | Self::WithinHops(_) => false,
            Self::ConsistentHash(on) | Self::OneOf(on) => matches!(on, HashOn::RoutingKey),
        }
    }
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

/// What a message is routed by.
#[derive(Clone, Copy)]
pub(crate) struct Subject<'m> {
    /// The routing key, then those of the CC and BCC headers.
    pub(crate) keys: &'m [&'m [u8]],
    pub(crate) properties: &'m Properties<'m>,
}

/// The bindings of one exchange, indexed in the way that suits its type.
#[derive(Clone, Debug)]
pub(crate) struct Router(Index);

#[derive(Clone, Debug)]
enum Index {
    Direct(DirectIndex),
    Fanout(Targets),
    Topic(Trie),
    Headers(HeadersIndex),
    ConsistentHash(HashOn, WeightedTargets),
    WithinHops(HopLimit, Targets),
}

impl Router {
    pub(crate) fn new(matching: &Matching) -> Self {
        Self(match matching {
            Matching::Direct => Index::Direct(DirectIndex::default()),
            Matching::Fanout => Index::Fanout(Targets::default()),
            Matching::WithinHops(limit) => Index::WithinHops(limit.clone(), Targets::default()),
            Matching::Topic => Index::Topic(Trie::default()),
            Matching::Headers => Index::Headers(HeadersIndex::default()),
            Matching::ConsistentHash(on) => {
                Index::ConsistentHash(on.clone(), WeightedTargets::default())
            }
            Matching::OneOf(on) => Index::ConsistentHash(on.clone(), WeightedTargets::equal()),
        })
    }

    /// Adds a rule, or changes nothing. A rule that is added twice must be removed twice.
    pub(crate) fn add(&mut self, rule: Rule) -> Result<(), InvalidRule> {
        match &mut self.0 {
            Index::Direct(index) => index.add(rule.key, rule.target),
            Index::Fanout(targets) | Index::WithinHops(_, targets) => targets.add(rule.target),
            Index::Topic(trie) => trie.add(rule.key, rule.target),
            Index::Headers(index) => index.add(rule)?,
            Index::ConsistentHash(_, targets) => targets.add(rule)?,
        }
        Ok(())
    }

    /// The rule must have been added.
    pub(crate) fn remove(&mut self, rule: Rule) {
        match &mut self.0 {
            Index::Direct(index) => index.remove(rule.key, rule.target),
            Index::Fanout(targets) | Index::WithinHops(_, targets) => targets.remove(rule.target),
            Index::Topic(trie) => trie.remove(rule.key, rule.target),
            Index::Headers(index) => index.remove(rule),
            Index::ConsistentHash(_, targets) => targets.remove(rule),
        }
    }

    /// Calls `found` with the target of each matching rule, so perhaps more than once with the same
    /// one. If the steps run out, it returns the rest of the search.
    #[inline(always)]
    #[must_use]
    pub(crate) fn route<'a>(
        &'a self,
        subject: Subject,
        steps: &mut Steps,
        found: &mut impl FnMut(&'a Target),
    ) -> Option<PausedSearch<'a>> {
        let mut long_lists = None;
        let matches = &mut Matches {
            found: &mut *found,
            steps: &mut *steps,
            long_lists: &mut long_lists,
        };
        let search = self.start(subject, matches);
        if search.is_none() && long_lists.is_none() {
            return None;
        }
        PausedSearch { search, long_lists }.resume(subject, steps, found)
    }

    /// Returns the search if it pauses. It stays on the stack until then.
    #[inline(always)]
    fn start<'a>(
        &'a self,
        subject: Subject,
        matches: &mut Matches<'a, '_, impl FnMut(&'a Target)>,
    ) -> Option<Box<Search<'a>>> {
        let Subject { keys, properties } = subject;
        let paused = match &self.0 {
            Index::Direct(index) => {
                let mut search = DirectSearch::new(index);
                if search.advance(keys, matches) == Progress::Done {
                    return None;
                }
                Search::Direct(search)
            }
            Index::Fanout(targets) => {
                matches.add(targets);
                return None;
            }
            Index::WithinHops(limit, targets) => {
                let headers = properties.headers.unwrap_or_default();
                matches.steps.spend_on_table(headers);
                if limit.admits(headers) {
                    matches.add(targets);
                }
                return None;
            }
            Index::Topic(trie) => {
                let mut search = TopicSearch::new(trie);
                if search.advance(keys, matches) == Progress::Done {
                    return None;
                }
                Search::Topic(search)
            }
            Index::Headers(index) => {
                let headers = properties.headers.unwrap_or_default();
                let mut search = HeadersSearch::new(index, headers, matches.steps);
                if search.advance(matches) == Progress::Done {
                    return None;
                }
                Search::Headers(search)
            }
            Index::ConsistentHash(on, targets) => {
                let routing_key = keys.first().copied().unwrap_or_default();
                let hash = on.hash(routing_key, properties, matches.steps);
                let mut search = HashSearch::new(targets, hash);
                if search.advance(matches) == Progress::Done {
                    return None;
                }
                Search::ConsistentHash(search)
            }
        };
        Some(Box::new(paused))
    }
}

/// What is left of a call of [`Router::route`].
pub(crate) struct PausedSearch<'a> {
    /// `None` once all matches are known, and only their targets remain to be reported.
    search: Option<Box<Search<'a>>>,
    long_lists: Option<Box<LongLists<'a>>>,
}

enum Search<'a> {
    Direct(DirectSearch<'a>),
    Topic(TopicSearch<'a>),
    Headers(HeadersSearch<'a>),
    ConsistentHash(HashSearch<'a>),
}

impl<'a> PausedSearch<'a> {
    /// Goes on as [`Router::route`] does. It must be given the same subject.
    #[inline(never)]
    #[must_use]
    pub(crate) fn resume(
        mut self,
        subject: Subject,
        steps: &mut Steps,
        found: &mut impl FnMut(&'a Target),
    ) -> Option<Self> {
        if let Some(search) = &mut self.search {
            let matches = &mut Matches {
                found: &mut *found,
                steps: &mut *steps,
                long_lists: &mut self.long_lists,
            };
            let progress = match &mut **search {
                Search::Direct(search) => search.advance(subject.keys, matches),
                Search::Topic(search) => search.advance(subject.keys, matches),
                Search::Headers(search) => search.advance(matches),
                Search::ConsistentHash(search) => search.advance(matches),
            };
            if progress == Progress::Paused {
                return Some(self);
            }
            self.search = None;
        }
        match self.long_lists.as_mut()?.advance(steps, found) {
            Progress::Done => None,
            Progress::Paused => Some(self),
        }
    }
}
