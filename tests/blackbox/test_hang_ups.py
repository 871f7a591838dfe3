"""A client that has gone takes no more messages, whatever its connection was waiting for."""

from contextlib import suppress

from pika.spec import Basic

import wire
from harness.broker import CAPABILITIES, HOST
from support import QUORUM, letters
from traffic import KIB, MIB, await_blocked, numbered, push, store
from wire import eventually, method_frame


def tls_channel(broker, authority):
    connection = wire.Connection(HOST, broker.ports["amqp/ssl"], "guest", "guest", "/")
    connection.sock.setblocking(True)
    connection.sock = authority.client_context().wrap_socket(connection.sock, server_hostname="localhost")
    connection.login(capabilities=dict(CAPABILITIES))
    connection.tune_and_open()
    return connection.channel()


def fill_socket(channel, frames):
    """Sends until the broker stops reading, so that a FIN will be stuck behind unread data."""
    channel.connection.sock.settimeout(0.3)
    with suppress(TimeoutError):
        push(channel.connection, frames, times=64 * MIB // len(frames), stall_seconds=0.3)


def wait_for_a_get(channel):
    channel.send(Basic.Get(queue="stuck"))


def pile_frames_behind_a_get(channel):
    wait_for_a_get(channel)
    fill_socket(channel, method_frame(channel.number, Basic.Qos()) * KIB)


def run_out_of_credit(channel):
    fill_socket(channel, b"".join(channel.publish_frames("", "stuck", bytes(64 * KIB))))


def test_hang_up_is_noticed_whatever_the_connection_waits_for(new_cluster, authority):
    cluster = new_cluster()
    node = cluster.nodes[0]
    node.config += authority.broker_config()
    cluster.start()
    ch = node.channel().confirm_select()
    ch.declare_queue("stuck", QUORUM | {"x-quorum-initial-group-size": 2, "x-queue-leader-locator": "client-local"})
    members = node.api.get("queues/%2F/stuck")["members"]
    next(other for other in cluster.others(node) if other.name in members).kill()
    eventually(lambda: node.api.get("queues/%2F/stuck").get("leader"), None)

    queues = []
    for wait in (wait_for_a_get, pile_frames_behind_a_get, run_out_of_credit):
        for name, client in (("tcp", node.channel()), ("tls", tls_channel(node, authority))):
            queue = ch.declare_queue(f"{wait.__name__}-{name}").queue
            queues.append(queue)
            store(ch, queue, "a")
            client.consume(queue)
            assert client.delivery().text == "a"
            wait(client)
            client.connection.drop()

    for queue in queues:
        eventually(lambda queue=queue: ch.consumers(queue), 0)
        assert letters(ch.collect(queue, 1)) == "a"
    eventually(lambda: len(node.api.get("connections")), 1)


def test_blocked_client_is_dropped_if_its_host_vanishes_but_not_if_it_only_stops_reading(new_namespace_cluster):
    cluster = new_namespace_cluster(shards=[1]).start()
    (node,) = cluster.nodes
    ch = node.channel().confirm_select()
    for queue in ("slow", "vanishing"):
        ch.declare_queue(queue)
    store(ch, "slow", [numbered(number, 100 * KIB) for number in range(100)])
    assert node.ctl("set_vm_memory_high_watermark", "absolute", "1MB").returncode == 0

    clients = {}
    for queue in ("slow", "vanishing"):
        clients[queue] = client = node.channel(heartbeat=1)
        blocked_publish = client.publish_frames("", "absent")
        consume = method_frame(client.number, Basic.Consume(queue=queue, nowait=True))
        client.connection.send(consume + b"".join(blocked_publish))
    await_blocked(clients["vanishing"].connection)
    assert ch.consumers("vanishing") == 1
    _, port = clients["vanishing"].connection.sock.getsockname()
    cluster.namespace(node).run("nft", [f"add rule ip faults input tcp sport {port} drop"])

    eventually(lambda: ch.consumers("vanishing"), 0)
    assert len(clients["slow"].deliveries(100)) == 100
