"""Runs the dashboard under Uvicorn, for `postroad dashboard` and `postroad demo`."""

import os
import socket

import uvicorn

from postroad.client.connections import Connections
from postroad.core.errors import ConfigError
from postroad.core.urls import ConnectionURLs
from postroad.dashboard.access import LOOPBACK, AccessPolicy, LoopbackAccess, TokenAccess
from postroad.dashboard.routes import build


class DashboardServer:
    """Binds its port when it is created, so that its URL can be shown and opened before `run`."""

    def __init__(self, urls: ConnectionURLs, host: str, port: int, read_only: bool) -> None:
        urls = Connections(urls).urls
        app = build(urls, _access_policy(host, urls), read_only)
        self._server = uvicorn.Server(uvicorn.Config(app, log_level="warning", lifespan="off"))
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._socket = socket.create_server((host, port), family=family)
        except OSError as error:
            why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise ConfigError(
                f"The dashboard cannot listen on {host}:{port}: {why}. Give another --port."
            ) from None
        shown = f"[{host}]" if ":" in host else host
        self.url = f"http://{shown}:{self._socket.getsockname()[1]}/"

    def run(self) -> None:
        self._server.run([self._socket])


def _access_policy(host: str, urls: ConnectionURLs) -> AccessPolicy:
    if token := os.environ.get("POSTROAD_DASHBOARD_TOKEN"):
        return TokenAccess(token, urls)
    if host not in LOOPBACK:
        raise ConfigError(
            f"--host {host} lets others reach the dashboard, so it needs a token to log in with."
            " Set POSTROAD_DASHBOARD_TOKEN, for example to the output of `openssl rand -hex 16`."
        )
    return LoopbackAccess()
