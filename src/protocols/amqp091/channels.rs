//! The channels of one connection. Frames for a busy channel wait here, so that it holds up no other.

use std::mem;

use super::channel::Channel;
use super::channel_context::ChannelContext;
use super::codec::{Frame, FrameKind, Method, MethodId, ReplyCode};
use super::departure::{Departure, DepartureStep};
use super::method_error::{MethodError, parse_method, take_frame};
use crate::base::{ChannelId, LastKeyMap, SteadyTime};
use crate::client::{ChannelReport, ConnectionStatus};

#[derive(Debug, Default)]
pub(crate) struct Channels {
    open: LastKeyMap<u16, Box<ChannelSlot>>,
    opening_count: u32,
    /// The channels that something has happened to since the last flush.
    dirty: Vec<u16>,
    /// The channels that have consumers to refill.
    awaiting_window_update: Vec<u16>,
    deferred_bytes: usize,
    /// Whether held frames wait for the client to read the replies that it already has.
    is_stalled: bool,
    check_at: Option<SteadyTime>,
}

#[derive(Debug)]
struct ChannelSlot {
    channel: Channel,
    /// Whole frames that came while the channel was busy.
    deferred_frames: Vec<u8>,
    /// Set once the client has closed the channel or its connection, or has gone.
    departure: Option<Departure>,
    is_dirty: bool,
    needs_window_update: bool,
}

impl Channels {
    pub(crate) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub(crate) fn deferred_bytes(&self) -> usize {
        self.deferred_bytes
    }

    pub(crate) fn is_stalled(&self) -> bool {
        self.is_stalled
    }

    pub(crate) fn await_confirms(&self) -> bool {
        self.open
            .values()
            .any(|slot| slot.channel.awaits_confirms())
    }

    pub(crate) fn next_timeout(&self) -> Option<SteadyTime> {
        self.check_at
    }

    /// Handles a frame, and those that follow it in `input` if they complete a message.
    #[inline]
    pub(crate) fn handle_frame(
        &mut self,
        frame: Frame,
        input: &mut &[u8],
        cx: &mut ChannelContext,
    ) -> Result<(), MethodError> {
        let Some(slot) = self.open.get_mut(&frame.channel) else {
            return self.open(frame, cx);
        };
        if slot.channel.is_busy() || !slot.deferred_frames.is_empty() {
            let before = slot.deferred_frames.len();
            frame.write(&mut slot.deferred_frames);
            self.deferred_bytes += slot.deferred_frames.len() - before;
            if frame.kind == FrameKind::Method
                && MethodId::peek(frame.payload) == Some(MethodId::CHANNEL_CLOSE)
            {
                slot.start_departure(&mut self.dirty, cx);
            }
            return Ok(());
        }
        if slot.channel.is_closed() {
            self.remove(frame.channel, cx);
            return self.open(frame, cx);
        }
        slot.mark_dirty(&mut self.dirty)
            .handle_frame(frame, input, cx)
    }

    /// The channel that an event is for, unless it has gone since.
    #[inline]
    pub(crate) fn find(&mut self, id: ChannelId) -> Option<&mut Channel> {
        self.open
            .get_mut(&id.number)
            .filter(|slot| slot.channel.id() == id)
            .map(|slot| slot.mark_dirty(&mut self.dirty))
    }

    pub(crate) fn all(&mut self) -> impl Iterator<Item = &mut Channel> {
        self.open
            .values_mut()
            .map(|slot| slot.mark_dirty(&mut self.dirty))
    }

    pub(crate) fn handle_timeout(&mut self, cx: &mut ChannelContext) -> Result<(), MethodError> {
        if self
            .check_at
            .take_if(|check_at| *check_at <= cx.now)
            .is_some()
        {
            self.all()
                .try_for_each(|channel| channel.handle_timeout(cx))?;
            for number in self.open.keys().copied().collect::<Vec<_>>() {
                self.advance_departure(number, cx)?;
            }
        }
        Ok(())
    }

    /// Has the next flush look at every channel.
    pub(crate) fn mark_all_dirty(&mut self) {
        self.all().for_each(drop);
    }

    /// Pauses every consumer, and limits the time that each channel may wait.
    pub(crate) fn start_departures(&mut self, cx: &mut ChannelContext) {
        for slot in self.open.values_mut() {
            slot.start_departure(&mut self.dirty, cx);
        }
    }

