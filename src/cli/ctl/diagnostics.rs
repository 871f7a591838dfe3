//! The verbs that RabbitMQ lacks, for finding out why a queue grows or where a message went.
//! With `--formatter json`, each prints the API's answer whole.

use std::collections::HashMap;

use hyper::Method;
use serde_json::{Map, Value, json};

use super::client::Request;
use super::failure::{NotFound, Result, Status};
use super::output::{Output, Style, column, items, text};
use super::session::Session;

const EXPLAIN_EXAMPLES: &str = "\
Examples:
  lepus ctl explain events order.created.eu
  lepus ctl explain reports '' --headers '{\"format\": \"pdf\"}'";

#[derive(clap::Subcommand)]
pub(crate) enum Verb {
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
    pub(crate) fn run(self, session: &Session) -> Result<Output> {
        match self {
            Verb::Explain {
                exchange,
                routing_key,
                headers,
            } => explain(session, &exchange, &routing_key, headers),
            Verb::Topology { queue, exchange } => topology(session, queue, exchange),
            Verb::Findings => {
                session.banner("Listing findings");
                let findings = session.get(&["findings"])?;
                let columns = ["kind", "vhost", "name", "message"].map(column);
                Ok(session.table_or_whole_json(findings, &columns))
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

fn explain(
    session: &Session,
    exchange: &str,
    routing_key: &str,
    headers: Map<String, Value>,
) -> Result<Output> {
    let vhost = session.vhost();
    let path = ["exchanges", vhost, exchange_name(exchange), "explain"];
    let body = json!({ "routing_key": routing_key, "headers": headers });
    let subject = format!("exchange '{exchange}' in vhost '{vhost}'");
    let json = session
        .post(&path, body)
        .or_missing(Status::BadData, subject)?;
    let lines = explanation_lines(&json);
    Ok(Output::Report { lines, json })
}

fn explanation_lines(answer: &Value) -> Vec<String> {
    let mut lines = Vec::new();
    for hop in items(&answer["path"]) {
        let exchange = exchange_name(text(&hop["exchange"]));
        lines.push(format!("exchange {exchange}"));
        for binding in items(&hop["matched"]) {
            lines.push(format!("  matches   {}", describe_binding(binding)));
        }
        for binding in items(&hop["unmatched"]) {
            lines.push(format!("  no match  {}", describe_binding(binding)));
        }
        if let Some(alternate) = hop["alternate_exchange"].as_str() {
            lines.push(format!("  passes it to alternate exchange {alternate}"));
        }
        if hop["delayed"] == true {
            lines.push("  holds it until its delay is over".to_owned());
        }
    }
    lines.push(match items(&answer["queues"]) {
        [] => "Reaches no queue".to_owned(),
        _ => format!("Reaches {}", Style::List.text(&answer["queues"])),
    });
    lines
}

fn topology(session: &Session, queue: Option<String>, exchange: Option<String>) -> Result<Output> {
    let vhost = session.vhost();
    let mut request = Request::new(Method::GET, &["topology", vhost]);
    let mut subject = format!("Virtual host '{vhost}'");
    if let Some(queue) = queue {
        request = request.query("queue", &queue);
        subject = session.describe_queue(&queue);
    } else if let Some(exchange) = exchange {
        request = request.query("exchange", &exchange);
        subject = format!("exchange '{exchange}' in vhost '{vhost}'");
    }
    let json = session.send(request).or_missing(Status::BadData, subject)?;
    let lines = topology_lines(&json);
    Ok(Output::Report { lines, json })
}

fn topology_lines(answer: &Value) -> Vec<String> {
    let mut bindings_by_source: HashMap<&str, Vec<&Value>> = HashMap::new();
    for binding in items(&answer["bindings"]) {
        let source = text(&binding["source"]);
        bindings_by_source.entry(source).or_default().push(binding);
    }

    let mut lines = Vec::new();
    for exchange in items(&answer["exchanges"]) {
        let name = text(&exchange["name"]);
        let kind = text(&exchange["type"]);
        lines.push(format!("exchange {} ({kind})", exchange_name(name)));
        for binding in bindings_by_source.remove(name).unwrap_or_default() {
            lines.push(format!("  {}", describe_binding(binding)));
        }
        if let Some(alternate) = exchange["alternate_exchange"].as_str() {
            lines.push(format!("  unroutable -> exchange {alternate}"));
        }
    }
    for queue in items(&answer["queues"]) {
        let name = text(&queue["name"]);
        let messages = &queue["messages"];
        let consumers = &queue["consumers"];
        lines.push(format!(
            "queue {name} ({messages} messages, {consumers} consumers)"
        ));
        if let Some(exchange) = queue["dead_letter_exchange"].as_str() {
            let exchange = exchange_name(exchange);
            lines.push(match queue["dead_letter_routing_key"].as_str() {
                Some(key) => format!("  dead letters as '{key}' -> exchange {exchange}"),
                None => format!("  dead letters -> exchange {exchange}"),
            });
        }
        if queue["dead_letter_route_broken"] == true {
            lines.push("  that route leads nowhere".to_owned());
        }
    }
    if answer["truncated"] == true {
        lines.push(
            "This is only a part; --queue or --exchange shows what is near one object".to_owned(),
        );
    }
    lines
}

fn describe_binding(binding: &Value) -> String {
    let key = text(&binding["routing_key"]);
    let kind = text(&binding["destination_type"]);
    let destination = text(&binding["destination"]);
    let arguments = &binding["arguments"];
    let has_arguments = arguments
        .as_object()
        .is_some_and(|fields| !fields.is_empty());
    if has_arguments {
        format!("'{key}' {arguments} -> {kind} {destination}")
    } else {
        format!("'{key}' -> {kind} {destination}")
    }
}
