"""Peek, replay, explain and topology, through the API and `lepus ctl`."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import requests

from harness.patience import wait_for

TO_DEAD = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}


def kill(ch, queue, bodies, **arguments):
    """Makes dead letters of `bodies`, which die in `queue` and wait in `dead`."""
    before = ch.declare_queue("dead").message_count
    ch.declare_queue(queue, TO_DEAD | arguments)
    ch.put(queue, bodies, delivery_mode=2)
    tag = ch.consume(queue)
    last = ch.deliveries(len(bodies))[-1]
    ch.cancel(tag)
    ch.nack(last.tag, multiple=True, requeue=False)
    ch.await_ready("dead", before + len(bodies))


def texts(messages):
    return [message.text for message in messages]


@pytest.mark.parametrize("arguments", [{"x-max-priority": 9}, {"x-queue-type": "quorum"}], ids=["classic", "quorum"])
def test_peek_lists_in_delivery_order_and_changes_nothing(broker, ch, arguments):
    ch.declare_queue("q", arguments)
    ch.put("q", range(25), priority=1)
    ch.publish("", "q", b"\xff\x00", priority=9)
    ch.outcomes()
    first = broker.api.get("queues/%2F/q/peek")
    assert [each["payload"] for each in first] == ["/wA=", *map(str, range(19))]
    assert [each["payload"] for each in broker.api.get("queues/%2F/q/peek", offset=24, count=5)] == ["23", "24"]
    assert broker.api.get("queues/%2F/q/peek", offset=26) == []
    got = broker.api.post("queues/%2F/q/get", {"count": 20, "ackmode": "ack_requeue_false"})
    assert got == first
    assert not any(each.redelivered or each.props.headers for each in ch.collect("q", 6))


@pytest.mark.parametrize("query", ["count=-1", "count=1001", "offset=first", "encoding=hex"])
def test_peek_names_a_bad_parameter(broker, ch, query):
    ch.declare_queue("q")
    reply = broker.api.send("GET", f"queues/%2F/q/peek?{query}")
    assert reply.status_code == 400 and query.split("=")[0] in reply.json()["reason"]


def test_replay_returns_each_to_its_own_queue_and_leaves_the_rest_in_place(broker, ch):
    kill(ch, "a", ["a1", "a2"])
    kill(ch, "gone", ["g"])
    ch.publish("", "dead", "never died")
    ch.outcomes()
    kill(ch, "b", ["b1"])
    ch.delete_queue("gone")
    assert broker.api.send("POST", "queues/%2F/dead/replay", {"cuont": 1}).status_code == 400
    assert broker.api.post("queues/%2F/dead/replay", {"count": 1}) == {"replayed": 1, "skipped": 0}
    assert "Replayed 2, skipped 2" in broker.ctl("replay", "dead").stdout
    assert broker.api.get("queues/%2F/dead/replay") == {"replayed": 2, "skipped": 2, "total": 4, "running": False}
    assert (texts(ch.collect("a", 2)), texts(ch.collect("b", 1))) == (["a1", "a2"], ["b1"])
    left = ch.collect("dead", 2)
    assert texts(left) == ["g", "never died"] and not any(each.redelivered for each in left)


def test_replay_gives_a_fresh_delivery_count(broker, ch):
    ch.declare_queue("dead")
    ch.declare_queue("work", TO_DEAD | {"x-queue-type": "quorum", "x-delivery-limit": 2})
    ch.publish("", "work", "poison")
    for _ in range(2):
        for _ in range(3):
            ch.reject(ch.await_get("work").tag)
        ch.await_ready("dead", 1)
        assert broker.api.post("queues/%2F/dead/replay", {}) == {"replayed": 1, "skipped": 0}


def test_replay_needs_leave_to_publish(broker, ch):
    kill(ch, "work", ["x"])
    reader = broker.api.add_user("reader", "management", write="")
    assert reader.send("POST", "queues/%2F/dead/replay", {}).status_code == 401
    assert len(reader.get("queues/%2F/dead/peek")) == 1


def test_a_crash_during_a_replay_loses_nothing(broker, ch):
    bodies = [str(number) for number in range(3000)]
    kill(ch, "work", bodies)
    broker.restart()
    api = broker.api
    with ThreadPoolExecutor() as pool:
        replay = pool.submit(api.send, "POST", "queues/%2F/dead/replay", {})
        wait_for(lambda: api.send("GET", "queues/%2F/dead/replay").json().get("replayed"), "the replay to begin")
        broker.crash()
        with suppress(requests.ConnectionError):
            replay.result()
    broker.api.post("queues/%2F/dead/replay", {})
    ch = broker.channel()
    count = ch.ready("work")
    ch.consume("work", no_ack=True)
    assert set(texts(ch.deliveries(count))) == set(bodies) and ch.ready("dead") == 0


def test_explain_tells_the_path_and_publishes_nothing(broker, ch):
    ch.declare_exchange("orders", "topic", {"alternate-exchange": "amq.fanout"})
    for queue in ["eu", "us", "vip", "strays"]:
        ch.declare_queue(queue)
    ch.bind("eu", "orders", "eu.*")
    ch.bind("us", "orders", "us.*")
    ch.bind_exchange("amq.headers", "orders", "*.paid")
    ch.bind("vip", "amq.headers", arguments={"tier": 1})
    ch.bind("strays", "amq.fanout")

    def explain(key, **headers):
        return broker.api.post("exchanges/%2F/orders/explain", {"routing_key": key, "headers": headers})

    answer = explain("eu.paid", tier=1)
    assert answer["queues"] == ["eu", "vip"]
    assert [hop["exchange"] for hop in answer["path"]] == ["orders", "amq.headers"]
    assert [binding["routing_key"] for binding in answer["path"][0]["unmatched"]] == ["us.*"]
    assert explain("eu.new", CC=["us.new"])["queues"] == ["eu", "us"]
    stray = explain("asia")
    assert (stray["queues"], stray["path"][0]["alternate_exchange"]) == (["strays"], "amq.fanout")
    assert "no match  'eu.*' -> queue eu" in broker.ctl("explain", "orders", "us.new").stdout
    assert broker.api.post("exchanges/%2F/amq.default/explain", {"routing_key": "eu"})["queues"] == ["eu"]
    assert broker.api.get("overview")["message_stats"]["publish"] == 0


def test_topology_has_routes_and_depths(broker, ch):
    kill(ch, "work", ["x"])
    ch.declare_queue("unrelated")
    ch.bind("work", "amq.topic", "job.#")
    whole = broker.api.get("topology/%2F")
    assert [each["name"] for each in whole["exchanges"]] == ["amq.topic"]
    assert [(each["name"], each["messages"], each["dead_letter_routing_key"]) for each in whole["queues"]] == [
        ("dead", 1, None),
        ("unrelated", 0, None),
        ("work", 0, "dead"),
    ]
    near = broker.api.get("topology/%2F", queue="dead")
    assert [each["name"] for each in near["queues"]] == ["dead", "work"]
    assert near["bindings"] == whole["bindings"] and len(near["bindings"]) == 1 and not near["truncated"]
    assert "'job.#' -> queue work" in broker.ctl("topology").stdout
    assert broker.api.send("GET", "topology/%2F?queue=absent").status_code == 404


def test_a_large_topology_is_cut_down_to_what_is_near(broker, ch):
    names = [f"q{number:03}" for number in range(600)]
    bindings = [{"source": "amq.fanout", "destination": name, "destination_type": "queue"} for name in names]
    broker.api.post("definitions/%2F", {"queues": [{"name": name} for name in names], "bindings": bindings})
    kill(ch, "work", ["x"])
    ch.bind("work", "amq.fanout")
    assert broker.api.get("topology/%2F")["truncated"]
    near = broker.api.get("topology/%2F", queue="work")
    assert near["truncated"] and {"work", "dead"} < {each["name"] for each in near["queues"]}


def test_a_rare_unroutable_key_is_kept_behind_a_frequent_one(broker, ch):
    keys = ["frequent"] * 50 + ["rare"] + ["frequent"] * 50
    ch.connection.send(b"".join(frame for key in keys for frame in ch.publish_frames("amq.direct", key)))
    ch.sync()
    assert set(broker.api.get("exchanges/%2F/amq.direct")["unroutable_keys"]) == {"frequent", "rare"}


def test_counts_and_rates_cover_all_nodes(cluster):
    watcher, ch = cluster.nodes[0].api, cluster.nodes[1].channel().confirm_select()
    for _ in range(100):
        ch.publish("amq.direct", "nowhere")
    ch.outcomes()
    stats = wait_for(lambda: (it := watcher.get("overview")["message_stats"])["publish"] == 100 and it, "the count")
    assert stats["publish_details"]["rate"] > 0
    exchange = watcher.get("exchanges/%2F/amq.direct")
    assert (exchange["message_stats"]["publish_in"], exchange["unroutable_keys"]) == (100, ["nowhere"])
    cluster.nodes[1].restart()
    assert watcher.get("overview")["message_stats"]["publish"] == 100


def test_a_dry_run_of_a_policy_says_what_it_would_drop(broker, ch):
    ch.declare_queue("orders")
    ch.declare_queue("other")
    ch.put("orders", range(30))
    ch.outcomes()
    tried = broker.ctl("-q", "set_policy", "--dry-run", "cap", "^ord", '{"max-length": 10}')
    assert tried.stdout == "queue orders\n  drops 20 messages over the length limit\n"
    assert ch.ready("orders") == 30 and broker.api.get("policies") == []
