"""External logins, where Lepus does more than the `login` conformance suite asks."""

import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from pika.spec import Connection, Queue

from harness.broker import HOST, lepus
from harness.login_servers import BASE, Directory, Issuer, WebService
from harness.patience import DEADLINE, wait_for
from support import channel_error
from traffic import assert_served, await_connection_close, read_all
from wire import ConnectionClosed

ODD_NAME = "o'hara, (x)*"


def person(uid):
    return ["objectClass: inetOrgPerson", f"uid: {uid}", f"cn: {uid}", f"sn: {uid}", "userPassword: pw"]


ENTRIES = {
    "uid=ada": person("ada"),
    r"uid=o'hara\, (x)*": person(ODD_NAME),
    "ou=former": ["objectClass: organizationalUnit"],
    "uid=eve,ou=former": person("eve"),
    "cn=clerks": ["objectClass: groupOfNames", f"member: uid=ada,{BASE}", f"member: cn=staff,{BASE}"],
    "cn=staff": ["objectClass: groupOfNames", f"member: cn=clerks,{BASE}"],
}
BY_PATTERN = f"auth_ldap.user_dn_pattern = uid=${{username}},{BASE}\n"
BY_SEARCH = f"auth_ldap.dn_lookup_attribute = uid\nauth_ldap.dn_lookup_base = {BASE}\nauth_ldap.dn_lookup_bind = anon\n"


@pytest.fixture
def issuer(authority):
    with closing(Issuer(authority)) as running:
        yield running


@pytest.fixture
def directory(tmp_path, authority):
    with closing(Directory(tmp_path, authority, ENTRIES)) as running:
        yield running


def ldap_config(port, more=BY_PATTERN):
    chain = "auth_backends.1 = internal\nauth_backends.2 = ldap\n"
    return f"{chain}auth_ldap.servers.2 = {HOST}\nauth_ldap.port = {port}\n{more}"


def logs_in(broker, user, password="pw"):
    try:
        broker.connect(user, password)
    except ConnectionClosed as refusal:
        assert refusal.close.reply_code in (403, 530)
        return False
    return True


def test_token_must_be_of_the_issuer_and_within_its_time(new_broker, issuer):
    broker = new_broker(issuer.config).start()
    assert logs_in(broker, "", issuer.token(nbf=time.time()))
    for claims in ({"iss": "https://other.test"}, {"iss": None}, {"nbf": time.time() + 600}, {"exp": None}):
        assert not logs_in(broker, "", issuer.token(**claims)), claims


def test_expiry_closes_an_idle_connection_unless_its_token_was_renewed(new_broker, issuer):
    broker = new_broker(issuer.config).start()
    logs_in(broker, "", issuer.token())
    short = issuer.token(exp=time.time() + 3)
    renewed, idle = broker.connect("", short), broker.connect("", short)
    renewed.control.call(Connection.UpdateSecret(issuer.token(), "renewal"))
    assert await_connection_close(idle).reply_code == 320
    renewed.channel().declare_queue("q")
    assert short.split(".")[2] not in broker.log


@pytest.mark.parametrize("lookup", [BY_PATTERN, BY_SEARCH], ids=["pattern", "search"])
def test_name_is_only_a_name_in_a_dn_or_a_filter(new_broker, directory, lookup):
    broker = new_broker(ldap_config(directory.port, lookup)).start()
    assert logs_in(broker, ODD_NAME)
    for name in ("eve,ou=former", "ad*", "x)(uid=ada"):
        assert not logs_in(broker, name), name


@pytest.mark.parametrize("way", ["use_ssl", "use_starttls"])
def test_directory_must_prove_who_it_is(new_broker, directory, authority, way):
    config = ldap_config(directory.tls_port if way == "use_ssl" else directory.port) + f"auth_ldap.{way} = true\n"
    assert not logs_in(new_broker(config).start(), "ada")
    trusting = new_broker(f"{config}auth_ldap.ssl_options.cacertfile = {authority.root.certificate}\n")
    assert logs_in(trusting.start(), "ada")


def test_advanced_config_names_a_nested_group_with_a_cycle(new_broker, directory):
    broker = new_broker(ldap_config(directory.port) + "auth_ldap.servers.1 = 127.0.0.2\n")
    (broker.home / "advanced.config").write_text(f"""[{{rabbitmq_auth_backend_ldap, [
        {{group_lookup_base, "{BASE}"}},
        {{vhost_access_query, {{in_group_nested, "cn=staff,{BASE}"}}}}
    ]}}].""")
    broker.start()
    assert logs_in(broker, "ada")
    assert not logs_in(broker, ODD_NAME)


def test_hung_directory_refuses_its_logins_and_holds_up_nobody_else(new_broker, directory):
    broker = new_broker(ldap_config(directory.port) + "auth_ldap.timeout = 3000\n", shards=1).start()
    assert logs_in(broker, "ada")
    directory.process.send_signal(signal.SIGSTOP)
    with ThreadPoolExecutor(20) as pool:
        waiting = [pool.submit(logs_in, broker, "ada") for _ in range(20)]
        assert_served(broker)
        assert not any(login.done() for login in waiting)
        assert not any(login.result() for login in waiting)
    directory.process.send_signal(signal.SIGCONT)
    assert logs_in(broker, "ada")


