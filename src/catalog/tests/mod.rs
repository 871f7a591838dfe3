//! A catalog with a journal in memory, and short ways to write commands.

mod access;
mod cluster;
mod draining;
mod policies;
mod restart;
mod settings;
mod topology;

use super::*;
use crate::base::{ConnectionId, LogId, QueueRef, ShardId};
use crate::message::{Properties, QueueSettings, Table, Value};
use crate::protocols::amqp091::codec::AmqpError;

struct Fixture {
    catalog: Catalog,
    journal: Vec<Vec<u8>>,
    /// Of the last command.
    changes: Vec<CatalogChange>,
}

impl Fixture {
    fn new() -> Self {
        let mut fixture = Self {
            catalog: empty(1),
            journal: Vec::new(),
            changes: Vec::new(),
        };
        fixture.apply_all([user("ann"), vhost("/")]);
        fixture
    }

    fn apply(&mut self, command: Command) -> Result<Outcome, Error> {
        let mut effects = CatalogEffects::default();
        let outcome = self.catalog.apply(&command, &mut effects);
        self.journal
            .extend(effects.records.iter().map(Record::encode));
        self.changes = effects.changes;
        outcome
    }

    #[track_caller]
    fn apply_all(&mut self, commands: impl IntoIterator<Item = Command>) {
        for command in commands {
            self.apply(command).unwrap();
        }
    }

    /// Checks that a command fails with this reply code and changes nothing. Returns the error's
    /// text.
    #[track_caller]
    fn refuses(&mut self, command: Command, code: u16) -> String {
        let version = self.catalog.version();
        let error = self.apply(command).unwrap_err();
        assert_eq!(
            (
                AmqpError::from(error.clone()).code.number(),
                self.catalog.version()
            ),
            (code, version),
            "{error}"
        );
        error.text
    }

    fn restarted(&self) -> Self {
        Self {
            catalog: empty(2).load(&self.journal).unwrap(),
            journal: self.journal.clone(),
            changes: Vec::new(),
        }
    }

    fn vhost(&self) -> &Vhost {
        self.catalog.vhost("/").unwrap()
    }

    fn settings(&self, queue: &str) -> QueueSettings {
        let def = self.vhost().queue(queue).unwrap();
        self.vhost().settings_of(def).into_owned()
    }

    fn delete_queue(&mut self, name: &str) {
        let id = self
            .catalog
            .vhost("/")
            .and_then(|vhost| vhost.queue(name))
            .map_or(QueueId(0), |def| def.queue.id);
        self.apply_all([Command::DeleteQueue {
            vhost: "/".into(),
            name: name.into(),
            id,
        }]);
    }

    /// The names of the queues that a message reaches, sorted.
    fn route(&self, exchange: &str, key: &str, headers: Table) -> Vec<String> {
        let mut routes = Routes::default();
        let headers = headers.encoded();
        let properties = Properties {
            headers: Some(headers.view()),
            ..Properties::default()
        };
        self.vhost().route(
            self.vhost().exchange(exchange).unwrap(),
            &[key.as_bytes()],
            &properties,
            &mut routes,
        );
        let name = |queue| {
            self.catalog
                .all_queues()
                .find(|def| def.queue == queue)
                .unwrap()
                .name
                .to_string()
        };
        let mut names: Vec<_> = routes.queues().iter().copied().map(name).collect();
        names.sort();
        names
    }
}

macro_rules! table {
    ($($name:literal: $value:expr),*) => { [$(($name, Value::from($value))),*].into_iter().collect::<Table>() };
}
use table;

const NO_ARGUMENTS: Table = Table::new();

fn empty(epoch: u32) -> Catalog {
    Catalog::new(BootEpoch(epoch), 2, Defaults::default())
}

fn connection(serial: u64) -> ConnectionId {
    ConnectionId {
        shard: ShardId(1),
        serial,
    }
}

fn vhost(name: &str) -> Command {
    Command::PutVhost {
        name: name.into(),
        description: None,
        tags: None,
        default_queue_type: None,
        protected: None,
        creator: Some("ann".into()),
    }
}

fn user(name: &str) -> Command {
    Command::PutUser {
        name: name.into(),
        password: Some(Password::new(Hashing::Sha256, b"secret")),
        tags: None,
    }
}

fn queue_with(name: &str, durable: bool, owner: Option<ConnectionId>, arguments: Table) -> Command {
    Command::DeclareQueue {
        vhost: "/".into(),
        name: name.into(),
        durable,
        auto_delete: false,
        owner,
        server_named: false,
        arguments,
    }
}

fn queue(name: &str, arguments: Table) -> Command {
    queue_with(name, true, None, arguments)
}

fn exchange_with(
    name: &str,
    kind: &str,
    durable: bool,
    auto_delete: bool,
    arguments: Table,
) -> Command {
    Command::DeclareExchange {
        vhost: "/".into(),
        name: name.into(),
        kind: kind.into(),
        durable,
        auto_delete,
        internal: false,
        arguments,
    }
}

fn exchange(name: &str, kind: &str, arguments: Table) -> Command {
    exchange_with(name, kind, true, false, arguments)
}

/// A destination whose name starts with `x` is an exchange.
fn binding(source: &str, destination: &str, key: &str) -> Binding {
    let kind = if destination.starts_with('x') {
        Destination::Exchange
    } else {
        Destination::Queue
    };
    Binding {
        vhost: "/".into(),
        source: source.into(),
        destination: kind(destination.into()),
        routing_key: key.into(),
        arguments: NO_ARGUMENTS,
    }
}

fn bind(source: &str, destination: &str, key: &str) -> Command {
    Command::Bind(binding(source, destination, key))
}

fn policy(
    kind: PolicyKind,
    name: &str,
    pattern: &str,
    priority: i64,
    definition: Table,
) -> Command {
    let policy = PolicySpec {
        name: name.into(),
        pattern: pattern.into(),
        apply_to: ApplyTo::All,
        priority,
        definition,
    };
    Command::PutPolicy {
        vhost: "/".into(),
        kind,
        policy,
    }
}

fn permit(user: &str, [configure, write, read]: [&str; 3]) -> Command {
    Command::SetPermissions {
        vhost: "/".into(),
        user: user.into(),
        configure: configure.into(),
        write: write.into(),
        read: read.into(),
    }
}

fn permit_topics(user: &str, write: &str) -> Command {
    Command::SetTopicPermissions {
        vhost: "/".into(),
        user: user.into(),
        exchange: "amq.topic".into(),
        write: write.into(),
        read: String::new(),
    }
}
