//! A connection from `connection.open-ok` until it starts to close: when its frames may be read,
//! what channel 0 carries, and how a client leaves in good order.

use std::time::Duration;

use super::channel::CloseReply;
use super::channel_context::ChannelContext;
use super::channels::Channels;
use super::codec::{AmqpError, Frame, FrameKind, Method, MethodId, ReplyCode};
use super::departure::ABANDON_AFTER;
use super::handshake::{Negotiated, OpenRequest};
use super::method_error::{MethodError, parse_method, take_frame};
use super::output::Output;
use crate::auth::Reply;
use crate::base::{Alarm, ChannelId, ConnectionId, ConsumerId, Error, SteadyTime};
use crate::client::Peer;
use crate::client::{ChannelReport, Cleanup, ClientSession, ConnectionStatus, Login, ShardContext};
use crate::message::{Deliveries, Event, Payload};

/// How many bytes of frames may wait behind busy channels.
const MAX_DEFERRED_BYTES: usize = 256 << 10;
/// For how long a connection whose client has closed it, or has gone, may make no progress. Its
/// channels have given up by then, so this covers a lack of credit and a catalog that does not
/// answer.
const DEPARTURE_TIMEOUT: Duration = ABANDON_AFTER.saturating_add(Duration::from_secs(3));

/// A batch is any run of `handle_*` calls, and ends with [`flush`](Self::flush). Call
/// [`review_access`](Self::review_access) before each event.
///
/// It is finished when it [`is_over`](Self::is_over), or when a method returns an error. Either
/// way, call [`abort`](Self::abort) before dropping it.
#[derive(Debug)]
pub(super) struct OpenConnection {
    session: ClientSession,
    login: Login,
    negotiated: Negotiated,
    channels: Channels,
    stage: Stage,
    /// Whether it has tried to publish during an alarm.
    is_blocked: bool,
    /// Set once the client has closed the connection or has gone.
    departure_deadline: Option<SteadyTime>,
}

/// A client that leaves takes the connection from `Open` through the last three in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Open,
    /// No frames are read until the backends have checked the client's new token.
    RenewingSecret,
    /// No more frames are read. The channels carry out those that they have, and then close.
    ClosingChannels(CloseReply),
    /// The catalog is deleting the exclusive queues, so that they are gone by `close-ok`.
    DeletingQueues(CloseReply),
    Over,
}

impl OpenConnection {
    pub(super) fn open(
        id: ConnectionId,
        peer: &Peer,
        request: OpenRequest,
        context: &ShardContext,
    ) -> Result<Self, AmqpError> {
        let OpenRequest { principal, login } = request;
        Ok(Self {
            session: ClientSession::open(id, peer, principal, &login.vhost, context)?,
            negotiated: Negotiated::new(&login),
            login,
            channels: Channels::default(),
            stage: Stage::Open,
            is_blocked: false,
            departure_deadline: None,
        })
    }

    pub(super) fn session(&self) -> &ClientSession {
        &self.session
    }

