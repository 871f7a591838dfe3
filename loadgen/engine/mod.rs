//! Runs one scenario against one broker. Worker threads drive the connections; the calling thread
//! sets up, keeps time, and gathers what they measured.

mod audit;
mod backlog;
mod client;
mod conclusion;
mod confirms;
mod consumer;
mod delivery_tracker;
mod dialer;
mod keys;
mod outages;
mod outcome;
mod pace;
mod payload_header;
mod process;
mod publisher;
mod range_set;
mod recorder;
mod recovery;
mod run;
mod shared;
mod spacing;
mod supervisor;
mod template;
mod timeline;
mod topology;
mod turn;
mod worker;
mod worker_pool;

pub use outages::Outage;
pub use outcome::{Latency, LoadOutcome, Outcome};
pub use pace::Pace;
pub use payload_header::PAYLOAD_HEADER_BYTES;
pub use process::{Process, thread_cpu};
pub use recorder::{Latencies, Sample};
pub use run::{Observer, Plan, run};
pub use shared::{NEVER, Nanos, nanos, seconds};
pub use spacing::ShardSpacing;
pub use supervisor::RunStatus;
pub use timeline::{Moment, Percentiles};
