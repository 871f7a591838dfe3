//! Reads the old broker's definitions, narrows them to what is to be copied, and imports them.

use std::collections::{BTreeSet, HashSet};

use hyper::Method;
use serde_json::{Value, json};

use super::sink::EXCHANGE_PREFIX;
use super::survey::{QueueKey, Survey, describe_parameter, is_bridge};
use super::{Migration, say};
use crate::cli::ctl::client::Request;
use crate::cli::ctl::failure::Result;
use crate::cli::ctl::output::{items, text};

const IN_VHOSTS: [&str; 7] = [
    "permissions",
    "topic_permissions",
    "parameters",
    "policies",
    "queues",
    "exchanges",
    "bindings",
];
const TOPOLOGY: [&str; 4] = ["vhosts", "queues", "exchanges", "bindings"];

/// The entries of the topology that have been copied.
#[derive(Clone, Default)]
pub(super) struct CopiedTopology(HashSet<Value>);

impl CopiedTopology {
    /// Copies what clients have declared since the last time.
    pub(super) async fn catch_up(&mut self, migration: &Migration, survey: &Survey) -> Result<()> {
        let mut caught_up = self.clone();
        let file = Definitions::read(migration, survey)
            .await?
            .topology_beyond(&mut caught_up);
        if caught_up.0.len() > self.0.len() {
            let report = migration.new.post(import(&file)).await?;
            items(&report["warnings"])
                .iter()
                .for_each(|warning| say(format!("Note: {}", text(warning))));
        }
        *self = caught_up;
        Ok(())
    }

    /// Makes the next catch-up copy this queue and its bindings again.
    pub(super) fn forget(&mut self, queue: &QueueKey) {
        self.0.retain(|it| {
            it["vhost"] != queue.vhost
                || (it["name"] != queue.name && it["destination"] != queue.name)
        });
    }
}

pub(super) struct Definitions {
    pub(super) file: Value,
    /// What the person must know of the ways in which the copy differs.
    pub(super) notes: Vec<String>,
    /// Whether the copy gives the new broker's login the password of the old one's.
    changes_login: bool,
}

impl Definitions {
    pub(super) async fn read(migration: &Migration, survey: &Survey) -> Result<Self> {
        let file = migration.old.get(&["definitions"]).await?;
        let mut definitions = Self {
            file,
            notes: Vec::new(),
            changes_login: false,
        };
        definitions.narrow_to_scope(migration);
        definitions.drop_temporary(survey);
        definitions.protect_login(migration);
        definitions.hold_bridges_back(migration).await?;
        Ok(definitions)
    }

    /// Tries the import on a Lepus, and returns its report.
    pub(super) async fn try_import(&self, migration: &Migration) -> Result<Value> {
        migration
            .new
            .post(import(&self.file).query("dry_run", true))
            .await
    }

    pub(super) async fn copy(self, migration: &mut Migration) -> Result<CopiedTopology> {
        migration.new.post(import(&self.file)).await?;
        if self.changes_login {
            migration.new.adopt_password_of(&migration.old);
        }
        let counts = [
            "vhosts",
            "users",
            "policies",
            "exchanges",
            "queues",
            "bindings",
        ]
        .map(|section| format!("{section}: {}", items(&self.file[section]).len()));
        say(format!("Copied the definitions ({})", counts.join(", ")));
        let mut copied = CopiedTopology::default();
        self.topology_beyond(&mut copied);
        Ok(copied)
    }

    /// Adds the vhosts, queues, exchanges and bindings to `copied`, and returns a file of those that
    /// it lacked. So what has been deleted on the new broker since is not brought back.
    fn topology_beyond(&self, copied: &mut CopiedTopology) -> Value {
        let beyond = TOPOLOGY.map(|section| {
            let entries = items(&self.file[section])
                .iter()
                .filter(|entry| copied.0.insert((*entry).clone()));
            (section, Value::from_iter(entries.cloned()))
        });
        Value::from_iter(beyond)
    }

    fn retain(&mut self, section: &str, keep: impl FnMut(&Value) -> bool) {
        if let Some(entries) = self.file.get_mut(section).and_then(Value::as_array_mut) {
            entries.retain(keep);
        }
    }

