"""Single messages are found, moved and removed, and a queue is paused, on any node and in either type of queue."""

import json
import threading
from contextlib import closing, suppress

import pytest
import requests
from pika.spec import Basic

from harness.broker import Broker
from harness.cluster import Cluster
from harness.patience import wait_for
from support import QUORUM, dead_letter_to
from traffic import KIB, MIB, number_of, numbered, read_all, store

QUEUE_TYPES = pytest.mark.parametrize("arguments", [{}, QUORUM], ids=["classic", "quorum"])


@pytest.fixture(scope="module", params=["lone", "cluster"])
def nodes(request):
    """The node that clients use, and the one that the operator uses."""
    if request.param == "lone":
        with closing(Broker()) as broker:
            yield broker.start(), broker
    else:
        with closing(Cluster()) as cluster:
            yield cluster.start().nodes[:2]


@pytest.fixture
def site(nodes):
    home, other = nodes
    channel = home.channel().confirm_select()
    yield channel, other
    channel.connection.close()
    for queue in other.api.get("queues"):
        other.api.delete(f"queues/%2F/{queue['name']}")


def ids(node, queue):
    return {each["payload"]: each["id"] for each in node.api.get(f"queues/%2F/{queue}/peek", count=1000)}


def bodies(channel, queue):
    return "".join(message.body.decode() for message in read_all(channel, queue))


@QUEUE_TYPES
def test_messages_are_moved_and_removed_by_id_once_and_the_rest_keep_their_order(site, arguments):
    ch, node = site
    ch.declare_queue("from", arguments)
    ch.declare_queue("to", arguments)
    store(ch, "from", "abcdefg")
    found = ids(node, "from")
    move, remove = {"ids": [found["e"], found["b"]], "to": "to"}, {"ids": [found["d"]]}
    assert [node.api.post("queues/%2F/from/move", move) for _ in range(2)] == [{"moved": 2}, {"moved": 0}]
    assert [node.api.post("queues/%2F/from/remove", remove) for _ in range(2)] == [{"removed": 1}, {"removed": 0}]
    assert node.api.post("queues/%2F/to/remove", {"ids": list(found.values())}) == {"removed": 0}
    assert node.api.post("queues/%2F/from/move", {"count": 1, "to": "to"}) == {"moved": 1}
    left = read_all(ch, "from")
    assert [(message.body, message.redelivered) for message in left] == [(b"c", False), (b"f", False), (b"g", False)]
    assert bodies(ch, "to") == "bea"


@pytest.mark.parametrize("overflow", ["reject-publish", "drop-head"])
@QUEUE_TYPES
def test_what_a_full_target_has_no_room_for_stays_put(site, arguments, overflow):
    ch, node = site
    ch.declare_queue("from", arguments)
    ch.declare_queue("to", arguments | {"x-max-length": 3, "x-overflow": overflow})
    store(ch, "to", "x")
    store(ch, "from", "abcdef")
    assert node.api.post("queues/%2F/from/move", {"count": 99, "to": "to"}) == {"moved": 2}
    assert (bodies(ch, "to"), bodies(ch, "from")) == ("xab", "cdef")


def test_a_replay_takes_ids_and_counts_only_what_a_bounded_queue_keeps(site):
    ch, node = site
    ch.declare_queue("dead")
    ch.declare_queue("work", dead_letter_to("dead") | {"x-max-length": 2})
    for body in "abcde":
        store(ch, "work", body)
        ch.reject(ch.get("work").tag, requeue=False)
    ch.await_ready("dead", 5)
    chosen = {"ids": [ids(node, "dead")["c"]]}
    assert node.api.post("queues/%2F/dead/replay", chosen) == {"replayed": 1, "skipped": 0}
    wait_for(lambda: node.api.get("queues/%2F/dead")["messages_ready"] == 4, "the count")
    assert node.api.post("queues/%2F/dead/replay", {}) == {"replayed": 1, "skipped": 3}
    assert (bodies(ch, "work"), bodies(ch, "dead")) == ("ca", "bde")


@QUEUE_TYPES
def test_a_search_finds_by_text_and_header_and_a_body_is_downloaded_whole(site, arguments):
    ch, node = site
    ch.declare_queue("q", arguments)
    large = b"\xffneedle" + numbered(1, 3 * MIB)
    store(ch, "q", range(3000))
    store(ch, "q", [large], headers={"customer": 42})
    store(ch, "q", ["last needle"], headers={"customer": 7})

    def search(**query):
        return node.api.get("queues/%2F/q/search", truncate=20, **query)

    [found] = search(header="customer=42")["messages"]
    assert node.api.send("GET", "queues/%2F/q/body", params={"id": found["id"]}).content == large
    first = search(text="needle", count=1)
    rest = search(text="needle", **{"from": first["next"]})
    assert (first["messages"], [each["payload"] for each in rest["messages"]]) == ([found], ["last needle"])
    assert rest["next"] is None and ch.ready("q") == 3002


