//! Shares the CPUs between a broker and its load.

use std::fs;

use serde::Serialize;

#[derive(Clone, Copy)]
pub struct Cpu {
    pub id: usize,
    /// The lowest id among the hardware threads of its core.
    core: usize,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Placement {
    pub broker_cpus: Vec<usize>,
    pub load_cpus: Vec<usize>,
    pub sharing: Sharing,
}

/// What the broker and its load have in common.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Sharing {
    Nothing,
    /// They have different hardware threads of the same cores.
    Cores,
    Cpus,
}

impl Cpu {
    pub fn find(id: usize) -> Self {
        let path = format!("/sys/devices/system/cpu/cpu{id}/topology/thread_siblings_list");
        let siblings = fs::read_to_string(path).unwrap_or_default();
        let first = siblings.trim().split([',', '-']).next();
        Self {
            id,
            core: first.and_then(|first| first.parse().ok()).unwrap_or(id),
        }
    }
}

impl Placement {
    /// The broker gets a CPU for each busy shard, on separate cores as far as possible. The load
    /// gets the other cores, or else what is left of the broker's, or else all CPUs.
    pub fn of(cpus: &[Cpu], busy_shards: usize) -> Self {
        let earlier_siblings = |cpu: &Cpu| {
            let is_earlier_sibling = |other: &&Cpu| other.core == cpu.core && other.id < cpu.id;
            cpus.iter().filter(is_earlier_sibling).count()
        };
        let mut ordered = cpus.to_vec();
        ordered.sort_by_cached_key(earlier_siblings);
        let (broker, rest) = ordered.split_at(busy_shards.min(cpus.len()));
        let mut other_cores = rest.to_vec();
        other_cores.retain(|cpu| broker.iter().all(|taken| taken.core != cpu.core));
        let (load, sharing) = if !other_cores.is_empty() {
            (&other_cores[..], Sharing::Nothing)
        } else if !rest.is_empty() {
            (rest, Sharing::Cores)
        } else {
            (cpus, Sharing::Cpus)
        };
        Self {
            broker_cpus: sorted_ids(broker),
            load_cpus: sorted_ids(load),
            sharing,
        }
    }
}

fn sorted_ids(cpus: &[Cpu]) -> Vec<usize> {
    let mut ids: Vec<_> = cpus.iter().map(|cpu| cpu.id).collect();
    ids.sort_unstable();
    ids
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_load_keeps_off_the_cores_of_the_broker_while_it_can() {
        let cpus = [0, 1, 2, 3, 4, 5].map(|id| Cpu { id, core: id & !1 });
        for (shards, broker, load, sharing) in [
            (2, &[0, 2][..], &[4, 5][..], Sharing::Nothing),
            (4, &[0, 1, 2, 4], &[3, 5], Sharing::Cores),
            (8, &[0, 1, 2, 3, 4, 5], &[0, 1, 2, 3, 4, 5], Sharing::Cpus),
        ] {
            let expected = Placement {
                broker_cpus: broker.to_vec(),
                load_cpus: load.to_vec(),
                sharing,
            };
            assert_eq!(Placement::of(&cpus, shards), expected);
        }
    }
}
