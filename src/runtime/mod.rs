//! The executor, sockets, timers and files of a shard. No other module may name glommio.

pub mod disk;
