"""Throwaway certificates, made by openssl."""

import ssl
import subprocess
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

SERVER_NAMES = "DNS:localhost,IP:127.0.0.1"

SIGNING_CONFIG = """
[ca]
default_ca = signing
[signing]
database = index
new_certs_dir = .
rand_serial = yes
unique_subject = no
default_md = sha256
policy = any_name
[any_name]
commonName = optional
[authority]
basicConstraints = critical,CA:true
keyUsage = keyCertSign
subjectKeyIdentifier = hash
authorityKeyIdentifier = keyid
[client]
basicConstraints = CA:false
"""


@dataclass(frozen=True)
class Identity:
    """The PEM files of a certificate and its key."""

    certificate: Path
    key: Path

    @property
    def der(self) -> bytes:
        return ssl.PEM_cert_to_DER_cert(self.certificate.read_text())


class Authority:
    """A certificate authority whose own certificate is `folder`/ca.pem."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.root = self._create("ca", f"/CN=CA of {folder.name}", 400, "-addext", "keyUsage=keyCertSign")

    def issue(self, name: str, subject: str | None = None, days: int = 365, names: str = SERVER_NAMES) -> Identity:
        """Writes NAME.pem and NAME.key, good for a client or a loopback server. The common name defaults to NAME."""
        signer = ["-CA", str(self.root.certificate), "-CAkey", str(self.root.key)]
        extensions = ["-addext", "basicConstraints=CA:FALSE", "-addext", f"subjectAltName={names}"]
        return self._create(name, subject or f"/CN={name}", days, *signer, *extensions)

    def issue_dated(
        self, name: str, role: str, signer: Identity | None, starts: int = -9999, ends: int = 9999, subject: str = ""
    ) -> Identity:
        """An `authority` or a `client`, valid between two times in seconds from now. With no signer it signs itself."""
        made = Identity(self.folder / f"{name}.pem", self.folder / f"{name}.key")
        (self.folder / "signing.cnf").write_text(SIGNING_CONFIG)
        (self.folder / "index").touch()

        def openssl(*arguments: str | Path) -> None:
            subprocess.run(["openssl", *arguments], check=True, capture_output=True, cwd=self.folder)

        def time(seconds: int) -> str:
            return f"{datetime.now(UTC) + timedelta(seconds=seconds):%Y%m%d%H%M%SZ}"

        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc", "-keyout", str(made.key)]
        openssl("req", "-new", *key, "-subj", f"/CN={subject or name}", "-out", "request")
        issuer = ["-cert", str(signer.certificate)] if signer else ["-selfsign"]
        signing = ["-config", "signing.cnf", "-extensions", role, *issuer, "-keyfile", str((signer or made).key)]
        dates = ["-startdate", time(starts), "-enddate", time(ends)]
        openssl("ca", "-batch", "-notext", *signing, *dates, "-in", "request", "-out", made.certificate)
        return made

    def broker_config(self, **settings: str) -> str:
        """Issues `server`, and gives a configuration with a TLS listener that takes this authority's clients."""
        server = self.issue("server")
        defaults = {
            "listeners.ssl.1": "127.0.0.1:0",
            "ssl_options.cacertfile": self.root.certificate,
            "ssl_options.certfile": server.certificate,
            "ssl_options.keyfile": server.key,
            "ssl_options.verify": "verify_peer",
            "ssl_options.fail_if_no_peer_cert": "false",
            "auth_mechanisms.1": "PLAIN",
            "auth_mechanisms.2": "EXTERNAL",
        }
        return "".join(f"{key} = {value}\n" for key, value in (defaults | settings).items())

    def client_context(self, identity: Identity | None = None) -> ssl.SSLContext:
        """Trusts this authority, and shows `identity` if the server asks for one."""
        context = ssl.create_default_context(cafile=self.root.certificate)
        if identity:
            context.load_cert_chain(identity.certificate, identity.key)
        return context

    def _create(self, name: str, subject: str, days: int, *options: str) -> Identity:
        made = Identity(self.folder / f"{name}.pem", self.folder / f"{name}.key")
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc", "-keyout", str(made.key)]
        certificate = ["-x509", "-subj", subject, "-days", str(days), "-out", str(made.certificate)]
        subprocess.run(["openssl", "req", *key, *certificate, *options], check=True, capture_output=True)
        return made
