//! Weighted rendezvous hashing: each member draws a number from its name and the message's hash, and the best draw
//! wins. Shares follow the weights, and a key moves only to a member that joins or from one that leaves.
//!
//! The functions here decide which queue holds which key, so a change to them reorders users' messages on upgrade.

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

/// By weight, because among equal weights the highest draw wins, and only that one needs a logarithm.
#[derive(Clone, Debug, Default)]
pub(super) struct Members(SmallMap<u32, SmallMap<Target, Member>>);

#[derive(Clone, Debug)]
struct Member {
    seed: u64,
    bindings: u32,
}

impl Members {
    pub(crate) fn add(&mut self, rule: Rule) -> Result<(), InvalidRule> {
        let peers = self.0.get_or_insert(
            weight(rule.key).ok_or(InvalidRule::Weight)?,
            SmallMap::default,
        );
        // A queue and an exchange may share a name.
        let seed = mix(hash_bytes(rule.target_name.as_bytes())
            ^ u64::from(matches!(rule.target, Target::Queue(_))));
        peers
            .get_or_insert(rule.target.clone(), || Member { seed, bindings: 0 })
            .bindings += 1;
        Ok(())
    }

    pub(crate) fn remove(&mut self, rule: Rule) {
        let Some(weight) = weight(rule.key) else {
            return;
        };
        self.0.retain_if(&weight, |peers| {
            peers.retain_if(rule.target, |member| {
                member.bindings -= 1;
                member.bindings > 0
            });
            !peers.is_empty()
        });
    }

    pub(crate) fn choose(&self, hash: u64) -> Option<&Target> {
        let mut winner = (f64::INFINITY, None);
        self.0.for_each(|&weight, peers| {
            let mut best = (0, None);
            peers.for_each(|target, member| {
                let draw = mix(hash ^ member.seed);
                if draw >= best.0 {
                    best = (draw, Some(target));
                }
            });
            // An exponential variate whose rate is the weight: the least of several is each one's in that proportion.
            let uniform = (best.0 as f64 + 1.0) / u64::MAX as f64;
            let wait = -uniform.ln() / f64::from(weight);
            if wait < winner.0 {
                winner = (wait, best.1);
            }
        });
        winner.1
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
        Value::Bool(truth) => mix(u64::from(*truth)),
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
