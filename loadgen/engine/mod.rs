//! Runs one scenario against one broker. Worker threads drive the connections; the calling thread sets up, keeps time,
//! and gathers what they measured.

mod audit;
mod board;
mod client;
mod confirms;
mod consumer;
mod crew;
mod ledger;
mod outcome;
mod process;
mod publisher;
mod recorder;
mod run;
mod stamp;
mod supervisor;
mod template;
mod topology;
mod worker;

pub use outcome::{Latency, LoadOutcome, Outcome};
pub use recorder::Sample;
pub use run::{Observer, Plan, run};
pub use stamp::STAMP_BYTES;
pub use supervisor::Pulse;
