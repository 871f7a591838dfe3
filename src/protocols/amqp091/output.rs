//! The frames that wait for the socket. An idle connection holds no buffer.
//!
//! A small message is framed at once. A large one stays shared with its other consumers, and is
//! framed a chunk at a time as the socket takes it.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;

use smallvec::SmallVec;

use super::codec::{
    ContentHeader, DeliverFields, FRAME_OVERHEAD_BYTES, Frame, FrameKind, Method, write_content,
    write_content_header, write_deliver, write_heartbeat,
};
use crate::base::{QueueRef, SteadyTime};
use crate::message::{Message, Payload, SharedMessage};

/// A client that leaves this much of its replies, confirms and returns unread is no longer read.
const MAX_REPLY_BYTES: usize = 1 << 20;
/// The most that is reserved for a new buffer in advance.
const MAX_FIRST_ALLOCATION_BYTES: usize = 1 << 20;
/// A chunk of a large body ends with the frame that takes it past this.
const CHUNK_BYTES: usize = 192 << 10;

/// Two things bound its size. Deliveries are bounded by their consumers' windows. Everything else
/// counts as a reply, and replies are bounded by not reading a client whose output is
/// [backed up](Self::is_backed_up).
///
/// Write [`pending`](Self::pending) and call [`advance`](Self::advance) until nothing is pending.
#[derive(Debug, Default)]
pub(crate) struct Output {
    /// What is to be written before `tail`, in order.
    large: VecDeque<LargeDelivery>,
    /// How many bytes of `large` count as replies.
    large_reply_bytes: usize,
    /// Where new frames go.
    tail: Frames,
    /// How much to reserve for the next burst, going by the last few. It saves the copies that
    /// growing a buffer would take.
    expected_bytes: usize,
}

/// A buffer of whole frames.
#[derive(Debug, Default)]
struct Frames {
    bytes: Vec<u8>,
    written: usize,
    /// How many of `bytes` are deliveries. Consumers' windows bound those.
    delivery_bytes: usize,
    /// Where the no-ack deliveries lie. Their queues have no copy, so they are requeued from here
    /// if they are never written.
    no_ack_runs: SmallVec<[NoAckRun; 1]>,
}

/// Consecutive no-ack deliveries from one queue.
#[derive(Debug)]
struct NoAckRun {
    queue: QueueRef,
    bytes: Range<usize>,
}

/// A large message, with all the frames that were queued between the previous one and it.
#[derive(Debug)]
struct LargeDelivery {
    /// At first all that comes before the body, and then one chunk of the body after another.
    frames: Frames,
    message: SharedMessage,
    /// The offset in `message` of the first byte of the body that has not been framed.
    unframed_from: usize,
    recipient: Recipient,
    /// Its part of [`Output::large_reply_bytes`].
    reply_bytes: usize,
}

/// What limits how much of a kind of message the output holds.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Bound {
    /// Its consumer's window.
    Window,
    /// The limit on replies. No window bounds the answers to gets.
    Replies,
}

/// How a message from a queue is to be sent.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Recipient {
    pub(crate) channel: u16,
    pub(crate) frame_max: u32,
    /// The queue that it came from, if that expects no ack and so has no copy left.
    pub(crate) no_ack_queue: Option<QueueRef>,
}

impl Output {
    /// The next bytes to write. It is empty only if nothing at all is left.
    pub(crate) fn pending(&self) -> &[u8] {
        match self.large.front() {
            Some(delivery) => delivery.frames.unwritten(),
            None => self.tail.unwritten(),
        }
    }

    pub(crate) fn unsent_bytes(&self) -> usize {
        let mut bytes = self.tail.unwritten().len();
        for delivery in &self.large {
            bytes += delivery.frames.unwritten().len() + delivery.unframed().len();
        }
        bytes
    }

    pub(crate) fn is_backed_up(&self) -> bool {
        self.large_reply_bytes + self.tail.reply_bytes() > MAX_REPLY_BYTES
    }

    /// Counts up to `bytes` of deliveries as replies, because their consumer has ended and its
    /// window no longer bounds them. Otherwise a client could fill the output by starting one
    /// consumer after another.
    pub(crate) fn count_as_replies(&mut self, bytes: usize) {
        self.tail.delivery_bytes = self.tail.delivery_bytes.saturating_sub(bytes);
    }

    pub(crate) fn has_large_messages(&self) -> bool {
        !self.large.is_empty()
    }

