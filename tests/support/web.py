"""A plain HTTP client for servers on loopback, and the dashboard as a process."""

import html
import re
from contextlib import closing
from http.client import HTTPConnection
from http.cookies import SimpleCookie
from urllib.parse import urlencode

from tests.support.processes import POSTROAD
from tests.support.waiting import TIMEOUT, until


class Client:
    """Keeps cookies, and follows no redirect."""

    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.cookies = SimpleCookie()

    def get(self, path, **headers):
        return self._request("GET", path, None, headers)

    def post(self, path, form=(), **headers):
        """With the token that the dashboard's own forms have, unless `form` has another."""
        csrf = self.cookies.get("postroad_csrf")
        form = {"csrf": csrf.value if csrf else ""} | dict(form)
        return self._request("POST", path, urlencode(form), headers)

    def _request(self, method, path, body, headers):
        headers["Cookie"] = "; ".join(f"{k}={v.value}" for k, v in self.cookies.items() if v.value)
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT)) as connection:
            named = {name.replace("_", "-"): value for name, value in headers.items()}
            connection.request(method, path, body, named)
            response = connection.getresponse()
            response.text = response.read().decode()
        for line in response.headers.get_all("set-cookie", ()):
            self.cookies.load(line)
        return response


def forms(page, action):
    """The hidden fields of each form that posts there."""
    return [
        {
            name: html.unescape(value)
            for name, value in re.findall(r'name="(\w+)" value="(.*?)"', form, re.S)
        }
        for form in re.findall(r"<form .*?</form>", page.text, re.S)
        if re.search(f'action="{action}"', form.partition(">")[0])
    ]


def start_dashboard(site, *flags, env=None):
    urls = ["--broker", site.rig.url] + ["--store", site.store] * bool(site.store)
    process = site.spawn([*POSTROAD, "dashboard", "--port=0", *urls, *flags], env=env)
    return Client(int(until(lambda: re.search(r"http://127.0.0.1:(\d+)/", process.log))[1]))
