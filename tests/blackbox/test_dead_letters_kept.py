"""Dead letters and delayed messages wait until they can be delivered, and each that is dropped is counted."""

import pytest

from harness.api import fetch
from harness.patience import wait_for
from support import QUORUM, dead_letter_to, letters, numbers
from traffic import KIB, MIB, PERSISTENT, read_all, store
from wire import ChannelClosed, eventually

AT_LEAST_ONCE = {"x-dead-letter-strategy": "at-least-once"}
HOLDS_ONE = {"x-max-length": 1, "x-overflow": "reject-publish"}
LED_HERE = QUORUM | {"x-queue-leader-locator": "client-local"}
QUICK_SAMPLES = "collect_statistics_interval = 500\n"


def declare_delayed(channel, kind="fanout"):
    channel.declare_exchange("later", "x-delayed-message", {"x-delayed-type": kind}, durable=True)


def delay(channel, bodies, ms, key=""):
    for body in bodies:
        channel.publish("later", key, body, headers={"x-delay": ms}, delivery_mode=PERSISTENT)
    assert all(channel.outcomes())


def metric(node, series):
    """The sum of the series whose lines start so."""
    lines = fetch("GET", f"{node.prometheus_url}/metrics/per-object").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(series))


def dropped(node, reason):
    return metric(node, f'lepus_dead_letters_dropped_total{{reason="{reason}"}}')


def findings(node, kind):
    return [each for each in node.api.get("findings") if each["kind"] == kind]


def kill(cluster, node):
    node.kill()
    cluster.await_running(cluster.others(node))


def test_delayed_messages_wait_for_a_full_queue_and_reach_the_others_once(broker, ch):
    declare_delayed(ch)
    ch.declare_queue("full", HOLDS_ONE)
    ch.declare_queue("roomy")
    for queue in ("full", "roomy"):
        ch.bind(queue, "later")
    delay(ch, "abcde", 50)
    ch.await_ready("roomy", 5)
    eventually(lambda: broker.api.get("exchanges/%2F/later")["messages_delayed"], 4)
    assert sorted(letters(ch.await_get("full", no_ack=True) for _ in range(5))) == list("abcde")
    eventually(lambda: broker.api.get("exchanges/%2F/later")["messages_delayed"], 0)
    assert letters(ch.drain("roomy")) == "abcde"


def test_delayed_messages_for_a_full_queue_hold_up_none_for_another(ch):
    declare_delayed(ch, "direct")
    for queue in ("stuck", "moving"):
        ch.declare_queue(queue, HOLDS_ONE)
        ch.bind(queue, "later", queue)
    delay(ch, range(3000), 1, "stuck")
    delay(ch, "abc", 1, "moving")
    assert sorted(letters(ch.await_get("moving", no_ack=True) for _ in range(3))) == list("abc")


@pytest.mark.parametrize("end", ["delete", "expire", "auto-delete"])
def test_deleted_queue_keeps_its_dead_letters_through_a_restart(new_broker, reboot, end):
    broker = new_broker(QUICK_SAMPLES).start()
    ch = broker.channel().confirm_select()
    ch.declare_queue("dead", HOLDS_ONE)
    store(ch, "dead", "x")
    ch.declare_queue("work", AT_LEAST_ONCE | dead_letter_to("dead"), auto_delete=end == "auto-delete")
    store(ch, "work", "a", expiration="0")
    store(ch, "work", "bz")
    ch.qos(1)
    tag = ch.consume("work")
    ch.reject(ch.delivery().tag, requeue=False)
    ch.delivery()
    ch.cancel(tag)
    if end == "delete":
        ch.delete_queue("work")
    elif end == "expire":
        broker.api.put("policies/%2F/brief", {"pattern": "^work$", "definition": {"expires": 1}})
    eventually(lambda: [queue["name"] for queue in broker.api.get("queues")], ["dead"])
    if end == "expire":
        broker.api.delete("policies/%2F/brief")
    ch.declare_queue("work")

    ch = reboot(broker).channel()
    [finding] = wait_for(lambda: findings(broker, "deleted_queue_draining"), "the finding")
    assert finding["name"] == "work"
    assert sorted(letters(ch.await_get("dead", no_ack=True) for _ in range(3))) == list("abx")
    eventually(lambda: findings(broker, "deleted_queue_draining"), [])
    assert (ch.ready("work"), ch.ready("dead")) == (0, 0)


def test_operator_can_give_up_what_a_deleted_queue_holds(broker, ch):
    ch.declare_queue("work", AT_LEAST_ONCE | dead_letter_to("absent"))
    store(ch, "work", "abc", expiration="0")
    ch.delete_queue("work")
    broker.api.delete("queues/%2F/work/draining")
    eventually(lambda: dropped(broker, "deleted"), 3)
    assert broker.restart().api.send("DELETE", "queues/%2F/work/draining").status_code == 404


def test_message_that_passes_the_default_delivery_limit_is_not_dropped_in_silence(broker, ch):
    ch.declare_queue("work", QUORUM)
    store(ch, "work", "a")
    ch.consume("work")
    for _ in range(21):
        ch.reject(ch.delivery().tag, requeue=True)
    eventually(lambda: dropped(broker, "delivery_limit"), 1)
    [finding] = wait_for(lambda: findings(broker, "dead_letters_dropped"), "the finding")
    assert "delivery limit" in str(finding)