    fn narrow_to_scope(&mut self, Migration { scope, .. }: &Migration) {
        if scope.is_everything() {
            return;
        }
        self.retain("global_parameters", |_| false);
        self.retain("vhosts", |vhost| scope.has_vhost(&vhost["name"]));
        for section in IN_VHOSTS {
            self.retain(section, |entry| scope.has_vhost(&entry["vhost"]));
        }
        let granted = items(&self.file["permissions"])
            .iter()
            .chain(items(&self.file["topic_permissions"]));
        let users: BTreeSet<String> = granted.map(|it| text(&it["user"]).into()).collect();
        self.retain("users", |user| users.contains(text(&user["name"])));
    }

    fn drop_temporary(&mut self, survey: &Survey) {
        let is_temporary = |key| {
            survey
                .queues
                .get(&key)
                .is_some_and(|queue| queue.is_temporary())
        };
        let is_own = |name: &Value| text(name).starts_with(EXCHANGE_PREFIX);
        self.retain("queues", |queue| !is_temporary(QueueKey::of(queue)));
        self.retain("exchanges", |exchange| !is_own(&exchange["name"]));
        self.retain("bindings", |binding| {
            let queue = QueueKey {
                vhost: text(&binding["vhost"]).into(),
                name: text(&binding["destination"]).into(),
            };
            let is_to_temporary = binding["destination_type"] == "queue" && is_temporary(queue);
            !is_to_temporary && !is_own(&binding["source"])
        });
    }

    /// The copy must not lock the migration out of the new broker.
    fn protect_login(&mut self, Migration { old, new, .. }: &Migration) {
        let Some(user) = new.user().filter(|user| {
            items(&self.file["users"])
                .iter()
                .any(|it| it["name"] == *user)
        }) else {
            return;
        };
        self.changes_login = old.user().as_ref() == Some(&user);
        if !self.changes_login {
            self.retain("users", |it| it["name"] != user);
            self.notes.push(format!("user '{user}' keeps the password and tags that it has on the new broker, since the migration logs in with it"));
        }
    }

    /// A bridge that ran on both brokers could deliver each message twice. Lepus takes a copy paused.
    /// RabbitMQ cannot pause, and gets none. One that the new broker has already is left as it is.
    async fn hold_bridges_back(&mut self, Migration { old, new, scope }: &Migration) -> Result<()> {
        let existing = new.get(&["parameters"]).await?;
        let existing: BTreeSet<_> = items(&existing).iter().map(describe_parameter).collect();
        self.retain("parameters", |it| {
            !is_bridge(it) || !existing.contains(&describe_parameter(it))
        });

        let parameters = self
            .file
            .get_mut("parameters")
            .and_then(Value::as_array_mut);
        let mut has_upstream = false;
        for bridge in parameters.into_iter().flatten().filter(|it| is_bridge(it)) {
            bridge["paused"] = true.into();
            has_upstream |= bridge["component"] == "federation-upstream";
            let fate = if new.is_lepus() {
                "is copied paused, so that it does not work twice"
            } else {
                "is not copied, since it would work twice. Add it once it has stopped on the old broker"
            };
            self.notes
                .push(format!("{} {fate}", describe_parameter(bridge)));
        }
        if !new.is_lepus() {
            self.retain("parameters", |it| !is_bridge(it));
        } else if has_upstream && scope.is_everything() {
            // A link's queue upstream is named for its cluster, so this lets the copy take it over.
            let name = json!({ "name": "cluster_name", "value": old.overview["cluster_name"] });
            self.retain("global_parameters", |it| it["name"] != "cluster_name");
            self.file["global_parameters"] = items(&self.file["global_parameters"])
                .iter()
                .cloned()
                .chain([name])
                .collect();
        } else if has_upstream && old.overview["cluster_name"] != new.overview["cluster_name"] {
            self.notes.push(format!("the copied links take over their queues upstream only if the new cluster is named {} too. See 'lepus ctl set_cluster_name'", old.overview["cluster_name"]));
        }
        Ok(())
    }
}

/// The check has named the faults, and the person has agreed to go on.
fn import(file: &Value) -> Request {
    Request::new(Method::POST, &["definitions"])
        .query("skip_faults", true)
        .body(file.to_string())
}
