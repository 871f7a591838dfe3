use super::*;

#[test]
fn cycles_and_alternates_deliver_one_copy() {
    let mut fixture = Fixture::new();
    fixture.apply_all([
        exchange("x1", "topic", table! {"alternate-exchange": "x3"}),
        exchange("x2", "fanout", NO_ARGUMENTS),
    ]);
    fixture.apply_all([
        exchange("x3", "direct", table! {"alternate-exchange": "x1"}),
        queue("q", NO_ARGUMENTS),
        queue("spare", NO_ARGUMENTS),
    ]);
    fixture.apply_all([
        bind("x1", "x2", "a.*"),
        bind("x2", "x1", ""),
        bind("x2", "q", ""),
        bind("x1", "q", "*.b"),
    ]);
    fixture.apply_all([bind("x3", "spare", "lost")]);
    assert_eq!(fixture.route("x1", "a.b", NO_ARGUMENTS), ["q"]);
    assert_eq!(fixture.route("x1", "lost", NO_ARGUMENTS), ["spare"]);
    assert_eq!(fixture.route("", "q", NO_ARGUMENTS), ["q"]);
    assert!(fixture.route("x1", "nowhere", NO_ARGUMENTS).is_empty());
}

#[test]
fn an_explanation_gives_the_path_and_the_bindings_that_did_not_match() {
    let mut fixture = Fixture::new();
    fixture.apply_all([
        exchange("x1", "direct", table! {"alternate-exchange": "x2"}),
        exchange("x2", "topic", NO_ARGUMENTS),
    ]);
    fixture.apply_all([
        queue("q", NO_ARGUMENTS),
        bind("x1", "q", "other"),
        bind("x2", "q", "a.#"),
        bind("x2", "q", "b.#"),
    ]);
    let explained = fixture.vhost().explain(
        fixture.vhost().exchange("x1").unwrap(),
        &[b"a.z"],
        &Properties::default(),
    );
    let [first, second] = &explained.hops[..] else {
        panic!("{explained:?}")
    };
    assert_eq!(
        (
            first.matched.len(),
            first.unmatched.len(),
            first.alternate.as_deref()
        ),
        (0, 1, Some("x2"))
    );
    assert_eq!(
        (
            &*second.matched[0].routing_key,
            &*second.unmatched[0].routing_key
        ),
        (&b"a.#"[..], &b"b.#"[..])
    );
    assert_eq!(explained.queues, ["q".into()]);
}

#[test]
fn a_long_chain_of_auto_delete_exchanges_routes_and_goes_with_its_queue() {
    let mut fixture = Fixture::new();
    let name = |link: usize| format!("x{link}");
    fixture.apply_all(
        (0..=2000).map(|link| exchange_with(&name(link), "fanout", false, true, NO_ARGUMENTS)),
    );
    fixture.apply_all((0..2000).map(|link| bind(&name(link), &name(link + 1), "")));
    fixture.apply_all([queue("q", NO_ARGUMENTS), bind("x2000", "q", "")]);
    assert_eq!(fixture.route("x0", "", NO_ARGUMENTS), ["q"]);
    fixture.delete_queue("q");
    assert!(
        fixture
            .vhost()
            .exchanges()
            .all(|exchange| exchange.is_predeclared())
    );
}

#[test]
fn a_delayed_exchange_holds_only_messages_with_a_positive_delay() {
    let mut fixture = Fixture::new();
    assert!(
        fixture
            .refuses(exchange("x", "x-delayed-message", NO_ARGUMENTS), 406)
            .contains("x-delayed-type")
    );
    fixture.apply_all([
        exchange(
            "x",
            "x-delayed-message",
            table! {"x-delayed-type": "direct"},
        ),
        queue("q", NO_ARGUMENTS),
        bind("x", "q", "k"),
    ]);
    for (delay, queue) in [
        (Value::I16(5), "x"),
        (Value::from("5"), "x"),
        (Value::I64(-5), "q"),
        (Value::from("soon"), "q"),
    ] {
        assert_eq!(
            fixture.route("x", "k", Table::from([("x-delay", delay)])),
            [queue]
        );
    }
    assert!(fixture.vhost().queue("x").is_none());
    fixture.apply_all([Command::DeleteExchange {
        vhost: "/".into(),
        name: "x".into(),
        if_unused: false,
    }]);
    assert!(
        matches!(&fixture.changes[..], [CatalogChange::QueueDeleted(def)] if def.settings.kind == QueueKind::Holding)
    );
}

