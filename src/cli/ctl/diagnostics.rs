//! The verbs that RabbitMQ lacks, for finding out why a queue grows or where a message went.
//! With `--formatter json`, each prints the API's answer whole.

use std::collections::HashMap;
use std::time::Duration;

use hyper::Method;
use serde_json::{Map, Value, json};

use super::client::Request;
use super::failure::{NotFound, Result, Status};
use super::output::{Output, Style, column, items, text};
use super::queues::describe;
use super::session::Session;

const EXPLAIN_EXAMPLES: &str = "\
Examples:
  lepus ctl explain events order.created.eu
  lepus ctl explain reports '' --headers '{\"format\": \"pdf\"}'";

#[derive(clap::Subcommand)]
pub(crate) enum Verb {
    /// Show waiting messages in delivery order, without touching them
    #[command(after_help = "Example:\n  lepus ctl peek orders.dead --count 5 --formatter json")]
    Peek {
        queue: String,
        /// How many to pass over first
        #[arg(long, default_value_t = 0)]
        offset: u64,
        #[arg(long, default_value_t = 20)]
        count: u64,
    },
    /// Return dead letters to the queue that each last died in
    #[command(after_help = "Example:\n  lepus ctl replay orders.dead --count 100")]
    Replay {
        queue: String,
        /// At most this many [default: all]
        #[arg(long)]
        count: Option<u64>,
    },
    /// Show where a message would be routed, without publishing it
    #[command(after_help = EXPLAIN_EXAMPLES)]
    Explain {
        /// '' is the default exchange
        exchange: String,
        #[arg(default_value = "")]
        routing_key: String,
        /// The message's headers, as a JSON object
        #[arg(long, value_name = "JSON", value_parser = json_object, default_value = "{}")]
        headers: Map<String, Value>,
    },
    /// Show a vhost's exchanges, bindings, queues and dead-letter routes
    Topology {
        /// Only what is near this queue
        #[arg(long, conflicts_with = "exchange")]
        queue: Option<String>,
        /// Only what is near this exchange
        #[arg(long)]
        exchange: Option<String>,
    },
    /// List what looks wrong, and what to do about it
    Findings,
}

impl Verb {
    pub(crate) fn run(self, ctl: &Session) -> Result<Output> {
        let vhost = ctl.vhost();
        match self {
            Verb::Peek {
                queue,
                offset,
                count,
            } => {
                ctl.banner(format!("Peeking at {}", describe(ctl, &queue)));
                let request = Request::new(Method::GET, &["queues", vhost, &queue, "peek"]);
                let messages = ctl.send(request.query("offset", offset).query("count", count));
                let messages = messages.or_missing(Status::BadData, describe(ctl, &queue))?;
                let columns = "exchange routing_key redelivered properties payload_bytes payload_encoding payload";
                Ok(table_or_whole(ctl, messages, columns))
            }
            Verb::Replay { queue, count } => replay(ctl, &queue, count),
            Verb::Explain {
                exchange,
                routing_key,
                headers,
            } => {
                let path = ["exchanges", vhost, exchange_name(&exchange), "explain"];
                let json = ctl.post(
                    &path,
                    json!({ "routing_key": routing_key, "headers": headers }),
                );
                let json = json.or_missing(
                    Status::BadData,
                    format!("exchange '{exchange}' in vhost '{vhost}'"),
                )?;
                Ok(Output::Report {
                    lines: explanation(&json),
                    json,
                })
            }
            Verb::Topology { queue, exchange } => {
                let request = Request::new(Method::GET, &["topology", vhost]);
                let (request, what) = match queue
                    .map(|name| ("queue", name))
                    .or(exchange.map(|name| ("exchange", name)))
                {
                    Some((kind, name)) => (
                        request.query(kind, &name),
                        format!("{kind} '{name}' in vhost '{vhost}'"),
                    ),
                    None => (request, format!("Virtual host '{vhost}'")),
                };
                let json = ctl.send(request).or_missing(Status::BadData, what)?;
                Ok(Output::Report {
                    lines: topology(&json),
                    json,
                })
            }
            Verb::Findings => {
                ctl.banner("Listing findings");
                Ok(table_or_whole(
                    ctl,
                    ctl.get(&["findings"])?,
                    "kind vhost name message",
                ))
            }
        }
    }
}

fn json_object(text: &str) -> serde_json::Result<Map<String, Value>> {
    serde_json::from_str(text)
}

