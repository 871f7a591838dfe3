//! The exchanges that a connection has published to in this batch. Each has its permission checked once a batch, and
//! its shared counters written once a batch.

use std::sync::Arc;

use crate::auth::Access;
use crate::base::Error;
use crate::base::{Counter, LocalCounters, SharedCounters};
use crate::catalog::Exchange;
use crate::message::UnroutableKeys;

/// More exchanges than this in one batch are flushed early, which keeps the search short.
const MAX_EXCHANGES: usize = 16;

#[derive(Debug, Default)]
pub(crate) struct ExchangeCache(Vec<CachedExchange>);

#[derive(Debug)]
pub(crate) struct CachedExchange {
    metrics: Arc<SharedCounters>,
    tally: LocalCounters,
    pub(crate) restricts_topics: bool,
}

impl ExchangeCache {
    /// Checks that the client may publish to `exchange`.
    #[inline]
    pub(crate) fn get_or_check(
        &mut self,
        exchange: &Exchange,
        access: &Access,
    ) -> Result<&mut CachedExchange, Error> {
        match self
            .0
            .iter()
            .position(|cached| Arc::ptr_eq(&cached.metrics, &exchange.metrics))
        {
            Some(index) => Ok(&mut self.0[index]),
            None => self.insert(exchange, access),
        }
    }

    pub(crate) fn flush(&mut self) {
        for cached in std::mem::take(&mut self.0) {
            cached.metrics.absorb(&cached.tally);
        }
    }

    fn insert(
        &mut self,
        exchange: &Exchange,
        access: &Access,
    ) -> Result<&mut CachedExchange, Error> {
        access.check_publish(exchange)?;
        if self.0.len() == MAX_EXCHANGES {
            self.flush();
        }
        let restricts_topics = access.restricts_topics(exchange);
        Ok(self.0.push_mut(CachedExchange {
            metrics: exchange.metrics.clone(),
            tally: LocalCounters::default(),
            restricts_topics,
        }))
    }
}

impl CachedExchange {
    #[inline]
    pub(crate) fn count(
        &mut self,
        exchange: &Exchange,
        routing_key: &[u8],
        queue_count: usize,
        mandatory: bool,
    ) {
        self.tally.add(Counter::Published, 1);
        self.tally.add(Counter::Routed, queue_count as u64);
        if queue_count == 0 {
            let counter = if mandatory {
                Counter::UnroutableReturned
            } else {
                Counter::UnroutableDropped
            };
            self.tally.add(counter, 1);
            if self.tally.get(counter) <= UnroutableKeys::KEPT as u64 {
                exchange.unroutable_keys.note(routing_key);
            }
        }
    }
}
