//! Which policy applies, and how a change of policy reaches the shards. The model tries every
//! pattern on every name.

use std::cell::Cell;
use std::collections::BTreeMap;

use PolicyKind::{Operator, Ordinary};
use fastrand::Rng;

use super::*;
use crate::base::NodeId;
use crate::catalog::policy_index::PolicyIndex;

/// The parts of random patterns. Each is a way in which a literal may seem to be required.
const PATTERN_PARTS: &[&str] = &[
    "a", "b", "ab", "ba", "A", "é", r"\.", ".", ".*", "a?", "b*", "a+", "b{0}", "(ab)?", "(ab)",
    "(?:a|b)", "|", "^", "$", "[ab]", "(?i)", "(?i:a)", "(?m)^", "\n", "(?!a)", "(?=b)", "(?<=a)",
    r"\x61", r"\b", r"\K", "(?>ab)", "(?x) a",
];

fn random_pattern(random: &mut Rng) -> String {
    let mut pattern = String::from(if random.bool() { "^" } else { "" });
    for _ in 0..random.usize(..4) {
        pattern.push_str(random.choice(PATTERN_PARTS).unwrap());
    }
    pattern
}

fn random_name(random: &mut Rng) -> String {
    let letters = ['a', 'a', 'a', 'b', 'b', 'b', 'A', '.', 'é', '\n'];
    let length = random.usize(1..5);
    (0..length)
        .map(|_| random.choice(letters).unwrap())
        .collect()
}

fn spec(name: &str, pattern: &str) -> PolicySpec {
    PolicySpec {
        name: name.into(),
        pattern: pattern.into(),
        apply_to: ApplyTo::All,
        priority: 0,
        definition: table! {"max-length": 1},
    }
}

fn random_policy_command(random: &mut Rng) -> Command {
    let kind = random.choice([Ordinary, Ordinary, Operator]).unwrap();
    let name = format!("p{}", random.u8(..6));
    let pattern = random_pattern(random);
    if random.u8(..4) == 0 || Pattern::new(&pattern).is_err() {
        return Command::DeletePolicy {
            vhost: "/".into(),
            kind,
            name: name.into(),
        };
    }
    let mut definition = Table::new();
    for _ in 0..2 {
        let key = random.choice(["max-length", "message-ttl", "delivery-limit"]);
        definition.insert(key.unwrap(), Value::I64(random.i64(1..4)));
    }
    if kind == Ordinary && random.bool() {
        definition.insert("alternate-exchange", Value::from(name.as_str()));
        definition.insert("dead-letter-exchange", Value::from(name.as_str()));
    }
    let policy = PolicySpec {
        apply_to: random.choice(ApplyTo::ALL).unwrap(),
        priority: random.i64(0..3),
        definition,
        ..spec(&name, &pattern)
    };
    Command::PutPolicy {
        vhost: "/".into(),
        kind,
        policy,
    }
}

fn random_declare(random: &mut Rng) -> Command {
    let name = random_name(random);
    // The name decides the arguments, so that a redeclare is equivalent.
    match (random.u8(..4), name.len() % 3) {
        (0, _) => exchange(&name, "direct", NO_ARGUMENTS),
        (_, 0) => queue(&name, table! {"x-queue-type": "quorum"}),
        (_, 1) => queue(&name, table! {"x-max-length": 2}),
        _ => queue(&name, NO_ARGUMENTS),
    }
}

fn random_command(random: &mut Rng, catalog: &Catalog) -> Command {
    let queues: Vec<_> = catalog.vhost("/").unwrap().queues().collect();
    match (random.u8(..10), random.choice(queues)) {
        (0..4, _) => random_policy_command(random),
        (4, Some(def)) => {
            let mut command = def.delete_command();
            command.keep_dead_letters(crate::base::Timestamp(1));
            command
        }
        (5, _) => {
            let commands = [
                random_declare(random),
                random_policy_command(random),
                random_declare(random),
                random_policy_command(random),
            ];
            let entries = commands.map(|command| ImportEntry {
                label: String::new(),
                command,
            });
            Command::Import(entries.into())
        }
        _ => random_declare(random),
    }
}

