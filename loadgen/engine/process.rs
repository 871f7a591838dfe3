//! What the kernel knows of a thread's or a process's CPU time and memory.

use std::{fs, io};

use anyhow::{Context, Result};

use super::outcome::BrokerUse;
use super::shared::Nanos;

/// The CPU time of the calling thread.
pub fn thread_cpu() -> Nanos {
    read_clock(libc::CLOCK_THREAD_CPUTIME_ID).unwrap_or(0)
}

/// A process on this host.
#[derive(Clone, Copy)]
pub struct Process {
    pid: i32,
    clock: libc::clockid_t,
}

impl Process {
    pub fn find(pid: i32) -> Result<Self> {
        let mut clock = 0;
        // SAFETY: the pointer is to a live `clockid_t`, which is all that the call writes.
        match unsafe { libc::clock_getcpuclockid(pid, &mut clock) } {
            0 => Ok(Self { pid, clock }),
            errno => Err(io::Error::from_raw_os_error(errno))
                .with_context(|| format!("cannot measure process {pid}")),
        }
    }

    /// User and system time of all its threads, or `None` once it has ended.
    pub fn cpu(self) -> Option<Nanos> {
        read_clock(self.clock)
    }

    pub fn resident_bytes(self) -> Option<u64> {
        let statm = fs::read_to_string(format!("/proc/{}/statm", self.pid)).ok()?;
        let pages: u64 = statm.split(' ').nth(1)?.parse().ok()?;
        Some(pages * rustix::param::page_size() as u64)
    }
}

/// Follows a local broker's CPU time and memory through the measured part of a run.
pub struct BrokerGauge {
    process: Process,
    first: Option<CpuReading>,
    last: CpuReading,
    resident_bytes: u64,
}

#[derive(Clone, Copy, Default)]
struct CpuReading {
    at: Nanos,
    used: Nanos,
}

impl BrokerGauge {
    pub fn new(process: Process) -> Self {
        Self {
            process,
            first: None,
            last: CpuReading::default(),
            resident_bytes: 0,
        }
    }

    pub fn sample(&mut self, now: Nanos, stop_at: Nanos) {
        if let Some(cpu) = self.process.cpu().filter(|_| now <= stop_at) {
            self.last = CpuReading { at: now, used: cpu };
            self.first.get_or_insert(self.last);
            self.resident_bytes = self
                .resident_bytes
                .max(self.process.resident_bytes().unwrap_or(0));
        }
    }

    pub fn finish(self) -> Option<BrokerUse> {
        let first = self.first.filter(|first| first.at < self.last.at)?;
        let cpu_percent =
            100.0 * (self.last.used - first.used) as f64 / (self.last.at - first.at) as f64;
        Some(BrokerUse {
            cpu_percent,
            cpu_us_per_message: None,
            peak_resident_bytes: self.resident_bytes,
        })
    }
}

fn read_clock(clock: libc::clockid_t) -> Option<Nanos> {
    let mut time = libc::timespec {
        tv_sec: 0,
        tv_nsec: 0,
    };
    // SAFETY: the pointer is to a live `timespec`, which is all that the call writes.
    let status = unsafe { libc::clock_gettime(clock, &mut time) };
    (status == 0).then(|| time.tv_sec as Nanos * 1_000_000_000 + time.tv_nsec as Nanos)
}
