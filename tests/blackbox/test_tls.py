"""TLS on every listener, login by certificate, and renewal without a restart."""

import signal
import socket
import ssl

import pika
import pytest
from pika.exceptions import AMQPError

from harness.api import fetch
from harness.broker import HOST
from harness.certificates import Authority
from traffic import MIB, assert_served, numbered
from wire import PROTOCOL_HEADER, Closed, Disconnected, eventually

STRICT = {"ssl_options.fail_if_no_peer_cert": "true", "ssl_cert_login_from": "common_name"}
EXTERNAL = pika.credentials.ExternalCredentials()
GUEST = pika.PlainCredentials("guest", "guest")
VERSIONS = {"tlsv1.2": ssl.TLSVersion.TLSv1_2, "tlsv1.3": ssl.TLSVersion.TLSv1_3}


def connect(broker, context, credentials=GUEST):
    options = pika.SSLOptions(context, "localhost")
    timeouts = {"socket_timeout": 30, "stack_timeout": 30}
    address = (HOST, broker.ports["amqp/ssl"])
    return pika.BlockingConnection(
        pika.ConnectionParameters(*address, credentials=credentials, ssl_options=options, **timeouts)
    )


def handshake(broker, context, protocol="amqp/ssl"):
    return context.wrap_socket(
        socket.create_connection((HOST, broker.ports[protocol]), 30), server_hostname="localhost"
    )


def served_certificate(broker, context, protocol):
    with handshake(broker, context, protocol) as stream:
        return stream.getpeercert(binary_form=True)


def alert(broker, context):
    """Why the broker turns a client down. TLS 1.3 says so only after the client's side of the handshake."""
    with pytest.raises(ssl.SSLError) as caught, handshake(broker, context) as stream:
        stream.recv(1)
    return caught.value.reason


def round_trip(connection, body=b"hello"):
    channel = connection.channel()
    queue = channel.queue_declare("", exclusive=True).method.queue
    channel.basic_publish("", queue, body)
    assert channel.basic_get(queue, auto_ack=True)[2] == body


def on_every_listener(authority):
    config = authority.broker_config()
    for service in ("management", "prometheus"):
        settings = {"ip": HOST, "port": 0, "certfile": "server.pem", "keyfile": "server.key"}
        for key, value in settings.items():
            config += f"{service}.ssl.{key} = {authority.folder / value if key.endswith('file') else value}\n"
    return config


@pytest.mark.parametrize("version", VERSIONS)
def test_large_message_crosses_tls_and_the_api_describes_the_session(new_broker, authority, version):
    broker = new_broker(authority.broker_config()).start()
    context = authority.client_context()
    context.maximum_version = VERSIONS[version]
    with connect(broker, context) as connection:
        round_trip(connection, numbered(1, 6 * MIB))
        (shown,) = broker.api.get("connections")
    assert (shown["ssl"], shown["ssl_protocol"], shown["ssl_cipher"]) == (True, version, "aes_256_gcm")


def test_version_that_is_not_listed_is_refused(new_broker, authority):
    broker = new_broker(authority.broker_config(**{"ssl_options.versions.1": "tlsv1.3"})).start()
    context = authority.client_context()
    context.maximum_version = ssl.TLSVersion.TLSv1_2
    assert "PROTOCOL_VERSION" in alert(broker, context)


@pytest.mark.parametrize(
    ("source", "user"),
    [
        ("common_name", "orders"),
        ("distinguished_name", "CN=orders,O=Shop"),
        ("subject_alternative_name", "orders.shop.example"),
    ],
)
def test_certificate_logs_in_as_the_user_that_it_names(new_broker, authority, source, user):
    broker = new_broker(authority.broker_config(ssl_cert_login_from=source)).start()
    broker.api.add_user(user, configure="^amq\\.gen")
    identity = authority.issue("client", "/O=Shop/CN=orders", names="DNS:orders.shop.example")
    with connect(broker, authority.client_context(identity), EXTERNAL) as connection:
        round_trip(connection)
        with pytest.raises(AMQPError, match="403"):
            connection.channel().queue_declare("forbidden")
        (shown,) = broker.api.get("connections")
    assert (shown["user"], shown["auth_mechanism"]) == (user, "EXTERNAL")
    assert (shown["peer_cert_subject"], shown["peer_cert_issuer"]) == ("CN=orders,O=Shop", "CN=CA of tls")
    assert shown["peer_cert_validity"]


def test_certificate_that_names_no_user_needs_a_password(new_broker, authority):
    broker = new_broker(authority.broker_config(**STRICT)).start()
    context = authority.client_context(authority.issue("stranger"))
    with pytest.raises(AMQPError, match="403"):
        connect(broker, context, EXTERNAL)
    with connect(broker, context, GUEST):
        assert broker.api.get("connections")[0]["user"] == "guest"


