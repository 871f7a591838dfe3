"""The messages of one key go out one at a time and in order, while other keys pass them."""

import pytest
from pika.spec import Basic
from playwright.sync_api import expect

from keyed import ORDERED, REMEMBERING, each_type, pay, texts, work_off
from support import QUORUM, dead_letter_to
from traffic import store
from wire import ChannelClosed, eventually
from workload import leader


@each_type
def test_next_message_of_a_key_follows_an_ack_or_a_death(broker, ch, kind):
    ch.declare_queue("q", kind | ORDERED | dead_letter_to("dead"))
    pay(ch, "q", "a1", "a2", "b1", "a3", "b2")
    store(ch, "q", ["free1", "free2"])
    ch.consume("q")
    a1, b1, *free = ch.exactly(4)
    assert texts([a1, b1, *free]) == ["a1", "b1", "free1", "free2"]
    assert (ch.ready("q"), broker.api.get("queues/%2F/q")["messages_held_back"]) == (3, 3)
    ch.ack(a1.tag)
    assert texts(ch.exactly(1)) == ["a2"]
    ch.reject(b1.tag, requeue=False)
    assert texts(ch.exactly(1)) == ["b2"]


@each_type
def test_key_waits_through_a_retry_delay_and_a_lost_consumer(broker, ch, kind):
    ch.declare_queue("q", kind | ORDERED | {"x-delayed-retry-type": "returned", "x-delayed-retry-min": 200})
    pay(ch, "q", "a1", "a2", "b1")
    lost = broker.channel()
    lost.nack(lost.get("q").tag)
    taken = [lost.await_get("q"), lost.await_get("q")]
    assert sorted(texts(taken)) == ["a1", "b1"]
    ch.consume("q")
    ch.assert_quiet()
    lost.connection.drop()
    assert texts(ch.exactly(2)) == ["a1", "b1"]


def test_routing_key_may_be_the_key(ch):
    ch.declare_queue("q", {"x-order-by-routing-key": True})
    ch.bind("q", "amq.fanout")
    for key in "aab":
        ch.publish("amq.fanout", key, key)
    ch.consume("q")
    assert texts(ch.exactly(2)) == ["a", "b"]


def test_priority_chooses_among_keys_and_never_within_one(ch):
    ch.declare_queue("q", ORDERED | {"x-max-priority": 9})
    for body, priority in (("a1", 1), ("a2", 9), ("b1", 5), ("c1", 3), ("d1", 0)):
        pay(ch, "q", body, priority=priority)
    assert work_off(ch, "q") == ["b1", "c1", "a1", "a2", "d1"]


def test_message_expires_while_it_is_held_back(ch):
    ch.declare_queue("q", ORDERED | dead_letter_to("dead"))
    ch.declare_queue("dead")
    pay(ch, "q", "a1")
    first = ch.get("q")
    pay(ch, "q", "a2", expiration="30")
    pay(ch, "q", "a3")
    assert ch.await_get("dead").text == "a2"
    assert ch.get("q") is None
    ch.ack(first.tag)
    assert work_off(ch, "q") == ["a3"]


@each_type
def test_automatic_acks_are_refused_with_the_reason(broker, ch, kind):
    ch.declare_queue("q", kind | ORDERED)
    pay(ch, "q", "a1")
    for take in ("consume", "get"):
        with pytest.raises(ChannelClosed, match=r"406.*order per key.*automatic acks"):
            getattr(broker.channel(), take)("q", no_ack=True)
    assert ch.ready("q") == 1


def test_policy_orders_the_backlog_and_cancels_consumers_with_automatic_acks(broker, ch):
    ch.declare_queue("q")
    ch.declare_queue("r")
    pay(ch, "q", "a1", "a2", "b1", "b2")
    first = ch.get("q")
    ch.consume("r", no_ack=True)
    broker.api.put("policies/%2F/order", {"pattern": "", "definition": {"order-by-header": "account"}})
    ch.take(Basic.Cancel)
    ch.consume("q")
    assert texts(ch.exactly(1)) == ["b1"]
    ch.ack(first.tag)
    assert texts(ch.exactly(1)) == ["a2"]
    broker.api.delete("policies/%2F/order")
    assert texts(ch.exactly(1)) == ["b2"]


@each_type
@pytest.mark.parametrize("more", [{}, REMEMBERING], ids=["alone", "deduplicated"])
def test_message_never_comes_back_after_the_next_of_its_key(broker, ch, kind, more, reboot):
    ch.declare_queue("q", kind | ORDERED | more)
    pay(ch, "q", "a1", "a2", "a3", "b1")
    ch.consume("q")
    ch.ack(ch.delivery().tag)
    assert texts(ch.deliveries(2)) == ["b1", "a2"]
    ch = reboot(broker).channel()
    ch.consume("q")
    assert texts(ch.exactly(2)) == ["a2", "b1"]


def test_next_message_waits_for_the_sync_of_the_ack_and_other_keys_do_not(disk, new_broker):
    if not disk.can_hang:
        pytest.skip("the disk cannot be made to hang")
    ch = disk.host(new_broker()).start().channel().confirm_select()
    ch.declare_queue("q", ORDERED)
    pay(ch, "q", "a1", "a2", "b1")
    ch.qos(1)
    ch.consume("q")
    first = ch.delivery()
    with disk.hung():
        ch.ack(first.tag)
        ch.ack((second := ch.delivery()).tag)
        ch.assert_quiet()
    assert texts([second, ch.delivery()]) == ["b1", "a2"]


def test_order_holds_through_a_failover(cluster):
    cluster.nodes[0].channel().declare_queue("q", QUORUM | ORDERED)
    old = cluster.named(leader(cluster.nodes[0], "q"))
    ch = cluster.others(old)[0].channel().confirm_select()
    pay(ch, "q", "a1", "a2", "a3")
    ch.consume("q")
    ch.ack(ch.delivery().tag)
    assert ch.delivery().text == "a2"
    assert cluster.others(old)[1].api.get("queues/%2F/q/keys") == [{"key": "a", "messages_held_back": 1}]
    old.kill()
    [again] = ch.exactly(1)
    assert (again.text, again.redelivered) == ("a2", True)
    ch.ack(again.tag)
    assert ch.delivery().text == "a3"


def test_operator_can_remove_and_move_messages_that_are_held_back(broker, ch):
    ch.declare_queue("q", ORDERED | {"x-max-priority": 9})
    ch.declare_queue("aside")
    pay(ch, "q", "a1", "a2", "a3")
    poison = broker.api.get("queues/%2F/q/peek")[0]["id"]
    pay(ch, "q", "a4", priority=9)
    broker.api.post("queues/%2F/q/remove", {"ids": [poison]})
    assert ch.get("q").text == "a2"
    assert broker.api.post("queues/%2F/q/move", {"to": "aside", "count": 9}) == {"moved": 2}
    assert work_off(ch, "aside") == ["a3", "a4"]


def test_console_names_the_keys_that_hold_back_the_most(broker, ch, console):
    ch.declare_queue("q", ORDERED)
    for key, count in (("<b>small</b>", 3), (77, 40), ("alone", 1)):
        store(ch, "q", ["x"] * count, headers={"account": key})
    expected = [{"key": 77, "messages_held_back": 39}, {"key": "<b>small</b>", "messages_held_back": 2}]
    eventually(lambda: broker.api.get("queues/%2F/q/keys"), expected)
    console.open("queue", vhost="/", name="q")
    expect(console.main.get_by_role("row").filter(has_text="<b>small</b>")).to_contain_text("2")
    expect(console.main).to_contain_text("Keys that hold back the most")