/// The definitions that a shard holds if it follows the catalog's changes.
#[derive(Default)]
struct Held(BTreeMap<QueueId, Arc<QueueDef>>);

impl Held {
    fn follow(&mut self, changes: Vec<CatalogChange>) {
        for change in changes {
            match change {
                CatalogChange::QueueCreated(def) | CatalogChange::QueueChanged(def) => {
                    self.0.insert(def.queue.id, def);
                }
                CatalogChange::QueueDeleted(def) => _ = self.0.remove(&def.queue.id),
                CatalogChange::PoliciesChanged(change) => {
                    let mut sweep = PolicySweep::new(change.clone());
                    while !sweep.is_finished() {
                        for queue in sweep.next_slice(|_| true) {
                            let held = self.0.get_mut(&queue.id).unwrap();
                            *held = change.apply_to(held).unwrap_or_else(|| held.clone());
                        }
                    }
                }
                CatalogChange::AccessChanged | CatalogChange::BoundToHistory { .. } => {}
            }
        }
    }
}

fn best_by_model<'a>(
    vhost: &'a Vhost,
    kind: PolicyKind,
    name: &str,
    is_eligible: impl Fn(&Policy) -> bool,
) -> Option<&'a Arc<Policy>> {
    let policies = vhost.policies(kind);
    let matching = policies.filter(|policy| is_eligible(policy) && policy.matches(name));
    // Of equal elements this returns the first, and they come in the order of their names.
    matching.min_by_key(|policy| -policy.spec.priority)
}

#[track_caller]
fn assert_as_in_model(catalog: &Catalog, held: &Held, seed: u64) {
    let vhost = catalog.vhost("/").unwrap();
    let name_of = |policy: Option<&Arc<Policy>>| policy.map(|policy| policy.spec.name.clone());
    for def in vhost.queues() {
        let suits = |policy: &Policy| policy.suits_queues(def.settings.kind);
        let [ordinary, operator] = [Ordinary, Operator].map(|kind| {
            let expected = best_by_model(vhost, kind, &def.name, suits);
            let found = vhost.queue_policy(kind, def);
            assert_eq!(name_of(found), name_of(expected), "seed {seed}");
            expected
        });
        let expected = def.settings_under(policy::merge(ordinary, operator));
        assert_eq!(*vhost.settings_of(def), expected, "seed {seed}");
        assert_eq!(held.0[&def.queue.id].settings, expected, "seed {seed}");
    }
    for def in vhost.draining_queues() {
        assert!(def.settings.dead_letter.is_some(), "seed {seed}");
        assert_eq!(held.0[&def.queue.id].settings, def.settings, "seed {seed}");
    }
    for exchange in vhost.exchanges() {
        let suits = |policy: &Policy| !exchange.name.is_empty() && policy.suits_exchanges();
        let expected = best_by_model(vhost, Ordinary, &exchange.name, suits);
        let found = vhost.exchange_policy(exchange);
        assert_eq!(name_of(found), name_of(expected), "seed {seed}");
        let alternate = expected.and_then(|policy| policy.alternate.as_ref());
        assert_eq!(vhost.alternate_of(exchange), alternate, "seed {seed}");
    }
}

#[test]
fn shards_that_follow_the_changes_hold_what_trying_every_policy_gives() {
    let [author, lagging] = [NodeId(1 << 44), NodeId(2 << 44)];
    let members = Members::new([(author, "a".into()), (lagging, "b".into())]);
    for seed in 0..30 {
        let mut random = Rng::with_seed(seed);
        let mut fixture = Fixture::new();
        let mut held = Held::default();
        // A member that gets a snapshot now and then, and no commands.
        let mut member = empty(9);
        let mut held_by_member = Held::default();
        for _ in 0..80 {
            let older = fixture.catalog.clone();
            let older_held = Held(held.0.clone());
            fixture.apply_all([random_command(&mut random, &older)]);
            held.follow(std::mem::take(&mut fixture.changes));
            assert_as_in_model(&fixture.catalog, &held, seed);
            // A reader may still have the older snapshot, which shares its memos with the new one.
            assert_as_in_model(&older, &older_held, seed);

            if random.u8(..10) == 0 {
                let snapshot = fixture.catalog.to_snapshot_as(author, members.clone());
                let mut changes = Vec::new();
                member.install(snapshot, lagging, &mut changes).unwrap();
                held_by_member.follow(changes);
                assert_as_in_model(&member, &held_by_member, seed);
                assert_as_in_model(&member, &held, seed);
            }
        }
        assert_as_in_model(&fixture.restarted().catalog, &held, seed);
    }
}