    pub(super) fn login(&self) -> &Login {
        &self.login
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    /// Whether deferred frames wait for the client to read its output.
    pub(super) fn is_stalled(&self) -> bool {
        self.channels.is_stalled()
    }

    /// Whether a publish or an ack needs further turns.
    #[inline]
    pub(super) fn has_sliced_work(&self) -> bool {
        self.channels.has_sliced_work()
    }

    /// By how much a large message has overdrawn the connection's credit.
    pub(super) fn over_credit_bytes(&self) -> usize {
        self.session.overdraft_bytes()
    }

    pub(super) fn is_over(&self) -> bool {
        self.stage == Stage::Over
    }

    /// Whether the broker is not ready for more frames, through no fault of the client.
    #[inline]
    pub(super) fn is_paused(&self) -> bool {
        !has_room(&self.session, &self.channels) || self.is_blocked || self.stage != Stage::Open
    }

    pub(super) fn next_timeout(&self) -> Option<SteadyTime> {
        let timeouts = [
            self.session.next_timeout(),
            self.channels.next_timeout(),
            self.departure_deadline,
        ];
        timeouts.into_iter().flatten().min()
    }

    /// Handles frames until `input` has no whole one left, or the connection pauses.
    pub(super) fn handle_frames(
        &mut self,
        input: &mut &[u8],
        output: &mut Output,
        context: &mut ShardContext,
    ) -> Result<(), MethodError> {
        self.review_access(output, context)?;
        let offered_bytes = input.len();
        let alarm = context.alarm;
        let channel_context =
            &mut ChannelContext::new(&mut self.session, self.negotiated, output, context);
        while self.stage == Stage::Open
            && channel_context.can_take_frame()
            && self.channels.deferred_bytes() < MAX_DEFERRED_BYTES
        {
            let input_with_frame = *input;
            let Some(frame) = take_frame(input, self.negotiated.frame_max)? else {
                break;
            };
            if frame.channel == 0 || frame.kind == FrameKind::Heartbeat {
                self.stage = handle_connection_frame(frame, channel_context)?;
            } else if let Some(alarm) = alarm
                && starts_a_publish(frame)
            {
                // The frame is read again once the alarm has cleared.
                *input = input_with_frame;
                self.block(alarm, output);
                break;
            } else {
                self.channels.handle_frame(frame, input, channel_context)?;
            }
        }
        self.session.record_credit_use(context.now.steady);
        if input.len() < offered_bytes {
            self.extend_departure(context);
        }
        Ok(())
    }

    pub(super) fn handle_deliveries(
        &mut self,
        to: ConsumerId,
        deliveries: Deliveries,
        output: &mut Output,
        context: &mut ShardContext,
    ) {
        let channel_context =
            &mut ChannelContext::new(&mut self.session, self.negotiated, output, context);
        match self.channels.get_mut(to.channel) {
            Some(channel) => channel.handle_deliveries(to.serial, deliveries, channel_context),
            None => channel_context.client.handle_stray_deliveries(
                to.channel,
                to.serial,
                deliveries.iter(),
            ),
        }
    }

    #[inline]
    pub(super) fn handle_event(
        &mut self,
        to: ConsumerId,
        event: Event,
        payload: Payload,
        output: &mut Output,
        context: &mut ShardContext,
    ) -> Result<(), MethodError> {
        if let Event::Credit { bytes } = event {
            self.session.return_credit(bytes);
            return Ok(());
        }
        let channel_context =
            &mut ChannelContext::new(&mut self.session, self.negotiated, output, context);
        match self.channels.get_mut(to.channel) {
            Some(channel) => channel.handle_event(to.serial, event, payload, channel_context)?,
            None => channel_context.client.handle_stray_event(
                to.channel,
                to.serial,
                event,
                payload.bytes,
            ),
        }
        Ok(())
    }

    /// Takes the catalog's answer to a command of a channel, or of the connection itself.
    pub(super) fn handle_command_result(
        &mut self,
        to: ChannelId,
        outcome: Result<(), Error>,
        output: &mut Output,
        context: &mut ShardContext,
    ) -> Result<(), MethodError> {
        if to == ChannelId::default() && matches!(self.stage, Stage::DeletingQueues(_)) {
            self.finish(output);
        } else if let Some(channel) = self.channels.get_mut(to) {
            let channel_context =
                &mut ChannelContext::new(&mut self.session, self.negotiated, output, context);
            channel.handle_command_result(outcome, channel_context)?;
        }
        Ok(())
    }

    /// Takes a backend's verdict for a channel, or its reply to `connection.update-secret`.
    pub(super) fn handle_auth_reply(
        &mut self,
        to: ChannelId,
        reply: Reply,
        output: &mut Output,
        context: &mut ShardContext,
    ) -> Result<(), MethodError> {
        match reply {
            Reply::Verdict(is_allowed) => {
                self.extend_departure(context);
                self.channels.note_progress(to, context.now.steady);
                if let Some(channel) = self.channels.get_mut(to) {
                    let channel_context = &mut ChannelContext::new(
                        &mut self.session,
                        self.negotiated,
                        output,
                        context,
                    );
                    channel.handle_verdict(is_allowed, channel_context);
                }
            }
            Reply::Login(login) if self.stage == Stage::RenewingSecret => {
                let renewed = self.session.renew(login);
                renewed.map_err(MethodError::of(MethodId::CONNECTION_UPDATE_SECRET))?;
                self.refresh_access(output, context)?;
                self.stage = Stage::Open;
                output.method(0, Method::ConnectionUpdateSecretOk);
            }
            Reply::Login(_) => {}
        }
        Ok(())
    }

    pub(super) fn handle_timeout(
        &mut self,
        output: &mut Output,
        context: &mut ShardContext,
    ) -> Result<(), MethodError> {
        let now = context.now.steady;
        self.session.handle_timeout(now).map_err(AmqpError::from)?;
        if self
            .departure_deadline
            .is_some_and(|deadline| deadline <= now)
        {
            tracing::warn!(
                target: "connection",
                user = &**self.session.user(),
                "a connection that was leaving has waited too long: what it had sent last is dropped"
            );
            self.finish(output);
            return Ok(());
        }
        let channel_context =
            &mut ChannelContext::new(&mut self.session, self.negotiated, output, context);
        self.channels.handle_timeout(channel_context)
    }

    /// The socket has taken all the output.
    pub(super) fn handle_drained(&mut self, output: &mut Output, context: &mut ShardContext) {
        let channel_context =
            &mut ChannelContext::new(&mut self.session, self.negotiated, output, context);
        self.channels.update_windows(channel_context);
    }

    /// The client has gone. Frames that it sent may still follow.
    pub(super) fn handle_hang_up(&mut self, output: &mut Output, context: &mut ShardContext) {
        self.session.has_hung_up = true;
        self.start_departure(output, context);
    }

    /// No more frames will follow a hang-up.
    pub(super) fn handle_end_of_input(&mut self) {
        if self.stage == Stage::Open {
            self.stage = Stage::ClosingChannels(CloseReply::NotExpected);
        }
    }

    /// Lets a blocked connection go on if the alarm has cleared.
    ///
    /// On a full disk, a publisher that waits for its confirms would never publish again, and so
    /// would never learn why. It is blocked at once.
    pub(super) fn review_alarm(&mut self, output: &mut Output, context: &ShardContext) {
        match context.alarm {
            None if self.is_blocked => self.unblock(output),
            Some(Alarm::Disk) if !self.is_blocked && self.awaits_queues() => {
                self.block(Alarm::Disk, output);
            }
            _ => {}
        }
    }

    /// Applies a change of users or permissions, to running consumers too.
    #[inline]
    pub(super) fn review_access(
        &mut self,
        output: &mut Output,
        context: &mut ShardContext,
    ) -> Result<(), MethodError> {
        if self.session.is_access_current(&context.catalog) {
            return Ok(());
        }
        self.refresh_access(output, context)
    }

    /// Finishes a batch of frames and events.
    pub(super) fn flush(
        &mut self,
        output: &mut Output,
        context: &mut ShardContext,
    ) -> Result<(), MethodError> {
        self.review_access(output, context)?;
        if matches!(self.stage, Stage::ClosingChannels(_)) {
            self.start_departure(output, context);
        }
        // The lease is back, and any channel may have been waiting for it.
        if context.has_lease && self.session.lease_deadline.is_some() {
            self.session.lease_deadline = None;
            self.channels.mark_all_dirty();
        }

        let deferred_bytes = self.channels.deferred_bytes();
        let channel_context =
            &mut ChannelContext::new(&mut self.session, self.negotiated, output, context);
        self.channels.flush(channel_context)?;
        if self.channels.deferred_bytes() < deferred_bytes || self.has_sliced_work() {
            self.extend_departure(context);
        }
        self.session.flush_counters(&mut context.pending_counts);

        if let Stage::ClosingChannels(reply) = self.stage {
            self.close_channels(reply, output, context)?;
        }
        Ok(())
    }

    /// Lets go of everything at once, and waits for nothing.
    pub(super) fn abort(&mut self, output: &mut Output, context: &mut ShardContext) {
        let channel_context =
            &mut ChannelContext::new(&mut self.session, self.negotiated, output, context);
        self.channels.abort(channel_context);
        ClientSession::delete_exclusive_queues(&mut channel_context.client);
        self.session.flush_counters(&mut context.pending_counts);
    }

    pub(super) fn check_invariants(&self) {
        self.channels.check_invariants(self.session.staged_bytes);
    }

    pub(super) fn report(&self, context: &ShardContext) -> (ConnectionStatus, Vec<ChannelReport>) {
        let status = match self.stage {
            Stage::Open if self.is_blocked => ConnectionStatus::Blocked,
            Stage::Open if context.alarm.is_some() => ConnectionStatus::Blocking,
            Stage::Open if self.session.is_in_flow(context.now.steady) => ConnectionStatus::Flow,
            Stage::Open | Stage::RenewingSecret => ConnectionStatus::Running,
            _ => ConnectionStatus::Closing,
        };
        (status, self.channels.report(status))
    }

    /// Whether queues have yet to take or to confirm some of its publishes.
    fn awaits_queues(&self) -> bool {
        self.session.has_publishes_in_flight() || self.channels.any_awaits_confirms()
    }

    fn block(&mut self, alarm: Alarm, output: &mut Output) {
        self.is_blocked = true;
        if self.negotiated.blocked_notify {
            let reason = match alarm {
                Alarm::Memory => "low on memory",
                Alarm::Disk => "low on disk",
            };
            output.method(0, Method::ConnectionBlocked { reason });
        }
    }

    fn unblock(&mut self, output: &mut Output) {
        self.is_blocked = false;
        if self.negotiated.blocked_notify {
            output.method(0, Method::ConnectionUnblocked);
        }
    }

    #[cold]
    fn refresh_access(
        &mut self,
        output: &mut Output,
        context: &mut ShardContext,
    ) -> Result<(), MethodError> {
        self.session
            .refresh_access(&context.catalog)
            .map_err(AmqpError::from)?;
        let channel_context =
            &mut ChannelContext::new(&mut self.session, self.negotiated, output, context);
        for channel in self.channels.iter_mut() {
            channel.review_access(channel_context)?;
        }
        Ok(())
    }

    fn start_departure(&mut self, output: &mut Output, context: &mut ShardContext) {
        if self.departure_deadline.is_none() && !self.is_over() {
            self.departure_deadline = Some(context.now.steady + DEPARTURE_TIMEOUT);
            let channel_context =
                &mut ChannelContext::new(&mut self.session, self.negotiated, output, context);
            self.channels.start_departures(channel_context);
        }
    }

    /// Gives a client that is leaving more time, because its frames are being handled.
    fn extend_departure(&mut self, context: &ShardContext) {
        if let Some(deadline) = &mut self.departure_deadline {
            *deadline = context.now.steady + DEPARTURE_TIMEOUT;
        }
    }

    /// Closes the channels that are done, and goes on to the next stage once none is left.
    fn close_channels(
        &mut self,
        reply: CloseReply,
        output: &mut Output,
        context: &mut ShardContext,
    ) -> Result<(), MethodError> {
        let channel_context =
            &mut ChannelContext::new(&mut self.session, self.negotiated, output, context);
        self.channels.close_finished(channel_context);
        self.channels.flush(channel_context)?;
        if self.channels.is_empty() {
            self.stage = Stage::DeletingQueues(reply);
            if ClientSession::delete_exclusive_queues(&mut channel_context.client) == Cleanup::Done
            {
                self.finish(output);
            }
        }
        Ok(())
    }

    fn finish(&mut self, output: &mut Output) {
        if let Stage::ClosingChannels(CloseReply::Expected)
        | Stage::DeletingQueues(CloseReply::Expected) = self.stage
        {
            output.method(0, Method::ConnectionCloseOk);
        }
        self.stage = Stage::Over;
        self.departure_deadline = None;
    }
}

/// Whether the connection is within the bounds on what its input may take of the broker's memory.
#[inline]
fn has_room(session: &ClientSession, channels: &Channels) -> bool {
    session.has_credit() && channels.deferred_bytes() < MAX_DEFERRED_BYTES
}

fn starts_a_publish(frame: Frame) -> bool {
    frame.kind == FrameKind::Method
        && MethodId::peek(frame.payload) == Some(MethodId::BASIC_PUBLISH)
}

/// Handles a heartbeat or a frame on channel 0, and returns the stage that follows.
fn handle_connection_frame(
    frame: Frame,
    channel_context: &mut ChannelContext,
) -> Result<Stage, MethodError> {
    let unexpected = |text: &str| Err(AmqpError::new(ReplyCode::UnexpectedFrame, text).into());
    match (frame.kind, frame.channel) {
        (FrameKind::Heartbeat, 0) => Ok(Stage::Open),
        (FrameKind::Heartbeat, _) => unexpected("a heartbeat belongs on channel 0"),
        (FrameKind::Header | FrameKind::Body, _) => unexpected("channel 0 carries no messages"),
        (FrameKind::Method, _) => match parse_method(frame.payload)? {
            Method::ConnectionClose { .. } => Ok(Stage::ClosingChannels(CloseReply::Expected)),
            Method::ConnectionUpdateSecret { new_secret, .. } => {
                if ClientSession::start_renewal(new_secret, &mut channel_context.client) {
                    return Ok(Stage::RenewingSecret);
                }
                channel_context
                    .writer
                    .method(0, Method::ConnectionUpdateSecretOk);
                Ok(Stage::Open)
            }
            method => {
                let text = format!("unexpected method {} on channel 0", method.id());
                Err(MethodError::new(ReplyCode::ChannelError, method.id(), text))
            }
        },
    }
}
