"""Logging in to Amazon MSK with IAM, through tokens that AWS's signer library makes."""

import os
import re
import time

from postroad.core.errors import ConfigError, Unavailable
from postroad.core.urls import BrokerURL

MECHANISM = "AWS_MSK_IAM"
"""The name that AWS's Java client uses. On the wire, the mechanism is OAUTHBEARER."""

_REGION_IN_HOST = re.compile(r"\.kafka(?:-serverless)?\.([a-z0-9-]+)\.amazonaws\.com(?:\.cn)?$")
_MIN_TIME_LEFT = 14 * 60
"""A token lasts 15 minutes, so this lets the clients that start within a minute share one."""


class MskLogin:
    """Signs tokens with the process's AWS credentials, which botocore finds in its usual places."""

    def __init__(self, url: BrokerURL) -> None:
        if url.user:
            raise ConfigError(
                f"The URL of {url} has both a user and sasl.mechanism={MECHANISM}, which logs in"
                " with AWS credentials. Leave out the user and the password."
            )
        try:
            from aws_msk_iam_sasl_signer.MSKAuthTokenProvider import generate_auth_token
        except ModuleNotFoundError as error:
            raise ConfigError(
                f"sasl.mechanism={MECHANISM} needs the {error.name} package, which is not"
                " installed. Install Postroad with its 'msk' extra: postroad[msk]."
            ) from error
        self._generate = generate_auth_token
        self._url = url
        self._region = _region(url)
        self._token = "", 0.0

    def token(self, _config: str | None = None) -> tuple[str, float]:
        """A token and when it expires. librdkafka calls this again before that time."""
        if self._token[1] - time.time() < _MIN_TIME_LEFT:
            self._token = self._sign()
        return self._token

    def _sign(self) -> tuple[str, float]:
        from botocore.exceptions import BotoCoreError, ClientError, CredentialRetrievalError

        problem = f"The IAM login to {self._url} has no AWS credentials"
        remedy = "Give the process a role, or set AWS_PROFILE or AWS's access key variables."
        try:
            token, expires_ms = self._generate(self._region)
        except CredentialRetrievalError as error:
            raise Unavailable(f"{problem}: {error}") from error
        except (BotoCoreError, ClientError) as error:
            raise ConfigError(f"{problem}: {str(error).rstrip('.')}. {remedy}") from error
        # The signer raises these when botocore finds no credentials, or empty ones.
        except (AttributeError, ValueError):
            raise ConfigError(f"{problem}. {remedy}") from None
        return token, expires_ms / 1_000


def _region(url: BrokerURL) -> str:
    """The cluster's region. Its host name comes first, since the process may run in another."""
    if found := _REGION_IN_HOST.search(url.hosts[0][0].lower()):
        return found[1]
    if region := os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"):
        return region
    raise ConfigError(
        f"The IAM login to {url} needs the cluster's region, which the host name does not give."
        " Set AWS_REGION."
    )
