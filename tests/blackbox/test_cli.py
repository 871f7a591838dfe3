"""`lepus ctl` against a real broker, read as scripts and Ansible read rabbitmqctl."""

import csv
import json
import stat
import subprocess
from pathlib import Path

import pytest

from harness.api import Api
from harness.broker import BINARY, environment, lepus
from harness.patience import DEADLINE, wait_for
from support import QUORUM, dead_letter_to, letters
from traffic import store
from wire import ConnectionClosed, Disconnected


class Ctl:
    """Runs verbs with -q against one broker."""

    def __init__(self, broker):
        self.broker = broker

    def __call__(self, *arguments, **options):
        result = self.broker.ctl("-q", *arguments, **options)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def rows(self, *arguments):
        return [line.split("\t") for line in self(*arguments).splitlines()]

    def json(self, *arguments):
        return json.loads(self(*arguments, "--formatter", "json"))

    def fails(self, status, *arguments, **options):
        result = self.broker.ctl("-q", *arguments, **options)
        assert (result.returncode, result.stdout) == (status, ""), result.stderr
        assert result.stderr
        return result.stderr


@pytest.fixture
def ctl(broker):
    return Ctl(broker)


def farewell(channel):
    """The `connection.close` that the broker sends."""
    with pytest.raises(ConnectionClosed) as closed:
        channel.await_close()
    return closed.value.close


def test_status_has_what_ansible_reads(broker, ctl):
    assert "\nRabbitMQ version: 4.2.5\n" in ctl("status")
    status = ctl.json("status")
    assert (status["pid"], status["alarms"], status["is_under_maintenance"]) == (broker.pid, [], False)
    assert status["rabbitmq_version"] == ctl("version").strip() == ctl("server_version").strip()
    assert isinstance(status["uptime"], int)
    assert Path(status["data_directory"]) == broker.data_dir
    assert ctl.rows("list_feature_flags")[0] == ["name", "state"]
    assert ctl("enable_feature_flag", "all") == ctl("await_startup") == ""


