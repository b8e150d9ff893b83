"""The TLS settings of a client, from the files that a broker URL names."""

import ssl

from postroad.core.errors import ConfigError
from postroad.core.urls import BrokerURL


def tls_context(
    url: BrokerURL,
    *,
    ca_file: str | None = None,
    cert_file: str | None = None,
    key_file: str | None = None,
    verify: bool = True,
) -> ssl.SSLContext:
    """A context that checks the server's certificate and host name, unless `verify` is false."""
    try:
        context = ssl.create_default_context(cafile=ca_file)
        if cert_file is not None:
            # Without a password, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(cert_file, key_file, password="")
    except OSError as error:
        files = ", ".join(filter(None, (ca_file, cert_file, key_file)))
        raise ConfigError(
            f"The TLS files of {url} ({files}) cannot be used: {error}."
            " Name readable PEM files, with a key that is not encrypted."
        ) from None
    if ca_file is not None:
        # From 3.13, Python refuses an authority that lacks extensions such as key usage, which
        # `openssl req -x509` leaves out. The user has chosen to trust this one.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context
