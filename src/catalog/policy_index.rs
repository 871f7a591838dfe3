//! Finds the policies that match a name without trying each pattern.
//!
//! Nearly every pattern has some literal text that a matching name must contain. The index finds
//! those texts in a name in one pass, and only their patterns are then tried. It may name a pattern
//! that does not match, and must never leave out one that does.

use std::sync::Arc;

use fancy_regex::{Assertion, Expr};
use smallvec::SmallVec;

use super::{MAX_NAME_BYTES, Policy};
use crate::base::Name;

/// Text that is in every name which a pattern matches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum RequiredText {
    AtStart(Name),
    Anywhere(Name),
    Unknown,
}

impl RequiredText {
    pub(super) fn of(pattern: &Expr) -> Self {
        // A verb can end a match before the rest of the pattern has been tried.
        if pattern.has_descendant_or_self(|part| matches!(part, Expr::BacktrackingControlVerb(_))) {
            return Self::Unknown;
        }
        let mut parts = Vec::new();
        push_in_sequence(pattern, &mut parts);
        if let [Expr::Assertion(Assertion::StartText), rest @ ..] = parts.as_slice() {
            let prefix = leading_literals(rest);
            if !prefix.is_empty() {
                return Self::AtStart(prefix.into());
            }
        }
        let runs = parts.split(|part| as_literal(part).is_none());
        match runs.map(leading_literals).max_by_key(String::len) {
            Some(longest) if !longest.is_empty() => Self::Anywhere(longest.into()),
            _ => Self::Unknown,
        }
    }

    /// What every matching name starts with. It may be empty.
    pub(super) fn prefix(&self) -> Name {
        match self {
            Self::AtStart(prefix) => prefix.clone(),
            Self::Anywhere(_) | Self::Unknown => Name::default(),
        }
    }
}

/// Collects the parts of a pattern that must all match, one after the other.
fn push_in_sequence<'a>(pattern: &'a Expr, parts: &mut Vec<&'a Expr>) {
    match pattern {
        Expr::Concat(children) => {
            for child in children {
                push_in_sequence(child, parts);
            }
        }
        Expr::Group(child) => push_in_sequence(child, parts),
        _ => parts.push(pattern),
    }
}

/// The text of the literals that `parts` begins with, cut to the length of the longest name.
fn leading_literals(parts: &[&Expr]) -> String {
    let mut text: String = parts.iter().map_while(|part| as_literal(part)).collect();
    text.truncate(MAX_NAME_BYTES);
    text
}

/// Only ASCII counts, since that is the same whether a pattern is read as bytes or as characters.
fn as_literal(part: &Expr) -> Option<&str> {
    match part {
        Expr::Literal { val, casei: false } if val.is_ascii() => Some(val),
        _ => None,
    }
}

/// A list of policies, indexed by their [`RequiredText`].
#[derive(Debug)]
pub(super) struct PolicyIndex {
    policies: Vec<Arc<Policy>>,
    at_start: TextTrie,
    anywhere: TextTrie,
    /// The positions of the policies that must be tried for every name, in order.
    unindexed: Vec<usize>,
}

/// Positions in the list of policies.
type Positions = SmallVec<[usize; 4]>;

impl PolicyIndex {
    pub(super) fn new(policies: Vec<Arc<Policy>>) -> Self {
        let mut at_start = TextTrie::default();
        let mut anywhere = TextTrie::default();
        let mut unindexed = Vec::new();
        for (position, policy) in policies.iter().enumerate() {
            match &policy.required_text {
                RequiredText::AtStart(text) => at_start.insert(text, position),
                RequiredText::Anywhere(text) => anywhere.insert(text, position),
                RequiredText::Unknown => unindexed.push(position),
            }
        }
        Self {
            policies,
            at_start,
            anywhere,
            unindexed,
        }
    }

    pub(super) fn policies(&self) -> &[Arc<Policy>] {
        &self.policies
    }

    /// How many patterns a search may have to try whatever the name is.
    pub(super) fn unindexed_count(&self) -> usize {
        self.unindexed.len()
    }

    /// The position of the first policy that is eligible and matches `name`.
    pub(super) fn find(&self, name: &str, is_eligible: impl Fn(&Policy) -> bool) -> Option<usize> {
        let mut candidates = Positions::new();
        self.at_start.find_at(name.as_bytes(), &mut candidates);
        if !self.anywhere.is_empty() {
            for start in 0..name.len() {
                let rest = &name.as_bytes()[start..];
                self.anywhere.find_at(rest, &mut candidates);
            }
        }
        candidates.sort_unstable();
        candidates.dedup();

        let applies = |&position: &usize| {
            let policy = &self.policies[position];
            is_eligible(policy) && policy.matches(name)
        };
        let indexed = candidates.into_iter().find(applies);
        let unindexed = self.unindexed.iter().copied();
        unindexed
            .take_while(|&position| indexed.is_none_or(|found| position < found))
            .find(applies)
            .or(indexed)
    }
}

/// Texts, each with the position of a policy. The first node is the root.
#[derive(Debug)]
struct TextTrie(Vec<TrieNode>);

#[derive(Debug, Default)]
struct TrieNode {
    /// The index of the node that each byte leads to.
    children: SmallVec<[(u8, usize); 1]>,
    /// Of the texts that end here.
    positions: Vec<usize>,
}

impl Default for TextTrie {
    fn default() -> Self {
        Self(vec![TrieNode::default()])
    }
}

impl TextTrie {
    fn is_empty(&self) -> bool {
        self.0.len() == 1
    }

    fn insert(&mut self, text: &str, position: usize) {
        debug_assert!(!text.is_empty());
        let mut node = 0;
        for byte in text.bytes() {
            node = self.child(node, byte).unwrap_or_else(|| {
                let child = self.0.len();
                self.0.push(TrieNode::default());
                self.0[node].children.push((byte, child));
                child
            });
        }
        self.0[node].positions.push(position);
    }

    /// Adds the positions of the texts that `bytes` starts with.
    fn find_at(&self, bytes: &[u8], found: &mut Positions) {
        let mut node = 0;
        for &byte in bytes {
            let Some(child) = self.child(node, byte) else {
                return;
            };
            found.extend(self.0[child].positions.iter().copied());
            node = child;
        }
    }

    fn child(&self, node: usize, byte: u8) -> Option<usize> {
        let mut children = self.0[node].children.iter();
        children.find_map(|&(label, child)| (label == byte).then_some(child))
    }
}
