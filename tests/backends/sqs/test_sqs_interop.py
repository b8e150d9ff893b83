"""Working with other clients, with blobs on S3, and with AWS's own configuration."""

import base64
import json
import time

import pytest

from postroad import App
from postroad.client.blobs import Blobs
from postroad.core.errors import ConfigError, Unavailable
from postroad.runtime import io_thread
from postroad.worker.maintenance.blob_cleaner import BlobCleaner
from tests.support.scenario import Changed
from tests.support.sqs_environment import REGION, SECRET
from tests.support.waiting import until

pytestmark = pytest.mark.on("sqs")

LARGE = "x" * 2 * 2**20


def text(value):
    return {"DataType": "String", "StringValue": value}


@pytest.fixture
def bucket(rig, monkeypatch):
    """Create a bucket, and return a function that lists its keys."""
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", rig.endpoint)
    s3 = rig.client("s3")
    s3.create_bucket(Bucket=rig.namespace, CreateBucketConfiguration={"LocationConstraint": REGION})
    return lambda: [o["Key"] for o in s3.list_objects_v2(Bucket=rig.namespace).get("Contents", ())]


def test_bare_json_from_another_producer_is_handled(site, rig):
    site.deploy(groups={"a": {}})
    site.burst()
    sqs, url = rig.client("sqs"), rig.queue_url("shop-work")
    sqs.send_message(QueueUrl=url, MessageBody='{"n": 1, "tid": "abc", "script": ["fail:1"]}')
    odd = {"postroad": text("not ours"), "raw": {"DataType": "Binary", "BinaryValue": b"\0"}}
    sqs.send_message(QueueUrl=url, MessageBody='{"n": 2}', MessageAttributes=odd)
    sqs.send_message(QueueUrl=url, MessageBody="<not json>")
    for n, script in ((3, ["fail:1"]), (4, [])):
        rig.client("sns").publish(
            TopicArn=rig.topic_arn("thing.fifo"),
            Message=json.dumps({"n": n, "key": "k", "script": script}),
            MessageGroupId="k",
            MessageDeduplicationId=str(n),
            MessageAttributes={"postroad-name": text("thing.changed")},
        )
    site.worker()
    site.wait_done([1, 2, 3, 4])
    first, second = site.runs(n=1)
    assert (first.tid, second.tid, second.id, second.attempt) == ("abc", "abc", first.id, 2)
    assert [(run.n, run.key) for run in site.runs(queue="shop.a")] == [(3, "k"), (3, "k"), (4, "k")]
    (letter,) = until(site.dead)
    assert letter["body_base64"] == "PG5vdCBqc29uPg=="


def test_another_consumer_sees_plain_json_and_versioned_attributes(site, rig):
    site.deploy(groups={"a": {}})
    receipt = site.app.publish(Changed(1, "k"))
    (message,) = rig.client("sqs").receive_message(
        QueueUrl=rig.queue_url("shop-a.fifo"),
        MessageAttributeNames=["All"],
        MessageSystemAttributeNames=["MessageGroupId"],
        WaitTimeSeconds=20,
    )["Messages"]
    attributes = {name: v["StringValue"] for name, v in message["MessageAttributes"].items()}
    meta = json.loads(base64.b64decode(attributes["postroad"]))
    assert json.loads(message["Body"]) == {"n": 1, "key": "k", "script": []}
    assert message["Attributes"]["MessageGroupId"] == "k"
    assert attributes["postroad-name"] == "thing.changed"
    assert meta.pop("published_at") == pytest.approx(time.time(), abs=60)
    assert meta == {"version": 1, "id": receipt.id, "tid": receipt.tid, "key": "k"}


