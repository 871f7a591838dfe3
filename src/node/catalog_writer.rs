//! The catalog of a lone node. It syncs the records of a batch of commands in one commit, and only
//! then lets anybody see or hear of them. A change that could not be synced has no effect.

use std::sync::mpsc::Receiver;
use std::time::Duration;

use crate::base::{ConnectionId, Error, ErrorKind, SteadyTime};
use crate::catalog::Answer;
use crate::catalog::{
    Catalog, CatalogChange, CatalogEffects, CatalogHandle, CatalogMessage, Command, Outcome,
    Record, Reply, SnapshotWriter,
};
use crate::storage::{self, Journal};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// Any [`storage::Error`] that a method returns is fatal. After a failed sync the disk's contents
/// are unknown, so neither a success nor a refusal would be true, and the batch gets no replies.
pub(super) struct CatalogWriter {
    /// The same as the last snapshot that was published.
    catalog: Catalog,
    journal: Journal,
    snapshots: SnapshotWriter,
    /// Closed connections whose exclusive queues could not be deleted, because the journal could
    /// not be written. Nobody will ask again, so the writer retries by itself.
    unreleased: Vec<ConnectionId>,
    retry_at: SteadyTime,
}

impl CatalogWriter {
    pub(super) fn new(catalog: Catalog, journal: Journal) -> (Self, CatalogHandle) {
        let (handle, snapshots) = CatalogHandle::new(catalog.clone());
        let writer = Self {
            catalog,
            journal,
            snapshots,
            unreleased: Vec::new(),
            retry_at: SteadyTime::default(),
        };
        (writer, handle)
    }

    pub(super) fn inbox(&self) -> &Receiver<CatalogMessage> {
        &self.snapshots.inbox
    }

    /// For use before the shards start. They find its queues in the snapshot, so nobody is told.
    pub(super) fn apply_now(
        &mut self,
        command: Command,
    ) -> Result<Result<Outcome, Error>, storage::Error> {
        let result = self.commit_alone(&command, &mut drop)?.result;
        self.compact()?;
        Ok(result)
    }

    /// When [`apply_batch`](Self::apply_batch) should be called even if there are no commands.
    pub(super) fn next_timeout(&self) -> Option<SteadyTime> {
        (!self.unreleased.is_empty()).then_some(self.retry_at)
    }

    /// Applies the commands and replies to them. `on_change` hears of a new queue before any
    /// snapshot shows it, and of a deleted queue only once no snapshot does.
    pub(super) fn apply_batch(
        &mut self,
        commands: Vec<(Command, Reply)>,
        now: SteadyTime,
        on_change: &mut impl FnMut(CatalogChange),
    ) -> Result<(), storage::Error> {
        if commands.is_empty() && self.next_timeout().is_none_or(|due| now < due) {
            return Ok(());
        }
        self.retry_at = now + RETRY_INTERVAL;
        let retries = self
            .unreleased
            .drain(..)
            .map(|owner| (Command::ReleaseOwner(owner), Box::new(drop) as Reply));
        let batch: Vec<_> = retries.chain(commands).collect();
        match self.commit(batch.iter().map(|(command, _)| command), on_change) {
            Ok(results) => {
                for ((_, reply), result) in batch.into_iter().zip(results) {
                    reply(result);
                }
            }
            Err(error) if error.is_fatal() => return Err(error),
            // The batch could not be stored. Taken one by one, some of its commands may still fit.
            Err(_) => {
                for (command, reply) in batch {
                    reply(self.commit_alone(&command, on_change)?);
                }
            }
        }
        self.compact()
    }

