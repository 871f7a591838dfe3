//! A connection from `connection.open-ok` until it starts to close: when its frames may be read, what channel 0 carries,
//! and an orderly leaving.

use std::time::Duration;

use super::channel_context::{ChannelContext, ConnectionState};
use super::channels::Channels;
use super::codec::{AmqpError, Frame, FrameKind, Method, MethodId, ReplyCode};
use super::departure::ABANDON_AFTER;
use super::method_error::{MethodError, parse_method, take_frame};
use super::output::Output;
use crate::base::{ChannelId, ConnectionId, ConsumerId, Permit, SteadyTime};
use crate::catalog::Command;
use crate::client::{
    Alarm, ChannelReport, ConnectionStatus, ExchangeCache, Login, ShardContext, has_capability,
};
use crate::message::{Event, Payload};

/// What a connection's publishes may cost before its queues have taken them.
const CREDIT_BYTES: u64 = 512 << 10;
/// How much may wait behind busy channels.
const MAX_HELD_BYTES: usize = 256 << 10;
/// For how long after running out of credit a connection is shown as in `flow`.
const FLOW_STATE_HOLD: Duration = Duration::from_secs(1);
/// For how long a session whose client has closed it, or has gone, may make no progress. Its
/// channels have given up by then, so this covers a lack of credit and a catalog that does not answer.
const DEPARTURE_TIMEOUT: Duration = ABANDON_AFTER.saturating_add(Duration::from_secs(3));

#[derive(Debug)]
pub(crate) struct OpenConnection {
    connection: ConnectionState,
    channels: Channels,
    stage: Stage,
    access_version: u64,
    /// Whether it has tried to publish during an alarm.
    is_blocked: bool,
    out_of_credit_at: Option<SteadyTime>,
    /// Set once the client has closed the connection or has gone.
    departure_deadline: Option<SteadyTime>,
    _slots: [Permit; 3],
}

/// `answer` is whether the client waits for `close-ok`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Open,
    ClosingChannels { answer: bool },
    DeletingQueues { answer: bool },
    Over,
}

impl OpenConnection {
    pub(crate) fn open(
        id: ConnectionId,
        login: Login,
        context: &ShardContext,
    ) -> Result<Self, AmqpError> {
        let (
            ShardContext {
                catalog, server, ..
            },
            user,
            vhost,
        ) = (context, &login.user, &login.vhost);
        let refused = |why: String| {
            AmqpError::new(
                ReplyCode::NotAllowed,
                format!("access to vhost '{vhost}' refused for user '{user}'{why}"),
            )
        };
        let not_found =
            || AmqpError::new(ReplyCode::NotAllowed, format!("vhost {vhost} not found"));
        let place = catalog.vhost(vhost).ok_or_else(not_found)?;
        let (account, access) = catalog
            .user(user)
            .zip(catalog.access(user, vhost))
            .ok_or_else(|| refused("".into()))?;
        let full = |whose| refused(format!(": the connection limit of {whose} is reached"));
        let slots = [
            place
                .connections
                .take(place.max_connections)
                .ok_or_else(|| full("the vhost"))?,
            account
                .connections
                .take(account.max_connections)
                .ok_or_else(|| full("the user"))?,
            server
                .connections
                .take(server.amqp.connection_max)
                .ok_or_else(|| full("the node"))?,
        ];
        let connection = ConnectionState {
            id,
            access,
            consumer_cancel_notify: has_capability(
                &login.client_properties,
                "consumer_cancel_notify",
            ),
            login,
            opened_at: context.now.steady,
            connected_at: context.now.wall,
            in_flight_bytes: 0,
            staged_bytes: 0,
            owns_queues: false,
            exchange_cache: ExchangeCache::default(),
            has_hung_up: false,
            lease_deadline: None,
        };
        Ok(Self {
            connection,
            channels: Channels::default(),
            stage: Stage::Open,
            access_version: catalog.access_version(),
            is_blocked: false,
            out_of_credit_at: None,
            departure_deadline: None,
            _slots: slots,
        })
    }

    pub(crate) fn state(&self) -> &ConnectionState {
        &self.connection
    }

    pub(crate) fn is_blocked(&self) -> bool {
        self.is_blocked
    }

