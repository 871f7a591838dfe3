"""What a restart and a kill -9 keep, and what they must not."""

import pytest
from pika.spec import Basic, Exchange, Queue, Tx

from support import QUORUM, channel_error, letters, numbers
from traffic import KIB, MIB, PERSISTENT, declare_spread, number_of, numbered, read_all, store


def test_durable_topology_still_routes(broker, ch, reboot):
    ch.declare_exchange("spare", "fanout", durable=True)
    ch.declare_exchange("front", "topic", {"alternate-exchange": "spare"}, durable=True)
    ch.declare_exchange("inner", "headers", durable=True, internal=True)
    for queue in ("topic", "headers", "rest"):
        ch.declare_queue(queue)
    ch.bind("topic", "front", "order.*")
    ch.bind_exchange("inner", "front", "bill.#")
    ch.bind("headers", "inner", "", {"x-match": "all", "paid": True})
    ch.bind("rest", "spare")

    ch = reboot(broker).channel()
    ch.publish("front", "order.new", "a")
    ch.publish("front", "bill.due", "b", headers={"paid": True})
    ch.publish("front", "other", "c")
    assert [letters(ch.drain(queue)) for queue in ("topic", "headers", "rest")] == ["a", "b", "c"]
    with channel_error(403, Basic.Publish):
        ch.publish("inner", "")
        ch.await_close()


def test_queue_keeps_its_arguments(broker, ch, reboot):
    ch.declare_queue("q", {"x-max-length": 2})
    ch = reboot(broker).channel()
    ch.declare_queue("q", {"x-max-length": 2})
    ch.put("q", "abc")
    assert letters(ch.drain("q")) == "bc"
    with channel_error(406, Queue.Declare):
        ch.declare_queue("q")


def test_persistent_messages_return_whole_and_in_order(broker, ch, reboot):
    sizes = [8, 100, 4 * KIB - 1, 4 * KIB, 70 * KIB] * 20 + [3 * MIB, 8]
    bodies = [numbered(number, size) for number, size in enumerate(sizes)] + [b""]
    queues = declare_spread(ch, 2)
    for queue in queues:
        store(ch, queue, bodies, headers={"from": queue}, message_id="id", priority=3)

    ch = reboot(broker).channel()
    for queue in queues:
        messages = read_all(ch, queue)
        assert [message.body for message in messages] == bodies
        seen = {(m.method.routing_key, m.headers["from"], m.props.message_id, m.props.priority) for m in messages}
        assert seen == {(queue, queue, "id", 3)}


def test_nothing_transient_returns(broker, ch, reboot):
    ch.declare_exchange("passing", "fanout")
    ch.declare_queue("durable")
    ch.bind("durable", "passing")
    ch.declare_queue("transient", durable=False)
    ch.bind("transient", "amq.fanout")
    ch.declare_queue("exclusive", exclusive=True)
    for queue in ("durable", "transient", "exclusive"):
        ch.put(queue, "a")
        store(ch, queue, "b")
        ch.put(queue, "c", delivery_mode=1)
    assert all(ch.outcomes())

    connection = reboot(broker).connect()
    for queue in ("transient", "exclusive"):
        with channel_error(404, Queue.Declare):
            connection.channel().ready(queue)
    with channel_error(404, Exchange.Declare):
        connection.channel().declare_exchange("passing", passive=True)

    ch = connection.channel()
    ch.declare_exchange("passing", "fanout")
    ch.declare_queue("transient", durable=False)
    ch.publish("passing", "", "unbound")
    ch.publish("amq.fanout", "", "unbound")
    assert letters(ch.drain("durable")) == "b"
    assert ch.drain("transient") == []


def test_every_message_of_a_quorum_queue_is_persistent(broker, ch, reboot):
    ch.declare_queue("q", QUORUM)
    ch.put("q", "abc", delivery_mode=1)
    assert all(ch.outcomes())
    assert letters(read_all(reboot(broker).channel(), "q")) == "abc"


