//! Topic patterns in a persistent trie. A match visits each node at most once for each word of the
//! key, however many `#` the patterns hold.

use std::sync::Arc;

use smallvec::SmallVec;

use super::target::Targets;
use super::{Seen, SmallMap, Target};

type Words<'a> = SmallVec<[&'a [u8]; 8]>;

#[derive(Clone, Debug, Default)]
pub(super) struct Trie(Arc<Node>);

#[derive(Clone, Debug, Default)]
struct Node {
    /// The targets of the patterns that end here.
    targets: Targets,
    literals: SmallMap<Arc<[u8]>, Arc<Node>>,
    /// What follows `*`.
    one_word: Option<Arc<Node>>,
    /// What follows `#`.
    any_words: Option<Arc<Node>>,
}

impl Trie {
    pub(crate) fn add(&mut self, pattern: &[u8], target: &Target) {
        let mut node = Arc::make_mut(&mut self.0);
        for word in words(pattern) {
            let child = match word {
                b"*" => node.one_word.get_or_insert_default(),
                b"#" => node.any_words.get_or_insert_default(),
                literal => node.literals.get_or_insert(literal.into(), Arc::default),
            };
            node = Arc::make_mut(child);
        }
        node.targets.add(target);
    }

    pub(crate) fn remove(&mut self, pattern: &[u8], target: &Target) {
        Arc::make_mut(&mut self.0).remove(&words(pattern), target);
    }

    pub(crate) fn route<'a>(&'a self, key: &[u8], found: &mut impl FnMut(&'a Target)) {
        let mut search = Search {
            found,
            entered: Seen::default(),
        };
        search.descend(&self.0, &words(key));
    }
}

impl Node {
    fn is_leaf(&self) -> bool {
        self.literals.is_empty() && self.one_word.is_none() && self.any_words.is_none()
    }

    /// Removes a pattern below this node, and the nodes that no other pattern needs.
    fn remove(&mut self, pattern: &[&[u8]], target: &Target) {
        let Some((&word, rest)) = pattern.split_first() else {
            self.targets.remove(target);
            return;
        };
        // Returns whether the child is still needed.
        let remove_below = |child: &mut Arc<Node>| {
            Arc::make_mut(child).remove(rest, target);
            !child.is_leaf() || !child.targets.is_empty()
        };
        let wildcard = match word {
            b"*" => &mut self.one_word,
            b"#" => &mut self.any_words,
            literal => return self.literals.update_or_remove(literal, remove_below),
        };
        if let Some(child) = wildcard
            && !remove_below(child)
        {
            *wildcard = None;
        }
    }
}

struct Search<'f, F> {
    found: &'f mut F,
    /// The `#` nodes that have been searched. Suffixes are tried longest first, so the first visit
    /// to such a node tries all that a later one could.
    entered: Seen<*const Node>,
}

impl<'a, F: FnMut(&'a Target)> Search<'_, F> {
    /// Recurses no deeper than a pattern has words, and a pattern has at most 255 bytes.
    fn descend(&mut self, node: &'a Node, key: &[&[u8]]) {
        if let Some(child) = &node.any_words
            && self.entered.insert(&Arc::as_ptr(child))
        {
            // `#` skips any number of words. At the end of a pattern it must skip all that are
            // left.
            let fewest = if child.is_leaf() { key.len() } else { 0 };
            for skipped in fewest..key.len() + 1 {
                self.descend(child, &key[skipped..]);
            }
        }
        let Some((&word, rest)) = key.split_first() else {
            return node.targets.for_each(self.found);
        };
        if let Some(child) = node.literals.get(word) {
            self.descend(child, rest);
        }
        if let Some(child) = &node.one_word {
            self.descend(child, rest);
        }
    }
}

/// An empty key has no words, but `.` has two empty ones.
#[inline]
fn words(key: &[u8]) -> Words<'_> {
    let mut words = Words::new();
    if !key.is_empty() {
        key.split(|&byte| byte == b'.')
            .for_each(|word| words.push(word));
    }
    words
}
