"""moto on loopback or, with POSTROAD_TEST_SQS=sqs://<region>, a real account."""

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
        real = os.environ.get("POSTROAD_TEST_SQS")
        if not real:
            confine_aws_clients()
        self.moto = None if real else Moto()
        self.address = SQSAddress(BrokerURL(real or _url("", self.moto.port)))
        self.client = cache(self._make_client)
        self._session = botocore.session.Session(profile=self.address.profile)

    @contextmanager
    def rig(self, folder):
        namespace = f"test{os.urandom(4).hex()}"
        try:
            if self.moto is None:
                yield RealRig(self, namespace)
            else:
                with Proxy(self.moto.port) as proxy:
                    yield MotoRig(self, namespace, proxy)
        finally:
            self._delete_namespace(namespace)

    def stop(self):
        if self.moto:
            self.moto.stop()

    def _make_client(self, service):
        address = self.address
        return self._session.create_client(
            service, region_name=address.region, endpoint_url=address.endpoint_url
        )

    def _delete_namespace(self, namespace):
        sqs, sns = self.client("sqs"), self.client("sns")
        for arn in sns.get_paginator("list_topics").paginate().search("Topics[].TopicArn"):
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
        self._moto = server.moto
        self.proxy = proxy
        self.endpoint = server.address.endpoint_url
        self.url = _url(namespace, server.moto.port)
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