def test_every_drop_is_counted_logged_and_found(broker, ch):
    ch.declare_queue("full", {"x-max-length": 0, "x-overflow": "reject-publish"})
    sources = {
        "missing_exchange": {"x-dead-letter-exchange": "absent"},
        "unroutable": dead_letter_to("absent"),
        "cycle": dead_letter_to("cycle"),
        "refused": dead_letter_to("full"),
    }
    for reason, arguments in sources.items():
        ch.declare_queue(reason, arguments)
        store(ch, reason, "abc", expiration="0")
    declare_delayed(ch)
    delay(ch, "abc", 3_600_000)
    ch.delete_exchange("later")

    for reason in [*sources, "deleted"]:
        eventually(lambda reason=reason: dropped(broker, reason), 3)
    assert {name: broker.api.get(f"queues/%2F/{name}")["dead_letters_dropped"] for name in sources} == dict.fromkeys(
        sources, 3
    )
    assert {finding["name"] for finding in findings(broker, "dead_letters_dropped")} == set(sources)
    assert "3 delayed messages" in findings(broker, "delayed_messages_dropped")[0]["message"]
    broker.stop()
    assert 'dropped 3 delayed message(s) of exchange "later"' in broker.log
    assert all(f'dead letter(s) of queue "{name}"' in broker.log for name in sources)


def test_dead_letters_of_many_queues_share_one_bound_on_memory(new_broker):
    # Freed pages go back to the kernel at once. Otherwise they would add anything from 25 to 90 MiB to the peak.
    broker = new_broker(env={"MIMALLOC_ARENA_PURGE_MULT": "0"}).start()
    ch = broker.channel().confirm_select()
    queue_count, count = 300, 4
    ch.declare_queue("dead")
    sources = [f"q{number}" for number in range(queue_count)]
    queues = [{"name": name, "vhost": "/", "durable": True, "arguments": dead_letter_to("dead")} for name in sources]
    broker.api.post("definitions", {"queues": queues})
    for name in sources:
        ch.bind(name, "amq.fanout")
    for _ in range(count):
        ch.publish("amq.fanout", "", b"x" * 200 * KIB, delivery_mode=PERSISTENT)
    assert all(ch.outcomes())
    before = broker.rss_bytes
    broker.api.put("policies/%2F/ttl", {"pattern": "^q", "definition": {"message-ttl": 0}})
    ch.await_ready("dead", queue_count * count)
    # They come to 234 MiB. The target's log may fill its cache with them.
    assert broker.peak_rss_bytes - before < 80 * MIB


def test_any_number_of_dead_letters_outlast_their_targets_node_and_their_own_queue(new_cluster):
    cluster = new_cluster().start()
    a, b, away = cluster.nodes
    away.channel().declare_queue("dead")
    ch = a.channel().confirm_select()
    ch.declare_queue("classic", dead_letter_to("dead"))
    b.channel().declare_queue("quorum", LED_HERE | dead_letter_to("dead"))
    kill(cluster, away)
    store(ch, "classic", range(11_000), expiration="0")
    store(ch, "quorum", range(11_000, 11_100), expiration="0")
    store(ch, "quorum", [-1, -2])
    ch.reject(ch.await_get("quorum").tag, requeue=False)
    assert (ch.delete_queue("classic"), ch.delete_queue("quorum")) == (0, 1)
    with pytest.raises(ChannelClosed, match="404"):
        ch.ready("quorum")

    # The classic queue's node crashes, and the quorum queue's leader stays away.
    b.kill()
    a.kill()
    a.launch()
    away.start()
    ch = a.await_start().channel()
    ch.await_ready("dead", 11_101)
    assert sorted(numbers(read_all(ch, "dead"))) == [-1, *range(11_100)]
    for queue in ("classic", "quorum"):
        eventually(lambda queue=queue: [it for it in findings(a, "deleted_queue_draining") if it["name"] == queue], [])


def test_dead_letters_are_counted_where_they_arrive(cluster):
    a, b, _ = cluster.nodes
    ch = a.channel().confirm_select()
    for target, arguments in {"classic": {}, "quorum": LED_HERE}.items():
        b.channel().declare_queue(target, arguments)
        ch.declare_queue(f"to-{target}", dead_letter_to(target))
        store(ch, f"to-{target}", "abc", expiration="0")
        ch.await_ready(target, 3)
    eventually(lambda: metric(b, "lepus_queue_dead_letters_received_total"), 6)


def test_delayed_exchange_outlives_the_node_that_declared_it(cluster):
    a, b, c = cluster.nodes
    declare_delayed(a.channel())
    ch = b.channel().confirm_select()
    ch.declare_queue("q")
    ch.bind("q", "later")
    delay(ch, "abc", 2000)
    kill(cluster, a)
    delay(ch, "d", 2000)
    assert letters(ch.collect("q", 4)) == "abcd"
    assert c.api.send("GET", "health/checks/node-is-quorum-critical").status_code == 503


def test_delayed_exchange_follows_shrink_and_grow(cluster):
    a, b, _ = cluster.nodes
    ch = b.channel().confirm_select()
    declare_delayed(ch)
    delay(ch, "a", 3_600_000)
    replicas = f"queues/quorum/replicas/on/{b.name}"
    assert [(it["name"], it["size"], it["result"]) for it in a.api.delete(f"{replicas}/shrink")] == [("later", 2, "ok")]
    grown = a.api.post(f"{replicas}/grow", {"strategy": "all"})
    assert [(it["name"], it["size"], it["result"]) for it in grown] == [("later", 3, "ok")]
    delay(ch, "b", 3_600_000)
    eventually(lambda: b.api.get("exchanges/%2F/later")["messages_delayed"], 2)