def test_stop_returns_once_the_broker_has_exited_and_then_every_check_fails(broker, ch, ctl):
    assert ctl("stop") == ""
    assert Path(f"/proc/{broker.pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    assert farewell(ch).reply_code == 320
    assert broker.await_exit() == 0
    for verb in (["status"], ["ping"], ["check_running"], ["list_queues"], ["await_startup", "-t", "1"]):
        assert "control.sock" in ctl.fails(69, *verb)


def test_data_directory_archived_after_stop_restores_elsewhere(broker, ch, ctl, new_broker):
    ch.declare_queue("orders")
    store(ch, "orders", "abc")
    ctl("stop")
    restored = new_broker(shards=1)
    archive = restored.home / "lepus.tar"
    subprocess.run(["tar", "-C", broker.home, "-cSf", archive, "data"], check=True)
    subprocess.run(["tar", "-C", restored.home, "-xpf", archive], check=True)
    assert letters(restored.start().channel().drain("orders")) == "abc"
    assert broker.await_exit() == 0


def test_control_socket_is_the_owners_alone_and_works_at_any_depth(new_broker):
    broker = new_broker()
    broker.data_dir = broker.home / ("deep" * 40)
    assert Ctl(broker.start())("ping") == "Ping succeeded\n"
    assert stat.S_IMODE((broker.data_dir / "control.sock").stat().st_mode) & 0o077 == 0


def test_users_and_passwords(broker, ctl):
    assert ctl("add_user", "ann/é", input="\ufefffirst\r\n") == ""
    assert "already exists" in ctl.fails(70, "add_user", "ann/é", "other")
    ctl("set_user_tags", "ann/é", "monitoring", "policymaker")
    assert ctl("authenticate_user", "ann/é", "first") == "Success\n"

    ctl("change_password", "ann/é", "second")
    ctl.fails(65, "authenticate_user", "ann/é", "first")
    assert Api(broker.management_url, "ann/é", "second").get("whoami")["name"] == "ann/é"
    assert ctl.rows("list_users") == [
        ["user", "tags"],
        ["ann/é", "[monitoring, policymaker]"],
        ["guest", "[administrator]"],
    ]
    assert {"user": "guest", "tags": ["administrator"]} in ctl.json("list_users")

    ctl("clear_password", "ann/é")
    ctl("set_user_tags", "ann/é")
    ctl.fails(65, "authenticate_user", "ann/é", "second")
    ctl.fails(65, "authenticate_user", "ann/é", "")
    assert ctl("delete_user", "ann/é") == ctl("delete_user", "ann/é") == ""
    ctl.fails(67, "change_password", "ann/é", "third")


def test_hashed_password_logs_in(broker, ctl):
    ctl("add_user", "bot", ctl("hash_password", "s3cret").strip(), "--pre-hashed-password")
    ctl("set_permissions_globally", "bot", ".*", ".*", ".*")
    assert broker.channel("bot", "s3cret").declare_queue("q").queue == "q"


def test_permissions(ctl):
    ctl("add_user", "bot", "")
    ctl("add_vhost", "shop")
    assert "does not exist" in ctl.fails(69, "set_permissions", "-p", "absent", "bot", "", "", "")
    ctl.fails(69, "set_permissions", "bot", "(", "", "")
    ctl("-p", "shop", "set_permissions", "bot", r"^a\.", ".*", "")
    assert ["bot", r"^a\.", ".*", ""] in ctl.rows("list_permissions", "-p", "shop")
    assert ctl.json("list_user_permissions", "bot") == [
        {"vhost": "shop", "configure": r"^a\.", "write": ".*", "read": ""}
    ]

    for exchange in ("amq.topic", "events"):
        ctl("set_topic_permissions", "-p", "shop", "bot", exchange, "^w", "^r")
    ctl("clear_topic_permissions", "-p", "shop", "bot", "events")
    expected = [["vhost", "exchange", "write", "read"], ["shop", "amq.topic", "^w", "^r"]]
    assert ctl.rows("list_user_topic_permissions", "bot") == expected
    assert ctl.rows("list_topic_permissions", "-p", "shop")[1] == ["bot", "amq.topic", "^w", "^r"]

    ctl("clear_topic_permissions", "-p", "shop", "bot")
    ctl("clear_permissions", "-p", "shop", "bot")
    assert ctl.json("list_user_topic_permissions", "bot") == ctl.json("list_user_permissions", "bot") == []


def test_vhosts_keep_what_a_verb_does_not_name(ctl):
    ctl("add_vhost", "shop", "--description", "The shop", "--tags", "a,b")
    ctl("add_vhost", "shop")
    ctl("update_vhost_metadata", "shop", "--default-queue-type", "quorum")
    ctl("trace_on", "-p", "shop")
    assert ["shop", "true"] in ctl.rows("list_vhosts", "name", "tracing")
    ctl("trace_off", "-p", "shop")
    columns = ("name", "tracing", "description", "tags", "default_queue_type")
    assert ["shop", "false", "The shop", "[a, b]", "quorum"] in ctl.rows("list_vhosts", *columns)

    ctl("enable_vhost_protection_from_deletion", "shop")
    ctl.fails(69, "delete_vhost", "shop")
    ctl("disable_vhost_protection_from_deletion", "shop")
    ctl("delete_vhost", "shop")
    ctl.fails(65, "delete_vhost", "shop")
    ctl.fails(64, "delete_vhost", "")


def test_limits(ctl):
    assert ctl("list_user_limits", "--user", "guest") == "{}\n"
    ctl("set_user_limits", "guest", '{"max-connections": 5, "max-channels": 6}')
    ctl("clear_user_limits", "guest", "max-channels")
    assert ctl("list_user_limits", "--user", "guest") == '{"max-connections":5}\n'

    ctl("set_vhost_limits", '{"max-connections": 7}')
    ctl("set_vhost_limits", '{"max-queues": 100}')
    ctl.fails(69, "set_vhost_limits", '{"max-queues": 1, "max-typos": 1}')
    assert ctl("list_vhost_limits") == '{"max-queues":100}\n'
    assert ctl.rows("list_vhost_limits", "--global") == [["vhost", "limits"], ["/", '{"max-queues":100}']]
    ctl("clear_vhost_limits")
    assert ctl("list_vhost_limits") == "{}\n"


@pytest.mark.parametrize("kind", ["", "operator_"])
def test_policies(ch, ctl, kind):
    ch.declare_queue("orders")
    ctl(f"set_{kind}policy", "cap", "^orders$", '{"max-length": 3}', "--priority", "-2", "--apply-to", "queues")
    assert ctl.rows(f"list_{kind}policies") == [
        ["vhost", "name", "pattern", "apply-to", "definition", "priority"],
        ["/", "cap", "^orders$", "queues", '{"max-length":3}', "-2"],
    ]
    assert ctl("list_queues", "-s", f"{kind}policy") == "cap\n"
    assert "not JSON" in ctl.fails(69, f"set_{kind}policy", "bad", ".", "{")
    assert "max-lenght" in ctl.fails(69, f"set_{kind}policy", "bad", ".", '{"max-lenght": 1}')
    ctl(f"clear_{kind}policy", "cap")
    ctl.fails(69, f"clear_{kind}policy", "cap")


def test_parameters(ctl):
    ctl("set_global_parameter", "region", '{"name": "eu"}')
    assert ["region", '{"name":"eu"}'] in ctl.rows("list_global_parameters")
    ctl("clear_global_parameter", "region")
    ctl.fails(69, "clear_global_parameter", "region")
    assert ctl.json("list_parameters") == []
    ctl.fails(69, "clear_parameter", "shovel", "absent")
    ctl("set_cluster_name", "shop")
    assert "Cluster name: shop\n" in ctl("cluster_status")


def test_queue_list_in_every_format(broker, ch, ctl):
    assert ctl("list_queues") == ""
    name = 'tab\tand "quote"'
    ch.declare_queue(name, QUORUM)
    ch.put(name, "abc")
    ch.await_ready(name, 3)

    row = 'tab\\tand "quote"\t3\n'
    assert broker.ctl("list_queues").stdout == f"Listing queues for vhost / ...\nname\tmessages\n{row}"
    assert (ctl("list_queues"), ctl("list_queues", "-s")) == (f"name\tmessages\n{row}", row)
    assert ctl("list_queues", "-s", "arguments", "durable") == '[{"x-queue-type","quorum"}]\ttrue\n'
    assert ctl.json("list_queues") == [{"name": name, "messages": 3}]
    as_csv = ctl("list_queues", "--formatter", "csv").splitlines()
    assert list(csv.reader(as_csv)) == [["name", "messages"], [name, "3"]]
    assert "│ leader " in ctl("quorum_status", name)
    ctl.fails(64, "list_queues", "colour")
    ctl.fails(65, "list_queues", "-p", "absent")


def test_purge_and_delete(ch, ctl):
    ch.declare_queue("q")
    ch.put("q", "abc")
    ch.await_ready("q", 3)
    assert (ctl("purge_queue", "q"), ch.ready("q")) == ("", 0)
    ch.put("q", "de")
    ch.await_ready("q", 2)
    ctl.fails(69, "delete_queue", "q", "--if-empty")
    assert ctl("delete_queue", "q") == "Queue was successfully deleted with 2 ready messages\n"
    ctl.fails(65, "purge_queue", "q")
    ctl.fails(64, "delete_queue", "q")


def test_exchanges_bindings_and_clients(ch, ctl):
    ch.declare_queue("q")
    ch.bind("q", "amq.topic", "a.#")
    ch.qos(7)
    ch.consume("q", "worker")
    assert ["amq.topic", "topic"] in ctl.rows("list_exchanges")
    assert ["amq.topic", "exchange", "q", "queue", "a.#", "[]"] in ctl.rows("list_bindings")

    [consumer], [channel] = ctl.json("list_consumers"), ctl.json("list_channels")
    assert (consumer["queue_name"], consumer["consumer_tag"], consumer["prefetch_count"]) == ("q", "worker", 7)
    assert (channel["pid"], channel["user"], channel["consumer_count"]) == (consumer["channel_pid"], "guest", 1)
    [connection] = ctl.json("list_connections", "pid", "peer_host", "state")
    assert (connection["peer_host"], connection["state"]) == ("127.0.0.1", "running")

    ctl("close_connection", connection["pid"], "moving house")
    closed = farewell(ch)
    assert (closed.reply_code, "moving house" in closed.reply_text) == (320, True)
    ctl.fails(69, "close_connection", "absent", "why")


def test_close_all_connections_keeps_to_its_vhost(broker, ch, ctl):
    ctl("add_vhost", "shop")
    ctl("set_permissions", "-p", "shop", "guest", ".*", ".*", ".*")
    doomed = broker.channel("guest", "guest", "shop")
    assert ctl("close_all_connections", "-p", "shop", "bye") == "Closed 1 connections\n"
    assert farewell(doomed).reply_code == 320
    assert ch.declare_queue("q").queue == "q"


def test_definitions_move_to_another_broker(ch, ctl, new_broker, tmp_path):
    ch.declare_queue("orders")
    file = tmp_path / "definitions.json"
    assert ctl("export_definitions", file) == ""
    assert (stat.S_IMODE(file.stat().st_mode), list(tmp_path.iterdir())) == (0o600, [file])
    assert json.loads(ctl("export_definitions", "-")) == json.loads(file.read_text())

    other = Ctl(new_broker().start())
    assert "orders" in other("import_definitions", "--dry-run", file)
    assert other("list_queues") == ""
    file.write_bytes(file.read_text().encode("utf-8-sig"))
    assert other("import_definitions", file) == ""
    assert other("list_queues", "-s", "name") == "orders\n"
    assert other("import_definitions", "--dry-run", file) == "Nothing would change\n"
    other.fails(65, "import_definitions", input="not JSON")
    other.fails(65, "import_definitions", tmp_path / "absent")


@pytest.mark.parametrize(
    ("verb", "raised", "cleared", "line"),
    [
        ("set_vm_memory_high_watermark", ["absolute", "1kB"], ["0.9"], "Memory alarm on node"),
        ("set_disk_free_limit", ["900TB"], ["mem_relative", "0.0"], "Free disk space alarm on node"),
    ],
)
def test_new_limit_applies_at_once_and_the_checks_show_its_alarm(ctl, verb, raised, cleared, line):
    assert ctl(verb, *raised) == ""
    wait_for(lambda: line in ctl("alarms"), "the alarm")
    assert line in ctl.fails(69, "check_local_alarms")
    assert len(ctl.json("status")["alarms"]) == 1
    ctl(verb, *cleared)
    wait_for(lambda: "no alarms" in ctl("alarms"), "the alarm to clear")
    ctl("check_local_alarms")
    ctl.fails(65, verb, "plenty")


def test_health_checks(broker, ctl):
    port = str(broker.ports["amqp"])
    assert f"Interface: 127.0.0.1, port: {port}, protocol: amqp, purpose: " in ctl("listeners")
    assert port in ctl("check_port_connectivity")
    for check in (
        ["check_running"],
        ["check_virtual_hosts"],
        ["check_port_listener", port],
        ["check_protocol_listener", "prometheus"],
        ["check_certificate_expiration"],
        ["check_if_node_is_quorum_critical"],
        ["await_online_quorum_plus_one"],
        ["rebalance", "all"],
    ):
        assert ctl(*check).count("\n") == 1
    ctl.fails(69, "check_port_listener", "1")
    ctl.fails(69, "check_protocol_listener", "mqtt")


def test_expiring_certificate_is_named(new_broker, authority):
    config = authority.broker_config()
    authority.issue("server", days=10)
    ctl = Ctl(new_broker(config).start())
    assert "server.pem" in ctl.fails(69, "check_certificate_expiration", "--within", "1", "--unit", "months")
    ctl("check_certificate_expiration", "--within", "2", "--unit", "days")


def test_drain_turns_clients_away_until_revive(broker, ch, ctl):
    ctl("drain")
    assert farewell(ch).reply_code == 320
    assert ctl.json("status")["is_under_maintenance"]
    ctl("check_running")
    with pytest.raises((ConnectionClosed, Disconnected, OSError)):
        broker.connect()
    ctl("revive")
    assert broker.channel().declare_queue("q").queue == "q"


def test_url_needs_a_login_that_may_do_the_thing(broker):
    def remote(login, *verb):
        return lepus("ctl", "-q", *verb, env={"LEPUS_URL": broker.management_url.replace("//", f"//{login}@")})

    broker.api.put("users/watcher", {"password": "p#@/ss", "tags": "monitoring"})
    assert remote("watcher:p%23%40%2Fss", "ping").stdout == "Ping succeeded\n"
    assert remote("watcher:p%23%40%2Fss", "add_vhost", "v").returncode == 77
    refused = remote("watcher:hunter2", "ping")
    assert (refused.returncode, "hunter2" in refused.stderr) == (77, False)
    assert remote("guest:guest", "stop").returncode == 64


def test_url_over_tls_checks_the_certificate(new_broker, authority):
    server = authority.issue("server")
    files = f"management.ssl.certfile = {server.certificate}\nmanagement.ssl.keyfile = {server.key}"
    broker = new_broker(f"management.ssl.ip = 127.0.0.1\nmanagement.ssl.port = 0\n{files}").start()
    ping = ("ctl", "--url", f"https://127.0.0.1:{broker.ports['https']}", "ping")
    assert lepus(*ping, "--cacert", authority.root.certificate).returncode == 0
    assert "certificate" in lepus(*ping).stderr


def test_verb_meant_for_another_host_does_not_touch_this_broker(ctl):
    assert "--url" in ctl.fails(69, "-n", "rabbit@elsewhere.invalid", "stop")
    assert ctl("-n", "rabbit", "ping") == ctl("-n", "rabbit@localhost", "ping")


def test_links_act_as_rabbitmqs_programs(broker, tmp_path):
    def run(program, *arguments):
        if not (link := tmp_path / program).exists():
            link.symlink_to(BINARY)
        env = environment({"LEPUS_DATA_DIR": str(broker.data_dir)})
        return subprocess.run([link, *arguments], env=env, capture_output=True, text=True, timeout=DEADLINE)

    assert run("rabbitmqctl", "-s", "list_vhosts").stdout == "/\n"
    assert run("rabbitmq-diagnostics", "-q", "ping").stdout == "Ping succeeded\n"
    assert run("rabbitmq-queues", "check_if_node_is_quorum_critical").returncode == 0
    assert run("rabbitmq-upgrade", "await_online_quorum_plus_one").returncode == 0
    assert run("rabbitmqctl", "no_such_verb").returncode == 64

    banner, *names = run("rabbitmq-plugins", "list", "-E", "-m").stdout.splitlines()
    assert (banner.startswith("Listing plugins"), "rabbitmq_management" in names) == (True, True)
    assert run("rabbitmq-plugins", "-q", "enable", "--offline", "rabbitmq_prometheus").returncode == 0
    assert "no plugins" in run("rabbitmq-plugins", "enable", "rabbitmq_mqtt").stderr
    for verb in (["eval", "node()."], ["stop_app"]):
        assert "Erlang" in run("rabbitmqctl", *verb).stderr


def test_help_has_examples_and_completions_know_the_verbs():
    for command in ([], ["ctl"], ["ctl", "set_policy"], ["doctor"], ["check-config"]):
        result = lepus(*command, "--help", env={"LEPUS_URL": "http://ann:hunter2@localhost"})
        assert (result.returncode, "Example" in result.stdout, "hunter2" in result.stdout) == (0, True, False)
    script = lepus("completions", "bash").stdout
    script += '\nCOMP_WORDS=(lepus ctl list_que); COMP_CWORD=2; _lepus lepus list_que ctl; echo "${COMPREPLY[@]}"'
    assert subprocess.check_output(["bash"], input=script, text=True, timeout=DEADLINE) == "list_queues\n"


def test_dead_letters_are_found_peeked_at_and_replayed(ch, ctl):
    ch.declare_queue("dead")
    ch.declare_queue("work", dead_letter_to("dead"))
    ch.put("work", "abc")
    for _ in range(3):
        ch.reject(ch.await_get("work").tag, requeue=False)
    ch.await_ready("dead", 3)

    wait_for(lambda: ["dead_letters_waiting", "/", "dead"] in [row[:3] for row in ctl.rows("findings")], "the finding")
    assert [row[-1] for row in ctl.rows("peek", "dead", "--offset", "1")] == ["payload", "b", "c"]
    assert ctl.json("peek", "dead", "--count", "1")[0]["properties"]["headers"]["x-death"][0]["queue"] == "work"
    assert ctl("replay", "dead", "--count", "1") == "Replayed 1, skipped 0\n"
    assert ctl.json("replay", "dead")["replayed"] == 2
    assert letters(ch.drain("work")) == "abc"
    ctl.fails(65, "peek", "absent")


def test_explain_and_topology_show_the_routes(ch, ctl):
    ch.declare_exchange("events", "topic")
    ch.declare_queue("orders", dead_letter_to("dead"))
    ch.bind("orders", "events", "order.*")
    ch.bind("orders", "events", "refund.*")
    assert ctl("explain", "events", "order.paid").splitlines() == [
        "exchange events",
        "  matches   'order.*' -> queue orders",
        "  no match  'refund.*' -> queue orders",
        "Reaches [orders]",
    ]
    assert ctl("explain", "", "absent").endswith("Reaches no queue\n")
    assert ch.ready("orders") == 0

    for drawing in (ctl("topology"), ctl("topology", "--queue", "orders")):
        assert "exchange events (topic)\n  'order.*' -> queue orders\n" in drawing
        assert "queue orders (0 messages, 0 consumers)\n  dead letters as 'dead' -> exchange amq.default\n" in drawing
