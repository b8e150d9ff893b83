"""Parsing an sqs:// URL."""

import re

from postroad.backends.shared.url_options import check_option_names
from postroad.core.errors import ConfigError
from postroad.core.urls import BrokerURL

_OPTIONS = ("endpoint_url", "profile")


class SQSAddress:
    """The region, namespace and options of a URL. AWS's usual configuration gives the rest."""

    def __init__(self, url: BrokerURL) -> None:
        self._safe_url = str(url)
        if url.user or url.password:
            raise ConfigError(
                f"{url} takes no user or password. Give credentials as for any AWS client: a role,"
                " AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or ?profile=."
            )
        (region, port), *other_hosts = url.hosts
        if other_hosts or port or not re.fullmatch(r"([a-z]+(-[a-z0-9]+)+)?", region):
            raise ConfigError(
                f"{url} does not name a region. Write sqs://eu-west-1, or sqs:// for the configured"
                " one. For another server, set AWS_ENDPOINT_URL or add ?endpoint_url=."
            )
        self.region = region or None
        self.namespace = url.path or "postroad"
        if not re.fullmatch(r"[A-Za-z0-9_]{1,24}", self.namespace):
            raise ConfigError(
                f"{self.namespace!r} cannot be a namespace on SQS. Use at most 24 ASCII letters,"
                " digits and '_', as in sqs://eu-west-1/staging."
            )
        check_option_names(url, _OPTIONS)
        self.profile = url.query.get("profile")
        self.endpoint_url = url.query.get("endpoint_url")

    def __str__(self) -> str:
        return self._safe_url
