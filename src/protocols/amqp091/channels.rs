//! The channels of one connection. Frames for a busy channel wait here, so that it holds up no
//! other channel.

use std::mem;

use super::channel::{Channel, CloseReply};
use super::channel_context::ChannelContext;
use super::codec::{Frame, FrameKind, Method, MethodId, ReplyCode};
use super::departure::{Departure, DepartureStep};
use super::method_error::{MethodError, parse_method, take_frame};
use crate::base::{ChannelId, LastKeyMap, SteadyTime};
use crate::client::{ChannelReport, ClientChannel, ConnectionStatus};

/// A channel is marked dirty whenever it is handed out or given a frame. [`flush`](Self::flush)
/// must end each batch, and visits only the dirty channels, so idle ones cost nothing.
#[derive(Debug, Default)]
pub(super) struct Channels {
    /// By channel number.
    open: LastKeyMap<u16, Box<ChannelSlot>>,
    /// How many channels have been opened. It tells two channels with the same number apart.
    opening_count: u32,
    dirty: Vec<u16>,
    /// The channels that have consumers whose windows should be refilled.
    awaiting_window_update: Vec<u16>,
    /// The channels that still had sliced work at the end of the last flush.
    with_sliced_work: Vec<u16>,
    /// The sum of the channels' deferred frames.
    deferred_bytes: usize,
    /// Whether deferred frames wait for the client to read the replies that it already has.
    is_stalled: bool,
    /// No channel has a timeout before this.
    check_at: Option<SteadyTime>,
}

#[derive(Debug)]
struct ChannelSlot {
    channel: Channel,
    /// Whole frames that came while the channel was busy.
    deferred_frames: Vec<u8>,
    /// Set once the client has closed the channel or its connection, or has gone.
    departure: Option<Departure>,
    /// Whether it is in the list `dirty`.
    is_dirty: bool,
    /// Whether it is in the list `awaiting_window_update`.
    awaits_window_update: bool,
}

impl Channels {
    pub(super) fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub(super) fn deferred_bytes(&self) -> usize {
        self.deferred_bytes
    }

    pub(super) fn is_stalled(&self) -> bool {
        self.is_stalled
    }

    /// Whether the next turn must flush again, even without input.
    #[inline]
    pub(super) fn has_sliced_work(&self) -> bool {
        !self.with_sliced_work.is_empty()
    }

    pub(super) fn any_awaits_confirms(&self) -> bool {
        self.open
            .values()
            .any(|slot| slot.channel.awaits_confirms())
    }

    pub(super) fn next_timeout(&self) -> Option<SteadyTime> {
        self.check_at
    }

