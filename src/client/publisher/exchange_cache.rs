//! The exchanges that a connection has lately published to.
//!
//! With it, an exchange's permission is checked once, and its shared counters are not written for
//! each message. It must be cleared whenever the client's permissions change.

use std::mem;
use std::sync::Arc;

use crate::auth::{Access, Verdicts};
use crate::base::{Counter, Error, LocalCounters, SharedCounters};
use crate::catalog::Exchange;
use crate::client::pending_counts::PendingCounts;

/// The cache is cleared when it has this many exchanges, which keeps the search short.
const MAX_EXCHANGES: usize = 16;

#[derive(Debug, Default)]
pub(in crate::client) struct ExchangeCache {
    exchanges: Vec<CachedExchange>,
}

/// An exchange that the client may publish to.
#[derive(Debug)]
pub(super) struct CachedExchange {
    /// The exchange's own metrics. Their address also identifies the exchange.
    metrics: Arc<SharedCounters>,
    /// What is yet to be added to `metrics`.
    pub(super) counters: LocalCounters,
    /// Whether each message needs a check of its own.
    pub(super) checks_each_message: bool,
}

impl ExchangeCache {
    /// Fails if the client may not publish to `exchange`.
    #[inline]
    pub(super) fn get_or_authorise(
        &mut self,
        exchange: &Exchange,
        access: &Access,
        verdicts: &mut Verdicts,
    ) -> Result<&mut CachedExchange, Error> {
        let position = self
            .exchanges
            .iter()
            .position(|cached| Arc::ptr_eq(&cached.metrics, &exchange.metrics));
        match position {
            Some(index) => Ok(&mut self.exchanges[index]),
            None => self.authorise(exchange, access, verdicts),
        }
    }

    /// Moves each exchange's counts into `pending`, from where they reach its metrics.
    #[inline]
    pub(in crate::client) fn flush_counters(&mut self, pending: &mut PendingCounts) {
        for cached in &mut self.exchanges {
            // Each message that an exchange counts at all is counted as published.
            if cached.counters.get(Counter::Published) > 0 {
                pending.add(&cached.metrics, &mem::take(&mut cached.counters));
            }
        }
    }

    /// Adds any counts that are left to the exchanges' metrics, and empties the cache.
    pub(in crate::client) fn clear(&mut self) {
        for cached in mem::take(&mut self.exchanges) {
            cached.metrics.absorb(&cached.counters);
        }
    }

    fn authorise(
        &mut self,
        exchange: &Exchange,
        access: &Access,
        verdicts: &mut Verdicts,
    ) -> Result<&mut CachedExchange, Error> {
        access.check_publish(exchange, verdicts)?;
        if self.exchanges.len() == MAX_EXCHANGES {
            self.clear();
        }
        // Most connections publish to one exchange, and there may be very many of them.
        self.exchanges.reserve_exact(1);
        Ok(self.exchanges.push_mut(CachedExchange {
            metrics: exchange.metrics.clone(),
            counters: LocalCounters::default(),
            checks_each_message: access.checks_each_message(exchange),
        }))
    }
}
