"""What a queue was doing when a node went away: timers, dead letters, transactions and changes of members."""

import shutil

import pytest
from pika.spec import Tx

from harness.patience import wait_for
from support import QUORUM, dead_letter_to, texts
from traffic import MIB, PERSISTENT, Stopwatch, numbered, read_all, store
from wire import ChannelClosed
from workload import declare_led_by_each, leader

AT_LEAST_ONCE = {"x-dead-letter-strategy": "at-least-once", "x-overflow": "reject-publish"}
ALONE = QUORUM | {"x-quorum-initial-group-size": 1, "x-queue-leader-locator": "client-local"}


def shown(node, queue, column):
    return node.api.get(f"queues/%2F/{queue}")[column]


def kill(cluster, node):
    node.kill()
    cluster.await_running(cluster.others(node))


def test_ttl_runs_on_under_the_next_leader(cluster):
    a, b, _ = cluster.nodes
    channel = a.channel().confirm_select()
    channel.declare_queue("dead")
    queue = declare_led_by_each(cluster, "q", dead_letter_to("dead"))[1]
    watch = Stopwatch()
    store(channel, queue, ["mortal"], expiration="2500")
    store(channel, queue, ["lasting"])
    b.kill()
    assert channel.await_get("dead").headers["x-first-death-reason"] == "expired"
    assert watch.ms >= 2500
    assert texts(channel.drain(queue)) == ["lasting"]


def test_delayed_retry_is_sat_out_under_the_next_leader(cluster):
    a, b, _ = cluster.nodes
    channel = a.channel().confirm_select()
    queue = declare_led_by_each(cluster, "q", {"x-delayed-retry-type": "all", "x-delayed-retry-min": 3000})[1]
    store(channel, queue, ["again"])
    message, watch = channel.await_get(queue), Stopwatch()
    channel.reject(message.tag)
    channel.ready(queue)
    # The confirm shows that the return before it has reached a majority.
    store(channel, queue, ["next"])
    b.kill()
    channel.consume(queue)
    first, second = channel.deliveries(2)
    assert (first.text, second.text, second.headers["x-delivery-count"]) == ("next", "again", 1)
    assert watch.ms >= 3000


def test_refused_dead_letter_is_sent_by_the_next_leader(cluster):
    a, b, _ = cluster.nodes
    channel = a.channel().confirm_select()
    channel.declare_queue("dead", {"x-max-length": 1, "x-overflow": "reject-publish"})
    store(channel, "dead", ["in the way"])
    queue = declare_led_by_each(cluster, "q", dead_letter_to("dead") | AT_LEAST_ONCE)[1]
    store(channel, queue, ["letter"])
    channel.reject(channel.await_get(queue).tag, requeue=False)
    channel.ready(queue)
    store(channel, queue, ["next"])
    kill(cluster, b)
    assert channel.await_get("dead", no_ack=True).text == "in the way"
    assert channel.await_get("dead", no_ack=True).text == "letter"
    assert texts(channel.drain(queue)) == ["next"]


def test_letters_for_queues_that_are_away_wait_and_hold_up_no_others(cluster):
    a, _, c = cluster.nodes
    c.channel().declare_queue("classic")
    c.channel().declare_queue("quorum", ALONE)
    channel = a.channel().confirm_select()
    channel.declare_queue("near")
    channel.declare_exchange("later", "x-delayed-message", {"x-delayed-type": "fanout"}, durable=True)
    for target in ("classic", "near"):
        channel.bind(target, "later")
    for target in ("classic", "quorum", "near"):
        channel.declare_queue(f"to-{target}", dead_letter_to(target) | {"x-message-ttl": 0})
    channel.publish("later", "", "delayed", headers={"x-delay": 1500}, delivery_mode=PERSISTENT)
    assert all(channel.outcomes())
    kill(cluster, c)
    assert channel.await_get("near", no_ack=True).text == "delayed"

    store(channel, "to-quorum", [numbered(1, 6 * MIB)])
    for target in ("classic", "near"):
        store(channel, f"to-{target}", ["dead"])
    assert channel.await_get("near", no_ack=True).text == "dead"

    c.start()
    cluster.await_running()
    assert sorted(texts(channel.collect("classic", 2))) == ["dead", "delayed"]
    assert channel.await_get("quorum").body == numbered(1, 6 * MIB)
    assert channel.ready("near") == 0