    /// Whether other consumers wait for memory that the messages here take.
    pub(crate) fn blocks_other_consumers(&self, now: SteadyTime) -> bool {
        self.large
            .iter()
            .any(|delivery| delivery.message.blocks_other_consumers(now))
    }

    /// Drops the first `written` bytes of [`pending`](Self::pending).
    pub(crate) fn advance(&mut self, written: usize) {
        if self.has_large_messages() {
            self.advance_large(written);
            return;
        }
        self.tail.written += written;
        if self.tail.unwritten().is_empty() {
            // The estimate rises at once to twice this burst, and falls by a quarter at a time.
            self.expected_bytes = (2 * self.tail.written)
                .max(self.expected_bytes / 4 * 3)
                .min(MAX_FIRST_ALLOCATION_BYTES);
            self.tail = Frames::default();
        }
    }

    pub(crate) fn raw(&mut self, bytes: &[u8]) {
        self.buffer().extend_from_slice(bytes);
    }

    pub(crate) fn heartbeat(&mut self) {
        write_heartbeat(self.buffer());
    }

    pub(crate) fn method(&mut self, channel: u16, method: Method) {
        method.write(channel, self.buffer());
    }

    /// Appends a method and a copy of its message.
    #[inline(always)]
    pub(crate) fn message(
        &mut self,
        channel: u16,
        method: Method,
        message: &Message,
        frame_max: u32,
    ) {
        let bytes = self.buffer();
        method.write(channel, bytes);
        write_content(channel, message.properties, message.body, frame_max, bytes);
    }

    /// Appends a `basic.deliver`. `message` is the decoded form of `payload`.
    #[inline(always)]
    pub(crate) fn deliver(
        &mut self,
        recipient: Recipient,
        fields: DeliverFields,
        message: &Message,
        payload: Payload,
    ) {
        let start = self.tail.bytes.len();
        write_deliver(recipient.channel, fields, message, self.buffer());
        self.delivery_content(recipient, Bound::Window, start, message, payload);
    }

    /// Appends a `basic.get-ok`. `message` is the decoded form of `payload`.
    pub(crate) fn get_ok(
        &mut self,
        recipient: Recipient,
        method: Method,
        message: &Message,
        payload: Payload,
    ) {
        let start = self.tail.bytes.len();
        self.method(recipient.channel, method);
        self.delivery_content(recipient, Bound::Replies, start, message, payload);
    }

    /// Appends the content of a message from a queue, whose method begins at `start`.
    #[inline(always)]
    fn delivery_content(
        &mut self,
        recipient: Recipient,
        bound: Bound,
        start: usize,
        message: &Message,
        payload: Payload,
    ) {
        let bytes = &mut self.tail.bytes;
        if let Some(shared) = payload.shared {
            self.large_delivery(recipient, shared, bound);
            return;
        }
        write_content(
            recipient.channel,
            message.properties,
            message.body,
            recipient.frame_max,
            bytes,
        );
        let end = bytes.len();
        if bound == Bound::Window {
            self.tail.delivery_bytes += end - start;
        }
        if let Some(queue) = recipient.no_ack_queue {
            match self.tail.no_ack_runs.last_mut() {
                Some(run) if run.queue == queue && run.bytes.end == start => run.bytes.end = end,
                _ => self.tail.no_ack_runs.push(NoAckRun {
                    queue,
                    bytes: start..end,
                }),
            }
        }
    }

    /// Empties the output, because nobody will read it. `requeue` is called with each no-ack
    /// message that the socket has not taken in full.
    pub(crate) fn discard(&mut self, mut requeue: impl FnMut(QueueRef, &Message)) {
        let Self { large, tail, .. } = mem::take(self);
        for delivery in large {
            delivery.frames.requeue_unwritten(&mut requeue);
            if let Some(queue) = delivery.recipient.no_ack_queue {
                requeue(queue, &Message::read(delivery.message.bytes()));
            }
        }
        tail.requeue_unwritten(&mut requeue);
    }

