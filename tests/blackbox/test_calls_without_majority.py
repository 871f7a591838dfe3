"""A call on a quorum queue without a majority fails within a bound, and is not carried out later."""

import signal
from concurrent.futures import ThreadPoolExecutor

import requests
from pika.spec import Basic, Queue

from support import QUORUM, letters
from traffic import store
from wire import eventually

PAIR = QUORUM | {"x-quorum-initial-group-size": 2, "x-queue-leader-locator": "client-local"}
PATH = "queues/%2F/orders"


def is_answered_soon(node, method, path):
    """Makes a request, and hangs up if it takes long."""
    with requests.Session() as session:
        session.trust_env = False
        try:
            session.request(method, f"{node.api.url}/api/{path}", auth=("guest", "guest"), timeout=2)
        except requests.Timeout:
            return False
    return True


def test_calls_that_failed_or_were_abandoned_do_not_run_when_the_majority_returns(cluster):
    node = cluster.nodes[0]
    ch = node.channel().confirm_select()
    ch.declare_queue("orders", PAIR)
    store(ch, "orders", "abc")
    members = node.api.get(PATH)["members"]
    partner = next(other for other in cluster.others(node) if other.name in members)
    leaving = [node.channel() for _ in range(2)]

    # The first purge reaches a leader that has yet to notice that it is alone.
    partner.signal(signal.SIGSTOP)
    with ThreadPoolExecutor() as pool:
        try:
            replies = [pool.submit(node.api.send, "DELETE", f"{PATH}/contents")]
            eventually(lambda: is_answered_soon(node, "GET", f"{PATH}/peek"), False)
            get = {"count": 1, "ackmode": "ack_requeue_false", "encoding": "auto"}
            publish = {"routing_key": "orders", "payload": "d", "properties": {}}
            calls = [
                ("DELETE", f"{PATH}?if-unused=true"),
                ("GET", f"{PATH}/peek"),
                ("POST", f"{PATH}/get", get),
                ("POST", f"{PATH}/replay", {}),
                ("POST", "exchanges/%2F/amq.default/publish", publish),
            ]
            replies += [pool.submit(node.api.send, *call) for call in calls]
            methods = [Queue.Purge(queue="orders"), Basic.Get(queue="orders", no_ack=True)]
            for client, method in zip(leaving, methods, strict=True):
                client.send(method)
                client.connection.drop()
            for reply in replies:
                assert reply.result().status_code == 503, reply.result().text
                assert "majority" in reply.result().text

            assert not is_answered_soon(node, "DELETE", f"{PATH}/contents")
            ch.assert_quiet()
        finally:
            partner.signal(signal.SIGCONT)

    # A publish that was not confirmed may be stored, as its error says.
    store(ch, "orders", "e")
    assert letters(ch.drain("orders")) in ("abce", "abcde")
