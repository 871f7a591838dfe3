"""`lepus migrate`, from one Lepus to another."""

import signal
import subprocess
from contextlib import ExitStack

import pytest

from harness.broker import BINARY, HOST, environment, lepus
from harness.patience import DEADLINE, wait_for
from steady import SteadyPublisher
from support import dead_letter_to
from traffic import KIB, MIB, PERSISTENT, number_of, numbered, read_all, store
from wire import eventually

QUORUM = {"x-queue-type": "quorum"}


@pytest.fixture
def old(broker):
    return broker


@pytest.fixture
def new(new_broker):
    return new_broker().start()


def url(broker, user="guest", password="guest"):
    return broker.management_url.replace("://", f"://{user}:{password}@")


def migrate(old, new, *flags):
    return lepus("migrate", "--from", url(old), "--data-dir", new.data_dir, *flags)


@pytest.fixture
def start_migration(tmp_path):
    """Starts the command in the background. `process.output()` is what it has printed."""
    with ExitStack() as cleanup:

        def start(old, new, *flags):
            path = tmp_path / "output"
            command = [BINARY, "migrate", "--from", url(old), "--data-dir", new.data_dir, *flags]
            with path.open("w") as file:
                process = subprocess.Popen(command, env=environment(), stdout=file, stderr=file)
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            process.output = path.read_text
            cleanup.callback(lambda: print(process.output()[-3000:]))
            return process

        yield start


def await_output(process, text):
    wait_for(lambda: text in process.output(), repr(text))


def fill(broker, queue, count, arguments=None, size_bytes=200, vhost="/", **flags):
    ch = broker.channel("guest", "guest", vhost).confirm_select()
    ch.declare_queue(queue, arguments, **flags)
    store(ch, queue, [numbered(number, size_bytes) for number in range(count)])
    ch.connection.close()


def depth(broker, queue, vhost="%2F"):
    return broker.api.send("GET", f"queues/{vhost}/{queue}").json().get("messages", 0)


def numbers(broker, queue):
    return [number_of(message) for message in read_all(broker.channel(), queue)]


def test_definitions_and_messages_arrive_as_they_were(old, new):
    old.api.add_user("billing")
    ch = old.channel("billing", "billing-pw").confirm_select()
    ch.declare_exchange("orders", "topic", durable=True)
    ch.declare_queue("work", dead_letter_to("dead") | {"x-max-priority": 5})
    ch.declare_queue("dead", dead_letter_to("deader"))
    ch.declare_queue("deader")
    ch.bind("work", "orders", "#")
    properties = {"user_id": "billing", "headers": {"CC": ["deader"]}, "expiration": "3600000"}
    for body, priority in (("rejected", 5), ("low", 1), ("high", 4)):
        ch.publish("orders", "eu.paid", body, priority=priority, delivery_mode=PERSISTENT, **properties)
    assert all(ch.outcomes())
    ch.reject(ch.get("work").tag, requeue=False)
    ch.await_ready("dead", 1)
    ch.connection.close()
    fill(old, "large", 3, QUORUM, 10 * MIB)
    fill(old, "unused", 3, auto_delete=True)

    def contents(broker, queue):
        fields = ("exchange", "routing_key", "properties", "payload")
        return [[each[field] for field in fields] for each in broker.api.get(f"queues/%2F/{queue}/peek")]

    before = {queue: contents(old, queue) for queue in ("work", "dead", "deader", "unused")}
    done = migrate(old, new, "--until-empty")
    assert (done.returncode, "can be turned off" in done.stdout) == (0, True), done
    assert {queue: contents(new, queue) for queue in before} == before
    assert numbers(new, "large") == [0, 1, 2]
    assert [queue["messages"] for queue in old.api.get("queues")] == [0] * 5

    ch = new.channel("billing", "billing-pw")
    ch.reject(ch.get("dead").tag, requeue=False)
    assert [death["queue"] for death in ch.await_get("deader").headers["x-death"]] == ["dead", "work"]


def test_a_dry_run_names_every_problem_and_the_backlog_and_changes_nothing(old, new_broker):
    new = new_broker("vhost_max = 1\n").start()
    fill(old, "work", 7)
    old.api.put("vhosts/shop")
    fill(old, "orders", 2, vhost="shop")
    old.api.grant("guest", "/", read="^$")
    before = [broker.api.get("definitions") for broker in (old, new)]
    for flags in (["--dry-run"], []):
        done = migrate(old, new, *flags)
        assert done.returncode == 65
        for text in ("To move: 9 messages", "vhost limit of 1", "queue 'orders'", "may not read queue 'work'"):
            assert text in done.stdout
    assert [broker.api.get("definitions") for broker in (old, new)] == before
    assert (depth(old, "work"), depth(old, "orders", "shop")) == (7, 2)


