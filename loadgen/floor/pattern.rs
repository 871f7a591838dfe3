//! A scenario's traffic as plain bytes. Every message has the same length, so both sides of the
//! floor count bytes and parse nothing.

use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::engine::Plan;
use crate::scenario::{Load, Routing, Settlement};

/// About what AMQP's three frames add to a body.
const FRAMING_BYTES: u64 = 64;

/// The length of a `basic.ack` frame.
pub const ACK_BYTES: usize = 21;

pub struct Pattern {
    pub load: Load,
    pub message_bytes: u64,
    pub warm_up: Duration,
    pub duration: Duration,
}

impl Pattern {
    pub fn of(plan: &Plan) -> Result<Self> {
        let scenario = &plan.scenario;
        let load = &scenario.load;
        ensure!(
            scenario.background.is_none(),
            "the floor cannot run the two loads of '{}'",
            scenario.name
        );
        ensure!(load.publishers > 0, "the floor needs a publisher");
        let unmatched = [
            (
                load.publisher_channels > 1 || load.consumer_channels > 1,
                "several channels",
            ),
            (
                load.publish_tx_size.is_some() || load.consume_tx_size.is_some(),
                "transactions",
            ),
            (load.has_slow_consumers(), "slow consumers"),
            (load.settlement == Settlement::Requeue, "requeues"),
            (load.channel_prefetch > 0, "a channel's prefetch"),
            (load.variable_size.is_some(), "variable sizes"),
            (
                !load.properties.is_empty() || load.key_header.is_some(),
                "message properties",
            ),
            (
                load.routing == Routing::Unknown,
                "routing that the run does not know",
            ),
        ];
        for (is_used, feature) in unmatched {
            ensure!(!is_used, "the floor has nothing to match {feature}");
        }
        let is_counted = load.publish_count.is_some() || load.consume_count.is_some();
        let duration = plan.duration.filter(|_| !is_counted);
        Ok(Self {
            load: load.clone(),
            message_bytes: load.body_bytes as u64 + FRAMING_BYTES,
            warm_up: plan.warm_up,
            duration: duration.context("the floor runs for a time: give -z, and no -C or -D")?,
        })
    }

    /// The bytes of the messages that wait for a confirm, if a broker has to sync every one of
    /// them. A classic queue need never write a message that is acked in time.
    pub fn bytes_awaiting_disk(&self) -> Option<u64> {
        let load = &self.load;
        let must_write = load.quorum || (load.persistent && load.consumers == 0);
        let window = load.confirm_window.filter(|_| must_write)?;
        Some(window.saturating_mul((load.publishers * load.body_bytes) as u64))
    }
}