#[test]
fn index_finds_every_name_that_a_pattern_matches() {
    let mut random = Rng::with_seed(1);
    for _ in 0..2000 {
        let pattern = random_pattern(&mut random);
        let Ok(policy) = Policy::new(spec("p", &pattern)).map(Arc::new) else {
            continue;
        };
        let index = PolicyIndex::new(vec![policy.clone()]);
        for _ in 0..60 {
            let name = random_name(&mut random);
            let is_found = index.find(&name, |_| true).is_some()
                && name.starts_with(&*policy.required_text.prefix());
            assert_eq!(is_found, policy.matches(&name), "{pattern:?} on {name:?}");
        }
    }
}

#[test]
fn search_tries_only_the_patterns_whose_text_is_in_the_name() {
    let patterns = (0..100).flat_map(|number| {
        [
            format!(r"^tenant-{number}\."),
            format!(r"^(?!amq\.).*\.kind-{number}$"),
        ]
    });
    let policies = patterns.map(|pattern| Arc::new(Policy::new(spec("p", &pattern)).unwrap()));
    let index = PolicyIndex::new(policies.collect());
    let tried_count = Cell::new(0);
    index.find("tenant-77.kind-9", |_| {
        tried_count.set(tried_count.get() + 1);
        false
    });
    assert_eq!(tried_count.get(), 2);
}

#[test]
fn policy_for_all_rebuilds_no_queue_and_no_exchange_of_the_catalog() {
    let mut fixture = Fixture::new();
    fixture.apply_all([
        queue("q", NO_ARGUMENTS),
        exchange("x", "direct", NO_ARGUMENTS),
    ]);
    let before = fixture.vhost().clone();
    let definition = table! {"max-length": 1, "alternate-exchange": "amq.fanout"};
    fixture.apply_all([policy(Ordinary, "p", "", 0, definition)]);
    let after = fixture.vhost();
    assert!(Arc::ptr_eq(
        before.queue("q").unwrap(),
        after.queue("q").unwrap()
    ));
    assert!(std::ptr::eq(
        before.exchange("x").unwrap(),
        after.exchange("x").unwrap()
    ));
    assert!(matches!(
        fixture.changes[..],
        [CatalogChange::PoliciesChanged(_)]
    ));
}

#[test]
fn sweep_looks_only_at_names_with_the_old_or_the_new_prefix() {
    let mut fixture = Fixture::new();
    fixture.apply_all((0..1000).map(|number| queue(&format!("q{number:03}"), NO_ARGUMENTS)));
    for pattern in ["^q12", "^q77[0-4]"] {
        fixture.apply_all([policy(Ordinary, "p", pattern, 0, table! {"max-length": 1})]);
    }
    let [CatalogChange::PoliciesChanged(change)] = &fixture.changes[..] else {
        panic!("{:?}", fixture.changes)
    };
    let mut sweep = PolicySweep::new(change.clone());
    let looked_at_count = Cell::new(0);
    let found = sweep.next_slice(|_| {
        looked_at_count.set(looked_at_count.get() + 1);
        true
    });
    assert!(sweep.is_finished());
    assert_eq!((looked_at_count.get(), found.len()), (20, 15));
}

#[test]
fn unroutable_message_follows_the_alternate_exchange_of_the_current_policy() {
    let mut fixture = Fixture::new();
    fixture.apply_all([exchange("x", "direct", NO_ARGUMENTS)]);
    for name in ["first", "second"] {
        fixture.apply_all([
            exchange(name, "fanout", NO_ARGUMENTS),
            queue(name, NO_ARGUMENTS),
            bind(name, name, ""),
            policy(Ordinary, "p", "^x", 0, table! {"alternate-exchange": name}),
        ]);
        assert_eq!(fixture.route("x", "key", NO_ARGUMENTS), [name]);
    }
}
