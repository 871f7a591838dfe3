"""A queue or an exchange drops a message whose key it has, through crashes and failovers."""

import pytest

from harness.api import fetch
from keyed import DEDUPLICATED, REMEMBERING, each_type, pay, texts, work_off
from support import QUORUM, dead_letter_to
from traffic import KIB, Stopwatch, store
from wire import ChannelClosed, eventually
from workload import leader

EXCHANGE = "x-message-deduplication"


def described(broker, queue="q"):
    return broker.api.get(f"queues/%2F/{queue}")


def findings(broker):
    return [(finding["kind"], finding["name"]) for finding in broker.api.get("findings")]


def fill(channel, count, size_bytes=KIB):
    """Publishes so many that their keys take a while to read."""
    assert all(pay(channel, "q", *(f"k{number}".ljust(size_bytes, "'") for number in range(count))))


@each_type
def test_key_counts_while_its_message_is_ready_delayed_or_unacked(broker, ch, kind):
    ch.declare_queue("q", kind | DEDUPLICATED | {"x-delayed-retry-type": "all", "x-delayed-retry-min": 60_000})
    pay(ch, "q", "acked", "delayed", "unacked", "ready", "ready'")
    ch.ack(ch.get("q").tag)
    ch.nack(ch.get("q").tag)
    ch.get("q")
    assert all(pay(ch, "q", "acked'", "delayed'", "unacked'", "ready''"))
    assert work_off(ch, "q") == ["ready", "acked'"]
    assert broker.ctl("list_queues", "duplicates_dropped").stdout.split()[-1] == "4"
    metrics = fetch("GET", broker.prometheus_url + "/metrics/per-object").text
    assert 'lepus_queue_duplicates_dropped_total{vhost="/",queue="q"} 4' in metrics


def test_window_counts_from_the_enqueue_and_a_duplicate_does_not_prolong_it(broker, ch):
    ch.declare_queue("q", DEDUPLICATED | {"x-cache-ttl": 3000})
    pay(ch, "q", "a")
    clock = Stopwatch()
    assert work_off(ch, "q") == ["a"]
    clock.sleep_until(1000)
    pay(ch, "q", "a'")
    clock.sleep_until(3100)
    pay(ch, "q", "a''")
    assert work_off(ch, "q") == ["a''"]


def test_only_equal_keys_are_duplicates(ch):
    ch.declare_queue("q", DEDUPLICATED | {"x-deduplication-header": "id"})
    long = "x" * 50_000
    keys = ["1", 1, "01", True, [1], {"a": 1}, b"\xff", b"\xfe", long + "a", long + "b", 1 << 40]
    for key in keys * 2:
        store(ch, "q", [repr(key)], headers={"id": key})
    for headers in (None, {"id": None}, {"id": ""}, {"x-deduplication-header": "a"}):
        store(ch, "q", ["free"] * 2, headers=headers)
    assert work_off(ch, "q") == [repr(key) for key in keys] + ["free"] * 8


@pytest.mark.parametrize("name", ["message_id", "correlation_id"])
def test_key_may_be_a_property(ch, name):
    ch.declare_queue("q", DEDUPLICATED | {"x-deduplication-property": name})
    for body, key in (("a", "1"), ("b", "1"), ("c", "2")):
        store(ch, "q", [body], **{name: key})
    assert work_off(ch, "q") == ["a", "c"]


@each_type
@pytest.mark.parametrize("overflow", ["reject-publish", "reject-publish-dlx"])
def test_refused_message_leaves_no_key(broker, ch, kind, overflow, reboot):
    ch.declare_queue("q", kind | REMEMBERING | {"x-max-length": 1, "x-overflow": overflow} | dead_letter_to("dead"))
    ch.declare_queue("dead")
    assert pay(ch, "q", "a", "b", "a'") == [True, False, True]
    ch.await_ready("dead", int(overflow.endswith("dlx")))
    ch.purge("q")
    ch = reboot(broker).channel().confirm_select()
    assert pay(ch, "q", "b'") == [True]
    assert work_off(ch, "q") == ["b'"]


@each_type
def test_keys_outlive_the_broker(broker, ch, kind, reboot):
    ch.declare_queue("q", kind | REMEMBERING)
    pay(ch, "q", "acked", "rejected", "unacked", "ready")
    ch.ack(ch.get("q").tag)
    ch.reject(ch.get("q").tag, requeue=False)
    ch.get("q")
    ch = reboot(broker).channel().confirm_select()
    assert all(pay(ch, "q", "acked'", "rejected'", "unacked'", "ready'", "new"))
    assert [body for body in work_off(ch, "q") if body not in ("acked", "rejected")] == ["unacked", "ready", "new"]


