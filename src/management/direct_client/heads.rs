//! Reads the `timestamp` property of each queue's next message. That takes its body, which may be
//! on the disk, so it is done only when the API lists queues, and not again while the queue stands still.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::DirectClient;
use crate::catalog::QueueDef;
use crate::management::access::lease::has_lease;
use crate::management::cluster::nodes::{Availability, Nodes};
use crate::message::HeadReading;

/// A request waits no longer for its queues. The others keep the value that they had.
const TIME_LIMIT: Duration = Duration::from_millis(250);

impl DirectClient {
    /// Brings [`head_timestamp`](crate::message::QueueMetrics::head_timestamp) up to date.
    pub(crate) async fn read_head_timestamps<'a>(
        &self,
        queues: impl Iterator<Item = &'a Arc<QueueDef>>,
    ) {
        if !has_lease(&self.node_state) {
            return;
        }
        let nodes = Nodes::of(&self.node_state);
        let mut stale: Vec<_> = queues
            .filter(|queue| is_stale(queue) && nodes.availability(queue) == Availability::Running)
            .collect();
        // If there is no time for all, each request takes other queues than the last.
        fastrand::shuffle(&mut stale);
        let deadline = Instant::now() + TIME_LIMIT;
        for queue in stale {
            let marker = queue.metrics.head_marker();
            let Ok(peeked) = timeout_at(deadline, self.peek(queue, 0, 1)).await else {
                return;
            };
            let Ok(mut messages) = peeked else {
                continue;
            };
            let head = messages.pop();
            let timestamp = head.and_then(|head| head.message().decoded_properties().timestamp);
            let reading = HeadReading { marker, timestamp };
            queue.metrics.head.store(Some(Arc::new(reading)));
        }
    }
}

fn is_stale(queue: &QueueDef) -> bool {
    let metrics = &queue.metrics;
    let is_current = |head: &Arc<HeadReading>| head.marker == metrics.head_marker();
    metrics.ready.get() > 0 && !metrics.head.load().as_ref().is_some_and(is_current)
}
