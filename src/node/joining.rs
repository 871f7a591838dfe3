//! How a node takes its place in a cluster at start-up: it founds or finds one if it has none, and then catches up with
//! the catalog. It serves no client until a majority knows that it has started.

use std::os::unix::process::CommandExt;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{env, fs, process};

use anyhow::{Context, anyhow, bail};

use super::member::{Member, RunningMember, Wiring};
use crate::amqp::ReplyCode;
use crate::catalog::{Catalog, Command, Defaults, Effects, Handle, Membership, Roster};
use crate::cluster::Cluster;
use crate::cluster::control::formation::{self, Step};
use crate::cluster::control::{self, Group, Identity, Ledger, TICK};
use crate::cluster::link::{self, Banishment, ClusterId, Event, Links, Run, Standing, Status};
use crate::config::Config;
use crate::message::{LogId, Name, NodeId};
use crate::store::{DataDir, Journal};
use crate::{management, runtime};

/// How long a node with data looks for an existing cluster before it founds one.
const LOOK_AROUND: Duration = Duration::from_secs(1);
const REMINDER_INTERVAL: Duration = Duration::from_secs(10);

/// A signal came while the node was waiting for others.
#[derive(Debug, thiserror::Error)]
#[error("stopped before it had joined its cluster")]
pub struct Interrupted;

pub struct Joining<'a> {
    config: &'a Config,
    data_dir: &'a DataDir,
    shard_count: u16,
    is_interrupted: &'a mut dyn FnMut() -> bool,
    started: Instant,
    remind_at: Duration,
}

impl<'a> Joining<'a> {
    pub fn new(
        config: &'a Config,
        data_dir: &'a DataDir,
        shard_count: u16,
        is_interrupted: &'a mut dyn FnMut() -> bool,
    ) -> Self {
        Self {
            config,
            data_dir,
            shard_count,
            is_interrupted,
            started: Instant::now(),
            remind_at: 2 * LOOK_AROUND,
        }
    }

    pub fn run(
        self,
        journal: Journal,
        records: &[Vec<u8>],
    ) -> anyhow::Result<(RunningMember, Handle, Arc<Cluster>)> {
        self.join(journal, records).map_err(explain)
    }

    fn join(
        mut self,
        journal: Journal,
        records: &[Vec<u8>],
    ) -> anyhow::Result<(RunningMember, Handle, Arc<Cluster>)> {
        let (epoch, defaults) = (self.data_dir.epoch(), super::defaults(self.config));
        let mut lone = Catalog::new(epoch, self.shard_count, defaults);
        let has_data = !records.is_empty() && !control::is_member(records);
        let mut ledger = if control::is_member(records) {
            Ledger::load(journal, records)
                .context("cannot read the catalog's journal. Was it written by a newer Lepus?")?
        } else {
            lone = lone.load(records)?;
            Ledger::blank(journal, new_identity(self.shard_count, None)?)
        };
        let Identity {
            id,
            cluster,
            sponsor,
            banishment,
            ..
        } = ledger.identity().clone();
        banishment.map_or(Ok(()), Err)?;
        if let Some(log) = self.data_dir.emptied_log() {
            bail!(
                "{} has lost its files, so this node could break its promises. Mount it again, or start the node with an \
                 empty data directory, and it is rebuilt from the others",
                log.display()
            );
        }
        // Others may count on its id from the first greeting on. A lone node's records stay until it founds a cluster.
        if !has_data {
            ledger.save()?;
        }

        let (name, run) = (
            Name::from(self.config.node_name.as_str()),
            Run {
                epoch,
                nonce: getrandom::u64()?,
            },
        );
        let own = Status {
            id,
            name: name.clone(),
            run,
            cluster,
            has_data,
            vitals: None,
        };
        let listed = self
            .config
            .clustering
            .members
            .iter()
            .map(|name| name.to_string().into());
        let seeds: Vec<Name> = listed.chain(sponsor.clone()).collect();
        let (handle, publisher) = Handle::new(Catalog::new(epoch, 1, Defaults::default()));
        let (links, events) = self.start_links(&own, &seeds, &handle)?;
        let mut peers = Arc::default();
        if cluster.is_none() {
            peers = self.form(
                &mut ledger,
                lone,
                &own,
                &sponsor.map_or(seeds, |sponsor| vec![sponsor]),
                &events,
            )?;
        }

        let mut wiring = Wiring::new(links.clone(), publisher);
        let mut member = Member::new(
            Group::new(ledger, run, self.shard_count, &mut wiring)?,
            wiring,
            events,
        );
        member.share_standing();
        member.group.set_peers(&peers);
        member.group.campaign_if_alone();
        self.carry_out(
            &mut member,
            &handle,
            Command::Membership(Membership::Started { name, defaults }),
        )?;
        let setup = management::boot_command(self.config, &handle.snapshot(), false)?;
        self.carry_out(&mut member, &handle, setup)
            .context("cannot apply the configured definitions")?;
        Ok((
            member.spawn(handle.clone())?,
            handle.clone(),
            Arc::new(Cluster::new(id, links, handle)),
        ))
    }

