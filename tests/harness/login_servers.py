"""What a broker asks about a login, on free loopback ports: a real slapd, a web service and an OpenID provider."""

import base64
import hashlib
import json
import os
import secrets
import shutil
import socket
import ssl
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, urlencode, urlsplit

import jwt
from cryptography.hazmat.primitives.asymmetric import ec

from harness.broker import DIE_WITH_PARENT, HOST
from harness.certificates import Authority
from harness.patience import wait_for

BASE = "dc=shop,dc=test"
AUDIENCE = "broker"
ALL_SCOPES = [f"{AUDIENCE}.{scope}" for scope in ("configure:*/*", "write:*/*", "read:*/*", "tag:administrator")]

Fields = dict[str, str]
Answer = Callable[[str, Fields], str | dict[str, Any]]


class Directory:
    """An OpenLDAP server. `entries` gives the attribute lines of each DN under `BASE`."""

    def __init__(self, folder: Path, authority: Authority, entries: Mapping[str, Sequence[str]]) -> None:
        program = shutil.which("slapd", path=f"{os.environ['PATH']}:/usr/sbin")
        assert program, "slapd is missing: run tests/install"
        (data := folder / "directory").mkdir()
        identity = authority.issue("directory")
        lines = [
            *(f"include /etc/ldap/schema/{name}.schema" for name in ("core", "cosine", "inetorgperson")),
            f"TLSCertificateFile {identity.certificate}",
            f"TLSCertificateKeyFile {identity.key}",
            "database ldif",
            f"suffix {BASE}",
            f"directory {data}",
        ]
        (config := folder / "slapd.conf").write_text("\n".join(lines) + "\n")
        records = [[f"dn: {BASE}", "objectClass: domain"]]
        records += [[f"dn: {name},{BASE}", *attributes] for name, attributes in entries.items()]
        text = "".join("\n".join(record) + "\n\n" for record in records)
        subprocess.run([program, "-T", "add", "-f", config], input=text, text=True, check=True)

        with ExitStack() as reserved:
            self.port, self.tls_port = (_reserve_port(reserved) for _ in range(2))
            urls = f"ldap://{HOST}:{self.port} ldaps://{HOST}:{self.tls_port}"
            self.process = subprocess.Popen([*DIE_WITH_PARENT, program, "-d", "0", "-f", config, "-h", urls])
            wait_for(self._is_listening, "slapd to start")

    def _is_listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.tls_port)) == 0

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


def _reserve_port(cleanup: ExitStack) -> int:
    holder = cleanup.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((HOST, 0))
    return int(holder.getsockname()[1])


class WebService:
    """Answers each request with `answer(path, fields)`: a text, a URL to redirect to, or an object as JSON."""

    def __init__(self, answer: Answer, authority: Authority | None = None) -> None:
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                url = urlsplit(self.path)
                form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
                reply = answer(url.path, dict(parse_qsl(form or url.query)))
                body = reply if isinstance(reply, str) else json.dumps(reply)
                with suppress(OSError):
                    self.send_response(302 if body.startswith("http") else 200)
                    if body.startswith("http"):
                        self.send_header("Location", body)
                    self.send_header("Content-Length", str(len(body.encode())))
                    self.end_headers()
                    self.wfile.write(body.encode())

            do_POST = do_GET

            def log_message(self, *_: Any) -> None:
                pass

        self._server = ThreadingHTTPServer((HOST, 0), Handler)
        if authority:
            identity = authority.issue("service")
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(identity.certificate, identity.key)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self.url = f"{'https' if authority else 'http'}://{HOST}:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


class Issuer(WebService):
    """An OpenID provider at which the user `clerk` is always signed in."""

    def __init__(self, authority: Authority) -> None:
        super().__init__(self._answer, authority)
        self.config = (
            f"auth_backends.1 = oauth2\nauth_oauth2.resource_server_id = {AUDIENCE}\n"
            f"auth_oauth2.issuer = {self.url}\nauth_oauth2.https.cacertfile = {authority.root.certificate}\n"
        )
        self.lifetime_seconds = 3600.0
        self.refreshes = True
        self.paths: list[str] = []
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._challenges: dict[str, str] = {}

    def token(self, **claims: object) -> str:
        """A claim that is None is left out."""
        usual = {"iss": self.url, "sub": "clerk", "aud": AUDIENCE, "scope": ALL_SCOPES}
        payload = usual | {"exp": time.time() + self.lifetime_seconds} | claims
        given = {name: value for name, value in payload.items() if value is not None}
        return jwt.encode(given, self._key, "ES256", {"kid": "first"})

    def _answer(self, path: str, fields: Fields) -> str | dict[str, Any]:
        self.paths.append(path)
        if path == "/.well-known/openid-configuration":
            endpoints = ("jwks_uri", "authorization_endpoint", "token_endpoint", "end_session_endpoint")
            return {"issuer": self.url} | {name: f"{self.url}/{name}" for name in endpoints}
        if path == "/jwks_uri":
            key = jwt.get_algorithm_by_name("ES256").to_jwk(self._key.public_key(), as_dict=True)
            return {"keys": [key | {"kid": "first"}]}
        if path == "/authorization_endpoint":
            self._challenges[code := secrets.token_hex()] = fields["code_challenge"]
            return f"{fields['redirect_uri']}?{urlencode({'code': code, 'state': fields['state']})}"
        if path == "/end_session_endpoint":
            return fields["post_logout_redirect_uri"]
        if path == "/token_endpoint" and self._grants(fields):
            return {"access_token": self.token(), "refresh_token": "refresh"}
        return {"error": "invalid_request"}

    def _grants(self, fields: Fields) -> bool:
        if fields["grant_type"] == "refresh_token":
            return self.refreshes
        digest = hashlib.sha256(fields["code_verifier"].encode()).digest()
        return self._challenges.pop(fields["code"], None) == base64.urlsafe_b64encode(digest).decode().rstrip("=")