    /// Closes the channels that have nothing more to do, without a word to the client. Call it only
    /// when no more frames will come.
    pub(crate) fn close_finished(&mut self, cx: &mut ChannelContext) {
        for slot in self
            .open
            .values_mut()
            .filter(|slot| slot.deferred_frames.is_empty())
        {
            if !slot.channel.is_busy() && !slot.channel.awaits_lease() {
                slot.mark_dirty(&mut self.dirty).close(false, cx);
            } else if cx.connection.has_hung_up {
                // No ack can come, and nobody waits for an answer.
                let channel = slot.mark_dirty(&mut self.dirty);
                channel.stop_reading(cx);
                channel.release_deliveries(cx);
                if !channel.is_busy() && !channel.awaits_lease() {
                    channel.close(false, cx);
                }
            }
        }
    }

    /// Closes every channel at once, and waits for nothing.
    pub(crate) fn abort(&mut self, cx: &mut ChannelContext) {
        self.all().for_each(|channel| channel.close(false, cx));
        for number in self.open.keys().copied().collect::<Vec<_>>() {
            self.remove(number, cx);
        }
    }

    /// Lets the channels that were touched go on with their held frames, and finish their batch.
    pub(crate) fn flush(&mut self, cx: &mut ChannelContext) -> Result<(), MethodError> {
        if !cx.out.is_backed_up() && mem::take(&mut self.is_stalled) {
            self.mark_all_dirty();
        }
        while let Some(number) = self.dirty.pop() {
            if let Some(slot) = self.open.get_mut(&number)
                && slot.channel.awaits_lease()
                && cx.is_lease_wait_over()
            {
                slot.channel.end_lease_wait(cx)?;
            }
            self.replay(number, cx)?;
            let Some(slot) = self.open.get_mut(&number) else {
                continue;
            };
            slot.is_dirty = false;
            if slot.channel.is_closed() {
                self.remove(number, cx);
                continue;
            }
            slot.channel.flush(cx);
            let timeouts = [
                self.check_at,
                slot.channel.next_timeout(),
                slot.departure
                    .and_then(|departure| departure.next_timeout()),
                cx.connection
                    .lease_deadline
                    .filter(|_| slot.channel.awaits_lease()),
            ];
            self.check_at = timeouts.into_iter().flatten().min();
            if slot.channel.needs_window_update()
                && !mem::replace(&mut slot.needs_window_update, true)
            {
                self.awaiting_window_update.push(number);
            }
        }
        Ok(())
    }

    pub(crate) fn refill(&mut self, cx: &mut ChannelContext) {
        for number in self.awaiting_window_update.drain(..) {
            if let Some(slot) = self.open.get_mut(&number) {
                slot.needs_window_update = false;
                slot.channel.update_windows(cx);
            }
        }
    }

    /// `staged_bytes` is the connection's running total.
    pub(crate) fn check_invariants(&self, staged_bytes: usize) {
        let held: usize = self
            .open
            .values()
            .map(|slot| slot.deferred_frames.len())
            .sum();
        assert_eq!(
            self.deferred_bytes, held,
            "the deferred frames are miscounted"
        );
        let staged: usize = self
            .open
            .values()
            .map(|slot| slot.channel.staged_bytes())
            .sum();
        assert_eq!(
            staged_bytes, staged,
            "half-received messages and transactions are miscounted"
        );
    }

    pub(crate) fn report(&self, connection: ConnectionStatus) -> Vec<ChannelReport> {
        let mut reports: Vec<_> = self
            .open
            .values()
            .filter_map(|slot| slot.channel.report(connection))
            .collect();
        reports.sort_by_key(|report| report.number);
        reports
    }

    fn advance_departure(
        &mut self,
        number: u16,
        cx: &mut ChannelContext,
    ) -> Result<(), MethodError> {
        let Some(slot) = self.open.get_mut(&number) else {
            return Ok(());
        };
        let Some(departure) = &mut slot.departure else {
            return Ok(());
        };
        match departure.take_due_step(cx.now) {
            Some(DepartureStep::Release) => {
                let id = slot.channel.id();
                slot.channel.withdraw_change(cx);
                slot.channel.stop_reading(cx);
                // The acks that waited behind a read must reach their queues before the release.
                self.replay(number, cx)?;
                if let Some(channel) = self.find(id) {
                    channel.release_deliveries(cx);
                }
                Ok(())
            }
            Some(DepartureStep::Abandon) => slot.channel.abandon_call(cx),
            None => Ok(()),
        }
    }

