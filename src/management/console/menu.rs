//! The sections of the console, as its menu lists them.

use crate::management::UserTag;

/// An entry of the menu. Every page belongs to one.
pub(crate) struct Section {
    /// The heading that it is listed under.
    pub(crate) group: &'static str,
    pub(crate) title: &'static str,
    /// The page that the entry links to.
    pub(crate) path: &'static str,
    /// A user without this tag does not see the entry, and is refused its pages.
    pub(crate) tag: UserTag,
}

pub(crate) static OVERVIEW: Section = Section::new("Status", "Overview", "");
pub(crate) static FINDINGS: Section = Section::new("Status", "Findings", "findings");
pub(crate) static TOPOLOGY: Section = Section::new("Status", "Topology", "topology");
pub(crate) static ACTIVITY: Section = Section::new("Status", "Activity", "activity");
pub(crate) static NODES: Section =
    Section::new("Status", "Nodes", "nodes").needing(UserTag::Monitoring);
pub(crate) static QUEUES: Section = Section::new("Routing", "Queues", "queues");
pub(crate) static EXCHANGES: Section = Section::new("Routing", "Exchanges", "exchanges");
pub(crate) static BINDINGS: Section = Section::new("Routing", "Bindings", "bindings");
pub(crate) static CONNECTIONS: Section = Section::new("Clients", "Connections", "connections");
pub(crate) static CHANNELS: Section = Section::new("Clients", "Channels", "channels");
pub(crate) static CONSUMERS: Section = Section::new("Clients", "Consumers", "consumers");
pub(crate) static SHOVELS: Section = Section::new("Bridges", "Shovels", "shovels");
pub(crate) static FEDERATION: Section = Section::new("Bridges", "Federation", "federation");
pub(crate) static VHOSTS: Section = Section::new("Admin", "Vhosts", "vhosts");
pub(crate) static POLICIES: Section = Section::new("Admin", "Policies", "policies");
pub(crate) static USERS: Section =
    Section::new("Admin", "Users", "users").needing(UserTag::Administrator);
pub(crate) static DEFINITIONS: Section =
    Section::new("Admin", "Definitions", "definitions").needing(UserTag::Administrator);

/// The sections of a group must be adjacent.
pub(crate) static MENU: [&Section; 17] = [
    &OVERVIEW,
    &FINDINGS,
    &TOPOLOGY,
    &ACTIVITY,
    &NODES,
    &QUEUES,
    &EXCHANGES,
    &BINDINGS,
    &CONNECTIONS,
    &CHANNELS,
    &CONSUMERS,
    &SHOVELS,
    &FEDERATION,
    &VHOSTS,
    &POLICIES,
    &USERS,
    &DEFINITIONS,
];

impl Section {
    const fn new(group: &'static str, title: &'static str, path: &'static str) -> Self {
        Self {
            group,
            title,
            path,
            tag: UserTag::Management,
        }
    }

    const fn needing(self, tag: UserTag) -> Self {
        Self { tag, ..self }
    }
}
