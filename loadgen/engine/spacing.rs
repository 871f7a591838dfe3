//! Keeps a load on the first few shards of a Lepus that has just started and has no other client.
//! Such a broker deals both connections and queues to its shards in turn, so spare ones take the
//! turns of the shards that are to stay idle.

#[derive(Clone, Copy)]
pub struct ShardSpacing {
    pub shards: usize,
    pub busy_shards: usize,
}

impl ShardSpacing {
    /// How many spare ones must come just before the real connection, or queue, at `index`.
    pub fn spares_before(self, index: usize) -> usize {
        if index > 0 && index.is_multiple_of(self.busy_shards) {
            self.shards - self.busy_shards
        } else {
            0
        }
    }
}
