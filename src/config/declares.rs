//! What clients may declare through this node, and how many replicas a new quorum queue gets.

use super::settings::Settings;

const GROUP_SIZE: &str = "quorum_queue.initial_cluster_size";
const RELAXED_CHECKS: &str = "quorum_queue.property_equivalence.relaxed_checks_on_redeclaration";

#[derive(Clone, Copy, Debug)]
pub struct DeclareLimits {
    /// The number of replicas for a quorum queue whose declare does not give one. At least 1.
    pub(crate) quorum_group_size: Option<u16>,
    /// The most queues in all vhosts together.
    pub(crate) queue_limit: Option<u64>,
    /// The same for exchanges, the predeclared ones included.
    pub(crate) exchange_limit: Option<u64>,
    pub(crate) allows_classic_queues: bool,
    pub(crate) allows_quorum_queues: bool,
    /// Whether a queue may be neither durable nor exclusive.
    pub(crate) allows_transient_shared_queues: bool,
    /// Whether a client that declares a classic queue may go on if the queue is a quorum queue.
    pub(crate) relaxes_redeclares: bool,
}

impl DeclareLimits {
    pub(super) fn read(settings: &mut Settings) -> Self {
        let quorum_group_size = settings.optional::<u16>(GROUP_SIZE);
        if let Some(size) = quorum_group_size {
            settings.require_within(GROUP_SIZE, size.into(), 1..=u16::MAX.into());
        }
        Self {
            quorum_group_size,
            queue_limit: settings.limit("cluster_queue_limit"),
            exchange_limit: settings.limit("cluster_exchange_limit"),
            allows_classic_queues: settings.get("queue_types.classic.enabled", true),
            allows_quorum_queues: settings.get("queue_types.quorum.enabled", true),
            allows_transient_shared_queues: settings
                .get("deprecated_features.permit.transient_nonexcl_queues", true),
            relaxes_redeclares: settings.get(RELAXED_CHECKS, false),
        }
    }
}