    /// Handles a frame, and those that follow it in `input` if they complete a message.
    #[inline]
    pub(super) fn handle_frame<'a>(
        &mut self,
        frame: Frame<'a>,
        input: &mut &'a [u8],
        context: &mut ChannelContext,
    ) -> Result<(), MethodError> {
        let Some(slot) = self.open.get_mut(&frame.channel) else {
            return self.open_channel(frame, context);
        };
        if slot.channel.is_busy() || !slot.deferred_frames.is_empty() {
            let bytes_before = slot.deferred_frames.len();
            frame.write(&mut slot.deferred_frames);
            self.deferred_bytes += slot.deferred_frames.len() - bytes_before;
            let is_close = frame.kind == FrameKind::Method
                && MethodId::peek(frame.payload) == Some(MethodId::CHANNEL_CLOSE);
            if is_close {
                slot.start_departure(&mut self.dirty, context);
            }
            return Ok(());
        }
        // The client may use the number again before a flush has removed the old channel.
        if slot.channel.is_closed() {
            self.remove(frame.channel, context);
            return self.open_channel(frame, context);
        }
        slot.mark_dirty(&mut self.dirty)
            .handle_frame(frame, input, context)
    }

    /// The channel that an event is for, unless it has gone since. It is marked dirty.
    #[inline]
    pub(super) fn get_mut(&mut self, id: ChannelId) -> Option<&mut Channel> {
        self.open
            .get_mut(&id.number)
            .filter(|slot| slot.channel.id() == id)
            .map(|slot| slot.mark_dirty(&mut self.dirty))
    }

    /// Each channel that it yields is marked dirty.
    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Channel> {
        self.open
            .values_mut()
            .map(|slot| slot.mark_dirty(&mut self.dirty))
    }

    /// Has the next flush look at every channel.
    pub(super) fn mark_all_dirty(&mut self) {
        for slot in self.open.values_mut() {
            slot.mark_dirty(&mut self.dirty);
        }
    }

    /// The flush that follows works out the next timeout.
    pub(super) fn handle_timeout(
        &mut self,
        context: &mut ChannelContext,
    ) -> Result<(), MethodError> {
        if self
            .check_at
            .is_none_or(|check_at| context.client.now < check_at)
        {
            return Ok(());
        }
        self.check_at = None;
        for channel in self.iter_mut() {
            channel.handle_timeout(context)?;
        }
        for number in self.numbers() {
            self.advance_departure(number, context)?;
        }
        Ok(())
    }

    /// Pauses every consumer, and limits the time that each channel may wait.
    pub(super) fn start_departures(&mut self, context: &mut ChannelContext) {
        for slot in self.open.values_mut() {
            slot.start_departure(&mut self.dirty, context);
        }
    }

    /// Gives a channel that is leaving more time, because what it waited for has come.
    pub(super) fn note_progress(&mut self, id: ChannelId, now: SteadyTime) {
        if let Some(slot) = self.open.get_mut(&id.number)
            && let Some(departure) = &mut slot.departure
        {
            departure.note_progress(now);
        }
    }

    /// Closes the channels that have nothing more to do, without telling the client. Call it only
    /// when no more frames will come.
    pub(super) fn close_finished(&mut self, context: &mut ChannelContext) {
        let is_waiting = |channel: &Channel| channel.is_busy() || channel.awaits_lease();
        for slot in self.open.values_mut() {
            if !slot.deferred_frames.is_empty() {
                continue;
            }
            if is_waiting(&slot.channel) && context.client.session.has_hung_up {
                // No ack can come, and nobody waits for an answer.
                let channel = slot.mark_dirty(&mut self.dirty);
                channel.abandon_read_only_calls(context);
                channel.release_deliveries(context);
            }
            if !is_waiting(&slot.channel) {
                slot.mark_dirty(&mut self.dirty)
                    .close(CloseReply::NotExpected, context);
            }
        }
    }

    /// Closes every channel at once, and waits for nothing.
    pub(super) fn abort(&mut self, context: &mut ChannelContext) {
        for channel in self.iter_mut() {
            channel.close(CloseReply::NotExpected, context);
        }
        for number in self.numbers() {
            self.remove(number, context);
        }
    }

    /// Lets the dirty channels go on with their deferred frames, and ends their batch.
    pub(super) fn flush(&mut self, context: &mut ChannelContext) -> Result<(), MethodError> {
        if self.is_stalled && !context.writer.output.is_backed_up() {
            self.is_stalled = false;
            self.mark_all_dirty();
        }
        if self.has_sliced_work() {
            self.resume_sliced_work(context)?;
        }
        while let Some(number) = self.dirty.pop() {
            if let Some(slot) = self.open.get_mut(&number)
                && slot.channel.awaits_lease()
                && context.client.is_lease_wait_over()
            {
                slot.channel.end_lease_wait(context)?;
            }
            self.handle_deferred_frames(number, context)?;

            let Some(slot) = self.open.get_mut(&number) else {
                continue;
            };
            slot.is_dirty = false;
            if slot.channel.is_closed() {
                self.remove(number, context);
                continue;
            }
            slot.channel.flush(context);
            if slot.channel.has_sliced_work() {
                self.with_sliced_work.push(number);
            }
            if let Some(timeout) = slot.next_timeout(context) {
                self.check_at = Some(timeout.or_sooner(self.check_at));
            }
            if slot.channel.needs_window_update() && !slot.awaits_window_update {
                slot.awaits_window_update = true;
                self.awaiting_window_update.push(number);
            }
        }
        Ok(())
    }

    /// Refills consumers' windows. Call it when the socket has taken all the output.
    pub(super) fn update_windows(&mut self, context: &mut ChannelContext) {
        for number in self.awaiting_window_update.drain(..) {
            if let Some(slot) = self.open.get_mut(&number) {
                slot.awaits_window_update = false;
                slot.channel.update_windows(context);
            }
        }
    }

    /// `staged_bytes` is the session's running total.
    pub(super) fn check_invariants(&self, staged_bytes: usize) {
        let slots = || self.open.values();
        let deferred: usize = slots().map(|slot| slot.deferred_frames.len()).sum();
        assert_eq!(
            self.deferred_bytes, deferred,
            "the deferred frames are miscounted"
        );
        let staged: usize = slots().map(|slot| slot.channel.staged_bytes()).sum();
        assert_eq!(
            staged_bytes, staged,
            "half-received messages and transactions are miscounted"
        );
    }

    pub(super) fn report(&self, connection: ConnectionStatus) -> Vec<ChannelReport> {
        let mut reports: Vec<_> = self
            .open
            .values()
            .filter_map(|slot| slot.channel.report(connection))
            .collect();
        reports.sort_by_key(|report| report.number);
        reports
    }

    /// Lets each channel that has sliced work do a slice, and marks it as dirty.
    #[cold]
    fn resume_sliced_work(&mut self, context: &mut ChannelContext) -> Result<(), MethodError> {
        for number in mem::take(&mut self.with_sliced_work) {
            let Some(slot) = self.open.get_mut(&number) else {
                continue;
            };
            if let Some(departure) = &mut slot.departure {
                departure.note_progress(context.client.now);
            }
            slot.mark_dirty(&mut self.dirty)
                .resume_sliced_work(context)?;
        }
        Ok(())
    }

    fn numbers(&self) -> Vec<u16> {
        self.open.keys().copied().collect()
    }

    fn advance_departure(
        &mut self,
        number: u16,
        context: &mut ChannelContext,
    ) -> Result<(), MethodError> {
        let Some(slot) = self.open.get_mut(&number) else {
            return Ok(());
        };
        let Some(departure) = &mut slot.departure else {
            return Ok(());
        };
        match departure.take_due_step(context.client.now) {
            Some(DepartureStep::Release) => {
                let id = slot.channel.id();
                slot.channel.withdraw_change(context);
                slot.channel.abandon_read_only_calls(context);
                // The acks that waited behind a read must reach their queues before the release.
                self.handle_deferred_frames(number, context)?;
                if let Some(channel) = self.get_mut(id) {
                    channel.release_deliveries(context);
                }
                Ok(())
            }
            Some(DepartureStep::Abandon) => slot.channel.abandon_call(context),
            None => Ok(()),
        }
    }

    /// Handles a channel's deferred frames until they run out or it is busy again.
    fn handle_deferred_frames(
        &mut self,
        number: u16,
        context: &mut ChannelContext,
    ) -> Result<(), MethodError> {
        let Some(slot) = self.open.get_mut(&number) else {
            return Ok(());
        };
        if slot.channel.is_busy() || slot.deferred_frames.is_empty() {
            return Ok(());
        }
        if context.writer.output.is_backed_up() && !slot.channel.is_closed() {
            self.is_stalled = true;
            return Ok(());
        }
        if let Some(departure) = &mut slot.departure {
            departure.note_progress(context.client.now);
        }

        // The frames may close the channel and open another with its number, so the slot is looked
        // up again for each.
        let mut frames = mem::take(&mut slot.deferred_frames);
        let mut rest = &frames[..];
        while self
            .open
            .get(&number)
            .is_none_or(|slot| !slot.channel.is_busy())
            && let Some(frame) = take_frame(&mut rest, 0)?
        {
            self.handle_frame(frame, &mut rest, context)?;
        }
        let handled_bytes = frames.len() - rest.len();
        self.deferred_bytes -= handled_bytes;
        if handled_bytes < frames.len()
            && let Some(slot) = self.open.get_mut(&number)
        {
            frames.drain(..handled_bytes);
            slot.deferred_frames = frames;
        }
        Ok(())
    }

    /// Handles a frame for a channel that is not open, which should be a `channel.open`.
    #[cold]
    fn open_channel(
        &mut self,
        frame: Frame,
        context: &mut ChannelContext,
    ) -> Result<(), MethodError> {
        let number = frame.channel;
        let not_open = |code, method| {
            let text = format!("expected 'channel.open' on channel {number}");
            Err(MethodError::new(code, method, text))
        };
        if frame.kind != FrameKind::Method {
            return not_open(ReplyCode::UnexpectedFrame, MethodId::NONE);
        }
        match parse_method(frame.payload)? {
            Method::ChannelOpen => {}
            // Both sides closed the channel at once.
            Method::ChannelCloseOk => return Ok(()),
            method => return not_open(ReplyCode::ChannelError, method.id()),
        }

        // As in RabbitMQ, the limit is on how many channels are open, and not on their numbers.
        let channel_max = context.writer.negotiated.channel_max;
        if self.open.len() >= channel_max.into() {
            self.remove_closed(context);
        }
        if self.open.len() >= channel_max.into() {
            let text = format!(
                "number of channels opened ({channel_max}) has reached the negotiated \
                 channel_max ({channel_max})"
            );
            return Err(MethodError::new(
                ReplyCode::NotAllowed,
                MethodId::NONE,
                text,
            ));
        }

        self.opening_count = self.opening_count.wrapping_add(1);
        let id = ChannelId {
            number,
            opening: self.opening_count,
        };
        let core = ClientChannel::open(id, &context.client)
            .map_err(MethodError::of(MethodId::CHANNEL_OPEN))?;
        let has_hung_up = context.client.session.has_hung_up;
        let slot = ChannelSlot {
            channel: Channel::new(core),
            deferred_frames: Vec::new(),
            departure: has_hung_up.then(|| Departure::new(context.client.now)),
            is_dirty: false,
            awaits_window_update: false,
        };
        self.open.insert(number, Box::new(slot));
        context.client.server.churn.channels_opened.add(1);
        context.client.announce_channel("channel.created", id);
        context.writer.method(number, Method::ChannelOpenOk);
        Ok(())
    }

    /// Removes the channels that have closed in this batch, which the flush would do later.
    fn remove_closed(&mut self, context: &mut ChannelContext) {
        let is_over = |number: &&u16| {
            let slot = self.open.get(*number);
            slot.is_some_and(|slot| slot.channel.is_closed() && slot.deferred_frames.is_empty())
        };
        for number in Vec::from_iter(self.dirty.iter().filter(is_over).copied()) {
            self.remove(number, context);
        }
    }

    fn remove(&mut self, number: u16, context: &mut ChannelContext) {
        if let Some(mut slot) = self.open.remove(&number) {
            slot.channel.flush(context);
            context.client.server.churn.channels_closed.add(1);
            context
                .client
                .announce_channel("channel.closed", slot.channel.id());
        }
    }
}

impl ChannelSlot {
    fn next_timeout(&self, context: &ChannelContext) -> Option<SteadyTime> {
        let lease_deadline = context.client.session.lease_deadline;
        let timeouts = [
            self.channel.next_timeout(),
            self.departure
                .and_then(|departure| departure.next_timeout()),
            lease_deadline.filter(|_| self.channel.awaits_lease()),
        ];
        timeouts.into_iter().flatten().min()
    }

    fn start_departure(&mut self, dirty: &mut Vec<u16>, context: &mut ChannelContext) {
        if self.departure.is_none() {
            self.departure = Some(Departure::new(context.client.now));
            self.mark_dirty(dirty).pause_consumers(context);
        }
    }

    #[inline]
    fn mark_dirty(&mut self, dirty: &mut Vec<u16>) -> &mut Channel {
        if !self.is_dirty {
            self.is_dirty = true;
            dirty.push(self.channel.id().number);
        }
        &mut self.channel
    }
}