    /// Appends the content of a large message, whose method is the last frame so far.
    #[inline(never)]
    fn large_delivery(&mut self, recipient: Recipient, shared: &SharedMessage, bound: Bound) {
        let message = Message::read(shared.bytes());
        let body_bytes = message.body.len();
        let mut frames = mem::take(&mut self.tail);
        let mut reply_bytes = frames.reply_bytes();
        if bound == Bound::Replies {
            reply_bytes += body_bytes;
        }
        write_content_header(
            recipient.channel,
            message.properties,
            body_bytes as u64,
            &mut frames.bytes,
        );
        let mut delivery = LargeDelivery {
            frames,
            message: shared.clone(),
            unframed_from: shared.bytes().len() - body_bytes,
            recipient,
            reply_bytes,
        };
        // Only the delivery at the front has a chunk framed, so that the others cost no copy.
        if self.large.is_empty() {
            delivery.frame_chunk();
        }
        self.large_reply_bytes += reply_bytes;
        self.large.push_back(delivery);
    }

    fn advance_large(&mut self, written: usize) {
        let Some(delivery) = self.large.front_mut() else {
            return;
        };
        delivery.frames.written += written;
        if !delivery.frames.unwritten().is_empty() {
            return;
        }
        if delivery.unframed().is_empty() {
            self.large_reply_bytes -= delivery.reply_bytes;
            self.large.pop_front();
        } else {
            delivery.frames.clear();
        }
        match self.large.front_mut() {
            Some(next) => next.frame_chunk(),
            None => self.large.shrink_to_fit(),
        }
    }

    #[inline(always)]
    fn buffer(&mut self) -> &mut Vec<u8> {
        if self.tail.bytes.capacity() == 0 && self.large.is_empty() {
            self.tail.bytes.reserve(self.expected_bytes);
        }
        &mut self.tail.bytes
    }
}

impl LargeDelivery {
    fn unframed(&self) -> &[u8] {
        &self.message.bytes()[self.unframed_from..]
    }

    fn frame_chunk(&mut self) {
        let frame_max = match self.recipient.frame_max {
            0 => CHUNK_BYTES,
            agreed => CHUNK_BYTES.min(agreed as usize),
        };
        let payload_max = frame_max - FRAME_OVERHEAD_BYTES;
        let unframed = &self.message.bytes()[self.unframed_from..];
        let frame_count = CHUNK_BYTES.min(unframed.len()).div_ceil(payload_max);
        let chunk = &unframed[..unframed.len().min(frame_count * payload_max)];
        let out = &mut self.frames.bytes;
        out.reserve_exact(chunk.len() + frame_count * FRAME_OVERHEAD_BYTES);
        for payload in chunk.chunks(payload_max) {
            let frame = Frame {
                kind: FrameKind::Body,
                channel: self.recipient.channel,
                payload,
            };
            frame.write(out);
        }
        self.unframed_from += chunk.len();
    }
}

impl Frames {
    fn unwritten(&self) -> &[u8] {
        &self.bytes[self.written..]
    }

    fn reply_bytes(&self) -> usize {
        self.bytes.len() - self.delivery_bytes
    }

    fn clear(&mut self) {
        self.bytes.clear();
        self.written = 0;
        self.delivery_bytes = 0;
        self.no_ack_runs.clear();
    }

    /// Calls `requeue` with each no-ack message that is not written in full. The messages are
    /// parsed back from their frames, so that delivering them costs no second copy.
    fn requeue_unwritten(&self, requeue: &mut impl FnMut(QueueRef, &Message)) {
        let mut body = Vec::new();
        for run in &self.no_ack_runs {
            let mut rest = &self.bytes[run.bytes.clone()];
            while let Some(message) = take_message(&mut rest, &mut body) {
                let message_end = run.bytes.end - rest.len();
                if message_end > self.written {
                    requeue(run.queue, &message);
                }
            }
        }
    }
}

/// Takes the frames of one delivery off `frames`. Its body is put together in `body`.
fn take_message<'a: 'b, 'b>(frames: &mut &'a [u8], body: &'b mut Vec<u8>) -> Option<Message<'b>> {
    let (exchange, routing_key) = match Method::parse(take_payload(frames)?).ok()? {
        Method::BasicDeliver {
            exchange,
            routing_key,
            ..
        }
        | Method::BasicGetOk {
            exchange,
            routing_key,
            ..
        } => (exchange, routing_key),
        _ => return None,
    };
    let header = ContentHeader::parse(take_payload(frames)?).ok()?;
    body.clear();
    while (body.len() as u64) < header.body_bytes {
        body.extend_from_slice(take_payload(frames)?);
    }
    Some(Message {
        exchange,
        routing_key,
        properties: header.properties,
        body,
        ..Message::default()
    })
}

fn take_payload<'a>(frames: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (frame, used) = Frame::parse(frames, 0).ok()??;
    *frames = &frames[used..];
    Some(frame.payload)
}
