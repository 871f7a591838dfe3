//! The flags that say what publishers send, and how fast.

use anyhow::{Result, ensure};
use clap::value_parser;

use super::{check_rate, key_and_value, override_limit};
use crate::engine::PAYLOAD_HEADER_BYTES;
use crate::scenario::{Load, MessageProperties, Phase, Phases};

const MAX_BODY_BYTES: u64 = 512 * 1024 * 1024;

#[derive(clap::Args)]
#[command(next_help_heading = "Publishers (rates, counts and windows are for each channel)")]
pub struct PublisherFlags {
    /// Publishing connections, dealt to the queues in turn [default: one for each queue]
    #[arg(short = 'x', long, visible_alias = "producers", value_name = "N")]
    publishers: Option<u16>,
    /// Channels on each [default: 1]
    #[arg(short = 'X', long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    producer_channel_count: Option<u16>,
    /// Bytes in a body, at least 24 [default: 1024]
    #[arg(short = 's', long, value_name = "BYTES")]
    size: Option<u64>,
    /// A size for a time; repeat it for the sizes that follow
    #[arg(long, value_name = "BYTES:SECONDS", value_parser = Phase::parse, conflicts_with = "size")]
    variable_size: Vec<Phase>,
    /// A flag for every message; may be repeated
    #[arg(short = 'f', long = "flag", value_name = "FLAG", value_delimiter = ',')]
    flags: Vec<Flag>,
    /// Properties, such as priority=5,correlationId=a. Any other key makes a header
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = key_and_value)]
    message_properties: Vec<(String, String)>,
    /// A header, or messageId or correlationId, in which each message has a key of its own
    #[arg(long, value_name = "NAME", value_parser = key_name)]
    key_header: Option<String>,
    /// The content type of every message
    #[arg(short = 'T', long, value_name = "TYPE")]
    body_content_type: Option<String>,
    /// Priority levels, which messages take in turn
    #[arg(long, value_name = "N", value_parser = value_parser!(u8).range(1..))]
    priorities: Option<u8>,
    /// Messages a second; 0 is as fast as possible [default: 0]
    #[arg(short = 'r', long, value_name = "N", group = "pace")]
    rate: Option<f64>,
    /// Seconds between messages
    #[arg(short = 'P', long, value_name = "SECONDS", group = "pace")]
    publishing_interval: Option<f64>,
    /// A rate for a time, where 0 is a pause; repeat it for the rates that follow
    #[arg(long, value_name = "RATE:SECONDS", value_parser = Phase::parse, group = "pace")]
    variable_rate: Vec<Phase>,
    /// Unconfirmed messages that a publisher may have; 0 turns confirms off [default: 0]
    #[arg(short = 'c', long, value_name = "N")]
    confirm: Option<u64>,
    /// Publish in transactions of this many messages, and wait for each commit
    #[arg(short = 'm', long, value_name = "N", conflicts_with = "confirm")]
    ptxsize: Option<u64>,
    /// Messages that may be between a queue's publishers and consumers; 0 is no limit [default:
    /// 3000]
    #[arg(long, value_name = "N")]
    in_flight: Option<u64>,
    /// Stop each publisher after this many messages
    #[arg(short = 'C', long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    pmessages: Option<u64>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Flag {
    Persistent,
    Transient,
    Mandatory,
}

impl PublisherFlags {
    pub fn apply(&self, load: &mut Load) -> Result<()> {
        load.publishers = self.publishers.map_or(load.publishers, usize::from);
        load.publisher_channels = self.producer_channel_count.unwrap_or(1);
        // A message names its publisher in 16 bits.
        ensure!(
            load.publishing_channels() <= u16::MAX.into(),
            "at most 65,535 channels may publish"
        );
        self.shape_sizes(load)?;
        self.shape_properties(load)?;
        self.shape_pace(load)?;
        override_limit(&mut load.confirm_window, self.confirm);
        override_limit(&mut load.publish_tx_size, self.ptxsize);
        if load.publish_tx_size.is_some() {
            load.confirm_window = None;
        }
        override_limit(&mut load.in_flight, self.in_flight);
        load.publish_count = self.pmessages;
        Ok(())
    }

    fn shape_sizes(&self, load: &mut Load) -> Result<()> {
        let variable_sizes = self.variable_size.iter().map(|phase| phase.value as u64);
        for size in variable_sizes.chain(self.size) {
            ensure!(
                size >= PAYLOAD_HEADER_BYTES as u64,
                "a body needs {PAYLOAD_HEADER_BYTES} bytes for its sender, number and time"
            );
            ensure!(
                size <= MAX_BODY_BYTES,
                "a body is at most {MAX_BODY_BYTES} bytes"
            );
        }
        load.body_bytes = self.size.map_or(load.body_bytes, |size| size as usize);
        load.variable_size = Phases::new(&self.variable_size);
        Ok(())
    }

    fn shape_properties(&self, load: &mut Load) -> Result<()> {
        let mut pairs = self.message_properties.clone();
        if let Some(content_type) = &self.body_content_type {
            pairs.push(("contentType".into(), content_type.clone()));
        }
        load.properties = MessageProperties::new(pairs)?;
        if self.key_header.is_some() {
            load.key_header.clone_from(&self.key_header);
        }
        for flag in &self.flags {
            match flag {
                Flag::Persistent => load.persistent = true,
                Flag::Transient => load.persistent = false,
                Flag::Mandatory => load.mandatory = true,
            }
        }
        if let Some(mode) = load.properties.get("deliveryMode") {
            load.persistent = mode.parse() == Ok(2);
        }
        load.priorities = self.priorities.unwrap_or(load.priorities);
        ensure!(
            load.priorities == 1 || load.properties.get("priority").is_none(),
            "messages take their priorities in turn, so they cannot all have one"
        );
        Ok(())
    }

    fn shape_pace(&self, load: &mut Load) -> Result<()> {
        ensure!(
            self.publishing_interval
                .is_none_or(|seconds| (1e-6..=1e6).contains(&seconds)),
            "a publishing interval is from 0.000001 to 1,000,000 seconds"
        );
        check_rate(self.rate)?;
        let rate = self.rate.or(self.publishing_interval.map(f64::recip));
        override_limit(&mut load.rate, rate);
        load.variable_rate = Phases::new(&self.variable_rate);
        if let Some(rates) = &load.variable_rate {
            ensure!(rates.integral() > 0.0, "one variable rate must be above 0");
            load.rate = None;
        }
        Ok(())
    }
}

fn key_name(text: &str) -> Result<String> {
    // This refuses the properties that hold no text.
    MessageProperties::new(vec![(text.into(), "key".into())])?;
    ensure!(text.len() <= 255, "a header's name is at most 255 bytes");
    Ok(text.into())
}
