"""Finding dead letters and acting on them, and replays, over HTTP."""

import asyncio
import html
import json
import os
import re
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest

from postroad.admin import dead_letters, locks
from postroad.client.connections import Connections
from postroad.core.urls import ConnectionURLs
from postroad.runtime import io_thread
from tests.support.scenario import Changed
from tests.support.waiting import until
from tests.support.web import forms, start_dashboard

pytestmark = pytest.mark.on("sqlite")
DEAD = "/dead/shop.work"


def fail_with(site, errors, **options):
    """Make a dead letter for each error. Their field `n` counts from 0."""
    site.deploy(**options)
    ids = [site.work.enqueue(n, "k", [f"reject:{error}"]).id for n, error in enumerate(errors)]
    site.burst()
    return ids


def read(client, path, **query):
    """A page, once it has read all the letters."""
    address = f"{path}?{urlencode(query)}"
    return until(lambda: "so far." not in (page := client.get(address)).text and page)


def words(page):
    return " ".join(html.unescape(re.sub("<.*?>", "", page.text)).split())


def submit(client, path, form):
    """The words of the page at which a browser would end up."""
    response = client.post(path, form)
    return words(client.get(response.headers["location"]) if response.status == 303 else response)


def listed_ids(page):
    return re.findall(r"/letter\?id=(\w+)", page.text)


def test_letters_are_paged_and_found_and_a_search_limits_the_action(site):
    ids = fail_with(site, ["Card 42 Declined"] * 60)
    client = start_dashboard(site)
    until(lambda: "Card 42 Declined" in client.get("/dead").text)  # No worker is left to tell.
    first, second = read(client, DEAD), read(client, DEAD, page=2)
    assert ('rel="next"' in first.text, 'rel="next"' in second.text) == (True, False)
    assert sorted(listed_ids(first) + listed_ids(second)) == sorted(ids)
    for search in ("n=42", '"n": 42', '"n": 42,', f" {ids[42].upper()} "):
        assert listed_ids(read(client, DEAD, search=search)) == [ids[42]]
    assert "60 dead letters" in words(read(client, DEAD, search="card 42 declined"))
    mixed = read(client, DEAD, search="42")
    assert listed_ids(mixed)[0] == ids[42]

    assert f'method="post" action="{DEAD}' not in mixed.text  # Each button leads to a question.
    [exact] = (form for form in forms(mixed, f"{DEAD}/redrive") if "exact" in form)
    assert "Only 1 of them matches" in words(read(client, f"{DEAD}/redrive", search="42"))
    [form] = forms(read(client, f"{DEAD}/redrive", **exact), f"{DEAD}/redrive")
    assert client.post(f"{DEAD}/redrive", form).headers["location"] == f"{DEAD}?search=42"
    assert {letter["id"] for letter in site.dead()} == set(ids) - {ids[42]}


def test_deleting_a_group_shows_its_errors_and_takes_no_others(site):
    mailboxes = [f"no mailbox user{n}@example.com" for n in range(3)]
    fail_with(site, ["HTTP 400", "HTTP 404", "HTTP 503", "HTTP 503", *mailboxes])
    client, delete = start_dashboard(site), f"{DEAD}/delete"
    addresses, unavailable, *_ = (f for f in forms(read(client, DEAD), delete) if "group" in f)
    for group, shown in ((addresses, mailboxes), (unavailable, ["HTTP 503"] * 2)):
        question = read(client, delete, **group)
        assert all(error in question.text for error in shown)
        assert "HTTP 40" not in question.text
        [form] = forms(question, delete)
        assert f"Deleted {len(shown)} dead letters." in submit(client, delete, form)
    somebody_else = form | {"submission": "another"}
    assert "Nothing was changed. By then" in submit(client, delete, somebody_else)
    for stale in ({"group": "0123456789abcdef", "until": "9e9"}, {"until": "nan"}):
        assert "out of date" in submit(client, delete, stale)
    assert sorted(letter["error"][-3:] for letter in site.dead()) == ["400", "404"]


