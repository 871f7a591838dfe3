mod headers;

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

#[derive(Debug, PartialEq)]
struct Searched {
    /// Sorted, and as often as they were reported.
    queues: Vec<u64>,
    step_count: u64,
}

/// Routes a message, and gives the search `slice` steps at a time.
fn search_in_slices(router: &Router, subject: Subject, slice: Steps) -> Searched {
    let mut queues = Vec::new();
    let mut found = |target: &Target| match target {
        Target::Queue(queue) => queues.push(queue.id.0),
        Target::Exchange(_) => unreachable!(),
    };
    let mut steps = slice;
    let mut rest = router.route(subject, &mut steps, &mut found);
    let mut step_count = slice.0 - steps.0;
    while let Some(search) = rest {
        assert!(steps.are_spent());
        steps = slice;
        rest = search.resume(subject, &mut steps, &mut found);
        step_count += slice.0 - steps.0;
    }
    queues.sort_unstable();
    Searched { queues, step_count }
}

/// Routes a message, and checks that a pause after every step changes nothing.
fn search(router: &Router, keys: &[&str], properties: &Properties) -> Searched {
    let keys: Vec<_> = keys.iter().map(|key| key.as_bytes()).collect();
    let subject = Subject {
        keys: &keys,
        properties,
    };
    let whole = search_in_slices(router, subject, Steps::UNLIMITED);
    assert_eq!(
        search_in_slices(router, subject, Steps(1)).queues,
        whole.queues
    );
    whole
}

fn route_with(router: &Router, key: &str, properties: &Properties) -> Vec<u64> {
    search(router, &[key], properties).queues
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
    // A word of up to seven bytes is packed into an integer, which must keep all these apart.
    const WORDS: &[&str] = &[
        "a",
        "a",
        "a",
        "b",
        "c",
        "d",
        "e",
        "",
        "*",
        "*",
        "*",
        "#",
        "#",
        "#",
        "a#",
        "a\0",
        "/",
        "®",
        "seven-7",
        "seven-77",
        "seven-78",
        "a word of many more bytes",
    ];
    let word = prop::sample::select(WORDS);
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
            let of_each_key = keys.iter().flat_map(|key| route(&router, key));
            let all_keys: Vec<_> = keys.iter().map(String::as_str).collect();
            let of_all_keys = search(&router, &all_keys, &Properties::default()).queues;
            prop_assert_eq!(BTreeSet::from_iter(of_all_keys), of_each_key.collect());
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
fn patterns_full_of_hashes_cost_at_most_their_words_times_those_of_the_key() {
    let mut router = Router::new(&Matching::Topic);
    for queue in 0..16 {
        let word = |bit: u64| ["#.a", "#.*"][(queue >> (bit % 4)) as usize & 1];
        let pattern = Vec::from_iter((0..63).map(word)).join(".");
        bind(&mut router, &(pattern + ".b"), queue);
    }
    let searched = search(&router, &[&["a"; 128].join(".")], &Properties::default());
    assert!(searched.queues.is_empty());
    assert!(searched.step_count <= 16 * 127 * 129, "{searched:?}");
}

#[test]
fn patterns_that_a_key_does_not_begin_to_match_cost_it_nothing() {
    let mut router = Router::new(&Matching::Topic);
    for queue in 0..2000 {
        bind(&mut router, &format!("app.s{queue}.#.done"), queue);
        bind(&mut router, &format!("*.s{queue}.*"), queue);
    }
    let searched = search(&router, &["app.s7.x.done"], &Properties::default());
    assert_eq!(searched.queues, [7]);
    assert!(searched.step_count < 16, "{searched:?}");
}

#[test]
fn a_key_of_the_cc_header_may_be_longer_than_any_pattern() {
    let mut router = Router::new(&Matching::Topic);
    bind(&mut router, "#.a.#.b", 1);
    assert_eq!(route(&router, &("a.".repeat(40_000) + "b")), [1]);
}

#[test]
fn many_targets_are_reported_once_however_many_keys_match_them() {
    for (matching, key) in [(Matching::Topic, "#"), (Matching::Direct, "k")] {
        let mut router = Router::new(&matching);
        for queue in 0..1000 {
            bind(&mut router, key, queue);
        }
        let searched = search(&router, &["k"; 1000], &Properties::default());
        assert_eq!(searched.queues, Vec::from_iter(0..1000));
        assert!(searched.step_count < 3000, "{}", searched.step_count);

        for queue in 3..1000 {
            unbind(&mut router, key, queue);
        }
        assert_eq!(route(&router, "k"), [0, 1, 2]);
    }
}

#[test]
fn every_kind_of_search_pauses_soon_after_its_steps_run_out() {
    let keys = [&b"1"[..]; 500];
    let headers = Table::from_iter((0..500).map(|n| (format!("h{n}"), Value::Void))).encoded();
    let subject = Subject {
        keys: &keys,
        properties: &Properties {
            headers: Some(headers.view()),
            ..Properties::default()
        },
    };
    for matching in [
        Matching::Direct,
        Matching::Fanout,
        Matching::Topic,
        Matching::Headers,
        Matching::ConsistentHash(HashOn::RoutingKey),
    ] {
        let mut router = Router::new(&matching);
        for queue in 0..500 {
            let arguments = Table::from([(format!("h{queue}"), Value::Void)]);
            with_rule("1", &arguments, queue, |rule| router.add(rule)).unwrap();
        }
        let mut found_count = 0;
        let rest = router.route(subject, &mut Steps(50), &mut |_| found_count += 1);
        assert!(rest.is_some() && found_count <= 50, "{matching:?}");
    }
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

#[test]
fn seen_finds_its_items_in_whatever_order_they_came() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut seen = Seen::default();
    for rising_count in 0..40 {
        let mut model = Vec::new();
        let rising = (0..rising_count).map(|item| item * 2);
        for item in rising.chain((0..random.u32(..80)).map(|_| random.u32(..100))) {
            let is_new = !model.contains(&item);
            assert_eq!(seen.insert(&item), is_new);
            if is_new {
                model.push(item);
            }
        }
        assert_eq!(seen.as_slice(), model);
        seen.clear();
    }
}
