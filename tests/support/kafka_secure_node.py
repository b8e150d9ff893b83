"""A Kafka node that asks for logins over TLS, and refuses whatever no ACL allows."""

import subprocess
from urllib.parse import quote, urlencode

from confluent_kafka import admin

from tests.support.kafka_node import Node
from tests.support.waiting import TIMEOUT, until

PASSWORD = "s3cr/et@#word"
PLAIN_USER, CERTIFIED_USER = "plain", "CN=client"

_MODULES = "org.apache.kafka.common.security"
_SCRAM = f"{_MODULES}.scram.ScramLoginModule required;"
_LOGINS = {
    "plain": f'{_MODULES}.plain.PlainLoginModule required user_{PLAIN_USER}="{PASSWORD}";',
    "scram-sha-256": _SCRAM,
    "scram-sha-512": _SCRAM,
    # Kafka's own validator for tests, which accepts unsigned JSON web tokens until they expire.
    "oauthbearer": f"{_MODULES}.oauthbearer.OAuthBearerLoginModule required"
    ' unsecuredLoginStringClaim_sub="broker";',
}


class SecureNode(Node):
    """The listener LOGIN takes SASL, and MUTUAL takes client certificates.

    The test itself is the anonymous user of the plain listener, who may do anything.
    """

    def __init__(self, folder):
        self.certificate = _self_signed(folder, "server")
        self.client_certificate = _self_signed(folder, "client")
        properties = {
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "super.users": "User:ANONYMOUS",
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": folder / "server.both",
            "ssl.truststore.type": "PEM",
            "ssl.truststore.location": self.client_certificate,
            "listener.name.mutual.ssl.client.auth": "required",
            "sasl.enabled.mechanisms": ",".join(_LOGINS).upper(),
            # A connection is closed when its token expires, unless the client logs in again.
            "listener.name.login.oauthbearer.connections.max.reauth.ms": 60_000,
        }
        for mechanism, module in _LOGINS.items():
            properties[f"listener.name.login.{mechanism}.sasl.jaas.config"] = module
        super().__init__(folder, properties, listeners={"LOGIN": "SASL_SSL", "MUTUAL": "SSL"})
        self.admin = admin.AdminClient({"bootstrap.servers": self.address, "log_level": 0})

    def url(self, namespace, user=None, password=PASSWORD, listener="LOGIN", **options):
        """An option's name has `_` in place of `.`, and None leaves it out."""
        options = {"ssl_ca_location": self.certificate} | options
        query = urlencode({k.replace("_", "."): v for k, v in options.items() if v is not None})
        login = f"{user}:{quote(password, safe='')}@" if user else ""
        return f"kafka://{login}127.0.0.1:{self.ports[listener]}/{namespace}?{query}"

    def add_scram_user(self, user, mechanism="SCRAM-SHA-512"):
        info = admin.ScramCredentialInfo(admin.ScramMechanism[mechanism.replace("-", "_")], 4_096)
        change = admin.UserScramCredentialUpsertion(user, info, PASSWORD.encode())
        self.admin.alter_user_scram_credentials([change])[user].result(TIMEOUT)

    def allow(self, user, grants):
        """Each grant is an operation, "topic" or "group", and a prefix of names."""
        bindings = {
            admin.AclBinding(kind, prefix, "prefixed", f"User:{user}", "*", operation, "allow")
            for operation, kind, prefix in grants
        }
        for answer in self.admin.create_acls(list(bindings)).values():
            answer.result(TIMEOUT)
        of_user = admin.AclBindingFilter("any", None, "any", f"User:{user}", None, "any", "any")
        until(lambda: bindings <= set(self.admin.describe_acls(of_user).result(TIMEOUT)))


def _self_signed(folder, name):
    """Write `name.pem`, `name.key`, and `name.both` with the two. Return the first."""
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    request += f" -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
    request += f" -keyout {name}.key -out {name}.pem"
    subprocess.run(request.split(), cwd=folder, check=True, capture_output=True)
    key, certificate = folder / f"{name}.key", folder / f"{name}.pem"
    (folder / f"{name}.both").write_text(key.read_text() + certificate.read_text())
    return certificate