    pub(crate) fn is_stalled(&self) -> bool {
        self.channels.is_stalled()
    }

    /// By how much a large message has overdrawn the connection's credit.
    pub(crate) fn overdraft_bytes(&self) -> usize {
        self.connection.in_flight_bytes.saturating_sub(CREDIT_BYTES) as usize
    }

    pub(crate) fn is_over(&self) -> bool {
        self.stage == Stage::Over
    }

    /// Whether the broker is not ready for more frames, through no fault of the client.
    #[inline]
    pub(crate) fn is_paused(&self) -> bool {
        is_spent(&self.connection, &self.channels) || self.is_blocked || self.stage != Stage::Open
    }

    pub(crate) fn next_timeout(&self) -> Option<SteadyTime> {
        let times = [self.channels.next_timeout(), self.departure_deadline];
        times.into_iter().flatten().min()
    }

    /// Handles frames until `input` has no whole one left, or the session pauses.
    pub(crate) fn handle_frames(
        &mut self,
        input: &mut &[u8],
        out: &mut Output,
        context: &mut ShardContext,
    ) -> Result<(), MethodError> {
        self.review_access(out, context)?;
        let offered_bytes = input.len();
        let (alarm, frame_max) = (context.alarm, self.connection.login.tuning.frame_max);
        let cx = &mut ChannelContext::new(&mut self.connection, out, context);
        while self.stage == Stage::Open
            && !is_spent(cx.connection, &self.channels)
            && !cx.out.is_backed_up()
        {
            let before = *input;
            let Some(frame) = take_frame(input, frame_max)? else {
                break;
            };
            if frame.channel == 0 || frame.kind == FrameKind::Heartbeat {
                self.stage = handle_control(frame, cx)?;
            } else if let Some(alarm) = alarm.filter(|_| starts_a_publish(frame)) {
                *input = before;
                self.is_blocked = true;
                notify_blocked(alarm, cx.connection, cx.out);
                break;
            } else {
                self.channels.handle_frame(frame, input, cx)?;
            }
        }
        if self.connection.in_flight_bytes >= CREDIT_BYTES {
            self.out_of_credit_at = Some(context.now.steady);
        }
        if input.len() < offered_bytes {
            self.note_progress(context);
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn handle_event(
        &mut self,
        to: ConsumerId,
        event: Event,
        payload: Payload,
        out: &mut Output,
        context: &mut ShardContext,
    ) -> Result<(), MethodError> {
        if let Event::Credit { bytes } = event {
            self.connection.in_flight_bytes -= bytes;
            return Ok(());
        }
        let cx = &mut ChannelContext::new(&mut self.connection, out, context);
        match self.channels.find(to.channel) {
            Some(channel) => channel.handle_event(to.serial, event, payload, cx)?,
            None => cx.handle_stray_event(to.channel, to.serial, event, payload.bytes),
        }
        Ok(())
    }

    pub(crate) fn handle_outcome(
        &mut self,
        to: ChannelId,
        outcome: Result<(), AmqpError>,
        out: &mut Output,
        context: &mut ShardContext,
    ) -> Result<(), MethodError> {
        if let (0, Stage::DeletingQueues { answer }) = (to.number, self.stage) {
            self.finish(answer, out);
        } else if let Some(channel) = self.channels.find(to) {
            channel.handle_outcome(
                outcome,
                &mut ChannelContext::new(&mut self.connection, out, context),
            )?;
        }
        Ok(())
    }

    pub(crate) fn handle_timeout(
        &mut self,
        out: &mut Output,
        context: &mut ShardContext,
    ) -> Result<(), MethodError> {
        if self
            .departure_deadline
            .is_some_and(|deadline| deadline <= context.now.steady)
        {
            tracing::warn!(
                target: "connection",
                user = &*self.connection.login.user,
                "a connection that was leaving has waited too long: what it had sent last is dropped"
            );
            let answer = matches!(
                self.stage,
                Stage::ClosingChannels { answer: true } | Stage::DeletingQueues { answer: true }
            );
            self.finish(answer, out);
            return Ok(());
        }
        self.channels
            .handle_timeout(&mut ChannelContext::new(&mut self.connection, out, context))
    }

    /// The socket has taken all the output.
    pub(crate) fn handle_drained(&mut self, out: &mut Output, context: &mut ShardContext) {
        self.channels
            .refill(&mut ChannelContext::new(&mut self.connection, out, context));
    }

    /// The client has gone. Frames that it sent may still follow.
    pub(crate) fn handle_hang_up(&mut self, out: &mut Output, context: &mut ShardContext) {
        self.connection.has_hung_up = true;
        self.start_departure(out, context);
    }

    /// No more frames will follow a hang-up.
    pub(crate) fn handle_end_of_input(&mut self) {
        if self.stage == Stage::Open {
            self.stage = Stage::ClosingChannels { answer: false };
        }
    }

    /// Lets a blocked session go on if the alarm has cleared. On a full disk, a publisher that waits for its confirms
    /// would never publish again, and so never learn why: it is blocked at once.
    pub(crate) fn review_alarm(&mut self, out: &mut Output, context: &ShardContext) {
        match context.alarm {
            None if self.is_blocked => {
                self.is_blocked = false;
                notify_flow(Method::ConnectionUnblocked, &self.connection, out);
            }
            Some(Alarm::Disk)
                if !self.is_blocked
                    && (self.connection.in_flight_bytes > 0 || self.channels.await_confirms()) =>
            {
                self.is_blocked = true;
                notify_blocked(Alarm::Disk, &self.connection, out);
            }
            _ => {}
        }
    }

    /// Finishes a batch of frames and events.
    pub(crate) fn flush(
        &mut self,
        out: &mut Output,
        context: &mut ShardContext,
    ) -> Result<(), MethodError> {
        self.review_access(out, context)?;
        if matches!(self.stage, Stage::ClosingChannels { .. }) {
            self.start_departure(out, context);
        }
        if context.has_lease && self.connection.lease_deadline.take().is_some() {
            self.channels.mark_all_dirty();
        }
        let held_bytes = self.channels.deferred_bytes();
        self.channels
            .flush(&mut ChannelContext::new(&mut self.connection, out, context))?;
        if self.channels.deferred_bytes() < held_bytes {
            self.note_progress(context);
        }
        let cx = &mut ChannelContext::new(&mut self.connection, out, context);
        cx.connection.exchange_cache.flush();
        if let Stage::ClosingChannels { answer } = self.stage {
            self.channels.close_finished(cx);
            self.channels.flush(cx)?;
            if self.channels.is_empty() {
                self.stage = Stage::DeletingQueues { answer };
                if !delete_owned_queues(cx) {
                    self.finish(answer, out);
                }
            }
        }
        Ok(())
    }

    /// Lets go of everything at once, because the broker is closing the connection.
    pub(crate) fn abort(&mut self, out: &mut Output, context: &mut ShardContext) {
        let cx = &mut ChannelContext::new(&mut self.connection, out, context);
        self.channels.abort(cx);
        cx.connection.exchange_cache.flush();
        delete_owned_queues(cx);
    }

    pub(crate) fn check_invariants(&self) {
        self.channels.check_invariants(self.connection.staged_bytes);
    }

    pub(crate) fn report(&self, context: &ShardContext) -> (ConnectionStatus, Vec<ChannelReport>) {
        let lacks_credit = self.connection.in_flight_bytes >= CREDIT_BYTES
            || self
                .out_of_credit_at
                .is_some_and(|time| context.now.steady.since(time) < FLOW_STATE_HOLD);
        let activity = match self.stage {
            Stage::Open if self.is_blocked => ConnectionStatus::Blocked,
            Stage::Open if context.alarm.is_some() => ConnectionStatus::Blocking,
            Stage::Open if lacks_credit => ConnectionStatus::Flow,
            Stage::Open => ConnectionStatus::Running,
            _ => ConnectionStatus::Closing,
        };
        (activity, self.channels.report(activity))
    }

    fn finish(&mut self, answer: bool, out: &mut Output) {
        if answer {
            out.method(0, Method::ConnectionCloseOk);
        }
        self.stage = Stage::Over;
        self.departure_deadline = None;
    }

    fn start_departure(&mut self, out: &mut Output, context: &mut ShardContext) {
        if self.departure_deadline.is_none() && !self.is_over() {
            self.departure_deadline = Some(context.now.steady + DEPARTURE_TIMEOUT);
            self.channels.start_departures(&mut ChannelContext::new(
                &mut self.connection,
                out,
                context,
            ));
        }
    }

    fn note_progress(&mut self, context: &ShardContext) {
        if let Some(deadline) = &mut self.departure_deadline {
            *deadline = context.now.steady + DEPARTURE_TIMEOUT;
        }
    }

    /// Applies a change of users or permissions, to running consumers too.
    #[inline]
    pub(crate) fn review_access(
        &mut self,
        out: &mut Output,
        context: &mut ShardContext,
    ) -> Result<(), MethodError> {
        if self.access_version == context.catalog.access_version() {
            return Ok(());
        }
        self.apply_access(out, context)
    }

    #[cold]
    fn apply_access(
        &mut self,
        out: &mut Output,
        context: &mut ShardContext,
    ) -> Result<(), MethodError> {
        let catalog = &context.catalog;
        self.access_version = catalog.access_version();
        let Login { user, vhost, .. } = &self.connection.login;
        let forced = |text: String| AmqpError::new(ReplyCode::ConnectionForced, text);
        catalog
            .user(user)
            .ok_or_else(|| forced(format!("user '{user}' is deleted")))?;
        catalog
            .vhost(vhost)
            .ok_or_else(|| forced(format!("vhost '{vhost}' is deleted")))?;
        let revoked = || {
            forced(format!(
                "user '{user}' no longer has access to vhost '{vhost}'"
            ))
        };
        self.connection.access = catalog.access(user, vhost).ok_or_else(revoked)?;
        self.connection.exchange_cache.flush();
        let cx = &mut ChannelContext::new(&mut self.connection, out, context);
        self.channels
            .all()
            .try_for_each(|channel| channel.review_access(cx))
    }
}

#[inline]
fn is_spent(connection: &ConnectionState, channels: &Channels) -> bool {
    connection.in_flight_bytes >= CREDIT_BYTES || channels.deferred_bytes() >= MAX_HELD_BYTES
}

fn starts_a_publish(frame: Frame) -> bool {
    frame.kind == FrameKind::Method
        && MethodId::peek(frame.payload) == Some(MethodId::BASIC_PUBLISH)
}

fn notify_blocked(alarm: Alarm, connection: &ConnectionState, out: &mut Output) {
    let reason = if alarm == Alarm::Memory {
        "low on memory"
    } else {
        "low on disk"
    };
    notify_flow(Method::ConnectionBlocked { reason }, connection, out);
}

fn notify_flow(method: Method, connection: &ConnectionState, out: &mut Output) {
    if has_capability(&connection.login.client_properties, "connection.blocked") {
        out.method(0, method);
    }
}

/// Returns whether there is anything to wait for.
fn delete_owned_queues(cx: &mut ChannelContext) -> bool {
    let owns_queues = std::mem::take(&mut cx.connection.owns_queues);
    if owns_queues {
        cx.submit(
            ChannelId::default(),
            Command::ReleaseOwner(cx.connection.id),
        );
    }
    owns_queues
}

/// Handles a heartbeat or a frame on channel 0, and returns the stage that follows.
fn handle_control(frame: Frame, cx: &mut ChannelContext) -> Result<Stage, MethodError> {
    let unexpected = |text: &str| Err(AmqpError::new(ReplyCode::UnexpectedFrame, text).into());
    match (frame.kind, frame.channel) {
        (FrameKind::Heartbeat, 0) => Ok(Stage::Open),
        (FrameKind::Heartbeat, _) => unexpected("a heartbeat belongs on channel 0"),
        (FrameKind::Header | FrameKind::Body, _) => unexpected("channel 0 carries no messages"),
        (FrameKind::Method, _) => match parse_method(frame.payload)? {
            Method::ConnectionClose { .. } => Ok(Stage::ClosingChannels { answer: true }),
            Method::ConnectionUpdateSecret { .. } => {
                cx.out.method(0, Method::ConnectionUpdateSecretOk);
                Ok(Stage::Open)
            }
            method => {
                let text = format!("unexpected method {} on channel 0", method.id());
                Err(MethodError::new(ReplyCode::ChannelError, method.id(), text))
            }
        },
    }
}
