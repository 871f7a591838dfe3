//! The `list_` verbs whose columns the caller chooses.

use clap::builder::PossibleValuesParser;
use hyper::Method;
use serde_json::Value;

use super::client::Request;
use super::failure::Result;
use super::output::{Column, Output, Style, column};
use super::session::Session;

#[derive(clap::Subcommand)]
#[command(rename_all = "snake_case")]
#[expect(
    clippy::enum_variant_names,
    reason = "the variants' names are the verbs"
)]
pub(crate) enum Verb {
    /// List a vhost's queues
    #[command(
        after_help = "Example:\n  lepus ctl list_queues -p shop name messages_ready messages_unacknowledged"
    )]
    ListQueues {
        #[arg(value_parser = QUEUES.names(), value_delimiter = ',', default_values = ["name", "messages"])]
        columns: Vec<String>,
        /// Only those that can be used
        #[arg(long, group = "which")]
        online: bool,
        /// Only those that lack their node or their majority
        #[arg(long, group = "which")]
        offline: bool,
        /// Only those that this node runs
        #[arg(long, group = "which")]
        local: bool,
    },
    /// List a vhost's exchanges
    ListExchanges {
        #[arg(value_parser = EXCHANGES.names(), value_delimiter = ',', default_values = ["name", "type"])]
        columns: Vec<String>,
    },
    /// List a vhost's bindings
    ListBindings {
        #[arg(value_parser = BINDINGS.names(), value_delimiter = ',', default_values = BINDINGS.first_names(6))]
        columns: Vec<String>,
    },
    /// List a vhost's consumers
    ListConsumers {
        #[arg(value_parser = CONSUMERS.names(), value_delimiter = ',', default_values = CONSUMERS.first_names(7))]
        columns: Vec<String>,
    },
    /// List the connections to all vhosts
    ListConnections {
        #[arg(value_parser = CONNECTIONS.names(), value_delimiter = ',', default_values = CONNECTIONS.first_names(4))]
        columns: Vec<String>,
    },
    /// List the channels in all vhosts
    ListChannels {
        #[arg(value_parser = CHANNELS.names(), value_delimiter = ',', default_values = CHANNELS.first_names(4))]
        columns: Vec<String>,
    },
    /// List virtual hosts
    ListVhosts {
        #[arg(value_parser = VHOSTS.names(), value_delimiter = ',', default_values = ["name"])]
        columns: Vec<String>,
    },
    /// List the feature flags, which tools read to learn what the broker can do
    ListFeatureFlags {
        #[arg(value_parser = FEATURE_FLAGS.names(), value_delimiter = ',', default_values = ["name", "state"])]
        columns: Vec<String>,
    },
}

impl Verb {
    pub(crate) fn run(self, session: &Session) -> Result<Output> {
        match self {
            Verb::ListQueues {
                columns,
                online,
                offline,
                local,
            } => {
                if local {
                    let node = session.node_name()?;
                    QUEUES.list_where(session, &columns, "node", |queue_node| *queue_node == node)
                } else if online {
                    QUEUES.list_where(session, &columns, "state", |state| state == "running")
                } else if offline {
                    QUEUES.list_where(session, &columns, "state", |state| state != "running")
                } else {
                    QUEUES.list(session, &columns)
                }
            }
            Verb::ListExchanges { columns } => EXCHANGES.list(session, &columns),
            Verb::ListBindings { columns } => BINDINGS.list(session, &columns),
            Verb::ListConsumers { columns } => CONSUMERS.list(session, &columns),
            Verb::ListConnections { columns } => CONNECTIONS.list(session, &columns),
            Verb::ListChannels { columns } => CHANNELS.list(session, &columns),
            Verb::ListVhosts { columns } => VHOSTS.list(session, &columns),
            Verb::ListFeatureFlags { columns } => FEATURE_FLAGS.list(session, &columns),
        }
    }
}

/// The route and the columns of one `list_` verb.
///
/// Where RabbitMQ has an Erlang `pid`, the column holds the object's name, which is what
/// `close_connection` takes.
struct Listing {
    route: &'static str,
    is_per_vhost: bool,
    /// Columns that need a field or a style, and those that are shown by default.
    columns: &'static [Column],
    /// The names of more columns, separated by spaces. The API has these under the same names.
    plain: &'static str,
}

const ARGUMENTS: Column = column("arguments").styled(Style::Arguments);

const QUEUES: Listing = Listing {
    route: "queues",
    is_per_vhost: true,
    columns: &[
        ARGUMENTS,
        column("effective_policy_definition").styled(Style::Arguments),
        column("pid").from("name"),
        column("owner_pid").from("owner_pid_details.name"),
        column("members").styled(Style::List),
        column("online").styled(Style::List),
    ],
    plain: "name type state durable auto_delete exclusive policy operator_policy messages messages_ready \
            messages_unacknowledged messages_persistent messages_ram messages_ready_ram messages_unacknowledged_ram \
            message_bytes message_bytes_ready message_bytes_unacknowledged message_bytes_persistent message_bytes_ram \
            duplicates_dropped keys_remembered keys_evicted messages_held_back \
            head_message_timestamp consumers consumer_capacity consumer_utilisation exclusive_consumer_tag \
            single_active_consumer_tag memory leader node",
};

