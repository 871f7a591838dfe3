//! The latest things that were done through this node, in memory. The log has them all.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use serde::{Deserialize, Serialize};

use super::{Actor, Fact, ObjectKind, Weight};
use crate::base::{Name, Timestamp};
use crate::definitions::json::from_table;

/// So many notable entries are kept, and as many routine ones.
const KEPT_COUNT: usize = 2000;
const MAX_DETAIL_BYTES: usize = 1000;

#[derive(Debug, Default)]
pub(crate) struct Trail(Mutex<Kept>);

#[derive(Debug, Default)]
struct Kept {
    notable: VecDeque<Entry>,
    routine: VecDeque<Entry>,
    last_number: u64,
}

/// Nodes send these to each other, and postcard encodes by position: keep the fields in order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub(crate) time: Timestamp,
    /// Orders the entries of one node within a millisecond.
    pub(crate) number: u64,
    pub(crate) node: Name,
    pub(crate) actor: Actor,
    pub(crate) action: String,
    pub(crate) vhost: Option<Name>,
    /// See [`Fact::objects`]. There is at least one.
    pub(crate) objects: Vec<(ObjectKind, Name)>,
    pub(crate) message_count: Option<u64>,
    /// The fact's other fields as JSON, which may be cut short. It is empty if there are none.
    pub(crate) detail: String,
}

/// A part that is `None` matches everything.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct TrailFilter {
    pub(crate) vhost: Option<Name>,
    pub(crate) kind: Option<ObjectKind>,
    pub(crate) name: Option<Name>,
}

impl Trail {
    pub(super) fn add(&self, mut entry: Entry, weight: Weight) {
        let mut kept = self.lock();
        kept.last_number += 1;
        entry.number = kept.last_number;
        let entries = match weight {
            Weight::Notable => &mut kept.notable,
            Weight::Routine | Weight::EventOnly => &mut kept.routine,
        };
        if entries.len() == KEPT_COUNT {
            entries.pop_front();
        }
        entries.push_back(entry);
    }

    /// In no particular order.
    pub(crate) fn matching(&self, filter: &TrailFilter) -> Vec<Entry> {
        let kept = self.lock();
        let all = kept.notable.iter().chain(&kept.routine);
        all.filter(|entry| filter.matches(entry)).cloned().collect()
    }

    fn lock(&self) -> MutexGuard<'_, Kept> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Entry {
    pub(super) fn new(actor: &Actor, fact: &Fact, node: &Name, time: Timestamp) -> Self {
        let mut fields = fact.fields.clone();
        fields.remove("name");
        let mut detail = String::new();
        if !fields.is_empty() {
            detail = from_table(&fields).to_string();
            detail.truncate(detail.floor_char_boundary(MAX_DETAIL_BYTES));
            detail.shrink_to_fit();
        }
        Self {
            time,
            number: 0,
            node: node.clone(),
            actor: actor.clone(),
            action: fact.action.to_owned(),
            vhost: fact.vhost.clone(),
            objects: fact.objects.clone(),
            message_count: fact.message_count,
            detail,
        }
    }

    /// What it was done to.
    pub(crate) fn object(&self) -> (ObjectKind, &Name) {
        let (kind, name) = &self.objects[0];
        (*kind, name)
    }

    pub(super) fn log(&self) {
        tracing::info!(
            user = &*self.actor.user,
            peer = &*self.actor.peer,
            vhost = self.vhost.as_deref(),
            name = &**self.object().1,
            messages = self.message_count,
            detail = Some(self.detail.as_str()).filter(|text| !text.is_empty()),
            "audit: {}",
            self.action
        );
    }
}

impl TrailFilter {
    fn matches(&self, entry: &Entry) -> bool {
        let is_wanted = |(kind, name): &(ObjectKind, Name)| {
            self.kind.is_none_or(|wanted| wanted == *kind)
                && self.name.as_ref().is_none_or(|wanted| wanted == name)
        };
        (self.vhost.is_none() || self.vhost == entry.vhost) && entry.objects.iter().any(is_wanted)
    }
}
