//! The executor, sockets, timers and files of a shard. No other module may name glommio.

mod blocks;
mod clock;
pub mod disk;
mod executor;
mod inbox;
mod listener;
mod socket;
mod task;
mod timer;
mod vigil;

pub use blocks::Blocks;
pub use clock::Clock;
pub use executor::{StartError, run_pinned, usable_cpus};
pub use inbox::Inbox;
pub use listener::listen;
pub use socket::Socket;
pub use task::spawn;
pub use timer::Timer;
