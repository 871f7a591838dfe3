//! The flags that change a scenario's load. They have RabbitMQ PerfTest's names where it has one.

use anyhow::{Result, ensure};
use clap::value_parser;

use crate::engine::PAYLOAD_HEADER_BYTES;
use crate::scenario::{Load, Routing, Scenario};

const MAX_BODY_BYTES: u64 = 512 * 1024 * 1024;

/// Leaves room in a name for the number of the queue.
const MAX_QUEUE_NAME_BYTES: usize = 249;

#[derive(clap::Args)]
#[command(next_help_heading = "Load (each overrides the scenario)")]
pub struct Flags {
    /// Publishers, dealt to the queues in turn [default: one for each queue]
    #[arg(short = 'x', long, visible_alias = "producers", value_name = "N")]
    publishers: Option<u16>,
    /// Consumers, dealt to the queues in turn [default: one for each queue]
    #[arg(short = 'y', long, value_name = "N")]
    consumers: Option<u16>,
    /// Queues [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    queues: Option<u16>,
    /// The queue's name, or with several NAME-1, NAME-2 and so on. One that exists is used as it
    /// is, and kept
    #[arg(short = 'u', long, value_name = "NAME")]
    queue: Option<String>,
    /// Declare quorum queues
    #[arg(long)]
    quorum_queue: bool,
    /// More arguments for the queues, such as x-max-length=1000
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = key_and_value)]
    queue_args: Vec<(String, String)>,
    /// How messages reach the queues [default: direct]
    #[arg(short = 't', long = "type", value_name = "TYPE")]
    exchange_type: Option<ExchangeType>,
    /// Wildcard bindings of the topic exchange, shared out among the queues [default: 200]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100_000))]
    bindings: Option<u32>,
    /// Topic routing keys that each publisher cycles through; 0 never repeats one [default: 0]
    #[arg(long, value_name = "N")]
    distinct_keys: Option<u64>,
    /// Bytes in a body, at least 24 [default: 1024]
    #[arg(short = 's', long, value_name = "BYTES")]
    size: Option<u64>,
    /// A flag for every message; may be repeated
    #[arg(short = 'f', long = "flag", value_name = "FLAG", value_delimiter = ',')]
    flags: Vec<Flag>,
    /// Priority levels, which messages take in turn
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..))]
    priorities: Option<u8>,
    /// Messages a second from each publisher; 0 is as fast as possible [default: 0]
    #[arg(short = 'r', long, value_name = "N")]
    rate: Option<f64>,
    /// Unconfirmed messages that a publisher may have; 0 turns confirms off [default: 0]
    #[arg(short = 'c', long, value_name = "N")]
    confirm: Option<u64>,
    /// Messages that may be between a queue's publishers and consumers; 0 is no limit [default:
    /// 3000]
    #[arg(long, value_name = "N")]
    in_flight: Option<u64>,
    /// Each consumer's prefetch; 0 is no limit [default: 0]
    #[arg(short = 'q', long, visible_alias = "prefetch", value_name = "N")]
    qos: Option<u16>,
    /// Consume with automatic acks
    #[arg(short = 'a', long, conflicts_with_all = ["multi_ack_every", "cmessages"])]
    autoack: bool,
    /// Send one ack for this many deliveries [default: 1]
    #[arg(short = 'A', long, value_name = "N")]
    multi_ack_every: Option<u16>,
    /// Stop each publisher after this many messages
    #[arg(short = 'C', long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pmessages: Option<u64>,
    /// Stop each consumer after this many messages
    #[arg(short = 'D', long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    cmessages: Option<u64>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum ExchangeType {
    Direct,
    Fanout,
    Topic,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Flag {
    Persistent,
    Transient,
    Mandatory,
}

