//! The catalog of a node that belongs to a cluster. It feeds the Raft group with commands, notes and
//! ticks, and takes the node through the rest of its start-up and through its stop. The node serves
//! no client until a majority knows that it has started.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::task::Poll;
use std::time::Duration;

use anyhow::{Context, anyhow};

use super::Phase;
use super::catalog_output::CatalogOutput;
use super::catalog_service::Batch;
use super::joining::Reminder;
use crate::base::{Error, ErrorKind, SteadyTime};
use crate::catalog::{CatalogMessage, Command, Membership, Outcome};
use crate::cluster::links::{Event, Expulsion, MembershipView};
use crate::cluster::metadata::{MetadataRaft, TICK};
use crate::config::Config;
use crate::definitions;
use crate::shard::NodeState;

/// How long a stop waits for the last commands, for the others to hear that the lease is released,
/// and for another node to take the lead.
const STOP_TIMEOUT: Duration = Duration::from_secs(1);

const IMPORT_RETRIES: u8 = 3;

pub(crate) struct ReplicatedCatalog {
    group: MetadataRaft,
    output: CatalogOutput,
    events: Receiver<Event>,
    config: Config,
    stage: Stage,
    /// What the links were last told.
    membership: MembershipView,
    tick_at: SteadyTime,
    /// The start-up has moved on, so the next step should not wait for a tick.
    has_work: bool,
    /// How many more times the definitions may be planned again after the cluster has refused them.
    import_retries: u8,
    reminder: Reminder,
}

enum Stage {
    /// Tells the cluster that this node has started, once it has been admitted and has a vote.
    Announcing(BootCommand),
    LoadingDefinitions(BootCommand),
    AwaitingLease,
    Ready,
    Serving {
        has_lease: bool,
    },
    Stopping {
        deadline: SteadyTime,
    },
    Stopped,
}

/// A command that is submitted again and again until a majority has judged it.
struct BootCommand {
    command: Box<Command>,
    /// Set while it is submitted.
    verdict: Option<Receiver<Result<Outcome, Error>>>,
}

impl ReplicatedCatalog {
    pub(crate) fn new(
        group: MetadataRaft,
        output: CatalogOutput,
        events: Receiver<Event>,
        config: Config,
        reminder: Reminder,
    ) -> Self {
        let started = Command::Membership(Membership::Booted {
            name: config.node_name.as_str().into(),
            defaults: (&config).into(),
        });
        let mut member = Self {
            group,
            output,
            events,
            config,
            stage: Stage::Announcing(BootCommand::new(started)),
            membership: MembershipView::default(),
            tick_at: SteadyTime(0),
            has_work: true,
            import_retries: IMPORT_RETRIES,
            reminder,
        };
        member.share_membership();
        member
    }

    pub(crate) fn inbox(&self) -> &Receiver<CatalogMessage> {
        self.output.inbox()
    }

    pub(crate) fn phase(&self) -> Phase {
        match self.stage {
            Stage::Announcing(_) | Stage::LoadingDefinitions(_) | Stage::AwaitingLease => {
                Phase::Starting
            }
            Stage::Ready => Phase::Ready,
            Stage::Serving { .. } => Phase::Serving,
            Stage::Stopping { .. } => Phase::Stopping,
            Stage::Stopped => Phase::Stopped,
        }
    }

    pub(crate) fn next_timeout(&self) -> Option<SteadyTime> {
        match self.stage {
            Stage::Stopped => None,
            _ if self.has_work => Some(SteadyTime(0)),
            _ => Some(self.tick_at),
        }
    }

    pub(crate) fn serve(&mut self, node_state: Arc<NodeState>) {
        self.output.serve(node_state);
        self.stage = Stage::Serving { has_lease: true };
    }

    pub(crate) fn step(&mut self, batch: Batch, now: SteadyTime) -> anyhow::Result<()> {
        self.has_work = false;
        self.output.begin_step(now);
        // The tick comes before the notes, because some of those may have arrived after `now`.
        if now >= self.tick_at {
            self.tick_at = now + TICK;
            self.group.tick(now, &mut self.output);
        }
        for (command, reply) in batch.commands {
            self.group.submit(command, reply, now);
        }
        if batch.has_stop && !matches!(self.stage, Stage::Stopping { .. } | Stage::Stopped) {
            self.group.release_lease();
            self.stage = Stage::Stopping {
                deadline: now + STOP_TIMEOUT,
            };
        }
        for event in self.events.try_iter() {
            match event {
                Event::Peers(peers) => self.group.set_peers(&peers),
                Event::Metadata(from, note) => {
                    self.group
                        .handle_message(from, postcard::from_bytes(&note)?)?;
                }
                // A member that this cluster has done away with cannot end it.
                Event::Expelled(Expulsion::Superseded { by })
                    if self.membership.retired.contains(&by) =>
                {
                    if self.reminder.take_if_due(now) {
                        tracing::warn!(
                            "a former member has been recovered alone, and keeps calling. This cluster had \
                             removed it before, and goes on"
                        );
                    }
                }
                Event::Expelled(expulsion) => return Err(self.group.expel(expulsion)),
            }
        }
        self.group.advance(now, &mut self.output)?;
        self.share_membership();
        self.advance_stage(now)
    }

