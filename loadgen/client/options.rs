//! The flags that say which brokers to use.

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::value_parser;

use super::broker::{Address, Broker};
use super::tls::TlsOptions;

#[derive(clap::Args)]
#[command(next_help_heading = "Broker")]
pub struct BrokerOptions {
    /// The broker, as [LABEL=]amqp[s]://USER:PASSWORD@HOST:PORT/VHOST; compare and sweep take
    /// several
    #[arg(long = "uri", value_name = "URI", default_value = "amqp://localhost")]
    #[arg(env = "LEPUS_LOADGEN_URI", hide_env_values = true)]
    uris: Vec<String>,
    /// The process of a broker on this host, to report its CPU and memory; one for each URI
    #[arg(long = "broker-pid", value_name = "PID", value_parser = value_parser!(i32).range(1..))]
    pids: Vec<i32>,
    #[command(flatten)]
    tls: TlsOptions,
}

impl BrokerOptions {
    pub fn brokers(&self, timeout: Duration) -> Result<Vec<Broker>> {
        ensure!(
            self.pids.is_empty() || self.pids.len() == self.uris.len(),
            "give one --broker-pid for each --uri"
        );
        let broker = |(index, uri): (usize, &String)| {
            let address = Address::parse(uri)?;
            let tls = address.is_tls.then(|| self.tls.client_config());
            Ok(Broker {
                label: address.label.clone(),
                address,
                tls: tls.transpose()?,
                pid: self.pids.get(index).copied(),
                timeout,
            })
        };
        self.uris.iter().enumerate().map(broker).collect()
    }
}