    fn start_links(
        &self,
        own: &Status,
        seeds: &[Name],
        handle: &Handle,
    ) -> anyhow::Result<(Links, Receiver<Event>)> {
        let clustering = &self.config.clustering;
        let secret = clustering.secret.clone().context(
            "this data directory belongs to a cluster: pass --cluster-secret-file, or set RABBITMQ_ERLANG_COOKIE",
        )?;
        let address = clustering.listener;
        let listener = runtime::listen(address, 128).map_err(|error| {
            anyhow!("cannot listen for other nodes on {address}: {error}. Change the port in --node-name, or distribution.listener.interface")
        })?;
        tracing::info!(protocol = %"clustering", address = %listener.local_addr()?, "listening");
        let ((sender, events), handle) = (mpsc::channel(), handle.clone());
        let on_event = Box::new(move |event| _ = sender.send(event).map(|()| handle.wake()));
        let standing = Standing {
            cluster: own.cluster,
            ..Standing::default()
        };
        let options = link::Options {
            listener,
            secret,
            own: own.clone(),
            standing,
            seeds: seeds.to_vec(),
            on_event,
        };
        Ok((Links::start(options)?, events))
    }

    /// Gives the ledger a cluster, and returns the peers as last heard of.
    fn form(
        &mut self,
        ledger: &mut Ledger,
        mut lone: Catalog,
        own: &Status,
        listed: &[Name],
        events: &Receiver<Event>,
    ) -> anyhow::Result<Arc<Vec<Status>>> {
        let mut peers: Arc<Vec<Status>> = Arc::default();
        loop {
            match formation::next_step(own, listed, &peers, self.started.elapsed() > LOOK_AROUND) {
                Step::Wait(missing) if missing.is_empty() => {
                    self.wait("for the first listed node to found the cluster")?
                }
                Step::Wait(missing) => self.wait(&format!(
                    "to reach {} to form a cluster",
                    missing.join(", ")
                ))?,
                Step::Conflict(rival) => bail!(
                    "this node has data, and so has {rival}. Only the first member of a cluster keeps its data: \
                     start this node with an empty data directory, or without the list of nodes"
                ),
                Step::Join(cluster) => {
                    break ledger.edit_identity(|identity| identity.cluster = Some(cluster));
                }
                Step::Found => {
                    if !own.has_data && self.config.definitions.is_none() {
                        lone.apply(
                            &management::boot_command(self.config, &lone, true)?,
                            &mut Effects::default(),
                        )?;
                    }
                    let members = peers
                        .iter()
                        .chain([own])
                        .map(|node| (node.id, node.name.clone()));
                    tracing::info!("founding a cluster");
                    break ledger.found(
                        ClusterId(getrandom::u64()?),
                        &lone,
                        Roster::new(members),
                    )?;
                }
            }
            if let Ok(Event::Peers(now)) = events.recv_timeout(TICK) {
                peers = now;
            }
        }
        ledger.save()?;
        Ok(peers)
    }

    /// Submits a command until a majority has judged it.
    fn carry_out(
        &mut self,
        member: &mut Member,
        handle: &Handle,
        command: Command,
    ) -> anyhow::Result<()> {
        let (sender, outcomes) = mpsc::channel();
        let mut is_submitted = false;
        loop {
            if !is_submitted && member.group.is_voter() {
                let sender = sender.clone();
                handle.submit(
                    command.clone(),
                    Box::new(move |outcome| _ = sender.send(outcome)),
                );
                is_submitted = true;
            }
            member.turn()?;
            match outcomes.try_recv() {
                Ok(Err(error)) if error.code == ReplyCode::ResourceError => is_submitted = false,
                Ok(outcome) => return outcome.map(drop).map_err(|error| anyhow!(error.text)),
                Err(_) => self.wait("for a majority of the cluster")?,
            }
        }
    }

    fn wait(&mut self, what: &str) -> Result<(), Interrupted> {
        if self.started.elapsed() >= self.remind_at {
            self.remind_at = self.started.elapsed() + REMINDER_INTERVAL;
            tracing::info!("waiting {what}");
        }
        if (self.is_interrupted)() {
            Err(Interrupted)
        } else {
            Ok(())
        }
    }
}

/// Makes a stopped node blank, and runs it again in this process, to join the cluster of `sponsor`.
pub fn start_over(data_dir: &DataDir, sponsor: &Name) -> anyhow::Result<()> {
    data_dir.mark_logs_begun(false)?;
    // The logs still have traces of deleted queues, whose ids the other cluster may give to new ones.
    for path in (0..data_dir.log_count()).map(|log| data_dir.log_path(LogId(log))) {
        fs::read_dir(&path)?.try_for_each(|file| fs::remove_file(file?.path()))?;
        fs::File::open(path)?.sync_all()?;
    }
    let identity = new_identity(data_dir.log_count(), Some(sponsor.clone()))?;
    Ledger::blank(Journal::open(data_dir)?.0, identity).save()?;
    tracing::info!(node = %sponsor, "starting again, to join another node's cluster");
    Err(process::Command::new(env::current_exe()?)
        .args(env::args_os().skip(1))
        .exec())
    .context("cannot start again")
}

/// Adds the remedy to an error that has one.
pub fn explain(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref::<Banishment>() {
        Some(why) => anyhow!(
            "this node can no longer be a member: {why}. Start it with an empty data directory, and it is rebuilt from the others"
        ),
        None => error,
    }
}

fn new_identity(shard_count: u16, sponsor: Option<Name>) -> anyhow::Result<Identity> {
    // Raft takes 0 for nobody, and JSON's readers keep 53 bits of a number.
    let id = NodeId((getrandom::u64()? >> 11).max(1));
    Ok(Identity {
        id,
        cluster: None,
        shard_count,
        sponsor,
        banishment: None,
    })
}