@pytest.mark.parametrize("target", ["lone", "cluster"])
def test_every_message_survives_kills_of_the_command_and_of_both_brokers(old, request, start_migration, target):
    new = request.getfixturevalue("new") if target == "lone" else request.getfixturevalue("cluster").nodes[0]
    ports = {"--amqp": old.ports["amqp"], "--management": old.ports["http"], "--prometheus": 0}
    old.flags = [part for flag, port in ports.items() for part in (flag, f"{HOST}:{port}")]
    queues = {"quorum": QUORUM, "priority": {"x-max-priority": 3}, "retry": {"x-message-ttl": 3_600_000}}
    for queue, arguments in queues.items():
        fill(old, queue, 12_000, arguments, KIB)

    def await_progress():
        goal = depth(new, "quorum") + 1
        wait_for(lambda: depth(new, "quorum") >= goal, "more to be moved")

    process = start_migration(old, new)
    with SteadyPublisher(old, "", "quorum", first=12_000) as publisher:
        await_progress()
        process.kill()
        process = start_migration(old, new, "--until-empty")
        await_output(process, "Moving messages")
        await_progress()
        new.crash()
        await_progress()
        await_output(process, "Still connected to the old broker: guest@")
        old.crash()
    assert process.wait(3 * DEADLINE) == 0
    for queue in queues:
        arrived = list(dict.fromkeys(numbers(new, queue)))
        expected = set(range(12_000)) | (publisher.confirmed if queue == "quorum" else set())
        assert (arrived == sorted(arrived), expected - set(arrived), depth(old, queue)) == (True, set(), 0)


def test_an_interrupt_repeats_nothing(old, new, start_migration):
    fill(old, "work", 30_000)
    process = start_migration(old, new, "--until-empty")
    wait_for(lambda: depth(new, "work"), "some to be moved")
    process.send_signal(signal.SIGINT)
    assert process.wait(DEADLINE) == 75
    assert migrate(old, new, "--until-empty").returncode == 0
    assert numbers(new, "work") == list(range(30_000))


@pytest.mark.parametrize("limit", [{"x-max-length": 10}, {"x-max-length-bytes": 2000}])
def test_a_length_limit_drops_nothing_on_the_way(old, new, start_migration, limit):
    fill(old, "work", 10, limit)
    process = start_migration(old, new)
    eventually(lambda: (depth(new, "work"), depth(old, "work")), (10, 0))
    store(old.channel().confirm_select(), "work", [numbered(number, 200) for number in range(10, 20)])
    await_output(process, "waiting for room")
    ch = new.channel()
    assert [number_of(ch.await_get("work", no_ack=True)) for _ in range(20)] == list(range(20))


def test_a_queue_does_not_expire_while_it_waits_for_its_consumer(old, new, start_migration):
    fill(old, "work", 3, {"x-expires": 4000})
    process = start_migration(old, new)
    await_output(process, "moved 3")
    new.channel().assert_quiet(6)
    assert depth(new, "work") == 3


def test_it_goes_on_until_the_last_client_has_switched(old, new, start_migration):
    consumer = old.channel().confirm_select()
    consumer.declare_queue("work")
    consumer.consume("work", no_ack=True)
    consumer.declare_queue("own", auto_delete=True)
    consumer.consume("own")
    process = start_migration(old, new, "--until-empty")
    await_output(process, "'work' in vhost '/': moved 0, left 0; still consumed by guest@")
    store(consumer, "work", ["for the old consumer"])
    assert consumer.delivery().text == "for the old consumer"

    publisher = old.channel().confirm_select()
    consumer.connection.close()
    publisher.declare_queue("late")
    for queue in ("work", "late"):
        store(publisher, queue, ["forwarded"])
        eventually(lambda queue=queue: depth(new, queue), 1)
    assert (process.poll(), "turned off" in process.output()) == (None, False)
    publisher.connection.close()
    assert process.wait(DEADLINE) == 0
    assert [queue["name"] for queue in new.api.get("queues")] == ["late", "work"]


def test_messages_in_a_delayed_exchange_are_named(old, new):
    ch = old.channel().confirm_select()
    ch.declare_exchange("later", "x-delayed-message", {"x-delayed-type": "fanout"}, durable=True)
    ch.publish("later", "", "tomorrow", headers={"x-delay": 86_400_000})
    assert ch.outcomes() == [True]
    ch.connection.close()
    done = migrate(old, new, "--until-empty")
    assert (done.returncode, "turned off" in done.stdout) == (75, False)
    assert "1 messages in delayed exchange 'later'" in done.stderr


