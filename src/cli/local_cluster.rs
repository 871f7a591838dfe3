//! `lepus local-cluster`: three nodes on this machine's loopback, for trying a cluster out. Each is
//! an ordinary `lepus serve` that ends with this process.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode, Stdio};
use std::sync::mpsc::{self, Receiver, Sender};
use std::{env, fs, thread};

use anyhow::{Context, bail};
use base64::prelude::{BASE64_STANDARD, Engine};
use rustix::process::{Pid, Signal};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::config::Environment;

const NAMES: [&str; 3] = ["a", "b", "c"];
const HOST: &str = "127.0.0.1";
/// How far a node's other ports are from its AMQP port, as they are by default.
const MANAGEMENT_OFFSET: u16 = 10_000;
const PROMETHEUS_OFFSET: u16 = 10_020;
const CLUSTER_OFFSET: u16 = 20_000;

/// Run a cluster of three nodes on this machine, to try one out
#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where the nodes keep their data [default: ~/.local/share/lepus-cluster]
    #[arg(long, value_name = "DIR")]
    data_dir: Option<PathBuf>,

    /// The first node's AMQP port. Its console is 10000 higher, and each further node 1 higher
    #[arg(long, default_value_t = 5672, value_parser = clap::value_parser!(u16).range(1..=45_533))]
    port: u16,
}

struct Node {
    name: &'static str,
    port: u16,
    /// The directory that all three nodes share.
    home: PathBuf,
}

enum Event {
    /// A node has logged that it serves clients.
    Ready,
    /// The node with this index has closed its output.
    Ended(usize),
    Interrupted,
}

