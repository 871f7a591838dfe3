//! The owner of a node's catalog, from start-up to the stop: a lone node's writer, or a member of a
//! cluster. It blocks on its journal and on nothing else, reads no clock, and draws its randomness
//! from a seed, so that a simulation can run it as the node's own thread does.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::{Context, anyhow};

use super::catalog_lifecycle::{Batch, Boot, LinkSetup, Phase, WaitReason};
use super::catalog_writer::CatalogWriter;
use super::joining::{self, Joining};
use super::replicated_catalog::ReplicatedCatalog;
use crate::base::SteadyTime;
use crate::catalog::{Catalog, CatalogHandle, CatalogMessage};
use crate::cluster::links::{LinkEvent, Links};
use crate::cluster::{Cluster, metadata};
use crate::config::{Config, NodeName};
use crate::definitions;
use crate::shard::NodeState;
use crate::storage::Journal;

/// Bounds how long the first command of a batch waits for the last.
const MAX_BATCH_MESSAGES: usize = 512;

/// The state machine of the catalog's thread.
///
/// 1. [`open`](Self::open) it.
/// 2. From then on, call [`step`](Self::step) whenever a message arrives, and at
///    [`next_timeout`](Self::next_timeout). An early call is harmless.
/// 3. Once a step returns [`Phase::Ready`], build the [`NodeState`] from [`handle`](Self::handle)
///    and [`cluster`](Self::cluster), open the shards, and call [`serve`](Self::serve).
/// 4. To stop, close all clients, call [`CatalogHandle::stop`], and step until [`Phase::Stopped`].
///
/// After an error the node must end, and the service must not be called again.
pub struct CatalogService {
    handle: CatalogHandle,
    cluster: Option<Arc<Cluster>>,
    /// Messages that were taken from the inbox and have not been handled.
    pending: VecDeque<CatalogMessage>,
    role: Role,
}

enum Role {
    Lone(Box<CatalogWriter>, LoneStage),
    /// A member that has yet to find or found its cluster.
    Joining(Box<Joining>),
    Member(Box<ReplicatedCatalog>),
    /// Becoming a member has failed.
    Failed,
}

enum LoneStage {
    Ready,
    Serving(Arc<NodeState>),
    Stopped,
}

impl CatalogService {
    /// `records` are those that `journal` was opened with. `start_links` is called once for a
    /// member of a cluster, and never for a lone node.
    pub fn open(
        config: &Config,
        boot: Boot,
        journal: Journal,
        records: &[Vec<u8>],
        now: SteadyTime,
        start_links: impl FnOnce(LinkSetup) -> anyhow::Result<(Links, Receiver<LinkEvent>)>,
    ) -> anyhow::Result<Self> {
        if config.clustering.is_wanted || metadata::is_member(records) {
            let (joining, handle, cluster) =
                Joining::open(config, boot, journal, records, now, start_links)
                    .map_err(joining::explain)?;
            return Ok(Self {
                handle,
                cluster: Some(Arc::new(cluster)),
                pending: VecDeque::new(),
                role: Role::Joining(Box::new(joining)),
            });
        }
        let empty = Catalog::new(boot.epoch, boot.shard_count, config.into());
        let (mut writer, handle) = CatalogWriter::new(empty.load(records)?, journal);
        let definitions = definitions::boot_command(config, &handle.snapshot(), boot.is_new)?;
        writer
            .apply_now(definitions)?
            .map_err(|error| anyhow!("cannot apply the configured definitions: {}", error.text))?;
        Ok(Self {
            handle,
            cluster: None,
            pending: VecDeque::new(),
            role: Role::Lone(Box::new(writer), LoneStage::Ready),
        })
    }

    pub fn handle(&self) -> CatalogHandle {
        self.handle.clone()
    }

    /// `None` on a lone node.
    pub fn cluster(&self) -> Option<Arc<Cluster>> {
        self.cluster.clone()
    }

    pub fn phase(&self) -> Phase {
        match &self.role {
            Role::Lone(_, LoneStage::Ready) => Phase::Ready,
            Role::Lone(_, LoneStage::Serving(_)) => Phase::Serving,
            Role::Joining(_) => Phase::Starting,
            Role::Member(member) => member.phase(),
            Role::Lone(_, LoneStage::Stopped) | Role::Failed => Phase::Stopped,
        }
    }

    /// `None` unless the service is in [`Phase::Starting`].
    pub(super) fn wait_reason(&self) -> Option<WaitReason> {
        match &self.role {
            Role::Joining(joining) => Some(joining.wait_reason()),
            Role::Member(member) if member.phase() == Phase::Starting => Some(member.wait_reason()),
            _ => None,
        }
    }

