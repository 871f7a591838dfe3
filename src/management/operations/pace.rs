//! Slows a long job down by as much as this node's clients keep it busy.

use std::time::{Duration, Instant};

use crate::shard::NodeState;

/// On a node without a moment to spare, a pause is so many times as long as the step before it.
const BUSY_FACTOR: f64 = 16.0;
const MAX_PAUSE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct Pace {
    /// That of the busiest shard during the last pause, from 0 to 1. The job itself adds nothing to it.
    load: f64,
}

impl Pace {
    /// Waits for at least as long as the last step took.
    pub(super) async fn pause(&mut self, step: Duration, node_state: &NodeState) {
        let busy_nanos = || {
            Vec::from_iter(
                node_state
                    .shard_metrics
                    .iter()
                    .map(|shard| shard.busy_nanos.get()),
            )
        };
        let began = Instant::now();
        let before = busy_nanos();
        let factor = (BUSY_FACTOR * self.load).max(1.0);
        tokio::time::sleep(step.mul_f64(factor).min(MAX_PAUSE)).await;
        let rises = busy_nanos()
            .into_iter()
            .zip(before)
            .map(|(now, before)| now - before);
        let busiest = Duration::from_nanos(rises.max().unwrap_or(0));
        self.load = busiest.div_duration_f64(began.elapsed()).min(1.0);
    }
}
