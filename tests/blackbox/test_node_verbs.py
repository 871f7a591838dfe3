"""The verbs with which scripts, probes and Ansible look after a node."""

import json
import re
import signal

import pytest

from harness.api import fetch
from harness.broker import lepus
from harness.patience import wait_for
from support import QUORUM
from traffic import assert_served, store


def ok(broker, *arguments):
    done = broker.ctl(*arguments)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(("close", "reopen"), [("drain", "revive"), ("suspend_listeners", "resume_listeners")])
def test_closed_port_refuses_connections_and_opens_again_at_the_same_number(broker, ch, close, reopen):
    readiness = f"{broker.management_url}/api/health/checks/ready-to-serve-clients"
    for _ in range(2):
        ok(broker, close)
        with pytest.raises(ConnectionRefusedError):
            broker.dial()
        assert fetch("GET", readiness).status_code == 503
        if close == "suspend_listeners":
            ch.declare_queue("still-connected")
        ok(broker, reopen)
        assert fetch("GET", readiness).status_code == 200
        assert_served(broker)


def test_log_level_changes_and_the_file_is_opened_again(new_broker):
    broker = new_broker("log.file = true\n").start()
    file = broker.data_dir / "lepus.log"
    assert ok(broker, "log_location").strip() == str(file)
    assert broker.ctl("set_log_level", "loud").returncode == 69

    def logs_a_refusal():
        before = file.read_text()
        assert broker.api.send("GET", "overview", auth=("guest", "wrong")).status_code == 401
        return file.read_text() != before

    ok(broker, "set_log_level", "error")
    assert not logs_a_refusal()
    ok(broker, "set_log_level", "info")
    for reopen in (lambda: ok(broker, "rotate_logs"), lambda: broker.signal(signal.SIGHUP)):
        file.rename(file.with_suffix(".old"))
        reopen()
        wait_for(lambda: file.exists() and logs_a_refusal(), "the new file")


def test_report_and_memory_breakdown_describe_the_node(broker, ch):
    broker.api.put("vhosts/shop")
    broker.api.put("queues/shop/orders", {})
    report = ok(broker, "report")
    assert re.search(r"# list_queues in vhost shop\n\nname\t.*\norders\t", report)
    assert "Lepus version" in report
    parts = json.loads(ok(broker, "memory_breakdown", "--formatter", "json"))
    assert sum(part["percentage"] for part in parts.values()) == pytest.approx(100, abs=1)
    ok(broker, "post_upgrade")
    ok(broker, "set_vhost_tags", "shop", "a", "b")
    assert broker.api.get("vhosts/shop")["tags"] == ["a", "b"]


def test_plugins_settle_as_ansible_drives_them(new_broker, tmp_path):
    file = tmp_path / "enabled_plugins"
    variables = {"RABBITMQ_ENABLED_PLUGINS_FILE": str(file)}

    def plugins(*arguments):
        return lepus("ctl", "-q", "plugins", *arguments, env=variables)

    file.write_text("%% From the old host.\n[rabbitmq_management,\n 'rabbitmq_top'].\n")
    assert "lacks the plugin rabbitmq_top" in new_broker(env=variables).start().log
    assert plugins("list", "-E", "-m").stdout.split() == ["rabbitmq_management"]
    assert plugins("enable", "--online", "rabbitmq_prometheus").returncode == 0
    assert plugins("disable", "--online", "rabbitmq_management", "rabbitmq_top").returncode == 0
    assert plugins("enable", "--online", "rabbitmq_top").returncode == 69
    assert plugins("list", "-E", "-m").stdout.split() == ["rabbitmq_prometheus"]
    assert file.read_text() == "[rabbitmq_prometheus].\n"


def test_raft_metrics_show_an_election_and_a_replica_that_has_caught_up(cluster):
    channel = cluster.nodes[0].channel().confirm_select()
    channel.declare_queue("q", QUORUM)
    store(channel, "q", "abc")
    leader = cluster.named(cluster.nodes[0].api.get("queues/%2F/q")["leader"])
    follower = cluster.others(leader)[0]

    def read(node, name):
        page = fetch("GET", f"{node.prometheus_url}/metrics/per-object").text
        return int(re.search(rf'rabbitmq_raft_{name}{{vhost="/",queue="q"}} (\d+)', page)[1])

    wait_for(lambda: read(follower, "last_applied") == read(leader, "commit_index") > 0, "the follower")
    term = read(follower, "term")
    leader.kill()
    wait_for(lambda: read(follower, "term") > term, "an election")
    rows = follower.api.get("queues/quorum/%2F/q/status")
    assert [row["Node Name"] for row in rows if row["Term"]] == [follower.name]


def test_plugins_are_not_written_through_a_symbolic_link(tmp_path):
    other = tmp_path / "other"
    other.write_text("[].\n")
    link = tmp_path / "enabled_plugins"
    link.symlink_to(other)
    variables = {"RABBITMQ_ENABLED_PLUGINS_FILE": str(link)}
    outcome = lepus("ctl", "plugins", "enable", "--offline", "rabbitmq_prometheus", env=variables)
    assert "cannot write" in outcome.stderr
    assert other.read_text() == "[].\n"


def test_closed_listener_is_not_reported(new_broker):
    broker = new_broker().start()
    broker.api.delete("node/listeners")
    assert "amqp" not in [listener["protocol"] for listener in broker.api.get("overview")["listeners"]]