pub(crate) fn run(args: Args) -> ExitCode {
    let mut processes = Vec::new();
    let outcome = supervise(args, &mut processes);
    let mut running: Vec<_> = processes.into_iter().flatten().collect();
    // All are signalled before any is waited for, so that they stop side by side.
    for process in &running {
        _ = rustix::process::kill_process(Pid::from_child(process), Signal::TERM);
    }
    for process in &mut running {
        _ = process.wait();
    }
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

/// Runs the nodes until a signal comes or all have ended. `processes` gets a place for each node,
/// which is emptied when the node ends, so the caller can stop the rest even after an error.
fn supervise(args: Args, processes: &mut Vec<Option<Child>>) -> anyhow::Result<()> {
    let beside_lone_node = || {
        Environment::new(env::vars_os())
            .data_dir(None)
            .with_file_name("lepus-cluster")
    };
    let home = std::path::absolute(args.data_dir.unwrap_or_else(beside_lone_node))?;
    let nodes: Vec<_> = NAMES
        .into_iter()
        .zip(args.port..)
        .map(|(name, port)| Node {
            name,
            port,
            home: home.clone(),
        })
        .collect();
    write_shared_files(&home, &nodes)
        .with_context(|| format!("cannot write to {}. Change --data-dir", home.display()))?;

    let (sender, events) = mpsc::channel();
    forward_signals(sender.clone())?;
    for (index, node) in nodes.iter().enumerate() {
        let process = node
            .spawn(index, sender.clone())
            .context("cannot start a node")?;
        processes.push(Some(process));
    }
    watch(&nodes, processes, &events)
}

fn forward_signals(events: Sender<Event>) -> io::Result<()> {
    let mut signals = Signals::new([SIGTERM, SIGINT, SIGHUP])?;
    thread::spawn(move || {
        for _signal in signals.forever() {
            if events.send(Event::Interrupted).is_err() {
                break;
            }
        }
    });
    Ok(())
}

fn watch(
    nodes: &[Node],
    processes: &mut [Option<Child>],
    events: &Receiver<Event>,
) -> anyhow::Result<()> {
    let mut ready_count = 0;
    while processes.iter().any(Option::is_some) {
        match events.recv()? {
            Event::Interrupted => break,
            Event::Ready => {
                ready_count += 1;
                if ready_count == nodes.len() {
                    super::print(welcome(nodes, processes));
                }
            }
            Event::Ended(index) => {
                let node = &nodes[index];
                if let Some(mut process) = processes[index].take() {
                    process.wait()?;
                }
                if ready_count < nodes.len() {
                    bail!(
                        "node {} did not start, for the reason above. If a port is in use, change \
                         --port",
                        node.name
                    );
                }
                let words: Vec<_> = node
                    .arguments()
                    .iter()
                    .map(|word| shell_quoted(word))
                    .collect();
                let command = words.join(" ");
                super::print(format!(
                    "\nNode {} has ended. To start it again:\n  lepus {command}\n\n",
                    node.name
                ));
            }
        }
    }
    Ok(())
}

/// Writes the list of members, and a secret unless an earlier run has.
fn write_shared_files(home: &Path, nodes: &[Node]) -> anyhow::Result<()> {
    fs::create_dir_all(home)?;
    let member = |node: &Node| {
        format!(
            "cluster_formation.classic_config.nodes.{} = {}\n",
            node.name,
            node.full_name()
        )
    };
    let members: String = nodes.iter().map(member).collect();
    fs::write(
        home.join("rabbitmq.conf"),
        format!("distribution.listener.interface = {HOST}\n{members}"),
    )?;
    write_secret_if_absent(&home.join("secret"))
}

fn write_secret_if_absent(path: &Path) -> anyhow::Result<()> {
    let mut secret = [0; 32];
    getrandom::fill(&mut secret)?;
    let created = fs::OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(path);
    match created {
        Ok(mut file) => Ok(writeln!(file, "{}", BASE64_STANDARD.encode(secret))?),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        Err(error) => Err(error.into()),
    }
}

impl Node {
    fn full_name(&self) -> String {
        format!("{}@{}", self.name, self.address(CLUSTER_OFFSET))
    }

    fn address(&self, offset: u16) -> String {
        format!("{HOST}:{}", self.port + offset)
    }

    fn path(&self, name: &str) -> String {
        self.home.join(name).display().to_string()
    }

    fn arguments(&self) -> Vec<String> {
        let cpu_count = thread::available_parallelism().map_or(1, usize::from);
        let flags = [
            ("--shards", (cpu_count / NAMES.len()).max(1).to_string()),
            ("--node-name", self.full_name()),
            ("--cluster-secret-file", self.path("secret")),
            ("--config", self.path("rabbitmq.conf")),
            ("--data-dir", self.path(self.name)),
            ("--amqp", self.address(0)),
            ("--management", self.address(MANAGEMENT_OFFSET)),
            ("--prometheus", self.address(PROMETHEUS_OFFSET)),
        ];
        let mut arguments = vec!["serve".to_owned()];
        for (flag, value) in flags {
            arguments.extend([flag.to_owned(), value]);
        }
        arguments
    }

    /// Starts the process, and a thread that passes on its log.
    fn spawn(&self, index: usize, events: Sender<Event>) -> io::Result<Child> {
        let (log, writer) = io::pipe()?;
        let mut command = Command::new(env::current_exe()?);
        command
            .args(self.arguments())
            .stdin(Stdio::null())
            .stdout(writer.try_clone()?)
            .stderr(writer);
        // `RABBITMQ_*` variables describe one node, so the three would clash over them.
        for (name, _) in env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"RABBITMQ_") {
                command.env_remove(name);
            }
        }
        // In a process group of its own, a node does not get the terminal's Ctrl-C. Otherwise its
        // exit could be reported as a failure.
        command.process_group(0);
        let stop_with_parent = || -> io::Result<()> {
            rustix::process::set_parent_process_death_signal(Some(Signal::TERM))?;
            Ok(())
        };
        // SAFETY: the closure makes one system call, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(stop_with_parent) };
        let process = command.spawn()?;
        let name = self.name;
        thread::spawn(move || {
            for line in BufReader::new(log).lines().map_while(Result::ok) {
                _ = writeln!(io::stdout(), "{name} | {line}");
                if line.ends_with(" ready") {
                    _ = events.send(Event::Ready);
                }
            }
            _ = events.send(Event::Ended(index));
        });
        Ok(process)
    }
}

fn welcome(nodes: &[Node], processes: &[Option<Child>]) -> String {
    let mut rows = String::new();
    for (node, process) in nodes.iter().zip(processes.iter().flatten()) {
        let amqp = node.address(0);
        let console = node.address(MANAGEMENT_OFFSET);
        let pid = process.id();
        rows += &format!(
            "  {}  amqp://{amqp}  http://{console}  pid {pid}\n",
            node.name
        );
    }
    let data_dir = shell_quoted(&nodes[0].path(nodes[0].name));
    format!(
        "\nThe cluster is ready. Log in as guest, password guest. Ctrl-C stops it.\n\n{rows}\n  \
         lepus ctl --data-dir {data_dir} cluster_status\n\n"
    )
}

fn shell_quoted(word: &str) -> String {
    let is_plain = word
        .chars()
        .all(|c| c.is_alphanumeric() || "/.-_@:".contains(c));
    if is_plain {
        word.into()
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}
