//! Refuses the ways of forming a cluster that Lepus lacks. If one were ignored, each node would
//! start as a separate broker.

use super::cluster::MEMBERS;
use super::settings::Settings;
use super::value::Word;

const BACKEND: &str = "cluster_formation.peer_discovery_backend";
const SIZE_HINT: &str = "cluster_formation.target_cluster_size_hint";
/// RabbitMQ's names for the one backend that Lepus has.
const LIST_BACKEND: &[&str] = &[
    "classic_config",
    "rabbit_peer_discovery_classic_config",
    "classic",
    "config",
];

pub(super) fn check(settings: &mut Settings, member_count: usize, imports_definitions: bool) {
    if let Some(Word(backend)) = settings.optional(BACKEND)
        && !LIST_BACKEND.contains(&backend.as_str())
    {
        let text = format!(
            "{BACKEND} cannot be honoured: Lepus lacks {backend:.60}, so each node would be a broker of its own. \
             List the nodes in {MEMBERS}.*, and remove this line"
        );
        settings.fail(BACKEND, text);
    }
    // RabbitMQ holds the import back until that many nodes have joined, so that quorum queues get
    // their replicas.
    if let Some(size) = settings.optional::<u16>(SIZE_HINT)
        && imports_definitions
        && usize::from(size) > member_count.max(1)
    {
        let text = format!(
            "{SIZE_HINT} cannot be honoured: Lepus imports the definitions once the listed nodes have met, which \
             would give quorum queues too few replicas. List all {size} nodes in {MEMBERS}.*"
        );
        settings.fail(SIZE_HINT, text);
    }
}
