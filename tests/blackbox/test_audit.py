"""Who did what is logged and listed, and messages can be followed."""

import json
import re

import pytest

from harness.api import segment
from harness.patience import wait_for
from traffic import store


def lines(broker, action):
    broker.await_log(f"audit: {action}")
    return [line for line in broker.log.splitlines() if f"audit: {action} " in line]


def test_each_action_gives_one_line_with_the_user_the_peer_and_the_count(broker, ch):
    ops = broker.api.add_user("ops", "administrator")
    for queue in ("q", "other"):
        ch.declare_queue(queue)
    store(ch, "q", range(9))
    ops.post("queues/%2F/q/move", {"count": 2, "to": "other"})
    ops.delete("queues/%2F/q/contents")
    app = broker.channel("ops", "ops-pw")
    app.get("other")
    [connection] = ops.get("connections/username/ops")
    ops.delete(f"connections/{segment(connection['name'])}")
    ch.await_ready("other", 2)
    broker.channel("ops", "ops-pw").delete_queue("other")
    expected = {"queue.messages.moved": 2, "queue.purged": 7, "connection.forced": 1, "queue.deleted": 2}
    for action, count in expected.items():
        [line] = lines(broker, action)
        assert re.search(rf'user="?ops"? peer="?127\.0\.0\.1.* messages={count}\b', line), line
    assert "ops-pw" not in broker.log + json.dumps(ops.get("audit"))


def test_a_name_cannot_forge_a_line(broker, ch):
    ch.declare_queue("a")
    broker.api.put(f"users/{segment('x' + chr(10) + 'audit: queue.deleted ')}", {"password": "p", "tags": ""})
    broker.await_log("audit: user.created")
    assert not any(line.startswith("audit:") for line in broker.log.splitlines())


def test_any_node_lists_what_was_done_through_the_others_and_only_to_those_who_may_see_it(cluster):
    first, second, third = cluster.nodes
    first.api.put("vhosts/shop")
    clerk = third.api.add_user("clerk", "management", "shop")
    first.api.put("queues/shop/q", {})
    second.api.delete("queues/shop/q")
    second.api.put("queues/%2F/secret", {})
    seen = third.api.get("audit/shop", kind="queue", object="q")
    assert [(each["action"], each["node"]) for each in seen] == [
        ("queue.deleted", second.name),
        ("queue.created", first.name),
    ]
    assert {(each["name"], each["peer"]) for each in clerk.get("audit")} == {("q", ""), ("shop", "")}
    assert "queue.deleted" in third.ctl("audit", "--name", "q").stdout


def test_a_follow_shows_who_published_what_and_where_it_went_on_any_node(cluster):
    watcher, ch = cluster.nodes[0].api, cluster.nodes[1].channel().confirm_select()
    ch.declare_queue("paid")
    ch.bind("paid", "amq.topic", "order.paid")
    wanted = {"exchange": "amq.topic", "routing_key": "order.*", "header": "tier=1"}
    published, delivered = (watcher.post("follows/%2F", each)["id"] for each in (wanted, {"queue": "paid"}))
    for key, tier in [("order.paid", 1), ("order.paid", 2), ("other", 1), ("order.lost", 1)]:
        ch.publish("amq.topic", key, key, headers={"tier": tier})
    ch.outcomes()
    ch.get("paid")
    seen = watcher.get(f"follows/%2F/{published}")["messages"]
    assert [(each["payload"], each["user"], each["queues"]) for each in seen] == [
        ("order.paid", "guest", ["paid"]),
        ("order.lost", "guest", []),
    ]
    assert watcher.get(f"follows/%2F/{delivered}")["matched"] == 1
    assert ch.ready("paid") == 1


def test_a_follow_ends_by_itself(broker, ch):
    path = "follows/%2F/" + broker.api.post("follows/%2F", {"exchange": "amq.direct", "seconds": 1})["id"]
    wait_for(lambda: not broker.api.get(path)["running"], "the end")
    ch.publish("amq.direct", "late")
    ch.outcomes()
    assert broker.api.get(path)["matched"] == 0
    assert broker.ctl("follow", "--exchange", "amq.direct", "--seconds", "1").returncode == 0


@pytest.mark.parametrize("wanted", [{"queue": "theirs"}, {"exchange": "amq.default"}, {"exchange": "amq.topic"}])
def test_a_follow_shows_no_more_than_its_user_could_consume(broker, ch, wanted):
    ch.declare_queue("theirs")
    clerk = broker.api.add_user("clerk", "management", read="^amq")
    broker.api.put("topic-permissions/%2F/clerk", {"exchange": "amq.topic", "write": "", "read": "^mine"})
    assert clerk.send("POST", "follows/%2F", wanted).status_code == 401
    others = broker.api.post("follows/%2F", wanted)["id"]
    assert clerk.send("GET", f"follows/%2F/{others}").status_code == 404


def test_a_follow_hides_the_addresses_of_others_and_one_user_cannot_take_all_follows(broker, ch):
    clerk = broker.api.add_user("clerk", "management")
    replies = [clerk.send("POST", "follows/%2F", {"exchange": "amq.direct"}) for _ in range(5)]
    assert [reply.status_code for reply in replies] == [200] * 4 + [503]
    ch.publish("amq.direct", "key")
    ch.outcomes()
    [seen] = clerk.get(f"follows/%2F/{replies[0].json()['id']}")["messages"]
    assert (seen["user"], seen["connection"]) == ("guest", "")


def test_a_log_level_that_hides_the_audit_is_itself_logged(broker):
    broker.api.put("node/log-level", {"level": "error"})
    [line] = lines(broker, "node.log_level.set")
    assert "error" in line