def test_an_edit_keeps_the_original_and_a_refused_one_keeps_the_form(site):
    site.deploy(key="key", attempts=1)
    pads = ["small \u202e\xad\U000e0001", os.urandom(20_000).hex()]  # In a header, and in a record.
    ids = [site.work.enqueue(1, "k", ["fail_until:fixed"], pad).id for pad in pads]
    site.burst()
    client, edit = start_dashboard(site), f"{DEAD}/edit"

    def open_letter(message_id):
        return forms(client.get(f"{DEAD}/letter?id={message_id}"), edit)

    [form] = open_letter(ids[0])
    for payload in ('{"key": 1e999}', '{"key": "\\ud800"}', '{"key": [1]}', "{}", "[]", ""):
        refused = client.post(edit, form | {"payload": payload})
        assert (refused.status, len(forms(refused, edit))) == (400, 1), payload
        assert payload in words(refused)
        assert "fail_until:fixed" in refused.text
    for _ in range(2):  # A second edit must not take the first one for the original.
        for message_id in ids:
            client.post(edit, open_letter(message_id)[0] | {"payload": '{"key": "k", "n": "x"}'})
        site.burst()
    for message_id, pad in zip(ids, pads, strict=True):
        _, original = open_letter(message_id)
        assert json.loads(original["payload"])["pad"] == pad
        assert "Edited and redrove 1" in submit(client, edit, original)
    site.open("fixed")
    site.burst()
    assert site.done() == [1, 1]


def test_a_form_acts_once_and_says_so_when_its_letter_is_gone(site):
    ids = fail_with(site, ["no"] * 3)
    client, edit = start_dashboard(site), f"{DEAD}/edit"
    pages = [client.get(f"{DEAD}/letter?id={each}") for each in ids]
    edited, unchanged, deleted = (forms(page, edit)[0] for page in pages)
    for _ in range(2):
        assert "Edited and redrove 1" in submit(client, edit, edited | {"payload": '{"n": 7}'})
    shown = html.unescape(re.search(r"<textarea.*?>(.*)</textarea>", pages[1].text, re.S)[1])
    as_sent = unchanged | {"payload": shown.replace("\n", "\r\n")}
    assert "Redrove 1 dead letter." in submit(client, edit, as_sent)
    client.post(f"{DEAD}/delete", {"id": ids[2]})
    late = client.post(edit, deleted | {"payload": '{"n": 8}'})  # This is another tab.
    assert (late.status, '{"n": 8}' in words(late), "Deleted 1" in late.text) == (409, True, False)
    assert "Deleted 1" in client.get(DEAD).text
    assert "Nothing was changed." in submit(client, f"{DEAD}/redrive", {"id": ids[2]})
    assert (site.stats().ready, site.stats().dead) == (2, 0)


@pytest.mark.on("sqlite", "postgres", "redis")
def test_of_two_processes_that_edit_a_letter_at_once_one_sends_it(site, rig, monkeypatch):
    [message_id] = fail_with(site, ["no"])
    connections, spec = Connections(ConnectionURLs(rig.url, None)), site.work._handler.spec
    # As in separate processes, the edits share no lock but the one in the store.
    monkeypatch.setattr(locks, "_local_locks", SimpleNamespace(setdefault=lambda _, new: new))

    async def edit_at_once():
        selections = (dead_letters.Selection([message_id]) for _ in range(2))
        return await asyncio.gather(
            *(dead_letters.redrive_edited(connections, spec, each, b"{}") for each in selections)
        )

    assert sorted(io_thread.run(edit_at_once())) == [0, 1]
    assert site.stats().ready == 1


def test_an_edit_can_move_a_message_to_another_tenant(site):
    [message_id] = fail_with(site, ["no"], tenant="key")
    client, letter = start_dashboard(site), f"{DEAD}/letter?id={message_id}"
    assert "tenantname" in client.get(letter).text
    client.post(f"{DEAD}/edit", {"id": message_id, "payload": '{"key": "other", "n": "x"}'})
    site.burst()
    edited = client.get(letter)
    assert (edited.status, "tenantname" in edited.text) == (200, False)


def test_a_replay_is_previewed_in_utc_and_sent_once(site):
    site.deploy(groups={"audit": {}})
    site.app.publish(Changed(1))
    client, replay = start_dashboard(site, env={"TZ": "XYZ+9"}), "/queues/shop.audit/replay"
    start = f"{datetime.now(UTC) - timedelta(hours=1):%Y-%m-%d %H:%M:%S}"
    for since in (f"{start} UTC", start):
        preview = read(client, replay, since=since, until="now")
        assert "Replay 1 event?" in preview.text
        assert f"{start} UTC</dd>" in preview.text
    refused = read(client, replay, since="soon", until="1h")
    assert (refused.status, forms(refused, replay)) == (400, [{"since": "soon", "until": "1h"}])

    site.app.publish(Changed(2))  # It comes after the period that was shown.
    [form] = (form for form in forms(preview, replay) if "csrf" in form)
    for _ in range(2):
        assert "Replayed 1 event." in submit(client, replay, form)
    other = start_dashboard(site)
    other.cookies = client.cookies
    assert "acted the first time" in submit(other, replay, form)
    assert site.stats("shop.audit").ready == 3