#[test]
fn releasing_an_owner_deletes_its_queues_and_no_others() {
    let mut fixture = Fixture::new();
    fixture.apply_all([1, 2, 3].map(|serial| {
        queue_with(
            &format!("q{serial}"),
            true,
            Some(connection(serial)),
            NO_ARGUMENTS,
        )
    }));
    fixture.apply_all([Command::DeclareReplyQueue {
        vhost: "/".into(),
        name: "reply".into(),
        owner: connection(2),
    }]);
    fixture.refuses(queue("q2", NO_ARGUMENTS), 405);
    fixture.refuses(bind("amq.direct", "reply", ""), 404);
    assert_eq!(
        (
            fixture.vhost().queues().len(),
            fixture.vhost().queue("q2").unwrap().queue.log
        ),
        (3, LogId(1))
    );
    fixture.apply_all([Command::ReleaseOwner(connection(2))]);
    assert_eq!(fixture.changes.len(), 2);
    assert!(
        fixture
            .vhost()
            .queues()
            .map(|def| &*def.name)
            .eq(["q1", "q3"])
    );
}

#[test]
fn a_late_delete_spares_the_next_queue_of_that_name() {
    let mut fixture = Fixture::new();
    fixture.apply_all([queue("q", NO_ARGUMENTS), bind("amq.fanout", "q", "")]);
    let late = Command::DeleteQueue {
        vhost: "/".into(),
        name: "q".into(),
        id: fixture.vhost().queue("q").unwrap().queue.id,
    };
    fixture.apply_all([late.clone(), queue("q", NO_ARGUMENTS)]);
    assert_eq!(fixture.apply(late), Ok(Outcome::Absent));
    assert!(fixture.route("amq.fanout", "", NO_ARGUMENTS).is_empty());
}

#[test]
fn a_queue_goes_to_the_log_with_the_fewest() {
    let mut fixture = Fixture::new();
    fixture.apply_all(["a", "b", "c", "d"].map(|name| queue(name, NO_ARGUMENTS)));
    fixture.delete_queue("b");
    let mut fixture = fixture.restarted();
    fixture.apply_all([queue("e", NO_ARGUMENTS)]);
    assert!(
        fixture
            .vhost()
            .queues()
            .map(|def| def.queue.log.0)
            .eq([0, 0, 1, 1])
    );
}

#[test]
fn the_order_and_width_of_arguments_do_not_make_another_binding() {
    let mut fixture = Fixture::new();
    let with = |arguments| Binding {
        arguments,
        ..binding("amq.headers", "q", "")
    };
    fixture.apply_all([
        queue("q", NO_ARGUMENTS),
        Command::Bind(with(Table::from([("a", Value::U8(1)), ("b", Value::Void)]))),
    ]);
    let same = with(Table::from([("b", Value::Void), ("a", Value::I64(1))]));
    assert_eq!(
        fixture.vhost().is_noop(&Command::Bind(same.clone())),
        Ok(true)
    );
    assert_eq!(fixture.apply(Command::Unbind(same)), Ok(Outcome::Deleted));
}

#[test]
fn an_import_is_all_or_nothing_and_names_the_entry_at_fault() {
    let mut fixture = Fixture::new();
    let entry = |label: &str, command| ImportEntry {
        label: label.into(),
        command,
    };
    let mut entries = vec![
        entry("first", vhost("/")),
        entry("second", queue("q", NO_ARGUMENTS)),
    ];
    assert_eq!(
        fixture.catalog.preview(&entries),
        Ok(vec![Outcome::Unchanged, Outcome::Created])
    );
    entries.push(entry("third", bind("absent", "q", "")));
    assert_eq!(
        fixture.refuses(Command::Import(entries), 404),
        "third: no exchange 'absent' in vhost '/'"
    );
    assert!(fixture.vhost().queue("q").is_none() && fixture.changes.is_empty());
}

#[test]
fn snapshot_from_before_a_large_deletion_is_known_to_be_costly_to_free() {
    let mut full = Fixture::new();
    full.apply_all([
        exchange("x", "direct", NO_ARGUMENTS),
        queue("q", NO_ARGUMENTS),
    ]);
    full.apply_all((0..1100).map(|key| bind("x", "q", &key.to_string())));
    let is_costly = |command: Command| {
        let mut latest = full.catalog.clone();
        let effects = &mut CatalogEffects::default();
        assert_eq!(latest.apply(&command, effects), Ok(Outcome::Deleted));
        handle::is_costly_to_free(&full.catalog, &latest)
    };
    assert!(!is_costly(Command::Unbind(binding("x", "q", "0"))));
    assert!(is_costly(full.vhost().queue("q").unwrap().delete_command()));
    assert!(is_costly(Command::DeleteVhost { name: "/".into() }));
    assert!(is_costly(Command::DeleteExchange {
        vhost: "/".into(),
        name: "x".into(),
        if_unused: false,
    }));
}
