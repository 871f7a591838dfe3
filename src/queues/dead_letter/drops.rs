//! Counts each dead letter that is dropped, and logs the counts from time to time.

use std::collections::BTreeMap;
use std::mem;
use std::sync::Arc;
use std::time::Duration;

use crate::base::{Counter, QueueId, SteadyTime};
use crate::catalog::QueueDef;
use crate::message::{DropReason, Dropped, QueueKind};
use crate::queues::QueueContext;

/// A shard logs its first drop at once, and then at most this often.
const LOG_INTERVAL: Duration = Duration::from_secs(5);
/// How many sources and reasons get a line of their own each time. The others share one.
const MAX_LINES: usize = 10;

#[derive(Debug, Default)]
pub(super) struct DropLog {
    unlogged: BTreeMap<(QueueId, DropReason), Dropped>,
    /// The drops for which `unlogged` had no room.
    other_count: u64,
    quiet_until: SteadyTime,
}

impl DropLog {
    pub(super) fn count(
        &mut self,
        source: &Arc<QueueDef>,
        reason: DropReason,
        count: u64,
        context: &QueueContext,
    ) {
        if count == 0 {
            return;
        }
        let dropped = Dropped {
            vhost: source.vhost.clone(),
            name: source.name.clone(),
            is_delayed: source.settings.kind == QueueKind::Holding,
            reason,
            count,
            last_at: context.now.steady,
        };
        source
            .metrics
            .counters
            .add(Counter::DeadLettersDropped, count);
        context.counters.drops.add(&dropped);
        let key = (source.queue.id, reason);
        if let Some(unlogged) = self.unlogged.get_mut(&key) {
            unlogged.count += count;
        } else if self.unlogged.len() < MAX_LINES {
            self.unlogged.insert(key, dropped);
        } else {
            self.other_count += count;
        }
    }

    pub(super) fn next_timeout(&self) -> Option<SteadyTime> {
        (!self.unlogged.is_empty()).then_some(self.quiet_until)
    }

    pub(super) fn log_if_due(&mut self, now: SteadyTime) {
        if self.next_timeout().is_some_and(|due| due <= now) {
            self.quiet_until = now + LOG_INTERVAL;
            self.log();
        }
    }

    fn log(&mut self) {
        for dropped in mem::take(&mut self.unlogged).into_values() {
            let Dropped {
                count, vhost, name, ..
            } = &dropped;
            let why = dropped.reason.explanation();
            if dropped.is_delayed {
                tracing::warn!(
                    "dropped {count} delayed message(s) of exchange {name:?} in vhost {vhost:?}: {why}"
                );
            } else {
                tracing::warn!(
                    "dropped {count} dead letter(s) of queue {name:?} in vhost {vhost:?}: {why}"
                );
            }
        }
        let count = mem::take(&mut self.other_count);
        if count > 0 {
            tracing::warn!("dropped {count} more dead letter(s) or delayed message(s)");
        }
    }
}

/// The last drops before a stop are logged too.
impl Drop for DropLog {
    fn drop(&mut self) {
        self.log();
    }
}
