//! Shows an operator, for a limited time, the messages that pass an exchange or leave a queue.
//!
//! Every node has its own part of a follow, and keeps the latest messages that its clients have
//! sent or been sent. Whoever follows collects them from all nodes.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use arc_swap::ArcSwap;
use serde::{Deserialize, Serialize};

use super::{Actor, QueueNames, Sighting, SightingKind};
use crate::base::{Name, Now, SteadyTime, Timestamp};
use crate::definitions::json::from_field;
use crate::message::{Message, Properties};

const MAX_FOLLOWS: usize = 16;
const MAX_FOLLOWS_PER_USER: usize = 4;
const KEPT_COUNT: usize = 200;
const MAX_BODY_BYTES: usize = 1024;
const MAX_PROPERTIES_BYTES: usize = 16 << 10;
const MAX_QUEUE_NAMES: usize = 100;

/// The follows that are under way on this node, or that ended a short while ago.
#[derive(Debug, Default)]
pub(crate) struct Follows {
    all: ArcSwap<Vec<Arc<Follow>>>,
    /// When the last of them ends, as a [`SteadyTime`].
    active_until: AtomicU64,
}

#[derive(Debug)]
pub(crate) struct Follow {
    pub(crate) watch: Watch,
    until: SteadyTime,
    seen: Mutex<Seen>,
}

/// What is followed. Nodes send this to each other: keep the fields in order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Watch {
    pub(crate) id: u64,
    /// The user who has started it.
    pub(crate) user: Name,
    pub(crate) vhost: Name,
    pub(crate) followed: Followed,
    /// `*` stands for any text.
    pub(crate) routing_key: Option<String>,
    pub(crate) header: Option<HeaderFilter>,
    pub(crate) duration: Duration,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Followed {
    Exchange(Name),
    Queue(Name),
}

/// `NAME` asks for a message that has this header, and `NAME=VALUE` for one that has this value.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct HeaderFilter {
    name: String,
    value: Option<String>,
}

#[derive(Debug, Default)]
struct Seen {
    latest: VecDeque<Sighted>,
    count: u64,
}

/// One message that has matched. Nodes send this to each other: keep the fields in order.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Sighted {
    /// Counts the matches of this follow on one node, from 1.
    pub(crate) number: u64,
    pub(crate) time: Timestamp,
    pub(crate) client: Actor,
    pub(crate) channel_number: u16,
    /// The queues that it was routed to, or the one that it was delivered from.
    pub(crate) queues: Vec<Name>,
    pub(crate) redelivered: bool,
    pub(crate) body_bytes: u64,
    /// In its stored form, with only the start of its body.
    stored: Vec<u8>,
}

impl Follows {
    #[inline]
    pub(super) fn are_any_active(&self, now: SteadyTime) -> bool {
        now.0 < self.active_until.load(Relaxed)
    }

    pub(super) fn are_any_active_in(&self, vhost: &str, now: SteadyTime) -> bool {
        self.all
            .load()
            .iter()
            .any(|follow| follow.is_active(now) && *follow.watch.vhost == *vhost)
    }

    /// Returns false if too many are under way. Only one thread may start and stop follows.
    pub(crate) fn start(&self, watch: Watch, now: SteadyTime) -> bool {
        let mut all = Vec::clone(&self.all.load());
        let is_own = |it: &&Arc<Follow>| it.watch.user == watch.user && it.is_active(now);
        if all.iter().filter(is_own).count() == MAX_FOLLOWS_PER_USER {
            return false;
        }
        if all.len() == MAX_FOLLOWS {
            let Some(ended) = all.iter().position(|follow| !follow.is_active(now)) else {
                return false;
            };
            all.remove(ended);
        }
        all.push(Arc::new(Follow {
            until: now + watch.duration,
            watch,
            seen: Mutex::default(),
        }));
        self.replace(all);
        true
    }

    /// Ends a follow, and frees what it has seen.
    pub(crate) fn stop(&self, id: u64) {
        let mut all = Vec::clone(&self.all.load());
        all.retain(|follow| follow.watch.id != id);
        self.replace(all);
    }

    pub(crate) fn get(&self, id: u64) -> Option<Arc<Follow>> {
        let all = self.all.load();
        all.iter().find(|follow| follow.watch.id == id).cloned()
    }

    pub(crate) fn offer(&self, sighting: &Sighting, names: &mut QueueNames, now: Now) {
        for follow in self.all.load().iter() {
            if follow.is_active(now.steady) && follow.watch.matches(sighting) {
                follow.add(Sighted::of(sighting, names, now.wall));
            }
        }
    }

