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
pub struct Channels {
    open: LastKeyMap<u16, Box<ChannelSlot>>,
    opening_count: u32,
    /// The channels that something has happened to since the last flush.
    touched: Vec<u16>,
    /// The channels that have consumers to refill.
    thirsty: Vec<u16>,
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
    is_touched: bool,
    is_thirsty: bool,
}

impl Channels {
    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    pub fn deferred_bytes(&self) -> usize {
        self.deferred_bytes
    }

    pub fn is_stalled(&self) -> bool {
        self.is_stalled
    }

    pub fn await_confirms(&self) -> bool {
        self.open
            .values()
            .any(|seat| seat.channel.awaits_confirms())
    }

    pub fn next_timeout(&self) -> Option<SteadyTime> {
        self.check_at
    }

    /// Handles a frame, and those that follow it in `input` if they complete a message.
    #[inline]
    pub fn handle_frame(
        &mut self,
        frame: Frame,
        input: &mut &[u8],
        scope: &mut ChannelContext,
    ) -> Result<(), MethodError> {
        let Some(seat) = self.open.get_mut(&frame.channel) else {
            return self.open(frame, scope);
        };
        if seat.channel.is_busy() || !seat.deferred_frames.is_empty() {
            let before = seat.deferred_frames.len();
            frame.write(&mut seat.deferred_frames);
            self.deferred_bytes += seat.deferred_frames.len() - before;
            if frame.kind == FrameKind::Method
                && MethodId::peek(frame.payload) == Some(MethodId::CHANNEL_CLOSE)
            {
                seat.start_departure(&mut self.touched, scope);
            }
            return Ok(());
        }
        if seat.channel.is_closed() {
            self.remove(frame.channel, scope);
            return self.open(frame, scope);
        }
        seat.mark_dirty(&mut self.touched)
            .handle_frame(frame, input, scope)
    }

    /// The channel that an event is for, unless it has gone since.
    #[inline]
    pub fn find(&mut self, id: ChannelId) -> Option<&mut Channel> {
        self.open
            .get_mut(&id.number)
            .filter(|seat| seat.channel.id() == id)
            .map(|seat| seat.mark_dirty(&mut self.touched))
    }

    pub fn all(&mut self) -> impl Iterator<Item = &mut Channel> {
        self.open
            .values_mut()
            .map(|seat| seat.mark_dirty(&mut self.touched))
    }

    pub fn handle_timeout(&mut self, scope: &mut ChannelContext) -> Result<(), MethodError> {
        if self
            .check_at
            .take_if(|check_at| *check_at <= scope.now)
            .is_some()
        {
            self.all()
                .try_for_each(|channel| channel.handle_timeout(scope))?;
            for number in self.open.keys().copied().collect::<Vec<_>>() {
                self.advance_departure(number, scope)?;
            }
        }
        Ok(())
    }

    /// Has the next flush look at every channel.
    pub fn mark_all_dirty(&mut self) {
        self.all().for_each(drop);
    }

    /// Pauses every consumer, and limits the time that each channel may wait.
    pub fn start_departures(&mut self, scope: &mut ChannelContext) {
        for seat in self.open.values_mut() {
            seat.start_departure(&mut self.touched, scope);
        }
    }

    /// Closes the channels that have nothing more to do, without a word to the client. Call it only
    /// when no more frames will come.
    pub fn close_finished(&mut self, scope: &mut ChannelContext) {
        for seat in self
            .open
            .values_mut()
            .filter(|seat| seat.deferred_frames.is_empty())
        {
            if !seat.channel.is_busy() && !seat.channel.awaits_lease() {
                seat.mark_dirty(&mut self.touched).close(false, scope);
            } else if scope.connection.has_hung_up {
                // No ack can come, and nobody waits for an answer.
                let channel = seat.mark_dirty(&mut self.touched);
                channel.stop_reading(scope);
                channel.release_deliveries(scope);
                if !channel.is_busy() && !channel.awaits_lease() {
                    channel.close(false, scope);
                }
            }
        }
    }

    /// Closes every channel at once, and waits for nothing.
    pub fn abort(&mut self, scope: &mut ChannelContext) {
        self.all().for_each(|channel| channel.close(false, scope));
        for number in self.open.keys().copied().collect::<Vec<_>>() {
            self.remove(number, scope);
        }
    }

    /// Lets the channels that were touched go on with their held frames, and finish their batch.
    pub fn flush(&mut self, scope: &mut ChannelContext) -> Result<(), MethodError> {
        if !scope.out.is_backed_up() && mem::take(&mut self.is_stalled) {
            self.mark_all_dirty();
        }
        while let Some(number) = self.touched.pop() {
            if let Some(seat) = self.open.get_mut(&number)
                && seat.channel.awaits_lease()
                && scope.is_lease_wait_over()
            {
                seat.channel.end_lease_wait(scope)?;
            }
            self.replay(number, scope)?;
            let Some(seat) = self.open.get_mut(&number) else {
                continue;
            };
            seat.is_touched = false;
            if seat.channel.is_closed() {
                self.remove(number, scope);
                continue;
            }
            seat.channel.flush(scope);
            let timeouts = [
                self.check_at,
                seat.channel.next_timeout(),
                seat.departure
                    .and_then(|departure| departure.next_timeout()),
                scope
                    .connection
                    .lease_deadline
                    .filter(|_| seat.channel.awaits_lease()),
            ];
            self.check_at = timeouts.into_iter().flatten().min();
            if seat.channel.needs_window_update() && !mem::replace(&mut seat.is_thirsty, true) {
                self.thirsty.push(number);
            }
        }
        Ok(())
    }

