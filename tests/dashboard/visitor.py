"""Reads the dashboard's pages as text, and follows their links and buttons, without a browser."""

import html
import re
from urllib.parse import urldefrag, urlencode, urljoin

from tests.support.waiting import until
from tests.support.web import start_dashboard


def words(markup):
    """The text of some markup, with one space between any two pieces."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


class Visitor:
    """Somebody who is on one page of a dashboard."""

    def __init__(self, site):
        self.client = start_dashboard(site)
        self.address = "/"

    def open(self, link, **query):
        link += f"?{urlencode(query)}" * bool(query)
        self.address = urldefrag(urljoin(self.address, link)).url
        response = self.client.get(self.address)
        self.status, self.markup = response.status, response.text
        self.text = words(self.markup.partition("<main>")[2])
        return self

    def wait_for(self, text):
        """Reload the page until it has this text."""
        until(lambda: text in self.open(self.address).text)
        return self

    def search(self, text):
        """Use the search box. A search that runs out of time, on a busy machine, is repeated."""
        until(lambda: "More may match" not in self.open("/search", q=text).text)
        return self

    def rows(self, section=""):
        """The text of each row of the tables, or only of those in the section with this id."""
        part = self.markup
        if section:
            part = part.partition(f'id="{section}"')[2].partition("</section>")[0]
        bodies = re.findall(r"<tbody>.*?</tbody>", part, re.S)
        return [words(row) for row in re.findall(r"<tr>.*?</tr>", "".join(bodies), re.S)]

    def lanes(self):
        """The text of each line of the time lines."""
        lanes = self.markup.split('<div class="lane">')[1:]
        return [words(lane.partition("</section>")[0]) for lane in lanes]

    def follow(self, label):
        """Open the first link whose text starts with `label`."""
        links = re.findall(r'<a [^>]*href="(.*?)"[^>]*>(.*?)</a>', self.markup, re.S)
        return self.open(next(html.unescape(to) for to, t in links if words(t).startswith(label)))

    def forms(self, button):
        """The address and fields of each form that has this button."""
        forms = re.findall(
            r'<form method="post" action="(.*?)"[^>]*>(.*?)</form>', self.markup, re.S
        )
        return [
            (to, {k: html.unescape(v) for k, v in re.findall(r'name="(\w+)" value="(.*?)"', form)})
            for to, form in forms
            if words(form) == button
        ]

    def submit(self, form):
        response = self.client.post(*form)
        assert response.status == 303, words(response.text)
        return self.open(response.headers["Location"])
