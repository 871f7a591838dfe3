//! Verbs that look at, move and remove single messages. RabbitMQ lacks them. With `--formatter json`,
//! each prints the API's answer whole.

use std::io::Read;
use std::time::Duration;

use hyper::Method;
use serde_json::{Value, json};

use super::client::Request;
use super::failure::{NotFound, Result, Status};
use super::output::{Column, Output, column, items};
use super::session::Session;

const COLUMNS: [Column; 8] = [
    column("id"),
    column("exchange"),
    column("routing_key"),
    column("redelivered"),
    column("properties"),
    column("payload_bytes"),
    column("payload_encoding"),
    column("payload"),
];

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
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
    /// Find waiting messages by a text or a header, without touching them
    #[command(after_help = "Example:\n  lepus ctl search orders --header customer=42")]
    Search {
        queue: String,
        /// In the body, the routing key, a property or a header
        #[arg(required_unless_present = "header")]
        text: Option<String>,
        #[arg(long, value_name = "NAME[=VALUE]")]
        header: Option<String>,
        /// Stop after this many
        #[arg(long, default_value_t = 20)]
        count: usize,
    },
    /// Write the whole body of a message to the standard output
    #[command(after_help = "Example:\n  lepus ctl download orders ID > body.bin")]
    Download { queue: String, id: String },
    /// Move waiting messages to another queue
    #[command(after_help = "Example:\n  lepus ctl move orders orders.parked --id ID")]
    #[command(group = clap::ArgGroup::new("which").args(["ids", "count"]).required(true))]
    Move {
        queue: String,
        to: String,
        #[command(flatten)]
        selection: Selection,
    },
    /// Remove waiting messages by their ids. They are not dead-lettered
    Remove {
        queue: String,
        #[arg(long = "id", value_name = "ID", required = true, value_delimiter = ',')]
        ids: Vec<String>,
    },
    /// Return dead letters to the queue that each last died in: all, unless some are chosen
    #[command(after_help = "Example:\n  lepus ctl replay orders.dead --count 100")]
    Replay {
        queue: String,
        #[command(flatten)]
        selection: Selection,
    },
}

#[derive(clap::Args)]
pub(crate) struct Selection {
    /// The message with this id, as peek and search show it. It can be repeated
    #[arg(
        long = "id",
        value_name = "ID",
        value_delimiter = ',',
        conflicts_with = "count"
    )]
    ids: Vec<String>,
    /// At most this many, from the head of the queue
    #[arg(long)]
    count: Option<u64>,
}

impl Verb {
    pub(crate) fn run(self, session: &Session) -> Result<Output> {
        match self {
            Verb::Peek {
                queue,
                offset,
                count,
            } => {
                session.banner(format!("Peeking at {}", session.describe_queue(&queue)));
                let request = get(session, &queue, "peek")
                    .query("offset", offset)
                    .query("count", count);
                let messages = session
                    .send(request)
                    .or_missing(Status::BadData, session.describe_queue(&queue))?;
                Ok(session.table_or_whole_json(messages, &COLUMNS))
            }
            Verb::Search {
                queue,
                text,
                header,
                count,
            } => search(
                session,
                &queue,
                &text.unwrap_or_default(),
                &header.unwrap_or_default(),
                count,
            ),
            Verb::Download { queue, id } => download(session, &queue, &id),
            Verb::Move {
                queue,
                to,
                selection,
            } => {
                session.banner(format!(
                    "Moving messages from {} to '{to}'",
                    session.describe_queue(&queue)
                ));
                let mut body = selection.fields();
                body["to"] = to.into();
                let json = session.act_on_queue(&queue, "move", &body)?;
                Ok(summary(format!("Moved {}", json["moved"]), json))
            }
            Verb::Remove { queue, ids } => {
                session.banner(format!(
                    "Removing messages from {}",
                    session.describe_queue(&queue)
                ));
                let json = session.act_on_queue(&queue, "remove", &json!({ "ids": ids }))?;
                Ok(summary(format!("Removed {}", json["removed"]), json))
            }
            Verb::Replay { queue, selection } => {
                session.banner(format!(
                    "Replaying dead letters from {}",
                    session.describe_queue(&queue)
                ));
                let json = session.act_on_queue(&queue, "replay", &selection.fields())?;
                Ok(summary(
                    format!("Replayed {}, skipped {}", json["replayed"], json["skipped"]),
                    json,
                ))
            }
        }
    }
}

impl Selection {
    fn fields(self) -> Value {
        match self.count {
            Some(count) => json!({ "count": count }),
            None if self.ids.is_empty() => json!({}),
            None => json!({ "ids": self.ids }),
        }
    }
}

fn get(session: &Session, queue: &str, view: &str) -> Request {
    Request::new(Method::GET, &["queues", session.vhost(), queue, view])
}

fn summary(line: String, json: Value) -> Output {
    let lines = vec![line];
    Output::Report { lines, json }
}

/// One request searches for a few seconds, so a deep queue takes several.
fn search(
    session: &Session,
    queue: &str,
    text: &str,
    header: &str,
    count: usize,
) -> Result<Output> {
    session.banner(format!("Searching {}", session.describe_queue(queue)));
    let mut messages = Vec::new();
    let mut from = String::new();
    loop {
        let request = get(session, queue, "search")
            .query("text", text)
            .query("header", header)
            .query("count", count - messages.len())
            .query("from", &from);
        let found = session
            .send(request)
            .or_missing(Status::BadData, session.describe_queue(queue))?;
        messages.extend_from_slice(items(&found["messages"]));
        match found["next"].as_str() {
            Some(next) if messages.len() < count => next.clone_into(&mut from),
            _ => return Ok(session.table_or_whole_json(messages.into(), &COLUMNS)),
        }
    }
}

fn download(session: &Session, queue: &str, id: &str) -> Result<Output> {
    let request = get(session, queue, "body").query("id", id);
    let subject = format!("message {id} of {}", session.describe_queue(queue));
    let download = session
        .client
        .download(request, session.timeout_or(Duration::from_secs(60)));
    let mut body = Vec::new();
    let read = download
        .or_missing(Status::BadData, subject)?
        .read_to_end(&mut body);
    read.map_err(|error| Status::Unavailable.because(error.to_string()))?;
    Ok(Output::Verbatim(body))
}