def test_calls_and_publishes_wait_in_order_for_a_slow_web_service(new_broker):
    asked, may_answer = [], threading.Event()

    def answer(path, fields):
        asked.append((path, fields))
        if fields.get("permission") == "write":
            may_answer.wait(DEADLINE)
        return "deny" if fields.get("name") == "secret" else "allow"

    with closing(WebService(answer)) as service:
        paths = [f"auth_http.{check}_path = {service.url}/{check}\n" for check in ("user", "vhost", "resource")]
        broker = new_broker("auth_backends.1 = internal\nauth_backends.2 = http\n" + "".join(paths), shards=1).start()
        name = "a&vhost=b c/é"
        channel = broker.channel(name, "pw")
        queue = channel.declare_queue("").queue
        assert asked[-1][1]["name"] == queue
        assert {fields["username"] for _, fields in asked} == {name}

        channel.put(queue, "abc")
        wait_for(lambda: asked[-1][1].get("permission") == "write", "the question")
        assert_served(broker)
        # A client that does not wait for confirms closes at once, and must lose nothing by that.
        threading.Timer(0.2, may_answer.set).start()
        channel.connection.close()
        reader = broker.channel()
        reader.await_ready(queue, 3)
        assert [message.body for message in read_all(reader, queue)] == [b"a", b"b", b"c"]
        with channel_error(403, Queue.Declare):
            broker.channel(name, "pw").declare_queue("secret")


def test_proxy_header_comes_before_tls(new_broker, authority):
    broker = new_broker(authority.broker_config() + "proxy_protocol = true\n").start()
    broker.api.add_user("clerk")
    connection = broker.dial("clerk", "clerk-pw")
    connection.sock.close()
    plain = socket.create_connection((HOST, broker.ports["amqp/ssl"]), DEADLINE)
    plain.sendall(b"PROXY TCP4 192.0.2.7 192.0.2.1 40000 5671\r\n")
    connection.sock = authority.client_context().wrap_socket(plain, server_hostname="localhost")
    connection.login()
    connection.tune_and_open()
    (shown,) = broker.api.get("connections")
    assert (shown["peer_host"], shown["ssl"]) == ("192.0.2.7", True)
    connection.drop()


def http_config(service, chain="internal http"):
    links = [f"auth_backends.{number} = {name}\n" for number, name in enumerate(chain.split(), 1)]
    paths = [f"auth_http.{check}_path = {service.url}/{check}\n" for check in ("user", "vhost", "resource", "topic")]
    return "".join(links + paths)


def test_closing_client_loses_no_publish_however_many_verdicts_they_need(new_broker):
    def answer(path, _):
        time.sleep(1 if path == "/topic" else 0)
        return "allow"

    with closing(WebService(answer)) as service:
        broker = new_broker(http_config(service)).start()
        reader = broker.channel()
        reader.declare_queue("q")
        reader.call(Queue.Bind(queue="q", exchange="amq.topic", routing_key="#"))
        channel = broker.channel("clerk", "pw")
        for number in range(17):
            channel.publish("amq.topic", str(number))
        channel.connection.drop()
        wait_for(lambda: broker.api.get("queues/%2F/q")["messages"] == 17, "all the messages", 60)


def test_hung_first_backend_is_logged_and_the_next_lets_the_user_in(new_broker, directory):
    config = ldap_config(directory.port).replace("auth_backends.1", "auth_backends.3") + "auth_ldap.timeout = 200\n"
    broker = new_broker(config).start()
    directory.process.send_signal(signal.SIGSTOP)
    assert logs_in(broker, "guest", "guest")
    assert "a login backend is unavailable" in broker.log


def test_negated_group_with_a_misspelt_attribute_lets_nobody_in(new_broker, directory):
    query = f"""auth_ldap.queries.vhost_access = {{'not', {{in_group, "cn=clerks,{BASE}", "ATTRIBUTE"}}}}\n"""
    right = new_broker(ldap_config(directory.port) + query.replace("ATTRIBUTE", "member")).start()
    assert logs_in(right, ODD_NAME)
    assert not logs_in(right, "ada")
    assert not logs_in(new_broker(ldap_config(directory.port) + query.replace("ATTRIBUTE", "owner")).start(), "ada")


def test_misspelt_variable_stops_the_start(tmp_path):
    file = tmp_path / "rabbitmq.conf"
    file.write_text(ldap_config(389) + """auth_ldap.queries.vhost_access = {'not', {equals, "${user}", "eve"}}\n""")
    outcome = lepus("check-config", "--config", file)
    assert outcome.returncode != 0
    assert "one of the variables" in outcome.stderr


def test_authenticate_user_asks_the_chain(new_broker, directory):
    broker = new_broker(ldap_config(directory.port)).start()
    assert broker.api.post("users/ada/authenticate", {"password": "pw"}) == {"authenticated": True}
    assert broker.api.post("users/ada/authenticate", {"password": "wrong"}) == {"authenticated": False}
    assert not logs_in(broker, "ada ")