def test_key_of_a_transient_message_goes_with_it_unless_a_persistent_duplicate_came(broker, ch):
    ch.declare_queue("q", REMEMBERING)
    pay(ch, "q", "lost", "kept", delivery_mode=1)
    assert pay(ch, "q", "kept'") == [True]
    ch = broker.crash().channel().confirm_select()
    pay(ch, "q", "lost'", "kept''")
    assert work_off(ch, "q") == ["kept", "lost'"]


def test_duplicate_is_not_confirmed_and_original_not_delivered_before_the_sync(disk, new_broker):
    if not disk.can_hang:
        pytest.skip("the disk cannot be made to hang")
    broker = disk.host(new_broker()).start()
    ch, other = (broker.channel().confirm_select() for _ in range(2))
    ch.declare_queue("q", REMEMBERING)
    other.consume("q")
    with disk.hung():
        for channel in (ch, other):
            channel.put("q", ["a"], delivery_mode=2, headers={"x-deduplication-header": "a"})
        other.assert_quiet()
        assert not other.confirms
    assert (ch.outcomes(), other.outcomes(), texts(other.exactly(1))) == ([True], [True], ["a"])


@each_type
def test_message_that_comes_back_is_not_its_own_duplicate(broker, ch, kind):
    ch.declare_queue("q", kind | REMEMBERING | dead_letter_to("retry"))
    ch.declare_queue("retry", REMEMBERING | dead_letter_to("q") | {"x-message-ttl": 20})
    ch.declare_queue("aside")
    pay(ch, "q", "a")
    for _ in range(2):
        ch.reject(ch.await_get("q").tag, requeue=False)
    ch.await_ready("q", 1)
    for source, target in (("q", "aside"), ("aside", "q")):
        assert broker.api.post(f"queues/%2F/{source}/move", {"to": target, "count": 1}) == {"moved": 1}
    pay(ch, "q", "a'")
    assert work_off(ch, "q") == ["a"]


def test_copy_that_a_consumer_sent_to_a_retry_queue_comes_back_and_a_replay_too(broker, ch):
    ch.declare_queue("q", REMEMBERING | dead_letter_to("parked"))
    ch.declare_queue("retry", dead_letter_to("q") | {"x-message-ttl": 0})
    ch.declare_queue("parked")
    pay(ch, "q", "a")
    original = ch.get("q")
    pay(ch, "retry", "a'")
    copy = ch.await_get("q")
    ch.ack(original.tag)
    ch.reject(copy.tag, requeue=False)
    ch.await_ready("parked", 1)
    assert broker.ctl("replay", "parked").returncode == 0
    assert work_off(ch, "q") == ["a'"]


def test_dead_letter_that_a_shovel_brings_back_is_not_its_own_duplicate(broker, ch):
    ch.declare_queue("q", REMEMBERING | dead_letter_to("parked"))
    ch.declare_queue("parked")
    pay(ch, "q", "a")
    ch.reject(ch.get("q").tag, requeue=False)
    value = {"src-uri": "amqp://", "dest-uri": "amqp://", "src-queue": "parked", "dest-queue": "q"}
    broker.api.put("parameters/shovel/%2F/back", {"value": value})
    assert ch.await_get("q").text == "a"


def test_expired_message_that_waits_for_its_target_has_no_keys(broker, ch):
    ch.declare_queue("q", dead_letter_to("missing") | {"x-dead-letter-strategy": "at-least-once"})
    pay(ch, "q", "a1", expiration="0")
    pay(ch, "q", "a2")
    definition = {"message-deduplication": True, "order-by-header": "account"}
    broker.api.put("policies/%2F/keys", {"pattern": "^q$", "definition": definition})
    pay(ch, "q", "a1'")
    assert work_off(ch, "q") == ["a2", "a1'"]


@each_type
def test_policy_covers_the_backlog_and_drops_none_of_it(broker, ch, kind):
    ch.declare_queue("q", kind)
    pay(ch, "q", "a", "a'", "b")
    policy = {"pattern": "^q$", "definition": {"message-deduplication": True, "cache-ttl": 600_000}}
    broker.api.put("policies/%2F/once", policy)
    pay(ch, "q", "a''", "b'", "c")
    assert work_off(ch, "q") == ["a", "a'", "b", "c"]
    eventually(lambda: described(broker)["keys_remembered"], 3)
    broker.api.delete("policies/%2F/once")
    pay(ch, "q", "a", "a")
    assert work_off(ch, "q") == ["a", "a"]


