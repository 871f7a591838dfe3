//! An operator who keeps copying a queue as a backup does, and moving its messages to another.
//!
//! Only the operator takes from the first queue. So a copy must have each confirmed message that no
//! move has taken yet, and in the end each must reach the consumer of the second queue.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use lepus::base::{Address, ClientAddress, Seq};
use lepus::catalog::QueueDef;
use lepus::client::transfer::{Selection, Target, Transfer, TransferContext};
use lepus::message::{Event, Message, Outbox, QueueRequest, Reply, ScannedMessage, Settlement};
use lepus::shard::NodeState;

use super::consumer::{Consumer, Habit};
use super::flows::Placement;
use super::{Environment, Phase, publisher};
use crate::audit::{MessageId, Promise};

const SOURCE: &str = "parked";
const TARGET: &str = "unparked";
const PATIENCE: Duration = Duration::from_secs(10);

/// One request to the management thread of a node.
struct Session<'a> {
    env: &'a Environment,
    node: usize,
    broker: Arc<NodeState>,
    source: Arc<QueueDef>,
    address: ClientAddress,
    outbox: Outbox,
}

/// Returns the names of its queues.
pub async fn start(env: &Rc<Environment>) -> [String; 2] {
    for queue in [SOURCE, TARGET] {
        Placement::choose(env).declare(env, queue).await;
    }
    let mut address = publisher::Address::new("", SOURCE);
    address.promise = Rc::new(Promise {
        destinations: vec![TARGET.into()],
        ..Promise::default()
    });
    env.spawn_publisher(publisher::run(env.clone(), address.into()));
    let consumer = Consumer {
        queue: TARGET.into(),
        destination: TARGET.into(),
        habit: Habit::Work,
    };
    env.spawn(consumer.run(env.clone()));
    env.spawn(run(env.clone()));
    [SOURCE, TARGET].map(String::from)
}

async fn run(env: Rc<Environment>) {
    let mut taken = BTreeSet::new();
    for number in 1.. {
        env.sleep(env.millis(0..1_500)).await;
        if env.has_reached(Phase::Leave) {
            return;
        }
        let Some(mut session) = Session::open(&env, number) else {
            continue;
        };
        if env.chance(0.7) {
            session.move_some(&mut taken).await;
            continue;
        }
        let owed = || env.audit().outstanding().remove(TARGET).unwrap_or_default();
        let owed_before = owed();
        if let Some(copied) = session.copy().await {
            let is_missed = |id: &MessageId| {
                owed_before.contains(id) && !copied.contains(id) && !taken.contains(id)
            };
            let missed: Vec<_> = owed().into_iter().filter(is_missed).collect();
            assert!(missed.is_empty(), "a copy of {SOURCE} lacks {missed:?}");
        }
    }
}

impl<'a> Session<'a> {
    fn open(env: &'a Environment, session: u64) -> Option<Self> {
        let node = env.any_node();
        let broker = env.endpoints.borrow()[node].broker.clone()?;
        let source = broker.catalog.snapshot().vhost("/")?.queue(SOURCE)?.clone();
        Some(Self {
            env,
            node,
            broker,
            source,
            address: Address::Management { session }.into(),
            outbox: Outbox::default(),
        })
    }

    /// `None` if it was cut short.
    async fn move_some(&mut self, taken: &mut BTreeSet<MessageId>) -> Option<()> {
        let catalog = self.broker.catalog.snapshot();
        let target = Target::Queue(catalog.vhost("/")?.queue(TARGET)?.clone());
        let selection = Selection::First(self.env.pick(&[1, 20, u64::MAX]));
        let mut transfer = Transfer::start(
            self.source.clone(),
            selection,
            target,
            self.address,
            &mut self.outbox,
        );
        while !transfer.is_finished() {
            for (event, stored) in self.next_events().await? {
                if matches!(event, Event::GetOk(..)) {
                    taken.insert(self.env.audit().identify(Message::read(&stored).body));
                }
                let context = TransferContext {
                    catalog: &catalog,
                    outbox: &mut self.outbox,
                };
                transfer.handle_event(event, stored, context).ok()?;
            }
        }
        Some(())
    }

    /// `None` if it was cut short.
    async fn copy(&mut self) -> Option<BTreeSet<MessageId>> {
        let mut copied = BTreeSet::new();
        self.ask(QueueRequest::Scan {
            from: Seq(0),
            count: 50,
        });
        loop {
            for (event, bytes) in self.next_events().await? {
                match event {
                    Event::GetOk(..) => {
                        let message = Message::read(ScannedMessage::read(&bytes).stored);
                        copied.insert(self.env.audit().identify(message.body));
                    }
                    Event::Reply(Reply::Scanned { next, end }) if next >= end => {
                        return Some(copied);
                    }
                    Event::Reply(Reply::Scanned { next, .. }) => self.ask(QueueRequest::Scan {
                        from: next,
                        count: 50,
                    }),
                    Event::Reply(_) => return None,
                    _ => {}
                }
            }
        }
    }

    fn ask(&mut self, request: QueueRequest) {
        self.outbox
            .send_request(self.address, self.source.queue, request);
    }

    /// `None` if the node has stopped, or nothing comes for long.
    async fn next_events(&mut self) -> Option<Vec<(Event, Vec<u8>)>> {
        self.broker.inboxes.dispatch(&mut self.outbox);
        let deadline = self.env.now() + PATIENCE;
        let mut own = Vec::new();
        self.env
            .until(|| {
                for events in self.broker.inboxes.management().take() {
                    let addressed = events.iter().filter(|(to, ..)| *to == self.address);
                    own.extend(addressed.map(|(_, event, bytes)| (event, bytes.to_vec())));
                }
                let has_stopped = self.env.endpoints.borrow()[self.node].broker.is_none();
                !own.is_empty() || has_stopped || self.env.now() >= deadline
            })
            .await;
        (!own.is_empty()).then_some(own)
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.ask(QueueRequest::Release(Settlement::Released));
        self.broker.inboxes.dispatch(&mut self.outbox);
    }
}
