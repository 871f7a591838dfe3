//! The floor: what the kernel and the disk alone cost for a scenario's traffic, with no broker.
//! Nothing here may be slower than a plain program would be, or a broker would look better than it
//! is.

mod command;
mod disk;
mod load;
mod pattern;
mod relay;
mod socket;

use std::path::PathBuf;
use std::thread;

use anyhow::{Context, Result};
use serde::Serialize;

pub use command::floor;
pub use pattern::Pattern;

use self::disk::{Disk, LARGEST_WRITE_BYTES};
use self::load::RelayRun;
use self::socket::Sockets;
use crate::cpus;
use crate::report::{Table, units};
use crate::session::{Session, Usage};
use crate::spread::{Spread, median};

#[derive(clap::Args)]
#[command(next_help_heading = "Floor")]
pub struct FloorOptions {
    /// The CPU of the bare relay [default: the first that this process may use]
    #[arg(long, value_name = "CPU")]
    relay_cpu: Option<usize>,
    /// The CPU of the load on the relay [default: the last that this process may use]
    #[arg(long, value_name = "CPU")]
    load_cpu: Option<usize>,
    /// Also measure the disk, with a scratch file of 64 MiB in this directory
    #[arg(long, value_name = "DIR")]
    disk_dir: Option<PathBuf>,
}

impl FloorOptions {
    pub fn is_given(&self) -> bool {
        self.relay_cpu.is_some() || self.load_cpu.is_some() || self.disk_dir.is_some()
    }
}

/// Call `measure` once for each round of a scenario, and give the results to `FloorFigures::of`.
pub struct Floor {
    relay_cpu: usize,
    load_cpu: usize,
    disk: Option<Disk>,
}

/// One round of one scenario.
#[derive(Serialize)]
pub struct FloorRun {
    relay: RelayRun,
    /// Messages a second, if each sync carries all that may be unconfirmed.
    disk: Option<f64>,
}

/// The medians of a scenario's rounds.
#[derive(Serialize)]
pub struct FloorFigures {
    /// The lower of the relay's and the disk's.
    pub throughput: f64,
    pub p99_us: Option<f64>,
    relay: Spread,
    disk: Option<Spread>,
    cpu_percent: f64,
    cpu_us_per_message: Option<f64>,
    load_cpu_percent: f64,
    runs: Vec<FloorRun>,
}

impl Floor {
    pub fn new(options: &FloorOptions) -> Result<Self> {
        let allowed = cpus::allowed()?;
        let other_than = |taken: Option<usize>| move |cpu: &&usize| Some(**cpu) != taken;
        let first = allowed.iter().find(other_than(options.load_cpu));
        let relay_cpu = options.relay_cpu.or(first.copied()).unwrap_or(allowed[0]);
        let last = allowed.iter().rfind(other_than(Some(relay_cpu)));
        let load_cpu = options.load_cpu.or(last.copied()).unwrap_or(allowed[0]);
        for cpu in [relay_cpu, load_cpu] {
            cpus::run_on(&[cpu], || ()).context(Usage)?;
        }
        Ok(Self {
            relay_cpu,
            load_cpu,
            disk: options.disk_dir.as_deref().map(Disk::open).transpose()?,
        })
    }

    /// Returns `None` after an interrupt.
    pub fn measure(
        &self,
        session: &Session,
        pattern: &Pattern,
        scenario: &str,
        round: u16,
    ) -> Result<Option<FloorRun>> {
        let is_interrupted = || session.is_interrupted();
        if is_interrupted() {
            return Ok(None);
        }
        let _shown = session.announce(format!("{scenario} on the floor, round {round}"));
        let connections = pattern.load.publishers + pattern.load.consumers;
        let [load_sockets, relay_sockets] =
            Sockets::connect(connections).context("cannot connect to the relay")?;
        let relay = thread::scope(|scope| {
            let relay = || relay::run(pattern, relay_sockets);
            let relay = scope.spawn(|| cpus::run_on(&[self.relay_cpu], relay));
            let load = || load::run(pattern, load_sockets, is_interrupted);
            let run = cpus::run_on(&[self.load_cpu], load);
            relay
                .join()
                .expect("the relay panicked")?
                .context("the relay failed")?;
            run?
        })?;
        let mut disk_rate = None;
        if let (Some(disk), Some(bytes)) = (&self.disk, pattern.bytes_awaiting_disk()) {
            let write_bytes = LARGEST_WRITE_BYTES.min(bytes as usize);
            let writes = disk.measure(write_bytes, 1, pattern.duration, &is_interrupted)?;
            disk_rate = Some(writes * write_bytes as f64 / pattern.load.body_bytes as f64);
        }
        Ok(relay.filter(|_| !is_interrupted()).map(|relay| FloorRun {
            relay,
            disk: disk_rate,
        }))
    }

    pub fn notes(&self) -> Vec<String> {
        let Self {
            relay_cpu,
            load_cpu,
            ..
        } = self;
        let placement = if relay_cpu == load_cpu {
            format!(
                "The relay and its load shared CPU {relay_cpu}, which lowers the floor. \
                 See --relay-cpu."
            )
        } else {
            format!("The relay ran on CPU {relay_cpu}, and its load on CPU {load_cpu}.")
        };
        let disk = if self.disk.is_some() {
            "Where every message must be synced, the floor is the slower of the relay and the disk."
        } else {
            "The disk was not measured. See --disk-dir."
        };
        vec![placement, disk.into()]
    }
}

impl FloorFigures {
    pub fn of(runs: Vec<FloorRun>) -> Option<Self> {
        let relay_runs = || runs.iter().map(|run| run.relay);
        let relay = Spread::of(relay_runs().map(|run| run.throughput))?;
        let disk = Spread::of(runs.iter().filter_map(|run| run.disk));
        let costs = relay_runs()
            .filter(|run| run.throughput > 0.0)
            .map(|run| run.cpu_percent * 1e4 / run.throughput);
        Some(Self {
            throughput: disk.map_or(relay.median, |disk| disk.median.min(relay.median)),
            p99_us: median(relay_runs().filter_map(|run| run.p99_us)),
            relay,
            disk,
            cpu_percent: median(relay_runs().map(|run| run.cpu_percent))?,
            cpu_us_per_message: median(costs),
            load_cpu_percent: median(relay_runs().map(|run| run.load_cpu_percent))?,
            runs,
        })
    }

    /// An empty table for the rows of `table_row`.
    pub fn table() -> Table {
        Table::new([
            "floor",
            "relay/s",
            "spread",
            "p99",
            "relay CPU",
            "CPU/message",
            "load CPU",
            "disk/s",
            "spread",
        ])
    }

    pub fn table_row(&self, scenario: &str) -> Vec<String> {
        vec![
            scenario.into(),
            units::count(self.relay.median),
            self.relay.range(units::compact),
            units::or_dash(self.p99_us, units::microseconds),
            units::percent(self.cpu_percent),
            units::or_dash(self.cpu_us_per_message, units::microseconds),
            units::percent(self.load_cpu_percent),
            units::or_dash(self.disk, |disk| units::count(disk.median)),
            units::or_dash(self.disk, |disk| disk.range(units::compact)),
        ]
    }
}
