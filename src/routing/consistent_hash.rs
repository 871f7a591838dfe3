//! Weighted rendezvous hashing: each member draws a number from its name and the message's hash,
//! and the best draw wins. Shares follow the weights, and a key moves only to a member that joins
//! or from one that leaves.
//!
//! The functions here decide which queue holds which key, so a change to them reorders users'
//! messages on upgrade.

use super::{InvalidRule, Rule, SmallMap, Target};
use crate::base::Name;
use crate::message::{Properties, Value};

pub(super) const MAX_WEIGHT: u32 = 1_000_000;

/// The part of a message that is hashed. Messages that lack it all go the same way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum HashOn {
    RoutingKey,
    Header(Name),
    MessageId,
    CorrelationId,
    Timestamp,
}

impl HashOn {
    pub(super) fn hash(&self, key: &[u8], properties: &Properties) -> u64 {
        match self {
            Self::RoutingKey => hash_bytes(key),
            Self::MessageId => properties.message_id.map_or(0, hash_bytes),
            Self::CorrelationId => properties.correlation_id.map_or(0, hash_bytes),
            Self::Timestamp => properties.timestamp.map_or(0, mix),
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

/// The members, grouped by weight. Within a group the highest draw wins, so only one draw in each
/// group needs a logarithm.
#[derive(Clone, Debug, Default)]
pub(super) struct WeightedTargets(SmallMap<u32, SmallMap<Target, Member>>);

#[derive(Clone, Debug)]
struct Member {
    seed: u64,
    /// How many bindings with this weight lead to the member.
    bindings: u32,
}

impl WeightedTargets {
    pub(crate) fn add(&mut self, rule: Rule) -> Result<(), InvalidRule> {
        let weight = weight(rule.key).ok_or(InvalidRule::Weight)?;
        let members = self.0.get_or_insert(weight, SmallMap::default);
        // A queue and an exchange may share a name, and must still draw different numbers.
        let is_queue = matches!(rule.target, Target::Queue(_));
        let seed = mix(hash_bytes(rule.target_name.as_bytes()) ^ u64::from(is_queue));
        members
            .get_or_insert(rule.target.clone(), || Member { seed, bindings: 0 })
            .bindings += 1;
        Ok(())
    }

    pub(crate) fn remove(&mut self, rule: Rule) {
        let Some(weight) = weight(rule.key) else {
            return;
        };
        self.0.update_or_remove(&weight, |members| {
            members.update_or_remove(rule.target, |member| {
                member.bindings -= 1;
                member.bindings > 0
            });
            !members.is_empty()
        });
    }

    pub(crate) fn choose(&self, hash: u64) -> Option<&Target> {
        let mut winner = None;
        let mut lowest_score = f64::INFINITY;
        self.0.for_each(|&weight, members| {
            let mut group_winner = None;
            let mut highest_draw = 0;
            members.for_each(|target, member| {
                let draw = mix(hash ^ member.seed);
                if draw >= highest_draw {
                    highest_draw = draw;
                    group_winner = Some(target);
                }
            });
            // A score is exponentially distributed, with the weight as its rate. The chance that it
            // is the lowest of several is then in proportion to that weight.
            let uniform = (highest_draw as f64 + 1.0) / u64::MAX as f64;
            let score = -uniform.ln() / f64::from(weight);
            if score < lowest_score {
                lowest_score = score;
                winner = group_winner;
            }
        });
        winner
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
