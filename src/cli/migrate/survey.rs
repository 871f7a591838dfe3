//! What the old broker holds at one moment, and who is connected to it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::rc::Rc;

use serde_json::Value;

use super::Migration;
use super::broker::{Broker, OWN_NAME};
use crate::cli::ctl::failure::{Result, Status};
use crate::cli::ctl::output::{items, text};
use crate::client::Room;

const QUEUE_COLUMNS: &str = "vhost,name,exclusive,auto_delete,arguments,effective_policy_definition,messages,message_bytes,messages_dlx";
const CONNECTION_COLUMNS: &str = "vhost,name,user,protocol,peer_host,client_properties";

/// Which part of the old broker is taken. An empty set stands for all.
pub(super) struct Scope {
    pub(super) vhosts: BTreeSet<String>,
    pub(super) queues: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct QueueKey {
    pub(super) vhost: String,
    pub(super) name: String,
}

/// RabbitMQ's counts may be a few seconds old.
#[derive(Clone)]
pub(super) struct Queue {
    pub(super) key: QueueKey,
    /// `None` until the broker has first counted.
    pub(super) message_count: Option<u64>,
    pub(super) bytes: u64,
    pub(super) is_auto_delete: bool,
    is_exclusive: bool,
    /// Whether it is deleted after a time without use.
    pub(super) expires: bool,
    pub(super) limits: Room,
    /// The one that it has been given, and not the default of its type.
    pub(super) delivery_limit: Option<u64>,
    /// The clients that consume it.
    pub(super) consumers: BTreeSet<String>,
    /// How many of the broker's own shovels do.
    shovel_count: u32,
}

pub(super) struct Connection {
    /// For a person: the user, the host, and the name that the client has given itself.
    pub(super) client: String,
    pub(super) protocol: String,
}

pub(super) struct Survey {
    /// All those of the vhosts in scope.
    pub(super) queues: BTreeMap<QueueKey, Queue>,
    /// Without those of the migration, and of the broker's own shovels.
    pub(super) connections: Vec<Connection>,
    /// The delayed exchanges, with how many messages each holds if the broker says.
    pub(super) delayed: Vec<(String, Option<u64>)>,
    /// Its shovels and federation upstreams that are not paused.
    pub(super) bridges: Vec<String>,
}

impl Scope {
    pub(super) fn is_everything(&self) -> bool {
        self.vhosts.is_empty()
    }

    pub(super) fn has_vhost(&self, name: &Value) -> bool {
        self.is_everything() || self.vhosts.contains(text(name))
    }

    pub(super) fn has_queue(&self, key: &QueueKey) -> bool {
        self.queues.is_empty() || self.queues.contains(&key.name)
    }

    /// Fails for a name that the broker lacks, and narrows the vhosts to those of the chosen queues.
    pub(super) async fn resolve(&mut self, old: &Broker) -> Result<()> {
        let absent = |kind, name| {
            Err(Status::BadData.because(format!("the old broker has no {kind} '{name}'")))
        };
        let vhosts = old.list("vhosts", "name").await?;
        if let Some(name) = self
            .vhosts
            .iter()
            .find(|name| !items(&vhosts).iter().any(|it| it["name"] == **name))
        {
            return absent("vhost", name);
        }
        if self.queues.is_empty() {
            return Ok(());
        }
        let queues = old.list("queues", "vhost,name").await?;
        let in_vhosts = items(&queues)
            .iter()
            .filter(|queue| self.has_vhost(&queue["vhost"]));
        let chosen: Vec<_> = in_vhosts
            .map(QueueKey::of)
            .filter(|key| self.has_queue(key))
            .collect();
        if let Some(name) = self
            .queues
            .iter()
            .find(|name| !chosen.iter().any(|key| key.name == **name))
        {
            return absent("queue", name);
        }
        self.vhosts = chosen.into_iter().map(|key| key.vhost).collect();
        Ok(())
    }
}

impl QueueKey {
    pub(super) fn of(object: &Value) -> Self {
        Self {
            vhost: text(&object["vhost"]).into(),
            name: text(&object["name"]).into(),
        }
    }
}

impl fmt::Display for QueueKey {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "'{}' in vhost '{}'", self.name, self.vhost)
    }
}

impl Queue {
    pub(super) fn read(queue: &Value) -> Self {
        let setting = |key: &str| {
            let values = [
                &queue["arguments"][format!("x-{key}")],
                &queue["effective_policy_definition"][key],
            ];
            values.into_iter().filter_map(Value::as_u64).min()
        };
        Self {
            key: QueueKey::of(queue),
            message_count: queue["messages"]
                .as_u64()
                .map(|count| count.max(queue["messages_dlx"].as_u64().unwrap_or(0))),
            bytes: queue["message_bytes"].as_u64().unwrap_or(0),
            is_auto_delete: queue["auto_delete"] == true,
            is_exclusive: queue["exclusive"] == true,
            expires: setting("expires").is_some(),
            delivery_limit: setting("delivery-limit"),
            limits: Room {
                count: setting("max-length"),
                bytes: setting("max-length-bytes"),
            },
            consumers: BTreeSet::new(),
            shovel_count: 0,
        }
    }

