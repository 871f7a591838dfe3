//! Shovels and federation links, which together are called *bridges*. Each consumes at a source and
//! publishes to a destination, and either may be this broker or another.
//!
//! They all run on one thread, so that a name lookup, a TLS handshake or a slow link never holds up
//! a shard. With `on-confirm`, a message must never be acked before its copy is confirmed.
//!
//! | Module | Job |
//! |---|---|
//! | `wanted` | Which bridges the catalog asks for |
//! | `placement` | Which node runs each |
//! | `supervisor` | Starts and stops a worker for each of this node's |
//! | `worker` | Opens one bridge's ends, and opens them again after a failure |
//! | `forwarder` | Publishes, acks, backs off, and bounds the memory |
//! | `shovel`, `exchange_link`, `queue_link` | Each kind of `bridge`: what it declares, and how it changes a message |
//! | `end` | A connection to another broker, or a session with this one's client core |
//! | `status` | What management shows |

mod bridge;
pub(crate) mod end;
mod exchange_link;
mod forwarder;
mod placement;
mod queue_link;
mod shovel;
mod status;
mod supervisor;
mod wanted;
mod worker;

use std::io;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use tokio::sync::mpsc;
use tokio::task::LocalSet;

pub(crate) use self::bridge::fit_name;
use self::status::Board;
pub(crate) use self::status::{BridgeId, BridgeKind, Report, State};
use self::supervisor::{Order, Supervisor};
use crate::shard::NodeState;

/// The bridges' thread. It sleeps for as long as there are none.
pub(crate) struct BridgeThread {
    pub(crate) handle: Bridges,
    thread: JoinHandle<()>,
}

/// Any thread's access to the bridges that this node runs.
#[derive(Clone)]
pub(crate) struct Bridges {
    board: Arc<Board>,
    orders: mpsc::UnboundedSender<Order>,
}

impl BridgeThread {
    pub(crate) fn start(node_state: Arc<NodeState>) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .thread_name("bridge-dialer")
            .build()?;
        let (orders, received_orders) = mpsc::unbounded_channel();
        let board = Arc::<Board>::default();
        let handle = Bridges {
            board: board.clone(),
            orders,
        };
        let thread = thread::Builder::new()
            .name("bridges".into())
            .spawn(move || {
                let supervise = async {
                    Supervisor::new(node_state, board)
                        .run(received_orders)
                        .await
                };
                LocalSet::new().block_on(&runtime, supervise);
                // Dropping the runtime would wait for a name lookup that hangs.
                runtime.shutdown_background();
            })?;
        Ok(Self { handle, thread })
    }

    /// Lets each bridge settle what it has published, so that a restart repeats nothing. The shards
    /// and the catalog must still be running.
    pub(crate) fn stop(self) {
        _ = self.handle.orders.send(Order::Stop);
        self.thread.join().expect("a panic ends the process");
    }
}

impl Bridges {
    pub(crate) fn reports(&self) -> Vec<Report> {
        self.board.reports()
    }

    pub(crate) fn restart(&self, id: BridgeId) {
        _ = self.orders.send(Order::Restart(id));
    }
}
