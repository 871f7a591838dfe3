//! A `lepus serve` that this process starts, on the loopback interface and with data of its own.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};
use rustix::thread::sched_setaffinity;

use super::ScaleOptions;
use crate::client::{Address, Broker, Node};
use crate::cpus;
use crate::engine::Nanos;
use crate::session::Session;

const START_TIMEOUT: Duration = Duration::from_secs(60);

/// Dropping it kills the broker and deletes its data. Start it on the main thread, since the kernel
/// also kills it when the thread that started it ends.
pub struct LocalBroker {
    process: Child,
    directory: ScratchDirectory,
}

struct ScratchDirectory(PathBuf);

impl LocalBroker {
    pub fn start(options: &ScaleOptions, shards: u16, cpus: &[usize]) -> Result<Self> {
        let program = options.program();
        let directory = ScratchDirectory::create(&options.data_dir)?;
        let mut command = Command::new(&program);
        command
            .args(["serve", "--shards", &shards.to_string()])
            .args(["--amqp", "127.0.0.1:0"])
            .args(["--management", "none", "--prometheus", "none"])
            .arg("--data-dir")
            .arg(directory.0.join("data"))
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(File::create(directory.0.join("log"))?)
            // Ctrl-C must not reach it before the run has accounted for its messages.
            .process_group(0);
        if let Some(config) = &options.config {
            command.arg("--config").arg(config);
        }
        // These would be the settings of the host's real broker, and might name its cluster.
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy();
            if text.starts_with("LEPUS_") || text.starts_with("RABBITMQ_") {
                command.env_remove(&name);
            }
        }
        let cpus = cpus::set_of(cpus)?;
        // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
        unsafe {
            command.pre_exec(move || {
                sched_setaffinity(None, &cpus)?;
                Ok(set_parent_process_death_signal(Some(Signal::KILL))?)
            });
        }
        let process = command
            .spawn()
            .with_context(|| format!("cannot start {}; see --lepus", program.display()))?;
        Ok(Self { process, directory })
    }

    /// Learns the port from the log, and makes no connection.
    pub fn wait_until_ready(&mut self, session: &Session) -> Result<Broker> {
        let start = Instant::now();
        let log = loop {
            let exit = self.process.try_wait()?;
            let log = fs::read_to_string(self.directory.0.join("log"))?;
            if let Some(exit) = exit {
                let last_line = log.lines().next_back().unwrap_or("it logged nothing");
                bail!("the broker ended at its start, with {exit}: {last_line}");
            }
            if log.lines().any(|line| line.ends_with(" ready")) {
                break log;
            }
            ensure!(!session.is_interrupted(), "interrupted");
            ensure!(
                start.elapsed() < START_TIMEOUT,
                "the broker did not log that it is ready in {START_TIMEOUT:?}"
            );
            thread::sleep(Duration::from_millis(10));
        };
        let address = log
            .split_once("protocol=amqp address=")
            .and_then(|(_, rest)| rest.split_whitespace().next())
            .context("the broker did not log its port")?;
        let node = Node {
            address: Address::parse(&format!("Lepus=amqp://{address}"))?,
            tls: None,
        };
        Ok(Broker {
            pid: Some(self.process.id() as i32),
            ..Broker::new(vec![node], session.timeout())
        })
    }

    /// The CPU time of each shard's thread so far, by its name. It is empty if the kernel does not
    /// tell.
    pub fn shard_times(&self) -> BTreeMap<String, Nanos> {
        let time_of = |thread: PathBuf| {
            let name = fs::read_to_string(thread.join("comm")).ok()?;
            let times = fs::read_to_string(thread.join("schedstat")).ok()?;
            let time = times.split(' ').next()?.parse().ok()?;
            name.starts_with("shard-").then_some((name, time))
        };
        let threads = fs::read_dir(format!("/proc/{}/task", self.process.id()));
        let threads = threads.into_iter().flatten().flatten();
        threads
            .filter_map(|thread| time_of(thread.path()))
            .collect()
    }
}

impl Drop for LocalBroker {
    fn drop(&mut self) {
        // These fail only if it has ended already.
        self.process.kill().ok();
        self.process.wait().ok();
    }
}

impl ScratchDirectory {
    fn create(parent: &Path) -> Result<Self> {
        let path = parent.join(format!("loadgen-scale-{:08x}", fastrand::u32(..)));
        DirBuilder::new()
            .mode(0o700)
            .create(&path)
            .with_context(|| format!("cannot make a directory in {}", parent.display()))?;
        Ok(Self(path))
    }
}

impl Drop for ScratchDirectory {
    fn drop(&mut self) {
        fs::remove_dir_all(&self.0).ok();
    }
}