def test_a_large_body_goes_through_s3_and_is_deleted_once_handled(site, rig, bucket):
    def sweep(after):
        connections = site.app._registry.connections()
        io_thread.run(BlobCleaner(connections, connections.blobs).sweep(time.time() + after))

    site.deploy(blobs=f"s3://{rig.namespace}/big/", groups={"a": {}})
    site.work.enqueue(1, pad=LARGE)
    site.app.publish(Changed(2, "k", [f"pad:{LARGE}"]))
    sweep(after=30 * 86_400)
    assert [key.split("/")[:4] for key in bucket()] == [
        ["big", "postroad-1", "event", "thing.changed"],
        ["big", "postroad-1", "queue", "shop.work"],
    ]
    site.burst()
    assert sorted(site.done()) == [1, 2]
    sweep(after=2 * 3_600)
    assert {key.split("/")[2] for key in bucket()} == {"event"}
    sweep(after=8 * 86_400)
    assert bucket() == []


def test_marks_on_s3_can_be_taken_back_and_a_missing_blob_says_so(rig, bucket):
    blobs = Blobs(f"s3://{rig.namespace}")
    address = f"queue/shop.work/1-1-{'0' * 32}"
    reference = {"$postroad_blob": address, "sha256": "", "size": 0, "fields": {}}
    reference = json.dumps(reference).encode()
    for queue in ("shop.a", "shop.b"):
        blobs.mark_handled(reference, queue)
    blobs.forget_handled(reference, "shop.a")
    assert [list(blob.handled_at) for blob in blobs.list()] == [["shop.b"]]
    assert bucket()[0].startswith(f"postroad-1/{address}/")
    with pytest.raises(FileNotFoundError, match="NoSuchKey"):
        blobs.fetch(reference)


def test_nothing_is_sent_if_its_blob_cannot_be_stored(site, rig, bucket):
    site.deploy(blobs=f"s3://{rig.namespace}-typo")
    site.work.enqueue(1)
    with pytest.raises(Unavailable, match=f"s3://{rig.namespace}-typo failed with NoSuchBucket"):
        site.work.enqueue(2, pad=LARGE)
    assert site.stats().ready == 1


def test_the_endpoint_and_region_come_from_the_usual_variables(site, rig):
    usual = {"POSTROAD_BROKER": f"sqs:///{rig.namespace}", "AWS_ENDPOINT_URL": rig.endpoint}
    site.work.enqueue(1)
    assert [queue["ready"] for queue in site.json("queues", env=usual)] == [1]


@pytest.mark.parametrize(
    ("missing", "remedy"),
    [
        (["AWS_DEFAULT_REGION"], "needs a region. Set AWS_DEFAULT_REGION"),
        (["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "found no AWS credentials"),
    ],
    ids=["region", "credentials"],
)
def test_missing_configuration_is_named_and_found_once_it_is_there(
    rig, monkeypatch, missing, remedy
):
    app = App("shop", broker=f"sqs:///{rig.namespace}?endpoint_url={rig.endpoint}")
    task = app.task("work")(lambda: None)
    with monkeypatch.context() as environment:
        for name in missing:
            environment.delenv(name)
        with pytest.raises(ConfigError, match=remedy):
            task.enqueue()
    assert task.enqueue().id


def test_no_output_holds_a_secret(site, rig, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hunter2-token")
    monkeypatch.setenv("AWS_ENDPOINT_URL", rig.endpoint.replace("//", "//me:hunter2@"))
    url = f"sqs://{REGION}/{rig.namespace}"
    site.deploy(url=url, send_timeout=0.5)
    with rig.crashed():
        worker = site.worker(wait=False)
        with pytest.raises(TimeoutError) as late:
            site.work.enqueue(1)
        down = site.cli("queues", "--broker", url)
        until(lambda: "will be tried again" in worker.log)
    until(lambda: worker.consumers)
    garbled = site.cli("queues", "--broker", f"{url}?endpoint_url=hunter2")
    assert "is not a URL" in garbled.stderr
    with pytest.raises(ConfigError, match="not of the form s3://bucket") as keyed:
        Blobs("s3://AKIA:hunter2@bucket").check()
    assert down.returncode != 0
    outputs = [worker.log, late.value, keyed.value, down.stdout, down.stderr, garbled.stderr]
    for output in map(str, outputs):
        assert "hunter2" not in output
        assert SECRET not in output
