"""Access control beyond RabbitMQ's: a revocation takes effect at once."""

import base64
import hashlib

import pytest
from pika.spec import Basic

from harness.patience import wait_for
from support import channel_error, connection_error, letters
from traffic import await_connection_close, store
from wire import ChannelClosed, Closed, eventually


@pytest.fixture
def app(broker, ch):
    """A channel of the user `app`, who may do anything so far."""
    ch.declare_queue("orders")
    ch.declare_queue("news")
    broker.api.add_user("app")
    return broker.channel("app", "app-pw").confirm_select()


@pytest.mark.parametrize("no_ack", [False, True], ids=["acks", "no-ack"])
def test_revoking_read_stops_a_running_consumer_and_spares_the_others(broker, ch, app, no_ack):
    app.consume("orders", no_ack=no_ack)
    allowed = app.connection.channel()
    allowed.consume("news")
    store(ch, "orders", "a")
    assert app.delivery().text == "a"

    broker.api.grant("app", read="^news$")
    store(ch, "orders", "b")
    store(ch, "news", "c")
    with pytest.raises(ChannelClosed, match="403 ACCESS_REFUSED.*orders"):
        app.delivery()
    assert allowed.delivery().text == "c"
    assert ch.consumers("news") == 1
    eventually(lambda: ch.consumers("orders"), 0)
    # Without acks, "a" is gone for good. The message that was withheld is not.
    expected = "b" if no_ack else "ab"
    assert letters(ch.collect("orders", len(expected))) == expected


def test_revoking_write_stops_a_channel_that_has_been_publishing(broker, ch, app):
    store(app, "orders", "a")
    broker.api.grant("app", write="^$")
    with channel_error(403, Basic.Publish):
        store(app, "orders", "b")
    assert letters(ch.drain("orders")) == "a"


def test_revoking_a_topic_stops_a_channel_that_has_been_using_it(broker, ch, app):
    ch.bind("orders", "amq.topic", "#")
    app.publish("amq.topic", "eu.order", "a")
    assert all(app.outcomes())
    broker.api.put("topic-permissions/%2F/app", {"exchange": "amq.topic", "write": "^us\\.", "read": ".*"})
    with channel_error(403, Basic.Publish):
        app.publish("amq.topic", "eu.order", "b")
        app.outcomes()
    assert letters(ch.drain("orders")) == "a"


def test_clearing_all_permissions_stops_a_running_consumer(broker, ch, app):
    app.consume("orders")
    broker.api.delete("permissions/%2F/app")
    store(ch, "orders", "a")
    with pytest.raises(Closed):
        app.delivery()
    assert letters(ch.collect("orders", 1)) == "a"


def test_change_that_still_allows_a_consumer_leaves_it_running(broker, ch, app):
    app.consume("orders")
    broker.api.grant("app", configure="^$", write="^$", read="^(?!news)")
    store(ch, "orders", "a")
    assert app.delivery().text == "a"


def test_deleted_user_is_gone_for_good(broker, app):
    broker.api.delete("users/app")
    assert await_connection_close(app.connection).reply_code == 320
    with connection_error(403, None):
        broker.crash().connect("app", "app-pw")


def test_pattern_that_backtracks_without_end_refuses_instead_of_stalling(broker, app):
    broker.api.grant("app", configure="^(a|a)*(?=b)\\1$")
    with pytest.raises(ChannelClosed, match="403"):
        app.declare_queue("a" * 200)


def test_imported_md5_hash_logs_in(broker):
    salted = base64.b64encode(b"salt" + hashlib.md5(b"salt" + b"old-secret").digest()).decode()
    user = {"name": "old", "password_hash": salted, "hashing_algorithm": "rabbit_password_hashing_md5", "tags": []}
    broker.api.post("definitions", {"users": [user]})
    broker.api.grant("old")
    broker.channel("old", "old-secret").sync()


def test_secrets_stay_out_of_the_log(new_broker):
    broker = new_broker("log.console.level = debug\ndefault_user = root\ndefault_pass = seeded-secret").start()
    api = broker.api
    api.user, api.password = "root", "seeded-secret"
    api.put("users/app", {"password": "stored-secret", "tags": ""})
    assert api.send("GET", "whoami", auth=("app", "mistyped-secret")).status_code == 401
    with connection_error(403, None):
        broker.connect("app", "mistyped-secret")
    broker.stop()
    assert "app" in broker.log and "-secret" not in broker.log


def test_node_that_missed_a_revocation_hands_out_only_older_messages(new_cluster):
    cluster = new_cluster(proxied=True).start()
    a, _, cut = cluster.nodes
    a.api.add_user("app")
    publisher = cut.channel().confirm_select()
    publisher.declare_queue("orders", {"x-queue-leader-locator": "client-local"})
    store(publisher, "orders", "ab")
    cluster.isolate(cut)
    a.api.grant("app", read="^$")

    # Without confirms, a publish takes the last known route once its wait for the lease is over.
    publisher.connection.channel().put("orders", "c")
    wait_for(lambda: cut.api.get("queues/%2F/orders")["messages"] == 3, "the publish to be routed", 20)
    get_all = {"count": 3, "ackmode": "ack_requeue_false", "encoding": "auto"}
    assert cut.api.send("POST", "queues/%2F/orders/get", get_all).status_code == 503
    app = cut.channel("app", "app-pw")
    app.consume("orders", no_ack=True)
    assert letters(app.exactly(2)) == "ab"

    cluster.heal()
    with pytest.raises(ChannelClosed, match="403 ACCESS_REFUSED.*orders"):
        app.delivery()
    assert letters(cut.channel().collect("orders", 1)) == "c"
