//! The exchanges that a connection has published to in the current batch.
//!
//! With it, an exchange's permission is checked and its shared counters are written once a batch,
//! not once a message. It must be flushed whenever the client's permissions change.

use std::mem;
use std::sync::Arc;

use crate::auth::Access;
use crate::base::{Error, LocalCounters, SharedCounters};
use crate::catalog::Exchange;

/// The cache is flushed early when it has this many exchanges, which keeps the search short.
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
    /// Whether each routing key needs a check of its own.
    pub(super) restricts_topics: bool,
}

impl ExchangeCache {
    /// Fails if the client may not publish to `exchange`.
    #[inline]
    pub(super) fn get_or_authorise(
        &mut self,
        exchange: &Exchange,
        access: &Access,
    ) -> Result<&mut CachedExchange, Error> {
        let position = self
            .exchanges
            .iter()
            .position(|cached| Arc::ptr_eq(&cached.metrics, &exchange.metrics));
        match position {
            Some(index) => Ok(&mut self.exchanges[index]),
            None => self.authorise(exchange, access),
        }
    }

    /// Adds the counts to the exchanges' metrics, and empties the cache.
    pub(in crate::client) fn flush(&mut self) {
        // The allocation goes too, so that an idle connection holds none.
        for cached in mem::take(&mut self.exchanges) {
            cached.metrics.absorb(&cached.counters);
        }
    }

    fn authorise(
        &mut self,
        exchange: &Exchange,
        access: &Access,
    ) -> Result<&mut CachedExchange, Error> {
        access.check_publish(exchange)?;
        if self.exchanges.len() == MAX_EXCHANGES {
            self.flush();
        }
        Ok(self.exchanges.push_mut(CachedExchange {
            metrics: exchange.metrics.clone(),
            counters: LocalCounters::default(),
            restricts_topics: access.restricts_topics(exchange),
        }))
    }
}