    /// Commits one command, and turns a failure to store it into a refusal.
    fn commit_alone(
        &mut self,
        command: &Command,
        on_change: &mut impl FnMut(CatalogChange),
    ) -> Result<Answer, storage::Error> {
        match self.commit([command], on_change) {
            Ok(mut results) => Ok(results.swap_remove(0)),
            Err(error) if error.is_fatal() => Err(error),
            Err(error) => {
                tracing::error!(%error, "refused a change that could not be stored");
                if let Command::ReleaseOwner(owner) = command {
                    self.unreleased.push(*owner);
                }
                let text = format!("the change could not be stored: {error}");
                Ok(Error::new(ErrorKind::Unavailable, text).into())
            }
        }
    }

    /// Applies the commands to a copy of the catalog, and publishes it after the sync.
    fn commit<'a>(
        &mut self,
        commands: impl IntoIterator<Item = &'a Command>,
        on_change: &mut impl FnMut(CatalogChange),
    ) -> Result<Vec<Answer>, storage::Error> {
        let mut next = self.catalog.clone();
        let mut effects = CatalogEffects::default();
        let results = commands
            .into_iter()
            .map(|command| {
                let result = next.apply(command, &mut effects);
                effects.answer(result)
            })
            .collect();
        if next.version() != self.catalog.version() {
            self.journal
                .commit(effects.records.iter().map(Record::encode))?;
            let precedes_snapshot = |change: &CatalogChange| {
                !change.ends_a_queue()
                    && !matches!(
                        change,
                        CatalogChange::AccessChanged | CatalogChange::BoundToHistory { .. }
                    )
            };
            let (before, after): (Vec<_>, Vec<_>) =
                effects.changes.into_iter().partition(precedes_snapshot);
            for change in before {
                on_change(change);
            }
            self.snapshots.publish(&next);
            for change in after {
                on_change(change);
            }
            self.catalog = next;
        }
        Ok(results)
    }

    fn compact(&mut self) -> Result<(), storage::Error> {
        if self.journal.wants_rewrite() {
            let records = self.catalog.records();
            match self.journal.rewrite(records.iter().map(Record::encode)) {
                Err(error) if error.is_fatal() => return Err(error),
                Err(error) => tracing::warn!(%error, "cannot compact the catalog's journal"),
                Ok(()) => {}
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::io;
    use std::path::{Path, PathBuf};
    use std::sync::mpsc;

    use super::*;
    use crate::base::BootEpoch;
    use crate::catalog::Defaults;
    use crate::message::Table;
    use crate::storage::{BlockingDir, BlockingFile, DataDir};

    fn open(path: &Path) -> (CatalogWriter, CatalogHandle) {
        let data_dir = DataDir::open(path, 1).unwrap();
        let (journal, records) = Journal::open(&data_dir).unwrap();
        let empty = Catalog::new(data_dir.epoch(), 1, Defaults::default());
        CatalogWriter::new(empty.load(&records).unwrap(), journal)
    }

    fn vhost() -> Command {
        Command::PutVhost {
            name: "/".into(),
            description: None,
            tags: None,
            default_queue_type: None,
            protected: None,
            creator: None,
        }
    }

    fn queue(name: &str, durable: bool) -> Command {
        Command::DeclareQueue {
            vhost: "/".into(),
            name: name.into(),
            durable,
            auto_delete: false,
            owner: None,
            server_named: false,
            arguments: Table::new(),
        }
    }

    fn big_parameter() -> Command {
        Command::SetParameter {
            name: "big".into(),
            json: Some("1".repeat(2 << 20).into()),
        }
    }

    fn queue_names(handle: &CatalogHandle) -> Vec<String> {
        handle
            .snapshot()
            .vhost("/")
            .unwrap()
            .queues()
            .map(|def| def.name.to_string())
            .collect()
    }

    #[test]
    fn shards_hear_of_a_queue_only_while_no_snapshot_shows_it() {
        let temp = tempfile::tempdir().unwrap();
        let (mut writer, handle) = open(temp.path());
        writer.apply_now(vhost()).unwrap().unwrap();
        let (log, logged) = mpsc::channel();
        let recorder = |what| {
            let log = log.clone();
            let handle = handle.clone();
            move || {
                let queue_count = handle.snapshot().all_queues().count();
                log.send((what, queue_count)).unwrap();
            }
        };
        let mut submit = |command| {
            let on_reply = recorder("reply");
            let on_change = recorder("change");
            let reply: Reply = Box::new(move |_| on_reply());
            writer
                .apply_batch(vec![(command, reply)], SteadyTime(0), &mut |_| on_change())
                .unwrap();
            [logged.recv().unwrap(), logged.recv().unwrap()]
        };
        assert_eq!(submit(queue("q", true)), [("change", 0), ("reply", 1)]);
        let id = handle.snapshot().all_queues().next().unwrap().queue.id;
        assert_eq!(
            submit(Command::DeleteQueue {
                vhost: "/".into(),
                name: "q".into(),
                id
            }),
            [("change", 0), ("reply", 0)]
        );
    }

    #[test]
    fn only_what_is_durable_survives_a_rewrite_and_a_restart() {
        let temp = tempfile::tempdir().unwrap();
        let (mut writer, _) = open(temp.path());
        for command in [
            vhost(),
            queue("before", true),
            queue("gone", false),
            big_parameter(),
            queue("after", true),
        ] {
            writer.apply_now(command).unwrap().unwrap();
        }
        assert_eq!(queue_names(&open(temp.path()).1), ["after", "before"]);
    }

    /// A real folder, or a file in it, on a disk that has no room to grow.
    struct Full<T>(T);

    impl BlockingDir for Full<PathBuf> {
        fn path(&self, name: &str) -> PathBuf {
            self.0.join(name)
        }
        fn open(&self, name: &str) -> io::Result<Box<dyn BlockingFile>> {
            Ok(Box::new(Full(
                File::options()
                    .read(true)
                    .write(true)
                    .open(self.path(name))?,
            )))
        }
        fn create(&self, _: &str) -> io::Result<Box<dyn BlockingFile>> {
            Err(io::ErrorKind::StorageFull.into())
        }
        fn rename(&self, from: &str, to: &str) -> io::Result<()> {
            fs::rename(self.path(from), self.path(to))
        }
        fn remove(&self, name: &str) -> io::Result<()> {
            fs::remove_file(self.path(name))
        }
        fn sync(&self) -> io::Result<()> {
            File::open(&self.0)?.sync_all()
        }
    }

    impl BlockingFile for Full<File> {
        fn read_all(&self) -> io::Result<Vec<u8>> {
            self.0.read_all()
        }
        fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
            self.0.write(offset, bytes)
        }
        fn allocate(&self, _: u64) -> io::Result<()> {
            Err(rustix::io::Errno::NOSPC.into())
        }
        fn sync(&self) -> io::Result<()> {
            self.0.sync()
        }
    }

    #[test]
    fn a_change_that_cannot_be_stored_has_no_effect_and_spares_its_batch() {
        let temp = tempfile::tempdir().unwrap();
        DataDir::open(temp.path(), 1).unwrap();
        let journal = Journal::open_in(Box::new(Full(temp.path().to_owned())))
            .unwrap()
            .0;
        let (mut writer, handle) =
            CatalogWriter::new(Catalog::new(BootEpoch(1), 1, Defaults::default()), journal);
        let (log, logged) = mpsc::channel();
        let mut batch: Vec<(Command, Reply)> = Vec::new();
        for command in [vhost(), big_parameter(), queue("q", false)] {
            let log = log.clone();
            batch.push((
                command,
                Box::new(move |answer| {
                    log.send(answer.result.map_err(|error| error.kind)).unwrap()
                }),
            ));
        }
        writer.apply_batch(batch, SteadyTime(0), &mut drop).unwrap();
        assert!(logged.try_iter().eq([
            Ok(Outcome::Created),
            Err(ErrorKind::Unavailable),
            Ok(Outcome::Created)
        ]));
        assert_eq!(
            (handle.snapshot().parameter("big"), queue_names(&handle)),
            (None, vec!["q".into()])
        );
    }
}
