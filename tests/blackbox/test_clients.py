"""Unmodified client libraries. lapin has its own test, in Rust."""

import os
import subprocess
import sys
from pathlib import Path

import pika
import pytest
from pika.exceptions import NackError, UnroutableError

from clients import celery_app
from harness.broker import DIE_WITH_PARENT
from harness.patience import DEADLINE, wait_for

CLIENTS = Path(__file__).parent / "clients"


def run_amqplib(url, **variables):
    environment = os.environ | {"AMQP_URL": url} | variables
    subprocess.run(["node", CLIENTS / "amqplib.mjs"], env=environment, check=True, timeout=2 * DEADLINE)


@pytest.fixture
def connection(broker):
    with pika.BlockingConnection(pika.URLParameters(broker.amqp_url())) as opened:
        yield opened


def test_pika_works_through_a_queue_with_confirms_and_prefetch(connection):
    channel = connection.channel()
    channel.confirm_delivery()
    channel.queue_declare("work", durable=True, arguments={"x-max-length": 50, "x-overflow": "reject-publish"})
    bodies = [b"job %d" % number for number in range(50)]
    for body in bodies:
        channel.basic_publish("", "work", body, pika.BasicProperties(delivery_mode=2))
    with pytest.raises(NackError):
        channel.basic_publish("", "work", b"one too many")
    with pytest.raises(UnroutableError):
        channel.basic_publish("", "absent", b"", mandatory=True)

    channel.basic_qos(prefetch_count=5)
    deliveries = channel.consume("work", inactivity_timeout=DEADLINE)
    for expected in bodies:
        method, _, body = next(deliveries)
        assert body == expected
        channel.basic_ack(method.delivery_tag)
    channel.close()
    assert connection.channel().queue_declare("work", passive=True).method.message_count == 0


def test_pika_calls_a_procedure_and_renews_its_secret(connection):
    server, client, replies = connection.channel(), connection.channel(), []
    server.queue_declare("shout")
    server.basic_consume("shout", lambda ch, _, props, body: ch.basic_publish("", props.reply_to, body.upper()), True)
    client.basic_consume("amq.rabbitmq.reply-to", lambda *delivery: replies.append(delivery[-1]), True)
    connection.update_secret("guest", "renewed")
    client.basic_publish("", "shout", b"hello", pika.BasicProperties(reply_to="amq.rabbitmq.reply-to"))
    assert wait_for(lambda: connection.process_data_events() or replies, "the reply") == [b"HELLO"]


@pytest.mark.parametrize("query", ["", "?frameMax=4096"], ids=["default", "older default"])
def test_amqplib(broker, query):
    run_amqplib(broker.amqp_url() + query)


def test_amqplib_logs_in_by_certificate(new_broker, authority):
    broker = new_broker(authority.broker_config(ssl_cert_login_from="common_name")).start()
    broker.api.add_user("service")
    client = authority.issue("service")
    files = {"CA_FILE": authority.root.certificate, "CERT_FILE": client.certificate, "KEY_FILE": client.key}
    run_amqplib(f"amqps://localhost:{broker.ports['amqp/ssl']}", **files)


@pytest.fixture
def celery(broker):
    """The application, with a worker running."""
    command = [*DIE_WITH_PARENT, sys.executable, CLIENTS / "celery_app.py"]
    environment = os.environ | {"AMQP_URL": broker.amqp_url(), "C_FORCE_ROOT": "1"}
    with subprocess.Popen(command, env=environment) as worker, celery_app.create(broker.amqp_url()) as app:
        yield app
        worker.terminate()
        assert worker.wait(DEADLINE) == 0


def test_celery_worker_runs_retries_and_schedules_tasks(celery):
    add, flaky = celery.tasks["add"], celery.tasks["flaky"]
    sums = [add.delay(number, 1) for number in range(30)]
    # The worker raises its prefetch for each task that it holds for later.
    scheduled = [add.apply_async((number, 2), countdown=0.5) for number in range(12)]
    urgent, retried = add.apply_async((1, 1), queue="urgent", priority=9), flaky.delay()

    assert [result.get(2 * DEADLINE) for result in sums] == list(range(1, 31))
    assert [result.get(DEADLINE) for result in scheduled] == list(range(2, 14))
    assert (urgent.get(DEADLINE), retried.get(DEADLINE)) == (2, 2)
    assert celery.control.ping(["worker@test"], timeout=DEADLINE) == [{"worker@test": {"ok": "pong"}}]
