//! What every client does, whatever its protocol: log in, declare, publish, subscribe and settle.
//!
//! Nothing here reads or writes a frame, does I/O or reads a clock. A protocol decodes its input,
//! calls this module, and encodes what comes back as return values or through its [`Sink`].
//!
//! | Type | One for each | Job |
//! |---|---|---|
//! | [`ShardContext`] | shard | The time, the catalog, and the outgoing requests and commands |
//! | [`ClientSession`] | connection | Login, limits, permissions, credit and exclusive queues |
//! | [`ClientChannel`] | channel | Takes events, runs one [`Call`] at a time, owns the next three |
//! | `Topology` | channel | Declares, binds, deletes, and finds queues by name |
//! | [`Publisher`] | channel | Authorises, routes and confirms publishes; transactions |
//! | `Subscriptions` | channel | Consumers, unacknowledged deliveries, prefetch and timeouts |
//!
//! A protocol without channels opens one [`ClientChannel`] for each connection.

mod call;
mod channel;
mod client_context;
mod events;
mod lease;
mod login;
mod observer;
mod peer;
mod pending_counts;
mod publisher;
mod removals;
mod report;
mod room;
mod server;
mod session;
mod shard_context;
mod sink;
mod stamps;
mod subscriptions;
mod topology;
mod traffic;
pub mod transfer;
pub mod undelivered;
mod window;

pub(crate) use self::call::{
    Answer, BindingRequest, Call, ConsumeRequest, ExchangeDeclaration, QueueDeclaration,
};

pub(crate) use self::channel::ClientChannel;
pub(crate) use self::client_context::ClientContext;
pub(crate) use self::lease::no_lease;
pub(crate) use self::login::{LoginProgress, PendingLogin};
pub use self::peer::{Peer, TlsInfo};
pub(crate) use self::publisher::{DirectPublisher, Publisher};
pub(crate) use self::removals::Removal;
pub use self::report::ConnectionReport;
pub(crate) use self::report::{ChannelReport, ConnectionStatus, ConsumerReport, Login, Tuning};
pub(crate) use self::room::{Appended, Room};
pub(crate) use self::server::RABBITMQ_VERSION;
pub use self::server::Server;
pub(crate) use self::session::{Cleanup, ClientSession};
pub use self::shard_context::ShardContext;
pub(crate) use self::sink::{OutgoingDelivery, Sink};
pub(crate) use self::subscriptions::DeliveryTags;
pub(crate) use self::traffic::{Traffic, TrafficCounts};
