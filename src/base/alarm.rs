//! Resource alarms.

/// A resource that a node is short of. Publishers are not read until the alarm clears.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alarm {
    Memory,
    Disk,
}
