//! Accounts for every message after a run. What the broker accepted must have been received or
//! still be in its queue.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::shared::LoadCounters;
use super::topology::{Topology, depth};
use crate::client::Connection;

/// A queue's count can trail its publishes and requeues, so a shortfall is believed only once it
/// has stood this long.
const DEPTH_LAG: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Audit {
    pub lost: u64,
    /// Messages that sit in a queue whose consumers were waiting for them.
    pub undelivered: u64,
    /// Whether someone else consumes from one of the queues, which therefore cannot be accounted
    /// for.
    pub is_partial: bool,
}

impl Audit {
    pub fn of(
        topology: &Topology,
        shared: &LoadCounters,
        connection: &mut Connection,
    ) -> Result<Self> {
        let mut audit = Self::once(topology, shared, connection)?;
        let mut since = Instant::now();
        while audit.lost > 0 && since.elapsed() < DEPTH_LAG {
            thread::sleep(DEPTH_LAG / 40);
            let later = Self::once(topology, shared, connection)?;
            if later.lost < audit.lost {
                since = Instant::now();
            }
            audit = later;
        }
        Ok(audit)
    }

    fn once(
        topology: &Topology,
        shared: &LoadCounters,
        connection: &mut Connection,
    ) -> Result<Self> {
        let mut audit = Self::default();
        for (queue, counters) in topology.queues.iter().zip(&shared.queues) {
            let missing = counters.accepted().saturating_sub(counters.received.get());
            audit.is_partial |= queue.has_other_consumers;
            if missing == 0 || queue.has_other_consumers {
                continue;
            }
            let depth = depth(connection, &queue.name)?.unwrap_or_default();
            if depth.consumers > 0 && topology.load.queue_name.is_some() {
                audit.is_partial = true;
                continue;
            }
            let held = depth.messages.saturating_sub(if counters.is_watched {
                0
            } else {
                queue.initial_messages
            });
            audit.lost += missing.saturating_sub(held);
            if counters.is_watched && topology.load.consume_count.is_none() {
                audit.undelivered += held.min(missing);
            }
        }
        Ok(audit)
    }
}