def test_publishes_wait_in_order_while_a_deep_queue_reads_its_keys(broker, ch):
    ch.declare_queue("q", DEDUPLICATED)
    ch.declare_queue("plain")
    for queue in ("q", "plain"):
        ch.bind(queue, "amq.fanout")
    fill(ch, 40_000)
    ch = broker.crash().channel().confirm_select()
    for body in ("k39999", "new", "k0", "new"):
        ch.publish("amq.fanout", "", body, delivery_mode=2, headers={"x-deduplication-header": body})
    assert ch.ready("q") == 40_001
    assert all(ch.outcomes())
    assert work_off(ch, "plain") == ["k39999", "new", "k0", "new"]


def test_clean_stop_keeps_waiting_publishes_that_nobody_will_send_again(broker, ch):
    ch.declare_queue("q", DEDUPLICATED)
    fill(ch, 40_000)
    without_confirms = broker.crash().channel()
    without_confirms.put("q", ["new"], delivery_mode=2, headers={"x-deduplication-header": "new"})
    broker.channel().confirm_select().put("q", ["k"], delivery_mode=2, headers={"x-deduplication-header": "k39999"})
    without_confirms.sync()
    assert broker.restart().channel().ready("q") == 40_001


def test_queue_that_is_deleted_while_it_reads_keys_answers_its_publishers(broker, ch):
    ch.declare_queue("q", DEDUPLICATED)
    fill(ch, 40_000)
    ch = broker.crash().channel().confirm_select()
    ch.put("q", ["late"], delivery_mode=2)
    broker.channel().delete_queue("q")
    assert ch.outcomes() == [True]


def test_full_cache_forgets_the_oldest_key_and_raises_a_finding(broker, ch):
    ch.declare_queue("q", REMEMBERING | {"x-cache-size": 2})
    pay(ch, "q", "a", "b")
    work_off(ch, "q")
    assert ("deduplication_cache_full", "q") not in findings(broker)
    pay(ch, "q", "c")
    work_off(ch, "q")
    assert ("deduplication_cache_full", "q") in findings(broker)
    pay(ch, "q", "a'", "b'", "c'")
    assert work_off(ch, "q") == ["a'"]


def test_key_records_are_no_messages(broker, ch, reboot):
    ch.declare_queue("q", REMEMBERING)
    pay(ch, "q", "a")
    work_off(ch, "q")
    ch.close()
    ch = reboot(broker).channel()
    work_off(ch, "q")
    assert (ch.purge("q"), described(broker)["messages"]) == (0, 0)
    assert broker.api.get("queues/%2F/q/peek") == broker.api.get("queues/%2F/q/search", text="x-")["messages"] == []


def test_backup_has_the_keys(broker, ch, new_broker):
    ch.declare_queue("q", REMEMBERING)
    pay(ch, "q", "acked", "ready")
    ch.ack(ch.get("q").tag)
    ch.ready("q")
    copy = new_broker()
    done = broker.ctl("backup", copy.data_dir)
    assert "1 message" in done.stdout
    ch = copy.start().channel().confirm_select()
    pay(ch, "q", "acked'", "ready'")
    assert work_off(ch, "q") == ["ready"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"x-message-deduplication": "yes"},
        {"x-cache-ttl": -1},
        {"x-cache-size": "many"},
        {"x-deduplication-header": ""},
        {"x-deduplication-property": "type"},
        {"x-deduplication-header": "a", "x-deduplication-property": "message_id"},
        {"x-order-by-header": "a", "x-order-by-routing-key": True},
    ],
    ids=lambda arguments: list(arguments)[-1],
)
def test_bad_setting_is_refused_by_name(broker, ch, arguments):
    name = list(arguments)[-1]
    with pytest.raises(ChannelClosed, match=f"406.*{name}"):
        ch.declare_queue("q", arguments)
    definition = {key[2:]: value for key, value in arguments.items()}
    answer = broker.api.send("PUT", "policies/%2F/bad", {"pattern": "q", "definition": definition})
    assert answer.status_code == 400
    assert name[2:] in answer.text


def test_declare_may_leave_the_arguments_out_but_not_ask_for_what_the_queue_lacks(ch):
    ch.declare_queue("q", DEDUPLICATED)
    ch.declare_queue("q")
    with pytest.raises(ChannelClosed, match=r"406.*x-cache-ttl"):
        ch.declare_queue("q", REMEMBERING)


def test_keys_hold_through_failovers_and_a_replica_that_catches_up(cluster):
    ch = cluster.nodes[0].channel().confirm_select()
    ch.declare_queue("q", QUORUM | REMEMBERING)
    paid = []
    for round_number in range(3):
        old = cluster.named(leader(cluster.nodes[0], "q"))
        ch = cluster.others(old)[0].channel().confirm_select()
        paid += [f"acked{round_number}", f"ready{round_number}"]
        pay(ch, "q", *paid)
        assert work_off(ch, "q") == paid[-2:]
        pay(ch, "q", f"waiting{round_number}")
        ch.close()
        old.kill()
        ch = cluster.others(old)[1].channel().confirm_select()
        assert all(pay(ch, "q", *(f"{body}'" for body in [*paid, f"waiting{round_number}"])))
        assert work_off(ch, "q") == [f"waiting{round_number}"]
        ch.close()
        old.start()
        cluster.await_running()


