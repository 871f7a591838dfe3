use std::collections::BTreeSet;

use proptest::prelude::*;

use super::*;
use crate::base::{LogId, QueueId, QueueRef};
use crate::message::{Table, Value};

fn with_rule<R>(key: &str, arguments: &Table, queue: u64, act: impl FnOnce(Rule) -> R) -> R {
    let target = &Target::Queue(QueueRef {
        log: LogId(0),
        id: QueueId(queue),
    });
    let arguments = &BindingArguments::new(arguments);
    act(Rule {
        key: key.as_bytes(),
        arguments,
        target,
        target_name: &format!("q{queue}"),
    })
}

fn bind(router: &mut Router, key: &str, queue: u64) {
    with_rule(key, &Table::new(), queue, |rule| router.add(rule)).unwrap();
}

fn unbind(router: &mut Router, key: &str, queue: u64) {
    with_rule(key, &Table::new(), queue, |rule| router.remove(rule));
}

fn route_with(router: &Router, key: &str, properties: &Properties) -> Vec<u64> {
    let mut queues = Vec::new();
    router.route(&[key.as_bytes()], properties, &mut |target| match target {
        Target::Queue(queue) => queues.push(queue.id.0),
        Target::Exchange(_) => unreachable!(),
    });
    queues.sort_unstable();
    queues
}

fn route(router: &Router, key: &str) -> Vec<u64> {
    route_with(router, key, &Properties::default())
}

fn naively_matches(pattern: &str, key: &str) -> bool {
    fn words(text: &str) -> Vec<&str> {
        text.split('.').filter(|_| !text.is_empty()).collect()
    }
    fn matches(pattern: &[&str], key: &[&str]) -> bool {
        match (pattern, key) {
            ([], _) => key.is_empty(),
            (["#", rest @ ..], _) => (0..=key.len()).any(|skipped| matches(rest, &key[skipped..])),
            ([first, rest @ ..], [word, others @ ..]) => {
                (*first == "*" || first == word) && matches(rest, others)
            }
            (_, []) => false,
        }
    }
    matches(&words(pattern), &words(key))
}

fn dotted() -> impl Strategy<Value = String> {
    let word =
        prop::sample::select(&["a", "a", "b", "c", "d", "e", "", "*", "*", "#", "#", "a#"][..]);
    prop::collection::vec(word, 0..6).prop_map(|words| words.join("."))
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn routers_agree_with_a_naive_matcher_as_bindings_come_and_go(
        bindings in prop::collection::vec((dotted(), 0..24u64, any::<bool>()), 0..60),
        keys in prop::collection::vec(dotted(), 10),
    ) {
        type Naive = fn(&str, &str) -> bool;
        let kinds: [(_, Naive); 3] =
            [(Matching::Topic, naively_matches), (Matching::Direct, |a, b| a == b), (Matching::Fanout, |_, _| true)];
        for (matching, matches) in kinds {
            let mut router = Router::new(&matching);
            for (pattern, queue, _) in &bindings {
                bind(&mut router, pattern, *queue);
            }
            let snapshot = router.clone();
            for (pattern, queue, _) in bindings.iter().filter(|(.., stays)| !stays) {
                unbind(&mut router, pattern, *queue);
            }
            for key in &keys {
                for (router, has_all) in [(&router, false), (&snapshot, true)] {
                    let held = bindings.iter().filter(|(.., stays)| has_all || *stays);
                    let reached = held.filter(|(pattern, ..)| matches(pattern, key)).map(|(_, queue, _)| *queue);
                    prop_assert_eq!(BTreeSet::from_iter(route(router, key)), reached.collect());
                }
            }
        }
    }
}

#[test]
fn a_pattern_full_of_hashes_is_searched_once() {
    let mut router = Router::new(&Matching::Topic);
    bind(&mut router, &["#"; 128].join("."), 1);
    bind(&mut router, &(["#.a"; 63].join(".") + ".b"), 2);
    assert_eq!(route(&router, &["a"; 128].join(".")), [1]);
}

