//! Accounts for every message after a run. What the broker owes must have been received or still
//! be in its queue.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::shared::LoadCounters;
use super::topology::{Topology, depth};
use super::turn::QueueTracker;
use crate::client::Connection;
use crate::scenario::Routing;

/// A queue's count can trail its publishes and requeues, so a shortfall is believed only once it
/// has stood this long.
const DEPTH_LAG: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Audit {
    pub lost: u64,
    /// Gone too, but the broker did not owe them.
    pub excused_lost: u64,
    /// Messages that sit in a queue whose consumers were waiting for them.
    pub undelivered: u64,
    /// Whether someone else consumes from one of the queues, which therefore cannot be accounted
    /// for.
    pub is_partial: bool,
}

impl Audit {
    /// `trackers` are those of the load's queues that had consumers.
    pub fn of(
        topology: &Topology,
        shared: &LoadCounters,
        trackers: &[&QueueTracker],
        connection: &mut Connection,
    ) -> Result<Self> {
        if topology.load.routing == Routing::Unknown {
            return Ok(Self::default());
        }
        let mut excused: Vec<_> = shared
            .queues
            .iter()
            .map(|queue| queue.excused.get())
            .collect();
        for QueueTracker { queue, tracker, .. } in trackers {
            let counters = &shared.queues[*queue];
            if counters.is_emptied {
                excused[*queue] = counters.written_off.get() - tracker.findings.arrived_excused;
            }
        }
        let mut audit = Self::once(topology, shared, &excused, connection)?;
        let mut since = Instant::now();
        while audit.lost > 0 && since.elapsed() < DEPTH_LAG {
            thread::sleep(DEPTH_LAG / 40);
            let later = Self::once(topology, shared, &excused, connection)?;
            if later.lost < audit.lost {
                since = Instant::now();
            }
            audit = later;
        }
        Ok(audit)
    }

    /// `excused` has, for each queue, the excused messages that no consumer took out.
    fn once(
        topology: &Topology,
        shared: &LoadCounters,
        excused: &[u64],
        connection: &mut Connection,
    ) -> Result<Self> {
        let mut audit = Self::default();
        for (index, queue) in topology.queues.iter().enumerate() {
            let counters = &shared.queues[index];
            let owed = counters.owed();
            audit.is_partial |= queue.has_other_consumers;
            if owed + excused[index] == 0 || queue.has_other_consumers {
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
            // A count cannot tell which messages a queue holds, so the broker has the benefit of
            // the doubt.
            audit.lost += owed.saturating_sub(held);
            audit.excused_lost += excused[index].saturating_sub(held.saturating_sub(owed));
            if counters.is_watched && topology.load.consume_count.is_none() {
                audit.undelivered += held.min(owed);
            }
        }
        Ok(audit)
    }
}
