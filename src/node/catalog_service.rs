//! The owner of a node's catalog, from start-up to the stop: a lone node's writer, or a member of a
//! cluster. It blocks on its journal and on nothing else, reads no clock, and draws its randomness
//! from a seed, so that a simulation can run it as the node's own thread does.

use std::collections::VecDeque;
use std::mem;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::{Context, anyhow};

use super::catalog_writer::CatalogWriter;
use super::joining::{self, Joining};
use super::replicated_catalog::ReplicatedCatalog;
use crate::base::{BootEpoch, Name, SteadyTime};
use crate::catalog::{Catalog, CatalogHandle, CatalogMessage, Command, Reply};
use crate::cluster::links::{Event, Links, MembershipView, Status};
use crate::cluster::{Cluster, metadata};
use crate::config::Config;
use crate::definitions;
use crate::shard::NodeState;
use crate::storage::{DataDir, Journal};

/// Bounds how long the first command of a batch waits for the last.
const BATCH_MAIL: usize = 512;

/// What the service needs to know about this start of the node.
#[derive(Clone, Debug)]
pub struct Boot {
    pub epoch: BootEpoch,
    /// The journal has never had a record.
    pub is_new: bool,
    /// A log that had files and has none.
    pub emptied_log: Option<PathBuf>,
    pub shard_count: u16,
    /// Gives the node's id, this run's nonce, a new cluster's id and the election timeouts, so it
    /// must differ for every start of every node.
    pub seed: u64,
}

/// What a member's links start from.
pub struct LinkSetup {
    pub own: Status,
    pub membership: MembershipView,
    /// Whom to dial besides the members.
    pub seeds: Vec<Name>,
    /// To be woken after each event that is sent to the service.
    pub catalog: CatalogHandle,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// A member waits for its cluster.
    Starting,
    /// The shards may restore their queues. The snapshot stays as it is until `serve`.
    Ready,
    Serving,
    /// A member finishes its commands, and hands back its lease and its lead.
    Stopping,
    Stopped,
}

/// 1. [`open`](Self::open) it.
/// 2. From then on, call [`step`](Self::step) whenever there is mail and at
///    [`next_timeout`](Self::next_timeout). An early call is harmless.
/// 3. Once a step returns [`Phase::Ready`], build the [`Broker`] from [`handle`](Self::handle) and
///    [`cluster`](Self::cluster), open the shards, and call [`serve`](Self::serve).
/// 4. To stop, close all clients, call [`Handle::stop`], and step until [`Phase::Stopped`].
///
/// After an error the node must end, and the service must not be called again.
pub struct CatalogService {
    handle: CatalogHandle,
    cluster: Option<Arc<Cluster>>,
    /// Mail that was taken from the inbox and has not been handled.
    mail: VecDeque<CatalogMessage>,
    role: Role,
}

enum Role {
    Lone(Box<CatalogWriter>, LoneStage),
    Joining(Box<Joining>),
    Member(Box<ReplicatedCatalog>),
    Failed,
}

enum LoneStage {
    Ready,
    Serving(Arc<NodeState>),
    Stopped,
}

/// One step's share of the mail.
#[derive(Default)]
pub(super) struct Batch {
    pub(crate) commands: Vec<(Command, Reply)>,
    pub(crate) has_stop: bool,
}

impl Boot {
    pub(crate) fn of(data_dir: &DataDir, shard_count: u16, seed: u64) -> Self {
        Self {
            epoch: data_dir.epoch(),
            is_new: data_dir.is_new(),
            emptied_log: data_dir.emptied_log(),
            shard_count,
            seed,
        }
    }
}