    fn replace(&self, all: Vec<Arc<Follow>>) {
        let until = all.iter().map(|follow| follow.until.0).max();
        self.all.store(Arc::new(all));
        self.active_until.store(until.unwrap_or(0), Relaxed);
    }
}

impl Follow {
    pub(crate) fn is_active(&self, now: SteadyTime) -> bool {
        now < self.until
    }

    /// The latest matches, oldest first.
    pub(crate) fn latest(&self) -> Vec<Sighted> {
        self.lock().latest.iter().cloned().collect()
    }

    fn add(&self, mut sighted: Sighted) {
        let mut seen = self.lock();
        seen.count += 1;
        sighted.number = seen.count;
        if seen.latest.len() == KEPT_COUNT {
            seen.latest.pop_front();
        }
        seen.latest.push_back(sighted);
    }

    fn lock(&self) -> MutexGuard<'_, Seen> {
        self.seen.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Watch {
    fn matches(&self, sighting: &Sighting) -> bool {
        let message = &sighting.message;
        let is_followed = match (&self.followed, sighting.kind) {
            (Followed::Exchange(name), SightingKind::Published { .. }) => {
                **name == *message.exchange
            }
            (Followed::Queue(name), SightingKind::Delivered { queue, .. }) => name == queue,
            _ => false,
        };
        let has_key = |pattern: &String| matches_stars(pattern, message.routing_key);
        let has_header = |filter: &HeaderFilter| filter.matches(&message.decoded_properties());
        is_followed
            && self.vhost == sighting.vhost.name
            && self.routing_key.as_ref().is_none_or(has_key)
            && self.header.as_ref().is_none_or(has_header)
    }
}

impl HeaderFilter {
    pub(crate) fn parse(text: &str) -> Self {
        let (name, value) = text.split_once('=').unzip();
        Self {
            name: name.unwrap_or(text).trim().to_owned(),
            value: value.map(|value| value.trim().to_owned()),
        }
    }

    /// A value that is not text is compared as JSON.
    pub(crate) fn matches(&self, properties: &Properties) -> bool {
        let Some(found) = properties.headers.and_then(|it| it.get(&self.name)) else {
            return false;
        };
        self.value
            .as_ref()
            .is_none_or(|wanted| match found.as_bytes() {
                Some(text) => text == wanted.as_bytes(),
                None => serde_json::from_str(wanted)
                    .is_ok_and(|wanted: serde_json::Value| wanted == from_field(&found.to_value())),
            })
    }
}

impl Sighted {
    fn of(sighting: &Sighting, names: &mut QueueNames, time: Timestamp) -> Self {
        let (queues, redelivered) = match sighting.kind {
            SightingKind::Published { queues } => {
                let named = &queues[..queues.len().min(MAX_QUEUE_NAMES)];
                (names.of(named, sighting.vhost), false)
            }
            SightingKind::Delivered { queue, redelivered } => (vec![queue.clone()], redelivered),
        };
        let mut message = sighting.message;
        message.body = &message.body[..message.body.len().min(MAX_BODY_BYTES)];
        message.bcc_keys = &[];
        let mut without_headers = Vec::new();
        if message.properties.len() > MAX_PROPERTIES_BYTES {
            let properties = message.decoded_properties();
            properties.encode_with_headers(None, &mut without_headers);
            message.properties = &without_headers;
        }
        let mut stored = Vec::new();
        message.write(&mut stored);
        Self {
            number: 0,
            time,
            client: sighting.client.clone(),
            channel_number: sighting.channel_number,
            queues,
            redelivered,
            body_bytes: sighting.message.body.len() as u64,
            stored,
        }
    }

    pub(crate) fn message(&self) -> Message<'_> {
        Message::read(&self.stored)
    }
}

/// Whether all of `text` matches `pattern`, in which `*` stands for any text.
fn matches_stars(pattern: &str, text: &[u8]) -> bool {
    let mut parts = pattern.split('*').map(str::as_bytes);
    let first = parts.next().unwrap_or_default();
    let Some(last) = parts.next_back() else {
        return text == first;
    };
    let Some(mut rest) = text
        .strip_prefix(first)
        .and_then(|it| it.strip_suffix(last))
    else {
        return false;
    };
    parts.all(|part| match memchr::memmem::find(rest, part) {
        Some(start) => {
            rest = &rest[start + part.len()..];
            true
        }
        None => false,
    })
}