    pub fn refill(&mut self, scope: &mut ChannelContext) {
        for number in self.thirsty.drain(..) {
            if let Some(seat) = self.open.get_mut(&number) {
                seat.is_thirsty = false;
                seat.channel.update_windows(scope);
            }
        }
    }

    /// `staged_bytes` is the connection's running total.
    pub fn check_invariants(&self, staged_bytes: usize) {
        let held: usize = self
            .open
            .values()
            .map(|seat| seat.deferred_frames.len())
            .sum();
        assert_eq!(
            self.deferred_bytes, held,
            "the deferred frames are miscounted"
        );
        let staged: usize = self
            .open
            .values()
            .map(|seat| seat.channel.staged_bytes())
            .sum();
        assert_eq!(
            staged_bytes, staged,
            "half-received messages and transactions are miscounted"
        );
    }

    pub fn report(&self, connection: ConnectionStatus) -> Vec<ChannelReport> {
        let mut reports: Vec<_> = self
            .open
            .values()
            .filter_map(|seat| seat.channel.report(connection))
            .collect();
        reports.sort_by_key(|report| report.number);
        reports
    }

    fn advance_departure(
        &mut self,
        number: u16,
        scope: &mut ChannelContext,
    ) -> Result<(), MethodError> {
        let Some(seat) = self.open.get_mut(&number) else {
            return Ok(());
        };
        let Some(departure) = &mut seat.departure else {
            return Ok(());
        };
        match departure.take_due_step(scope.now) {
            Some(DepartureStep::Release) => {
                let id = seat.channel.id();
                seat.channel.withdraw_change(scope);
                seat.channel.stop_reading(scope);
                // The acks that waited behind a read must reach their queues before the release.
                self.replay(number, scope)?;
                if let Some(channel) = self.find(id) {
                    channel.release_deliveries(scope);
                }
                Ok(())
            }
            Some(DepartureStep::Abandon) => seat.channel.abandon_call(scope),
            None => Ok(()),
        }
    }

    fn replay(&mut self, number: u16, scope: &mut ChannelContext) -> Result<(), MethodError> {
        let is_free = |seat: &ChannelSlot| !seat.channel.is_busy();
        let Some(seat) = self
            .open
            .get_mut(&number)
            .filter(|seat| is_free(seat) && !seat.deferred_frames.is_empty())
        else {
            return Ok(());
        };
        if scope.out.is_backed_up() && !seat.channel.is_closed() {
            self.is_stalled = true;
            return Ok(());
        }
        if let Some(departure) = &mut seat.departure {
            departure.note_progress(scope.now);
        }
        let mut held = mem::take(&mut seat.deferred_frames);
        let mut rest = &held[..];
        while self.open.get(&number).is_none_or(|seat| is_free(seat))
            && let Some(frame) = take_frame(&mut rest, 0)?
        {
            self.handle_frame(frame, &mut rest, scope)?;
        }
        let used = held.len() - rest.len();
        self.deferred_bytes -= used;
        if let Some(seat) = self.open.get_mut(&number).filter(|_| used < held.len()) {
            held.drain(..used);
            seat.deferred_frames = held;
        }
        Ok(())
    }

    #[cold]
    fn open(&mut self, frame: Frame, scope: &mut ChannelContext) -> Result<(), MethodError> {
        let (number, channel_max) = (frame.channel, scope.connection.login.tuning.channel_max);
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
        let name = &scope.connection.login.user;
        let of_user = scope
            .catalog
            .user(name)
            .and_then(|user| user.channels.take(user.max_channels));
        let of_node = scope
            .server
            .channels
            .take(scope.server.amqp.channel_max_per_node);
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
                departure: scope
                    .connection
                    .has_hung_up
                    .then(|| Departure::new(scope.now)),
                is_touched: false,
                is_thirsty: false,
            }
            .into(),
        );
        scope.server.churn.channels_opened.add(1);
        scope.out.method(number, Method::ChannelOpenOk);
        Ok(())
    }

    fn remove(&mut self, number: u16, scope: &mut ChannelContext) {
        if let Some(mut seat) = self.open.remove(&number) {
            seat.channel.flush(scope);
            scope.server.churn.channels_closed.add(1);
        }
    }
}

impl ChannelSlot {
    fn start_departure(&mut self, touched: &mut Vec<u16>, scope: &mut ChannelContext) {
        if self.departure.is_none() {
            self.departure = Some(Departure::new(scope.now));
            self.mark_dirty(touched).pause_consumers(scope);
        }
    }

    #[inline]
    fn mark_dirty(&mut self, touched: &mut Vec<u16>) -> &mut Channel {
        if !mem::replace(&mut self.is_touched, true) {
            touched.push(self.channel.id().number);
        }
        &mut self.channel
    }
}
