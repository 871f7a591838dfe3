//! Runs one scenario against one broker. Worker threads drive the connections; the calling thread
//! sets up, keeps time, and gathers what they measured.

mod audit;
mod client;
mod confirms;
mod consumer;
mod delivery_tracker;
mod outcome;
mod payload_header;
mod process;
mod publisher;
mod recorder;
mod run;
mod shared;
mod supervisor;
mod template;
mod topology;
mod worker;
mod worker_pool;

pub use outcome::{Latency, LoadOutcome, Outcome};
pub use payload_header::PAYLOAD_HEADER_BYTES;
pub use recorder::Sample;
pub use run::{Observer, Plan, run};
pub use supervisor::RunStatus;
