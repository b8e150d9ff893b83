"""moto on loopback. POSTROAD_TEST_SQS selects "elasticmq" or a real account, "sqs://<region>"."""

import os
import socket
import subprocess
import sys
from contextlib import closing, contextmanager, suppress
from functools import cache
from http.client import HTTPConnection
from urllib.parse import urlencode

import botocore.session
import pytest

from postroad.backends.sqs.address import SQSAddress
from postroad.core.urls import BrokerURL
from tests.support.processes import ROOT
from tests.support.proxy import Proxy
from tests.support.rig import Rig
from tests.support.sqs_elasticmq import ElasticMQ
from tests.support.sqs_environment import REGION, confine_aws_clients


class Moto:
    """The process that imitates SQS, SNS and S3."""

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
            self.port = listener.getsockname()[1]
            self._process = subprocess.Popen(
                [sys.executable, "-m", "tests.support.sqs_moto", str(listener.fileno())],
                cwd=ROOT,
                stdin=subprocess.PIPE,
                pass_fds=[listener.fileno()],
            )
        self.set_mode("up")

    def set_mode(self, mode):
        with closing(HTTPConnection("127.0.0.1", self.port)) as connection:
            connection.request("POST", f"/mode/{mode}")
            connection.getresponse().read()

    def stop(self):
        self._process.kill()
        self._process.communicate()


class Server:
    def __init__(self):
        choice = os.environ.get("POSTROAD_TEST_SQS") or "moto"
        self.stand_in = None
        if choice in ("moto", "elasticmq"):
            confine_aws_clients()
            self.stand_in = Moto() if choice == "moto" else ElasticMQ()
        url = _url("", self.stand_in.port) if self.stand_in else choice
        self.address = SQSAddress(BrokerURL(url))
        self.client = cache(self._make_client)
        self._session = botocore.session.Session(profile=self.address.profile)
        if self.stand_in:
            self._warm_up()

    @contextmanager
    def rig(self, folder):
        namespace = f"test{os.urandom(4).hex()}"
        try:
            if self.stand_in is None:
                yield RealRig(self, namespace)
            elif isinstance(self.stand_in, Moto):
                with Proxy(self.stand_in.port) as proxy:
                    yield MotoRig(self, namespace, proxy)
            else:
                with Proxy(self.stand_in.port) as entrance, Proxy(entrance.port) as proxy:
                    yield ElasticMQRig(self, namespace, entrance, proxy)
        finally:
            self._delete_namespace(namespace)

    def stop(self):
        if self.stand_in:
            self.stand_in.stop()

    def _warm_up(self):
        """A stand-in loads a service at its first request, which can outlast Postroad's timeout."""
        sqs = self.client("sqs")
        sqs.delete_queue(QueueUrl=sqs.create_queue(QueueName="warm-up")["QueueUrl"])
        if isinstance(self.stand_in, Moto):
            self.client("sns").list_topics()
            self.client("s3").list_buckets()

    def _make_client(self, service):
        address = self.address
        return self._session.create_client(
            service, region_name=address.region, endpoint_url=address.endpoint_url
        )

    def _delete_namespace(self, namespace):
        sqs, sns = self.client("sqs"), self.client("sns")
        topics = sns.get_paginator("list_topics").paginate().search("Topics[].TopicArn")
        for arn in () if isinstance(self.stand_in, ElasticMQ) else topics:
            if f":{namespace}-" in arn:
                sns.delete_topic(TopicArn=arn)
        for url in sqs.list_queues(QueueNamePrefix=f"{namespace}-").get("QueueUrls", ()):
            with suppress(sqs.exceptions.QueueDoesNotExist):
                sqs.delete_queue(QueueUrl=url)


class SQSRig(Rig):
    unknown_stats = ("consumers", "oldest_age")

    def __init__(self, server, namespace):
        self.namespace = namespace
        self.client = server.client
        """Makes clients that know nothing of Postroad."""

    def queue_url(self, name):
        return self.client("sqs").get_queue_url(QueueName=f"{self.namespace}-{name}")["QueueUrl"]

    def topic_arn(self, name):
        arns = (
            self.client("sns").get_paginator("list_topics").paginate().search("Topics[].TopicArn")
        )
        return next(arn for arn in arns if arn.endswith(f":{self.namespace}-{name}"))


class MotoRig(SQSRig):
    def __init__(self, server, namespace, proxy):
        super().__init__(server, namespace)
        self._moto = server.stand_in
        self.proxy = proxy
        self.endpoint = server.address.endpoint_url
        self.url = _url(namespace, server.stand_in.port)
        self.proxied_url = _url(namespace, proxy.port)

    def refusing_writes(self):
        return self._in_mode("refusing")

    def crashed(self):
        """An outage. That SQS keeps its messages through one is AWS's word, and not tested."""
        return self._in_mode("down")

    @contextmanager
    def _in_mode(self, mode):
        self._moto.set_mode(mode)
        try:
            yield
        finally:
            self._moto.set_mode("up")


class ElasticMQRig(SQSRig):
    """All clients connect through `entrance`, since ElasticMQ itself cannot be made to fail."""

    def __init__(self, server, namespace, entrance, proxy):
        super().__init__(server, namespace)
        self._entrance = entrance
        self.proxy = proxy
        self.url = _url(namespace, entrance.port)
        self.proxied_url = _url(namespace, proxy.port)

    @contextmanager
    def crashed(self):
        self._entrance.black_hole(new_ones_too=True)
        self._entrance.cut()
        try:
            yield
        finally:
            self._entrance.heal()
            self._entrance.cut()

    def refusing_writes(self):
        pytest.skip("ElasticMQ cannot be made to refuse writes")

    @property
    def endpoint(self):
        pytest.skip("ElasticMQ has no S3")


class RealRig(SQSRig):
    def __init__(self, server, namespace):
        super().__init__(server, namespace)
        options = urlencode(BrokerURL(os.environ["POSTROAD_TEST_SQS"]).query)
        self.url = f"sqs://{server.address.region or ''}/{namespace}?{options}"

    def _skip(self):
        pytest.skip("the real service cannot be made to fail, and S3 is not ours to use")

    refusing_writes = crashed = _skip
    proxy = proxied_url = endpoint = property(_skip)


def _url(namespace, port):
    return f"sqs://{REGION}/{namespace}?endpoint_url=http://127.0.0.1:{port}"
