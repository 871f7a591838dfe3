//! Verbs that show who did what, and messages on their way.

use std::collections::HashMap;
use std::time::Duration;

use hyper::Method;
use serde_json::{Value, json};

use super::client::Request;
use super::failure::Result;
use super::output::{Output, Style, column, items, one_line, text};
use super::session::Session;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(clap::Subcommand)]
pub(crate) enum Verb {
    /// List who did what lately, in all vhosts, newest first
    #[command(after_help = "Example:\n  lepus ctl audit --kind queue --name orders")]
    Audit {
        /// queue, exchange, policy, vhost, user, parameter, connection or node
        #[arg(long)]
        kind: Option<String>,
        /// Only what was done to objects of this name
        #[arg(long)]
        name: Option<String>,
        #[arg(long, default_value_t = 50)]
        count: usize,
    },
    /// Show the messages that are published to an exchange or delivered from a queue, for a while
    #[command(
        after_help = "Example:\n  lepus ctl follow --exchange events --key 'order.*' --seconds 30"
    )]
    Follow(Follow),
}

#[derive(clap::Args)]
pub(crate) struct Follow {
    #[arg(long, required_unless_present = "queue", conflicts_with = "queue")]
    exchange: Option<String>,
    #[arg(long)]
    queue: Option<String>,
    /// Only with this routing key, in which * stands for any text
    #[arg(long)]
    key: Option<String>,
    #[arg(long, value_name = "NAME[=VALUE]")]
    header: Option<String>,
    #[arg(long, default_value_t = 60)]
    seconds: u64,
}

impl Verb {
    pub(crate) fn run(self, session: &Session) -> Result<Output> {
        match self {
            Verb::Audit { kind, name, count } => list(session, kind, name, count),
            Verb::Follow(follow) => follow.run(session),
        }
    }
}

fn list(
    session: &Session,
    kind: Option<String>,
    name: Option<String>,
    count: usize,
) -> Result<Output> {
    session.banner("Listing who did what");
    let mut request = Request::new(Method::GET, &["audit"]);
    for (parameter, value) in [("kind", kind), ("object", name)] {
        if let Some(value) = value {
            request = request.query(parameter, value);
        }
    }
    let mut entries = items(&session.send(request)?).to_vec();
    entries.truncate(count);
    if !session.wants_json() {
        for entry in &mut entries {
            entry["time"] = date(&entry["time"]).into();
        }
    }
    let columns = [
        column("time"),
        column("user"),
        column("peer"),
        column("action"),
        column("vhost"),
        column("name"),
        column("messages"),
        column("detail").styled(Style::JsonText),
    ];
    Ok(session.table_or_whole_json(entries.into(), &columns))
}

impl Follow {
    /// Prints a line for each message as it is seen. With `--formatter json`, each line is a JSON object.
    fn run(self, session: &Session) -> Result<Output> {
        let fields = json!({
            "exchange": self.exchange,
            "queue": self.queue,
            "routing_key": self.key,
            "header": self.header,
            "seconds": self.seconds,
        });
        let started = session.post(&["follows", session.vhost()], fields)?;
        session.banner(format!("Following for {} seconds", self.seconds));
        let path = ["follows", session.vhost(), text(&started["id"])];
        let mut last_numbers: HashMap<String, u64> = HashMap::new();
        loop {
            let seen = session.get(&path)?;
            for message in items(&seen["messages"]) {
                let number = message["number"].as_u64().unwrap_or_default();
                let last = last_numbers
                    .entry(text(&message["node"]).to_owned())
                    .or_default();
                if number > *last + 1 {
                    eprintln!("{} messages came too fast to be shown", number - *last - 1);
                }
                if number > *last {
                    *last = number;
                    let line = if session.wants_json() {
                        message.to_string()
                    } else {
                        line_of(message)
                    };
                    crate::cli::print(line + "\n");
                }
            }
            if seen["running"] != true {
                session.delete(&path)?;
                return Ok(Output::Verbatim(Vec::new()));
            }
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}

fn line_of(message: &Value) -> String {
    let queues = Style::List.text(&message["queues"]);
    let time = date(&message["time"]);
    let parts = [
        time.as_str(),
        text(&message["user"]),
        text(&message["connection"]),
        text(&message["routing_key"]),
        &queues,
        text(&message["payload"]),
    ];
    parts.map(one_line).join("\t")
}

fn date(unix_millis: &Value) -> String {
    let time = jiff::Timestamp::from_millisecond(unix_millis.as_i64().unwrap_or_default());
    format!("{:.3}", time.unwrap_or_default())
}
