//! The catalog's own thread. It takes whatever commands are waiting, syncs their records in one commit, and only then
//! lets anybody see or hear of them. A change that could not be synced has no effect.

use std::sync::mpsc::RecvTimeoutError;
use std::thread::JoinHandle;
use std::time::Duration;

use crate::amqp::{Error, ReplyCode};
use crate::catalog::{
    Catalog, Change, Command, Defaults, Effects, Handle, Mail, Outcome, Publisher, Record, Reply,
};
use crate::message::ConnectionId;
use crate::store::{self, DataDir, Journal};

/// Bounds how long the first command of a batch waits for the last.
const BATCH_COMMANDS: usize = 512;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

pub struct CatalogWriter {
    /// Always what was last published.
    catalog: Catalog,
    journal: Journal,
    publisher: Publisher,
    handle: Handle,
    /// Connections that are gone, and whose queues could not be deleted for want of a disk. Nobody will ask again.
    unreleased: Vec<ConnectionId>,
}

/// A writer on its thread.
pub struct RunningWriter {
    handle: Handle,
    thread: JoinHandle<()>,
}

impl CatalogWriter {
    pub fn open(
        data_dir: &DataDir,
        shard_count: u16,
        defaults: Defaults,
    ) -> anyhow::Result<(Self, Handle)> {
        let (journal, entries) = Journal::open(data_dir)?;
        Ok(Self::new(
            Catalog::new(data_dir.epoch(), shard_count, defaults).load(&entries)?,
            journal,
        ))
    }

    pub fn new(catalog: Catalog, journal: Journal) -> (Self, Handle) {
        let (handle, publisher) = Handle::new(catalog.clone());
        (
            Self {
                catalog,
                journal,
                publisher,
                handle: handle.clone(),
                unreleased: Vec::new(),
            },
            handle,
        )
    }

    /// For use before the shards start. They find its queues in the snapshot, so nobody is told.
    pub fn apply_now(&mut self, command: Command) -> Result<Outcome, Error> {
        let outcome = self.commit_alone(&command, &mut drop);
        self.compact();
        outcome
    }

    /// `on_change` hears of a new queue before any snapshot shows it, and of a deleted one once none does.
    pub fn spawn(
        self,
        on_change: impl FnMut(Change) + Send + 'static,
    ) -> std::io::Result<RunningWriter> {
        let handle = self.handle.clone();
        let thread = std::thread::Builder::new()
            .name("catalog".into())
            .spawn(move || self.run(on_change))?;
        Ok(RunningWriter { handle, thread })
    }

    fn run(mut self, mut on_change: impl FnMut(Change)) {
        let mut stopping = false;
        while !stopping {
            let inbox = &self.publisher.inbox;
            let first = match self.unreleased.is_empty() {
                true => inbox.recv().map_err(RecvTimeoutError::from),
                false => inbox.recv_timeout(RETRY_INTERVAL),
            };
            let mut batch: Vec<(Command, Reply)> = self
                .unreleased
                .drain(..)
                .map(|owner| (Command::ReleaseOwner(owner), Box::new(drop) as Reply))
                .collect();
            for mail in first
                .into_iter()
                .chain(inbox.try_iter())
                .take(BATCH_COMMANDS)
            {
                match mail {
                    Mail::Command(command, reply) => batch.push((command, reply)),
                    Mail::Wake => {}
                    Mail::Stop => stopping = true,
                }
            }
            self.serve(batch, &mut on_change);
            self.compact();
        }
    }

    fn serve(&mut self, batch: Vec<(Command, Reply)>, on_change: &mut impl FnMut(Change)) {
        match self.commit(batch.iter().map(|(command, _)| command), on_change) {
            Ok(outcomes) => batch
                .into_iter()
                .zip(outcomes)
                .for_each(|((_, reply), outcome)| reply(outcome)),
            // One by one, those that need no disk still succeed.
            Err(_) => batch
                .into_iter()
                .for_each(|(command, reply)| reply(self.commit_alone(&command, on_change))),
        }
    }

    fn commit_alone(
        &mut self,
        command: &Command,
        on_change: &mut impl FnMut(Change),
    ) -> Result<Outcome, Error> {
        let mut outcomes = self.commit([command], on_change).map_err(|error| {
            tracing::error!(%error, "refused a change that could not be stored");
            if let Command::ReleaseOwner(owner) = command {
                self.unreleased.push(*owner);
            }
            Error::new(
                ReplyCode::ResourceError,
                format!("the change could not be stored: {error}"),
            )
        })?;
        outcomes.swap_remove(0)
    }

