//! `report`: the output of the verbs that describe a broker, one after the other. It has no
//! password and no message.

use clap::Parser;

use super::Args;
use super::failure::{Result, Status};
use super::output::{Output, items, one_line, text};
use super::session::Session;

const OF_BROKER: &[&str] = &[
    "status",
    "cluster_status",
    "memory_breakdown",
    "findings",
    "list_connections",
    "list_channels",
    "list_users",
    "list_vhosts",
    "list_feature_flags",
];

const OF_EACH_VHOST: &[&str] = &[
    "list_queues name type durable arguments policy state messages_ready messages_unacknowledged consumers",
    "list_exchanges",
    "list_bindings",
    "list_consumers",
    "list_permissions",
    "list_policies",
    "list_operator_policies",
];

pub(super) fn run(session: &Session) -> Result<Output> {
    let mut report = Vec::new();
    for command in OF_BROKER {
        add_section(&mut report, command, command, &session.quietly_in("/"))?;
    }
    for vhost in items(&session.get(&["vhosts"])?) {
        let vhost = text(&vhost["name"]);
        for command in OF_EACH_VHOST {
            let verb = command.split(' ').next().unwrap_or_default();
            let title = format!("{verb} in vhost {}", one_line(vhost));
            add_section(&mut report, &title, command, &session.quietly_in(vhost))?;
        }
    }
    Ok(Output::Verbatim(report))
}

fn add_section(report: &mut Vec<u8>, title: &str, command: &str, session: &Session) -> Result<()> {
    let words = ["ctl"].into_iter().chain(command.split(' '));
    let args = Args::try_parse_from(words).map_err(|why| Status::Other.because(why.to_string()))?;
    report.extend(format!("# {title}\n\n").bytes());
    report.extend(session.render(args.verb.run(session)?));
    report.push(b'\n');
    Ok(())
}
