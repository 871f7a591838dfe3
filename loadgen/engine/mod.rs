//! Runs one scenario against one broker. Worker threads drive the connections; the calling thread
//! sets up, keeps time, and gathers what they measured.

mod audit;
mod client;
mod confirms;
mod consumer;
mod delivery_tracker;
mod outcome;
mod pace;
mod payload_header;
mod process;
mod publisher;
mod recorder;
mod run;
mod shared;
mod supervisor;
mod template;
mod timeline;
mod topology;
mod worker;
mod worker_pool;

pub use outcome::{Latency, LoadOutcome, Outcome};
pub use pace::Pace;
pub use payload_header::PAYLOAD_HEADER_BYTES;
pub use process::{Process, thread_cpu};
pub use recorder::{Latencies, Sample};
pub use run::{Observer, Plan, run};
pub use shared::{NEVER, Nanos, nanos, seconds};
pub use supervisor::RunStatus;
pub use timeline::{Moment, Percentiles};