    fn commit<'a>(
        &mut self,
        commands: impl IntoIterator<Item = &'a Command>,
        on_change: &mut impl FnMut(Change),
    ) -> Result<Vec<Result<Outcome, Error>>, store::Error> {
        let (mut next, mut effects) = (self.catalog.clone(), Effects::default());
        let outcomes = commands
            .into_iter()
            .map(|command| next.apply(command, &mut effects))
            .collect();
        if next.version() != self.catalog.version() {
            self.journal
                .commit(effects.records.iter().map(Record::encode))
                .inspect_err(exit_if_fatal)?;
            let comes_first = |change: &Change| {
                matches!(change, Change::QueueCreated(_) | Change::QueueChanged(_))
            };
            let (before, after): (Vec<_>, Vec<_>) =
                effects.changes.into_iter().partition(comes_first);
            before.into_iter().for_each(&mut *on_change);
            self.publisher.publish(&next);
            after.into_iter().for_each(on_change);
            self.catalog = next;
        }
        Ok(outcomes)
    }

    fn compact(&mut self) {
        if self.journal.wants_rewrite()
            && let Err(error) = self
                .journal
                .rewrite(self.catalog.records().iter().map(Record::encode))
        {
            exit_if_fatal(&error);
            tracing::warn!(%error, "cannot compact the catalog's journal");
        }
    }
}

impl RunningWriter {
    /// Returns once all that was submitted before has been answered.
    pub fn stop(self) {
        self.handle.stop();
        if let Err(panic) = self.thread.join() {
            std::panic::resume_unwind(panic);
        }
    }
}

/// After a failed sync nobody knows what the disk holds, so neither a success nor a refusal would be true.
fn exit_if_fatal(error: &store::Error) {
    if error.is_fatal() {
        tracing::error!(%error, "the catalog cannot go on");
        std::process::exit(1);
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, File};
    use std::io;
    use std::path::PathBuf;
    use std::sync::mpsc;

    use super::*;
    use crate::amqp::Table;
    use crate::message::BootEpoch;
    use crate::store::{Folder, FolderFile};

    fn vhost() -> Command {
        let name = "/".into();
        Command::PutVhost {
            name,
            description: None,
            tags: None,
            default_queue_type: None,
            protected: None,
            creator: None,
        }
    }

    fn queue(name: &str, durable: bool) -> Command {
        let (vhost, name, arguments) = ("/".into(), name.into(), Table::new());
        Command::DeclareQueue {
            vhost,
            name,
            durable,
            auto_delete: false,
            owner: None,
            server_named: false,
            arguments,
        }
    }

    fn big_parameter() -> Command {
        Command::SetParameter {
            name: "big".into(),
            json: Some("1".repeat(2 << 20).into()),
        }
    }

    fn queue_names(handle: &Handle) -> Vec<String> {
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
        let (mut writer, handle) = CatalogWriter::open(
            &DataDir::open(temp.path(), 1).unwrap(),
            1,
            Defaults::default(),
        )
        .unwrap();
        writer.apply_now(vhost()).unwrap();
        let (reader, (log, logged)) = (handle.clone(), mpsc::channel());
        let running = writer.spawn({
            let (log, reader) = (log.clone(), reader.clone());
            move |_| {
                log.send(("change", reader.snapshot().all_queues().count()))
                    .unwrap()
            }
        });
        let submit = |command| {
            let (log, reader) = (log.clone(), reader.clone());
            handle.submit(
                command,
                Box::new(move |_| {
                    log.send(("reply", reader.snapshot().all_queues().count()))
                        .unwrap()
                }),
            );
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
        running.unwrap().stop();
    }

    #[test]
    fn only_what_is_durable_survives_a_rewrite_and_a_restart() {
        let temp = tempfile::tempdir().unwrap();
        let open = || {
            CatalogWriter::open(
                &DataDir::open(temp.path(), 1).unwrap(),
                1,
                Defaults::default(),
            )
            .unwrap()
        };
        let (mut writer, _) = open();
        for command in [
            vhost(),
            queue("before", true),
            queue("gone", false),
            big_parameter(),
            queue("after", true),
        ] {
            writer.apply_now(command).unwrap();
        }
        assert_eq!(queue_names(&open().1), ["after", "before"]);
    }

    /// A real folder, or a file in it, on a disk that has no room to grow.
    struct Full<T>(T);

    impl Folder for Full<PathBuf> {
        fn path(&self, name: &str) -> PathBuf {
            self.0.join(name)
        }
        fn open(&self, name: &str) -> io::Result<Box<dyn FolderFile>> {
            Ok(Box::new(Full(
                File::options()
                    .read(true)
                    .write(true)
                    .open(self.path(name))?,
            )))
        }
        fn create(&self, _: &str) -> io::Result<Box<dyn FolderFile>> {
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

    impl FolderFile for Full<File> {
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
        let (writer, handle) =
            CatalogWriter::new(Catalog::new(BootEpoch(1), 1, Defaults::default()), journal);
        let (log, logged) = mpsc::channel();
        for command in [vhost(), big_parameter(), queue("q", false)] {
            let log = log.clone();
            handle.submit(
                command,
                Box::new(move |outcome| log.send(outcome.map_err(|error| error.code)).unwrap()),
            );
        }
        writer.spawn(drop).unwrap().stop();
        assert!(logged.try_iter().eq([
            Ok(Outcome::Created),
            Err(ReplyCode::ResourceError),
            Ok(Outcome::Created)
        ]));
        assert_eq!(
            (handle.snapshot().parameter("big"), queue_names(&handle)),
            (None, vec!["q".into()])
        );
    }
}
