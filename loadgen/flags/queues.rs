//! The flags that say which queues there are.

use anyhow::{Context, Result, ensure};
use clap::value_parser;
use lepus::message::MAX_SHORT_STRING_BYTES;

use super::key_and_value;
use crate::scenario::{Load, QueuePattern};

#[derive(clap::Args)]
#[command(next_help_heading = "Queues")]
pub struct QueueFlags {
    /// Queues [default: 1]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    queues: Option<u16>,
    /// The queue's name, or with several NAME-1, NAME-2 and so on. One that exists is used as it
    /// is, and kept
    #[arg(short = 'u', long, value_name = "NAME")]
    queue: Option<String>,
    /// Queue names with a number in place of %d or %03d
    #[arg(long, value_name = "PATTERN", conflicts_with_all = ["queue", "queues"])]
    #[arg(requires_all = ["queue_pattern_from", "queue_pattern_to"])]
    queue_pattern: Option<String>,
    /// The pattern's first number
    #[arg(long, value_name = "N", requires = "queue_pattern")]
    queue_pattern_from: Option<u32>,
    /// The pattern's last number
    #[arg(long, value_name = "N", requires = "queue_pattern")]
    queue_pattern_to: Option<u32>,
    /// Declare quorum queues
    #[arg(long)]
    quorum_queue: bool,
    /// More arguments for the queues, such as x-max-length=1000
    #[arg(long, value_name = "KEY=VALUE", value_delimiter = ',', value_parser = key_and_value)]
    queue_args: Vec<(String, String)>,
    /// Leave the queues that the run made, and an exchange that -e named
    #[arg(long)]
    keep_queues: bool,
    /// With false, the same as --keep-queues
    #[arg(long, value_name = "BOOL", conflicts_with = "keep_queues")]
    auto_delete: Option<bool>,
}

impl QueueFlags {
    /// Returns whether the number of queues was given.
    pub fn apply(&self, load: &mut Load) -> Result<bool> {
        let mut count = self.queues.map(usize::from);
        load.queue_name = self.queue.clone().or(self.queue_pattern.clone());
        if let (Some(pattern), Some(first), Some(last)) = (
            &self.queue_pattern,
            self.queue_pattern_from,
            self.queue_pattern_to,
        ) {
            let span = last
                .checked_sub(first)
                .filter(|&span| span < u16::MAX.into());
            count =
                Some(1 + span.context("a pattern's range must have 1 to 65,535 numbers")? as usize);
            load.queue_pattern = Some(
                parse_pattern(pattern, first as usize)
                    .context("a queue pattern needs one %d, or one such as %03d")?,
            );
        }
        if let Some(count) = count {
            load.queues = count;
            load.consumers = if load.consumers == 0 { 0 } else { count };
        }
        let longest_name = load.name_of_queue(load.queues - 1, "");
        ensure!(
            self.queue.as_deref() != Some("") && longest_name.len() <= MAX_SHORT_STRING_BYTES,
            "a queue's name must have 1 to {MAX_SHORT_STRING_BYTES} bytes"
        );
        let given_type = self
            .queue_args
            .iter()
            .rfind(|(key, _)| key == "x-queue-type");
        load.quorum = match given_type {
            Some((_, queue_type)) => queue_type == "quorum",
            None => load.quorum || self.quorum_queue,
        };
        let is_overridden = |key: &String| self.queue_args.iter().any(|(given, _)| given == key);
        load.queue_arguments.retain(|(key, _)| !is_overridden(key));
        load.queue_arguments.extend_from_slice(&self.queue_args);
        Ok(count.is_some())
    }

    pub fn keeps_queues(&self) -> bool {
        self.keep_queues || self.auto_delete == Some(false)
    }
}

fn parse_pattern(pattern: &str, first: usize) -> Option<QueuePattern> {
    let (prefix, rest) = pattern.split_once('%')?;
    let (width, suffix) = rest.split_once('d')?;
    let digits: u8 = match width {
        "" => 1,
        _ => width.strip_prefix('0')?.parse().ok()?,
    };
    (!suffix.contains('%')).then(|| QueuePattern {
        prefix: prefix.into(),
        suffix: suffix.into(),
        digits: digits.into(),
        first,
    })
}
