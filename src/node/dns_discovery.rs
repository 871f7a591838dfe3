//! Peer discovery by DNS. A lookup can block for seconds, so it runs on a thread of its own.

use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;
use std::{io, thread};

use crate::config::{Clustering, Discovery, NodeName};

const INTERVAL: Duration = Duration::from_secs(1);

/// Looks the nodes up again and again, until the receiver is dropped. With another backend, nothing
/// ever arrives.
pub(super) fn start(clustering: &Clustering) -> io::Result<Receiver<Vec<NodeName>>> {
    let (sender, answers) = mpsc::channel();
    if let Discovery::Dns { hostname, .. } = clustering.discovery.clone() {
        let own_name = clustering.node_name.clone();
        thread::Builder::new()
            .name("discovery".into())
            .spawn(move || keep_looking(&hostname, &own_name, &sender))?;
    }
    Ok(answers)
}

fn keep_looking(hostname: &str, own_name: &NodeName, sender: &Sender<Vec<NodeName>>) {
    let mut last_report = String::new();
    loop {
        let found = look_up(hostname, own_name);
        let report = match &found {
            Ok(nodes) if nodes.is_empty() => "none of its addresses has a name".to_owned(),
            Ok(nodes) => Vec::from_iter(nodes.iter().map(NodeName::to_string)).join(", "),
            Err(error) => error.to_string(),
        };
        if sender.send(found.unwrap_or_default()).is_err() {
            return;
        }
        if report != last_report {
            tracing::info!("looked up the nodes of {hostname}: {report}");
            last_report = report;
        }
        thread::sleep(INTERVAL);
    }
}

/// An address without a reverse record is skipped, as in RabbitMQ.
fn look_up(hostname: &str, own_name: &NodeName) -> io::Result<Vec<NodeName>> {
    let addresses = dns_lookup::lookup_host(hostname)?;
    let hosts = addresses.filter_map(|address| dns_lookup::lookup_addr(&address).ok());
    let mut nodes: Vec<_> = hosts.filter_map(|host| own_name.on_host(&host)).collect();
    nodes.sort_by(|a, b| a.host.cmp(&b.host));
    nodes.dedup();
    Ok(nodes)
}
