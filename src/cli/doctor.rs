//! `lepus doctor`: checks whether this host can run the broker, and run it fast, and says what to
//! change. It changes nothing itself, and leaves no file behind.

use std::fs::{self, File};
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use rustix::fs::StatFs;
use rustix::process::{Resource, getrlimit};

use crate::config::Environment;
use crate::runtime::machine;

const EXAMPLES: &str = "\
Run it as the broker's user and under its limits. The exit status is 1 if a check fails, and 0 if there is only advice.

Example:
  sudo -u lepus lepus doctor --data-dir /var/lib/lepus";

const MIN_KERNEL: (u32, u32) = (5, 8);
const MIN_LOCKED_BYTES: u64 = 512 << 10;
const ADVISED_OPEN_FILES: u64 = 16_384;
const ADVISED_FREE_BYTES: u64 = 1_000_000_000;
const ADVISED_BACKLOG: u32 = 4096;
const BLOCK_BYTES: usize = 4096;
const SLOW_SYNC: Duration = Duration::from_millis(5);

/// Check this host, and say what to change
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
    /// The directory whose disk to test [default: as for serve]
    #[arg(long, env = "LEPUS_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
}

/// The result of a check: what it saw and, unless that is good, the remedy.
enum Finding {
    Good(String),
    /// The broker runs, but could run better.
    Advice(String, &'static str),
    /// The broker will not start, or not keep its promises.
    Failure(String, &'static str),
}

use Finding::{Advice, Failure, Good};

pub(crate) fn run(args: Args) -> ExitCode {
    let data_dir = Environment::new(std::env::vars_os()).data_dir(args.data_dir.as_deref());
    let data_dir = std::path::absolute(&data_dir).unwrap_or(data_dir);
    let mut findings = vec![
        (
            "kernel",
            kernel(&rustix::system::uname().release().to_string_lossy()),
        ),
        ("io_uring", io_uring()),
        ("locked memory", locked_memory()),
        ("open files", open_files()),
    ];
    findings.extend(disk(&data_dir));
    findings.extend([
        ("CPU governor", governor()),
        ("clock source", clock_source()),
        ("accept backlog", backlog()),
    ]);

    let line = |(name, finding): &(&str, Finding)| match finding {
        Good(seen) => format!("ok    {name:15} {seen}\n"),
        Advice(seen, remedy) => format!("warn  {name:15} {seen}\n{:22}{remedy}\n", ""),
        Failure(seen, remedy) => format!("FAIL  {name:15} {seen}\n{:22}{remedy}\n", ""),
    };
    let print_status = super::print(findings.iter().map(line).collect::<String>());
    let has_failure = findings
        .iter()
        .any(|(_, finding)| matches!(finding, Failure(..)));
    if has_failure {
        ExitCode::FAILURE
    } else {
        print_status
    }
}

fn kernel(release: &str) -> Finding {
    let mut numbers = release
        .split(|c: char| !c.is_ascii_digit())
        .map(|number| number.parse().unwrap_or(0));
    let seen = format!("Linux {release}");
    let major = numbers.next().unwrap_or(0);
    let minor = numbers.next().unwrap_or(0);
    if (major, minor) >= MIN_KERNEL {
        Good(seen)
    } else {
        Advice(
            seen,
            "Lepus runs on epoll here. io_uring needs Linux 5.8 or later.",
        )
    }
}

fn io_uring() -> Finding {
    let mut parameters = [0_u64; 15];
    // SAFETY: the kernel reads and writes a `struct io_uring_params`, which is 120 bytes and valid
    // when all zero.
    let ring = unsafe { libc::syscall(libc::SYS_io_uring_setup, 1, parameters.as_mut_ptr()) };
    if ring >= 0 {
        // SAFETY: the call has just made this descriptor, and nothing else has it.
        drop(unsafe { OwnedFd::from_raw_fd(ring as i32) });
        return Good("available".to_owned());
    }
    let error = io::Error::last_os_error();
    let is_disabled =
        kernel_setting("/proc/sys/kernel/io_uring_disabled").is_some_and(|setting| setting != "0");
    let remedy = if is_disabled {
        "Allow it with `sysctl kernel.io_uring_disabled=0`."
    } else if error.raw_os_error() == Some(libc::ENOMEM) {
        "Raise the limit on locked memory: `ulimit -l`, or LimitMEMLOCK= under systemd."
    } else {
        "A seccomp filter may block it. In Docker, pass --security-opt seccomp=tuning/seccomp.json."
    };
    Advice(format!("blocked, so Lepus runs on epoll: {error}"), remedy)
}

fn locked_memory() -> Finding {
    const REMEDY: &str = "Raise it to 8 MiB: `ulimit -l 8192`, LimitMEMLOCK=8M, or Docker's --ulimit memlock=8388608.";
    match getrlimit(Resource::Memlock).current {
        None => Good("unlimited".to_owned()),
        Some(bytes) if bytes >= MIN_LOCKED_BYTES => Good(format!("{} KiB", bytes >> 10)),
        Some(bytes) => Advice(
            format!(
                "{} KiB, and io_uring needs {}",
                bytes >> 10,
                MIN_LOCKED_BYTES >> 10
            ),
            REMEDY,
        ),
    }
}

/// The broker raises its own soft limit, so the hard one is what counts.
fn open_files() -> Finding {
    const REMEDY: &str = "Each connection and log segment takes one. Raise it: `ulimit -n`, or LimitNOFILE= under systemd.";
    match getrlimit(Resource::Nofile).maximum {
        None => Good("unlimited".to_owned()),
        Some(count) if count >= ADVISED_OPEN_FILES => Good(format!("up to {count}")),
        Some(count) => Advice(format!("up to {count}"), REMEDY),
    }
}

/// Checks free space, direct I/O and sync latency, as far as each earlier check allows.
fn disk(data_dir: &Path) -> Vec<(&'static str, Finding)> {
    const USE_REAL_DISK: &str = "Put the data directory on a local disk with ext4 or XFS.";

    // A directory that is yet to be made will be on its nearest ancestor's disk.
    let existing = data_dir
        .ancestors()
        .find(|path| path.exists())
        .unwrap_or(data_dir);
    let (file, file_system) = match scratch_file(existing) {
        Ok(opened) => opened,
        Err(error) => {
            let seen = format!("cannot write in {}: {error}", existing.display());
            let remedy = "Give this user a directory there, or choose another with --data-dir.";
            return vec![("data directory", Failure(seen, remedy))];
        }
    };
    let mut findings = vec![("data directory", free_space(data_dir, &file_system))];

    if machine::is_in_memory(existing) {
        let seen = "this is a tmpfs or a ramfs, so a reboot loses every message".to_owned();
        findings.push(("direct I/O", Advice(seen, USE_REAL_DISK)));
        return findings;
    }
    let direct_io = match rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::DIRECT) {
        Ok(()) => Good("works".to_owned()),
        Err(error) => Advice(
            format!("not available, so writes go through the page cache: {error}"),
            USE_REAL_DISK,
        ),
    };
    findings.push(("direct I/O", direct_io));
    let latency = match time_syncs(&file) {
        Ok(times) => sync_latency(times),
        Err(error) => Failure(format!("a write fails: {error}"), USE_REAL_DISK),
    };
    findings.push(("sync latency", latency));
    findings
}

fn free_space(data_dir: &Path, file_system: &StatFs) -> Finding {
    let free_bytes = file_system
        .f_bavail
        .saturating_mul(file_system.f_frsize as u64);
    let gigabytes = free_bytes as f64 / 1e9;
    let seen = format!("{}, with {gigabytes:.1} GB free", data_dir.display());
    if free_bytes >= ADVISED_FREE_BYTES {
        Good(seen)
    } else {
        Advice(
            seen,
            "Publishers are blocked when the disk is nearly full. Free some space.",
        )
    }
}

/// Creates a file and unlinks it at once, so that nothing is left behind. Returns it with the
/// statistics of its file system.
fn scratch_file(directory: &Path) -> io::Result<(File, StatFs)> {
    let path = directory.join(format!(".lepus-doctor-{}", std::process::id()));
    let file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&path)?;
    fs::remove_file(path)?;
    let file_system = rustix::fs::fstatfs(&file)?;
    Ok((file, file_system))
}

