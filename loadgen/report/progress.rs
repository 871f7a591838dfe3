//! What shows on standard error during a run: one live line on a terminal, and otherwise a line
//! each second.

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use indicatif::{ProgressBar, ProgressStyle};

use super::{HdrLog, units};
use crate::engine::{Observer, RunStatus, Sample};

pub struct Progress {
    pub label: String,
    is_quiet: bool,
    live_line: Option<ProgressBar>,
    shown: RunStatus,
    /// The main load's p99 in the latest sample.
    p99_us: Option<f64>,
    interrupted: Arc<AtomicBool>,
    pub hdr_log: Option<HdrLog>,
    pub hdr_log_error: Option<anyhow::Error>,
}

impl Progress {
    pub fn new(label: String, is_quiet: bool, interrupted: Arc<AtomicBool>) -> Self {
        let live_line = (!is_quiet && io::stderr().is_terminal()).then(|| {
            let style = ProgressStyle::with_template("{wide_msg}").expect("the template is valid");
            ProgressBar::no_length()
                .with_style(style)
                .with_message(format!("{label}: connecting"))
        });
        live_line.iter().for_each(ProgressBar::tick);
        let shown = RunStatus::default();
        Self {
            label,
            is_quiet,
            live_line,
            shown,
            p99_us: None,
            interrupted,
            hdr_log: None,
            hdr_log_error: None,
        }
    }

    pub fn show(&self, state: &str) {
        let line = format!("{}: {state}", self.label);
        match &self.live_line {
            Some(live_line) => live_line.set_message(line),
            None if self.is_quiet => {}
            None => self.print(&line),
        }
    }

    fn print(&self, line: &str) {
        // A closed standard error is no reason to give up the run.
        let print = || writeln!(io::stderr(), "{line}").ok();
        self.live_line
            .as_ref()
            .map_or_else(print, |live_line| live_line.suspend(print));
    }
}

impl Observer for Progress {
    fn on_status(&mut self, status: RunStatus) {
        let elapsed = status.seconds - self.shown.seconds;
        if self.is_quiet || elapsed < if self.live_line.is_some() { 0.5 } else { 1.0 } {
            return;
        }
        let rate = |now: u64, before: u64| units::compact((now - before) as f64 / elapsed);
        let sent = rate(status.published, self.shown.published);
        let received = rate(status.received, self.shown.received);
        let p99 = self
            .p99_us
            .map(|p99| format!(", p99 {}", units::microseconds(p99)))
            .unwrap_or_default();
        let RunStatus { seconds, stage, .. } = status;
        self.show(&format!(
            "{seconds:.0} s {stage}, sent {sent}/s, received {received}/s{p99}"
        ));
        self.shown = status;
    }

    fn on_sample(&mut self, sample: &Sample) {
        if sample.load == 0 && !self.is_quiet {
            let mut histograms = [&sample.end_to_end, &sample.confirm]
                .into_iter()
                .map(|latencies| latencies.overall());
            let p99 = histograms
                .find(|histogram| !histogram.is_empty())
                .map(|found| found.value_at_quantile(0.99));
            self.p99_us = p99.map(|nanos| nanos as f64 / 1e3).or(self.p99_us);
        }
        if let Some(Err(error)) = self.hdr_log.as_mut().map(|log| log.write(sample)) {
            (self.hdr_log, self.hdr_log_error) = (None, Some(error));
        }
    }

    fn on_notice(&mut self, text: &str) {
        self.print(&format!("{}: {text}", self.label));
    }

    fn is_interrupted(&self) -> bool {
        self.interrupted.load(Ordering::Relaxed)
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.live_line
            .iter()
            .for_each(ProgressBar::finish_and_clear);
    }
}
