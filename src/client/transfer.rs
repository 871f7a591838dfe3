//! An operator's move, replay or removal of ready messages.
//!
//! A message is acked in its queue only once its copy is confirmed, so a failure can duplicate a
//! message but never lose one. Those that stay are held until the end, and then get their places
//! back. It sends a target no more than that has room for just then, since more could drop messages.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::{iter, mem};

use super::Room;
use crate::base::{ClientAddress, Error, ErrorKind, QueueId, Seq};
use crate::catalog::{Catalog, QueueDef};
use crate::message::{
    DELIVERY_COUNT, Event, Message, Outbox, QueueRequest, Reply, Settlement, Unconfirmed,
};
use crate::queues::engine::XDeath;

/// About how much a transfer reads at once.
const BATCH_BYTES: usize = 4 << 20;
const MAX_BATCH_COUNT: u64 = 256;

/// Which messages are transferred.
#[derive(Clone, Debug)]
pub enum Selection {
    /// Those of them that are ready. They are taken in the order of their numbers.
    Listed(BTreeSet<Seq>),
    /// So many from the head of the queue.
    First(u64),
}

#[derive(Clone, Debug)]
pub enum Target {
    Queue(Arc<QueueDef>),
    /// The queue that each message last died in, with the exchange and key that it had there.
    Origin,
    /// The messages are removed.
    Nowhere,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// The messages that have left the queue.
    pub done: u64,
    /// Those that had nowhere to go, or no room there. They keep their places.
    pub skipped: u64,
    /// How many it set out to take.
    pub total: u64,
}

/// A state machine that is a client of queues at `address`.
///
/// [`start`](Self::start) it, and give it each event for that address until it
/// [is finished](Self::is_finished). If it fails or is given up, send its source a
/// [`QueueRequest::Release`].
#[derive(Debug)]
pub struct Transfer {
    source: Arc<QueueDef>,
    target: Target,
    address: ClientAddress,
    /// What is still to be asked for.
    selection: Selection,
    batch_count: u64,
    /// The current batch, by target.
    groups: VecDeque<Group>,
    /// The targets that have had no room. They get no later message, which would overtake.
    full: BTreeSet<QueueId>,
    stage: Stage,
    progress: Progress,
}

/// Where a transfer's requests go, and the definitions that it goes by.
pub struct TransferContext<'a> {
    pub catalog: &'a Catalog,
    pub outbox: &'a mut Outbox,
}

#[derive(Debug)]
struct Group {
    target: Arc<QueueDef>,
    /// Each with its number in the source, in the form in which it is sent.
    messages: Vec<(Seq, Vec<u8>)>,
}

/// What the transfer waits for.
#[derive(Debug)]
enum Stage {
    /// The length of the source, of which the metrics on another node may be out of date.
    Counting,
    /// The answers to so many more takes. `asked` is `None` if any message will do.
    Taking {
        awaited_count: u64,
        asked: Option<BTreeSet<Seq>>,
        taken: Vec<(Seq, Vec<u8>)>,
    },
    /// The length of the first group's target.
    Measuring,
    Confirming {
        sent: Vec<Seq>,
        unconfirmed: Unconfirmed,
    },
    /// Word that the target still exists. One that was deleted confirms without storing.
    Verifying {
        accepted: Vec<Seq>,
    },
    /// The sync of the acks in the source.
    Syncing,
    Releasing,
    Finished,
}

impl Transfer {
    pub fn start(
        source: Arc<QueueDef>,
        selection: Selection,
        target: Target,
        address: ClientAddress,
        outbox: &mut Outbox,
    ) -> Self {
        let transfer = Self {
            source,
            target,
            address,
            selection,
            // The messages' sizes are not known in advance, so batches start small and double.
            batch_count: 1,
            groups: VecDeque::new(),
            full: BTreeSet::new(),
            stage: Stage::Counting,
            progress: Progress::default(),
        };
        transfer.ask_source(QueueRequest::Describe, outbox);
        transfer
    }

    pub fn progress(&self) -> Progress {
        self.progress
    }

    pub fn is_finished(&self) -> bool {
        matches!(self.stage, Stage::Finished)
    }

    /// The queue whose answer it waits for.
    pub fn awaited_queue(&self) -> &Arc<QueueDef> {
        match (&self.stage, self.groups.front()) {
            (
                Stage::Measuring | Stage::Confirming { .. } | Stage::Verifying { .. },
                Some(group),
            ) => &group.target,
            _ => &self.source,
        }
    }

