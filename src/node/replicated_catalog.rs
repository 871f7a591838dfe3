//! The catalog of a node that belongs to a cluster. It feeds the metadata Raft group with commands,
//! messages and ticks, and takes the node through the rest of its start-up and through its stop.
//!
//! The node must serve no client until a majority knows that it has started.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::task::Poll;
use std::time::Duration;

use anyhow::{Context, anyhow};

use super::catalog_lifecycle::{Batch, Phase, WaitReason};
use super::catalog_output::CatalogOutput;
use super::reminder::Reminder;
use crate::base::{Error, ErrorKind, SteadyTime};
use crate::catalog::Answer;
use crate::catalog::{CatalogMessage, Command, MembershipCommand, Outcome};
use crate::cluster::links::{Expulsion, LinkEvent, MembershipView};
use crate::cluster::metadata::{MetadataRaft, TICK};
use crate::config::Config;
use crate::definitions;
use crate::shard::NodeState;

/// How long a stop waits for the last commands, for the others to hear that the lease is released,
/// and for another node to take the lead.
const STOP_TIMEOUT: Duration = Duration::from_secs(1);

/// How often the configured definitions are planned again after the cluster has refused them.
const IMPORT_RETRIES: u8 = 3;

pub(super) struct ReplicatedCatalog {
    raft: MetadataRaft,
    output: CatalogOutput,
    events: Receiver<LinkEvent>,
    config: Config,
    stage: Stage,
    /// What the links were last told.
    membership: MembershipView,
    tick_at: SteadyTime,
    /// Whether the start-up has moved on, so the next step should not wait for a tick.
    has_work: bool,
    import_retries_left: u8,
    reminder: Reminder,
}

/// A member passes through these in order.
enum Stage {
    /// Tells the cluster that this node has started, once it has been admitted and has a vote.
    Announcing(BootCommand),
    /// Imports the definitions that the configuration names.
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

/// A command that is submitted again and again until the cluster has applied or refused it.
struct BootCommand {
    command: Box<Command>,
    /// Where its result will arrive. `None` while it needs to be submitted.
    result: Option<Receiver<Result<Outcome, Error>>>,
}

impl ReplicatedCatalog {
    pub(super) fn new(
        raft: MetadataRaft,
        output: CatalogOutput,
        events: Receiver<LinkEvent>,
        config: Config,
        now: SteadyTime,
    ) -> Self {
        let started = Command::Membership(MembershipCommand::Booted {
            name: config.node_name.as_str().into(),
            defaults: (&config).into(),
        });
        let mut member = Self {
            raft,
            output,
            events,
            config,
            stage: Stage::Announcing(BootCommand::new(started)),
            membership: MembershipView::default(),
            tick_at: SteadyTime(0),
            has_work: true,
            import_retries_left: IMPORT_RETRIES,
            reminder: Reminder::new(now),
        };
        member.update_links();
        member
    }

    pub(super) fn inbox(&self) -> &Receiver<CatalogMessage> {
        self.output.inbox()
    }