def test_deleted_queue_still_sends_its_dead_letters(cluster):
    channel = cluster.nodes[0].channel().confirm_select()
    channel.declare_queue("dead", QUORUM)
    channel.declare_queue("q", QUORUM | dead_letter_to("dead"))
    store(channel, "q", range(2000))
    channel.consume("q")
    channel.nack(channel.deliveries(2000)[-1].tag, multiple=True, requeue=False)
    channel.delete_queue("q")
    channel.await_ready("dead", 2000)


def test_full_queue_that_passes_a_dead_letter_on_is_not_sent_it_again(cluster):
    a, b, _ = cluster.nodes
    channel = a.channel().confirm_select()
    channel.declare_queue("last")
    b.channel().declare_queue("full", dead_letter_to("last") | {"x-max-length": 0, "x-overflow": "reject-publish-dlx"})
    channel.declare_queue("q", QUORUM | dead_letter_to("full") | AT_LEAST_ONCE)
    store(channel, "q", ["once"], expiration="0")
    channel.consume("last", no_ack=True)
    assert channel.delivery().text == "once"
    channel.assert_quiet(1.5)


def test_transaction_whose_ack_a_failover_has_voided_is_not_committed(cluster):
    a, b, _ = cluster.nodes
    other = a.channel().confirm_select()
    other.declare_queue("results")
    queue = declare_led_by_each(cluster, "q")[1]
    store(other, queue, ["job"])

    def work(channel):
        channel.call(Tx.Select())
        channel.ack(channel.await_get(queue).tag)
        channel.publish("", "results", "done")
        return channel

    first = work(a.channel())
    b.kill()
    other.await_ready(queue, 1)
    with pytest.raises(ChannelClosed, match="not committed"):
        first.call(Tx.Commit())
    work(a.channel()).call(Tx.Commit())
    assert (other.ready(queue), other.ready("results")) == (0, 1)


def test_publish_that_waited_for_a_queue_which_is_replaced_is_refused(cluster):
    a, _, c = cluster.nodes
    c.channel().declare_queue("q", ALONE)
    kill(cluster, c)
    channel = a.channel().confirm_select()
    channel.put("q", ["never stored"], delivery_mode=PERSISTENT)
    shutil.rmtree(c.data_dir)
    c.launch()
    wait_for(lambda: a.ctl("replace_cluster_node", c.name).returncode == 0, "the empty node to be let in")
    assert channel.outcomes() == [False]


def test_node_that_holds_the_only_whole_replica_is_not_forgotten(cluster):
    a, b, c = cluster.nodes
    channel = a.channel().confirm_select()
    channel.declare_queue("q", ALONE)
    store(channel, "q", range(10))
    wait_for(lambda: leader(b, "q") == a.name, "the leader to be known")
    kill(cluster, a)
    assert b.ctl("add_member", "q", b.name).returncode == 0
    assert "may never have a majority" in b.ctl("forget_cluster_node", a.name).stderr
    assert (shown(b, "q", "state"), shown(b, "q", "voters")) == ("minority", [a.name])

    a.start()
    assert b.ctl("shrink", a.name).returncode == 0
    kill(cluster, a)
    assert b.ctl("forget_cluster_node", a.name).returncode == 0
    assert texts(read_all(c.channel(), "q")) == list("0123456789")


def test_only_whole_replica_is_not_given_up(cluster):
    a, b, c = cluster.nodes
    channel = a.channel().confirm_select()
    channel.declare_queue("q", ALONE)
    store(channel, "q", range(10))
    kill(cluster, a)
    assert c.ctl("add_member", "q", b.name).returncode == 0
    assert "no other replica has caught up" in c.ctl("delete_member", "q", a.name).stderr
    assert shown(c, "q", "members") == [a.name, b.name]


def test_queue_of_two_replicas_outlives_the_wiping_of_one(cluster):
    a, b, _ = cluster.nodes
    channel = a.channel().confirm_select()
    channel.declare_queue("q", QUORUM | {"x-quorum-initial-group-size": 2})
    store(channel, "q", range(10))
    pair = shown(b, "q", "members")
    a.kill()
    shutil.rmtree(a.data_dir)
    a.start()
    assert texts(read_all(a.channel(), "q")) == list("0123456789")
    wait_for(lambda: shown(b, "q", "voters") == pair, "the new replica to vote")


def test_member_whose_log_is_emptied_does_not_start(cluster):
    node = cluster.nodes[0]
    node.kill()
    for file in (node.data_dir / "log-0").iterdir():
        file.unlink()
    assert "log-0 has lost its files" in node.refuses_to_start()