    fn replay(&mut self, number: u16, cx: &mut ChannelContext) -> Result<(), MethodError> {
        let is_free = |slot: &ChannelSlot| !slot.channel.is_busy();
        let Some(slot) = self
            .open
            .get_mut(&number)
            .filter(|slot| is_free(slot) && !slot.deferred_frames.is_empty())
        else {
            return Ok(());
        };
        if cx.out.is_backed_up() && !slot.channel.is_closed() {
            self.is_stalled = true;
            return Ok(());
        }
        if let Some(departure) = &mut slot.departure {
            departure.note_progress(cx.now);
        }
        let mut held = mem::take(&mut slot.deferred_frames);
        let mut rest = &held[..];
        while self.open.get(&number).is_none_or(|slot| is_free(slot))
            && let Some(frame) = take_frame(&mut rest, 0)?
        {
            self.handle_frame(frame, &mut rest, cx)?;
        }
        let used = held.len() - rest.len();
        self.deferred_bytes -= used;
        if let Some(slot) = self.open.get_mut(&number).filter(|_| used < held.len()) {
            held.drain(..used);
            slot.deferred_frames = held;
        }
        Ok(())
    }

    #[cold]
    fn open(&mut self, frame: Frame, cx: &mut ChannelContext) -> Result<(), MethodError> {
        let (number, channel_max) = (frame.channel, cx.connection.login.tuning.channel_max);
        let not_allowed =
            |method, text: String| MethodError::new(ReplyCode::NotAllowed, method, text);
        if number > channel_max {
            return Err(not_allowed(
                MethodId::NONE,
                format!("channel {number} is over the channel_max of {channel_max}"),
            ));
        }
        let not_open = format!("expected 'channel.open' on channel {number}");
        match (frame.kind == FrameKind::Method)
            .then(|| parse_method(frame.payload))
            .transpose()?
        {
            Some(Method::ChannelOpen) => {}
            // Both sides closed the channel at once.
            Some(Method::ChannelCloseOk) => return Ok(()),
            Some(method) => {
                return Err(MethodError::new(
                    ReplyCode::ChannelError,
                    method.id(),
                    not_open,
                ));
            }
            None => {
                return Err(MethodError::new(
                    ReplyCode::UnexpectedFrame,
                    MethodId::NONE,
                    not_open,
                ));
            }
        }
        let name = &cx.connection.login.user;
        let of_user = cx
            .catalog
            .user(name)
            .and_then(|user| user.channels.take(user.max_channels));
        let of_node = cx.server.channels.take(cx.server.amqp.channel_max_per_node);
        let full = |whose| {
            not_allowed(
                MethodId::CHANNEL_OPEN,
                format!("the channel limit of {whose} is reached"),
            )
        };
        let slots = [
            of_user.ok_or_else(|| full(format!("user '{name}'")))?,
            of_node.ok_or_else(|| full("the node".into()))?,
        ];

        self.opening_count = self.opening_count.wrapping_add(1);
        let channel = Channel::new(
            ChannelId {
                number,
                opening: self.opening_count,
            },
            slots,
        );
        self.open.insert(
            number,
            ChannelSlot {
                channel,
                deferred_frames: Vec::new(),
                departure: cx.connection.has_hung_up.then(|| Departure::new(cx.now)),
                is_dirty: false,
                needs_window_update: false,
            }
            .into(),
        );
        cx.server.churn.channels_opened.add(1);
        cx.out.method(number, Method::ChannelOpenOk);
        Ok(())
    }

    fn remove(&mut self, number: u16, cx: &mut ChannelContext) {
        if let Some(mut slot) = self.open.remove(&number) {
            slot.channel.flush(cx);
            cx.server.churn.channels_closed.add(1);
        }
    }
}

impl ChannelSlot {
    fn start_departure(&mut self, dirty: &mut Vec<u16>, cx: &mut ChannelContext) {
        if self.departure.is_none() {
            self.departure = Some(Departure::new(cx.now));
            self.mark_dirty(dirty).pause_consumers(cx);
        }
    }

    #[inline]
    fn mark_dirty(&mut self, dirty: &mut Vec<u16>) -> &mut Channel {
        if !mem::replace(&mut self.is_dirty, true) {
            dirty.push(self.channel.id().number);
        }
        &mut self.channel
    }
}
