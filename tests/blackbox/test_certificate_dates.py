"""Every TLS listener judges a client's whole chain by its dates, at each handshake."""

import signal
import socket
import ssl

import pytest

from harness.broker import HOST
from harness.patience import wait_for

LISTENERS = ("amqp/ssl", "https", "https/prometheus")
VERSIONS = (ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3)


@pytest.fixture
def start(new_broker, authority):
    """Starts a broker whose three TLS listeners trust the given authorities."""

    def run(*trusted, **settings):
        server = authority.issue("server")
        files = {"certfile": server.certificate, "keyfile": server.key, "cacertfile": trust(authority, *trusted)}
        lines = ["listeners.ssl.1 = 127.0.0.1:0"]
        for service in ("management", "prometheus"):
            lines += [f"{service}.ssl.ip = {HOST}", f"{service}.ssl.port = 0"]
        for family in ("ssl_options", "management.ssl", "prometheus.ssl"):
            lines += [
                f"{family}.{key} = {value}" for key, value in (files | {"verify": "verify_peer"} | settings).items()
            ]
        return new_broker("\n".join(lines)).start()

    return run


def trust(authority, *trusted):
    (bundle := authority.folder / "trusted.pem").write_text("".join(each.certificate.read_text() for each in trusted))
    return bundle


def reload(broker, authority, *trusted):
    trust(authority, *trusted)
    broker.signal(signal.SIGHUP)
    wait_for(lambda: broker.log.count("reloaded the certificates") == len(LISTENERS), "the reload")


class Client:
    """Visits one listener again and again, and offers its last session each time."""

    def __init__(self, broker, context, listener):
        self.port, self.context, self.listener = broker.ports[listener], context, listener
        self.session = None
        self.has_resumed = False

    def is_served(self):
        greeting = b"AMQP\0\0\x09\x01" if self.listener == "amqp/ssl" else b"GET / HTTP/1.1\r\nHost: h\r\n\r\n"
        with socket.create_connection((HOST, self.port), 30) as plain:
            try:
                with self.context.wrap_socket(plain, server_hostname="localhost", session=self.session) as stream:
                    stream.sendall(greeting)
                    if not stream.recv(1):
                        return False
                    self.session, self.has_resumed = stream.session, stream.session_reused
                    return True
            except (ssl.SSLError, ConnectionError):
                return False


def clients(broker, authority, identity):
    """One for each listener and version of TLS."""
    made = []
    for version in VERSIONS:
        context = authority.client_context(identity)
        context.maximum_version = version
        made += [Client(broker, context, listener) for listener in LISTENERS]
    return made


def served(visitors):
    return {client.is_served() for client in visitors}


def test_client_is_admitted_only_if_every_authority_above_it_is_in_date(start, authority):
    issue = authority.issue_dated
    good = issue("good", "authority", None)
    expired = issue("expired", "authority", None, ends=-60)
    successor = issue("successor", "authority", None, subject="expired")
    signers = {
        "good": good,
        "below-good": issue("below-good", "authority", good),
        "successor": successor,
        "expired": expired,
        "future": issue("future", "authority", None, starts=999),
        "expired-below-good": issue("expired-below-good", "authority", good, ends=-60),
        "below-expired": issue("below-expired", "authority", expired),
    }
    broker = start(*signers.values())
    verdicts = {
        name: served(clients(broker, authority, issue(f"client-of-{name}", "client", signer)))
        for name, signer in signers.items()
    }
    assert verdicts == {name: {name in ("good", "below-good", "successor")} for name in signers}


def test_certificate_or_authority_that_expires_is_refused_even_with_a_session(start, authority):
    broker = start(authority.root)
    brief = authority.issue_dated("brief", "authority", None, ends=6)
    identities = [
        authority.issue_dated("client-of-brief", "client", brief),
        authority.issue_dated("brief-client", "client", authority.root, ends=6),
    ]
    reload(broker, authority, authority.root, brief)
    visitors = [client for identity in identities for client in clients(broker, authority, identity)]
    assert served(visitors) == {True}
    wait_for(lambda: served(clients(broker, authority, identities[1])) == {False}, "the certificate to expire")
    assert served(visitors) == {False}


def test_session_does_not_outlast_the_removal_of_its_authority(start, authority):
    removed = authority.issue_dated("removed", "authority", None)
    broker = start(authority.root, removed)
    visitors = clients(broker, authority, authority.issue_dated("client", "client", removed))
    assert served(visitors) == {True}
    reload(broker, authority, authority.root)
    assert served(visitors) == {False}


@pytest.mark.parametrize("reuse", [True, False])
def test_reuse_sessions_decides_where_no_certificate_is_asked_for(start, authority, reuse):
    visitors = clients(start(authority.root, verify="verify_none", reuse_sessions=reuse), authority, None)
    assert served(visitors) == served(visitors) == {True}
    assert {client.has_resumed for client in visitors} == {reuse}
