//! Formats numbers for people, in findings and in the console.

use std::time::Duration;

use indicatif::HumanCount;

/// `1,234,567`.
pub(crate) fn amount(count: u64) -> String {
    HumanCount(count).to_string()
}

/// `1 queue`, `2 queues`.
pub(crate) fn counted(count: u64, noun: &str) -> String {
    let plural = if count == 1 { "" } else { "s" };
    format!("{} {noun}{plural}", amount(count))
}

/// `0.4`, `12`, `1,234`.
pub(crate) fn rounded(number: f64) -> String {
    if number < 9.95 {
        ((number * 10.0).round() / 10.0).to_string()
    } else {
        amount(number.round() as u64)
    }
}

/// `950`, `1.5k`, `20M`.
pub(crate) fn brief(number: f64) -> String {
    let units = [(1e9, "G"), (1e6, "M"), (1e3, "k")];
    let (size, unit) = units
        .into_iter()
        .find(|&(size, _)| number >= size)
        .unwrap_or((1.0, ""));
    format!("{}{unit}", rounded(number / size))
}

/// `512 B`, `1.5 MiB`.
pub(crate) fn size(bytes: u64) -> String {
    const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];
    let power = (bytes.max(1).ilog(1024) as usize).min(UNITS.len() - 1);
    let scaled = bytes as f64 / 1024_f64.powi(power as i32);
    format!("{} {}", rounded(scaled), UNITS[power])
}

/// In the largest unit of which there are at least two: `90 seconds`, `3 hours`.
pub(crate) fn span(duration: Duration) -> String {
    let units = [(86_400, "day"), (3600, "hour"), (60, "minute")];
    let seconds = duration.as_secs_f64().round() as u64;
    let (length, unit) = units
        .into_iter()
        .find(|&(length, _)| seconds >= 2 * length)
        .unwrap_or((1, "second"));
    counted(seconds / length, unit)
}
