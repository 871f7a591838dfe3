//! What every client does, whatever its protocol. Nothing here reads or writes a frame.

mod context;
mod exchange_cache;
mod global_prefetch;
mod peer;
mod report;
pub mod undelivered;
mod window;

pub use self::context::{Alarm, ConnectionChurn, RABBITMQ_VERSION, Server, ShardContext};
pub use self::exchange_cache::ExchangeCache;
pub use self::global_prefetch::GlobalPrefetch;
pub use self::peer::{Login, Peer, TlsInfo, Tuning, has_capability};
pub use self::report::{ChannelReport, ConnectionReport, ConnectionStatus, ConsumerReport};
pub use self::undelivered::requeue;
pub use self::window::{Window, WindowPool};
