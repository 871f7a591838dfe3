"""Nodes die, freeze, are cut off and lose their disks, and no confirmed message goes missing."""

import shutil
import signal

from pika.spec import Basic

from harness.patience import wait_for
from support import QUORUM, dead_letter_to
from traffic import KIB, PERSISTENT, number_of, numbered, read_all, store
from workload import Workload, declare_led_by_each, leader


def await_safe_to_stop(node):
    assert (run := node.ctl("await_online_quorum_plus_one", "-t", "25")).returncode == 0, run.stderr


def test_clients_of_one_node_ride_out_the_death_of_each_other_one(cluster):
    a, b, c = cluster.nodes
    with Workload(cluster, a) as load:
        for victim in (b, c):
            load.advance()
            await_safe_to_stop(victim)
            victim.kill()
            load.advance()
            victim.start()
        load.advance()
        load.audit()


def test_frozen_leader_is_replaced_and_harms_nothing_when_it_wakes(cluster):
    a, b, _ = cluster.nodes
    with Workload(cluster, a) as load:
        load.advance()
        b.signal(signal.SIGSTOP)
        try:
            load.advance()
        finally:
            b.signal(signal.SIGCONT)
        cluster.await_running()
        load.advance()
        load.audit()


def test_minority_confirms_nothing_and_heals_while_the_majority_goes_on(new_cluster):
    cluster = new_cluster(proxied=True).start()
    a, b, c = cluster.nodes
    queues = declare_led_by_each(cluster, "lonely")
    lonely = c.channel().confirm_select()
    with Workload(cluster, a) as load:
        load.advance()
        cluster.isolate(c)
        for queue in queues:
            lonely.put(queue, range(5), delivery_mode=PERSISTENT)
        load.advance()
        cluster.await_running([c])
        assert {queue["state"] for queue in c.api.get("queues")} == {"minority"}
        assert {queue["state"] for queue in b.api.get("queues")} == {"running"}
        lonely.assert_quiet()
        assert not lonely.confirms

        cluster.heal()
        assert all(lonely.outcomes())
        load.advance()
        load.audit()
    for queue in queues:
        assert [message.text for message in read_all(b.channel(), queue)] == list("01234")


def test_rolling_restart_under_load(cluster):
    with Workload(cluster, cluster.nodes[0], roam=True) as load:
        for node in cluster.nodes:
            load.advance()
            await_safe_to_stop(node)
            assert node.ctl("drain").returncode == 0
            assert node.ctl("stop").returncode == 0
            assert node.await_exit() == 0
            node.start()
        load.advance()
        load.audit()


def test_all_nodes_die_at_once_under_load(cluster):
    with Workload(cluster, cluster.nodes[0], roam=True) as load:
        load.advance()
        for node in cluster.nodes:
            node.kill()
        for node in cluster.nodes:
            node.launch()
        for node in cluster.nodes:
            node.await_start()
        load.advance()
        load.audit()


def test_wiped_node_is_rebuilt_until_it_can_be_the_one_that_remembers(cluster):
    a, b, c = cluster.nodes
    queues, channel = declare_led_by_each(cluster, "q"), a.channel().confirm_select()
    for queue in queues:
        store(channel, queue, [numbered(number, 4 * KIB) for number in range(300)])
    for node in (c, b, a):
        await_safe_to_stop(node)
        node.kill()
        shutil.rmtree(node.data_dir)
        node.start()
    for queue in queues:
        assert [number_of(message) for message in read_all(c.channel(), queue)] == list(range(300))


def test_queue_is_declared_and_used_while_a_node_is_down(cluster):
    a, b, c = cluster.nodes
    c.kill()
    cluster.await_running([a, b])
    channel = a.channel().confirm_select()
    channel.declare_queue("q", QUORUM)
    store(channel, "q", ["while c was down"])
    c.start()
    await_safe_to_stop(a)
    a.kill()
    assert [message.text for message in read_all(c.channel(), "q")] == ["while c was down"]


def test_priorities_limits_and_delivery_counts_hold_across_a_failover(cluster):
    a = cluster.nodes[0]
    channel = a.channel().confirm_select()
    channel.declare_queue("dead")
    limits = {"x-delivery-limit": 1, "x-max-length": 3, "x-overflow": "reject-publish"}
    queue = declare_led_by_each(cluster, "q", dead_letter_to("dead") | limits)[1]
    store(channel, queue, ["poison"], priority=9)
    channel.reject(channel.await_get(queue).tag)
    channel.await_ready(queue, 1)
    store(channel, queue, ["low"], priority=1)
    store(channel, queue, ["high"], priority=8)
    cluster.named(leader(a, queue)).kill()

    channel.put(queue, ["over", "far over"], delivery_mode=PERSISTENT, priority=1)
    assert channel.outcomes()[-1] is False
    poison = channel.await_get(queue)
    assert poison.text == "poison"
    channel.reject(poison.tag)
    assert channel.await_get("dead").headers["x-first-death-reason"] == "delivery_limit"
    assert [message.text for message in channel.drain(queue)][:2] == ["high", "low"]


def test_classic_queue_nacks_and_cancels_while_its_node_is_down(cluster):
    a, b, _ = cluster.nodes
    a.channel().declare_queue("q")
    publisher, consumer = b.channel().confirm_select(), b.channel()
    store(publisher, "q", ["before"])
    consumer.consume("q")
    assert consumer.delivery().text == "before"
    a.kill()
    consumer.take(Basic.Cancel)
    publisher.put("q", ["during"], delivery_mode=PERSISTENT)
    assert publisher.outcomes() == [True, False]
    wait_for(lambda: b.api.get("queues/%2F/q")["state"] == "down", "the queue to be shown as down")

    a.start()
    cluster.await_running()
    publisher.put("q", ["after"], delivery_mode=PERSISTENT)
    assert publisher.outcomes() == [True, False, True]
    assert [message.text for message in read_all(b.channel(), "q")] == ["before", "after"]


def test_what_a_dead_nodes_consumers_held_comes_back(cluster):
    a, b, c = cluster.nodes
    channel, holder = a.channel().confirm_select(), c.channel()
    queues = [channel.declare_queue("classic").queue, *declare_led_by_each(cluster, "quorum")]
    for queue in queues:
        store(channel, queue, [queue])
        holder.consume(queue)
    holder.deliveries(len(queues))
    c.kill()
    for queue in queues:
        message = b.channel().await_get(queue)
        assert (message.text, message.redelivered) == (queue, True)