/// Times what a lone publisher waits for: a write of one block, and a sync. Returns at least
/// one measurement.
fn time_syncs(file: &File) -> io::Result<Vec<Duration>> {
    const MAX_ROUNDS: usize = 200;
    const MAX_DURATION: Duration = Duration::from_secs(2);
    #[repr(align(4096))]
    struct Block([u8; BLOCK_BYTES]);

    let block = Block([0xa5; BLOCK_BYTES]);
    let mut times = Vec::new();
    let test_started = Instant::now();
    for round in 0..MAX_ROUNDS {
        let started = Instant::now();
        file.write_all_at(&block.0, (round * BLOCK_BYTES) as u64)?;
        file.sync_data()?;
        times.push(started.elapsed());
        if test_started.elapsed() >= MAX_DURATION {
            break;
        }
    }
    Ok(times)
}

fn sync_latency(mut times: Vec<Duration>) -> Finding {
    times.sort();
    let median = times[times.len() / 2];
    let slowest = times[times.len() - 1];
    let seen = format!(
        "median {median:.1?}, slowest {slowest:.1?}, over {} appends of 4 KiB",
        times.len()
    );
    if median < SLOW_SYNC {
        Good(seen)
    } else {
        Advice(
            seen,
            "Every confirm waits for a sync. Use a local SSD, or keep many messages unconfirmed.",
        )
    }
}

