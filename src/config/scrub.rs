//! The pace of the background check of stored messages.

use std::time::Duration;

use super::settings::Settings;
use super::value::Size;

const RATE: &str = "scrub.bytes_per_second";
const INTERVAL: &str = "scrub.interval_seconds";

#[derive(Clone, Copy, Debug)]
pub struct Scrub {
    /// For the whole node. 0 turns the scrub off.
    pub(crate) bytes_per_second: u64,
    /// The pause between two passes over a log.
    pub(crate) interval: Duration,
}

impl Scrub {
    pub(super) fn read(settings: &mut Settings) -> Scrub {
        let Size(bytes_per_second) = settings.get(RATE, Size(4 << 20));
        let interval_seconds = settings.get(INTERVAL, 86_400_u32).into();
        settings.require_within(INTERVAL, interval_seconds, 1..=366 * 86_400);
        Scrub {
            bytes_per_second,
            interval: Duration::from_secs(interval_seconds),
        }
    }
}