def test_missing_or_foreign_certificate_gets_a_tls_alert(new_broker, authority, tmp_path):
    broker = new_broker(authority.broker_config(**STRICT)).start()
    assert "CERTIFICATE_REQUIRED" in alert(broker, authority.client_context())
    forged = Authority(tmp_path / "other").issue("guest")
    assert "ALERT" in alert(broker, authority.client_context(forged))


def test_external_needs_a_verified_certificate(new_broker, authority):
    broker = new_broker(authority.broker_config(ssl_cert_login_from="common_name")).start()
    assert b"EXTERNAL" not in broker.dial().start().mechanisms
    with pytest.raises(AMQPError):
        connect(broker, authority.client_context(), EXTERNAL)
    with pytest.raises((Closed, Disconnected)):
        broker.dial().login("EXTERNAL", "guest")


def test_plain_text_or_silence_on_the_tls_port_ends_only_that_connection(new_broker, authority):
    broker = new_broker(authority.broker_config(ssl_handshake_timeout="500")).start()
    for greeting in (PROTOCOL_HEADER, b"", b"\x16\x03\x01\x40\x00"):
        with socket.create_connection((HOST, broker.ports["amqp/ssl"]), 30) as client:
            client.sendall(greeting)
            assert b"AMQP" not in client.makefile("rb").read()
    assert_served(broker)


def test_management_and_prometheus_serve_https(new_broker, authority):
    broker = new_broker(on_every_listener(authority)).start()
    trust = {"verify": str(authority.root.certificate)}
    whoami = fetch("GET", f"https://{HOST}:{broker.ports['https']}/api/whoami", auth=("guest", "guest"), **trust)
    assert whoami.json()["name"] == "guest"
    metrics = fetch("GET", f"https://{HOST}:{broker.ports['https/prometheus']}/metrics", **trust)
    assert "rabbitmq_identity_info" in metrics.text


def test_sighup_loads_renewed_certificates_and_drops_no_connection(new_broker, authority):
    broker = new_broker(on_every_listener(authority)).start()
    context = authority.client_context()
    with connect(broker, context) as connection:
        renewed = authority.issue("server")
        broker.signal(signal.SIGHUP)
        for protocol in ("amqp/ssl", "amqp/ssl", "https", "https/prometheus"):
            eventually(lambda protocol=protocol: served_certificate(broker, context, protocol), renewed.der)
        round_trip(connection)


def test_sighup_with_a_broken_certificate_keeps_the_old_one(new_broker, authority):
    broker = new_broker(authority.broker_config()).start()
    context = authority.client_context()
    old = served_certificate(broker, context, "amqp/ssl")
    (authority.folder / "server.pem").write_text("half a file")
    mentions = broker.log.count("server.pem")
    broker.signal(signal.SIGHUP)
    eventually(lambda: broker.log.count("server.pem") > mentions, True)
    assert served_certificate(broker, context, "amqp/ssl") == old


def test_key_of_another_certificate_stops_the_start(new_broker, authority):
    config = authority.broker_config(**{"ssl_options.keyfile": authority.issue("other").key})
    assert "other.key" in new_broker(config).refuses_to_start()


def test_health_check_warns_of_a_certificate_that_ends_soon(new_broker, authority):
    config = authority.broker_config()
    server = authority.issue("server", days=10)
    broker = new_broker(config).start()
    assert broker.api.get("health/checks/certificate-expiration/1/weeks") == {"status": "ok"}
    reply = broker.api.send("GET", "health/checks/certificate-expiration/1/months")
    assert reply.status_code == 503
    (expiring,) = reply.json()["expired"]
    assert (expiring["port"], expiring["certfile"]) == (broker.ports["amqp/ssl"], str(server.certificate))


@pytest.mark.parametrize(
    "user",
    [r"2.5.4.46=q,2.5.4.9=Main,SERIALNUMBER=7,CN=a\7Eb", "DNQUALIFIER=q,STREET=Main,2.5.4.5=7,CN=a~b"],
    ids=["as RabbitMQ spells it", "as the first release did"],
)
def test_subject_logs_in_under_either_spelling(new_broker, authority, user):
    broker = new_broker(authority.broker_config()).start()
    broker.api.add_user(user)
    identity = authority.issue("odd", "/CN=a~b/serialNumber=7/street=Main/dnQualifier=q")
    with connect(broker, authority.client_context(identity), EXTERNAL) as connection:
        round_trip(connection)
