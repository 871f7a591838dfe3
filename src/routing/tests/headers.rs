use super::*;

fn bind_with(router: &mut Router, arguments: &Table, queue: u64) {
    with_rule("", arguments, queue, |rule| router.add(rule)).unwrap();
}

fn unbind_with(router: &mut Router, arguments: &Table, queue: u64) {
    with_rule("", arguments, queue, |rule| router.remove(rule));
}

fn search_by(router: &Router, headers: &Table) -> Searched {
    let headers = headers.encoded();
    let properties = Properties {
        headers: Some(headers.view()),
        ..Properties::default()
    };
    search(router, &[""], &properties)
}

/// The rule for one binding, with no index.
fn naively_matches(arguments: &Table, headers: &Table) -> bool {
    let mode = arguments.get("x-match").and_then(Value::as_str);
    let mode = mode.unwrap_or("all");
    let is_compared =
        |name: &[u8]| name != b"x-match" && (mode.ends_with("-with-x") || !name.starts_with(b"x-"));
    let mut fields = arguments.iter().filter(|(name, _)| is_compared(name));
    let matches = |(name, wanted): (&[u8], &Value)| {
        headers.get(name).is_some_and(|found| match wanted {
            Value::Void => true,
            Value::String(text) => found.as_bytes() == Some(text),
            _ => same_value(wanted, found),
        })
    };
    if mode.starts_with("all") {
        fields.all(matches)
    } else {
        fields.any(matches)
    }
}

/// Names may repeat.
fn fields(most: usize) -> impl Strategy<Value = Vec<(&'static str, Value)>> {
    let name = prop::sample::select(&["a", "a", "b", "b", "c", "d", "e", "f", "x-a"][..]);
    let value = prop::sample::select(vec![
        Value::Void,
        Value::Void,
        Value::U8(1),
        Value::I64(1),
        Value::I16(2),
        Value::Timestamp(1),
        Value::Bool(true),
        Value::F32(1.0),
        Value::F64(1.0),
        Value::from("1"),
        Value::Bytes(b"1".to_vec()),
        Value::Array(vec![Value::I8(1)]),
        Value::Array(vec![Value::U32(1)]),
        Value::Table(Table::from([("p", Value::I8(1)), ("q", Value::Void)])),
        Value::Table(Table::from([("q", Value::Void), ("p", Value::I32(1))])),
    ]);
    prop::collection::vec((name, value), 0..=most)
}

fn arguments() -> impl Strategy<Value = Table> {
    let mode = prop::sample::select(&["all", "any", "all-with-x", "any-with-x"][..]);
    (prop::option::of(mode), fields(3)).prop_map(|(mode, fields)| {
        let mode = mode.map(|mode| ("x-match", Value::from(mode)));
        fields.into_iter().chain(mode).collect()
    })
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn index_agrees_with_the_plain_rule_as_bindings_come_and_go(
        bindings in prop::collection::vec((arguments(), 0..200u64, any::<bool>()), 0..120),
        messages in prop::collection::vec(fields(10).prop_map(Table::from_iter), 10),
    ) {
        let mut router = Router::new(&Matching::Headers);
        for (arguments, queue, _) in &bindings {
            bind_with(&mut router, arguments, *queue);
        }
        let snapshot = router.clone();
        for (arguments, queue, _) in bindings.iter().filter(|(.., stays)| !stays) {
            unbind_with(&mut router, arguments, *queue);
        }
        for headers in &messages {
            for (router, has_all) in [(&router, false), (&snapshot, true)] {
                let held = bindings.iter().filter(|(.., stays)| has_all || *stays);
                let matching = held.filter(|(arguments, ..)| naively_matches(arguments, headers));
                let expected: BTreeSet<_> = matching.map(|(_, queue, _)| *queue).collect();
                prop_assert_eq!(BTreeSet::from_iter(search_by(router, headers).queues), expected);
            }
        }

        for (arguments, queue, _) in bindings.iter().filter(|(.., stays)| *stays) {
            unbind_with(&mut router, arguments, *queue);
        }
        prop_assert!(matches!(router.0, Index::Headers(index) if index.is_empty()));
    }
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

#[test]
fn bindings_that_share_one_field_and_differ_in_another_cost_a_message_nothing() {
    for (shared, own) in [("a", "b"), ("b", "a")] {
        let fields = |queue| Table::from([(shared, Value::from("eu")), (own, Value::I64(queue))]);
        let mut router = Router::new(&Matching::Headers);
        for queue in 0..10_000 {
            bind_with(&mut router, &fields(queue), queue as u64);
        }
        for queue in [0, 9999] {
            let searched = search_by(&router, &fields(queue));
            assert_eq!(searched.queues, [queue as u64]);
            assert!(searched.step_count < 20, "{searched:?}");
        }
    }
}

#[test]
fn thousands_of_headers_cost_a_few_steps_each() {
    let header = |number| (format!("h{number}"), Value::Bool(true));
    let mut router = Router::new(&Matching::Headers);
    for queue in 0..3000 {
        // The message has the first field of every binding, and the second of none.
        for other in 0..6 {
            let absent = (format!("absent-{queue}-{other}"), Value::Void);
            bind_with(&mut router, &Table::from([header(queue), absent]), queue);
        }
    }
    let searched = search_by(&router, &(0..3000).map(header).collect());
    assert!(searched.queues.is_empty());
    assert!(searched.step_count < 3000 * 16, "{searched:?}");
}

#[test]
fn a_binding_may_have_thousands_of_fields() {
    let fields: Table = (0..20_000).map(|n| (n.to_string(), Value::Void)).collect();
    let mut router = Router::new(&Matching::Headers);
    bind_with(&mut router, &fields, 1);
    let snapshot = router.clone();
    unbind_with(&mut router, &fields, 1);
    assert_eq!(search_by(&snapshot, &fields).queues, [1]);
    assert!(search_by(&router, &fields).queues.is_empty());
}
