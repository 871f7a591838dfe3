//! Limits how fast callers can try secrets.
//!
//! Only wrong guesses count, and they count against the address that made them. So strangers do not
//! keep out a node that calls from elsewhere. One that shares their address is still dialed by this
//! node, since both ends of a link dial.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use crate::base::SteadyTime;

/// Each wrong guess costs its address this much time. A node with the wrong secret calls once a
/// second, so a few of those do not use up what their address is allowed.
const ADDRESS_COST: Duration = Duration::from_millis(200);
/// It costs all suspect addresses together this much.
const SHARED_COST: Duration = Duration::from_millis(50);
/// No guess is checked while more than this is owed.
const MAX_DEBT: Duration = Duration::from_secs(1);
/// How long an address is suspect after a wrong guess.
const MEMORY: Duration = Duration::from_secs(600);
/// Once this many are, every address is.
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
struct Debt {
    paid_at: SteadyTime,
}

impl Debt {
    fn is_over_limit(self, now: SteadyTime) -> bool {
        self.paid_at.since(now) >= MAX_DEBT
    }

    fn add(&mut self, cost: Duration, now: SteadyTime) {
        self.paid_at = self.paid_at.max(now) + cost;
    }
}

#[derive(Default)]
pub(crate) struct GuessLimiter {
    suspects: BTreeMap<IpAddr, Debt>,
    shared: Debt,
}

impl GuessLimiter {
    pub(crate) fn judge(&mut self, from: IpAddr, is_right: bool, now: SteadyTime) -> Verdict {
        self.suspects
            .retain(|_, debt| now.since(debt.paid_at) < MEMORY);
        let address = network_of(from);
        let debt = self.suspects.get(&address).copied();
        let is_full = self.suspects.len() >= MAX_SUSPECTS;
        let is_suspect = debt.is_some() || is_full;

        let is_over_own_limit = debt.is_some_and(|debt| debt.is_over_limit(now));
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
        if debt.is_some() || !is_full {
            let debt = self.suspects.entry(address).or_default();
            debt.add(ADDRESS_COST, now);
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
