"""Configuration as a starting broker, `lepus check-config` and `lepus doctor` read it."""

import json
import re
import socket
import ssl
import subprocess

import pytest

from harness.api import Api, fetch
from harness.broker import BINARY, HOST, REPOSITORY, environment, lepus
from harness.certificates import Identity
from wire import ConnectionClosed

SAMPLES = REPOSITORY / "tests/conformance/operations/samples"


@pytest.fixture
def check(tmp_path):
    """Runs check-config on a file with the given text or bytes."""

    def run(content, **env):
        (file := tmp_path / "rabbitmq.conf").write_bytes(content if isinstance(content, bytes) else content.encode())
        return lepus("check-config", file, env=env)

    return run


@pytest.fixture
def sample_env(authority):
    authority.issue("server")
    ports = dict.fromkeys(["AMQP_PORT", "AMQPS_PORT", "MANAGEMENT_PORT", "PROMETHEUS_PORT"], "0")
    return ports | {"TLS_DIR": str(authority.folder), "DEFINITIONS_FILE": str(SAMPLES / "definitions.json")}


def settings(result):
    assert result.returncode == 0, result.stderr
    return dict(line.split(" = ", 1) for line in result.stdout.splitlines())


def openssl(*arguments):
    subprocess.run(["openssl", *arguments], check=True, capture_output=True)


def speaks_amqp(broker, context):
    """Whether the TLS listener answers an AMQP header. TLS 1.3 refuses a client only after its handshake."""
    with socket.create_connection((HOST, broker.ports["amqp/ssl"]), timeout=30) as plain:
        try:
            with context.wrap_socket(plain, server_hostname="localhost") as tls:
                tls.sendall(b"AMQP\0\0\x09\x01")
                return tls.recv(1) == b"\x01"
        except (ssl.SSLError, ConnectionError):
            return False


def test_sample_configuration_boots_as_it_is(new_broker, sample_env):
    broker = new_broker((SAMPLES / "rabbitmq.conf").read_text(), env=sample_env, flags=()).start()
    assert set(broker.ports) == {"amqp", "amqp/ssl", "http", "http/prometheus"}

    events = [json.loads(line) for line in broker.log.splitlines()]
    assert all({"time", "level", "msg"} <= set(event) for event in events)
    idle = [found for event in events for found in re.findall(r"(\S+) has no effect", event["msg"])]
    assert idle == ["num_acceptors.tcp", "cluster_partition_handling", "queue_leader_locator"]

    defined = {user["name"] for user in json.loads((SAMPLES / "definitions.json").read_text())["users"]}
    assert {user["user"] for user in json.loads(broker.ctl("list_users", "--formatter", "json").stdout)} == defined
    status = json.loads(broker.ctl("cluster_status", "--formatter", "json").stdout)
    assert status["cluster_name"] == "shop-prod"


def test_sample_saved_on_windows_gives_the_same_settings(check, sample_env):
    clean = (SAMPLES / "rabbitmq.conf").read_text()
    expected = settings(check(clean, **sample_env))
    assert (expected["heartbeat"], expected["vm_memory_high_watermark.absolute"]) == ("30", str(2 << 30))
    untidy = clean.replace("= true", "= TRUE").replace("\n", " \r\n")
    for encoding in ("utf-8-sig", "utf-16"):
        assert settings(check(untidy.encode(encoding), **sample_env)) == expected


def test_check_config_hides_secrets(check):
    result = check("default_pass = hunter2\nauth_ldap.other_bind.password = hunter2", RABBITMQ_ERLANG_COOKIE="hunter2")
    assert settings(result)["default_pass"] == "<hidden>"
    assert "hunter2" not in result.stdout + result.stderr
    assert "auth_ldap.other_bind.password has no effect" in result.stderr


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("# A comment\nchanel_max = 5", "line 2: unknown key chanel_max; did you mean channel_max?"),
        ("auth_backends.1 = ldap", "needs auth_ldap.servers.1"),
        ("raft.data_dir = /volume", "line 1: raft.data_dir cannot be honoured"),
        ("heartbeat = $(UNSET_BEAT)", "UNSET_BEAT, which is unset"),
        ("listeners.ssl.1 = 127.0.0.1:0\nssl_options.certfile = /absent.pem", "/absent.pem: cannot read"),
        ("load_definitions = /absent.json", "/absent.json"),
    ],
)
def test_check_config_and_the_start_refuse_the_same_things(check, new_broker, text, cause):
    result = check(text)
    assert (result.returncode, cause in result.stderr) == (1, True), result.stderr
    assert cause in new_broker(text).refuses_to_start()