#[test]
fn headers_compare_integers_of_any_width_and_void_asks_for_presence() {
    let mut router = Router::new(&Matching::Headers);
    for (queue, value) in (0..).zip([Value::I64(7), Value::from("7"), Value::Void]) {
        with_rule("", &Table::from([("n", value)]), queue, |rule| {
            router.add(rule)
        })
        .unwrap();
    }
    let headers = Table::from([("n", Value::U8(7))]).encoded();
    assert_eq!(
        route_with(
            &router,
            "",
            &Properties {
                headers: Some(headers.view()),
                ..Properties::default()
            }
        ),
        [0, 2]
    );
    assert!(route(&router, "").is_empty());
}

fn hashed(on: HashOn, weights: &[&str]) -> Router {
    let mut router = Router::new(&Matching::ConsistentHash(on));
    for (queue, weight) in (0..).zip(weights) {
        bind(&mut router, weight, queue);
    }
    router
}

fn owners(router: &Router, keys: usize) -> Vec<u64> {
    (0..keys)
        .flat_map(|key| route(router, &format!("order-{key}")))
        .collect()
}

#[test]
fn hashed_shares_follow_the_weights() {
    let owners = owners(&hashed(HashOn::RoutingKey, &["1", "1", "2", "6"]), 10_000);
    for (queue, share) in (0..).zip([1000usize, 1000, 2000, 6000]) {
        let count = owners.iter().filter(|&&owner| owner == queue).count();
        assert!(count.abs_diff(share) < 150, "queue {queue} got {count}");
    }
}

#[test]
fn keys_move_only_to_a_new_member_and_return_when_it_leaves() {
    let mut router = hashed(HashOn::RoutingKey, &["1", "2", "3"]);
    let before = owners(&router, 1000);
    bind(&mut router, "2", 9);
    let after = owners(&router, 1000);
    assert!(
        after.contains(&9)
            && before
                .iter()
                .zip(after)
                .all(|(&old, new)| new == old || new == 9)
    );
    unbind(&mut router, "2", 9);
    assert_eq!(owners(&router, 1000), before);
}

#[test]
fn keys_stay_where_earlier_releases_put_them() {
    assert_eq!(
        owners(&hashed(HashOn::RoutingKey, &["1", "1", "2", "3"]), 16),
        [2, 3, 1, 0, 3, 3, 2, 2, 3, 0, 3, 3, 1, 0, 3, 2]
    );
}

#[test]
fn a_hashed_header_or_property_replaces_the_key() {
    for on in [
        HashOn::Header("tenant".into()),
        HashOn::MessageId,
        HashOn::CorrelationId,
        HashOn::Timestamp,
    ] {
        let router = hashed(on, &["1"; 4]);
        let reached = (0..40u64).flat_map(|number| {
            let text = number.to_string();
            let headers = Table::from([("tenant", Value::from(text.as_str()))]).encoded();
            let id = Some(text.as_bytes());
            let headers = Some(headers.view());
            let properties = Properties {
                headers,
                message_id: id,
                correlation_id: id,
                timestamp: Some(number),
                ..Properties::default()
            };
            assert_eq!(
                route_with(&router, "one", &properties),
                route_with(&router, "other", &properties)
            );
            route_with(&router, "", &properties)
        });
        assert_eq!(BTreeSet::from_iter(reached).len(), 4);
    }
}

#[test]
fn a_weight_is_a_bounded_positive_integer() {
    let mut router = hashed(HashOn::RoutingKey, &[]);
    for weight in [
        "",
        "0",
        "-1",
        "1.5",
        "many",
        "1000001",
        "99999999999999999999",
    ] {
        assert_eq!(
            with_rule(weight, &Table::new(), 1, |rule| router.add(rule)),
            Err(InvalidRule::Weight)
        );
    }
    assert!(route(&router, "key").is_empty());
}

#[test]
fn seen_keeps_one_of_each_in_order_however_many() {
    let mut seen = Seen::default();
    for _ in 0..2 {
        assert_eq!(
            (0..100)
                .chain(0..100)
                .filter(|item| seen.insert(item))
                .count(),
            100
        );
        assert_eq!(seen.as_slice(), Vec::from_iter(0..100));
        seen.clear();
    }
}
