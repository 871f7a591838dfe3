//! Keeps this node's dead letters in their queues for the backups that ask for it. A hold ends by
//! itself, so a backup whose node dies stops nothing for long.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use foldhash::HashMap;
use tokio::task::AbortHandle;

use crate::shard::NodeState;

/// By backup, the task that owns its hold.
#[derive(Default)]
pub(crate) struct DeadLetterHolds(Mutex<HashMap<u64, AbortHandle>>);

struct Hold(Arc<NodeState>);

impl DeadLetterHolds {
    /// Replaces the backup's earlier hold, without a gap.
    pub(crate) fn hold(&self, backup: u64, duration: Duration, node_state: &Arc<NodeState>) {
        node_state.hold_dead_letters();
        let hold = Hold(node_state.clone());
        let task = tokio::spawn(async move {
            tokio::time::sleep(duration).await;
            drop(hold);
        });
        let mut tasks = self.0.lock().expect("a panic ends the process");
        tasks.retain(|_, task| !task.is_finished());
        if let Some(earlier) = tasks.insert(backup, task.abort_handle()) {
            earlier.abort();
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.release_dead_letters();
    }
}
