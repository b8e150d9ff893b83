import json
import os
import shutil
import subprocess
import tarfile
import tempfile
from functools import reduce
from pathlib import Path

import pytest
from filelock import FileLock
from jsonschema import Draft7Validator

from tests.support import conda
from tests.support.processes import run_cli

SPECS = "6.11.1"

SHOP = '''
import dataclasses, datetime, decimal, enum, typing
import attrs, msgspec, pydantic
from postroad import App, event

print("noise")
app = App("shop", broker="amqp://user:hunter2@127.0.0.1:1")

class Size(enum.Enum):
    SMALL = "s"

class Card(msgspec.Struct, tag=True):
    number: str

class Cash(msgspec.Struct, tag=True): ...

@dataclasses.dataclass
class Item:
    size: Size
    parts: list["Item"]

class Place(pydantic.BaseModel):
    point: tuple[float, float]
    within: "Place | None" = None

@event("order.created", key="order_id", topic="order")
class Created(msgspec.Struct, rename="camel"):
    order_id: int
    items: list[Item]
    payment: Card | Cash

@event("order.moved", topic="order")
class Moved(pydantic.BaseModel):
    """It went elsewhere."""
    to: Place

@event("größe.geändert")
@attrs.define
class OnlyPublished:
    discriminator: int

@app.on(Created, Moved, group="orders")
def follow(order): ...

@app.task("card.charge", key="order_id", keep_result=True)
def charge(order_id: int, cents: decimal.Decimal, on: datetime.date | None = None, note=object(),
           pair: tuple[int, str] = (1, "a"), at: Place | None = None, **more: int):
    """Takes the money."""

@app.task
def idle(): ...

@app.workflow("order.place")
def place(order_id: int) -> Item: ...
'''


@pytest.fixture(scope="module")
def official_schema():
    """From the AsyncAPI Initiative's own npm package, fetched once."""
    cache = Path(tempfile.gettempdir()) / f"postroad-test-asyncapi-{os.getuid()}"
    cache.mkdir(exist_ok=True)
    package = cache / f"asyncapi-specs-{SPECS}.tgz"
    with FileLock(cache / "lock"):
        if not package.exists():
            path = os.environ["PATH"]
            if not shutil.which("npm"):
                path = f"{conda.fetch('nodejs')}{os.pathsep}{path}"
            command = ["npm", "pack", "--no-update-notifier", f"@asyncapi/specs@{SPECS}"]
            env = os.environ | {"PATH": path}
            done = subprocess.run(command, cwd=cache, env=env, capture_output=True, text=True)
            if done.returncode:
                give_up = pytest.fail if os.environ.get("CI") else pytest.skip
                give_up(f"@asyncapi/specs could not be fetched: {done.stderr}")
    with tarfile.open(package) as files:
        return json.load(files.extractfile("package/schemas/3.0.0-without-$id.json"))


@pytest.fixture(scope="module")
def document(tmp_path_factory):
    folder = tmp_path_factory.mktemp("asyncapi")
    (folder / "shop.py").write_text(SHOP, "utf-8")
    done = run_cli("asyncapi", "shop:app", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert "hunter2" not in done.stdout + done.stderr
    return json.loads(done.stdout)


def test_the_official_schema_accepts_it(document, official_schema):
    validator = Draft7Validator(official_schema)
    validator.validate(document)
    wrong = {"channels": {"c": {"messages": {"m": {"payload": {"type": "none"}}}}}}
    assert not validator.is_valid(document | wrong)


def test_every_reference_leads_somewhere(document):
    references = []
    json.loads(json.dumps(document), object_hook=lambda o: references.append(o.get("$ref")))
    assert len(set(references)) > 10
    for reference in filter(None, references):
        assert reduce(dict.get, reference.split("/")[1:], document), reference


def test_it_says_what_the_app_sends_and_receives(document):
    def address(operation):
        return document["channels"][operation["channel"]["$ref"].split("/")[-1]]["address"]

    operations = document["operations"].values()
    assert [(o["action"], address(o), o["x-postroad-queue"]) for o in operations] == [
        ("receive", "order.created", "shop.orders"),
        ("receive", "order.moved", "shop.orders"),
        ("send", "shop.card.charge", "shop.card.charge"),
        ("receive", "shop.card.charge", "shop.card.charge"),
        ("send", "shop.idle", "shop.idle"),
        ("receive", "shop.idle", "shop.idle"),
        ("send", "shop.order.place", "shop.order.place"),
        ("receive", "shop.order.place", "shop.order.place"),
    ]
    assert document["operations"]["shop.card.charge.send"]["description"] == "Takes the money."
    assert message(document, "order.created")["x-postroad-key"] == "orderId"
    arguments = message(document, "shop.card.charge")["payload"]["properties"]
    assert arguments["pair"]["default"] == [1, "a"]


def message(document, address):
    (channel,) = (each for each in document["channels"].values() if each["address"] == address)
    (only,) = channel["messages"].values()
    return only


CHARGE = {"order_id": 7, "cents": "1.5", "pair": [1, "b"], "at": {"point": [1, 2]}, "extra": 1}
CREATED = {"orderId": 7, "items": [{"size": "s", "parts": []}], "payment": {"type": "Cash"}}


@pytest.mark.parametrize(
    ("address", "valid", "spoilers"),
    [
        (
            "shop.card.charge",
            CHARGE,
            [{"order_id": "7"}, {"pair": ["b", 1]}, {"extra": "x"}, {"at": {"point": [1, "x"]}}],
        ),
        ("order.created", CREATED, [{"payment": {"type": "Card"}}, {"items": [{"size": "s"}]}]),
        ("order.moved", {"to": {"point": [1, 2]}}, [{"to": {"point": [1, 2], "within": {}}}]),
        ("größe.geändert", {"discriminator": 1}, [{"discriminator": "x"}]),
    ],
)
def test_the_payload_schemas_tell_good_from_bad(document, address, valid, spoilers):
    payload = message(document, address)["payload"]
    validator = Draft7Validator({"allOf": [payload], "components": document["components"]})
    validator.validate(valid)
    assert not any(map(validator.is_valid, [{}, *(valid | spoiler for spoiler in spoilers)]))


def test_an_annotation_that_cannot_be_used_is_named(tmp_path):
    source = "from postroad import App\napp = App('shop')\n@app.task\ndef work(n: 'Missing'): ..."
    (tmp_path / "shop.py").write_text(source)
    done = run_cli("asyncapi", "shop:app", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert "annotations of shop.work" in done.stderr
