//! Runs one bridge, of any kind: opens its ends, forwards, and opens an end again after it fails.
//!
//! Each time that a source is lost, its queue counts a failed delivery for the messages in hand, and
//! a quorum queue drops a message after 20 of those. So a source is opened only once the destination
//! is, and is kept open while the destination merely refuses a message.

use std::future::pending;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::bridge::{Bridge, Cleanup};
use super::end::End;
use super::forwarder::Forwarder;
use super::status::Reporter;
use super::{BridgeKind, State};
use crate::base::{Error, ErrorKind};
use crate::definitions::bridges::AckMode;

/// How long a bridge that is told to stop waits for its last confirms.
const WIND_DOWN_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) enum Failure {
    Source(Error),
    Destination(Error),
}

pub(super) struct Worker<B> {
    bridge: B,
    reporter: Reporter,
    forwarder: Forwarder,
    source: Option<End>,
    destination: Option<End>,
}

impl<B: Bridge> Worker<B> {
    pub(super) fn new(bridge: B, reporter: Reporter) -> Self {
        Self {
            forwarder: Forwarder::new(bridge.forwarding().ack_mode),
            bridge,
            reporter,
            source: None,
            destination: None,
        }
    }

    /// Works until `stopped` says otherwise. `on_limit` is awaited once the bridge has moved all
    /// that it was to move.
    pub(super) async fn run(
        mut self,
        stopped: oneshot::Receiver<Cleanup>,
        on_limit: impl Future<Output = ()>,
    ) {
        let work = async {
            self.forward_through_failures().await;
            self.wind_down().await;
            on_limit.await;
            pending().await
        };
        let cleanup = tokio::select! {
            cleanup = stopped => cleanup.unwrap_or(Cleanup::Keep),
            never = work => never,
        };
        self.wind_down().await;
        self.end(cleanup).await;
    }

    /// Stays paused until `stopped` says otherwise.
    pub(super) async fn stay_paused(self, stopped: oneshot::Receiver<Cleanup>) {
        let cleanup = stopped.await.unwrap_or(Cleanup::Keep);
        // A paused link may be the copy of one that still uses the same queue from another broker.
        let is_shovel = self.bridge.environment().id.kind == BridgeKind::Shovel;
        self.end(if is_shovel { cleanup } else { Cleanup::Keep })
            .await;
    }

    async fn end(self, cleanup: Cleanup) {
        let Self {
            mut bridge,
            reporter,
            ..
        } = self;
        drop(reporter);
        if cleanup != Cleanup::Keep
            && let Err(error) = bridge.clean_up(cleanup).await
        {
            let id = &bridge.environment().id;
            tracing::warn!(
                vhost = &*id.vhost,
                bridge = id.to_string(),
                reason = error.text,
                "a bridge has left its queue or its binding behind at its source"
            );
        }
    }

    /// Returns once the limit is reached.
    async fn forward_through_failures(&mut self) {
        while let Err(failure) = self.open_and_forward().await {
            let mut delay = self.bridge.forwarding().reconnect_delay;
            match failure {
                Failure::Source(error) => {
                    // The same message would end each connection, until the queue dropped it and its neighbours.
                    delay.take_if(|_| error.kind == ErrorKind::Malformed);
                    self.reporter
                        .set_state(State::Failed(format!("source: {error}")));
                    self.close_source().await;
                }
                Failure::Destination(error) => {
                    self.reporter
                        .set_state(State::Failed(format!("destination: {error}")));
                    self.destination = None;
                    self.forwarder.handle_destination_lost();
                }
            }
            match delay {
                Some(delay) => sleep(delay).await,
                None => {
                    self.close_source().await;
                    pending().await
                }
            }
        }
    }

    async fn open_and_forward(&mut self) -> Result<(), Failure> {
        if self.destination.is_none() {
            match self.open_destination().await {
                Ok(destination) => self.destination = Some(destination),
                Err(error) => {
                    // Others may consume the messages in hand for as long as this lasts.
                    self.forwarder.forget_stall();
                    self.close_source().await;
                    return Err(Failure::Destination(error));
                }
            }
        }
        if self.source.is_none() {
            self.forward_until(Forwarder::is_empty).await?;
            self.source = Some(self.bridge.open_source().await.map_err(Failure::Source)?);
            self.forwarder.limit_once(self.bridge.limit());
        }
        self.reporter.set_ends(self.bridge.describe_ends());
        self.forward_until(Forwarder::has_reached_limit).await
    }

    async fn open_destination(&mut self) -> Result<End, Error> {
        let destination = self.bridge.open_destination().await?;
        if self.bridge.forwarding().ack_mode == AckMode::OnConfirm {
            destination.select_confirms().await?;
        }
        Ok(destination)
    }

    async fn forward_until(&mut self, is_done: fn(&Forwarder) -> bool) -> Result<(), Failure> {
        let Some(destination) = &self.destination else {
            return Ok(());
        };
        let source = self.source.as_ref();
        let wake = self.bridge.environment().wake.clone();
        loop {
            let result = self.forwarder.advance(source, destination, &self.bridge);
            self.reporter.set_counts(
                self.forwarder.forwarded_count(),
                self.forwarder.pending_count(),
            );
            result?;
            if is_done(&self.forwarder) {
                return Ok(());
            }
            match self.forwarder.hindrance(destination) {
                Some(reason) => self.reporter.set_state(State::Blocked(reason.into())),
                None if self.forwarder.is_repeating_after_failure() => {}
                None => self.reporter.set_state(State::Running),
            }
            tokio::select! {
                () = wake.notified() => {}
                () = self.forwarder.await_timeout() => {}
                () = self.bridge.await_change(), if source.is_some() => {
                    let source = source.expect("the branch needs a source");
                    self.bridge.adjust(source).await.map_err(Failure::Source)?;
                }
            }
        }
    }

    async fn close_source(&mut self) {
        if let Some(source) = self.source.take() {
            self.forwarder.handle_source_lost(&source);
            self.reporter.set_counts(
                self.forwarder.forwarded_count(),
                self.forwarder.pending_count(),
            );
            source.close().await;
        }
    }

    /// Settles what has been published, and closes both ends.
    async fn wind_down(&mut self) {
        let settle = async {
            // Without acks, the source has no copy of what it has sent.
            if let Some(source) = &self.source
                && self.bridge.forwarding().ack_mode == AckMode::NoAck
            {
                _ = source.cancel().await;
            }
            self.forwarder.wind_down();
            _ = self.forward_until(Forwarder::is_settled).await;
        };
        _ = timeout(WIND_DOWN_TIMEOUT, settle).await;
        for end in [self.source.take(), self.destination.take()]
            .into_iter()
            .flatten()
        {
            end.close().await;
        }
    }
}