impl CatalogService {
    /// `records` are those that `journal` was opened with. `start_links` is called once for a member
    /// of a cluster, and never for a lone node.
    pub fn open(
        config: &Config,
        boot: Boot,
        journal: Journal,
        records: &[Vec<u8>],
        now: SteadyTime,
        start_links: impl FnOnce(LinkSetup) -> anyhow::Result<(Links, Receiver<Event>)>,
    ) -> anyhow::Result<Self> {
        if config.clustering.is_wanted || metadata::is_member(records) {
            let (joining, handle, cluster) =
                Joining::open(config, boot, journal, records, now, start_links)
                    .map_err(joining::explain)?;
            return Ok(Self {
                handle,
                cluster: Some(Arc::new(cluster)),
                mail: VecDeque::new(),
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
            mail: VecDeque::new(),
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

    /// To be called in [`Phase::Ready`], once the shards have restored their queues.
    pub fn serve(&mut self, node_state: Arc<NodeState>) {
        debug_assert_eq!(self.phase(), Phase::Ready);
        match &mut self.role {
            Role::Lone(_, stage) => *stage = LoneStage::Serving(node_state),
            Role::Member(member) => member.serve(node_state),
            Role::Joining(_) | Role::Failed => {}
        }
    }

    /// Handles a batch of mail, the links' events and whatever is due.
    pub fn step(&mut self, now: SteadyTime) -> anyhow::Result<Phase> {
        self.step_role(now).map_err(joining::explain)?;
        Ok(self.phase())
    }

    fn step_role(&mut self, now: SteadyTime) -> anyhow::Result<()> {
        if let Role::Joining(joining) = &mut self.role
            && joining.step(now)?.is_ready()
            && let Role::Joining(joining) = mem::replace(&mut self.role, Role::Failed)
        {
            self.role = Role::Member(Box::new(joining.into_member(now)?));
        }
        let batch = self.take_batch();
        match &mut self.role {
            Role::Lone(writer, stage) => {
                if let LoneStage::Serving(node_state) = stage {
                    writer
                        .apply_batch(batch.commands, now, &mut |change| {
                            node_state.announce(change)
                        })
                        .context("the catalog cannot go on")?;
                    if batch.has_stop {
                        *stage = LoneStage::Stopped;
                    }
                }
                Ok(())
            }
            Role::Member(member) => member.step(batch, now),
            Role::Joining(_) | Role::Failed => Ok(()),
        }
    }

    /// When `step` is due even if nothing arrives. The time may have passed.
    pub fn next_timeout(&self) -> Option<SteadyTime> {
        match &self.role {
            _ if self.takes_mail() && !self.mail.is_empty() => Some(SteadyTime(0)),
            Role::Lone(writer, LoneStage::Serving(_)) => writer.next_timeout(),
            Role::Joining(joining) => Some(joining.next_timeout()),
            Role::Member(member) => member.next_timeout(),
            Role::Lone(..) | Role::Failed => None,
        }
    }

    /// Blocks until there is mail, or for at most `timeout`, and returns whether any came. With a
    /// timeout of zero it only looks.
    pub fn wait_for_mail(&mut self, timeout: Duration) -> bool {
        let mail = match self.role.inbox() {
            Some(inbox) if timeout.is_zero() => inbox.try_recv().ok(),
            Some(inbox) => inbox.recv_timeout(timeout).ok(),
            None => None,
        };
        let has_come = mail.is_some();
        self.mail.extend(mail.filter(is_kept));
        has_come
    }

    /// Commands that come too early stay in `mail` for later.
    fn take_batch(&mut self) -> Batch {
        if let Some(inbox) = self.role.inbox() {
            let room = BATCH_MAIL.saturating_sub(self.mail.len());
            self.mail
                .extend(inbox.try_iter().take(room).filter(is_kept));
        }
        let mut batch = Batch::default();
        if self.takes_mail() {
            for mail in self.mail.drain(..self.mail.len().min(BATCH_MAIL)) {
                match mail {
                    CatalogMessage::Command(command, reply) => {
                        batch.commands.push((command, reply))
                    }
                    CatalogMessage::Stop => batch.has_stop = true,
                    CatalogMessage::Wake => {}
                }
            }
        }
        batch
    }

    fn takes_mail(&self) -> bool {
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
fn is_kept(mail: &CatalogMessage) -> bool {
    !matches!(mail, CatalogMessage::Wake)
}
