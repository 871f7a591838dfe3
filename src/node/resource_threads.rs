//! The two threads that measure memory and disk space, and raise the alarms.
//!
//! Measuring free space waits for as long as the disk hangs. So it has a thread of its own, and the
//! thread that raises alarms and reports a hung disk never touches the disk.

use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use crate::shard::NodeState;

const INTERVAL: Duration = Duration::from_millis(100);

/// Checks once before it returns, so that the first client already meets any alarm.
pub(super) fn start(node_state: &Arc<NodeState>) -> io::Result<()> {
    node_state.check_resources();
    spawn_periodic("free-space", node_state.clone(), |node_state| {
        node_state.resources.measure_free_space();
    })?;
    spawn_periodic("resources", node_state.clone(), NodeState::check_resources)
}

fn spawn_periodic(name: &str, node_state: Arc<NodeState>, job: fn(&NodeState)) -> io::Result<()> {
    thread::Builder::new().name(name.into()).spawn(move || {
        loop {
            thread::sleep(INTERVAL);
            job(&node_state);
        }
    })?;
    Ok(())
}
