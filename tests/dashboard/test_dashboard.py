import re
import socket
import threading
import time
from copy import deepcopy
from types import SimpleNamespace

import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.responses import RedirectResponse
from starlette.routing import Mount

from postroad import App
from postroad.core.errors import ConfigError
from postroad.dashboard import create_app, sessions
from tests.support.inline import stats_of
from tests.support.scenario import Changed
from tests.support.waiting import until
from tests.support.web import Client, forms, start_dashboard

on_sqlite = pytest.mark.on("sqlite")
PAGES = ["/", "/doctor", "/dead", "/workers", "/trace", "/trace?q=x", "/map"]
TOKEN = "0123456789abcdef"


def failed_site(site, *scripts):
    for n, script in enumerate(scripts):
        site.work.enqueue(n, script=[script])
    site.deploy(attempts=1)
    site.burst()


@pytest.fixture
def mount():
    servers = []

    def mount(dashboard):
        api = Starlette(routes=[Mount("/admin/queues", dashboard)])
        server = uvicorn.Server(uvicorn.Config(api, log_level="warning"))
        listener = socket.create_server(("127.0.0.1", 0))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        servers.append((server, thread))
        return Client(listener.getsockname()[1])

    yield mount
    for server, thread in servers:
        server.should_exit = True
        thread.join()


def test_every_page_and_groups_of_dead_letters_on_every_backend(site):
    site.deploy(attempts=1, groups={"audit": {}})
    site.worker()
    for n in range(3):
        site.work.enqueue(n, script=["fail_until:fixed"])
    site.work.enqueue(9, script=["reject:no such card"])
    until(lambda: site.stats().dead == 4)
    client = start_dashboard(site)
    for path in [*PAGES, "/queues/shop.work", "/queues/shop.audit"]:
        page = client.get(path)
        assert (page.status, "s3cret" in page.text) == (200, False), path
    page = until(lambda: "2 kinds" in (page := client.get("/dead/shop.work")).text and page)
    assert "ValueError: # fails for now" in page.text

    site.open("fixed")
    larger, smaller = (form for form in forms(page, ".*?redrive") if "group" in form)
    assert client.post("/dead/shop.work/redrive", larger).status == 303
    site.wait_done([0, 1, 2])
    assert client.post("/dead/shop.work/delete", smaller).status == 303
    until(lambda: site.stats().dead == 0)


@on_sqlite
def test_pages_of_an_empty_broker_say_what_to_do(site):
    stats_of(site.app)  # This creates the file.
    client = start_dashboard(site)
    assert "This broker has no queue" in client.get("/doctor").text
    assert all('class="card empty"' in client.get(p).text for p in PAGES if p != "/doctor")
    assert client.get("/queues/shop.nothing").status == 404


@pytest.mark.parametrize("missing", [["broker"], ["store"], ["broker", "store"]], ids="+".join)
def test_a_dashboard_creates_no_sqlite_file_and_waits_for_the_first_send(tmp_path, mount, missing):
    def send(broker, store):
        app = App("shop", broker=broker, store=store)
        app.task("work", keep_result=True)(lambda: None).enqueue()

    used = {name: f"sqlite:///{tmp_path}/{name}.db" for name in ("broker", "store")}
    urls = used | {name: f"sqlite:///{tmp_path}/new-{name}.db" for name in missing}
    send(**used)
    client = mount(create_app(token=TOKEN, **urls))
    client.get("/admin/queues/login")
    client.post("/admin/queues/login", {"token": TOKEN})
    paths = [*PAGES, "/search?q=x", "/schedules", "/workflows"]
    for path in paths + ["/queues/shop.work"] * ("broker" not in missing):
        page = client.get(f"/admin/queues{path}")
        assert (page.status, f"new-{missing[0]}.db does not exist" in page.text) == (200, True), (
            path
        )
        assert not list(tmp_path.glob("new-*")), path
    client.get("/admin/queues/workflows/shop.work?id=x")
    assert not list(tmp_path.glob("new-*"))

    send(**urls)
    until(lambda: "does not exist" not in client.get("/admin/queues/").text)
    until(lambda: "shop.work" in client.get("/admin/queues/").text)


