use super::*;

#[test]
fn cycles_and_alternates_deliver_one_copy() {
    let mut rig = Rig::new();
    rig.all([
        exchange("x1", "topic", table! {"alternate-exchange": "x3"}),
        exchange("x2", "fanout", NONE),
    ]);
    rig.all([
        exchange("x3", "direct", table! {"alternate-exchange": "x1"}),
        queue("q", NONE),
        queue("spare", NONE),
    ]);
    rig.all([
        bind("x1", "x2", "a.*"),
        bind("x2", "x1", ""),
        bind("x2", "q", ""),
        bind("x1", "q", "*.b"),
    ]);
    rig.all([bind("x3", "spare", "lost")]);
    assert_eq!(rig.route("x1", "a.b", NONE), ["q"]);
    assert_eq!(rig.route("x1", "lost", NONE), ["spare"]);
    assert_eq!(rig.route("", "q", NONE), ["q"]);
    assert!(rig.route("x1", "nowhere", NONE).is_empty());
}

#[test]
fn an_explanation_gives_the_path_and_the_bindings_that_did_not_match() {
    let mut rig = Rig::new();
    rig.all([
        exchange("x1", "direct", table! {"alternate-exchange": "x2"}),
        exchange("x2", "topic", NONE),
    ]);
    rig.all([
        queue("q", NONE),
        bind("x1", "q", "other"),
        bind("x2", "q", "a.#"),
        bind("x2", "q", "b.#"),
    ]);
    let explained = rig.vhost().explain(
        rig.vhost().exchange("x1").unwrap(),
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
    let mut rig = Rig::new();
    let name = |link: usize| format!("x{link}");
    rig.all((0..=2000).map(|link| exchange_with(&name(link), "fanout", false, true, NONE)));
    rig.all((0..2000).map(|link| bind(&name(link), &name(link + 1), "")));
    rig.all([queue("q", NONE), bind("x2000", "q", "")]);
    assert_eq!(rig.route("x0", "", NONE), ["q"]);
    rig.delete_queue("q");
    assert!(
        rig.vhost()
            .exchanges()
            .all(|exchange| exchange.is_predeclared())
    );
}

#[test]
fn a_delayed_exchange_holds_only_messages_with_a_positive_delay() {
    let mut rig = Rig::new();
    assert!(
        rig.refuses(exchange("x", "x-delayed-message", NONE), 406)
            .contains("x-delayed-type")
    );
    rig.all([
        exchange(
            "x",
            "x-delayed-message",
            table! {"x-delayed-type": "direct"},
        ),
        queue("q", NONE),
        bind("x", "q", "k"),
    ]);
    for (delay, queue) in [
        (Value::I16(5), "x"),
        (Value::from("5"), "x"),
        (Value::I64(-5), "q"),
        (Value::from("soon"), "q"),
    ] {
        assert_eq!(
            rig.route("x", "k", Table::from([("x-delay", delay)])),
            [queue]
        );
    }
    assert!(rig.vhost().queue("x").is_none());
    rig.all([Command::DeleteExchange {
        vhost: "/".into(),
        name: "x".into(),
        if_unused: false,
    }]);
    assert!(
        matches!(&rig.changes[..], [Change::QueueDeleted(def)] if def.settings.kind == QueueKind::Delay)
    );
}

#[test]
fn releasing_an_owner_deletes_its_queues_and_no_others() {
    let mut rig = Rig::new();
    rig.all(
        [1, 2, 3]
            .map(|serial| queue_with(&format!("q{serial}"), true, Some(connection(serial)), NONE)),
    );
    rig.all([Command::DeclareReplyQueue {
        vhost: "/".into(),
        name: "reply".into(),
        owner: connection(2),
    }]);
    rig.refuses(queue("q2", NONE), 405);
    rig.refuses(bind("amq.direct", "reply", ""), 404);
    assert_eq!(
        (
            rig.vhost().queues().len(),
            rig.vhost().queue("q2").unwrap().queue.log
        ),
        (3, LogId(1))
    );
    rig.all([Command::ReleaseOwner(connection(2))]);
    assert_eq!(rig.changes.len(), 2);
    assert!(rig.vhost().queues().map(|def| &*def.name).eq(["q1", "q3"]));
}

#[test]
fn a_late_delete_spares_the_next_queue_of_that_name() {
    let mut rig = Rig::new();
    rig.all([queue("q", NONE), bind("amq.fanout", "q", "")]);
    let late = Command::DeleteQueue {
        vhost: "/".into(),
        name: "q".into(),
        id: rig.vhost().queue("q").unwrap().queue.id,
    };
    rig.all([late.clone(), queue("q", NONE)]);
    assert_eq!(rig.apply(late), Ok(Outcome::Absent));
    assert!(rig.route("amq.fanout", "", NONE).is_empty());
}

#[test]
fn a_queue_goes_to_the_log_with_the_fewest() {
    let mut rig = Rig::new();
    rig.all(["a", "b", "c", "d"].map(|name| queue(name, NONE)));
    rig.delete_queue("b");
    let mut rig = rig.restarted();
    rig.all([queue("e", NONE)]);
    assert!(
        rig.vhost()
            .queues()
            .map(|def| def.queue.log.0)
            .eq([0, 0, 1, 1])
    );
}

#[test]
fn the_order_and_width_of_arguments_do_not_make_another_binding() {
    let mut rig = Rig::new();
    let with = |arguments| Binding {
        arguments,
        ..binding("amq.headers", "q", "")
    };
    rig.all([
        queue("q", NONE),
        Command::Bind(with(Table::from([("a", Value::U8(1)), ("b", Value::Void)]))),
    ]);
    let same = with(Table::from([("b", Value::Void), ("a", Value::I64(1))]));
    assert_eq!(rig.vhost().is_noop(&Command::Bind(same.clone())), Ok(true));
    assert_eq!(rig.apply(Command::Unbind(same)), Ok(Outcome::Deleted));
}

#[test]
fn an_import_is_all_or_nothing_and_names_the_entry_at_fault() {
    let mut rig = Rig::new();
    let entry = |label: &str, command| Entry {
        label: label.into(),
        command,
    };
    let mut entries = vec![
        entry("first", vhost("/")),
        entry("second", queue("q", NONE)),
    ];
    assert_eq!(
        rig.catalog.preview(&entries),
        Ok(vec![Outcome::Unchanged, Outcome::Created])
    );
    entries.push(entry("third", bind("absent", "q", "")));
    assert_eq!(
        rig.refuses(Command::Import(entries), 404),
        "third: no exchange 'absent' in vhost '/'"
    );
    assert!(rig.vhost().queue("q").is_none() && rig.changes.is_empty());
}
