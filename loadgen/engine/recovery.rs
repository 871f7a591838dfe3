//! Gets a worker's lost connections back. Connecting blocks, so each gets a thread, and the worker
//! goes on with the connections that it still has.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use mio::{Registry, Token, Waker};

use super::client::Client;
use super::dialer::Dialer;
use super::shared::nanos;
use super::turn::{Report, Turn};
use crate::client::Connection;

/// Give it each error of a client with `on_error`, and call `poll` once in each of the worker's
/// turns.
pub struct Recovery {
    /// How long to wait before each attempt. `None` turns recovery off.
    interval: Option<RangeInclusive<Duration>>,
    /// By the client's index.
    absent: BTreeMap<usize, Absence>,
    sender: Sender<Dialled>,
    receiver: Receiver<Dialled>,
    waker: Arc<Waker>,
}

/// It lasts until the client is established again, which may take several connections.
struct Absence {
    reason: String,
    give_up_at: Instant,
}

struct Dialled {
    client: usize,
    result: Result<Connection>,
}

impl Recovery {
    pub fn new(interval: Option<RangeInclusive<Duration>>, waker: Arc<Waker>) -> Self {
        let (sender, receiver) = mpsc::channel();
        Self {
            interval,
            absent: BTreeMap::new(),
            sender,
            receiver,
            waker,
        }
    }

    /// Starts to reconnect, or returns the error if it must end the run.
    #[cold]
    pub fn on_error(
        &mut self,
        index: usize,
        client: &mut Client,
        error: anyhow::Error,
        turn: &mut Turn,
    ) -> Result<()> {
        let Some(interval) = self.interval.clone().filter(|_| client.is_outage(&error)) else {
            return Err(error);
        };
        let dialer = client.dialer.clone();
        let lost_node = client.connection.node;
        let absence = self.absent.entry(index).or_insert_with(|| {
            let reason = format!("{error:#}");
            let silence = nanos(client.missed_heartbeats_for());
            let at = turn.read_clock().saturating_sub(silence);
            turn.report(Report::ConnectionLost {
                at,
                node: dialer.broker.nodes[lost_node].address.host_and_port.clone(),
                reason: reason.clone(),
            });
            Absence {
                reason,
                give_up_at: Instant::now() + *interval.end() + dialer.broker.timeout,
            }
        });
        if Instant::now() >= absence.give_up_at {
            return Err(absence.give_up(&dialer, &error));
        }
        client.disconnect(turn)?;
        turn.announce_outage();

        let give_up_at = absence.give_up_at;
        let sender = self.sender.clone();
        let waker = self.waker.clone();
        let reconnect = move || {
            let result = redial(&dialer, lost_node, &interval, give_up_at);
            // Neither matters if the worker has ended.
            sender
                .send(Dialled {
                    client: index,
                    result,
                })
                .ok();
            waker.wake().ok();
        };
        thread::Builder::new()
            .name("reconnect".into())
            .spawn(reconnect)
            .context("cannot start a thread to reconnect")?;
        Ok(())
    }

    /// Hands over the new connections, and reports the clients that are back.
    #[inline]
    pub fn poll(
        &mut self,
        clients: &mut [Client],
        registry: &Registry,
        turn: &mut Turn,
    ) -> Result<()> {
        if self.absent.is_empty() {
            return Ok(());
        }
        for Dialled {
            client: index,
            result,
        } in self.receiver.try_iter()
        {
            let client = &mut clients[index];
            client.connection =
                result.map_err(|error| self.absent[&index].give_up(&client.dialer, &error))?;
            client.connection.register(registry, Token(index))?;
            client.start();
        }
        self.absent.retain(|&index, _| {
            let is_back = clients[index].is_established();
            if is_back {
                turn.report(Report::ConnectionBack { at: turn.now });
                turn.announce_outage();
            }
            !is_back
        });
        Ok(())
    }
}

impl Absence {
    fn give_up(&self, dialer: &Dialer, last_error: &anyhow::Error) -> anyhow::Error {
        let timeout = dialer.broker.timeout.as_secs_f64();
        anyhow!(
            "{}, and did not come back in {timeout} s: {last_error:#}",
            self.reason
        )
    }
}

/// After each wait, tries every node, with the one that was lost as the last.
fn redial(
    dialer: &Dialer,
    lost_node: usize,
    interval: &RangeInclusive<Duration>,
    give_up_at: Instant,
) -> Result<Connection> {
    let node_count = dialer.broker.nodes.len();
    let timeout = dialer.broker.timeout_per_node();
    loop {
        let range = *interval.end() - *interval.start();
        thread::sleep(*interval.start() + range.mul_f64(fastrand::f64()));
        for step in 1..=node_count {
            match dialer.dial((lost_node + step) % node_count, timeout) {
                Err(_) if step < node_count || Instant::now() < give_up_at => {}
                result => return result,
            }
        }
    }
}