@pytest.mark.on("redis")
def test_pages_say_when_the_broker_is_down(site, rig):
    client = start_dashboard(site)
    with rig.crashed():
        assert "The broker cannot be read" in client.get("/").text
        assert all(client.get(path).status in (200, 503) for path in PAGES)
    until(lambda: "The broker cannot be read" not in client.get("/").text)


@on_sqlite
def test_deleting_a_group_spares_letters_that_failed_after_the_page_was_drawn(site):
    failed_site(site, "fail:1")
    client = start_dashboard(site)
    [form] = until(lambda: forms(client.get("/dead/shop.work"), ".*?delete"))
    late = site.work.enqueue(5, script=["fail:1"])
    site.burst()
    client.post("/dead/shop.work/delete", form)
    assert [letter["id"] for letter in site.dead()] == [late.id]


@on_sqlite
def test_an_edited_payload_keeps_its_ids_and_a_broken_edit_loses_nothing(site):
    message_id = site.send_raw(b'{"n": "seven"}')
    site.burst()
    client = start_dashboard(site)
    [form] = forms(client.get(f"/dead/shop.work/letter?id={message_id}"), ".*?edit")
    refused = client.post("/dead/shop.work/edit", form | {"payload": '{"n": 7,,}'})
    assert (refused.status, ",,}" in refused.text, site.stats().dead) == (400, True, 1)
    assert client.post("/dead/shop.work/edit", form | {"payload": '{\r\n"n": 7}\r\n'}).status == 303
    site.burst()
    assert [(run.n, run.id, run.tid) for run in site.runs()] == [(7, message_id, form["tid"])]
    assert site.stats().dead == 0


@on_sqlite
def test_pause_resume_and_replay(site):
    site.deploy(groups={"audit": {}})
    site.app.publish(Changed(1))
    client = start_dashboard(site)
    client.get("/")
    for action, paused in (("pause", True), ("resume", False)):
        client.post(f"/queues/shop.audit/{action}")
        assert site.json("queues")[0]["paused"] is paused
    assert "is not a moment" in client.post("/queues/shop.audit/replay", {"since": "soon"}).text
    client.post("/queues/shop.audit/replay", {"since": "1h"})
    assert "Replayed 1 event." in client.get("/queues/shop.audit").text
    assert site.stats("shop.audit").ready == 2


@on_sqlite
def test_only_its_own_forms_act_and_only_under_a_loopback_name(site):
    site.work.enqueue(1)
    client, pause = start_dashboard(site), "/queues/shop.work/pause"
    assert client.get("/", Host=f"localhost:{client.port}").status == 200
    for host in ("shop.example", "localhost.shop.example", "127.0.0.1.shop.example:80"):
        refused = client.get("/", Host=host)
        assert (refused.status, "shop.work" in refused.text) == (403, False)
    assert client.get(pause).status == 405
    assert client.post(pause, {"csrf": ""}).status == 403
    assert client.post(pause, {"csrf": "guess"}).status == 403
    assert client.post(pause, Origin="http://127.0.0.1:1").status == 403
    assert client.post(pause, Sec_Fetch_Site="same-site").status == 403
    assert site.json("queues")[0]["paused"] is False
    assert client.post(pause, Origin=client.url).status == 303


@on_sqlite
def test_read_only(site):
    failed_site(site, "fail:1")
    client = start_dashboard(site, "--read-only")
    for path in ("/dead/shop.work", "/queues/shop.work"):
        assert 'method="post"' not in client.get(path).text
    refused = client.post("/dead/shop.work/delete", {"id": site.dead()[0]["id"]})
    assert (refused.status, site.stats().dead) == (403, 1)


