//! The samples of a count that a request asks for with `msg_rates_age`, `msg_rates_incr` and their
//! like.

use std::time::Duration;

use serde_json::{Value, json};

use super::per_second;
use crate::base::Timestamp;
use crate::management::{Error, Result};

/// As in RabbitMQ.
const MAX_STEPS: u64 = 500;

/// The range that a request gives for each kind of count.
#[derive(Clone, Copy)]
pub(crate) struct SampleRanges {
    lengths: Option<SampleRange>,
    message_rates: Option<SampleRange>,
    data_rates: Option<SampleRange>,
    node_stats: Option<SampleRange>,
}

#[derive(Clone, Copy)]
pub(crate) struct SampleRange {
    end: Timestamp,
    step_millis: u64,
    step_count: u64,
}

impl SampleRanges {
    pub(crate) const NONE: Self = Self {
        lengths: None,
        message_rates: None,
        data_rates: None,
        node_stats: None,
    };

    /// `query` gives a parameter of the request.
    pub(crate) fn parse<'a>(
        query: impl Fn(&str) -> Option<&'a str>,
        now: Timestamp,
    ) -> Result<Self> {
        let range = |prefix: &str| {
            let age = query(&format!("{prefix}_age"));
            let given = age.zip(query(&format!("{prefix}_incr")));
            let parsed = given.map(|(age, step)| {
                SampleRange::parse(age, step, now).ok_or_else(|| invalid_range(prefix))
            });
            parsed.transpose()
        };
        Ok(Self {
            lengths: range("lengths")?,
            message_rates: range("msg_rates")?,
            data_rates: range("data_rates")?,
            node_stats: range("node_stats")?,
        })
    }

    /// The range for the count that has this name in the API.
    pub(crate) fn of(&self, name: &str) -> Option<SampleRange> {
        const OF_NODE: [&str; 6] = ["connection_", "channel_", "queue_", "io_", "mem_", "disk_"];
        if name.starts_with("messages") {
            self.lengths
        } else if name.ends_with("_oct") {
            self.data_rates
        } else if OF_NODE.iter().any(|prefix| name.starts_with(prefix)) {
            self.node_stats
        } else {
            self.message_rates
        }
    }
}

impl SampleRange {
    fn parse(age_seconds: &str, step_seconds: &str, end: Timestamp) -> Option<Self> {
        let age: u32 = age_seconds.parse().ok().filter(|&age| age > 0)?;
        let step: u32 = step_seconds.parse().ok()?;
        let step_count = u64::from(age.checked_div(step)?);
        (step_count <= MAX_STEPS).then_some(Self {
            end,
            step_millis: u64::from(step) * 1000,
            step_count,
        })
    }

    /// The details of a count that is `value` now. The samples go back from now for as long as
    /// `value_at` knows the count.
    pub(crate) fn details(
        self,
        value: u64,
        rate: f64,
        value_at: impl Fn(Timestamp) -> Option<u64>,
    ) -> Value {
        let earlier = (1..=self.step_count).map_while(|steps| {
            let at = Timestamp(self.end.0.checked_sub(steps * self.step_millis)?);
            Some((at, value_at(at)?))
        });
        let samples = Vec::from_iter([(self.end, value)].into_iter().chain(earlier));
        let (start, first_value) = samples[samples.len() - 1];
        let average_rate = match self.end.since(start) {
            Duration::ZERO => rate,
            elapsed => per_second(first_value, value, elapsed),
        };
        let sum: f64 = samples.iter().map(|&(_, value)| value as f64).sum();
        let rows = samples
            .iter()
            .map(|(at, value)| json!({ "sample": value, "timestamp": at.0 }));
        json!({
            "rate": rate,
            "samples": Value::from_iter(rows),
            "avg": sum / samples.len() as f64,
            "avg_rate": average_rate,
        })
    }
}

fn invalid_range(prefix: &str) -> Error {
    Error::bad_request(format!(
        "{prefix}_age and {prefix}_incr must be whole seconds above 0, for at most {MAX_STEPS} samples"
    ))
}
