//! The bindings of a headers exchange, indexed so that a message costs about its own headers and
//! its matches, however many bindings there are.
//!
//! A binding that needs any of its fields is listed under each of them. One that needs all is a
//! path in a trie, with an edge for each of its fields in the order of their ids. A search takes
//! only the edges whose fields the message has.

mod condition;
mod fields;

use smallvec::SmallVec;

use self::condition::{Condition, Needs};
use self::fields::{FieldId, Fields, FoundFields};
use super::sorted_map::SortedMap;
use super::target::{Matches, Targets};
use super::{InvalidRule, Progress, Rule, SmallMap, Steps, Target};
use crate::message::TableView;

#[derive(Clone, Debug, Default)]
pub(super) struct HeadersIndex {
    fields: Fields,
    /// The trie. Its nodes do not own each other, because a binding may have thousands of fields
    /// and dropping its path would recurse as deep. No node is empty, so even the root may be
    /// absent.
    nodes: SmallMap<NodeId, Node>,
    last_node: NodeId,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct NodeId(u64);

const ROOT: NodeId = NodeId(0);

#[derive(Clone, Debug, Default)]
struct Node {
    /// The targets of the bindings whose path ends here.
    targets: Targets,
    children: SortedMap<FieldId, NodeId>,
}

impl HeadersIndex {
    pub(super) fn add(&mut self, rule: Rule) -> Result<(), InvalidRule> {
        let condition = Condition::parse(rule.arguments)?;
        let mut path = Vec::new();
        for (name, value) in condition.fields.iter() {
            let field = self.fields.acquire(name, value);
            match condition.needs {
                Needs::Any => field.any_targets.add(rule.target),
                Needs::All => path.push(field.id),
            }
        }
        if condition.needs == Needs::All {
            self.add_path(in_trie_order(path), rule.target);
        }
        Ok(())
    }

    pub(super) fn remove(&mut self, rule: Rule) {
        let Ok(condition) = Condition::parse(rule.arguments) else {
            return;
        };
        let mut path = Vec::new();
        for (name, value) in condition.fields.iter() {
            self.fields
                .release(name, value, |field| match condition.needs {
                    Needs::Any => field.any_targets.remove(rule.target),
                    Needs::All => path.push(field.id),
                });
        }
        if condition.needs == Needs::All {
            self.remove_path(&in_trie_order(path), rule.target);
        }
    }

    #[cfg(test)]
    pub(super) fn is_empty(&self) -> bool {
        self.fields.is_empty() && self.nodes.is_empty()
    }

    fn add_path(&mut self, path: Vec<FieldId>, target: &Target) {
        let mut node = self.nodes.get_or_insert(ROOT, Node::default);
        for field in path {
            let child = *node.children.get_or_insert(field, || {
                self.last_node.0 += 1;
                self.last_node
            });
            node = self.nodes.get_or_insert(child, Node::default);
        }
        node.targets.add(target);
    }

    /// Removes a binding, and the nodes that no other binding needs.
    fn remove_path(&mut self, path: &[FieldId], target: &Target) {
        let mut id = ROOT;
        let mut parents = Vec::new();
        for field in path {
            let node = self.nodes.get(&id);
            let child = node.and_then(|node| node.children.get(field));
            parents.push(id);
            id = *child.expect("only a rule that was added is removed");
        }
        self.update_node(id, |node| node.targets.remove(target));
        for (parent, field) in parents.into_iter().zip(path).rev() {
            if self.nodes.get(&id).is_some() {
                break;
            }
            self.update_node(parent, |node| {
                node.children.update_or_remove(field, |_| false);
            });
            id = parent;
        }
    }

    /// Changes a node, and removes it if that leaves it empty.
    fn update_node(&mut self, id: NodeId, change: impl FnOnce(&mut Node)) {
        self.nodes.update_or_remove(&id, |node| {
            change(node);
            !node.targets.is_empty() || !node.children.is_empty()
        });
    }
}

fn in_trie_order(mut path: Vec<FieldId>) -> Vec<FieldId> {
    path.sort_unstable();
    path.dedup();
    path
}

pub(super) struct HeadersSearch<'a> {
    index: &'a HeadersIndex,
    fields: FoundFields<'a>,
    /// How many of `fields` have had their `any_targets` reported.
    reported_count: usize,
    /// The nodes that have been reached and are yet to be visited.
    pending: SmallVec<[Reached; 4]>,
}

#[derive(Clone, Copy)]
struct Reached {
    node: NodeId,
    /// The position in `fields` of the first one that can lead on from the node.
    next_field: usize,
}

impl<'a> HeadersSearch<'a> {
    pub(super) fn new(index: &'a HeadersIndex, headers: TableView, steps: &mut Steps) -> Self {
        let mut pending = SmallVec::new();
        pending.push(Reached {
            node: ROOT,
            next_field: 0,
        });
        Self {
            index,
            fields: index.fields.find(headers, steps),
            reported_count: 0,
            pending,
        }
    }

    pub(super) fn advance(
        &mut self,
        matches: &mut Matches<'a, '_, impl FnMut(&'a Target)>,
    ) -> Progress {
        while !matches.steps.are_spent() {
            matches.steps.spend(1);
            if let Some(&field) = self.fields.get(self.reported_count) {
                self.reported_count += 1;
                matches.add(&field.any_targets);
                continue;
            }
            let Some(reached) = self.pending.pop() else {
                return Progress::Done;
            };
            if let Some(node) = self.index.nodes.get(&reached.node) {
                matches.add(&node.targets);
                self.reach_children(node, reached.next_field, matches.steps);
            }
        }
        Progress::Paused
    }

    /// Goes through the node's edges or the message's fields, whichever are fewer.
    fn reach_children(&mut self, node: &Node, next_field: usize, steps: &mut Steps) {
        let fields = &self.fields[next_field..];
        steps.spend(fields.len().min(node.children.len()));
        let mut reach = |node, position| {
            self.pending.push(Reached {
                node,
                next_field: next_field + position + 1,
            });
        };
        if node.children.len() < fields.len() {
            for (id, &child) in node.children.iter() {
                if let Ok(position) = fields.binary_search_by_key(id, |field| field.id) {
                    reach(child, position);
                }
            }
        } else {
            for (position, field) in fields.iter().enumerate() {
                if let Some(&child) = node.children.get(&field.id) {
                    reach(child, position);
                }
            }
        }
    }
}
