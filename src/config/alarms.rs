//! The memory and disk limits at which publishers are blocked.

use super::settings::Settings;
use super::value::Size;

#[derive(Clone, Copy, Debug)]
pub struct Alarms {
    pub(crate) memory_watermark: MemoryWatermark,
    pub(crate) disk_limit: DiskLimit,
    /// Replaces the total memory that the host or the cgroup reports.
    pub total_memory_bytes: Option<u64>,
}

/// How much memory the broker may use.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum MemoryWatermark {
    /// A share of the total, from 0 to 1.
    Relative(f64),
    Absolute(u64),
}

impl MemoryWatermark {
    /// The watermark in bytes, which is at most `total_memory`.
    pub(crate) fn bytes(self, total_memory: u64) -> u64 {
        let bytes = match self {
            MemoryWatermark::Relative(share) => (total_memory as f64 * share) as u64,
            MemoryWatermark::Absolute(bytes) => bytes,
        };
        bytes.min(total_memory)
    }
}

/// How much of the data directory's disk must stay free.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum DiskLimit {
    /// A multiple of the total memory.
    Relative(f64),
    Absolute(u64),
}

impl DiskLimit {
    pub(crate) fn bytes(self, total_memory: u64) -> u64 {
        match self {
            DiskLimit::Relative(multiple) => (total_memory as f64 * multiple) as u64,
            DiskLimit::Absolute(bytes) => bytes,
        }
    }
}

impl Alarms {
    pub(super) fn read(settings: &mut Settings) -> Alarms {
        const SHARE: &str = "vm_memory_high_watermark.relative";
        let share = settings.get(SHARE, 0.6);
        if share > 1.0 {
            settings.fail(
                SHARE,
                format!("{SHARE} is {share}, but must be from 0 to 1, such as 0.6 for 60%"),
            );
        }
        // For both limits, the absolute form takes precedence over the relative one.
        let memory_watermark = match settings.optional("vm_memory_high_watermark.absolute") {
            Some(Size(bytes)) => {
                settings.unrecord(SHARE);
                MemoryWatermark::Absolute(bytes)
            }
            None => MemoryWatermark::Relative(share),
        };

        let disk_limit = match settings.optional("disk_free_limit.relative") {
            Some(multiple) if !settings.has("disk_free_limit.absolute") => {
                DiskLimit::Relative(multiple)
            }
            _ => {
                settings.unrecord("disk_free_limit.relative");
                DiskLimit::Absolute(settings.get("disk_free_limit.absolute", Size(50_000_000)).0)
            }
        };

        let total_memory_bytes = settings
            .optional("total_memory_available_override_value")
            .map(|Size(bytes)| bytes);
        Alarms {
            memory_watermark,
            disk_limit,
            total_memory_bytes,
        }
    }
}

impl Default for Alarms {
    fn default() -> Alarms {
        Alarms::read(&mut Settings::default())
    }
}
