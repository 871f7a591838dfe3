//! Decides what a link sends next. A message is cut into chunks, so the longest that anything
//! urgent waits is the time that one chunk takes. It never reorders the messages of one lane.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use bytes::Buf;
use foldhash::HashMap;

use super::Priority;
use super::byte_chain::{ByteChain, ChainReader};
use super::frame::{FrameBuffer, FrameKind, HEADER_BYTES, Lane};

pub(crate) const CHUNK_BYTES: usize = 32 << 10;
/// Urgent lanes give way for one turn after this much, so that a flood of them starves nothing.
const MAX_URGENT_STREAK_BYTES: usize = 8 * CHUNK_BYTES;
/// What a waiting message costs besides its bytes.
const MESSAGE_OVERHEAD_BYTES: usize = 64;

/// The receiver allocates a whole message's buffer when its first chunk arrives, so only so many
/// bulk messages of several chunks are under way at once. Large ones have a limit of their own, so
/// that they never keep out the others.
const MAX_MEDIUM_MESSAGES: usize = 32;
const MAX_LARGE_MESSAGES: usize = 4;
const LARGE_MESSAGE_BYTES: usize = 1 << 20;

/// The urgency of a lane, which depends on the length of its first message. The lanes of one class
/// take turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Class {
    /// Control batches, metadata messages and calls that fit in a chunk. They go first.
    Urgent,
    /// The same kinds of message when they are longer, and tunnels. Urgent messages may wait behind
    /// these in their lanes, so together they get half of what is left, however many queues are
    /// busy.
    Preferred,
    Bulk,
}

impl Class {
    fn of(lane: Lane, message_bytes: usize) -> Self {
        match lane {
            Lane::Queue(_, Priority::Bulk) => Self::Bulk,
            Lane::RelayTo(_) | Lane::RelayFrom(_) => Self::Preferred,
            _ if message_bytes > CHUNK_BYTES => Self::Preferred,
            _ => Self::Urgent,
        }
    }
}

#[derive(Default)]
struct LaneQueue {
    /// Never empty.
    messages: VecDeque<QueuedMessage>,
    queued_bytes: usize,
}

struct QueuedMessage {
    total_bytes: usize,
    unsent: ChainReader,
}

/// Admits a limited number of lanes at a time, in the order in which they asked.
struct Admission {
    free: usize,
    waiting: VecDeque<Lane>,
}

impl Admission {
    fn new(free: usize) -> Self {
        Self {
            free,
            waiting: VecDeque::new(),
        }
    }
}

/// Each lane that has messages is in exactly one of the three classes' lists, or waits for
/// admission.
pub(crate) struct Scheduler {
    lanes: HashMap<Lane, LaneQueue>,
    urgent: VecDeque<Lane>,
    preferred: VecDeque<Lane>,
    bulk: VecDeque<Lane>,
    medium: Admission,
    large: Admission,
    urgent_streak_bytes: usize,
    /// Makes the preferred and the bulk class alternate.
    is_bulk_next: bool,
    queued_bytes: usize,
}

