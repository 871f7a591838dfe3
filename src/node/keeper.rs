//! Whoever keeps the catalog: the writer of a lone node, or a member of a cluster. The rest of a start is the same.

use std::sync::Arc;

use anyhow::anyhow;

use super::catalog_writer::{CatalogWriter, RunningWriter};
use super::joining::Joining;
use super::member::RunningMember;
use crate::catalog::{Catalog, Handle};
use crate::cluster::{Cluster, control};
use crate::config::Config;
use crate::management;
use crate::shard::Broker;
use crate::store::{DataDir, Journal};

/// Its snapshot does not change until it serves.
pub enum Keeper {
    Lone(Box<CatalogWriter>),
    Member(RunningMember, Arc<Cluster>),
}

pub enum RunningKeeper {
    Lone(RunningWriter),
    Member(RunningMember),
}

impl Keeper {
    /// In a cluster this waits for a majority, or until `is_interrupted`.
    pub fn open(
        config: &Config,
        data_dir: &DataDir,
        shard_count: u16,
        is_interrupted: &mut dyn FnMut() -> bool,
    ) -> anyhow::Result<(Self, Handle)> {
        let (journal, records) = Journal::open(data_dir)?;
        if config.clustering.is_wanted || control::is_member(&records) {
            let joining = Joining::new(config, data_dir, shard_count, is_interrupted);
            let (member, catalog, cluster) = joining.run(journal, &records)?;
            return Ok((Self::Member(member, cluster), catalog));
        }
        let empty = Catalog::new(data_dir.epoch(), shard_count, super::defaults(config));
        let (mut writer, catalog) = CatalogWriter::new(empty.load(&records)?, journal);
        let setup = management::boot_command(config, &catalog.snapshot(), data_dir.is_new())?;
        writer
            .apply_now(setup)
            .map_err(|error| anyhow!("cannot apply the configured definitions: {}", error.text))?;
        Ok((Self::Lone(writer.into()), catalog))
    }

    pub fn cluster(&self) -> Option<Arc<Cluster>> {
        match self {
            Self::Lone(_) => None,
            Self::Member(_, cluster) => Some(cluster.clone()),
        }
    }

    /// To be called once the shards have restored their queues.
    pub fn serve(self, broker: Arc<Broker>) -> std::io::Result<RunningKeeper> {
        match self {
            Self::Lone(writer) => writer
                .spawn(move |change| broker.announce(change))
                .map(RunningKeeper::Lone),
            Self::Member(member, _) => {
                member.serve(broker);
                Ok(RunningKeeper::Member(member))
            }
        }
    }
}

impl RunningKeeper {
    pub fn stop(self) {
        match self {
            Self::Lone(writer) => writer.stop(),
            Self::Member(member) => member.stop(),
        }
    }
}
