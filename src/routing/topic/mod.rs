//! Topic patterns in a persistent trie, with an edge for each word.

mod search;
mod word;

use std::sync::Arc;

pub(super) use self::search::TopicSearch;
use self::word::{Word, words};
use super::target::Targets;
use super::{SmallMap, Target};

#[derive(Clone, Debug, Default)]
pub(super) struct Trie(Arc<Node>);

/// A pattern has at most 255 bytes, which bounds the depth of the trie.
#[derive(Clone, Debug, Default)]
struct Node {
    /// The targets of the patterns that end here.
    targets: Targets,
    short_words: SmallMap<u64, Arc<Node>>,
    long_words: SmallMap<Arc<[u8]>, Arc<Node>>,
    /// What follows `*`.
    one_word: Option<Arc<Node>>,
    /// What follows `#`.
    any_words: Option<Arc<Node>>,
}

impl Trie {
    pub(super) fn add(&mut self, pattern: &[u8], target: &Target) {
        let mut node = Arc::make_mut(&mut self.0);
        for word in words(pattern) {
            let child = match word {
                Word::STAR => node.one_word.get_or_insert_default(),
                Word::HASH => node.any_words.get_or_insert_default(),
                Word::Short(word) => node.short_words.get_or_insert(word, Arc::default),
                Word::Long(word) => node.long_words.get_or_insert(word.into(), Arc::default),
            };
            node = Arc::make_mut(child);
        }
        node.targets.add(target);
    }

    pub(super) fn remove(&mut self, pattern: &[u8], target: &Target) {
        let pattern: Vec<_> = words(pattern).collect();
        Arc::make_mut(&mut self.0).remove(&pattern, target);
    }
}

impl Node {
    #[inline(always)]
    fn is_leaf(&self) -> bool {
        self.short_words.is_empty()
            && self.long_words.is_empty()
            && self.one_word.is_none()
            && self.any_words.is_none()
    }

    /// Removes a pattern below this node, and the nodes that no other pattern needs.
    fn remove(&mut self, pattern: &[Word], target: &Target) {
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
            Word::STAR => &mut self.one_word,
            Word::HASH => &mut self.any_words,
            Word::Short(word) => return self.short_words.update_or_remove(&word, remove_below),
            Word::Long(word) => return self.long_words.update_or_remove(word, remove_below),
        };
        if let Some(child) = wildcard
            && !remove_below(child)
        {
            *wildcard = None;
        }
    }
}
