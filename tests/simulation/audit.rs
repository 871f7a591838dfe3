//! The account of every message: what was promised to its publisher, and what consumers saw of it.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use crate::payments::Payments;

const MARKER_BYTES: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct MessageId(pub usize);

/// What the broker owes to the messages that are published to one address.
#[derive(Debug, Default)]
pub struct Promise {
    /// Each destination must get a copy. A destination is one queue, or a few that share the work.
    pub destinations: Vec<String>,
    /// A TTL or a delay that must pass before a message arrives.
    pub delay: Duration,
    /// A copy arrives only once without the redelivered flag. Dead letters do not promise that.
    pub flags_duplicates: bool,
    /// Copies without the redelivered flag arrive in the order of their channel.
    pub keeps_order: bool,
    /// Consumers take the messages with automatic acks, so a confirm does not mean delivery.
    pub is_best_effort: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// The publisher has had a nack or no answer, so the message may or may not arrive.
    InDoubt,
    Confirmed,
    RolledBack,
}

#[derive(Debug)]
struct Record {
    promise: Rc<Promise>,
    /// The channel that it was published on.
    session: u64,
    body_bytes: usize,
    sent_at: Duration,
    status: Status,
    /// Whether it is kept only in memory, and so goes with a restart.
    is_transient: bool,
    is_excused: bool,
    copies: BTreeMap<String, Copy>,
}

/// What has become of a message at one destination.
#[derive(Debug, Default)]
struct Copy {
    came_unflagged: bool,
    is_acked: bool,
    /// When a `tx.commit-ok` covered its ack.
    ack_committed_at: Option<Duration>,
}

/// What one consumer has seen, from its `basic.consume` on.
#[derive(Debug)]
pub struct Observer {
    pub destination: String,
    started_at: Duration,
    /// The newest message without the redelivered flag, from each publishing channel.
    newest: BTreeMap<u64, MessageId>,
}

#[derive(Debug, Default)]
pub struct Audit {
    records: Vec<Record>,
    pub payments: Payments,
    session_count: u64,
    /// The last time at which some node's system clock was wrong.
    pub clock_wrong_at: Option<Duration>,
    /// How many consumers each queue should have, going by what its clients were told.
    pub consumer_counts: BTreeMap<String, u32>,
    pub delivery_count: u64,
    /// Sums up every delivery and its time. Two runs of one seed must agree on it.
    pub digest: crc32fast::Hasher,
}

impl MessageId {
    /// A body is this text, over and over.
    pub fn marker(self) -> String {
        format!("<{:08}>", self.0)
    }

    fn of(body: &[u8]) -> Option<Self> {
        let digits = str::from_utf8(body.get(1..MARKER_BYTES - 1)?).ok()?;
        digits.parse().ok().map(Self)
    }
}

impl Observer {
    pub fn new(destination: &str, now: Duration) -> Self {
        Self {
            destination: destination.into(),
            started_at: now,
            newest: BTreeMap::new(),
        }
    }
}

impl Audit {
    pub fn new_session(&mut self) -> u64 {
        self.session_count += 1;
        self.session_count
    }

    pub fn new_message(
        &mut self,
        promise: &Rc<Promise>,
        session: u64,
        body_bytes: usize,
        is_transient: bool,
        now: Duration,
    ) -> MessageId {
        self.records.push(Record {
            promise: promise.clone(),
            session,
            body_bytes,
            sent_at: now,
            status: Status::InDoubt,
            is_transient,
            is_excused: promise.is_best_effort,
            copies: BTreeMap::new(),
        });
        MessageId(self.records.len() - 1)
    }

    pub fn body(&self, id: MessageId) -> Vec<u8> {
        let repeats = self.records[id.0].body_bytes.div_ceil(MARKER_BYTES);
        id.marker().repeat(repeats.max(1)).into_bytes()
    }

    pub fn set_status(&mut self, id: MessageId, status: Status) {
        self.records[id.0].status = status;
    }

    /// Checks that a body is one that was published, whole.
    pub fn identify(&self, body: &[u8]) -> MessageId {
        let id = MessageId::of(body).filter(|id| id.0 < self.records.len());
        let id = id.expect("a message was delivered that nobody published");
        assert!(body == self.body(id), "{id:?} was delivered damaged");
        id
    }

