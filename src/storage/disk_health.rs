//! Whether the node's disk answers, and whether it has lately damaged anything.
//!
//! It is judged from counters alone. Nothing here may touch the disk, which may hang.

use std::sync::Arc;
use std::time::Duration;

use super::blocking_dir::dir_io;
use super::{IoWatch, LogMetrics};
use crate::base::Gauge;

/// One thread at a time calls [`check`](Self::check), at short intervals. Any may read the results.
#[derive(Debug, Default)]
pub(crate) struct DiskHealth {
    /// How long the oldest disk operation has waited, if that is [`STALL_TIME`](Self::STALL_TIME)
    /// or more. Otherwise 0.
    pub(crate) stalled_millis: Gauge,
    /// The damaged messages and segments found since the last whole day without any.
    pub(crate) recent_damage_count: Gauge,
    /// Watches the measuring of free space.
    pub(crate) free_space_io: IoWatch,
    /// All damage up to the last check.
    damage_count: Gauge,
    /// The uptime at which `damage_count` last rose.
    damaged_at_seconds: Gauge,
}

impl DiskHealth {
    /// A disk that takes this long for one operation counts as hung.
    pub(crate) const STALL_TIME: Duration = Duration::from_secs(10);
    /// For how long damage counts as recent.
    const DAMAGE_MEMORY: Duration = Duration::from_secs(24 * 3600);

    pub(crate) fn check(&self, logs: &[Arc<LogMetrics>], uptime: Duration) {
        self.check_for_stall(logs, uptime);
        self.check_for_damage(logs, uptime);
    }

    fn check_for_stall(&self, logs: &[Arc<LogMetrics>], uptime: Duration) {
        let longest_log_wait = logs.iter().map(|log| log.io.check(uptime)).max();
        let waits = [
            (self.free_space_io.check(uptime), "measuring free space"),
            (dir_io().check(uptime), "the journal of definitions"),
            (longest_log_wait.unwrap_or_default(), "a log of messages"),
        ];
        let (waited, waiter) = waits.into_iter().max().unwrap_or_default();
        let was_stalled_millis = self.stalled_millis.get();
        if waited >= Self::STALL_TIME {
            self.stalled_millis.set(waited.as_millis() as u64);
            if was_stalled_millis == 0 {
                tracing::error!(
                    "the disk has not answered for {} s: {waiter} is waiting. Confirms of \
                     persistent messages and changes of definitions wait with it",
                    waited.as_secs()
                );
            }
        } else if was_stalled_millis > 0 {
            self.stalled_millis.set(0);
            let seconds = was_stalled_millis / 1000;
            tracing::warn!("the disk answers again, after {seconds} s");
        }
    }

    fn check_for_damage(&self, logs: &[Arc<LogMetrics>], uptime: Duration) {
        let damage_in =
            |log: &Arc<LogMetrics>| log.damaged_messages.get() + log.damaged_segments.get();
        let new_count = logs.iter().map(damage_in).sum::<u64>() - self.damage_count.get();
        let damaged_at = Duration::from_secs(self.damaged_at_seconds.get());
        if new_count > 0 {
            self.damage_count.set(self.damage_count.get() + new_count);
            self.damaged_at_seconds.set(uptime.as_secs());
            let recent = &self.recent_damage_count;
            recent.set(recent.get() + new_count);
        } else if uptime > damaged_at + Self::DAMAGE_MEMORY {
            self.recent_damage_count.set(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn damage_is_forgotten_a_day_after_the_last() {
        let health = DiskHealth::default();
        let logs = [Arc::<LogMetrics>::default()];
        let count_at = |hours: u64| {
            health.check_for_damage(&logs, Duration::from_secs(hours * 3600));
            health.recent_damage_count.get()
        };
        logs[0].damaged_messages.add(2);
        assert_eq!(count_at(1), 2);
        logs[0].damaged_segments.add(1);
        assert_eq!([count_at(20), count_at(43), count_at(45)], [3, 3, 0]);
    }
}