def test_bridges_are_copied_paused_and_a_second_run_leaves_them_alone(old, new):
    value = {"src-uri": "amqp://", "src-queue": "in", "dest-uri": "amqp://", "dest-queue": "out"}
    old.api.put("parameters/shovel/%2F/move", {"value": value})
    done = migrate(old, new, "--until-empty")
    assert (done.returncode, "resume_bridges" in done.stdout) == (0, True)
    assert new.api.get("parameters/shovel/%2F/move")["value"] == value
    assert [each["state"] for each in new.api.get("shovels")] == ["paused"]
    assert new.ctl("resume_bridges").returncode == 0
    assert migrate(old, new, "--copy-only").returncode == 0
    eventually(lambda: [each["state"] for each in new.api.get("shovels")], ["running"])


def test_it_takes_only_the_chosen_vhosts_and_queues(old, new):
    old.api.put("vhosts/shop")
    old.api.add_user("elsewhere")
    for vhost, queue in (("/", "work"), ("shop", "orders"), ("shop", "mail")):
        fill(old, queue, 2, vhost=vhost)
    assert migrate(old, new, "--queue", "absent").returncode == 65
    assert migrate(old, new, "--queue", "orders", "--until-empty").returncode == 0
    assert (depth(new, "orders", "shop"), depth(old, "mail", "shop")) == (2, 2)
    assert migrate(old, new, "--vhost", "shop", "--until-empty").returncode == 0
    assert (depth(new, "mail", "shop"), depth(old, "work"), new.api.get("queues/%2F")) == (2, 2, [])
    assert [user["name"] for user in new.api.get("users")] == ["guest"]


def test_more_queues_than_connections_take_turns(old, new, start_migration):
    ch = old.channel().confirm_select()
    for number in range(130):
        ch.declare_queue(f"q{number}")
        ch.put(f"q{number}", ["one"])
    assert all(ch.outcomes())
    ch.connection.close()
    assert start_migration(old, new, "--until-empty").wait(2 * DEADLINE) == 0
    assert [queue["messages"] for queue in new.api.get("queues")] == [1] * 130


def test_the_copy_does_not_lock_the_migration_out(old, new):
    fill(old, "work", 2)
    old.api.add_user("admin", "administrator")
    new.api.put("users/admin", {"password": "another", "tags": "administrator"})
    new.api.grant("admin")
    arguments = ("migrate", "--from", url(old, "admin", "admin-pw"), "--to", url(new, "admin", "another"))
    assert lepus(*arguments, "--until-empty").returncode == 0
    assert depth(new, "work") == 2


def test_a_broker_cannot_be_migrated_to_itself_and_no_error_shows_a_password(old, new):
    assert migrate(old, old).returncode == 64
    refused = lepus("migrate", "--from", url(old, "guest", "s3cret"), "--data-dir", new.data_dir)
    assert (refused.returncode, "s3cret" in refused.stdout + refused.stderr) == (77, False)


@pytest.mark.parametrize("limit", [{"x-max-length": 10}, {"x-max-length-bytes": 2100}])
def test_interrupts_while_the_queue_is_full_spend_no_delivery_limit(old, new, start_migration, limit):
    arguments = QUORUM | limit | {"x-delivery-limit": 0}
    fill(old, "work", 10, arguments)
    fill(new, "work", 7, arguments)
    for _ in range(2):
        process = start_migration(old, new)
        await_output(process, "waiting for room")
        process.send_signal(signal.SIGINT)
        assert process.wait(DEADLINE) == 0
    assert (depth(old, "work"), depth(new, "work")) == (7, 10)


def test_an_idle_migration_is_not_in_the_way_of_an_exclusive_consumer(old, new, start_migration):
    fill(old, "work", 1)
    await_output(start_migration(old, new), "moved 1, left 0")
    ch = old.channel().confirm_select()
    ch.consume("work", exclusive=True)
    store(ch, "work", ["mine"])
    assert ch.delivery().text == "mine"


def test_a_queue_that_is_deleted_on_the_new_broker_is_copied_again(old, new, start_migration):
    fill(old, "work", 1)
    await_output(start_migration(old, new), "moved 1, left 0")
    new.api.delete("queues/%2F/work")
    fill(old, "work", 2)
    eventually(lambda: depth(new, "work"), 2)
