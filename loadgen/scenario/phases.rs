//! A value that changes as a run goes on.

use serde::Serialize;

/// The phases follow each other from the start of the run, and begin again after the last.
#[derive(Clone, Debug, Serialize)]
pub struct Phases(Vec<Phase>);

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Phase {
    pub value: f64,
    pub seconds: f64,
}

pub struct CurrentPhase {
    pub value: f64,
    /// In nanoseconds since the start.
    pub ends_at: u64,
}

impl Phase {
    /// Reads `VALUE:SECONDS`.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        let (value, seconds) = text.split_once(':').ok_or("expected VALUE:SECONDS")?;
        let value = value
            .parse::<u32>()
            .ok()
            .filter(|&value| value <= 1_000_000_000);
        let seconds = seconds.parse().ok();
        Ok(Self {
            value: value
                .ok_or("expected a whole number up to 1,000,000,000 before the ':'")?
                .into(),
            seconds: seconds
                .filter(|seconds| (0.01..=1e6).contains(seconds))
                .ok_or("expected 0.01 to 1,000,000 seconds after the ':'")?,
        })
    }

    fn nanos(&self) -> u64 {
        (self.seconds * 1e9).round() as u64
    }
}

impl Phases {
    pub fn new(phases: &[Phase]) -> Option<Self> {
        (!phases.is_empty()).then(|| Self(phases.to_vec()))
    }

    pub fn constant(value: f64) -> Self {
        Self(vec![Phase {
            value,
            seconds: 1.0,
        }])
    }

    pub fn all(&self) -> &[Phase] {
        &self.0
    }

    pub fn cycle_seconds(&self) -> f64 {
        self.0.iter().map(|phase| phase.seconds).sum()
    }

    /// Of rates, how many messages one cycle has.
    pub fn integral(&self) -> f64 {
        self.0.iter().map(|phase| phase.value * phase.seconds).sum()
    }

    /// `time` is in nanoseconds since the start.
    pub fn at(&self, time: u64) -> CurrentPhase {
        let cycle: u64 = self.0.iter().map(Phase::nanos).sum();
        let mut ends_at = time - time % cycle;
        let mut value = 0.0;
        for phase in &self.0 {
            ends_at = ends_at.saturating_add(phase.nanos());
            value = phase.value;
            if time < ends_at {
                break;
            }
        }
        CurrentPhase { value, ends_at }
    }
}