@QUEUE_TYPES
def test_a_paused_queue_takes_messages_and_delivers_none(site, arguments):
    ch, node = site
    ch.declare_queue("q", arguments)
    ch.consume("q", no_ack=True)
    node.api.post("queues/%2F/q/pause")
    store(ch, "q", "abc")
    assert ch.get("q") is None and not ch.pending(Basic.Deliver)
    assert node.api.get("queues/%2F/q")["state"] == "paused"
    assert [each["kind"] for each in node.api.get("findings")] == ["queue_paused"]
    assert node.api.post("queues/%2F/q/remove", {"ids": [ids(node, "q")["b"]]}) == {"removed": 1}
    node.api.post("queues/%2F/q/resume")
    assert [message.body for message in ch.deliveries(2)] == [b"a", b"c"]


def test_a_pause_and_a_removal_outlast_a_restart_and_an_old_id_names_no_new_message(broker, ch, reboot):
    ch.declare_queue("q")
    store(ch, "q", "ab")
    old = ids(broker, "q")
    broker.api.post("queues/%2F/q/remove", {"ids": [old["b"]]})
    broker.api.post("queues/%2F/q/pause")
    ch = reboot(broker).channel().confirm_select()
    store(ch, "q", "c")
    assert ch.get("q") is None
    assert broker.api.post("queues/%2F/q/remove", {"ids": [old["b"]]}) == {"removed": 0}
    after = ids(broker, "q")
    assert list(after) == ["a", "c"] and after["a"] == old["a"]


@pytest.mark.parametrize(
    ("action", "body", "reason"),
    [
        ("move", {"to": "other"}, "'ids' or 'count'"),
        ("move", {"count": 1}, "'to'"),
        ("move", {"count": 1, "to": "q"}, "the queue that they are in"),
        ("move", {"count": 1, "to": "absent"}, "no queue 'absent'"),
        ("move", {"count": 1, "ids": [], "to": "other"}, "not both"),
        ("remove", {"count": 1}, "not 'count'"),
        ("remove", {"ids": ["poison"]}, "not the id of a message"),
        ("replay", {"ids": None}, "'ids'"),
    ],
)
def test_a_bad_request_says_why_and_takes_nothing(broker, ch, action, body, reason):
    ch.declare_queue("q")
    ch.declare_queue("other")
    store(ch, "q", "a")
    reply = broker.api.send("POST", f"queues/%2F/q/{action}", body)
    assert reply.status_code == 400 and reason in reply.json()["reason"]
    assert ch.ready("q") == 1


def test_a_move_needs_leave_to_read_the_source_and_to_write_the_target(broker, ch):
    for queue in ("from", "mine", "theirs"):
        ch.declare_queue(queue)
    store(ch, "from", "a")
    clerk = broker.api.add_user("clerk", "management", read="^from$", write="^mine$")
    assert clerk.send("POST", "queues/%2F/from/move", {"count": 1, "to": "theirs"}).status_code == 401
    assert clerk.send("POST", "queues/%2F/theirs/move", {"count": 1, "to": "mine"}).status_code == 401
    assert clerk.post("queues/%2F/from/move", {"count": 1, "to": "mine"}) == {"moved": 1}


@QUEUE_TYPES
def test_a_crash_during_a_move_loses_nothing(broker, ch, arguments):
    count = 20_000
    ch.declare_queue("from", arguments)
    ch.declare_queue("to", arguments)
    store(ch, "from", (numbered(number, KIB) for number in range(count)))

    def move():
        with suppress(requests.ConnectionError):
            broker.api.send("POST", "queues/%2F/from/move", {"count": count, "to": "to"})

    mover = threading.Thread(target=move)
    mover.start()
    wait_for(lambda: ch.ready("to") > 0, "the move to begin")
    broker.kill()
    mover.join()
    ch = broker.start().channel()
    moved, left = ([number_of(message) for message in read_all(ch, queue)] for queue in ("to", "from"))
    assert moved == sorted(moved) and left == sorted(left)
    assert set(moved + left) == set(range(count))


def test_the_command_line_has_a_verb_for_each(broker, ch):
    ch.declare_queue("q")
    ch.declare_queue("parked")
    store(ch, "q", ["good", "poison", "odd"])

    def ctl(*arguments):
        done = broker.ctl("-q", *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    [poison] = json.loads(ctl("search", "q", "pois", "--formatter", "json"))
    assert poison["id"] in ctl("peek", "q")
    assert ctl("download", "q", poison["id"]) == "poison"
    assert ctl("remove", "q", "--id", poison["id"]) == "Removed 1\n"
    assert ctl("move", "q", "parked", "--id", ids(broker, "q")["odd"]) == "Moved 1\n"
    assert broker.ctl("move", "q", "parked").returncode == 64
    ctl("pause_queue", "q")
    assert ch.get("q") is None
    ctl("resume_queue", "q")
    assert ctl("convert_queue", "q", "quorum") == "It is a quorum queue, with 1 messages\n"
    assert (bodies(ch, "q"), bodies(ch, "parked")) == ("good", "odd")
