"""The image looks up an upstream's name, and verifies its certificate."""

import ssl
import subprocess

import pytest

from containers import TRAFFIC, status
from stubs import name_server, site

NAME, OTHER = "api.tokentap.test", "other.tokentap.test"
ROOTS = "/etc/ssl/certs/ca-certificates.crt"


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("certificates")

    def issue(name, *flags):
        key = "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"
        files = "-keyout", f"{name}.key", "-out", f"{name}.crt", "-subj", f"/CN={name}"
        subprocess.run(["openssl", "req", "-x509", *key, *files, *flags], cwd=folder, check=True)

    issue("authority")
    issue(
        *("server", "-CA", "authority.crt", "-CAkey", "authority.key"),
        *("-addext", f"subjectAltName=DNS:{NAME}", "-addext", "basicConstraints=CA:FALSE"),
    )
    return folder


@pytest.fixture(scope="module")
def port(certificates):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificates / "server.crt", certificates / "server.key")
    with name_server(NAME, OTHER), site({"/page": {}}, tls) as port:
        yield port


@pytest.mark.parametrize(
    ("name", "is_trusted", "refusal"),
    [(NAME, True, None), (OTHER, True, "not valid for name"), (NAME, False, "UnknownIssuer")],
    ids=["right name", "wrong name", "unknown authority"],
)
def test_the_upstream_is_verified(start, certificates, port, name, is_trusted, refusal):
    # No public authority signs for a test, so the test's own takes the place of the image's roots.
    trust = [f"--volume={certificates / 'authority.crt'}:{ROOTS}:ro"] * is_trusted
    tap = start(f"--upstream=https://{name}:{port}", flags=["--dns=127.0.0.1", *trust])
    assert status(f"{TRAFFIC}/page") == (502 if refusal else 200)
    if refusal:
        tap.wait_for("the cause", lambda: refusal in tap.messages())


def test_the_image_has_the_public_roots(start):
    # The tap would not start without any.
    tap = start(f"--upstream=https://{NAME}")
    roots = ssl.create_default_context(cafile=f"{tap.process}/root{ROOTS}").get_ca_certs()
    assert any((("commonName", "ISRG Root X1"),) in root["subject"] for root in roots)


def test_a_short_name_is_found_in_the_search_domain_as_a_service_is(start, port):
    with site({"/page": {}}) as plain:
        lookup = "--dns=127.0.0.1", "--dns-search=tokentap.test", "--dns-option=ndots:5"
        start(f"--upstream=http://api:{plain}", flags=lookup)
        assert status(f"{TRAFFIC}/page") == 200