    fn advance_stage(&mut self, now: SteadyTime) -> anyhow::Result<()> {
        let holds_lease = now < self.group.lease_until();
        match &mut self.stage {
            Stage::Announcing(command) | Stage::LoadingDefinitions(command)
                if command.verdict.is_none() =>
            {
                if self.group.is_voter() {
                    command.submit(&mut self.group, now);
                    self.has_work = true;
                }
            }
            Stage::Announcing(command) => {
                if command.poll()?.is_ready() {
                    if let Some(unmet) = self.group.catalog().unmet_defaults(self.group.me()) {
                        tracing::warn!(
                            "this node is configured with {unmet}. A cluster's defaults change once \
                             all its members have started with the same"
                        );
                    }
                    let definitions =
                        definitions::boot_command(&self.config, self.group.catalog(), false)?;
                    self.stage = Stage::LoadingDefinitions(BootCommand::new(definitions));
                    self.has_work = true;
                }
            }
            Stage::LoadingDefinitions(command) => {
                let progress = command.poll();
                // The import was planned against the catalog as it was then. A client of another
                // node may since have taken a name or reached a limit, which a new plan allows for.
                if progress.is_err() && self.import_retries > 0 {
                    self.import_retries -= 1;
                    let definitions =
                        definitions::boot_command(&self.config, self.group.catalog(), false)?;
                    *command = BootCommand::new(definitions);
                    self.has_work = true;
                    return Ok(());
                }
                let progress = progress.context("cannot apply the configured definitions")?;
                if progress.is_ready() {
                    self.stage = Stage::AwaitingLease;
                    self.has_work = true;
                }
            }
            Stage::AwaitingLease if holds_lease => {
                self.output.hold_snapshot();
                self.stage = Stage::Ready;
            }
            Stage::Serving { has_lease } if *has_lease != holds_lease => {
                *has_lease = holds_lease;
                log_lease(holds_lease);
            }
            Stage::Stopping { deadline } => {
                let is_finished = self.group.is_idle() && self.group.is_release_known();
                if now >= *deadline || (is_finished && !self.group.resign()) {
                    self.stage = Stage::Stopped;
                } else if is_finished {
                    self.group.advance(now, &mut self.output)?;
                }
            }
            Stage::AwaitingLease | Stage::Ready | Stage::Serving { .. } | Stage::Stopped => {}
        }
        if self.phase() == Phase::Starting && self.reminder.take_if_due(now) {
            self.log_wait();
        }
        Ok(())
    }

    fn log_wait(&self) {
        if self.group.is_rejoining() {
            tracing::info!(
                "waiting to rejoin, which takes a majority of the cluster without this node. If there will \
                 never be one, stop this node and run `lepus recover alone`"
            );
            return;
        }
        let Some(losses) = self.group.would_lose() else {
            tracing::info!(
                "waiting for a majority of the cluster. If it is lost for good, see `lepus recover --help`"
            );
            return;
        };
        let name = &self.config.node_name;
        tracing::warn!(
            "waiting, because this node's data directory is empty, and the cluster has a member named \
             {name} that had data. To take its place would give up: {losses}. If that directory still \
             exists, stop this node and start it there. If it is lost for good, run on another member: \
             lepus ctl replace_cluster_node {name}"
        );
    }

    fn share_membership(&mut self) {
        self.output
            .links
            .progress()
            .set_journal(self.group.saved_position());
        let membership = self.group.membership();
        if membership != self.membership {
            if membership.members != self.membership.members {
                tracing::info!(members = %membership.members.join(","), "the cluster has these members");
            }
            self.output.links.set_membership(membership.clone());
            self.membership = membership;
        }
    }
}

impl BootCommand {
    fn new(command: Command) -> Self {
        Self {
            command: Box::new(command),
            verdict: None,
        }
    }

    fn submit(&mut self, group: &mut MetadataRaft, now: SteadyTime) {
        let (sender, verdict) = mpsc::channel();
        let reply = Box::new(move |outcome| _ = sender.send(outcome));
        group.submit(Command::clone(&self.command), reply, now);
        self.verdict = Some(verdict);
    }

    fn poll(&mut self) -> anyhow::Result<Poll<()>> {
        match self.verdict.as_ref().and_then(|it| it.try_recv().ok()) {
            Some(Ok(_)) => Ok(Poll::Ready(())),
            // There was no majority in time.
            Some(Err(error)) if error.kind == ErrorKind::Unavailable => {
                self.verdict = None;
                Ok(Poll::Pending)
            }
            Some(Err(error)) => Err(anyhow!(error.text)),
            None => Ok(Poll::Pending),
        }
    }
}

fn log_lease(has_lease: bool) {
    if has_lease {
        tracing::info!("this node's definitions are current again");
    } else {
        tracing::warn!(
            "this node cannot tell whether its definitions are current, because it is cut off from \
             the cluster or lags behind it: it confirms no publishes and fails its readiness checks until it can"
        );
    }
}