const EXCHANGES: Listing = Listing {
    route: "exchanges",
    is_per_vhost: true,
    columns: &[ARGUMENTS],
    plain: "name type durable auto_delete internal policy",
};

const BINDINGS: Listing = Listing {
    route: "bindings",
    is_per_vhost: true,
    columns: &[
        column("source_name").from("source"),
        column("source_kind").styled(Style::Constant("exchange")),
        column("destination_name").from("destination"),
        column("destination_kind").from("destination_type"),
        column("routing_key"),
        ARGUMENTS,
    ],
    plain: "",
};

const CONSUMERS: Listing = Listing {
    route: "consumers",
    is_per_vhost: true,
    columns: &[
        column("queue_name").from("queue.name"),
        column("channel_pid").from("channel_details.name"),
        column("consumer_tag"),
        column("ack_required"),
        column("prefetch_count"),
        column("active"),
        ARGUMENTS,
    ],
    plain: "activity_status exclusive",
};

const CONNECTIONS: Listing = Listing {
    route: "connections",
    is_per_vhost: false,
    columns: &[
        column("user"),
        column("peer_host"),
        column("peer_port"),
        column("state"),
        column("pid").from("name"),
        column("client_properties").styled(Style::Arguments),
    ],
    plain: "name vhost host port channels protocol auth_mechanism timeout frame_max channel_max connected_at recv_oct \
            recv_cnt send_oct send_cnt send_pend ssl ssl_protocol ssl_key_exchange ssl_cipher ssl_hash \
            peer_cert_subject peer_cert_issuer peer_cert_validity node",
};

const CHANNELS: Listing = Listing {
    route: "channels",
    is_per_vhost: false,
    columns: &[
        column("pid").from("name"),
        column("user"),
        column("consumer_count"),
        column("messages_unacknowledged"),
        column("connection").from("connection_details.name"),
    ],
    plain: "name number vhost state transactional confirm messages_unconfirmed messages_uncommitted acks_uncommitted \
            prefetch_count global_prefetch_count node",
};

const VHOSTS: Listing = Listing {
    route: "vhosts",
    is_per_vhost: false,
    columns: &[
        column("tags").styled(Style::List),
        column("cluster_state").styled(Style::Arguments),
    ],
    plain: "name tracing description default_queue_type protected_from_deletion",
};

const FEATURE_FLAGS: Listing = Listing {
    route: "feature-flags",
    is_per_vhost: false,
    columns: &[],
    plain: "name state stability provided_by desc doc_url",
};

impl Listing {
    fn all_columns(&self) -> impl Iterator<Item = Column> {
        self.plain
            .split_whitespace()
            .map(column)
            .chain(self.columns.iter().copied())
    }

    fn names(&self) -> PossibleValuesParser {
        PossibleValuesParser::new(self.all_columns().map(|column| column.name))
    }

    fn first_names(&self, count: usize) -> Vec<&'static str> {
        self.columns[..count]
            .iter()
            .map(|column| column.name)
            .collect()
    }

    fn select_columns(&self, names: &[String]) -> Vec<Column> {
        let find = |name: &String| self.all_columns().find(|column| column.name == name);
        names.iter().filter_map(find).collect()
    }

    fn list(&self, session: &Session, names: &[String]) -> Result<Output> {
        let columns = self.select_columns(names);
        let fields: Vec<&str> = columns.iter().map(Column::top_field).collect();
        let list = self.fetch(session, &fields)?;
        Ok(Output::table(&list, &columns))
    }

    /// Lists the objects whose `field` satisfies `is_wanted`. The field need not be shown.
    fn list_where(
        &self,
        session: &Session,
        names: &[String],
        field: &str,
        is_wanted: impl Fn(&Value) -> bool,
    ) -> Result<Output> {
        let columns = self.select_columns(names);
        let mut fields = vec![field];
        fields.extend(columns.iter().map(|column| column.top_field()));
        let mut list = self.fetch(session, &fields)?;
        if let Some(objects) = list.as_array_mut() {
            objects.retain(|object| is_wanted(&object[field]));
        }
        Ok(Output::table(&list, &columns))
    }

    fn fetch(&self, session: &Session, fields: &[&str]) -> Result<Value> {
        let get = |path: &[&str]| {
            session.send(Request::new(Method::GET, path).query("columns", fields.join(",")))
        };
        if self.is_per_vhost {
            session.banner(format!(
                "Listing {} for vhost {}",
                self.route,
                session.vhost()
            ));
            session.in_vhost(get(&[self.route, session.vhost()]))
        } else {
            session.banner(format!("Listing {}", self.route.replace('-', " ")));
            get(&[self.route])
        }
    }
}
