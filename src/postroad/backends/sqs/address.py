"""What an sqs:// URL says. All that it leaves out comes from AWS's usual configuration."""

import re

from postroad.core.errors import ConfigError, did_you_mean
from postroad.core.urls import BrokerURL

_OPTIONS = ("endpoint_url", "profile")


class Address:
    def __init__(self, url: BrokerURL) -> None:
        self._shown = str(url)
        if url.user or url.password:
            raise ConfigError(
                f"{url} takes no user or password. Give credentials as for any AWS client: a role,"
                " AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or ?profile=."
            )
        (region, port), *more = url.hosts
        if more or port or not re.fullmatch(r"([a-z]+(-[a-z0-9]+)+)?", region):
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
        for option in url.query.keys() - _OPTIONS:
            raise ConfigError(
                f"{url} has no option {option!r}, only {' and '.join(_OPTIONS)}."
                + did_you_mean(option, _OPTIONS)
            )
        self.profile = url.query.get("profile")
        self.endpoint_url = url.query.get("endpoint_url")

    def __str__(self) -> str:
        return self._shown
