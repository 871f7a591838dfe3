//! Which CPUs this process may use, and running work on some of them.

use std::thread;

use anyhow::{Context, Result, ensure};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// In rising order, and never empty.
pub fn allowed() -> Result<Vec<usize>> {
    let set = sched_getaffinity(None).context("cannot tell which CPUs to use")?;
    Ok((0..CpuSet::MAX_CPU)
        .filter(|&cpu| set.is_set(cpu))
        .collect())
}

pub fn set_of(cpus: &[usize]) -> Result<CpuSet> {
    let mut set = CpuSet::new();
    for &cpu in cpus {
        ensure!(cpu < CpuSet::MAX_CPU, "there is no CPU {cpu}");
        set.set(cpu);
    }
    Ok(set)
}

/// Runs `work` on a thread that is confined to `cpus`, as is every thread or process that it
/// starts.
pub fn run_on<T: Send>(cpus: &[usize], work: impl FnOnce() -> T + Send) -> Result<T> {
    let set = set_of(cpus)?;
    thread::scope(|scope| {
        let thread = scope.spawn(move || {
            sched_setaffinity(None, &set)
                .with_context(|| format!("cannot run on CPU {}", describe(cpus)))?;
            Ok(work())
        });
        thread.join().expect("a confined thread panicked")
    })
}

/// `0-3,8`, as `taskset` takes it.
pub fn describe(cpus: &[usize]) -> String {
    let ranges = cpus
        .chunk_by(|before, after| before + 1 == *after)
        .map(|range| match range {
            [first, .., last] => format!("{first}-{last}"),
            _ => range[0].to_string(),
        });
    ranges.collect::<Vec<_>>().join(",")
}
