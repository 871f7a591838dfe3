//! The times in which a run lacked some of its connections.

use serde::Serialize;

use super::shared::{Nanos, seconds};

/// From the loss of one connection until none is missing.
#[derive(Serialize)]
pub struct Outage {
    /// Since the end of the warm-up, as in the timeline. It is negative during the warm-up.
    pub began_seconds: f64,
    /// `None` if the run ended first.
    pub seconds: Option<f64>,
    pub connections: usize,
    /// The node of the first connection that was lost, and why it was.
    pub node: String,
    pub reason: String,
}

#[derive(Default)]
pub struct Outages {
    pub all: Vec<Outage>,
    missing_connections: usize,
    began_at: Nanos,
}

impl Outages {
    pub fn is_ongoing(&self) -> bool {
        self.missing_connections > 0
    }

    pub fn on_lost(&mut self, at: Nanos, measure_from: Nanos, node: String, reason: String) {
        if !self.is_ongoing() {
            self.began_at = at;
            self.all.push(Outage {
                began_seconds: seconds(at) - seconds(measure_from),
                seconds: None,
                connections: 0,
                node,
                reason,
            });
        }
        self.missing_connections += 1;
        if let Some(outage) = self.all.last_mut() {
            outage.connections += 1;
        }
    }

    /// Returns how many seconds the outage lasted, if this ends it.
    pub fn on_back(&mut self, at: Nanos) -> Option<f64> {
        debug_assert!(self.is_ongoing());
        self.missing_connections -= 1;
        let outage = self.all.last_mut()?;
        if self.missing_connections == 0 {
            outage.seconds = Some(seconds(at.saturating_sub(self.began_at)));
        }
        outage.seconds
    }
}