    /// Whether it goes when its client does. That client declares it again on the new broker, and a
    /// copy would only fill up.
    pub(super) fn is_temporary(&self) -> bool {
        self.is_exclusive || (self.is_auto_delete && !self.consumers.is_empty())
    }
}

impl Survey {
    pub(super) async fn take(Migration { old, scope, .. }: &Migration) -> Result<Self> {
        let in_scope = |list: &Value| {
            Vec::from_iter(
                items(list)
                    .iter()
                    .filter(|it| scope.has_vhost(&it["vhost"]))
                    .cloned(),
            )
        };
        let parameters = in_scope(&old.get(&["parameters"]).await?);
        let mut clients = BTreeMap::new();
        let mut of_shovels = BTreeSet::new();
        for connection in in_scope(&old.list("connections", CONNECTION_COLUMNS).await?) {
            let name = text(&connection["name"]).to_owned();
            if is_of_bridge(&connection, &parameters) {
                of_shovels.insert(name);
            } else if connection["client_properties"]["connection_name"] != OWN_NAME {
                clients.insert(name, Connection::read(&connection));
            }
        }

        let mut queues = BTreeMap::new();
        for queue in in_scope(&old.list("queues", QUEUE_COLUMNS).await?) {
            queues.insert(QueueKey::of(&queue), Queue::read(&queue));
        }
        // A RabbitMQ whose statistics are turned off refuses this listing.
        let consumers = match old.get(&["consumers"]).await {
            Err(failure) if failure.text.contains("disabled") => Value::Null,
            listed => listed?,
        };
        for consumer in items(&consumers) {
            let Some(queue) = queues.get_mut(&QueueKey::of(&consumer["queue"])) else {
                continue;
            };
            let connection = text(&consumer["channel_details"]["connection_name"]);
            queue
                .consumers
                .extend(clients.get(connection).map(|it| it.client.clone()));
            queue.shovel_count += u32::from(of_shovels.contains(connection));
        }

        let mut exchanges = in_scope(
            &old.list("exchanges", "vhost,name,type,messages_delayed")
                .await?,
        );
        exchanges.retain(|exchange| exchange["type"] == "x-delayed-message");
        let working = parameters
            .iter()
            .filter(|it| is_bridge(it) && it["paused"] != true);
        Ok(Self {
            queues,
            connections: clients.into_values().collect(),
            delayed: exchanges
                .iter()
                .map(|it| {
                    (
                        format!("delayed exchange {}", QueueKey::of(it)),
                        it["messages_delayed"].as_u64(),
                    )
                })
                .collect(),
            bridges: working.map(describe_parameter).collect(),
        })
    }

    /// Adds to the listing's counts, which may be seconds old, what the queues say at this moment.
    /// Returns how many consumers they have, apart from those of the broker's own shovels.
    pub(super) async fn count_afresh(
        &mut self,
        Migration { old, scope, .. }: &Migration,
    ) -> Result<u32> {
        let mut consumer_count = 0;
        let chosen = self
            .queues
            .values_mut()
            .filter(|queue| scope.has_queue(&queue.key) && !queue.is_temporary());
        for queues in
            Vec::from_iter(chosen).chunk_by_mut(|one, other| one.key.vhost == other.key.vhost)
        {
            let end = old.connect(&queues[0].key.vhost, Rc::default()).await?;
            for queue in queues {
                let counts = end.declare_queue_passively(&queue.key.name).await.ok();
                consumer_count += counts
                    .as_ref()
                    .map_or(0, |it| it.consumer_count.saturating_sub(queue.shovel_count));
                queue.message_count =
                    counts.map(|it| queue.message_count.unwrap_or(0).max(it.ready_count.into()));
            }
            end.close().await;
        }
        Ok(consumer_count)
    }

    /// The queues whose messages are to be moved.
    pub(super) fn chosen_queues<'a>(&'a self, scope: &'a Scope) -> impl Iterator<Item = &'a Queue> {
        self.queues
            .values()
            .filter(|queue| scope.has_queue(&queue.key) && !queue.is_temporary())
    }
}

impl Connection {
    fn read(connection: &Value) -> Self {
        let mut client = format!(
            "{}@{}",
            text(&connection["user"]),
            text(&connection["peer_host"])
        );
        if let Some(name) = connection["client_properties"]["connection_name"].as_str() {
            client += &format!(" ({name})");
        }
        Self {
            client,
            protocol: text(&connection["protocol"]).into(),
        }
    }
}

fn is_of_bridge(connection: &Value, parameters: &[Value]) -> bool {
    let name = text(&connection["client_properties"]["connection_name"]);
    let is_own_shovel = parameters.iter().any(|it| {
        it["component"] == "shovel" && name.strip_prefix("Shovel ") == it["name"].as_str()
    });
    let is_internal =
        text(&connection["protocol"]).starts_with("Direct") || connection["user"] == "rmq-internal";
    is_own_shovel || is_internal
}

pub(super) fn is_bridge(parameter: &Value) -> bool {
    matches!(
        text(&parameter["component"]),
        "shovel" | "federation-upstream"
    )
}

pub(super) fn describe_parameter(parameter: &Value) -> String {
    format!(
        "{} {}",
        text(&parameter["component"]),
        QueueKey::of(parameter)
    )
}
