//! Matches a message's keys against the trie, depth first. It visits each node at most once for
//! each word of a key, however many `#` the patterns hold.

use std::ptr;

use smallvec::SmallVec;

use super::word::{Word, first_offset, word_at};
use super::{Node, Trie};
use crate::routing::target::Matches;
use crate::routing::{Progress, Seen, Target};

pub(in crate::routing) struct TopicSearch<'a> {
    root: &'a Node,
    /// How many of the message's keys have been started. The last of them is being searched.
    started_count: usize,
    /// The branches that are yet to be followed, the next one last.
    pending: SmallVec<[Branch<'a>; 8]>,
    /// The addresses of the `#` nodes that have been entered from below another `#`, by how many
    /// other `#` are above them. No single set can so outgrow the number of patterns.
    entered: Vec<Seen<usize>>,
}

/// A node, and the rest of the key that the patterns below it must match.
#[derive(Clone, Copy)]
struct Branch<'a> {
    node: &'a Node,
    /// Where the rest of the key starts.
    offset: u32,
    /// How many `#` lead to the node.
    hash_count: u16,
    /// Whether the last word that leads to the node is `#`, which may take further words.
    may_skip: bool,
}

impl<'a> TopicSearch<'a> {
    #[inline(always)]
    pub(in crate::routing) fn new(trie: &'a Trie) -> Self {
        Self {
            root: &trie.0,
            started_count: 0,
            pending: SmallVec::new(),
            entered: Vec::new(),
        }
    }

    #[inline]
    pub(in crate::routing) fn advance(
        &mut self,
        keys: &[&[u8]],
        matches: &mut Matches<'a, '_, impl FnMut(&'a Target)>,
    ) -> Progress {
        while let Some(branch) = self.pending.pop().or_else(|| self.start_next_key(keys)) {
            if matches.steps.are_spent() {
                self.pending.push(branch);
                return Progress::Paused;
            }
            self.follow(branch, keys[self.started_count - 1], matches);
        }
        Progress::Done
    }

    #[inline(always)]
    fn start_next_key(&mut self, keys: &[&[u8]]) -> Option<Branch<'a>> {
        let key = keys.get(self.started_count)?;
        self.started_count += 1;
        if !self.entered.is_empty() {
            self.entered.clear();
        }
        Some(Branch {
            node: self.root,
            offset: first_offset(key) as u32,
            hash_count: 0,
            may_skip: false,
        })
    }

    /// Goes down one path for as long as it matches, and leaves the others for later.
    #[inline(always)]
    fn follow(
        &mut self,
        mut branch: Branch<'a>,
        key: &[u8],
        matches: &mut Matches<'a, '_, impl FnMut(&'a Target)>,
    ) {
        loop {
            matches.steps.spend(1);
            let node = branch.node;
            let next = word_at(key, branch.offset as usize);
            // This goes below the branches that follow, so a `#` tries its longest suffix first.
            if branch.may_skip
                && let Some((_, next_offset)) = next
            {
                self.pending.push(Branch {
                    offset: next_offset as u32,
                    ..branch
                });
            }
            if let Some(child) = &node.any_words {
                self.enter_hash(child, branch, matches);
            }
            let Some((word, next_offset)) = next else {
                return matches.add(&node.targets);
            };

            let literal = match word {
                Word::Short(word) => node.short_words.get(&word),
                Word::Long(word) => {
                    matches.steps.spend_on(word);
                    node.long_words.get(word)
                }
            };
            branch.offset = next_offset as u32;
            branch.may_skip = false;
            branch.node = match (literal, &node.one_word) {
                (Some(literal), Some(star)) => {
                    self.pending.push(Branch {
                        node: star,
                        ..branch
                    });
                    literal
                }
                (Some(child), None) | (None, Some(child)) => child,
                (None, None) => return,
            };
        }
    }

    /// Takes the `#` edge from the node of `parent` to `node`.
    #[inline(always)]
    fn enter_hash(
        &mut self,
        node: &'a Node,
        parent: Branch<'a>,
        matches: &mut Matches<'a, '_, impl FnMut(&'a Target)>,
    ) {
        // Only an earlier `#` can lead to a node more than once. It tries the longest suffix first,
        // so the first entry tries all that a later one could.
        if parent.hash_count > 0 && !self.is_first_entry(node, parent.hash_count.into()) {
            return;
        }
        if node.is_leaf() {
            // At the end of a pattern, `#` matches whatever is left.
            return matches.add(&node.targets);
        }
        self.pending.push(Branch {
            node,
            offset: parent.offset,
            hash_count: parent.hash_count + 1,
            may_skip: true,
        });
    }

    #[inline(never)]
    fn is_first_entry(&mut self, node: &Node, hashes_above: usize) -> bool {
        if self.entered.len() < hashes_above {
            self.entered.resize_with(hashes_above, Seen::default);
        }
        self.entered[hashes_above - 1].insert(&ptr::from_ref(node).addr())
    }
}
