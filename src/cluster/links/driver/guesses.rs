//! Limits how fast callers can try secrets.
//!
//! Only wrong guesses count, and they count against the address that made them. So strangers do not
//! keep out a node that calls from elsewhere. One that shares their address is still dialed by this
//! node, since both ends of a link dial.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use crate::base::SteadyTime;

/// What each wrong guess adds to its address's bucket. A node with the wrong secret calls once a
/// second, so a few such nodes do not fill it.
const ADDRESS_COST: Duration = Duration::from_millis(200);
/// What a wrong guess from a suspect address adds to the bucket that all suspects share.
const SHARED_COST: Duration = Duration::from_millis(50);
/// No guess is checked while a bucket that applies to it holds this much.
const BUCKET_CAPACITY: Duration = Duration::from_secs(1);
/// How long an address is suspect after a wrong guess.
const SUSPECT_FOR: Duration = Duration::from_secs(600);
/// Once this many addresses are suspect, every address counts as suspect.
const MAX_SUSPECTS: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Right,
    Wrong,
    /// The caller must not learn whether it was right.
    NotChecked,
}

/// A leaky bucket, kept as the time at which it will be empty.
#[derive(Clone, Copy, Default)]
struct Bucket {
    empty_at: SteadyTime,
}

impl Bucket {
    fn is_over_limit(self, now: SteadyTime) -> bool {
        self.empty_at.since(now) >= BUCKET_CAPACITY
    }

    fn add(&mut self, cost: Duration, now: SteadyTime) {
        self.empty_at = self.empty_at.max(now) + cost;
    }
}

#[derive(Default)]
pub(crate) struct GuessLimiter {
    suspects: BTreeMap<IpAddr, Bucket>,
    shared: Bucket,
}

impl GuessLimiter {
    /// Records a guess from this address, and returns what the caller may be told of it.
    pub(crate) fn judge(&mut self, from: IpAddr, is_right: bool, now: SteadyTime) -> Verdict {
        self.suspects
            .retain(|_, bucket| now.since(bucket.empty_at) < SUSPECT_FOR);
        let address = network_of(from);
        let bucket = self.suspects.get(&address).copied();
        let is_table_full = self.suspects.len() >= MAX_SUSPECTS;
        let is_suspect = bucket.is_some() || is_table_full;

        let is_over_own_limit = bucket.is_some_and(|bucket| bucket.is_over_limit(now));
        let is_over_shared_limit = is_suspect && self.shared.is_over_limit(now);
        if is_over_own_limit || is_over_shared_limit {
            return Verdict::NotChecked;
        }
        if is_right {
            return Verdict::Right;
        }
        if is_suspect {
            self.shared.add(SHARED_COST, now);
        }
        if bucket.is_some() || !is_table_full {
            let bucket = self.suspects.entry(address).or_default();
            bucket.add(ADDRESS_COST, now);
        }
        Verdict::Wrong
    }
}

/// Whoever has one IPv6 address usually has its whole /64.
fn network_of(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(_) => address,
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
    }
}