fn exchange_name(name: &str) -> &str {
    if name.is_empty() { "amq.default" } else { name }
}

fn table_or_whole(ctl: &Session, list: Value, columns: &'static str) -> Output {
    if ctl.wants_json() {
        return Output::Report {
            lines: Vec::new(),
            json: list,
        };
    }
    Output::table(&list, &columns.split(' ').map(column).collect::<Vec<_>>())
}

fn replay(ctl: &Session, queue: &str, count: Option<u64>) -> Result<Output> {
    ctl.banner(format!(
        "Replaying dead letters from {}",
        describe(ctl, queue)
    ));
    let body = count.map_or(json!({}), |count| json!({ "count": count }));
    let request = Request::new(Method::POST, &["queues", ctl.vhost(), queue, "replay"])
        .body(body.to_string());
    // It takes as long as the queue is deep.
    let response = ctl
        .client
        .send(request, ctl.timeout_or(Duration::from_hours(24)))?;
    let json = response
        .json()
        .or_missing(Status::BadData, describe(ctl, queue))?;
    Ok(Output::Report {
        lines: vec![format!(
            "Replayed {}, skipped {}",
            json["replayed"], json["skipped"]
        )],
        json,
    })
}

fn binding(binding: &Value) -> String {
    let has_arguments = binding["arguments"]
        .as_object()
        .is_some_and(|arguments| !arguments.is_empty());
    let arguments = if has_arguments {
        format!(" {}", binding["arguments"])
    } else {
        String::new()
    };
    let (kind, destination) = (
        text(&binding["destination_type"]),
        text(&binding["destination"]),
    );
    format!(
        "'{}'{arguments} -> {kind} {destination}",
        text(&binding["routing_key"])
    )
}

fn explanation(answer: &Value) -> Vec<String> {
    let mut lines = Vec::new();
    for hop in items(&answer["path"]) {
        lines.push(format!(
            "exchange {}",
            exchange_name(text(&hop["exchange"]))
        ));
        lines.extend(
            items(&hop["matched"])
                .iter()
                .map(|each| format!("  matches   {}", binding(each))),
        );
        lines.extend(
            items(&hop["unmatched"])
                .iter()
                .map(|each| format!("  no match  {}", binding(each))),
        );
        lines.extend(
            hop["alternate_exchange"]
                .as_str()
                .map(|name| format!("  passes it to alternate exchange {name}")),
        );
        lines.extend(
            (hop["delayed"] == true).then(|| "  holds it until its delay is over".to_owned()),
        );
    }
    lines.push(match items(&answer["queues"]) {
        [] => "Reaches no queue".to_owned(),
        _ => format!("Reaches {}", Style::Words.text(&answer["queues"])),
    });
    lines
}

fn topology(answer: &Value) -> Vec<String> {
    let mut bindings: HashMap<&str, Vec<&Value>> = HashMap::new();
    for each in items(&answer["bindings"]) {
        bindings
            .entry(text(&each["source"]))
            .or_default()
            .push(each);
    }
    let mut lines = Vec::new();
    for exchange in items(&answer["exchanges"]) {
        let name = text(&exchange["name"]);
        lines.push(format!(
            "exchange {} ({})",
            exchange_name(name),
            text(&exchange["type"])
        ));
        lines.extend(
            bindings
                .get(name)
                .into_iter()
                .flatten()
                .map(|each| format!("  {}", binding(each))),
        );
        lines.extend(
            exchange["alternate_exchange"]
                .as_str()
                .map(|name| format!("  unroutable -> exchange {name}")),
        );
    }
    for queue in items(&answer["queues"]) {
        let (name, messages, consumers) = (
            text(&queue["name"]),
            &queue["messages"],
            &queue["consumers"],
        );
        lines.push(format!(
            "queue {name} ({messages} messages, {consumers} consumers)"
        ));
        if let Some(exchange) = queue["dead_letter_exchange"].as_str() {
            let key = queue["dead_letter_routing_key"]
                .as_str()
                .map(|key| format!(" as '{key}'"))
                .unwrap_or_default();
            lines.push(format!(
                "  dead letters{key} -> exchange {}",
                exchange_name(exchange)
            ));
        }
    }
    if answer["truncated"] == true {
        lines.push(
            "This is only a part; --queue or --exchange shows what is near one object".to_owned(),
        );
    }
    lines
}