    /// Checks a delivery against all that was promised.
    pub fn observe(
        &mut self,
        observer: &mut Observer,
        body: &[u8],
        is_redelivered: bool,
        now: Duration,
    ) -> MessageId {
        let id = self.identify(body);
        tracing::trace!(?id, is_redelivered, observer.destination, "delivered");
        self.delivery_count += 1;
        self.digest.update(&id.0.to_le_bytes());
        self.digest.update(&now.as_millis().to_le_bytes());

        let is_acked = |id: MessageId| self.records[id.0].copies.values().any(|it| it.is_acked);
        self.payments
            .observe(id, observer.started_at, now, is_acked);

        let record = &mut self.records[id.0];
        let promise = &record.promise;
        let destination = &observer.destination;
        assert!(
            promise.destinations.contains(destination),
            "{id:?} for {:?} came to {destination}",
            promise.destinations
        );
        assert!(
            record.status != Status::RolledBack,
            "{id:?} was rolled back, and came to {destination}"
        );
        let clocks_were_right = self.clock_wrong_at.is_none_or(|time| time < record.sent_at);
        let age = now - record.sent_at;
        assert!(
            age >= promise.delay || !clocks_were_right,
            "{id:?} came to {destination} early, after {age:?} of {:?}",
            promise.delay
        );

        let copy = record.copies.entry(destination.clone()).or_default();
        if promise.flags_duplicates {
            let was_gone = copy
                .ack_committed_at
                .is_some_and(|time| time < observer.started_at);
            assert!(
                !was_gone,
                "{id:?} came back to {destination} after its ack was committed"
            );
            assert!(
                is_redelivered || !copy.came_unflagged,
                "{id:?} came to {destination} twice without the redelivered flag"
            );
        }
        if !is_redelivered {
            copy.came_unflagged = true;
            let before = observer.newest.insert(record.session, id);
            assert!(
                !promise.keeps_order || before < Some(id),
                "{id:?} came to {destination} after {before:?} of the same channel"
            );
        }
        id
    }

    pub fn ack(&mut self, id: MessageId, destination: &str) {
        self.copy(id, destination).is_acked = true;
    }

    pub fn commit_ack(&mut self, id: MessageId, destination: &str, now: Duration) {
        self.copy(id, destination)
            .ack_committed_at
            .get_or_insert(now);
    }

    /// The message's only copy on disk may have been damaged.
    pub fn excuse(&mut self, id: MessageId) {
        self.records[id.0].is_excused = true;
    }

    /// A node has stopped, and may have taken any transient message with it.
    pub fn excuse_transient(&mut self) {
        for record in &mut self.records {
            record.is_excused |= record.is_transient;
        }
    }

    /// The messages that were published before `time`.
    pub fn published_before(&self, time: Duration) -> Range<usize> {
        0..self.records.partition_point(|record| record.sent_at < time)
    }

    /// The size of all that has been published.
    pub fn body_bytes(&self) -> usize {
        self.records.iter().map(|record| record.body_bytes).sum()
    }

    pub fn confirmed_count(&self) -> usize {
        let is_confirmed = |record: &&Record| record.status == Status::Confirmed;
        self.records.iter().filter(is_confirmed).count()
    }

    /// The confirmed messages that a destination has yet to get and acknowledge.
    pub fn outstanding(&self) -> BTreeMap<&str, BTreeSet<MessageId>> {
        let mut outstanding: BTreeMap<&str, BTreeSet<MessageId>> = BTreeMap::new();
        for (number, record) in self.records.iter().enumerate() {
            if record.status != Status::Confirmed || record.is_excused {
                continue;
            }
            for destination in &record.promise.destinations {
                let is_settled = |id: MessageId| {
                    let attempt = &self.records[id.0];
                    attempt.is_excused
                        || attempt
                            .copies
                            .get(destination)
                            .is_some_and(|it| it.is_acked)
                };
                if !self
                    .payments
                    .attempts_like(MessageId(number))
                    .into_iter()
                    .any(is_settled)
                {
                    let missing = outstanding.entry(destination).or_default();
                    missing.insert(MessageId(number));
                }
            }
        }
        outstanding
    }

    fn copy(&mut self, id: MessageId, destination: &str) -> &mut Copy {
        let copy = self.records[id.0].copies.get_mut(destination);
        copy.expect("only a delivery is acknowledged")
    }
}
