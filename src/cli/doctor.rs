//! `lepus doctor`: checks whether this host can run the broker, and run it fast, and says what to change.
//! It changes nothing itself, and leaves no file behind.

use crate::config::Environment;

use std::fs::{self, File};
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};

const EXAMPLES: &str = "\
Run it as the broker's user and under its limits. The exit status is 1 if a check fails, and 0 if there is only advice.

Example:
  sudo -u lepus lepus doctor --data-dir /var/lib/lepus";

const MIN_KERNEL: (u32, u32) = (5, 8);
const MIN_LOCKED_BYTES: u64 = 512 << 10;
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

/// What a check saw, and what to do about it.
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
    let printed = super::print(findings.iter().map(line).collect::<String>());
    if findings
        .iter()
        .any(|(_, finding)| matches!(finding, Failure(..)))
    {
        ExitCode::FAILURE
    } else {
        printed
    }
}

fn kernel(release: &str) -> Finding {
    let mut numbers = release
        .split(|c: char| !c.is_ascii_digit())
        .map(|number| number.parse().unwrap_or(0));
    let seen = format!("Linux {release}");
    match (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0)) >= MIN_KERNEL {
        true => Good(seen),
        false => Failure(seen, "Lepus needs the io_uring of Linux 5.8 or later."),
    }
}

fn io_uring() -> Finding {
    let mut parameters = [0_u64; 15];
    // SAFETY: the kernel reads and writes a `struct io_uring_params`, which is 120 bytes and valid when all zero.
    let ring = unsafe { libc::syscall(libc::SYS_io_uring_setup, 1, parameters.as_mut_ptr()) };
    if ring >= 0 {
        // SAFETY: the call has just made this descriptor, and nothing else has it.
        drop(unsafe { OwnedFd::from_raw_fd(ring as i32) });
        return Good("available".to_owned());
    }
    let error = io::Error::last_os_error();
    let remedy = if kernel_setting("/proc/sys/kernel/io_uring_disabled")
        .is_some_and(|setting| setting != "0")
    {
        "Allow it with `sysctl kernel.io_uring_disabled=0`."
    } else if error.raw_os_error() == Some(libc::ENOMEM) {
        "Raise the limit on locked memory: `ulimit -l`, or LimitMEMLOCK= under systemd."
    } else {
        "A seccomp filter may block it. In Docker, pass --security-opt seccomp=tuning/seccomp.json."
    };
    Failure(format!("blocked: {error}"), remedy)
}

