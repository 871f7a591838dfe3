//! The flags that say how consumers take messages and settle them.

use anyhow::{Result, ensure};
use clap::value_parser;

use super::{check_rate, key_and_value, override_limit};
use crate::scenario::{Load, Phase, Phases, Settlement};

#[derive(clap::Args)]
#[command(next_help_heading = "Consumers (rates, counts and windows are for each channel)")]
pub struct ConsumerFlags {
    /// Consuming connections, dealt to the queues in turn [default: one for each queue]
    #[arg(short = 'y', long, value_name = "N")]
    consumers: Option<u16>,
    /// Channels on each, with one consumer on every channel [default: 1]
    #[arg(short = 'Y', long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    consumer_channel_count: Option<u16>,
    /// Each consumer's prefetch; 0 is no limit [default: 0]
    #[arg(short = 'q', long, visible_alias = "prefetch", value_name = "N")]
    qos: Option<u16>,
    /// Each channel's prefetch; 0 is no limit [default: 0]
    #[arg(short = 'Q', long, value_name = "N")]
    global_qos: Option<u16>,
    /// Arguments for the consumers, such as x-priority=10
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = key_and_value)]
    consumer_args: Vec<(String, String)>,
    /// Consume with automatic acks
    #[arg(short = 'a', long)]
    #[arg(conflicts_with_all = ["multi_ack_every", "cmessages", "nack", "ctxsize"])]
    autoack: bool,
    /// Send one ack for this many deliveries [default: 1]
    #[arg(short = 'A', long, value_name = "N")]
    multi_ack_every: Option<u16>,
    /// Send nacks in place of acks
    #[arg(long)]
    nack: bool,
    /// Whether a nacked message goes back to its queue [default: true]
    #[arg(long, value_name = "BOOL", requires = "nack")]
    requeue: Option<bool>,
    /// Settle deliveries in transactions of this many, and wait for each commit
    #[arg(short = 'n', long, value_name = "N")]
    ctxsize: Option<u16>,
    /// Take at most this many messages a second; 0 is no limit [default: 0]
    #[arg(short = 'R', long, value_name = "N")]
    consumer_rate: Option<f64>,
    /// Work on each message for this long before settling it
    #[arg(short = 'L', long, value_name = "MICROSECONDS")]
    consumer_latency: Option<u32>,
    /// Such a latency for a time; repeat it for the latencies that follow
    #[arg(long, value_name = "MICROSECONDS:SECONDS", value_parser = Phase::parse)]
    #[arg(conflicts_with = "consumer_latency")]
    variable_latency: Vec<Phase>,
    /// Stop each consumer after this many messages
    #[arg(short = 'D', long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    cmessages: Option<u64>,
}

impl ConsumerFlags {
    pub fn apply(&self, load: &mut Load) -> Result<()> {
        load.consumers = self.consumers.map_or(load.consumers, usize::from);
        load.consumer_channels = self.consumer_channel_count.unwrap_or(1);
        load.consumer_arguments.clone_from(&self.consumer_args);
        load.consume_count = self.cmessages;
        check_rate(self.consumer_rate)?;
        override_limit(&mut load.consumer_rate, self.consumer_rate);
        load.consumer_latency_us = match self.consumer_latency {
            Some(latency @ 1..) => Some(Phases::constant(latency.into())),
            _ => Phases::new(&self.variable_latency),
        };
        load.settlement = match self.requeue {
            _ if !self.nack => Settlement::Ack,
            Some(false) => Settlement::Reject,
            Some(true) | None => Settlement::Requeue,
        };
        override_limit(&mut load.consume_tx_size, self.ctxsize);
        self.shape_acks(load)
    }

    fn shape_acks(&self, load: &mut Load) -> Result<()> {
        // With automatic acks, whatever the broker sent beyond the count would be thrown away.
        if load.consume_count.is_some() && load.prefetch == 0 {
            *load = load.clone().with_acks();
        }
        load.prefetch = self.qos.unwrap_or(load.prefetch);
        load.channel_prefetch = self.global_qos.unwrap_or(0);
        let prefetches = [load.prefetch, load.channel_prefetch].into_iter();
        let prefetch = prefetches.filter(|&prefetch| prefetch > 0).min();
        let needs_acks = prefetch.is_some() || self.nack || load.consume_tx_size.is_some();
        load.ack_every = match (self.multi_ack_every, load.ack_every) {
            _ if self.autoack => None,
            (Some(every), _) => Some(every.max(1)),
            // A nack that waits for others may wait for good, since no new messages need come.
            (None, _) if self.nack => Some(1),
            (None, Some(every)) => Some(every.min(prefetch.unwrap_or(every))),
            (None, None) => needs_acks.then_some(1),
        };
        if let Some(prefetch) = prefetch {
            ensure!(
                load.ack_every.is_none_or(|every| every <= prefetch),
                "-A is over the prefetch of {prefetch}, so a consumer would never ack"
            );
            ensure!(
                load.consume_tx_size.is_none_or(|size| size <= prefetch),
                "-n is over the prefetch of {prefetch}, so a consumer would never commit"
            );
        }
        Ok(())
    }
}