    /// Gives a node that has no cluster yet the latest answer of the `dns` backend.
    pub(super) fn set_discovered(&mut self, nodes: &[NodeName]) {
        if let Role::Joining(joining) = &mut self.role {
            joining.set_discovered(nodes);
        }
    }

    /// To be called in [`Phase::Ready`], once the shards have restored their queues.
    pub fn serve(&mut self, node_state: Arc<NodeState>) {
        debug_assert_eq!(self.phase(), Phase::Ready);
        match &mut self.role {
            Role::Lone(_, stage) => *stage = LoneStage::Serving(node_state),
            Role::Member(member) => member.serve(node_state),
            Role::Joining(_) | Role::Failed => {}
        }
    }

    /// Handles a batch of messages, the links' events and whatever is due.
    pub fn step(&mut self, now: SteadyTime) -> anyhow::Result<Phase> {
        self.step_role(now).map_err(joining::explain)?;
        Ok(self.phase())
    }

    fn step_role(&mut self, now: SteadyTime) -> anyhow::Result<()> {
        let has_joined = match &mut self.role {
            Role::Joining(joining) => joining.step(now)?.is_ready(),
            _ => false,
        };
        if has_joined && let Role::Joining(joining) = mem::replace(&mut self.role, Role::Failed) {
            self.role = Role::Member(Box::new(joining.into_member(now)?));
        }
        let batch = self.take_batch();
        match &mut self.role {
            Role::Lone(writer, stage) => {
                let LoneStage::Serving(node_state) = stage else {
                    return Ok(());
                };
                let mut announce = |change| node_state.announce(change);
                writer
                    .apply_batch(batch.commands, now, &mut announce)
                    .context("the catalog cannot go on")?;
                if batch.has_stop {
                    *stage = LoneStage::Stopped;
                }
                Ok(())
            }
            Role::Member(member) => member.step(batch, now),
            Role::Joining(_) | Role::Failed => Ok(()),
        }
    }

    /// When `step` is due even if nothing arrives. The time may have passed.
    pub fn next_timeout(&self) -> Option<SteadyTime> {
        if self.accepts_commands() && !self.pending.is_empty() {
            return Some(SteadyTime(0));
        }
        match &self.role {
            Role::Lone(writer, LoneStage::Serving(_)) => writer.next_timeout(),
            Role::Joining(joining) => Some(joining.next_timeout()),
            Role::Member(member) => member.next_timeout(),
            Role::Lone(..) | Role::Failed => None,
        }
    }

    /// Blocks until a message arrives, or for at most `timeout`, and returns whether one has. With
    /// a timeout of zero it never blocks.
    pub fn wait_for_message(&mut self, timeout: Duration) -> bool {
        let message = match self.role.inbox() {
            Some(inbox) if timeout.is_zero() => inbox.try_recv().ok(),
            Some(inbox) => inbox.recv_timeout(timeout).ok(),
            None => None,
        };
        let Some(message) = message else {
            return false;
        };
        if needs_handling(&message) {
            self.pending.push_back(message);
        }
        true
    }

    /// Commands that arrive before the service accepts any stay in `pending`.
    fn take_batch(&mut self) -> Batch {
        if let Some(inbox) = self.role.inbox() {
            let room = MAX_BATCH_MESSAGES.saturating_sub(self.pending.len());
            self.pending
                .extend(inbox.try_iter().take(room).filter(needs_handling));
        }
        let mut batch = Batch::default();
        if !self.accepts_commands() {
            return batch;
        }
        let count = self.pending.len().min(MAX_BATCH_MESSAGES);
        for message in self.pending.drain(..count) {
            match message {
                CatalogMessage::Command(command, reply) => batch.commands.push((command, reply)),
                CatalogMessage::Stop => batch.has_stop = true,
                CatalogMessage::Wake => {}
            }
        }
        batch
    }

    fn accepts_commands(&self) -> bool {
        matches!(
            self.role,
            Role::Lone(_, LoneStage::Serving(_)) | Role::Member(_)
        )
    }
}

impl Role {
    fn inbox(&self) -> Option<&Receiver<CatalogMessage>> {
        match self {
            Self::Lone(writer, _) => Some(writer.inbox()),
            Self::Joining(joining) => Some(joining.inbox()),
            Self::Member(member) => Some(member.inbox()),
            Self::Failed => None,
        }
    }
}

/// A wake-up has done its job once it has ended a wait.
fn needs_handling(message: &CatalogMessage) -> bool {
    !matches!(message, CatalogMessage::Wake)
}