    /// `message` is the one that comes with the event, if any.
    pub fn handle_event(
        &mut self,
        event: Event,
        message: Vec<u8>,
        context: TransferContext,
    ) -> Result<(), Error> {
        match event {
            Event::GetOk(delivery, _) => self.handle_taken(Some((delivery.seq, message)), context),
            Event::Confirmed {
                first,
                count,
                accepted,
            } => {
                self.handle_confirmed(first, count, accepted, context.outbox);
            }
            Event::Reply(reply) => self.handle_reply(reply, context)?,
            Event::DeliveriesRequeued => {
                let text = format!(
                    "queue '{}' lost its node or its leader, so its last messages may still be there",
                    self.source.name
                );
                return Err(Error::new(ErrorKind::Unavailable, text));
            }
            _ => {}
        }
        Ok(())
    }

    fn handle_reply(&mut self, reply: Reply, context: TransferContext) -> Result<(), Error> {
        let is_from_target = matches!(self.stage, Stage::Measuring | Stage::Verifying { .. });
        let is_failure = matches!(reply, Reply::Gone | Reply::Refused(_));
        // A replay has other targets, and goes on with those.
        if is_failure && is_from_target && matches!(self.target, Target::Origin) {
            self.end_group(&[], context.outbox);
            return Ok(());
        }
        let queue = self.awaited_queue();
        match (
            reply.into_result(&queue.name, &queue.vhost)?,
            &mut self.stage,
        ) {
            (Reply::Empty, _) => self.handle_taken(None, context),
            (Reply::Counts { ready, .. }, Stage::Counting) => self.begin(ready, context.outbox),
            (Reply::Counts { ready, .. }, Stage::Measuring) => self.send_group(ready, context),
            (Reply::Counts { .. }, Stage::Verifying { accepted }) => {
                let accepted = mem::take(accepted);
                self.end_group(&accepted, context.outbox);
            }
            (Reply::Done, Stage::Syncing) => {
                self.stage = Stage::Releasing;
                self.ask_source(QueueRequest::Release(Settlement::Released), context.outbox);
            }
            (Reply::Released, Stage::Releasing) => self.stage = Stage::Finished,
            _ => {}
        }
        Ok(())
    }

    fn begin(&mut self, ready_count: u32, outbox: &mut Outbox) {
        self.progress.total = match &mut self.selection {
            Selection::Listed(seqs) => seqs.len() as u64,
            // What arrives from now on is left alone, so the transfer ends.
            Selection::First(count) => {
                *count = u64::from(ready_count).min(*count);
                *count
            }
        };
        self.go_on(outbox);
    }

    /// Begins with the next group, or the next batch, or the end.
    fn go_on(&mut self, outbox: &mut Outbox) {
        if let Some(group) = self.groups.front() {
            self.stage = Stage::Measuring;
            return outbox.send_request(self.address, group.target.queue, QueueRequest::Describe);
        }
        let is_target_full = matches!(self.target, Target::Queue(_)) && !self.full.is_empty();
        let wanted = if is_target_full {
            Vec::new()
        } else {
            self.next_batch()
        };
        if wanted.is_empty() {
            self.stage = Stage::Syncing;
            return self.ask_source(QueueRequest::Sync, outbox);
        }
        for &seq in &wanted {
            self.ask_source(QueueRequest::Take(seq), outbox);
        }
        self.stage = Stage::Taking {
            awaited_count: wanted.len() as u64,
            asked: matches!(self.selection, Selection::Listed(_))
                .then(|| wanted.into_iter().flatten().collect()),
            taken: Vec::new(),
        };
    }

    /// `None` stands for the next message, whichever that is.
    fn next_batch(&mut self) -> Vec<Option<Seq>> {
        match &mut self.selection {
            Selection::Listed(seqs) => {
                let next = iter::from_fn(|| seqs.pop_first());
                next.take(self.batch_count as usize).map(Some).collect()
            }
            Selection::First(left_count) => {
                let count = self.batch_count.min(*left_count);
                *left_count -= count;
                vec![None; count as usize]
            }
        }
    }

    fn handle_taken(&mut self, message: Option<(Seq, Vec<u8>)>, context: TransferContext) {
        let Stage::Taking {
            awaited_count,
            asked,
            taken,
        } = &mut self.stage
        else {
            return;
        };
        match (message, &mut self.selection) {
            // In place of a damaged message, the queue hands out its next one.
            (Some((seq, _)), _) if asked.as_ref().is_some_and(|it| !it.contains(&seq)) => {}
            (Some(message), _) => taken.push(message),
            (None, Selection::First(left_count)) => *left_count = 0,
            (None, Selection::Listed(_)) => {}
        }
        *awaited_count -= 1;
        if *awaited_count > 0 {
            return;
        }
        let taken = mem::take(taken);
        let largest_bytes = taken.iter().map(|(_, stored)| stored.len()).max();
        let fitting_count = BATCH_BYTES / largest_bytes.unwrap_or(1);
        self.batch_count = (2 * self.batch_count)
            .min(fitting_count as u64)
            .clamp(1, MAX_BATCH_COUNT);
        for (seq, stored) in taken {
            if matches!(self.target, Target::Nowhere) {
                self.ack(seq, context.outbox);
            } else {
                self.add_to_group(seq, &stored, context.catalog);
            }
        }
        self.go_on(context.outbox);
    }

