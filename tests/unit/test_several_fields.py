"""`key` and `once` with a tuple of fields."""

import msgspec
import pytest

from postroad import current, event
from postroad.admin.asyncapi import describe
from postroad.backends.shared.foreign import key_in
from tests.support.cli import call_cli
from tests.support.inline import stats_of, work_until


@event("stock.changed", key=("shop", "item_no"))
class Changed(msgspec.Struct, rename="camel"):
    shop: str | None
    item_no: int | None
    n: int = 0


def run_all(app):
    work_until(app, lambda: not any(each.ready or each.unacked for each in stats_of(app).values()))


@pytest.mark.parametrize(
    ("shop", "item_no", "key"),
    [("é", 7, '["é","7"]'), ('a","b', None, '["a\\",\\"b",null]'), (None, None, None)],
)
def test_every_kind_of_sender_gives_the_same_key(app, tmp_path, shop, item_no, key):
    keys = []

    @app.task(key=("shop", "item_no"))
    def count(item_no: int | None, shop: str | None = shop):
        keys.append(current().key)

    app.on(Changed)(lambda _: keys.append(current().key))
    count.enqueue(item_no)
    app.publish(Changed(shop, item_no))
    body = msgspec.json.encode(Changed(shop, item_no)).decode()
    env = {"POSTROAD_BROKER": f"sqlite:///{tmp_path}/app.db"}
    assert call_cli("publish", "stock.changed", body, env=env).returncode == 0
    work_until(app, lambda: len(keys) == 3)
    assert keys == [key] * 3
    # Other languages often leave a null field out.
    fields = {"itemNo": item_no, "shop": shop}
    foreign = msgspec.json.encode({name: value for name, value in fields.items() if value})
    assert key_in(foreign, app._registry.handlers["shop.stock.changed"].spec, "") == key


def test_the_command_line_names_each_field_for_a_new_queue(app, tmp_path):
    env, keys = {"POSTROAD_BROKER": f"sqlite:///{tmp_path}/app.db"}, []
    flags = "--key", "a", "--key", "b"
    refused = call_cli("enqueue", "shop.work", '{"a": 1}', *flags, env=env)
    assert "There is no 'b' field" in refused.stderr
    assert call_cli("enqueue", "shop.work", '{"b": 2, "a": 1}', *flags, env=env).returncode == 0
    app.task("work", key=("a", "b"))(lambda a, b: keys.append(current().key))
    work_until(app, lambda: keys)
    assert keys == ['["1","2"]']


def test_once_compares_all_the_fields(app):
    tasks, events = [], []
    task = app.task("work", once=("a", "b"), concurrency=1)(lambda a, b, n: tasks.append((a, b)))
    app.on(Changed, once=("shop", "item_no"))(lambda e: events.append((e.shop, e.item_no)))
    distinct = [("a", 11), ("a1", 1), ("a", 1), ("a", None)]
    for n, values in enumerate([*distinct, (None, None)] * 2):
        task.enqueue(*values, n)
        app.publish(Changed(*values, n))
    run_all(app)
    assert sorted(tasks, key=repr) == sorted([*distinct, *[(None, None)] * 2], key=repr)
    assert sorted(events, key=repr) == sorted(tasks, key=repr)


@pytest.mark.parametrize("option", ["key", "once"])
@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ((), "a tuple of different names"),
        (("a", "a"), "a tuple of different names"),
        (("a", 1), "a tuple of different names"),
        ("a\tb", "a tuple of different names"),
        (("a", "c"), "'c' is not a parameter"),
    ],
)
def test_wrong_fields_are_refused(app, option, fields, error):
    with pytest.raises(ValueError, match=error):
        app.task("work", **{option: fields})(lambda a, b: None)


def test_errors_and_asyncapi_show_the_fields_as_they_were_given(app):
    task = app.task("work", key=("a", "b"))(lambda a, b: None)
    channels = describe(app._registry, "json")["channels"].values()
    [channel] = [each for each in channels if each["address"] == "shop.work"]
    assert channel["messages"]["work"]["x-postroad-key"] == ("a", "b")
    with pytest.raises(ValueError, match=r"has key=\('a', 'b'\)"):
        task.using(delay=1)
    with pytest.raises(TypeError, match=r"\('a', 'b'\)=.* cannot be a key"):
        task.enqueue("x" * 200, "y" * 200)
