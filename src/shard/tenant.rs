//! How the links between nodes reach the shards.

use super::{Broker, Mail};
use crate::cluster::link::{Fence, Parcel, Tenant, Vitals};
use crate::connection::Alarm;
use crate::message::{LogId, NodeId};

impl Tenant for Broker {
    fn deliver(&self, from: NodeId, log: LogId, parcel: Parcel) {
        self.post
            .inbox(log.shard(self.post.shard_count()))
            .send(Mail::Parcel { from, log, parcel });
    }

    fn peer_up(&self, node: NodeId) {
        self.post.broadcast(|| Mail::Peer { node, is_up: true });
    }

    fn peer_down(&self, node: NodeId, fence: Fence) {
        self.post.broadcast(|| Mail::Peer { node, is_up: false });
        self.post.broadcast(|| Mail::Fence(fence.clone()));
    }

    fn alarm_changed(&self) {
        self.post.broadcast(|| Mail::AlarmChanged);
    }

    fn vitals(&self) -> Vitals {
        let resources = &self.resources;
        Vitals {
            version: env!("CARGO_PKG_VERSION").into(),
            os_pid: resources.process_id,
            uptime_millis: self.uptime().as_millis() as u64,
            shard_count: self.post.shard_count(),
            connection_count: self.frontage.connections.taken(),
            channel_count: self.frontage.channels.taken(),
            memory_used_bytes: resources.memory_used_bytes.get(),
            memory_limit_bytes: resources.memory_limit_bytes.get(),
            disk_free_bytes: resources.disk_free_bytes.get(),
            disk_limit_bytes: resources.disk_limit_bytes.get(),
            memory_alarm: resources.is_raised(Alarm::Memory),
            disk_alarm: resources.is_raised(Alarm::Disk),
            disk_stalled_millis: resources.disk_health.stalled_millis.get(),
            recent_damage_count: resources.disk_health.recent_damage_count.get(),
            unrepaired_count: (self.log_meters.iter())
                .map(|log| log.unrepaired_messages.get())
                .sum(),
            is_drained: self.is_drained(),
        }
    }
}
