//! What every client does, whatever its protocol. Nothing here reads or writes a frame.

mod context;
mod exchange_cache;
mod global_prefetch;
mod peer;
mod report;
pub mod undelivered;
mod window;

pub(crate) use self::context::RABBITMQ_VERSION;
pub use self::context::{Alarm, Server, ShardContext};
pub(crate) use self::exchange_cache::ExchangeCache;
pub(crate) use self::global_prefetch::GlobalPrefetch;
pub(crate) use self::peer::{Login, Tuning, has_capability};
pub use self::peer::{Peer, TlsInfo};
pub use self::report::ConnectionReport;
pub(crate) use self::report::{ChannelReport, ConnectionStatus, ConsumerReport};
pub(crate) use self::undelivered::requeue;
pub(crate) use self::window::{Window, WindowPool};
