//! The flags that say which brokers to use.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::value_parser;

use super::broker::{Address, Broker, Node};
use super::tls::TlsOptions;

#[derive(clap::Args)]
#[command(next_help_heading = "Broker")]
pub struct BrokerOptions {
    /// The broker, as [LABEL=]amqp[s]://USER:PASSWORD@HOST:PORT/VHOST, or its nodes with commas
    /// between them. Given again, it is another node of a run, or another broker to compare or
    /// sweep
    #[arg(short = 'H', long = "uri", visible_alias = "uris", value_name = "URI")]
    #[arg(
        default_value = "amqp://localhost",
        env = "LEPUS_LOADGEN_URI",
        hide_env_values = true
    )]
    uris: Vec<String>,
    /// The process of a broker on this host, to report its CPU and memory; one for each broker
    #[arg(long = "broker-pid", value_name = "PID", value_parser = value_parser!(i32).range(1..))]
    pids: Vec<i32>,
    /// Exchange heartbeats, and count a connection as lost after twice this long in silence
    #[arg(short = 'b', long, value_name = "SECONDS", default_value = "0")]
    heartbeat: u16,
    #[command(flatten)]
    tls: TlsOptions,
}

impl BrokerOptions {
    /// One broker for each `--uri`.
    pub fn several(&self, timeout: Duration) -> Result<Vec<Broker>> {
        ensure!(
            self.pids.is_empty() || self.pids.len() == self.uris.len(),
            "give one --broker-pid for each --uri"
        );
        (self.uris.chunks(1).enumerate())
            .map(|(index, uris)| self.broker(uris, self.pids.get(index), timeout))
            .collect()
    }

    /// One broker, with the nodes of every `--uri`.
    pub fn one(&self, timeout: Duration) -> Result<Broker> {
        ensure!(self.pids.len() <= 1, "a run takes one --broker-pid");
        self.broker(&self.uris, self.pids.first(), timeout)
    }

    fn broker(&self, lists: &[String], pid: Option<&i32>, timeout: Duration) -> Result<Broker> {
        let node = |uri| {
            let address = Address::parse(uri)?;
            let tls = address.is_tls.then(|| self.tls.client_config());
            Ok(Node {
                address,
                tls: tls.transpose()?,
            })
        };
        let uris = lists.iter().flat_map(|list| split_uris(list));
        Ok(Broker {
            pid: pid.copied(),
            heartbeat_seconds: self.heartbeat,
            ..Broker::new(uris.map(node).collect::<Result<_>>()?, timeout)
        })
    }
}

/// Splits only at a comma that a scheme follows, since a password or a label may hold one too.
fn split_uris(list: &str) -> Vec<&str> {
    let mut uris = Vec::new();
    let mut start = 0;
    for (comma, _) in list.match_indices(',') {
        let next = list[comma + 1..].trim_start();
        if next.starts_with("amqp://") || next.starts_with("amqps://") {
            uris.push(&list[start..comma]);
            start = comma + 1;
        }
    }
    uris.push(&list[start..]);
    uris
}

#[cfg(test)]
mod tests {
    use super::split_uris;

    #[test]
    fn a_comma_in_a_password_does_not_split_a_list() {
        assert_eq!(
            split_uris("a,b=amqp://u:p,q@h,amqps://i"),
            ["a,b=amqp://u:p,q@h", "amqps://i"]
        );
    }
}
