//! The executor, sockets, timers and files of a shard. No other module may name glommio.

mod clock;
pub mod disk;
mod executor;
mod inbox;
mod listener;
mod socket;
mod timer;

pub use clock::Clock;
pub use executor::{StartError, run_pinned, spawn, usable_cpus, yield_now};
pub use inbox::Inbox;
pub use listener::listen;
pub use socket::Socket;
pub use timer::Timer;