fn governor() -> Finding {
    let pattern = "/sys/devices/system/cpu/cpufreq/policy*/scaling_governor";
    let paths = glob::glob(pattern).expect("the pattern is valid");
    let governors: Vec<String> = paths
        .filter_map(|path| kernel_setting(path.ok()?))
        .collect();
    match governors.iter().find(|governor| *governor != "performance") {
        Some(other) => Advice(
            other.clone(),
            "A core that has slowed is late to answer: `cpupower frequency-set -g performance`.",
        ),
        None if governors.is_empty() => {
            Good("none here; a hypervisor or the firmware sets the speed".to_owned())
        }
        None => Good("performance".to_owned()),
    }
}

fn clock_source() -> Finding {
    match kernel_setting("/sys/devices/system/clocksource/clocksource0/current_clocksource") {
        Some(source) if matches!(source.as_str(), "hpet" | "acpi_pm" | "jiffies") => Advice(
            source,
            "Reading this clock is slow or coarse. Boot with clocksource=tsc if the CPU allows.",
        ),
        source => Good(source.unwrap_or_else(|| "not shown here".to_owned())),
    }
}

fn backlog() -> Finding {
    match kernel_setting("/proc/sys/net/core/somaxconn") {
        Some(length)
            if length
                .parse()
                .is_ok_and(|length: u32| length < ADVISED_BACKLOG) =>
        {
            Advice(
                length,
                "Clients that reconnect together will be kept waiting: `sysctl \
                 net.core.somaxconn=4096`.",
            )
        }
        length => Good(length.unwrap_or_else(|| "not shown here".to_owned())),
    }
}

fn kernel_setting(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernel_versions_compare_as_numbers() {
        assert!(matches!(kernel("5.15.0-91-generic"), Good(_)));
        assert!(matches!(kernel("6.1-rc2"), Good(_)));
        assert!(matches!(kernel("5.4.0"), Advice(..)));
    }

    #[test]
    fn one_slow_sync_is_not_a_slow_disk() {
        let millis = |times: [u64; 3]| times.map(Duration::from_millis).to_vec();
        assert!(matches!(sync_latency(millis([1, 90, 1])), Good(_)));
        assert!(matches!(sync_latency(millis([9, 1, 9])), Advice(..)));
    }
}