impl Flags {
    pub fn apply(&self, scenario: &Scenario) -> Result<Scenario> {
        let mut load = scenario.load.clone();
        self.shape_queues(&mut load)?;
        self.shape_publishers(&mut load)?;
        self.shape_consumers(&mut load)?;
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

    fn shape_queues(&self, load: &mut Load) -> Result<()> {
        if let Some(name) = &self.queue {
            let fits = (1..=MAX_QUEUE_NAME_BYTES).contains(&name.len());
            ensure!(
                fits,
                "a queue's name must have 1 to {MAX_QUEUE_NAME_BYTES} bytes"
            );
            load.queue_name = Some(name.clone());
        }
        load.quorum |= self.quorum_queue;
        load.queue_arguments.clone_from(&self.queue_args);
        load.priorities = self.priorities.unwrap_or(load.priorities);
        load.routing = match (self.exchange_type, load.routing) {
            (None, routing) | (Some(ExchangeType::Topic), routing @ Routing::Topic { .. }) => {
                routing
            }
            (Some(ExchangeType::Direct), _) => Routing::Direct,
            (Some(ExchangeType::Fanout), _) => Routing::Fanout,
            (Some(ExchangeType::Topic), _) => Routing::Topic {
                bindings: 200,
                distinct_keys: None,
            },
        };
        if let Some(queues) = self.queues.map(usize::from) {
            load.queues = queues;
            load.publishers = if load.routing == Routing::Fanout {
                1
            } else {
                queues
            };
            load.consumers = if load.consumers == 0 { 0 } else { queues };
        }
        if let Routing::Topic {
            bindings,
            distinct_keys,
        } = &mut load.routing
        {
            *bindings = self.bindings.map_or(*bindings, |count| count as usize);
            ensure!(
                *bindings >= load.queues,
                "{} queues need at least as many --bindings",
                load.queues
            );
            override_limit(distinct_keys, self.distinct_keys);
        } else {
            ensure!(
                self.bindings.is_none() && self.distinct_keys.is_none(),
                "bindings and keys need --type topic"
            );
        }
        Ok(())
    }

    fn shape_publishers(&self, load: &mut Load) -> Result<()> {
        load.publishers = self.publishers.map_or(load.publishers, usize::from);
        if let Some(size) = self.size {
            ensure!(
                size >= PAYLOAD_HEADER_BYTES as u64,
                "a body needs {PAYLOAD_HEADER_BYTES} bytes for its sender, number and time"
            );
            ensure!(
                size <= MAX_BODY_BYTES,
                "a body is at most {MAX_BODY_BYTES} bytes"
            );
            load.body_bytes = size as usize;
        }
        for flag in &self.flags {
            match flag {
                Flag::Persistent => load.persistent = true,
                Flag::Transient => load.persistent = false,
                Flag::Mandatory => load.mandatory = true,
            }
        }
        ensure!(
            self.rate.is_none_or(|rate| (0.0..=1e9).contains(&rate)),
            "a rate is from 0 to 1,000,000,000"
        );
        override_limit(&mut load.rate, self.rate);
        override_limit(&mut load.confirm_window, self.confirm);
        override_limit(&mut load.in_flight, self.in_flight);
        load.publish_count = self.pmessages;
        Ok(())
    }

    fn shape_consumers(&self, load: &mut Load) -> Result<()> {
        load.consumers = self.consumers.map_or(load.consumers, usize::from);
        load.consume_count = self.cmessages;
        // With automatic acks, whatever the broker sent beyond the count would be thrown away.
        if load.consume_count.is_some() && load.prefetch == 0 {
            *load = load.clone().with_acks();
        }
        load.prefetch = self.qos.unwrap_or(load.prefetch);
        load.ack_every = match (self.multi_ack_every, load.ack_every) {
            _ if self.autoack => None,
            (Some(every), _) => Some(every.max(1)),
            (None, Some(every)) if load.prefetch > 0 => Some(every.min(load.prefetch)),
            (None, None) if load.prefetch > 0 => Some(1),
            (None, every) => every,
        };
        let stalls = load.prefetch > 0 && load.ack_every.is_some_and(|every| every > load.prefetch);
        ensure!(
            !stalls,
            "-A is over the prefetch of {}, so a consumer would never ack",
            load.prefetch
        );
        Ok(())
    }
}

/// A flag of zero lifts the limit.
fn override_limit<T: Default + PartialEq>(limit: &mut Option<T>, flag: Option<T>) {
    if let Some(value) = flag {
        *limit = (value != T::default()).then_some(value);
    }
}

fn key_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.trim().into(), value.trim().into()))
}
