//! Shows the nodes' log lines with the simulated time, if `LEPUS_LOG` names a level.

use std::cell::Cell;
use std::fmt;
use std::time::Duration;

use tracing::Level;
use tracing_subscriber::fmt::format::Writer;

thread_local! {
    static NOW: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

pub fn init() {
    let Ok(level) = std::env::var("LEPUS_LOG") else {
        return;
    };
    let level: Level = level.parse().expect("LEPUS_LOG is a level, such as info");
    let write_time: fn(&mut Writer) -> fmt::Result =
        |out| write!(out, "{:8.3}", NOW.get().as_secs_f64());
    // Another test may have been first.
    _ = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_timer(write_time)
        .with_target(false)
        .with_ansi(false)
        .with_test_writer()
        .try_init();
}

pub fn set_time(now: Duration) {
    NOW.set(now);
}
