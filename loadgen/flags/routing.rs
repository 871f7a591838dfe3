//! The flags that say how messages reach the queues.

use anyhow::{Result, bail, ensure};
use clap::value_parser;

use super::{override_limit, short_string};
use crate::scenario::{Exchange, Load, Routing};

#[derive(clap::Args)]
#[command(next_help_heading = "Routing")]
pub struct RoutingFlags {
    /// The exchange [default: the default exchange if it will do, or else a new one]
    #[arg(short = 'e', long, value_name = "NAME", value_parser = short_string)]
    exchange: Option<String>,
    /// The exchange's type: direct, fanout, topic, headers, or a plugin's x-… [default: direct]
    #[arg(short = 't', long = "type", value_name = "TYPE", value_parser = exchange_type)]
    exchange_type: Option<String>,
    /// The key to publish with, and to bind every queue with [default: each queue's name]
    #[arg(short = 'k', long, value_name = "KEY", value_parser = short_string)]
    routing_key: Option<String>,
    /// Publish each message with a random key
    #[arg(short = 'K', long)]
    random_routing_key: bool,
    /// Draw the random keys from only this many
    #[arg(long, value_name = "N", requires = "random_routing_key")]
    #[arg(value_parser = value_parser!(u64).range(1..))]
    routing_key_cache_size: Option<u64>,
    /// Use an exchange that exists as it is. With -e, -y 0 and no queue named, declare no queue
    #[arg(short = 'p', long)]
    predeclared: bool,
    /// Bind nothing, and rely on the bindings that the exchange has
    #[arg(long, requires = "exchange")]
    skip_binding_queues: bool,
    /// Wildcard bindings of the topic exchange, shared out among the queues [default: 200]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=100_000))]
    bindings: Option<u32>,
    /// Topic routing keys that each publisher cycles through; 0 never repeats one [default: 0]
    #[arg(long, value_name = "N")]
    distinct_keys: Option<u64>,
}

impl RoutingFlags {
    pub fn apply(&self, load: &mut Load) -> Result<()> {
        let kind = self.exchange_type.as_deref();
        let kind = kind.unwrap_or(load.routing.exchange_type());
        let is_default_exchange = matches!(self.exchange.as_deref(), Some("" | "amq.default"));
        if is_default_exchange {
            self.check_default_exchange(kind, load)?;
            load.routing = Routing::Direct;
        } else {
            let is_own_exchange = self.predeclared && self.exchange.is_some();
            if is_own_exchange && load.queue_name.is_none() && load.consumers == 0 {
                load.queues = 0;
            }
            load.routing = self.routing(kind, load)?;
            load.exchange = Exchange {
                name: self.exchange.clone(),
                kind: Some(kind.into()),
                routing_key: self.routing_key.clone(),
                random_keys: self
                    .random_routing_key
                    .then_some(self.routing_key_cache_size.unwrap_or(u64::MAX)),
                predeclared: self.predeclared,
                skip_binding: self.skip_binding_queues,
            };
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
                "bindings and keys need --type topic, with no key or bindings of your own"
            );
        }
        Ok(())
    }

    fn check_default_exchange(&self, kind: &str, load: &Load) -> Result<()> {
        let names_the_queue = load.queues == 1 && self.routing_key == load.queue_name;
        ensure!(
            kind == "direct"
                && !self.random_routing_key
                && (self.routing_key.is_none() || names_the_queue),
            "the default exchange is direct, and its key is the name that -u gives the queue"
        );
        Ok(())
    }

    fn routing(&self, kind: &str, load: &Load) -> Result<Routing> {
        let has_key = self.routing_key.is_some();
        Ok(match kind {
            _ if self.skip_binding_queues || load.queues == 0 => Routing::Unknown,
            "fanout" => Routing::Fanout,
            "direct" | "topic" if !self.random_routing_key => match load.routing {
                _ if has_key => Routing::SharedKey,
                _ if kind == "direct" => Routing::Direct,
                routing @ Routing::Topic { .. } => routing,
                _ => Routing::Topic {
                    bindings: 200,
                    distinct_keys: None,
                },
            },
            "direct" | "topic" if !self.predeclared && (kind == "direct" || !has_key) => bail!(
                "random keys would reach no queue: give another --type, or a predeclared exchange"
            ),
            _ => Routing::Unknown,
        })
    }
}

fn exchange_type(text: &str) -> Result<String, &'static str> {
    if matches!(text, "direct" | "fanout" | "topic" | "headers") || text.starts_with("x-") {
        short_string(text)
    } else {
        Err("expected direct, fanout, topic, headers, or a type that starts with x-")
    }
}