def test_keys_hold_through_conversions_and_for_a_client_of_another_node(cluster):
    home, other, _ = cluster.nodes
    home.channel().declare_queue("q", REMEMBERING)
    ch = other.channel().confirm_select()
    pay(ch, "q", "acked", "ready", "ready'")
    ch.ack(ch.get("q").tag)
    for kind in ("quorum", "classic"):
        assert home.ctl("convert_queue", "q", kind).returncode == 0
        assert all(pay(ch, "q", "acked'", "ready'"))
    assert work_off(ch, "q") == ["ready"]


def declare_exchange(channel, **arguments):
    arguments = {f"x-cache-{name}": value for name, value in arguments.items()}
    channel.declare_exchange("once", EXCHANGE, arguments, durable=True)
    for queue in ("q", "r"):
        channel.declare_queue(queue)
        channel.bind(queue, "once", "any key")


def test_exchange_fans_out_each_key_once_and_in_order(broker, ch, reboot):
    declare_exchange(ch, size="10", persistence="disk")
    for body, key in (("a", "a"), ("a'", "a"), ("free", None), ("b", "b"), ("free", None)):
        ch.publish("once", "", body, delivery_mode=2, headers={"x-deduplication-header": key})
    assert all(ch.outcomes())
    assert texts(ch.collect("q", 4)) == texts(ch.collect("r", 4)) == ["a", "free", "b", "free"]
    eventually(lambda: broker.api.get("exchanges/%2F/once")["messages_delayed"], 0)
    assert broker.api.get("exchanges/%2F/once")["duplicates_dropped"] == 1
    ch = reboot(broker).channel().confirm_select()
    pay(ch, "", "a''", "c", exchange="once")
    seen = []
    while "c" not in seen:
        seen.append(ch.await_get("q").text)
    assert "a''" not in seen


def test_message_may_set_its_own_window_in_an_exchange(ch):
    declare_exchange(ch, size=10, ttl=600_000)
    for _ in range(2):
        ch.publish("once", "", "brief", headers={"x-deduplication-header": "brief", "x-cache-ttl": 50})
        pay(ch, "", "long", exchange="once")
        Stopwatch().sleep_until(100)
    assert texts(ch.collect("q", 3)) == ["brief", "long", "brief"]


def test_exchange_keeps_no_key_of_an_unroutable_message_and_ends_cycles(ch):
    for name in ("once", "again"):
        ch.declare_exchange(name, EXCHANGE, {"x-cache-size": 10})
    pay(ch, "", "a", exchange="once")
    ch.declare_queue("q")
    ch.bind("q", "again")
    ch.bind_exchange("again", "once")
    ch.bind_exchange("once", "again")
    pay(ch, "", "a'", exchange="once")
    ch.publish("once", "", "free")
    assert texts(ch.collect("q", 2)) == ["a'", "free"]
    ch.assert_quiet()
    assert ch.ready("q") == 0


def test_exchange_is_one_for_the_whole_cluster(cluster):
    declare_exchange(cluster.nodes[0].channel(), size=10)
    for number, node in enumerate(cluster.nodes):
        ch = node.channel().confirm_select()
        assert all(pay(ch, "", "a", f"own{number}", exchange="once"))
    assert texts(ch.collect("q", 4)) == ["a", "own0", "own1", "own2"]


def test_exchange_outlives_the_node_that_declared_it(cluster):
    first, second, _ = cluster.nodes
    declare_exchange(second.channel(), size=10)
    ch = first.channel().confirm_select()
    ch.declare_exchange("mine", EXCHANGE, {"x-deduplication-header": "account"}, durable=True)
    ch.bind("q", "mine")
    pay(ch, "", "a1", exchange="mine")
    first.kill()
    ch = second.channel().confirm_select()
    assert all(pay(ch, "", "a2", "b1", exchange="mine"))
    seen = []
    while "b1" not in seen:
        seen.append(ch.await_get("q").text)
    assert set(seen) == {"a1", "b1"}


def test_keys_whose_windows_have_ended_push_no_other_out_of_an_exchange(ch):
    declare_exchange(ch, size=3)
    pay(ch, "", "long", exchange="once")
    for number in range(5):
        ch.publish("once", "", "brief", headers={"x-deduplication-header": number, "x-cache-ttl": 20})
        ch.await_ready("q", number + 2)
        Stopwatch().sleep_until(30)
    pay(ch, "", "long'", "last", exchange="once")
    assert texts(ch.collect("q", 7))[-1] == "last"