    fn add_to_group(&mut self, seq: Seq, stored: &[u8], catalog: &Catalog) {
        let mut scratch = Vec::new();
        let mut message = without_delivery_count(Message::read(stored), &mut scratch);
        message.is_moved = true;
        let x_death = XDeath::of(&message.decoded_properties());
        let target = if let Target::Queue(queue) = &self.target {
            Some(queue)
        } else {
            if let Some((exchange, routing_key)) = x_death.last_address() {
                message.exchange = exchange;
                message.routing_key = routing_key;
            }
            let vhost = catalog.vhost(&self.source.vhost);
            vhost.and_then(|vhost| vhost.queue(x_death.last_queue()?))
        };
        let Some(target) = target
            .filter(|it| !self.full.contains(&it.queue.id))
            .cloned()
        else {
            self.progress.skipped += 1;
            return;
        };
        let mut bytes = Vec::new();
        message.write(&mut bytes);
        match self
            .groups
            .iter_mut()
            .find(|group| group.target.queue == target.queue)
        {
            Some(group) => group.messages.push((seq, bytes)),
            None => self.groups.push_back(Group {
                target,
                messages: vec![(seq, bytes)],
            }),
        }
    }

    /// Sends as many of the first group as its target has room for beside `ready_count` messages.
    fn send_group(&mut self, ready_count: u32, context: TransferContext) {
        let Group { target, messages } = &self.groups[0];
        let mut room = Room::in_queue(target, ready_count, context.catalog);
        let mut sent = Vec::new();
        let mut unconfirmed = Unconfirmed::default();
        for (seq, stored) in messages {
            let message = Message::read(stored);
            let has_room = room.take(message.body.len());
            let (true, Ok(meta)) = (has_room, message.meta(&message.decoded_properties())) else {
                break;
            };
            let number = unconfirmed.next_confirm_number();
            let published =
                context
                    .outbox
                    .publish(self.address, &message, meta, &[target.queue], number);
            unconfirmed.push(published.partition_count);
            sent.push(*seq);
        }
        if sent.is_empty() {
            return self.end_group(&[], context.outbox);
        }
        self.stage = Stage::Confirming { sent, unconfirmed };
    }

    fn handle_confirmed(&mut self, first: u64, count: u32, is_accepted: bool, outbox: &mut Outbox) {
        let Stage::Confirming { sent, unconfirmed } = &mut self.stage else {
            return;
        };
        unconfirmed.record_partition_confirm(first, count, is_accepted);
        if !unconfirmed.are_all_answered() {
            return;
        }
        let runs = iter::from_fn(|| unconfirmed.pop_confirm());
        let outcomes = runs.flat_map(|run| iter::repeat_n(run.accepted, run.count as usize));
        let accepted = sent
            .iter()
            .zip(outcomes)
            .filter(|&(_, is_accepted)| is_accepted);
        let accepted = accepted.map(|(&seq, _)| seq).collect();
        self.stage = Stage::Verifying { accepted };
        outbox.send_request(
            self.address,
            self.groups[0].target.queue,
            QueueRequest::Describe,
        );
    }

    /// Acks the messages of the first group that its target has, and goes on.
    fn end_group(&mut self, accepted: &[Seq], outbox: &mut Outbox) {
        let group = self.groups.pop_front().expect("a group is under way");
        for &seq in accepted {
            self.ack(seq, outbox);
        }
        if accepted.len() < group.messages.len() {
            self.progress.skipped += (group.messages.len() - accepted.len()) as u64;
            self.full.insert(group.target.queue.id);
        }
        self.go_on(outbox);
    }

    fn ack(&mut self, seq: Seq, outbox: &mut Outbox) {
        let ack = QueueRequest::Settle {
            first: seq,
            count: 1,
            settlement: Settlement::Acked,
        };
        self.ask_source(ack, outbox);
        self.progress.done += 1;
    }

    fn ask_source(&self, request: QueueRequest, outbox: &mut Outbox) {
        outbox.send_request(self.address, self.source.queue, request);
    }
}

/// A message starts afresh in its new queue, or a consumer that gives up by this header would do so
/// at once.
fn without_delivery_count<'a>(mut message: Message<'a>, scratch: &'a mut Vec<u8>) -> Message<'a> {
    let properties = message.decoded_properties();
    if let Some(headers) = properties.headers
        && headers.get(DELIVERY_COUNT).is_some()
    {
        let mut headers = headers.to_table();
        headers.remove(DELIVERY_COUNT);
        properties.encode_with_headers(Some(&headers), scratch);
        message.properties = scratch;
    }
    message
}
