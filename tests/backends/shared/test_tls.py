"""Which certificates a client trusts. The handshakes run in memory."""

import shutil
import ssl
import subprocess
from contextlib import suppress

import pytest

from postroad.backends.shared.tls import tls_context
from postroad.core.urls import BrokerURL

pytestmark = pytest.mark.skipif(not shutil.which("openssl"), reason="it makes the certificates")

URL = BrokerURL("amqps://broker")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two authorities without the key usage extension, and a certificate that the first signed."""
    folder = tmp_path_factory.mktemp("tls")
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    signed = "-CA ca.pem -CAkey ca.key -addext subjectAltName=DNS:broker"
    for name, more in (("ca", ""), ("other", ""), ("broker", signed)):
        command = f"{request} -keyout {name}.key -out {name}.pem -subj /CN={name} {more}"
        subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(autouse=True)
def strict_by_default(monkeypatch):
    """Give every version of Python the default that it has from 3.13."""
    create = ssl.create_default_context

    def create_strict(**options):
        context = create(**options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_strict)


def connects(context, folder, host="broker"):
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_context.load_cert_chain(folder / "broker.pem", folder / "broker.key")
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = context.wrap_bio(down, up, server_hostname=host)
    for side in (client, server_context.wrap_bio(up, down, server_side=True)):
        with suppress(ssl.SSLWantReadError):
            side.do_handshake()
    try:
        client.do_handshake()
    except ssl.SSLCertVerificationError:
        return False
    return True


def test_a_named_authority_needs_no_key_usage_extension(folder):
    assert not connects(ssl.create_default_context(cafile=folder / "ca.pem"), folder)
    assert connects(tls_context(URL, ca_file=str(folder / "ca.pem")), folder)


def test_the_signature_and_the_host_name_are_still_checked(folder):
    assert not connects(tls_context(URL), folder)
    assert not connects(tls_context(URL, ca_file=str(folder / "other.pem")), folder)
    assert not connects(tls_context(URL, ca_file=str(folder / "ca.pem")), folder, host="another")


def test_checks_can_be_turned_off(folder):
    assert connects(tls_context(URL, verify=False), folder, host="another")
