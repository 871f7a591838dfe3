//! The threads that measure memory and disk space, raise the alarms, and give memory back.
//!
//! Measuring free space waits for as long as the disk hangs. So it has a thread of its own, and the
//! thread that raises alarms and reports a hung disk never touches the disk.

use std::ffi::c_long;
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use crate::shard::NodeState;

const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// Pages that are wholly free stay with the process for up to this long, since they are
/// often needed again.
const PURGE_INTERVAL: Duration = Duration::from_secs(4);
/// So long that the allocator's own timer plays no part.
const ALLOCATOR_PURGE_DELAY_MS: c_long = 3_600_000;

/// Checks once before it returns, so that the first client already meets any alarm.
pub(super) fn start(node_state: &Arc<NodeState>) -> io::Result<()> {
    node_state.check_resources();
    let state = node_state.clone();
    spawn_periodic("free-space", CHECK_INTERVAL, move || {
        state.resources.measure_free_space()
    })?;
    let state = node_state.clone();
    spawn_periodic("resources", CHECK_INTERVAL, move || state.check_resources())?;
    start_purging()
}

/// Left to itself, the allocator returns freed memory to the kernel on whichever thread next uses it
/// after a delay. That can hold up a shard for over 10 ms, and on an idle node it may never happen.
fn start_purging() -> io::Result<()> {
    mimalloc::option_set(
        mimalloc::sys::mi_option_purge_delay,
        ALLOCATOR_PURGE_DELAY_MS,
    );
    spawn_periodic("memory-purge", PURGE_INTERVAL, || mimalloc::collect(true))
}

fn spawn_periodic(
    name: &str,
    interval: Duration,
    job: impl Fn() + Send + 'static,
) -> io::Result<()> {
    thread::Builder::new().name(name.into()).spawn(move || {
        loop {
            thread::sleep(interval);
            job();
        }
    })?;
    Ok(())
}
