//! The flags that change a scenario's load. They have RabbitMQ PerfTest's names where it has one.

mod consumers;
mod publishers;
mod queues;
mod routing;
mod spellings;

use anyhow::{Result, ensure};
use lepus::message::MAX_SHORT_STRING_BYTES;

pub use spellings::respell;

use crate::scenario::Scenario;

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    queues: queues::QueueFlags,
    #[command(flatten)]
    routing: routing::RoutingFlags,
    #[command(flatten)]
    publishers: publishers::PublisherFlags,
    #[command(flatten)]
    consumers: consumers::ConsumerFlags,
}

impl Flags {
    /// Each group of flags relies on what the ones before it have settled.
    pub fn apply(&self, scenario: &Scenario) -> Result<Scenario> {
        let mut load = scenario.load.clone();
        let is_resized = self.queues.apply(&mut load)?;
        self.consumers.apply(&mut load)?;
        self.routing.apply(&mut load)?;
        if is_resized {
            // One publisher is enough if it reaches every queue.
            load.publishers = if load.routing.reaches_one_queue() {
                load.queues
            } else {
                1
            };
        }
        self.publishers.apply(&mut load)?;
        ensure!(
            load.publishers + load.consumers > 0,
            "there is nothing to do with no publishers and no consumers"
        );
        ensure!(
            load.publishers > 0 || load.queue_name.is_some(),
            "with no publishers, name a queue to consume with -u"
        );
        Ok(Scenario {
            load,
            ..scenario.clone()
        })
    }

    pub fn keeps_queues(&self) -> bool {
        self.queues.keeps_queues()
    }
}

/// A flag of zero lifts the limit.
fn override_limit<T: Default + PartialEq>(limit: &mut Option<T>, flag: Option<T>) {
    if let Some(value) = flag {
        *limit = (value != T::default()).then_some(value);
    }
}

fn check_rate(rate: Option<f64>) -> Result<()> {
    ensure!(
        rate.is_none_or(|rate| rate == 0.0 || (1e-6..=1e9).contains(&rate)),
        "a rate is 0, or from 0.000001 to 1,000,000,000"
    );
    Ok(())
}

fn key_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((short_string(key.trim())?, value.trim().into()))
}

fn short_string(text: &str) -> Result<String, &'static str> {
    (text.len() <= MAX_SHORT_STRING_BYTES)
        .then(|| text.into())
        .ok_or("a name or a key is at most 255 bytes")
}