def test_file_that_is_absent_or_endless_is_refused():
    assert "/absent.conf: cannot read" in lepus("check-config", "/absent.conf").stderr
    assert "at most 1 MiB" in lepus("check-config", "/dev/zero").stderr


def test_conf_d_and_variables_reach_the_handshake(new_broker):
    broker = new_broker("heartbeat = 11\nchannel_max = 12\nframe_max = $(FRAME)", env={"FRAME": "16384"})
    (broker.home / "conf.d").mkdir()
    (broker.home / "conf.d/20-late.conf").write_text("heartbeat = 33")
    (broker.home / "conf.d/10-early.conf").write_text("heartbeat = 22")
    tune = broker.start().dial().login()
    assert (tune.heartbeat, tune.channel_max, tune.frame_max) == (33, 12, 16384)


def test_docker_variables_seed_the_first_start_only(new_broker):
    env = {"RABBITMQ_DEFAULT_USER": "app", "RABBITMQ_DEFAULT_PASS": "hunter2", "RABBITMQ_DEFAULT_VHOST": "shop"}
    broker = new_broker("default_user = beaten", env=env | {"RABBITMQ_NODENAME": "rabbit@mq"}).start()
    broker.channel("app", "hunter2", "shop").declare_queue("q")
    assert "hunter2" not in broker.log

    broker.env["RABBITMQ_DEFAULT_PASS"] = "changed"
    api = Api(broker.restart().management_url, "app", "hunter2")
    assert [each["name"] for kind in ("users", "vhosts", "nodes") for each in api.get(kind)] == [
        "app",
        "shop",
        "rabbit@mq",
    ]


def test_docker_variables_name_the_files_and_the_data_directory(new_broker, tmp_path):
    (tmp_path / "main.conf").write_text("cluster_name = from-main")
    broker = new_broker()
    broker.data_dir = None
    broker.env = {"RABBITMQ_CONFIG_FILE": str(tmp_path / "main"), "RABBITMQ_MNESIA_BASE": str(broker.home)}
    assert broker.start().api.get("cluster-name")["name"] == "from-main"
    assert (broker.home / "lepus/control.sock").is_socket()
    assert lepus("ctl", "ping", env=broker.env).returncode == 0


def test_address_flag_replaces_the_files_listeners(new_broker):
    flags = ("--amqp", "localhost:0", "--management", "none", "--prometheus", "none")
    broker = new_broker("listeners.tcp.1 = 127.0.0.2:0\nlisteners.tcp.2 = 127.0.0.3:0", flags=flags).start()
    assert re.findall(r"listening protocol=(\S+) address=(\S+):", broker.log) == [("amqp", HOST)]
    assert broker.ctl("ping").returncode == 0


def test_http_settings_take_effect(new_broker):
    broker = new_broker(
        "management.path_prefix = /mq/\nmanagement.cors.allow_origins.1 = https://ops.example\n"
        "management.hsts.policy = max-age=60\nmanagement.http.max_body_size = 1kB\n"
        "prometheus.path = /stats\nprometheus.return_per_object_metrics = true\ncluster_tags.zone = a"
    ).start()
    api = Api(f"{broker.management_url}/mq", "guest", "guest")
    reply = api.send("GET", "overview", headers={"Origin": "https://ops.example"})
    assert reply.json()["cluster_tags"] == {"zone": "a"}
    assert reply.headers["Access-Control-Allow-Origin"] == "https://ops.example"
    assert reply.headers["Strict-Transport-Security"] == "max-age=60"
    assert api.send("PUT", "vhosts/v", {"description": "x" * 2000}).status_code in (400, 413)

    broker.channel().declare_queue("counted")
    assert 'queue="counted"' in fetch("GET", f"{broker.prometheus_url}/stats").text
    assert lepus("ctl", "--url", api.url, "ping").returncode == broker.ctl("ping").returncode == 0


def test_log_file_has_its_own_level_and_a_name_cannot_forge_a_line(new_broker, tmp_path):
    broker = new_broker(f"log.dir = {tmp_path}/logs\nlog.file = mq.log\nlog.file.level = warning").start()
    connection = broker.dial("nobody\nFORGED [error] \x1b[2J", "hunter2")
    with pytest.raises(ConnectionClosed):
        connection.login()
    broker.await_log("FORGED")
    broker.stop()

    written = (tmp_path / "logs/mq.log").read_text()
    assert "FORGED" in written
    assert "[info]" not in written
    for text in (written, broker.log):
        assert all(re.match(r"\d{4}-\d\d-\d\dT\S+Z \[\w+\] ", line) for line in text.splitlines()), text
        assert "\x1b" not in text
        assert "hunter2" not in text


