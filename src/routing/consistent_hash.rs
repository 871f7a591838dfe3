//! Weighted rendezvous hashing: each member draws a number from its name and the message's hash,
//! and the best draw wins. Shares follow the weights, and a key moves only to a member that joins
//! or from one that leaves.
//!
//! The functions here decide which queue holds which key, so a change to them reorders users'
//! messages on upgrade. That is also why every member must draw for every message.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use super::sorted_map::{self, SortedMap};
use super::target::Matches;
use super::{InvalidRule, Progress, Rule, Steps, Target};
use crate::base::Name;
use crate::message::{Properties, Value};

pub(super) const MAX_WEIGHT: u32 = 1_000_000;
/// The hash takes one byte at a time.
const HASHED_BYTES_PER_STEP: usize = 8;

/// The part of a message that is hashed. Messages that lack it all go the same way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum HashOn {
    RoutingKey,
    Header(Name),
    MessageId,
    CorrelationId,
    Timestamp,
    /// Nothing, so each message goes a random way.
    Chance(Draws),
}

/// Counts the messages of an exchange that chooses at random. Hashing the count stands in for a
/// random number, and lets a simulation repeat itself.
#[derive(Clone, Debug, Default)]
pub(crate) struct Draws(Arc<AtomicU64>);

impl PartialEq for Draws {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Draws {}

impl HashOn {
    pub(super) fn hash(&self, key: &[u8], properties: &Properties, steps: &mut Steps) -> u64 {
        let most_bytes = match self {
            Self::Header(_) => properties.headers.unwrap_or_default().as_bytes().len(),
            Self::MessageId => properties.message_id.unwrap_or_default().len(),
            Self::CorrelationId => properties.correlation_id.unwrap_or_default().len(),
            Self::RoutingKey | Self::Timestamp => key.len(),
            Self::Chance(_) => 0,
        };
        steps.spend(most_bytes / HASHED_BYTES_PER_STEP);
        match self {
            Self::RoutingKey => hash_bytes(key),
            Self::MessageId => properties.message_id.map_or(0, hash_bytes),
            Self::CorrelationId => properties.correlation_id.map_or(0, hash_bytes),
            Self::Timestamp => properties.timestamp.map_or(0, mix),
            Self::Chance(Draws(count)) => mix(count.fetch_add(1, Ordering::Relaxed)),
            Self::Header(name) => properties
                .headers
                .and_then(|headers| headers.get(name.as_bytes()))
                .map_or(0, |value| {
                    value
                        .as_bytes()
                        .map_or_else(|| hash_value(&value.to_value()), hash_bytes)
                }),
        }
    }
}

/// The members, in the order of their weights. Among those of one weight the highest draw wins, so
/// only one draw for each weight needs a logarithm.
#[derive(Clone, Debug, Default)]
pub(super) struct WeightedTargets {
    members: SortedMap<Member, Bindings>,
    /// If not, the key of a binding is its weight.
    are_equal: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Member {
    weight: u32,
    target: Target,
}

/// The bindings with one weight that lead to one target.
#[derive(Clone, Debug)]
struct Bindings {
    seed: u64,
    count: u32,
}

impl WeightedTargets {
    pub(super) fn equal() -> Self {
        Self {
            are_equal: true,
            ..Self::default()
        }
    }

    pub(super) fn add(&mut self, rule: Rule) -> Result<(), InvalidRule> {
        let member = self.member_of(rule).ok_or(InvalidRule::Weight)?;
        // A queue and an exchange may share a name, and must still draw different numbers.
        let is_queue = matches!(rule.target, Target::Queue(_));
        let seed = mix(hash_bytes(rule.target_name.as_bytes()) ^ u64::from(is_queue));
        let bindings = self
            .members
            .get_or_insert(member, || Bindings { seed, count: 0 });
        bindings.count += 1;
        Ok(())
    }

    pub(super) fn remove(&mut self, rule: Rule) {
        if let Some(member) = self.member_of(rule) {
            self.members.update_or_remove(&member, |bindings| {
                bindings.count -= 1;
                bindings.count > 0
            });
        }
    }

    fn member_of(&self, rule: Rule) -> Option<Member> {
        Some(Member {
            weight: if self.are_equal { 1 } else { weight(rule.key)? },
            target: rule.target.clone(),
        })
    }
}

/// Lets the members draw for one message.
pub(super) struct HashSearch<'a> {
    hash: u64,
    /// Those that have yet to draw.
    members: sorted_map::Iter<'a, Member, Bindings>,
    /// The highest draw so far among the members of the current weight.
    best_of_weight: Option<Draw<'a>>,
    /// The best of the earlier weights.
    winner: Option<&'a Target>,
    lowest_score: f64,
}

#[derive(Clone, Copy)]
struct Draw<'a> {
    member: &'a Member,
    number: u64,
}

impl<'a> HashSearch<'a> {
    pub(super) fn new(targets: &'a WeightedTargets, hash: u64) -> Self {
        Self {
            hash,
            members: targets.members.iter(),
            best_of_weight: None,
            winner: None,
            lowest_score: f64::INFINITY,
        }
    }

    pub(super) fn advance(
        &mut self,
        matches: &mut Matches<'a, '_, impl FnMut(&'a Target)>,
    ) -> Progress {
        while !matches.steps.are_spent() {
            let Some((member, bindings)) = self.members.next() else {
                self.end_weight();
                if let Some(winner) = self.winner {
                    (matches.found)(winner);
                }
                return Progress::Done;
            };
            matches.steps.spend(1);
            let number = mix(self.hash ^ bindings.seed);
            match self.best_of_weight {
                Some(best) if best.member.weight != member.weight => self.end_weight(),
                Some(best) if best.number > number => continue,
                _ => {}
            }
            self.best_of_weight = Some(Draw { member, number });
        }
        Progress::Paused
    }

    fn end_weight(&mut self) {
        let Some(best) = self.best_of_weight.take() else {
            return;
        };
        // A score is exponentially distributed, with the weight as its rate. The chance that it is
        // the lowest of several is then in proportion to that weight.
        let uniform = (best.number as f64 + 1.0) / u64::MAX as f64;
        let score = -uniform.ln() / f64::from(best.member.weight);
        if score < self.lowest_score {
            self.lowest_score = score;
            self.winner = Some(&best.member.target);
        }
    }
}

fn weight(key: &[u8]) -> Option<u32> {
    str::from_utf8(key)
        .ok()?
        .parse()
        .ok()
        .filter(|weight| (1..=MAX_WEIGHT).contains(weight))
}

fn hash_value(value: &Value) -> u64 {
    let chain = |hash: u64, value| mix(hash.rotate_left(1) ^ hash_value(value));
    match value {
        Value::String(bytes) | Value::Bytes(bytes) => hash_bytes(bytes),
        Value::Bool(flag) => mix(u64::from(*flag)),
        Value::Timestamp(seconds) => mix(*seconds),
        Value::F32(number) => mix(f64::from(*number).to_bits()),
        Value::F64(number) => mix(number.to_bits()),
        Value::Decimal { value, .. } => mix(*value as u64),
        Value::Array(values) => values.iter().fold(0, chain),
        Value::Table(table) => table
            .iter()
            .fold(0, |hash, (_, value)| hash.wrapping_add(hash_value(value))),
        _ => value.as_i64().map_or(0, |number| mix(number as u64)),
    }
}

/// FNV-1a.
fn hash_bytes(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

/// The finalizer of SplitMix64.
fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}
