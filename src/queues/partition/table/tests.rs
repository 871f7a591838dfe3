//! A table of queues that follows a real catalog through a backlog, as a shard's does.

use std::sync::Arc;

use fastrand::Rng;

use super::{AfterVisit, QueueTable};
use crate::base::{BootEpoch, Now, Seq};
use crate::catalog::{
    ApplyTo, Catalog, CatalogChange, CatalogEffects, Command, Defaults, PolicyKind, PolicySpec,
    QueueDef,
};
use crate::message::{Table, Value};
use crate::queues::catalog_backlog::{CatalogBacklog, Slice};
use crate::queues::classic::ClassicQueue;
use crate::queues::engine::Stored;
use crate::queues::slot::QueueSlot;

const VHOSTS: [&str; 2] = ["one", "two"];

struct Fixture {
    catalog: Catalog,
    table: QueueTable,
    backlog: CatalogBacklog,
}

impl Fixture {
    fn with_queues(count_per_vhost: usize) -> Self {
        let mut fixture = Self {
            catalog: Catalog::new(BootEpoch(1), 1, Defaults::default()),
            table: QueueTable::default(),
            backlog: CatalogBacklog::default(),
        };
        for vhost in VHOSTS {
            fixture.apply(Command::ensure_vhost(vhost.into()));
            for number in 0..count_per_vhost {
                fixture.apply(declare(vhost, number));
            }
        }
        fixture.flush();
        fixture
    }

    fn apply(&mut self, command: Command) {
        let mut effects = CatalogEffects::default();
        self.catalog.apply(&command, &mut effects).unwrap();
        for change in effects.changes {
            match change {
                CatalogChange::QueueCreated(def) => {
                    let now = Now::from_millis(0);
                    let queue = ClassicQueue::new(&def, Stored::default(), Seq(0), now);
                    self.table.insert(def, QueueSlot::Classic(Box::new(queue)));
                }
                CatalogChange::QueueDeleted(def) => {
                    if let Some(def) = self.backlog.add_removal(def) {
                        self.table.remove(def.queue.id);
                    }
                }
                CatalogChange::PoliciesChanged(change) => {
                    self.table.add_policy_change(change.clone());
                    self.backlog.add_policy_change(change);
                }
                CatalogChange::QueueChanged(_)
                | CatalogChange::AccessChanged
                | CatalogChange::BoundToHistory { .. } => {}
            }
        }
    }

    /// Returns how many queues it has visited or removed.
    fn turn(&mut self) -> usize {
        let mut removed_count = 0;
        match self.backlog.next_slice(|_| true) {
            Some(Slice::ApplyPolicies { queues, completes }) => {
                for queue in queues {
                    self.table.apply_policies(queue.id);
                }
                if let Some(change) = completes {
                    self.table.complete_policy_change(&change);
                }
            }
            Some(Slice::Remove(defs)) => {
                for def in defs {
                    self.table.remove(def.queue.id);
                    removed_count += 1;
                }
            }
            None => {}
        }
        removed_count + self.flush()
    }

    fn flush(&mut self) -> usize {
        let mut visited_count = 0;
        self.table.visit_dirty(|entry| {
            visited_count += 1;
            match &entry.slot {
                QueueSlot::Classic(classic) => AfterVisit::Sleep(classic.wakeup()),
                _ => unreachable!("all are classic queues"),
            }
        });
        visited_count
    }

    /// Takes turns until the backlog is empty, and returns the work of each.
    fn work_off_backlog(&mut self) -> Vec<usize> {
        let mut counts = Vec::new();
        while !self.backlog.is_empty() {
            counts.push(self.turn());
        }
        counts
    }

    #[track_caller]
    fn assert_current(&self, declared: &Arc<QueueDef>) {
        let expected = &self.catalog.def_in_effect(declared).settings;
        let entry = self.table.get(declared.queue.id).unwrap();
        let QueueSlot::Classic(classic) = &entry.slot else {
            unreachable!("all are classic queues")
        };
        assert_eq!(&entry.def.settings, expected, "{}", declared.name);
        assert_eq!(classic.queue().settings(), expected, "{}", declared.name);
    }
}

fn declare(vhost: &str, number: usize) -> Command {
    Command::DeclareQueue {
        vhost: vhost.into(),
        name: format!("q{number}").into(),
        durable: false,
        auto_delete: false,
        owner: None,
        server_named: false,
        arguments: Table::new(),
    }
}

fn max_length_policy(vhost: &str, name: &str, pattern: &str, max_length: i64) -> Command {
    let policy = PolicySpec {
        name: name.into(),
        pattern: pattern.into(),
        apply_to: ApplyTo::Queues,
        priority: 0,
        definition: Table::from([("max-length", Value::I64(max_length))]),
    };
    Command::PutPolicy {
        vhost: vhost.into(),
        kind: PolicyKind::Ordinary,
        policy,
    }
}