impl Scheduler {
    pub(crate) fn new() -> Self {
        Self {
            lanes: HashMap::default(),
            urgent: VecDeque::new(),
            preferred: VecDeque::new(),
            bulk: VecDeque::new(),
            medium: Admission::new(MAX_MEDIUM_MESSAGES),
            large: Admission::new(MAX_LARGE_MESSAGES),
            urgent_streak_bytes: 0,
            is_bulk_next: false,
            queued_bytes: 0,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.lanes.is_empty()
    }

    /// The memory that waiting messages take.
    pub(crate) fn queued_bytes(&self) -> usize {
        self.queued_bytes
    }

    pub(crate) fn queued_bytes_in(&self, lane: Lane) -> usize {
        self.lanes.get(&lane).map_or(0, |queue| queue.queued_bytes)
    }

    pub(crate) fn push(&mut self, lane: Lane, message: ByteChain) {
        let message_bytes = message.len();
        let cost = message_bytes + MESSAGE_OVERHEAD_BYTES;
        self.queued_bytes += cost;
        let entry = self.lanes.entry(lane);
        let was_idle = matches!(entry, Entry::Vacant(_));
        let queue = entry.or_default();
        queue.messages.push_back(QueuedMessage {
            total_bytes: message_bytes,
            unsent: message.into_reader(),
        });
        queue.queued_bytes += cost;
        if was_idle {
            self.schedule(lane, message_bytes);
        }
    }

    /// Moves frames to `out` until it holds `target_bytes`, or nothing waits.
    pub(crate) fn fill(&mut self, out: &mut FrameBuffer, target_bytes: usize) {
        while out.len() < target_bytes {
            let Some(class) = self.choose_class() else {
                debug_assert!(self.lanes.is_empty());
                return;
            };
            let len_before = out.len();
            self.take_turn(class, out);
            if class == Class::Urgent {
                self.urgent_streak_bytes += out.len() - len_before;
            } else {
                self.urgent_streak_bytes = 0;
                self.is_bulk_next = class == Class::Preferred;
            }
        }
    }

    fn choose_class(&mut self) -> Option<Class> {
        let has_preferred = !self.preferred.is_empty();
        let has_bulk = !self.bulk.is_empty();
        let non_urgent = if has_bulk && (self.is_bulk_next || !has_preferred) {
            Some(Class::Bulk)
        } else if has_preferred {
            Some(Class::Preferred)
        } else {
            None
        };
        // A streak counts only while it keeps another lane waiting.
        if non_urgent.is_none() {
            self.urgent_streak_bytes = 0;
        }
        if !self.urgent.is_empty() && self.urgent_streak_bytes < MAX_URGENT_STREAK_BYTES {
            return Some(Class::Urgent);
        }
        non_urgent
    }

    /// Sends about a chunk's worth from the first lane of `class`: a part of one message, or
    /// several short ones.
    fn take_turn(&mut self, class: Class, out: &mut FrameBuffer) {
        let lane = self
            .ready_lanes(class)
            .pop_front()
            .expect("the class has a lane");
        let mut budget = CHUNK_BYTES;
        loop {
            let queue = self.lanes.get_mut(&lane).expect("the lane has messages");
            let message = &mut queue.messages[0];
            let message_bytes = message.total_bytes;
            let chunk_bytes = CHUNK_BYTES.min(message.unsent.remaining());
            budget = budget.saturating_sub(HEADER_BYTES + chunk_bytes);
            let kind = FrameKind::Chunk {
                lane,
                message_bytes,
            };
            out.push_from(kind, &mut message.unsent, chunk_bytes);
            if message.unsent.has_remaining() {
                self.ready_lanes(class).push_back(lane);
                return;
            }

            let cost = message_bytes + MESSAGE_OVERHEAD_BYTES;
            queue.messages.pop_front();
            queue.queued_bytes -= cost;
            let next_bytes = queue.messages.front().map(|next| next.total_bytes);
            self.queued_bytes -= cost;
            self.release(lane, message_bytes);
            match next_bytes {
                // One that fits in the budget fits in a chunk, and so needs no admission.
                Some(bytes) if bytes < budget && Class::of(lane, bytes) == class => {}
                Some(bytes) => return self.schedule(lane, bytes),
                None => {
                    self.lanes.remove(&lane);
                    return;
                }
            }
        }
    }

    /// Makes a lane ready whose first message has not been started, or has it wait for admission.
    fn schedule(&mut self, lane: Lane, message_bytes: usize) {
        if let Some(admission) = self.admission(lane, message_bytes) {
            if admission.free == 0 {
                admission.waiting.push_back(lane);
                return;
            }
            admission.free -= 1;
        }
        self.ready_lanes(Class::of(lane, message_bytes))
            .push_back(lane);
    }

    /// Gives the admission of a message that has been sent to the next lane that waits for one.
    fn release(&mut self, lane: Lane, message_bytes: usize) {
        let Some(admission) = self.admission(lane, message_bytes) else {
            return;
        };
        match admission.waiting.pop_front() {
            Some(next) => self.bulk.push_back(next),
            None => admission.free += 1,
        }
    }

    /// The limit that applies to such a message, if any.
    fn admission(&mut self, lane: Lane, message_bytes: usize) -> Option<&mut Admission> {
        if Class::of(lane, message_bytes) != Class::Bulk || message_bytes <= CHUNK_BYTES {
            None
        } else if message_bytes <= LARGE_MESSAGE_BYTES {
            Some(&mut self.medium)
        } else {
            Some(&mut self.large)
        }
    }

    fn ready_lanes(&mut self, class: Class) -> &mut VecDeque<Lane> {
        match class {
            Class::Urgent => &mut self.urgent,
            Class::Preferred => &mut self.preferred,
            Class::Bulk => &mut self.bulk,
        }
    }
}