@on_sqlite
def test_another_address_needs_a_token(site):
    done = site.cli("dashboard", "--host=192.0.2.1")  # Refused before it would listen.
    assert (done.returncode, "POSTROAD_DASHBOARD_TOKEN" in done.stderr) == (2, True)

    site.work.enqueue(1)
    client = start_dashboard(site, env={"POSTROAD_DASHBOARD_TOKEN": TOKEN})
    for page in (
        client.get("/"),
        client.post("/queues/shop.work/pause"),
        client.post("/login", {"token": "no"}),
    ):
        assert (page.status, "shop.work" in page.text) == (401, False)
    assert client.get("/", Authorization=f"Bearer {TOKEN}").status == 200
    assert client.post("/login", {"token": f" {TOKEN}\n"}).status == 303
    assert "shop.work" in client.get("/", Host="queues.example").text
    assert TOKEN not in client.cookies.output()


@on_sqlite
def test_a_session_ends_in_every_process_at_its_logout_or_after_its_time(rig, mount, monkeypatch):
    root, tokens = "/admin/queues", [TOKEN, TOKEN, TOKEN[::-1]]
    one, twin, other = (mount(create_app(token=each, broker=rig.url)) for each in tokens)
    twin.cookies = other.cookies = one.cookies  # A browser shares them between ports.

    def log_in(client, token=TOKEN, link=""):
        assert client.get(f"{root}/login").status == 200
        return client.post(f"{root}/login", {"token": token, "next": link}).headers["location"]

    assert log_in(one, link="//shop.example/") == f"{root}/"
    assert log_in(other, tokens[2], "/%2e%2e/users") == f"{root}/"
    assert [each.get(f"{root}/").status for each in (one, twin, other)] == [200] * 3
    for path in ("/nothing", "/static/nothing.css"):
        lost = one.get(root + path)
        assert (lost.status, f'href="{root}/"' in lost.text) == (404, True)

    twin.cookies = deepcopy(one.cookies)
    one.post(f"{root}/logout")
    until(lambda: twin.get(f"{root}/").status == 401)
    assert log_in(one, link="/dead?page=2") == f"{root}/dead?page=2"
    assert [each.get(f"{root}/").status for each in (one, twin, other)] == [200, 401, 200]
    monkeypatch.setattr(sessions, "time", SimpleNamespace(time=lambda: time.time() + 13 * 3_600))
    assert one.get(f"{root}/").status == 401


@on_sqlite
def test_a_refusal_by_the_hosts_authentication_keeps_its_headers(rig, mount):
    def authorize(request):
        match request.query_params["by"]:
            case "challenge":
                raise HTTPException(401, headers={"WWW-Authenticate": "Basic"})
            case "raising":
                raise HTTPException(303, headers={"Location": "/sign-in"})
        return RedirectResponse("/sign-in", 303)

    client = mount(create_app(authorize=authorize, broker=rig.url))
    challenge = client.get("/admin/queues/?by=challenge")
    assert (challenge.status, challenge.headers["www-authenticate"]) == (401, "Basic")
    for way in ("raising", "returning"):
        redirect = client.get(f"/admin/queues/?by={way}")
        assert (redirect.status, redirect.headers["location"]) == (303, "/sign-in")


def test_mounting_needs_a_choice_of_authentication():
    for given in ({}, {"token": TOKEN, "authorize": bool}):
        with pytest.raises(ConfigError, match="say who may use it"):
            create_app(**given)
    with pytest.raises(ConfigError, match="at least 16"):
        create_app(token="")


@on_sqlite
def test_mounted_under_a_path_with_the_hosts_own_authentication(site, rig, mount, kind):
    def is_staff(request):
        return "x-staff" in request.headers

    async def is_staff_async(request):
        return is_staff(request)

    site.work.enqueue(1)
    authorize = is_staff if kind == "sync" else is_staff_async
    client = mount(create_app(authorize=authorize, broker=rig.url))
    assert client.get("/admin/queues/").status == 403
    links = re.findall(r'(?:href|src)="(.*?)"', client.get("/admin/queues/", X_Staff="1").text)
    assert "/admin/queues/queues/shop.work" in links
    assert {client.get(link, X_Staff="1").status for link in links} == {200}
    assert client.post("/admin/queues/queues/shop.work/pause", X_Staff="1").status == 303