#[test]
fn queue_has_its_policy_at_its_next_input_however_far_the_sweeps_have_got() {
    const QUEUES: usize = 600;
    for seed in 0..4 {
        let mut random = Rng::with_seed(seed);
        let mut fixture = Fixture::with_queues(QUEUES);
        for _ in 0..300 {
            let vhost = random.choice(VHOSTS).unwrap();
            let name = random.choice(["a", "b", "c"]).unwrap();
            let pattern = random.choice(["", "^q1", "^q[25]", "7$", "^q33$"]).unwrap();
            let vhost_state = fixture.catalog.vhost(vhost).unwrap();
            let def = vhost_state.queue(&format!("q{}", random.usize(..QUEUES)));
            match (random.u8(..12), def.cloned()) {
                (0..2, _) => {
                    fixture.apply(max_length_policy(vhost, name, pattern, random.i64(1..5)));
                }
                (2, _) => fixture.apply(Command::DeletePolicy {
                    vhost: vhost.into(),
                    kind: PolicyKind::Ordinary,
                    name: name.into(),
                }),
                (3, Some(def)) => fixture.apply(def.delete_command()),
                (4..8, Some(def)) => {
                    fixture.table.mark_dirty(def.queue.id);
                    fixture.assert_current(&def);
                }
                (3..8, None) => fixture.apply(declare(vhost, random.usize(..QUEUES))),
                _ => _ = fixture.turn(),
            }
            if fixture.backlog.is_empty() {
                for def in fixture.catalog.all_queues() {
                    fixture.assert_current(def);
                }
            }
        }
        fixture.work_off_backlog();
        for def in fixture.catalog.all_queues() {
            fixture.assert_current(def);
        }
    }
}

#[test]
fn queue_with_input_in_the_same_turn_has_the_policy_at_its_next_input() {
    let mut fixture = Fixture::with_queues(1);
    let def = fixture.catalog.all_queues().next().unwrap().clone();
    fixture.table.mark_dirty(def.queue.id);
    fixture.apply(max_length_policy(&def.vhost, "p", "", 1));
    fixture.table.mark_dirty(def.queue.id);
    fixture.assert_current(&def);
}

#[test]
fn policy_for_all_queues_is_spread_over_turns_and_wakes_only_those_that_change() {
    let mut fixture = Fixture::with_queues(1000);
    fixture.apply(max_length_policy("one", "b", "", 1));
    let counts = fixture.work_off_backlog();
    assert_eq!(counts.iter().sum::<usize>(), 1000);
    assert!(counts.iter().all(|&count| count <= 256), "{counts:?}");

    fixture.apply(max_length_policy("one", "a", "", 1));
    assert_eq!(fixture.work_off_backlog().iter().sum::<usize>(), 0);
}

#[test]
fn waiter_is_released_after_the_changes_before_it_and_not_those_after() {
    let mut fixture = Fixture::with_queues(1000);
    let waiter = Arc::new(());
    fixture.apply(max_length_policy("one", "p", "", 1));
    fixture.backlog.add_waiter(Box::new(waiter.clone()));
    fixture.apply(max_length_policy("two", "p", "", 1));
    let mut changed_count = 0;
    while Arc::strong_count(&waiter) > 1 {
        changed_count += fixture.turn();
    }
    assert!((1000..2000).contains(&changed_count), "{changed_count}");
}

#[test]
fn changes_that_wait_share_one_sweep() {
    let mut fixture = Fixture::with_queues(10);
    for number in 0..10 {
        let pattern = format!("^q{number}");
        fixture.apply(max_length_policy("one", &pattern, &pattern, 1));
    }
    assert_eq!(fixture.work_off_backlog(), [10]);
}

#[test]
fn deleted_vhost_leaves_over_many_turns_and_its_policy_spares_a_namesake() {
    let mut fixture = Fixture::with_queues(1000);
    fixture.apply(max_length_policy("one", "p", "", 1));
    fixture.apply(Command::DeleteVhost { name: "one".into() });
    assert!(fixture.table.entries().count() >= 2000 - 256);

    fixture.apply(Command::ensure_vhost("one".into()));
    fixture.apply(declare("one", 0));
    fixture.apply(max_length_policy("two", "p", "^q0", 1));
    let counts = fixture.work_off_backlog();
    assert!(counts.iter().all(|&count| count <= 256), "{counts:?}");
    assert_eq!(fixture.table.entries().count(), 1001);
    for def in fixture.catalog.all_queues() {
        fixture.table.mark_dirty(def.queue.id);
        fixture.assert_current(def);
    }
}
