"""librdkafka's mock cluster, for what a real node cannot do: fail a chosen request."""

import ctypes
from contextlib import contextmanager
from ctypes import c_char_p, c_int, c_size_t, c_void_p

import confluent_kafka.cimpl

PRODUCE, LIST_OFFSETS, OFFSET_COMMIT = 0, 2, 8


class MockCluster:
    def __init__(self):
        # The client has no Python API for the mock, but its extension leads to the C functions.
        self._library = library = ctypes.CDLL(confluent_kafka.cimpl.__file__)
        for name in ("conf_new", "new", "mock_cluster_new"):
            getattr(library, f"rd_kafka_{name}").restype = c_void_p
        library.rd_kafka_mock_cluster_bootstraps.restype = c_char_p
        conf, text = c_void_p(library.rd_kafka_conf_new()), ctypes.create_string_buffer(512)
        library.rd_kafka_conf_set(conf, b"log_level", b"0", text, c_size_t(len(text)))
        self._host = c_void_p(library.rd_kafka_new(0, conf, text, c_size_t(len(text))))
        self._cluster = c_void_p(library.rd_kafka_mock_cluster_new(self._host, 1))
        self.address = self._call("cluster_bootstraps").decode()
        assert self.address.startswith("127.0.0.1:")
        self._call("group_initial_rebalance_delay_ms", 0)
        self._call("set_controller_id", 1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._call("cluster_destroy")
        self._library.rd_kafka_destroy(self._host)

    def create_topic(self, name, partitions):
        assert not self._call("topic_create", name.encode(), partitions, 1)

    def fail_next(self, request, *codes):
        errors = (c_int * len(codes))(*codes)
        self._call("push_request_errors_array", request, c_size_t(len(errors)), errors)

    @contextmanager
    def refusing(self, request, code):
        self.fail_next(request, *[code] * 10_000)
        try:
            yield
        finally:
            self._call("clear_request_errors", request)

    def _call(self, function, *args):
        return getattr(self._library, f"rd_kafka_mock_{function}")(self._cluster, *args)