def test_what_was_deleted_stays_deleted(broker, ch, reboot):
    ch.declare_exchange("gone", "fanout", durable=True)
    for queue in ("gone", "reborn", "purged"):
        ch.declare_queue(queue)
        ch.bind(queue, "amq.fanout")
        store(ch, queue, "ab")
    ch.delete_exchange("gone")
    ch.delete_queue("gone")
    ch.delete_queue("reborn")
    ch.declare_queue("reborn")
    ch.unbind("purged", "amq.fanout")
    ch.purge("purged")
    store(ch, "reborn", "c")
    store(ch, "purged", "d")

    ch = reboot(broker).channel()
    ch.publish("amq.fanout", "", "unbound")
    assert (letters(ch.drain("reborn")), letters(ch.drain("purged"))) == ("c", "d")
    with channel_error(404, Queue.Declare):
        ch.ready("gone")
    with channel_error(404, Exchange.Declare):
        ch.connection.channel().declare_exchange("gone", passive=True)


def test_settled_messages_stay_gone_after_a_clean_stop(broker, ch):
    ch.declare_queue("q")
    store(ch, "q", "abcdefg")
    a, _, c, _ = (ch.get("q") for _ in range(4))
    ch.ack(a.tag)
    ch.reject(c.tag, requeue=False)
    assert ch.get("q", no_ack=True).text == "e"
    assert letters(read_all(broker.restart().channel(), "q")) == "bdfg"
    assert broker.restart().channel().ready("q") == 0


def test_unacked_message_returns_to_its_place_and_is_flagged(broker, ch, reboot):
    ch.declare_queue("q")
    store(ch, "q", "abc")
    assert ch.get("q").text == "a"
    messages = read_all(reboot(broker).channel(), "q")
    assert letters(messages) == "abc"
    assert messages[0].redelivered


def test_message_never_delivered_is_not_flagged_after_a_clean_stop(broker, ch):
    ch.declare_queue("q")
    store(ch, "q", "ab")
    assert [message.redelivered for message in read_all(broker.restart().channel(), "q")] == [False, False]


def test_each_copy_of_a_fanned_out_message_lives_by_itself(broker, ch):
    queues = declare_spread(ch, 4)
    for queue in queues:
        ch.bind(queue, "amq.fanout")
    for body in "abcd":
        ch.publish("amq.fanout", "", body, delivery_mode=PERSISTENT)
    assert all(ch.outcomes())
    for taken, queue in enumerate(queues):
        for _ in range(taken):
            ch.get(queue, no_ack=True)

    ch = broker.restart().channel()
    ch.delete_queue(queues[0])
    ch = broker.crash().channel()
    assert [letters(read_all(ch, queue)) for queue in queues[1:]] == ["bcd", "cd", "d"]


def test_commit_ok_means_that_publishes_and_acks_are_on_disk(broker, ch):
    source, *targets = declare_spread(ch, 3)
    store(ch, source, "ab")
    tx = broker.channel()
    tx.call(Tx.Select())
    tx.ack(tx.get(source).tag)
    for target in targets:
        tx.put(target, "c", delivery_mode=PERSISTENT)
    tx.call(Tx.Commit())
    tx.ack(tx.get(source).tag)
    tx.put(targets[0], "d", delivery_mode=PERSISTENT)

    ch = broker.crash().channel()
    assert [letters(read_all(ch, queue)) for queue in (source, *targets)] == ["b", "c", "c"]


@pytest.mark.parametrize("shard_counts", [(4, 1, 3), (1, 4, 2)], ids=str)
def test_directory_opens_whole_with_another_shard_count(new_broker, reboot, shard_counts):
    broker = new_broker(shards=shard_counts[0]).start()
    expected = {}
    for life, shards in enumerate([*shard_counts[1:], shard_counts[0]]):
        ch = broker.channel().confirm_select()
        for queue in declare_spread(ch, 4 * (life + 1)):
            batch = range(10 * life, 10 * life + 10)
            store(ch, queue, batch)
            expected.setdefault(queue, []).extend(batch)
        broker.shards = shards
        reboot(broker)
    ch = broker.channel()
    assert {queue: numbers(read_all(ch, queue)) for queue in expected} == expected


def test_confirmed_messages_and_declares_outlive_a_power_cut(disk, new_broker):
    broker = disk.host(new_broker(shards=1)).start()
    for life in range(2):
        ch = broker.channel().confirm_select()
        ch.declare_queue(f"q{life}")
        store(ch, f"q{life}", [numbered(number, 20 * KIB) for number in range(200)])
        broker.kill()
        disk.power_cycle()
        broker.start()
    ch = broker.channel()
    for queue in ("q0", "q1"):
        assert [number_of(message) for message in read_all(ch, queue)] == list(range(200))