fn locked_memory() -> Finding {
    const REMEDY: &str = "Raise it to 8 MiB: `ulimit -l 8192`, LimitMEMLOCK=8M, or Docker's --ulimit memlock=8388608.";
    match getrlimit(Resource::Memlock).current {
        None => Good("unlimited".to_owned()),
        Some(bytes) if bytes >= MIN_LOCKED_BYTES => Good(format!("{} KiB", bytes >> 10)),
        Some(bytes) => Failure(
            format!(
                "{} KiB, and {} are needed",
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
        Some(count) if count >= 16_384 => Good(format!("up to {count}")),
        Some(count) => Advice(format!("up to {count}"), REMEDY),
    }
}

fn disk(data_dir: &Path) -> Vec<(&'static str, Finding)> {
    // A directory that is yet to be made will be on its nearest ancestor's disk.
    let existing = data_dir
        .ancestors()
        .find(|path| path.exists())
        .unwrap_or(data_dir);
    let unusable = |error: io::Error| {
        let remedy = "Give this user a directory there, or choose another with --data-dir.";
        vec![(
            "data directory",
            Failure(
                format!("cannot write in {}: {error}", existing.display()),
                remedy,
            ),
        )]
    };
    let (file, system) =
        match scratch_file(existing).and_then(|file| Ok((rustix::fs::fstatfs(&file)?, file))) {
            Ok((system, file)) => (file, system),
            Err(error) => return unusable(error),
        };

    let free_bytes = system.f_bavail.saturating_mul(system.f_frsize as u64);
    let seen = format!(
        "{}, with {:.1} GB free",
        data_dir.display(),
        free_bytes as f64 / 1e9
    );
    let space = match free_bytes >= 1_000_000_000 {
        true => Good(seen),
        false => Advice(
            seen,
            "Publishers are blocked when the disk is nearly full. Free some space.",
        ),
    };
    let mut findings = vec![("data directory", space)];

    const REAL_DISK: &str = "Put the data directory on a local disk with ext4 or XFS.";
    if system.f_type == libc::TMPFS_MAGIC {
        findings.push((
            "direct I/O",
            Advice(
                "this is a tmpfs, so a reboot loses every message".to_owned(),
                REAL_DISK,
            ),
        ));
        return findings;
    }
    match time_syncs(&file) {
        Ok(times) => findings.extend([
            ("direct I/O", Good("works".to_owned())),
            ("sync latency", sync_latency(times)),
        ]),
        Err(error) => findings.push((
            "direct I/O",
            Failure(format!("a direct write fails: {error}"), REAL_DISK),
        )),
    }
    findings
}

/// A file that has already lost its name.
fn scratch_file(directory: &Path) -> io::Result<File> {
    let path = directory.join(format!(".lepus-doctor-{}", std::process::id()));
    let file = File::options()
        .write(true)
        .create_new(true)
        .mode(0o600)
        .open(&path)?;
    fs::remove_file(path)?;
    Ok(file)
}

/// Times what a lone publisher waits for: a direct write of one block, and a sync. It gives at least one time.
fn time_syncs(file: &File) -> io::Result<Vec<Duration>> {
    const ROUNDS: usize = 200;
    #[repr(align(4096))]
    struct Block([u8; BLOCK_BYTES]);

    rustix::fs::fcntl_setfl(file, rustix::fs::OFlags::DIRECT)?;
    let block = Block([0xa5; BLOCK_BYTES]);
    let (mut times, begun) = (Vec::new(), Instant::now());
    while times.is_empty() || (times.len() < ROUNDS && begun.elapsed() < Duration::from_secs(2)) {
        let started = Instant::now();
        file.write_all_at(&block.0, (times.len() * BLOCK_BYTES) as u64)?;
        file.sync_data()?;
        times.push(started.elapsed());
    }
    Ok(times)
}

fn sync_latency(mut times: Vec<Duration>) -> Finding {
    times.sort();
    let (median, slowest) = (times[times.len() / 2], times[times.len() - 1]);
    let seen = format!(
        "median {median:.1?}, slowest {slowest:.1?}, over {} appends of 4 KiB",
        times.len()
    );
    match median < SLOW_SYNC {
        true => Good(seen),
        false => Advice(
            seen,
            "Every confirm waits for a sync. Use a local SSD, or keep many messages unconfirmed.",
        ),
    }
}

fn governor() -> Finding {
    let paths = glob::glob("/sys/devices/system/cpu/cpufreq/policy*/scaling_governor")
        .into_iter()
        .flatten()
        .flatten();
    let governors: Vec<String> = paths.filter_map(kernel_setting).collect();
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
        Some(length) if length.parse().is_ok_and(|length: u32| length < 4096) => Advice(
            length,
            "Clients that reconnect together will be kept waiting: `sysctl net.core.somaxconn=4096`.",
        ),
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
        assert!(matches!(kernel("5.4.0"), Failure(..)));
    }

    #[test]
    fn one_slow_sync_is_not_a_slow_disk() {
        let millis = |times: [u64; 3]| times.map(Duration::from_millis).to_vec();
        assert!(matches!(sync_latency(millis([1, 90, 1])), Good(_)));
        assert!(matches!(sync_latency(millis([9, 1, 9])), Advice(..)));
    }
}
