//! Turns what the links between nodes report into messages for the shards.

use super::NodeState;
use crate::base::{Alarm, LogId, NodeId};
use crate::cluster::links::{Fence, LinkListener, NodeStats, PeerBatch};
use crate::shard::ShardMessage;

impl LinkListener for NodeState {
    fn deliver(&self, from: NodeId, log: LogId, batch: PeerBatch) {
        self.inboxes
            .inbox(log.shard(self.inboxes.shard_count()))
            .send(ShardMessage::PeerBatch { from, log, batch });
    }

    fn peer_up(&self, node: NodeId) {
        self.inboxes
            .broadcast(|| ShardMessage::LinkChanged { node, is_up: true });
    }

    fn peer_down(&self, node: NodeId, fence: Fence) {
        self.inboxes
            .broadcast(|| ShardMessage::LinkChanged { node, is_up: false });
        self.inboxes
            .broadcast(|| ShardMessage::Fence(fence.clone()));
    }

    fn alarm_changed(&self) {
        self.inboxes.broadcast(|| ShardMessage::AlarmChanged);
    }

    fn stats(&self) -> NodeStats {
        let resources = &self.resources;
        NodeStats {
            version: env!("CARGO_PKG_VERSION").into(),
            os_pid: resources.process_id,
            uptime_millis: self.uptime().as_millis() as u64,
            shard_count: self.inboxes.shard_count(),
            connection_count: self.server.connections.taken(),
            channel_count: self.server.channels.taken(),
            memory_used_bytes: resources.memory_used_bytes.get(),
            memory_limit_bytes: resources.memory_limit_bytes.get(),
            disk_free_bytes: resources.disk_free_bytes.get(),
            disk_limit_bytes: resources.disk_limit_bytes.get(),
            memory_alarm: resources.is_raised(Alarm::Memory),
            disk_alarm: resources.is_raised(Alarm::Disk),
            disk_stalled_millis: resources.disk_health.stalled_millis.get(),
            recent_damage_count: resources.disk_health.recent_damage_count.get(),
            unrepaired_count: self
                .log_metrics
                .iter()
                .map(|log| log.unrepaired_messages.get())
                .sum(),
            is_drained: self.is_drained(),
        }
    }
}