def test_log_file_may_be_in_a_new_data_directory(new_broker):
    broker = new_broker("log.file = lepus.log").start().restart()
    assert (broker.data_dir / "lepus.log").read_text().count("protocol=amqp") == 2


def test_connection_events_have_a_level_of_their_own(new_broker):
    def mentions_the_client(config):
        broker = new_broker(config).start()
        broker.connect().close()
        broker.stop()
        return "guest" in broker.log.partition("ready")[2]

    assert mentions_the_client("")
    assert not mentions_the_client("log.connection.level = warning")


def test_encrypted_key_needs_its_password(check, new_broker, authority):
    config = authority.broker_config(**{"ssl_options.verify": "verify_none"})
    key, locked = authority.folder / "server.key", authority.folder / "locked.key"
    config += f"ssl_options.keyfile = {locked}\n"

    openssl("ec", "-in", key, "-aes256", "-passout", "pass:hunter2", "-out", locked)
    assert "openssl pkcs8 -topk8" in check(config).stderr
    openssl("pkcs8", "-topk8", "-in", key, "-passout", "pass:hunter2", "-out", locked)
    assert "no password is set" in check(config).stderr
    assert "does not open the key" in check(config + "ssl_options.password = wrong").stderr
    assert speaks_amqp(new_broker(config + "ssl_options.password = hunter2").start(), authority.client_context())


def test_intermediate_authority_completes_the_servers_chain_and_counts_against_depth(new_broker, authority):
    config, folder, root = authority.broker_config(), authority.folder, authority.root

    def issue(name, signer, *extensions):
        made = Identity(folder / f"{name}.pem", folder / f"{name}.key")
        key = ["-newkey", "ed25519", "-noenc", "-keyout", made.key, "-out", made.certificate]
        signed = ["-x509", "-subj", f"/CN={name}", "-CA", signer.certificate, "-CAkey", signer.key]
        openssl("req", *key, *signed, *(word for extension in extensions for word in ("-addext", extension)))
        return made

    middle = issue("middle", root, "keyUsage=keyCertSign")
    leaf = issue("leaf", middle, "basicConstraints=CA:FALSE", "subjectAltName=DNS:localhost")
    chain = Identity(folder / "chain.pem", leaf.key)
    chain.certificate.write_text(leaf.certificate.read_text() + middle.certificate.read_text())
    (bundle := folder / "bundle.pem").write_text(root.certificate.read_text() + middle.certificate.read_text())

    for depth, admitted in ((0, False), (1, True)):
        broker = new_broker(f"{config}ssl_options.depth = {depth}").start()
        assert speaks_amqp(broker, authority.client_context(chain)) == admitted

    served = f"ssl_options.certfile = {leaf.certificate}\nssl_options.keyfile = {leaf.key}\n"
    broker = new_broker(f"{config}{served}ssl_options.cacertfile = {bundle}").start()
    assert speaks_amqp(broker, authority.client_context(chain))


def test_systemd_is_told_when_the_broker_serves(new_broker):
    broker = new_broker()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.settimeout(30)
        systemd.bind(broker.env.setdefault("NOTIFY_SOCKET", str(broker.home / "notify")))
        broker.start()
        assert b"READY=1" in systemd.recv(256)
        broker.stop()
        assert b"STOPPING=1" in systemd.recv(256)


def test_doctor_passes_a_host_that_runs_the_broker_and_leaves_nothing(new_broker):
    home = new_broker().home
    result = lepus("doctor", "--data-dir", home / "not/yet")
    assert result.returncode == 0, result.stdout
    for name in ("kernel", "io_uring", "locked memory", "open files", "direct I/O", "sync latency", "CPU governor"):
        assert re.search(rf"^(ok|warn) +{name} ", result.stdout, re.MULTILINE), result.stdout
    assert list(home.iterdir()) == []


def test_doctor_names_each_fault_and_its_remedy(tmp_path):
    (tmp_path / "file").touch()
    command = ["prlimit", "--memlock=65536", "--nofile=256", BINARY, "doctor", "--data-dir", tmp_path / "file/data"]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True, timeout=30)
    assert result.returncode == 1
    for expected in (
        r"warn +locked memory +64 KiB.*\n.*ulimit -l",
        r"warn +open files +up to 256\n.*ulimit -n",
        r"FAIL +data directory +cannot write.*\n.*--data-dir",
    ):
        assert re.search(expected, result.stdout), result.stdout