    pub(super) fn phase(&self) -> Phase {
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

    pub(super) fn next_timeout(&self) -> Option<SteadyTime> {
        match self.stage {
            Stage::Stopped => None,
            _ if self.has_work => Some(SteadyTime(0)),
            _ => Some(self.tick_at),
        }
    }

    pub(super) fn serve(&mut self, node_state: Arc<NodeState>) {
        self.output.serve(node_state);
        self.stage = Stage::Serving { has_lease: true };
    }

    pub(super) fn step(&mut self, batch: Batch, now: SteadyTime) -> anyhow::Result<()> {
        self.has_work = false;
        self.output.begin_step(now);
        // The tick comes before the messages, because some of those may have arrived after `now`.
        if now >= self.tick_at {
            self.tick_at = now + TICK;
            self.raft.tick(now, &mut self.output);
        }
        for (command, reply) in batch.commands {
            self.raft.submit(command, reply, now);
        }
        if batch.has_stop && !matches!(self.stage, Stage::Stopping { .. } | Stage::Stopped) {
            self.raft.release_lease();
            self.stage = Stage::Stopping {
                deadline: now + STOP_TIMEOUT,
            };
        }
        for event in self.events.try_iter() {
            match event {
                LinkEvent::Peers(peers) => self.raft.set_peers(&peers),
                LinkEvent::Metadata(from, bytes) => {
                    self.raft
                        .handle_message(from, postcard::from_bytes(&bytes)?)?;
                }
                // A former member must not be able to stop the cluster that has removed it.
                LinkEvent::Expelled(Expulsion::Superseded { by })
                    if self.membership.retired.contains(&by) =>
                {
                    if self.reminder.take_if_due(now) {
                        tracing::warn!(
                            "a former member has been recovered alone, and keeps calling. This \
                             cluster had removed it before, and goes on"
                        );
                    }
                }
                LinkEvent::Expelled(expulsion) => return Err(self.raft.expel(expulsion)),
            }
        }
        self.raft.advance(now, &mut self.output)?;
        self.update_links();
        self.advance_stage(now)
    }

    /// Moves on to the next stage of the start-up or the stop, if the present one is over.
    fn advance_stage(&mut self, now: SteadyTime) -> anyhow::Result<()> {
        let holds_lease = now < self.raft.lease_until();
        match &mut self.stage {
            Stage::Announcing(command) | Stage::LoadingDefinitions(command)
                if !command.is_submitted() =>
            {
                if self.raft.is_voter() {
                    command.submit(&mut self.raft, now);
                    self.has_work = true;
                }
            }
            Stage::Announcing(command) => {
                if command.poll()?.is_ready() {
                    if let Some(unmet) = self.raft.catalog().unmet_defaults(self.raft.me()) {
                        tracing::warn!(
                            "this node is configured with {unmet}. A cluster's defaults change \
                             once all its members have started with the same"
                        );
                    }
                    self.plan_import()?;
                }
            }
            Stage::LoadingDefinitions(command) => {
                let progress = command.poll();
                // The import was planned against the catalog as it was then. A client of another
                // node may since have taken a name or reached a limit, which a new plan allows for.
                if progress.is_err() && self.import_retries_left > 0 {
                    self.import_retries_left -= 1;
                    return self.plan_import();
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
                let is_finished = self.raft.is_idle() && self.raft.is_release_known();
                if now >= *deadline {
                    self.stage = Stage::Stopped;
                } else if is_finished {
                    let is_passing_lead = self.raft.resign();
                    if is_passing_lead {
                        self.raft.advance(now, &mut self.output)?;
                    } else {
                        self.stage = Stage::Stopped;
                    }
                }
            }
            Stage::AwaitingLease | Stage::Ready | Stage::Serving { .. } | Stage::Stopped => {}
        }
        Ok(())
    }

    /// Plans the import of the configured definitions against the catalog as it is now.
    fn plan_import(&mut self) -> anyhow::Result<()> {
        let command = definitions::boot_command(&self.config, self.raft.catalog(), false)?;
        self.stage = Stage::LoadingDefinitions(BootCommand::new(command));
        self.has_work = true;
        Ok(())
    }

    pub(super) fn wait_reason(&self) -> WaitReason {
        if self.raft.is_rejoining() {
            return WaitReason::ordinary(
                "waiting to rejoin, which takes a majority of the cluster without this node. If \
                 there will never be one, stop this node and run `lepus recover alone`"
                    .into(),
            );
        }
        let Some(losses) = self.raft.would_lose() else {
            return WaitReason::ordinary(format!(
                "waiting for a majority of the cluster{}. If it is lost for good, see `lepus \
                 recover --help`",
                self.describe_unreached()
            ));
        };
        let name = &self.config.node_name;
        let text = format!(
            "waiting, because this node's data directory is empty, and the cluster has a member \
             named {name} that had data. To take its place would give up: {losses}. If that \
             directory still exists, stop this node and start it there. If it is lost for good, \
             run on another member: lepus ctl replace_cluster_node {name}"
        );
        WaitReason {
            text,
            needs_operator: true,
        }
    }

    fn describe_unreached(&self) -> String {
        let peers = self.output.links.peers();
        let mut unreached = self.membership.members.clone();
        unreached.retain(|name| {
            **name != *self.config.node_name && peers.iter().all(|peer| peer.name != *name)
        });
        unreached.sort();
        if unreached.is_empty() {
            return String::new();
        }
        format!(", and cannot reach {}", unreached.join(", "))
    }

    /// Tells the links how far the journal is saved, and who the members are if that has changed.
    fn update_links(&mut self) {
        self.output
            .links
            .progress()
            .set_journal(self.raft.saved_position());
        let membership = self.raft.membership();
        if membership != self.membership {
            if membership.members != self.membership.members {
                let members = membership.members.join(",");
                tracing::info!(%members, "the cluster has these members");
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
            result: None,
        }
    }

    fn is_submitted(&self) -> bool {
        self.result.is_some()
    }

    fn submit(&mut self, raft: &mut MetadataRaft, now: SteadyTime) {
        let (sender, result) = mpsc::channel();
        let reply = Box::new(move |answer: Answer| _ = sender.send(answer.result));
        raft.submit(Command::clone(&self.command), reply, now);
        self.result = Some(result);
    }

    /// Ready once the command is applied. An error means that the cluster has refused it.
    fn poll(&mut self) -> anyhow::Result<Poll<()>> {
        match self.result.as_ref().and_then(|it| it.try_recv().ok()) {
            Some(Ok(_)) => Ok(Poll::Ready(())),
            // There was no majority in time, so the command is to be submitted again.
            Some(Err(error)) if error.kind == ErrorKind::Unavailable => {
                self.result = None;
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
            "this node cannot tell whether its definitions are current, because it is cut off \
             from the cluster or lags behind it: it confirms no publishes and fails its readiness \
             checks until it can"
        );
    }
}
