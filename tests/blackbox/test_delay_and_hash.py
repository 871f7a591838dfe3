"""The two exchange types that are plugins in RabbitMQ: x-delayed-message and x-consistent-hash."""

import pytest
from pika.spec import Basic

from support import letters, numbers
from traffic import PERSISTENT, Stopwatch, declare_spread, read_all
from wire import Closed, eventually

AN_HOUR = 3_600_000


def declare_delayed(channel, kind="direct", key="key"):
    channel.declare_exchange("later", "x-delayed-message", {"x-delayed-type": kind}, durable=True)
    channel.declare_queue("q")
    channel.bind("q", "later", key)


def delay(channel, body, ms, key="key", delivery_mode=PERSISTENT):
    channel.publish("later", key, body, headers={"x-delay": ms}, delivery_mode=delivery_mode)
    assert all(channel.outcomes())


def test_delayed_message_is_confirmed_at_once_and_routed_when_due(ch):
    declare_delayed(ch, "topic", "order.*")
    ch.consume("q")
    delay(ch, "a", AN_HOUR, "order.new")
    watch = Stopwatch()
    delay(ch, "b", 200, "unbound")
    delay(ch, "c", 300, "order.new")
    (message,) = ch.exactly(1)
    assert watch.ms >= 300
    assert (message.text, message.method.exchange, message.method.routing_key) == ("c", "later", "order.new")
    assert message.headers == {"x-delay": -300}


def test_message_without_a_positive_delay_is_routed_at_once(ch):
    declare_delayed(ch)
    ch.publish("later", "key", "a")
    for body, ms in {"b": 0, "c": -5, "d": "soon"}.items():
        delay(ch, body, ms)
    assert letters(ch.drain("q")) == "abcd"


def test_messages_with_one_delay_keep_their_order(ch):
    declare_delayed(ch)
    for number in range(500):
        ch.publish("later", "key", number, headers={"x-delay": 100})
    ch.await_ready("q", 500)
    assert numbers(read_all(ch, "q")) == list(range(500))


def test_released_message_starts_its_own_time_to_live(ch):
    declare_delayed(ch)
    ch.consume("q")
    ch.publish("later", "key", "a", headers={"x-delay": 200}, expiration="0")
    message = ch.delivery()
    assert (message.text, message.props.expiration) == ("a", "0")


def test_waiting_messages_are_counted_and_go_with_their_exchange(broker, ch):
    declare_delayed(ch)
    for body in "abc":
        delay(ch, body, AN_HOUR)
    eventually(lambda: broker.api.get("exchanges/%2F/later")["messages_delayed"], 3)
    assert [queue["name"] for queue in broker.api.get("queues")] == ["q"]
    ch.delete_exchange("later")
    declare_delayed(ch)
    assert broker.crash().api.get("exchanges/%2F/later")["messages_delayed"] == 0


def test_delay_holds_across_a_restart(broker, ch, reboot):
    declare_delayed(ch)
    delay(ch, "a", AN_HOUR)
    watch = Stopwatch()
    delay(ch, "b", 2000)
    ch = reboot(broker).channel()
    ch.consume("q")
    assert ch.delivery().text == "b"
    assert watch.ms >= 2000
    assert "a" not in letters(ch.pending(Basic.Deliver))


def test_what_fell_due_while_the_broker_was_down_is_released(broker, ch):
    declare_delayed(ch)
    delay(ch, "a", 1000)
    watch = Stopwatch()
    broker.kill()
    watch.sleep_until(1100)
    assert broker.start().channel().await_get("q").text == "a"


@pytest.mark.parametrize(
    "arguments", [{}, {"x-delayed-type": "absent"}, {"x-delayed-type": "x-delayed-message"}], ids=str
)
def test_delayed_exchange_needs_a_type_to_route_by(ch, arguments):
    with pytest.raises(Closed, match="406 .*x-delayed-type"):
        ch.declare_exchange("later", "x-delayed-message", arguments)


def declare_hashed(channel, weights, arguments=None):
    channel.declare_exchange("hash", "x-consistent-hash", arguments, durable=True)
    queues = declare_spread(channel, len(weights))
    for queue, weight in zip(queues, weights, strict=True):
        channel.bind(queue, "hash", str(weight))
    return queues


def placement(channel, queues, keys=600):
    """The queue that each routing key leads to."""
    for key in range(keys):
        channel.publish("hash", f"key-{key}", key)
    found = [(key, queue) for queue in queues for key in numbers(read_all(channel, queue))]
    assert sorted(key for key, _ in found) == list(range(keys))
    return dict(found)


def test_hash_shares_keys_out_by_weight(ch):
    light, heavy = declare_hashed(ch, [10, 30])
    share = list(placement(ch, [light, heavy]).values()).count(light) / 600
    assert 0.15 < share < 0.35


def test_new_queue_takes_keys_but_moves_no_others(ch):
    queues = declare_hashed(ch, [1, 1, 1])
    before = placement(ch, queues)
    ch.declare_queue("new")
    ch.bind("new", "hash", "1")
    after = placement(ch, [*queues, "new"])
    assert {after[key] for key in before if after[key] != before[key]} == {"new"}
    ch.delete_queue("new")
    assert placement(ch, queues) == before


def test_keys_keep_their_queues_across_a_restart(broker, ch, reboot):
    queues = declare_hashed(ch, [2, 1, 3, 1])
    ch.unbind(queues[0], "hash", "2")
    ch.bind(queues[0], "hash", "2")
    before = placement(ch, queues)
    assert placement(reboot(broker).channel(), queues) == before


@pytest.mark.parametrize(
    ("arguments", "properties"),
    [
        ({"hash-header": "customer"}, lambda key: {"headers": {"customer": f"c{key}"}}),
        ({"hash-property": "message_id"}, lambda key: {"message_id": f"m{key}"}),
        ({"hash-property": "correlation_id"}, lambda key: {"correlation_id": f"c{key}"}),
        ({"hash-property": "timestamp"}, lambda key: {"timestamp": 1_700_000_000 + key}),
    ],
    ids=["header", "message_id", "correlation_id", "timestamp"],
)
def test_hash_may_use_a_header_or_a_property(ch, arguments, properties):
    queues = declare_hashed(ch, [1, 1], arguments)
    for number in range(120):
        ch.publish("hash", f"ignored-{number}", number % 40, **properties(number % 40))
    first, second = (set(numbers(read_all(ch, queue))) for queue in queues)
    assert first and second and first ^ second == set(range(40))


@pytest.mark.parametrize("weight", ["heavy", "", "0", "-1"])
def test_weight_must_be_a_positive_number(ch, weight):
    (queue,) = declare_hashed(ch, [1])
    with pytest.raises(Closed, match="406"):
        ch.bind(queue, "hash", weight)


@pytest.mark.parametrize(
    "arguments", [{"hash-property": "colour"}, {"hash-header": "h", "hash-property": "message_id"}], ids=str
)
def test_hash_source_must_be_one_known_thing(ch, arguments):
    with pytest.raises(Closed, match="406 .*hash-property"):
        ch.declare_exchange("hash", "x-consistent-hash", arguments)
